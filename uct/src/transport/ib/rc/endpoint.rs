//! The endpoint of an RDMA lane. It checks arguments, waits for the adapter when the user needs
//! memory back early, and chooses between the adapter and a [`BackupEndpoint`].

use std::rc::Rc;
use std::sync::Arc;

use ucs::Status;
use ucs::cpu::CACHE_LINE;
use ucs::rcache::Access as Rights;

use super::handle::TransmitterHandle;
use super::header::{MAX_MESSAGE, MAX_ZERO_COPY, SEGMENT};
use super::lane::{Lane, TIMEOUT};
use super::shared_lane::{Flag, SharedLane};
use super::transmitter::{LaneState, Transmitter};
use super::tx_context::TxContexts;
use crate::api::memory::DeviceMemory;
use crate::api::{
    self, Access, Atomic, Capabilities, Costs, Exposure, MemoryTypes, Milestone, Pace, Posted,
    Reach, RemoteKey, Rest, Rma, Slot, Ticket,
};
use crate::session::BackupEndpoint;
use crate::transport::ib::verbs::{Backend, Port};

/// The cost of registering a buffer that is in the registration cache, and of one that is pinned
/// and released for a single use.
const CACHED: Costs = Costs { latency: 0.0, overhead: 200.0, bandwidth: f64::INFINITY };
const UNCACHED: Costs = Costs { latency: 0.0, overhead: 10_000.0, bandwidth: 40.0 };

pub(super) fn capabilities<B: Backend>(port: &Port, rails: usize) -> Capabilities {
    /// The share of the link's bandwidth that packet headers leave for payload.
    const PAYLOAD_SHARE: f64 = 0.96;
    let latency = if port.is_roce() { 1200.0 } else { 800.0 };
    Capabilities {
        transport: B::NAME,
        reach: Reach::Network,
        max_message: MAX_MESSAGE,
        max_zero_copy: MAX_ZERO_COPY,
        rma: Rma::Registered,
        atomics: if port.device.has_atomics() { Rma::Registered } else { Rma::None },
        memory_types: MemoryTypes::HOST,
        costs: Costs {
            latency,
            overhead: B::OVERHEAD,
            bandwidth: PAYLOAD_SHARE * port.gigabits() / 8.0,
        },
        rails,
        registration: Some(if port.device.cache.source().is_some() { CACHED } else { UNCACHED }),
    }
}

pub(crate) struct Endpoint<B: Backend> {
    handle: Rc<TransmitterHandle<B>>,
    /// The lane's index in the transmitter, which has admitted the lane.
    conn_index: usize,
    /// The byte offset of that index in the transmitter's list of lanes.
    offset: usize,
    shared: Arc<SharedLane<B>>,
    backup: Option<Box<BackupEndpoint>>,
    capabilities: Rc<Capabilities>,
}

impl<B: Backend> Endpoint<B> {
    pub(super) fn new(
        handle: Rc<TransmitterHandle<B>>,
        shared: Arc<SharedLane<B>>,
        capabilities: Rc<Capabilities>,
    ) -> Self {
        let conn_index = shared.conn_index.number();
        let offset = conn_index * size_of::<LaneState<B>>();
        Self { handle, conn_index, offset, shared, backup: None, capabilities }
    }

