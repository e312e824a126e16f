//! What a worker's lanes share on each port: completion queues, and buffers to receive into.
//!
//! The service thread makes them when the first peer needs them, so a worker that talks only within
//! its host has none.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use ucs::event::{EventSet, Interest};
use ucs::sync::lock;
use ucs::{Error, Result, Status};

use super::SEGMENT;
use crate::verbs::queues::{Backend, Receives, Segment};
use crate::verbs::{Adapters, Channel, Cq, Pd, Pinned, Port, Qp, Settings, Srq, with_room};

/// A buffer has a cache line before it, which holds its key.
const LEAD: usize = 64;
/// The buffers that a lane may need beyond its window: for messages that need no credit.
const RESERVE: u32 = 16;
/// How many shared buffers are posted again together.
pub(super) const REPOSTED_AT_ONCE: usize = 16;
/// Buffers that are not shared cost memory for each peer, so there are fewer.
const UNSHARED_WINDOW: u32 = 64;
const UNSHARED_COMPLETIONS: u32 = (16 << 10) - 1;
const SEND_COMPLETIONS: u32 = (4 << 10) - 1;
pub(super) const SEND_BUFFERS_AT_ONCE: usize = 32;

/// Buffers of one [`SEGMENT`] each.
pub(super) struct Chunk(Pinned, usize);

impl Chunk {
    pub fn new(pd: &Arc<Pd>, count: usize) -> Result<Self> {
        let chunk = Self(Pinned::new(pd, count * (LEAD + SEGMENT))?, count);
        // SAFETY: the lead of each buffer lies in the chunk, and is aligned.
        chunk.buffers().for_each(|buffer| unsafe { key_of(buffer.address).write(buffer.key) });
        Ok(chunk)
    }

    pub fn buffers(&self) -> impl Iterator<Item = Segment> {
        let start = |index| self.0.start().wrapping_add(index * (LEAD + SEGMENT) + LEAD);
        (0..self.1).map(move |index| Segment::new(start(index), SEGMENT, self.0.mr.lkey))
    }

    /// # Safety
    /// The address is that of a buffer of a chunk that lives.
    #[inline(always)]
    pub unsafe fn buffer_at(address: u64) -> Segment {
        // SAFETY: the caller's promise. No adapter is ever given the lead.
        Segment { address, len: SEGMENT as u32, key: unsafe { key_of(address).read() } }
    }
}

#[inline(always)]
fn key_of(buffer: u64) -> *mut u32 {
    std::ptr::with_exposed_provenance_mut(buffer as usize - LEAD)
}

/// A completion queue, with its channel in a worker that may sleep.
pub(super) struct Watchable {
    pub cq: Arc<Cq>,
    pub entries: u32,
    pub channel: Option<Arc<Channel>>,
}

/// The sending side of a port.
pub(super) struct Outlet<B: Backend> {
    pub doorbell: B::Doorbell,
    pub port: Port,
    pub completions: Watchable,
    /// So that no lane opens without a buffer to copy into.
    pub first_buffers: Chunk,
}

/// The receiving side of a port.
pub(super) struct Inlet<B: Backend> {
    pub shared: Option<(B::Receives, Arc<Srq>)>,
    pub completions: Watchable,
    pub port: Port,
    /// How many messages each peer may have in the buffers.
    pub window: u32,
    stock: Mutex<Stock>,
}

/// No chunk is freed before its inlet, so even a stale completion names valid memory.
#[derive(Default)]
struct Stock {
    chunks: Vec<Chunk>,
    count: usize,
    lanes: usize,
    /// Those that a lane with a receive queue of its own has left.
    spare: Vec<Vec<Segment>>,
}

/// A lane's claim on receive buffers. It must outlive its queue pair.
pub(super) struct Share<B: Backend> {
    pub inlet: Arc<Inlet<B>>,
    own: Vec<Segment>,
}

impl<B: Backend> Inlet<B> {
    pub fn buffers_of_a_lane(&self) -> u32 {
        self.window + RESERVE
    }

    pub fn claim(self: &Arc<Self>) -> Result<Share<B>> {
        let (mut stock, each) = (lock(&self.stock), self.buffers_of_a_lane() as usize);
        let (pd, most) = (&self.port.device.pd, self.completions.entries as usize);
        let mut own = Vec::new();
        if let Some((queue, _)) = &self.shared {
            let missing =
                ((stock.lanes + 1) * each + REPOSTED_AT_ONCE).min(most).saturating_sub(stock.count);
            match (missing > 0).then(|| Chunk::new(pd, missing)) {
                Some(Ok(chunk)) => {
                    let buffers: Vec<_> = chunk.buffers().collect();
                    stock.chunks.push(chunk);
                    stock.count += missing;
                    // SAFETY: the queue is as long as the most buffers, and goes before them.
                    unsafe { queue.post(&buffers) }.map_err(|_| self.cannot_post())?;
                }
                Some(Err(error)) if stock.count == 0 => return Err(error),
                // With fewer buffers, senders only have to pause more often.
                Some(Err(error)) => ucs::info!("{error}"),
                None => {}
            }
        } else if let Some(spare) = stock.spare.pop() {
            own = spare;
        } else if stock.count + each > most {
            let why = format!(
                "{} has no shared receive queue, and serves only {} peers",
                self.port.name,
                most / each
            );
            return Err(Error::new(Status::ExceedsLimit, why));
        } else {
            let chunk = Chunk::new(pd, each)?;
            own.extend(chunk.buffers());
            stock.chunks.push(chunk);
            stock.count += each;
        }
        stock.lanes += 1;
        Ok(Share { inlet: self.clone(), own })
    }

