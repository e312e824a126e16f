//! Closing an endpoint, and what that does to its counterpart.
//!
//! An orderly close waits for the endpoint's requests. A send that no receive has matched could
//! keep it waiting forever, so the peer is asked to [deposit](crate::protocol::Deposits) its data:
//! to fetch it into its own memory. A send that the close does not wait for is *detached*: its RTS
//! stays valid for as long as the connection lasts.

use std::time::Duration;

use ucs::{Error, Status};
use uct::Endpoint;

use super::table::{CALLED, Condition, counterpart};
use crate::engine::internal::{self, Purpose};
use crate::engine::{Api, Core, EndpointKey, Peer, PeerKey, State};
use crate::protocol::ControlMessage;
use crate::request::{Active, Data, Remote, Stage, TagKind, Task, What};

/// How long a close in C waits for the peer to take the sends that it has not received.
const DEPOSIT_PATIENCE: Duration = Duration::from_millis(250);

pub(super) fn closed_by_peer() -> Error {
    Error::new(Status::ConnectionReset, "the peer has closed its endpoint")
}

/// What the reader of a stream is told after the last byte, when the writer has closed its
/// endpoint.
pub(super) fn stream_end(is_aborted: bool) -> Error {
    match is_aborted {
        true => Error::new(
            Status::NotConnected,
            "the stream was cut short: the peer has aborted its endpoint",
        ),
        false => closed_by_peer(),
    }
}

impl Core {
    /// Closes an endpoint that has no requests. Its counterpart may be reading the stream, so the
    /// peer is told if there is a connection.
    pub fn close_unused_endpoint(&mut self, key: EndpointKey, is_aborted: bool) {
        match self.peer_at(key).and_then(|peer| self.peers.get_mut(peer)) {
            Some(peer) if !peer.release.holds_sends() => {
                peer.announce_close(key, is_aborted, &mut self.state)
            }
            _ => self.state.close_endpoint(key),
        }
    }

    /// The peer at the address of an endpoint that is not closed, even if the endpoint was never
    /// used.
    pub(super) fn peer_at(&self, key: EndpointKey) -> Option<PeerKey> {
        let record = self.state.endpoints.get(key).filter(|r| r.condition != Condition::Closed)?;
        match self.peers.contains_key(record.peer) {
            true => Some(record.peer),
            false => self.by_id.get(&record.address.as_ref()?.id()).copied(),
        }
    }

    /// Ends a close's wait for the peer to take its sends. From now on it waits only for rendezvous
    /// sends that replace eager ones, and that the application still waits for.
    pub fn stop_waiting_for_receives(&mut self, key: EndpointKey) {
        let Some(peer) = self.peer_at(key).and_then(|peer| self.peers.get_mut(peer)) else {
            return;
        };
        let state = &mut self.state;
        let is_left =
            |send: &Remote| !send.expects_buffering || send.is_abandoned || send.is_withdrawn;
        peer.detach_sends(key, is_left, state);
        if state.endpoints.has_requests(key) {
            return state.deadlines.closes.start(key, DEPOSIT_PATIENCE);
        }
        if peer.accesses.is_unconfirmed() {
            return peer.resume_close(key, state);
        }
        // The data of the detached sends may fill the lane, so the close does not go through it.
        let closers = &mut peer.work.make().closers;
        let close = closers.extract_if(.., |close| close.belongs_to(key)).next();
        if let Some(mut close) = close {
            peer.report_failures(&mut close, state);
            peer.announce_close(key, false, state);
            peer.conclude(close, state);
        }
    }
}

impl Peer {
    /// Whether a close that has reached the head of the send queue must wait for its endpoint's
    /// requests.
    pub fn must_delay_close(&mut self, key: EndpointKey, state: &mut State) -> bool {
        if state.endpoints.has_requests(key) {
            self.detach_unwanted_sends(key, state);
        }
        if !state.endpoints.has_requests(key) {
            return false;
        }
        self.send_control(ControlMessage::Deposit(state.endpoints.channel(key)), state);
        if state.api == Api::C {
            state.deadlines.closes.start(key, DEPOSIT_PATIENCE);
        }
        true
    }

    /// A send was cancelled or abandoned, so a close that waits for it may go on.
    pub fn reconsider_close(&mut self, send: &mut Remote, state: &mut State) {
        let key = send.endpoint;
        let is_waited_for =
            self.work.has(|work| work.closers.iter().any(|close| close.belongs_to(key)));
        if is_waited_for && is_unwanted(send, state.api) {
            state.endpoints.disown(send);
            if !state.endpoints.has_requests(key) {
                self.resume_close(key, state);
            }
        }
    }

    fn detach_unwanted_sends(&mut self, key: EndpointKey, state: &mut State) {
        let api = state.api;
        self.detach_sends(key, |send| send.stage.is_unmatched() && is_unwanted(send, api), state);
    }

