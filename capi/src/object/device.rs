//! Whether an operation must ask a driver where its buffer is.
//!
//! On a machine without a GPU it never must. Elsewhere the answers that are kept are those that cannot
//! go stale: no driver maps memory into the program's image, its `brk` heap or its first stack, and none
//! is loaded, initialised and asked for memory within some microseconds.

use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use ucs::time::{self, Ticks};

/// The kernel places no mapping within 128 MiB below the start of the first stack.
const STACK: usize = 8 << 20;
/// For how long the process counts as having no driver. NVIDIA's takes a thousand times that to start.
const ABSENCE_NANOS: u64 = 20_000;

/// Zero, or the highest address once the process may have device memory.
static LAST_UNSURE: AtomicUsize = AtomicUsize::new(0);
static IMAGE_START: AtomicUsize = AtomicUsize::new(usize::MAX);
/// The C library's own record of the end of the heap, which may shrink.
static HEAP_END: AtomicPtr<AtomicUsize> = AtomicPtr::new((&raw const NO_HEAP).cast_mut());
static NO_HEAP: AtomicUsize = AtomicUsize::new(0);
static STACK_END: AtomicUsize = AtomicUsize::new(0);
/// When a search last began that found no driver.
static SEARCHED: AtomicU64 = AtomicU64::new(0);

/// Whether an address is known to be one of host memory, which null is not. It makes no call, and its
/// first comparison takes the place of the test for null that each buffer needs anyway.
#[inline(always)]
pub(crate) fn is_surely_host<T>(address: *const T) -> bool {
    let address = address.addr();
    if address > LAST_UNSURE.load(Relaxed) {
        return true;
    }
    ucs::cpu::cold_path();
    // SAFETY: the pointer is that of an aligned word in this library or in the C library.
    let heap_end = || unsafe { &*HEAP_END.load(Relaxed) }.load(Relaxed);
    address >= IMAGE_START.load(Relaxed) && address < heap_end()
        || STACK_END.load(Relaxed).wrapping_sub(address).wrapping_sub(1) < STACK
        || address != 0
            && !Ticks::from_raw(SEARCHED.load(Relaxed)).has_aged(time::roughly(ABSENCE_NANOS))
}

/// Whether a driver must be asked about an address that is not [surely the host's](is_surely_host).
#[inline(always)]
pub(crate) fn has_driver() -> bool {
    LAST_UNSURE.load(Relaxed) != 0 && search()
}

#[inline(never)]
fn search() -> bool {
    let (start, is_found) = (Ticks::now(), uct::device::has_driver());
    if !is_found {
        SEARCHED.store(start.to_raw(), Relaxed);
    }
    is_found
}

/// Looks whether the process may have come to have device memory.
pub(crate) fn notice() {
    static NOTICED: Once = Once::new();
    if !NOTICED.is_completed() && uct::device::notice_drivers() {
        NOTICED.call_once(|| {
            // SAFETY: the name is a C string, and the other calls take no pointer.
            let (heap_end, headers, on_stack) = unsafe {
                let heap_end = libc::dlsym(libc::RTLD_DEFAULT, c"__curbrk".as_ptr());
                (heap_end, libc::getauxval(libc::AT_PHDR), libc::getauxval(libc::AT_RANDOM))
            };
            // A program that is an argument of the loader has the loader's heap, which is anywhere.
            // SAFETY: the call takes no pointer.
            if !heap_end.is_null() && unsafe { libc::getauxval(libc::AT_BASE) } != 0 {
                HEAP_END.store(heap_end.cast(), Relaxed);
                IMAGE_START.store(headers as usize, Relaxed);
            }
            STACK_END.store(on_stack as usize, Relaxed);
            LAST_UNSURE.store(usize::MAX, Relaxed);
        });
    }
}
