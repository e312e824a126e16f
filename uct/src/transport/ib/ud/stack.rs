//! The streams of a context, with the ports that they run over.
//!
//! Any worker that progresses polls for all of them. While one does, the completion queues are not
//! armed, so a packet causes no interrupt, and the service thread only looks in on a timer. Once no
//! worker has received anything for a tick, that thread arms the queues and sleeps until a packet
//! comes or a stream's deadline.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use ucs::event::{EventSet, Interest};
use ucs::sync::lock;
use ucs::{Error, Result, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use super::port::{DatagramPort, Destination, Route};
use super::protocol::{Header, Kind};
use super::stream::{Phase, Reader, Role, Stream};
use crate::cm::Network;
use crate::transport::ib::verbs::{End, Port};

const TICK: Duration = Duration::from_millis(2);
/// The least time between two sweeps, which watch the peers, and what each stream adds to it.
const SWEEP_PAUSE: Duration = Duration::from_millis(200);
const SWEEP_PAUSE_EACH: Duration = Duration::from_micros(10);
/// The most batches of arrivals that one turn takes, so that a flood holds up nothing else.
const BATCHES: usize = 32;
/// The most streams that may wait for the connection manager. The dialers of others retransmit.
const BACKLOG: usize = 256;

/// What one side tells the other of the path that it has chosen.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Choice {
    pub from: Destination,
    pub to: End,
}

pub(super) struct Stack {
    state: Mutex<State>,
    /// The service thread waits for the lock, so workers that only poll leave it alone.
    is_wanted: AtomicBool,
    /// The completion channels, and the signal of the connection manager's reader.
    pub events: EventSet,
}

pub(super) struct State {
    ports: Vec<DatagramPort>,
    streams: Streams,
    /// The streams that may have something to send, and (in `timed`) a deadline.
    pending: Vec<u64>,
    timed: Vec<u64>,
    /// The connection manager, and the streams that peers have opened for it.
    pub manager: Arc<Reader>,
    pub accepted: Vec<u64>,
    /// When the service thread comes by next, unless a packet wakes it.
    due: Option<Instant>,
    /// A worker has received packets since then, and does not sleep.
    is_polled: bool,
    /// The service thread has not armed the queues at its last turn.
    is_unarmed: bool,
    last_sweep: Instant,
    next_sweep: Option<Instant>,
    is_keepalive_paused: bool,
}

/// The streams by their ids, which are random. The two ends of one differ in the lowest bit. The
/// entries are boxed, since half of a table may be empty.
type Streams = HashMap<u64, Box<Stream>>;

impl Stack {
    /// Opens the first port of each link layer. It fails only if none opens.
    pub fn new(ports: &[Port]) -> Result<Arc<Self>> {
        let mut chosen: Vec<_> = ports.first().into_iter().collect();
        chosen.extend(ports.iter().find(|port| port.is_roce() != ports[0].is_roce()));
        let (opened, failed): (Vec<_>, Vec<_>) =
            chosen.into_iter().map(DatagramPort::new).partition(Result::is_ok);
        let ports = if opened.is_empty() { failed } else { opened };
        let ports = ports.into_iter().collect::<Result<Vec<_>>>()?;
        let (events, manager) = (EventSet::new()?, Reader::new()?);
        events.watch(&manager.signal, Interest::Read, 0)?;
        ports.iter().try_for_each(|port| events.watch(port, Interest::Read, 0))?;
        let state = State {
            ports,
            streams: Streams::new(),
            pending: Vec::new(),
            timed: Vec::new(),
            manager,
            accepted: Vec::new(),
            due: None,
            is_polled: false,
            is_unarmed: true,
            last_sweep: Instant::now(),
            next_sweep: None,
            is_keepalive_paused: false,
        };
        Ok(Arc::new(Self { state: Mutex::new(state), is_wanted: false.into(), events }))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.try_lock().unwrap_or_else(|_| {
            self.is_wanted.store(true, Ordering::Relaxed);
            let state = lock(&self.state);
            self.is_wanted.store(false, Ordering::Relaxed);
            state
        })
    }

