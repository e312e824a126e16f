//! Reads the topology from sysfs. Containers hide parts of it, so any file may be missing.

use std::fs;
use std::path::Path;
use std::str::FromStr;

use super::parts::{Cache, Node, Parts};
use crate::cpuset::CpuSet;
use crate::value::Bytes;

fn attribute<T: FromStr>(dir: &Path, name: &str) -> Option<T> {
    fs::read_to_string(dir.join(name)).ok()?.trim().parse().ok()
}

/// The numbers of the entries of `dir` that are `stem` and a number, in rising order.
fn numbered(dir: &Path, stem: &str) -> Vec<usize> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut numbers: Vec<usize> = entries
        .filter_map(|entry| entry.file_name().to_str()?.strip_prefix(stem)?.parse().ok())
        .collect();
    numbers.sort_unstable();
    numbers
}

pub(super) fn read(root: &Path) -> Parts {
    let cpu_root = root.join("devices/system/cpu");
    let Some(online) = attribute::<CpuSet>(&cpu_root, "online") else { return Parts::default() };
    let cpus_in = |dir: &Path, name| Some(attribute::<CpuSet>(dir, name)?.intersection(&online));
    let mut parts = Parts::default();

    for cpu in online.iter() {
        // The threads of a core share everything, so only the first is read.
        if parts.cores.iter().any(|core| core.contains(cpu)) {
            continue;
        }
        let dir = cpu_root.join(format!("cpu{cpu}"));
        parts.cores.extend(cpus_in(&dir, "topology/thread_siblings_list"));
        if !parts.packages.iter().any(|package| package.contains(cpu)) {
            parts.packages.extend(cpus_in(&dir, "topology/core_siblings_list"));
        }
        for index in numbered(&dir.join("cache"), "index") {
            let dir = dir.join(format!("cache/index{index}"));
            if attribute::<String>(&dir, "type").as_deref() != Some("Instruction")
                && let Some(level) = attribute(&dir, "level")
                && let Some(cpus) = cpus_in(&dir, "shared_cpu_list")
            {
                let size = attribute(&dir, "size").map_or(0, |Bytes(size)| size);
                parts.caches.push(Cache { level, cpus, size });
            }
        }
    }

    let node_root = root.join("devices/system/node");
    for id in numbered(&node_root, "node") {
        let dir = node_root.join(format!("node{id}"));
        let row: String = attribute(&dir, "distance").unwrap_or_default();
        let distances = row.split_whitespace().map_while(|word| word.parse().ok()).collect();
        parts.nodes.push(Node {
            id,
            cpus: cpus_in(&dir, "cpulist").unwrap_or_default(),
            distances,
        });
    }
    Parts { cpus: online, ..parts }
}

/// The node and the CPUs of a device. They are attributes of the bus device above it.
pub(super) fn attachment(device: &Path) -> (Option<usize>, Option<CpuSet>) {
    let Ok(device) = device.join("device").canonicalize().or_else(|_| device.canonicalize()) else {
        return (None, None);
    };
    // The node is -1, which does not parse, where the firmware names none.
    let node = device.ancestors().find_map(|dir| attribute(dir, "numa_node"));
    (node, device.ancestors().find_map(|dir| attribute(dir, "local_cpulist")))
}
