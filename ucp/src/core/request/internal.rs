//! Requests that the engine makes for itself.

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::core::{
    Active, BounceKey, Data, EndpointKey, GroupKey, Handle, LocalRegion, PeerKey, Request, Stored,
    Task,
};

/// A flush of the worker, with the number of peers that it still waits for.
pub(crate) struct FlushGroup {
    pub request: Active,
    pub waiting: usize,
}

pub(crate) enum Purpose {
    /// Nobody waits for the request.
    Background,
    /// The request reads or writes a region for a peer, and keeps the memory alive meanwhile.
    Access(PeerKey, #[expect(dead_code, reason = "it is only held")] Arc<LocalRegion>),
    /// The request sends from this copy: a retried put, or a send that has outlasted its endpoint.
    Copy(#[expect(dead_code, reason = "it is only held")] Vec<u8>),
    /// The request fills the next piece of an endpoint's stream.
    StreamPiece(EndpointKey, Stored),
    /// The request fills a bounce buffer.
    Bounce(BounceKey, Stored),
    FlushPart(GroupKey),
}

#[repr(C)]
struct Internal {
    request: MaybeUninit<Request>,
    purpose: Purpose,
}

/// A request of the engine's own.
///
/// # Safety
/// `purpose` keeps the memory of `data` valid.
pub(crate) unsafe fn request(purpose: Purpose, data: Data, task: Task) -> Active {
    let internal =
        NonNull::from(Box::leak(Box::new(Internal { request: MaybeUninit::uninit(), purpose })));
    // SAFETY: the request is the first field, and the box lives until `finish_internal`.
    unsafe {
        let request = Active::new(internal.cast(), data, 0, task);
        internal.cast::<Request>().as_ref().intercept();
        request
    }
}

/// A request of the engine's own that has no data.
pub(crate) fn empty_request(purpose: Purpose, task: Task) -> Active {
    // SAFETY: there is no memory to keep valid.
    unsafe { request(purpose, Data::EMPTY, task) }
}

/// Frees a request of the engine's own that is complete, and returns what it was for.
///
/// # Safety
/// The request came from [`request`].
pub(crate) unsafe fn free(request: Active) -> Purpose {
    // SAFETY: `request` leaked this box, whose first field is the request.
    unsafe { Box::from_raw(request.into_raw().cast::<Internal>().as_ptr()) }.purpose
}
