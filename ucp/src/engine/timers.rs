//! The engine's timers, which end waits for a peer that does not answer.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::{Core, EndpointKey, PeerKey};

/// Timers that all run for the same time, and so expire in order.
pub(crate) struct Timers<K>(VecDeque<(Instant, K)>);

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<K> Timers<K> {
    pub fn start(&mut self, key: K, delay: Duration) {
        self.0.push_back((Instant::now() + delay, key));
    }

    fn deadline(&self) -> Option<Instant> {
        self.0.front().map(|timer| timer.0)
    }

    fn take_expired(&mut self, now: Instant) -> Option<K> {
        let expired = self.0.pop_front_if(|timer| timer.0 <= now)?;
        if self.0.is_empty() {
            self.0.shrink_to_fit();
        }
        Some(expired.1)
    }
}

#[derive(Default)]
pub(crate) struct Deadlines {
    /// Closes that wait only so long for their sends to be taken.
    pub closes: Timers<EndpointKey>,
    /// Connections that end even if the peer does not agree, each with whether it was aborted.
    pub releases: Timers<(PeerKey, bool)>,
    /// The next progress runs the expired timers.
    pub is_due: bool,
}

impl Core {
    /// The next time at which the engine has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        let Deadlines { closes, releases, .. } = &self.state.deadlines;
        [closes.deadline(), releases.deadline(), self.state.shortage.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Has the next progress run the timers, if one has expired.
    pub fn check_timers(&mut self) {
        if self.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            (self.state.deadlines.is_due, self.state.has_work) = (true, true);
        }
    }

    #[cold]
    pub fn run_timers(&mut self) {
        self.state.deadlines.is_due = false;
        let now = Instant::now();
        while let Some(endpoint) = self.state.deadlines.closes.take_expired(now) {
            self.stop_waiting_for_receives(endpoint);
        }
        while let Some((peer, is_aborted)) = self.state.deadlines.releases.take_expired(now) {
            self.release_unanswered(peer, is_aborted);
        }
        if self.state.shortage.deadline().is_some_and(|deadline| deadline <= now) {
            self.watch_shortage(now);
        }
    }
}
