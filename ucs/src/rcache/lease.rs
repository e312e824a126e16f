//! A registration, shared by the cache and the operations that use it.

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::Source;
use super::frames::Snapshot;
use super::process::Process;

/// Keeps a registration alive, also after the cache has given it up. Hold it for as long as the
/// adapter may touch the memory.
pub struct Lease<T>(Arc<Region<T>>);

/// Aligned so that workers with different buffers write to different cache lines.
#[repr(align(64))]
struct Region<T> {
    /// Absent only during the drop.
    registration: Option<T>,
    range: Range<usize>,
    source: Option<Source>,
    /// Empty unless the source is userfaultfd.
    frames: Snapshot,
    process: &'static Process,
    hits: AtomicU64,
    was_used: AtomicBool,
}

impl<T> Lease<T> {
    pub(super) fn new(
        registration: T,
        range: Range<usize>,
        source: Option<Source>,
        frames: Snapshot,
        process: &'static Process,
    ) -> Self {
        let (registration, hits, was_used) = (Some(registration), 0.into(), false.into());
        Self(Arc::new(Region { registration, range, source, frames, process, hits, was_used }))
    }

    /// What is registered, which includes what was asked for.
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.0.range.clone()
    }

    /// The source under which the cache kept it, or `None` if it ends with its last lease.
    #[inline]
    pub fn source(&self) -> Option<Source> {
        self.0.source
    }

    /// A handle that keeps the registration alive as this lease does, whatever its type.
    #[inline]
    pub fn into_guard(self) -> Arc<dyn Send + Sync>
    where
        T: Send + Sync + 'static,
    {
        self.0
    }

    #[inline]
    pub(super) fn frames(&self) -> &[u64] {
        &self.0.frames
    }

    #[inline]
    pub(super) fn count_hit(&self) {
        self.0.hits.fetch_add(1, Ordering::Relaxed);
        self.0.was_used.store(true, Ordering::Relaxed);
    }

    pub(super) fn hits(&self) -> u64 {
        self.0.hits.load(Ordering::Relaxed)
    }

    /// Whether there was a hit since the last call.
    pub(super) fn take_was_used(&self) -> bool {
        self.0.was_used.swap(false, Ordering::Relaxed)
    }

    /// Whether this is the only lease.
    pub(super) fn is_idle(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

impl<T> Deref for Lease<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.registration.as_ref().expect("a leased region has not been dropped")
    }
}

impl<T> Clone for Lease<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for Lease<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lease({:#x?}, {:?})", self.0.range, self.0.source)
    }
}

impl<T> Drop for Region<T> {
    fn drop(&mut self) {
        if self.process.is_inherited() {
            // The child of a fork shares the adapter's handles, and would end its parent's
            // registration.
            std::mem::forget(self.registration.take());
        }
    }
}
