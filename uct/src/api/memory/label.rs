//! The label by which a mapped key is checked.
//!
//! An allocated region has a label in the arena before it. Peers that map the region check the
//! label at each access, and freeing the region wipes it:
//!
//! ```text
//! | Label, padded to PAGE_ALIGN | the region's bytes |
//! ```

use std::sync::atomic::AtomicU64;

use super::Mapping;

#[repr(C)]
pub(super) struct Label {
    /// The region's id while it lives, and zero afterwards.
    pub id: AtomicU64,
    pub address: AtomicU64,
    pub len: AtomicU64,
    pub access: AtomicU64,
}

impl Label {
    /// The label at the start of a mapping of the arena.
    #[inline(always)]
    pub fn of(mapping: &Mapping) -> &Self {
        // SAFETY: the arena is mapped from a multiple of `PAGE_ALIGN` on, and for at least that
        // many bytes. A label consists of atomics, for which any bits are valid.
        unsafe { &*mapping.start().cast() }
    }
}
