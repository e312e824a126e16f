//! The work that no call asks for: what could not be done while one peer was borrowed, the timers,
//! and freeing unused memory.

use std::time::{Duration, Instant};

use ucs::Status;

use super::{flushes, give_back};
use crate::core::request::internal;
use crate::core::{
    Condition, Core, Deferred, End, EndpointKey, Event, FlushKind, Memory, Peer, Purpose, State,
    Stored, Task, Timer,
};
use crate::proto::{backpressure, close, credit, disconnect, rendezvous, stream, tag, unanswered};

/// Memory is freed after it has been unused for one to two of these intervals.
const TRIM_INTERVAL: Duration = Duration::from_secs(1);
const PEERS_TRIMMED_PER_TICK: usize = 16;

/// Does what could not be done while one peer was borrowed. Returns the number of events.
pub fn run_deferred_work(core: &mut Core) -> usize {
    let mut events = 0;
    while let Some(work) = core.state.next_deferred() {
        match work {
            Deferred::Internal(purpose, end, message) => {
                finish_internal(core, purpose, end, message)
            }
            Deferred::DroppedReceive(request, key, callback) => {
                give_back::finish_dropped_receive(&mut core.state, request, key, callback)
            }
            Deferred::Stream(key) => stream::feed(core, key),
            Deferred::Unwanted(piece) => tag::drop_held(core, piece, Status::ConnectionReset),
            Deferred::Release(endpoint) => release_endpoint(core, endpoint),
        }
        events += 1;
    }
    events
}

fn finish_internal(core: &mut Core, purpose: Purpose, end: End, message: Option<Stored>) {
    match purpose {
        Purpose::Background => {}
        Purpose::Access(peer) => {
            if let Some(peer) = core.peers.get_mut(peer) {
                peer.held -= 1;
            }
        }
        Purpose::Bounce(key) => {
            rendezvous::finish_bounce(&mut core.state, key, (message, end));
            stream::resume_waiting(&mut core.state);
        }
        Purpose::StreamPiece(endpoint) => stream::finish_fetch(core, endpoint, message),
        Purpose::FlushPart(key) => flushes::finish_part(&mut core.state, key, end),
    }
}

/// Releases one handle. With the last one the endpoint closes, unless the peer still needs it.
pub fn release_endpoint(core: &mut Core, key: EndpointKey) {
    let Some(record) = core.state.endpoints.get_mut(key) else { return };
    record.handles = record.handles.saturating_sub(1);
    match record.condition() {
        _ if record.handles > 0 => {}
        Condition::Open if record.ends_with_its_handles() => {
            let close = internal::request(Purpose::Background, Memory::None, Task::Committed);
            flushes::post(core, close, key, FlushKind::Close);
        }
        Condition::Open | Condition::Closing => {}
        Condition::Failed(..) if !record.is_owned && record.has_data() => {}
        Condition::Failed(..) | Condition::Closed => close::free_endpoint(&mut core.state, key),
    }
}

/// The next time at which the engine has something to do.
pub fn deadline(core: &Core) -> Option<Instant> {
    core.state.deadlines.deadline().into_iter().chain(standstill_deadline(&core.state)).min()
}

/// An application that computes does not stand still, so its budget does not grow meanwhile.
fn standstill_deadline(state: &State) -> Option<Instant> {
    state.backpressure.deadline().filter(|_| !state.is_async())
}

/// Whether a peer's death would end a request, or be reported to the application.
pub fn needs_keepalive(core: &Core) -> bool {
    let is_awaited = |peer: &Peer| !peer.is_idle() || peer.work.has(|it| !it.closers.is_empty());
    core.state.endpoints.await_failure() || core.peers.values().any(is_awaited)
}

/// Has the next progress run the timers, if one has expired.
pub fn check_timers(core: &mut Core) {
    if deadline(core).is_some_and(|deadline| deadline <= core.state.clock.now()) {
        (core.state.deadlines.is_due, core.state.has_work) = (true, true);
    }
}

/// Returns the number of events.
#[cold]
pub fn run_timers(core: &mut Core) -> usize {
    core.state.deadlines.is_due = false;
    let (now, mut events) = (core.state.clock.now(), 0);
    while let Some(timer) = core.state.deadlines.take_expired(now) {
        match timer {
            Timer::Close(endpoint) => close::stop_waiting_for_receives(core, endpoint),
            Timer::Disconnect { peer, is_aborted } => disconnect::force(core, peer, is_aborted),
            Timer::Stall { peer, answers, period } => {
                events += unanswered::check(core, peer, answers, period)
            }
            Timer::Unconnected { peer, period } => {
                events += unanswered::check_unconnected(core, peer, period)
            }
        }
    }
    if standstill_deadline(&core.state).is_some_and(|deadline| deadline <= now) {
        backpressure::check(core, now);
    }
    events
}

/// Frees unused memory, a few peers at a time.
pub fn trim(core: &mut Core) {
    const KEPT: usize = 64;
    let now = core.state.clock.now();
    if core.to_trim.is_empty() && now - core.last_trim >= TRIM_INTERVAL {
        core.last_trim = now;
        core.state.trim(&core.peers);
        core.state.context.transport.trim_device_memory(TRIM_INTERVAL);
        core.to_trim.extend(core.peers.keys());
        core.state.upcalls.push_event(Event::Trim);
    }
    for key in core.to_trim.drain(core.to_trim.len().saturating_sub(PEERS_TRIMMED_PER_TICK)..) {
        if let Some(peer) = core.peers.get_mut(key) {
            trim_peer(peer, &mut core.state);
        }
    }
    if core.to_trim.is_empty() {
        core.to_trim.shrink_to(KEPT);
    }
}

/// Returns the credit, window and memory that are left unused after a busy period.
fn trim_peer(peer: &mut Peer, state: &mut State) {
    let Some(lanes) = &mut peer.lanes else { return };
    lanes.trim();
    credit::return_surplus(peer, state);
    if let (0, Some(work)) = (peer.held, peer.work.get_mut()) {
        work.aborted.clear();
    }
    disconnect::propose(peer, state);
    // This forgets the ticket of a control message that has left.
    peer.is_control_sent();
    peer.work.trim();
}
