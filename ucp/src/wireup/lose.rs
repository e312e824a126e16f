//! When a connection has ended: every request that depends on it completes once, and every endpoint
//! that used it is told once.

use std::time::{Duration, Instant};

use ucs::{Error, Result, Status};

use crate::engine::{Core, EndpointKey, Engine, Peer, PeerKey, State};
use crate::protocol::Window;
use crate::request::{FlushKind, What};
use crate::rma::Accesses;

/// How long a worker that is dropped tries to send the answers that its peers wait for.
const LINGER: Duration = Duration::from_secs(1);

/// How long it waits for its peers to take the freed sends that a close has left with it.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(5);

impl Core {
    /// `why` is `Ok` if the peer left in good order. The transports no longer know the connection.
    pub fn lose_connection(&mut self, key: PeerKey, why: Result<()>) {
        let (Some(peer), state) = (self.peers.get_mut(key), &mut self.state) else { return };
        state.budget.reclaim(&std::mem::take(&mut peer.allowance));
        state.shortage.give_back(Window::memory(peer.window.granted));
        state.has_work |= state.budget.has_starved();
        state.connections -= usize::from(peer.lanes.is_some());
        peer.complete_tickets(state);
        peer.serve_offloads(state);
        peer.release.end(&state.pending_disconnects);
        let was_agreed = peer.release.holds_sends() && !peer.has_pending_error;
        let has_users =
            peer.id().is_some_and(|id| state.endpoints.of_peer(id).any(|(_, e)| e.peer == key));
        let why = peer.pending_error().map_or(why, Err);
        let (id, is_orderly) = (peer.id(), why.is_ok());
        let error = why.err().unwrap_or_else(|| {
            let peer = id.map(|id| id.to_string()).unwrap_or_default();
            Error::new(Status::ConnectionReset, format!("{peer} has left"))
        });
        if was_agreed && (has_users || !peer.sends.is_empty()) {
            return self.start_over(key, &error, is_orderly);
        }
        let is_in_doubt = peer.accesses.is_unconfirmed() || peer.has_unflushed_puts();
        if !was_agreed && is_in_doubt || !is_orderly && peer.accesses.has_written {
            peer.lose_accesses(
                EndpointKey::default(),
                (error.status(), state.record(&error)),
                state,
            );
        }
        peer.fail_all(&error, is_orderly, state);
        peer.drop_excess(state);
        // The far end of a loopback connection has no endpoints of its own.
        if !was_agreed && id.is_none_or(|id| id == id.worker()) {
            state.fail_endpoints(key, id, &error, is_orderly);
        }
        if let Some(id) = id {
            self.by_id.remove(&id);
        }
        self.peers.remove(key, &mut self.state);
    }

    /// Has a new connection made for the sends that were held. The peer gets a new key, so that
    /// what still refers to the old connection, such as an RTS that a probe took, cannot act on the
    /// new.
    fn start_over(&mut self, old_key: PeerKey, error: &Error, is_orderly: bool) {
        let Some(mut old) = self.peers.remove(old_key, &mut self.state) else { return };
        let key = self.new_peer();
        let (peer, state) = (&mut self.peers[key], &mut self.state);
        peer.sends = std::mem::take(&mut old.sends);
        // The other side may have sent more after it proposed the end, and then died.
        old.fail_all(error, is_orderly, state);
        (peer.fences, peer.unfenced) = (old.fences, old.unfenced);
        peer.accesses = Accesses { is_mapped: old.accesses.is_mapped, ..Accesses::default() };
        (peer.identity, peer.is_addressed) = (old.identity, old.is_addressed);
        if let Some(id) = peer.id() {
            self.by_id.insert(id, key);
            let users = state.endpoints.of_peer(id).filter(|(_, record)| record.peer == old_key);
            let users: Vec<_> = users.map(|(endpoint, _)| endpoint).collect();
            for endpoint in users {
                state.endpoints.attach(endpoint, key);
                peer.announce_acceptance(endpoint, state);
            }
        }
        peer.mark_unflushed(state);
        peer.want_connection(state);
    }
}

impl Peer {
    fn has_undelivered_sends(&self) -> bool {
        self.owes_data && self.work.has(|work| work.awaiting.count() > 0)
    }

    fn fail_all(&mut self, error: &Error, is_orderly: bool, state: &mut State) {
        let cause = state.record(error);
        self.abandon_assembly(error.status(), cause, state);
        let (end, requests) = ((error.status(), cause), self.extract(|_| true, state));
        let (messages, flushes): (Vec<_>, Vec<_>) =
            requests.into_iter().partition(|r| r.is_message());
        // A peer that left in good order had all that it wanted, unless something was still under
        // way.
        let mut lost_nothing = is_orderly;
        for mut request in messages {
            (request.outcome, request.cause) = end;
            let remote = request.remote();
            lost_nothing &= remote.is_withdrawn;
            if remote.is_covered_by_flush() {
                self.lose_accesses(remote.endpoint, end, state);
            }
            self.conclude(request, state);
        }
        for mut request in flushes {
            self.report_failures(&mut request, state);
            if !lost_nothing {
                (request.outcome, request.cause) = end;
            }
            if let What::Flush(FlushKind::Close) = request.remote().what {
                state.close_endpoint(request.remote().endpoint);
            }
            self.conclude(request, state);
        }
    }
}

impl Engine {
    /// Ends every connection and completes every request, before the worker is dropped.
    pub fn shut_down(&mut self) {
        let Core { peers, state, .. } = &mut self.core;
        peers.values_mut().for_each(|peer| peer.report_executed(state));
        let start = Instant::now();
        let is_waited_for = |peer: &Peer| {
            peer.lanes.is_some() && peer.has_pending_control() && start.elapsed() < LINGER
                || peer.has_undelivered_sends() && start.elapsed() < DELIVERY_PATIENCE
        };
        while self.core.peers.values().any(|peer| is_waited_for(peer)) {
            if self.progress() == 0 {
                std::thread::yield_now();
            }
        }
        let error = Error::new(Status::Canceled, "the worker was dropped");
        let Core { peers, state, .. } = &mut self.core;
        for peer in peers.values_mut() {
            if peer.sends.search(|send| send.is_message().then_some(())).is_some() {
                ucs::warn!(
                    "the worker is dropped with messages that it has not sent; close their endpoints first"
                );
            }
            if peer.has_undelivered_sends() {
                ucs::warn!(
                    "the worker is dropped with freed sends that their receiver has not taken"
                );
            }
            peer.fail_all(&error, false, state);
        }
        state.close_all_endpoints();
        state.matcher.take_posted().for_each(|request| state.fail(request, &error));
        state.matcher.take_all(|_| true).for_each(|message| state.discard(message));
        state.upcalls.take_messages().into_iter().for_each(|message| state.discard(message));
        self.core.run_deferred_work();
        let state = &mut self.core.state;
        state.deposits.keys().into_iter().for_each(|key| state.drop_deposit(key));
    }
}
