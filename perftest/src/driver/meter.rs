//! The clock of a loop.
//!
//! A tick reads the cycle counter once, bumps a histogram bucket and makes three plain stores to a
//! [`Gauge`]. It never locks, allocates or prints: another thread reads the gauge for interim
//! reports. Reading the counter costs as much as sending a small message, so a one-way loop ticks
//! once for a batch of messages.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hdrhistogram::Histogram;
use ucs::time::{Ticks, roughly, to_nanos};

/// Times are kept in sixteenths of a tick, because a message of a batch may take less than one.
const FRACTION_BITS: u32 = 4;
/// Hours at any clock rate. Longer times count as this one.
const LONGEST: u64 = 1 << 50;
/// Ticks that a gauge remembers; few, so that they take little of the loop's cache.
const RECENT: usize = 256;
/// A batch should last this long, so that its tick costs under a hundredth of it.
const BATCH_NANOS: u64 = 4000;
const MAX_BATCH: u64 = 1024;

fn sample_nanos(sample: u64) -> f64 {
    to_nanos(sample) / f64::from(1 << FRACTION_BITS)
}

/// How far a loop had come after some time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Reading {
    pub iterations: u64,
    pub nanos: f64,
}

/// A running loop's state, which only that loop writes. Its fields publish nothing else and may be
/// one tick apart, so every access is relaxed.
#[repr(align(128))]
pub struct Gauge {
    iterations: AtomicU64,
    ticks: AtomicU64,
    recent: [AtomicU64; RECENT],
}

impl Default for Gauge {
    fn default() -> Self {
        Self { iterations: 0.into(), ticks: 0.into(), recent: [0; RECENT].map(AtomicU64::new) }
    }
}

impl Gauge {
    pub fn read(&self) -> Reading {
        let iterations = self.iterations.load(Relaxed);
        Reading { iterations, nanos: to_nanos(self.ticks.load(Relaxed)) }
    }

    /// The time of an iteration at this percentile of the latest ticks, in nanoseconds.
    pub fn recent_percentile(&self, rank: f64) -> f64 {
        let mut samples: Vec<u64> =
            self.recent.iter().map(|slot| slot.load(Relaxed)).filter(|&time| time != 0).collect();
        samples.sort_unstable();
        let place = (rank / 100.0 * samples.len() as f64).ceil() as usize;
        samples.get(place.saturating_sub(1)).map_or(0.0, |&sample| sample_nanos(sample))
    }
}

/// Times one round of one thread.
pub struct Meter<'a> {
    gauge: &'a Gauge,
    times: Histogram<u64>,
    iterations: u64,
    slot: usize,
    start: Ticks,
    last: Ticks,
}

impl<'a> Meter<'a> {
    /// Prepares a meter and starts its clock.
    pub fn start(gauge: &'a Gauge) -> Self {
        let mut times = Histogram::new_with_max(LONGEST, 3).expect("the bounds are constants");
        // Writing the buckets now keeps their page faults out of the loop.
        times.reset();
        let start = Ticks::now();
        Self { gauge, times, iterations: 0, slot: 0, start, last: start }
    }

    /// Counts the messages that this side has sent (or, if it only receives, received) since the
    /// last tick: 1 for a round trip, or a batch of a one-way test.
    ///
    /// In a ping-pong, tick just after sending: the work then overlaps the message's transfer.
    #[inline]
    pub fn tick(&mut self, messages: u64) {
        if messages == 0 {
            return;
        }
        let now = Ticks::now();
        let sample = ((now - self.last) << FRACTION_BITS) / messages;
        self.last = now;
        self.iterations += messages;
        self.times.saturating_record_n(sample, messages);
        self.slot = (self.slot + 1) % RECENT;
        self.gauge.recent[self.slot].store(sample, Relaxed);
        self.gauge.ticks.store(now - self.start, Relaxed);
        self.gauge.iterations.store(self.iterations, Relaxed);
    }

    /// Calls `step` with each of `numbers`, and ticks after each batch of them. Batches grow and
    /// shrink with the steps' speed, so slow steps are timed one by one.
    #[inline(always)]
    pub fn in_batches<E>(
        &mut self,
        numbers: Range<u64>,
        mut step: impl FnMut(u64) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mut next, mut batch, aim) = (numbers.start, 1, roughly(BATCH_NANOS));
        while next < numbers.end {
            let (end, began) = (numbers.end.min(next.saturating_add(batch)), self.last);
            for number in next..end {
                step(number)?;
            }
            self.tick(end - next);
            next = end;
            match self.last - began {
                took if took < aim / 2 => batch = MAX_BATCH.min(batch * 2),
                took if took > aim * 2 => batch = batch.div_ceil(2),
                _ => {}
            }
        }
        Ok(())
    }

    /// Stops the clock. The sender of a one-way test calls this once it knows that the receiver has
    /// all the data.
    pub fn finish(self) -> Measurement {
        let nanos = to_nanos(Ticks::now() - self.start);
        Measurement { total: Reading { iterations: self.iterations, nanos }, times: self.times }
    }
}

/// What a [`Meter`] saw.
pub struct Measurement {
    pub total: Reading,
    times: Histogram<u64>,
}

/// The time of an iteration at a percentile of all these measurements, in nanoseconds.
pub fn percentile(measurements: &[Measurement], rank: f64) -> f64 {
    let all: Histogram<u64> = measurements.iter().map(|thread| thread.times.clone()).sum();
    sample_nanos(all.value_at_percentile(rank))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_counts_as_its_messages_and_shows_on_the_gauge() {
        let gauge = Gauge::default();
        let mut meter = Meter::start(&gauge);
        for batch in [32, 0, 32, 5] {
            meter.tick(batch);
        }
        let interim = gauge.read();
        let measurement = meter.finish();
        assert_eq!((interim.iterations, measurement.total.iterations), (69, 69));
        assert_eq!(measurement.times.len(), 69);
        assert!(measurement.total.nanos >= interim.nanos);
    }

    #[test]
    fn percentiles_cover_every_thread() {
        let thread = |sample, count| {
            let gauge = Gauge::default();
            let mut measurement = Meter::start(&gauge).finish();
            measurement.times.saturating_record_n(sample, count);
            measurement
        };
        let threads = [thread(100, 99), thread(1000, 1)];
        assert_eq!(percentile(&threads, 50.0), sample_nanos(100));
        assert_eq!(percentile(&threads, 100.0), sample_nanos(1000));
    }

    #[test]
    fn an_interim_percentile_ignores_slots_that_were_never_written() {
        let gauge = Gauge::default();
        assert_eq!(gauge.recent_percentile(50.0), 0.0);
        for (slot, sample) in gauge.recent.iter().zip([300, 100, 200]) {
            slot.store(sample, Relaxed);
        }
        for (rank, sample) in [(0.0, 100), (50.0, 200), (100.0, 300)] {
            assert_eq!(gauge.recent_percentile(rank), sample_nanos(sample));
        }
    }
}
