//! The code of a worker's user that the service thread runs.

use std::sync::Arc;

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
