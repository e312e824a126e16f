//! A clock that reads the CPU's cycle counter, for intervals too short to time with a system clock.

use std::ops::Sub;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::cpu;

/// A reading of the cycle counter. Subtracting two gives the ticks between them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticks(u64);

impl Ticks {
    /// Reads the counter.
    #[inline(always)]
    pub fn now() -> Self {
        Self(cpu::cycle_counter())
    }

    /// The reading as a number, for an atomic.
    #[inline(always)]
    pub fn to_raw(self) -> u64 {
        self.0
    }

    /// The reading that [`to_raw`](Self::to_raw) has given this number for.
    #[inline(always)]
    pub fn from_raw(ticks: u64) -> Self {
        Self(ticks)
    }

    /// Whether that many ticks have passed since this reading. It is also true if the counter has
    /// gone back.
    #[inline(always)]
    pub fn has_aged(self, ticks: u64) -> bool {
        cpu::cycle_counter().wrapping_sub(self.0) >= ticks
    }
}

impl Sub for Ticks {
    type Output = u64;

    /// Zero if `earlier` is later, as it can be after a move to another CPU.
    #[inline(always)]
    fn sub(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// Converts ticks to nanoseconds. The first call takes 10 ms to measure the counter's rate.
#[inline]
pub fn to_nanos(ticks: u64) -> f64 {
    static NANOS_PER_TICK: OnceLock<f64> = OnceLock::new();
    ticks as f64 * NANOS_PER_TICK.get_or_init(calibrate)
}

/// The ticks in about this many nanoseconds, within a factor of two, with no wait for a
/// measurement.
#[inline]
pub fn roughly(nanos: u64) -> u64 {
    nanos.saturating_mul(cpu::nominal_counter_rate() / 1_000_000) / 1000
}

fn calibrate() -> f64 {
    let (start, first) = paired_reading();
    std::thread::sleep(Duration::from_millis(10));
    let (end, last) = paired_reading();
    (end - start).as_nanos() as f64 / (last - first).max(1) as f64
}

/// Both clocks at one moment: of several tries, the one that was interrupted least.
fn paired_reading() -> (Instant, Ticks) {
    let read = || {
        let (before, instant, after) = (Ticks::now(), Instant::now(), Ticks::now());
        (after - before, instant, before)
    };
    let (_, instant, ticks) = (0..8).map(|_| read()).fold(read(), std::cmp::min);
    (instant, ticks)
}
