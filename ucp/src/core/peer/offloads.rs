//! The work that an RDMA adapter does for one peer.

use std::collections::{HashMap, VecDeque};

use uct::{Exposure, Rkeys, Ticket};

use crate::core::{Active, Rts};

/// The adapter's work for a peer whose lane reaches registered memory.
#[derive(Default)]
pub(crate) struct Offloads {
    /// Posted operations, in the order in which they complete. A receive has the RTS that it reads.
    pub running: VecDeque<(Ticket, Active, Option<Rts>)>,
    /// Receives for which the lane had no room.
    pub waiting: VecDeque<(Active, Rts, Rkeys)>,
    /// Registered send buffers, by the address of the request; `None` if the buffer is not to be
    /// read. An entry is kept while the RTS waits for room, so the buffer is registered once.
    pub exposures: HashMap<usize, Option<Exposure>>,
    pub flush: Option<Ticket>,
}

impl Offloads {
    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.is_idle() && self.exposures.is_empty() && self.flush.is_none()
    }

    /// The receives that the adapter is reading into, or is about to.
    pub fn receives(&self) -> impl Iterator<Item = &Rts> {
        let running = self.running.iter().filter_map(|(_, _, rts)| rts.as_ref());
        running.chain(self.waiting.iter().map(|(_, rts, _)| rts))
    }

    /// Lets go of a send's registration, before its buffer goes back to its owner.
    #[inline(always)]
    pub fn release(&mut self, request: &Active) {
        if !self.exposures.is_empty() {
            self.unexpose(request);
        }
    }

    #[inline(never)]
    fn unexpose(&mut self, request: &Active) {
        self.exposures.remove(&request.address());
    }
}
