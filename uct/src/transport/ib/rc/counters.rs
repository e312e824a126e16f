//! The counts by which a lane's tickets complete.

use std::collections::VecDeque;

use ucs::Status;

use crate::Ticket;
use crate::api::Milestone;

/// How many operations of each kind a lane has completed, which decides whether a ticket is
/// complete. The counters outlive the lane.
#[derive(Default)]
pub(super) struct CompletionCounters {
    /// How many work requests of the message queue were handed to the adapter.
    pub written: u64,
    pub zero_copies: u64,
    pub flushes: u64,
    pub accesses: u64,
    /// The number and status of each failed access whose outcome nobody has asked for yet.
    pub failures: VecDeque<(u64, Status)>,
    /// Why a put that was reported done did not reach the peer. A flush reports and clears it.
    pub lost: Option<Status>,
}

impl CompletionCounters {
    #[inline]
    pub fn is_complete(&self, ticket: Ticket) -> bool {
        match ticket.into() {
            Milestone::Written(count) => self.written >= count,
            Milestone::Released(count) => self.zero_copies >= count,
            Milestone::Delivered(count) => self.flushes >= count,
            Milestone::Accessed(count) => self.accesses >= count,
        }
    }

    pub fn outcome(&mut self, ticket: Ticket) -> Result<(), Status> {
        let failure = match ticket.into() {
            Milestone::Delivered(_) => self.lost.take(),
            Milestone::Accessed(count) => {
                let index = self.failures.iter().position(|failure| failure.0 == count);
                index.and_then(|index| self.failures.remove(index)).map(|failure| failure.1)
            }
            _ => None,
        };
        failure.map_or(Ok(()), Err)
    }
}
