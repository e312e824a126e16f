//! Ending an endpoint's requests without the peer's help: when the endpoint is aborted, when its
//! peer has been silent for too long, or when the peer has closed its side.
//!
//! An endpoint owns its sends, accesses and flushes, and the receives that have matched a message
//! of its counterpart.

use ucs::{Error, Status};
use uct::PeerId;

use super::table::{CALLED, Condition, counterpart};
use crate::engine::{Core, EndpointKey, Engine, Peer, Sender, State};
use crate::protocol::Rts;
use crate::request::{Active, Remote, Stage, What};

impl Engine {
    /// Closes an endpoint at once. Its requests complete as cancelled.
    pub fn abort_endpoint(&mut self, key: EndpointKey) {
        let core = &mut self.core;
        let Some(peer) = core.peer_at(key).and_then(|peer| core.peers.get_mut(peer)) else {
            return core.state.close_endpoint(key);
        };
        peer.end_requests(key, (Status::Canceled, 0), &mut core.state);
        let peer_key = peer.key;
        if core.state.endpoints.get(key).is_none_or(|record| record.peer != peer_key) {
            return core.close_unused_endpoint(key, true);
        }
        peer.announce_close(key, true, &mut core.state);
        // If the lane is full, only the end of the connection can tell the peer without more
        // progress.
        if !peer.is_control_sent() {
            core.release_unanswered(peer_key, true);
            if core.peers[peer_key].needs_wireup() {
                self.wire_up(peer_key);
            }
        }
    }
}

impl Core {
    /// Handles a peer that has been silent for the keepalive time. Its endpoints with error
    /// handling fail, and if it has no others, the connection ends.
    pub fn handle_silence(&mut self, id: PeerId, error: Error) {
        let Some(peer) = self.by_id.get(&id).and_then(|&key| self.peers.get_mut(key)) else {
            return;
        };
        let state = &mut self.state;
        let all = peer
            .endpoints(state)
            .filter(|(_, record)| !matches!(record.condition, Condition::Failed(_)));
        let (watchful, patient): (Vec<_>, Vec<_>) =
            all.partition(|(_, record)| record.handles_errors);
        let watchful: Vec<_> =
            watchful.into_iter().map(|(key, record)| (key, record.channel)).collect();
        if !patient.iter().any(|(_, record)| record.is_owned) && !watchful.is_empty() {
            return peer.fail_soon(error, state);
        }
        ucs::warn!(
            "{id} does not answer, and endpoints without error handling wait for it ({error})"
        );
        let end = (error.status(), state.record(&error));
        for (key, channel) in watchful {
            let is_closing =
                state.endpoints.get(key).is_some_and(|r| r.condition == Condition::Closing);
            peer.end_requests(key, end, state);
            match is_closing {
                true => state.close_endpoint(key),
                false => state.fail_endpoint(key, &error, false),
            }
            peer.tell_of_close(channel, true, state);
        }
    }
}

impl Peer {
    /// Ends all the requests of an endpoint at once. Other endpoints to the peer are not affected.
    fn end_requests(&mut self, key: EndpointKey, end: (Status, u32), state: &mut State) {
        let source = counterpart(state.endpoints.channel(key));
        let is_owned =
            |request: &Active| request.belongs_to(key) || request.is_receive_from(source);
        self.cancel_assembly(source, end, state);
        let mut has_lost = self.end_selected(is_owned, end, state) == Some(true);
        if self.is_last(key, state) && self.accesses.is_unconfirmed() {
            self.give_up_confirmation(state);
            has_lost = true;
        }
        if has_lost && end.0 != Status::Canceled {
            state.failures.record(key, self.key, end);
        }
        // The flushes of the worker that are under way cover the endpoint. Later ones do not.
        for group in state.flush_groups.values_mut().filter(|_| has_lost) {
            (group.request.outcome, group.request.cause) = end;
        }
    }

    /// Ends the selected requests. If there are any, returns whether a flush covers one of them.
    fn end_selected(
        &mut self,
        selected: impl Fn(&Active) -> bool,
        end: (Status, u32),
        state: &mut State,
    ) -> Option<bool> {
        self.complete_tickets(state);
        self.serve_offloads(state);
        self.disown_stuck_pulls(&selected, end, state);
        let mut is_covered = None;
        for mut request in self.extract(selected, state) {
            (request.outcome, request.cause) = end;
            let remote = request.remote();
            is_covered = is_covered.max(Some(remote.is_covered_by_flush()));
            remote.is_withdrawn = true;
            self.conclude(request, state);
        }
        self.refresh();
        is_covered
    }