    /// Sends within the lane's run of inline sends. Up to a cache line is copied with no call, so
    /// this function leaves longer messages, and the start of a run, to the next.
    #[inline(always)]
    pub fn send_inline(&mut self, id: u8, len: usize, pack: impl FnOnce(&mut Slot<'_>)) -> bool {
        if len <= CACHE_LINE
            && let Ok(mut owner) = self.handle.transmitter.try_borrow_mut()
            && let Some(mut transmitter) = owner.try_lock()
            && let LaneState::Open(lane) =
                // SAFETY: the list of lanes never shrinks, so `offset` is in it.
                unsafe { &mut *transmitter.lanes.as_mut_ptr().byte_add(self.offset) }
            && let Some(buffer) = lane.reserve_inline(len)
        {
            // SAFETY: the buffer has just been reserved for this length.
            unsafe { lane.send_inline(buffer, (id, len), pack) };
            return true;
        }
        self.prepare_and_send(id, len, pack)
    }

    #[inline(never)]
    fn prepare_and_send(&mut self, id: u8, len: usize, pack: impl FnOnce(&mut Slot<'_>)) -> bool {
        let sent = self.handle.try_with(|transmitter| {
            transmitter.free_initiator(self.conn_index);
            transmitter.touch(self.conn_index, |lane, tx_contexts, _| {
                lane.prepare_inline(tx_contexts, len);
                let Some(buffer) = lane.reserve_inline(len) else { return false };
                // SAFETY: the buffer has just been reserved for this length.
                unsafe { lane.send_inline(buffer, (id, len), pack) };
                true
            })
        });
        sent == Some(Some(true))
    }

    /// Runs a posting action on the lane. A lane that has ended returns `NoResource`, and the
    /// reason goes to the handler.
    #[inline(always)]
    fn post<T>(
        &mut self,
        action: impl FnOnce(&mut Lane<B>, &mut TxContexts<B>) -> Result<T, Status>,
    ) -> Result<T, Status> {
        let posted = self.handle.try_with(|transmitter| {
            transmitter.free_initiator(self.conn_index);
            transmitter.with(self.conn_index, action)
        });
        posted.flatten().unwrap_or(Err(Status::NoResource))
    }

    /// # Safety
    /// As for [`api::Endpoint::put`] or [`api::Endpoint::get`].
    #[inline(always)]
    unsafe fn transfer(
        &mut self,
        is_put: bool,
        (local, remote): (*mut [u8], u64),
        key: Option<&RemoteKey>,
    ) -> Result<Posted, Status> {
        let key = key.ok_or(Status::Unsupported)?;
        key.check(remote, local.len(), if is_put { Access::Write } else { Access::Read })?;
        self.post(|lane, tx_contexts| match local.is_empty() {
            true => Ok(Posted::Done),
            // SAFETY: `local` stays valid until completion, as this function requires.
            false => lane.access(tx_contexts, |lane, tx_contexts| unsafe {
                lane.rails.transfer(tx_contexts, &mut lane.counters, is_put, local, remote, key)
            }),
        })
    }

    /// # Safety
    /// As for [`Lane::transfer_device`](crate::Lane::transfer_device).
    pub unsafe fn transfer_device(
        &mut self,
        is_put: bool,
        (local, remote): (&DeviceMemory, u64),
        key: &RemoteKey,
    ) -> Result<Posted, Status> {
        key.check(remote, local.memory.len(), if is_put { Access::Write } else { Access::Read })?;
        // SAFETY: `local` stays valid until completion, as this function requires.
        let start = |lane: &mut Lane<B>, _: &mut _| unsafe {
            lane.rails.transfer_device(&mut lane.counters, is_put, (local, remote), key)
        };
        self.post(|lane, tx_contexts| lane.access(tx_contexts, start))
    }

    fn with<T>(&self, action: impl FnOnce(&mut Lane<B>, &mut TxContexts<B>) -> T) -> Option<T> {
        self.handle.with(|transmitter| transmitter.with(self.conn_index, action))
    }

    #[inline(always)]
    fn backup(&mut self) -> Option<&mut BackupEndpoint> {
        if self.shared.is(Flag::FailedOver) { self.find_backup() } else { None }
    }

    /// Returns the backup lane, but only once it can overtake no earlier access on the RDMA lane.
    #[cold]
    fn find_backup(&mut self) -> Option<&mut BackupEndpoint> {
        let is_drained = |transmitter: &mut Transmitter<B>| {
            transmitter.lane(self.conn_index).is_none_or(|lane| lane.is_drained())
        };
        if (self.backup.is_some() || self.handle.try_with(is_drained)?)
            && let Some(lane) = self.handle.backups.borrow_mut().remove(&self.conn_index)
        {
            self.backup = Some(BackupEndpoint::new(lane, self.backup.take()));
        }
        self.backup.as_deref_mut()
    }

    /// Waits for `verdict`, and returns whether it was true. If not, fails the lane without waiting
    /// for its rails.
    fn wait_or_abort(
        &mut self,
        verdict: impl FnMut(&mut Lane<B>, &mut TxContexts<B>) -> Option<bool>,
    ) -> bool {
        let is_done = self.handle.wait((&self.shared, TIMEOUT), verdict, || ());
        if !is_done {
            self.with(|lane, tx_contexts| {
                lane.abort(lane.shared.silence(format_args!("{TIMEOUT:?}")));
                lane.pump(tx_contexts)
            });
        }
        is_done
    }

    /// # Safety
    /// As for [`Lane::expose`](crate::Lane::expose).
    pub unsafe fn expose(
        &mut self,
        memory: *const [u8],
        on: Option<&DeviceMemory>,
    ) -> Result<Exposure, Status> {
        let exposure = self.with(|lane, _| {
            if memory.is_empty() || lane.has_failed {
                return None;
            }
            // SAFETY: `memory` stays readable while it is exposed, as this function requires.
            let exposure = unsafe { lane.rails.expose(memory, on) }.ok()?;
            if B::IS_DYNAMIC && !lane.shared.is(Flag::Exposed) {
                lane.shared.set(Flag::Exposed);
            }
            Some(exposure)
        });
        exposure.flatten().ok_or(Status::Unsupported)
    }

    pub fn surcharge(&self, memory: *const [u8], is_exposed: bool) -> Option<Costs> {
        let (cache, start) = (&self.shared.path().port.device.cache, memory.cast::<u8>().addr());
        let rights = if is_exposed { Rights::REMOTE_READ } else { Rights::LOCAL_WRITE };
        let is_registered = is_exposed || memory.len() > SEGMENT;
        (is_registered
            && self.capabilities.registration == Some(CACHED)
            && cache.is_uncovered(start..start + memory.len(), rights))
        .then_some(Costs { overhead: UNCACHED.overhead - CACHED.overhead, ..UNCACHED })
    }

    pub fn revoke(&mut self, count: u64) {
        let (mut end, word) = (None, count ^ self.shared.their_cookie);
        let is_told = self.wait_or_abort(|lane, tx_contexts| {
            if lane.has_failed {
                return Some(false);
            }
            let tx_context = &mut tx_contexts[lane.queue.tx_context];
            end = end.or_else(|| lane.queue.push_revocations(tx_context, word));
            end.is_some_and(|end| lane.queue.completed >= end).then_some(true)
        });
        if !is_told {
            self.shared.withdraw_keys();
        }
    }

    pub fn revocations(&self) -> Option<u64> {
        (!self.shared.is(Flag::Failed) && !self.shared.is(Flag::Gone))
            .then(|| self.shared.revocations())
    }
}

impl<B: Backend> api::Endpoint for Endpoint<B> {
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
        } else if let Some(backup) = self.backup() {
            let mut pack = Some(pack);
            let mut pack = |slot: &mut Slot<'_>| _ = pack.take().map(|pack| pack(slot));
            return backup.post(|lane| lane.send_any((id, capacity, pace), &mut pack));
        }
        self.post(|lane, tx_contexts| lane.send(tx_contexts, (id, capacity, pace), pack))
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
        let message = (id, header, payload);
        // SAFETY: `payload` stays readable until the send completes, as this function requires.
        unsafe {
            match self.backup() {
                Some(backup) => backup.post(|lane| lane.send_zero_copy(id, header, payload)),
                None => self.post(|lane, tx_contexts| lane.send_zero_copy(tx_contexts, message)),
            }
        }
    }

