//! Workers and their addresses.

use std::cell::{Cell, RefCell};
use std::ffi::c_uint;
use std::mem::MaybeUninit;

use ucp::raw::{self, Lock};
use ucs::Status;

use crate::abi::*;
use crate::ffi::{self, Name, Object, place, present, status_of};
use crate::listener::ucp_listener_destroy;
use crate::object::context::Context;
use crate::object::device;
use crate::object::handles::Handles;
use crate::object::inbox::Inbox;
use crate::object::pool::Pool;
use crate::object::worker::{Worker, read_address};

const DEBUG_TEXT_ROOM: usize = 512;

/// Makes a worker.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_create(
    context: ucp_context_h,
    params: *const ucp_worker_params_t,
    worker_p: *mut ucp_worker_h,
) -> Status {
    // SAFETY: `context` is null or live, `params` is null or has the fields that its mask names,
    // and `worker_p` is null or writable. The worker owns the closure that points to it.
    status_of(|| unsafe {
        let (context, result) = (Context::share(context)?, place(worker_p)?);
        present(params, "worker's parameter block")?;
        device::notice();
        let mode = given!(params.thread_mode if UCP_WORKER_PARAM_FIELD_THREAD_MODE)
            .map_or(0, |mode| ffi::number(mode));
        let modes = [UCS_THREAD_MODE_SINGLE, UCS_THREAD_MODE_SERIALIZED, UCS_THREAD_MODE_MULTI];
        let mode = *modes
            .get(mode as usize)
            .ok_or_else(|| ffi::invalid(format!("there is no thread mode {mode}")))?;
        let inbox = Inbox::new(
            given!(params.am_alignment if UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT).unwrap_or(1),
        )?;
        let raw = context.inner.raw_worker(context.has_wakeup)?;
        raw.on_unhandled_failure(|error| ucs::error!("{error}"));
        let event_fd = given!(params.event_fd if UCP_WORKER_PARAM_FIELD_EVENT_FD)
            .filter(|_| context.has_wakeup);
        if let Some(event_fd) = event_fd {
            let events = given!(params.events if UCP_WORKER_PARAM_FIELD_EVENTS).unwrap_or(0);
            let user_data =
                given!(params.user_data if UCP_WORKER_PARAM_FIELD_USER_DATA).unwrap_or_default();
            crate::sleep::join_event_set(&raw, event_fd, events, user_data)?;
        }
        let worker = Box::into_raw(Box::new(Worker {
            raw,
            lock: matches!(mode, UCS_THREAD_MODE_MULTI).then(Lock::default),
            requests: Pool::new(context.area),
            endpoints: RefCell::default(),
            handles: Handles::default(),
            listeners: RefCell::default(),
            inbox,
            is_ending: Cell::new(false),
            is_calling_back: Cell::new(false),
            has_event_fd: event_fd.is_some(),
            client_id: given!(params.client_id if UCP_WORKER_PARAM_FIELD_CLIENT_ID).unwrap_or(0),
            mode,
            name: Name::new(given!(params.name if UCP_WORKER_PARAM_FIELD_NAME)),
            context,
        }));
        (*worker).raw.pin();
        (*worker).raw.on_trim(move || (*worker).free_departed_endpoints());
        result.write(worker.cast());
        Ok(())
    })
}

/// Frees a worker, with its endpoints, listeners and requests. What is under way is cancelled, and no
/// callback runs. It must not be called from a callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_destroy(worker: ucp_worker_h) {
    // SAFETY: `worker` is null or the box that `ucp_worker_create` made. Nothing refers to the box
    // once the engine is shut down.
    unsafe {
        let Some(ending) = Worker::get(worker) else { return };
        ending.is_ending.set(true);
        ending.listeners.take().into_iter().for_each(|listener| ucp_listener_destroy(listener));
        raw::shut_down(&ending.raw);
        drop(Worker::take(worker));
    }
}

