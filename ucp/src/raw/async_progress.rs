//! Asynchronous progress: the service thread runs the engine while the application does not.
//!
//! It *watches* an application that progresses, with a timer. After a period without a progress call
//! it takes the engine [over](ucs::sync::Revocable), arms the transports, and sleeps with no timer
//! until they have an event. The application's next call takes the engine back.
//!
//! A take-over costs some tens of microseconds. So the period is short only while that pays: when the
//! application has left work behind, or peers have lately needed an answer. Otherwise it doubles.
//! When a tight loop of progress calls has ended during a long period, the next one is short.
//! A peer on this host that gets no answer says so, and the take-over then starts at once.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ucs::sync::{Borrow, lock};
use uct::{Rest, Waiter};

use super::guard::GuardedEngine;
use crate::core::{Polling, Regions, Server};
use crate::engine::{Engine, Urgency, background, unmap};

const SHORTEST_PERIOD: Duration = Duration::from_micros(800);
const LONGEST_PERIOD: Duration = Duration::from_millis(32);
/// How long the service thread runs one engine before it turns to its other work.
const TURN: Duration = Duration::from_micros(500);
/// The times between two looks at what raises no event. They double while nothing happens.
const SHORTEST_REST: Duration = Duration::from_micros(100);
const LONGEST_REST: Duration = Duration::from_millis(100);

pub(super) struct AsyncProgress {
    urgency: Arc<Urgency>,
    /// What the unmap of a region waits for.
    serving: Arc<Mutex<()>>,
    watch: Mutex<Option<Watch>>,
}

struct Watch {
    engine: NonNull<GuardedEngine>,
    polling: Arc<Polling>,
    period: Duration,
    /// When the period ends, or `None` once the engine has been taken over.
    due: Option<Instant>,
    rest: Duration,
    /// Until when an event is left to an application that sleeps on the worker.
    grace: Option<Instant>,
}

// SAFETY: the service thread uses only the atomics of the guarded engine, and visits it.
unsafe impl Send for Watch {}

impl AsyncProgress {
    pub fn new(regions: &Regions) -> Arc<Self> {
        let this = Arc::new(Self {
            urgency: Arc::default(),
            serving: regions.serving(),
            watch: Mutex::new(None),
        });
        regions.add_server(Arc::downgrade(&this) as _);
        this
    }

    pub fn urgency(&self) -> Arc<Urgency> {
        self.urgency.clone()
    }

    /// # Safety
    /// The engine stays in place until [`stop`](Self::stop) has returned.
    pub unsafe fn start(&self, engine: &GuardedEngine) {
        let polling = engine.enter().map(|it| it.core.polling.clone()).unwrap_or_default();
        let (engine, period, rest) = (engine.into(), SHORTEST_PERIOD, SHORTEST_REST);
        *lock(&self.watch) = Some(Watch { engine, polling, period, due: None, rest, grace: None });
    }

    /// Waits for the service thread to leave the engine, which it then never enters again.
    pub fn stop(&self) {
        *lock(&self.watch) = None;
    }

    /// Progresses once for a process that exits, and returns how many
    /// [writes](crate::engine::shutdown::unsent_writes) are left, or `None` if the engine is in use.
    #[cfg(feature = "tokio")]
    pub fn deliver(&self) -> Option<usize> {
        let watch = lock(&self.watch);
        let Some(watch) = watch.as_ref() else { return Some(0) };
        // SAFETY: the engine is in place, since `stop` waits for the lock that is held here. That lock
        // also admits one visit at a time.
        let mut engine = unsafe { watch.engine.as_ref().visit() }?;
        let _serving = lock(&self.serving);
        if engine.core.state.begin_async_progress() {
            let (arrivals, events) = (engine.core.state.matcher.arrivals(), engine.progress());
            engine.core.state.end_async_progress(arrivals, events);
        }
        engine.transport.request_async_progress();
        Some(crate::engine::shutdown::unsent_writes(&engine.core))
    }
}

