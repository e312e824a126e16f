//! The messages between two workers. Every header is a few 64-bit words, which a lane's message id
//! gives the meaning of. A request is named by an index with a generation, never by a pointer.

use smallvec::{SmallVec, smallvec};
use ucs::Status;
use uct::{Atomic, AtomicOp, Payload, Slot, Width};

use super::{Fault, Limit, Reason, Rts};
use crate::wireup::ReleaseMessage;

/// Stands for the channel of a request that belongs to no endpoint.
pub(crate) const NO_CHANNEL: u64 = u64::MAX >> 1;

/// The ids of a lane's messages.
pub(crate) struct MessageId;

impl MessageId {
    /// A whole tagged message: the tag, then the payload.
    pub const TAG: u8 = 0;
    /// A whole active message: its id and the header's length, the header, then the payload.
    pub const AM: u8 = 1;
    /// A piece of a stream: the channel, then the bytes.
    pub const STREAM: u8 = 2;
    /// A whole put, copied or zero-copy: the channel, the region and the address, then the bytes.
    pub const PUT: u8 = 3;
    /// Any message: an [`Envelope`], an active message's header, then the first of an eager payload
    /// or the rkeys by which an adapter reads the data of a rendezvous.
    pub const START: u8 = 4;
    /// The next bytes of the message that was started last.
    pub const MORE: u8 = 5;
    /// Data that was asked for: the receiver's request and the offset, then the bytes.
    pub const DATA: u8 = 6;
    /// A [`ControlMessage`].
    pub const CONTROL: u8 = 7;
}

/// What a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// A guarded message is dropped if the put before it failed.
    Tag {
        tag: u64,
        guarded: bool,
    },
    Am {
        id: u16,
        header_len: u16,
        reply: bool,
    },
    Stream,
    Put {
        region: u64,
        address: u64,
    },
}

/// What the envelope of a rendezvous says about the data that stays with the sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Source {
    /// Where the payload may be read, or zero.
    pub address: u64,
    /// The sender's revocations so far.
    pub revocations: u32,
    pub reason: Reason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Envelope {
    pub class: Class,
    /// The channel of the sender's endpoint.
    pub channel: u64,
    pub len: usize,
    /// The sender's request, if it awaits an answer; otherwise zero.
    pub id: u64,
    /// Present only in a rendezvous.
    pub source: Option<Source>,
}

const HAS_OPTION: u64 = 1 << 8;
const IS_RENDEZVOUS: u64 = 1 << 9;

impl Source {
    fn words(self) -> [u64; 2] {
        [self.address, u64::from(self.revocations) | (self.reason as u64) << 32]
    }

    fn read(address: u64, rest: u64) -> Option<Self> {
        let reason = *Reason::ALL.get((rest >> 32) as usize)?;
        Some(Self { address, revocations: rest as u32, reason })
    }
}

impl Envelope {
    pub const MAX_LEN: usize = size_of::<[u64; 8]>();

    #[inline]
    pub fn write(&self, slot: &mut Slot<'_>) {
        let option = |present: bool| if present { HAS_OPTION } else { 0 };
        let first = match self.class {
            Class::Tag { guarded, .. } => option(guarded),
            Class::Am { id, header_len, reply } => {
                1 | option(reply) | u64::from(id) << 16 | u64::from(header_len) << 32
            }
            Class::Stream => 2,
            Class::Put { .. } => 3,
        };
        let first = first | if self.source.is_some() { IS_RENDEZVOUS } else { 0 };
        let mut push = |words: &[u64]| words.iter().for_each(|&word| slot.push_word(word));
        push(&[first, self.channel, self.len as u64, self.id]);
        match self.class {
            Class::Tag { tag, .. } => push(&[tag]),
            Class::Put { region, address } => push(&[region, address]),
            Class::Am { .. } | Class::Stream => {}
        }
        if let Some(source) = self.source {
            push(&source.words());
        }
    }

