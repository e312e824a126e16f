//! Starting operations: without a request if that can be done, and otherwise with one.

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

use ucp::raw::{self, Action, Data, EndpointKey, Request};
use ucs::{Error, Result, Status};

use super::header::{Header, Held, complete};
use super::options::{Notify, Options, Timing};
use crate::abi::*;
use crate::datatype::{Buffer, Payload};
use crate::ffi::{self, as_pointer, pointer_of};
use crate::object::endpoint::Endpoint;
use crate::object::worker::Worker;

#[inline(always)]
fn is_receive(action: &Action<'_>) -> bool {
    matches!(
        action,
        Action::Receive { .. } | Action::ReceiveMessage(_) | Action::StreamReceive { .. }
    )
}

/// Starts an operation of an endpoint.
///
/// # Safety
/// `ep` is null or from a live worker, and `buffer` and any request in `options` stay valid until
/// completion.
#[inline(always)]
pub(crate) unsafe fn post_on<'a>(
    ep: ucp_ep_h,
    options: &Options,
    buffer: Buffer,
    action: impl FnOnce(EndpointKey) -> Result<Action<'a>>,
) -> *mut c_void {
    // SAFETY: `ep` is null or from a live worker, and `buffer` is valid until completion.
    pointer_of(|| unsafe {
        let endpoint = Endpoint::of(ep)?;
        Ok(post(endpoint.worker, options, action(endpoint.key)?, buffer, |_| {}))
    })
}

/// Starts an operation, and returns its `ucs_status_ptr_t`. If the operation needed a request
/// and completed immediately, `done` is called with that request.
///
/// # Safety
/// `buffer` matches the datatype, it and any request in `options` stay valid until completion,
/// and a message in the action came from this worker.
#[inline(always)]
pub(crate) unsafe fn post(
    worker: &Worker,
    options: &Options,
    action: Action<'_>,
    buffer: Buffer,
    done: impl FnOnce(&Request),
) -> *mut c_void {
    let _lock = worker.lock();
    // SAFETY: the worker is locked, and `buffer` matches the datatype until completion.
    unsafe {
        let checked =
            options.check().and_then(|()| worker.context.memory_types.check(options.memory_type));
        let payload = match checked.and_then(|()| buffer.describe(options.datatype)) {
            Ok(payload) => payload,
            Err(error) => return refuse(worker, options, action, error),
        };
        if let (Payload::Plain(data), Timing::AtOnce | Timing::OnlyAtOnce) =
            (&payload, options.timing)
            && raw::post_inline(&worker.raw, &action, data).is_some()
        {
            return std::ptr::null_mut();
        }
        if options.timing == Timing::OnlyAtOnce && !is_receive(&action) {
            return as_pointer(post_now_or_never(worker, &action, buffer, options));
        }
        start(worker, options, action, payload, done)
    }
}

/// Handles `UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL` for an operation that was not done inline. Only a
/// tagged send can be tried without a side effect if it fails.
///
/// # Safety
/// `buffer` is readable for its count of elements, and the worker is locked.
#[cold]
unsafe fn post_now_or_never(
    worker: &Worker,
    action: &Action<'_>,
    buffer: Buffer,
    options: &Options,
) -> Status {
    let len = buffer.contiguous(options.datatype).map_or(usize::MAX, |data| data.remaining());
    let outcome = match *action {
        Action::Send { endpoint, tag, synchronous: false } | Action::FastSend { endpoint, tag }
            if len <= ucp::MAX_TRY_SEND =>
        {
            let bytes = if len == 0 {
                &[]
            } else {
                // SAFETY: the buffer is contiguous, and null only if it is empty.
                unsafe { std::slice::from_raw_parts(buffer.0.cast(), len) }
            };
            raw::try_send(&worker.raw, endpoint, tag, bytes)
        }
        Action::Nothing => Ok(()),
        // Connecting lets a later try succeed.
        Action::AmSend { endpoint, .. }
        | Action::StreamSend(endpoint)
        | Action::Put { endpoint, .. } => {
            raw::describe(&worker.raw, endpoint).and(Err(Status::NoResource.into()))
        }
        _ => Err(Status::NoResource.into()),
    };
    ffi::status_of(|| outcome)
}

