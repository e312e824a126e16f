//! The shortest way to send one or two words with a tag, for a binding that counts instructions.
//!
//! Finding the way and taking it are apart, so that the binding can give each kind of lane a function
//! of its own, which saves no register for another kind or for a fallback.

use std::marker::PhantomData;
use std::ptr::NonNull;

use super::{Data, EndpointKey, WayKey, Worker};
use crate::engine::Peer;

/// The way to an endpoint's peer.
#[derive(Debug)]
#[repr(transparent)]
pub struct Way<'a>(NonNull<Peer>, PhantomData<&'a Worker>);

impl Worker {
    /// The way of an endpoint that has lately been used by [`post_inline`](Self::post_inline).
    ///
    /// # Safety
    /// The worker is not used again until the result is gone.
    #[inline(always)]
    pub unsafe fn way(&self, endpoint: WayKey) -> Option<Way<'_>> {
        // SAFETY: the reference ends here. No shared borrow of the engine lasts while its user runs.
        let engine = unsafe { self.engine.try_borrow_unguarded() }.ok()?;
        let peer = engine.core.state.endpoints.shortcuts.get(endpoint);
        peer.map(|peer| Way(peer, PhantomData))
    }

    /// Does a whole tagged send if it has a light way, and otherwise nothing, and says which.
    ///
    /// # Safety
    /// The memory of `data` may be read.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) unsafe fn send_words(&self, endpoint: EndpointKey, tag: u64, data: &Data) -> bool {
        // SAFETY: the caller's promise, and the way is gone before this returns.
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
    /// The lengths that it takes.
    pub const LENGTHS: std::ops::RangeInclusive<usize> =
        8..=uct::Lane::MAX_EXPRESS - size_of::<u64>();

    /// Whether the send is so little code that it needs no function of its own.
    #[inline(always)]
    pub fn is_light(&self) -> bool {
        // SAFETY: the worker has been left alone, so the peer is there and is not borrowed.
        unsafe { self.0.as_ref() }.lanes.as_ref().is_some_and(|lanes| lanes.messages.is_light())
    }

    /// Whether it is not light, but is shorter in a function that serves no other kind of lane.
    #[inline(always)]
    pub fn is_straight(&self) -> bool {
        // SAFETY: as for `is_light`.
        unsafe { self.0.as_ref() }.lanes.as_ref().is_some_and(|lanes| lanes.messages.is_straight())
    }

    /// Does the whole send, or nothing, and says which. `LIGHT` had better be [`is_light`](Self::is_light).
    ///
    /// # Safety
    /// The bytes may be read, and their number is one of [`LENGTHS`](Self::LENGTHS).
    #[inline(always)]
    pub unsafe fn send<const LIGHT: bool>(mut self, tag: u64, bytes: *const [u8]) -> bool {
        // SAFETY: the caller's promise, and as for `is_light`. No code of the user's runs here.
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
