//! The keys by which adapters know registered memory.

use zerocopy::{FromBytes, Immutable, IntoBytes};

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

    pub(crate) fn set(&mut self, device: u8, key: u32) {
        self.keys[usize::from(device)] = key;
        self.known |= 1 << device;
    }

    /// Lets a device execute 64-bit atomics. Unless they are coherent with the CPU's, no CPU may.
    pub(crate) fn add_executor(&mut self, device: u8, is_coherent: bool) {
        self.executors |= 1 << device;
        self.excludes_cpu |= u8::from(!is_coherent);
    }
}