    #[inline(never)]
    unsafe fn put(
        &mut self,
        source: *const [u8],
        target: u64,
        key: Option<&RemoteKey>,
    ) -> Result<Posted, Status> {
        // SAFETY: `source` stays readable until the put completes, as this function requires. It is
        // never written through the mutable pointer.
        unsafe { self.transfer(true, (source.cast_mut(), target), key) }
    }

    #[inline(never)]
    unsafe fn get(
        &mut self,
        target: *mut [u8],
        source: u64,
        key: Option<&RemoteKey>,
    ) -> Result<Posted, Status> {
        // SAFETY: `target` stays writable until the get completes, as this function requires.
        unsafe { self.transfer(false, (target, source), key) }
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
        // SAFETY: `result` stays writable until the atomic completes, as this function requires.
        let start = |lane: &mut Lane<B>, tx_contexts: &mut _| unsafe {
            lane.rails.atomic(tx_contexts, &mut lane.counters, atomic, target, key.rkeys(), result)
        };
        self.post(|lane, tx_contexts| lane.access(tx_contexts, start))
    }

    fn fence(&mut self) {
        if self.backup().is_none() {
            self.with(Lane::fence);
        }
    }

    fn flush(&mut self) -> Posted {
        let never = || Milestone::Delivered(Milestone::NEVER).into();
        let Some(posted) = self.backup().map(BackupEndpoint::flush) else {
            return self.with(Lane::flush).unwrap_or_else(never);
        };
        let has_lost = |lane: &mut Lane<B>, _: &mut TxContexts<B>| lane.counters.lost.is_some();
        match posted {
            // Only a ticket can carry an error, so return one that is already complete.
            Posted::Done if self.with(has_lost) == Some(true) => Milestone::Delivered(0).into(),
            posted => posted,
        }
    }

