//! The header of a `START` message, which begins any message that has no id of its own.

use uct::{Payload, Slot};

/// Stands for the channel of a request that belongs to no endpoint.
pub(crate) const NO_CHANNEL: u64 = u64::MAX >> 1;

/// Why a message is a rendezvous, which says when its receiver may [take](crate::proto::rendezvous)
/// the data without a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    /// The send is synchronous, so its data is never taken early.
    Synchronous,
    /// The message is large, so its data is taken early only when its sender closes the endpoint.
    Large,
    /// A rendezvous is faster if the receive is posted, but the sender expects not to wait for one.
    Buffered,
    /// The message would have been eager if the receiver had had room.
    NoCredit,
}

impl Reason {
    pub const ALL: [Self; 4] = [Self::Synchronous, Self::Large, Self::Buffered, Self::NoCredit];

    /// Whether the sender may count on its send completing before a receive is posted.
    pub fn expects_buffering(self) -> bool {
        matches!(self, Self::Buffered | Self::NoCredit)
    }
}

/// A rendezvous request (ready to send): a message whose data is still with its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rts {
    /// The sender's request.
    pub id: u64,
    pub len: usize,
    /// The channel of the sender's endpoint.
    pub channel: u64,
    /// Where the data may be read, or zero.
    pub address: u64,
    /// The address holds only for as long as the sender's count of revocations is this.
    pub revocations: u32,
    pub reason: Reason,
}

/// What a message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// A tagged message. One that depends on a put is dropped if that put failed.
    Tag { tag: u64, depends_on_put: bool },
    /// An active message, whose header follows the envelope.
    Am { id: u16, header_len: u16, reply: bool },
    /// The rest of a stream send that has no credit.
    Stream,
    /// A put that does not fit in one message.
    Put { region: u64, address: u64 },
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
            Class::Tag { depends_on_put, .. } => option(depends_on_put),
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
            0 => Class::Tag { tag: word()?, depends_on_put: option },
            1 => {
                let (id, header_len) = ((first >> 16) as u16, (first >> 32) as u16);
                Class::Am { id, header_len, reply: option }
            }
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
