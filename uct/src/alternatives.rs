//! Transports that peers cannot tell apart, listed under one transport number. Each side of a
//! connection uses the first of its own alternatives that can create its queues, so no peer costs
//! the queues of two transports.

use std::sync::Arc;

use ucs::Result;

use crate::Resource;
use crate::cm::{Introduction, LinkInfo, Mailbox, Network};
use crate::contract::{Completion, Domain, Port};
use crate::transports::Interfaces;

/// The alternatives, the best first.
pub(crate) struct Alternatives<T: ?Sized>(pub Vec<Arc<T>>);

impl Domain for Alternatives<dyn Domain> {
    fn resources(&self) -> Vec<Resource> {
        self.0.iter().flat_map(|domain| domain.resources()).collect()
    }

    fn open(&self, interfaces: &mut Interfaces, wakeup: bool) -> Result<Option<Arc<dyn Port>>> {
        let ports = self.0.iter().filter_map(|domain| domain.open(interfaces, wakeup).transpose());
        Ok(Some(Arc::new(Alternatives(ports.collect::<Result<_>>()?))))
    }
}

impl Port for Alternatives<dyn Port> {
    fn propose(
        &self,
        link: &LinkInfo,
        offer: Option<&Introduction>,
    ) -> Result<Option<(Introduction, Completion)>> {
        let mut outcome = Ok(None);
        for port in &self.0 {
            outcome = port.propose(link, offer);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    fn patrol(&self, network: &Network, mailbox: &Mailbox) -> bool {
        self.0.iter().fold(false, |any, port| port.patrol(network, mailbox) | any)
    }
}
