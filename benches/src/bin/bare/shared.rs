//! The memory of the loops: words that both processes see, and buffers that each has to itself.

use std::sync::atomic::{AtomicU64, Ordering::Acquire};
use std::{io, ptr, slice};

use anyhow::{Context, Result};
use memmap2::{Advice, MmapMut};

/// Words this far apart share neither a cache line nor the pair of lines that is prefetched as one.
pub const APART: usize = 128 / size_of::<u64>();
const HUGE_PAGE: usize = 2 << 20;

/// Zeroed, page-aligned words that stay shared across a fork, for the life of the process.
pub fn words(count: usize) -> Result<&'static [AtomicU64]> {
    let (rights, kind) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
    // SAFETY: a new mapping, placed by the kernel, disturbs no other memory.
    let start =
        unsafe { libc::mmap(ptr::null_mut(), count * size_of::<u64>(), rights, kind, -1, 0) };
    if start == libc::MAP_FAILED {
        return Err(io::Error::last_os_error()).context("cannot map shared memory");
    }
    // SAFETY: the mapping is aligned, zeroed, this long and never unmapped, and atomics may be
    // written by another process.
    Ok(unsafe { slice::from_raw_parts(start.cast(), count) })
}

/// Spins until `word` is at least `value`, acquiring what was written before it.
///
/// There is no pause instruction, which would add up to its own length to every latency.
#[inline(always)]
pub fn await_at_least(word: &AtomicU64, value: u64) -> u64 {
    loop {
        let seen = word.load(Acquire);
        if seen >= value {
            return seen;
        }
    }
}

/// At least `size` private bytes, not yet touched.
pub fn buffer(size: usize, huge_pages: bool) -> Result<MmapMut> {
    // One page extra leaves room for a whole huge page wherever the mapping starts.
    let length = if huge_pages { size.next_multiple_of(HUGE_PAGE) + HUGE_PAGE } else { size };
    let map = MmapMut::map_anon(length).with_context(|| format!("cannot allocate {size} bytes"))?;
    if huge_pages {
        map.advise(Advice::HugePage).context("this kernel has no huge pages; drop --huge-pages")?;
    }
    Ok(map)
}
