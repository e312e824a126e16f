//! The mappings for which a cache has lately found no source, so that its user can avoid
//! registering them.
//!
//! No event may report that such a mapping is unmapped, so an entry may be wrong. That costs only
//! time, and not for long: an entry serves a limited number of lookups, and then the next
//! registration checks again.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::range::overlaps;

const MAX_ENTRIES: usize = 32;
const MAX_LOOKUPS: u64 = 256;

/// The mappings, oldest first, each with its count of lookups. None overlaps another.
#[derive(Default)]
pub(super) struct Uncovered(VecDeque<(Range<usize>, AtomicU64)>);

impl Uncovered {
    pub fn remember(&mut self, mapping: Range<usize>) {
        self.forget(&mapping);
        if self.0.len() == MAX_ENTRIES {
            self.0.pop_front();
        }
        self.0.push_back((mapping, 0.into()));
    }

    pub fn forget(&mut self, range: &Range<usize>) {
        self.0.retain(|(mapping, _)| !overlaps(mapping, range));
    }

    pub fn touches(&self, range: &Range<usize>) -> bool {
        self.0.iter().any(|(mapping, asked)| {
            overlaps(mapping, range) && asked.fetch_add(1, Ordering::Relaxed) < MAX_LOOKUPS
        })
    }
}
