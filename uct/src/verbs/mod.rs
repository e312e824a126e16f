//! RDMA devices through libibverbs: what the transports on them share.
//!
//! The [library] is loaded at run time. A context opens each [device] once, with one protection
//! domain and one cache of [registrations](registration), for all its workers and transports.

mod device;
mod discovery;
mod events;
mod executor;
mod failure;
mod library;
mod objects;
mod path;
mod port;
mod portable;
pub(crate) mod probe;
pub(crate) mod queues;
mod registration;
mod settings;
pub(crate) mod sys;

use std::sync::Arc;

pub(crate) use device::Device;
pub(crate) use discovery::kernel_lists_devices;
pub(crate) use events::Alarm;
pub(crate) use failure::{Fault, LOOK_AT_DRIVER, Origin, warn_once};
pub(crate) use library::{functions, symbol};
pub(crate) use objects::{Ah, Channel, Cq, Mr, Pd, Qp, Srq, ThreadDomain, check};
pub(crate) use path::{End, Fit, Path};
pub(crate) use port::{Gid, Port};
pub(crate) use portable::Portable;
pub use registration::{Exposure, Rkeys};
pub(crate) use registration::{Pinned, Registered, with_room};
pub(crate) use settings::{MAX_RAILS, MmioMode, Settings};
use ucs::Result;
use ucs::config::{Bytes, Config};
use ucs::topology::{self, Topology};

use self::discovery::Discovery;
use crate::Omission;

/// The locked memory that a worker needs for its first peer, with the default settings.
const WORKER_NEEDS: usize = 3 << 20;

/// The RDMA devices of a context.
pub(crate) struct Adapters {
    pub devices: Vec<Arc<Device>>,
    pub settings: Arc<Settings>,
    pub omissions: Vec<Omission>,
    /// `None` if the order of the devices is to be kept.
    topology: Option<Topology>,
}

impl Adapters {
    /// Opens the devices with ports whose names `allows` accepts. There may be none.
    pub fn open(config: &Config, allows: &dyn Fn(&str) -> bool) -> Result<Self> {
        let settings = Arc::new(config.get::<Settings>()?);
        let mut discovery =
            Discovery { settings: &settings, cache: config.get()?, allows, omissions: Vec::new() };
        let (mut devices, mut omissions) = (discovery.devices(), discovery.omissions);
        // Only a trial tells whether the limit binds this process.
        let limit = devices.first().and_then(|_| failure::locked_memory_limit());
        if let Some(limit) = limit.filter(|&limit| limit < WORKER_NEEDS)
            && Pinned::new(&devices[0].pd, WORKER_NEEDS).is_err()
        {
            let (device, limit, need) = (&devices[0].pd.name, limit >> 10, Bytes(WORKER_NEEDS));
            let why = format!(
                "the locked-memory limit is {limit} KiB, and {device} needs at least {need}"
            );
            omissions.push(Omission::fault("RDMA", why, "raise it with ulimit -l"));
            devices.clear();
        }
        omissions.iter().for_each(Omission::log);
        let topology = (devices.len() > 1 && settings.prefers_nearest).then(Topology::discover);
        Ok(Self { devices, settings, omissions, topology })
    }

    pub fn ports(&self) -> Vec<Port> {
        self.devices.iter().flat_map(Device::open_ports).collect()
    }

    /// The ports in the order in which this thread should use them: the fast ones, nearest first.
    pub fn ports_for_this_thread(&self) -> Vec<Port> {
        let mut ports = self.ports();
        if let (Some(topology), Ok(cpus)) = (&self.topology, topology::affinity()) {
            topology.sort_nearest_first(&cpus, &mut ports, Port::locality);
        }
        let fastest = ports.iter().map(|port| port.gigabits()).fold(0.0, f64::max);
        ports.sort_by_key(|port| port.gigabits() <= fastest / 2.0);
        ports
    }
}
