//! A range of this process's memory that peers may access.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::RwLock;
use std::sync::atomic::Ordering;

use ucs::fork::Origin;
use ucs::rcache::Owned;
use ucs::{Result, Status};
use zerocopy::IntoBytes;

use super::file::Placed;
use super::key::Packed;
use super::label::Label;
use super::{
    Access, Arena, AtomicGuess, Mapping, MemoryDomain, MemoryType, PAGE_ALIGN, Registered, Rkeys,
    write_gate,
};
use crate::api::{self, Atomic, Width};

/// Memory that peers may access with its key, until it is dropped.
// The debug output leaves out the id and the rkeys, which are credentials.
#[derive(derive_more::Debug)]
#[debug("Region {{ memory: {memory:?}, access: {access:?}, .. }}")]
pub struct Region {
    id: u64,
    memory: *mut [u8],
    memory_type: MemoryType,
    access: Access,
    /// The mapping and its offset in the arena.
    allocation: Option<(Mapping, u64)>,
    /// The arena's descriptor, or zero if its number is too high for a key.
    arena_descriptor: u16,
    /// Lets an allocation stay registered with adapters.
    owned: Option<Owned>,
    /// The memory, if the application chose its address.
    placed: Option<Placed>,
    keys: Rkeys,
    /// The registration with the adapters. `None` once it is revoked.
    registered: RwLock<Option<Registered>>,
    origin: Origin,
}

// SAFETY: its raw pointers are only handed out or unmapped, which any thread may do.
unsafe impl Send for Region {}
// SAFETY: through a shared reference, only atomics and what is behind the lock change.
unsafe impl Sync for Region {}

impl Region {
    pub(crate) fn allocate(arena: &Arena, len: usize, access: Access) -> Result<Self> {
        let (mapping, offset) =
            arena.extend(len.checked_add(PAGE_ALIGN).ok_or(Status::NoMemory)?)?;
        let start = mapping.start().wrapping_add(PAGE_ALIGN);
        let mut region = Self::register(std::ptr::slice_from_raw_parts_mut(start, len), access)?;
        let label = Label::of(&mapping);
        label.describe(region.memory, access);
        label.id.store(region.id, Ordering::Release);
        let first = mapping.start().addr();
        region.owned = Some(Owned::new(first..first + mapping.len()));
        region.allocation = Some((mapping, offset));
        region.arena_descriptor =
            arena.file().and_then(|file| file.as_raw_fd().try_into().ok()).unwrap_or(0);
        Ok(region)
    }

    /// Allocates at the caller's addresses: from the arena, or else privately.
    ///
    /// # Safety
    /// As for [`Placed::new`].
    pub(crate) unsafe fn allocate_at(
        arena: Option<&Arena>,
        memory: *mut [u8],
        access: Access,
    ) -> Result<Self> {
        let mut region = match arena {
            Some(arena) => Self::allocate(arena, memory.len(), access)?,
            None => Self::register(memory, access)?,
        };
        let file = arena.and_then(Arena::file);
        let source = file.as_ref().zip(region.allocation.as_ref());
        let source = source.map(|(file, (_, offset))| (file.as_fd(), offset + PAGE_ALIGN as u64));
        // SAFETY: nothing uses the addresses of `memory`, up to the end of their last page, as this
        // function requires.
        let placed = unsafe { Placed::new(memory, source) }?;
        // Nobody has the key yet, so the label may still change.
        if let Some((mapping, _)) = &region.allocation {
            Label::of(mapping).address.store(memory.addr() as u64, Ordering::Release);
        }
        (region.memory, region.placed) = (placed.memory(), Some(placed));
        Ok(region)
    }

    pub(crate) fn register(memory: *mut [u8], access: Access) -> Result<Self> {
        let start = memory.cast::<u8>().expose_provenance();
        start.checked_add(memory.len()).ok_or(Status::InvalidAddr)?;
        let (memory_type, allocation, owned, placed, keys, registered, origin) = Default::default();
        let id = Label::claim(api::random()?);
        Ok(Self {
            id,
            memory,
            memory_type,
            access,
            allocation,
            arena_descriptor: 0,
            owned,
            placed,
            keys,
            registered,
            origin,
        })
    }

    pub(crate) fn in_memory(mut self, memory_type: MemoryType) -> Self {
        self.memory_type = memory_type;
        self
    }

