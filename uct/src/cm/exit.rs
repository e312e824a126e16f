//! Waiting, when a worker is dropped or the process exits, until the peers' hosts have what was
//! sent.
//!
//! The [service thread](super::reactor) does the work, since at an exit any other thread may be
//! using the workers. The hook is a destructor of the binary and not an `atexit` handler. So it
//! runs after the application's handlers, which may still communicate, and after the destructors of
//! the libraries that depend on this one.

use std::sync::{Arc, Weak};

use super::command::{Command, Inbox, PairKey};
use super::heartbeat::Heartbeat;
use crate::api::PerProcess;

/// The inboxes of this process's service threads. The child of a fork finds none of its parent's,
/// and so leaves the parent's connections alone.
static SERVICES: PerProcess<Vec<Weak<Inbox>>> = PerProcess::new();

/// The priority makes it the last destructor of a program that has the library linked in.
#[used]
#[unsafe(link_section = ".fini_array.00101")]
static AT_EXIT: extern "C" fn() = at_exit;

/// Registers a service thread, so that its connections are closed in good order when the process
/// exits.
pub(super) fn enroll(inbox: &Arc<Inbox>) {
    // A linker takes the hook out of a static library only if something refers to it.
    std::hint::black_box(&AT_EXIT);
    SERVICES.with(|services| {
        services.retain(|service| service.strong_count() > 0);
        services.push(Arc::downgrade(inbox));
    });
}

/// Starts the departure from the peers of `pairs`, or from all peers if that is `None`, and waits
/// until it is complete.
pub(super) fn leave(inboxes: &[Arc<Inbox>], pairs: Option<Vec<PairKey>>) {
    Heartbeat::wait_for(|heartbeat| {
        for inbox in inboxes {
            inbox.send(Command::Leave(pairs.clone(), heartbeat.clone()));
        }
    });
}

extern "C" fn at_exit() {
    let upgrade =
        |services: &mut Vec<Weak<Inbox>>| services.iter().filter_map(Weak::upgrade).collect();
    let mut inboxes: Vec<Arc<Inbox>> = SERVICES.with_existing(upgrade).unwrap_or_default();
    inboxes.retain(|inbox| !inbox.has_stopped());
    leave(&inboxes, None);
}