    /// Whether no other endpoint can still need the peer's answers.
    fn is_last(&self, key: EndpointKey, state: &State) -> bool {
        self.endpoints(state).all(|(other, record)| other == key || record.is_peer_closed)
    }

    /// Stops flushes from waiting for the peer to confirm the accesses posted so far.
    fn give_up_confirmation(&mut self, state: &mut State) {
        self.accesses.confirm(u64::MAX);
        self.restart_flushes(|flush| flush.id != 0, state);
    }

    /// Ends the requests that an endpoint has for a closed counterpart: its stream sends, and, if
    /// the two were connected through a listener, all others but flushes and the matched sends
    /// whose receives go on.
    pub(super) fn end_unwanted_requests(
        &mut self,
        key: EndpointKey,
        (is_connection, is_aborted): (bool, bool),
        error: &Error,
        state: &mut State,
    ) {
        let is_unwanted = |remote: &Remote| match remote.what {
            What::Stream => remote.stage != Stage::Waiting || is_connection,
            What::Flush(_) => false,
            What::Tag(_) | What::Am { .. } if remote.id != 0 && !is_aborted => {
                is_connection && remote.stage.is_unmatched()
            }
            _ => is_connection,
        };
        let selected = |request: &Active| {
            request.as_remote().is_some_and(|remote| remote.endpoint == key && is_unwanted(remote))
        };
        let Some(record) = state.endpoints.get(key) else { return };
        let (is_closing, has_accessed) =
            (record.condition == Condition::Closing, record.has_accessed);
        let end = (error.status(), state.record(error));
        let ended = self.end_selected(selected, end, state);
        // A close also reports the loss of sends that await their receives.
        let mut has_lost = ended.is_some_and(|is_covered| is_covered || is_closing);
        has_lost |= is_connection && has_accessed && self.accesses.is_unconfirmed();
        if has_lost {
            state.failures.record(key, self.key, end);
        }
        if is_connection {
            self.restart_flushes(|flush| flush.endpoint == key, state);
            if self.is_last(key, state) {
                self.give_up_confirmation(state);
            }
        }
    }

    /// The peer has aborted its endpoint on `channel`, so no more data of its messages will come.
    pub(super) fn handle_abort(&mut self, channel: u64, state: &mut State) {
        let why = "the message's sender has aborted its endpoint";
        let end = (Status::Canceled, state.record(&Error::new(Status::Canceled, why)));
        self.end_selected(|request| request.is_receive_from(channel), end, state);
        self.drop_unmatched_rts(channel, state);
        if self.held > 0 {
            let aborted = &mut self.work.make().aborted;
            aborted.insert(channel);
            let count = aborted.len();
            self.check_held(count, state);
        }
    }

    /// Drops the unexpected messages from the peer's endpoint on `channel` whose sends are not
    /// complete.
    pub(super) fn drop_unmatched_rts(&mut self, channel: u64, state: &mut State) {
        if self.held == 0 && !self.has_held_synchronous {
            return;
        }
        let is_from = |sender| match sender {
            Sender::Rts(Rts { channel: from, .. }) | Sender::Match { channel: from, .. } => {
                from == channel
            }
            Sender::Nothing | Sender::Deposit(..) => false,
        };
        for rts in state.matcher.take_all(|held| held.peer == self.key && is_from(held.sender)) {
            self.refuse_held(&rts, Status::ConnectionReset, state);
            state.discard(rts);
        }
    }

    /// Whether the peer's endpoint on `channel` was connected through a listener to a local
    /// endpoint that is now closed.
    #[inline]
    fn is_disconnected(&self, channel: u64, state: &State) -> bool {
        channel & CALLED != 0
            && self.id().is_some_and(|id| state.endpoints.paired(id, channel).is_none())
    }

    /// Whether the data of an RTS from the peer's endpoint on `channel` may yet be fetched.
    #[inline]
    pub fn admits_rts(&mut self, channel: u64, state: &State) -> bool {
        // An endpoint for replies may take the channel of one that was aborted.
        if let Some(work) = self.work.get_mut().filter(|work| !work.aborted.is_empty()) {
            work.aborted.remove(&channel);
        }
        !self.is_disconnected(channel, state)
    }

    /// Whether the data of an unexpected RTS from `channel` can no longer be fetched.
    #[inline]
    pub fn has_ended(&self, channel: u64, state: &State) -> bool {
        self.is_disconnected(channel, state)
            || self.work.has(|work| !work.aborted.is_empty() && work.aborted.contains(&channel))
    }
}
