//! Holding new connections back while many handshakes are under way.
//!
//! A pair on a dynamic transport needs its socket only for the handshake. So a worker can have far
//! more such peers than descriptors, as long as it does not dial them all at once.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit};

use super::conns::Timer;
use super::pairs::Pairs;
use crate::api::{Address, PeerId};
use crate::cm::USUAL_BURST;

/// A limit that has held connections back for this long is named in the log.
pub(super) const WARNING_TIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Pacing {
    /// The connections, each as a worker and a peer, that have not started yet.
    waiting: VecDeque<(PeerId, Address)>,
    /// Since when connections have been waiting without any of them starting.
    held_since: Option<Instant>,
    timer_is_set: bool,
}

/// A quarter of the open-file limit.
fn max_handshakes() -> usize {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(limit, _)| limit);
    (limit / 4).max(8) as usize
}

impl Pacing {
    pub fn add(&mut self, worker: PeerId, peer: Address) {
        self.waiting.push_back((worker, peer));
    }

    /// Starts the connections that were asked for, in order, as far as there is room.
    pub fn start_connections(&mut self, pairs: &mut Pairs) {
        if self.waiting.is_empty() {
            return;
        }
        let most = max_handshakes();
        while pairs.conns.handshakes() < most
            && let Some((worker, peer)) = self.waiting.pop_front()
        {
            self.held_since = None;
            pairs.connect(worker, &peer, None);
        }
        if !self.waiting.is_empty() {
            self.held_since.get_or_insert_with(Instant::now);
            if !std::mem::replace(&mut self.timer_is_set, true) {
                pairs.conns.set_timer(WARNING_TIME, Timer::Pacing);
            }
        }
        self.waiting.shrink_to(USUAL_BURST.max(4 * self.waiting.len()));
    }

    /// Warns, once for each context, if no waiting connection has started for `WARNING_TIME`.
    pub fn check(&mut self, pairs: &mut Pairs) {
        let Some(since) = self.held_since else {
            self.timer_is_set = false;
            return;
        };
        match WARNING_TIME.checked_sub(since.elapsed()) {
            Some(left) => pairs.conns.set_timer(left, Timer::Pacing),
            // The timer stays marked as set, so there is no second warning.
            None => ucs::warn!(
                "{} new connections are waiting: {} handshakes have not ended in {WARNING_TIME:?}, \
                 and they may take only a quarter of the open-file limit (raise it with ulimit -n)",
                self.waiting.len(),
                pairs.conns.handshakes(),
            ),
        }
    }
}
