//! The memory of operations that outlive the call that started them.

use std::cell::{Cell, UnsafeCell};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::task::Waker;

use ucs::pool::Pool;
use ucs::{Error, Result, Status};

use super::Outcome;
use crate::raw::{Action, Data, EndpointKey, Request};
use crate::worker::Locked;
use crate::{Mode, Worker};

/// Who is interested in a request's completion, besides its handle.
pub(super) enum Waiter {
    Task(Waker),
    /// The handle is gone. This frees the buffer.
    Orphan(Box<dyn FnOnce()>),
}

/// The request, apart from its status, and an owned operation's waiter are used only under the
/// worker's lock. The rest belongs to the scope that has the slot.
#[repr(C)]
pub(super) struct RequestSlot {
    request: MaybeUninit<Request>,
    pub waiter: Cell<Option<Waiter>>,
    /// In a scope: the slot that the scope took before this one, and the next that it has free.
    pub older: Option<NonNull<RequestSlot>>,
    pub next_free: Option<NonNull<RequestSlot>>,
    pub is_free: bool,
    /// The scope's body has cancelled the operation, so `Canceled` does not fail the scope.
    pub is_canceled: bool,
}

pub(crate) struct RequestSlots(UnsafeCell<Pool>);

impl Default for RequestSlots {
    fn default() -> Self {
        Self(UnsafeCell::new(Pool::new(size_of::<RequestSlot>())))
    }
}

impl RequestSlots {
    #[inline(always)]
    fn with<T>(&self, action: impl FnOnce(&mut Pool) -> T) -> T {
        // SAFETY: the type is not `Sync`, and no action below reaches the pool a second time.
        action(unsafe { &mut *self.0.get() })
    }

    /// Takes a slot from the pool. The slot has no waiter.
    #[inline(always)]
    pub(super) fn take(&self) -> Option<NonNull<RequestSlot>> {
        let slot = self.with(Pool::get)?.cast::<RequestSlot>();
        // SAFETY: the pool's slots are large and aligned enough.
        unsafe { (&raw mut (*slot.as_ptr()).waiter).write(Cell::new(None)) };
        Some(slot)
    }

    pub fn trim(&self) {
        self.with(Pool::trim);
    }

    /// # Safety
    /// The slot is from this pool, its request is complete, and it is not used again.
    #[inline(always)]
    pub(super) unsafe fn free(&self, slot: NonNull<RequestSlot>) {
        // SAFETY: the slot is from this pool and is no longer in use, as this function requires.
        unsafe {
            let waiter = (*slot.as_ptr()).waiter.get_mut();
            if waiter.is_some() {
                return self.free_with(slot, waiter.take());
            }
            self.with(|pool| pool.put(slot.cast()));
        }
    }

    /// Frees a slot that had a waiter. Dropping the waiter runs the user's code, so it comes last.
    #[cold]
    unsafe fn free_with(&self, slot: NonNull<RequestSlot>, _waiter: Option<Waiter>) {
        // SAFETY: the slot is from this pool and is no longer in use, as `free` requires.
        unsafe {
            self.with(|pool| pool.put(slot.cast()));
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
    /// As for [`raw::Worker::post`](crate::raw::Worker::post), apart from the request. The slot
    /// is unused, and has no waiter.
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
            if worker.raw.send_words(endpoint, tag, &data) {
                return Self::Done(0);
            }
            Self::post_send(worker, endpoint, tag, data, slot)
        }
    }

    /// Posts a tagged send. It is a separate function, so that a short send saves no registers for
    /// it.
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
            if let Some(value) = worker.raw.post_inline(&action, &data) {
                return Self::Done(value);
            }
            let Some(slot) = slot() else {
                return Self::refuse(worker, action, Status::NoMemory);
            };
            ucs::unwind::forbid(
                #[inline(always)]
                || worker.raw.post(action, data, slot.cast(), None),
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
            unsafe { worker.raw.drop_message(message) };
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
    pub unsafe fn wait<M: Mode>(self, worker: &Worker<M>) {
        // SAFETY: the operation has not been finished, as this function requires.
        if let Some(request) = unsafe { self.request() }
            && request.status() == Status::InProgress
        {
            wait_for(worker, request);
        }
    }

    /// # Safety
    /// The operation was started on this worker, and has not been finished.
    pub unsafe fn cancel<M: Mode>(self, worker: &Worker<M>) {
        if let Self::Posted(slot) = self {
            // SAFETY: the request is this worker's and its slot is not freed, as this function
            // requires. Inside a pack function the cancel is refused, and the operation goes on.
            let _ = unsafe { worker.lock().raw.cancel(slot.cast()) };
        }
    }

    /// Reads the result, and then gives the slot to `free`.
    ///
    /// # Safety
    /// The operation was started on this worker, is complete, and is not used again.
    #[inline(always)]
    pub unsafe fn finish<T: Outcome, M: Mode>(
        self,
        worker: &Worker<M>,
        free: impl FnOnce(NonNull<RequestSlot>),
    ) -> Result<T> {
        match self {
            Self::Done(value) => Ok(T::from_parts(value, 0)),
            Self::Refused(code) => {
                Err(Status::from_code(code as i8).unwrap_or(Status::IoError).into())
            }
            // SAFETY: the request is complete and its slot is not freed yet, as this function
            // requires.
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
pub(super) fn wait_for<M: Mode>(worker: &Worker<M>, request: &Request) {
    if !worker.progress_until(None, || request.status() != Status::InProgress) {
        // SAFETY: the request was posted on this worker. The wait ends early only in the child of a
        // fork, where `abandon` completes the request.
        unsafe { super::call::abandon(worker, request.into()) };
    }
}

/// The result of a request that is complete.
#[inline(always)]
pub(super) fn result<T: Outcome, M: Mode>(worker: &Worker<M>, request: &Request) -> Result<T> {
    match request.success() {
        Some((value, len)) => Ok(T::from_parts(value, len)),
        None => Err(error(worker, request)),
    }
}

#[cold]
fn error<M: Mode>(worker: &Worker<M>, request: &Request) -> Error {
    let error = worker.lock().raw.error(request);
    match request.taken_from_stream() {
        0 => error,
        len => error.after_receiving(len),
    }
}

/// The callback of a request in a slot.
///
/// # Safety
/// The request is a slot's.
pub(super) unsafe fn notify(request: NonNull<Request>) {
    // SAFETY: a slot is freed only under the worker's lock, which is held during callbacks.
    match unsafe { (*request.cast::<RequestSlot>().as_ptr()).waiter.take() } {
        Some(Waiter::Task(waker)) => waker.wake(),
        Some(Waiter::Orphan(free)) => free(),
        None => {}
    }
}
