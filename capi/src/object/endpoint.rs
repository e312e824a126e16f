//! The worker and the key that a `ucp_ep_h` stands for.

use ucp::raw::EndpointKey;
use ucs::{Error, Result, Status};

use super::handles::EndpointData;
use super::worker::Worker;
use crate::abi::*;
use crate::ffi::Object;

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
