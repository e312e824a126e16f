//! Requests as C sees them, and what it can ask of them.
//!
//! ```text
//! | Header: the engine's request, then ours | the application's area |
//!                                           ^ the handle
//! ```
//!
//! The engine publishes a request's status before it calls back. So while a callback of ours is still
//! to run, the request counts as in progress: its owner may free it the moment that it does not.

mod options;
mod pool;
mod post;
mod quick;

use std::cell::{Cell, UnsafeCell};
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

pub(crate) use options::{Notify, Options, Timing};
pub(crate) use pool::{Area, Pool};
pub(crate) use post::{Payload, post_on};
pub(crate) use quick::{post_quickly, receive_quickly, usual_receive, way_for};
use ucp::raw::{Action, Request};
use ucs::{Error, Status};

use crate::abi::*;
use crate::datatype::{Buffer, Cursor};
use crate::ffi::{self, as_status, present, status_of};
use crate::worker::ucp_worker;

/// The bytes before a handle.
pub(crate) const REQUEST_SIZE: usize = size_of::<Header>().next_multiple_of(64);

/// A resource that a request holds until it is complete, and no longer.
enum Held {
    Nothing,
    Cursor(Cursor),
    Endpoint(ucp_ep_h),
}

#[repr(C)]
pub(crate) struct Header {
    request: Request,
    worker: NonNull<ucp_worker>,
    notify: Cell<Notify>,
    user_data: *mut c_void,
    /// [`complete`] is still to run.
    is_hooked: AtomicBool,
    /// The application has freed or released the request, so completion returns it to the pool.
    is_released: Cell<bool>,
    /// The application supplied the memory.
    is_external: bool,
    is_receive: bool,
    /// This field is last, since most requests touch only its first word.
    held: UnsafeCell<Held>,
}

const _: () = assert!(align_of::<Header>() == 8);

impl Header {
    /// # Safety
    /// The handle has a header's room before it.
    #[inline(always)]
    unsafe fn before(handle: NonNull<c_void>) -> NonNull<Self> {
        // SAFETY: the allocation has `REQUEST_SIZE` bytes before `handle`, as this function
        // requires.
        unsafe { handle.byte_sub(REQUEST_SIZE).cast() }
    }

    #[inline(always)]
    fn handle(header: NonNull<Self>) -> *mut c_void {
        header.as_ptr().wrapping_byte_add(REQUEST_SIZE).cast()
    }

    /// The header of a request that was posted. NULL and a status are no requests.
    ///
    /// # Safety
    /// The handle is one of those, or has a header's room before it.
    #[inline(always)]
    unsafe fn of(handle: *mut c_void) -> Option<NonNull<Self>> {
        const LOWEST_STATUS: isize = -100;
        let above_lowest = handle.addr().wrapping_sub(LOWEST_STATUS as usize);
        let is_pointer = above_lowest > (Status::InProgress as isize - LOWEST_STATUS) as usize;
        // SAFETY: a handle that is neither NULL nor a status has room for a header before it.
        NonNull::new(handle).filter(|_| is_pointer).map(|handle| unsafe { Self::before(handle) })
    }

    #[inline(always)]
    fn status(&self) -> Status {
        // Acquires what finishing a datatype wrote.
        if self.is_hooked.load(Ordering::Acquire) {
            Status::InProgress
        } else {
            self.request.status()
        }
    }

    /// # Safety
    /// The request is complete in the engine.
    #[inline(always)]
    unsafe fn let_go(&self) {
        // SAFETY: the engine no longer uses what was held, and the close is what frees an endpoint.
        unsafe {
            if !matches!(*self.held.get(), Held::Nothing) {
                match self.held.get().replace(Held::Nothing) {
                    Held::Endpoint(handle) => self.worker.as_ref().endpoints.handles.free(handle),
                    Held::Cursor(cursor) => drop(cursor),
                    Held::Nothing => {}
                }
            }
        }
    }
}

fn no_request() -> Error {
    ffi::invalid("the request is NULL, or a status")
}

#[cold]
#[inline(never)]
extern "C" fn report_no_request() -> Status {
    ffi::report(no_request())
}

pub(crate) fn tag_info(request: &Request) -> ucp_tag_recv_info {
    ucp_tag_recv_info { sender_tag: request.value(), length: request.received_len() }
}

