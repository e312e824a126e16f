//! Tagged messages.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use ucp::raw::{self, Action, Message};
use ucs::Status;

use crate::abi::ucp_op_attr::*;
use crate::abi::*;
use crate::datatype::Buffer;
use crate::ffi::{self, Object, as_status, pointer_of};
use crate::object::worker::Worker;
use crate::operation::header::tag_info;
use crate::operation::inline::{self, post_exact_receive, usual_receive};
use crate::operation::options::{Notify, Options, Timing};
use crate::operation::post::{self, post_on};

/// What a probe gives for a message that it leaves in place. Such a handle cannot be received.
const SEEN: ucp_tag_message_h = NonNull::dangling().as_ptr();

/// With these, a receive has a request even if its message has arrived.
const NEEDS_REQUEST: u32 = UCP_OP_ATTR_FIELD_REQUEST as u32 | UCP_OP_ATTR_FLAG_NO_IMM_CMPL as u32;

/// When a tagged send may complete.
#[derive(Clone, Copy)]
enum Mode {
    Standard,
    /// The caller blocks, so the send should not wait for a matching receive.
    Fast,
    Synchronous,
}

#[inline(never)]
unsafe fn send(
    ep: ucp_ep_h,
    buffer: Buffer,
    tag: u64,
    mode: Mode,
    options: &Options,
) -> *mut c_void {
    let action = |endpoint| match mode {
        Mode::Standard => Ok(Action::Send { endpoint, tag, synchronous: false }),
        Mode::Fast => Ok(Action::FastSend { endpoint, tag }),
        Mode::Synchronous => Ok(Action::Send { endpoint, tag, synchronous: true }),
    };
    // SAFETY: `ep` is null or from a live worker, and `buffer` is valid until completion.
    unsafe { post_on(ep, options, buffer, action) }
}

/// The request tier of a tagged send. This function and the next are reached by tail calls, so
/// each saves only the registers that it needs.
#[inline(never)]
unsafe extern "C" fn send_with_options(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: u64,
    param: *const ucp_request_param_t,
) -> *mut c_void {
    // SAFETY: `ep` is null or from a live worker, `param` is null or has the fields that its mask
    // names, and `buffer` holds `count` elements until completion.
    unsafe {
        let is_fast = !param.is_null() && has!((*param).op_attr_mask, UCP_OP_ATTR_FLAG_FAST_CMPL);
        let mode = if is_fast { Mode::Fast } else { Mode::Standard };
        send(ep, Buffer(buffer, count), tag, mode, &Options::read(param, Notify::of_send))
    }
}

/// The inline tier of a tagged send.
#[inline(never)]
unsafe extern "C" fn send_any_length(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: u64,
    param: *const ucp_request_param_t,
) -> *mut c_void {
    // SAFETY: `ep` is null or from a live worker, `param` is null or has the fields that its mask
    // names, and `buffer` holds `count` elements until completion.
    unsafe {
        let action = |endpoint| Action::Send { endpoint, tag, synchronous: false };
        if inline::post_to(ep, Buffer(buffer, count), param, action) {
            std::ptr::null_mut()
        } else {
            send_with_options(ep, buffer, count, tag, param)
        }
    }
}

struct AnyLength;

impl raw::ForeignSend<ucp_ep, ucp_request_param_t> for AnyLength {
    #[inline(always)]
    unsafe fn send(
        ep: ucp_ep_h,
        start: *const u8,
        len: usize,
        tag: u64,
        param: *const ucp_request_param_t,
    ) -> *mut u8 {
        // SAFETY: these are the arguments of `ucp_tag_send_nbx`, which has the same contract.
        unsafe { send_any_length(ep, start.cast(), len, tag, param) }.cast()
    }
}

/// Sends a tagged message. It is complete when the buffer can be used again. The messages from one
/// worker to another are matched in the order of their sending. With `UCP_OP_ATTR_FLAG_FAST_CMPL`, one
/// below `UCX_RNDV_SEND_NBR_THRESH` completes whether or not its receive is posted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: `ep` is null or from a live worker, `param` is null or has the fields that its mask
    // names, and `buffer` holds `count` elements until completion.
    unsafe {
        let Some(short) = inline::short_send(ep, Buffer(buffer, count), param) else {
            return send_any_length(ep, buffer, count, tag, param);
        };
        raw::send_short_or::<_, _, AnyLength>(short, (ep, buffer.cast(), count, tag, param)).cast()
    }
}

/// Like `ucp_tag_send_nbx`, but it is complete only once a receive has matched it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_sync_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: `ep` is null or from a live worker, `param` is null or has the fields that its mask
    // names, and `buffer` holds `count` elements until completion.
    unsafe {
        let options = Options::read(param, Notify::of_send);
        send(ep, Buffer(buffer, count), tag, Mode::Synchronous, &options)
    }
}

