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

use super::locked::Locked;
use super::shared::WorkerRef;
use crate::api::Mode;

/// The idle progress calls between two readings of the clock.
const SPINS: u32 = 128;
/// How long a wait spins before it sleeps, or offers its CPU to another thread.
const SPIN_NANOS: u64 = 30_000;

/// Ends a worker's [`wait`](crate::Worker::wait) from any thread.
#[derive(Clone)]
pub struct Signal {
    is_raised: Arc<AtomicBool>,
    waker: uct::Waker,
}

impl Signal {
    pub(crate) fn of<M: Mode>(worker: &WorkerRef<M>) -> Self {
        Self { is_raised: worker.inner.is_signalled.clone(), waker: worker.inner.waker.clone() }
    }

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
pub(crate) struct Sleeper<M: Mode>(WorkerRef<M>);

impl<M: Mode> Drop for Sleeper<M> {
    fn drop(&mut self) {
        // SAFETY: `remove_sleeper` captures nothing, so any thread may run it.
        unsafe { self.0.without_waiting(Locked::remove_sleeper) }
    }
}

pub(crate) fn descriptor<M: Mode>(worker: &WorkerRef<M>) -> Result<BorrowedFd<'_>> {
    let fd = worker.lock().raw.descriptor()?.as_raw_fd();
    // SAFETY: the worker owns the descriptor for as long as it lives.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) })
}

pub(crate) fn arm<M: Mode>(worker: &WorkerRef<M>) -> Result<bool> {
    Ok(worker.lock().arm()? && !worker.inner.deferred.any() && !take_signal(worker))
}

pub(crate) fn wait<M: Mode>(worker: &WorkerRef<M>, timeout: Option<Duration>) -> Result<()> {
    let mut was_signalled = false;
    sleep(worker, timeout, || {
        was_signalled |= take_signal(worker);
        was_signalled
    })?;
    take_signal(worker);
    Ok(())
}

fn take_signal<M: Mode>(worker: &WorkerRef<M>) -> bool {
    worker.inner.is_signalled.swap(false, Ordering::SeqCst)
}

/// Arms the worker and registers a sleeper, unless there is work to do or `is_done` holds.
pub(crate) fn begin_sleep<M: Mode>(
    worker: &WorkerRef<M>,
    mut is_done: impl FnMut() -> bool,
) -> Result<Option<Sleeper<M>>> {
    let locked = worker.lock();
    // The second call of `is_done` sees what came with a wake-up that arming has cleared.
    if is_done() || !locked.arm()? || is_done() || worker.inner.deferred.any() {
        return Ok(None);
    }
    locked.sleepers.set(locked.sleepers.get() + 1);
    Ok(Some(Sleeper(worker.clone())))
}

fn sleep<M: Mode>(
    worker: &WorkerRef<M>,
    timeout: Option<Duration>,
    is_done: impl FnMut() -> bool,
) -> Result<()> {
    const LONGEST: Duration = Duration::from_secs(1 << 30);
    let mut descriptor = [PollFd::new(descriptor(worker)?, PollFlags::POLLIN)];
    if let Some(_sleeper) = begin_sleep(worker, is_done)? {
        // Whatever ends the wait, the caller checks again.
        let _ = ppoll(&mut descriptor, timeout.map(|timeout| timeout.min(LONGEST).into()), None);
    }
    Ok(())
}

/// Progresses until `is_done` holds or the deadline has passed, and returns whether it holds.
#[inline(always)]
pub(crate) fn progress_until<M: Mode>(
    worker: &WorkerRef<M>,
    deadline: Option<Instant>,
    mut is_done: impl FnMut() -> bool,
) -> bool {
    let (mut calls, mut events, mut busy_at) = (0u32, 0, None);
    while !is_done() {
        events |= worker.progress();
        calls = calls.wrapping_add(1);
        if calls.is_multiple_of(SPINS)
            && !pause(worker, deadline, std::mem::take(&mut events), &mut busy_at, &mut is_done)
        {
            return is_done();
        }
    }
    true
}

/// Gives up the CPU if the wait has been idle for long. Returns false once the deadline has
/// passed, and in the child of a fork, where nothing can happen.
#[cold]
fn pause<M: Mode>(
    worker: &WorkerRef<M>,
    deadline: Option<Instant>,
    events: usize,
    busy_at: &mut Option<Ticks>,
    is_done: &mut dyn FnMut() -> bool,
) -> bool {
    let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    if timeout == Some(Duration::ZERO) {
        return false;
    }
    let (locked, now) = (worker.lock(), Ticks::now());
    if locked.raw.is_inherited() {
        return false;
    }
    assert!(!locked.raw.is_busy(), "a pack or unpack function must not wait on its own worker");
    let can_sleep = locked.raw.can_sleep();
    drop(locked);
    match *busy_at {
        Some(then) if events == 0 && now - then < time::roughly(SPIN_NANOS) => {}
        Some(_) if events == 0 => {
            if !can_sleep || sleep(worker, timeout, is_done).is_err() {
                std::thread::yield_now();
            }
        }
        _ => *busy_at = Some(now),
    }
    true
}