/// The engine's callback for each request that needs one.
///
/// # Safety
/// The request is that of a header, and has just completed. Its worker is locked.
unsafe fn complete(request: NonNull<Request>) {
    let place = request.cast::<Header>();
    // SAFETY: `request` is the first field of a header, whose worker is live and locked. The header
    // is not touched once its owner may have freed it.
    unsafe {
        let header = place.as_ref();
        let (worker, notify, user_data) =
            (header.worker.as_ref(), header.notify.get(), header.user_data);
        let (status, info) = (header.request.status(), tag_info(&header.request));
        let is_ours = header.is_released.get() && !header.is_external;
        if is_ours && status.is_error() && matches!(notify, Notify::Nobody) {
            worker.requests.report_unwatched(worker.raw.error(&header.request));
        }
        header.let_go();
        header.is_hooked.store(false, Ordering::Release);
        if !worker.is_ending.get() {
            notify.call(Header::handle(place), status, info, user_data);
        }
        if is_ours {
            worker.requests.put(place);
        }
    }
}

/// # Safety
/// `handle` is NULL, a status, or a request of a live worker.
#[inline(always)]
unsafe fn release(handle: *mut c_void, keeps_callback: bool) {
    // SAFETY: `handle` is NULL, a status or a request of a live worker. If that has no lock, no
    // other thread uses it.
    unsafe {
        let Some(place) = Header::of(handle) else { return };
        let header = place.as_ref();
        let worker = header.worker.as_ref();
        if worker.needs_lock()
            || header.status() == Status::InProgress
            || header.is_released.get()
            || header.is_external
        {
            return release_slowly(place, keeps_callback);
        }
        header.is_released.set(true);
        worker.requests.put(place);
    }
}

/// The slow path of [`release`]. As `extern "C"` it cannot unwind, so its caller needs no stack
/// frame.
///
/// # Safety
/// `place` is the header of a request that was posted on a worker that is still live.
#[inline(never)]
unsafe extern "C" fn release_slowly(place: NonNull<Header>, keeps_callback: bool) {
    // SAFETY: the header and its worker are live, and the lock keeps the request from completing
    // meanwhile.
    unsafe {
        let header = place.as_ref();
        let worker = header.worker.as_ref();
        let _lock = worker.lock();
        if header.status() != Status::InProgress {
            // Giving a request back twice, as a callback may, must not put it in the pool twice.
            let is_ours = match header.is_external {
                true => worker.requests.owns(place),
                false => !header.is_released.replace(true),
            };
            if is_ours {
                worker.requests.put(place);
            }
            return;
        }
        if !keeps_callback {
            header.notify.set(Notify::Nobody);
        }
        header.is_released.set(true);
        header.is_hooked.store(true, Ordering::Relaxed);
        header.request.set_callback(Some(complete));
        worker.raw.abandon(place.cast());
    }
}

/// Frees an operation's request without cancelling the operation. Takes the result of the call that
/// started it, and returns that as a status.
///
/// # Safety
/// `started` is NULL, a status, or a request that has not been freed.
#[inline(always)]
pub(crate) unsafe fn detach(started: ucs_status_ptr_t) -> Status {
    let status = as_status(started);
    if status == Status::InProgress {
        // SAFETY: `started` is not a status, so it is a request that has not been freed.
        unsafe { ucp_request_free(started) };
    }
    status
}

/// Progresses until an operation is complete, and frees its request. Takes the result of the call
/// that started it.
///
/// # Safety
/// `started` is NULL, a status, or a request that has not been freed.
pub(crate) unsafe fn wait(started: ucs_status_ptr_t) -> Status {
    /// The idle progress calls after which another thread, perhaps the peer, is offered the CPU.
    const SPINS: u32 = 1024;
    if as_status(started) != Status::InProgress {
        return as_status(started);
    }
    // SAFETY: `started` is a request of a live worker, and is valid until it is freed here.
    unsafe {
        let Some(header) = Header::of(started).map(|header| header.as_ref()) else {
            return Status::InvalidParam;
        };
        let mut idle = 0u32;
        while header.status() == Status::InProgress {
            let events = crate::worker::ucp_worker_progress(header.worker.as_ptr());
            idle = if events > 0 { 0 } else { idle.saturating_add(1) };
            if idle > SPINS {
                std::thread::yield_now();
            }
        }
        let status = header.status();
        ucp_request_free(started);
        status
    }
}

/// # Safety
/// `handle` is NULL, a status, or a request of a live worker.
#[inline(always)]
unsafe fn test(handle: *mut c_void, complete: impl FnOnce(&Header)) -> Status {
    // SAFETY: `handle` is NULL, a status or a live request, as this function requires.
    let Some(header) = (unsafe { Header::of(handle).map(|header| header.as_ref()) }) else {
        return report_no_request();
    };
    let status = header.status();
    if status != Status::InProgress {
        complete(header);
    }
    status
}

/// The status of a request: `UCS_INPROGRESS` until it is complete. Any thread may ask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_check_status(request: *mut c_void) -> Status {
    // SAFETY: `request` is NULL, a status or a live request.
    unsafe { test(request, |_| {}) }
}

