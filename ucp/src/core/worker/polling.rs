//! When the application last progressed in a tight loop. A service thread that watches it with a long
//! period learns from this that it has left, a whole period before it would find no progress call.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ucs::time::{self, Ticks};

/// A loop is tight if the worker looks at its timers this often, which it does every few hundred calls.
const TIGHT_NANOS: u64 = 800_000;

/// The times are in ticks, and are only hints.
#[derive(Default)]
pub(crate) struct Polling {
    last_look: AtomicU64,
    /// The last look that was in a tight loop, or zero if that has been taken.
    last_tight_look: AtomicU64,
}

impl Polling {
    /// The application's progress looks at the timers.
    pub fn note(&self) {
        self.note_at(Ticks::now().to_raw());
    }

    /// Whether a tight loop has ended since this was last called.
    pub fn take_has_stopped(&self) -> bool {
        self.take_at(Ticks::now().to_raw())
    }

    fn note_at(&self, now: u64) {
        if now.wrapping_sub(self.last_look.load(Relaxed)) < time::roughly(TIGHT_NANOS) {
            self.last_tight_look.store(now, Relaxed);
        }
        self.last_look.store(now, Relaxed);
    }

    fn take_at(&self, now: u64) -> bool {
        let last = self.last_tight_look.swap(0, Relaxed);
        last != 0 && now.saturating_sub(last) > time::roughly(TIGHT_NANOS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_end_of_a_tight_loop_counts_and_only_once() {
        let (polling, unit) = (Polling::default(), time::roughly(TIGHT_NANOS) / 4);
        let stops = |looks: &[u64], now| {
            looks.iter().for_each(|look| polling.note_at(look * unit));
            polling.take_at(now * unit)
        };
        assert!(!stops(&[100, 101, 102], 103));
        assert!(stops(&[104, 105], 140));
        assert!(!stops(&[], 180));
        assert!(!stops(&[190, 200, 210], 220));
    }
}
