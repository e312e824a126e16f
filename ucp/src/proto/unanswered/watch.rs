//! The timer of a peer that accesses wait for, and what is done when it expires.

use std::time::Duration;

use uct::{PeerRegions, Reach};

use super::stopped;
use crate::core::{Active, Core, Lanes, Op, Peer, PeerKey, Protocol, Remote, State, Timer, Work};

const FIRST_PERIOD: Duration = Duration::from_micros(20);
/// The period at whose end the peer is woken, which is also that of a peer that keeps answering.
const WAKE_PERIOD: Duration = Duration::from_micros(40);
/// From this period on, the peer may be stopped. Finding out takes some tens of microseconds.
const STOP_PERIOD: Duration = Duration::from_millis(2);
const LONGEST_PERIOD: Duration = Duration::from_millis(320);
/// A longer get is left to the peer's service thread, which then copies half of it.
const LONGEST_DIRECT_GET: usize = 4 << 20;
/// The gets that go through CMA at once, after one that got no answer. More than that many are left
/// to the peer until it may be stopped, since it answers them sooner than CMA reads them.
const DIRECT_GETS: u8 = 32;

/// Starts to watch a peer that accesses wait for.
#[inline]
pub fn watch(peer: &mut Peer, state: &mut State) {
    if !has_waiting_access(peer) {
        return;
    }
    if peer.lanes.is_none() {
        let was_stopped = peer.work.has(|work| work.watch.was_stopped);
        watch_unconnected(peer, if was_stopped { FIRST_PERIOD } else { STOP_PERIOD }, state);
    } else if is_on_host(peer) && !peer.work.has(|work| work.watch.has_timer) {
        start_timer(peer, FIRST_PERIOD, state);
    }
}

#[inline]
fn has_waiting_access(peer: &Peer) -> bool {
    let waits = |send: &Active| {
        stopped::is_access(send) || peer.work.has(|work| work.watch.has_queued_access)
    };
    peer.accesses.in_flight() > 0 || peer.sends.front_is(waits)
}

#[inline]
fn is_on_host(peer: &Peer) -> bool {
    peer.table().is_some_and(|table| table.messages.reach == Reach::Host)
}

fn awaits_answers(peer: &Peer) -> bool {
    has_waiting_access(peer) && is_on_host(peer)
}

#[cold]
fn watch_unconnected(peer: &mut Peer, period: Duration, state: &mut State) {
    if !std::mem::replace(&mut peer.work.make().watch.has_connect_timer, true) {
        let timer = Timer::Unconnected { peer: peer.key, period };
        state.deadlines.start(timer, state.clock.now() + period);
    }
}

/// Handles the timer of a peer that had no connection one `period` ago. Returns the number of events.
pub fn check_unconnected(core: &mut Core, key: PeerKey, period: Duration) -> usize {
    let Some((peer, state)) = core.peer(key) else { return 0 };
    let Some(Work { watch, .. }) = peer.work.get_mut() else { return 0 };
    watch.has_connect_timer = false;
    if peer.lanes.is_some() || peer.has_pending_error() || !has_waiting_access(peer) {
        return 0;
    }
    let find = |address| state.context.transport.unconnected_regions(address).map(Box::new);
    let regions =
        peer.work.make().watch.unconnected.take().or_else(|| peer.address().and_then(find));
    let lock = regions.as_ref().and_then(|regions| regions.lock_stopped(0));
    let watch = &mut peer.work.make().watch;
    (watch.unconnected, watch.was_stopped) = (regions, lock.is_some());
    let events = lock.map_or(0, |stopped| stopped::do_queued(peer, &stopped, state));
    if has_waiting_access(peer) {
        watch_unconnected(peer, LONGEST_PERIOD.min(2 * period), state);
    }
    events
}

#[cold]
fn start_timer(peer: &mut Peer, period: Duration, state: &mut State) {
    let watch = &mut peer.work.make().watch;
    let timer = Timer::Stall { peer: peer.key, answers: watch.answers, period };
    state.deadlines.start(timer, state.clock.now() + period);
    watch.has_timer = true;
}

