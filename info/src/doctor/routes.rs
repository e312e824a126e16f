//! The addresses at which other hosts can reach this one. Nothing is sent.

use std::net::{IpAddr, SocketAddr};

use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use ucp::{Config, Error};
use uct::Reach;

use super::devices::is_rdma;
use super::findings::{Area, Findings};

/// An address of a device that is up.
struct LocalAddress {
    device: String,
    ip: IpAddr,
    mask: IpAddr,
    flags: InterfaceFlags,
}

fn local_addresses() -> nix::Result<Vec<LocalAddress>> {
    let ip = |address: Option<SockaddrStorage>| {
        let v4 = address?.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
        v4.or(address?.as_sockaddr_in6().map(|address| address.ip().into()))
    };
    let up = nix::ifaddrs::getifaddrs()?.filter(|it| it.flags.contains(InterfaceFlags::IFF_UP));
    let local = |found: nix::ifaddrs::InterfaceAddress| {
        let (ip, mask) = (ip(found.address)?, ip(found.netmask)?);
        Some(LocalAddress { device: found.interface_name, ip, mask, flags: found.flags })
    };
    Ok(up.filter_map(local).collect())
}

impl LocalAddress {
    fn is_link_local(&self) -> bool {
        matches!(self.ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    }

    /// Whether ARP could take one for the other.
    fn clashes_with(&self, other: &Self) -> bool {
        let (IpAddr::V4(ours), IpAddr::V4(mask), IpAddr::V4(theirs)) =
            (self.ip, self.mask, other.ip)
        else {
            return false;
        };
        let answers_for_all = |device: &str| {
            let path = format!("/proc/sys/net/ipv4/conf/{device}/arp_ignore");
            std::fs::read_to_string(path).is_ok_and(|value| value.trim() == "0")
        };
        self.device != other.device
            && ours & mask == theirs & mask
            && answers_for_all("all")
            && (answers_for_all(&self.device) || answers_for_all(&other.device))
    }
}

/// The IP devices that the settings select for connections. If they select none, every device is
/// used.
fn selected(config: &Config) -> Vec<String> {
    let mut config = config.clone();
    let context = config.set("TLS", "tcp").and_then(|config| uct::Context::new(config.as_ucs()));
    let resources = context.iter().flat_map(uct::Context::resources);
    let ip =
        resources.filter(|found| found.capabilities.reach == Reach::Network && !is_rdma(found));
    ip.map(|found| found.device).collect()
}

pub fn check(config: &Config, findings: &mut Findings) {
    let mut addresses = match local_addresses() {
        Ok(addresses) => addresses,
        Err(cause) => {
            let error = Error::os("list the network devices", cause);
            return findings.problem(Area::Routes, error, "let the process open netlink sockets");
        }
    };
    let selected = selected(config);
    addresses.retain(|local| !local.flags.contains(InterfaceFlags::IFF_LOOPBACK));
    let has_any = !addresses.is_empty();
    addresses.retain(|local| selected.is_empty() || selected.contains(&local.device));
    for LocalAddress { device, .. } in
        addresses.extract_if(.., |it| !it.flags.contains(InterfaceFlags::IFF_RUNNING))
    {
        let remedy = format!("connect it, or leave it out with UCX_NET_DEVICES=^{device}");
        findings.warning(Area::Routes, format!("{device} has an address but no carrier"), remedy);
    }
    if addresses.is_empty() {
        let remedy = match has_any {
            true => "for jobs on several hosts, let UCX_NET_DEVICES allow a device that has a link",
            false => {
                "for jobs on several hosts, bring up a device with an IP address; RDMA needs one too"
            }
        };
        return findings.warning(Area::Routes, "no other host can reach this one", remedy);
    }
    if addresses.iter().all(LocalAddress::is_link_local) {
        let text = "every address is link-local, so no router leads here";
        findings.warning(Area::Routes, text, "give a device a routable address");
    }
    for (at, local) in addresses.iter().enumerate() {
        if let Some(other) = addresses[..at].iter().find(|other| other.clashes_with(local)) {
            let text = format!(
                "{} ({}) and {} ({}) are on one subnet, and each answers ARP for the other",
                other.device, other.ip, local.device, local.ip
            );
            let remedy = "give each its own subnet, or set net.ipv4.conf.all.arp_ignore=1 and route by source";
            findings.warning(Area::Routes, text, remedy);
        }
    }
    let list: Vec<_> =
        addresses.iter().map(|local| format!("{} ({})", local.ip, local.device)).collect();
    findings.ok(Area::Routes, format!("this host has {}", list.join(", ")));
}

/// Reports the device that carries the side channel, which is known to reach the peer.
pub fn check_route([ours, theirs]: [SocketAddr; 2], config: &Config, findings: &mut Findings) {
    let (ours, theirs) = (ours.ip().to_canonical(), theirs.ip().to_canonical());
    let Some(LocalAddress { device, .. }) =
        local_addresses().into_iter().flatten().find(|local| local.ip == ours)
    else {
        return;
    };
    let (text, selected) =
        (format!("the peer at {theirs} is reached from {ours} ({device})"), selected(config));
    if selected.is_empty() || selected.contains(&device) {
        findings.ok(Area::Routes, text);
    } else {
        let remedy = format!("if no other device leads there, add {device} to it");
        findings.warning(Area::Routes, format!("{text}, which UCX_NET_DEVICES leaves out"), remedy);
    }
}
