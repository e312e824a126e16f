//! The types and constants of the API, with the layouts and values of UCX 1.22.
//!
//! C may put any number in an enumeration, so one that it passes is a `MaybeUninit`, read as a number.

mod am;
mod context;
mod datatype;
mod endpoint;
mod handles;
mod memory;
mod operation;
mod services;
mod status;
mod worker;

pub use am::*;
pub use context::*;
pub use datatype::*;
pub use endpoint::*;
pub use handles::*;
pub use memory::*;
pub use operation::*;
pub use services::*;
pub use status::*;
pub use worker::*;
