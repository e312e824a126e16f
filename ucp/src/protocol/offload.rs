//! Work that an adapter does without the peer: reading a rendezvous, and put, get and atomics.
//!
//! Whatever it cannot do, or fails to, goes through messages instead. Only an atomic that may have
//! taken effect is not tried again.
//!
//! A sender that gives up an exposed buffer early first raises its count of revocations at the
//! receiver, which checks that count after it has read.

use std::collections::{HashMap, VecDeque};

use ucs::Status;
use uct::{Endpoint, Exposure, Lane, Payload, Posted, RemoteKey, Rkeys, Rma, Ticket, UnlandedPut};

use super::{ControlMessage, Delivery, Protocol, Rts, Step};
use crate::engine::internal::{self, Purpose};
use crate::engine::{EndpointKey, Lanes, Peer, State};
use crate::request::{Active, Data, Remote, Stage, Task, What};

/// The adapter's work for a peer whose lane reaches registered memory.
#[derive(Default)]
pub(crate) struct Offloads {
    /// Posted operations, in the order in which they complete. A receive has the RTS that it reads.
    running: VecDeque<(Ticket, Active, Option<Rts>)>,
    /// Receives for which the lane had no room.
    waiting: VecDeque<(Active, Rts, Rkeys)>,
    /// Registered send buffers, by the address of the request; `None` if the buffer is not to be
    /// read. An entry is kept while the RTS waits for room, so the buffer is registered once.
    exposures: HashMap<usize, Option<Exposure>>,
    flush: Option<Ticket>,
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

impl Peer {
    /// Whether the peer's lane reaches registered memory.
    #[inline]
    pub fn has_adapter(&self) -> bool {
        self.lanes.as_ref().is_some_and(|lanes| lanes.table.messages.rma == Rma::Registered)
    }

    pub fn has_unflushed_puts(&self) -> bool {
        self.accesses.has_put || self.work.has(|work| work.offloads.flush.is_some())
    }

    /// What the adapter has been given, if the peer has any work.
    fn offloading(&mut self) -> Option<(&mut Offloads, &mut Lane)> {
        Some((&mut self.work.get_mut()?.offloads, &mut self.lanes.as_mut()?.messages))
    }

    /// Whether the first `len` bytes of a send's or a receive's buffer are so costly to register
    /// that they had better move by `copy`.
    #[inline(never)]
    pub fn would_copy(&self, request: &Active, len: usize, copy: Protocol, is_send: bool) -> bool {
        let (Some(lanes), Some(memory)) = (&self.lanes, request.data.as_contiguous()) else {
            return false;
        };
        let memory = std::ptr::slice_from_raw_parts(memory.cast(), len);
        let surcharge = lanes.messages.surcharge(memory, is_send);
        surcharge.is_some_and(|surcharge| lanes.table.is_cheaper(copy, len, surcharge))
    }

    /// The rkeys with which the receiver may read a send's buffer, if that is how it is to move.
    pub fn expose(&mut self, request: &mut Active) -> Option<Rkeys> {
        let memory = request.data.as_contiguous()?;
        let is_read = self.lanes.as_ref()?.table.transfer(memory.len()) == Protocol::Get
            && matches!(request.remote().what, What::Tag(_) | What::Am { .. });
        is_read.then_some(())?;
        let exposure = match self.work.make().offloads.exposures.remove(&request.address()) {
            Some(exposure) => exposure,
            None if self.would_copy(request, memory.len(), Protocol::Pipeline, true) => None,
            // SAFETY: the buffer is readable until the send is concluded, which drops the exposure.
            None => unsafe { self.lanes.as_mut()?.messages.expose(memory) }.ok(),
        };
        let exposures = &mut self.work.make().offloads.exposures;
        exposures.entry(request.address()).or_insert(exposure).as_ref().map(Exposure::keys)
    }

    /// The length of the rkeys that follow an RTS.
    pub fn keys_len(&self, rts: &Rts) -> usize {
        if self.has_adapter() && rts.address != 0 { Rkeys::LEN } else { 0 }
    }

    /// Like [`accept`](Self::accept), for an RTS that `keys` may have followed.
    pub fn accept_with_keys(
        &mut self,
        mut request: Active,
        rts: Rts,
        keys: Payload<'_>,
        state: &mut State,
    ) {
        let (len, mut bytes) = (rts.len.min(request.data.remaining()), [0; Rkeys::LEN]);
        let is_read = self.keys_len(&rts) > 0
            && keys.copy_to(&mut bytes) == Rkeys::LEN
            && len > 0
            && request.data.as_contiguous().is_some()
            && self.lanes.as_ref().is_some_and(|lanes| lanes.table.transfer(len) == Protocol::Get)
            && !self.would_copy(&request, len, Protocol::Pipeline, false);
        if !is_read {
            return self.accept(request, rts, state);
        }
        request.remote().stage = Stage::Waiting;
        self.work.make().offloads.waiting.push_back((
            request,
            Rts { len, ..rts },
            Rkeys::from_bytes(bytes),
        ));
        self.start_reads(state);
        state.schedule(self);
    }

