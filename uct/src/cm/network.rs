//! Where this process listens, and the routes worth trying to a peer.

use std::hash::{DefaultHasher, Hasher};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

use ucs::config::{Auto, Bytes, Interval, PortRange};
use ucs::{Error, Result, Status};

use super::devices::{self, Port, is_link_local, needs_scope};
use super::directory::Directory;
use super::keepalive::Keepalive;
use super::pair::Route;
use super::process::Process;
use crate::transports::TransportSet;
use crate::{Address, Reach, fallback};

/// The most link-local IPv6 addresses that peers are told, and the most devices through which a
/// peer's are tried. Every device has such an address, so a host of containers has hundreds.
const MAX_SCOPED: usize = 4;
/// Past this many allowed addresses, one socket listens on all, rather than one on each.
const MAX_LISTENERS: usize = 16;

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
        /// The time within which a peer whose host has stopped answering is reported, and for which
        /// a broken connection is dialed again. It counts in whole seconds, from 2s on. With inf
        /// nothing is probed.
        pub(crate) keepalive: Interval = ("KEEPALIVE_INTERVAL", "20s"),
        /// How long a connection may be silent before the kernel probes it; inf turns probes off.
        /// With auto it is half of UCX_KEEPALIVE_INTERVAL.
        pub(crate) keep_idle: Auto<Interval> = ("TCP_KEEPIDLE", "auto"),
        /// The time between probes. With auto it is a tenth of UCX_KEEPALIVE_INTERVAL, or a second.
        pub(crate) keep_interval: Auto<Interval> = ("TCP_KEEPINTVL", "auto"),
        /// How many probes may go unanswered before a peer counts as gone. With auto they fill the
        /// second half of UCX_KEEPALIVE_INTERVAL.
        pub(crate) keep_count: Auto<u32> =
            ("TCP_KEEPCNT", "auto", |count| between(count.unwrap_or(1), 1, 127)),
        /// The size of a socket's send buffer. With auto the kernel adapts it.
        pub(crate) send_buffer: Auto<Bytes> = ("TCP_SNDBUF", "auto"),
        /// The size of a socket's receive buffer; less than 16k counts as 16k. With auto the kernel adapts it.
        pub(crate) receive_buffer: Auto<Bytes> = ("TCP_RCVBUF", "auto"),
        /// How long each step of a handshake over TCP may take. It is long, because a peer that is
        /// stopped cannot answer and yet is alive. It also limits how long a connection that has
        /// proved nothing is kept, which is at most 30 seconds.
        pub(crate) handshake_timeout: Interval = ("HANDSHAKE_TIMEOUT", "10m", check_timeout),
        /// A directory that processes in separate network namespaces of one host can all see. They
        /// meet through sockets in it, and can then share memory. Empty for none.
        pub(crate) directory: String = ("POSIX_DIR", ""),
    }
}

