//! The prefetch state that the two halves of a lane share, so that a reply finds its cache lines in
//! the local cache.
//!
//! In request-reply traffic, a reply is likely to be about as long as the last one. Its lines are
//! in the peer's cache. Fetching them as the request arrives overlaps those misses with the work
//! before the reply. If that work takes longer than the miss, the peer takes back the line that it
//! polls, and nothing is gained. So the peer backs off: it leaves the ping-pong slot alone for as
//! long as the quickest reply takes, and then prefetches the line for writing. The line then
//! crosses between the cores once for each message, and not twice.

use std::cell::Cell;

use ucs::config::Auto;
use ucs::cpu::{CACHE_LINE as LINE, Stores, prefetch_for_write};
use ucs::sync::atomic::{AtomicU64, Ordering};
use ucs::time::{self, Ticks};

use super::ping_pong::{self, Turn};
use super::segment::Ring;
use crate::transport::ring::SHORT;

/// The most lines of a record that are fetched ahead of their use, beside its first.
pub(super) const MOST_AHEAD: usize = 16;

/// How long the ping-pong slot is left alone, for a near and a far peer. Either is less than a
/// reply takes when the slot is polled at once.
const NEAR_BACKOFF_NANOS: u64 = 66;
const FAR_BACKOFF_NANOS: u64 = 106;
/// Marks a record that went through the ping-pong slot.
const SLOT_RECORD: usize = LINE / 2;
const _: () = assert!(MOST_AHEAD < SLOT_RECORD && ping_pong::ROOM / LINE <= MOST_AHEAD);

/// At 2.45 GHz, a timed load takes up to 75 ticks from the core's own cache, which says nothing
/// about the peer, up to 175 from a neighbour's cache, and 350 or more from another die.
const REMOTE_TICKS: u64 = 90;
const FAR_TICKS: u64 = 250;
/// A far load adds one to the score, and a near one takes two off: much can delay a load, and
/// little can hasten it.
const TOP_SCORE: u8 = 7;

/// Whether a peer runs on a core that shares a cache with this one.
///
/// It is measured, since threads move and a hypervisor hides where they are: now and then, a load
/// of a line that the peer writes is timed.
pub(super) struct Distance {
    score: Cell<u8>,
    /// The kind of stores to use for a near reader, and for a far one.
    choices: [Stores; 2],
}

impl Distance {
    /// `streaming` says whether long copies go past the caches.
    pub fn new(streaming: Auto<bool>) -> Self {
        let choices = match streaming {
            Auto::Auto => [Stores::cached(), Stores::distant()],
            Auto::Value(true) => [Stores::streaming().unwrap_or(Stores::PLAIN); 2],
            Auto::Value(false) => [Stores::cached(); 2],
        };
        Self { score: 0.into(), choices }
    }

    /// Times a load of a word that the peer writes.
    #[cold]
    #[inline(never)]
    pub fn sample(&self, word: &AtomicU64) {
        self.record(ucs::cpu::time(|| word.load(Ordering::Relaxed)));
    }

    fn record(&self, ticks: u64) {
        self.score.update(|score| match ticks {
            FAR_TICKS.. => TOP_SCORE.min(score + 1),
            REMOTE_TICKS.. => score.saturating_sub(2),
            _ => score,
        });
    }

    #[inline(always)]
    pub fn is_far(&self) -> bool {
        self.score.get() > TOP_SCORE / 2
    }

    pub fn stores(&self) -> Stores {
        self.choices[usize::from(self.is_far())]
    }
}

pub(super) struct PrefetchState {
    pub turn: Turn,
    /// When the turn was passed, and how many lines that record had after its first. It is `None`
    /// once the backoff is over.
    passed: Cell<Option<(Ticks, u8)>>,
    /// Zero unless a record was sent since the peer's last one. Otherwise it is the ring offset of
    /// the next record, plus the number of lines to fetch after the first, plus perhaps
    /// [`SLOT_RECORD`].
    reply: Cell<usize>,
    /// A wrapping count of the backoffs so far.
    backoffs: Cell<u8>,
    pub distance: Distance,
}

