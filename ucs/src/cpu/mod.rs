//! Everything that depends on the instruction set: the cycle counter, prefetching, copies, and a
//! client request to Valgrind.

mod copy;

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

pub use copy::{Stores, copy, copy_with, is_amd};

/// The unit in which cores exchange memory, in bytes.
pub const CACHE_LINE: usize = 64;

/// Has the compiler lay out the branch that calls it away from the usual path.
#[cold]
#[inline(always)]
pub fn cold_path() {}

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

/// The same for the line `BYTES` further on, in one instruction. `BYTES` is a multiple of 8, below
/// 32 KiB.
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

/// The ticks of the cycle counter that a few instructions take, with those of reading the counter.
#[inline]
pub fn time<T>(action: impl FnOnce() -> T) -> u64 {
    // No instruction starts before all earlier ones have ended.
    fn barrier() {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: the instruction only waits.
        unsafe {
            asm!("lfence", options(nostack, preserves_flags))
        };
        #[cfg(target_arch = "aarch64")]
        // SAFETY: the instructions only wait.
        unsafe {
            asm!("dsb ishld", "isb", options(nostack, preserves_flags))
        };
    }
    barrier();
    let start = cycle_counter();
    barrier();
    std::hint::black_box(action());
    barrier();
    cycle_counter().wrapping_sub(start)
}

/// Tells Valgrind's memory checker that memory has been written where it could not see that: by
/// another process or by a device. It changes no byte, and outside Valgrind it costs a few cycles.
#[inline]
pub fn note_foreign_write(memory: *const [u8]) {
    const MAKE_DEFINED: usize = 0x4d43_0002;
    let request = [MAKE_DEFINED, memory.addr(), memory.len(), 0, 0, 0];
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the rotations add up to two whole turns, and the exchange changes nothing. Valgrind
    // knows the sequence, reads the request, and answers in `rdx`.
    unsafe {
        asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &raw const request, inout("rdx") 0usize => _, out("rdi") _,
            options(nostack),
        )
    };
    #[cfg(not(target_arch = "x86_64"))]
    let _ = request;
}
