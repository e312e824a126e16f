//! Starting operations: without a request if that can be done, and otherwise with one.

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering};

use ucp::raw::{self, Action, Callback, Data, EndpointKey, MemoryType, Request, Tier};
use ucs::{Error, Result, Status};

use super::header::{Header, Held, complete, complete_plain};
use super::options::{MakeOptions, Options, Timing};
use crate::abi::*;
use crate::datatype::{Buffer, Payload};
use crate::ffi::{self, Object, as_pointer, pointer_of};
use crate::object::handles::EndpointData;
use crate::object::worker::{Endpoint, Worker};

#[inline(always)]
fn is_receive(action: &Action<'_>) -> bool {
    matches!(
        action,
        Action::Receive { .. } | Action::ReceiveMessage(_) | Action::StreamReceive { .. }
    )
}

/// Starts an operation of an endpoint: inline if that can be done, and otherwise in a request.
///
/// # Safety
/// `ep` is null or from a live worker. `buffer` matches the datatype, and it and any request in
/// `options` stay valid until completion.
#[inline(always)]
pub(crate) unsafe fn post_on<'a>(
    ep: ucp_ep_h,
    options: impl MakeOptions,
    buffer: Buffer,
    action: impl Fn(EndpointKey, &Options) -> Result<Action<'a>>,
) -> *mut c_void {
    // The arguments wait in memory, so the inline attempt saves no registers for them.
    let arguments = &(ep, options, buffer, action);
    // SAFETY: a handle is readable while its worker is live, and `buffer` is valid until
    // completion.
    unsafe {
        if let Some(endpoint) = EndpointData::get(ep)
            && let Some(worker) = Worker::get(endpoint.worker())
            && worker.locked(
                #[inline(always)]
                move |worker| {
                    let (_, options, buffer, action) = arguments;
                    let options = options();
                    if let Some(data) = options.plain_data(&worker.context, *buffer, Timing::Later)
                        // Dropping the error in place would keep the action in memory.
                        && let Ok(action) = action(endpoint.key(), &options).map_err(drop)
                    {
                        return raw::post_inline(&worker.raw, &action, &data).is_some();
                    }
                    false
                },
            )
        {
            return std::ptr::null_mut();
        }
        raw::out_of_line(&move || {
            pointer_of(|| {
                let (ep, options, buffer, action) = arguments;
                let (Endpoint { worker, key }, options) = (Endpoint::of(*ep)?, options());
                Ok(post(worker, &options, action(key, &options)?, *buffer))
            })
        })
    }
}

/// Starts a tagged receive: inline if that can be done, and otherwise in a request.
///
/// # Safety
/// `worker` is null or live. `buffer` matches the datatype, and it and any request in `options` stay
/// valid until completion.
#[inline(always)]
pub(crate) unsafe fn receive(
    worker: ucp_worker_h,
    Buffer(start, count): Buffer,
    (tag, mask): (u64, u64),
    options: impl MakeOptions,
) -> *mut c_void {
    // SAFETY: `worker` is null or live, the buffer is valid until completion, and the instance suits
    // the worker.
    unsafe {
        let Some(worker) = Worker::get(worker) else { return report_no_worker() };
        match worker.lock {
            Some(_) => start_receive::<true, _>(worker, start, count, tag, mask, options),
            None => start_receive::<false, _>(worker, start, count, tag, mask, options),
        }
    }
}

/// As `extern "C"` this cannot unwind, so its caller needs no stack frame.
#[cold]
#[inline(never)]
extern "C" fn report_no_worker() -> *mut c_void {
    as_pointer(ffi::report(ffi::null(Worker::NAME)))
}

