//! A lane as its user holds it: the contract's checks, and the waits that give memory back early.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ucs::{Error, Status};

use super::hub::Hub;
use super::lane::{Lane, Line, Outboxes};
use super::station::Seat;
use super::{MAX_MESSAGE, MAX_ZERO_COPY};
use crate::contract::{self, Milestone};
use crate::verbs::queues::Backend;
use crate::{Access, Atomic, Capabilities, Exposure, Pace, Posted, RemoteKey, Slot, Ticket};

/// How long an adapter may stand still with memory that its user wants back. Only ending the lane
/// takes it away then.
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Endpoint<B: Backend> {
    pub(super) hub: Rc<RefCell<Hub<B>>>,
    pub(super) seat: Rc<Seat>,
    pub(super) line: Rc<Line>,
    pub(super) capabilities: Capabilities,
}

impl<B: Backend> Endpoint<B> {
    /// A lane that has ended takes nothing, and its handler is told why.
    #[inline(always)]
    fn post<T>(
        &mut self,
        action: impl FnOnce(&mut Lane<B>, &mut Outboxes<B>) -> Result<T, Status>,
    ) -> Result<T, Status> {
        // It is borrowed already if another lane's message is being packed.
        let mut hub = self.hub.try_borrow_mut().map_err(|_| Status::NoResource)?;
        hub.with(self.seat.number, action).unwrap_or(Err(Status::NoResource))
    }

    /// Waits until `is_done` holds, or else ends the lane.
    fn insist(&mut self, is_done: impl FnMut(&mut Lane<B>, &mut Outboxes<B>) -> bool) {
        let (mut hub, seat) = (self.hub.borrow_mut(), self.seat.number);
        if !hub.wait(seat, PATIENCE, is_done) {
            if let Some(lane) = hub.lane(seat) {
                let (peer, path) = (lane.line.session.peer, &lane.queue.far.path);
                let why =
                    format!("the adapter has had no answer from {peer} for {PATIENCE:?}, {path}");
                lane.fail(Error::new(Status::EndpointTimeout, why));
            }
            hub.end(seat);
        }
    }
}

impl<B: Backend> contract::Endpoint for Endpoint<B> {
    #[inline]
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    #[inline(never)]
    fn send(
        &mut self,
        id: u8,
        capacity: usize,
        pace: Pace,
        pack: impl FnOnce(&mut Slot<'_>),
    ) -> Result<Posted, Status> {
        if capacity > MAX_MESSAGE {
            return Err(Status::InvalidParam);
        }
        self.post(|lane, outboxes| lane.send(outboxes, (id, capacity, pace), pack))
    }

    unsafe fn send_zero_copy(
        &mut self,
        id: u8,
        header: &[u8],
        payload: *const [u8],
    ) -> Result<Posted, Status> {
        if header.len() > Capabilities::MAX_ZERO_COPY_HEADER || payload.len() > MAX_ZERO_COPY {
            return Err(Status::InvalidParam);
        }
        // SAFETY: the caller's promise.
        self.post(|lane, outboxes| unsafe { lane.send_zero_copy(outboxes, id, header, payload) })
    }

    #[inline(never)]
    unsafe fn put(
        &mut self,
        source: *const [u8],
        target: u64,
        key: Option<&RemoteKey>,
    ) -> Result<Posted, Status> {
        let key = key.ok_or(Status::Unsupported)?;
        key.check(target, source.len(), Access::Write)?;
        // SAFETY: the caller's promise. The source is only read.
        self.post(|lane, outboxes| unsafe {
            lane.transfer(outboxes, true, source.cast_mut(), target, key.adapter_keys())
        })
    }

    #[inline(never)]
    unsafe fn get(
        &mut self,
        target: *mut [u8],
        source: u64,
        key: Option<&RemoteKey>,
    ) -> Result<Posted, Status> {
        let key = key.ok_or(Status::Unsupported)?;
        key.check(source, target.len(), Access::Read)?;
        // SAFETY: the caller's promise.
        self.post(|lane, outboxes| unsafe {
            lane.transfer(outboxes, false, target, source, key.adapter_keys())
        })
    }

    #[inline(never)]
    unsafe fn atomic(
        &mut self,
        atomic: Atomic,
        target: u64,
        key: &RemoteKey,
        result: *mut u64,
    ) -> Result<Posted, Status> {
        key.check(target, atomic.width as usize, Access::ReadWrite)?;
        if !target.is_multiple_of(atomic.width as u64) {
            return Err(Status::InvalidParam);
        }
        // SAFETY: the caller's promise.
        self.post(|lane, outboxes| unsafe {
            lane.atomic(outboxes, atomic, target, key.adapter_keys(), result)
        })
    }

    unsafe fn expose(&mut self, memory: *const [u8]) -> Result<Exposure, Status> {
        self.hub.borrow_mut().lane(self.seat.number).ok_or(Status::Unsupported)?.expose(memory)
    }

    fn revoke(&mut self, count: u64) {
        let mut end = None;
        self.insist(|lane, outboxes| {
            end = end.or_else(|| lane.push_revocations(outboxes, count));
            end.is_some_and(|end| lane.queue.completed >= end)
        });
    }

    fn revocations(&self) -> Option<u64> {
        Some(
            self.hub
                .borrow_mut()
                .lane(self.seat.number)?
                .queue
                .wire
                .words()
                .revocations
                .load(Ordering::Acquire),
        )
    }

    fn fence(&mut self) {
        self.hub.borrow_mut().with(self.seat.number, Lane::fence);
    }

    fn flush(&mut self) -> Posted {
        let never = || Milestone::Delivered(u64::MAX >> 2).into();
        self.hub.borrow_mut().with(self.seat.number, Lane::flush).unwrap_or_else(never)
    }

    #[inline(never)]
    fn is_complete(&mut self, ticket: Ticket) -> bool {
        let (mut hub, seat) = (self.hub.borrow_mut(), self.seat.number);
        let needs_adapter = !matches!(ticket.into(), Milestone::Written(_));
        if needs_adapter && !hub.is_complete(seat, ticket) && hub.reap() > 0 {
            hub.with(seat, Lane::pump);
        }
        hub.is_complete(seat, ticket)
    }

    fn outcome(&mut self, ticket: Ticket) -> Result<(), Status> {
        self.hub.borrow_mut().tally(self.seat.number).map_or(Ok(()), |tally| tally.outcome(ticket))
    }

    fn detach(&mut self) {
        self.insist(|lane, _| {
            lane.messages.detach();
            lane.accesses.is_idle() && lane.queue.completed >= lane.messages.last_borrowing
        });
    }

    fn is_alive(&self) -> bool {
        self.line.alive.load(Ordering::Acquire)
    }
}
