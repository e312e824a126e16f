//! Which of a worker's rings may grow past [`NARROW`]. If all could, an
//! all-to-all would take a whole ring for each pair of the host.
//!
//! A wide ring gets its share of one ring's size, or all of it if it is the only one. Together they
//! are then larger than a core's own cache, so a line has usually left the reader's when the writer
//! needs it again.

use std::cell::Cell;
use std::rc::Rc;

use super::segment::MIN_RING;
use crate::transport::ring::NARROW;

/// One worker's permits, each of which lets one ring be wide.
pub(super) struct Permits {
    count: usize,
    /// How many bytes of its ring the holder of a permit may use.
    share: usize,
    free: Cell<usize>,
    /// A ring was refused a permit since one was last returned.
    are_wanted: Cell<bool>,
}

impl Permits {
    pub fn new(count: usize, ring_size: usize) -> Rc<Self> {
        let share = 1 << (ring_size / count.max(1)).max(MIN_RING).ilog2();
        Rc::new(Self { count, share, free: count.into(), are_wanted: false.into() })
    }
}

/// One ring's claim on the permits.
pub(super) struct RingLimit {
    permits: Rc<Permits>,
    /// How much of the ring may be used.
    limit: usize,
}

impl RingLimit {
    pub fn new(permits: Rc<Permits>) -> Self {
        Self { permits, limit: NARROW }
    }

    /// Tries to raise the ring's limit to `end`, and returns the limit.
    pub fn widen(&mut self, end: usize) -> usize {
        let Permits { count, share, free, are_wanted } = &*self.permits;
        if self.limit == NARROW {
            let Some(left) = free.get().checked_sub(1) else {
                are_wanted.set(true);
                return NARROW;
            };
            free.set(left);
            self.limit = *share;
        }
        if end > self.limit && free.get() + 1 == *count {
            self.limit = usize::MAX;
        }
        self.limit
    }

    /// Whether another ring could use this ring's permit, or some of its memory.
    pub fn is_wanted_elsewhere(&self) -> bool {
        let Permits { count, free, are_wanted, .. } = &*self.permits;
        self.limit > NARROW && are_wanted.get()
            || self.limit == usize::MAX && free.get() + 1 < *count
    }

    pub fn narrow(&mut self) {
        if std::mem::replace(&mut self.limit, NARROW) > NARROW {
            self.permits.free.set(self.permits.free.get() + 1);
            self.permits.are_wanted.set(false);
        }
    }
}

impl Drop for RingLimit {
    fn drop(&mut self) {
        self.narrow();
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_ring_gets_everything_alone_a_share_among_a_few_and_nothing_among_many() {
        const RING: usize = 1 << 20;
        let permits = Permits::new(4, RING);
        let mut rings = [(); 5].map(|()| RingLimit::new(permits.clone()));
        assert!(rings[0].widen(RING) >= RING && !rings[0].is_wanted_elsewhere());
        assert!(rings[1..4].iter_mut().all(|ring| ring.widen(RING) == RING / 4));
        assert!(
            rings[0].widen(RING) >= RING
                && rings[0].is_wanted_elsewhere()
                && !rings[1].is_wanted_elsewhere()
        );
        assert!(rings[4].widen(RING) == NARROW && rings[1].is_wanted_elsewhere());
        rings[0].narrow();
        assert_eq!((rings[4].widen(RING), rings[0].widen(RING)), (RING / 4, NARROW));
    }
}
