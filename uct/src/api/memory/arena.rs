//! The one file that holds all the memory that a context allocates, so that a region costs no
//! descriptor. An offset is never used twice: a stale key can only ever reach a hole.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use ucs::sync::lock;
use ucs::{Result, Status};

use super::file::grow_file;
use super::{Mapping, PAGE_ALIGN, create_file};

#[derive(Default)]
pub(crate) struct Arena(Mutex<Option<(Arc<OwnedFd>, u64)>>);

impl Arena {
    /// Maps a new range, and returns it with its offset in the file.
    pub fn extend(&self, len: usize) -> Result<(Mapping, u64)> {
        let mut state = lock(&self.0);
        let (file, end) = match &mut *state {
            Some(state) => state,
            None => state.insert((Arc::new(create_file(c"rucx-memory", 0)?), 0)),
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

    /// The file, once something was allocated.
    pub fn file(&self) -> Option<Arc<OwnedFd>> {
        lock(&self.0).as_ref().map(|(file, _)| file.clone())
    }
}
