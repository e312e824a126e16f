//! An operation that owns its buffer, and is a future.

use std::marker::PhantomData;
use std::pin::Pin;
use std::ptr::NonNull;
use std::task::{Context, Poll};

use ucs::{Result, Status};

use super::buffer::Lent;
use super::slot::{self, RequestSlot, Started, Waiter};
use super::{Buffer, Call, Outcome};
use crate::raw::Role;
use crate::worker::{Locked, Threaded};
use crate::{Fits, Mode, Received, Single, Worker};

/// An operation in progress. It gives its result and its buffer back, on success and on failure.
///
/// As a future it needs a driver: [`Worker::block_on`], [`Worker::spin`], tokio's `Worker::drive`,
/// or any other caller of [`Worker::progress`].
///
/// Dropping it never blocks, and loses nothing. A tagged or stream receive is withdrawn, and the
/// next one gets whatever message or bytes it had got. Anything else goes on, and the worker drops
/// the buffer at completion; if an access then fails, the next flush says so.
#[must_use = "dropping an operation withdraws it if it is a receive, and ignores its result"]
pub struct Operation<T, B: 'static, M: Mode = Single> {
    /// `None` once the result has been taken.
    pub(super) state: Option<(Started, Lent<B>)>,
    pub(super) worker: Worker<M>,
    role: Role,
    outcome: PhantomData<fn() -> T>,
}

// SAFETY: the slot is used under the worker's lock, apart from its atomic status.
unsafe impl<T, B: Send, M: Mode + Threaded> Send for Operation<T, B, M> {}

impl<T, B, M: Mode> Unpin for Operation<T, B, M> {}

impl<T: Outcome, B: Fits<M> + 'static, M: Mode> Call<'_, T, B, M> {
    /// Starts the operation, which owns its buffer from here on.
    #[inline(always)]
    pub fn start(self) -> Operation<T, B, M> {
        let Self { plan, data, buffer, .. } = self;
        plan.run(
            #[inline(always)]
            |worker, action| {
                let role = action.role(T::IS_TAGGED);
                // SAFETY: the buffer borrows nothing, and is kept until completion or leaked.
                let started = unsafe {
                    if matches!(role, Role::TagReceive | Role::StreamReceive) {
                        data.keep_readable();
                    }
                    let worker = worker.lock();
                    Started::new(&worker, action, data, || worker.slots.take())
                };
                Operation {
                    state: Some((started, buffer)),
                    worker: worker.clone(),
                    role,
                    outcome: PhantomData,
                }
            },
        )
    }
}

impl<T: Outcome, B: Buffer + Fits<M> + 'static, M: Mode> IntoFuture for Call<'_, T, B, M> {
    type Output = (Result<T>, B);
    type IntoFuture = Operation<T, B, M>;

    #[inline(always)]
    fn into_future(self) -> Operation<T, B, M> {
        self.start()
    }
}

/// The future of a [`Call`] that has no buffer, such as a flush or an atomic. It gives the result
/// alone. If it is dropped, the operation goes on.
#[must_use = "dropping an operation ignores its result"]
pub struct Completion<T, M: Mode = Single>(Operation<T, (), M>);

impl<T: Outcome, M: Mode> IntoFuture for Call<'_, T, (), M>
where
    (): Fits<M>,
{
    type Output = Result<T>;
    type IntoFuture = Completion<T, M>;

    #[inline(always)]
    fn into_future(self) -> Completion<T, M> {
        Completion(self.start())
    }
}

impl<T: Outcome, M: Mode> Future for Completion<T, M> {
    type Output = Result<T>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        Pin::new(&mut self.0).poll(context).map(|(result, ())| result)
    }
}

impl<T: Outcome, M: Mode> std::fmt::Debug for Completion<T, M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl<T: Outcome, B, M: Mode> Operation<T, B, M> {
    /// Whether the operation is complete. This does not progress the worker.
    #[inline(always)]
    pub fn is_complete(&self) -> bool {
        // SAFETY: an operation in `state` has not been finished.
        self.state.as_ref().is_none_or(|(started, _)| unsafe { started.is_complete() })
    }

    /// Progresses the worker until the operation is complete.
    ///
    /// # Panics
    /// If it has already given its result as a future.
    #[inline(always)]
    pub fn wait(mut self) -> (Result<T>, B) {
        if let Some((started, _)) = self.state {
            // SAFETY: an operation in `state` has not been finished.
            unsafe { started.wait(&self.worker) };
        }
        self.take()
    }

