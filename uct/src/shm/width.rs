//! Which of a worker's rings may grow past [`NARROW`](super::ring::NARROW). If all could, an
//! all-to-all would take a whole ring for each pair of the host.

use std::cell::Cell;
use std::rc::Rc;

/// The permits of one worker.
pub(super) struct Permits {
    free: Cell<usize>,
    /// A ring was refused one since the last came back.
    are_wanted: Cell<bool>,
}

impl Permits {
    pub fn new(count: usize) -> Rc<Self> {
        Rc::new(Self { free: count.into(), are_wanted: false.into() })
    }
}

/// One ring's claim on them.
pub(super) struct Width {
    permits: Rc<Permits>,
    is_wide: bool,
}

impl Width {
    pub fn new(permits: Rc<Permits>) -> Self {
        Self { permits, is_wide: false }
    }

    /// Takes a permit unless it has one, and returns whether it has one now.
    pub fn widen(&mut self) -> bool {
        if !self.is_wide {
            match self.permits.free.get().checked_sub(1) {
                Some(free) => {
                    self.permits.free.set(free);
                    self.is_wide = true;
                }
                None => self.permits.are_wanted.set(true),
            }
        }
        self.is_wide
    }

    /// Whether another ring could use its permit.
    pub fn is_envied(&self) -> bool {
        self.is_wide && self.permits.are_wanted.get()
    }

    pub fn narrow(&mut self) {
        if std::mem::take(&mut self.is_wide) {
            self.permits.free.set(self.permits.free.get() + 1);
            self.permits.are_wanted.set(false);
        }
    }
}

impl Drop for Width {
    fn drop(&mut self) {
        self.narrow();
    }
}
