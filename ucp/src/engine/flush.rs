//! Fence, flush and close. Each is a request that takes its turn in the peer's queue of sends.
//!
//! At the head of the queue it waits for the accesses that are in flight, and for an adapter's puts
//! to land. If puts or atomics were sent
//! that no answer confirms, it asks the peer. Then it flushes the lane. Only those accesses need
//! the peer to progress: for messages it is enough that the peer's host has them.

use ucs::Status;
use uct::{Endpoint, Pace, Posted};

use super::internal::{self, FlushGroup, Purpose};
use super::{Core, EndpointKey, Peer, State};
use crate::protocol::{Delivery, Note, Step};
use crate::request::{Active, FlushKind, Hook, Remote, Stage, Task, What};

fn task(endpoint: EndpointKey, kind: FlushKind) -> Task {
    Task::Remote(Remote::new(endpoint, What::Flush(kind), Delivery::Auto))
}

impl Peer {
    pub fn send_flush(&mut self, request: &mut Active, kind: FlushKind, state: &mut State) -> Step {
        if self.accesses.in_flight > 0 || !self.flush_offloads() {
            return Step::Blocked;
        }
        request.remote().stage = Stage::Waiting;
        if kind == FlushKind::Close && state.endpoints.has_requests(request.remote().endpoint) {
            self.deposit_offers(request.remote().endpoint, state);
            return Step::Awaits;
        }
        if self.accesses.unconfirmed {
            let id = self.name(request, state);
            if self.put_note(Note::Flush { id }, Pace::Burst).is_none() {
                self.unname(request, state);
                return Step::Blocked;
            }
            (self.accesses.unconfirmed, self.accesses.is_fence_out) =
                (false, kind == FlushKind::Fence);
            return Step::Awaits;
        }
        Step::Sent(self.flush_lane(request, kind, state))
    }

    /// The peer has carried out all that came before a flush, with this result.
    pub fn confirm_flush(&mut self, mut request: Active, status: Status, state: &mut State) {
        self.unname(&mut request, state);
        if status.is_error() {
            self.accesses.failure.get_or_insert(status);
        }
        let kind =
            if let What::Flush(kind) = request.remote().what { kind } else { FlushKind::Flush };
        let posted = self.flush_lane(&mut request, kind, state);
        self.settle(request, posted, state);
    }

    fn flush_lane(&mut self, request: &mut Active, kind: FlushKind, state: &mut State) -> Posted {
        let posted = self
            .link
            .as_mut()
            .filter(|_| kind != FlushKind::Fence)
            .map_or(Posted::Done, |link| link.messages.flush());
        if kind == FlushKind::Close {
            self.announce_close(request.remote().endpoint, state);
        }
        posted
    }

    /// A fence lets direct accesses go again. A flush reports an access that the peer refused, unless
    /// nobody would see that.
    pub fn finish_flush(&mut self, request: &mut Active, kind: FlushKind) {
        let is_background = kind == FlushKind::Close && matches!(request.hook(), Hook::Internal);
        if kind == FlushKind::Fence {
            (self.accesses.fences, self.accesses.is_fence_out) = (self.accesses.fences - 1, false);
        } else if request.outcome.is_error() {
            // It may have asked the peer, whose answer is now ignored.
            self.accesses.unconfirmed |= request.remote().stage != Stage::Queued;
        } else if !is_background && let Some(status) = self.accesses.failure.take() {
            request.note_failure(status);
        }
    }

    /// Whether a flush would have nothing to wait for or to report.
    fn is_flushed(&mut self) -> bool {
        let accesses = &self.accesses;
        let has_accesses =
            accesses.in_flight > 0 || accesses.unconfirmed || accesses.failure.is_some();
        !has_accesses
            && !self.has_unflushed_puts()
            && self.sends.is_empty()
            && !self.has_notes()
            && self.link.as_mut().is_none_or(|link| link.messages.flush() == Posted::Done)
    }
}

impl Core {
    pub fn post_flush(&mut self, mut request: Active, key: EndpointKey, kind: FlushKind) {
        let Self { peers, state, .. } = self;
        std::sync::atomic::fence(std::sync::atomic::Ordering::AcqRel);
        let peer = match state.endpoints.flush_target(key, kind == FlushKind::Close) {
            Ok(peer) => peers.get_mut(peer),
            Err(error) => {
                // One that is closing already is left to that close.
                if kind == FlushKind::Close && state.endpoints.failure(key).is_some() {
                    state.close_endpoint(key);
                }
                return state.fail(request, &error);
            }
        };
        match peer {
            Some(peer) => {
                request.task = task(key, kind);
                peer.enqueue(request, state);
            }
            None => {
                if kind == FlushKind::Close {
                    self.close_unused_endpoint(key);
                }
                self.state.complete(request);
            }
        }
    }

    pub fn post_flush_all(&mut self, mut request: Active) {
        let Self { peers, state, .. } = self;
        if let Some(error) = state.endpoints.lost_accesses.take() {
            (request.outcome, request.cause) = (error.status(), state.record(&error));
        }
        std::sync::atomic::fence(std::sync::atomic::Ordering::AcqRel);
        state.unflushed.retain(|&key| {
            peers.get_mut(key).is_some_and(|peer| {
                peer.is_unflushed = !peer.is_flushed();
                peer.is_unflushed
            })
        });
        let waiting = state.unflushed.len();
        if waiting == 0 {
            return state.complete(request);
        }
        let group = state.flush_groups.insert(FlushGroup { request, waiting });
        for index in 0..waiting {
            let part = internal::empty_request(
                Purpose::FlushPart(group),
                task(EndpointKey::default(), FlushKind::Flush),
            );
            peers[state.unflushed[index]].enqueue(part, state);
        }
    }

    /// Orders the accesses that were posted so far before those that are posted later.
    ///
    /// Direct accesses are done when they are posted. Those that travel get a fence
    /// behind them, and until that is complete, later ones follow them through the queue.
    pub fn fence(&mut self) {
        let Self { peers, state, .. } = self;
        std::sync::atomic::fence(std::sync::atomic::Ordering::AcqRel);
        for index in 0..state.unflushed.len() {
            let Some(peer) = peers.get_mut(state.unflushed[index]) else { continue };
            if std::mem::take(&mut peer.accesses.unfenced) {
                peer.accesses.fences += 1;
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
