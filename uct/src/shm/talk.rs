//! What the two halves of a lane know of each other, so that a reply finds its cache lines at hand.
//!
//! In a conversation a reply is likely, and about as long as the last. Its lines are in the cache of the
//! peer. Fetching them as the request arrives overlaps those misses with the work before the reply. If that
//! work takes longer than the miss, the peer takes back the line that it polls, and nothing is gained.
//! So the peer leaves the hatch alone for as long as the quickest reply takes, and then asks for the line
//! as its writer: it then crosses between the cores once for each message, and not twice.

use std::cell::Cell;

use ucs::cpu::{CACHE_LINE as LINE, prefetch_for_write};
use ucs::time::{self, Ticks};

use super::distance::Gauge;
use super::hatch::Turn;
use super::segment::Ring;

/// The most lines of a record that are fetched ahead of their use, beside its first.
pub(super) const MOST_AHEAD: usize = 16;

/// How long the hatch is left alone. Either is less than a reply takes when it is polled at once.
const NEAR_REST_NANOS: u64 = 66;
const FAR_REST_NANOS: u64 = 106;
/// Marks a send, whatever the offset of the next record.
const SENT: usize = LINE / 2;
const _: () = assert!(MOST_AHEAD < SENT);

pub(super) struct Talk {
    pub turn: Turn,
    /// When the turn was passed, until the rest after that is over.
    passed_at: Cell<Option<Ticks>>,
    /// Zero unless a record was sent since the peer's last. Then it is the offset of the next in the
    /// ring, plus the number of lines to fetch after that one.
    reply: Cell<usize>,
    /// The rests so far, wrapping around.
    rests: Cell<u8>,
    pub gauge: Gauge,
}

impl Talk {
    pub fn new(is_first: bool, gauge: Gauge) -> Self {
        let (passed_at, reply, rests) = Default::default();
        Self { turn: Turn::new(is_first), passed_at, reply, rests, gauge }
    }

    /// Notes a record of `size` bytes in the ring, which takes the next at `next`.
    #[inline(always)]
    pub fn note_record(&self, size: usize, next: usize) {
        self.reply.set(next + (size / LINE - 1).min(MOST_AHEAD));
    }

    /// The same for a record in the hatch.
    #[inline(always)]
    pub fn note_parcel(&self, next: usize) {
        self.reply.set(next + SENT);
        self.passed_at.set(Some(Ticks::now()));
    }

    #[inline(always)]
    pub fn has_sent(&self) -> bool {
        self.reply.get() != 0
    }

    /// Whether it is too early to look at the hatch.
    #[inline(always)]
    pub fn is_resting(&self, ring: &Ring) -> bool {
        let Some(then) = self.passed_at.get() else { return false };
        let nanos = if self.gauge.is_far() { FAR_REST_NANOS } else { NEAR_REST_NANOS };
        if !then.has_aged(time::roughly(nanos)) {
            return true;
        }
        self.passed_at.set(None);
        self.rests.set(self.rests.get().wrapping_add(1));
        if self.rests.get() == 0 {
            self.gauge.sample(ring.hatch().0);
        }
        prefetch_for_write(ring.hatch().1);
        false
    }

    /// With `is_parcel`, the request is in the hatch.
    #[inline(always)]
    pub fn anticipate_reply(&self, outbound: &Ring, is_parcel: bool) {
        let reply @ 1.. = self.reply.take() else { return };
        let (first, more) = (reply / LINE * LINE, reply % SENT);
        if more == 0 && (is_parcel || self.turn.is_ours()) {
            return prefetch_for_write(outbound.hatch().1);
        }
        // The line that the peer polls comes last, so that it has the least time to take it back.
        (1..more + 1).for_each(|line| prefetch_for_write(outbound.at(first + line * LINE)));
        prefetch_for_write(outbound.at(first));
    }
}
