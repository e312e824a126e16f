//! The size of a cache line, and prefetching.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

/// The unit in which cores exchange memory, in bytes.
pub const CACHE_LINE: usize = 64;

/// Starts to fetch the cache line at `address` for reading. Any address is allowed.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can observe.
    unsafe {
        asm!("prefetcht0 [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can observe.
    unsafe {
        asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    let _ = address;
}

/// Starts to fetch the cache line at `address` for writing. Any address is allowed.
#[inline(always)]
pub fn prefetch_for_write(address: *const u8) {
    prefetch_ahead_for_write::<0>(address);
}

/// Like [`prefetch_for_write`], for the line `BYTES` further on, in one instruction. `BYTES` is a
/// multiple of 8, below 32 KiB.
#[inline(always)]
pub fn prefetch_ahead_for_write<const BYTES: usize>(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can observe.
    unsafe {
        asm!("prefetchw [{} + {}]", in(reg) address, const BYTES, options(readonly, nostack, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can observe.
    unsafe {
        asm!("prfm pstl1keep, [{}, #{}]", in(reg) address, const BYTES, options(readonly, nostack, preserves_flags));
    }
    let _ = address;
}
