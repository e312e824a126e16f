//! This host's network devices, and the routes worth trying to a peer.

use std::hash::{DefaultHasher, Hasher};
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::unix::fs::MetadataExt;

use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use ucs::config::{Auto, Bytes, Interval, PortRange};
use ucs::{Error, Result, Status};

use super::pair::Route;
use crate::transports::TransportSet;
use crate::{Address, Reach};

ucs::choice! {
    /// An IP version.
    pub enum Family {
        /// IPv4.
        V4 = "inet",
        /// IPv6.
        V6 = "inet6",
    }
}

ucs::settings! {
    /// Settings of the sockets between workers.
    pub struct Settings("Connections") {
        /// The ports on which a process may listen for its peers. With 0 the system picks one.
        pub(crate) ports: PortRange = ("TCP_PORT_RANGE", "0"),
        /// The IP versions to use, the preferred one first.
        pub(crate) families: Vec<Family> = ("TCP_AF_PRIO", "inet,inet6"),
        /// How often a connection attempt is repeated before an address counts as silent. Each wait
        /// is twice the one before, so 4 takes about 30 seconds.
        pub(crate) syn_count: u32 = ("TCP_SYN_CNT", "4", |count| between(*count, 1, 127)),
        /// How long a connection may be silent before the kernel probes it; inf turns probes off.
        pub(crate) keep_idle: Interval = ("TCP_KEEPIDLE", "10s"),
        /// The time between probes.
        pub(crate) keep_interval: Interval = ("TCP_KEEPINTVL", "2s"),
        /// How many probes may go unanswered before a connection counts as broken.
        pub(crate) keep_count: u32 = ("TCP_KEEPCNT", "9", |count| between(*count, 1, 127)),
        /// The size of a socket's send buffer. With auto the kernel adapts it.
        pub(crate) send_buffer: Auto<Bytes> = ("TCP_SNDBUF", "auto"),
        /// The size of a socket's receive buffer. With auto the kernel adapts it.
        pub(crate) receive_buffer: Auto<Bytes> = ("TCP_RCVBUF", "auto"),
        /// How long whatever accepted a TCP connection may take to prove that it is the peer. It is
        /// long, because a peer that is stopped cannot answer and yet is alive.
        pub(crate) handshake_timeout: Interval = ("HANDSHAKE_TIMEOUT", "10m"),
    }
}

fn between(value: u32, least: u32, most: u32) -> Result<(), String> {
    if (least..=most).contains(&value) {
        Ok(())
    } else {
        Err(format!("it must be from {least} to {most}"))
    }
}

/// Where a context listens.
#[derive(Clone, Debug, Default)]
pub(crate) struct Place {
    /// Names its Unix socket; zero if it has none.
    pub context: u64,
    /// The same for processes under one kernel; zero if unknown.
    pub host: u64,
    /// The same for processes in one network namespace; zero if unknown.
    pub network: u64,
    pub port: u16,
    /// The best first.
    pub ips: Vec<IpAddr>,
}

/// An address of a device that is up.
#[derive(Clone, Debug)]
pub(crate) struct Port {
    pub device: String,
    pub ip: IpAddr,
    mask: IpAddr,
    scope: u32,
    /// `UCX_NET_DEVICES` allows the device.
    pub allowed: bool,
}

impl Port {
    fn shares_subnet(&self, ip: IpAddr) -> bool {
        match (self.ip, self.mask, ip) {
            (IpAddr::V4(ours), IpAddr::V4(mask), IpAddr::V4(ip)) => ours & mask == ip & mask,
            (IpAddr::V6(ours), IpAddr::V6(mask), IpAddr::V6(ip)) => ours & mask == ip & mask,
            _ => false,
        }
    }

    /// Megabits a second, if the driver tells.
    pub fn speed(&self) -> Option<u32> {
        std::fs::read_to_string(format!("/sys/class/net/{}/speed", self.device))
            .ok()?
            .trim()
            .parse()
            .ok()
    }
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

fn ip_of(address: Option<SockaddrStorage>) -> Option<(IpAddr, u32)> {
    let address = address?;
    let v4 = address.as_sockaddr_in().map(|address| (address.ip().into(), 0));
    v4.or_else(|| {
        address.as_sockaddr_in6().map(|address| (address.ip().into(), address.scope_id()))
    })
}

#[derive(Clone, Debug)]
pub(crate) struct Network {
    pub settings: Settings,
    /// The preferred IP version first.
    pub ports: Vec<Port>,
    host: u64,
    namespace: u64,
}

impl Network {
    pub fn discover(settings: Settings, allows: impl Fn(&str) -> bool) -> Self {
        let rank = |ip: IpAddr| {
            let family = if ip.is_ipv4() { Family::V4 } else { Family::V6 };
            settings.families.iter().position(|&wanted| wanted == family)
        };
        let devices = nix::ifaddrs::getifaddrs().inspect_err(|cause| {
            ucs::warn!("{}", Error::os("list the network devices", *cause));
        });
        let mut ports: Vec<_> = (devices.into_iter().flatten())
            .filter(|device| device.flags.contains(InterfaceFlags::IFF_UP))
            .filter_map(|device| {
                let ((ip, scope), (mask, _)) = (ip_of(device.address)?, ip_of(device.netmask)?);
                let allowed = allows(&device.interface_name);
                rank(ip).map(|_| Port { device: device.interface_name, ip, mask, scope, allowed })
            })
            .collect();
        ports.sort_by_key(|port| rank(port.ip));
        let host = std::fs::read("/proc/sys/kernel/random/boot_id").map_or(0, |id| {
            let mut hasher = DefaultHasher::new();
            hasher.write(&id);
            hasher.finish()
        });
        let namespace = std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino());
        Self { settings, ports, host, namespace }
    }

