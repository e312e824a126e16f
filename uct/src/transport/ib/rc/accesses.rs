//! The puts, gets and atomics that a lane has under way, and the order in which they complete.

use std::collections::VecDeque;

use smallvec::SmallVec;
use ucs::Status;
use ucs::rcache::Lease;

use super::counters::CompletionCounters;
use crate::transport::ib::verbs::Mr;

pub(super) struct Running {
    /// The number of incomplete work requests, plus one while some are not posted yet.
    pub parts: usize,
    pub outcome: Result<(), Status>,
    _leases: SmallVec<[Lease<Mr>; 2]>,
}

/// The part of the newest access that is not posted yet.
pub(super) struct Unposted {
    pub is_put: bool,
    pub local: *mut [u8],
    pub remote: u64,
    pub piece: usize,
    /// The index, local key and remote key of each rail that the access uses, the next one first.
    pub rails: SmallVec<[(usize, u32, u32); 2]>,
}

/// Accesses are numbered from one, and count as complete in that order.
#[derive(Default)]
pub(super) struct Accesses {
    pub running: VecDeque<Running>,
    pub unposted: Option<Unposted>,
    /// The fewest bytes for which an access uses one more rail.
    pub stripe: usize,
}

impl Accesses {
    pub fn new(stripe: usize) -> Self {
        Self { stripe, ..Self::default() }
    }

    pub fn has_backlog(&self) -> bool {
        self.unposted.is_some()
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    pub fn start(
        &mut self,
        leases: SmallVec<[Lease<Mr>; 2]>,
        counters: &CompletionCounters,
    ) -> u64 {
        self.running.push_back(Running { parts: 1, outcome: Ok(()), _leases: leases });
        counters.accesses + self.running.len() as u64
    }

    pub fn finish_part(
        &mut self,
        number: u64,
        outcome: Result<(), Status>,
        counters: &mut CompletionCounters,
    ) {
        if let Some(access) = self.running.get_mut((number - counters.accesses - 1) as usize) {
            (access.parts, access.outcome) = (access.parts - 1, access.outcome.and(outcome));
        }
        while let Some(access) = self.running.pop_front_if(|access| access.parts == 0) {
            counters.accesses += 1;
            counters
                .failures
                .extend(access.outcome.err().map(|status| (counters.accesses, status)));
        }
    }

    /// Fails the newest access if part of it is not posted yet, and drops that part.
    pub fn abandon(&mut self, status: Status, counters: &mut CompletionCounters) {
        if self.unposted.take().is_some() {
            self.finish_part(counters.accesses + self.running.len() as u64, Err(status), counters);
        }
    }
}
