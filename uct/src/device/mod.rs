//! Memory that the CPU must not touch: telling it from the host's, allocating it, and copying it.

mod allocation;
mod staging;

use ucs::{Result, Status};

pub use self::allocation::Allocation;
pub use self::staging::Staging;
use crate::api::memory::MemoryType;
pub use crate::api::memory::{DeviceMemory, Export, Gpu};
use crate::registry::accelerators;
pub use crate::registry::accelerators::{
    gpus, has_driver, may_exist, memory_types, notice_drivers,
};

/// The type of the memory at an address. Pinned memory is host memory.
pub fn memory_type(address: *const u8) -> MemoryType {
    accelerators::locate(address).map_or(MemoryType::Host, |(_, at)| at.memory_type)
}

/// The memory as an adapter takes it, if it is a GPU's own. Managed memory moves, so it is not.
pub fn for_adapters(memory: *mut [u8]) -> Option<DeviceMemory> {
    let (accelerator, at) = accelerators::locate(memory.cast())?;
    (at.memory_type == MemoryType::Cuda).then_some(DeviceMemory {
        accelerator,
        gpu: at.gpu,
        memory,
    })
}

/// Fails unless memory of this type can be moved, for which it loads the driver.
pub fn check(memory_type: MemoryType) -> Result<()> {
    if memory_type == MemoryType::Host { Ok(()) } else { accelerators::load(memory_type).map(drop) }
}

/// Copies bytes from a device, and waits for that.
///
/// # Safety
/// That many bytes may be read at `source`.
pub unsafe fn read(source: *const u8, target: &mut [u8]) -> Result<()> {
    let memory = std::ptr::slice_from_raw_parts_mut(source.cast_mut(), target.len());
    // SAFETY: the source is readable, as this function requires, and as long as the target.
    unsafe { Staging::new([memory])?.read(0, target.as_mut_ptr(), target.len()) }
}

/// Copies bytes to a device, and waits for that.
///
/// # Safety
/// That many bytes may be written at `target`.
pub unsafe fn write(target: *mut u8, source: &[u8]) -> Result<()> {
    let memory = std::ptr::slice_from_raw_parts_mut(target, source.len());
    // SAFETY: the target is writable, as this function requires.
    unsafe { Staging::new([memory]) }?.write(0, source.into())
}

/// Offers the device memory from an address on to another process on this host, which can then also
/// read and write the rest of its allocation.
pub fn export(address: *const u8) -> Result<Export> {
    let (accelerator, at) = accelerators::locate(address).ok_or(Status::Unsupported)?;
    accelerator.export(address, at)
}

/// Copies exported bytes to device memory, and waits for that.
///
/// # Safety
/// The target may be written, and the export comes from a process that is trusted with this one's memory.
pub unsafe fn import(export: &Export, target: *mut [u8]) -> Result<()> {
    let (accelerator, at) = accelerators::locate(target.cast()).ok_or(Status::Unsupported)?;
    // SAFETY: the target is writable, as this function requires.
    unsafe { accelerator.import(export, target, at) }
}
