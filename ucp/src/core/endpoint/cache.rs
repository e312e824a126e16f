//! A cache from an endpoint to the address of its peer, which saves two dependent lookups.
//! Whatever would make an entry wrong removes it.

use std::ptr::NonNull;

use slotmap::Key;

use crate::core::{EndpointKey, Peer};

/// An endpoint's key as one word, which is cheaper to look up.
#[derive(Clone, Copy, Debug)]
pub struct EndpointBits(u64);

impl EndpointBits {
    /// From the word that an endpoint's key converts to, which is never zero.
    #[inline(always)]
    pub fn from_ffi(key: u64) -> Self {
        Self(key)
    }
}

impl From<EndpointKey> for EndpointBits {
    #[inline(always)]
    fn from(endpoint: EndpointKey) -> Self {
        Self(endpoint.data().as_ffi())
    }
}

/// The peers of open endpoints, by the low byte of their keys. No key is zero.
pub(crate) struct PeerCache {
    keys: [u64; 256],
    peers: [NonNull<Peer>; 256],
}

impl Default for PeerCache {
    fn default() -> Self {
        Self { keys: [0; _], peers: [NonNull::dangling(); _] }
    }
}

impl PeerCache {
    #[inline(always)]
    fn place(endpoint: impl Into<EndpointBits>) -> (usize, u64) {
        let EndpointBits(key) = endpoint.into();
        (usize::from(key as u8), key)
    }

    #[inline(always)]
    pub fn get(&self, endpoint: impl Into<EndpointBits>) -> Option<NonNull<Peer>> {
        let (place, key) = Self::place(endpoint);
        (self.keys[place] == key).then(|| self.peers[place])
    }

    #[inline(always)]
    pub(in crate::core) fn insert(&mut self, endpoint: EndpointKey, peer: NonNull<Peer>) {
        let (place, key) = Self::place(endpoint);
        (self.keys[place], self.peers[place]) = (key, peer);
    }

    pub fn forget(&mut self, endpoint: EndpointKey) {
        self.keys[Self::place(endpoint).0] = 0;
    }
}
