//! The layer beneath the safe API and the C library. It is internal to rucx, and may change in any
//! release.
//!
//! Here the caller supplies the memory of each [`Request`], vouches for buffers, and keeps one
//! thread at a time in a [`Worker`]. Callbacks run only inside [`Worker::progress`], and may use
//! the worker. A [`Packer`] or [`Unpacker`] runs inside the engine: what it asks of the worker
//! fails with [`Status::Busy`](crate::Status::Busy), or is put off if it is a release.

mod endpoints;
mod messages;
mod post;
mod progress;
mod sleep;
mod way;
mod worker;

pub use messages::Message;
pub use uct::{Atomic, AtomicOp, ConnectionRequest, Listener, Payload, Waker, Width};
pub use way::Way;
pub use worker::Worker;

pub use crate::engine::{Action, Api, EndpointKey, Pin, Role, WayKey};
pub use crate::operation::Sealed;
pub use crate::request::{Callback, Data, Packer, Request, Unpacker};
