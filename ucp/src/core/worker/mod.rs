//! The state of one worker. It is in two parts, so that a protocol can borrow one peer together
//! with everything that the peers share.

mod bounce;
mod failures;
mod generic;
mod matcher;
mod peers;
mod polling;
mod state;
mod timers;
mod upcalls;

use std::sync::Arc;
use std::time::Instant;

pub(crate) use self::{
    bounce::*, failures::*, generic::*, peers::*, polling::*, timers::*, upcalls::*,
};
pub use self::{matcher::*, state::*};
use super::{Condition, EndpointKey, Peer, PeerKey};

/// A worker without its transports, which call it back while they are borrowed.
pub(crate) struct Core {
    pub peers: Peers,
    pub state: State,
    pub last_trim: Instant,
    /// The peers that the current trim has not reached yet.
    pub to_trim: Vec<PeerKey>,
    pub polling: Arc<Polling>,
}

impl Core {
    pub fn new(state: State) -> Self {
        let (peers, to_trim, polling) = Default::default();
        Self { peers, last_trim: state.clock.now(), state, to_trim, polling }
    }

    /// The peer of an endpoint that is open and has been used.
    #[inline(always)]
    pub fn open_peer(&mut self, endpoint: EndpointKey) -> Option<&mut Peer> {
        self.peers.of_endpoint(endpoint, &mut self.state.endpoints)
    }

    /// The peer that an endpoint has used, whatever its condition.
    pub fn peer_of(&mut self, key: EndpointKey) -> Option<(&mut Peer, &mut State)> {
        self.peer(self.state.endpoints.get(key)?.peer())
    }

    /// The peer at the address of an endpoint that is not closed, even if that was never used.
    pub fn peer_at(&mut self, key: EndpointKey) -> Option<(&mut Peer, &mut State)> {
        let record =
            self.state.endpoints.get(key).filter(|r| r.condition() != Condition::Closed)?;
        let peer = match self.peers.get(record.peer()) {
            Some(_) => record.peer(),
            None => self.peers.find(record.address.as_ref()?.id())?,
        };
        self.peer(peer)
    }

    /// A peer, together with the state that all peers share.
    #[inline]
    pub fn peer(&mut self, key: PeerKey) -> Option<(&mut Peer, &mut State)> {
        Some((self.peers.get_mut(key)?, &mut self.state))
    }
}
