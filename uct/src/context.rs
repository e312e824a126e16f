//! The context: the transports that really opened, and what its workers share.

use std::cell::OnceCell;
use std::sync::Arc;

use ucs::config::{Config, Entry};
use ucs::fork::Origin;
use ucs::{Error, Result, Status};

use crate::cm::{Network, Service, Watched};
use crate::contract::Domain;
use crate::memory::Arena;
use crate::transports::TRANSPORTS;
use crate::verbs::Adapters;
use crate::{Access, Omission, Region, Resource, Rma, Worker, WorkerOptions, fallback, selection};

/// What a machine's transports run on.
pub(crate) struct Devices {
    pub network: Network,
    selection: selection::Settings,
    adapters: OnceCell<Result<Arc<Adapters>>>,
}

impl Devices {
    pub fn allows_transport(&self, name: &str) -> bool {
        self.selection.allows_name(name)
    }

    /// The RDMA devices, which are opened for the first transport that asks.
    pub fn adapters(&self, config: &Config) -> Result<Arc<Adapters>> {
        let open =
            || Adapters::open(config, &|port| self.selection.allows_device(port)).map(Arc::new);
        self.adapters.get_or_init(open).clone()
    }
}

pub(crate) struct Shared {
    /// The open transports' domains, each with its transport's number.
    pub domains: Vec<(u8, Arc<dyn Domain>)>,
    pub arena: Arc<Arena>,
    pub service: Service,
    /// The RDMA devices, or `None` if there are none.
    adapters: Option<Arc<Adapters>>,
    /// A transport is open by which peers map allocated regions.
    shares_memory: bool,
    omissions: Vec<Omission>,
    pub origin: Origin,
}

/// The open transports, with their memory domains. Clones share them.
///
/// The child of a fork may drop all that it inherits. Contexts, workers and regions refuse their
/// other calls there, apart from those of the data path, which it must not make.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Shared>);

impl Context {
    /// Opens the transports that `config`, made from [`SETTINGS`](crate::SETTINGS), allows. One
    /// that fails to open is left out with a warning.
    pub fn new(config: &Config) -> Result<Self> {
        let selection: selection::Settings = config.get()?;
        let network = Network::discover(config.get()?, |device| selection.allows_device(device))?;
        let devices = Devices { network, selection, adapters: OnceCell::new() };
        let (mut domains, mut deviceless, mut shares_memory) = (Vec::new(), Vec::new(), false);
        let mut omissions = Vec::new();
        for (number, transport) in (0..).zip(TRANSPORTS) {
            if !devices.selection.allows_transport(transport) {
                continue;
            }
            match (transport.open)(config, &devices).map(|domain| (domain.resources(), domain)) {
                Ok((resources, _)) if resources.is_empty() => deviceless.push(transport),
                Ok((resources, domain)) => {
                    shares_memory |= resources[0].capabilities.rma == Rma::Allocated;
                    domains.push((number, domain));
                }
                Err(error) if !transport.needs_adapter && fallback::passes(&error) => {
                    return Err(error);
                }
                Err(error) => {
                    let remedy = "leave it out with UCX_TLS if it is not needed";
                    omissions.push(Omission::fault(transport.name, error, remedy));
                }
            }
        }
        omissions.iter().for_each(Omission::log);
        let Devices { network, adapters, selection } = devices;
        let adapters = adapters.into_inner().and_then(Result::ok);
        omissions.extend(adapters.iter().flat_map(|adapters| adapters.omissions.clone()));
        let adapters = adapters.filter(|found| !found.devices.is_empty());
        let (rdma, others): (Vec<_>, Vec<_>) =
            deviceless.into_iter().partition(|it| it.needs_adapter);
        for transport in others.iter().filter(|_| adapters.is_none()) {
            ucs::warn!("{} is not used: {}", transport.name, network.why_no_device());
        }
        // One list of transports often serves machines with adapters and without.
        if !rdma.is_empty()
            && selection.names_transports()
            && !domains.iter().any(|&(number, _)| TRANSPORTS[usize::from(number)].needs_adapter)
            && !omissions.iter().any(|omission| omission.is_fault)
            && crate::verbs::kernel_lists_devices()
        {
            let why = match adapters {
                Some(_) => "no adapter offers the transports that UCX_TLS names",
                None => "no RDMA port is both active and allowed by UCX_NET_DEVICES",
            };
            Omission::fault("RDMA", why, "ucx_info --doctor tells more").log();
        }
        if domains.is_empty() {
            let chooses = |entry: &&Entry| ["UCX_TLS", "UCX_NET_DEVICES"].contains(&entry.name());
            let chosen: Vec<_> = config.entries().filter(chooses).map(Entry::assignment).collect();
            let why = format!(
                "cannot open any transport: {} select none that works here; add tcp or shm to \
                 UCX_TLS (ucx_info -d lists what this machine has)",
                chosen.join(" and ")
            );
            return Err(Error::new(Status::NoDevice, why));
        }
        let arena = Arc::new(Arena::default());
        let transports = domains.iter().map(|&(number, _)| number).collect();
        let watched = adapters.iter().flat_map(|adapters| adapters.devices.clone());
        let watched = watched.map(|device| device as Arc<dyn Watched>).collect();
        let service = Service::new(network, transports, arena.clone(), watched);
        let origin = Origin::default();
        let shared = Shared { domains, arena, service, adapters, shares_memory, omissions, origin };
        Ok(Self(Arc::new(shared)))
    }

