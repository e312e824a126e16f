//! The rights of peers to a region.

/// What peers may do with a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum Access {
    /// Nothing.
    None = 0,
    /// Get.
    Read = 1,
    /// Put.
    Write = 2,
    /// Get, put and atomics.
    ReadWrite = 3,
}

impl Access {
    /// Whether this allows all that `needed` asks for.
    #[inline(always)]
    pub fn allows(self, needed: Self) -> bool {
        self as u8 & needed as u8 == needed as u8
    }

    pub(super) fn from_bits(bits: u64) -> Option<Self> {
        [Self::None, Self::Read, Self::Write, Self::ReadWrite].get(bits as usize).copied()
    }
}