/// Each instance is a separate function, so neither pays for the other's stack frame. It takes the
/// registers that the C call was given.
///
/// # Safety
/// As for [`receive`], and `HAS_LOCK` says whether the worker has a lock.
#[inline(never)]
unsafe extern "C" fn start_receive<const HAS_LOCK: bool, O: MakeOptions>(
    worker: &Worker,
    start: *const c_void,
    count: usize,
    tag: u64,
    mask: u64,
    make_options: O,
) -> *mut c_void {
    /// Handles any other datatype or timing, an empty pool, and an engine that was taken over.
    #[cold]
    #[inline(never)]
    unsafe extern "C" fn otherwise<O: MakeOptions>(
        worker: &Worker,
        start: *const c_void,
        count: usize,
        tag: u64,
        mask: u64,
        options: O,
    ) -> *mut c_void {
        let options = options().with_timing(options().timing().of_receive(mask));
        // SAFETY: the buffer is valid until completion, as `receive` requires.
        unsafe { post(worker, &options, Action::Receive { tag, mask }, Buffer(start, count)) }
    }

    // SAFETY: `HAS_LOCK` suits the worker, as this function requires.
    let _lock = unsafe { worker.lock_if::<HAS_LOCK>() };
    let (options, buffer, mut needs_hook) = (&make_options(), Buffer(start, count), false);
    // SAFETY: the worker is locked, and `buffer` matches the datatype until completion. The request
    // is the first field of a header that is prepared.
    unsafe {
        if let Some(data) = options.plain_data(&worker.context, buffer, Timing::OnlyAtOnce)
            && let Some(tier) = raw::receive(
                &worker.raw,
                (tag, mask),
                data,
                options.needs_no_request(),
                #[inline(always)]
                || {
                    let place = place_for(options, || worker.requests.memory.reuse())?;
                    needs_hook = prepare(worker, place, options, true);
                    Some(place.cast())
                },
            )
        {
            return match tier {
                Tier::Inline(len) => {
                    options.store_results((tag, len));
                    std::ptr::null_mut()
                }
                Tier::Request(request, status) => {
                    let hook = needs_hook.then_some(complete_plain as _);
                    let timing = || options.timing().of_receive(mask);
                    hand_over(worker, request.cast(), (options, hook), status, timing)
                }
            };
        }
        otherwise(worker, start, count, tag, mask, make_options)
    }
}

/// Locks a worker, starts an operation of any kind in a request, and returns its
/// `ucs_status_ptr_t`.
///
/// # Safety
/// `buffer` matches the datatype, it and any request in `options` stay valid until completion, and
/// a message in the action came from this worker.
#[inline(never)]
pub(crate) unsafe fn post(
    worker: &Worker,
    options: &Options,
    action: Action<'_>,
    buffer: Buffer,
) -> *mut c_void {
    let _lock = worker.lock();
    // SAFETY: the worker is locked, and `buffer` matches the datatype until completion.
    unsafe {
        if let Some(data) = options.plain_data(&worker.context, buffer, Timing::OnlyAtOnce)
            && let Some(place) = place_for(options, || worker.requests.get())
        {
            let needs_hook = prepare(worker, place, options, is_receive(&action));
            let status = raw::post(&worker.raw, action, data, place.cast());
            let hook = needs_hook.then_some(complete_plain as _);
            return hand_over(worker, place, (options, hook), status, || options.timing());
        }
        post_checking(worker, *options, action, buffer)
    }
}

