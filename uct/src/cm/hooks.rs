//! The code of a worker's user that the service thread runs.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use ucs::Result;
use ucs::event::{EventSet, Interest};

/// Grants each new peer an amount, such as credit, as part of the handshake. The peer then has it
/// without waiting for this worker to progress. It is called on the service thread.
pub trait HandshakeHooks: Send + Sync {
    /// The amount for a new peer.
    fn grant(&self) -> u64;

    /// Takes back an amount whose handshake failed.
    fn revoke(&self, amount: u64);

    /// Decides whether to grant a peer's
    /// [request to cancel a disconnect](crate::Worker::request_cancel_disconnect). The same request
    /// may arrive more than once.
    fn cancel_disconnect(&self, subject: u64) -> bool {
        let _ = subject;
        false
    }
}

/// The amount that the handshake hooks have granted a peer. Dropping it revokes the grant, unless
/// `keep` was called.
pub(crate) struct Grant {
    amount: u64,
    hooks: Option<Arc<dyn HandshakeHooks>>,
}

impl Grant {
    pub(super) fn new(hooks: Option<Arc<dyn HandshakeHooks>>) -> Self {
        Self { amount: hooks.as_ref().map_or(0, |hooks| hooks.grant()), hooks }
    }

    pub(super) fn amount(&self) -> u64 {
        self.amount
    }

    pub fn keep(mut self) -> u64 {
        self.hooks = None;
        self.amount
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        if let Some(hooks) = &self.hooks {
            hooks.revoke(self.amount);
        }
    }
}

/// The user's code that progresses a worker on the service thread, when the user does not.
pub trait AsyncProgress: Send + Sync {
    /// Does what is due, and returns when to be called next. It is also called when the worker
    /// [asks](crate::Worker::request_async_progress), has news of a connection, or has an event after it
    /// was [armed](crate::Worker::arm_for_async_progress), and may be called for no reason.
    fn run(&self, waiter: &Waiter<'_>) -> Option<Instant>;

    /// Whether a peer's death may go unnoticed until the next [`run`](Self::run): the user is away,
    /// awaits nothing of any peer, and has not asked to be told of failures. It is called at most once
    /// after a `run` that has returned `None`.
    fn needs_no_keepalive(&self) -> bool {
        false
    }
}

/// The service thread's wait set, as one worker may use it.
#[derive(Debug)]
pub struct Waiter<'a> {
    pub(super) events: &'a EventSet,
    pub(super) token: u64,
    pub(super) is_peer_waiting: bool,
}

impl Waiter<'_> {
    /// Whether a peer has just said that it waits for the worker.
    pub fn is_peer_waiting(&self) -> bool {
        self.is_peer_waiting
    }

    /// Reports the descriptor once. Closing it is all that it takes to end that.
    pub(crate) fn watch(&self, descriptor: BorrowedFd<'_>) -> Result<()> {
        self.events.watch(descriptor, Interest::ReadOnce, self.token)
    }
}
