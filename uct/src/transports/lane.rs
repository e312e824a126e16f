//! The sending side of any transport, as one type.

use std::fmt;

use ucs::{Result, Status};

use crate::contract::Sealed;
use crate::mlx5::{Direct, Dynamic};
use crate::verbs::Portable;
use crate::verbs::queues::Backend;
use crate::{
    Atomic, Capabilities, ControlWords, Endpoint, Exposure, Pace, Posted, RemoteKey, Rest, Slot,
    Ticket, cma, loopback, rc, shm, tcp,
};

/// Every peer pays for the size of the largest variant. With an explicit tag, the test for shm
/// takes one comparison.
#[repr(u8)]
pub(super) enum AnyLane {
    Shm(shm::Endpoint),
    Tcp(Box<tcp::Endpoint>),
    Cma(cma::Endpoint),
    Loopback(loopback::Endpoint),
    RcVerbs(rc::Endpoint<Portable>),
    RcMlx5(rc::Endpoint<Direct>),
    DcMlx5(rc::Endpoint<Dynamic>),
}

/// One transport's path to one peer. Its operations are those of [`Endpoint`].
pub struct Lane(pub(super) AnyLane);

impl Sealed for Lane {}
impl Sealed for shm::Endpoint {}
impl Sealed for tcp::Endpoint {}
impl Sealed for cma::Endpoint {}
impl Sealed for loopback::Endpoint {}
impl<B: Backend> Sealed for rc::Endpoint<B> {}

macro_rules! dispatch {
    ($kind:expr, $name:ident => $call:expr) => {
        match $kind {
            AnyLane::Shm($name) => $call,
            AnyLane::Tcp($name) => $call,
            AnyLane::Cma($name) => $call,
            AnyLane::Loopback($name) => $call,
            AnyLane::RcVerbs($name) => $call,
            AnyLane::RcMlx5($name) => $call,
            AnyLane::DcMlx5($name) => $call,
        }
    };
}

