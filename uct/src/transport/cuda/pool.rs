//! The streams and pinned buffers of each GPU. Pinning takes about a millisecond, so those that are
//! idle are kept.
//!
//! All are in the GPU's primary context, which rucx retains. With unified addressing, a copy there reaches
//! the memory of any context. A program may still reset the GPU, which destroys all that the context has.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::mem::ManuallyDrop;

use ucs::Result;
use ucs::fork::PerProcess;

use super::driver::*;
use crate::api::memory::{COPIER_BUFFER, Copier, Mapping};

/// The most idle copiers that a GPU keeps.
const KEPT: usize = 64;

static POOLS: PerProcess<BTreeMap<u32, Pool>> = PerProcess::new();

/// A primary context until its next reset. The handle outlasts that, and the id does not.
#[derive(Clone, Copy, PartialEq)]
pub struct Primary {
    pub handle: Handle,
    /// A driver before CUDA 12 has none.
    id: Option<u64>,
}

impl Primary {
    /// The context's id, or the driver's error.
    fn id_of(driver: &Driver, handle: Handle) -> Option<Result<u64, c_int>> {
        let mut id = 0;
        // SAFETY: the handle of a primary context stays valid, and the call stores one value.
        let result = unsafe { driver.cuCtxGetId?(handle, &mut id) };
        Some(if result == 0 { Ok(id) } else { Err(result) })
    }

    pub fn was_reset(self, driver: &Driver) -> bool {
        match Self::id_of(driver, self.handle) {
            Some(Ok(id)) => self.id.is_some_and(|own| own != id),
            Some(Err(ERROR_INVALID_CONTEXT | ERROR_CONTEXT_IS_DESTROYED)) => true,
            _ => false,
        }
    }
}

struct Pool {
    context: Primary,
    has_synchronous_copies: bool,
    idle: Vec<Parts>,
}

struct Parts {
    stream: Handle,
    /// It is rucx's own memory, so it stays mapped whatever becomes of the GPU's context.
    buffer: Mapping,
}

/// The handle of a GPU's [primary] context.
pub fn context(driver: &Driver, gpu: u32) -> Result<Handle> {
    primary(driver, gpu).map(|it| it.handle)
}

