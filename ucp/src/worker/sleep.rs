//! Waiting: spinning on progress, and sleeping on the worker's descriptor.
//!
//! Arming clears the descriptor. With several sleepers, that must not happen until each has seen
//! the last wake-up, so only the first arms, and a newcomer joins only while that arming still
//! holds.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use ucs::Result;
use ucs::time::{self, Ticks};

use super::{Locked, Mode, Worker};

/// The idle progress calls between two looks at the clock.
const SPINS: u32 = 128;
/// How long a wait spins before it sleeps, or offers its CPU to another thread.
const SPIN_NANOS: u64 = 30_000;

/// Ends a worker's [`wait`](Worker::wait) from any thread.
#[derive(Clone)]
pub struct Signal {
    is_raised: Arc<AtomicBool>,
    waker: uct::Waker,
}

impl Signal {
    /// Ends the wait that is in progress, or else the next one.
    pub fn raise(&self) {
        self.is_raised.store(true, Ordering::SeqCst);
        self.waker.wake();
    }
}

impl std::fmt::Debug for Signal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Signal")
    }
}

/// Counts as a sleeper until it is dropped.
pub(super) struct Sleeper<M: Mode>(Worker<M>);

impl<M: Mode> Drop for Sleeper<M> {
    fn drop(&mut self) {
        // SAFETY: `remove_sleeper` captures nothing, so any thread may run it.
        unsafe { self.0.without_waiting(Locked::remove_sleeper) }
    }
}

impl Locked {
    fn remove_sleeper(&self) {
        self.sleepers.set(self.sleepers.get() - 1);
        if self.sleepers.get() == 0 { self.raw.disarm() } else { self.raw.wake_sleepers() }
    }

    fn arm(&self) -> Result<bool> {
        if self.sleepers.get() > 0 {
            return Ok(self.raw.is_armed());
        }
        let first_timer = self.timers.borrow().first_key_value().map(|((due, _), _)| *due);
        self.raw.arm(first_timer.map(|due| due.saturating_duration_since(Instant::now())))
    }
}

impl<M: Mode> Worker<M> {
    /// The descriptor that becomes readable at the first event after [`arm`](Self::arm), for an
    /// event loop of the caller's. It needs
    /// [`WorkerOptions::wakeup`](crate::WorkerOptions::wakeup).
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let fd = self.lock().raw.descriptor()?.as_raw_fd();
        // SAFETY: the worker owns the descriptor for as long as it lives.
        Ok(unsafe { BorrowedFd::borrow_raw(fd) })
    }

    /// Prepares to sleep on the descriptor. If it returns false, progress and try again. If it
    /// returns true, no event can be missed, nor any operation that is started meanwhile.
    pub fn arm(&self) -> Result<bool> {
        Ok(self.lock().arm()? && !self.inner.releases.any() && !self.take_signal())
    }

    /// Sleeps until there may be something to progress, a [`Signal`] is raised, or the time is up.
    /// It needs [`WorkerOptions::wakeup`](crate::WorkerOptions::wakeup).
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let mut was_signalled = false;
        self.sleep(timeout, || {
            was_signalled |= self.take_signal();
            was_signalled
        })?;
        self.take_signal();
        Ok(())
    }

    /// A handle with which other threads end a [`wait`](Self::wait).
    pub fn signal(&self) -> Signal {
        Signal { is_raised: self.inner.is_signalled.clone(), waker: self.inner.waker.clone() }
    }

    fn take_signal(&self) -> bool {
        self.inner.is_signalled.swap(false, Ordering::SeqCst)
    }

    /// Arms the worker and registers a sleeper, unless there is work to do or `is_done` holds.
    pub(super) fn lie_down(&self, mut is_done: impl FnMut() -> bool) -> Result<Option<Sleeper<M>>> {
        let worker = self.lock();
        // The second look sees what came with a wake-up that arming has cleared.
        if is_done() || !worker.arm()? || is_done() || self.inner.releases.any() {
            return Ok(None);
        }
        worker.sleepers.set(worker.sleepers.get() + 1);
        Ok(Some(Sleeper(self.clone())))
    }

    fn sleep(&self, timeout: Option<Duration>, is_done: impl FnMut() -> bool) -> Result<()> {
        const LONGEST: Duration = Duration::from_secs(1 << 30);
        let mut descriptor = [PollFd::new(self.descriptor()?, PollFlags::POLLIN)];
        if let Some(_sleeper) = self.lie_down(is_done)? {
            // Whatever ends the wait, the caller looks again.
            let _ =
                ppoll(&mut descriptor, timeout.map(|timeout| timeout.min(LONGEST).into()), None);
        }
        Ok(())
    }

    /// Progresses until `is_done` holds or the deadline has passed, and returns whether it holds.
    #[inline(always)]
    pub(crate) fn progress_until(
        &self,
        deadline: Option<Instant>,
        mut is_done: impl FnMut() -> bool,
    ) -> bool {
        let (mut calls, mut events, mut busy_at) = (0u32, 0, None);
        while !is_done() {
            events |= self.progress();
            calls = calls.wrapping_add(1);
            if calls.is_multiple_of(SPINS)
                && !self.pause(deadline, std::mem::take(&mut events), &mut busy_at, &mut is_done)
            {
                return is_done();
            }
        }
        true
    }

    /// Gives up the CPU if the wait has been idle for long. Returns false once the deadline has
    /// passed, and in the child of a fork, where nothing can happen.
    #[cold]
    fn pause(
        &self,
        deadline: Option<Instant>,
        events: usize,
        busy_at: &mut Option<Ticks>,
        is_done: &mut dyn FnMut() -> bool,
    ) -> bool {
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if timeout == Some(Duration::ZERO) {
            return false;
        }
        let (worker, now) = (self.lock(), Ticks::now());
        if worker.raw.is_inherited() {
            return false;
        }
        assert!(!worker.raw.is_busy(), "a pack or unpack function must not wait on its own worker");
        let can_sleep = worker.raw.can_sleep();
        drop(worker);
        match *busy_at {
            Some(then) if events == 0 && now - then < time::roughly(SPIN_NANOS) => {}
            Some(_) if events == 0 => {
                if !can_sleep || self.sleep(timeout, is_done).is_err() {
                    std::thread::yield_now();
                }
            }
            _ => *busy_at = Some(now),
        }
        true
    }
}
