//! Pools of equal slots, which grow on demand and give back what has long been unused.
//!
//! Free slots are on one of two stacks. [`Pool::trim`] releases the chunks that lie wholly on the
//! `unused` stack, then moves every free slot there; a slot leaves it only when the `recent` stack
//! is empty. So taking and returning a slot keeps no statistics, yet a working set is never
//! released.

use std::alloc::{self, Layout};
use std::ptr::NonNull;

const CHUNK_BYTES: usize = 16 << 10;
const SLOT_ALIGN: usize = 64;

/// The first word of a free slot.
type Next = Option<NonNull<u8>>;

#[derive(Debug, Default)]
struct Stack(Next);

impl Stack {
    /// # Safety
    /// The slot is a free slot of the stack's pool.
    #[inline(always)]
    unsafe fn push(&mut self, slot: NonNull<u8>) {
        // SAFETY: a slot is aligned and large enough for a word, and nobody else uses a free one.
        unsafe { slot.cast::<Next>().write(self.0) };
        self.0 = Some(slot);
    }

    #[inline(always)]
    fn pop(&mut self) -> Next {
        let slot = self.0?;
        // SAFETY: `push` wrote the word, and the slot has been free since.
        self.0 = unsafe { slot.cast::<Next>().read() };
        Some(slot)
    }
}

/// A pool of uninitialised, cache-line-aligned slots of one size. Dropping it frees every slot,
/// also those in use.
#[derive(Debug)]
pub struct Pool {
    recent: Stack,
    unused: Stack,
    slot_size: usize,
    chunks: Vec<NonNull<u8>>,
}

// SAFETY: the pool owns its chunks, and is tied to no thread.
unsafe impl Send for Pool {}

impl Pool {
    /// An empty pool of slots of at least `slot_size` bytes. It allocates nothing yet.
    pub fn new(slot_size: usize) -> Self {
        Self {
            recent: Stack::default(),
            unused: Stack::default(),
            slot_size: slot_size.max(1).checked_next_multiple_of(SLOT_ALIGN).unwrap_or(usize::MAX),
            chunks: Vec::new(),
        }
    }

    /// A slot, or `None` when memory has run out.
    #[inline(always)]
    pub fn get(&mut self) -> Option<NonNull<u8>> {
        self.recent.pop().or_else(|| self.get_slow_path())
    }

    /// Returns a slot.
    ///
    /// # Safety
    /// The slot came from [`get`](Self::get) on this pool, and is not used again.
    #[inline(always)]
    pub unsafe fn put(&mut self, slot: NonNull<u8>) {
        // SAFETY: the slot came from this pool and is not used again, as this function requires.
        unsafe { self.recent.push(slot) }
    }

    /// Releases the chunks of which no slot has been in use since the call before.
    pub fn trim(&mut self) {
        // One chunk is not worth releasing, and keeping it leaves a small pool free of allocation.
        if self.chunks.len() <= 1 && self.slot_size <= CHUNK_BYTES {
            return;
        }
        if self.unused.0.is_some() {
            self.release_unused_chunks();
        }
        while let Some(slot) = self.recent.pop() {
            // SAFETY: it was a free slot of this pool.
            unsafe { self.unused.push(slot) };
        }
    }

    fn release_unused_chunks(&mut self) {
        let (Some(layout), per_chunk) = (self.chunk_layout(), self.slots_per_chunk()) else {
            return;
        };
        self.chunks.sort_unstable();
        let mut slots: Vec<_> = std::iter::from_fn(|| self.unused.pop()).collect();
        slots.sort_unstable();
        let mut rest = &slots[..];
        self.chunks.retain(|chunk| {
            let end = chunk.addr().get() + layout.size();
            let own;
            (own, rest) = rest.split_at(rest.partition_point(|slot| slot.addr().get() < end));
            if own.len() == per_chunk {
                // SAFETY: the chunk was allocated with this layout, and all of its slots are free.
                unsafe { alloc::dealloc(chunk.as_ptr(), layout) };
                return false;
            }
            // SAFETY: they were free slots of this pool.
            own.iter().for_each(|&slot| unsafe { self.unused.push(slot) });
            true
        });
    }

    fn slots_per_chunk(&self) -> usize {
        (CHUNK_BYTES / self.slot_size).max(1)
    }

    fn chunk_layout(&self) -> Option<Layout> {
        Layout::from_size_align(self.slots_per_chunk() * self.slot_size, SLOT_ALIGN).ok()
    }

    #[cold]
    fn get_slow_path(&mut self) -> Option<NonNull<u8>> {
        if let Some(slot) = self.unused.pop() {
            return Some(slot);
        }
        self.chunks.try_reserve(1).ok()?;
        // SAFETY: the layout holds at least one slot, so its size is not zero.
        let chunk = NonNull::new(unsafe { alloc::alloc(self.chunk_layout()?) })?;
        self.chunks.push(chunk);
        for index in (1..self.slots_per_chunk()).rev() {
            // SAFETY: the slot lies in the new chunk.
            unsafe { self.recent.push(chunk.add(index * self.slot_size)) };
        }
        Some(chunk)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let Some(layout) = self.chunk_layout() else { return };
        for chunk in &self.chunks {
            // SAFETY: every chunk was allocated with this layout.
            unsafe { alloc::dealloc(chunk.as_ptr(), layout) };
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn cycle(pool: &mut Pool, count: usize) {
        let slots: Vec<_> = (0..count).map(|_| pool.get().unwrap()).collect();
        // SAFETY: the slots are from this pool.
        slots.into_iter().for_each(|slot| unsafe { pool.put(slot) });
    }

    #[test]
    fn a_pool_keeps_its_working_set_and_releases_the_rest() {
        let mut pool = Pool::new(128);
        cycle(&mut pool, 10_000);
        let peak = pool.chunks.len();
        for _ in 0..3 {
            pool.trim();
            assert_eq!(pool.chunks.len(), peak);
            cycle(&mut pool, 10_000);
        }
        for _ in 0..3 {
            pool.trim();
            cycle(&mut pool, 10);
        }
        assert!(pool.chunks.len() <= peak / 20, "{} of {peak} chunks kept", pool.chunks.len());
    }
}
