//! The register that tells threads apart.

use std::num::NonZeroUsize;

/// The address of the calling thread's control block, which no other live thread has. In a shared
/// library, a thread-local variable or `pthread_self` would cost a call.
#[inline(always)]
pub fn thread_pointer() -> NonZeroUsize {
    let pointer: usize;
    // SAFETY: the instruction only reads the pointer, which the ELF ABI keeps there. It is not null.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:[0]", out(reg) pointer, options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nomem, nostack, preserves_flags));
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        {
            pointer = libc::pthread_self() as usize;
        }
        NonZeroUsize::new_unchecked(pointer)
    }
}
