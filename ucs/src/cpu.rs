//! Everything that depends on the instruction set: the cycle counter, prefetching, short copies, and
//! a word with Valgrind.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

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

/// Starts to fetch the cache line at `address` for writing. Any address is allowed.
#[inline(always)]
pub fn prefetch_for_write(address: *const u8) {
    prefetch_ahead_for_write::<0>(address);
}

/// The same for the line `BYTES` further on, in one instruction. They are a multiple of 8, below 32 KiB.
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

/// Copies `len` bytes, without a call when they are few.
///
/// Either range may be one that other threads, processes or devices are using, and the two may
/// overlap; the target then gets some mix of the bytes. That is why the copy is machine code that the
/// compiler cannot see into, and so can assume nothing about.
///
/// # Safety
/// The source is readable and the target writable, unless `len` is zero, and no reference to the
/// target is in use.
#[inline(always)]
pub unsafe fn copy(source: *const u8, target: *mut u8, len: usize) {
    type Move =
        unsafe extern "C" fn(*mut libc::c_void, *const libc::c_void, usize) -> *mut libc::c_void;
    static MEMMOVE: Move = libc::memmove;

    /// Covers from `$width` bytes to twice that with two moves that may overlap.
    #[cfg(target_arch = "x86_64")]
    macro_rules! both_ends {
        ($move:literal, $class:ident, $size:literal, $width:literal, $offset:expr, $len:expr) => {
            asm!(
                concat!($move, " {first", $size, "}, [{source}]"),
                concat!($move, " {last", $size, "}, [{source} + {len} - ", $width, "]"),
                concat!($move, " [{target}], {first", $size, "}"),
                concat!($move, " [{target} + {len} - ", $width, "], {last", $size, "}"),
                source = in(reg) source.add($offset),
                target = in(reg) target.add($offset),
                len = in(reg) $len,
                first = out($class) _,
                last = out($class) _,
                options(nostack, preserves_flags),
            )
        };
    }

    // SAFETY: each arm touches only the first `len` bytes.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if len.wrapping_sub(8) <= 8 {
            both_ends!("mov", reg, ":r", 8, 0, len);
            return;
        } else if (4..=64).contains(&len) {
            if len > 32 {
                both_ends!("movups", xmm_reg, "", 16, 0, 32usize);
                both_ends!("movups", xmm_reg, "", 16, len - 32, 32usize);
            } else if len > 16 {
                both_ends!("movups", xmm_reg, "", 16, 0, len);
            } else {
                both_ends!("mov", reg, ":e", 4, 0, len);
            }
            return;
        }
        if len > 0 {
            std::ptr::read_volatile(&raw const MEMMOVE)(target.cast(), source.cast(), len);
        }
    }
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