    /// Each open transport, on each of its devices.
    pub fn resources(&self) -> Vec<Resource> {
        self.0.domains.iter().flat_map(|(_, domain)| domain.resources()).collect()
    }

    /// The devices, ports and transports that the context does not use, although the settings allow
    /// them.
    pub fn omissions(&self) -> &[Omission] {
        &self.0.omissions
    }

    /// A new worker, with an interface for each transport.
    pub fn worker(&self, options: WorkerOptions) -> Result<Worker> {
        self.0.origin.check()?;
        Worker::new(self.clone(), options)
    }

    /// Allocates zeroed memory that peers on this host can map.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Region> {
        self.0.origin.check()?;
        Region::allocate(&self.0.arena, len, access).map(|region| self.publish(region))
    }

    /// Allocates zeroed memory in place of whatever is mapped at `memory`, which starts on a page.
    /// If it is `shared`, peers on this host can map it.
    ///
    /// # Safety
    /// Nothing else uses those addresses, up to the end of their last page. Dropping the region
    /// unmaps them.
    #[doc(hidden)]
    pub unsafe fn allocate_at(
        &self,
        memory: *mut [u8],
        access: Access,
        shared: bool,
    ) -> Result<Region> {
        self.0.origin.check()?;
        // SAFETY: nothing else uses the addresses of `memory`, up to the end of their last page, as
        // this function requires.
        unsafe { Region::allocate_at(shared.then_some(&self.0.arena), memory, access) }
            .map(|region| self.publish(region))
    }

    /// Makes a region of the caller's memory.
    ///
    /// # Safety
    /// The memory allows `access` until the region is dropped and no peer uses its key any more. No
    /// reference to a part of it is in use while a peer writes that part.
    pub unsafe fn register(&self, memory: *mut [u8], access: Access) -> Result<Region> {
        self.0.origin.check()?;
        Region::register(memory, access).map(|region| self.publish(region))
    }

    fn publish(&self, region: Region) -> Region {
        let is_mappable = self.0.shares_memory && region.is_allocated();
        match &self.0.adapters {
            Some(adapters) => region.with_adapters(adapters, is_mappable),
            None => region,
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.0.origin.is_inherited() {
            // The context's thread, devices and socket names belong to the parent, and any of its
            // locks may be held.
            std::mem::forget(self.0.clone());
        }
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Context").field("resources", &self.resources()).finish()
    }
}
