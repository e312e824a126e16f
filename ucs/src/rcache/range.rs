//! Arithmetic on ranges of addresses.

use std::ops::Range;

use crate::os::page_size;

pub(super) fn covers(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

pub(super) fn overlaps(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

/// The whole pages that a range touches.
pub(super) fn pages(range: &Range<usize>) -> Range<usize> {
    let page = page_size();
    range.start / page * page..range.end.checked_next_multiple_of(page).unwrap_or(usize::MAX)
}
