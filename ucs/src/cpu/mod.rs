//! Everything that depends on the instruction set: the cycle counter, prefetching, copies, the
//! thread pointer, C's variable arguments, and a client request to Valgrind.

mod copy;
mod counter;
mod hints;
mod thread;
mod variadic;

pub use copy::{Stores, copy, copy_with, is_amd};
pub use counter::time;
pub(crate) use counter::{cycle_counter, nominal_counter_rate};
pub use hints::*;
pub use thread::thread_pointer;
pub use variadic::VaList;

/// Has the compiler lay out the branch that calls it away from the usual path.
#[cold]
#[inline(always)]
pub fn cold_path() {}
