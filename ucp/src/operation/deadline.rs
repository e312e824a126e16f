//! Deadlines. A deadline cannot take a buffer away from a peer or a device, so it has three
//! outcomes.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use ucs::{Error, Result, Status};

use super::slot::Started;
use super::{Operation, Outcome};
use crate::worker::Locked;
use crate::{Mode, Single};

/// What had become of an operation by its deadline.
#[derive(Debug)]
#[must_use]
pub enum Timed<T: Outcome, B: 'static, M: Mode = Single> {
    /// It is complete, with this result.
    Done(Result<T>, B),
    /// It was withdrawn, and has had no effect.
    Withdrawn(B),
    /// It could not be withdrawn at once, and may or may not take effect. The operation still has
    /// the buffer, and gives it back at completion.
    Unknown(Operation<T, B, M>),
}

impl<T: Outcome, B, M: Mode> Timed<T, B, M> {
    /// The outcome and the buffer, for a caller that gives up on any failure. A deadline that has
    /// passed is [`Status::TimedOut`], and an operation that goes on is dropped. If that is a
    /// receive, the next one gets its message or bytes.
    pub fn into_result(self) -> Result<(T, B)> {
        let fate = match self {
            Self::Done(result, buffer) => return result.map(|outcome| (outcome, buffer)),
            Self::Withdrawn(_) => "was withdrawn",
            Self::Unknown(_) => "may yet take effect",
        };
        let why = format!("the operation was not complete at its deadline, and {fate}");
        Err(Error::new(Status::TimedOut, why))
    }
}

impl<T: Outcome, B, M: Mode> Operation<T, B, M> {
    /// Progresses the worker until the operation is complete. At the deadline, it is
    /// [cancelled](Self::cancel).
    pub fn wait_until(mut self, deadline: Instant) -> Timed<T, B, M> {
        if !self.worker.progress_until(Some(deadline), || self.is_complete()) {
            return self.expire();
        }
        let (result, buffer) = self.take();
        Timed::Done(result, buffer)
    }

    /// [`wait_until`](Self::wait_until) as a future. The worker's driver keeps the time.
    pub fn with_deadline(self, deadline: Instant) -> Deadline<T, B, M> {
        Deadline { operation: Some(self), deadline }
    }

    fn expire(mut self) -> Timed<T, B, M> {
        if let Some((Started::Posted(slot), _)) = self.state {
            let _lock = self.worker.lock();
            if !self.is_complete() {
                // SAFETY: the request is in progress, and the lock is held. Without a callback, a
                // withdrawal is complete at once.
                unsafe { slot.cast::<crate::raw::Request>().as_ref().set_callback(None) };
                self.cancel();
            }
        }
        if !self.is_complete() {
            return Timed::Unknown(self);
        }
        match self.take() {
            (Err(error), buffer)
                if error.status() == Status::Canceled && error.received_len() == 0 =>
            {
                Timed::Withdrawn(buffer)
            }
            (result, buffer) => Timed::Done(result, buffer),
        }
    }
}

/// The future of [`Operation::with_deadline`]. Dropping it drops the operation.
#[derive(Debug)]
#[must_use = "dropping an operation withdraws it if it is a receive, and ignores its result"]
pub struct Deadline<T: Outcome, B: 'static, M: Mode = Single> {
    operation: Option<Operation<T, B, M>>,
    deadline: Instant,
}

impl<T: Outcome, B, M: Mode> Deadline<T, B, M> {
    /// Sets or removes the timer, whose key is the deadline and the address of the operation's
    /// slot.
    fn set_timer(&self, waker: Option<&std::task::Waker>) {
        let Some(Operation { state: Some((Started::Posted(slot), _)), worker, .. }) =
            &self.operation
        else {
            return;
        };
        let (key, waker) = ((self.deadline, slot.addr().get()), waker.cloned());
        let set = move |worker: &Locked| {
            let mut timers = worker.timers.borrow_mut();
            let is_earliest =
                waker.is_some() && timers.first_key_value().is_none_or(|(first, _)| key < *first);
            let _old = match waker {
                Some(waker) => timers.insert(key, waker),
                None => timers.remove(&key),
            };
            worker.has_timers.set(!timers.is_empty());
            drop(timers);
            if is_earliest {
                worker.raw.wake_sleepers();
            }
        };
        // SAFETY: the key and the waker are `Send`.
        unsafe { worker.without_waiting(set) }
    }
}

impl<T: Outcome, B, M: Mode> Future for Deadline<T, B, M> {
    type Output = Timed<T, B, M>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let is_complete =
            self.operation.as_mut().is_none_or(|operation| operation.poll_complete(context));
        if !is_complete && Instant::now() < self.deadline {
            self.set_timer(Some(context.waker()));
            return Poll::Pending;
        }
        self.set_timer(None);
        let mut operation = self.operation.take().expect("a deadline gives its result only once");
        if !is_complete {
            return Poll::Ready(operation.expire());
        }
        let (result, buffer) = operation.take();
        Poll::Ready(Timed::Done(result, buffer))
    }
}

impl<T: Outcome, B, M: Mode> Drop for Deadline<T, B, M> {
    fn drop(&mut self) {
        self.set_timer(None);
    }
}
