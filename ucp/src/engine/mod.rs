//! The protocol engine of one worker.
//!
//! It runs no code of the user's, apart from pack and unpack functions. Completions with callbacks,
//! active messages and errors queue up as [`Upcalls`](upcalls::Upcalls), which
//! [`raw::Worker`](crate::raw::Worker) runs once the engine is no longer borrowed. So callbacks may
//! re-enter freely, and the engine is ordinary code over `&mut`.

mod action;
mod cancel;
mod failures;
mod flush;
mod give_back;
mod handler;
mod inline;
pub(crate) mod internal;
mod peer;
mod peers;
mod post;
mod state;
mod stored;
mod timers;
mod upcalls;
mod work;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use action::Action;
pub use give_back::Role;
pub(crate) use peer::{Lanes, Peer};
pub use peers::WayKey;
pub(crate) use peers::{Peers, Shortcuts};
pub use state::Api;
pub(crate) use state::State;
pub use stored::Pin;
pub(crate) use stored::{ByTag, DATA_OFFSET, Meta, Sender, Store, Stored};
use ucs::packed::PackedMap;
use ucs::{Result, Status};
use uct::{PeerId, Rest};
pub(crate) use upcalls::{Event, Upcall};
pub(crate) use work::{RequestId, Work, Workload};

use crate::Context;
use crate::wireup::HandshakeHooks;

slotmap::new_key_type! {
    pub(crate) struct PeerKey;
    pub(crate) struct GroupKey;
    pub(crate) struct DepositKey;
    /// Names an endpoint of a [`raw::Worker`](crate::raw::Worker). A stale key names nothing.
    pub struct EndpointKey;
}

/// Memory is freed after it has been unused for one to two of these intervals.
const TRIM_INTERVAL: Duration = Duration::from_secs(1);
/// A sleep outlasts a timer by this much, so that the timer has expired when it ends.
const TIMER_SLACK: Duration = Duration::from_millis(1);
/// How long an endpoint without error handling waits for a silent host, as the kernel's TCP does.
const SILENCE_LIMIT: Duration = Duration::from_secs(15 * 60);
const PEERS_TRIMMED_PER_TICK: usize = 16;

/// The engine without its transports, which call it back while they are borrowed.
pub(crate) struct Core {
    pub peers: Peers,
    pub state: State,
    pub by_id: PackedMap<PeerId, PeerKey>,
    last_trim: Instant,
    to_trim: Vec<PeerKey>,
}

pub(crate) struct Engine {
    pub transport: uct::Worker,
    pub core: Core,
    /// The worker's descriptor is armed, so someone may be asleep on it.
    pub is_armed: bool,
}

impl Engine {
    pub fn new(context: &Context, wakeup: bool, api: Api) -> Result<Self> {
        let state = State::new(context.clone(), api);
        let mut options = uct::WorkerOptions::default();
        let hooks = HandshakeHooks {
            credit: state.budget.free(),
            pending_disconnects: state.pending_disconnects.clone(),
        };
        options.wakeup = wakeup;
        options.silence_limit = (api == Api::C).then_some(SILENCE_LIMIT);
        options.hooks = Some(Arc::new(hooks));
        let transport = context.0.transport.worker(options)?;
        let (peers, by_id, to_trim) = Default::default();
        Ok(Self {
            transport,
            core: Core { peers, state, by_id, last_trim: Instant::now(), to_trim },
            is_armed: false,
        })
    }

    /// Polls the transports, moves pending work on, and returns the number of events.
    #[inline(always)]
    pub fn progress(&mut self) -> usize {
        self.core.state.is_progressing = true;
        let mut events = self.transport.progress(&mut self.core);
        self.core.state.is_progressing = false;
        if self.core.state.has_work {
            events += self.serve();
        }
        if events > 0 {
            self.notify_sleepers();
        }
        events
    }

    /// Wakes any thread or task that sleeps on the worker, so that it sees a change.
    #[inline(always)]
    pub fn notify_sleepers(&mut self) {
        if self.is_armed {
            self.wake_sleepers();
        }
    }

