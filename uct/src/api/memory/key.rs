//! A peer's region as its key describes it, and access to it through a mapping.
//!
//! The bytes of a key are not trusted. A mapped key is compared with the label that the owner
//! wrote, and every access stays inside the mapping.

use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;

use ucs::{Error, Result, Status};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::label::Label;
use super::{Access, Arena, Mapping, MemoryType, PAGE_ALIGN, Rkeys};
use crate::api::{Posted, Width};

const MAGIC: [u8; 4] = *b"rkey";
const VERSION: u8 = 5;
const NOT_ALLOCATED: u64 = u64::MAX;
const MEMORY_TYPE_SHIFT: u32 = 4;
const LEN_FIELD: Range<usize> = offset_of!(Packed, packed_len)..offset_of!(Packed, id);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Packed {
    magic: [u8; 4],
    version: u8,
    /// The access, and from `MEMORY_TYPE_SHIFT` on, the memory type.
    access: u8,
    packed_len: u16,
    id: u64,
    address: u64,
    len: u64,
    /// The bits below `PAGE_ALIGN` have the number of the owner's descriptor of the arena.
    arena_offset: u64,
    pub adapters: Rkeys,
}

impl Packed {
    pub fn new(id: u64, memory: *mut [u8], access: Access, arena_offset: Option<u64>) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION,
            access: access as u8,
            packed_len: size_of::<Self>() as u16,
            id,
            address: memory.addr() as u64,
            len: memory.len() as u64,
            arena_offset: arena_offset.unwrap_or(NOT_ALLOCATED),
            adapters: Rkeys::default(),
        }
    }

    pub fn in_memory(self, memory_type: MemoryType) -> Self {
        Self { access: self.access | (memory_type as u8) << MEMORY_TYPE_SHIFT, ..self }
    }
}

/// The right to access a region of a peer.
// The debug output leaves out the id and the rkeys, which are credentials.
#[derive(derive_more::Debug)]
#[debug(
    "RemoteKey {{ range: {:?}, access: {access:?}, is_mapped: {}, .. }}",
    self.range(),
    self.is_mapped()
)]
pub struct RemoteKey {
    id: u64,
    address: u64,
    len: u64,
    access: Access,
    memory_type: MemoryType,
    /// As in [`Packed`].
    arena_offset: u64,
    mapping: Option<Mapping>,
    adapters: Rkeys,
}

impl RemoteKey {
    /// The length of a packed key, in bytes.
    #[doc(hidden)]
    pub const PACKED_LEN: usize = size_of::<Packed>();

    /// The length of a [shortened](Self::shorten) key, in bytes.
    #[doc(hidden)]
    pub const SHORT_LEN: usize = offset_of!(Packed, adapters);

    /// Leaves out the rkeys of a packed key that has none. libfabric has room for only 64 bytes.
    #[doc(hidden)]
    pub fn shorten(mut bytes: Vec<u8>) -> Vec<u8> {
        if bytes.get(Self::SHORT_LEN..) == Some(Rkeys::default().as_bytes()) {
            bytes.truncate(Self::SHORT_LEN);
            bytes[LEN_FIELD].copy_from_slice(&(Self::SHORT_LEN as u16).to_ne_bytes());
        }
        bytes
    }

    /// The length of the packed key that starts with these bytes.
    #[doc(hidden)]
    pub fn packed_len(start: &[u8]) -> usize {
        let is_long = start.get(LEN_FIELD) == Some(&(Self::PACKED_LEN as u16).to_ne_bytes());
        if is_long { Self::PACKED_LEN } else { Self::SHORT_LEN }
    }

