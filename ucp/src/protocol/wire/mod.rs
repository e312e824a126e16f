//! The messages between two workers. Every header is a few 64-bit words, which a lane's message id
//! gives the meaning of. A request is named by an index with a generation, never by a pointer.

use smallvec::{SmallVec, smallvec};
use ucs::Status;
use uct::{Atomic, AtomicOp, Payload, Slot, Width};

use super::{Fault, Offer};
use crate::wireup::ReleaseNote;

/// The ids of a lane's messages.
pub(crate) struct Kind;

impl Kind {
    /// A whole tagged message: the tag, then the payload.
    pub const TAG: u8 = 0;
    /// A whole active message: its id and the header's length, the header, then the payload.
    pub const AM: u8 = 1;
    /// A piece of a stream: the channel, then the bytes.
    pub const STREAM: u8 = 2;
    /// A whole put: the region and the address, then the bytes.
    pub const PUT: u8 = 3;
    /// Any message: an [`Envelope`], an active message's header, then the first of an eager payload
    /// or the keys by which an adapter reads an offer.
    pub const START: u8 = 4;
    /// The next bytes of the message that was started last.
    pub const MORE: u8 = 5;
    /// Data that was asked for: the receiver's request and the offset, then the bytes.
    pub const DATA: u8 = 6;
    /// A [`Note`].
    pub const NOTE: u8 = 7;
}

/// What a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// A guarded message is dropped if the put before it failed.
    Tag {
        tag: u64,
        guarded: bool,
    },
    /// With the channel to reply on, if any. One that is `eager` is offered only for lack of credit.
    Am {
        id: u16,
        header_len: u16,
        reply: Option<u64>,
        eager: bool,
    },
    Stream {
        channel: u64,
    },
    Put {
        region: u64,
        address: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub class: Class,
    pub len: usize,
    /// The sender's request, if it awaits an answer; otherwise zero.
    pub id: u64,
    /// For a rendezvous: where the payload may be read (or zero), and the sender's revocations so far.
    pub source: Option<(u64, u64)>,
}

const HAS_OPTION: u64 = 1 << 8;
const IS_RENDEZVOUS: u64 = 1 << 9;
const WANTS_EAGER: u64 = 1 << 10;

impl Envelope {
    pub const MAX_LEN: usize = 7 * size_of::<u64>();

    #[inline]
    pub fn write(&self, slot: &mut Slot<'_>) {
        let option = |present: bool| if present { HAS_OPTION } else { 0 };
        let (first, selector, address) = match self.class {
            Class::Tag { tag, guarded } => (option(guarded), tag, None),
            Class::Am { id, header_len, reply, eager } => {
                let first =
                    1 | option(reply.is_some()) | u64::from(id) << 16 | u64::from(header_len) << 32;
                (first | if eager { WANTS_EAGER } else { 0 }, reply.unwrap_or(0), None)
            }
            Class::Stream { channel } => (2, channel, None),
            Class::Put { region, address } => (3, region, Some(address)),
        };
        let first = first | if self.source.is_some() { IS_RENDEZVOUS } else { 0 };
        [first, selector, self.len as u64, self.id]
            .into_iter()
            .for_each(|word| slot.push_word(word));
        address.into_iter().for_each(|word| slot.push_word(word));
        if let Some((address, revocations)) = self.source {
            slot.push_word(address);
            slot.push_word(revocations);
        }
    }

    #[inline]
    pub fn read(bytes: &mut Payload<'_>) -> Option<Self> {
        let mut word = || bytes.take_word();
        let (first, selector, len, id) = (word()?, word()?, word()? as usize, word()?);
        let option = first & HAS_OPTION != 0;
        let class = match first as u8 {
            0 => Class::Tag { tag: selector, guarded: option },
            1 => Class::Am {
                id: (first >> 16) as u16,
                header_len: (first >> 32) as u16,
                reply: option.then_some(selector),
                eager: first & WANTS_EAGER != 0,
            },
            2 => Class::Stream { channel: selector },
            3 => Class::Put { region: selector, address: word()? },
            _ => return None,
        };
        let source = if first & IS_RENDEZVOUS != 0 { Some((word()?, word()?)) } else { None };
        (len <= isize::MAX as usize).then_some(Self { class, len, id, source })
    }

    pub fn offer(&self) -> Option<Offer> {
        self.source.map(|(address, revocations)| Offer {
            id: self.id,
            len: self.len,
            address,
            revocations,
        })
    }
}

