//! The width at which each word of a region has been lent as an atomic. Rust leaves it undefined
//! when atomic accesses of different sizes race on the same bytes, so a word keeps its first width.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use ucs::{Error, Result};

/// A byte for each aligned 8 bytes of a region: the width in bytes, or zero. The table is mapped at
/// its first use, and only the pages that are used take memory.
#[derive(Default)]
pub(super) struct Widths(OnceLock<MmapRaw>);

impl Widths {
    /// Gives `width` to the word at `index`, of `count`, unless it has one. Returns its width.
    pub fn claim(&self, index: usize, count: usize, width: u8) -> Result<u8> {
        let table = match self.0.get() {
            Some(table) => table,
            None => {
                let table = MmapOptions::new().len(count).no_reserve_swap().map_anon();
                let table = table.map_err(|cause| Error::os("record an atomic's width", cause))?;
                self.0.get_or_init(|| table.into())
            }
        };
        assert!(index < table.len());
        // SAFETY: the byte lies in the table, which is only ever accessed as atomic bytes.
        let entry = unsafe { AtomicU8::from_ptr(table.as_mut_ptr().add(index)) };
        Ok(match entry.load(Ordering::Relaxed) {
            0 => {
                let claimed =
                    entry.compare_exchange(0, width, Ordering::Relaxed, Ordering::Relaxed);
                claimed.err().unwrap_or(width)
            }
            first => first,
        })
    }
}