    #[inline]
    pub fn read(bytes: &mut Payload<'_>) -> Option<Self> {
        let mut word = || bytes.take_word();
        let (first, channel, len, id) = (word()?, word()?, word()? as usize, word()?);
        let option = first & HAS_OPTION != 0;
        let class = match first as u8 {
            0 => Class::Tag { tag: word()?, guarded: option },
            1 => Class::Am {
                id: (first >> 16) as u16,
                header_len: (first >> 32) as u16,
                reply: option,
            },
            2 => Class::Stream,
            3 => Class::Put { region: word()?, address: word()? },
            _ => return None,
        };
        let source =
            if first & IS_RENDEZVOUS != 0 { Some(Source::read(word()?, word()?)?) } else { None };
        (len <= isize::MAX as usize).then_some(Self { class, channel, len, id, source })
    }

    pub fn rts(&self) -> Option<Rts> {
        let Source { address, revocations, reason } = self.source?;
        let Self { id, len, channel, .. } = *self;
        Some(Rts { id, len, channel, address, revocations, reason })
    }
}

/// A message without a payload. Unless it says otherwise, `id` names a request of the message's
/// receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ControlMessage {
    /// Acknowledgment to the sender: the request has ended, with the value that it fetched if it is
    /// an atomic.
    Ats {
        id: u64,
        status: Status,
        value: u64,
    },
    /// Ready to receive: send the next `len` bytes of a rendezvous to the request `receiver`.
    Rtr {
        id: u64,
        receiver: u64,
        len: usize,
        in_place: bool,
        last: bool,
    },
    /// Help to copy the data of a rendezvous to `target`, claiming pieces in a shared control word.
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
    /// The sender is closing its endpoint on this channel, and asks the receiver to take the data
    /// of that endpoint's rendezvous requests without waiting for receives.
    Deposit(u64),
    /// A receive has matched the RTS with this id, which must therefore outlast a close.
    Matched(u64),
    /// The sender ends the connection, for this fault of the receiver's.
    FaultReport(Fault),
    /// The sender has accepted a connection request, with an endpoint on this channel.
    Accepted(u64),
    /// The message that was started last will not be finished.
    Abort,
    Grant(usize),
    /// The sender waits for this much credit, or to be told that there is none.
    Need(usize),
    Deny,
    /// Credit that the sender has no use for.
    Return(usize),
    /// A limit keeps the sender from sending its next message.
    Stalled(Limit),
    /// The receiver of this message may have this many more rendezvous requests outstanding.
    GrowWindow(u32),
    /// The sender gives back that much of what its window has grown by.
    ShrinkWindow(u32),
    /// The sender's endpoint on this channel is closed: in order, or by force.
    Closed {
        channel: u64,
        is_aborted: bool,
    },
    /// A send on the stream of this channel has failed part of the way, so the stream ends there.
    StreamBroken(u64),
    Release(ReleaseMessage),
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
        channel: u64,
        region: u64,
        address: u64,
        atomic: Atomic,
    },
    /// The flush follows this many puts and atomics that get no answer.
    Flush {
        id: u64,
        posted: u64,
    },
    /// A put or an atomic that gets no answer has failed. It came from this channel.
    Refused {
        channel: u64,
        status: Status,
    },
    /// The sender has dealt with this many unanswered puts and atomics, and may not answer a flush
    /// any more.
    Executed(u64),
    /// The data of a get may be pulled.
    Readable {
        id: u64,
        rts: Rts,
    },
}

impl ControlMessage {
    pub fn ats(id: u64, status: Status) -> Self {
        Self::Ats { id, status, value: 0 }
    }

