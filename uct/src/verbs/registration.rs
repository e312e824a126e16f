//! Registered memory: the library's own buffers, the application's through the cache, and regions.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use ucs::Result;
use ucs::rcache::{self, Access as Rights, Lease};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::settings::AtomicMode;
use super::sys::*;
use super::{Adapters, Device, Mr, Pd, warn_once};
use crate::memory::Mapping;
use crate::{Access, Atomic};

pub(crate) struct Registrar {
    pub(super) pd: Arc<Pd>,
    pub(super) is_relaxed: bool,
}

impl rcache::Registrar for Registrar {
    type Registration = Mr;

    fn register(&self, range: Range<usize>, rights: Rights) -> Result<Mr> {
        let flags = [
            (Rights::LOCAL_WRITE, IBV_ACCESS_LOCAL_WRITE),
            (Rights::REMOTE_READ, IBV_ACCESS_REMOTE_READ),
            (Rights::REMOTE_WRITE, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE),
            (Rights::REMOTE_ATOMIC, IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_LOCAL_WRITE),
        ];
        let flags =
            flags.iter().filter(|flag| rights.contains(flag.0)).fold(0, |all, flag| all | flag.1);
        // The adapter's atomics must not pass each other on their way to memory.
        let is_relaxed = self.is_relaxed && !rights.contains(Rights::REMOTE_ATOMIC);
        Mr::new(&self.pd, range, flags | if is_relaxed { IBV_ACCESS_RELAXED_ORDERING } else { 0 })
    }
}

/// Makes something that locks memory. If that fails, releases the caches' idle registrations and
/// tries again.
pub(crate) fn with_room<T>(make: impl Fn() -> Result<T>) -> Result<T> {
    make().or_else(|error| if rcache::release_idle() { make() } else { Err(error) })
}

/// Zeroed memory of the library's own that an adapter may write. It never uses relaxed ordering.
pub(crate) struct Pinned {
    pub mr: Mr,
    mapping: Mapping,
}

impl Pinned {
    pub fn new(pd: &Arc<Pd>, len: usize) -> Result<Self> {
        Self::register(pd, len, 0)
    }

    /// Memory that a peer may also read and write.
    pub fn exposed(pd: &Arc<Pd>, len: usize) -> Result<Self> {
        Self::register(pd, len, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)
    }

    fn register(pd: &Arc<Pd>, len: usize, remote: i32) -> Result<Self> {
        let mapping = Mapping::private(len)?;
        let start = mapping.start().expose_provenance();
        let mr = with_room(|| {
            Mr::new(pd, start..start + mapping.len(), IBV_ACCESS_LOCAL_WRITE | remote)
        })?;
        Ok(Self { mr, mapping })
    }

    #[inline(always)]
    pub fn start(&self) -> *mut u8 {
        self.mapping.start()
    }
}

/// The rkeys of some memory, one for each of its owner's adapters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Rkeys {
    /// The rkeys, by device index in the owner's context.
    keys: [u32; Self::DEVICES],
    /// A bit for each device that has a key.
    known: u8,
    /// A bit for each device that may execute 64-bit atomics.
    executors: u8,
    /// Not zero if the CPU must not execute 64-bit atomics on the memory.
    excludes_cpu: u8,
    _padding: [u8; 5],
}

impl Rkeys {
    /// The most devices of a context.
    pub(crate) const DEVICES: usize = 8;

    /// The length of the packed rkeys, in bytes.
    pub const LEN: usize = size_of::<Self>();

    /// The bytes for a peer.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        zerocopy::transmute!(self)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        zerocopy::transmute!(bytes)
    }

    /// Whether no adapter reaches the memory.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.known == 0
    }

    pub(crate) fn excludes_cpu(&self) -> bool {
        self.excludes_cpu != 0
    }

    pub(crate) fn on(&self, device: u8) -> Option<u32> {
        self.keys.get(usize::from(device)).copied().filter(|_| self.known >> device & 1 != 0)
    }

    pub(crate) fn for_atomics_on(&self, device: u8) -> Option<u32> {
        self.on(device).filter(|_| self.executors >> device & 1 != 0)
    }

    pub(crate) fn set(&mut self, device: &Device, key: u32) {
        self.keys[usize::from(device.index)] = key;
        self.known |= 1 << device.index;
    }
}

