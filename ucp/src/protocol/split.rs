//! Dividing one copy between two processes, through one shared word.
//!
//! ```text
//! | generation (23 bits) | helper is writing (1) | back (20) | front (20) |
//! ```
//!
//! The pieces from `front` up to `back` are unclaimed. The receiver claims from the front, and so can
//! finish alone. The sender helps from the back, one piece at a time, and says when it is writing:
//! its write cannot be stopped, so the receive must outlast it.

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

/// The pieces of a copy. Both sides work them out from its length.
#[derive(Clone, Copy)]
pub(super) struct Pieces {
    len: usize,
    size: usize,
}

impl Pieces {
    pub fn new(len: usize, helped: bool) -> Self {
        let size = if helped { (len / 2).min(LARGEST_PIECE) } else { 2 * LARGEST_PIECE };
        Self { len, size: size.max(len >> (INDEX_BITS - 1)).max(1).next_multiple_of(PAGE) }
    }

    pub fn count(self) -> u64 {
        self.len.div_ceil(self.size) as u64
    }

    /// The bytes of a piece: none if the index, which may come from the peer, is out of range.
    pub fn bytes(self, index: u64) -> Range<usize> {
        let bound = |index: u64| (index as usize).saturating_mul(self.size).min(self.len);
        bound(index)..bound(index + 1)
    }
}

/// What the receiver finds.
pub(super) enum Claim {
    Piece(u64),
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

/// Claims the first piece that is left, for the receiver.
pub(super) fn claim_front(word: &AtomicU64) -> Claim {
    // Acquires what the helper has written.
    match word.fetch_update(Ordering::AcqRel, Ordering::Acquire, |word| {
        (!unclaimed(word).is_empty()).then(|| word + 1)
    }) {
        Ok(word) => Claim::Piece(unclaimed(word).start),
        Err(word) if word & WRITING != 0 => Claim::Wait,
        Err(_) => Claim::Finished,
    }
}

/// Leaves the helper nothing more to claim. Returns whether it is still writing.
pub(super) fn close(word: &AtomicU64) -> bool {
    word.fetch_or(INDEX_MASK, Ordering::AcqRel) & WRITING != 0
}

/// Claims the last piece that is left, for the helper, who must then call [`release_back`].
pub(super) fn claim_back(word: &AtomicU64, generation: u64) -> Option<u64> {
    let claim = |word: u64| {
        let is_open = word >> GENERATION_SHIFT == generation && !unclaimed(word).is_empty();
        is_open.then(|| (word - ONE_BACK) | WRITING)
    };
    word.fetch_update(Ordering::AcqRel, Ordering::Acquire, claim)
        .ok()
        .map(|word| unclaimed(word).end - 1)
}

/// Ends the helper's write. A piece that it could not write goes back to the receiver.
pub(super) fn release_back(word: &AtomicU64, written: bool) {
    // Publishes the piece.
    word.fetch_sub(if written { WRITING } else { WRITING - ONE_BACK }, Ordering::AcqRel);
}
