//! Cloning and dropping a worker's handles without waiting for its lock.
//!
//! Handlers run under that lock, and may wait for a mutex of the application's. So a handle that is
//! cloned or dropped under such a mutex only tries the lock. If another thread has it, the work is
//! queued, and whoever takes the lock next does it first. That keeps it in order with later calls.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use ucs::sync::lock;

use super::locked::Locked;

pub(crate) type Deferred = Box<dyn FnOnce(&Locked)>;

/// The work that waits for the worker's lock.
#[derive(Default)]
pub(super) struct DeferredWork {
    /// The queue has entries. It changes only under the queue's mutex, which publishes them.
    any: AtomicBool,
    queue: Mutex<VecDeque<Deferred>>,
}

impl DeferredWork {
    #[inline(always)]
    pub fn any(&self) -> bool {
        self.any.load(Ordering::Relaxed)
    }

    pub fn push(&self, work: Deferred) {
        let mut queue = lock(&self.queue);
        queue.push_back(work);
        self.any.store(true, Ordering::Relaxed);
    }

    fn pop(&self) -> Option<Deferred> {
        let mut queue = lock(&self.queue);
        self.any.store(queue.len() > 1, Ordering::Relaxed);
        queue.pop_front()
    }

    /// Does the work, one entry at a time, since a destructor that it runs may use the worker. A
    /// destructor's panic does not reach the caller, which has nothing to do with that handle.
    #[cold]
    pub fn run(&self, worker: &Locked) {
        while !worker.is_in_engine()
            && let Some(work) = self.pop()
        {
            ucs::unwind::contain(|| work(worker));
        }
    }
}
