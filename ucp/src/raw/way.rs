//! The short send: one or two words with a tag, for a binding that counts instructions.
//!
//! Finding the peer and sending are separate steps, so that the binding can give each kind of lane
//! its own function, which saves no registers for another kind or for a fallback.

use std::marker::PhantomData;
use std::ptr::NonNull;

use super::{Data, EndpointKey, WayKey, Worker};
use crate::engine::Peer;

/// An endpoint's peer, looked up for one short send.
#[derive(Debug)]
#[repr(transparent)]
pub struct Way<'a>(NonNull<Peer>, PhantomData<&'a Worker>);

impl Worker {
    /// Looks up the peer of an endpoint that [`post_inline`](Self::post_inline) has used recently.
    ///
    /// # Safety
    /// The worker is not used again until the result is gone.
    #[inline(always)]
    pub unsafe fn way(&self, endpoint: WayKey) -> Option<Way<'_>> {
        // SAFETY: the reference ends here. No shared borrow of the engine lasts while its user
        // runs.
        let engine = unsafe { self.engine.try_borrow_unguarded() }.ok()?;
        let peer = engine.core.state.endpoints.shortcuts.get(endpoint);
        peer.map(|peer| Way(peer, PhantomData))
    }

    /// Does a whole tagged send if it is a short send that can be inlined, and otherwise nothing.
    /// Returns whether it has sent.
    ///
    /// # Safety
    /// The memory of `data` may be read.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) unsafe fn send_words(&self, endpoint: EndpointKey, tag: u64, data: &Data) -> bool {
        // SAFETY: `data` is readable, as this function requires. Its length is checked, and the
        // worker is not used while `way` exists.
        unsafe {
            if let Some(bytes) = data.as_contiguous()
                && Way::LENGTHS.contains(&bytes.len())
                && let Some(way) = self.way(endpoint.into())
            {
                return way.is_light() && way.send::<true>(tag, bytes);
            }
        }
        false
    }
}

impl Way<'_> {
    /// The payload lengths that a short send takes.
    pub const LENGTHS: std::ops::RangeInclusive<usize> =
        8..=uct::Lane::MAX_EXPRESS - size_of::<u64>();

    /// Whether the lane's short send is so little code that the caller can inline it.
    #[inline(always)]
    pub fn is_light(&self) -> bool {
        // SAFETY: the worker is not used while `self` exists, so the peer is valid and not
        // borrowed.
        unsafe { self.0.as_ref() }.lanes.as_ref().is_some_and(|lanes| lanes.messages.is_light())
    }

    /// Whether the lane's short send is too long to inline, but gains from a function that serves
    /// no other kind of lane.
    #[inline(always)]
    pub fn is_straight(&self) -> bool {
        // SAFETY: the worker is not used while `self` exists, so the peer is valid and not
        // borrowed.
        unsafe { self.0.as_ref() }.lanes.as_ref().is_some_and(|lanes| lanes.messages.is_straight())
    }

    /// Does the whole send or nothing, and returns whether it has sent. `LIGHT` should equal
    /// [`is_light`](Self::is_light).
    ///
    /// # Safety
    /// The bytes may be read, and their number is one of [`LENGTHS`](Self::LENGTHS).
    #[inline(always)]
    pub unsafe fn send<const LIGHT: bool>(mut self, tag: u64, bytes: *const [u8]) -> bool {
        // SAFETY: `bytes` is readable and its length is in `LENGTHS`, as this function requires.
        // Nothing else borrows the peer while `self` exists, and no user code runs here.
        unsafe {
            std::hint::assert_unchecked(bytes.len() >= *Self::LENGTHS.start());
            std::hint::assert_unchecked(bytes.len() <= *Self::LENGTHS.end());
            let peer = self.0.as_mut();
            if LIGHT {
                peer.send_tagged::<false>(tag, bytes)
            } else {
                peer.send_tagged::<true>(tag, bytes)
            }
        }
    }
}
