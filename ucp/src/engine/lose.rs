//! The end of a connection. Every request that depends on it completes once, and every endpoint
//! that used it is told once.

use ucs::{Error, Result, Status};

use super::cancel;
use crate::core::{Accesses, Core, EndpointKey, FlushKind, Op, Peer, PeerKey, State, Window};
use crate::proto::{assembly, close, completion, connect, held, rma};

/// Handles the end of a connection. `why` is `Ok` if the peer left in good order. The transports no
/// longer know the connection.
pub fn connection(core: &mut Core, key: PeerKey, why: Result<()>) {
    let Some((peer, state)) = core.peer(key) else { return };
    state.budget.reclaim(&std::mem::take(&mut peer.allowance));
    state.backpressure.give_back(Window::memory(peer.window.granted));
    state.has_work |= state.budget.has_starved();
    state.connections -= usize::from(peer.lanes.is_some());
    completion::complete_tickets(peer, state);
    rma::serve_offloads(peer, state);
    peer.disconnect.end(&state.pending_disconnects);
    let was_agreed = peer.disconnect.holds_sends() && !peer.has_pending_error;
    let has_users =
        peer.id().is_some_and(|id| state.endpoints.of_peer(id).any(|(_, e)| e.peer == key));
    let why = peer.pending_error().map_or(why, Err);
    let (id, is_orderly) = (peer.id(), why.is_ok());
    let error = why.err().unwrap_or_else(|| {
        let peer = id.map(|id| id.to_string()).unwrap_or_default();
        Error::new(Status::ConnectionReset, format!("{peer} has left"))
    });
    if was_agreed && (has_users || !peer.sends.is_empty()) {
        return start_over(core, key, &error, is_orderly);
    }
    let is_unconfirmed = peer.accesses.is_unconfirmed() || peer.has_unflushed_puts();
    if !was_agreed && is_unconfirmed || !is_orderly && peer.accesses.has_written {
        completion::lose_accesses(peer, EndpointKey::default(), state.end_for(&error), state);
    }
    fail_all(peer, &error, is_orderly, state);
    held::drop_excess(peer, state);
    // The far end of a loopback connection has no endpoints of its own.
    if !was_agreed && id.is_none_or(|id| id == id.worker()) {
        close::fail_endpoints(state, key, id, &error, is_orderly);
    }
    core.peers.remove(key, &mut core.state.endpoints);
}

/// Has a new connection made for the sends that were held. The peer gets a new key, so that what
/// still refers to the old connection, such as an RTS that a probe took, cannot act on the new.
fn start_over(core: &mut Core, old_key: PeerKey, error: &Error, is_orderly: bool) {
    let Some(mut old) = core.peers.remove(old_key, &mut core.state.endpoints) else { return };
    let key = core.peers.add();
    let (peer, state) = (&mut core.peers[key], &mut core.state);
    peer.sends = std::mem::take(&mut old.sends);
    // The other side may have sent more after it proposed the end, and then died.
    fail_all(&mut old, error, is_orderly, state);
    (peer.fences, peer.unfenced) = (old.fences, old.unfenced);
    peer.accesses = Accesses { is_mapped: old.accesses.is_mapped, ..Accesses::default() };
    peer.is_addressed = old.is_addressed;
    if let Some(identity) = old.identity {
        core.peers.identify(key, identity);
    }
    let peer = &mut core.peers[key];
    if let Some(id) = peer.id() {
        let users = state.endpoints.of_peer(id).filter(|(_, record)| record.peer == old_key);
        let users: Vec<_> = users.map(|(endpoint, _)| endpoint).collect();
        for endpoint in users {
            state.endpoints.attach(endpoint, key);
            connect::announce_acceptance(peer, endpoint, state);
        }
    }
    state.mark_unflushed(peer);
    connect::want_connection(peer, state);
}

pub fn fail_all(peer: &mut Peer, error: &Error, is_orderly: bool, state: &mut State) {
    let end = state.end_for(error);
    assembly::abandon(peer, end, state);
    let requests = cancel::withdraw(peer, &|_| true, state);
    let (messages, flushes): (Vec<_>, Vec<_>) = requests.into_iter().partition(|r| r.is_message());
    // A peer that left in good order had all that it wanted, unless something was still under way.
    let mut lost_nothing = is_orderly;
    for mut request in messages {
        (request.outcome, request.cause) = end;
        let remote = request.remote();
        lost_nothing &= remote.is_withdrawn;
        if remote.is_covered_by_flush() {
            completion::lose_accesses(peer, remote.endpoint, end, state);
        }
        completion::conclude(peer, request, state);
    }
    for mut request in flushes {
        completion::report_failures(peer, &mut request, state);
        if !lost_nothing {
            (request.outcome, request.cause) = end;
        }
        if let Op::Flush(FlushKind::Close) = request.remote().op {
            close::free_endpoint(state, request.remote().endpoint);
        }
        completion::conclude(peer, request, state);
    }
}
