//! Registered regions, and the adapter's access to a process's memory.

use std::io::{IoSlice, IoSliceMut};

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use zerocopy::IntoBytes;

use crate::fabric::{Fabric, Owner};

pub struct Region {
    pub owner: Owner,
    pub pd: u32,
    pub key: u32,
    pub access: u32,
    /// The address by which WQEs know its first byte, and where that is in the process.
    pub iova: u64,
    pub start: u64,
    pub length: u64,
}

/// A range as a WQE names it.
#[derive(Clone, Copy)]
pub struct Keyed {
    pub key: u32,
    pub address: u64,
    pub length: u64,
}

impl Fabric {
    /// Where a range is in its process, if its key gives a QP of the domain `pd` that `access` to it.
    pub fn translate(&self, pd: u32, range: Keyed, access: u32) -> Result<u64, String> {
        let Keyed { key, address, length } = range;
        let region = self.regions.get(&(key >> 8)).filter(|region| region.key == key);
        let region = region.ok_or_else(|| format!("no region has the key {key:#x}"))?;
        if region.pd != pd {
            return Err(format!("the key {key:#x} is of another protection domain"));
        }
        if region.access & access != access {
            return Err(format!(
                "the key {key:#x} has the rights {:#x}, and {access:#x} is needed",
                region.access
            ));
        }
        match address.checked_sub(region.iova) {
            Some(offset) if offset <= region.length && length <= region.length - offset => {
                Ok(region.start + offset)
            }
            _ => Err(format!(
                "{length} bytes at {address:#x} are outside the key {key:#x}, of {} bytes at {:#x}",
                region.length, region.iova
            )),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum DmaError {
    /// The process has ended, and its connection is about to.
    Gone,
    /// A real adapter would still reach the pinned pages.
    Unmapped,
}

/// The memory of one process.
#[derive(Clone, Copy, PartialEq)]
pub struct Memory(pub Pid);

fn whole(moved: Result<usize, Errno>, length: usize) -> Result<(), DmaError> {
    match moved {
        Ok(moved) if moved == length => Ok(()),
        Err(Errno::ESRCH) => Err(DmaError::Gone),
        Ok(_) | Err(Errno::EFAULT | Errno::EINVAL) => Err(DmaError::Unmapped),
        Err(errno) => {
            crate::say(format_args!(
                "cannot reach a client's memory with process_vm_readv: {errno}"
            ));
            Err(DmaError::Gone)
        }
    }
}

impl Memory {
    pub fn read(self, address: u64, bytes: &mut [u8]) -> Result<(), DmaError> {
        let len = bytes.len();
        let remote = [RemoteIoVec { base: address as usize, len }];
        whole(process_vm_readv(self.0, &mut [IoSliceMut::new(bytes)], &remote), len)
    }

    /// Writes the last word last, since that is what a poller watches.
    pub fn write(self, address: u64, bytes: &[u8]) -> Result<(), DmaError> {
        let (start, end) = (address as usize, address as usize + bytes.len());
        let tail = (end.saturating_sub(1) & !7).max(start);
        let remote = [
            RemoteIoVec { base: start, len: tail - start },
            RemoteIoVec { base: tail, len: end - tail },
        ];
        whole(process_vm_writev(self.0, &[IoSlice::new(bytes)], &remote), bytes.len())
    }

    /// One word of a doorbell record.
    pub fn record(self, address: u64) -> Result<u32, DmaError> {
        let mut word = 0u32;
        self.read(address, word.as_mut_bytes()).map(|()| u32::from_be(word))
    }
}
