//! Opens every device, whatever the settings select, and says why each one that is left out is.

use ucp::Config;
use uct::{Context, Reach, Resource};

use super::findings::{Area, Findings};

/// Every transport on the devices that `list` names, as `UCX_NET_DEVICES` would.
pub fn open(config: &Config, list: &str) -> ucp::Result<Context> {
    Context::new(config.clone().set("TLS", "all")?.set("NET_DEVICES", list)?.as_ucs())
}

pub fn is_rdma(resource: &Resource) -> bool {
    resource.capabilities.registration.is_some()
}

/// Returns what the machine has.
pub fn check(config: &Config, findings: &mut Findings) -> Vec<Resource> {
    let context = match open(config, "all") {
        Ok(context) => context,
        Err(error) => {
            findings.problem(Area::Devices, error, "look at this user's limits with ulimit -a");
            return Vec::new();
        }
    };
    let resources = context.resources();
    let mut ports: Vec<_> = resources.iter().filter(|resource| is_rdma(resource)).collect();
    ports.sort_by_key(|port| &port.device);
    for group in ports.chunk_by(|a, b| a.device == b.device) {
        let Resource { device, facts, .. } = group[0];
        let fact = |name| facts.iter().find(|fact| fact.0 == name).map_or("", |fact| &fact.1);
        let transports: Vec<_> = group.iter().map(|port| port.capabilities.transport).collect();
        let (link, speed, transports) = (fact("link layer"), fact("speed"), transports.join(", "));
        findings.ok(Area::Devices, format!("{device} is active: {link}, {speed}; {transports}"));
    }
    for omission in context.omissions() {
        let text = format!("{} is not used: {}", omission.name, omission.cause);
        if omission.is_fault {
            findings.problem(Area::Devices, text, &omission.remedy);
        } else {
            findings.warning(Area::Devices, text, &omission.remedy);
        }
    }
    if ports.is_empty() && context.omissions().is_empty() {
        findings.ok(Area::Devices, "the kernel lists no RDMA device");
    }
    let is_ip = |found: &&Resource| found.capabilities.reach == Reach::Network && !is_rdma(found);
    let names: Vec<_> = resources.iter().filter(is_ip).map(|found| &*found.device).collect();
    if !names.is_empty() {
        findings.ok(Area::Devices, format!("tcp runs on {}", names.join(", ")));
    }
    resources
}
