//! What the service thread does for a worker that may not be progressing.

use std::sync::Arc;

use super::PendingDisconnects;
use crate::protocol::Free;

pub(crate) struct HandshakeHooks {
    pub credit: Arc<Free>,
    pub pending_disconnects: Arc<PendingDisconnects>,
}

impl uct::HandshakeHooks for HandshakeHooks {
    fn grant(&self) -> u64 {
        self.credit.first_grant() as u64
    }

    fn revoke(&self, amount: u64) {
        self.credit.take_back(amount as usize);
    }

    fn cancel_disconnect(&self, serial: u64) -> bool {
        self.pending_disconnects.withdraw_proposal(serial)
    }
}
