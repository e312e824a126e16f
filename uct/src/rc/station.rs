//! What a worker's lanes share on each port: completion queues, buffers, and initiators.
//!
//! The service thread makes them when the first peer needs them, so a worker that talks only within
//! its host has none.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, Weak};

use ucs::event::{EventSet, Interest};
use ucs::sync::lock;
use ucs::{Error, Result};

use super::contact::{Fact, Seats, Way, Words};
use super::inlet::Inlet;
use super::places::Places;
use super::queue::Wire;
use super::scout::Scout;
use crate::link;
use crate::verbs::queues::{Backend, Segment};
use crate::verbs::{
    Adapters, Channel, Cq, End, Path, Pinned, Port, Settings, warn_once, with_room,
};

const SEND_COMPLETIONS: u32 = (4 << 10) - 1;
/// How many seats' words are registered together.
const WORDS_AT_ONCE: usize = 1024;

/// A completion queue, with its channel in a worker that may sleep.
pub(super) struct Watchable {
    pub cq: Arc<Cq>,
    pub entries: u32,
    pub channel: Option<Arc<Channel>>,
}

/// Where a read of a peer's mark ends up.
#[derive(Clone, Copy)]
pub(super) enum Landing {
    Ignored,
    Trial,
}

/// What a port's outbox starts with: places, so that no lane opens without any, and initiators.
type Stock<B> = (Places, Vec<Box<Wire<B>>>);

/// The sending side of a port.
pub(super) struct Outlet<B: Backend> {
    pub scout: Option<Mutex<Scout<B>>>,
    pub stock: Mutex<Option<Stock<B>>>,
    pub doorbell: B::Doorbell,
    pub port: Port,
    pub completions: Watchable,
    landings: Pinned,
    table: Mutex<Vec<Pinned>>,
}

impl<B: Backend> Outlet<B> {
    fn new(station: &Station<B>, port: &Port) -> Result<Self> {
        let (device, settings) = (&port.device, &station.settings);
        let doorbell = B::doorbell(device)?;
        let completions =
            station.completion_queue(port, SEND_COMPLETIONS.max(2 * settings.send_queue))?;
        let (depth, inline) = (station.depth(port), settings.inline.0 as u32);
        let initiator = |_| {
            let sends =
                with_room(|| B::initiator(port, &doorbell, &completions.cq, depth, inline))?;
            Ok(Wire::new(sends, depth))
        };
        let count = if B::IS_DYNAMIC { settings.initiators } else { 0 };
        let initiators = (0..count).map(initiator).collect::<Result<_>>()?;
        Ok(Self {
            scout: B::IS_DYNAMIC
                .then(|| Scout::new(port, &doorbell).map(Mutex::new))
                .transpose()?,
            stock: Mutex::new(Some((Places::new(&device.pd)?, initiators))),
            landings: Pinned::new(&device.pd, 2 * size_of::<u64>())?,
            table: Mutex::default(),
            doorbell,
            port: port.clone(),
            completions,
        })
    }

    pub fn landed(&self, landing: Landing) -> &AtomicU64 {
        // SAFETY: the memory has room for a word for each.
        unsafe { &*self.landings.start().cast::<AtomicU64>().add(landing as usize) }
    }

    pub fn landing(&self, landing: Landing) -> Segment {
        Segment::new(self.landed(landing).as_ptr().cast(), size_of::<u64>(), self.landings.mr.lkey)
    }

    /// The words of a seat, and the key with which a peer reaches them.
    pub fn words(&self, seat: usize) -> Result<(&Words, u32)> {
        let mut table = lock(&self.table);
        while table.len() <= seat / WORDS_AT_ONCE {
            table.push(Pinned::exposed(&self.port.device.pd, WORDS_AT_ONCE * size_of::<Words>())?);
        }
        let part = &table[seat / WORDS_AT_ONCE];
        // SAFETY: they lie in the part, which is never freed before the outlet. Any bits are their value.
        Ok((unsafe { &*part.start().cast::<Words>().add(seat % WORDS_AT_ONCE) }, part.mr.rkey))
    }
}

/// By the name of the port, and both ends.
type Ways<B> = HashMap<(String, End, End), Weak<Way<B>>>;

