//! What a worker's lanes share: a [send port](super::send_port) and a
//! [receive port](super::receive_port) for each port in use, and the paths to other hosts' ports.
//!
//! The service thread makes them when the first peer needs them, so a worker that talks only within
//! its host has none.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, Weak};

use ucs::event::{EventSet, Interest};
use ucs::sync::lock;
use ucs::{Error, Result};

use super::conn_table::ConnectionTable;
use super::contact::{Fact, Far, Way};
use super::receive_port::ReceivePort;
use super::send_port::SendPort;
use crate::cm;
use crate::verbs::queues::Backend;
use crate::verbs::{Adapters, Channel, Cq, End, Path, Port, Settings, warn_once, with_room};

/// A completion queue, with its channel in a worker that may sleep.
pub(super) struct WatchedCq {
    pub cq: Arc<Cq>,
    pub entries: u32,
    pub channel: Option<Arc<Channel>>,
}

/// The paths in use, by the name of the local port and both ends.
type Ways<B> = HashMap<(String, End, End), Weak<Way<B>>>;

/// One worker's part of the adapters.
pub(super) struct Resources<B: Backend> {
    /// The usable ports, the best first.
    pub ports: Vec<Port>,
    pub settings: Arc<Settings>,
    pub conn_table: Mutex<ConnectionTable<B>>,
    /// The access key that the worker's DC targets require of a peer.
    pub access_key: u64,
    /// Counts the worker's ticks, which shows the service thread whether the worker is progressing.
    pub ticks: AtomicU32,
    /// The wait set of a worker that may sleep.
    pub events: Option<EventSet>,
    ways: Mutex<Ways<B>>,
    send_ports: Mutex<Vec<Arc<SendPort<B>>>>,
    receive_ports: Mutex<Vec<Arc<ReceivePort<B>>>>,
}

impl<B: Backend> Resources<B> {
    pub fn new(adapters: &Adapters, wakeup: bool) -> Result<Self> {
        let (mut ports, settings) = (adapters.ports_for_this_thread(), adapters.settings.clone());
        ports.retain(|port| B::drives(&port.device));
        let (ticks, ways, send_ports, receive_ports) = Default::default();
        Ok(Self {
            ports,
            settings,
            conn_table: ConnectionTable::new(),
            access_key: cm::random()?,
            ticks,
            events: wakeup.then(EventSet::new).transpose()?,
            ways,
            send_ports,
            receive_ports,
        })
    }

    /// The number of work requests in a send queue, which is a power of two.
    pub fn depth(&self, port: &Port) -> u32 {
        1 << self.settings.send_queue.min(port.device.attributes.max_qp_wr as u32).max(2).ilog2()
    }

    pub fn completion_queue(&self, port: &Port, entries: u32) -> Result<WatchedCq> {
        let (pd, entries) = (&port.device.pd, entries.min(port.device.attributes.max_cqe as u32));
        let channel = self.events.as_ref().map(|_| Channel::new(pd).map(Arc::new)).transpose()?;
        let cq =
            Arc::new(with_room(|| B::completion_queue(&port.device, entries, channel.as_ref()))?);
        if let (Some(events), Some(channel)) = (&self.events, &channel) {
            events.watch(channel.as_fd(), Interest::Read, 0)?;
        }
        Ok(WatchedCq { cq, entries, channel })
    }

    pub fn send_port(&self, port: &Port) -> Result<Arc<SendPort<B>>> {
        let mut send_ports = lock(&self.send_ports);
        match send_ports.iter().find(|send_port| send_port.port.name == port.name) {
            Some(send_port) => Ok(send_port.clone()),
            None => {
                SendPort::new(self, port).map(Arc::new).inspect(|new| send_ports.push(new.clone()))
            }
        }
    }

    pub fn receive_port(&self, port: &Port) -> Result<Arc<ReceivePort<B>>> {
        let mut receive_ports = lock(&self.receive_ports);
        match receive_ports.iter().find(|receive_port| receive_port.port.name == port.name) {
            Some(receive_port) => Ok(receive_port.clone()),
            None => ReceivePort::new(self, port)
                .map(Arc::new)
                .inspect(|new| receive_ports.push(new.clone())),
        }
    }

    pub fn way(&self, path: Path) -> Result<Arc<Way<B>>> {
        let (mut ways, key) = (lock(&self.ways), (path.port.name.clone(), path.ours, path.theirs));
        if let Some(way) = ways.get(&key).and_then(Weak::upgrade) {
            return Ok(way);
        } else if ways.len() == ways.capacity() {
            ways.retain(|_, way| way.strong_count() > 0);
        }
        let way = Arc::new(Way {
            vector: B::vector(&path)?,
            send_port: self.send_port(&path.port)?,
            path,
        });
        ways.insert(key, Arc::downgrade(&way));
        Ok(way)
    }

    /// Whether the lanes on a port share the queue at that address.
    pub fn shares_queue(&self, port: &Port, queue: usize) -> bool {
        let sends = |send_port: &Arc<SendPort<B>>| {
            send_port.port.name == port.name && send_port.completions.cq.raw().addr() == queue
        };
        let receives = |receive_port: &Arc<ReceivePort<B>>| {
            let srq = receive_port.shared.as_ref().map(|(_, srq)| srq.raw().addr());
            receive_port.port.name == port.name
                && (receive_port.completions.cq.raw().addr() == queue || srq == Some(queue))
        };
        lock(&self.send_ports).iter().any(sends) || lock(&self.receive_ports).iter().any(receives)
    }

    /// Fails all the lanes that use a port, on which nothing may complete any more.
    pub fn lose_port(&self, port: &Port, cause: &Error, is_news: bool) {
        let uses_it = |far: &Far<B>| far.way.path.port.name == port.name;
        for contact in self.contacts().filter(|contact| contact.rails.iter().any(uses_it)) {
            if is_news {
                warn_once(cause, cause);
            }
            contact.note(Fact::Broken);
            contact.fail(cause.clone(), false);
        }
    }
}