    /// Runs an action on a stream if that exists, and sends what the action has queued.
    pub fn with<T>(&self, id: u64, action: impl FnOnce(&mut Stream) -> T) -> Option<T> {
        let mut state = self.lock();
        let result = action(state.streams.get_mut(&id)?);
        state.transmit(id, Instant::now(), false);
        Some(result)
    }

    /// A worker's turn, unless another thread has one. The acknowledgements of what arrives now
    /// are left to a reply, or to the next turn.
    pub fn poll(&self) {
        if !self.is_wanted.load(Ordering::Relaxed)
            && let Ok(mut state) = self.state.try_lock()
        {
            state.transmit_pending();
            state.is_polled |= state.receive() > 0;
        }
    }

    /// Before a worker sleeps, has the service thread woken by the next packet.
    pub fn arm(&self) {
        let mut state = self.lock();
        state.is_polled = false;
        if std::mem::take(&mut state.is_unarmed) {
            state.ports.iter_mut().for_each(DatagramPort::arm);
        }
        state.turn();
    }

    /// Keeps the streams going until `is_done`, for at most `limit`. The caller may be the service
    /// thread.
    pub fn wait(&self, limit: Duration, is_done: impl Fn(&State) -> bool) {
        let start = Instant::now();
        loop {
            let mut state = self.lock();
            state.turn();
            if is_done(&state) || start.elapsed() > limit {
                return;
            }
            drop(state);
            std::thread::sleep(Duration::from_micros(50));
        }
    }
}

impl State {
    pub fn stream(&self, id: u64) -> Option<&Stream> {
        self.streams.get(&id).map(Box::as_ref)
    }

    pub fn streams(&self) -> impl Iterator<Item = &Stream> {
        self.streams.values().map(Box::as_ref)
    }

    pub fn destinations(&self) -> Vec<Destination> {
        let working = self.ports.iter().filter(|port| port.failure.is_none());
        working.flat_map(DatagramPort::destinations).collect()
    }

    /// For each port, the best path to any of a peer's destinations. The likeliest comes first.
    pub fn choose(&self, theirs: &[Destination], network: &Network) -> Vec<(Choice, u32)> {
        let theirs: Vec<_> = theirs.iter().map(|to| (to, to.end.route_source())).collect();
        let best = |port: &DatagramPort| {
            let paths = port.destinations().flat_map(|from| {
                theirs.iter().filter_map(move |&(to, source)| {
                    let fit = from.end.fit(&port.port, &to.end, source, network)?;
                    Some((Reverse(fit), Choice { from, to: to.end }, to.qp))
                })
            });
            paths.min_by_key(|path| path.0)
        };
        let working = self.ports.iter().filter(|it| it.failure.is_none() && !it.port.is_down());
        working.filter_map(best).map(|(_, choice, qp)| (choice, qp)).collect()
    }

    fn route(&mut self, ends: [End; 2]) -> Result<Arc<Route>> {
        let is_its = |port: &DatagramPort| port.destinations().any(|it| it.end == ends[0]);
        let unknown = || Error::new(Status::Unreachable, "the peer names a port that is not here");
        let index = self.ports.iter().position(is_its).ok_or_else(unknown)?;
        self.ports[index].failure.clone().map_or_else(|| self.ports[index].route(index, ends), Err)
    }

    /// Makes a stream from a local end to a peer.
    pub fn open(&mut self, id: u64, ours: End, to: Destination, phase: Phase) -> Result<()> {
        if self.streams.contains_key(&id) {
            return Err(Error::new(Status::IoError, "the peer names a stream that is in use"));
        }
        let route = self.route([ours, to.end])?;
        self.streams.insert(id, Stream::new(id, (route, to.qp), phase).into());
        self.sweep_soon();
        Ok(())
    }