/// One worker's part of the adapters.
pub(super) struct Station<B: Backend> {
    /// The best first.
    pub ports: Vec<Port>,
    pub settings: Arc<Settings>,
    pub seats: Mutex<Seats<B>>,
    /// What its targets ask of a peer.
    pub access_key: u64,
    /// Counts the worker's ticks, which shows the service thread whether it is there.
    pub ticks: AtomicU32,
    /// What a worker that may sleep sleeps on.
    pub events: Option<EventSet>,
    ways: Mutex<Ways<B>>,
    outlets: Mutex<Vec<Arc<Outlet<B>>>>,
    inlets: Mutex<Vec<Arc<Inlet<B>>>>,
}

impl<B: Backend> Station<B> {
    pub fn new(adapters: &Adapters, wakeup: bool) -> Result<Self> {
        let (mut ports, settings) = (adapters.ports_for_this_thread(), adapters.settings.clone());
        ports.retain(|port| B::drives(&port.device));
        let (ticks, ways, outlets, inlets) = Default::default();
        Ok(Self {
            ports,
            settings,
            seats: Seats::new(),
            access_key: link::random()?,
            ticks,
            events: wakeup.then(EventSet::new).transpose()?,
            ways,
            outlets,
            inlets,
        })
    }

    /// The work requests of a send queue, a power of two.
    pub fn depth(&self, port: &Port) -> u32 {
        1 << self.settings.send_queue.min(port.device.attributes.max_qp_wr as u32).max(2).ilog2()
    }

    pub fn completion_queue(&self, port: &Port, entries: u32) -> Result<Watchable> {
        let (pd, entries) = (&port.device.pd, entries.min(port.device.attributes.max_cqe as u32));
        let channel = self.events.as_ref().map(|_| Channel::new(pd).map(Arc::new)).transpose()?;
        let cq =
            Arc::new(with_room(|| B::completion_queue(&port.device, entries, channel.as_ref()))?);
        if let (Some(events), Some(channel)) = (&self.events, &channel) {
            events.watch(channel.as_fd(), Interest::Read, 0)?;
        }
        Ok(Watchable { cq, entries, channel })
    }

    pub fn outlet(&self, port: &Port) -> Result<Arc<Outlet<B>>> {
        let mut outlets = lock(&self.outlets);
        match outlets.iter().find(|outlet| outlet.port.name == port.name) {
            Some(outlet) => Ok(outlet.clone()),
            None => Outlet::new(self, port).map(Arc::new).inspect(|new| outlets.push(new.clone())),
        }
    }

    pub fn inlet(&self, port: &Port) -> Result<Arc<Inlet<B>>> {
        let mut inlets = lock(&self.inlets);
        match inlets.iter().find(|inlet| inlet.port.name == port.name) {
            Some(inlet) => Ok(inlet.clone()),
            None => Inlet::new(self, port).map(Arc::new).inspect(|new| inlets.push(new.clone())),
        }
    }

    pub fn way(&self, path: Path) -> Result<Arc<Way<B>>> {
        let (mut ways, key) = (lock(&self.ways), (path.port.name.clone(), path.ours, path.theirs));
        if let Some(way) = ways.get(&key).and_then(Weak::upgrade) {
            return Ok(way);
        } else if ways.len() == ways.capacity() {
            ways.retain(|_, way| way.strong_count() > 0);
        }
        let way =
            Arc::new(Way { vector: B::vector(&path)?, outlet: self.outlet(&path.port)?, path });
        ways.insert(key, Arc::downgrade(&way));
        Ok(way)
    }

    /// Whether the lanes on a port share the queue at that address.
    pub fn shares_queue(&self, port: &Port, queue: usize) -> bool {
        let sends = |outlet: &Arc<Outlet<B>>| {
            outlet.port.name == port.name && outlet.completions.cq.raw().addr() == queue
        };
        let receives = |inlet: &Arc<Inlet<B>>| {
            let srq = inlet.shared.as_ref().map(|(_, srq)| srq.raw().addr());
            inlet.port.name == port.name
                && (inlet.completions.cq.raw().addr() == queue || srq == Some(queue))
        };
        lock(&self.outlets).iter().any(sends) || lock(&self.inlets).iter().any(receives)
    }

    /// Fails all the lanes that use a port, on which nothing may complete any more.
    pub fn lose_port(&self, port: &Port, cause: &Error, is_news: bool) {
        let uses_it = |far: &super::contact::Far<B>| far.way.path.port.name == port.name;
        for contact in self.contacts().filter(|contact| contact.rails.iter().any(uses_it)) {
            if is_news {
                warn_once(cause, cause);
            }
            contact.note(Fact::Broken);
            contact.fail(cause.clone(), false);
        }
    }
}
