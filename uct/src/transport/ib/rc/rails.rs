//! Put, get and atomics on a lane's rails. Short accesses are copied through the send buffers. Long
//! ones use the user's memory directly, in pieces that are striped over the rails.

use std::time::{Duration, Instant};

use smallvec::SmallVec;
use ucs::Status;
use ucs::rcache::{Access as Rights, Lease};

use super::counters::CompletionCounters;
use super::header::{Header, SEGMENT};
use super::messages::Messages;
use super::queue::{Destination, Entry, Purpose, Queue};
use super::rail::Rail;
use super::shared_lane::SharedLane;
use super::tx_context::{TxContext, TxContexts};
use crate::api::memory::{DeviceMemory, Rkey};
use crate::api::{
    Atomic, Exposure, Milestone, Payload, PeerId, Posted, RemoteKey, Rkeys, UnlandedPut, Width,
};
use crate::transport::ib::verbs::{Backend, Completion, Fault, MAX_RAILS, Mr, Operation, Segment};

/// Longer pieces gain nothing, and delay what shares their rail.
const LONGEST_PIECE: usize = 1 << 20;
const PAGE: usize = 4096;

// Each rail of an exposure has its own shift.
const _: () = assert!(MAX_RAILS <= Rkeys::SHIFTS);

/// The part of the newest access that is not posted yet.
struct Unposted {
    number: u64,
    is_put: bool,
    local: *mut [u8],
    remote: u64,
    piece: usize,
    /// The index, local key and remote key of each rail that the access uses, the next one first.
    rails: SmallVec<[(usize, u32, Rkey); 2]>,
}

pub(super) struct Rails<B: Backend> {
    all: Vec<Rail<B>>,
    unposted: Option<Unposted>,
    /// The fewest bytes for which an access uses one more rail.
    stripe: usize,
    /// Puts that were reported done and that no rail can carry, until the handler has them.
    pub returned: Vec<UnlandedPut>,
    stall: Option<Stall>,
}

/// At the last look, this much work had completed, and none for this `time`.
struct Stall {
    completed: u64,
    at: Instant,
    time: Duration,
}

impl<B: Backend> Rails<B> {
    /// `queue` makes the lane's queue of that number, and `bits` are as [`bits`](Self::bits) gives
    /// them.
    pub fn new(
        shared: &SharedLane<B>,
        mut queue: impl FnMut(usize) -> Queue<B>,
        first_packet: u32,
        bits: [u8; 2],
    ) -> Self {
        let rail = |index| Rail::new(queue(1 + index), index as u8, first_packet, bits);
        let (all, stripe) =
            ((0..shared.rails.len()).map(rail).collect(), shared.settings().stripe.0);
        Self { all, unposted: None, stripe, returned: Vec::new(), stall: None }
    }

    /// A bit for each rail that is given up, and for each that has written since the last flush.
    pub fn bits(&self) -> [u8; 2] {
        self.all.iter().rfold([0; 2], |[dead, written], rail| {
            [dead << 1 | u8::from(rail.is_dead()), written << 1 | u8::from(rail.has_written)]
        })
    }

    pub fn queues(&self) -> impl Iterator<Item = &Queue<B>> {
        self.all.iter().map(|rail| &rail.queue)
    }

    pub fn queues_mut(&mut self) -> impl Iterator<Item = &mut Queue<B>> {
        self.all.iter_mut().map(|rail| &mut rail.queue)
    }

    pub fn are_up(&self) -> bool {
        self.all.iter().all(Rail::is_up)
    }

    pub fn are_flushed(&self) -> bool {
        self.all.iter().all(|rail| rail.is_idle() && !rail.has_written)
    }

    /// Whether no work is outstanding but trials.
    pub fn are_idle(&self) -> bool {
        self.all.iter().all(Rail::is_idle)
    }

    /// Gives up the rails whose bits are set.
    pub fn give_up(&mut self, bits: u8, messages: &mut Messages) {
        let chosen = self.all.iter_mut().enumerate().filter(|(index, _)| bits >> index & 1 != 0);
        chosen.for_each(|(_, rail)| rail.give_up(messages));
    }