/// Handles the timer of a peer that had given `answers` one `period` ago. Returns the number of events.
pub fn check(core: &mut Core, key: PeerKey, answers: u16, period: Duration) -> usize {
    let Some((peer, state)) = core.peer(key) else { return 0 };
    let is_copying = peer.work.has(|work| work.is_copying());
    let is_silent = peer.work.has(|work| work.watch.answers == answers) && !is_copying;
    let (mut events, in_flight) = (0, peer.accesses.in_flight());
    if is_silent && awaits_answers(peer) && peer.may_send() {
        if in_flight <= usize::from(DIRECT_GETS) || period >= STOP_PERIOD {
            events = read_gets(peer, state);
        }
        if period >= STOP_PERIOD || peer.work.make().watch.was_stopped {
            events += usize::from(serve_if_stopped(peer, state));
        }
        if let Some(lanes) = peer.lanes.as_ref().filter(|_| period == WAKE_PERIOD && events == 0) {
            lanes.messages.wake_peer();
        }
    }
    if let Some(work) = peer.work.get_mut() {
        work.watch.has_timer = false;
        work.watch.has_queued_access &= !peer.sends.is_empty();
    }
    if awaits_answers(peer) {
        let has_moved = !is_silent || peer.accesses.in_flight() < in_flight;
        start_timer(
            peer,
            if has_moved { WAKE_PERIOD } else { LONGEST_PERIOD.min(2 * period) },
            state,
        );
    }
    events
}

fn regions(lanes: &mut Option<Lanes>) -> Option<&PeerRegions> {
    lanes.as_mut()?.bulk()?.peer_regions()
}

fn is_short_get(request: &Active) -> bool {
    matches!(request.as_remote(), Some(Remote { op: Op::Get { .. }, .. }))
        && request.data.as_contiguous().is_some_and(|memory| memory.len() <= LONGEST_DIRECT_GET)
}

/// Does the gets that await an answer, which is dropped when it comes. Returns their number.
fn read_gets(peer: &mut Peer, state: &mut State) -> usize {
    let writes = peer.lanes.as_ref().map_or(0, Lanes::writes);
    let Some(regions) = regions(&mut peer.lanes) else { return 0 };
    let mut is_readable = true;
    let done = peer.work.make().awaiting.extract(|request| {
        is_short_get(request) && {
            is_readable = is_readable && stopped::read_rest(request, regions, writes);
            is_readable
        }
    });
    if !done.is_empty() || peer.sends.front_is(is_short_get) {
        peer.work.make().watch.direct_gets = DIRECT_GETS;
    }
    done.into_iter().map(|get| stopped::finish(peer, get, state)).count()
}

/// Does a new get through CMA, if the peer has lately been away. Returns whether it has.
#[inline]
pub fn get_at_once(peer: &mut Peer, get: &mut Active) -> bool {
    if !peer.work.has(|work| work.watch.direct_gets > 0) {
        return false;
    }
    let writes = peer.lanes.as_ref().map_or(0, Lanes::writes);
    let is_done = is_short_get(get)
        && regions(&mut peer.lanes).is_some_and(|regions| stopped::read_rest(get, regions, writes));
    let watch = &mut peer.work.make().watch;
    watch.direct_gets = if is_done { watch.direct_gets - 1 } else { 0 };
    if is_done {
        watch.answers = watch.answers.wrapping_add(1);
        peer.count(Protocol::Get, get.data.remaining());
    }
    is_done
}

/// Returns whether the peer is stopped.
fn serve_if_stopped(peer: &mut Peer, state: &mut State) -> bool {
    let refusals = peer.lanes.as_ref().map_or(0, Lanes::refusals);
    let lock = regions(&mut peer.lanes).and_then(|regions| regions.lock_stopped(refusals));
    let is_stopped = lock.is_some();
    peer.work.make().watch.was_stopped = is_stopped;
    if let Some(mut lock) = lock {
        stopped::take_over(peer, &mut lock, state);
        state.schedule(peer);
        peer.refresh();
    }
    is_stopped
}
