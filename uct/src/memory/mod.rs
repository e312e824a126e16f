//! Memory that peers can access: regions, their keys, and the files that back shared memory.

mod arena;
mod file;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub(crate) mod fuzz;
mod key;
mod region;

pub(crate) use arena::Arena;
pub(crate) use file::{Mapping, PAGE_ALIGN, create_file};
pub use key::RemoteKey;
pub use region::{Access, Region};