    /// Handles the peer's header-only message about a rail. Returns false if it violates the protocol.
    #[cold]
    pub fn handle_message(&mut self, header: Header, messages: &mut Messages) -> bool {
        let rail = self.all.get_mut(usize::from(header.id));
        rail.is_some_and(|rail| rail.handle_message(header.kind, messages))
    }

    /// Whether an access is left for [`pump`](Self::pump).
    pub fn has_unposted(&self) -> bool {
        self.unposted.is_some()
    }

    pub fn has_backlog(&self) -> bool {
        self.has_unposted() || self.all.iter().any(Rail::has_backlog) || !self.returned.is_empty()
    }

    /// The rails that are up and lead to a device for which `key_on` has a key, each with that key.
    fn rails_for(
        &self,
        counters: &CompletionCounters,
        key_on: impl Fn(u8) -> Option<Rkey>,
    ) -> Result<SmallVec<[(usize, Rkey); 4]>, Status> {
        let up = self.all.iter().enumerate().filter(|(_, rail)| rail.is_up());
        let rails: SmallVec<_> = up
            .filter_map(|(index, rail)| Some((index, key_on(rail.queue.path().theirs.device)?)))
            .collect();
        if rails.is_empty() {
            Err(Status::Unsupported)
        } else if counters.is_fenced() || self.has_unposted() {
            Err(Status::NoResource)
        } else {
            Ok(rails)
        }
    }

    /// Starts a put or get that is not empty. One of at most a segment is pushed, and a longer one
    /// is left for [`pump`](Self::pump).
    ///
    /// # Safety
    /// As for [`Endpoint::put`](crate::Endpoint::put) or [`Endpoint::get`](crate::Endpoint::get).
    #[inline]
    pub unsafe fn transfer(
        &mut self,
        tx_contexts: &mut TxContexts<B>,
        counters: &mut CompletionCounters,
        is_put: bool,
        local: *mut [u8],
        remote: u64,
        region: &RemoteKey,
    ) -> Result<Posted, Status> {
        let rails = self.rails_for(counters, |device| region.rkeys().on(device))?;
        let (first, rkey) = rails[0];
        if local.len() <= SEGMENT && is_put {
            let to = Destination { region: region.id(), address: remote, rkey };
            // SAFETY: `local` is readable, as a put requires, and is no longer than a segment.
            unsafe {
                let source = Payload::new(local.cast(), local.len());
                self.all[first].push_copied_put(tx_contexts, source, to)?;
            }
            return Ok(Posted::Done);
        } else if local.len() <= SEGMENT {
            let read = Operation::Read { address: rkey.shift.apply(remote), key: rkey.key };
            // SAFETY: `local` stays writable until completion, as a get requires, and is no longer
            // than a segment.
            return unsafe { self.fetch(tx_contexts, counters, first, read, local) };
        }
        self.stripe(counters, (is_put, local, remote), &rails, |rail, rights| {
            rail.register(local, rights)
        })
    }

    /// Like [`transfer`](Self::transfer) for a GPU's memory, on the rails that are nearest to it. An
    /// access of at most a segment is refused, since a copy costs less than a registration.
    ///
    /// # Safety
    /// As for `transfer`.
    pub unsafe fn transfer_device(
        &mut self,
        counters: &mut CompletionCounters,
        is_put: bool,
        (local, remote): (&DeviceMemory, u64),
        region: &RemoteKey,
    ) -> Result<Posted, Status> {
        if local.memory.len() <= SEGMENT {
            return Err(Status::Unsupported);
        }
        let mut rails = self.rails_for(counters, |device| region.rkeys().on(device))?;
        let closeness = |&(index, _): &(usize, Rkey)| self.all[index].closeness_to(local);
        let nearest = rails.iter().map(closeness).max();
        rails.retain(|rail| Some(closeness(rail)) == nearest);
        let register = |rail: &Rail<B>, rights| rail.register_device(local, rights);
        self.stripe(counters, (is_put, local.memory, remote), &rails, register)
    }

