//! Buffers that tell when they are freed, and the panics that the suite raises on purpose.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;

use ucp::{Contiguous, ContiguousMut, Worker};

/// What every sender sends.
pub const SENT: u8 = 0x5a;

/// A buffer on the heap that raises a flag when it is freed.
pub struct Watched {
    bytes: Vec<u8>,
    is_freed: Rc<Cell<bool>>,
}

impl Watched {
    pub fn new(bytes: Vec<u8>) -> (Self, Rc<Cell<bool>>) {
        let is_freed = Rc::new(Cell::new(false));
        (Self { bytes, is_freed: is_freed.clone() }, is_freed)
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        // A peer that reads it later gets bytes that its check refuses.
        std::hint::black_box(&mut self.bytes).fill(!SENT);
        std::hint::black_box(&self.bytes);
        self.is_freed.set(true);
    }
}

// SAFETY: the bytes are those of a vector, which only dropping changes.
unsafe impl Contiguous for Watched {
    fn memory(&self) -> *const [u8] {
        self.bytes.memory()
    }
}

// SAFETY: as above.
unsafe impl ContiguousMut for Watched {
    fn memory_mut(&mut self) -> *mut [u8] {
        self.bytes.memory_mut()
    }
}

struct OnPurpose;

/// Panics without the hook, whose message and backtrace would only cost time.
pub fn panic_on_purpose() -> ! {
    resume_unwind(Box::new(OnPurpose))
}

/// Runs `code`, and says whether it panicked on purpose. Any other panic goes on.
pub fn panics(code: impl FnOnce()) -> bool {
    match catch_unwind(AssertUnwindSafe(code)) {
        Ok(()) => false,
        Err(panic) if panic.is::<OnPurpose>() => true,
        Err(panic) => resume_unwind(panic),
    }
}

pub fn progress_until(worker: &Worker, mut holds: impl FnMut() -> bool) {
    while !holds() {
        if worker.progress() == 0 {
            std::thread::yield_now();
        }
    }
}

#[track_caller]
pub fn assert_filled(bytes: &[u8], value: u8) {
    assert!(bytes == vec![value; bytes.len()], "{} bytes are not all {value:#x}", bytes.len());
}