    /// Whether an address is on the subnet of one of this host's.
    pub fn shares_subnet(&self, ours: IpAddr, theirs: IpAddr) -> bool {
        self.ports.iter().any(|port| port.ip == ours && port.shares_subnet(theirs))
    }

    pub fn why_no_device(&self) -> String {
        let mut names: Vec<_> = self.ports.iter().map(|port| &*port.device).collect();
        names.sort_unstable();
        names.dedup();
        if names.is_empty() {
            return "no network device is up and has an address (see UCX_TCP_AF_PRIO)".into();
        }
        format!("UCX_NET_DEVICES allows none of the network devices ({})", names.join(", "))
    }

    /// The ports for links. If the user allows no IP device, links are still needed for control.
    fn for_links(&self) -> impl Iterator<Item = &Port> {
        let any_allowed = self.ports.iter().any(|port| port.allowed);
        self.ports.iter().filter(move |port| port.allowed || !any_allowed)
    }

    pub(super) fn place(&self, context: u64, port: u16) -> Place {
        let mut ports: Vec<_> = self.for_links().filter(|_| port != 0).collect();
        // Loopback comes first only so that it is never cut off. Of the rest, real and fast devices
        // come before bridges and tunnels.
        ports.sort_by_cached_key(|port| {
            let is_real =
                std::path::Path::new(&format!("/sys/class/net/{}/device", port.device)).exists();
            let speed = std::cmp::Reverse(if is_real { port.speed() } else { None });
            (!port.ip.is_loopback(), is_link_local(port.ip), !is_real, speed)
        });
        let ips = ports.iter().map(|port| port.ip).collect();
        Place { context, host: self.host, network: self.namespace, port, ips }
    }

    /// The routes to a peer, the best first.
    pub(super) fn routes(&self, ours: TransportSet, peer: &Address) -> Vec<Route> {
        let (place, common) = (peer.place(), ours.common(peer.transports()));
        let may_share_host = place.host == self.host || place.host == 0 || self.host == 0;
        let unknown = [place.host, self.host, place.network, self.namespace].contains(&0);
        let shares_stack = !unknown && (place.host, place.network) == (self.host, self.namespace);
        let mut routes = Vec::new();
        if common.reaches(Reach::Host) && may_share_host && place.context != 0 {
            routes.push(Route::Local(place.context));
        }
        if !common.reaches(Reach::Network) {
            return routes;
        }
        let has_family =
            |ip: &IpAddr| self.for_links().any(|port| port.ip.is_ipv4() == ip.is_ipv4());
        let is_near = |ip: IpAddr| self.for_links().any(|port| port.shares_subnet(ip));
        let mut ips: Vec<_> = place.ips.into_iter().filter(has_family).collect();
        if shares_stack && ips.iter().any(|&ip| ip.is_loopback() && is_near(ip)) {
            ips.retain(IpAddr::is_loopback);
        } else if !shares_stack && !unknown {
            // An address that this host has too, as loopback or on a bridge, would lead back here.
            ips.retain(|&ip| !ip.is_loopback() && self.ports.iter().all(|port| port.ip != ip));
        }
        ips.sort_by_key(|&ip| (is_link_local(ip), !is_near(ip)));
        for ip in ips {
            match ip {
                IpAddr::V6(v6) if is_link_local(ip) => routes.extend(
                    (self.for_links().filter(|port| is_link_local(port.ip)).take(4)).map(|port| {
                        Route::Tcp(SocketAddrV6::new(v6, place.port, 0, port.scope).into())
                    }),
                ),
                _ => routes.push(Route::Tcp(SocketAddr::new(ip, place.port))),
            }
        }
        routes
    }

    pub fn check_reach(&self, ours: TransportSet, peer: &Address) -> Result<Reach> {
        match self.routes(ours, peer).first() {
            Some(Route::Local(_)) => Ok(Reach::Host),
            Some(_) => Ok(Reach::Network),
            None => Err(no_route(ours, peer)),
        }
    }
}

pub(super) fn no_route(ours: TransportSet, peer: &Address) -> Error {
    let why = format!(
        "cannot reach {peer:?}: none of this worker's transports ({ours}) leads there; check \
         UCX_TLS and UCX_NET_DEVICES on both sides"
    );
    Error::new(Status::Unreachable, why)
}