/// Says what a worker is. Once its address has been asked for, peers can connect, whether or not it
/// progresses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_query(
    worker: ucp_worker_h,
    attr: *mut ucp_worker_attr_t,
) -> Status {
    // SAFETY: `worker` is null or live, and `attr` is null or has the fields that its mask names.
    status_of(|| unsafe {
        let worker = Worker::of(worker)?;
        present(attr, "query")?;
        if has!((*attr).field_mask, UCP_WORKER_ATTR_FIELD_ADDRESS) {
            let flags = given!(attr.address_flags if UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS);
            ((*attr).address, (*attr).address_length) = worker.address(flags.unwrap_or(0))?;
        }
        answer!(attr.thread_mode if UCP_WORKER_ATTR_FIELD_THREAD_MODE => MaybeUninit::new(worker.mode));
        answer!(attr.max_am_header if UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER => ucp::MAX_AM_HEADER);
        answer!(attr.name if UCP_WORKER_ATTR_FIELD_NAME => worker.name.or_address(worker));
        answer!(attr.max_debug_string if UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING => DEBUG_TEXT_ROOM);
        Ok(())
    })
}

/// Prints a worker's identity, the length of its address, and its transports.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_print_info(worker: ucp_worker_h, stream: *mut libc::FILE) {
    // SAFETY: `worker` is null or live.
    let Some(worker) = (unsafe { Worker::get(worker) }) else { return };
    let _lock = worker.lock();
    let address = worker.raw.address().map_or_else(
        |error| error.to_string(),
        |address| format!("{} bytes", address.as_bytes().len()),
    );
    let text = format!("\nUCP {:?}\naddress: {address}\n{}", worker.raw, worker.context.describe());
    // SAFETY: `stream` is null or open.
    unsafe { ffi::print_comment(stream, text) }
}

/// The older way to get the address of `ucp_worker_query`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_get_address(
    worker: ucp_worker_h,
    address_p: *mut *mut ucp_address_t,
    address_length_p: *mut usize,
) -> Status {
    status_of(|| {
        // SAFETY: `worker` is null or live, and both result pointers are null or writable.
        let (worker, address, len) =
            unsafe { (Worker::of(worker)?, place(address_p)?, place(address_length_p)?) };
        worker.address(0).map(|(bytes, size)| _ = (address.write(bytes), len.write(size)))
    })
}

/// Frees the bytes of an address. The worker stays reachable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_release_address(
    worker: ucp_worker_h,
    address: *mut ucp_address_t,
) {
    let _ = worker;
    // SAFETY: `address` is null, or `Worker::address` allocated it with `calloc`.
    unsafe { libc::free(address.cast()) }
}

/// Says which worker an address names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_address_query(
    address: *mut ucp_address_t,
    attr: *mut ucp_worker_address_attr_t,
) -> Status {
    // SAFETY: `address` is null or a whole worker address, and `attr` is null or has the fields
    // that its mask names.
    status_of(|| unsafe {
        let address = read_address(address)?;
        present(attr, "query")?;
        answer!(attr.worker_uid if UCP_WORKER_ADDRESS_ATTR_FIELD_UID => address.id().get());
        Ok(())
    })
}

/// Moves communication on, runs callbacks, and returns the number of events. It never waits.
#[unsafe(no_mangle)]
#[inline(never)]
pub unsafe extern "C" fn ucp_worker_progress(worker: ucp_worker_h) -> c_uint {
    /// Each instance is a separate function, so neither pays for the other's stack frame.
    #[inline(never)]
    extern "C" fn progress<const HAS_LOCK: bool>(worker: &Worker) -> c_uint {
        // SAFETY: the match below chooses the instance that suits the worker.
        let _lock = unsafe { worker.lock_if::<HAS_LOCK>() };
        raw::progress(&worker.raw) as c_uint
    }

    // SAFETY: `worker` is null or live.
    match unsafe { Worker::get(worker) } {
        Some(worker) if worker.lock.is_some() => progress::<true>(worker),
        Some(worker) => progress::<false>(worker),
        None => 0,
    }
}