    /// Detaches the selected rendezvous and synchronous sends from an endpoint.
    fn detach_sends(
        &mut self,
        key: EndpointKey,
        selected: impl Fn(&Remote) -> bool,
        state: &mut State,
    ) {
        let Some(work) = self.work.get_mut() else { return };
        let (mut has_freed, is_c) = (false, state.api == Api::C);
        // Returns whether the send needs a copy of its data: a program in C that has freed the
        // request may take the close to free the buffer.
        let mut detach = |request: &mut Active| {
            let send = request.remote();
            if send.endpoint != key || send.id == 0 || send.what.is_access() || !selected(send) {
                return false;
            }
            let is_freed = send.is_abandoned && is_c;
            has_freed |= is_freed;
            self.owes_data |= is_freed && !send.is_withdrawn && !is_synchronous(send);
            state.endpoints.disown(send);
            is_freed && request.data.remaining() > 0
        };
        let mut to_copy: Vec<_> =
            work.awaiting.places().filter_map(|place| place.take_if(&mut detach)).collect();
        for mut send in std::mem::take(&mut work.transfers) {
            if detach(&mut send) { to_copy.push(send) } else { work.transfers.push_back(send) }
        }
        work.tickets.queues().into_iter().flatten().for_each(|(_, send)| _ = detach(send));
        if let Some(lanes) = self.lanes.as_mut().filter(|_| has_freed) {
            lanes.messages.detach();
            self.revoke(&to_copy);
        }
        to_copy.into_iter().for_each(|send| self.send_from_copy(send, state));
    }

    /// Ends a send, and continues it from a copy of its remaining data, under the same request id.
    fn send_from_copy(&mut self, mut send: Active, state: &mut State) {
        let (done, len, mut bytes) = (send.data.done(), send.data.remaining(), Vec::<u8>::new());
        match bytes.try_reserve_exact(len) {
            // SAFETY: the vector has room for `len` bytes.
            Ok(()) => unsafe { send.load_into(bytes.as_mut_ptr()) },
            Err(_) => send.outcome = Status::NoMemory,
        }
        let (tag, &mut Remote { id, stage, .. }) = (send.tag, send.remote());
        if send.outcome.is_error() {
            let control = match stage {
                Stage::Sending { receiver, .. } => ControlMessage::ats(receiver, Status::Canceled),
                _ => ControlMessage::Cancel { id, tag },
            };
            self.send_control(control, state);
            return self.conclude(send, state);
        }
        self.work.make().offloads.release(&send);
        // The offsets of a transfer count from the start of the message.
        let mut data = Data::contiguous(bytes.as_mut_ptr().wrapping_sub(done), done + len);
        data.skip(done);
        let task = std::mem::replace(&mut send.task, Task::Committed);
        // SAFETY: `Purpose::Copy` owns the bytes ahead of the cursor, which never goes back.
        let mut copy = unsafe { internal::request(Purpose::Copy(bytes), data, task) };
        copy.tag = tag;
        match stage {
            Stage::Sending { .. } => self.work.make().transfers.push_back(copy),
            _ => self.await_answer(copy),
        }
        state.finish(send, Status::Canceled);
    }

    /// Closes an endpoint that has nothing more to send, and tells its counterpart.
    pub fn announce_close(&mut self, key: EndpointKey, is_aborted: bool, state: &mut State) {
        let channel = state.endpoints.channel(key);
        state.close_endpoint(key);
        self.tell_of_close(channel, is_aborted, state);
    }

    pub(super) fn tell_of_close(&mut self, channel: u64, is_aborted: bool, state: &mut State) {
        if channel & CALLED != 0 {
            self.end_incoming(counterpart(channel), state);
            self.report_executed(state);
            self.expect_release(is_aborted, state);
        }
        self.send_control(ControlMessage::Closed { channel, is_aborted }, state);
        self.release.endpoint_closed();
        state.schedule(self);
    }

    /// The peer's endpoint on `channel` closes with this side's, and will end its sends when it
    /// learns of that. So this tells it which sends are matched and go on, and drops the RTS of
    /// each other one.
    fn end_incoming(&mut self, channel: u64, state: &mut State) {
        let moving =
            self.work.get().map(|work| work.pulls.rts_list().chain(work.offloads.receives()));
        let matched = moving.into_iter().flatten().filter(|rts| rts.channel == channel);
        for id in matched.map(|rts| rts.id).collect::<Vec<_>>() {
            self.send_control(ControlMessage::Matched(id), state);
        }
        self.drop_unmatched_rts(channel, state);
    }

    /// Handles the close of a peer's endpoint. That ends the local counterpart's stream, and the
    /// counterpart itself if the two were connected through a listener.
    pub fn handle_closed(&mut self, channel: u64, is_aborted: bool, state: &mut State) {
        let Some(id) = self.id() else { return };
        if is_aborted {
            self.handle_abort(channel, state);
        }
        state.endpoints.note_close(id, channel, is_aborted);
        let Some(key) = state.endpoints.paired(id, channel) else { return };
        let (error, is_connection) = (closed_by_peer(), channel & CALLED != 0);
        state.end_stream(key, &stream_end(is_aborted));
        let Some(record) = state.endpoints.get_mut(key) else { return };
        (record.is_counterpart_closed, record.is_peer_closed) = (true, is_connection);
        // When a worker is connected to itself, the receiving side handles the close, but the
        // sending side has the requests.
        if record.peer == self.key {
            self.end_unwanted_requests(key, (is_connection, is_aborted), &error, state);
        }
        if is_connection {
            self.release.endpoint_closed();
            state.fail_endpoint(key, &error, true);
        } else {
            // If this turns out to be its only handle, releasing it closes the endpoint.
            state.endpoints.retain(key);
            state.released.push(key);
            state.has_work = true;
        }
    }
}

/// Whether a close does not wait for an unmatched send at all: it is being cancelled, or only a
/// receive could complete it and nobody has asked to wait for that.
fn is_unwanted(send: &Remote, api: Api) -> bool {
    send.stage == Stage::Canceling || is_synchronous(send) && (send.is_abandoned || api == Api::C)
}

fn is_synchronous(send: &Remote) -> bool {
    matches!(send.what, What::Tag(TagKind::Synchronous))
}