    fn start_reads(&mut self, state: &mut State) -> usize {
        let mut events = 0;
        while let Some((offloads, lane)) = self.offloading()
            && let Some((request, rts, keys)) = offloads.waiting.pop_front()
        {
            let start =
                request.data.as_contiguous().map_or(std::ptr::null_mut(), <*mut [u8]>::cast);
            let (target, key) = (
                std::ptr::slice_from_raw_parts_mut(start, rts.len),
                RemoteKey::of_adapters(keys, rts.address, rts.len),
            );
            // SAFETY: the receive has room for `rts.len` bytes, and is held until the lane is done
            // with it.
            match unsafe { lane.get(target, rts.address, Some(&key)) } {
                Ok(Posted::Pending(ticket)) => {
                    offloads.running.push_back((ticket, request, Some(rts)))
                }
                Err(Status::NoResource) => {
                    offloads.waiting.push_front((request, rts, keys));
                    break;
                }
                outcome => self.finish_read(request, rts, outcome.is_ok(), state),
            }
            events += 1;
        }
        events
    }

    fn finish_read(&mut self, mut request: Active, rts: Rts, is_whole: bool, state: &mut State) {
        let revocations = self.lanes.as_ref().and_then(|lanes| lanes.messages.revocations());
        if is_whole && revocations == Some(rts.revocations.into()) {
            request.data.skip(rts.len);
            self.count(Protocol::Get, rts.len);
            self.send_control(ControlMessage::ats(rts.id, Status::Ok), state);
            self.conclude_after_control(request, state);
        } else {
            self.ask_for_data(request, rts.id, rts.len, true, state);
        }
    }

    /// Gives the adapter the request at the head of the queue, if that is an access that it can do.
    #[inline(never)]
    pub fn offload(&mut self, request: &mut Active, state: &mut State) -> Option<Step> {
        let (memory, result, is_fenced) =
            (request.data.as_contiguous(), request.value_address(), self.is_fence_out);
        self.has_adapter().then_some(())?;
        let (lane, remote) = (&mut self.lanes.as_mut()?.messages, request.remote());
        let (What::Put { region, address, keys, .. }
        | What::Get { region, address, keys }
        | What::Atomic { region, address, keys, .. }) = remote.what
        else {
            return None;
        };
        if is_fenced {
            return Some(Step::Blocked);
        }
        let key = |len| RemoteKey::of_adapters(keys, address, len).with_id(region);
        // SAFETY: the key was checked when the request was posted. The request and its buffer are
        // held until the lane is done with them.
        let (posted, len) = unsafe {
            match (&remote.what, memory) {
                (&What::Atomic { atomic, .. }, _) => {
                    let len = atomic.width as usize;
                    (lane.atomic(atomic, address, &key(len), result), len)
                }
                (What::Put { .. }, Some(memory)) => {
                    (lane.put(memory, address, Some(&key(memory.len()))), memory.len())
                }
                (_, Some(memory)) => {
                    (lane.get(memory, address, Some(&key(memory.len()))), memory.len())
                }
                (_, None) => (Err(Status::Unsupported), 0),
            }
        };
        let posted = match posted {
            Ok(posted) => posted,
            Err(Status::NoResource) => return Some(Step::Blocked),
            Err(_) => {
                request.remote().what.forget_keys();
                return None;
            }
        };
        self.accesses.has_put |= matches!(request.remote().what, What::Put { .. });
        if let Some(lanes) = &self.lanes {
            lanes.counters.count_direct(len);
        }
        let Posted::Pending(ticket) = posted else { return Some(Step::Sent(posted)) };
        self.name(request, state);
        request.remote().stage = Stage::Waiting;
        Some(Step::Offloaded(ticket))
    }

    pub fn await_adapter(&mut self, ticket: Ticket, request: Active) {
        self.work.make().offloads.running.push_back((ticket, request, None));
    }

