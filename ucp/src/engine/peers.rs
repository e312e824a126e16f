//! A worker's peers, and the shortcut from an endpoint to its own.
//!
//! Going by keys takes two lookups that depend on each other. So [`Shortcuts`] keeps the addresses
//! of the peers that were used last, and whatever would make one wrong removes it.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use slotmap::{Key, SlotMap};

use super::{Core, EndpointKey, Peer, PeerKey, State};

/// Owns a peer as a box would, but allows other pointers to it.
pub(crate) struct Placed(NonNull<Peer>);

impl Deref for Placed {
    type Target = Peer;

    #[inline(always)]
    fn deref(&self) -> &Peer {
        // SAFETY: `self` owns the peer, and a shortcut is followed only while the whole core is
        // borrowed.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for Placed {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Peer {
        // SAFETY: `self` owns the peer and is borrowed mutably, so no shortcut is being followed.
        unsafe { self.0.as_mut() }
    }
}

impl Drop for Placed {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::leak` in `Peers::add`, and `self` owns it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// The worker's peers. Only this type's methods add or remove one, which keeps shortcuts valid.
#[derive(Default)]
pub(crate) struct Peers(SlotMap<PeerKey, Placed>);

impl Peers {
    pub fn add(&mut self) -> PeerKey {
        let place = |key| Placed(Box::leak(Box::new(Peer { key, ..Peer::default() })).into());
        self.0.insert_with_key(place)
    }

    pub fn remove(&mut self, key: PeerKey, state: &mut State) -> Option<Box<Peer>> {
        state.endpoints.shortcuts = Shortcuts::default();
        let placed = ManuallyDrop::new(self.0.remove(key)?);
        // SAFETY: the pointer came from `Box::leak` in `add`, and the shortcuts were just cleared.
        Some(unsafe { Box::from_raw(placed.0.as_ptr()) })
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.0.values_mut().map(|peer| &mut **peer)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: PeerKey) -> Option<&mut Peer> {
        self.0.get_mut(key).map(|peer| &mut **peer)
    }
}

impl Deref for Peers {
    type Target = SlotMap<PeerKey, Placed>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl std::ops::Index<PeerKey> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, key: PeerKey) -> &Peer {
        &self.0[key]
    }
}

impl std::ops::IndexMut<PeerKey> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, key: PeerKey) -> &mut Peer {
        &mut self.0[key]
    }
}

/// An endpoint's key as one word, which is quicker to look up.
#[derive(Clone, Copy, Debug)]
pub struct WayKey(u64);

impl WayKey {
    /// From the word that an endpoint's key converts to, which is never zero.
    #[inline(always)]
    pub fn from_ffi(key: u64) -> Self {
        Self(key)
    }
}

impl From<EndpointKey> for WayKey {
    #[inline(always)]
    fn from(endpoint: EndpointKey) -> Self {
        Self(endpoint.data().as_ffi())
    }
}

/// The peers of open endpoints, by the low byte of their keys. No key is zero.
pub(crate) struct Shortcuts {
    keys: [u64; 256],
    peers: [NonNull<Peer>; 256],
}

impl Default for Shortcuts {
    fn default() -> Self {
        Self { keys: [0; _], peers: [NonNull::dangling(); _] }
    }
}

impl Shortcuts {
    #[inline(always)]
    fn place(endpoint: impl Into<WayKey>) -> (usize, u64) {
        let WayKey(key) = endpoint.into();
        (usize::from(key as u8), key)
    }

    #[inline(always)]
    pub fn get(&self, endpoint: impl Into<WayKey>) -> Option<NonNull<Peer>> {
        let (place, key) = Self::place(endpoint);
        (self.keys[place] == key).then(|| self.peers[place])
    }

    pub fn forget(&mut self, endpoint: EndpointKey) {
        self.keys[Self::place(endpoint).0] = 0;
    }
}

impl Core {
    /// The peer of an endpoint that is open and has been used.
    #[inline(always)]
    pub fn open_peer(&mut self, endpoint: EndpointKey) -> Option<&mut Peer> {
        let endpoints = &mut self.state.endpoints;
        let mut peer = match endpoints.shortcuts.get(endpoint) {
            Some(peer) => peer,
            None => {
                let peer = self.peers.0.get(endpoints.get(endpoint)?.open_peer()?)?.0;
                let (shortcuts, (place, key)) =
                    (&mut endpoints.shortcuts, Shortcuts::place(endpoint));
                (shortcuts.keys[place], shortcuts.peers[place]) = (key, peer);
                peer
            }
        };
        // SAFETY: removing a peer clears the shortcuts, so this one is alive. `&mut self` borrows
        // all peers.
        Some(unsafe { peer.as_mut() })
    }
}
