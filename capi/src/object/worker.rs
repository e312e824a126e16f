//! The object behind a `ucp_worker_h`, and its endpoints.
//!
//! A multi-threaded worker has a lock that each call takes, and callbacks run under it. In the
//! other modes the application keeps one thread at a time inside, so there is none.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::sync::Arc;

use slotmap::SecondaryMap;
use ucp::Address;
use ucp::raw::{self, EndpointKey, Lock, LockGuard};
use ucs::{Error, Result, Status};

use super::context::Context;
use super::handles::{EndpointData, Handles};
use super::inbox::Inbox;
use super::pool::Pool;
use crate::abi::*;
use crate::ffi::{self, Name, Object, present};

/// MPICH copies this much of any address.
const ADDRESS_ROOM: usize = 4096;

/// A worker.
pub(crate) struct Worker {
    pub(crate) raw: raw::Worker,
    pub(crate) lock: Option<Lock>,
    pub(crate) requests: Pool,
    /// The endpoints that C has been given and has not closed. Each holds one of the engine's handles.
    pub(crate) endpoints: RefCell<SecondaryMap<EndpointKey, ucp_ep_h>>,
    pub(crate) handles: Handles,
    pub(crate) listeners: RefCell<HashSet<ucp_listener_h>>,
    pub(crate) inbox: Inbox,
    /// The worker is being destroyed, so the application's callbacks no longer run.
    pub(crate) is_ending: Cell<bool>,
    /// The callback of an `nbx` receive is running inside that call.
    pub(crate) is_calling_back: Cell<bool>,
    /// The worker's events go to the application's epoll descriptor.
    pub(crate) has_event_fd: bool,
    pub(crate) client_id: u64,
    pub(crate) mode: ucs_thread_mode_t,
    pub(crate) name: Name,
    pub(crate) context: Arc<Context>,
}

object!(Worker, ucp_worker, "worker");

impl Worker {
    /// Runs `body` under the lock, if there is one. Unlike [`lock`](Self::lock), it compiles `body`
    /// once for each case, so a worker without a lock pays only for one branch.
    #[inline(always)]
    pub(crate) fn locked<R>(&self, body: impl FnOnce(&Self) -> R) -> R {
        /// As `extern "C"` this cannot unwind, so its caller needs no stack frame for it.
        #[inline(never)]
        extern "C" fn with_lock<R, F: FnOnce(&Worker) -> R>(worker: &Worker, body: F) -> R {
            // SAFETY: this is called only for a worker that has a lock.
            let _lock = unsafe { worker.lock_if::<true>() };
            body(worker)
        }

        match self.lock {
            // The new closure is stored in memory only on this branch.
            Some(_) => with_lock(
                self,
                #[inline(always)]
                move |worker| body(worker),
            ),
            None => body(self),
        }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Option<LockGuard<'_>> {
        self.lock.as_ref().map(Lock::lock)
    }

    /// Like [`lock`](Self::lock), without the test.
    ///
    /// # Safety
    /// `HAS_LOCK` says whether the worker has a lock.
    #[inline(always)]
    pub(crate) unsafe fn lock_if<const HAS_LOCK: bool>(&self) -> Option<LockGuard<'_>> {
        // SAFETY: the worker then has a lock, as this function requires.
        HAS_LOCK.then(|| unsafe { self.lock.as_ref().unwrap_unchecked() }.lock())
    }

    pub(crate) fn address(&self, flags: u32) -> Result<(*mut ucp_address_t, usize)> {
        let _lock = self.lock();
        let mut address = self.raw.address()?;
        if has!(flags, UCP_WORKER_ADDRESS_FLAG_NET_ONLY) {
            address = address.network_only();
        }
        Ok((ffi::malloced(address.as_bytes(), ADDRESS_ROOM)?.cast(), address.as_bytes().len()))
    }

    pub(crate) fn handle_of(&self, key: EndpointKey) -> Option<ucp_ep_h> {
        self.endpoints.borrow().get(key).copied()
    }

    /// The `ucp_ep_h` of an endpoint. Takes over the caller's reference to the engine's endpoint.
    pub(crate) fn adopt_endpoint(&self, key: EndpointKey) -> Result<ucp_ep_h> {
        if let Some(known) = self.handle_of(key) {
            raw::release_endpoint(&self.raw, key);
            return Ok(known);
        }
        let made = self.handles.make(std::ptr::from_ref(self).cast_mut().cast(), key);
        match made {
            Ok(handle) => _ = self.endpoints.borrow_mut().insert(key, handle),
            Err(_) => raw::release_endpoint(&self.raw, key),
        }
        made
    }

    /// The `ucp_ep_h` of a message's reply endpoint, which is created if C has none yet.
    #[inline]
    pub(crate) fn named_endpoint(&self, key: EndpointKey) -> Result<ucp_ep_h> {
        if let Some(known) = self.handle_of(key) {
            return Ok(known);
        }
        raw::retain_endpoint(&self.raw, key);
        self.adopt_endpoint(key)
    }

    /// Frees the reply endpoints whose peers have gone. Applications do not close those.
    pub(crate) fn free_departed_endpoints(&self) {
        for key in raw::take_departed(&self.raw) {
            let handle = self.endpoints.borrow_mut().remove(key);
            if let Some(handle) = handle {
                raw::release_endpoint(&self.raw, key);
                // SAFETY: the handle is this worker's, and has just left the table.
                unsafe { self.handles.free(handle) };
            }
        }
    }
}

/// An endpoint's worker and key, copied out of its handle, since a callback may close the endpoint
/// during the call. The worker outlives the call.
#[derive(Clone, Copy)]
pub(crate) struct Endpoint<'a> {
    pub worker: &'a Worker,
    pub key: EndpointKey,
}

impl Endpoint<'_> {
    /// # Safety
    /// The handle is null, or came from a worker that is live for as long as the result is used.
    #[inline(always)]
    pub unsafe fn of(handle: ucp_ep_h) -> Result<Self> {
        // SAFETY: a handle stays readable for as long as its worker is live.
        let endpoint = unsafe { EndpointData::of(handle) }?;
        // SAFETY: the worker is live, as this function requires.
        match unsafe { Worker::get(endpoint.worker()) } {
            Some(worker) => Ok(Self { worker, key: endpoint.key() }),
            None => Err(gone()),
        }
    }
}

#[cold]
fn gone() -> Error {
    Error::new(Status::ConnectionReset, "the endpoint is closed, or has gone with its peer")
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
