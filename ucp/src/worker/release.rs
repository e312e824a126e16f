//! Cloning and dropping a worker's handles without waiting for its lock.
//!
//! Handlers run under that lock, and may wait for a mutex of the application's. So a handle that is
//! cloned or dropped under such a mutex only tries the lock. If another thread has it, the work is
//! queued, and whoever takes the lock next does it first. That keeps it in order with all that
//! follows.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use ucs::sync::lock;

use super::{Guard, Locked, Mode, Worker};

type Release = Box<dyn FnOnce(&Locked)>;

/// The work that waits for the worker's lock.
#[derive(Default)]
pub(super) struct Releases {
    /// The queue has entries. It changes only under the queue's mutex, which publishes them.
    any: AtomicBool,
    queue: Mutex<VecDeque<Release>>,
}

impl Releases {
    #[inline(always)]
    pub fn any(&self) -> bool {
        self.any.load(Ordering::Relaxed)
    }

    fn push(&self, release: Release) {
        let mut queue = lock(&self.queue);
        queue.push_back(release);
        self.any.store(true, Ordering::Relaxed);
    }

    fn pop(&self) -> Option<Release> {
        let mut queue = lock(&self.queue);
        self.any.store(queue.len() > 1, Ordering::Relaxed);
        queue.pop_front()
    }

    /// Does the work, one entry at a time, since a destructor that it runs may use the worker. A
    /// destructor's panic does not reach the caller, which has nothing to do with that handle.
    #[cold]
    pub fn run(&self, worker: &Locked) {
        while !worker.is_in_engine()
            && let Some(release) = self.pop()
        {
            ucs::unwind::contain(|| release(worker));
        }
    }
}

impl Locked {
    /// Whether the caller is a pack or unpack function, for which the engine cannot do anything.
    fn is_in_engine(&self) -> bool {
        self.raw.is_busy() && !self.raw.is_inherited()
    }
}

impl<M: Mode> Worker<M> {
    /// The lock, unless another thread has it or queued work cannot be done yet.
    #[inline(always)]
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, M>> {
        let guard = self.enter(M::try_lock(&self.inner.lock)?);
        (!M::IS_THREADED || !guard.is_in_engine()).then_some(guard)
    }

    /// Does what cloning or dropping a handle needs: now, or else before the next use of the
    /// worker.
    ///
    /// # Safety
    /// In a threaded mode, `work` may be run or dropped by any thread that has the worker's lock.
    #[inline(always)]
    pub(crate) unsafe fn without_waiting(&self, work: impl FnOnce(&Locked) + 'static) {
        match self.try_lock() {
            Some(worker) => work(&worker),
            None => self.queue(Box::new(work)),
        }
    }

    #[cold]
    fn queue(&self, release: Release) {
        self.inner.releases.push(release);
        // A driver that sleeps, or is about to, takes the lock once more.
        self.inner.waker.wake();
    }
}