impl Lane {
    /// Sends like [`Endpoint::send`] if that takes only a few stores, and otherwise does nothing
    /// and returns false. A caller that tries this first keeps its own fast path free of calls.
    #[inline(always)]
    #[doc(hidden)]
    pub fn send_inline(&mut self, id: u8, len: usize, pack: impl FnOnce(&mut Slot<'_>)) -> bool {
        match &mut self.0 {
            AnyLane::Shm(endpoint) => endpoint.send_inline(id, len, pack),
            AnyLane::RcMlx5(endpoint) => endpoint.send_inline(id, len, pack),
            AnyLane::DcMlx5(endpoint) => endpoint.send_inline(id, len, pack),
            _ => false,
        }
    }

    /// Whether [`send_inline`](Self::send_inline) makes no function call on this lane.
    #[inline(always)]
    #[doc(hidden)]
    pub fn is_light(&self) -> bool {
        matches!(self.0, AnyLane::Shm(_))
    }

    /// Whether [`send_express`](Self::send_express) makes no function call on this lane, and so
    /// needs few registers.
    #[inline(always)]
    #[doc(hidden)]
    pub fn is_straight(&self) -> bool {
        matches!(self.0, AnyLane::RcMlx5(_))
    }

    /// The longest message of [`send_express`](Self::send_express).
    #[doc(hidden)]
    pub const MAX_EXPRESS: usize = 24;

    /// A short send: the usual case of [`send_inline`](Self::send_inline) on a lane that is not
    /// [light](Self::is_light), without the function call. It may refuse a message that
    /// `send_inline` would accept.
    ///
    /// # Safety
    /// `len` is at most [`MAX_EXPRESS`](Self::MAX_EXPRESS). This call is not nested in another call
    /// on the worker or one of its lanes, and `pack` makes no such call.
    #[inline(always)]
    #[doc(hidden)]
    pub unsafe fn send_express(
        &mut self,
        id: u8,
        len: usize,
        pack: impl FnOnce(&mut Slot<'_>),
    ) -> bool {
        // SAFETY: `len` is at most `MAX_EXPRESS`, and neither this call nor `pack` re-enters the
        // worker or its lanes, as this function requires.
        unsafe {
            match &mut self.0 {
                AnyLane::RcMlx5(endpoint) => endpoint.send_express(id, len, pack),
                AnyLane::DcMlx5(endpoint) => endpoint.send_express(id, len, pack),
                _ => false,
            }
        }
    }
}

impl Endpoint for Lane {
    #[inline]
    fn capabilities(&self) -> &Capabilities {
        dispatch!(&self.0, lane => lane.capabilities())
    }

    #[inline(always)]
    fn send(
        &mut self,
        id: u8,
        capacity: usize,
        pace: Pace,
        pack: impl FnOnce(&mut Slot<'_>),
    ) -> Result<Posted, Status> {
        dispatch!(&mut self.0, lane => lane.send(id, capacity, pace, pack))
    }

    unsafe fn send_zero_copy(
        &mut self,
        id: u8,
        header: &[u8],
        payload: *const [u8],
    ) -> Result<Posted, Status> {
        // SAFETY: `payload` stays readable until completion or the end of the connection, as this
        // method requires.
        unsafe { dispatch!(&mut self.0, lane => lane.send_zero_copy(id, header, payload)) }
    }

    #[inline]
    unsafe fn put(
        &mut self,
        source: *const [u8],
        target: u64,
        key: Option<&RemoteKey>,
    ) -> Result<Posted, Status> {
        // SAFETY: `source` stays readable until completion, and the target is mapped or exposed for
        // writing, as this method requires.
        unsafe { dispatch!(&mut self.0, lane => lane.put(source, target, key)) }
    }

    #[inline]
    unsafe fn get(
        &mut self,
        target: *mut [u8],
        source: u64,
        key: Option<&RemoteKey>,
    ) -> Result<Posted, Status> {
        // SAFETY: `target` stays writable and unreferenced until completion, and the source is
        // mapped or exposed for reading, as this method requires.
        unsafe { dispatch!(&mut self.0, lane => lane.get(target, source, key)) }
    }

    #[inline]
    unsafe fn atomic(
        &mut self,
        atomic: Atomic,
        target: u64,
        key: &RemoteKey,
        result: *mut u64,
    ) -> Result<Posted, Status> {
        // SAFETY: `result` is aligned and stays writable until completion, and the target is mapped
        // or exposed for writing, as this method requires.
        unsafe { dispatch!(&mut self.0, lane => lane.atomic(atomic, target, key, result)) }
    }

    fn attach(&mut self, key: &mut RemoteKey) -> Result<()> {
        dispatch!(&mut self.0, lane => lane.attach(key))
    }

    #[doc(hidden)]
    unsafe fn expose(&mut self, memory: *const [u8]) -> Result<Exposure, Status> {
        // SAFETY: `memory` stays readable for as long as the result lives, as this method requires.
        unsafe { dispatch!(&mut self.0, lane => lane.expose(memory)) }
    }

    #[doc(hidden)]
    fn surcharge(&self, memory: *const [u8], is_exposed: bool) -> Option<crate::Costs> {
        dispatch!(&self.0, lane => lane.surcharge(memory, is_exposed))
    }

    #[doc(hidden)]
    fn revoke(&mut self, count: u64) {
        dispatch!(&mut self.0, lane => lane.revoke(count))
    }

    #[doc(hidden)]
    fn revocations(&self) -> Option<u64> {
        dispatch!(&self.0, lane => lane.revocations())
    }

    #[inline(always)]
    #[doc(hidden)]
    fn anticipate_reply(&self) {
        dispatch!(&self.0, lane => lane.anticipate_reply())
    }

    #[inline]
    fn fence(&mut self) {
        dispatch!(&mut self.0, lane => lane.fence())
    }

    fn flush(&mut self) -> Posted {
        dispatch!(&mut self.0, lane => lane.flush())
    }

    #[inline]
    fn is_complete(&mut self, ticket: Ticket) -> bool {
        dispatch!(&mut self.0, lane => lane.is_complete(ticket))
    }

    fn outcome(&mut self, ticket: Ticket) -> Result<(), Status> {
        dispatch!(&mut self.0, lane => lane.outcome(ticket))
    }

    #[doc(hidden)]
    fn detach(&mut self) {
        dispatch!(&mut self.0, lane => lane.detach())
    }

    fn arm(&mut self) -> Rest {
        dispatch!(&mut self.0, lane => lane.arm())
    }

    #[doc(hidden)]
    fn trim(&mut self) {
        dispatch!(&mut self.0, lane => lane.trim())
    }

    #[inline]
    #[doc(hidden)]
    fn control_words(&self) -> Option<ControlWords<'_>> {
        dispatch!(&self.0, lane => lane.control_words())
    }

    #[doc(hidden)]
    fn is_alive(&self) -> bool {
        dispatch!(&self.0, lane => lane.is_alive())
    }

    #[doc(hidden)]
    fn replayed(&mut self) -> u64 {
        dispatch!(&mut self.0, lane => lane.replayed())
    }
}

impl fmt::Debug for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lane({})", self.capabilities().transport)
    }
}
