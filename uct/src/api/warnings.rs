//! Warnings that a process gives only once.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Mutex;

use ucs::sync::lock;
use ucs::{Error, Status};

/// The kinds of event that have already been warned of.
static SEEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Lets [`warn_once`] warn of this kind again.
pub(crate) fn warn_again(kind: &str) {
    lock(&SEEN).remove(kind);
}

/// Warns the first time that something of a kind happens in this process.
pub(crate) fn warn_once(kind: impl Display, message: impl Display) {
    if lock(&SEEN).insert(kind.to_string()) {
        ucs::warn!("{message}");
    } else {
        ucs::debug!("{message}");
    }
}

/// Warns of a process's first loss of a transport. Its cause usually holds for every peer, so later
/// losses are logged at the info level. `scope` says who is affected, as in "by this worker".
pub(crate) fn warn_unused(transport: &str, scope: impl Display, error: &Error) {
    // A peer that dies in the handshake is reported as dead, so the lost transport needs no
    // warning.
    if error.status() != Status::ConnectionReset && lock(&SEEN).insert(transport.into()) {
        ucs::warn!("{transport} is not used {scope}: {error}");
    } else {
        ucs::info!("{transport} is not used {scope}: {error}");
    }
}

/// Whether a failure is for lack of descriptors. That is temporary, so at start-up it must not
/// disable a transport for good.
pub(crate) fn lacks_descriptors(error: &Error) -> bool {
    matches!(error.os_code(), Some(libc::EMFILE | libc::ENFILE))
}
