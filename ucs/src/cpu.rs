//! Everything that depends on the instruction set: the cycle counter, prefetching and short copies.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

/// The unit in which cores exchange memory, in bytes.
pub const CACHE_LINE: usize = 64;

#[inline(always)]
pub(crate) fn cycle_counter() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the instruction only reads a counter.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(target_arch = "aarch64")]
    // SAFETY: Linux lets user code read this register.
    return unsafe {
        let ticks;
        asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nomem, nostack, preserves_flags));
        ticks
    };
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        static START: std::sync::OnceLock<std::time::Instant> = std::sync::OnceLock::new();
        START.get_or_init(std::time::Instant::now).elapsed().as_nanos() as u64
    }
}

/// Ticks of the cycle counter a second, as far as that is known without measuring.
#[inline]
pub(crate) fn nominal_counter_rate() -> u64 {
    #[cfg(target_arch = "x86_64")]
    return 2_500_000_000;
    #[cfg(target_arch = "aarch64")]
    // SAFETY: Linux lets user code read this register.
    return unsafe {
        let rate;
        asm!("mrs {}, cntfrq_el0", out(reg) rate, options(nomem, nostack, preserves_flags));
        rate
    };
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    1_000_000_000
}

/// Starts to fetch the cache line at `address` for writing. Any address is allowed.
#[inline(always)]
pub fn prefetch_for_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can observe.
    unsafe {
        asm!("prefetchw [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes nothing that a program can observe.
    unsafe {
        asm!("prfm pstl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags));
    }
    let _ = address;
}

/// Like [`copy`], for memory that others may be changing. The compiler can assume nothing of either range.
///
/// # Safety
/// As for [`copy`].
#[inline(always)]
pub unsafe fn copy_shared(source: *const u8, target: *mut u8, len: usize) {
    let (source, target) = std::hint::black_box((source, target));
    // SAFETY: the caller's promise.
    unsafe { copy(source, target, len) };
    std::hint::black_box(target);
}

/// Copies `len` bytes, without a call when they are few.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`], except that the pointers may be null if `len` is zero.
#[inline(always)]
pub unsafe fn copy(source: *const u8, target: *mut u8, len: usize) {
    /// Covers `N..=2 * N` bytes with two moves that may overlap.
    #[inline(always)]
    unsafe fn both_ends<const N: usize>(source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: `N <= len`, so both moves stay inside the ranges.
        unsafe {
            target.copy_from_nonoverlapping(source, N);
            target.add(len - N).copy_from_nonoverlapping(source.add(len - N), N);
        }
    }

    // SAFETY: each arm touches only the first `len` bytes.
    unsafe {
        if len.wrapping_sub(8) <= 8 {
            both_ends::<8>(source, target, len);
        } else if len > 64 {
            target.copy_from_nonoverlapping(source, len);
        } else if len > 32 {
            both_ends::<32>(source, target, len);
        } else if len > 16 {
            both_ends::<16>(source, target, len);
        } else if len >= 4 {
            both_ends::<4>(source, target, len);
        } else if len >= 2 {
            both_ends::<2>(source, target, len);
        } else if len == 1 {
            target.copy_from_nonoverlapping(source, 1);
        }
    }
}
