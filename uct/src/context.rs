//! The context: the transports that really opened, and what its workers share.

use std::sync::Arc;

use ucs::config::Config;
use ucs::{Error, Result, Status};

use crate::contract::Domain;
use crate::link::{Network, Service};
use crate::memory::Arena;
use crate::transports::{TRANSPORTS, TransportSet};
use crate::{Access, Region, Resource, Worker, WorkerOptions, selection};

pub(crate) struct Shared {
    /// Each with its transport's number.
    pub domains: Vec<(u8, Arc<dyn Domain>)>,
    pub arena: Arc<Arena>,
    pub service: Service,
}

/// The open transports, with their memory domains. Clones share them.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Shared>);

impl Context {
    /// Opens the transports that `config`, made from [`SETTINGS`](crate::SETTINGS), allows. One that
    /// fails to open is left out with a warning.
    pub fn new(config: &Config) -> Result<Self> {
        let selection: selection::Settings = config.get()?;
        let network = Network::discover(config.get()?, |device| selection.allows_device(device));
        let mut domains = Vec::new();
        for (number, transport) in (0..).zip(TRANSPORTS) {
            if !selection.allows_transport(transport) {
                continue;
            }
            match (transport.open)(config, &network) {
                Ok(domain) if domain.resources().is_empty() => {
                    ucs::warn!("{} is not used: {}", transport.name, network.why_no_device());
                }
                Ok(domain) => domains.push((number, domain)),
                Err(error) => ucs::warn!("{} is not used: {error}", transport.name),
            }
        }
        if domains.is_empty() {
            let all = TransportSet(u8::MAX);
            return Err(Error::new(
                Status::NoDevice,
                format!(
                    "cannot open any transport: UCX_TLS and UCX_NET_DEVICES leave none of {all} \
                     (ucx_info -d lists the devices)"
                ),
            ));
        }
        let arena = Arc::new(Arena::default());
        let transports = domains.iter().map(|&(number, _)| number).collect();
        let service = Service::new(network, transports, arena.clone());
        Ok(Self(Arc::new(Shared { domains, arena, service })))
    }

    /// Each open transport, on each of its devices.
    pub fn resources(&self) -> Vec<Resource> {
        self.0.domains.iter().flat_map(|(_, domain)| domain.resources()).collect()
    }

    /// A new worker, with an interface for each transport.
    pub fn worker(&self, options: WorkerOptions) -> Result<Worker> {
        Worker::new(self.clone(), options)
    }

    /// Allocates zeroed memory that peers on this host can map.
    pub fn allocate(&self, len: usize, access: Access) -> Result<Region> {
        Region::allocate(&self.0.arena, len, access)
    }

    /// Allocates zeroed memory in place of whatever is mapped at `memory`, which starts on a page.
    /// If it is `shared`, peers on this host can map it.
    ///
    /// # Safety
    /// Nothing uses those addresses, up to the end of their last page.
    pub unsafe fn allocate_at(
        &self,
        memory: *mut [u8],
        access: Access,
        shared: bool,
    ) -> Result<Region> {
        // SAFETY: the caller's promise.
        unsafe { Region::allocate_at(shared.then_some(&self.0.arena), memory, access) }
    }

    /// Makes a region of the caller's memory.
    ///
    /// # Safety
    /// The memory allows `access` until the region is dropped and no peer uses its key any more.
    pub unsafe fn register(&self, memory: *mut [u8], access: Access) -> Result<Region> {
        Region::register(memory, access)
    }
}

impl std::fmt::Debug for Context {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Context").field("resources", &self.resources()).finish()
    }
}