    /// Leaves an access for [`pump`](Self::pump), on as many of these rails as it is worth.
    #[inline]
    fn stripe(
        &mut self,
        counters: &mut CompletionCounters,
        (is_put, local, remote): (bool, *mut [u8], u64),
        rails: &[(usize, Rkey)],
        register: impl Fn(&Rail<B>, Rights) -> Result<Lease<Mr>, Status>,
    ) -> Result<Posted, Status> {
        let count = (local.len() / self.stripe).clamp(1, rails.len());
        let (mut leases, mut taken) = (SmallVec::<[_; 2]>::new(), SmallVec::new());
        let mut piece = local.len().div_ceil(count).next_multiple_of(PAGE).min(LONGEST_PIECE);
        let rights = if is_put { Rights::LOCAL_READ } else { Rights::LOCAL_WRITE };
        for &(index, key) in &rails[..count] {
            let rail = &self.all[index];
            let lease = register(rail, rights)?;
            piece = piece.min((rail.queue.path().port.attributes.max_msg_sz as usize).max(PAGE));
            taken.push((index, lease.lkey, key));
            leases.push(lease);
        }
        let number = counters.next_access();
        counters.start_access(leases);
        self.unposted = Some(Unposted { number, is_put, local, remote, piece, rails: taken });
        Ok(Milestone::Accessed(number).into())
    }

    /// # Safety
    /// The target stays writable until completion, and is no longer than a [`SEGMENT`].
    unsafe fn fetch(
        &mut self,
        tx_contexts: &mut TxContexts<B>,
        counters: &mut CompletionCounters,
        rail: usize,
        operation: Operation,
        target: *mut [u8],
    ) -> Result<Posted, Status> {
        let (queue, access) = (&mut self.all[rail].queue, counters.next_access());
        let work = match operation {
            Operation::Masked { atomic: Atomic { width: Width::U32, .. }, .. } => (
                operation,
                size_of::<u32>(),
                Purpose::NarrowAtomic { access, target: target.cast() },
            ),
            _ => (operation, target.len(), Purpose::Fetch { access, target: target.cast() }),
        };
        // SAFETY: `target` is no longer than a segment, and stays writable until completion, as
        // this function requires.
        unsafe { queue.push_buffered(&mut tx_contexts[queue.tx_context], work, |_| ()) }?;
        counters.start_access(SmallVec::new());
        Ok(Milestone::Accessed(access).into())
    }

    /// # Safety
    /// `result` stays writable until completion.
    #[inline]
    pub unsafe fn atomic(
        &mut self,
        tx_contexts: &mut TxContexts<B>,
        counters: &mut CompletionCounters,
        atomic: Atomic,
        target: u64,
        keys: &Rkeys,
        result: *mut u64,
    ) -> Result<Posted, Status> {
        Operation::atomic(atomic, target, 0, || keys.allows_masked(atomic.width))
            .ok_or(Status::Unsupported)?;
        let rails = self.rails_for(counters, |device| keys.for_atomics_on(device))?;
        let can =
            |&(index, _): &(usize, Rkey)| self.all[index].queue.path().port.device.has_atomics();
        let (rail, Rkey { key, shift }) = rails.into_iter().find(can).ok_or(Status::Unsupported)?;
        let may_mask = || B::has_masked_atomics(&self.all[rail].queue.path().port.device);
        let operation = Operation::atomic(atomic, shift.apply(target), key, may_mask)
            .ok_or(Status::Unsupported)?;
        let result = std::ptr::slice_from_raw_parts_mut(result.cast(), size_of::<u64>());
        // SAFETY: `result` stays writable until completion, as this function requires, and a word
        // is shorter than a segment.
        unsafe { self.fetch(tx_contexts, counters, rail, operation, result) }
    }

