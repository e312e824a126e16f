//! Shared memory in sealed memory files. Such a file has no name, takes no room in `/dev/shm`,
//! vanishes with its last user, and cannot be cut short under a mapping.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, SealFlag, fcntl, open};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::Mode;
use ucs::os::page_size;
use ucs::sync::lock;
use ucs::{Error, Result, Status};

/// A multiple of the page size of every supported system.
pub(crate) const PAGE_ALIGN: usize = 64 << 10;

/// A zeroed file that can grow but never shrink. Its pages take memory only once they are touched.
pub(crate) fn create_file(name: &CStr, len: usize) -> Result<OwnedFd> {
    let failed = |cause| Error::os("create shared memory", cause);
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let file = ucs::streams::avoid(|| memfd_create(name, flags)).map_err(failed)?;
    grow_file(file.as_fd(), len as u64)?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_SEAL;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals)).map_err(failed)?;
    Ok(file)
}

pub(super) fn grow_file(file: BorrowedFd<'_>, len: u64) -> Result<()> {
    // Past this limit the kernel would not only refuse, but also send SIGXFSZ.
    if getrlimit(Resource::RLIMIT_FSIZE).is_ok_and(|(limit, _)| len > limit) {
        let why =
            "cannot create shared memory: the file-size limit is too low (raise it with ulimit -f)";
        return Err(Error::new(Status::ExceedsLimit, why));
    }
    i64::try_from(len)
        .map_or(Err(Errno::ENOMEM), |len| nix::unistd::ftruncate(file, len))
        .map_err(|cause| Error::os(format_args!("create {len} bytes of shared memory"), cause))
}

/// A readable and writable mapping. It is reached through raw pointers alone.
#[derive(Debug)]
pub(crate) struct Mapping(MmapRaw);

impl Mapping {
    /// Maps a range of a file, after checking that no access to it can raise SIGBUS.
    pub fn of_file(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        let seals = fcntl(file, FcntlArg::F_GET_SEALS).map(SealFlag::from_bits_truncate);
        let size = nix::sys::stat::fstat(file).map_or(0, |status| status.st_size as u64);
        if !seals.is_ok_and(|seals| seals.contains(SealFlag::F_SEAL_SHRINK))
            || offset.checked_add(len as u64).is_none_or(|end| end > size)
        {
            let why = "cannot map shared memory: the peer's file is not sealed, or too short";
            return Err(Error::new(Status::ShmemSegment, why));
        }
        let mapping = MmapOptions::new().offset(offset).len(len).map_raw(file.as_raw_fd());
        mapping.map(Self).map_err(|cause| Error::os(format_args!("map {len} shared bytes"), cause))
    }

    /// Maps zeroed memory of this process alone.
    pub fn private(len: usize) -> Result<Self> {
        let mapping = MmapOptions::new().len(len).map_anon().map(|mapping| Self(mapping.into()));
        mapping.map_err(|cause| Error::os(format_args!("allocate {len} bytes"), cause))
    }

    #[inline(always)]
    pub fn start(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Frees the whole pages in a range of a shared mapping, which then read as zeros everywhere.
    pub fn discard(&self, range: std::ops::Range<usize>) {
        let page = page_size();
        let (start, end) =
            (range.start.next_multiple_of(page), range.end.min(self.len()) / page * page);
        if start < end {
            // SAFETY: the only references into a mapping are to atomics, which a peer could set to
            // zero just as well. A failure only leaves the pages in use.
            let _ = unsafe {
                self.0.unchecked_advise_range(UncheckedAdvice::Remove, start, end - start)
            };
        }
    }
}

/// A readable and writable mapping at an address that the application chose.
#[derive(Debug)]
pub(crate) struct Placed(*mut [u8]);

impl Placed {
    /// Maps a range of a file, or zeroed private memory, in place of whatever is at `memory`.
    ///
    /// # Safety
    /// Nothing uses those addresses, up to the end of their last page.
    pub unsafe fn new(memory: *mut [u8], file: Option<(BorrowedFd<'_>, u64)>) -> Result<Self> {
        let (start, len) = (memory.cast::<libc::c_void>(), memory.len());
        if start.is_null() || len == 0 || !start.addr().is_multiple_of(page_size()) {
            let why = format!(
                "cannot allocate {len} bytes at {start:p}: it takes a length, and the start of a page"
            );
            return Err(Error::new(Status::InvalidParam, why));
        }
        let (flags, fd, offset) = file
            .map_or((libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0), |(file, offset)| {
                (libc::MAP_SHARED, file.as_raw_fd(), offset as libc::off_t)
            });
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: nothing uses the addresses that `MAP_FIXED` replaces, as this function requires.
        match unsafe { libc::mmap(start, len, rights, flags | libc::MAP_FIXED, fd, offset) } {
            libc::MAP_FAILED => {
                Err(Error::os(format_args!("allocate {len} bytes at {start:p}"), Errno::last()))
            }
            start => Ok(Self(std::ptr::slice_from_raw_parts_mut(start.cast(), len))),
        }
    }

    pub fn memory(&self) -> *mut [u8] {
        self.0
    }
}

impl Drop for Placed {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own.
        unsafe { libc::munmap(self.0.cast(), self.0.len()) };
    }
}

const ARENA_NAME: &CStr = c"rucx-memory";

/// The one file that holds all the memory that a context allocates, so that a region costs no
/// descriptor. An offset is never used twice: a stale key can only ever reach a hole.
#[derive(Default)]
pub(crate) struct Arena(Mutex<Option<(Arc<OwnedFd>, u64)>>);

impl Arena {
    /// Maps a new range, and returns it with its offset in the file.
    pub fn extend(&self, len: usize) -> Result<(Mapping, u64)> {
        let mut state = lock(&self.0);
        let (file, end) = match &mut *state {
            Some(state) => state,
            None => state.insert((Arc::new(create_file(ARENA_NAME, 0)?), 0)),
        };
        let offset = *end;
        let padded = len.checked_next_multiple_of(PAGE_ALIGN).ok_or(Status::NoMemory)?;
        let new_end = offset.checked_add(padded as u64).ok_or(Status::NoMemory)?;
        // A shared file is not counted against the overcommit limit, so an impossible size would
        // fail only when it is touched. A private mapping asks the kernel now.
        drop(Mapping::private(padded)?);
        grow_file(file.as_fd(), new_end)?;
        *end = new_end;
        Ok((Mapping::of_file(file.as_fd(), offset, padded)?, offset))
    }

    /// Opens another process's descriptor, if that is an arena. Opening any other file could have effects.
    pub fn open(pid: libc::pid_t, descriptor: u64) -> Option<OwnedFd> {
        let path = format!("/proc/{pid}/fd/{descriptor}");
        let name = format!("/memfd:{} (deleted)", ARENA_NAME.to_string_lossy());
        std::fs::read_link(&path).ok().filter(|target| *target == *name)?;
        let flags = OFlag::O_RDWR | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
        ucs::streams::avoid(|| open(path.as_str(), flags, Mode::empty())).ok()
    }

    /// The file, once something was allocated.
    pub fn file(&self) -> Option<Arc<OwnedFd>> {
        lock(&self.0).as_ref().map(|(file, _)| file.clone())
    }
}
