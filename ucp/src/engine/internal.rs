//! Requests that the engine makes for itself, and what it does when they complete.

use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::sync::Arc;

use ucs::Status;

use super::{Core, DepositKey, EndpointKey, GroupKey, PeerKey, State, Stored};
use crate::request::{Active, Data, Handle, Request, Task};
use crate::rma::Exposed;

/// A flush of the worker, with the number of peers that it still waits for.
pub(crate) struct FlushGroup {
    pub request: Active,
    pub waiting: usize,
}

pub(crate) enum Purpose {
    /// Nobody waits for the request.
    Background,
    /// The request reads or writes a region for a peer, and keeps the memory alive meanwhile.
    Access(PeerKey, #[expect(dead_code, reason = "it is only held")] Arc<Exposed>),
    /// The request sends from this copy: a retried put, or a send that has outlasted its endpoint.
    Copy(#[expect(dead_code, reason = "it is only held")] Vec<u8>),
    /// The request fills the next piece of an endpoint's stream.
    StreamPiece(EndpointKey, Stored),
    /// The request fills the message of a deposit.
    Deposit(DepositKey, Stored),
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
    let request = unsafe { Active::new(internal.cast(), data, 0, task) };
    request.mark_internal();
    request
}

/// A request of the engine's own that has no data.
pub(crate) fn empty_request(purpose: Purpose, task: Task) -> Active {
    // SAFETY: there is no memory to keep valid.
    unsafe { request(purpose, Data::EMPTY, task) }
}

impl State {
    /// Returns the message that an internal request filled, or discards it if the request failed.
    fn keep_if_filled(&mut self, mut message: Stored, outcome: Status) -> Option<Stored> {
        if outcome.is_error() {
            self.discard(message);
            return None;
        }
        // SAFETY: the request had all of the payload as its data, and has succeeded.
        unsafe { message.assume_filled() };
        Some(message)
    }
}

impl Core {
    pub fn finish_internal(&mut self, request: Active) {
        if !self.state.dropped_receives.is_empty()
            && let Some(dropped) = self.state.dropped_receives.remove(&request.address())
        {
            return self.state.finish_dropped_receive(request, dropped);
        }
        let (outcome, cause) = (request.outcome, request.cause);
        // SAFETY: apart from dropped receives, only `request` makes requests that end up here.
        let Internal { purpose, .. } =
            *unsafe { Box::from_raw(request.into_raw().cast::<Internal>().as_ptr()) };
        match purpose {
            Purpose::Background | Purpose::Copy(_) => {}
            Purpose::Access(peer, _) => {
                if let Some(peer) = self.peers.get_mut(peer) {
                    peer.held -= 1;
                }
            }
            Purpose::Deposit(key, whole) => {
                let whole = self.state.keep_if_filled(whole, outcome);
                self.state.settle_deposit(key, (whole, (outcome, cause)));
                self.state.resume_waiting_streams();
            }
            Purpose::StreamPiece(endpoint, piece) => {
                let piece = self.state.keep_if_filled(piece, outcome);
                self.finish_stream_piece(endpoint, piece)
            }
            Purpose::FlushPart(key) => {
                let Some(group) = self.state.flush_groups.get_mut(key) else { return };
                if outcome.is_error() {
                    (group.request.outcome, group.request.cause) = (outcome, cause);
                }
                group.waiting -= 1;
                if group.waiting == 0
                    && let Some(group) = self.state.flush_groups.remove(key)
                {
                    self.state.failures.note_completion(&group.request);
                    self.state.complete(group.request);
                }
            }
        }
    }
}
