//! Reliable connections over RDMA adapters: InfiniBand and RoCE.
//!
//! ```text
//!  lane ── queue of messages ────────────► peer's receive buffers, shared by its lanes
//!       ├─ rail 0 ─┐
//!       └─ rail 1 ─┴─ put, get, atomics ─► peer's registered memory
//! ```
//!
//! Each line is a queue pair, [agreed](connect) over the pair's link. A [rail] is apart from the
//! messages because a refused key stops its queue pair at both ends, and must cost no message. It
//! also keeps a large transfer from holding up small ones.
//!
//! All of it is generic over the [`Backend`] that posts and polls.

mod accesses;
mod connect;
mod endpoint;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub(crate) mod fuzz;
mod header;
mod hub;
mod interface;
mod lane;
mod messages;
mod queue;
mod rail;
mod station;

use std::marker::PhantomData;
use std::sync::Arc;

pub(crate) use connect::Opened;
pub(crate) use endpoint::Endpoint;
pub(crate) use interface::Interface;
use ucs::Result;

use self::station::Station;
use crate::context::Devices;
use crate::transports::{self, Interfaces};
use crate::verbs::queues::Backend;
use crate::verbs::{Adapters, Port};
use crate::{Capabilities, Costs, Reach, Resource, Rma, contract};

/// The most bytes in one work request's message, with its header.
const SEGMENT: usize = (8 << 10) + 256;
const MAX_MESSAGE: usize = SEGMENT - header::LEN;
const MAX_ZERO_COPY: usize = 4 << 20;

/// What a buffer costs when the cache has it, and when it is pinned and released for one use.
const CACHED: Costs = Costs { latency: 0.0, overhead: 200.0, bandwidth: f64::INFINITY };
const UNCACHED: Costs = Costs { latency: 0.0, overhead: 10_000.0, bandwidth: 40.0 };

/// Where a transport of this family has its places in the lists of all transports.
pub(crate) trait Listed: Backend + Sized {
    fn interface(interfaces: &mut Interfaces) -> &mut Option<Box<Interface<Self>>>;

    fn opened(opened: Box<Opened<Self>>) -> transports::Opened;
}

struct Domain<B>(Arc<Adapters>, PhantomData<fn() -> B>);

/// The transport on one backend, if the settings allow it and it drives one of the adapters.
pub(crate) fn domain<B: Listed>(
    adapters: &Arc<Adapters>,
    devices: &Devices,
) -> Option<Arc<dyn contract::Domain>> {
    (devices.allows_transport(B::NAME) && adapters.devices.iter().any(|device| B::drives(device)))
        .then(|| Arc::new(Domain::<B>(adapters.clone(), PhantomData)) as _)
}

fn capabilities<B: Backend>(port: &Port, rails: usize) -> Capabilities {
    /// The share of the wire that is left by the packets' headers.
    const PAYLOAD_SHARE: f64 = 0.96;
    let latency = if port.is_roce() { 1200.0 } else { 800.0 };
    Capabilities {
        transport: B::NAME,
        reach: Reach::Network,
        max_message: MAX_MESSAGE,
        max_zero_copy: MAX_ZERO_COPY,
        rma: Rma::Registered,
        atomics: if port.device.has_atomics() { Rma::Registered } else { Rma::None },
        costs: Costs {
            latency,
            overhead: B::OVERHEAD,
            bandwidth: PAYLOAD_SHARE * port.gigabits() / 8.0,
        },
        rails,
        registration: Some(if port.device.cache.source().is_some() { CACHED } else { UNCACHED }),
    }
}

impl<B: Listed> contract::Domain for Domain<B> {
    fn resources(&self) -> Vec<Resource> {
        let resource = |port: &Port| Resource {
            device: port.name.clone(),
            capabilities: capabilities::<B>(port, 1),
            facts: port.facts(),
        };
        self.0.ports().iter().filter(|port| B::drives(&port.device)).map(resource).collect()
    }

    fn open(
        &self,
        interfaces: &mut Interfaces,
        wakeup: bool,
    ) -> Result<Option<Arc<dyn contract::Port>>> {
        let station = Arc::new(Station::<B>::new(&self.0, wakeup)?);
        *B::interface(interfaces) = Some(Box::new(Interface::new(station.clone())));
        Ok(Some(Arc::new(connect::Dock(station))))
    }
}
