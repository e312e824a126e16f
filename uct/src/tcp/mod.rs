//! TCP, over IPv4 and IPv6: one connection for each pair, used both ways.
//!
//! The lane runs on the pair's control connection. Its [sender] keeps every message in a [log]
//! until the peer's [receiver] has acknowledged it, so when the connection breaks and the peer
//! lives, the lane goes on over a new one with nothing lost, repeated or reordered. In the same way
//! it takes over from an RDMA lane, as its [backup lane](backup_lane).

mod backup_lane;
mod endpoint;
mod frame;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub(crate) mod fuzz;
mod interface;
mod log;
mod receiver;
mod sender;
mod syscalls;

use std::net::IpAddr;
use std::sync::Arc;

pub(crate) use backup_lane::{BackupLane, Primary, Replay, Takeover, say_goodbye};
pub(crate) use endpoint::Endpoint;
pub(crate) use interface::Interface;
use socket2::Socket;
use ucs::Result;
use ucs::config::{Bytes, Config};
use ucs::sync::{Owner, Visitor};

use self::sender::Sender;
use crate::cm::{Introduction, LinkInfo, Network, Repair, plain_address};
use crate::context::Devices;
use crate::contract::{self, Completion};
use crate::transports::{self, Interfaces};
use crate::{Capabilities, Costs, Reach, Resource, Rma};

const LOOPBACK_COSTS: Costs = Costs { latency: 4_000.0, overhead: 2_500.0, bandwidth: 8.0 };
/// The speed assumed for a device that does not report one.
const DEFAULT_MEGABITS: u32 = 10_000;

ucs::settings! {
    /// Settings of the TCP transport.
    pub struct Settings("TCP") {
        /// The most copied data that is kept for one peer until it is acknowledged. When that much is
        /// waiting, further sends wait too. Large messages are not copied, and do not count.
        pub(crate) window: Bytes = ("TCP_REPLAY_SIZE", "2m", |size| size.within(512 << 10, 1 << 30)),
        /// The congestion control algorithm of connections within this host, where there is no
        /// congestion and pacing only costs time. Empty for the system's default.
        pub(crate) local_congestion: String = ("TCP_LOCAL_CONGESTION", "reno"),
    }
}

impl Settings {
    /// Gives a new worker its interface, unless it has one.
    pub(crate) fn open_interface(&self, interfaces: &mut Interfaces, wakeup: bool) -> Result<()> {
        if interfaces.tcp.is_none() {
            interfaces.tcp = Some(Interface::new(wakeup, self.window.0)?);
        }
        Ok(())
    }
}

#[derive(Clone)]
struct Domain {
    settings: Settings,
    network: Arc<Network>,
}

pub(crate) fn open(config: &Config, devices: &Devices) -> Result<Arc<dyn contract::Domain>> {
    Ok(Arc::new(Domain { settings: config.get()?, network: Arc::new(devices.network.clone()) }))
}

fn capabilities(ip: IpAddr, megabits: Option<u32>) -> Capabilities {
    let bandwidth =
        f64::from(megabits.filter(|&speed| speed > 0).unwrap_or(DEFAULT_MEGABITS)) / 8000.0;
    Capabilities {
        transport: "tcp",
        reach: Reach::Network,
        max_message: frame::MAX_MESSAGE,
        max_zero_copy: frame::MAX_ZERO_COPY,
        rma: Rma::None,
        atomics: Rma::None,
        rails: 1,
        registration: None,
        costs: if ip.is_loopback() {
            LOOPBACK_COSTS
        } else {
            Costs { latency: 12_000.0, bandwidth, ..LOOPBACK_COSTS }
        },
    }
}

impl contract::Domain for Domain {
    fn resources(&self) -> Vec<Resource> {
        let mut ports: Vec<_> = self.network.ports.iter().filter(|port| port.allowed).collect();
        ports.sort_by_key(|port| &port.device);
        ports.dedup_by_key(|port| &port.device);
        let resource = |port: &&crate::cm::Port| Resource {
            device: port.device.clone(),
            capabilities: capabilities(port.ip, port.speed()),
            facts: Vec::new(),
        };
        ports.iter().map(resource).collect()
    }

    fn open(
        &self,
        interfaces: &mut Interfaces,
        wakeup: bool,
    ) -> Result<Option<Arc<dyn contract::Port>>> {
        self.settings.open_interface(interfaces, wakeup)?;
        Ok(Some(Arc::new(self.clone())))
    }
}

/// Both halves of a new lane.
pub(crate) struct Opened {
    socket: Arc<Socket>,
    sender: Owner<Sender>,
    repair: Option<Visitor<Sender>>,
    capabilities: Capabilities,
}

impl Opened {
    pub fn take_repair(&mut self) -> Option<Box<dyn Repair>> {
        Some(Box::new(self.repair.take()?))
    }
}

impl contract::Port for Domain {
    fn propose(
        &self,
        link: &LinkInfo,
        _: Option<&Introduction>,
    ) -> Result<Option<(Introduction, Completion)>> {
        let socket = link.socket.clone();
        let Some(ip) = plain_address(socket.local_addr()).map(|address| address.ip()) else {
            return Ok(None);
        };
        let is_its =
            |port: &&crate::cm::Port| port.ip == ip || port.ip.is_loopback() && ip.is_loopback();
        let port = self.network.ports.iter().find(is_its);
        if port.is_some_and(|port| !port.allowed) {
            return Ok(None);
        }
        let stays_here = plain_address(socket.peer_addr())
            .is_some_and(|peer| peer.ip() == ip || ip.is_loopback());
        if stays_here && !self.settings.local_congestion.is_empty() {
            // If the algorithm is not allowed, the default serves.
            let _ = socket.set_tcp_congestion(self.settings.local_congestion.as_bytes());
        }
        let capabilities = capabilities(ip, port.and_then(|port| port.speed()));
        let complete = move |_| {
            let (sender, repair) = ucs::sync::biased(Sender::new(socket.clone()));
            Ok(transports::Opened::Tcp(Opened {
                socket,
                sender,
                repair: Some(repair),
                capabilities,
            }))
        };
        Ok(Some((Introduction::default(), Box::new(complete))))
    }
}