    /// Reads a key from the start of `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let invalid =
            |why| Error::new(Status::InvalidParam, format!("cannot use the remote key: {why}"));
        let bytes =
            bytes.get(..Self::packed_len(bytes)).ok_or_else(|| invalid("it is cut short"))?;
        let mut packed = Packed::new_zeroed();
        packed.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
        let Packed { id, address, len, arena_offset, adapters, .. } = packed;
        if packed.magic != MAGIC {
            return Err(invalid("it was not made by rucx"));
        }
        if packed.version != VERSION {
            return Err(invalid("another release of rucx made it"));
        }
        let access = Access::from_bits(u64::from(packed.access) % (1 << MEMORY_TYPE_SHIFT));
        // Only host memory is allocated in the arena, where a peer's CPU can map it.
        let memory_type = MemoryType::from_number(packed.access >> MEMORY_TYPE_SHIFT)
            .filter(|&it| it == MemoryType::Host || arena_offset == NOT_ALLOCATED);
        match access.zip(memory_type).filter(|_| usize::from(packed.packed_len) == bytes.len()) {
            Some((access, memory_type)) if id != 0 && address.checked_add(len).is_some() => {
                let rest = Self::of_adapters(adapters, address, len as usize);
                Ok(Self { id, access, memory_type, arena_offset, ..rest })
            }
            _ => Err(invalid("it is damaged")),
        }
    }

    /// A key for all that the rkeys allow in a range, such as one that the peer has
    /// [exposed](crate::Lane::expose).
    #[doc(hidden)]
    pub fn of_adapters(adapters: Rkeys, address: u64, len: usize) -> Self {
        let (len, access) = ((len as u64).min(u64::MAX - address), Access::ReadWrite);
        Self {
            id: 0,
            address,
            len,
            access,
            memory_type: MemoryType::Host,
            arena_offset: NOT_ALLOCATED,
            mapping: None,
            adapters,
        }
    }

    /// The same key under the [id](Self::id) of its region.
    #[inline]
    #[doc(hidden)]
    pub fn with_id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// The rkeys with which this process's adapters access the region.
    #[inline]
    #[doc(hidden)]
    pub fn rkeys(&self) -> &Rkeys {
        &self.adapters
    }

    /// Whether a CPU's atomics of this width are atomic with those of the region's other users.
    #[inline(always)]
    #[doc(hidden)]
    pub fn allows_cpu_atomics(&self, width: Width) -> bool {
        self.access == Access::ReadWrite && !self.adapters.excludes_cpu(width)
    }

    /// The [id](super::Region::id) of the region.
    #[inline]
    #[doc(hidden)]
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The region's addresses in its owner's process.
    #[inline]
    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.len
    }

    /// What the owner allows.
    #[inline]
    pub fn access(&self) -> Access {
        self.access
    }

    /// The type of the region's memory.
    #[doc(hidden)]
    pub fn memory_type(&self) -> MemoryType {
        self.memory_type
    }

    /// Whether the owner's context allocated the region, so that a peer on its host can map it.
    pub fn is_allocated(&self) -> bool {
        self.arena_offset != NOT_ALLOCATED
    }

    /// Whether the region is mapped into this process.
    #[inline(always)]
    pub fn is_mapped(&self) -> bool {
        self.mapping.is_some()
    }

    /// Checks an access against the key's bounds and rights, and returns its offset in the region.
    #[inline(always)]
    #[doc(hidden)]
    pub fn check(&self, address: u64, len: usize, needed: Access) -> Result<usize, Status> {
        let offset = address.wrapping_sub(self.address);
        if offset > self.len || len as u64 > self.len - offset {
            Err(Status::OutOfRange)
        } else if !self.access.allows(needed) {
            Err(Status::Rejected)
        } else {
            Ok(offset as usize)
        }
    }

    /// Where a range of a mapped and live region is in this process, for as long as the key lives.
    #[inline(always)]
    #[doc(hidden)]
    pub fn locate(&self, address: u64, len: usize, needed: Access) -> Result<*mut u8, Status> {
        let mapping = self.mapping.as_ref().ok_or(Status::Unsupported)?;
        let offset = self.check(address, len, needed)?;
        if Label::of(mapping).id.load(Ordering::Acquire) != self.id {
            return Err(Status::InvalidAddr);
        }
        Ok(mapping.start().wrapping_add(PAGE_ALIGN + offset))
    }

    pub(crate) fn can_be_mapped(&self) -> bool {
        self.is_allocated() && self.mapping.is_none()
    }

    /// The offset of an allocated region in the arena, and the owner's descriptor of that.
    pub(super) fn place_in_arena(&self) -> (u64, u64) {
        let descriptor = self.arena_offset % PAGE_ALIGN as u64;
        (self.arena_offset - descriptor, descriptor)
    }

    /// Maps the region without the help of its owner, which is a process of the same user.
    pub(crate) fn map_from_process(&mut self, pid: libc::pid_t) -> Option<()> {
        self.map(Arena::open(pid, self.place_in_arena().1)?.as_fd()).ok()
    }

    /// Maps the region from its owner's arena.
    pub(crate) fn map(&mut self, arena: BorrowedFd<'_>) -> Result<()> {
        let why = "cannot use the remote key: the peer has no such region";
        let unknown = || Error::new(Status::InvalidAddr, why);
        let len = (self.len as usize).checked_add(PAGE_ALIGN).ok_or_else(unknown)?;
        let mapping = Mapping::of_file(arena, self.place_in_arena().0, len)?;
        let Label { id, address, len, access } = Label::of(&mapping);
        let label = [id, address, len, access].map(|word| word.load(Ordering::Acquire));
        if label != [self.id, self.address, self.len, self.access as u64] {
            return Err(unknown());
        }
        self.mapping = Some(mapping);
        Ok(())
    }

    /// # Safety
    /// The source is readable.
    #[inline(always)]
    pub(crate) unsafe fn put(&self, source: *const [u8], target: u64) -> Result<Posted, Status> {
        let target = self.locate(target, source.len(), Access::Write)?;
        // SAFETY: the target lies in this key's mapping, and `source` is readable, as this function
        // requires.
        unsafe { ucs::cpu::copy(source.cast(), target, source.len()) };
        Ok(Posted::Done)
    }

    /// # Safety
    /// The target is writable.
    #[inline(always)]
    pub(crate) unsafe fn get(&self, target: *mut [u8], source: u64) -> Result<Posted, Status> {
        let source = self.locate(source, target.len(), Access::Read)?;
        // SAFETY: the source lies in this key's mapping, and `target` is writable, as this function
        // requires.
        unsafe { ucs::cpu::copy(source, target.cast(), target.len()) };
        Ok(Posted::Done)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn a_key_carries_its_memory_type_and_only_host_memory_is_allocated() {
        let unpack = |memory_type, offset| {
            let memory = std::ptr::slice_from_raw_parts_mut(std::ptr::null_mut(), 8);
            let packed = Packed::new(1, memory, Access::Write, offset).in_memory(memory_type);
            RemoteKey::from_bytes(packed.as_bytes())
                .ok()
                .map(|key| (key.memory_type(), key.access()))
        };
        for memory_type in [MemoryType::Host, MemoryType::Cuda, MemoryType::CudaManaged] {
            assert_eq!(unpack(memory_type, None), Some((memory_type, Access::Write)));
            assert_eq!(unpack(memory_type, Some(0)).is_some(), memory_type == MemoryType::Host);
        }
    }

    fn near_an_edge() -> impl Strategy<Value = u64> {
        prop_oneof![0..40u64, u64::MAX - 40..=u64::MAX]
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn a_key_admits_exactly_the_ranges_inside_it(
            [start, len, at, wanted] in prop::array::uniform4(near_an_edge()),
        ) {
            let memory = std::ptr::without_provenance_mut(start as usize);
            let memory = std::ptr::slice_from_raw_parts_mut(memory, len as usize);
            let key = RemoteKey::from_bytes(Packed::new(1, memory, Access::Read, None).as_bytes());
            assert_eq!(key.is_ok(), start.checked_add(len).is_some());
            let Ok(key) = key else { return Ok(()) };
            let inside = at >= start && at.checked_add(wanted).is_some_and(|end| end <= start + len);
            assert_eq!(key.check(at, wanted as usize, Access::Read).is_ok(), inside);
        }
    }
}
