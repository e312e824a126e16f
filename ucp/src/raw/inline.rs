//! The inline tier: operations that are done whole in their call, with no request. Each returns
//! without any effect if it cannot do that.
//!
//! A *short send* is the inline tagged send compiled for one or two words and for one kind of lane,
//! which then needs so few registers that it saves none.

use std::ops::RangeInclusive;
use std::ptr::NonNull;

use uct::Lane;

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

/// The payload lengths of a short send.
pub const SHORT: RangeInclusive<usize> = 8..=Lane::MAX_SHORT - size_of::<u64>();

/// The peer of an endpoint that [`post_inline`] has used recently, unless the engine is in use.
#[inline(always)]
fn cached_peer(worker: &Worker, endpoint: EndpointBits) -> Option<NonNull<Peer>> {
    // SAFETY: the reference ends here. No shared borrow of the engine lasts while its user runs.
    let engine = unsafe { worker.engine.try_borrow_unguarded() }.ok()?;
    engine.core.state.endpoints.peer_cache.get(endpoint)
}

/// # Safety
/// The peer has just been taken from the cache.
#[inline(always)]
unsafe fn lane_is(peer: NonNull<Peer>, test: impl FnOnce(&Lane) -> bool) -> bool {
    // SAFETY: the worker has not been used since, so the peer is valid and not borrowed.
    unsafe { peer.as_ref() }.lanes.as_ref().is_some_and(|lanes| test(&lanes.messages))
}

/// # Safety
/// The peer has just been taken from the cache. The bytes may be read, and are [`SHORT`].
#[inline(always)]
unsafe fn send<const SHORT_NOW: bool>(
    mut peer: NonNull<Peer>,
    tag: u64,
    bytes: *const [u8],
) -> bool {
    // SAFETY: `bytes` is readable and short, as this function requires. Nothing else borrows the
    // peer, and no user code runs here.
    unsafe {
        std::hint::assert_unchecked(bytes.len() >= *SHORT.start());
        std::hint::assert_unchecked(bytes.len() <= *SHORT.end());
        inline::send_tagged::<SHORT_NOW>(peer.as_mut(), tag, bytes)
    }
}

/// Does a short send if the lane's code for it is small enough to inline. Returns whether it has.
///
/// # Safety
/// The memory of `data` may be read.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) unsafe fn send_short(worker: &Worker, key: EndpointKey, tag: u64, data: &Data) -> bool {
    if let Some(bytes) = data.as_contiguous()
        && SHORT.contains(&bytes.len())
        && let Some(peer) = cached_peer(worker, key.into())
    {
        // SAFETY: the peer is fresh from the cache, and `bytes` is readable and short.
        return unsafe {
            lane_is(peer, Lane::is_inline_call_free) && send::<false>(peer, tag, bytes)
        };
    }
    false
}

/// The arguments of a tagged send from C, of which only the buffer and the tag are understood here.
pub trait ForeignSend<E, P> {
    /// Sends by any other means.
    ///
    /// # Safety
    /// The arguments are those that [`send_short_or`] was given.
    unsafe fn send(ep: *mut E, start: *const u8, len: usize, tag: u64, param: *const P) -> *mut u8;
}

/// Does a short send on any lane and returns null, or else passes the arguments on to `F`. Every
/// call from here is a tail call that leaves them in their registers.
///
/// # Safety
/// `len` bytes may be read at `start`, and `len` is [`SHORT`]. As for [`ForeignSend::send`].
#[inline(always)]
pub unsafe fn send_short_or<E, P, F: ForeignSend<E, P>>(
    (worker, endpoint): (&Worker, EndpointBits),
    (ep, start, len, tag, param): (*mut E, *const u8, usize, u64, *const P),
) -> *mut u8 {
    // SAFETY: the peer is fresh from the cache, and the bytes are readable and short.
    unsafe {
        let Some(peer) = cached_peer(worker, endpoint) else {
            return F::send(ep, start, len, tag, param);
        };
        if !lane_is(peer, Lane::is_inline_call_free) {
            send_out_of_line::<true, E, P, F>(ep, start, len, tag, param, peer)
        } else if send::<false>(peer, tag, std::ptr::slice_from_raw_parts(start, len)) {
            std::ptr::null_mut()
        } else {
            F::send(ep, start, len, tag, param)
        }
    }
}

/// The short send on the other lanes. The `CALL_FREE` instance serves the lanes whose short send
/// makes no call, and tail-calls the other instance for the rest.
#[inline(never)]
unsafe extern "C" fn send_out_of_line<const CALL_FREE: bool, E, P, F: ForeignSend<E, P>>(
    ep: *mut E,
    start: *const u8,
    len: usize,
    tag: u64,
    param: *const P,
    peer: NonNull<Peer>,
) -> *mut u8 {
    // SAFETY: `send_short_or` has passed on its arguments, and a peer that is fresh from the cache.
    unsafe {
        if CALL_FREE && !lane_is(peer, Lane::is_short_call_free) {
            return send_out_of_line::<false, E, P, F>(ep, start, len, tag, param, peer);
        } else if send::<true>(peer, tag, std::ptr::slice_from_raw_parts(start, len)) {
            return std::ptr::null_mut();
        }
        ucs::cpu::cold_path();
        F::send(ep, start, len, tag, param)
    }
}