/// Whether a request is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_is_completed(request: *mut c_void) -> c_int {
    // SAFETY: `request` is NULL, a status or a live request.
    (unsafe { test(request, |_| {}) } != Status::InProgress).into()
}

/// Like `ucp_request_check_status`, and of a tagged receive that is complete, fills `info`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_tag_recv_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> Status {
    // SAFETY: `request` is NULL, a status or a live request, and `info` is null or writable.
    unsafe {
        test(request, |header| {
            if header.is_receive {
                ffi::store(info, tag_info(&header.request))
            }
        })
    }
}

/// The older name of `ucp_tag_recv_request_test`, for any request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_test(
    request: *mut c_void,
    info: *mut ucp_tag_recv_info_t,
) -> Status {
    // SAFETY: `request` is NULL, a status or a live request, and `info` is null or writable.
    unsafe { ucp_tag_recv_request_test(request, info) }
}

/// Like `ucp_request_check_status`, and of a stream receive that is complete, gives the length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_stream_recv_request_test(
    request: *mut c_void,
    length_p: *mut usize,
) -> Status {
    // SAFETY: `request` is NULL, a status or a live request; `length_p` is null or writable.
    unsafe { test(request, |header| ffi::store(length_p, header.request.received_len())) }
}

/// Says what a request is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_query(
    request: *mut c_void,
    attr: *mut ucp_request_attr_t,
) -> Status {
    use ucp_req_attr_fields::*;
    // SAFETY: `request` is NULL, a status or a live request, `attr` is null or has the fields that
    // its mask names, and its `debug_string` has room for `debug_string_size` bytes.
    status_of(|| unsafe {
        let header = Header::of(request).ok_or_else(no_request)?.as_ref();
        present(attr, "query")?;
        let worker = header.worker.as_ref();
        let _lock = worker.lock();
        if let Some(target) = given!(attr.debug_string if UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
            let size = given!(attr.debug_string_size if UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE);
            let size = size
                .filter(|_| !target.is_null())
                .ok_or_else(|| ffi::invalid("the text of a request needs a place and its size"))?;
            let kind = if header.is_receive { "receive" } else { "send, access or flush" };
            ffi::copy_text(
                format!("{kind}: {}", worker.raw.error(&header.request)).as_bytes(),
                target,
                size,
            );
        }
        answer!(attr.status if UCP_REQUEST_ATTR_FIELD_STATUS => MaybeUninit::new(header.status()));
        answer!(attr.mem_type if UCP_REQUEST_ATTR_FIELD_MEM_TYPE => MaybeUninit::new(ucs_memory_type::UCS_MEMORY_TYPE_HOST));
        Ok(())
    })
}

/// Withdraws a receive that has got nothing yet. It completes with `UCS_ERR_CANCELED`, and its callback
/// runs, inside the call. For any other request this does nothing. The request must still be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_cancel(worker: ucp_worker_h, request: *mut c_void) {
    // SAFETY: `request` is NULL, a status or a live request, with one exception: for some sends
    // that it made itself, MPICH 5 passes a pointer into its own memory. So the bytes count as a
    // header only if they name the worker.
    unsafe {
        let Some(place) = Header::of(request) else { return };
        if (&raw const (*place.as_ptr()).worker).cast::<ucp_worker_h>().read_unaligned() != worker {
            return;
        }
        let header = place.as_ref();
        if header.status() == Status::InProgress && header.is_receive {
            let worker = header.worker.as_ref();
            let _lock = worker.lock();
            match worker.raw.cancel(place.cast()) {
                Ok(()) => worker.raw.run_completions(),
                Err(error) => _ = ffi::report(error),
            }
        } else if header.status() == Status::InProgress {
            let worker = header.worker.as_ref();
            let _lock = worker.lock();
            worker.raw.disregard(place.cast());
        }
    }
}

/// Gives a request back. If it is not complete, the operation goes on, and its callback will not run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_free(request: *mut c_void) {
    // SAFETY: `request` is NULL, a status or a live request.
    unsafe { release(request, false) }
}

/// Like `ucp_request_free`, but the callback will still run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_release(request: *mut c_void) {
    // SAFETY: `request` is NULL, a status or a live request.
    unsafe { release(request, true) }
}

/// A complete request to use as `ucp_request_param_t.request`, or NULL. Give it back with
/// `ucp_request_free` when it is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_request_alloc(worker: ucp_worker_h) -> *mut c_void {
    // SAFETY: `worker` is null or live.
    let Some(worker) = (unsafe { worker.as_ref() }) else { return std::ptr::null_mut() };
    let options = Options { timing: Timing::InCall, ..Options::PLAIN };
    // SAFETY: there is no buffer.
    let request = unsafe { worker.post(&options, Action::Nothing, Buffer::NONE, |_| {}) };
    if as_status(request) == Status::InProgress { request } else { std::ptr::null_mut() }
}
