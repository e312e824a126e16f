//! `cuda_ipc`: copying from the device memory of another process on this host.
//!
//! Opening a handle takes far longer than a copy, so the mappings are cached. A mapping keeps its
//! memory from being freed, even after its owner has asked for that, so an idle one is soon closed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::fork::PerProcess;
use ucs::{Result, Status};

use super::driver::{Driver, IPC_MEM_LAZY_ENABLE_PEER_ACCESS, call};
use super::pool::{self, Primary, Stream};
use crate::api::memory::{Copier, Export};

/// The most mappings that are cached.
const KEPT: usize = 64;

static STATE: PerProcess<State> = PerProcess::new();

#[derive(Default)]
struct State {
    /// This process's name in its exports, once it has made one. Its id would do only within one PID
    /// namespace.
    name: Option<u64>,
    /// Each with the time of its last use, the oldest first.
    mappings: Vec<(Arc<Mapping>, Instant)>,
}

/// Another process's allocation, as one GPU of this process sees it.
struct Mapping {
    driver: &'static Driver,
    context: Primary,
    start: usize,
    of: Export,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Self { driver, context, start, .. } = *self;
        // SAFETY: the mapping is open, and whoever copies from it holds it.
        let close = || unsafe { call!(driver, cuIpcCloseMemHandle(start)) };
        if !context.was_reset(driver) {
            let _ = driver.within(context.handle, close);
        }
    }
}

/// Fails for memory that has no handle, such as that of a stream-ordered pool.
pub fn export(driver: &Driver, gpu: u32, address: *const u8) -> Result<Export> {
    let name = crate::api::random()?;
    let owner = STATE.with(|state| *state.name.get_or_insert(name));
    let _ = pool::prepare(driver, gpu, address);
    let allocation = super::gpudirect::allocation(driver, address)?;
    let mut it = Export { owner, allocation, address: address.addr() as u64, ..Export::default() };
    // SAFETY: each call stores one value of that size at each of its pointers.
    driver.within(pool::context(driver, gpu)?, || unsafe {
        call!(driver, cuMemGetAddressRange_v2(&mut it.start, &mut it.len, address))?;
        call!(driver, cuIpcGetMemHandle(&mut it.handle, it.start))
    })?;
    Ok(it)
}

/// Copies exported bytes to memory of a GPU, and waits for that.
///
/// # Safety
/// The target may be written.
pub unsafe fn import(
    driver: &'static Driver,
    gpu: u32,
    export: &Export,
    target: *mut [u8],
) -> Result<()> {
    let offset = export.address.wrapping_sub(export.start);
    if export.len.checked_sub(offset).is_none_or(|left| left < target.len() as u64) {
        return Err(Status::OutOfRange.into());
    }
    // A process cannot open its own handles.
    let is_own = STATE.with(|state| state.name == Some(export.owner));
    let mapping = (!is_own).then(|| map(driver, gpu, export)).transpose()?;
    let start = mapping.as_ref().map_or(export.start as usize, |mapping| mapping.start);
    let source = std::ptr::without_provenance(start.wrapping_add(offset as usize));
    let _ = pool::prepare(driver, gpu, target.cast());
    let mut stream = Stream::take(driver, gpu)?;
    // SAFETY: the target is writable, and the stream is dropped before the mapping.
    unsafe { stream.start(target.cast(), source, target.len()) }.and_then(|()| stream.wait())
}

fn map(driver: &'static Driver, gpu: u32, export: &Export) -> Result<Arc<Mapping>> {
    let context = pool::primary(driver, gpu)?;
    STATE.with(|State { mappings, .. }| {
        let is_owners = |it: &Mapping| it.of.owner == export.owner;
        let is_wanted = |it: &Mapping| {
            is_owners(it) && (it.of.allocation, it.context) == (export.allocation, context)
        };
        let mapping = match mappings.iter().position(|(it, _)| is_wanted(it)) {
            Some(index) => mappings.remove(index).0,
            None => {
                // The owner has freed those at the same addresses, and the driver refuses to map both.
                let end = |it: &Export| it.start.saturating_add(it.len);
                mappings.retain(|(it, _)| {
                    let overlaps = it.of.start < end(export) && export.start < end(&it.of);
                    !(is_owners(it) && overlaps && it.of.allocation != export.allocation)
                });
                mappings.drain(..mappings.len().saturating_sub(KEPT - 1));
                let (mut start, flags) = (0, IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
                // SAFETY: the driver checks the handle, and stores an address at the pointer.
                let open = || unsafe {
                    call!(driver, cuIpcOpenMemHandle_v2(&mut start, export.handle, flags))
                };
                driver.within(context.handle, open)?;
                Arc::new(Mapping { driver, context, start, of: *export })
            }
        };
        mappings.push((mapping.clone(), Instant::now()));
        Ok(mapping)
    })
}

/// Closes the mappings that have been idle for this long.
pub fn trim(idle: Duration) {
    STATE.with_existing(|state| state.mappings.retain(|(_, used)| used.elapsed() < idle));
}
