//! Starting and withdrawing a raw worker's operations.
//!
//! Posting is inlined into each caller only in a release build. It is large, and a test has
//! hundreds of callers.

use std::ptr::NonNull;

use ucs::{Error, Result, Status, fork};

use super::messages;
use super::worker::Worker;
use crate::core::{Active, Body, Callback, Data, Op, Request, Task};
use crate::engine::{Action, Message, Role, cancel, give_back, post};

/// Starts an operation, and returns its status. Unless that is [`Status::InProgress`], the
/// request is complete already, and `callback` is never called.
///
/// # Safety
/// `request` is aligned and writable; it need not be initialised. Until the request is
/// complete, it and the memory of `data` stay valid and in place, and that memory allows what
/// the action does with it and is left alone. A message in the action came from this worker.
#[cfg_attr(not(debug_assertions), inline(always))]
pub unsafe fn post(
    worker: &Worker,
    action: Action<'_>,
    data: Data,
    request: NonNull<Request>,
    callback: Option<Callback>,
) -> Status {
    // SAFETY: `request` is writable, and it and `data` stay valid until completion, as this
    // function requires. Posting initialises the request, and nothing frees it before this returns.
    unsafe {
        match worker.engine.try_borrow_mut() {
            Ok(mut engine) => post::post(&mut engine, action, data, request),
            Err(_) => refuse(worker, action, request, worker.refusal_status()),
        }
        let status = request.as_ref().status();
        if status == Status::InProgress && callback.is_some() {
            request.as_ref().set_callback(callback);
        }
        status
    }
}

/// Starts a tagged receive in the request that `place` gives, and returns that request, which
/// is in progress. This fast path calls no function: with a wildcard, an unexpected message, or
/// more posted receives than the recent peak, it does nothing, and the receive must be
/// [posted](post()). `place` cannot use the worker.
///
/// # Safety
/// As for [`post()`].
#[inline(always)]
pub unsafe fn post_exact_receive(
    worker: &Worker,
    (tag, mask): (u64, u64),
    data: Data,
    place: impl FnOnce() -> Option<NonNull<Request>>,
    callback: Option<Callback>,
) -> Option<NonNull<Request>> {
    let matcher = &mut worker.engine.try_borrow_mut().ok()?.core.state.matcher;
    let request = if matcher.is_ready_for(mask) { place() } else { None }?;
    // SAFETY: `request` is writable, and it and `data` stay valid until completion, as this
    // function requires. `Active::new` initialises the request.
    unsafe {
        matcher.post_exact(tag, |tag, task| Active::new(request, data, tag, task));
        if callback.is_some() {
            request.as_ref().set_callback(callback);
        }
    }
    Some(request)
}

/// Puts a request that is complete back in progress, so that the next progress completes it
/// with the same results, and calls `callback`.
///
/// # Safety
/// The request was posted on this worker, and stays valid and in place until then.
pub unsafe fn complete_later(worker: &Worker, request: NonNull<Request>, callback: Callback) {
    // SAFETY: the request stays valid and in place until completion, as this function requires.
    let request = unsafe { Active::revive(request, callback) };
    worker.eventually(move |engine| engine.core.state.complete(request));
}

/// Completes a request with an error, in place of posting it.
///
/// # Safety
/// `request` is aligned and writable, and a message in the action came from this worker.
#[inline(always)]
pub unsafe fn refuse(worker: &Worker, action: Action<'_>, request: NonNull<Request>, why: Status) {
    // SAFETY: `request` is writable and the message is this worker's, as this function requires.
    unsafe { fail(worker, action.into_message(), request, why) }
}

#[cold]
unsafe fn fail(worker: &Worker, message: Option<Message>, request: NonNull<Request>, why: Status) {
    // SAFETY: `request` is writable and the message is this worker's, as `refuse` requires.
    unsafe {
        if let Some(message) = message {
            messages::drop_message(worker, message);
        }
        let mut request = Active::new(request, Data::EMPTY, 0, Task::Committed);
        request.outcome = if why.is_error() { why } else { Status::InvalidParam };
        request.publish();
    }
}

