//! Whether a peer runs on a core that shares a cache with this one.
//!
//! It is measured, since threads move and a hypervisor hides where they are: now and then, a load
//! of a line that the peer writes is timed.

use std::cell::Cell;

use ucs::config::Auto;
use ucs::cpu::Stores;
use ucs::sync::atomic::{AtomicU64, Ordering};

/// At 2.45 GHz, a timed load takes up to 75 ticks from the core's own cache, which says nothing
/// about the peer, up to 175 from a neighbour's cache, and 350 or more from another die.
const REMOTE_TICKS: u64 = 90;
const FAR_TICKS: u64 = 250;
/// A far load adds one to the score, and a near one takes two off: much can delay a load, and
/// little can hasten it.
const TOP_SCORE: u8 = 7;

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