    /// Registers memory for the peer to read. Longer memory is registered on more rails, and a GPU's
    /// only on those that are nearest to it.
    ///
    /// # Safety
    /// As for [`Lane::expose`](crate::Lane::expose).
    pub unsafe fn expose(
        &self,
        memory: *const [u8],
        on: Option<&DeviceMemory>,
    ) -> Result<Exposure, Status> {
        let (mut exposure, count) = (Exposure::new(), (memory.len() / self.stripe).max(1));
        let up = self.all.iter().filter(|rail| rail.is_up());
        let closeness = |rail: &Rail<B>| on.map(|device| rail.closeness_to(device));
        let nearest = on.and_then(|_| up.clone().filter_map(closeness).max());
        for rail in up.filter(|rail| closeness(rail) == nearest).take(count) {
            let lease = match on {
                Some(device) => rail.register_device(device, Rights::REMOTE_READ),
                None => rail.register(memory, Rights::REMOTE_READ),
            }?;
            exposure.add(rail.queue.path().port.device.index, lease.rkey, lease.into_guard());
        }
        if exposure.keys.is_empty() { Err(Status::Unsupported) } else { Ok(exposure) }
    }

    /// Pushes what is waiting, as far as there is room.
    pub fn pump(
        &mut self,
        tx_contexts: &mut TxContexts<B>,
        (counters, messages): (&mut CompletionCounters, &mut Messages),
        shared: &SharedLane<B>,
    ) {
        for rail in &mut self.all {
            rail.pump(tx_contexts, (messages, &mut self.returned), shared);
        }
        while let Some(rest) = &mut self.unposted
            && let Some(access) = counters.access(rest.number)
        {
            let (index, local_key, Rkey { key, shift }) = rest.rails[0];
            let (rail, len) = (&mut self.all[index], rest.local.len().min(rest.piece));
            let (start, address) = (rest.local.cast::<u8>(), shift.apply(rest.remote));
            let tx_context = &mut tx_contexts[rail.queue.tx_context];
            if !rail.is_up() || access.outcome.is_err() {
                return self.abandon(counters);
            } else if !rail.queue.has_room(tx_context) {
                return;
            }
            let operation = if rest.is_put {
                Operation::Write { address, key }
            } else {
                Operation::Read { address, key }
            };
            let work = (operation, Segment::new(start, len, local_key));
            // SAFETY: the access holds the registration, and the user keeps the memory valid, until
            // the access is complete.
            unsafe { rail.queue.push(tx_context, work, None, Purpose::Part(rest.number)) };
            rail.has_written |= rest.is_put;
            rest.rails.rotate_left(1);
            rest.local =
                std::ptr::slice_from_raw_parts_mut(start.wrapping_add(len), rest.local.len() - len);
            rest.remote = rest.remote.wrapping_add(len as u64);
            if rest.local.is_empty() {
                self.unposted = None;
            } else {
                access.parts += 1;
            }
        }
    }

    /// Cancels the newest access if part of it is not posted yet, and drops that part.
    pub fn abandon(&mut self, counters: &mut CompletionCounters) {
        if let Some(rest) = self.unposted.take() {
            counters.finish_part(rest.number, Err(Status::Canceled));
        }
    }

    /// Pushes a read on each rail that has written, and enters in `counts` what each rail must
    /// complete for a flush. Returns false if a rail has no room.
    pub fn push_flush(&mut self, tx_contexts: &mut TxContexts<B>, counts: &mut [u64]) -> bool {
        for (rail, count) in self.all.iter_mut().zip(counts) {
            let tx_context = &mut tx_contexts[rail.queue.tx_context];
            if rail.has_written && rail.is_up() && !rail.queue.push_flush_read(tx_context) {
                return false;
            }
            rail.has_written = false;
            *count = if rail.is_idle() { rail.queue.completed } else { rail.queue.pushed };
        }
        true
    }

    /// For how long the rails have had work of which nothing has completed, if they have any. A long gap
    /// between two calls hardly counts, since the process may have been stopped.
    pub fn stalled_for(&mut self, now: Instant) -> Option<Duration> {
        const LONGEST_GAP: Duration = Duration::from_secs(2);
        let is_busy = !self.are_idle();
        let completed = self.queues().map(|queue| queue.completed).sum();
        let last = self.stall.take().filter(|last| last.completed == completed);
        let time = last.map_or(Duration::ZERO, |last| last.time + LONGEST_GAP.min(now - last.at));
        self.stall = is_busy.then_some(Stall { completed, at: now, time });
        is_busy.then_some(time)
    }

