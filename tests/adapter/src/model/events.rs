//! The files from which a process reads completion events and asynchronous events.

use std::fs::{File, OpenOptions};
use std::io::{Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::OFlag;
use zerocopy::{Immutable, IntoBytes};

use crate::abi::ib_uverbs_async_event_desc;

/// A pipe, opened a second time so that its reader chooses for itself whether to block.
pub struct EventFile(File);

impl EventFile {
    /// Also returns the end that the process reads.
    pub fn new() -> Result<(Self, OwnedFd), i32> {
        let (theirs, _writer) =
            nix::unistd::pipe2(OFlag::O_CLOEXEC).map_err(|errno| errno as i32)?;
        let path = format!("/proc/self/fd/{}", theirs.as_raw_fd());
        let ours =
            OpenOptions::new().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path);
        Ok((Self(ours.map_err(|_| libc::EMFILE)?), theirs))
    }

    /// Queues an event, which starts with its object's handle. Returns how many that added.
    pub fn post(&self, event: &(impl IntoBytes + Immutable)) -> u32 {
        let posted = (&self.0).write_all(event.as_bytes());
        if posted.is_err() {
            crate::say(format_args!("an event is lost, since thousands before it are unread"));
        }
        posted.is_ok().into()
    }

    pub fn post_async(&self, element: u64, event_type: u32) -> u32 {
        self.post(&ib_uverbs_async_event_desc { element, event_type, _reserved: 0 })
    }

    /// Drops a dying object's unread events, each a `T`. Returns how many of those `posted` were read:
    /// libibverbs waits until that many are acknowledged.
    pub fn withdraw<T>(&self, handle: u64, posted: u32) -> u32 {
        if posted == 0 {
            return 0;
        }
        let mut queued = Vec::new();
        _ = (&self.0).read_to_end(&mut queued);
        let (dropped, kept): (Vec<_>, Vec<_>) =
            queued.chunks(size_of::<T>()).partition(|event| event.starts_with(handle.as_bytes()));
        _ = (&self.0).write_all(&kept.concat());
        posted.saturating_sub(dropped.len() as u32)
    }
}
