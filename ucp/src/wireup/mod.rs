//! The life of a connection: made at an endpoint's first use, shared by all the endpoints to that
//! worker, and ended when it fails or [neither side needs it](release).

mod connect;
mod hooks;
mod lose;
mod release;

pub(crate) use connect::Dial;
pub(crate) use hooks::HandshakeHooks;
pub(crate) use release::{PendingDisconnects, Release, ReleaseMessage};