    /// Rings every rail, and returns the first failure.
    #[inline]
    pub fn ring(&mut self, tx_contexts: &TxContexts<B>) -> Result<(), Fault> {
        let mut outcome = Ok(());
        for queue in self.queues_mut() {
            queue.wants_signal = true;
            outcome = outcome.and(queue.ring(&tx_contexts[queue.tx_context]));
        }
        outcome
    }

    /// Handles a completion of the rail with this index. A failure is reported for the peer that
    /// `peer` gives, if any.
    pub fn complete(
        &mut self,
        (index, Completion { id, qp, outcome }): (usize, Completion),
        tx_contexts: &mut TxContexts<B>,
        (counters, messages): (&mut CompletionCounters, &mut Messages),
        peer: impl Fn() -> Option<PeerId>,
    ) {
        let count = self.all.get(index).map_or(0, |rail| rail.queue.covered_by(id, qp));
        for left in (0..count).rev() {
            let rail = &mut self.all[index];
            let outcome = match outcome {
                Err(fault) if left == 0 => Err(rail.fail(fault, messages, peer())),
                _ => Ok(()),
            };
            let tx_context = &mut tx_contexts[rail.queue.tx_context];
            if let Some(entry) = rail.pop(tx_context, outcome.is_ok()) {
                self.finish(index, entry, outcome, tx_context, counters);
            }
        }
    }

    /// Completes one request of the rail with this index.
    #[inline]
    fn finish(
        &mut self,
        index: usize,
        Entry { purpose, len, buffer, .. }: Entry,
        outcome: Result<(), Status>,
        tx_context: &mut TxContext<B>,
        counters: &mut CompletionCounters,
    ) {
        // SAFETY: the buffer holds that many bytes until it is released.
        let bytes =
            buffer.as_ref().map(|buffer| unsafe { Payload::new(buffer.start(), len as usize) });
        match (purpose, outcome, bytes) {
            (Purpose::CopiedPut(_), Err(Status::InvalidAddr), _) => {
                _ = counters.lost.get_or_insert(Status::InvalidAddr)
            }
            (Purpose::CopiedPut(to), Err(_), Some(bytes)) => {
                self.all[index].hold_back(to, bytes.to_vec());
                counters.restart_flushes();
            }
            (Purpose::Fetch { access, target }, Ok(()), Some(bytes)) => {
                // SAFETY: the target stays writable until its access is complete.
                unsafe { ucs::cpu::copy(bytes.as_ptr(), target, bytes.len()) };
                counters.finish_part(access, outcome);
            }
            (Purpose::NarrowAtomic { access, target }, Ok(()), Some(bytes)) => {
                let mut old = [0; 4];
                bytes.copy_to(&mut old);
                // SAFETY: the target stays writable until its access is complete.
                unsafe { target.write_unaligned(u32::from_be_bytes(old).into()) };
                counters.finish_part(access, outcome);
            }
            (
                Purpose::Fetch { access, .. }
                | Purpose::NarrowAtomic { access, .. }
                | Purpose::Part(access),
                ..,
            ) => counters.finish_part(access, outcome),
            _ => {}
        }
        if let Some(buffer) = buffer {
            tx_context.buffers.release(buffer);
        }
    }

    /// Releases the idle rails of a failed lane, and hands back their puts instead of posting them
    /// again.
    pub fn wind_down(&mut self, tx_contexts: &mut TxContexts<B>) {
        for rail in self.all.iter_mut().filter(|rail| rail.queue.is_idle()) {
            rail.queue.is_waiting = false;
            rail.queue.end_turn(&mut tx_contexts[rail.queue.tx_context]);
            self.returned.extend(rail.take_unlanded());
        }
    }

    /// Fails the accesses that are under way. This side's adapter touches none of their memory
    /// afterwards, and on queue pairs of the lane's own, neither does the peer's.
    pub fn abort(&mut self, tx_contexts: &mut TxContexts<B>, counters: &mut CompletionCounters) {
        self.abandon(counters);
        for index in 0..self.all.len() {
            let tx_context = &mut tx_contexts[self.all[index].queue.tx_context];
            for entry in self.all[index].retire(tx_context) {
                self.finish(index, entry, Err(Status::ConnectionReset), tx_context, counters);
            }
        }
    }
}
