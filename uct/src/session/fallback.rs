//! The TCP backup lane that carries the messages of a failed RDMA lane, behind the same endpoint.

use ucs::Status;

use crate::api::{Endpoint, Pace, Posted, Rest, Slot, Ticket};

pub(crate) struct Fallback {
    lane: super::Endpoint,
    /// The pending flush of the replayed messages. The failed lane's tickets complete with it.
    replay: Option<Ticket>,
}

impl Fallback {
    pub fn new(mut lane: super::Endpoint) -> Box<Self> {
        let replay = if let Posted::Pending(ticket) = lane.flush() { Some(ticket) } else { None };
        Box::new(Self { lane, replay })
    }

    fn has_replayed(&mut self) -> bool {
        self.replay.take_if(|ticket| self.lane.is_complete(*ticket));
        self.replay.is_none()
    }

    fn own(posted: Posted) -> Posted {
        if let Posted::Pending(ticket) = posted { Posted::Pending(ticket.marked()) } else { posted }
    }

    #[cold]
    #[inline(never)]
    pub fn send(
        &mut self,
        (id, capacity, pace): (u8, usize, Pace),
        pack: &mut dyn FnMut(&mut Slot<'_>),
    ) -> Result<Posted, Status> {
        self.lane.send(id, capacity, pace, pack).map(Self::own)
    }

    /// # Safety
    /// As for [`Endpoint::send_zero_copy`].
    pub unsafe fn send_zero_copy(
        &mut self,
        id: u8,
        header: &[u8],
        payload: *const [u8],
    ) -> Result<Posted, Status> {
        // SAFETY: `payload` stays readable until the send completes, as this function requires.
        unsafe { self.lane.send_zero_copy(id, header, payload) }.map(Self::own)
    }

    pub fn flush(&mut self) -> Posted {
        Self::own(self.lane.flush())
    }

    pub fn is_complete(&mut self, ticket: Ticket) -> bool {
        self.has_replayed() && ticket.unmarked().is_none_or(|own| self.lane.is_complete(own))
    }

    pub fn arm(&mut self) -> Rest {
        match (self.replay.is_some(), self.has_replayed()) {
            (true, true) => Rest::No,
            (true, false) => self.lane.arm().min(Rest::Briefly),
            (false, _) => self.lane.arm(),
        }
    }

    pub fn lane(&mut self) -> &mut super::Endpoint {
        &mut self.lane
    }
}
