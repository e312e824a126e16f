//! Everything that depends on the instruction set: the cycle counter, prefetching, copies, and a
//! client request to Valgrind.

mod cache;
mod copy;
mod counter;
mod valgrind;

pub use cache::{CACHE_LINE, prefetch, prefetch_ahead_for_write, prefetch_for_write};
pub use copy::{Stores, copy, copy_with, is_amd};
pub use counter::time;
pub(crate) use counter::{cycle_counter, nominal_counter_rate};
pub use valgrind::note_foreign_write;

/// Has the compiler lay out the branch that calls it away from the usual path.
#[cold]
#[inline(always)]
pub fn cold_path() {}
