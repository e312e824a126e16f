//! The protocols by which a message can move.

use std::fmt;
use std::ops::RangeInclusive;

/// A way to move a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// Sent at once, in one message of the lane.
    Eager,
    /// Sent at once, in several messages.
    Fragmented,
    /// Once the message is matched, copied through the lane's messages.
    Pipeline,
    /// Once the message is matched, from the sender's buffer to the receiver's through the lane.
    ZeroCopy,
    /// Once the message is matched, read by the receiver.
    Get,
    /// Once the message is matched, read by the receiver from one end and written by the sender
    /// from the other.
    Split,
}

impl Protocol {
    /// Whether the data waits for a matching receive.
    pub fn is_rendezvous(self) -> bool {
        !matches!(self, Self::Eager | Self::Fragmented)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Eager => "eager",
            Self::Fragmented => "eager, fragmented",
            Self::Pipeline => "rendezvous, pipeline",
            Self::ZeroCopy => "rendezvous, zero-copy",
            Self::Get => "rendezvous, get",
            Self::Split => "rendezvous, split copy",
        })
    }
}

/// Whether a message waits for its receiver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delivery {
    /// As the protocol table says.
    #[default]
    Auto,
    /// The message is sent at once, unless the receiver has no room for it.
    Eager,
    /// The data moves only when the receiver asks for it.
    Rendezvous,
}

/// A row of a protocol table.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ProtocolRange {
    /// The sizes, in bytes.
    pub sizes: RangeInclusive<usize>,
    /// The protocol for them.
    pub protocol: Protocol,
    /// The transport that moves their data.
    pub transport: &'static str,
    /// The estimated nanoseconds for a message, apart from those for its bytes.
    pub fixed_nanos: f64,
    /// The estimated nanoseconds for each byte.
    pub nanos_per_byte: f64,
}

impl ProtocolRange {
    pub(crate) fn price(&self, len: usize) -> f64 {
        self.fixed_nanos + self.nanos_per_byte * len as f64
    }
}