    /// Moves the adapter's work on, and returns the number of events.
    #[inline(never)]
    pub fn serve_offloads(&mut self, state: &mut State) -> usize {
        let mut events = 0;
        while let Some((offloads, lane)) = self.offloading()
            && let Some((ticket, mut request, rts)) =
                offloads.running.pop_front_if(|(ticket, ..)| lane.is_complete(*ticket))
        {
            let (outcome, is_atomic) =
                (lane.outcome(ticket), matches!(request.remote().what, What::Atomic { .. }));
            match (rts, outcome) {
                (Some(rts), _) => self.finish_read(request, rts, outcome.is_ok(), state),
                (None, Err(status))
                    if !is_atomic || matches!(status, Status::Canceled | Status::InvalidAddr) =>
                {
                    self.retry(request, state)
                }
                (None, _) => {
                    request.finish_atomic(request.tag, outcome.err().unwrap_or(Status::Ok));
                    self.conclude(request, state);
                }
            }
            events += 1;
        }
        events + self.start_reads(state)
    }

    /// Retries an access through messages. It goes ahead of any flush or fence that waits for it.
    #[cold]
    fn retry(&mut self, mut request: Active, state: &mut State) {
        self.unname(&mut request, state);
        request.remote().what.forget_keys();
        request.remote().stage = Stage::Queued;
        // The fragments of one message must follow each other, and a put's notification must follow
        // the put.
        let started =
            self.sends.pop_front_if(|head| head.has_started() || head.is_guarded_notice());
        self.sends.push_front(request);
        if let Some(head) = started {
            self.sends.push_front(head);
        }
        self.single_limit = 0;
        state.schedule(self);
    }

    /// Sends puts as messages that the adapter had reported done, and has given back.
    pub fn retry_unlanded(&mut self, puts: Vec<UnlandedPut>, state: &mut State) {
        for UnlandedPut { region, address, mut bytes, .. } in puts.into_iter().rev() {
            let what = What::Put { region, address, notify: false, keys: Rkeys::default() };
            let task = Task::Remote(Remote::new(EndpointKey::default(), what, Delivery::Eager));
            let data = Data::contiguous(bytes.as_mut_ptr(), bytes.len());
            // SAFETY: `data` points into `bytes`, which the purpose keeps alive.
            self.retry(unsafe { internal::request(Purpose::Copy(bytes), data, task) }, state);
        }
    }

    /// Whether all the puts that the adapter has taken have landed or failed. If not, the lane is
    /// flushed.
    pub fn flush_offloads(&mut self, state: &mut State) -> bool {
        while self.has_unflushed_puts()
            && let Some(Lanes { messages: lane, .. }) = &mut self.lanes
        {
            let flush = &mut self.work.make().offloads.flush;
            if let Some(ticket) = flush.take_if(|ticket| lane.is_complete(*ticket)) {
                if let Err(status) = lane.outcome(ticket) {
                    self.lose_accesses(EndpointKey::default(), (status, 0), state);
                }
            } else if flush.is_some() {
                return false;
            } else {
                self.accesses.has_put = false;
                if let Posted::Pending(ticket) = lane.flush() {
                    *flush = Some(ticket);
                }
            }
        }
        true
    }

    /// Takes the selected requests from the adapter, once that is done with their buffers.
    pub fn stop_offloads(
        &mut self,
        selected: impl Fn(&Active) -> bool,
        state: &mut State,
    ) -> Vec<Active> {
        let Some((offloads, lane)) = self.offloading() else { return Vec::new() };
        let (running, waiting): (VecDeque<_>, VecDeque<_>);
        (running, offloads.running) = std::mem::take(&mut offloads.running)
            .into_iter()
            .partition(|(_, request, _)| selected(request));
        (waiting, offloads.waiting) = std::mem::take(&mut offloads.waiting)
            .into_iter()
            .partition(|(request, ..)| selected(request));
        if !running.is_empty() {
            lane.detach();
        }
        running.iter().for_each(|&(ticket, ..)| _ = lane.outcome(ticket));
        let running = running.into_iter().map(|(_, request, rts)| (request, rts));
        let stop = |(request, rts): (Active, Option<Rts>)| {
            if let Some(rts) = rts {
                self.send_control(ControlMessage::ats(rts.id, Status::Canceled), state);
            }
            request
        };
        running
            .chain(waiting.into_iter().map(|(request, rts, _)| (request, Some(rts))))
            .map(stop)
            .collect()
    }

    /// Keeps the receiver from trusting what it reads of these sends from now on.
    pub fn revoke_exposures(&mut self, sends: &[Active]) {
        let count = self.revocations.wrapping_add(1);
        if let Some((offloads, lane)) = self.offloading()
            && sends
                .iter()
                .any(|send| matches!(offloads.exposures.get(&send.address()), Some(Some(_))))
        {
            lane.revoke(count.into());
            self.revocations = count;
        }
    }
}