/// Withdraws an operation that has had no effect yet, which then completes as cancelled. For a
/// tagged send that its peer knows of, that takes the peer's progress. Otherwise it does nothing.
/// In the child of a fork, any operation of the parent's fails at once, without its callback.
///
/// # Safety
/// The request was posted on this worker, and is still valid.
pub unsafe fn cancel(worker: &Worker, request: NonNull<Request>) -> Result<()> {
    if worker.is_inherited() && worker.seal.get().is_some() && worker.is_busy() {
        // SAFETY: the request is valid, as this function requires. In the child of a fork, the
        // engine never runs again.
        unsafe { Active::disown(request, worker.refusal_status()) };
        return Ok(());
    }
    let mut engine = worker.engine()?;
    // SAFETY: the request is this worker's and is valid, as this function requires.
    unsafe { cancel::cancel(&mut engine.core, request) };
    engine.notify_sleepers();
    Ok(())
}

/// Lets go of an operation whose result nobody will look at. A receive is withdrawn, and gives
/// whatever it has got or will get to the next one. An access leaves its failure to the next
/// flush. Returns whether the request is complete. If it is not, `callback` runs when it is.
///
/// # Safety
/// The request was posted on this worker in this role. It and its buffer stay valid until it is
/// complete.
pub unsafe fn give_back(
    worker: &Worker,
    request: NonNull<Request>,
    role: Role,
    callback: Callback,
) -> bool {
    // SAFETY: the request is this worker's and is valid, as this function requires.
    unsafe {
        match worker.engine.try_borrow_mut() {
            Ok(mut engine) => {
                give_back::give_back(&mut engine.core, request, role, callback);
                engine.notify_sleepers();
            }
            // In the child of a fork, cancelling ends the request. Inside a pack function, the
            // request goes on.
            Err(_) => {
                let _ = cancel(worker, request);
                if request.as_ref().status() == Status::InProgress {
                    request.as_ref().set_callback(Some(callback));
                }
            }
        }
        request.as_ref().status() != Status::InProgress
    }
}

/// Says that the application has cancelled a send that goes on all the same, so that a close
/// does not wait for it.
///
/// # Safety
/// The request was posted on this worker, and is still valid.
pub unsafe fn disregard(worker: &Worker, request: NonNull<Request>) {
    if !worker.is_busy()
    // SAFETY: the request is valid, and the engine is not running.
    && let Some(Body { task: Task::Remote(remote), .. }) = unsafe { Active::peek(request) }
    {
        remote.is_withdrawn |= matches!(remote.op, Op::Tag(_) | Op::Am { .. });
    }
}

/// Says that the application has freed a request that is in progress. A close may then complete
/// a send early, and go on from a copy of its data.
///
/// # Safety
/// The request was posted on this worker, and is still valid.
pub unsafe fn abandon(worker: &Worker, request: NonNull<Request>) {
    if let Ok(mut engine) = worker.engine.try_borrow_mut() {
        // SAFETY: the request is this worker's and is valid, as this function requires.
        unsafe { give_back::abandon(&mut engine.core, request) };
    }
}

/// The error of a request that has failed, with its cause in words where that is known.
#[cold]
pub fn error(worker: &Worker, request: &Request) -> Error {
    let recorded =
        worker.engine().ok().and_then(|engine| engine.core.state.cause(request.cause()).cloned());
    match request.status() {
        Status::Unsupported if worker.is_inherited() => fork::inherited(),
        Status::MessageTruncated => {
            let (len, tag) = (request.received_len(), request.value());
            let why =
                format!("a message of {len} bytes with tag {tag:#x} is longer than its buffer");
            Error::new(Status::MessageTruncated, why)
        }
        status => {
            recorded.filter(|error| error.status() == status).unwrap_or_else(|| status.into())
        }
    }
}
