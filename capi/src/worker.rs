//! Workers and their addresses.
//!
//! A multi-threaded worker has a lock that each call takes, and callbacks run under it. In the other
//! modes the application keeps one thread at a time inside, so there is none.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::ffi::c_uint;
use std::mem::MaybeUninit;
use std::sync::Arc;

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use ucp::{Address, raw};
use ucs::{Result, Status};

use crate::abi::ucp_worker_attr_field::*;
use crate::abi::ucp_worker_params_field::*;
use crate::abi::ucs_thread_mode::*;
use crate::abi::*;
use crate::am::Inbox;
use crate::context::ucp_context;
use crate::endpoint::Endpoints;
use crate::ffi::{self, Name, live, place, present, status_of};
use crate::listener::ucp_listener_destroy;
use crate::request::Pool;

/// MPICH copies this much of any address.
const ADDRESS_ROOM: usize = 4096;
const DEBUG_TEXT_ROOM: usize = 512;

/// The bytes of a worker's address.
pub struct ucp_address;

/// A worker.
pub struct ucp_worker {
    pub(crate) raw: raw::Worker,
    lock: Option<ReentrantMutex<()>>,
    pub(crate) requests: Pool,
    pub(crate) endpoints: Endpoints,
    pub(crate) listeners: RefCell<HashSet<ucp_listener_h>>,
    pub(crate) inbox: Inbox,
    /// The worker is being destroyed, so the application's callbacks no longer run.
    pub(crate) is_ending: Cell<bool>,
    /// The worker's events go to the application's epoll descriptor.
    pub(crate) has_event_fd: bool,
    pub(crate) client_id: u64,
    mode: ucs_thread_mode,
    name: Name,
    pub(crate) context: Arc<ucp_context>,
}

impl ucp_worker {
    #[inline(always)]
    pub(crate) fn needs_lock(&self) -> bool {
        self.lock.is_some()
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Option<ReentrantMutexGuard<'_, ()>> {
        self.lock.as_ref().map(ReentrantMutex::lock)
    }

    fn address(&self, flags: u32) -> Result<(*mut ucp_address_t, usize)> {
        let _lock = self.lock();
        let mut address = self.raw.address()?;
        if has!(flags, ucp_worker_address_flags::UCP_WORKER_ADDRESS_FLAG_NET_ONLY) {
            address = address.network_only();
        }
        Ok((ffi::malloced(address.as_bytes(), ADDRESS_ROOM)?.cast(), address.as_bytes().len()))
    }
}

/// # Safety
/// The pointer is null, or that of a whole address, which need not be rucx's.
pub(crate) unsafe fn read_address(address: *const ucp_address_t) -> Result<Address> {
    present(address, "worker address")?;
    // SAFETY: every address is longer than the prefix, and one of ours says how long.
    unsafe {
        let len = Address::len_from_prefix(address.cast::<[u8; Address::PREFIX_LEN]>().read())?;
        Address::from_bytes(std::slice::from_raw_parts(address.cast(), len))
    }
}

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
        let (context, result) = (ucp_context::share(context)?, place(worker_p)?);
        present(params, "worker's parameter block")?;
        let mode = given!(params.thread_mode if UCP_WORKER_PARAM_FIELD_THREAD_MODE)
            .map_or(0, |mode| ffi::number(mode));
        let modes = [UCS_THREAD_MODE_SINGLE, UCS_THREAD_MODE_SERIALIZED, UCS_THREAD_MODE_MULTI];
        let mode = *modes
            .get(mode as usize)
            .ok_or_else(|| ffi::invalid(format!("there is no thread mode {mode}")))?;
        let inbox = Inbox::new(
            given!(params.am_alignment if UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT).unwrap_or(1),
        )?;
        let raw = raw::Worker::for_api(&context.inner, context.has_wakeup, raw::Api::C)?;
        raw.on_unhandled_failure(|error| ucs::error!("{error}"));
        let event_fd = given!(params.event_fd if UCP_WORKER_PARAM_FIELD_EVENT_FD)
            .filter(|_| context.has_wakeup);
        if let Some(event_fd) = event_fd {
            let events = given!(params.events if UCP_WORKER_PARAM_FIELD_EVENTS).unwrap_or(0);
            let user_data =
                given!(params.user_data if UCP_WORKER_PARAM_FIELD_USER_DATA).unwrap_or_default();
            crate::sleep::join_event_set(&raw, event_fd, events, user_data)?;
        }
        let worker = Box::into_raw(Box::new(ucp_worker {
            raw,
            lock: matches!(mode, UCS_THREAD_MODE_MULTI).then(ReentrantMutex::default),
            requests: Pool::new(context.area),
            endpoints: Endpoints::default(),
            listeners: RefCell::default(),
            inbox,
            is_ending: Cell::new(false),
            has_event_fd: event_fd.is_some(),
            client_id: given!(params.client_id if UCP_WORKER_PARAM_FIELD_CLIENT_ID).unwrap_or(0),
            mode,
            name: Name::new(given!(params.name if UCP_WORKER_PARAM_FIELD_NAME)),
            context,
        }));
        (*worker).raw.guard_against_forks();
        (*worker).raw.on_trim(move || (*worker).free_departed_endpoints());
        result.write(worker);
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
        let Some(ending) = worker.as_ref() else { return };
        ending.is_ending.set(true);
        ending.listeners.take().into_iter().for_each(|listener| ucp_listener_destroy(listener));
        ending.raw.shut_down();
        drop(Box::from_raw(worker));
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
        let worker = live(worker, "worker")?;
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
    let Some(worker) = (unsafe { worker.as_ref() }) else { return };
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
            unsafe { (live(worker, "worker")?, place(address_p)?, place(address_length_p)?) };
        worker.address(0).map(|result| {
            (*address, *len) = (MaybeUninit::new(result.0), MaybeUninit::new(result.1))
        })
    })
}

/// Frees the bytes of an address. The worker stays reachable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_release_address(
    worker: ucp_worker_h,
    address: *mut ucp_address_t,
) {
    let _ = worker;
    // SAFETY: `address` is null, or `ucp_worker::address` allocated it with `calloc`.
    unsafe { libc::free(address.cast()) }
}

/// Says which worker an address names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_worker_address_query(
    address: *mut ucp_address_t,
    attr: *mut ucp_worker_address_attr_t,
) -> Status {
    use ucp_worker_address_attr_field::*;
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
    // SAFETY: `worker` is null or live.
    let Some(worker) = (unsafe { worker.as_ref() }) else { return 0 };
    if worker.needs_lock() { progress_locked(worker) } else { worker.raw.progress() as c_uint }
}

#[inline(never)]
extern "C" fn progress_locked(worker: &ucp_worker) -> c_uint {
    let _lock = worker.lock();
    worker.raw.progress() as c_uint
}