    #[cold]
    fn wake_sleepers(&mut self) {
        self.is_armed = false;
        self.transport.waker().wake();
    }

    #[inline(never)]
    pub fn serve(&mut self) -> usize {
        self.core.state.has_work = false;
        if !self.core.state.unreported.is_empty() {
            self.report_tables();
        }
        if self.core.state.deadlines.is_due {
            self.core.run_timers();
        }
        let (mut events, mut index) = (0, 0);
        while let Some(&key) = self.core.state.scheduled.get(index) {
            if self.core.peers.get(key).is_some_and(|peer| peer.needs_wireup()) {
                events += self.wire_up(key);
            }
            let Core { peers, state, .. } = &mut self.core;
            let has_work = peers.get_mut(key).is_some_and(|peer| {
                events += peer.serve(state);
                peer.is_scheduled = peer.has_work() || peer.needs_wireup();
                peer.is_scheduled
            });
            if has_work {
                index += 1;
            } else {
                state.scheduled.swap_remove(index);
            }
        }
        events += self.core.run_deferred_work();
        let Core { peers, state, .. } = &mut self.core;
        state.feed_starved(peers);
        state.has_work = !state.scheduled.is_empty();
        events
    }

    /// Makes the descriptor readable at the next event, or after `limit`.
    pub fn arm(&mut self, limit: Option<Duration>) -> Result<()> {
        self.core.check_timers();
        if self.core.state.has_work && self.serve() > 0 || self.core.state.upcalls.any {
            return Err(Status::Busy.into());
        }
        let timer = self.core.deadline().map(|at| at.saturating_duration_since(Instant::now()));
        let limit = limit.into_iter().chain(timer.map(|left| left + TIMER_SLACK)).min();
        let Core { peers, state, .. } = &mut self.core;
        let rest = state.scheduled.iter().filter_map(|&key| Some(peers.get_mut(key)?.arm())).min();
        self.transport.arm(rest.unwrap_or(Rest::Yes), limit)?;
        // Arming may have written what a ticket was waiting for.
        if self.core.state.has_work && self.serve() > 0 {
            return Err(Status::Busy.into());
        }
        self.is_armed = true;
        Ok(())
    }
}

impl Core {
    /// Does what could not be done while one peer was borrowed. Returns the number of events.
    pub fn run_deferred_work(&mut self) -> usize {
        for events in 0.. {
            if let Some(request) = self.state.internal.pop_front() {
                self.finish_internal(request);
            } else if let Some(key) = self.state.ready_streams.pop() {
                self.feed_stream(key);
            } else if let Some(message) = self.state.unwanted.pop_front() {
                self.drop_held(message, Status::ConnectionReset);
            } else if let Some(endpoint) = self.state.released.pop() {
                self.release_endpoint(endpoint);
            } else {
                return events;
            }
        }
        0
    }

    /// Frees unused memory, a few peers at a time.
    fn trim(&mut self) {
        const KEPT: usize = 64;
        if self.to_trim.is_empty() && self.last_trim.elapsed() >= TRIM_INTERVAL {
            self.last_trim = Instant::now();
            self.state.store.trim();
            self.state.matcher.trim();
            self.state.upcalls.trim();
            self.state.shortage.give_back(self.state.budget.shrink());
            self.state.regions.trim();
            self.state.endpoints.trim();
            self.state.unflushed.retain(|&key| self.peers.contains_key(key));
            self.state.scheduled.shrink_to(KEPT.max(2 * self.state.scheduled.len()));
            self.to_trim.reserve(self.peers.len());
            self.to_trim.extend(self.peers.keys());
            self.state.announce(Event::Trim);
        }
        for key in self.to_trim.drain(self.to_trim.len().saturating_sub(PEERS_TRIMMED_PER_TICK)..) {
            if let Some(peer) = self.peers.get_mut(key) {
                peer.trim(&mut self.state);
            }
        }
        if self.to_trim.is_empty() {
            self.to_trim.shrink_to(KEPT);
        }
    }
}