/// Starts an operation in a request.
///
/// # Safety
/// As for [`post`], and the worker is locked.
#[inline(always)]
pub(crate) unsafe fn start(
    worker: &Worker,
    options: &Options,
    action: Action<'_>,
    payload: Payload,
    done: impl FnOnce(&Request),
) -> *mut c_void {
    // SAFETY: the worker is locked, and the payload is valid until completion. The header, and
    // so the cursor in it, stays in place until then.
    unsafe {
        let Some(place) = place_for(worker, options) else {
            return refuse(worker, options, action, Status::NoMemory.into());
        };
        let payload = match payload {
            Payload::Plain(data) => return start_in(worker, place, options, action, data, done),
            payload => payload,
        };
        prepare(worker, place, options, is_receive(&action));
        let packs = !is_receive(&action) && !matches!(action, Action::Get { .. });
        match hold(place, payload, packs) {
            Ok(data) => launch(worker, place, (options.timing, true), action, data, done),
            Err(error) => {
                give_back(worker, place);
                refuse(worker, options, action, error)
            }
        }
    }
}

/// The request that the application supplies, or else one of the pool.
///
/// # Safety
/// `options.request` is null, or has `REQUEST_SIZE` bytes before it.
#[inline(always)]
pub(crate) unsafe fn place_for(worker: &Worker, options: &Options) -> Option<NonNull<Header>> {
    // SAFETY: a request that the application supplies has room for a header before it.
    NonNull::new(options.request)
        .map(|handle| unsafe { Header::before(handle) })
        .or_else(|| worker.requests.get().map(NonNull::cast))
}

/// Starts an operation on plain memory, in the [place for it](place_for).
///
/// # Safety
/// As for [`start`].
#[inline(always)]
pub(crate) unsafe fn start_in(
    worker: &Worker,
    place: NonNull<Header>,
    options: &Options,
    action: Action<'_>,
    data: Data,
    done: impl FnOnce(&Request),
) -> *mut c_void {
    let needs_hook = !matches!(options.notify, Notify::Nobody);
    // SAFETY: `place` is an unused header, the worker is locked, and `data` is valid until
    // completion.
    unsafe {
        prepare(worker, place, options, is_receive(&action));
        launch(worker, place, (options.timing, needs_hook), action, data, done)
    }
}

/// Posts an operation whose header is prepared.
///
/// # Safety
/// As for [`start`], and the data stays valid until completion.
#[inline(always)]
unsafe fn launch(
    worker: &Worker,
    place: NonNull<Header>,
    (timing, needs_hook): (Timing, bool),
    action: Action<'_>,
    data: Data,
    done: impl FnOnce(&Request),
) -> *mut c_void {
    // SAFETY: `place` and `data` are valid until completion, and the header is fully
    // initialised once the engine has initialised its request.
    unsafe {
        let status =
            raw::post(&worker.raw, action, data, place.cast(), needs_hook.then_some(complete));
        if status != Status::InProgress {
            done(&place.as_ref().request);
            return finish_early(worker, place, timing);
        }
        place.as_ref().is_hooked.store(needs_hook, Ordering::Relaxed);
        if timing == Timing::OnlyAtOnce {
            return withdraw(worker, place);
        }
        Header::handle(place)
    }
}

/// Writes all of a header but the engine's request.
///
/// # Safety
/// The place has room for a header, and nothing else uses it.
#[inline(always)]
pub(super) unsafe fn prepare(
    worker: &Worker,
    place: NonNull<Header>,
    options: &Options,
    is_receive: bool,
) {
    let header = place.as_ptr();
    // SAFETY: `place` has room for a header that nothing else uses, as this function requires.
    unsafe {
        (&raw mut (*header).worker).write(worker.into());
        (&raw mut (*header).notify).write(Cell::new(options.notify));
        (&raw mut (*header).user_data).write(options.user_data);
        (&raw mut (*header).held).write(UnsafeCell::new(Held::Nothing));
        (&raw mut (*header).is_hooked).write(AtomicBool::new(false));
        (&raw mut (*header).is_released).write(Cell::new(false));
        (&raw mut (*header).is_external).write(!options.request.is_null());
        (&raw mut (*header).is_receive).write(is_receive);
    }
}