/// Starts to fetch a line and `more` after it. The first is the one that the peer polls, so it
/// comes last, which leaves the peer the least time to take it back.
#[inline(always)]
fn claim_lines(first: *mut u8, more: usize) {
    (1..more + 1).for_each(|line| prefetch_for_write(first.wrapping_add(line * LINE)));
    prefetch_for_write(first);
}

impl PrefetchState {
    pub fn new(is_first: bool, distance: Distance) -> Self {
        let (passed, reply, backoffs) = Default::default();
        Self { turn: Turn::new(is_first), passed, reply, backoffs, distance }
    }

    /// Whether a payload goes through the ping-pong slot when it is this side's turn. Between far
    /// cores, several lines were measured to be quicker through the ring.
    #[inline(always)]
    pub fn suits_ping_pong(&self, len: usize) -> bool {
        len <= SHORT || len <= ping_pong::ROOM && !self.distance.is_far()
    }

    /// Records that `size` bytes were sent through the ring, and that the next record goes at
    /// `next`.
    #[inline(always)]
    pub fn note_record(&self, size: usize, next: usize) {
        self.reply.set(next + (size / LINE - 1).min(MOST_AHEAD));
    }

    /// The same for a record in the ping-pong slot.
    #[inline(always)]
    pub fn note_slot_record(&self, size: usize, next: usize) {
        self.note_record(size, next + SLOT_RECORD);
        self.passed.set(Some((Ticks::now(), (size / LINE - 1) as u8)));
    }

    #[inline(always)]
    pub fn has_sent(&self) -> bool {
        self.reply.get() != 0
    }

    /// Notes a record that has come through the ring since this side has sent. A short one that has
    /// crossed a record in the slot shows that both sides send at once, as in a halo exchange. Between
    /// near cores, that is a fifth quicker through the rings alone.
    #[inline(always)]
    pub fn note_ring_record(&self, len: usize) {
        if self.reply.get() & SLOT_RECORD == 0 {
            self.turn.count_down();
        } else if len <= SHORT && !self.distance.is_far() {
            self.turn.pause();
        }
    }

    /// Whether it is too early to look at the ping-pong slot.
    #[inline(always)]
    pub fn is_backing_off(&self, ring: &Ring) -> bool {
        let Some((then, more)) = self.passed.get() else { return false };
        let nanos = if self.distance.is_far() { FAR_BACKOFF_NANOS } else { NEAR_BACKOFF_NANOS };
        // The peer copies each further line out and in again; the first few cost it the most.
        let copying = 6 * u64::from(more + more.min(4));
        if !then.has_aged(time::roughly(nanos + copying)) {
            return true;
        }
        self.passed.set(None);
        self.backoffs.set(self.backoffs.get().wrapping_add(1));
        if self.backoffs.get() == 0 {
            self.distance.sample(ring.ping_pong().0);
        }
        claim_lines(ring.ping_pong().1, more.into());
        false
    }

    /// Prefetches the lines that a reply is likely to use. `is_slot_record` says that the request
    /// is in the ping-pong slot.
    #[inline(always)]
    pub fn anticipate_reply(&self, outbound: &Ring, is_slot_record: bool) {
        let reply @ 1.. = self.reply.take() else { return };
        let (next, more) = (reply / LINE * LINE, reply % SLOT_RECORD);
        let fits = reply & SLOT_RECORD != 0
            || more < MOST_AHEAD && self.suits_ping_pong(more * LINE + SHORT);
        let takes_ping_pong = fits && (is_slot_record || self.turn.is_ours());
        claim_lines(if takes_ping_pong { outbound.ping_pong().1 } else { outbound.at(next) }, more);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn it_follows_a_move_and_ignores_stray_and_local_loads() {
        let distance = Distance::new(Auto::Auto);
        for (usual, stray, is_far) in [(400, 130, true), (130, 9000, false), (400, 130, true)] {
            (0..8).for_each(|_| distance.record(usual));
            for ticks in [stray, 50, 50, usual, usual, usual].repeat(10) {
                distance.record(ticks);
                assert_eq!(distance.is_far(), is_far);
            }
        }
    }
}
