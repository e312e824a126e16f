//! Requests as C sees them.
//!
//! ```text
//! | Header: the engine's request, then ours | the application's area |
//!                                           ^ the handle
//! ```
//!
//! The engine publishes a request's status before it calls back. So while a callback of ours is
//! still to run, the request counts as in progress: its owner may free it the moment that it does
//! not.

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

use ucp::raw::{self, Request};
use ucs::Status;

use super::options::Notify;
use crate::abi::*;
use crate::datatype::Cursor;
use crate::ffi::as_status;
use crate::object::worker::Worker;

/// The bytes before a handle.
pub(crate) const REQUEST_SIZE: usize = size_of::<Header>().next_multiple_of(64);

/// A resource that a request holds until it is complete, and no longer.
pub(crate) enum Held {
    Nothing,
    Cursor(Cursor),
    Endpoint(ucp_ep_h),
}

#[repr(C)]
pub(crate) struct Header {
    pub request: Request,
    pub worker: NonNull<Worker>,
    /// The application's callback, with its last argument.
    pub(super) notify: Cell<Option<(Notify, *mut c_void)>>,
    /// [`complete`] is still to run.
    pub(super) is_hooked: AtomicBool,
    /// The application has freed or released the request, so completion returns it to the pool.
    pub(super) is_released: Cell<bool>,
    /// The application supplied the memory.
    pub(super) is_external: bool,
    pub is_receive: bool,
    /// This field is last, since most requests touch only its first word.
    pub(super) held: UnsafeCell<Held>,
}

const _: () = assert!(align_of::<Header>() == 8);

impl Header {
    /// # Safety
    /// The handle has a header's room before it.
    #[inline(always)]
    pub(super) unsafe fn before(handle: NonNull<c_void>) -> NonNull<Self> {
        // SAFETY: the allocation has `REQUEST_SIZE` bytes before `handle`, as this function
        // requires.
        unsafe { handle.byte_sub(REQUEST_SIZE).cast() }
    }

    #[inline(always)]
    pub(super) fn handle(header: NonNull<Self>) -> *mut c_void {
        header.as_ptr().wrapping_byte_add(REQUEST_SIZE).cast()
    }

    /// The header of a request that was posted. NULL and a status are no requests.
    ///
    /// # Safety
    /// The handle is one of those, or has a header's room before it.
    #[inline(always)]
    pub unsafe fn of(handle: *mut c_void) -> Option<NonNull<Self>> {
        const LOWEST_STATUS: isize = -100;
        let above_lowest = handle.addr().wrapping_sub(LOWEST_STATUS as usize);
        let is_pointer = above_lowest > (Status::InProgress as isize - LOWEST_STATUS) as usize;
        // SAFETY: a handle that is neither NULL nor a status has room for a header before it.
        NonNull::new(handle).filter(|_| is_pointer).map(|handle| unsafe { Self::before(handle) })
    }

    #[inline(always)]
    pub fn status(&self) -> Status {
        // Acquires what finishing a datatype wrote.
        if self.is_hooked.load(Ordering::Acquire) {
            Status::InProgress
        } else {
            self.request.status()
        }
    }

    /// Logs the failure of a request that the application cannot learn of.
    #[inline(never)]
    fn report_unwatched(&self) {
        if self.request.status().is_error() {
            self.worker().requests.report_unwatched(raw::error(&self.worker().raw, &self.request));
        }
    }

    #[inline(always)]
    pub fn worker(&self) -> &Worker {
        // SAFETY: a worker outlives the use of its requests.
        unsafe { self.worker.as_ref() }
    }

    /// # Safety
    /// The request is complete in the engine.
    #[inline(never)]
    pub(super) unsafe fn let_go(&self) {
        // SAFETY: the engine no longer uses what was held, and the close is what frees an endpoint.
        unsafe {
            match self.held.get().replace(Held::Nothing) {
                Held::Endpoint(handle) => self.worker().handles.free(handle),
                Held::Cursor(cursor) => drop(cursor),
                Held::Nothing => {}
            }
        }
    }
}

#[inline(always)]
pub(crate) fn tag_info(request: &Request) -> ucp_tag_recv_info_t {
    let (sender_tag, length) = request.results();
    ucp_tag_recv_info_t { sender_tag, length }
}

/// The engine's callback for each request that needs one.
///
/// # Safety
/// The request is that of a header, and has just completed. Its worker is locked.
pub(crate) unsafe fn complete(request: NonNull<Request>) {
    let place = request.cast::<Header>();
    // SAFETY: `request` is the first field of a header, whose worker is live and locked.
    unsafe {
        let header = place.as_ref();
        if header.is_released.get() || !matches!(*header.held.get(), Held::Nothing) {
            return complete_and_free(place);
        }
        call_back(place)
    }
}

