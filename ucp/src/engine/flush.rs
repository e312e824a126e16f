//! Fence, flush and close. Each is a request that takes its turn in the peer's queue of sends.
//!
//! At the head of the queue, a flush waits for the accesses that are in flight, and for an
//! adapter's puts to land. If puts or atomics were sent that no answer confirms, it asks the peer.
//! By then every access that it covers has ended, so it takes over their
//! [failures](super::failures). Then it flushes the lane. Only the accesses need the peer to
//! progress: for messages it is enough that the peer's host has them.

use slotmap::Key;
use ucs::Status;
use uct::{Endpoint, Pace, Posted};

use super::internal::{self, FlushGroup, Purpose};
use super::{Core, EndpointKey, Peer, State};
use crate::protocol::{ControlMessage, Delivery, Step};
use crate::request::{Active, FlushKind, Hook, Remote, Stage, Task, What};

fn task(endpoint: EndpointKey, kind: FlushKind) -> Task {
    Task::Remote(Remote::new(endpoint, What::Flush(kind), Delivery::Auto))
}

/// Whether anyone will see how a flush ends. Nobody does for a fence, or for a close in the
/// background.
fn is_watched(request: &Active, kind: FlushKind) -> bool {
    kind == FlushKind::Flush || !matches!(request.hook(), Hook::Internal)
}

impl Peer {
    /// Queues a flush or a close, unless the peer has closed its side and there is nothing to wait
    /// for.
    pub fn start_flush(&mut self, mut request: Active, state: &mut State) {
        let Remote { endpoint, what: What::Flush(kind), .. } = *request.remote() else { return };
        let is_close = kind == FlushKind::Close;
        if state.endpoints.is_peer_closed(endpoint)
            && !self.has_unflushed_puts()
            && !(is_close && state.endpoints.has_requests(endpoint))
        {
            let posted = self.flush_lane(&mut request, kind, state);
            return self.settle(request, posted, state);
        }
        if is_close && self.window.has_reported {
            self.send_control(ControlMessage::Deposit(state.endpoints.channel(endpoint)), state);
        }
        self.enqueue(request, state);
    }

    /// Starts the selected flushes again, because the answer that they wait for may never come.
    pub fn restart_flushes(&mut self, selected: impl Fn(&Remote) -> bool, state: &mut State) {
        let is_selected = |remote: &Remote| remote.what.is_flush() && selected(remote);
        for mut flush in self.extract(|request| request.as_remote().is_some_and(is_selected), state)
        {
            self.unname(&mut flush, state);
            let remote = flush.remote();
            self.is_fence_out &= !matches!(remote.what, What::Flush(FlushKind::Fence));
            remote.stage = Stage::Queued;
            self.start_flush(flush, state);
        }
    }

    pub fn send_flush(&mut self, request: &mut Active, kind: FlushKind, state: &mut State) -> Step {
        if self.accesses.in_flight > 0 || !self.flush_offloads(state) {
            return Step::Blocked;
        }
        let endpoint = request.remote().endpoint;
        request.remote().stage = Stage::Waiting;
        if kind == FlushKind::Close && self.must_delay_close(endpoint, state) {
            return Step::Awaits;
        }
        // A peer that has closed its side has said what it executed, and need not progress again.
        if self.accesses.is_unconfirmed() && !state.endpoints.is_peer_closed(endpoint) {
            let (id, posted) = (self.name(request, state), self.accesses.posted);
            if self.try_send_control(ControlMessage::Flush { id, posted }, Pace::Burst).is_none() {
                self.unname(request, state);
                return Step::Blocked;
            }
            (request.tag, self.is_fence_out) = (posted, kind == FlushKind::Fence);
            return Step::Awaits;
        }
        Step::Sent(self.flush_lane(request, kind, state))
    }

    /// The peer has dealt with all that came before a flush, and has reported what it refused.
    pub fn confirm_flush(&mut self, mut request: Active, state: &mut State) {
        self.unname(&mut request, state);
        self.accesses.confirm(request.tag);
        let kind =
            if let What::Flush(kind) = request.remote().what { kind } else { FlushKind::Flush };
        let posted = self.flush_lane(&mut request, kind, state);
        self.settle(request, posted, state);
    }

    fn flush_lane(&mut self, request: &mut Active, kind: FlushKind, state: &mut State) -> Posted {
        self.report_failures(request, state);
        self.accesses.has_written &= kind != FlushKind::Flush;
        let endpoint = request.remote().endpoint;
        let has_reader = kind != FlushKind::Fence && !state.endpoints.is_peer_closed(endpoint);
        let lanes = self.lanes.as_mut().filter(|_| has_reader);
        let posted = lanes.map_or(Posted::Done, |lanes| lanes.messages.flush());
        if kind == FlushKind::Close {
            self.announce_close(endpoint, false, state);
            if has_reader {
                request.remote().stage = Stage::Announced;
            }
        }
        posted
    }

