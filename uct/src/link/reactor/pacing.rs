//! Holding new connections back while many handshakes are under way.
//!
//! A pair on a dynamic transport needs its socket only for the handshake. So a worker can have far
//! more such peers than descriptors, as long as it does not dial them all at once.

use nix::sys::resource::{Resource, getrlimit};

use super::Reactor;
use crate::link::USUAL_BURST;

/// A quarter of the open-file limit.
fn max_handshakes() -> usize {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(limit, _)| limit);
    (limit / 4).max(8) as usize
}

impl Reactor {
    /// Starts the connections that were asked for, in order, as far as there is room.
    pub(super) fn start_connections(&mut self) {
        if self.to_connect.is_empty() {
            return;
        }
        let most = max_handshakes();
        while self.links.handshakes() < most
            && let Some((worker, peer)) = self.to_connect.pop_front()
        {
            self.connect(worker, &peer, None);
        }
        self.to_connect.shrink_to(USUAL_BURST.max(4 * self.to_connect.len()));
    }
}