    /// Says goodbye on a stream, and keeps it for as long as the peer may need it.
    pub fn close(&mut self, id: u64) {
        let (Some(stream), now) = (self.streams.get_mut(&id), Instant::now()) else { return };
        if stream.phase == Phase::Open {
            stream.say(Kind::Goodbye);
            (stream.phase, stream.reader) = (Phase::Closed(now), None);
            if let Role::Lane(..) = stream.role {
                stream.role = Role::Control;
            }
            self.resume(id);
        } else {
            self.streams.remove(&id);
        }
    }

    /// Sends what a stream has held back, and watches its peer by its new role.
    pub fn resume(&mut self, id: u64) {
        self.transmit(id, Instant::now(), true);
        self.sweep_soon();
    }

    pub fn pause_keepalive(&mut self, is_paused: bool) {
        self.is_keepalive_paused = is_paused;
        // A sweep plans the next one anew.
        self.sweep_soon();
    }

    fn sweep_soon(&mut self) {
        let due = self.last_sweep + SWEEP_PAUSE + SWEEP_PAUSE_EACH * self.streams.len() as u32;
        self.next_sweep = Some(due);
        self.come_by(due);
    }

    /// Has the service thread come by no later than that.
    fn come_by(&mut self, due: Instant) {
        if self.due.is_none_or(|planned| due < planned) {
            self.due = Some(due);
            self.manager.signal.raise();
        }
    }

    /// Sends what a stream has to send, as far as its port has room.
    fn transmit(&mut self, id: u64, now: Instant, may_ack: bool) {
        let Some(stream) = self.streams.get_mut(&id).filter(|it| it.transmits()) else { return };
        let port = &mut self.ports[stream.route.port];
        while port.has_room()
            && let Some((header, bytes)) = stream.protocol.next_packet(now, may_ack)
        {
            port.send((&stream.route, stream.qp), [header.as_bytes(), bytes]);
        }
        let mut due = stream.protocol.deadline();
        if due.is_some() && !std::mem::replace(&mut stream.is_timed, true) {
            self.timed.push(id);
        }
        if let Some(cause) = &port.failure {
            stream.fail(cause.clone(), false);
        } else if !port.has_room() {
            due = Some(now + TICK);
            self.pending.extend((!std::mem::replace(&mut stream.is_pending, true)).then_some(id));
        }
        due.into_iter().for_each(|due| self.come_by(due));
    }

    fn transmit_pending(&mut self) {
        let count = self.pending.len();
        for index in 0..count {
            let id = self.pending[index];
            self.streams.entry(id).and_modify(|stream| stream.is_pending = false);
            self.transmit(id, Instant::now(), true);
        }
        self.pending.drain(..count);
    }

    /// Takes a batch of packets from each port, and returns how many there were.
    fn receive(&mut self) -> usize {
        let Self { ports, streams, pending, .. } = self;
        let (mut opening, mut now) = (Vec::new(), None);
        let mut handle = |packet: &[u8]| {
            let Ok((header, bytes)) = Header::try_read_from_prefix(packet) else { return };
            let Some(stream) = streams.get_mut(&{ header.to }) else {
                let choice = Choice::read_from_bytes(bytes).ok();
                let is_first = header.kind == Kind::Open && header.sequence == 0;
                return opening.extend(choice.filter(|_| is_first).map(|it| (header, it)));
            };
            if stream.phase == Phase::Halted {
                return;
            } else if stream
                .protocol
                .receive(header, bytes, *now.get_or_insert_with(Instant::now))
                .is_err()
            {
                let why = format!("a malformed datagram came back {}", stream.route.path);
                return stream.fail(Error::new(Status::IoError, why), true);
            }
            stream.is_answered |= std::mem::take(&mut stream.is_awaited);
            stream.notify();
            pending.extend((!std::mem::replace(&mut stream.is_pending, true)).then_some(header.to));
        };
        let working = ports.iter_mut().filter(|port| port.failure.is_none());
        let count = working.map(|port| port.poll(&mut handle)).sum();
        for (header, Choice { from, to }) in opening {
            let id = header.to;
            if self.accepted.len() < BACKLOG && self.open(id, to, from, Phase::Open).is_ok() {
                let accept =
                    |it: &mut Box<Stream>| _ = it.protocol.receive(header, &[], Instant::now());
                self.streams.entry(id).and_modify(accept);
                self.pending.push(id);
                self.accepted.push(id);
                self.come_by(Instant::now());
            }
        }
        count
    }

