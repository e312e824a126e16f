//! A raw message together with its worker, which keeps the message's memory valid.

use std::mem::ManuallyDrop;

use crate::api::Mode;
use crate::api::mode::sealed::Threaded;
use crate::api::worker::shared::WorkerRef;
use crate::raw;

pub(crate) struct Held<M: Mode> {
    message: ManuallyDrop<raw::Message>,
    pub worker: WorkerRef<M>,
}

// SAFETY: the message's memory is this value's alone, and goes back to the worker under its lock.
unsafe impl<M: Mode + Threaded> Send for Held<M> {}
// SAFETY: a shared reference only reads that memory.
unsafe impl<M: Mode + Threaded> Sync for Held<M> {}

impl<M: Mode> Held<M> {
    /// # Safety
    /// The message came from this worker.
    #[inline(always)]
    pub unsafe fn new(worker: WorkerRef<M>, message: raw::Message) -> Self {
        Self { message: ManuallyDrop::new(message), worker }
    }

    #[inline(always)]
    pub fn into_parts(self) -> (WorkerRef<M>, raw::Message) {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: each field is moved out once, and the whole is not dropped.
        unsafe { (std::ptr::read(&this.worker), ManuallyDrop::take(&mut this.message)) }
    }
}

impl<M: Mode> std::ops::Deref for Held<M> {
    type Target = raw::Message;

    #[inline(always)]
    fn deref(&self) -> &raw::Message {
        &self.message
    }
}

impl<M: Mode> Drop for Held<M> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the message is taken once, and goes to its own worker, under that worker's lock.
        unsafe {
            let message = ManuallyDrop::take(&mut self.message);
            self.worker.without_waiting(move |worker| raw::drop_message(&worker.raw, message));
        }
    }
}
