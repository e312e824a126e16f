//! A raw worker's progress: first the engine runs, and then, with the engine released, the
//! callbacks that it has queued.
//!
//! Like posting, progress is inlined into each caller only in a release build.

use std::rc::Rc;

use super::{Message, Worker};
use crate::engine::{Api, Event, Upcall};
use crate::request::{Active, Hook};

#[inline(always)]
fn run_callback(request: Active) {
    let (hook, request) = (request.hook(), request.publish());
    if let Hook::Callback(callback) = hook {
        // SAFETY: the callback is called as its poster asked: once, at completion.
        unsafe { callback(request) };
    }
}

impl Worker {
    /// Moves communication on, runs callbacks, and returns the number of events. It never waits.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn progress(&self) -> usize {
        let Ok(mut engine) = self.engine.try_borrow_mut() else { return 0 };
        let (events, has_upcalls) = (engine.progress(), engine.core.state.upcalls.any);
        drop(engine);
        if has_upcalls | self.has_deferred.get() { events + self.run_upcalls() } else { events }
    }

    /// Like [`progress`](Self::progress), but callbacks stay queued.
    #[inline(never)]
    pub fn progress_without_callbacks(&self) -> usize {
        self.engine.try_borrow_mut().map_or(0, |mut engine| engine.progress())
    }

    /// Runs the callbacks of the requests that have ended, such as by being cancelled, and nothing
    /// else.
    pub fn run_completions(&self) {
        let next = || self.engine.try_borrow_mut().ok()?.core.state.upcalls.pop_completion();
        std::iter::from_fn(next).for_each(run_callback);
    }

    /// Ends every connection. Each request that is in progress completes as cancelled, and its
    /// callback runs. Dropping the worker does this too. What is posted later never completes.
    pub fn shut_down(&self) {
        self.run_deferred();
        if let Ok(mut engine) = self.engine()
            && !self.is_shut_down.replace(true)
        {
            engine.shut_down();
        }
        self.run_upcalls();
    }

    /// Calls `trim` about once a second during progress, so that the caller can shrink its own
    /// pools.
    pub fn on_trim(&self, trim: impl Fn() + 'static) {
        let old = self.handlers.borrow_mut().trim.replace(Rc::new(trim));
        drop(old);
    }

    #[inline(always)]
    fn next_upcall(&self) -> Option<Upcall> {
        let state = &mut self.engine.try_borrow_mut().ok()?.core.state;
        let mut upcall = state.upcalls.pop()?;
        if let (Upcall::Message(message), Api::C) = (&mut upcall, state.api) {
            state.uncharge(message);
        }
        Some(upcall)
    }

    #[inline(never)]
    fn run_upcalls(&self) -> usize {
        let mut events = if self.has_deferred.get() { self.run_deferred() } else { 0 };
        while let Some(upcall) = self.next_upcall() {
            events += match upcall {
                Upcall::Completion(request) => {
                    run_callback(request);
                    1
                }
                Upcall::Message(message) => {
                    self.deliver(Message(message));
                    1
                }
                Upcall::Event => self.run_event(),
            };
        }
        events
    }

    #[cold]
    fn run_deferred(&self) -> usize {
        let Ok(mut engine) = self.engine.try_borrow_mut() else { return 0 };
        let count = self.run_deferred_on(&mut engine);
        engine.notify_sleepers();
        count
    }

    /// Returns the number of events that count for the caller of progress.
    #[cold]
    fn run_event(&self) -> usize {
        let event =
            self.engine().ok().and_then(|mut engine| engine.core.state.upcalls.take_event());
        match event {
            Some(Event::Failed(endpoint, error)) => self.report_failure(endpoint, error),
            Some(Event::Requested(request)) => self.report_request(request),
            Some(Event::Trim) | None => {
                self.forget_error_handlers();
                let trim = self.handlers.borrow().trim.clone();
                if let Some(trim) = trim {
                    trim();
                }
                return 0;
            }
        }
        1
    }
}
