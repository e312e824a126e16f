//! The inline tier: operations that are done whole in their call, with no request. Each returns
//! without any effect if it cannot do that.

use std::marker::PhantomData;
use std::ptr::NonNull;

use super::worker::Worker;
use crate::core::{Data, EndpointBits, EndpointKey, Peer};
use crate::engine::{Action, inline};

/// Does the whole operation if that takes only a few stores, and returns the value that
/// an atomic fetched, or zero. Otherwise it does nothing, and the operation must be posted.
///
/// # Safety
/// The memory of `data` allows what the action does with it.
#[cfg_attr(not(debug_assertions), inline(always))]
pub unsafe fn post_inline(worker: &Worker, action: &Action<'_>, data: &Data) -> Option<u64> {
    // SAFETY: the memory of `data` allows the action, as this function requires.
    unsafe { inline::post(&mut worker.engine.try_borrow_mut().ok()?.core, action, data) }
}

/// Does a whole receive of exactly this tag, if its message has arrived, is first in its bucket and
/// fits, and returns the message's length. Otherwise it does nothing.
///
/// # Safety
/// The memory of `data` may be written.
#[inline(always)]
pub unsafe fn receive_inline(worker: &Worker, tag: u64, data: &Data) -> Option<usize> {
    let mut engine = worker.engine.try_borrow_mut().ok()?;
    let state = &mut engine.core.state;
    let message = state.matcher.take_first(tag, |message| message.is_ready_for(data))?;
    let len = message.bytes().len();
    // SAFETY: the memory of `data` is writable, as this function requires.
    unsafe { data.unpack_whole(message.bytes().into()) };
    state.discard(message);
    engine.notify_sleepers();
    Some(len)
}

/// Looks up the peer of an endpoint that [`post_inline`] has used recently.
///
/// # Safety
/// The worker is not used again until the result is gone.
#[inline(always)]
pub unsafe fn way(worker: &Worker, endpoint: EndpointBits) -> Option<Way<'_>> {
    // SAFETY: the reference ends here. No shared borrow of the engine lasts while its user runs.
    let engine = unsafe { worker.engine.try_borrow_unguarded() }.ok()?;
    let peer = engine.core.state.endpoints.peer_cache.get(endpoint);
    peer.map(|peer| Way(peer, PhantomData))
}

/// Does a whole tagged send if it is a short send that can be inlined, and otherwise nothing.
/// Returns whether it has sent.
///
/// # Safety
/// The memory of `data` may be read.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) unsafe fn send_words(
    worker: &Worker,
    endpoint: EndpointKey,
    tag: u64,
    data: &Data,
) -> bool {
    // SAFETY: `data` is readable, as this function requires. Its length is checked, and the
    // worker is not used while `way` exists.
    unsafe {
        if let Some(bytes) = data.as_contiguous()
            && Way::LENGTHS.contains(&bytes.len())
            && let Some(way) = way(worker, endpoint.into())
        {
            return way.is_light() && way.send::<true>(tag, bytes);
        }
    }
    false
}

/// An endpoint's peer, looked up for one short send.
#[derive(Debug)]
#[repr(transparent)]
pub struct Way<'a>(NonNull<Peer>, PhantomData<&'a Worker>);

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
                inline::send_tagged::<false>(peer, tag, bytes)
            } else {
                inline::send_tagged::<true>(peer, tag, bytes)
            }
        }
    }
}