    /// Receives, retransmits and acknowledges. Returns whether more may have arrived.
    fn turn(&mut self) -> bool {
        let is_flooded = (0..BATCHES).all(|_| {
            let count = self.receive();
            self.transmit_pending();
            count > 0
        });
        let (now, mut has_expired) = (Instant::now(), false);
        self.timed.retain(|id| {
            let Some(stream) = self.streams.get_mut(id) else { return false };
            if stream.protocol.expire(now) {
                self.pending.push(*id);
                has_expired = true;
            }
            stream.is_timed = stream.transmits() && stream.protocol.deadline().is_some();
            stream.is_timed
        });
        if has_expired {
            self.transmit_pending();
            self.sweep_soon();
        }
        is_flooded
    }

    /// The service thread's turn. Returns when its next one is due, unless an event comes first, and
    /// whether it has pinged the peers that were due.
    pub fn serve(&mut self, keepalive: Option<Duration>) -> (Option<Instant>, bool) {
        let now = Instant::now();
        // Nothing that this turn does needs to wake the thread again.
        self.due = Some(self.last_sweep);
        self.manager.signal.clear();
        let is_polled = std::mem::take(&mut self.is_polled);
        for port in &mut self.ports {
            port.clear();
            port.reap();
            if !is_polled {
                port.arm();
            }
        }
        let is_flooded = self.turn();
        let sweeps = self.next_sweep.is_some_and(|due| due <= now);
        if sweeps {
            self.sweep(now, keepalive);
        }
        self.is_unarmed = is_polled;
        let tick = (is_polled || !self.pending.is_empty()).then(|| now + TICK);
        let deadlines = self.timed.iter().filter_map(|&id| self.stream(id)?.protocol.deadline());
        self.due =
            deadlines.chain(tick).chain(is_flooded.then_some(now)).chain(self.next_sweep).min();
        (self.due, sweeps && !self.is_keepalive_paused)
    }

    /// Watches the peers of all streams, and forgets those that were closed a while ago.
    fn sweep(&mut self, now: Instant, keepalive: Option<Duration>) {
        let (count, mut next) = (self.streams.len() as u32, None);
        let keepalive = (keepalive, self.is_keepalive_paused);
        self.streams.retain(|&id, stream| {
            next = next.into_iter().chain(stream.watch(now, keepalive, count)).min();
            if !stream.protocol.is_flushed() || self.ports[stream.route.port].failure.is_some() {
                self.pending.push(id);
            }
            !stream.has_expired(now)
        });
        self.streams.shrink_to(4 * self.streams.len());
        self.transmit_pending();
        let earliest = now + SWEEP_PAUSE + SWEEP_PAUSE_EACH * self.streams.len() as u32;
        (self.last_sweep, self.next_sweep) = (now, next.map(|next| next.max(earliest)));
    }
}

/// Closes a stream when it is dropped.
pub(super) struct Owned {
    pub stack: Arc<Stack>,
    pub id: u64,
}

impl Owned {
    pub fn with<T>(&self, action: impl FnOnce(&mut Stream) -> T) -> Option<T> {
        self.stack.with(self.id, action)
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.stack.lock().close(self.id);
    }
}
