//! A raw worker's progress: first the engine runs, and then, with the engine released, the
//! callbacks that it has queued.
//!
//! Like posting, progress is inlined into each caller only in a release build.

use super::guard::Guard;
use super::worker::Worker;
use super::{endpoints, fetch};
use crate::core::{Active, Api, Event, Hook, State, Stored, Upcall};
use crate::engine::{Engine, Message, shutdown};

/// Moves communication on, runs callbacks, and returns the number of events. It never waits.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn progress(worker: &Worker) -> usize {
    let Some(mut engine) = worker.engine.enter() else { return 0 };
    worker.engine.note_progress();
    let events = engine.progress();
    if !(engine.core.state.upcalls.any | worker.has_deferred.get()) {
        return events;
    } else if !worker.has_deferred.get() {
        // Most calls have one upcall. Whatever that queues waits for the next progress.
        let state = &mut engine.core.state;
        if let Some(request) = state.upcalls.pop_only_completion() {
            drop(engine);
            run_callback(request);
            return events + 1;
        } else if let Some(mut message) = state.upcalls.pop_only_message() {
            hand_over(state, &mut message);
            drop(engine);
            fetch::deliver(worker, Message(message));
            return events + 1;
        }
    }
    events + run_upcalls(worker, engine)
}

/// Like [`progress`], but callbacks stay queued.
#[inline(never)]
pub fn progress_without_callbacks(worker: &Worker) -> usize {
    let Some(mut engine) = worker.engine.enter() else { return 0 };
    worker.engine.note_progress();
    engine.progress() + engine.core.state.upcalls.publish_unhooked(false)
}

/// Whether callbacks or handlers may be waiting for a progress call.
#[inline]
pub fn has_upcalls(worker: &Worker) -> bool {
    worker.engine.try_enter().is_none_or(|engine| engine.core.state.upcalls.any)
}

/// Runs the callbacks of the requests that have ended, such as by a cancel, and nothing else.
pub fn run_completions(worker: &Worker) {
    let next = || worker.engine.enter()?.core.state.upcalls.pop_completion();
    std::iter::from_fn(next).for_each(run_callback);
}

/// Ends every connection. Each request that is in progress completes as cancelled, and its
/// callback runs. Dropping the worker does this too. What is posted later never completes.
pub fn shut_down(worker: &Worker) {
    worker.stop_async_progress();
    if let Some(mut engine) = worker.engine.enter() {
        run_deferred(worker, &mut engine);
    }
    if let Ok(mut engine) = worker.engine()
        && !worker.is_shut_down.replace(true)
    {
        shutdown::shut_down(&mut engine);
    }
    if let Some(engine) = worker.engine.enter() {
        run_upcalls(worker, engine);
    }
}

#[inline(always)]
fn next_upcall(state: &mut State) -> Option<Upcall> {
    let mut upcall = state.upcalls.pop()?;
    if let Upcall::Message(message) = &mut upcall {
        hand_over(state, message);
    }
    Some(upcall)
}

/// In C, an active message is the application's once its handler runs.
#[inline(always)]
fn hand_over(state: &mut State, message: &mut Stored) {
    if state.api == Api::C {
        state.uncharge(message);
    }
}

/// Runs the deferred actions, and then each upcall with the engine released.
#[inline(never)]
fn run_upcalls<'a>(worker: &'a Worker, mut engine: Guard<'a>) -> usize {
    let mut events = if worker.has_deferred.get() { run_deferred(worker, &mut engine) } else { 0 };
    while let Some(upcall) = next_upcall(&mut engine.core.state) {
        drop(engine);
        events += match upcall {
            Upcall::Completion(request) => {
                run_callback(request);
                1
            }
            Upcall::Message(message) => {
                fetch::deliver(worker, Message(message));
                1
            }
            Upcall::Event => run_event(worker),
        };
        match worker.engine.enter() {
            Some(again) if again.core.state.upcalls.any => engine = again,
            _ => break,
        }
    }
    events
}

#[cold]
#[inline(never)]
fn run_deferred(worker: &Worker, engine: &mut Engine) -> usize {
    let count = worker.run_deferred_on(engine);
    engine.notify_sleepers();
    count
}

/// Returns the number of events that count for the caller of progress.
#[cold]
#[inline(never)]
fn run_event(worker: &Worker) -> usize {
    let event = worker.engine.enter().and_then(|mut engine| engine.core.state.upcalls.take_event());
    match event {
        Some(Event::Failed(endpoint, error)) => endpoints::report_failure(worker, endpoint, error),
        Some(Event::Requested(request)) => endpoints::report_request(worker, request),
        Some(Event::Progressed) => {
            if let Some(mut engine) = worker.engine.enter() {
                engine.core.state.matcher.reveal();
            }
        }
        Some(Event::Trim) | None => {
            endpoints::forget_error_handlers(worker);
            let trim = worker.handlers.borrow().trim.clone();
            if let Some(trim) = trim {
                trim();
            }
            return 0;
        }
    }
    1
}

#[inline(always)]
fn run_callback(request: Active) {
    let (hook, request) = (request.hook(), request.publish());
    if let Hook::Callback(callback) = hook {
        // SAFETY: the callback is called as its poster asked: once, at completion.
        unsafe { callback(request) };
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if !self.is_inherited() {
            shut_down(self);
        }
    }
}