/// The older form of `ucp_tag_send_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: `ep` is null or from a live worker, and `buffer` holds `count` elements until
    // completion.
    unsafe { send(ep, Buffer(buffer, count), tag, Mode::Standard, &Options::old(datatype, cb)) }
}

/// The older form of `ucp_tag_send_sync_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_sync_nb(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: `ep` is null or from a live worker, and `buffer` holds `count` elements until
    // completion.
    unsafe { send(ep, Buffer(buffer, count), tag, Mode::Synchronous, &Options::old(datatype, cb)) }
}

/// An older send, in a request that the application supplies. After `UCS_INPROGRESS`, poll that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_send_nbr(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    req: *mut c_void,
) -> Status {
    // SAFETY: `ep` is null or from a live worker, and `buffer` and `req` are valid until
    // completion.
    as_status(unsafe {
        send(ep, Buffer(buffer, count), tag, Mode::Fast, &Options::supplied(datatype, req))
    })
}

#[inline(always)]
unsafe fn receive(
    worker: ucp_worker_h,
    buffer: Buffer,
    action: Action<'_>,
    (options, result): (Options, *mut ucp_tag_recv_info),
) -> *mut c_void {
    // SAFETY: `worker` is null or live, `result` is null or writable, and `buffer` is valid until
    // completion.
    pointer_of(
        #[inline(always)]
        || unsafe {
            Ok(post::post(Worker::of(worker)?, &options, action, buffer, |done| {
                ffi::store(result, tag_info(done))
            }))
        },
    )
}

fn old_receive(
    datatype: ucp_datatype_t,
    callback: ucp_tag_recv_callback_t,
) -> (Options, *mut ucp_tag_recv_info) {
    let notify = callback.map_or(Notify::Nobody, Notify::OldTag);
    (Options { datatype, notify, timing: Timing::InCall, ..Options::PLAIN }, std::ptr::null_mut())
}

/// Receives the first message whose tag equals `tag` in the bits of `tag_mask`. One that is longer than
/// the buffer fills it, and gives `UCS_ERR_MESSAGE_TRUNCATED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: `worker` is null or live, `param` is null or has the fields that its mask names, and
    // `buffer` holds `count` elements until completion.
    unsafe {
        match usual_receive(worker, param) {
            Some((worker, true)) => {
                receive_bytes::<true>(worker, buffer, count, tag, tag_mask, param)
            }
            Some((worker, false)) => {
                receive_bytes::<false>(worker, buffer, count, tag, tag_mask, param)
            }
            None => receive_in_request(worker, buffer, count, tag, tag_mask, param),
        }
    }
}

/// Posts a tagged receive that needs no search. This function and the next two are reached by tail
/// calls.
#[inline(never)]
unsafe extern "C" fn receive_bytes<const PLAIN: bool>(
    worker: &Worker,
    buffer: *mut c_void,
    count: usize,
    tag: u64,
    mask: u64,
    param: *const ucp_request_param_t,
) -> *mut c_void {
    // SAFETY: `usual_receive` accepted `worker` and `param`, and `buffer` holds `count` elements
    // until completion.
    unsafe {
        match post_exact_receive::<PLAIN>(worker, Buffer(buffer, count), (tag, mask), param) {
            Some(request) => request,
            None if mask == u64::MAX && (PLAIN || (*param).op_attr_mask & NEEDS_REQUEST == 0) => {
                receive_arrived(worker, buffer, count, tag, mask, param)
            }
            None => receive_in_request(worker.as_handle(), buffer, count, tag, mask, param),
        }
    }
}

/// The inline tier of a tagged receive: one whose message has arrived needs no request. The tag is
/// exact, and the application has supplied no request.
#[inline(never)]
unsafe extern "C" fn receive_arrived(
    worker: &Worker,
    buffer: *mut c_void,
    count: usize,
    tag: u64,
    mask: u64,
    param: *const ucp_request_param_t,
) -> *mut c_void {
    // SAFETY: `usual_receive` accepted `worker` and `param`, and `buffer` holds `count` elements
    // until completion.
    unsafe {
        if let (Options { timing: Timing::AtOnce, datatype, .. }, result) =
            Options::read_for_receive(param, Notify::of_tag)
            && let Some(data) = Buffer(buffer, count).contiguous(datatype)
            && let Some(length) = raw::receive_inline(&worker.raw, tag, &data)
        {
            ffi::store(result, ucp_tag_recv_info { sender_tag: tag, length });
            return std::ptr::null_mut();
        }
        receive_in_request(worker.as_handle(), buffer, count, tag, mask, param)
    }
}

