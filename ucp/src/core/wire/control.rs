//! Control messages, which have no payload.

use smallvec::{SmallVec, smallvec};
use ucs::{Result, Status};
use uct::{Atomic, AtomicOp, Payload, Width};

use crate::core::{NO_CHANNEL, Reason, RegionAddress, Rts};

/// Why a peer's message cannot be dealt with, which ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Malformed,
    NoMemory,
    /// The peer has exceeded a limit of the protocol.
    Excess,
}

impl Fault {
    pub const ALL: [Self; 3] = [Self::Malformed, Self::NoMemory, Self::Excess];
}

pub(crate) type Handled<T = ()> = Result<T, Fault>;

/// What can hold a sender back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Limit {
    Budget,
    Window,
}

impl Limit {
    pub const ALL: [Self; 2] = [Self::Budget, Self::Window];
}

/// Names a proposal: the proposer's number for the connection in the high half, then a count.
pub(crate) type Serial = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DisconnectMessage {
    Propose(Serial),
    Agree(Serial),
    Keep,
}

/// What a receiver asks for: the next `len` bytes, as `DATA` messages to its request `receiver`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rtr {
    pub receiver: u64,
    pub len: usize,
    /// The receiver's buffer can take zero-copy messages.
    pub is_contiguous: bool,
    /// The receiver's buffer is on a device, which can copy from the sender's.
    pub imports: bool,
    /// The send is complete after these bytes.
    pub is_last: bool,
}

impl Rtr {
    const IS_CONTIGUOUS: u8 = 1;
    const IMPORTS: u8 = 2;

    fn buffer_flags(&self) -> u8 {
        (u8::from(self.is_contiguous) * Self::IS_CONTIGUOUS)
            | (u8::from(self.imports) * Self::IMPORTS)
    }
}

