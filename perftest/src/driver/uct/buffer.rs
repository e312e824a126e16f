//! A buffer of a UCT test, in memory that the context has allocated and that a peer may access.

use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use anyhow::{Context as _, Result, ensure};
use uct::{Access, Context, Region};

use crate::driver::pattern::{Bytes, FILLER, Pattern};
use crate::spec::Test;

/// Room for one message, and a spare byte after it.
pub struct Buffer {
    pub region: Region,
    /// Where the message's pieces lie. None is empty.
    pub pieces: Vec<Range<usize>>,
}

impl Buffer {
    /// With `is_scattered` the message has the pieces of `-s`, and otherwise one.
    pub fn allocate(context: &Context, test: &Test, is_scattered: bool) -> Result<Self> {
        let region = context
            .allocate(test.buffer_pitch(), Access::ReadWrite)
            .context("cannot allocate the buffers (lower -s)")?;
        // SAFETY: the region is this long, and nobody else has its key yet.
        unsafe { region.memory().cast::<u8>().write_bytes(FILLER, test.buffer_pitch()) };
        let pieces = if is_scattered {
            test.pieces_at(0, true).filter(|piece| !piece.is_empty()).collect()
        } else {
            std::iter::once(0..test.size()).collect()
        };
        Ok(Self { region, pieces })
    }

    /// The memory of a range, which may be used if the range lies in the region.
    #[inline(always)]
    pub fn at(&self, range: Range<usize>) -> *mut [u8] {
        let start = self.region.memory().cast::<u8>().wrapping_add(range.start);
        std::ptr::slice_from_raw_parts_mut(start, range.end - range.start)
    }

    #[inline(always)]
    fn checked(&self, offset: usize, length: usize) -> Result<*mut u8> {
        let is_inside = offset.saturating_add(length) <= self.region.memory().len();
        ensure!(is_inside, "an access is outside its buffer, which is a bug in ucx_perftest");
        Ok(self.at(offset..offset + length).cast())
    }

    /// The offset of the message's last byte.
    pub fn last_offset(&self) -> usize {
        self.pieces.last().map_or(0, |piece| piece.end - 1)
    }

    pub fn spare_offset(&self) -> usize {
        self.region.memory().len() - 1
    }

    pub fn fill(&self, pattern: Pattern) -> Result<()> {
        pattern.fill_pieces(self, &self.pieces)
    }

    pub fn check(&self, pattern: Pattern) -> Result<()> {
        pattern.check_pieces(self, &self.pieces)
    }
}

impl Bytes for Buffer {
    #[inline(always)]
    fn load(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        let source = self.checked(offset, target.len())?;
        // Each call reads anew, and after whatever told the caller that the bytes are there.
        fence(Ordering::Acquire);
        // SAFETY: the range lies in the region, and the target is not in it.
        unsafe { ucs::cpu::copy(source, target.as_mut_ptr(), target.len()) };
        Ok(())
    }

    #[inline(always)]
    fn store(&self, offset: usize, source: &[u8]) -> Result<()> {
        let target = self.checked(offset, source.len())?;
        // SAFETY: the range lies in the region, of which no slice outlives a send.
        unsafe { ucs::cpu::copy(source.as_ptr(), target, source.len()) };
        Ok(())
    }
}
