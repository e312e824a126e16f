//! The usual sends, accesses and receives, on a worker without a lock. Each function here does all of
//! one in a few stores, or nothing, and then the operation is [posted](super::post).

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;

use ucp::raw::{Action, EndpointKey, Way};

use super::{Header, Notify, Options, complete};
use crate::abi::ucp_op_attr::*;
use crate::abi::{ucp_ep_h, ucp_request_param_t, ucp_worker_h};
use crate::datatype::{BYTES, Buffer};
use crate::endpoint::Endpoint;
use crate::worker::ucp_worker;

const UNUSUAL: u32 = UCP_OP_ATTR_FLAG_NO_IMM_CMPL as u32
    | UCP_OP_ATTR_FIELD_MEMORY_TYPE as u32
    | UCP_OP_ATTR_FIELD_FLAGS as u32
    | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE as u32;

/// The way for a buffer of bytes, if the call is of the usual kind and the length suits.
///
/// # Safety
/// The C contract, and as for [`ucp::raw::Worker::way`].
#[inline(always)]
pub(crate) unsafe fn way_for<'a>(
    ep: ucp_ep_h,
    Buffer(start, count): Buffer,
    param: *const ucp_request_param_t,
) -> Option<Way<'a>> {
    if !Way::LENGTHS.contains(&count) || start.is_null() {
        return None;
    }
    // SAFETY: the caller's promise.
    unsafe {
        let (endpoint, mask) =
            (ep.as_ref()?, NonNull::new(param.cast_mut()).map(|_| (*param).op_attr_mask)?);
        if mask & (UNUSUAL | UCP_OP_ATTR_FIELD_DATATYPE as u32) != 0
            && (mask & UNUSUAL != 0 || (*param).datatype != BYTES)
        {
            return None;
        }
        endpoint.lockless_worker()?.raw.way(endpoint.way())
    }
}

/// Does a whole operation if it is of the usual kind and only a few stores do it. A caller that tries
/// this first, and calls out for all else, needs no stack frame.
///
/// # Safety
/// The C contract.
#[inline(always)]
pub(crate) unsafe fn post_quickly<'a>(
    ep: ucp_ep_h,
    buffer: Buffer,
    param: *const ucp_request_param_t,
    action: impl FnOnce(EndpointKey) -> Action<'a>,
) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(endpoint) = ep.as_ref().filter(|_| !param.is_null()) else { return false };
        let Some(Endpoint { worker, key }) = endpoint.without_lock() else { return false };
        let mask = (*param).op_attr_mask;
        let datatype =
            if has!(mask, UCP_OP_ATTR_FIELD_DATATYPE) { (*param).datatype } else { BYTES };
        match buffer.contiguous(datatype) {
            Some(data) if mask & UNUSUAL == 0 => {
                worker.raw.post_inline(&action(key), &data).is_some()
            }
            _ => false,
        }
    }
}

/// Starts an exact, tagged receive of bytes, if no message can be waiting for it, and returns its handle.
/// With `PLAIN`, the parameters have neither a callback nor a request.
///
/// # Safety
/// The C contract, and the worker and the parameters are [usual](usual_receive).
#[inline(always)]
pub(crate) unsafe fn receive_quickly<const PLAIN: bool>(
    worker: &ucp_worker,
    buffer: Buffer,
    matching: (u64, u64),
    param: *const ucp_request_param_t,
) -> Option<*mut c_void> {
    // SAFETY: the caller's promise. The header is whole once the engine has initialised its request.
    unsafe {
        let options = if PLAIN { Options::PLAIN } else { Options::read(param, Notify::of_tag) };
        if options.datatype != BYTES || options.flaw.is_some() || buffer.0.is_null() {
            return None;
        }
        let needs_hook = !matches!(options.notify, Notify::Nobody);
        let request = worker.raw.post_receive_inline(
            matching,
            buffer.contiguous(BYTES)?,
            #[inline(always)]
            || {
                let supplied = NonNull::new(options.request).map(|handle| Header::before(handle));
                let place = supplied.or_else(|| worker.requests.reuse())?;
                worker.prepare(place, &options, true);
                (&raw mut (*place.as_ptr()).is_hooked).write(AtomicBool::new(needs_hook));
                Some(place.cast())
            },
            needs_hook.then_some(complete),
        )?;
        Some(Header::handle(request.cast()))
    }
}

/// The worker of a receive that needs no lock and has no unusual parameter, and whether it is plain.
///
/// # Safety
/// The C contract.
#[inline(always)]
pub(crate) unsafe fn usual_receive<'a>(
    worker: ucp_worker_h,
    param: *const ucp_request_param_t,
) -> Option<(&'a ucp_worker, bool)> {
    const ORDINARY: u32 = UCP_OP_ATTR_FLAG_NO_IMM_CMPL as u32 | UCP_OP_ATTR_FIELD_RECV_INFO as u32;
    const REFUSED: u32 = UNUSUAL & !ORDINARY | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL as u32;
    // SAFETY: the caller's promise.
    let (worker, mask) = unsafe {
        (worker.as_ref()?, NonNull::new(param.cast_mut()).map(|_| (*param).op_attr_mask)?)
    };
    (!worker.needs_lock() && mask & REFUSED == 0).then_some((worker, mask & !ORDINARY == 0))
}
