//! A client request to Valgrind's memory checker.

#[cfg(target_arch = "x86_64")]
use std::arch::asm;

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
