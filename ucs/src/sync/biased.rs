//! A biased lock for two threads. The *owner* locks often, with plain loads and stores. The
//! *visitor* locks rarely, and pays for a system call.
//!
//! Each side raises its flag and then reads the other's, which needs a full fence in between. The
//! visitor pays for both with `membarrier`, which runs a fence on every thread of the process.
//! Where the kernel does not offer it, both sides fence.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::compiler_fence;
use std::sync::{Arc, OnceLock};

#[cfg(loom)]
pub(super) use loom::thread::yield_now;
#[cfg(not(loom))]
pub(super) use std::thread::yield_now;

use super::atomic::{AtomicBool, Ordering, fence};

const MEMBARRIER_QUERY: libc::c_long = 0;
const MEMBARRIER_PRIVATE_EXPEDITED: libc::c_long = 1 << 3;
const MEMBARRIER_REGISTER_PRIVATE_EXPEDITED: libc::c_long = 1 << 4;

fn membarrier(command: libc::c_long) -> libc::c_long {
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) }
}

pub(super) fn has_membarrier() -> bool {
    static OFFERED: OnceLock<bool> = OnceLock::new();
    let offered = || membarrier(MEMBARRIER_QUERY).max(0) & MEMBARRIER_PRIVATE_EXPEDITED != 0;
    !cfg!(loom) && *OFFERED.get_or_init(offered)
}

/// Runs a fence on every thread. Registering can take milliseconds, so it waits until it is needed.
pub(super) fn fence_every_thread() -> bool {
    membarrier(MEMBARRIER_PRIVATE_EXPEDITED) == 0
        || (membarrier(MEMBARRIER_REGISTER_PRIVATE_EXPEDITED) == 0
            && membarrier(MEMBARRIER_PRIVATE_EXPEDITED) == 0)
}

struct Shared<T> {
    owner_inside: AtomicBool,
    visitor_inside: AtomicBool,
    visitor_fences_for_both: bool,
    value: UnsafeCell<T>,
}

// SAFETY: the two flags let one thread at a time reach the value, which may move between threads.
unsafe impl<T: Send> Sync for Shared<T> {}

/// Puts a value behind a biased lock, and gives the only two handles to it.
pub fn biased<T>(value: T) -> (Owner<T>, Visitor<T>) {
    let shared = Arc::new(Shared {
        owner_inside: AtomicBool::new(false),
        visitor_inside: AtomicBool::new(false),
        visitor_fences_for_both: has_membarrier(),
        value: UnsafeCell::new(value),
    });
    (Owner(shared.clone()), Visitor(shared))
}

/// The handle of the side that locks often.
pub struct Owner<T>(Arc<Shared<T>>);

impl<T> Owner<T> {
    /// Locks, waiting if the visitor is inside.
    #[inline(always)]
    pub fn lock(&mut self) -> Guard<'_, T> {
        loop {
            if let Some(guard) = Self::enter(&self.0) {
                return guard;
            }
            Self::wait_for_visitor(&self.0);
        }
    }

    /// Locks, unless the visitor is inside. It makes no call.
    #[inline(always)]
    pub fn try_lock(&mut self) -> Option<Guard<'_, T>> {
        Self::enter(&self.0)
    }

    #[inline(always)]
    fn enter(shared: &Shared<T>) -> Option<Guard<'_, T>> {
        shared.owner_inside.store(true, Ordering::Relaxed);
        let guard = Guard { inside: &shared.owner_inside, value: &shared.value };
        if shared.visitor_fences_for_both {
            compiler_fence(Ordering::SeqCst);
        } else {
            crate::cpu::cold_path();
            fence(Ordering::SeqCst);
        }
        // Acquires what the last visit wrote.
        (!shared.visitor_inside.load(Ordering::Acquire)).then_some(guard)
    }

    #[cold]
    fn wait_for_visitor(shared: &Shared<T>) {
        while shared.visitor_inside.load(Ordering::Relaxed) {
            yield_now();
        }
    }
}

/// The handle of the side that locks rarely.
pub struct Visitor<T>(Arc<Shared<T>>);

impl<T> Visitor<T> {
    /// Locks, waiting if the owner is inside. `None` if the kernel refuses the fence that it
    /// offered.
    pub fn lock(&mut self) -> Option<Guard<'_, T>> {
        let guard = self.raise_flag()?;
        // Acquires what the owner wrote.
        while self.0.owner_inside.load(Ordering::Acquire) {
            yield_now();
        }
        Some(guard)
    }

    /// Like [`lock`](Self::lock), but `None` if the owner is inside.
    pub fn try_lock(&mut self) -> Option<Guard<'_, T>> {
        // Acquires what the owner wrote.
        self.raise_flag().filter(|_| !self.0.owner_inside.load(Ordering::Acquire))
    }

    /// Keeps the owner from entering. The guard must not be used until the owner is seen to be
    /// outside.
    fn raise_flag(&self) -> Option<Guard<'_, T>> {
        let shared = &*self.0;
        shared.visitor_inside.store(true, Ordering::Relaxed);
        let guard = Guard { inside: &shared.visitor_inside, value: &shared.value };
        fence(Ordering::SeqCst);
        (!shared.visitor_fences_for_both || fence_every_thread()).then_some(guard)
    }
}

/// Access to the value, until it is dropped.
pub struct Guard<'a, T> {
    inside: &'a AtomicBool,
    value: &'a UnsafeCell<T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the other side stays out while this side's flag is raised, and this side has one
        // guard, since locking borrows its handle mutably.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the other side stays out while this side's flag is raised, and this side's only
        // guard is borrowed mutably.
        unsafe { &mut *self.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // Publishes the changes to the value.
        self.inside.store(false, Ordering::Release);
    }
}
