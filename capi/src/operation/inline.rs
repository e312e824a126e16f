//! The usual parameters of sends, RMA operations and receives, on a worker without a lock. Each
//! function here does its whole job in a few stores or does nothing, and the caller then reads all
//! the options and [posts](super::post) the operation.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;

use ucp::raw::{self, Action, EndpointBits, EndpointKey};

use super::header::{Header, complete};
use super::options::{Notify, Options};
use super::post;
use crate::abi::ucp_op_attr::*;
use crate::abi::*;
use crate::datatype::{BYTES, Buffer};
use crate::ffi::Object;
use crate::object::handles::EndpointData;
use crate::object::worker::Worker;

const UNUSUAL: u32 = UCP_OP_ATTR_FLAG_NO_IMM_CMPL as u32
    | UCP_OP_ATTR_FIELD_MEMORY_TYPE as u32
    | UCP_OP_ATTR_FIELD_FLAGS as u32
    | UCP_OP_ATTR_FIELD_REMOTE_DATATYPE as u32;

/// The worker and the endpoint of a short send, if the buffer is bytes of a suitable length and no
/// parameter is unusual.
///
/// # Safety
/// `ep` is null or from a live worker, and `param` is null or has the fields that its mask names.
#[inline(always)]
pub(crate) unsafe fn short_send<'a>(
    ep: ucp_ep_h,
    Buffer(start, count): Buffer,
    param: *const ucp_request_param_t,
) -> Option<(&'a raw::Worker, EndpointBits)> {
    if !raw::SHORT.contains(&count) || start.is_null() {
        return None;
    }
    // SAFETY: `ep` is null or from a live worker, and `datatype` is read only if the mask names it.
    // The worker has no lock, so only this thread uses it.
    unsafe {
        let endpoint = EndpointData::get(ep)?;
        let mask = NonNull::new(param.cast_mut()).map(|_| (*param).op_attr_mask)?;
        if mask & (UNUSUAL | UCP_OP_ATTR_FIELD_DATATYPE as u32) != 0
            && (mask & UNUSUAL != 0 || (*param).datatype != BYTES)
        {
            return None;
        }
        Some((&Worker::get(endpoint.lockless_worker())?.raw, endpoint.key_bits()))
    }
}

/// Completes an operation inline, if no parameter is unusual and a few stores suffice. A caller
/// that tries this first, and calls another function for all else, needs no stack frame.
///
/// # Safety
/// `ep` is null or from a live worker, `param` is null or has the fields that its mask names, and
/// `buffer` matches the datatype.
#[inline(always)]
pub(crate) unsafe fn post_to<'a>(
    ep: ucp_ep_h,
    buffer: Buffer,
    param: *const ucp_request_param_t,
    action: impl FnOnce(EndpointKey) -> Action<'a>,
) -> bool {
    // SAFETY: `ep` is null or from a live worker, `datatype` is read only if the mask names it, and
    // `buffer` is valid for the call.
    unsafe {
        let Some(endpoint) = EndpointData::get(ep).filter(|_| !param.is_null()) else {
            return false;
        };
        let Some(worker) = Worker::get(endpoint.lockless_worker()) else { return false };
        let mask = (*param).op_attr_mask;
        let datatype =
            if has!(mask, UCP_OP_ATTR_FIELD_DATATYPE) { (*param).datatype } else { BYTES };
        match buffer.contiguous(datatype) {
            Some(data) if mask & UNUSUAL == 0 => {
                raw::post_inline(&worker.raw, &action(endpoint.key()), &data).is_some()
            }
            _ => false,
        }
    }
}

/// Starts an exact, tagged receive of bytes, if no message can be waiting for it, and returns its
/// handle. With `PLAIN`, the parameters have neither a callback nor a request.
///
/// # Safety
/// `buffer` and any request in `param` stay valid until completion, and the worker and the
/// parameters are [usual](usual_receive).
#[inline(always)]
pub(crate) unsafe fn post_exact_receive<const PLAIN: bool>(
    worker: &Worker,
    buffer: Buffer,
    matching: (u64, u64),
    param: *const ucp_request_param_t,
) -> Option<*mut c_void> {
    // SAFETY: `param` has the fields that its mask names, and `buffer` is valid until completion.
    // The header is fully initialised once the engine has initialised its request.
    unsafe {
        let options = if PLAIN { Options::PLAIN } else { Options::read(param, Notify::of_tag) };
        if options.datatype != BYTES || options.flaw.is_some() || buffer.0.is_null() {
            return None;
        }
        let needs_hook = !matches!(options.notify, Notify::Nobody);
        let request = raw::post_exact_receive(
            &worker.raw,
            matching,
            buffer.contiguous(BYTES)?,
            #[inline(always)]
            || {
                let supplied = NonNull::new(options.request).map(|handle| Header::before(handle));
                let place = supplied.or_else(|| worker.requests.reuse().map(NonNull::cast))?;
                post::prepare(worker, place, &options, true);
                (&raw mut (*place.as_ptr()).is_hooked).write(AtomicBool::new(needs_hook));
                Some(place.cast())
            },
            needs_hook.then_some(complete),
        )?;
        Some(Header::handle(request.cast()))
    }
}

/// The worker of a receive, if it needs no lock and no parameter is unusual. The flag says that the
/// parameters have no callback, request, datatype or user data.
///
/// # Safety
/// `worker` is null or live for `'a`, and `param` is null or has the fields that its mask names.
#[inline(always)]
pub(crate) unsafe fn usual_receive<'a>(
    worker: ucp_worker_h,
    param: *const ucp_request_param_t,
) -> Option<(&'a Worker, bool)> {
    const ORDINARY: u32 = UCP_OP_ATTR_FLAG_NO_IMM_CMPL as u32 | UCP_OP_ATTR_FIELD_RECV_INFO as u32;
    const REFUSED: u32 = UNUSUAL & !ORDINARY | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL as u32;
    // SAFETY: `worker` is null or live, and `param` is null or has a readable mask.
    let (worker, mask) = unsafe {
        (Worker::get(worker)?, NonNull::new(param.cast_mut()).map(|_| (*param).op_attr_mask)?)
    };
    (!worker.needs_lock() && mask & REFUSED == 0).then_some((worker, mask & !ORDINARY == 0))
}
