//! Reads the topology from hwloc, which can also describe machines other than this one.

use std::fmt::Display;

use hwlocality::object::attributes::ObjectAttributes;
use hwlocality::object::distance::DistancesKind;
use hwlocality::object::{TopologyObject, types::ObjectType};
use hwlocality::topology::builder::{BuildFlags, TopologyBuilder};

use super::parts::{Cache, Node, Parts};
use crate::cpuset::CpuSet;
use crate::{Error, Result, Status};

pub(super) fn read() -> Result<Parts> {
    load(TopologyBuilder::new())
}

pub(super) fn synthesize(description: &str) -> Result<Parts> {
    load(TopologyBuilder::new().from_synthetic(description).map_err(|cause| {
        Error::new(Status::InvalidParam, format!("invalid topology {description:?}: {cause}"))
    })?)
}

fn load(builder: TopologyBuilder) -> Result<Parts> {
    fn failure(cause: impl Display) -> Error {
        Error::new(Status::IoError, format!("cannot load the topology from hwloc: {cause}"))
    }
    // Like sysfs, describe the whole machine and not only this process's cgroup.
    let builder = builder.with_flags(BuildFlags::INCLUDE_DISALLOWED).map_err(failure)?;
    let machine = builder.build().map_err(failure)?;
    let sets = |kind| machine.objects_with_type(kind).map(cpus).collect();
    Ok(Parts {
        cpus: cpus(machine.root_object()),
        cores: sets(ObjectType::Core),
        packages: sets(ObjectType::Package),
        caches: machine.normal_objects().filter_map(cache).collect(),
        nodes: nodes(&machine),
    })
}

fn cpus(object: &TopologyObject) -> CpuSet {
    object.cpuset().map(|set| set.iter_set().map(usize::from).collect()).unwrap_or_default()
}

fn cache(object: &TopologyObject) -> Option<Cache> {
    let ObjectAttributes::Cache(cache) = object.attributes()? else { return None };
    object.object_type().is_cpu_data_cache().then(|| Cache {
        level: cache.depth() as u8,
        cpus: cpus(object),
        size: cache.size().map_or(0, |size| size.get() as usize),
    })
}

fn nodes(machine: &hwlocality::Topology) -> Vec<Node> {
    let mut nodes: Vec<Node> = machine
        .objects_with_type(ObjectType::NUMANode)
        .filter_map(|node| Some(Node { id: node.os_index()?, cpus: cpus(node), distances: vec![] }))
        .collect();
    nodes.sort_by_key(|node| node.id);

    let matrices = machine.distances_with_type(None, ObjectType::NUMANode).unwrap_or_default();
    let latencies =
        matrices.iter().find(|matrix| matrix.kind().contains(DistancesKind::MEANS_LATENCY));
    if let Some(matrix) = latencies {
        // The matrix has an order of its own, and may leave nodes out.
        let ids: Vec<_> = matrix.objects().map(|node| node?.os_index()).collect();
        let places: Option<Vec<usize>> =
            nodes.iter().map(|node| ids.iter().position(|&id| id == Some(node.id))).collect();
        let places = places.unwrap_or_default();
        for (node, &from) in nodes.iter_mut().zip(&places) {
            let distance = |&to| u32::try_from(matrix[(from, to)]).unwrap_or(u32::MAX);
            node.distances = places.iter().map(distance).collect();
        }
    }
    nodes
}
