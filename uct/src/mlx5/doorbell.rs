//! The register by which a worker tells one port of new WQEs, for all its send queues there.
//!
//! A ring is either the first word of a WQE, after which the adapter fetches it, or the whole WQE
//! (*BlueFlame*), which spares that read. The register has two buffers, which are used in turn.
//!
//! Two threads' stores to one register would mix. A thread domain keeps libmlx5 and other workers off
//! it, and a biased lock admits the service thread for the trial of a new connection. Every ring ends
//! with a fence, so none is left in a core when the worker moves to another thread.

use std::cell::UnsafeCell;
use std::sync::{Arc, Mutex};

use ucs::Result;
use ucs::sync::{Guard, Owner, Visitor, biased, lock};

use crate::verbs::{Device, MmioMode, ThreadDomain};

pub(crate) struct Doorbell {
    /// Each guards the offset of the buffer whose turn it is.
    worker: UnsafeCell<Owner<usize>>,
    others: Mutex<Visitor<usize>>,
    pub(super) may_copy: bool,
    pub(super) has_atomics: bool,
    pub(super) domain: Arc<ThreadDomain>,
}

// SAFETY: only `as_worker` reaches the cell, and its callers exclude each other.
unsafe impl Sync for Doorbell {}

impl Doorbell {
    pub fn new(device: &Device) -> Result<Self> {
        let (worker, others) = biased(0);
        Ok(Self {
            worker: worker.into(),
            others: others.into(),
            may_copy: device.settings.mmio_mode == MmioMode::BlueFlame,
            has_atomics: device.has_atomics(),
            domain: Arc::new(ThreadDomain::new(&device.pd)?),
        })
    }

    /// # Safety
    /// No other guard from here is held, on any thread.
    #[inline(always)]
    pub(super) unsafe fn as_worker(&self) -> Guard<'_, usize> {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.worker.get() }.lock()
    }

    /// `None` if the worker cannot be kept out.
    #[cold]
    pub(super) fn as_visitor(&self, ring: impl FnOnce(&mut usize)) -> Option<()> {
        lock(&self.others).lock().map(|mut turn| ring(&mut turn))
    }
}