/// Reports what is wrong with the options or the buffer, or else starts the operation: one with
/// another datatype, one that must complete immediately, or one whose buffer may be on a device.
///
/// # Safety
/// As for [`post`], and the worker is locked.
#[inline(never)]
unsafe fn post_checking(
    worker: &Worker,
    options: Options,
    action: Action<'_>,
    buffer: Buffer,
) -> *mut c_void {
    // SAFETY: the worker is locked, and `buffer` matches the datatype until completion.
    unsafe {
        let checked = options.check().and_then(|()| options.known_memory_type(&worker.context));
        let describe = |known| match (buffer.describe(options.datatype())?, known) {
            (Payload::Plain(data), None) => Ok(Payload::Plain(data.located())),
            (Payload::Plain(data), Some(it)) if it != MemoryType::Host => {
                Ok(Payload::Plain(data.on_device()))
            }
            (payload, _) => Ok(payload),
        };
        let payload = match checked.and_then(describe) {
            Ok(payload) => payload,
            Err(error) => return refuse(worker, &options, action, error),
        };
        // A scatter list of one entry is contiguous.
        if let (Payload::Plain(data), Timing::AtOnce | Timing::OnlyAtOnce) =
            (&payload, options.timing())
            && raw::post_inline(&worker.raw, &action, data).is_some()
        {
            return std::ptr::null_mut();
        }
        if options.timing() == Timing::OnlyAtOnce && !is_receive(&action) {
            // A copy from a device is never immediate.
            if matches!(payload, Payload::Plain(data) if data.is_on_device()) {
                return as_pointer(Status::NoResource);
            }
            return as_pointer(post_now_or_never(worker, &action, buffer, &options));
        }
        start(worker, &options, action, payload)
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
    let len = buffer.contiguous(options.datatype()).map_or(usize::MAX, |data| data.remaining());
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

/// Starts an operation on any payload in a request.
///
/// # Safety
/// As for [`post`], and the worker is locked.
pub(crate) unsafe fn start(
    worker: &Worker,
    options: &Options,
    action: Action<'_>,
    payload: Payload,
) -> *mut c_void {
    // SAFETY: the worker is locked, and the payload is valid until completion. The header, and
    // so the cursor in it, stays in place until then.
    unsafe {
        let Some(place) = place_for(options, || worker.requests.get()) else {
            return refuse(worker, options, action, Status::NoMemory.into());
        };
        let needs_hook = prepare(worker, place, options, is_receive(&action))
            | !matches!(payload, Payload::Plain(_));
        let packs = !is_receive(&action) && !matches!(action, Action::Get { .. });
        let status = match hold(place, payload, packs) {
            Ok(data) => raw::post(&worker.raw, action, data, place.cast()),
            Err(error) => {
                give_back(worker, place);
                return refuse(worker, options, action, error);
            }
        };
        let hook = needs_hook.then_some(complete as _);
        let started = hand_over(worker, place, (options, hook), status, || options.timing());
        if started == Header::handle(place) && options.timing() == Timing::OnlyAtOnce {
            return withdraw(worker, place);
        }
        started
    }
}

/// The request that the application supplies, or else one of the pool.
///
/// # Safety
/// A request in `options` has `REQUEST_SIZE` bytes before it.
#[inline(always)]
unsafe fn place_for(
    options: &Options,
    from_pool: impl FnOnce() -> Option<NonNull<Request>>,
) -> Option<NonNull<Header>> {
    match options.request() {
        // SAFETY: a request that the application supplies has room for a header before it.
        Some(handle) => NonNull::new(handle).map(|handle| unsafe { Header::before(handle) }),
        None => from_pool().map(NonNull::cast),
    }
}

/// Makes the `ucs_status_ptr_t` of an operation that has just been posted with this status.
///
/// # Safety
/// The header is prepared, and the worker has been locked since the post.
#[inline(always)]
unsafe fn hand_over(
    worker: &Worker,
    place: NonNull<Header>,
    (options, hook): (&Options, Option<Callback>),
    status: Status,
    timing: impl FnOnce() -> Timing,
) -> *mut c_void {
    // SAFETY: posting has initialised the rest of the header, and the lock keeps the request from
    // completing.
    unsafe {
        if status != Status::InProgress {
            options.store_results(place.as_ref().request.results());
            return finish_early(worker, place, timing());
        }
        if hook.is_some() {
            place.as_ref().request.set_callback(hook);
            place.as_ref().is_hooked.store(true, Ordering::Relaxed);
        }
        Header::handle(place)
    }
}

/// Writes all of a header but the engine's request. Returns whether the application has a callback.
///
/// # Safety
/// The place has room for a header, and nothing else uses it.
#[inline(always)]
unsafe fn prepare(
    worker: &Worker,
    place: NonNull<Header>,
    options: &Options,
    is_receive: bool,
) -> bool {
    let header = place.as_ptr();
    // SAFETY: `place` has room for a header that nothing else uses, as this function requires.
    unsafe {
        (&raw mut (*header).worker).write(worker.into());
        (&raw mut (*header).held).write(UnsafeCell::new(Held::Nothing));
        (&raw mut (*header).is_hooked).write(AtomicBool::new(false));
        (&raw mut (*header).is_released).write(Cell::new(false));
        (&raw mut (*header).is_external).write(options.request().is_some());
        (&raw mut (*header).is_receive).write(is_receive);
        let notify = options.notify();
        (&raw mut (*header).notify).write(Cell::new(notify));
        notify.is_some()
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
            worker.requests.memory.put(place.cast());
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
        let (status, has_callback) = (header.request.status(), header.notify.get().is_some());
        let has_failed_to_start = status.is_error() && status != Status::MessageTruncated;
        if has_failed_to_start {
            ffi::report(raw::error(&worker.raw, &header.request));
        }
        // In the child of a fork, no progress would come to run the callback.
        let can_wait = !has_failed_to_start || header.is_receive && !worker.raw.is_inherited();
        let is_in_turn = || !worker.is_calling_back.get() && !raw::has_upcalls(&worker.raw);
        match timing {
            // A callback that posts the next receive would otherwise recurse for each message that waits.
            Timing::InTurn if is_in_turn() => {
                worker.is_calling_back.set(true);
                complete(place.cast());
                worker.is_calling_back.set(false);
            }
            Timing::Later | Timing::InTurn if has_callback && can_wait => {
                header.is_hooked.store(true, Ordering::Relaxed);
                raw::complete_later(&worker.raw, place.cast(), complete);
            }
            Timing::Later | Timing::InCall | Timing::InTurn
                if header.is_receive || !has_failed_to_start =>
            {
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
        let place = options
            .request()
            .and_then(NonNull::new)
            .map_or(NonNull::from(&mut scratch).cast(), |handle| Header::before(handle));
        prepare(worker, place, options, is_receive(&action));
        raw::refuse(&worker.raw, action.into_message(), place.cast(), Some(status));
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