fn check_timeout(timeout: &Interval) -> Result<(), String> {
    match timeout.0 {
        Some(time) if time.as_secs() == 0 => Err("it must be at least 1s".into()),
        _ => Ok(()),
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
    /// The id that names the context's Unix socket; zero if it has none.
    pub context: u64,
    /// An id that is the same for all processes under one kernel; zero if unknown.
    pub host: u64,
    /// An id that is the same for all processes in one network namespace; zero if unknown.
    pub network: u64,
    pub process: Process,
    pub port: u16,
    /// The IP addresses, the best first.
    pub ips: Vec<IpAddr>,
}

#[derive(Clone, Debug)]
pub(crate) struct Network {
    pub settings: Settings,
    /// This host's IP addresses, those of the preferred IP version first.
    pub ports: Vec<Port>,
    pub(super) keepalive: Option<Keepalive>,
    pub(super) directory: Option<Directory>,
    /// Why there are no ports, if they could not be listed.
    failure: Option<Error>,
    told: OnceLock<Vec<Port>>,
    host: u64,
    namespace: u64,
    process: Process,
}

impl Network {
    pub fn discover(settings: Settings, allows: impl Fn(&str) -> bool) -> Result<Self> {
        let rank = |port: &Port| {
            let family = if port.ip.is_ipv4() { Family::V4 } else { Family::V6 };
            settings.families.iter().position(|&wanted| wanted == family)
        };
        let (mut ports, failure) = match devices::list(allows) {
            Ok(ports) => (ports, None),
            Err(error) if fallback::passes(&error) => return Err(error),
            Err(error) => (Vec::new(), Some(error)),
        };
        ports.retain(|port| rank(port).is_some());
        ports.sort_by_key(rank);
        let host = std::fs::read("/proc/sys/kernel/random/boot_id").map_or(0, |id| {
            let mut hasher = DefaultHasher::new();
            hasher.write(&id);
            hasher.finish()
        });
        Ok(Self {
            ports,
            keepalive: Keepalive::new(&settings),
            directory: Directory::new(&settings.directory, host),
            failure,
            told: OnceLock::new(),
            host,
            namespace: std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino()),
            process: Process::this(),
            settings,
        })
    }

    /// Whether `theirs` is on the subnet of this host's address `ours`.
    pub fn shares_subnet(&self, ours: IpAddr, theirs: IpAddr) -> bool {
        self.ports.iter().any(|port| port.ip == ours && port.shares_subnet(theirs))
    }

    /// How long a peer's host may be silent. `None` if keepalive is turned off.
    pub fn keepalive_time(&self) -> Option<std::time::Duration> {
        self.keepalive.map(Keepalive::time)
    }

    pub fn why_no_device(&self) -> String {
        if let Some(error) = &self.failure {
            return error.to_string();
        }
        let mut names: Vec<_> = self.ports.iter().map(|port| &*port.device).collect();
        names.sort_unstable();
        names.dedup();
        if names.is_empty() {
            return "no network device is up and has an address (see UCX_TCP_AF_PRIO)".into();
        }
        format!("UCX_NET_DEVICES allows none of the network devices ({})", names.join(", "))
    }

    /// The ports that control connections may use. If the user allows no IP device, these are all
    /// ports, because workers still have to connect.
    fn for_links(&self) -> impl Iterator<Item = &Port> {
        let any_allowed = self.ports.iter().any(|port| port.allowed);
        self.ports.iter().filter(move |port| port.allowed || !any_allowed)
    }

    /// The ports that peers are told of, the best first.
    fn told(&self) -> &[Port] {
        self.told.get_or_init(|| {
            let (mut ports, mut scoped) = (self.for_links().collect::<Vec<_>>(), 0..);
            devices::rank(&mut ports);
            ports.retain(|port| !needs_scope(port.ip) || scoped.next() < Some(MAX_SCOPED));
            ports.into_iter().cloned().collect()
        })
    }

    /// The addresses at which to listen for peers, unless that is everywhere.
    pub(super) fn listening_addresses(&self) -> Option<Vec<SocketAddr>> {
        let is_restricted = self.for_links().count() < self.ports.len();
        let mut addresses: Vec<_> = self.told().iter().map(|port| port.reach(port.ip, 0)).collect();
        addresses.sort_unstable();
        addresses.dedup();
        Some(addresses).filter(|addresses| is_restricted && addresses.len() <= MAX_LISTENERS)
    }

    pub(super) fn uses_ipv6(&self) -> bool {
        self.settings.families.contains(&Family::V6)
    }

    pub(super) fn place(&self, context: u64, port: u16) -> Place {
        let ports = if port == 0 { &[] } else { self.told() };
        let ips = ports.iter().map(|port| port.ip).collect();
        Place {
            context,
            host: self.host,
            network: self.namespace,
            process: self.process,
            port,
            ips,
        }
    }

    pub(super) fn may_share_host(&self, peer: &Place) -> bool {
        peer.host == self.host || peer.host == 0 || self.host == 0
    }

    /// Whether a peer is known to be in this PID namespace.
    pub(super) fn sees_process(&self, peer: &Place) -> bool {
        self.host != 0 && peer.host == self.host && self.process.sees(peer.process)
    }

    fn knows_stacks(&self, peer: &Place) -> bool {
        ![peer.host, self.host, peer.network, self.namespace].contains(&0)
    }

    /// Whether a peer is known to be in this network namespace.
    pub(super) fn shares_stack(&self, peer: &Place) -> bool {
        self.knows_stacks(peer) && (peer.host, peer.network) == (self.host, self.namespace)
    }

    /// The routes to a peer, the best first.
    pub(super) fn routes(&self, ours: TransportSet, peer: &Address) -> Vec<Route> {
        let (place, common) = (peer.place(), ours.common(peer.transports()));
        let mut routes = Vec::new();
        if common.reaches(Reach::Host) && self.may_share_host(&place) && place.context != 0 {
            routes.push(Route::Local(place.context));
        }
        if !common.reaches(Reach::Network) {
            return routes;
        }
        let has_family =
            |ip: IpAddr| self.for_links().any(|port| port.ip.is_ipv4() == ip.is_ipv4());
        let is_near = |ip: IpAddr| self.for_links().any(|port| port.shares_subnet(ip));
        let is_here = |ip: IpAddr| ip.is_loopback() || self.ports.iter().any(|port| port.ip == ip);
        let mut ips: Vec<_> = place.ips.iter().copied().filter(|&ip| has_family(ip)).collect();
        if self.shares_stack(&place) && ips.iter().any(|&ip| ip.is_loopback() && is_near(ip)) {
            // Machines that were restored from one snapshot look like the same host, but differ in
            // their addresses.
            ips.retain(|&ip| ip.is_loopback() || !is_here(ip));
        } else if !self.shares_stack(&place) && self.knows_stacks(&place) {
            // An address that this host has too, as loopback or on a bridge, would lead back here.
            ips.retain(|&ip| !is_here(ip));
        }
        let favourite = ips.first().copied().filter(|&ip| !is_link_local(ip));
        ips.sort_by_cached_key(|&ip| (is_link_local(ip), !is_near(ip)));
        // Hundreds of bridges may seem to share a subnet with the peer, and must not delay the
        // peer's own first choice.
        if let Some(at @ 2..) = ips.iter().position(|&ip| Some(ip) == favourite) {
            ips[1..=at].rotate_right(1);
        }
        for ip in ips {
            if needs_scope(ip) {
                let devices = self.told().iter().filter(|port| needs_scope(port.ip));
                routes.extend(devices.map(|port| Route::Tcp(port.reach(ip, place.port))));
            } else {
                routes.push(Route::Tcp(SocketAddr::new(ip, place.port)));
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