    /// Registers the region with a memory domain, so that peers can reach it by RDMA.
    pub(crate) fn with_domain(self, domain: &dyn MemoryDomain, guess: AtomicGuess) -> Self {
        // SAFETY: a region's memory allows its access for as long as it lives, and it owns the
        // result.
        let registered = unsafe { domain.register(self.memory, self.access, guess) };
        self.with_registration(registered)
    }

    pub(crate) fn with_registration(mut self, registered: Option<Registered>) -> Self {
        self.keys =
            registered.as_ref().map(|registered| registered.exposure.keys).unwrap_or_default();
        self.registered = registered.into();
        self
    }

    /// Whether a CPU's atomics of this width are atomic with those of peers. If not, an adapter
    /// executes the atomics of this width.
    #[inline]
    #[doc(hidden)]
    pub fn allows_cpu_atomics(&self, width: Width) -> bool {
        !self.keys.excludes_cpu(width)
    }

    /// Applies an atomic to a word of the region, on the CPU or else through an adapter, and
    /// returns the old value.
    ///
    /// # Safety
    /// The word is aligned and lies in the region, which allows writing.
    #[inline]
    #[doc(hidden)]
    pub unsafe fn execute(&self, atomic: Atomic, word: *mut u8) -> Result<u64> {
        if self.memory_type == MemoryType::Cuda {
            return Err(Status::Unsupported.into());
        } else if self.allows_cpu_atomics(atomic.width) {
            // SAFETY: `word` is aligned and lies in this writable region, as this function
            // requires, and CPU atomics of this width are atomic with those of peers.
            return Ok(unsafe { atomic.execute(word) });
        }
        let registered = self.registered.read().unwrap_or_else(|poisoned| poisoned.into_inner());
        let executor = registered.as_ref().and_then(|registered| registered.executor.as_ref());
        // SAFETY: `word` is aligned and lies in this writable region, as this function requires,
        // and `self.keys` are the region's rkeys.
        unsafe { executor.ok_or(Status::InvalidAddr)?.execute(atomic, word, &self.keys) }
    }

    /// A number with at least 47 random bits, which no other region has and which only holders of the key
    /// know.
    #[inline]
    #[doc(hidden)]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The memory. Peers may be writing it, so it must not become a slice.
    #[inline]
    pub fn memory(&self) -> *mut [u8] {
        self.memory
    }

    /// The type of the memory.
    #[inline]
    #[doc(hidden)]
    pub fn memory_type(&self) -> MemoryType {
        self.memory_type
    }

    /// What peers may do with the region.
    #[inline]
    pub fn access(&self) -> Access {
        self.access
    }

    /// The process that made the region. The child of a fork shares an allocated region with its
    /// parent.
    #[inline]
    #[doc(hidden)]
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// Whether the context allocated the region.
    pub fn is_allocated(&self) -> bool {
        self.allocation.is_some()
    }

    /// Makes later accesses through mapped keys, CMA and adapters fail, as dropping the region does, and
    /// keeps the memory.
    #[doc(hidden)]
    pub fn revoke(&self) {
        if self.origin.is_inherited() {
            return;
        }
        *self.registered.write().unwrap_or_else(|poisoned| poisoned.into_inner()) = None;
        if let Some((mapping, _)) = &self.allocation {
            Label::of(mapping).id.store(0, Ordering::SeqCst);
        }
        Label::wipe(self.id);
        write_gate::wait_for_peers();
    }

    /// The key, as bytes for [`RemoteKey::from_bytes`](super::RemoteKey::from_bytes).
    pub fn key(&self) -> Vec<u8> {
        if let Some(label) = Label::find(self.id).filter(|_| self.memory_type == MemoryType::Host) {
            label.describe(self.memory, self.access);
        }
        let offset =
            self.allocation.as_ref().map(|&(_, offset)| offset | u64::from(self.arena_descriptor));
        let mut packed =
            Packed::new(self.id, self.memory, self.access, offset).in_memory(self.memory_type);
        packed.adapters = self.keys;
        packed.as_bytes().to_vec()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.origin.is_inherited() {
            // The pages and their registrations are still the parent's.
            return std::mem::forget((self.owned.take(), std::mem::take(&mut self.registered)));
        }
        self.revoke();
        self.owned = None;
        if let Some((mapping, _)) = &self.allocation {
            mapping.discard(0..mapping.len());
        }
    }
}