    /// Fails a flush if something that it covers has failed.
    pub fn report_failures(&self, request: &mut Active, state: &mut State) {
        let Remote { what: What::Flush(kind), endpoint, .. } = *request.remote() else { return };
        match is_watched(request, kind) {
            true if endpoint.is_null() => state.failures.report_all(request, Some(self.key)),
            true => state.failures.report(request, endpoint),
            false => {}
        }
    }

    /// Makes the next flush of an endpoint fail. A null key means that the endpoint is unknown, so
    /// this applies to every endpoint that has accessed this peer.
    #[cold]
    pub fn lose_accesses(&self, endpoint: EndpointKey, end: (Status, u32), state: &mut State) {
        let mut endpoints = vec![endpoint];
        if endpoint.is_null() {
            let has_accessed = self.endpoints(state).filter(|(_, record)| record.has_accessed);
            endpoints.extend(has_accessed.map(|(key, _)| key));
        }
        endpoints.into_iter().for_each(|endpoint| state.failures.record(endpoint, self.key, end));
    }

    /// Whether a flush would have nothing to wait for.
    fn is_flushed(&mut self) -> bool {
        self.accesses.in_flight == 0
            && !self.accesses.is_unconfirmed()
            && !self.has_unflushed_puts()
            && self.sends.is_empty()
            && !self.has_pending_control()
            && self.lanes.as_mut().is_none_or(|lanes| lanes.messages.flush() == Posted::Done)
    }
}

impl Core {
    pub fn post_flush(&mut self, mut request: Active, key: EndpointKey, kind: FlushKind) {
        let Self { peers, state, .. } = self;
        std::sync::atomic::fence(std::sync::atomic::Ordering::AcqRel);
        state.failures.number(&mut request);
        let target = state.endpoints.flush_target(key, kind == FlushKind::Close);
        if let Some(peer) = target.as_ref().ok().and_then(|&peer| peers.get_mut(peer)) {
            request.task = task(key, kind);
            return peer.start_flush(request, state);
        }
        if is_watched(&request, kind) {
            state.failures.report(&mut request, key);
            state.failures.note_completion(&request);
        }
        match target {
            Ok(_) => {
                if kind == FlushKind::Close {
                    self.close_unused_endpoint(key, false);
                }
                self.state.complete(request);
            }
            Err(error) => {
                // One that is closing already is left to that close.
                if kind == FlushKind::Close && state.endpoints.failure(key).is_some() {
                    state.close_endpoint(key);
                }
                state.fail(request, &error);
            }
        }
    }

    pub fn post_flush_all(&mut self, mut request: Active) {
        let Self { peers, state, .. } = self;
        state.failures.number(&mut request);
        state.failures.report_all(&mut request, None);
        std::sync::atomic::fence(std::sync::atomic::Ordering::AcqRel);
        state.unflushed.retain(|&key| {
            peers.get_mut(key).is_some_and(|peer| {
                (peer.is_unflushed, peer.accesses.has_written) = (!peer.is_flushed(), false);
                peer.is_unflushed
            })
        });
        let (waiting, number) = (state.unflushed.len(), request.len);
        if waiting == 0 {
            state.failures.note_completion(&request);
            return state.complete(request);
        }
        request.task = Task::FlushAll { is_abandoned: false };
        let group = state.flush_groups.insert(FlushGroup { request, waiting });
        for index in 0..waiting {
            let mut part = internal::empty_request(
                Purpose::FlushPart(group),
                task(EndpointKey::default(), FlushKind::Flush),
            );
            part.len = number;
            peers[state.unflushed[index]].enqueue(part, state);
        }
    }

    /// Orders the accesses that were posted so far before those that are posted later.
    ///
    /// Direct accesses are done when they are posted. Those that go through the lane get a fence
    /// behind them, and until that is complete, later ones follow them through the queue.
    pub fn fence(&mut self) {
        let Self { peers, state, .. } = self;
        std::sync::atomic::fence(std::sync::atomic::Ordering::AcqRel);
        for index in 0..state.unflushed.len() {
            let Some(peer) = peers.get_mut(state.unflushed[index]) else { continue };
            if std::mem::take(&mut peer.unfenced) {
                peer.fences += 1;
                peer.enqueue(
                    internal::empty_request(
                        Purpose::Background,
                        task(EndpointKey::default(), FlushKind::Fence),
                    ),
                    state,
                );
            }
        }
    }
}