    /// Asks for the operation to be withdrawn. That succeeds for a receive that nothing has
    /// matched, for anything that has not left yet, and for a tagged send that no receive has
    /// matched; it then completes with [`Status::Canceled`]. Otherwise it completes as it would
    /// have.
    pub fn cancel(&self) {
        if let Some((started, _)) = &self.state {
            // SAFETY: the operation was started on this worker, and is still in `state`.
            unsafe { started.cancel(&self.worker) };
        }
    }

    /// The result of an operation that is complete.
    #[inline(always)]
    pub(super) fn take(&mut self) -> (Result<T>, B) {
        debug_assert!(self.is_complete());
        let (started, buffer) = self.state.take().expect("an operation gives its result only once");
        // SAFETY: the operation is complete, and has left `state`, so it is finished only once.
        (
            unsafe { started.finish(&self.worker, |slot| self.worker.lock().slots.free(slot)) },
            buffer.into_inner(),
        )
    }

    /// Registers the task to be woken at completion. Returns whether the operation is complete
    /// already.
    pub(super) fn poll_complete(&mut self, context: &Context<'_>) -> bool {
        let Some((Started::Posted(slot), _)) = self.state else { return true };
        if self.is_complete() {
            return true;
        }
        let (waker, worker) = (context.waker().clone(), self.worker.lock());
        if worker.raw.is_inherited() {
            self.cancel();
        }
        if self.is_complete() {
            return true;
        }
        // SAFETY: the request is in progress, and the lock is held.
        unsafe {
            slot.cast::<crate::raw::Request>().as_ref().set_callback(Some(slot::notify));
            (*slot.as_ptr()).waiter.set(Some(Waiter::Task(waker)));
        }
        false
    }
}

impl<B, M: Mode> Operation<Received, B, M> {
    /// Once it is complete: the tag and the whole length of the message, also if that was
    /// truncated.
    pub fn matched(&self) -> Option<Received> {
        // SAFETY: an operation in `state` has not been finished.
        Received::of(unsafe { self.state.as_ref()?.0.request() }?)
    }
}

impl Received {
    pub(super) fn of(request: &crate::raw::Request) -> Option<Self> {
        let is_matched = matches!(request.status(), Status::Ok | Status::MessageTruncated);
        is_matched.then(|| Self { tag: request.value(), len: request.received_len() })
    }
}

impl<T: Outcome, B, M: Mode> Future for Operation<T, B, M> {
    type Output = (Result<T>, B);

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.poll_complete(context) { Poll::Ready(self.take()) } else { Poll::Pending }
    }
}

impl<T, B, M: Mode> Drop for Operation<T, B, M> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some((Started::Posted(_), _)) = self.state {
            self.leave();
        }
    }
}

impl<T, B, M: Mode> Operation<T, B, M> {
    #[cold]
    fn leave(&mut self) {
        let Some((Started::Posted(slot), buffer)) = self.state.take() else { return };
        let role = self.role;
        // SAFETY: the slot is this worker's, and has left `state`. The buffer fits the worker's
        // mode, as `start` has required.
        unsafe { self.worker.without_waiting(move |worker| orphan(worker, slot, buffer, role)) }
    }
}

/// Leaves an operation whose handle was dropped to the worker, which frees the slot and then the
/// buffer at completion.
///
/// # Safety
/// The slot's request was posted on this worker, and nothing else frees the slot.
unsafe fn orphan<B: 'static>(
    worker: &Locked,
    slot: NonNull<RequestSlot>,
    buffer: Lent<B>,
    role: Role,
) {
    // SAFETY: the slot is valid until it is freed here, which is once and after completion. The
    // worker's lock is held.
    unsafe {
        if ucs::unwind::forbid(|| worker.raw.give_back(slot.cast(), role, slot::notify)) {
            return worker.slots.free(slot);
        }
        let slots = worker.slots.clone();
        let free = move || {
            slots.free(slot);
            drop(buffer);
        };
        (*slot.as_ptr()).waiter.set(Some(Waiter::Orphan(Box::new(free))));
    }
}

impl<T: Outcome, B, M: Mode> std::fmt::Debug for Operation<T, B, M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Operation")
            .field("is_complete", &self.is_complete())
            .finish_non_exhaustive()
    }
}
