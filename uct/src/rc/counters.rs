//! The counts by which a lane's tickets complete.

use std::collections::VecDeque;

use ucs::Status;

use crate::Ticket;
use crate::contract::Milestone;

/// How far a lane has come, which decides its tickets. It outlives the lane.
#[derive(Default)]
pub(super) struct CompletionCounters {
    /// The work requests of messages that the adapter was given.
    pub written: u64,
    pub zero_copies: u64,
    pub flushes: u64,
    pub accesses: u64,
    /// The complete accesses that failed and that nobody has asked about, by number.
    pub failures: VecDeque<(u64, Status)>,
    /// Why a put that was reported done has not landed, until a flush tells.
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
