//! The part of a re-entrant lock that lets one *favoured* thread in with plain loads and stores, while
//! no other thread wants it. All other threads take a mutex, and then revoke the bias as the visitor of
//! a [biased lock](super::biased) does.
//!
//! The favoured thread never changes: one that was late to see that it had lost its bias would
//! otherwise overwrite its successor's depth.

use std::sync::atomic::compiler_fence;
use std::time::Duration;

use super::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, fence};
use super::biased::{fence_every_thread, has_membarrier};

/// A thread is named by a number that is not zero, and that no other live thread has.
#[derive(Default)]
pub struct Bias {
    favoured: AtomicU64,
    /// How often the favoured thread has entered and not left. Only that thread writes it.
    depth: AtomicU32,
    is_granted: AtomicBool,
}

impl Bias {
    /// Lets the favoured thread in, if it has the bias or is inside. It must then [leave](Self::leave).
    #[inline(always)]
    pub fn enter(&self, thread: u64) -> bool {
        if self.favoured.load(Ordering::Relaxed) != thread {
            return false;
        }
        let depth = self.depth.load(Ordering::Relaxed);
        self.depth.store(depth + 1, Ordering::Relaxed);
        if cfg!(loom) {
            fence(Ordering::SeqCst)
        } else {
            compiler_fence(Ordering::SeqCst)
        }
        // The bias comes only from this thread's own grant, under the mutex, so there is nothing to acquire.
        if self.is_granted.load(Ordering::Relaxed) {
            return true;
        }
        crate::cpu::cold_path();
        if depth == 0 {
            self.leave();
        }
        depth > 0
    }

    /// Undoes one entry.
    #[inline(always)]
    pub fn leave(&self) {
        // Publishes what the thread has done inside.
        self.depth.store(self.depth.load(Ordering::Relaxed) - 1, Ordering::Release);
    }

    /// Gives the bias to the calling thread, which holds the mutex. Returns false if another thread is
    /// favoured, or the kernel lacks `membarrier`.
    pub fn grant(&self, thread: u64) -> bool {
        let is_possible = [0, thread].contains(&self.favoured.load(Ordering::Relaxed))
            && (cfg!(loom) || has_membarrier());
        if is_possible {
            self.favoured.store(thread, Ordering::Relaxed);
            self.is_granted.store(true, Ordering::Relaxed);
        }
        is_possible
    }

    /// Takes the bias away, for a thread that holds the mutex. Returns whether the favoured thread is
    /// outside, where it then stays until it has the mutex.
    pub fn revoke(&self) -> bool {
        if self.is_granted.swap(false, Ordering::Relaxed) {
            fence(Ordering::SeqCst);
            if !cfg!(loom) && !fence_every_thread() {
                // A seccomp filter has come since the grant. No store stays invisible for this long.
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        // Acquires what the favoured thread has done inside.
        self.depth.load(Ordering::Acquire) == 0
    }
}
