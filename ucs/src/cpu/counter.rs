//! The CPU's cycle counter.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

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
