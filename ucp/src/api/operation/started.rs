//! An operation that has started: posting it, waiting for it, and reading its result.

use std::ptr::NonNull;

use ucs::unwind::forbid;
use ucs::{Error, Result, Status};

use super::held::Held;
use crate::api::worker::locked::Locked;
use crate::api::worker::shared::WorkerRef;
use crate::api::worker::sleep;
use crate::api::worker::slots::RequestSlot;
use crate::api::{Mode, Outcome};
use crate::raw::{self, Action, Data, EndpointKey, Request};

pub(super) enum Plan<'a, M: Mode> {
    Action(&'a WorkerRef<M>, Action<'a>),
    Receive(Held<M>),
}

impl<M: Mode> Plan<'_, M> {
    /// Calls `run` with the worker, and with an action that is fit for it.
    #[inline(always)]
    pub fn run<R>(self, run: impl FnOnce(&WorkerRef<M>, Action<'_>) -> R) -> R {
        match self {
            Self::Action(worker, action) => run(worker, action),
            Self::Receive(message) => {
                let (worker, message) = message.into_parts();
                run(&worker, Action::ReceiveMessage(message))
            }
        }
    }
}

/// An operation that has started. Its handle must [`finish`](Self::finish) it or pass its slot on.
#[derive(Clone, Copy)]
pub(super) enum Started {
    /// The operation was done at once, with this value.
    Done(u64),
    /// The operation failed at once, with this status code. A whole word keeps the enum in two
    /// registers when it moves.
    Refused(i64),
    Posted(NonNull<RequestSlot>),
}

impl Started {
    /// # Safety
    /// As for [`raw::post`], apart from the request. The slot is unused, and has no waiter.
    #[inline(always)]
    pub unsafe fn new(
        worker: &Locked,
        action: Action<'_>,
        data: Data,
        slot: impl FnOnce() -> Option<NonNull<RequestSlot>>,
    ) -> Self {
        // SAFETY: `data` allows the action until completion and the slot is unused, as this
        // function requires.
        unsafe {
            let Action::Send { endpoint, tag, synchronous: false } = action else {
                return Self::post(worker, action, data, slot);
            };
            if raw::send_short(&worker.raw, endpoint, tag, &data) {
                return Self::Done(0);
            }
            Self::post_send(worker, endpoint, tag, data, slot)
        }
    }

    /// Posts a tagged send. It is kept apart so that a short send saves no registers for it.
    #[inline(never)]
    unsafe fn post_send(
        worker: &Locked,
        endpoint: EndpointKey,
        tag: u64,
        data: Data,
        slot: impl FnOnce() -> Option<NonNull<RequestSlot>>,
    ) -> Self {
        // SAFETY: `data` is readable until completion and the slot is unused, as `new` requires.
        unsafe {
            Self::post(worker, Action::Send { endpoint, tag, synchronous: false }, data, slot)
        }
    }

    #[inline(always)]
    unsafe fn post(
        worker: &Locked,
        action: Action<'_>,
        data: Data,
        slot: impl FnOnce() -> Option<NonNull<RequestSlot>>,
    ) -> Self {
        // SAFETY: `data` allows the action until completion, and a message in the action is this
        // worker's, as `new` requires. The slot is valid until it is freed.
        unsafe {
            if let Some(value) = raw::post_inline(&worker.raw, &action, &data) {
                return Self::Done(value);
            }
            let Some(slot) = slot() else {
                return Self::refuse(worker, action, Status::NoMemory);
            };
            ucs::unwind::forbid(
                #[inline(always)]
                || raw::post(&worker.raw, action, data, slot.cast(), None),
            );
            Self::Posted(slot)
        }
    }

    /// # Safety
    /// A message in the action came from this worker.
    #[inline(always)]
    pub unsafe fn refuse(worker: &Locked, action: Action<'_>, status: Status) -> Self {
        ucs::cpu::cold_path();
        if let Some(message) = action.into_message() {
            // SAFETY: the message came from this worker, as this function requires.
            unsafe { raw::drop_message(&worker.raw, message) };
        }
        Self::Refused(status.code().into())
    }