    pub fn cannot_post(&self) -> Error {
        Error::new(Status::IoError, format!("cannot post receive buffers on {}", self.port.name))
    }
}

impl<B: Backend> Share<B> {
    /// Fills the queue pair's own receive queue, if it has one.
    pub fn fill(&self, qp: &Arc<Qp>) -> Result<Option<B::Receives>> {
        if self.inlet.shared.is_some() {
            return Ok(None);
        }
        let queue = B::Receives::own(qp.clone())?;
        // SAFETY: the queue was made for this many, and the share outlives it.
        unsafe { queue.post(&self.own) }.map_err(|_| self.inlet.cannot_post())?;
        Ok(Some(queue))
    }
}

impl<B: Backend> Drop for Share<B> {
    fn drop(&mut self) {
        let mut stock = lock(&self.inlet.stock);
        stock.lanes -= 1;
        stock.spare.extend(Some(std::mem::take(&mut self.own)).filter(|own| !own.is_empty()));
    }
}

/// The queue pair of each of a worker's lanes, from before the peer can know of it.
#[derive(Default)]
pub(super) struct Seats(Mutex<Vec<Option<u32>>>);

/// A lane's number in its worker.
pub(super) struct Seat {
    pub number: usize,
    seats: Arc<Seats>,
}

impl Seats {
    pub fn take(self: &Arc<Self>, qp: u32) -> Seat {
        let mut seats = lock(&self.0);
        let number = seats.iter().position(Option::is_none).unwrap_or(seats.len());
        if number == seats.len() {
            seats.push(None);
        }
        seats[number] = Some(qp);
        Seat { number, seats: self.clone() }
    }

    pub fn has(&self, number: usize, qp: u32) -> bool {
        lock(&self.0).get(number) == Some(&Some(qp))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        lock(&self.seats.0)[self.number] = None;
    }
}

/// One worker's part of the adapters.
pub(super) struct Station<B: Backend> {
    /// The best first.
    pub ports: Vec<Port>,
    pub settings: Arc<Settings>,
    pub seats: Arc<Seats>,
    /// What a worker that may sleep sleeps on.
    pub events: Option<EventSet>,
    outlets: Mutex<Vec<Arc<Outlet<B>>>>,
    inlets: Mutex<Vec<Arc<Inlet<B>>>>,
}

impl<B: Backend> Station<B> {
    pub fn new(adapters: &Adapters, wakeup: bool) -> Result<Self> {
        let (mut ports, settings) = (adapters.ports_for_this_thread(), adapters.settings.clone());
        ports.retain(|port| B::drives(&port.device));
        let (seats, outlets, inlets) = Default::default();
        Ok(Self {
            ports,
            settings,
            seats,
            events: wakeup.then(EventSet::new).transpose()?,
            outlets,
            inlets,
        })
    }

    fn completion_queue(&self, port: &Port, entries: u32) -> Result<Watchable> {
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
        if let Some(outlet) = outlets.iter().find(|outlet| outlet.port.name == port.name) {
            return Ok(outlet.clone());
        }
        let doorbell = B::doorbell(&port.device)?;
        let completions =
            self.completion_queue(port, SEND_COMPLETIONS.max(2 * self.settings.send_queue))?;
        let first_buffers = Chunk::new(&port.device.pd, SEND_BUFFERS_AT_ONCE)?;
        let outlet = Arc::new(Outlet { doorbell, port: port.clone(), completions, first_buffers });
        outlets.push(outlet.clone());
        Ok(outlet)
    }

    pub fn inlet(&self, port: &Port) -> Result<Arc<Inlet<B>>> {
        let mut inlets = lock(&self.inlets);
        if let Some(inlet) = inlets.iter().find(|inlet| inlet.port.name == port.name) {
            return Ok(inlet.clone());
        }
        let (device, settings) = (&port.device.attributes, &self.settings);
        let entries = settings.receive_buffers.min(device.max_srq_wr.min(device.max_cqe) as u32);
        let slack = RESERVE + REPOSTED_AT_ONCE as u32;
        let srq = if settings.shares_receives && device.max_srq > 0 && entries >= 2 * slack {
            with_room(|| Srq::new(&port.device.pd, entries))
        } else {
            let why = format!("{} has no shared receive queue of that length", port.name);
            Err(Error::new(Status::Unsupported, why))
        };
        let srq = match srq {
            Err(error) if B::NEEDS_SHARED_RECEIVES => return Err(error),
            srq => srq.inspect_err(|error| ucs::info!("{error}; each peer gets its own")).ok(),
        };
        let (entries, window) = match srq {
            Some(_) => (entries, entries - slack),
            None => (UNSHARED_COMPLETIONS, UNSHARED_WINDOW),
        };
        let shared =
            srq.map(Arc::new).map(|srq| B::Receives::shared(srq.clone()).map(|queue| (queue, srq)));
        let inlet = Arc::new(Inlet {
            shared: shared.transpose()?,
            completions: self.completion_queue(port, entries)?,
            port: port.clone(),
            window: window.min(settings.window),
            stock: Mutex::default(),
        });
        inlets.push(inlet.clone());
        Ok(inlet)
    }
}
