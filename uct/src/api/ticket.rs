//! How a lane names an operation that is not complete yet.

/// The state of an operation that has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub enum Posted {
    /// It is complete. A message will arrive even if this worker never progresses again.
    Done,
    /// It is complete when [`Endpoint::is_complete`](super::Endpoint::is_complete) says so.
    Pending(Ticket),
}

/// Stands for a pending operation. Tickets complete in order within each kind: copied messages,
/// zero-copy messages, accesses and flushes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(u64);

impl Ticket {
    /// This bit distinguishes the tickets of a lane that has taken over from those of the lane that
    /// failed.
    const MARK: u64 = 1 << 63;

    pub(crate) fn marked(self) -> Self {
        Self(self.0 | Self::MARK)
    }

    /// The ticket without its mark, or `None` if it has no mark.
    #[inline]
    pub(crate) fn unmarked(self) -> Option<Self> {
        (self.0 & Self::MARK != 0).then_some(Self(self.0 & !Self::MARK))
    }
}

/// How far a lane must have come for a ticket to be complete.
#[derive(Clone, Copy)]
pub(crate) enum Milestone {
    /// The lane has written up to this position.
    Written(u64),
    /// The lane no longer needs anything before this position for a replay.
    Released(u64),
    /// The peer's host has received this much.
    Delivered(u64),
    /// The lane has finished this many puts, gets and atomics.
    Accessed(u64),
}

impl Milestone {
    /// An amount that no lane reaches.
    pub const NEVER: u64 = u64::MAX >> 3;
}

impl From<Milestone> for Posted {
    #[inline]
    fn from(milestone: Milestone) -> Self {
        Self::Pending(Ticket(match milestone {
            Milestone::Written(amount) => amount << 2,
            Milestone::Released(amount) => amount << 2 | 1,
            Milestone::Delivered(amount) => amount << 2 | 2,
            Milestone::Accessed(amount) => amount << 2 | 3,
        }))
    }
}

impl From<Ticket> for Milestone {
    #[inline]
    fn from(Ticket(bits): Ticket) -> Self {
        match bits & 3 {
            0 => Self::Written(bits >> 2),
            1 => Self::Released(bits >> 2),
            2 => Self::Delivered(bits >> 2),
            _ => Self::Accessed(bits >> 2),
        }
    }
}
