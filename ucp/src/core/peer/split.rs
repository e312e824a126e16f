//! Dividing one copy between two processes, through one shared word.
//!
//! ```text
//! | generation (23 bits) | helper is writing (1) | back (20) | front (20) |
//! ```
//!
//! The pieces from `front` up to `back` are unclaimed. The receiver claims from the front, and so
//! can finish alone. The sender helps from the back, and says when it is writing: its write cannot
//! be stopped, so the receive must outlast it. A side claims one piece at a time, or a *stretch* of
//! them while the other has another copy to work on, which saves system calls.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

const INDEX_BITS: u32 = 20;
const INDEX_MASK: u64 = (1 << INDEX_BITS) - 1;
const ONE_BACK: u64 = 1 << INDEX_BITS;
const WRITING: u64 = 1 << (2 * INDEX_BITS);
const GENERATION_SHIFT: u32 = 2 * INDEX_BITS + 1;
const PAGE: usize = 4096;
/// Larger pieces would hold up a progress call, and balance the two sides less well.
const LARGEST_PIECE: usize = 512 << 10;
/// The most that one system call copies, unless a piece is larger.
pub(super) const STRETCH: usize = 2 * LARGEST_PIECE;

/// The pieces of a copy. Both sides work them out from its length.
#[derive(Clone, Copy)]
pub(crate) struct Pieces {
    len: usize,
    size: usize,
}

impl Pieces {
    pub fn new(len: usize) -> Self {
        let size = (len / 2).min(LARGEST_PIECE);
        Self { len, size: size.max(len >> (INDEX_BITS - 1)).max(1).next_multiple_of(PAGE) }
    }

    fn count(self) -> u64 {
        self.len.div_ceil(self.size) as u64
    }

    /// How many to claim at once.
    pub fn step(self, is_stretch: bool) -> u64 {
        if is_stretch { (STRETCH / self.size).max(1) as u64 } else { 1 }
    }

    /// The bytes of some pieces: none for an index, which may come from the peer, that is out of
    /// range.
    pub fn bytes(self, indices: Range<u64>) -> Range<usize> {
        let bound = |index: u64| (index as usize).saturating_mul(self.size).min(self.len);
        bound(indices.start)..bound(indices.end)
    }
}

/// What the receiver finds.
pub(crate) enum Claim {
    Bytes(Range<usize>),
    /// Nothing is left to claim, and the helper is writing.
    Wait,
    Finished,
}

fn unclaimed(word: u64) -> Range<u64> {
    word & INDEX_MASK..word >> INDEX_BITS & INDEX_MASK
}

/// Starts a copy in a word, and returns its generation.
pub(super) fn open(word: &AtomicU64, serial: u64, pieces: Pieces) -> u64 {
    word.store(serial << GENERATION_SHIFT | pieces.count() << INDEX_BITS, Ordering::Release);
    serial << GENERATION_SHIFT >> GENERATION_SHIFT
}

/// How many pieces are left, up to `most`.
fn share(word: u64, most: u64) -> u64 {
    unclaimed(word).end.saturating_sub(unclaimed(word).start).min(most)
}

/// Claims the first pieces that are left, for the receiver.
pub(super) fn claim_front(word: &AtomicU64, pieces: Pieces, most: u64) -> Claim {
    // Acquires what the helper has written.
    match word.fetch_update(Ordering::AcqRel, Ordering::Acquire, |word| {
        (!unclaimed(word).is_empty()).then(|| word + share(word, most))
    }) {
        Ok(word) => Claim::Bytes(
            pieces.bytes(unclaimed(word).start..unclaimed(word).start + share(word, most)),
        ),
        Err(word) if word & WRITING != 0 => Claim::Wait,
        Err(_) => Claim::Finished,
    }
}

/// Leaves the helper nothing more to claim. Returns whether it is still writing.
pub(super) fn close(word: &AtomicU64) -> bool {
    word.fetch_or(INDEX_MASK, Ordering::AcqRel) & WRITING != 0
}

fn is_open(word: u64, generation: u64) -> bool {
    word >> GENERATION_SHIFT == generation && !unclaimed(word).is_empty()
}

/// Whether that copy is still under way, with pieces to claim.
pub(super) fn has_unclaimed(word: &AtomicU64, generation: u64) -> bool {
    is_open(word.load(Ordering::Relaxed), generation)
}

/// Whether the receiver's own copy has pieces to claim.
pub(super) fn has_pieces_left(word: &AtomicU64) -> bool {
    !unclaimed(word.load(Ordering::Relaxed)).is_empty()
}

/// Claims the last pieces that are left, for the helper, who must then call [`release_back`].
pub(super) fn claim_back(word: &AtomicU64, generation: u64, most: u64) -> Option<Range<u64>> {
    let claim =
        |word| is_open(word, generation).then(|| (word - share(word, most) * ONE_BACK) | WRITING);
    let word = word.fetch_update(Ordering::AcqRel, Ordering::Acquire, claim).ok()?;
    Some(unclaimed(word).end - share(word, most)..unclaimed(word).end)
}

/// Ends the helper's write. The pieces that it could not write go back to the receiver.
pub(super) fn release_back(word: &AtomicU64, unwritten: u64) {
    // Publishes the pieces that were written.
    word.fetch_sub(WRITING - unwritten * ONE_BACK, Ordering::AcqRel);
}
