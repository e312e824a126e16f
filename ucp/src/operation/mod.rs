//! The safe forms of an operation, and why each is sound.
//!
//! | Form | Keeps the buffer in use by |
//! |---|---|
//! | [`Call::wait`] | not returning or unwinding until completion |
//! | [`Scope`] | not ending until all its operations are complete, whatever became of their handles |
//! | [`Operation`] | owning it, and leaving it with the worker if it is dropped early |

mod buffer;
mod call;
mod datatype;
mod deadline;
mod held;
mod owned;
mod scope;
mod slot;

pub use buffer::{Buffer, Contiguous, ContiguousMut, Sealed, Sink, Source};
pub use call::{Call, Outcome};
pub use datatype::{Generic, Pack, Unpack, Vectored};
pub use deadline::{Deadline, Timed};
pub(crate) use held::Held;
pub use owned::{Completion, Operation};
pub use scope::{Scope, Scoped};
pub(crate) use slot::RequestSlots;