    #[inline(never)]
    fn is_complete(&mut self, ticket: Ticket) -> bool {
        let (conn_index, milestone) = (self.conn_index, Milestone::from(ticket));
        let is_complete = ticket.split().0 == 0
            && self.handle.with(|transmitter| {
                let needs_adapter = !matches!(milestone, Milestone::Written(_));
                if needs_adapter
                    && !transmitter.is_complete(conn_index, ticket)
                    && transmitter.reap() > 0
                {
                    transmitter.with(conn_index, Lane::pump);
                }
                transmitter.is_complete(conn_index, ticket)
            });
        is_complete
            || !matches!(milestone, Milestone::Accessed(_) | Milestone::Delivered(Milestone::NEVER))
                && self.backup().is_some_and(|backup| backup.is_complete(ticket))
    }

    fn outcome(&mut self, ticket: Ticket) -> Result<(), Status> {
        let outcome = |it: &mut Transmitter<B>| Some(it.counters(self.conn_index)?.outcome(ticket));
        self.handle.with(outcome).unwrap_or(Ok(()))
    }

    fn detach(&mut self) {
        if let Some(backup) = &mut self.backup {
            backup.lane.detach();
        }
        self.wait_or_abort(|lane, _| {
            lane.messages.detach();
            let is_back = lane.queue.completed >= lane.messages.last_borrowing;
            (!lane.counters.has_accesses() && is_back).then_some(true)
        });
    }

    fn arm(&mut self) -> Rest {
        match (self.backup.is_some(), self.backup()) {
            (true, Some(backup)) => backup.arm(),
            (false, Some(_)) => Rest::No,
            (_, None) => Rest::Yes,
        }
    }

    fn trim(&mut self) {
        if let Some(backup) = &mut self.backup {
            backup.lane.trim();
        }
    }

    fn is_alive(&self) -> bool {
        !self.shared.is(Flag::Gone)
    }

    fn replayed(&mut self) -> u64 {
        self.backup().map_or(0, |backup| backup.lane.replayed())
    }
}