    /// The first word has the variant in its low byte, and small fields in the bytes above.
    #[inline]
    pub fn words(&self) -> SmallVec<[u64; 7]> {
        let first = |code: u8, a: u8, b: u8| u64::from_le_bytes([code, a, b, 0, 0, 0, 0, 0]);
        match *self {
            Self::Ats { id, status, value } => {
                smallvec![first(0, status.code() as u8, 0), id, value]
            }
            Self::Rtr { id, receiver, len, in_place, last } => {
                smallvec![first(1, in_place.into(), last.into()), id, receiver, len as u64]
            }
            Self::Help { id, target, len, claim } => smallvec![2, id, target, len as u64, claim],
            Self::Cancel { id, tag } => smallvec![3, id, tag],
            Self::Abort => smallvec![4],
            Self::Grant(amount) => smallvec![5, amount as u64],
            Self::Need(amount) => smallvec![6, amount as u64],
            Self::Deny => smallvec![7],
            Self::Return(amount) => smallvec![8, amount as u64],
            Self::Closed { channel, is_aborted } => {
                smallvec![first(9, is_aborted.into(), 0), channel]
            }
            Self::Release(ReleaseMessage::Propose(serial)) => smallvec![10, serial],
            Self::Release(ReleaseMessage::Agree(serial)) => smallvec![11, serial],
            Self::Release(ReleaseMessage::Keep) => smallvec![12],
            Self::Get { id, region, address, len, in_place } => {
                smallvec![first(13, in_place.into(), 0), id, region, address, len as u64]
            }
            Self::Atomic { id, channel, region, address, atomic } => {
                let first = first(14, atomic.op as u8, atomic.width as u8);
                smallvec![first, id, channel, region, address, atomic.operand, atomic.comparand]
            }
            Self::Flush { id, posted } => smallvec![15, id, posted],
            Self::Readable { id, rts } => {
                smallvec![16, id, rts.id, rts.len as u64, rts.address, rts.revocations.into()]
            }
            Self::Deposit(channel) => smallvec![17, channel],
            Self::FaultReport(fault) => smallvec![first(18, fault as u8, 0)],
            Self::Accepted(channel) => smallvec![19, channel],
            Self::Matched(id) => smallvec![20, id],
            Self::Stalled(limit) => smallvec![first(21, limit as u8, 0)],
            Self::GrowWindow(count) => smallvec![22, count.into()],
            Self::ShrinkWindow(count) => smallvec![23, count.into()],
            Self::StreamBroken(channel) => smallvec![24, channel],
            Self::Refused { channel, status } => {
                smallvec![first(25, status.code() as u8, 0), channel]
            }
            Self::Executed(count) => smallvec![26, count],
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
                Self::Ats { id: word()?, status, value: word()? }
            }
            1 => Self::Rtr {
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
            9 => Self::Closed { channel: word()?, is_aborted: a != 0 },
            10 => Self::Release(ReleaseMessage::Propose(word()?)),
            11 => Self::Release(ReleaseMessage::Agree(word()?)),
            12 => Self::Release(ReleaseMessage::Keep),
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
                let (id, channel, region, address) = (word()?, word()?, word()?, word()?);
                Self::Atomic {
                    id,
                    channel,
                    region,
                    address,
                    atomic: Atomic::new(op, width, word()?, word()?),
                }
            }
            15 => Self::Flush { id: word()?, posted: word()? },
            16 => Self::Readable {
                id: word()?,
                rts: Rts {
                    id: word()?,
                    len: word()? as usize,
                    address: word()?,
                    revocations: word()? as u32,
                    channel: NO_CHANNEL,
                    reason: Reason::Size,
                },
            },
            17 => Self::Deposit(word()?),
            18 => Self::FaultReport(*Fault::ALL.get(usize::from(a))?),
            19 => Self::Accepted(word()?),
            20 => Self::Matched(word()?),
            21 => Self::Stalled(*Limit::ALL.get(usize::from(a))?),
            22 => Self::GrowWindow(word()? as u32),
            23 => Self::ShrinkWindow(word()? as u32),
            24 => Self::StreamBroken(word()?),
            25 => {
                let status = Status::from_code(a as i8).filter(|status| status.is_error())?;
                Self::Refused { channel: word()?, status }
            }
            26 => Self::Executed(word()?),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests;
