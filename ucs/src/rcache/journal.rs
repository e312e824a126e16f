//! The ranges that have lost their pages, in a ring that every cache of the process reads.
//!
//! Writers run inside `munmap` hooks, and on the thread that `munmap` waits for. So writing never
//! allocates, locks or waits, not even for a reader. A reader that cannot get an entry, because it
//! was overwritten or is not finished, assumes that everything was unmapped.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize, fence};

pub(super) const EVERYTHING: Range<usize> = 0..usize::MAX;

const SLOTS: u64 = 4096;
/// The stamp of a slot that is being written.
const BUSY: u64 = u64::MAX;
/// How often a reader tries to read an entry that is still being written.
const READ_ATTEMPTS: usize = 200;

struct JournalEntry {
    /// One more than the position of the entry that the slot holds.
    stamp: AtomicU64,
    start: AtomicUsize,
    end: AtomicUsize,
}

static END: AtomicU64 = AtomicU64::new(0);
static RING: [JournalEntry; SLOTS as usize] = [const {
    JournalEntry { stamp: AtomicU64::new(0), start: AtomicUsize::new(0), end: AtomicUsize::new(0) }
}; SLOTS as usize];

/// The position of the next entry.
#[inline]
pub(super) fn end() -> u64 {
    END.load(SeqCst)
}

pub(super) fn write(range: Range<usize>) {
    let position = END.fetch_add(1, SeqCst);
    let slot = &RING[(position % SLOTS) as usize];
    // A writer of another round has the slot. Readers will miss this position's stamp.
    if slot.stamp.swap(BUSY, Acquire) == BUSY {
        return;
    }
    // Whoever sees either store below also sees that the stamp has changed.
    fence(Release);
    slot.start.store(range.start, Relaxed);
    slot.end.store(range.end, Relaxed);
    slot.stamp.store(position + 1, Release);
}

/// The entries at these positions, or `EVERYTHING` for those that are lost.
pub(super) fn read(mut positions: Range<u64>) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        Some(entry(positions.next()?).unwrap_or_else(|| {
            positions = 0..0;
            EVERYTHING
        }))
    })
}

fn entry(position: u64) -> Option<Range<usize>> {
    let slot = &RING[(position % SLOTS) as usize];
    (0..READ_ATTEMPTS).find(|_| {
        std::hint::spin_loop();
        slot.stamp.load(Acquire) == position + 1
    })?;
    let range = slot.start.load(Relaxed)..slot.end.load(Relaxed);
    fence(Acquire);
    (slot.stamp.load(Relaxed) == position + 1).then_some(range)
}
