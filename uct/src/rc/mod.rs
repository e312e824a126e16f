//! Reliable connections over RDMA adapters: InfiniBand and RoCE.
//!
//! ```text
//!  lane ── queue of messages ────────────► peer's receive buffers, shared by its lanes
//!       ├─ rail 0 ─┐
//!       └─ rail 1 ─┴─ put, get, atomics ─► peer's registered memory
//! ```
//!
//! Each line is a [queue], [set up](connect) over the control connection. A [rail] is separate from
//! the messages because a refused rkey stops its queue, which must not lose any message. It also
//! keeps a large transfer from delaying small ones. When the message queue fails, the messages are
//! [replayed](failover) over TCP.
//!
//! All of it is generic over the [`Backend`] that posts and polls. On a *dynamic* backend (DC), a
//! queue has no queue pair of its own but takes [turns](initiator_pool) on shared initiators, and
//! an idle lane shrinks to its [contact].
//!
//! # The path of a message
//!
//! The [endpoint] locks the [transmitter] and finds its [lane] there. The lane packs the message
//! into one of the [send buffers](send_buffers), pushes it on its [queue], and rings the doorbell.
//! At the peer it lands in a buffer of the [receive port](receive_port). The [interface]'s progress
//! polls for it, and [inbound] finds the lane by the [header] and calls the handler. The next
//! header that goes back acknowledges the message, which frees its buffer and its credit.
//!
//! # Files
//!
//! | Part | File | Job |
//! |---|---|---|
//! | API | [`interface`], [`endpoint`] | A worker's lanes, and one lane, as the user sees them |
//! | Connecting | [`service`] | All that the service thread does for a worker |
//! | | [`choice`], [`params`], [`connect`] | Choosing ports, telling the peer, making queue pairs |
//! | Shared state | [`resources`] | A worker's [`send_port`] and [`receive_port`] on each port |
//! | | [`conn_table`], [`contact`] | A lane's number, and what is known of its peer |
//! | Sending | [`transmitter`], [`handle`], [`upkeep`] | Sending halves, their lock, and clean-up |
//! | | [`tx_context`], [`send_buffers`] | The completion queue and buffers shared on a port |
//! | | [`lane`], [`queue`], [`counters`] | One lane, its send queues, and its completion counters |
//! | | [`messages`], [`express`], [`zero_copy`] | Flow control, short sends, and zero-copy sends |
//! | | [`accesses`], [`rail`] | Put, get and atomics, and the queues that carry them |
//! | Receiving | [`inbound`], [`header`] | Delivery to the handler, and a message's first word |
//! | Failure | [`failover`], [`fallback`] | Winding a lane down, and the TCP lane that takes over |
//! | Dynamic only | [`initiator_pool`] | The turns that queues take on a port's initiators |
//! | | [`keepalive`], [`prober`] | Finding dead peers, and the initiator that reads from them |

mod accesses;
mod choice;
mod conn_table;
mod connect;
mod contact;
mod counters;
mod endpoint;
mod express;
mod failover;
mod fallback;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub(crate) mod fuzz;
mod handle;
mod header;
mod inbound;
mod initiator_pool;
mod interface;
mod keepalive;
mod lane;
mod messages;
mod params;
mod prober;
mod queue;
mod rail;
mod receive_port;
mod resources;
mod send_buffers;
mod send_port;
mod service;
mod transmitter;
mod tx_context;
mod upkeep;
mod zero_copy;

use std::marker::PhantomData;
use std::sync::Arc;

pub(crate) use connect::Opened;
pub(crate) use endpoint::Endpoint;
pub(crate) use interface::Interface;
use ucs::Result;
use ucs::config::Config;

use self::resources::Resources;
use self::service::Service;
use self::transmitter::Transmitter;
use crate::context::Devices;
use crate::transports::{self, Interfaces};
use crate::verbs::queues::Backend;
use crate::verbs::{Adapters, Port, Settings};
use crate::{Capabilities, Costs, Reach, Resource, Rma, contract, tcp};

/// The most bytes in one work request's message, with its header.
const SEGMENT: usize = (8 << 10) + 256;
const MAX_MESSAGE: usize = SEGMENT - header::LEN;
const MAX_ZERO_COPY: usize = 4 << 20;

/// The cost of registering a buffer that is in the registration cache, and of one that is pinned
/// and released for a single use.
const CACHED: Costs = Costs { latency: 0.0, overhead: 200.0, bandwidth: f64::INFINITY };
const UNCACHED: Costs = Costs { latency: 0.0, overhead: 10_000.0, bandwidth: 40.0 };

/// Maps a backend to its entries in the types that list all transports.
pub(crate) trait Listed: Backend + Sized {
    fn interface(interfaces: &mut Interfaces) -> &mut Option<Box<Interface<Self>>>;

    fn opened(opened: Box<Opened<Self>>) -> transports::Opened;
}

struct Domain<B> {
    adapters: Arc<Adapters>,
    tcp: tcp::Settings,
    is_last_resort: bool,
    backend: PhantomData<fn() -> B>,
}

/// The transport on one backend, if the settings allow it and it drives one of the adapters.
pub(crate) fn domain<B: Listed>(
    config: &Config,
    devices: &Devices,
) -> Result<Option<Arc<dyn contract::Domain>>> {
    let (adapters, tcp) = (devices.adapters(config)?, config.get()?);
    let Settings { job_size, dynamic_from, .. } = *adapters.settings;
    let is_last_resort = B::IS_DYNAMIC && job_size.unwrap_or(1) < dynamic_from;
    let drives = adapters.devices.iter().any(|device| B::drives(device));
    let domain = Domain::<B> { adapters, tcp, is_last_resort, backend: PhantomData };
    Ok((drives && devices.allows_transport(B::NAME)).then(|| Arc::new(domain) as _))
}

fn capabilities<B: Backend>(port: &Port, rails: usize) -> Capabilities {
    /// The share of the link's bandwidth that packet headers leave for payload.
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
        self.adapters.ports().iter().filter(|port| B::drives(&port.device)).map(resource).collect()
    }

    fn open(
        &self,
        interfaces: &mut Interfaces,
        wakeup: bool,
    ) -> Result<Option<Arc<dyn contract::Port>>> {
        let resources = Arc::new(Resources::<B>::new(&self.adapters, wakeup)?);
        // TCP takes over from a failed lane, even if the settings do not allow it as a transport.
        self.tcp.open_interface(interfaces, wakeup)?;
        let (owner, visitor) = ucs::sync::biased(Transmitter::new());
        *B::interface(interfaces) = Some(Box::new(Interface::new(resources.clone(), owner)));
        let service = Service::new(resources, visitor, self.is_last_resort);
        self.adapters
            .devices
            .iter()
            .for_each(|device| device.alarms.add(Arc::downgrade(&service) as _));
        Ok(Some(service))
    }
}