    /// # Safety
    /// The operation has not been finished.
    #[inline(always)]
    pub unsafe fn request<'a>(self) -> Option<&'a Request> {
        // SAFETY: the slot is valid until `finish`, and posting has initialised its request.
        if let Self::Posted(slot) = self { Some(unsafe { slot.cast().as_ref() }) } else { None }
    }

    /// # Safety
    /// The operation has not been finished.
    #[inline(always)]
    pub unsafe fn is_complete(self) -> bool {
        // SAFETY: the operation has not been finished, as this function requires.
        unsafe { self.request() }.is_none_or(|request| request.status() != Status::InProgress)
    }

    /// Progresses the worker until the operation is complete.
    ///
    /// # Safety
    /// The operation has not been finished.
    #[inline(always)]
    pub unsafe fn wait<M: Mode>(self, worker: &WorkerRef<M>) {
        // SAFETY: the operation has not been finished, as this function requires.
        if let Some(request) = unsafe { self.request() }
            && request.status() == Status::InProgress
        {
            wait_for(worker, request);
        }
    }

    /// # Safety
    /// The operation was started on this worker, and has not been finished.
    pub unsafe fn cancel<M: Mode>(self, worker: &WorkerRef<M>) {
        if let Self::Posted(slot) = self {
            // SAFETY: the request is this worker's and its slot is not freed, as this function
            // requires. Inside a pack function the cancel is refused, and the operation goes on.
            let _ = unsafe { raw::cancel(&worker.lock().raw, slot.cast()) };
        }
    }

    /// Reads the result, and then gives the slot to `free`.
    ///
    /// # Safety
    /// The operation was started on this worker, is complete, and is not used again.
    #[inline(always)]
    pub unsafe fn finish<T: Outcome, M: Mode>(
        self,
        worker: &WorkerRef<M>,
        free: impl FnOnce(NonNull<RequestSlot>),
    ) -> Result<T> {
        match self {
            Self::Done(value) => Ok(T::from_parts(value, 0)),
            Self::Refused(code) => {
                Err(Status::from_code(code as i8).unwrap_or(Status::IoError).into())
            }
            // SAFETY: the request is complete and its slot not freed, as this function requires.
            Self::Posted(slot) => unsafe {
                let result = result(worker, slot.cast().as_ref());
                free(slot);
                result
            },
        }
    }
}

/// The one copy of the waiting loop, which has all of progress inlined.
#[inline(never)]
pub(super) fn wait_for<M: Mode>(worker: &WorkerRef<M>, request: &Request) {
    if !sleep::progress_until(worker, None, || request.status() != Status::InProgress) {
        // SAFETY: the request was posted on this worker. The wait ends early only in the child of a
        // fork, where `abandon` completes the request.
        unsafe { abandon(worker, request.into()) };
    }
}

/// The result of a request that is complete.
#[inline(always)]
pub(super) fn result<T: Outcome, M: Mode>(worker: &WorkerRef<M>, request: &Request) -> Result<T> {
    match request.success() {
        Some((value, len)) => Ok(T::from_parts(value, len)),
        None => Err(error(worker, request)),
    }
}

#[cold]
fn error<M: Mode>(worker: &WorkerRef<M>, request: &Request) -> Error {
    let error = raw::error(&worker.lock().raw, request);
    match request.taken_from_stream() {
        0 => error,
        len => error.after_receiving(len),
    }
}

/// Withdraws an operation or waits for it, running none of the user's handlers.
///
/// # Safety
/// The request was posted on this worker without a callback, and is valid.
#[cold]
pub(super) unsafe fn abandon<M: Mode>(worker: &WorkerRef<M>, request: NonNull<Request>) {
    forbid(|| {
        // SAFETY: the request is valid and this worker's, as this function requires.
        let (_, request) = unsafe { (raw::cancel(&worker.lock().raw, request), request.as_ref()) };
        while request.status() == Status::InProgress {
            if raw::progress_without_callbacks(&worker.lock().raw) == 0 {
                std::thread::yield_now();
            }
        }
    });
}