/// Memory that a peer may read with these keys, for at least as long as this lives.
pub struct Exposure {
    pub(crate) keys: Rkeys,
    pub(crate) leases: SmallVec<[Lease<Mr>; 2]>,
}

impl Exposure {
    /// What the peer needs, beside the address.
    pub fn keys(&self) -> Rkeys {
        self.keys
    }
}

impl std::fmt::Debug for Exposure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Exposure({} adapters)", self.leases.len())
    }
}

/// A region's registrations. They are its own, so the adapters check its exact bounds and rights,
/// and refuse its keys once it is gone.
#[derive(Debug)]
pub(crate) struct Registered {
    pub exposure: Exposure,
    /// The device that executes its 64-bit atomics, if no CPU may.
    pub executor: Option<Executing>,
}

pub(crate) struct Executing(Arc<Device>);

impl std::fmt::Debug for Executing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.pd.name)
    }
}

impl Executing {
    /// # Safety
    /// The word is aligned, and lies in the region of `keys`.
    pub unsafe fn execute(&self, atomic: Atomic, word: *mut u8, keys: &Rkeys) -> Result<u64> {
        let key = keys.on(self.0.index).unwrap_or_default();
        // SAFETY: the word is aligned and lies in the region that is registered with `key`, as this
        // function requires.
        unsafe { self.0.execute(atomic, word.addr() as u64, key) }
    }
}

impl Adapters {
    /// Registers a region with every device that takes it. Through the others, peers ask by
    /// message.
    ///
    /// # Safety
    /// The memory allows `access`, at any moment, until the result is dropped.
    pub unsafe fn register(
        &self,
        memory: *mut [u8],
        access: Access,
        is_mappable: bool,
    ) -> Option<Registered> {
        let start = memory.cast::<u8>().expose_provenance();
        let rights = match access {
            _ if memory.is_empty() => return None,
            Access::None => return None,
            Access::Read => Rights::REMOTE_READ,
            Access::Write => Rights::REMOTE_WRITE,
            Access::ReadWrite => Rights::REMOTE_READ | Rights::REMOTE_WRITE,
        };
        let mode = self.settings.atomic_mode;
        let wants_atomics = access == Access::ReadWrite && mode != AtomicMode::Cpu;
        let may_exclude_cpu = mode == AtomicMode::Device || !is_mappable;
        let (mut exposure, mut executor) =
            (Exposure { keys: Rkeys::default(), leases: SmallVec::new() }, None);
        let is_coherent = |device: &Arc<Device>| device.attributes.atomic_cap == IBV_ATOMIC_GLOB;
        let all_are_coherent = self.devices.iter().all(is_coherent);
        for device in &self.devices {
            let executes = wants_atomics
                && device.has_atomics()
                && (all_are_coherent
                    || may_exclude_cpu && executor.is_none() && device.can_execute());
            let rights = if executes { rights | Rights::REMOTE_ATOMIC } else { rights };
            match device.cache.get_exact(start..start + memory.len(), rights) {
                Ok(lease) => {
                    exposure.keys.set(device, lease.rkey);
                    exposure.keys.executors |= u8::from(executes) << device.index;
                    exposure.leases.push(lease);
                    if executes && !all_are_coherent {
                        (executor, exposure.keys.excludes_cpu) =
                            (Some(Executing(device.clone())), 1);
                    }
                }
                Err(error) => warn_once(
                    "region",
                    format_args!("{error}; peers access the region through messages"),
                ),
            }
        }
        (!exposure.keys.is_empty()).then_some(Registered { exposure, executor })
    }
}