/// The callback of a request that holds nothing, until the application gives that back.
///
/// # Safety
/// As for [`complete`].
pub(super) unsafe fn complete_plain(request: NonNull<Request>) {
    // SAFETY: `request` is the first field of a header, whose worker is live and locked.
    unsafe { call_back(request.cast()) }
}

/// Completes a request that holds a resource, or that the application has given back.
///
/// # Safety
/// As for [`complete`].
#[inline(never)]
unsafe fn complete_and_free(place: NonNull<Header>) {
    // SAFETY: the request is complete, and its worker is live and locked. The header is not touched
    // once its owner may have freed it.
    unsafe {
        let header = place.as_ref();
        let is_ours = header.is_released.get() && !header.is_external;
        if is_ours && header.notify.get().is_none() {
            header.report_unwatched();
        }
        if !matches!(*header.held.get(), Held::Nothing) {
            header.let_go();
        }
        let worker = header.worker.as_ref();
        call_back(place);
        if is_ours {
            worker.requests.memory.put(place.cast());
        }
    }
}

/// Shows the application that a request is complete, and runs its callback.
///
/// # Safety
/// As for [`complete`].
#[inline(always)]
unsafe fn call_back(place: NonNull<Header>) {
    // SAFETY: the header is live, and is not touched after the store that lets its owner free it.
    unsafe {
        let header = place.as_ref();
        let (worker, notify) = (header.worker.as_ref(), header.notify.get());
        let (status, (sender_tag, length)) = header.request.ended();
        let info = ucp_tag_recv_info_t { sender_tag, length };
        header.is_hooked.store(false, Ordering::Release);
        if let Some((notify, user_data)) = notify
            && !worker.is_ending.get()
        {
            notify.call(Header::handle(place), status, info, user_data);
        }
    }
}

/// # Safety
/// `handle` is NULL, a status, or a request of a live worker.
#[inline(always)]
pub(crate) unsafe fn release(handle: *mut c_void, keeps_callback: bool) {
    // SAFETY: `handle` is NULL, a status or a request of a live worker. Where that has a lock, it
    // keeps the request from completing meanwhile.
    unsafe {
        let Some(place) = Header::of(handle) else { return };
        place.as_ref().worker.as_ref().locked(
            #[inline(always)]
            move |worker| {
                let header = place.as_ref();
                if header.status() == Status::InProgress {
                    abandon(place, keeps_callback);
                } else if header.is_external {
                    release_supplied(place);
                } else if !header.is_released.replace(true) {
                    // Giving a request back twice, as a callback may, puts it in the pool only once.
                    worker.requests.memory.put(place.cast());
                }
            },
        )
    }
}

/// Leaves a request to be freed at its completion. As `extern "C"`, this function and the next
/// cannot unwind, so their caller needs no stack frame.
///
/// # Safety
/// The request is in progress, and its worker is locked.
#[inline(never)]
unsafe extern "C" fn abandon(place: NonNull<Header>, keeps_callback: bool) {
    // SAFETY: the header is live, and the lock keeps the request from completing.
    unsafe {
        let header = place.as_ref();
        if !keeps_callback {
            header.notify.set(None);
        }
        header.is_released.set(true);
        header.is_hooked.store(true, Ordering::Relaxed);
        header.request.set_callback(Some(complete));
        raw::abandon(&header.worker().raw, place.cast());
    }
}

/// Frees a request that the application supplied, if it came from `ucp_request_alloc`.
///
/// # Safety
/// The request is complete, and its worker is locked.
#[inline(never)]
unsafe extern "C" fn release_supplied(place: NonNull<Header>) {
    // SAFETY: the header is live, and goes to the pool only if it came from there.
    unsafe {
        let pool = &place.as_ref().worker.as_ref().requests;
        if pool.owns(place.cast()) {
            pool.memory.put(place.cast());
        }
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
        unsafe { release(started, false) };
    }
    status
}

/// Progresses until an operation is complete, and frees its request. Takes the result of the call
/// that started it.
///
/// # Safety
/// `started` is NULL, a status, or a request that has not been freed.
pub(crate) unsafe fn wait(started: ucs_status_ptr_t) -> Status {
    if as_status(started) != Status::InProgress {
        return as_status(started);
    }
    // SAFETY: `started` is a request of a live worker, and is valid until it is freed here.
    unsafe {
        let Some(header) = Header::of(started).map(|header| header.as_ref()) else {
            return Status::InvalidParam;
        };
        let (worker, is_done) = (header.worker.as_ref(), || header.status() != Status::InProgress);
        raw::wait_until(
            None,
            is_done,
            || {
                let _lock = worker.lock();
                raw::progress(&worker.raw)
            },
            |_, _| {
                // Another thread, perhaps the peer, is offered the CPU.
                std::thread::yield_now();
                true
            },
        );
        let status = header.status();
        release(started, false);
        status
    }
}
