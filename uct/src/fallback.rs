//! Telling the user, once, that a transport was lost and why.

use std::fmt::Display;
use std::sync::atomic::{AtomicU8, Ordering};

use ucs::{Error, Status};

use crate::transports::TRANSPORTS;

/// Warns of a process's first loss of a transport. Its cause usually holds for every peer, so later
/// losses are logged at the info level. `scope` says who is affected, as in "by this worker".
pub(crate) fn warn(transport: &str, scope: impl Display, error: &Error) {
    static WARNED: AtomicU8 = AtomicU8::new(0);
    let bit = TRANSPORTS.iter().position(|known| known.name == transport).map_or(0, |at| 1 << at);
    // A peer that dies in the handshake is reported as dead, so the lost transport needs no
    // warning.
    if error.status() != Status::ConnectionReset
        && WARNED.fetch_or(bit, Ordering::Relaxed) & bit == 0
    {
        ucs::warn!("{transport} is not used {scope}: {error}");
    } else {
        ucs::info!("{transport} is not used {scope}: {error}");
    }
}

/// Whether a failure is for lack of descriptors. That is temporary, so at start-up it must not
/// disable a transport for good.
pub(crate) fn passes(error: &Error) -> bool {
    matches!(error.os_code(), Some(libc::EMFILE | libc::ENFILE))
}