impl uct::AsyncProgress for AsyncProgress {
    fn run(&self, waiter: &Waiter<'_>) -> Option<Instant> {
        let mut watch = lock(&self.watch);
        let (watch, now) = (watch.as_mut()?, Instant::now());
        // SAFETY: the engine is in place, since `stop` waits for the lock that is held here.
        let engine = unsafe { watch.engine.as_ref() };
        let is_due = engine.is_taken_over() || waiter.is_peer_waiting();
        if !is_due && !watch.finds_away(engine, &self.urgency, now) {
            return watch.due;
        }
        // SAFETY: the lock admits one visit at a time.
        let Some(mut visit) = (unsafe { engine.visit() }) else {
            return Some(*watch.due.insert(now + watch.period));
        };
        let is_first = watch.due.take().is_some();
        if visit.is_armed && !is_first && now < *watch.grace.get_or_insert(now + SHORTEST_PERIOD) {
            return watch.grace;
        }
        watch.grace = None;
        let _serving = lock(&self.serving);
        let next = watch.progress(engine, &mut visit, waiter);
        match visit.core.state.take_was_needed() {
            true => watch.set_period(SHORTEST_PERIOD, &self.urgency),
            false if is_first => watch.set_period(2 * watch.period, &self.urgency),
            false => {}
        }
        next.map(|time| Instant::now() + time)
    }

    fn needs_no_keepalive(&self) -> bool {
        let watch = lock(&self.watch);
        // SAFETY: the engine is in place, since `stop` waits for the lock that is held here.
        let engine = watch.as_ref().map(|watch| unsafe { watch.engine.as_ref() });
        // SAFETY: the lock admits one visit at a time.
        let visit = engine.filter(|it| it.is_taken_over()).and_then(|it| unsafe { it.visit() });
        visit.is_some_and(|engine| !background::needs_keepalive(&engine.core))
    }
}

impl Server for AsyncProgress {
    fn end_cut_accesses(&self) {
        let watch = lock(&self.watch);
        // SAFETY: the engine is in place, since `stop` waits for the lock that is held here. That lock
        // also admits one visit at a time.
        let visit = watch.as_ref().and_then(|watch| unsafe { watch.engine.as_ref().visit() });
        let Some(mut engine) = visit else { return };
        // This runs no function of a datatype, so it is possible even where progress is not.
        engine.core.state.set_async(true);
        unmap::end_cut_accesses(&mut engine.core);
        engine.core.state.set_async(false);
        if engine.core.state.begin_async_progress() {
            let arrivals = engine.core.state.matcher.arrivals();
            let events = engine.serve();
            engine.core.state.end_async_progress(arrivals, events);
            engine.notify_sleepers();
        }
        engine.transport.request_async_progress();
    }
}

impl Watch {
    fn set_period(&mut self, period: Duration, urgency: &Urgency) {
        self.period = period.min(LONGEST_PERIOD);
        urgency.is_watched_slowly.store(self.period > SHORTEST_PERIOD, Relaxed);
    }

    /// Returns whether a period has ended without a progress call. If not, it sets `due`.
    fn finds_away(&mut self, engine: &GuardedEngine, urgency: &Urgency, now: Instant) -> bool {
        let has_ended = self.due.is_some_and(|due| due <= now);
        let is_slow = self.period > SHORTEST_PERIOD;
        if has_ended && !engine.take_has_progressed() {
            urgency.has_left_work.store(false, Relaxed);
            return true;
        } else if (has_ended || is_slow) && urgency.has_left_work.swap(false, Relaxed) {
            self.set_period(SHORTEST_PERIOD, urgency);
        } else if has_ended {
            self.set_period(2 * self.period, urgency);
        } else if self.due.is_some() {
            return false;
        }
        engine.take_has_progressed();
        let has_stopped = self.polling.take_has_stopped() && has_ended;
        self.due = Some(now + if has_stopped { SHORTEST_PERIOD } else { self.period });
        false
    }

    /// Runs the engine for a turn, and returns after how long it must run again even without an event.
    fn progress(
        &mut self,
        guarded: &GuardedEngine,
        engine: &mut Borrow<'_, Engine, true>,
        waiter: &Waiter<'_>,
    ) -> Option<Duration> {
        // The application's next call starts the watch again.
        if !engine.core.state.begin_async_progress() {
            return None;
        }
        let (start, arrivals, mut events) =
            (Instant::now(), engine.core.state.matcher.arrivals(), 0);
        let next = loop {
            if let new @ 1.. = engine.progress() {
                events += new;
                self.rest = SHORTEST_REST;
            } else {
                match engine.arm_for_async_progress(waiter) {
                    // Arming runs the timers, which may have ended requests.
                    (Rest::No, _) => events += 1,
                    (Rest::Briefly, _) => {
                        let rest = self.rest;
                        self.rest = LONGEST_REST.min(2 * rest);
                        break Some(rest);
                    }
                    (_, timer) => break timer,
                }
            }
            if guarded.is_owner_there() || start.elapsed() > TURN {
                break Some(Duration::ZERO);
            }
        };
        engine.core.state.end_async_progress(arrivals, events);
        next
    }
}
