//! What the service thread does for a worker that may not be progressing.

use std::sync::Arc;

use super::Docket;
use crate::protocol::Free;

pub(crate) struct Greeter {
    pub credit: Arc<Free>,
    pub docket: Arc<Docket>,
}

impl uct::Greeter for Greeter {
    fn grant(&self) -> u64 {
        self.credit.first_grant() as u64
    }

    fn revoke(&self, amount: u64) {
        self.credit.take_back(amount as usize);
    }

    fn uphold(&self, serial: u64) -> bool {
        self.docket.void(serial)
    }
}
