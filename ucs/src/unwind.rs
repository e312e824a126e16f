//! Keeps panics from unwinding through code that holds pointers into its callers' frames.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs the application's code, and gives `None` if it panics. The panic hook has reported the
/// panic by then.
#[inline]
pub fn contain<T>(code: impl FnOnce() -> T) -> Option<T> {
    let payload = match catch_unwind(AssertUnwindSafe(code)) {
        Ok(value) => return Some(value),
        Err(payload) => payload,
    };
    // A payload's destructor is the application's code too. If it panics, that payload is leaked.
    if let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
        std::mem::forget(second);
    }
    None
}

/// Runs code that [contains](contain) every panic of the application's, so that only a bug in rucx
/// can unwind out of it. That aborts the process, because unwinding would free a request or a
/// buffer that a peer may still write. It costs no instruction otherwise.
#[inline(always)]
pub fn forbid<T>(code: impl FnOnce() -> T) -> T {
    struct Abort;

    impl Drop for Abort {
        fn drop(&mut self) {
            std::process::abort();
        }
    }

    let guard = Abort;
    let value = code();
    std::mem::forget(guard);
    value
}