/// Frees a prepared request that the application was never given.
///
/// # Safety
/// The engine does not have the request, and it is not used again.
#[inline(always)]
unsafe fn give_back(worker: &Worker, place: NonNull<Header>) {
    // SAFETY: the header is prepared and no longer used. Unless external, it is from the pool.
    unsafe {
        if !(*place.as_ptr()).is_external {
            worker.requests.put(place.cast());
        }
    }
}

/// Deals with a request that was complete when it had been posted.
///
/// # Safety
/// The request is prepared and complete, and the worker is locked.
#[inline(never)]
unsafe fn finish_early(worker: &Worker, place: NonNull<Header>, timing: Timing) -> *mut c_void {
    // SAFETY: the request is complete, and is not touched once its callback may have freed it.
    unsafe {
        let header = place.as_ref();
        let (status, has_callback) =
            (header.request.status(), !matches!(header.notify.get(), Notify::Nobody));
        let has_failed_to_start = status.is_error() && status != Status::MessageTruncated;
        if has_failed_to_start {
            ffi::report(raw::error(&worker.raw, &header.request));
        }
        // In the child of a fork, no progress would come to run the callback.
        let can_wait = !has_failed_to_start || header.is_receive && !worker.raw.is_inherited();
        match timing {
            Timing::Later if has_callback && can_wait => {
                header.is_hooked.store(true, Ordering::Relaxed);
                raw::complete_later(&worker.raw, place.cast(), complete);
            }
            Timing::Later | Timing::InCall if header.is_receive || !has_failed_to_start => {
                complete(place.cast())
            }
            _ => {
                header.let_go();
                give_back(worker, place);
                return as_pointer(status);
            }
        }
    }
    Header::handle(place)
}

/// Cancels a receive that had to complete immediately, unless it has received something.
///
/// # Safety
/// The request is in progress, the application has not seen it, and the worker is locked.
#[cold]
unsafe fn withdraw(worker: &Worker, place: NonNull<Header>) -> *mut c_void {
    // SAFETY: the header is initialised, and the lock keeps the request from completing.
    unsafe {
        let header = place.as_ref();
        header.request.set_callback(None);
        if raw::cancel(&worker.raw, place.cast()).is_ok()
            && header.request.status() == Status::Canceled
        {
            header.is_hooked.store(false, Ordering::Relaxed);
            header.let_go();
            give_back(worker, place);
            return as_pointer(Status::NoResource);
        }
        header.request.set_callback(header.is_hooked.load(Ordering::Relaxed).then_some(complete));
    }
    Header::handle(place)
}

/// Fails an operation that cannot be posted. A request that the application supplied records
/// that, since some callers look only there.
///
/// # Safety
/// As for [`start`].
#[cold]
unsafe fn refuse(
    worker: &Worker,
    options: &Options,
    action: Action<'_>,
    error: Error,
) -> *mut c_void {
    let (status, mut scratch) = (ffi::report(error), MaybeUninit::<Header>::uninit());
    // SAFETY: either place has room for a header, and the request is complete at once.
    unsafe {
        let place = NonNull::new(options.request)
            .map_or(NonNull::from(&mut scratch).cast(), |handle| Header::before(handle));
        prepare(worker, place, options, is_receive(&action));
        raw::refuse(&worker.raw, action, place.cast(), status);
    }
    as_pointer(status)
}

/// Stores in the header what an operation needs until completion, and returns the operation's data.
///
/// # Safety
/// The header is prepared and not yet posted, and the payload's buffer is valid until completion.
#[inline(never)]
unsafe fn hold(place: NonNull<Header>, payload: Payload, packs: bool) -> Result<Data> {
    // SAFETY: nothing else uses the prepared header, and a generic buffer matches its datatype.
    unsafe {
        let held = &mut *UnsafeCell::raw_get(&raw const (*place.as_ptr()).held);
        let len;
        (*held, len) = match payload {
            Payload::Plain(data) => return Ok(data),
            Payload::Closing(endpoint) => (Held::Endpoint(endpoint), 0),
            Payload::Generic(generic, buffer) => {
                generic.start(buffer, packs).map(|(cursor, len)| (Held::Cursor(cursor), len))?
            }
        };
        Ok(match held {
            Held::Cursor(cursor) if packs => Data::packed(NonNull::from(cursor), len),
            Held::Cursor(cursor) => Data::unpacked(NonNull::from(cursor), len),
            _ => Data::EMPTY,
        })
    }
}
