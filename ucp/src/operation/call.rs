//! An operation that is described and has not started, and its blocking form.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use ucs::unwind::forbid;
use ucs::{Result, Status};

use super::buffer::Lent;
use super::{Held, Sink, Source, slot};
use crate::raw::{Action, Data, EndpointKey, Request};
use crate::{Fits, Mode, Single, Worker};

mod sealed {
    pub trait FromParts {
        /// Whether it is the result of a tagged receive.
        const IS_TAGGED: bool = false;

        fn from_parts(value: u64, len: usize) -> Self;
    }
}

/// What an operation gives when it succeeds.
pub trait Outcome: sealed::FromParts {}

macro_rules! outcomes {
    ($($type:ty = |$value:pat_param, $len:pat_param| $outcome:expr;)*) => {$(
        impl Outcome for $type {}

        impl sealed::FromParts for $type {
            #[inline(always)]
            fn from_parts($value: u64, $len: usize) -> Self {
                $outcome
            }
        }
    )*};
}

outcomes! {
    () = |_, _| {};
    usize = |_, len| len;
    u32 = |value, _| value as u32;
    u64 = |value, _| value;
}

impl Outcome for crate::Received {}

impl sealed::FromParts for crate::Received {
    const IS_TAGGED: bool = true;

    #[inline(always)]
    fn from_parts(tag: u64, len: usize) -> Self {
        Self { tag, len }
    }
}

pub(super) enum Plan<'a, M: Mode> {
    Action(&'a Worker<M>, Action<'a>),
    Receive(Held<M>),
}

impl<M: Mode> Plan<'_, M> {
    /// Calls `run` with the worker, and with an action that is fit for it.
    #[inline(always)]
    pub fn run<R>(self, run: impl FnOnce(&Worker<M>, Action<'_>) -> R) -> R {
        match self {
            Self::Action(worker, action) => run(worker, action),
            Self::Receive(message) => {
                let (worker, message) = message.into_parts();
                run(&worker, Action::ReceiveMessage(message))
            }
        }
    }
}

/// An operation that gives a `T` and uses a buffer `B`. Nothing happens until it is run by
/// [`wait`](Self::wait), [`start`](Self::start), [`start_in`](Self::start_in) or `.await`.
#[must_use = "nothing happens until the call is waited for, started or awaited"]
pub struct Call<'a, T, B, M: Mode = Single> {
    pub(super) plan: Plan<'a, M>,
    pub(super) data: Data,
    pub(super) buffer: Lent<B>,
    outcome: PhantomData<fn() -> T>,
}

impl<'a, T: Outcome, M: Mode> Call<'a, T, (), M> {
    /// A call whose action uses no data.
    #[inline(always)]
    pub(crate) fn bare(worker: &'a Worker<M>, action: Action<'a>) -> Self {
        Self::new(Plan::Action(worker, action), (), |()| Data::EMPTY)
    }
}

impl<'a, T: Outcome, B, M: Mode> Call<'a, T, B, M> {
    #[inline(always)]
    fn new(plan: Plan<'a, M>, buffer: B, describe: impl FnOnce(&mut B) -> Data) -> Self {
        let (buffer, data) = Lent::new(buffer, describe);
        Self { plan, data, buffer, outcome: PhantomData }
    }

    /// A call whose action only reads its data.
    #[inline(always)]
    pub(crate) fn reading(worker: &'a Worker<M>, action: Action<'a>, buffer: B) -> Self
    where
        B: Source,
    {
        Self::new(Plan::Action(worker, action), buffer, B::source)
    }

    /// A call whose action writes its data.
    #[inline(always)]
    pub(crate) fn writing(worker: &'a Worker<M>, action: Action<'a>, buffer: B) -> Self
    where
        B: Sink,
    {
        Self::new(Plan::Action(worker, action), buffer, B::sink)
    }

    #[inline(always)]
    pub(crate) fn receiving(message: Held<M>, buffer: B) -> Self
    where
        B: Sink,
    {
        Self::new(Plan::Receive(message), buffer, B::sink)
    }

