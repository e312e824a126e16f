//! Withdrawing requests: one that has not been matched, or any selection of a peer's.

use std::ptr::NonNull;

use ucs::Status;
use uct::Endpoint;

use super::{Core, Peer, State};
use crate::protocol::ControlMessage;
use crate::request::{Active, FlushKind, Remote, Request, Stage, TagKind, Task, What};

impl Core {
    /// Withdraws a request if it has had no effect yet. Once its RTS is sent, the peer decides, so
    /// it may still complete normally.
    ///
    /// # Safety
    /// The request is valid, and was posted on this engine.
    pub unsafe fn cancel(&mut self, request: NonNull<Request>) {
        let Self { peers, state, .. } = self;
        // SAFETY: the request is valid, as this function requires, and the body is not used once
        // the request has been moved.
        let Some(body) = (unsafe { Active::peek(request) }) else { return };
        let (tag, is_untouched) = (body.tag, body.data.done() == 0);
        match &mut body.task {
            Task::Posted { .. } => {
                // SAFETY: a request whose task is `Posted` is in the matcher.
                let request = unsafe { state.matcher.withdraw(request) };
                state.finish(request, Status::Canceled);
            }
            &mut Task::Streaming { endpoint, .. } if is_untouched => {
                let Some(stream) = state.endpoints.stream(endpoint) else { return };
                // SAFETY: a request whose task is `Streaming` is among the stream's receives.
                let request = unsafe { stream.receives.remove(request) };
                state.finish(request, Status::Canceled);
            }
            Task::Remote(Remote {
                what: What::Tag(TagKind::Notice { .. }) | What::Flush(FlushKind::Close),
                ..
            }) => {}
            Task::Remote(remote) => {
                let Some(peer) =
                    state.endpoints.get(remote.endpoint).and_then(|e| peers.get_mut(e.peer))
                else {
                    return;
                };
                match (remote.stage, &remote.what) {
                    (Stage::Queued, _) => {
                        // SAFETY: a request at stage `Queued` is in the send queue of its
                        // endpoint's peer.
                        let mut request = unsafe { peer.sends.remove(request) };
                        (request.outcome, request.remote().is_withdrawn) = (Status::Canceled, true);
                        peer.conclude(request, state);
                        peer.refresh();
                    }
                    (Stage::RtsSent, What::Tag(_)) => {
                        remote.stage = Stage::Canceling;
                        peer.send_control(ControlMessage::Cancel { id: remote.id, tag }, state);
                        peer.reconsider_close(remote, state);
                    }
                    _ => {}
                }
            }
            _ => {}
        }
    }
}

impl Peer {
    /// Takes the selected requests out of every queue, so that nobody touches their buffers any
    /// more, and tells the peer what it would otherwise wait for.
    pub fn extract(
        &mut self,
        selected: impl Fn(&Active) -> bool,
        state: &mut State,
    ) -> Vec<Active> {
        if let Some(work) = self.work.get_mut() {
            work.answered.extract(&selected).for_each(|request| self.conclude(request, state));
        }
        let mut taken = self.stop_pulls(&selected, state);
        taken.extend(self.stop_offloads(&selected, state));
        if let Some(work) = self.work.get_mut() {
            taken.extend(work.closers.extract_if(.., |close| selected(close)));
            let places = work.awaiting.places();
            taken.extend(places.filter_map(|place| place.take_if(|request| selected(request))));
            taken.extend(work.transfers.extract(&selected));
        }
        taken.extend(self.sends.extract(&selected));
        for queue in self.work.get_mut().into_iter().flat_map(|work| work.tickets.queues()) {
            let picked: std::collections::VecDeque<_>;
            (picked, *queue) =
                std::mem::take(queue).into_iter().partition(|(_, request)| selected(request));
            taken.extend(picked.into_iter().map(|(_, request)| request));
        }
        if taken.iter().any(|request| request.is_message()) {
            self.revoke(&taken);
            if let Some(lanes) = &mut self.lanes {
                lanes.messages.detach();
            }
        }
        for request in &mut taken {
            let (tag, remote) = (request.tag, request.remote());
            match (remote.stage, &remote.what) {
                (Stage::Started, What::Stream) => {}
                (Stage::Started, _) => self.send_control(ControlMessage::Abort, state),
                (Stage::RtsSent, What::Tag(_)) => {
                    self.send_control(ControlMessage::Cancel { id: remote.id, tag }, state)
                }
                (Stage::Sending { receiver, .. }, _) => {
                    self.send_control(ControlMessage::ats(receiver, Status::Canceled), state)
                }
                _ => {}
            }
        }
        taken
    }

    /// Keeps the peer from trusting whatever it reads of these sends' buffers from now on.
    pub fn revoke(&mut self, sends: &[Active]) {
        if self.has_adapter() { self.revoke_exposures(sends) } else { self.revoke_addresses() }
    }
}
