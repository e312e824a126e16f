//! Remote memory access: the safe calls here, and the engine's side in the submodules.

mod initiator;
mod memory;
mod regions;
mod target;
mod widths;

use std::ptr::NonNull;

pub(crate) use initiator::Accesses;
pub use memory::{Memory, Window};
pub(crate) use regions::{Exposed, Landing, RegionCache, Regions};
use ucs::{Error, Result, Status};
use uct::{Access, Atomic, PeerId, Width};

use crate::raw::Action;
use crate::{Call, Endpoint, Mode, Outcome, Sink, Source};

/// The right to access a region of a peer, from [`Endpoint::unpack_key`].
#[derive(Debug)]
pub struct RemoteKey {
    pub(crate) inner: uct::RemoteKey,
    /// `None` if it was unpacked before a listener had answered.
    pub(crate) owner: Option<PeerId>,
}

impl RemoteKey {
    /// The length of a packed key, in bytes.
    #[doc(hidden)]
    pub const PACKED_LEN: usize = uct::RemoteKey::PACKED_LEN;

    /// The address of the region's first byte, in the peer's address space.
    #[inline]
    pub fn address(&self) -> u64 {
        self.inner.range().start
    }

    /// The length of the region, in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        (self.inner.range().end - self.address()) as usize
    }

    /// Whether the region has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A number that the keys of one region share, and no other key has.
    #[doc(hidden)]
    pub fn region_id(&self) -> u64 {
        self.inner.id()
    }

    /// What the peer allows.
    pub fn access(&self) -> Access {
        self.inner.access()
    }

    /// A direct pointer to the peer's memory at `address`, valid for as long as the key lives.
    /// There is one if the peer is on this host and [allocated](crate::Context::allocate) the
    /// region. Accesses through it are not checked, and the peer may be using the memory at the
    /// same time.
    pub fn direct_ptr(&self, address: u64) -> Result<NonNull<u8>> {
        if !self.inner.is_mapped() {
            let why = "there is no direct pointer: the peer is on another host, or did not allocate the region";
            return Err(Error::new(Status::Unreachable, why));
        }
        let pointer = self
            .inner
            .locate(address, 0, Access::None)
            .map_err(|status| explain(status, &self.inner, address, 0))?;
        NonNull::new(pointer).ok_or(Status::InvalidAddr.into())
    }
}

#[cold]
fn explain(status: Status, key: &uct::RemoteKey, address: u64, len: usize) -> Error {
    let why = match status {
        Status::OutOfRange => format!("the key covers {:#x?}", key.range()),
        Status::Rejected => format!("the key allows only {:?} access", key.access()),
        _ => "the peer has freed the region".into(),
    };
    Error::new(status, format!("cannot access {len} bytes at {address:#x}: {why}"))
}

/// What an atomic operation does to its word. [`Endpoint::compare_swap`] is the one with two
/// operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Adds the operand, wrapping around.
    Add,
    /// Stores the operand.
    Swap,
    /// Bitwise and with the operand.
    And,
    /// Bitwise or with the operand.
    Or,
    /// Bitwise exclusive or with the operand.
    Xor,
}

impl AtomicOp {
    #[inline(always)]
    fn with<W: Word>(self, operand: W) -> Atomic {
        let op = match self {
            Self::Add => uct::AtomicOp::Add,
            Self::Swap => uct::AtomicOp::Swap,
            Self::And => uct::AtomicOp::And,
            Self::Or => uct::AtomicOp::Or,
            Self::Xor => uct::AtomicOp::Xor,
        };
        Atomic::new(op, W::WIDTH, operand.into(), 0)
    }
}

/// A word that atomics work on: `u32` or `u64`.
pub trait Word: Outcome + Into<u64> + Copy {
    #[doc(hidden)]
    const WIDTH: Width;
}

impl Word for u32 {
    const WIDTH: Width = Width::U32;
}