/// A message without a payload. Unless it says otherwise, `id` names a request of the note's receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Note {
    /// The request has ended, with the value that it fetched if it is an atomic.
    Done {
        id: u64,
        status: Status,
        value: u64,
    },
    /// Send the next `len` bytes of an offer to the request `receiver`.
    Send {
        id: u64,
        receiver: u64,
        len: usize,
        in_place: bool,
        last: bool,
    },
    /// Help to copy an offer to `target`, claiming pieces in a word of the board.
    Help {
        id: u64,
        target: u64,
        len: usize,
        claim: u64,
    },
    /// The sender withdraws its request `id`, if that is still unmatched.
    Cancel {
        id: u64,
        tag: u64,
    },
    /// The sender closes the endpoint of its offer `id`, and does not want to wait for a match.
    Deposit {
        id: u64,
        tag: u64,
    },
    /// The sender ends the connection, for this fault of the receiver's.
    Expel(Fault),
    /// The sender has accepted a call, with an endpoint on this channel.
    Accepted(u64),
    /// The message that was started last will not be finished.
    Abort,
    Grant(usize),
    /// The sender waits for this much credit, or to be told that there is none.
    Need(usize),
    Deny,
    /// Credit that the sender has no use for.
    Return(usize),
    /// The sender's endpoint on this channel is closed.
    Closed(u64),
    Release(ReleaseNote),
    /// `id` is the sender's here and in the next two.
    Get {
        id: u64,
        region: u64,
        address: u64,
        len: usize,
        in_place: bool,
    },
    /// `id` is zero if no answer is wanted.
    Atomic {
        id: u64,
        region: u64,
        address: u64,
        atomic: Atomic,
    },
    Flush {
        id: u64,
    },
    /// The data of a get may be pulled.
    Readable {
        id: u64,
        offer: Offer,
    },
}

impl Note {
    pub fn done(id: u64, status: Status) -> Self {
        Self::Done { id, status, value: 0 }
    }

    /// The first word has the variant in its low byte, and small fields in the bytes above.
    #[inline]
    pub fn words(&self) -> SmallVec<[u64; 6]> {
        let first = |code: u8, a: u8, b: u8| u64::from_le_bytes([code, a, b, 0, 0, 0, 0, 0]);
        match *self {
            Self::Done { id, status, value } => {
                smallvec![first(0, status.code() as u8, 0), id, value]
            }
            Self::Send { id, receiver, len, in_place, last } => {
                smallvec![first(1, in_place.into(), last.into()), id, receiver, len as u64]
            }
            Self::Help { id, target, len, claim } => smallvec![2, id, target, len as u64, claim],
            Self::Cancel { id, tag } => smallvec![3, id, tag],
            Self::Abort => smallvec![4],
            Self::Grant(amount) => smallvec![5, amount as u64],
            Self::Need(amount) => smallvec![6, amount as u64],
            Self::Deny => smallvec![7],
            Self::Return(amount) => smallvec![8, amount as u64],
            Self::Closed(channel) => smallvec![9, channel],
            Self::Release(ReleaseNote::Propose(serial)) => smallvec![10, serial],
            Self::Release(ReleaseNote::Agree(serial)) => smallvec![11, serial],
            Self::Release(ReleaseNote::Keep) => smallvec![12],
            Self::Get { id, region, address, len, in_place } => {
                smallvec![first(13, in_place.into(), 0), id, region, address, len as u64]
            }
            Self::Atomic { id, region, address, atomic } => {
                let first = first(14, atomic.op as u8, atomic.width as u8);
                smallvec![first, id, region, address, atomic.operand, atomic.comparand]
            }
            Self::Flush { id } => smallvec![15, id],
            Self::Readable { id, offer } => {
                smallvec![16, id, offer.id, offer.len as u64, offer.address, offer.revocations]
            }
            Self::Deposit { id, tag } => smallvec![17, id, tag],
            Self::Expel(fault) => smallvec![first(18, fault as u8, 0)],
            Self::Accepted(channel) => smallvec![19, channel],
        }
    }

    #[inline]
    pub fn read(mut bytes: Payload<'_>) -> Option<Self> {
        let mut word = || bytes.take_word();
        let [code, a, b, ..] = word()?.to_le_bytes();
        Some(match code {
            0 => {
                let status =
                    Status::from_code(a as i8).filter(|&status| status != Status::InProgress)?;
                Self::Done { id: word()?, status, value: word()? }
            }
            1 => Self::Send {
                id: word()?,
                receiver: word()?,
                len: word()? as usize,
                in_place: a != 0,
                last: b != 0,
            },
            2 => Self::Help { id: word()?, target: word()?, len: word()? as usize, claim: word()? },
            3 => Self::Cancel { id: word()?, tag: word()? },
            4 => Self::Abort,
            5 => Self::Grant(word()? as usize),
            6 => Self::Need(word()? as usize),
            7 => Self::Deny,
            8 => Self::Return(word()? as usize),
            9 => Self::Closed(word()?),
            10 => Self::Release(ReleaseNote::Propose(word()?)),
            11 => Self::Release(ReleaseNote::Agree(word()?)),
            12 => Self::Release(ReleaseNote::Keep),
            13 => Self::Get {
                id: word()?,
                region: word()?,
                address: word()?,
                len: word()? as usize,
                in_place: a != 0,
            },
            14 => {
                let op = *AtomicOp::ALL.get(usize::from(a))?;
                let width = [Width::U32, Width::U64].into_iter().find(|&width| width as u8 == b)?;
                let (id, region, address) = (word()?, word()?, word()?);
                Self::Atomic {
                    id,
                    region,
                    address,
                    atomic: Atomic::new(op, width, word()?, word()?),
                }
            }
            15 => Self::Flush { id: word()? },
            16 => {
                let id = word()?;
                Self::Readable {
                    id,
                    offer: Offer {
                        id: word()?,
                        len: word()? as usize,
                        address: word()?,
                        revocations: word()?,
                    },
                }
            }
            17 => Self::Deposit { id: word()?, tag: word()? },
            18 => Self::Expel(*Fault::ALL.get(usize::from(a))?),
            19 => Self::Accepted(word()?),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests;
