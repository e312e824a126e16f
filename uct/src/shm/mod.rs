//! Shared memory between workers of one host.
//!
//! Each pair has a [segment] with a single-writer [ring] for each direction, and a
//! [ping-pong slot](ping_pong). A worker polls the rings of a few busy peers; all others ring its
//! [doorbell]. Memory that the peer's context allocated is mapped, so put, get and atomics on it
//! are loads and stores.

mod attention;
mod bell;
mod distance;
mod doorbell;
mod endpoint;
mod interface;
#[cfg(all(test, loom))]
mod model;
mod ping_pong;
mod prefetch_state;
pub(crate) mod ring;
pub(crate) mod segment;
mod width;

use std::os::fd::AsFd;
use std::sync::Arc;

pub(crate) use endpoint::Endpoint;
pub(crate) use interface::Interface;
use ucs::config::{Auto, Bytes, Config};
use ucs::sync::atomic::Ordering;
use ucs::{Error, Result, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::bell::{Bell, Door, Number, Page};
use self::distance::Gauge;
use self::prefetch_state::PrefetchState;
use self::segment::Ring;
use crate::cm::{Goodbye, Introduction, LinkInfo};
use crate::context::Devices;
use crate::contract::{self, Completion};
use crate::transports::{self, Interfaces};
use crate::{Capabilities, Costs, Reach, Resource, Rma};

/// Longer messages gain nothing, and keep the reader from starting on them.
const MAX_MESSAGE: usize = (16 << 10) - ring::HEADER;

ucs::settings! {
    /// Settings of the shared-memory transport.
    pub struct Settings("Shared memory") {
        /// The most memory for messages on their way to one peer, rounded up to a power of two. A
        /// pair starts with one page, and goes back to it when it falls quiet.
        pub(crate) ring_size: Bytes =
            ("SHM_RING_SIZE", "1m", |size| size.within(segment::MIN_RING, segment::MAX_RING)),
        /// Among how many busy peers a worker divides that much, with 64 KiB or more for each. Each of
        /// the others gets at most 36 KiB.
        pub(crate) wide_rings: usize = ("SHM_WIDE_RINGS", "4"),
        /// How many busy peers a worker polls directly. The others ring a doorbell, which adds a
        /// cache miss to each of their messages.
        pub(crate) polled_peers: usize = ("SHM_POLLED_PEERS", "16"),
        /// Whether messages of 2 KiB or more are written past the caches. That is faster when the two
        /// cores share none. With `auto`, on AMD's CPUs, each sender measures whether they do.
        pub(crate) streaming_stores: Auto<bool> = ("SHM_STREAMING_STORES", "auto"),
    }
}

const CAPABILITIES: Capabilities = Capabilities {
    transport: "shm",
    reach: Reach::Host,
    max_message: MAX_MESSAGE,
    max_zero_copy: 0,
    rma: Rma::Allocated,
    atomics: Rma::Allocated,
    rails: 1,
    registration: None,
    costs: Costs { latency: 100.0, overhead: 10.0, bandwidth: 7.0 },
};

/// A ring moves 7 bytes a nanosecond between the cores of a Xeon, and 17 between those of an EPYC.
/// Other CPUs are assumed to be as slow as the Xeon, and so switch to a single copy sooner.
#[inline]
fn capabilities() -> &'static Capabilities {
    const ON_AMD: Capabilities =
        Capabilities { costs: Costs { bandwidth: 17.0, ..CAPABILITIES.costs }, ..CAPABILITIES };
    if ucs::cpu::is_amd() { &ON_AMD } else { &CAPABILITIES }
}

const _: () = assert!(MAX_MESSAGE <= ring::max_payload(segment::MIN_RING));
const _: () = assert!(ring::fits_narrow(MAX_MESSAGE));

struct Domain(Settings);

pub(crate) fn open(config: &Config, _: &Devices) -> Result<Arc<dyn contract::Domain>> {
    let domain = Domain(config.get()?);
    // Where memory files are forbidden, the transport is left out and does not fail each worker.
    Door::new()?;
    Ok(Arc::new(domain))
}

impl contract::Domain for Domain {
    fn resources(&self) -> Vec<Resource> {
        Resource::in_memory(*capabilities())
    }

    fn open(
        &self,
        interfaces: &mut Interfaces,
        wakeup: bool,
    ) -> Result<Option<Arc<dyn contract::Port>>> {
        let (door, page) = Door::new()?;
        interfaces.shm = Some(Interface::new(page, &self.0, wakeup)?);
        let Settings { ring_size, streaming_stores, .. } = self.0;
        let capacity = ring_size.0.next_power_of_two();
        Ok(Some(Arc::new(ShmConnector { door, capacity, streaming_stores, wakeup })))
    }
}

/// The parameters that each side sends the other. The file of the sender's doorbell comes with
/// them, and from the connecting side also the file of the segment.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ShmParams {
    capacity: u64,
    bell_number: u32,
    may_sleep: u32,
}

struct ShmConnector {
    door: Arc<Door>,
    capacity: usize,
    streaming_stores: Auto<bool>,
    wakeup: bool,
}

/// Both halves of a new lane.
pub(crate) struct Opened {
    outbound: Ring,
    inbound: Ring,
    number: Number,
    bell: Bell,
    peer_may_sleep: bool,
}

impl Opened {
    /// Returns an action that sets the goodbye flag. The peer reads the flag only once the control
    /// connection has ended, so the lane can still be used after it is set.
    pub fn goodbye(&self) -> Goodbye {
        let ring = self.outbound.clone();
        Box::new(move || ring.signals().goodbye.store(1, Ordering::Release))
    }
}

impl contract::Port for ShmConnector {
    fn propose(
        &self,
        link: &LinkInfo,
        offer: Option<&Introduction>,
    ) -> Result<Option<(Introduction, Completion)>> {
        if !link.is_local() {
            return Ok(None);
        }
        let number = self.door.take_number();
        let terms = ShmParams {
            capacity: self.capacity as u64,
            bell_number: number.value as u32,
            may_sleep: self.wakeup.into(),
        };
        let mut ours = Introduction::of(&terms);
        ours.files.push(self.door.file.clone());
        let mut rings = None;
        if offer.is_none() {
            let (file, created) = segment::create(self.capacity)?;
            created.iter().for_each(|ring| ring.signals().reader_is_quiet.request());
            ours.files.push(Arc::new(file));
            rings = Some(created);
        }
        let (network, link) = (link.network.clone(), link.socket.clone());
        let prefetch_state = PrefetchState::new(offer.is_none(), Gauge::new(self.streaming_stores));
        let complete = move |theirs: Introduction| {
            let terms: ShmParams = theirs.read()?;
            let (doorbell, [outbound, inbound]) = match (&theirs.files[..], rings) {
                ([doorbell], Some(rings)) => (doorbell, rings),
                ([doorbell, file], None) => {
                    let [inbound, outbound] = segment::map(file.as_fd(), terms.capacity as usize)?;
                    (doorbell, [outbound, inbound])
                }
                _ => return Err(Error::new(Status::ShmemSegment, "the peer sent the wrong files")),
            };
            let page = Page::map(doorbell.as_fd())?;
            let bell =
                Bell { page, number: terms.bell_number as usize, link, network, prefetch_state };
            let peer_may_sleep = terms.may_sleep != 0;
            Ok(transports::Opened::Shm(Opened { outbound, inbound, number, bell, peer_may_sleep }))
        };
        Ok(Some((ours, Box::new(complete))))
    }
}
