//! The lock of a worker that several threads use. Callbacks run under it, so it is re-entrant.
//!
//! Most programs that allow several threads use one. A locked instruction after a send would wait for
//! the message's cache line, so a thread that keeps taking the lock alone gets a [`Bias`].

use std::cell::Cell;
use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::time::Duration;

use parking_lot::RawMutex;
use parking_lot::lock_api::{GetThreadId, ReentrantMutex, ReentrantMutexGuard};
use ucs::sync::Bias;

/// How often in a row a thread takes the mutex before it gets the bias. Revoking that interrupts every
/// thread of the process, so each revocation quadruples the number, up to `MOST_REVOCATIONS` times.
const FIRST_STREAK: u32 = 128;
const MOST_REVOCATIONS: u32 = 6;
/// How a thread waits for the favoured one to leave.
const YIELDS: u32 = 100;
const LOOK_AGAIN: Duration = Duration::from_micros(50);

/// A worker's lock.
#[derive(Default)]
pub struct Lock {
    bias: Bias,
    mutex: ReentrantMutex<RawMutex, Thread, Usage>,
}

#[derive(Default)]
struct Usage {
    /// The thread that last took the mutex, and how often in a row.
    last: Cell<(u64, u32)>,
    revocations: Cell<u32>,
    /// That thread has the bias, or may still be inside by it.
    is_biased: Cell<bool>,
}

/// Holds a [`Lock`] until it is dropped.
pub struct LockGuard<'a> {
    lock: &'a Lock,
    is_by_bias: bool,
    stays_on_thread: PhantomData<*const ()>,
}

impl Lock {
    /// Locks, waiting for any other thread that has the lock.
    #[inline(always)]
    pub fn lock(&self) -> LockGuard<'_> {
        let is_by_bias = self.bias.enter(thread());
        if !is_by_bias {
            self.lock_mutex();
        }
        LockGuard { lock: self, is_by_bias, stays_on_thread: PhantomData }
    }

    /// Locks, unless another thread has the lock.
    #[inline]
    pub fn try_lock(&self) -> Option<LockGuard<'_>> {
        let is_by_bias = self.bias.enter(thread());
        if !is_by_bias {
            let usage = self.mutex.try_lock()?;
            self.is_alone(&usage).then(|| self.keep(usage))?;
        }
        Some(LockGuard { lock: self, is_by_bias, stays_on_thread: PhantomData })
    }

    /// As `extern "C"`, this function and the next cannot unwind, so their callers need no landing pad.
    #[cold]
    #[inline(never)]
    extern "C" fn lock_mutex(&self) {
        let (usage, mut tries) = (self.mutex.lock(), 0);
        while !self.is_alone(&usage) {
            if tries < YIELDS {
                tries += 1;
                std::thread::yield_now()
            } else {
                std::thread::sleep(LOOK_AGAIN)
            }
        }
        self.keep(usage);
    }

    /// # Safety
    /// This thread has [kept](Self::keep) the mutex once more than it has unlocked it.
    #[cold]
    #[inline(never)]
    unsafe extern "C" fn unlock_mutex(&self) {
        // SAFETY: this thread has forgotten a guard of the mutex, as this function requires.
        unsafe { self.mutex.force_unlock() }
    }

    /// Revokes the bias, and returns whether the holder of the mutex is the only thread inside.
    #[inline]
    fn is_alone(&self, usage: &Usage) -> bool {
        if usage.is_biased.get() && self.bias.revoke() {
            usage.is_biased.set(false);
            usage.last.take();
            usage.revocations.set(MOST_REVOCATIONS.min(usage.revocations.get() + 1));
        }
        !usage.is_biased.get()
    }

    /// Counts a use of the mutex, and keeps that locked.
    #[inline]
    fn keep(&self, usage: ReentrantMutexGuard<'_, RawMutex, Thread, Usage>) {
        let (last, streak) = usage.last.get();
        let streak = if last == thread() { streak.wrapping_add(1) } else { 1 };
        usage.last.set((thread(), streak));
        if streak == FIRST_STREAK << (2 * usage.revocations.get()) {
            usage.is_biased.set(self.bias.grant(thread()));
        }
        std::mem::forget(usage);
    }
}

impl Drop for LockGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_by_bias {
            self.lock.bias.leave();
        } else {
            // SAFETY: the mutex was kept when this guard was made, on this thread.
            unsafe { self.lock.unlock_mutex() };
        }
    }
}

#[inline(always)]
fn thread() -> u64 {
    ucs::cpu::thread_pointer().get() as u64
}

struct Thread;

// SAFETY: no two live threads have the same thread pointer.
unsafe impl GetThreadId for Thread {
    const INIT: Self = Self;

    #[inline(always)]
    fn nonzero_thread_id(&self) -> NonZeroUsize {
        ucs::cpu::thread_pointer()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::*;

    fn has_bias() -> bool {
        Bias::default().grant(thread())
    }

    #[test]
    fn no_change_is_lost_while_the_bias_comes_and_goes() {
        for round in 0..200 {
            let (lock, count) = (Lock::default(), AtomicU64::new(0));
            let add = |_: LockGuard<'_>| {
                let (before, _nested) = (count.load(Relaxed), lock.try_lock().unwrap());
                (0..20).for_each(|_| std::hint::spin_loop());
                count.store(before + 1, Relaxed);
            };
            (0..FIRST_STREAK).for_each(|_| add(lock.lock()));
            assert_eq!(lock.lock().is_by_bias, has_bias());
            let others = std::thread::scope(|scope| {
                let other = scope.spawn(|| {
                    let take = || if round % 2 == 0 { Some(lock.lock()) } else { lock.try_lock() };
                    (0..3).filter_map(|_| take().map(add)).count() as u64
                });
                (0..2000).for_each(|_| add(lock.lock()));
                other.join().unwrap()
            });
            assert_eq!(count.into_inner(), u64::from(FIRST_STREAK) + 2000 + others);
        }
    }

    #[test]
    fn a_try_fails_while_the_favoured_thread_is_inside_and_that_may_still_nest() {
        let lock = Lock::default();
        (0..FIRST_STREAK).for_each(|_| drop(lock.lock()));
        let can_take = || {
            std::thread::scope(|scope| scope.spawn(|| lock.try_lock().is_some()).join().unwrap())
        };
        let outer = lock.lock();
        assert!(!can_take() && !can_take() && lock.lock().is_by_bias == has_bias());
        drop(outer);
        assert!(can_take() && !lock.lock().is_by_bias);
    }
}