    /// Runs the operation, and progresses the worker until it is complete.
    ///
    /// If a handler panics meanwhile, the operation is withdrawn or finished before the panic
    /// leaves this call.
    #[inline(always)]
    pub fn wait(self) -> Result<T>
    where
        B: Fits<M>,
    {
        let Self { plan, data, buffer: _in_use, .. } = self;
        plan.run(
            #[inline(always)]
            |worker, action| {
                // SAFETY: the buffer is kept until this returns, which is after completion.
                unsafe {
                    let Action::Send { endpoint, tag, synchronous: false } = action else {
                        return run(worker, action, data);
                    };
                    if !worker.lock().raw.send_words(endpoint, tag, &data) {
                        run_send(worker, endpoint, tag, data)?;
                    }
                    Ok(T::from_parts(0, 0))
                }
            },
        )
    }
}

/// Runs an operation, without a request if it can.
///
/// # Safety
/// As for [`block`].
#[inline(always)]
unsafe fn run<T: Outcome, M: Mode>(
    worker: &Worker<M>,
    action: Action<'_>,
    data: Data,
) -> Result<T> {
    // SAFETY: `data` allows the action until this returns or unwinds, as this function requires.
    unsafe {
        let done = worker.lock().raw.post_inline(&action, &data);
        // In a closure, the action would go through memory and no longer be a constant.
        match done {
            Some(value) => Ok(T::from_parts(value, 0)),
            None => block(worker, action, data),
        }
    }
}

/// Runs a tagged send. It is a separate function, so that a short send saves no registers for it.
///
/// # Safety
/// As for [`block`].
#[inline(never)]
unsafe fn run_send<M: Mode>(
    worker: &Worker<M>,
    endpoint: EndpointKey,
    tag: u64,
    data: Data,
) -> Result<()> {
    // SAFETY: `data` is readable until this returns or unwinds, as this function requires.
    unsafe { run(worker, Action::Send { endpoint, tag, synchronous: false }, data) }
}

/// Runs an operation with its request on the stack.
///
/// # Safety
/// The memory of `data` allows the action until this returns or unwinds.
#[inline(always)]
unsafe fn block<T: Outcome, M: Mode>(
    worker: &Worker<M>,
    action: Action<'_>,
    data: Data,
) -> Result<T> {
    struct OnUnwind<'a, M: Mode>(&'a Worker<M>, NonNull<Request>);

    impl<M: Mode> Drop for OnUnwind<'_, M> {
        fn drop(&mut self) {
            // SAFETY: the request was posted on this worker, and is still on the stack.
            unsafe { abandon(self.0, self.1) }
        }
    }

    let mut memory = MaybeUninit::<Request>::uninit();
    let pointer = NonNull::from(&mut memory).cast::<Request>();
    // SAFETY: the request is complete before its memory goes, also when unwinding.
    let (status, request) = unsafe {
        let status = forbid(
            #[inline(always)]
            || worker.lock().raw.post(action, data, pointer, None),
        );
        (status, pointer.as_ref())
    };
    if status == Status::InProgress {
        let guard = OnUnwind(worker, pointer);
        slot::wait_for(worker, request);
        std::mem::forget(guard);
    }
    slot::result(worker, request)
}

/// Withdraws an operation or waits for it, running none of the user's handlers.
///
/// # Safety
/// The request was posted on this worker without a callback, and is valid.
#[cold]
pub(super) unsafe fn abandon<M: Mode>(worker: &Worker<M>, request: NonNull<Request>) {
    forbid(|| {
        // SAFETY: the request is valid and this worker's, as this function requires.
        let (_, request) = unsafe { (worker.lock().raw.cancel(request), request.as_ref()) };
        while request.status() == Status::InProgress {
            if worker.lock().raw.progress_without_callbacks() == 0 {
                std::thread::yield_now();
            }
        }
    });
}

impl<T, B, M: Mode> std::fmt::Debug for Call<'_, T, B, M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.plan {
            Plan::Action(_, action) => f.debug_tuple("Call").field(action).finish(),
            Plan::Receive(message) => f.debug_tuple("Call").field(&**message).finish(),
        }
    }
}
