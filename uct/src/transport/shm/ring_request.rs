//! A flag with which one side of a ring asks the other to ring its doorbell: a reader when it stops
//! polling, a writer when it wants to sleep until there is room.
//!
//! The asker raises the flag and then looks at the ring; the other side changes the ring and then
//! looks at the flag. With a full fence on both sides, at least one of them sees the other. The
//! second fence is on the data path, so it is paid only towards a worker that may sleep. A worker
//! that never sleeps looks at the ring again later instead. `membarrier` would also work, but would
//! interrupt every rank on the host.

use ucs::sync::atomic::{AtomicU32, Ordering, fence};

#[repr(transparent)]
pub(super) struct RingRequest(AtomicU32);

impl RingRequest {
    #[cfg(all(test, loom))]
    pub fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    /// Asks the other side to ring the doorbell. The caller must look at the ring afterwards.
    pub fn request(&self) {
        self.0.store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    pub fn withdraw(&self) {
        self.0.store(0, Ordering::Relaxed);
    }

    /// Whether [`is_requested`](Self::is_requested) must be asked, in a single branch.
    #[inline(always)]
    pub fn may_be_requested(&self, asker_may_sleep: bool) -> bool {
        self.0.load(Ordering::Relaxed) as u8 | u8::from(asker_may_sleep) != 0
    }

    /// After a change to the ring: whether the doorbell must be rung.
    #[inline(always)]
    pub fn is_requested(&self, asker_may_sleep: bool) -> bool {
        if asker_may_sleep {
            fence(Ordering::SeqCst);
        }
        self.0.load(Ordering::Relaxed) != 0
    }
}