/// The primary context of a GPU, which is retained for good.
pub fn primary(driver: &Driver, gpu: u32) -> Result<Primary> {
    POOLS.with(|pools| {
        if let Some(pool) = pools.get(&gpu).filter(|pool| !pool.context.was_reset(driver)) {
            return Ok(pool.context);
        }
        let (mut device, mut context) = Default::default();
        // SAFETY: each call stores one value at its pointer.
        unsafe {
            call!(driver, cuDeviceGet(&mut device, gpu as _))?;
            call!(driver, cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        let has_synchronous_copies = driver.within(context, || synchronise_copies(driver)).is_ok();
        let id = Primary::id_of(driver, context).and_then(|id| id.ok());
        let context = Primary { handle: context, id };
        pools.insert(gpu, Pool { context, has_synchronous_copies, idle: Vec::new() });
        Ok(context)
    })
}

/// Does what [`prepare`] does for all of the current context's memory, and waits for the copies that the
/// program has made already.
fn synchronise_copies(driver: &Driver) -> Result<()> {
    let mut flags = 0;
    // SAFETY: the first call stores one value at its pointer, and the null stream is the default one.
    unsafe {
        let outcome = call!(driver, cuCtxGetFlags(&mut flags))
            .and_then(|()| call!(driver, cuCtxSetFlags(flags | CTX_SYNC_MEMOPS)));
        let _ = call!(driver, cuStreamSynchronize(Handle::default()));
        outcome
    }
}

/// Makes the program's `cudaMemcpy` into an allocation return only when it is done. Otherwise it may return
/// while the GPU is still copying, and whatever reads the memory on another stream gets the old bytes.
pub fn prepare(driver: &Driver, gpu: u32, address: *const u8) -> Result<()> {
    let on: c_uint = 1;
    // SAFETY: this attribute takes an `unsigned int`, and the address is not followed.
    let set = || unsafe {
        call!(driver, cuPointerSetAttribute(&on, POINTER_ATTRIBUTE_SYNC_MEMOPS, address))
    };
    // Virtual memory has no such attribute, and an old driver has no flag for the context.
    driver.within(context(driver, gpu)?, set).or_else(|error| {
        let has_flag =
            POOLS.with(|pools| pools.get(&gpu).is_some_and(|it| it.has_synchronous_copies));
        if has_flag { Ok(()) } else { Err(error) }
    })
}

/// A stream that does not wait for the program's default stream, with its buffer.
pub struct Stream {
    driver: &'static Driver,
    gpu: u32,
    context: Primary,
    parts: ManuallyDrop<Parts>,
    is_busy: bool,
}

impl Stream {
    pub fn take(driver: &'static Driver, gpu: u32) -> Result<Self> {
        let context = primary(driver, gpu)?;
        let parts = match POOLS.with(|pools| pools.get_mut(&gpu)?.idle.pop()) {
            Some(parts) => parts,
            None => driver.within(context.handle, || create(driver))?,
        };
        Ok(Self { driver, gpu, context, parts: ManuallyDrop::new(parts), is_busy: false })
    }
}

fn create(driver: &Driver) -> Result<Parts> {
    let (mut stream, buffer) = (Handle::default(), Mapping::private(COPIER_BUFFER)?);
    // SAFETY: the first call stores a handle at its pointer. The buffer stays mapped until it is
    // unregistered, and nothing uses the stream if it is destroyed.
    unsafe {
        // After a fork, a copy on write could otherwise part the CPU's pages from the GPU's.
        libc::madvise(buffer.start().cast(), COPIER_BUFFER, libc::MADV_DONTFORK);
        call!(driver, cuStreamCreate(&mut stream, STREAM_NON_BLOCKING))?;
        call!(
            driver,
            cuMemHostRegister_v2(buffer.start(), COPIER_BUFFER, MEMHOSTREGISTER_PORTABLE)
        )
        .inspect_err(|_| _ = call!(driver, cuStreamDestroy_v2(stream)))?;
    }
    Ok(Parts { stream, buffer })
}

impl Copier for Stream {
    fn buffer(&self) -> *mut u8 {
        self.parts.buffer.start()
    }

    unsafe fn start(&mut self, target: *mut u8, source: *const u8, len: usize) -> Result<()> {
        let (driver, stream) = (self.driver, self.parts.stream);
        self.is_busy = true;
        // SAFETY: both ranges last until the stream is synchronised, as this function requires.
        let copy = || unsafe { call!(driver, cuMemcpyAsync(target, source, len, stream)) };
        driver.within(self.context.handle, copy)
    }

    fn wait(&mut self) -> Result<()> {
        let (driver, stream) = (self.driver, self.parts.stream);
        if self.is_busy {
            let mut is_tried = false;
            // SAFETY: the stream is live.
            let wait = || unsafe { call!(driver, cuStreamSynchronize(stream)) };
            let outcome = driver.within(self.context.handle, || {
                is_tried = true;
                wait()
            });
            // A stream can be waited for even if its context cannot be made current.
            if is_tried { outcome } else { wait() }?;
            self.is_busy = false;
        }
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // A reset has ended the stream with its copies, and has unpinned the buffer.
        let is_gone = self.context.was_reset(self.driver);
        // If even this wait fails, a copy may still use the buffer, which is therefore leaked.
        if !is_gone && self.wait().is_err() {
            return;
        }
        // SAFETY: the field is not used again.
        let (driver, parts) = (self.driver, unsafe { ManuallyDrop::take(&mut self.parts) });
        if is_gone {
            return;
        }
        let surplus = POOLS.with(|pools| match pools.get_mut(&self.gpu) {
            Some(pool) if pool.idle.len() < KEPT => {
                pool.idle.push(parts);
                None
            }
            _ => Some(parts),
        });
        if let Some(Parts { stream, buffer }) = surplus {
            // SAFETY: the stream is idle, and neither it nor the buffer is used again.
            let _ = driver.within(self.context.handle, || unsafe {
                call!(driver, cuStreamDestroy_v2(stream))
                    .and(call!(driver, cuMemHostUnregister(buffer.start())))
            });
        }
    }
}
