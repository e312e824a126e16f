//! A raw worker's descriptor, on which its callers sleep.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use ucs::{Error, Result, Status};
use uct::Waker;

use super::Worker;

impl Worker {
    /// Whether the worker was made with wake-up.
    pub fn can_sleep(&self) -> bool {
        self.descriptor.is_some()
    }

    /// The descriptor that becomes readable at the first event after [`arm`](Self::arm).
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let missing = || {
            Error::new(
                Status::Unsupported,
                "cannot sleep: the worker was made without wake-up (WorkerOptions::wakeup, or UCP_FEATURE_WAKEUP in C)",
            )
        };
        // SAFETY: the engine owns the descriptor for as long as the worker lives.
        self.descriptor.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) }).ok_or_else(missing)
    }

    /// Prepares to sleep on the descriptor, for at most `limit`. Returns false if there is work to
    /// do first. Whatever is done with the worker afterwards that a sleeper must see also wakes it.
    pub fn arm(&self, limit: Option<Duration>) -> Result<bool> {
        match self.engine()?.arm(limit) {
            Ok(()) => Ok(!self.has_deferred.get()),
            Err(error) if error.status() == Status::Busy => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Whether the worker was armed, and nothing that a sleeper must see has been done since.
    pub fn is_armed(&self) -> bool {
        self.engine().is_ok_and(|engine| engine.is_armed)
    }

    /// Says that nobody sleeps any more, which spares a wake-up.
    pub fn disarm(&self) {
        if let Ok(mut engine) = self.engine() {
            engine.is_armed = false;
        }
    }

    /// Wakes whoever sleeps on the armed descriptor.
    pub fn wake_sleepers(&self) {
        if let Ok(mut engine) = self.engine() {
            engine.notify_sleepers();
        }
    }

    /// A handle with which any thread ends the worker's sleep.
    pub fn waker(&self) -> &Waker {
        &self.waker
    }
}
