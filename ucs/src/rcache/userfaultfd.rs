//! The part of the kernel's userfaultfd that reports unmaps.
//!
//! Ranges are registered for write protection, and no page is ever protected. So no fault comes
//! here, only the events. Nothing in this file allocates once the descriptor is open.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::errno::Errno;

use crate::{Error, Result, Status};

/// Declines faults in kernel mode, which lets an unprivileged user open a descriptor.
const USER_MODE_ONLY: i32 = 1;
const API: u64 = 0xaa;

const FEATURE_EVENT_REMAP: u64 = 1 << 2;
const FEATURE_EVENT_REMOVE: u64 = 1 << 3;
const FEATURE_EVENT_UNMAP: u64 = 1 << 6;
const FEATURE_EXACT_ADDRESS: u64 = 1 << 11;
const REGISTER_MODE_WP: u64 = 1 << 1;

const REQUEST_REGISTER: u32 = 0x00;
const REQUEST_WRITEPROTECT: u32 = 0x06;
const REQUEST_CONTINUE: u32 = 0x07;
const REQUEST_API: u32 = 0x3f;

const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const EVENT_UNMAP: u8 = 0x16;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Message {
    event: u8,
    reserved: [u8; 7],
    /// From, to and length for a remap; start and end for the other two.
    arguments: [usize; 3],
}

pub(super) struct Userfaultfd(OwnedFd);

impl Userfaultfd {
    pub fn open() -> Result<Self> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
        // SAFETY: the call takes no pointer.
        let open = || Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, flags) });
        let fd =
            crate::streams::avoid(open).map_err(|cause| Error::os("open a userfaultfd", cause))?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        let this = Self(unsafe { OwnedFd::from_raw_fd(fd as i32) });
        let events = FEATURE_EVENT_REMAP | FEATURE_EVENT_REMOVE | FEATURE_EVENT_UNMAP;
        let [_, offered, _] = this
            .request(REQUEST_API, [API, events, 0])
            .map_err(|cause| Error::os("ask userfaultfd for unmaps", cause))?;
        // Older kernels keep a flag and not a count of the changes under way, so the end of one
        // hides another. A kernel that offers this feature of 5.18 is taken to have the fix
        // backported.
        if offered & FEATURE_EXACT_ADDRESS == 0 && kernel_version() < Some((5, 15)) {
            let why = "cannot rely on userfaultfd: the kernel is older than 5.15";
            return Err(Error::new(Status::Unsupported, why));
        }
        Ok(this)
    }

    /// Makes a request whose argument is `N` words, and returns them as the kernel left them.
    #[inline]
    fn request<const N: usize>(&self, number: u32, mut words: [u64; N]) -> nix::Result<[u64; N]> {
        let code = libc::_IOWR::<[u64; N]>(API as u32, number);
        // SAFETY: the code holds the argument's size, and none of these requests touches other
        // memory.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), code, words.as_mut_ptr()) })?;
        Ok(words)
    }

    /// Asks for the events of a range of whole pages, until it is unmapped.
    pub fn watch(&self, range: &Range<usize>) -> nix::Result<()> {
        let (start, len) = (range.start as u64, range.len() as u64);
        self.request(REQUEST_REGISTER, [start, len, REGISTER_MODE_WP, 0]).map(drop)
    }

    /// Whether the event of every change to watched memory has been read.
    ///
    /// The kernel counts a change from before the address is free until after its event is read,
    /// and meanwhile refuses this request with `EAGAIN`. Otherwise it refuses the empty range.
    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.request(REQUEST_WRITEPROTECT, [0; 3]) == Err(Errno::EINVAL)
    }

    /// Whether a range of whole pages lies in one mapping that is watched. It is `None` unless the
    /// kernel [is quiet](Self::is_quiet).
    ///
    /// The request maps pages from a file's cache, so on anonymous memory it fails and does
    /// nothing. The kernel looks for the mapping first, and says `ENOENT` if there is none or it is
    /// not registered.
    #[inline]
    pub fn is_in_watched_mapping(&self, range: &Range<usize>) -> Option<bool> {
        match self.request(REQUEST_CONTINUE, [range.start as u64, range.len() as u64, 0, 0]) {
            Err(Errno::EAGAIN) => None,
            // `EFAULT` is the answer for whole huge pages.
            outcome => Some(matches!(outcome, Err(Errno::EINVAL | Errno::EFAULT))),
        }
    }

    /// Reads the events that wait, which lets their callers go on, and passes on each range that
    /// loses its pages.
    pub fn read(&self, mut lost: impl FnMut(Range<usize>)) -> nix::Result<()> {
        let mut messages = [Message::default(); 16];
        let (place, size) = (messages.as_mut_ptr().cast(), size_of_val(&messages));
        // SAFETY: the place has this size, and any bytes are a message.
        let len = Errno::result(unsafe { libc::read(self.0.as_raw_fd(), place, size) })?;
        for message in messages.iter().take(len as usize / size_of::<Message>()) {
            match (message.event, message.arguments) {
                (EVENT_UNMAP | EVENT_REMOVE, [start, end, _]) => lost(start..end),
                (EVENT_REMAP, [from, to, len]) => {
                    lost(from..from.saturating_add(len));
                    // What was there may have gone without an event, and the place is watched
                    // again.
                    lost(to..to.saturating_add(len));
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl AsFd for Userfaultfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn kernel_version() -> Option<(u32, u32)> {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").ok()?;
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}