/// The request tier of a tagged receive.
#[inline(never)]
unsafe extern "C" fn receive_in_request(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: u64,
    mask: u64,
    param: *const ucp_request_param_t,
) -> *mut c_void {
    let action = Action::Receive { tag, mask };
    // SAFETY: `worker` is null or live, `param` is null or has the fields that its mask names, and
    // `buffer` holds `count` elements until completion.
    unsafe {
        // Without the rare cases, the options stay in registers.
        if let Some((worker, _)) = usual_receive(worker, param)
            && let (options, result) = Options::read_for_receive(param, Notify::of_tag)
            && let (Some(data), None) =
                (Buffer(buffer, count).contiguous(options.datatype), options.flaw)
            && let Some(place) = post::place_for(worker, &options)
        {
            let action = Action::Receive { tag, mask };
            return post::start_in(worker, place, &options, action, data, |done| {
                ffi::store(result, tag_info(done))
            });
        }
        let options = Options::read_for_receive(param, Notify::of_tag);
        receive(worker, Buffer(buffer, count), action, options)
    }
}

/// The older form of `ucp_tag_recv_nbx`. It always returns a request or an error, and its callback may
/// run inside the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nb(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    cb: ucp_tag_recv_callback_t,
) -> ucs_status_ptr_t {
    let action = Action::Receive { tag, mask: tag_mask };
    // SAFETY: `worker` is null or live, and `buffer` holds `count` elements until completion.
    unsafe { receive(worker, Buffer(buffer, count), action, old_receive(datatype, cb)) }
}

/// An older receive, in a request that the application supplies. After `UCS_OK`, poll that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_nbr(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    req: *mut c_void,
) -> Status {
    let options = Options { timing: Timing::InCall, ..Options::supplied(datatype, req) };
    let (action, options) =
        (Action::Receive { tag, mask: tag_mask }, (options, std::ptr::null_mut()));
    // SAFETY: `worker` is null or live, and `buffer` and `req` are valid until completion.
    match as_status(unsafe { receive(worker, Buffer(buffer, count), action, options) }) {
        Status::InProgress => Status::Ok,
        status => status,
    }
}

/// Looks for a message that has arrived and that no receive has matched, and returns NULL if there is
/// none. With `remove`, it takes the message, which must then go to `ucp_tag_msg_recv_nbx`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_probe_nb(
    worker: ucp_worker_h,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    remove: c_int,
    info: *mut ucp_tag_recv_info_t,
) -> ucp_tag_message_h {
    // SAFETY: `worker` is null or live, `info` is null or writable, and C does not use the message
    // after the worker is destroyed.
    unsafe {
        let Some(worker) = Worker::get(worker) else { return std::ptr::null_mut() };
        let _lock = worker.lock();
        let found = match remove {
            0 => raw::probe(&worker.raw, tag, tag_mask).map(|found| (found, SEEN)),
            _ => raw::take_message(&worker.raw, tag, tag_mask).map(|message| {
                ((message.tag(), message.payload_len()), message.into_raw().as_ptr().cast())
            }),
        };
        let Some(((sender_tag, length), handle)) = found else { return std::ptr::null_mut() };
        ffi::store(info, ucp_tag_recv_info { sender_tag, length });
        handle
    }
}

#[inline(never)]
unsafe fn receive_probed(
    worker: ucp_worker_h,
    buffer: Buffer,
    message: ucp_tag_message_h,
    options: (Options, *mut ucp_tag_recv_info),
) -> *mut c_void {
    let Some(message) = NonNull::new(message).filter(|message| message.as_ptr() != SEEN) else {
        return pointer_of(|| {
            Err(ffi::invalid("the message is NULL, or its probe did not remove it"))
        });
    };
    // SAFETY: `message` came from `Message::into_raw` in a probe of `worker`, and is received once.
    // `buffer` is valid until completion.
    unsafe {
        receive(worker, buffer, Action::ReceiveMessage(Message::from_raw(message.cast())), options)
    }
}

/// Receives a message that a probe has taken.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    message: ucp_tag_message_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: `worker` is null or live, `message` is null or from its probe, `param` is null or has
    // the fields that its mask names, and `buffer` holds `count` elements until completion.
    unsafe {
        let options = Options::read_for_receive(param, Notify::of_tag);
        receive_probed(worker, Buffer(buffer, count), message, options)
    }
}

/// The older form of `ucp_tag_msg_recv_nbx`, which returns as `ucp_tag_recv_nb` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_msg_recv_nb(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    datatype: ucp_datatype_t,
    message: ucp_tag_message_h,
    cb: ucp_tag_recv_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: `worker` is null or live, `message` is null or from its probe, and `buffer` holds
    // `count` elements until completion.
    unsafe { receive_probed(worker, Buffer(buffer, count), message, old_receive(datatype, cb)) }
}