impl Word for u64 {
    const WIDTH: Width = Width::U64;
}

/// An access outside the key's bounds or rights fails at once, with [`Status::OutOfRange`] or
/// [`Status::Rejected`]. One to a region that the peer has freed fails with
/// [`Status::InvalidAddr`]; for a put or an atomic that fetches nothing, it may be the next flush
/// that does. A failed access leaves the peer's memory untouched.
///
/// Unless the key has a [direct pointer](RemoteKey::direct_ptr), or an RDMA adapter does the
/// access, the peer's worker must progress.
impl<M: Mode> Endpoint<M> {
    /// Reads a key that the peer got from [`Memory::pack_key`]. If the peer is on this host and
    /// allocated the region, this connects and maps it.
    pub fn unpack_key(&self, bytes: &[u8]) -> Result<RemoteKey> {
        self.worker.lock().raw.unpack_key(self.key, bytes)
    }

    /// Writes a buffer to the peer's memory. It is complete when the buffer can be reused; after a
    /// [flush](Self::flush), the data has landed.
    #[inline(always)]
    pub fn put<'a, B: Source>(
        &'a self,
        buffer: B,
        address: u64,
        key: &'a RemoteKey,
    ) -> Call<'a, (), B, M> {
        Call::reading(
            &self.worker,
            Action::Put { endpoint: self.key, address, key, notify: None },
            buffer,
        )
    }

    /// Like [`put`](Self::put), and once the data has landed, the peer gets an empty message with
    /// this tag. If the put fails, it gets none.
    #[inline]
    pub fn put_notify<'a, B: Source>(
        &'a self,
        buffer: B,
        address: u64,
        key: &'a RemoteKey,
        tag: u64,
    ) -> Call<'a, (), B, M> {
        Call::reading(
            &self.worker,
            Action::Put { endpoint: self.key, address, key, notify: Some(tag) },
            buffer,
        )
    }

    /// Fills a buffer from the peer's memory.
    #[inline(always)]
    pub fn get<'a, B: Sink>(
        &'a self,
        buffer: B,
        address: u64,
        key: &'a RemoteKey,
    ) -> Call<'a, (), B, M> {
        Call::writing(&self.worker, Action::Get { endpoint: self.key, address, key }, buffer)
    }

    /// Applies an atomic operation to an aligned word of the peer's memory, and does not wait for
    /// it.
    #[inline(always)]
    pub fn atomic<'a, W: Word>(
        &'a self,
        op: AtomicOp,
        operand: W,
        address: u64,
        key: &'a RemoteKey,
    ) -> Call<'a, (), (), M> {
        self.apply(op.with(operand), false, address, key)
    }

    /// Like [`atomic`](Self::atomic), and gives the word's old value.
    #[inline(always)]
    pub fn atomic_fetch<'a, W: Word>(
        &'a self,
        op: AtomicOp,
        operand: W,
        address: u64,
        key: &'a RemoteKey,
    ) -> Call<'a, W, (), M> {
        self.apply(op.with(operand), true, address, key)
    }

    /// Stores `new` in an aligned word of the peer's memory if that holds `expected`, and gives the
    /// word's old value.
    #[inline(always)]
    pub fn compare_swap<'a, W: Word>(
        &'a self,
        expected: W,
        new: W,
        address: u64,
        key: &'a RemoteKey,
    ) -> Call<'a, W, (), M> {
        self.apply(
            Atomic::new(uct::AtomicOp::CompareSwap, W::WIDTH, new.into(), expected.into()),
            true,
            address,
            key,
        )
    }

    #[inline(always)]
    fn apply<'a, T: Outcome>(
        &'a self,
        atomic: Atomic,
        fetch: bool,
        address: u64,
        key: &'a RemoteKey,
    ) -> Call<'a, T, (), M> {
        Call::bare(&self.worker, Action::Atomic { endpoint: self.key, address, key, atomic, fetch })
    }
}