/// A message without a payload. Unless it says otherwise, `id` names a request of its receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ControlMessage {
    /// Acknowledgment to the sender: the request has ended. An atomic gets the value it fetched.
    Ats { id: u64, status: Status, value: u64 },
    /// Ready to receive: send data of the rendezvous `id`.
    Rtr { id: u64, rtr: Rtr },
    /// Help to copy the data of a rendezvous to `target`, in the way that `claim` says: by claiming
    /// pieces in a shared control word, or by pushing it through the ring.
    Help { id: u64, target: u64, len: usize, claim: u64 },
    /// The sender withdraws its request `id`, if that is still unmatched.
    Cancel { id: u64, tag: u64 },
    /// The sender is closing its endpoint on this channel, and asks the receiver to take the data
    /// of that endpoint's rendezvous requests without waiting for receives.
    FetchAll(u64),
    /// A receive has matched the RTS with this id, which must therefore outlast a close.
    Matched(u64),
    /// The sender ends the connection, for this fault of the receiver's.
    FaultReport(Fault),
    /// The sender has accepted a connection request, with an endpoint on this channel.
    Accepted(u64),
    /// The message that was started last will not be finished.
    Abort,
    /// The receiver of this message may spend this much more credit.
    Grant(usize),
    /// The sender waits for this much credit, or to be told that there is none.
    Need(usize),
    /// The sender has no credit to grant for now.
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
    Closed { channel: u64, is_aborted: bool },
    /// The stream of this channel ends here: in order, or because a send has failed part of the way.
    StreamEnd { channel: u64, is_broken: bool },
    /// A step in agreeing to end the connection.
    Disconnect(DisconnectMessage),
    /// The sender asks for all the data of a get.
    Get { at: RegionAddress, rtr: Rtr },
    /// The sender asks for an atomic operation. `id` is its own, or zero if it wants no answer.
    Atomic { id: u64, channel: u64, at: RegionAddress, atomic: Atomic },
    /// The sender's flush `id` follows this many puts and atomics that get no answer.
    Flush { id: u64, posted: u64 },
    /// A put or an atomic that gets no answer has failed. It came from this channel.
    Refused { channel: u64, status: Status },
    /// The sender has dealt with this many unanswered puts and atomics, and may answer no flush.
    Executed(u64),
    /// The data of a get may be read by the initiator, as described by `rts`.
    Readable { id: u64, rts: Rts },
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
            Self::Rtr { id, rtr: rtr @ Rtr { receiver, len, is_last, .. } } => {
                smallvec![first(1, rtr.buffer_flags(), is_last.into()), id, receiver, len as u64]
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
            Self::Disconnect(DisconnectMessage::Propose(serial)) => smallvec![10, serial],
            Self::Disconnect(DisconnectMessage::Agree(serial)) => smallvec![11, serial],
            Self::Disconnect(DisconnectMessage::Keep) => smallvec![12],
            Self::Get { at, rtr: rtr @ Rtr { receiver, len, .. } } => {
                smallvec![
                    first(13, rtr.buffer_flags(), 0),
                    receiver,
                    at.region,
                    at.address,
                    len as u64
                ]
            }
            Self::Atomic { id, channel, at: RegionAddress { region, address }, atomic } => {
                let first = first(14, atomic.op as u8, atomic.width as u8);
                smallvec![first, id, channel, region, address, atomic.operand, atomic.comparand]
            }
            Self::Flush { id, posted } => smallvec![15, id, posted],
            Self::Readable { id, rts } => {
                smallvec![16, id, rts.id, rts.len as u64, rts.address, rts.revocations.into()]
            }
            Self::FetchAll(channel) => smallvec![17, channel],
            Self::FaultReport(fault) => smallvec![first(18, fault as u8, 0)],
            Self::Accepted(channel) => smallvec![19, channel],
            Self::Matched(id) => smallvec![20, id],
            Self::Stalled(limit) => smallvec![first(21, limit as u8, 0)],
            Self::GrowWindow(count) => smallvec![22, count.into()],
            Self::ShrinkWindow(count) => smallvec![23, count.into()],
            Self::StreamEnd { channel, is_broken } => {
                smallvec![first(24, is_broken.into(), 0), channel]
            }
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
        let rtr = |receiver, len: u64, is_last| Rtr {
            receiver,
            len: len as usize,
            is_contiguous: a & Rtr::IS_CONTIGUOUS != 0,
            imports: a & Rtr::IMPORTS != 0,
            is_last,
        };
        Some(match code {
            0 => {
                let status =
                    Status::from_code(a as i8).filter(|&status| status != Status::InProgress)?;
                Self::Ats { id: word()?, status, value: word()? }
            }
            1 => Self::Rtr { id: word()?, rtr: rtr(word()?, word()?, b != 0) },
            2 => Self::Help { id: word()?, target: word()?, len: word()? as usize, claim: word()? },
            3 => Self::Cancel { id: word()?, tag: word()? },
            4 => Self::Abort,
            5 => Self::Grant(word()? as usize),
            6 => Self::Need(word()? as usize),
            7 => Self::Deny,
            8 => Self::Return(word()? as usize),
            9 => Self::Closed { channel: word()?, is_aborted: a != 0 },
            10 => Self::Disconnect(DisconnectMessage::Propose(word()?)),
            11 => Self::Disconnect(DisconnectMessage::Agree(word()?)),
            12 => Self::Disconnect(DisconnectMessage::Keep),
            13 => {
                let (receiver, at) = (word()?, RegionAddress { region: word()?, address: word()? });
                Self::Get { at, rtr: rtr(receiver, word()?, true) }
            }
            14 => {
                let op = *AtomicOp::ALL.get(usize::from(a))?;
                let width = [Width::U32, Width::U64].into_iter().find(|&width| width as u8 == b)?;
                let (id, channel, region, address) = (word()?, word()?, word()?, word()?);
                let atomic = Atomic::new(op, width, word()?, word()?);
                Self::Atomic { id, channel, at: RegionAddress { region, address }, atomic }
            }
            15 => Self::Flush { id: word()?, posted: word()? },
            16 => {
                let (get, id, len, address) = (word()?, word()?, word()? as usize, word()?);
                let (revocations, reason) = (word()? as u32, Reason::Large);
                let rts = Rts { id, len, address, revocations, channel: NO_CHANNEL, reason };
                Self::Readable { id: get, rts }
            }
            17 => Self::FetchAll(word()?),
            18 => Self::FaultReport(*Fault::ALL.get(usize::from(a))?),
            19 => Self::Accepted(word()?),
            20 => Self::Matched(word()?),
            21 => Self::Stalled(*Limit::ALL.get(usize::from(a))?),
            22 => Self::GrowWindow(word()? as u32),
            23 => Self::ShrinkWindow(word()? as u32),
            24 => Self::StreamEnd { channel: word()?, is_broken: a != 0 },
            25 => {
                let status = Status::from_code(a as i8).filter(|status| status.is_error())?;
                Self::Refused { channel: word()?, status }
            }
            26 => Self::Executed(word()?),
            _ => return None,
        })
    }
}
