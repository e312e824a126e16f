//! The domains of all transports, as one type.

use std::sync::Arc;

use ucs::Result;

use super::Interfaces;
use crate::api::Resource;
use crate::cm::{ConnInfo, Connector, Network, Periodic, Proposal, WireupData};
use crate::transport::Domain;

pub(crate) trait AnyDomain: Send + Sync {
    fn resources(&self) -> Vec<Resource>;

    /// Adds the transport's interface to a new worker. Returns its connector, if it reaches other
    /// workers.
    fn open(&self, interfaces: &mut Interfaces, wakeup: bool)
    -> Result<Option<Arc<dyn Connector>>>;
}

struct Listed<D, F> {
    domain: D,
    install: F,
}

/// Wraps a domain. `install` puts each of its interfaces in its place, and is told whether the
/// worker may sleep.
pub(super) fn listed<D: Domain>(
    domain: D,
    install: impl Fn(&mut Interfaces, D::Interface, bool) -> Result<()> + Send + Sync + 'static,
) -> Arc<dyn AnyDomain> {
    Arc::new(Listed { domain, install })
}

impl<D: Domain, F> AnyDomain for Listed<D, F>
where
    F: Fn(&mut Interfaces, D::Interface, bool) -> Result<()> + Send + Sync,
{
    fn resources(&self) -> Vec<Resource> {
        self.domain.resources()
    }

    fn open(
        &self,
        interfaces: &mut Interfaces,
        wakeup: bool,
    ) -> Result<Option<Arc<dyn Connector>>> {
        let (interface, connector) = self.domain.open(wakeup)?;
        (self.install)(interfaces, interface, wakeup).map(|()| connector)
    }
}

/// Transports that peers cannot tell apart, the best first, under one transport number. Each side
/// of a connection uses the first of its own alternatives that can create its queues, so no peer
/// costs the queues of two transports.
pub(super) struct Alternatives<T: ?Sized>(pub Vec<Arc<T>>);

impl AnyDomain for Alternatives<dyn AnyDomain> {
    fn resources(&self) -> Vec<Resource> {
        self.0.iter().flat_map(|domain| domain.resources()).collect()
    }

    fn open(
        &self,
        interfaces: &mut Interfaces,
        wakeup: bool,
    ) -> Result<Option<Arc<dyn Connector>>> {
        let connectors =
            self.0.iter().filter_map(|domain| domain.open(interfaces, wakeup).transpose());
        Ok(Some(Arc::new(Alternatives(connectors.collect::<Result<_>>()?))))
    }
}

impl Connector for Alternatives<dyn Connector> {
    fn propose(&self, conn: &ConnInfo, offer: Option<&WireupData>) -> Result<Option<Proposal>> {
        let mut outcome = Ok(None);
        for connector in &self.0 {
            outcome = connector.propose(conn, offer);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    fn check_lanes(&self, network: &Network) -> Periodic {
        self.0
            .iter()
            .map(|connector| connector.check_lanes(network))
            .max()
            .unwrap_or(Periodic::NoLanes)
    }
}
