//! The arithmetic from a loop's readings to the figures that every format prints.
//!
//! As in UCX, a round trip is two messages: its time is halved, and its bytes count twice.

use crate::driver::{Measurement, Reading, percentile};
use crate::spec::Test;

/// The percentiles of `--tail` and `--json`.
pub const TAIL: [(&str, f64); 5] =
    [("p90", 90.0), ("p99", 99.0), ("p99.9", 99.9), ("p99.99", 99.99), ("max", 100.0)];

/// Speed over some stretch of a test.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Speed {
    pub nanos_per_message: f64,
    pub messages_per_second: f64,
    pub bytes_per_second: f64,
}

impl Speed {
    /// One thread's speed between two readings; zero if no iteration ended between them.
    pub fn between(test: &Test, from: Reading, to: Reading) -> Self {
        let iterations = to.iterations.saturating_sub(from.iterations) as f64;
        let messages = iterations * test.kind.messages_per_iteration() as f64;
        let nanos = to.nanos - from.nanos;
        if messages == 0.0 || nanos <= 0.0 {
            return Self::default();
        }
        let messages_per_second = messages / nanos * 1e9;
        let bytes_per_second = messages_per_second * test.size() as f64;
        Self { nanos_per_message: nanos / messages, messages_per_second, bytes_per_second }
    }

    /// Threads side by side: their rates add up, and their times average.
    fn together(threads: &[Speed]) -> Self {
        let sum = |field: fn(&Speed) -> f64| threads.iter().map(field).sum::<f64>();
        Self {
            nanos_per_message: sum(|speed| speed.nanos_per_message) / threads.len() as f64,
            messages_per_second: sum(|speed| speed.messages_per_second),
            bytes_per_second: sum(|speed| speed.bytes_per_second),
        }
    }
}

/// One row of the table.
#[derive(Clone, Copy, Debug, Default)]
pub struct Row {
    pub iterations: u64,
    /// A message's time at the test's percentile.
    pub percentile_nanos: f64,
    /// Since the row before.
    pub recent: Speed,
    pub overall: Speed,
}

/// All that is known of a finished test.
#[derive(Clone, Copy, Debug, Default)]
pub struct Summary {
    pub row: Row,
    pub seconds: f64,
    pub median_nanos: f64,
    /// A message's time at each percentile of [`TAIL`].
    pub tail_nanos: [f64; TAIL.len()],
}

impl Summary {
    /// `reported` is where the last interim row left off.
    pub fn new(test: &Test, threads: &[Measurement], reported: Reading) -> Self {
        let at = |rank| percentile(threads, rank) / test.kind.messages_per_iteration() as f64;
        let whole = |thread: &Measurement| Speed::between(test, Reading::default(), thread.total);
        let overall = Speed::together(&threads.iter().map(whole).collect::<Vec<_>>());
        let recent = match threads {
            [only] => Speed::between(test, reported, only.total),
            _ => overall,
        };
        let percentile_nanos = at(test.percentile_rank);
        Self {
            row: Row { iterations: test.iterations, percentile_nanos, recent, overall },
            seconds: threads.iter().map(|thread| thread.total.nanos / 1e9).fold(0.0, f64::max),
            median_nanos: at(50.0),
            tail_nanos: TAIL.map(|(_, rank)| at(rank)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::test_of;

    fn speed(words: &str, iterations: u64) -> Speed {
        let from = Reading { iterations: 10, nanos: 1e9 };
        let to = Reading { iterations: 10 + iterations, nanos: 2e9 };
        Speed::between(&test_of(words).unwrap(), from, to)
    }

    #[test]
    fn a_round_trip_counts_as_two_messages() {
        assert_eq!(speed("-t tag_lat", 500), speed("-t tag_bw", 1000));
        assert_eq!(speed("-t tag_bw", 1000).nanos_per_message, 1e6);
        assert_eq!(speed("-t tag_bw -s 8,2", 1000).bytes_per_second.round(), 10_000.0);
    }

    #[test]
    fn a_stalled_stretch_has_no_infinite_figure() {
        assert_eq!(speed("-t tag_lat", 0), Speed::default());
    }

    #[test]
    fn the_rates_of_threads_add_up_and_their_times_average() {
        let both = Speed::together(&[speed("-t tag_bw", 1000), speed("-t tag_bw", 250)]);
        assert_eq!((both.messages_per_second.round(), both.nanos_per_message), (1250.0, 2.5e6));
    }
}
