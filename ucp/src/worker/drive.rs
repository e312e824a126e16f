//! Drivers: what progresses a worker while futures wait for its operations.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, ThreadId};

use super::{Mode, Worker};

struct Alarm {
    has_rung: AtomicBool,
    thread: ThreadId,
    worker: uct::Waker,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.has_rung.store(true, Ordering::SeqCst);
        if thread::current().id() != self.thread {
            self.worker.wake();
        }
    }
}

/// Lets the executor run its other tasks.
async fn yield_now() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

impl<M: Mode> Worker<M> {
    /// Runs a future on this thread, and progresses the worker while it waits.
    pub fn block_on<F: IntoFuture>(&self, future: F) -> F::Output {
        let worker = self.inner.waker.clone();
        let alarm = Arc::new(Alarm {
            has_rung: AtomicBool::new(false),
            thread: thread::current().id(),
            worker,
        });
        let (waker, mut future) = (Waker::from(alarm.clone()), pin!(future.into_future()));
        loop {
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return output;
            }
            // A future that wakes itself must not keep the worker from progressing.
            self.progress();
            self.progress_until(None, || alarm.has_rung.load(Ordering::SeqCst));
            alarm.has_rung.store(false, Ordering::SeqCst);
        }
    }

    /// A task for any executor that progresses the worker, and keeps it alive, until the task is
    /// dropped. It never sleeps, and lets the other tasks run after each progress. If a handler
    /// panics, the panic hook reports that, and the task goes on.
    pub fn spin(&self) -> impl Future<Output = Infallible> + use<M> {
        let worker = self.clone();
        async move {
            loop {
                worker.progress_for_task();
                yield_now().await;
            }
        }
    }

    /// Progresses, and contains a panic, which would end the task and leave every future that
    /// depends on it waiting.
    fn progress_for_task(&self) -> usize {
        ucs::unwind::contain(|| self.progress()).unwrap_or_else(|| {
            ucs::error!("a handler, waker or destructor has panicked in {self:?}, which goes on");
            1
        })
    }

    /// Like [`spin`](Self::spin), for tokio: the task sleeps on the worker's descriptor when
    /// nothing happens, and ends only if that fails.
    ///
    /// # Errors
    /// If the worker was made without [`WorkerOptions::wakeup`](crate::WorkerOptions::wakeup).
    #[cfg(feature = "tokio")]
    pub fn drive(&self) -> ucs::Result<impl Future<Output = ucs::Result<Infallible>> + use<M>> {
        let descriptor = self.descriptor()?.try_clone_to_owned();
        let descriptor = descriptor.map_err(|cause| ucs::Error::os("drive the worker", cause))?;
        Ok(self.clone().drive_on(descriptor))
    }

    #[cfg(feature = "tokio")]
    async fn drive_on(self, descriptor: std::os::fd::OwnedFd) -> ucs::Result<Infallible> {
        use tokio::io::{Interest, unix::AsyncFd};
        /// A reply often comes sooner than a sleep would end.
        const IDLE_TURNS: u32 = 64;

        let failed = |cause| ucs::Error::os("wait on the worker's descriptor", cause);
        // SAFETY: an owned descriptor stays open and the same until it is dropped.
        let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) };
        let descriptor = descriptor.map_err(|error| failed(error.into()))?;
        let mut idle_turns = 0;
        loop {
            idle_turns =
                if self.progress_for_task() > 0 { 0 } else { u32::saturating_add(idle_turns, 1) };
            let sleeper = if idle_turns > IDLE_TURNS { self.lie_down(|| false)? } else { None };
            match sleeper {
                Some(_sleeper) => descriptor.readable().await.map_err(failed)?.clear_ready(),
                None => yield_now().await,
            }
        }
    }
}
