//! The lock of a worker that several threads use. Callbacks run under it, so it is re-entrant.

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

/// Holds a [`Lock`] until it is dropped.
pub type LockGuard<'a> = ReentrantMutexGuard<'a, ()>;

/// A worker's lock.
pub type Lock = ReentrantMutex<()>;
