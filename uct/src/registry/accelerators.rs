//! The only list of the vendors whose memory rucx moves, and whether the process may have any.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ucs::{Error, Result, Status};

use crate::api::memory::{Accelerator, Gpu, Location, MemoryType};
use crate::transport::cuda::Cuda;

static ACCELERATORS: [&dyn Accelerator; 1] = [&Cuda];

static MAY_EXIST: AtomicBool = AtomicBool::new(false);

/// Whether an address that a program passes may be a device's. Once this holds, it always does.
#[inline(always)]
pub fn may_exist() -> bool {
    MAY_EXIST.load(Ordering::Relaxed)
}

/// Whether the process has loaded a driver.
pub fn has_driver() -> bool {
    ACCELERATORS.iter().any(|it| it.is_loaded())
}

/// Looks whether the process has loaded a driver since the last call, and returns [`may_exist`].
pub fn notice_drivers() -> bool {
    if has_driver() {
        MAY_EXIST.store(true, Ordering::Relaxed);
    }
    may_exist()
}

/// Prepares for the drivers that are loaded, and for those that are `allowed` and have a GPU. Nothing
/// tells of it when the program loads one of these, so each address is looked at from now on.
pub(super) fn expect(allowed: impl Fn(&[&str]) -> bool) {
    if ACCELERATORS
        .iter()
        .any(|it| it.is_loaded() || allowed(&it.names()[..2]) && it.has_hardware())
    {
        MAY_EXIST.store(true, Ordering::Relaxed);
    }
}

/// Whether the settings let processes read each other's device memory.
pub(super) fn may_export(allowed: impl Fn(&[&str]) -> bool) -> bool {
    ACCELERATORS.iter().map(|it| it.names()).all(|[all, _, exports]| allowed(&[all, exports]))
}

/// Gives up what the drivers keep of imports that have been idle for this long.
pub(super) fn trim(idle: Duration) {
    ACCELERATORS.iter().for_each(|it| it.trim(idle));
}

/// The GPU that the calling thread uses, if any.
pub(super) fn current_gpu() -> Option<(&'static dyn Accelerator, u32)> {
    ACCELERATORS.into_iter().find_map(|it| Some((it, it.current_gpu()?)))
}

fn present() -> impl Iterator<Item = &'static dyn Accelerator> {
    ACCELERATORS.into_iter().filter(|it| it.is_loaded() || it.has_hardware())
}

/// Whether an item of `UCX_TLS` names a driver that is loaded or has a GPU.
pub(super) fn is_present(name: &str) -> bool {
    present().any(|it| it.names().contains(&name))
}

/// The types of device memory that the process can have.
pub fn memory_types() -> impl Iterator<Item = MemoryType> {
    present().flat_map(|it| it.memory_types()).copied()
}

/// Loads each driver that the machine has, and lists its GPUs.
pub fn gpus() -> Vec<Gpu> {
    let found = ACCELERATORS.iter().map(|it| it.gpus().inspect_err(|why| ucs::debug!("{why}")));
    found.flatten().flatten().collect()
}

/// Loads the driver for a type of device memory.
pub(crate) fn load(memory_type: MemoryType) -> Result<&'static dyn Accelerator> {
    let found = ACCELERATORS.into_iter().find(|it| it.memory_types().contains(&memory_type));
    let accelerator = found.ok_or(Status::InvalidParam)?;
    let unusable = |why| format!("{memory_type} memory is unsupported here: {why}");
    accelerator.load().map_err(|why| Error::new(why.status(), unusable(why)))?;
    MAY_EXIST.store(true, Ordering::Relaxed);
    Ok(accelerator)
}

/// Gives `None` for host memory.
pub(crate) fn locate(address: *const u8) -> Option<(&'static dyn Accelerator, Location)> {
    ACCELERATORS.into_iter().find_map(|it| Some((it, it.locate(address)?)))
}

/// The GPU that copies memory which the program says is a device's, although no driver knows it.
pub(crate) fn anywhere() -> Option<(&'static dyn Accelerator, Location)> {
    ACCELERATORS.into_iter().find(|it| it.is_loaded()).map(|it| (it, it.anywhere()))
}
