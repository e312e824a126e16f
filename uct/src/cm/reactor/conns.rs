//! The service thread's sockets and timers.

use std::collections::{BTreeSet, HashMap};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit};
use ucs::event::{EventSet, Interest};
use ucs::{Error, Result, Status};

use crate::api::{PeerId, Secret};
use crate::cm::auth::Opening;
use crate::cm::channel::{Channel, Stall};
use crate::cm::command::Inbox;
use crate::cm::control::{PeerContext, Wire};
use crate::cm::message::Message;
use crate::cm::negotiate::Negotiation;
use crate::cm::network::Route;
use crate::cm::tls::Role;
use crate::cm::{CHECK_PERIOD, ConnId, ConnInfo, Link, Network, PairKey, Socket, sockets};

/// How soon to retry an operation when no event will report that it can succeed.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// How long a connection stays unwatched after its worker last said that it reads the
/// socket itself.
const UNWATCHED_TIME: Duration = Duration::from_millis(250);

/// How long the lanes of a handshake that was cut off are kept. A peer that has them dials at once.
const UNCONFIRMED_TIME: Duration = Duration::from_secs(2);

/// What a connection is being used for, which decides who handles its events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    /// The listening socket with this id accepted the connection, which has proved nothing yet.
    Unauthenticated(ConnId),
    /// The dialer's challenge to this worker was answered. Any sealed message that it sends from
    /// now on authenticates it.
    Challenged(PeerId),
    /// A client of the listener with this id. It has the connection's key, and has not sent its
    /// `ConnRequest` yet.
    Client(ConnId),
    /// A client that waits for this worker's answer.
    Waiting(PeerId),
    /// A client that was admitted, and may now send its `Hello`.
    Admitted(PairKey),
    /// This worker's call to a listener.
    Calling(PeerId, u64),
    /// The connection carries this worker's service request to a peer.
    Requesting(PairKey),
    /// The connection is in a pair's handshake.
    Pair(PairKey),
    /// The pair's handshake is over, and this side has sent `Resume` with this index.
    Resuming(PairKey, u8),
    /// A data connection, whose bytes belong to the pair's lane.
    Lane(PairKey),
    /// This side is dialing a rail of the pair.
    Rail(PairKey),
    /// A control connection.
    Control(PeerContext),
}

impl Owner {
    /// The worker with which the connection ends.
    fn worker(self) -> Option<PeerId> {
        use Owner::*;
        match self {
            Unauthenticated(_) | Challenged(_) | Client(_) | Control(_) => None,
            Waiting(worker) | Calling(worker, _) => Some(worker),
            Admitted(key) | Pair(key) | Resuming(key, _) | Lane(key) => Some(key.worker),
            Requesting(key) | Rail(key) => Some(key.worker),
        }
    }

    fn handshakes(self) -> usize {
        matches!(self, Self::Pair(_)).into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Widen(PairKey),
    Rewatch(PairKey),
    ServiceRequest(PairKey),
    Accept(ConnId),
    Retry(ConnId),
    Deadline(ConnId),
    Connected(ConnId),
    Redial(PairKey),
    Sweep,
    CheckLanes,
    Departures,
    Pacing,
    Rails,
}

pub(super) struct Conn {
    pub channel: Channel,
    pub owner: Owner,
    pub negotiation: Option<Box<Negotiation>>,
    deadline: Option<Instant>,
    is_unconfirmed: bool,
    has_backlog: bool,
    unwatched_until: Option<Instant>,
}

impl Conn {
    pub fn info(&self, network: Arc<Network>) -> ConnInfo {
        let Channel { ref link, local, .. } = self.channel;
        ConnInfo { link: link.clone(), network, withdrawn: None, local }
    }
}

pub(super) struct Conns {
    pub events: EventSet,
    pub inbox: Arc<Inbox>,
    pub network: Arc<Network>,
    /// Connections whose failure was seen in the middle of something else, and is still to
    /// be reported.
    pub failed: Vec<ConnId>,
    /// The entries are boxed, since half of a table may be empty.
    conns: HashMap<ConnId, Box<Conn>>,
    /// How many of the connections belong to a pair and carry no session yet.
    handshakes: usize,
    timers: BTreeSet<(Instant, Timer)>,
    /// Those of the timers that are not set a second time.
    set_once: BTreeSet<Timer>,
    /// The reasons why connections wait that have been warned of.
    warned: BTreeSet<&'static str>,
    are_pings_paused: bool,
    is_sweep_paused: bool,
}

impl Conns {
    pub fn new(inbox: Arc<Inbox>, network: Arc<Network>) -> Result<Self> {
        let (failed, conns, handshakes, timers, set_once, warned) = Default::default();
        let events = EventSet::new()?;
        Ok(Self {
            events,
            inbox,
            network,
            failed,
            conns,
            handshakes,
            timers,
            set_once,
            warned,
            are_pings_paused: false,
            is_sweep_paused: false,
        })
    }

    pub fn add(&mut self, channel: Channel, owner: Owner) -> ConnId {
        let id = self.inbox.new_id();
        if let Link::Stream(stream) = &channel.link {
            stream.report_as(id);
        } else if !channel.local {
            self.set_timer_once(Duration::ZERO, Timer::Sweep);
        }
        self.handshakes += owner.handshakes();
        let conn = Conn {
            channel,
            owner,
            negotiation: None,
            deadline: None,
            is_unconfirmed: false,
            has_backlog: false,
            unwatched_until: None,
        };
        self.conns.insert(id, Box::new(conn));
        id
    }

    /// Dials a route, and queues the challenge to a peer on it. An open route needs neither.
    pub fn dial(&mut self, route: Route, to: (PeerId, Secret), owner: Owner) -> Result<ConnId> {
        let timeout = self.network.settings.handshake_timeout.0;
        let (channel, timeout) = match route {
            Route::Open(conn) => return self.get(conn).map(|_| conn),
            // Only the peer can have this socket name, so the handshake needs no timeout.
            Route::Local(context) => (sockets::dial_locally(context, &self.network)?, None),
            Route::Datagram(address) => {
                let datagrams = self.network.datagrams.as_ref().ok_or(Status::Unreachable)?;
                (Channel::on_stream(datagrams.dial(address)?, true), timeout)
            }
            Route::Tcp(address) => {
                (sockets::dial(address, None, Role::Dialer, &self.network)?, timeout)
            }
        };
        let conn = self.add(channel.open(Opening::challenge(to.0, to.1)?), owner);
        self.set_deadline(conn, timeout);
        Ok(conn)
    }

    /// Gives back the room that a burst of handshakes has taken.
    pub fn shrink(&mut self) {
        self.conns.shrink_to(4 * self.conns.len());
    }

    pub fn get(&mut self, id: ConnId) -> Result<&mut Conn> {
        let closed = || Error::new(Status::ConnectionReset, "the connection was closed");
        self.conns.get_mut(&id).map(Box::as_mut).ok_or_else(closed)
    }

    pub fn socket(&self, id: ConnId) -> Option<Arc<Socket>> {
        self.conns.get(&id)?.channel.link.socket().cloned()
    }

    /// Returns the TCP connections that have fallen silent, each with its error,
    /// and sets the timer for the next sweep. If the workers `are_asleep` and all connections are idle,
    /// the kernel's keepalive suffices until [`resume_sweep`](Self::resume_sweep).
    pub fn sweep(&mut self, are_asleep: bool) -> Vec<(ConnId, Error)> {
        let Some(keepalive) = self.network.keepalive else { return Vec::new() };
        let (mut silent, mut any, mut can_pause) = (Vec::new(), false, are_asleep);
        for (&id, conn) in self.conns.iter_mut().filter(|(_, conn)| !conn.channel.local) {
            let Some(socket) = conn.channel.link.socket() else { continue };
            if let Some(time) = conn.channel.liveness.check(socket, keepalive) {
                silent.push((id, silence(time)));
            } else if socket.lacks_rest_of_record(keepalive.time()) {
                let why = "the rest of a TLS record has not come";
                silent.push((id, Error::new(Status::ConnectionReset, why)));
            }
            any = true;
            can_pause &= conn.channel.liveness.is_idle && !socket.is_within_record();
        }
        self.is_sweep_paused = any;
        if !can_pause {
            self.resume_sweep();
        }
        silent
    }

    /// Sets the timer for the next sweep if that is paused, because a connection may be in use again.
    pub fn resume_sweep(&mut self) {
        if std::mem::take(&mut self.is_sweep_paused)
            && let Some(keepalive) = self.network.keepalive
        {
            self.set_timer_once(keepalive.period(), Timer::Sweep);
        }
    }

    /// The error that a sweep would have given, if the kernel's keepalive has ended the connection.
    pub fn timeout(&mut self, id: ConnId) -> Option<Error> {
        let keepalive = self.network.keepalive?;
        let Channel { link, liveness, .. } = &mut self.get(id).ok()?.channel;
        liveness.check_ended(link.socket()?, keepalive).map(silence)
    }

    /// Sets the timer for the transports' periodic check, unless it is set.
    pub fn check_lanes_soon(&mut self) {
        self.set_timer_once(CHECK_PERIOD, Timer::CheckLanes);
    }

    /// Stops or resumes the keepalive of datagram streams.
    pub fn pause_pings(&mut self, is_paused: bool) {
        if std::mem::replace(&mut self.are_pings_paused, is_paused) != is_paused {
            self.network.datagrams.iter().for_each(|it| it.pause_keepalive(is_paused));
        }
    }

    pub fn is_overdue(&self, id: ConnId) -> bool {
        self.conns.get(&id).and_then(|conn| conn.deadline).is_some_and(|due| due <= Instant::now())
    }

    pub fn owner(&self, id: ConnId) -> Option<Owner> {
        self.conns.get(&id).map(|conn| conn.owner)
    }

    pub fn set_owner(&mut self, id: ConnId, owner: Owner) {
        let Some(conn) = self.conns.get_mut(&id) else { return };
        self.handshakes += owner.handshakes();
        self.handshakes -= std::mem::replace(&mut conn.owner, owner).handshakes();
    }

    /// Whether the handshakes under way take less than a quarter of the open-file limit.
    pub fn may_dial(&self) -> bool {
        self.handshakes < quarter_of_files()
    }

    pub fn handshakes(&self) -> usize {
        self.handshakes
    }

    /// Limits the time until the connection's next message.
    pub fn set_deadline(&mut self, id: ConnId, after: Option<Duration>) {
        let Some(conn) = self.conns.get_mut(&id) else { return };
        let deadline = after.and_then(|after| Instant::now().checked_add(after));
        if let Some(old) = std::mem::replace(&mut conn.deadline, deadline) {
            self.timers.remove(&(old, Timer::Deadline(id)));
        }
        self.timers.extend(deadline.map(|deadline| (deadline, Timer::Deadline(id))));
    }

    pub fn close(&mut self, id: ConnId) {
        if let Some(socket) = self.take_socket(id) {
            // A lane may hold the socket for a while yet, but the peer is to know now.
            let _ = socket.shutdown(Shutdown::Write);
        }
    }

    /// Forgets a connection, and returns its socket if it has one.
    pub fn take_socket(&mut self, id: ConnId) -> Option<Arc<Socket>> {
        self.set_deadline(id, None);
        let conn = self.conns.remove(&id)?;
        self.handshakes -= conn.owner.handshakes();
        conn.channel.link.socket().inspect(|socket| self.events.forget(&***socket)).cloned()
    }

    /// Shuts a TCP connection down, but keeps its negotiation until a deadline. Returns
    /// false if the connection is not TCP. If it fell silent, the peer cannot dial before the
    /// outage is over, so the deadline is the silence limit.
    pub fn keep_unconfirmed(&mut self, id: ConnId, silence_limit: Option<Duration>) -> bool {
        let Some(conn) = self.conns.get_mut(&id).filter(|conn| !conn.channel.local) else {
            return false;
        };
        let Some(socket) = conn.channel.link.socket() else { return false };
        self.events.forget(socket);
        // Discard the unread bytes, since a lane must not read the rest of the handshake. The
        // lane's data that followed is sent again.
        socket.discard();
        conn.is_unconfirmed = true;
        let time = silence_limit.filter(|_| conn.channel.liveness.lost_at.is_some());
        self.set_deadline(id, time.max(Some(UNCONFIRMED_TIME)));
        true
    }

    pub fn close_all_of(&mut self, worker: PeerId) {
        let is_its = |conn: &Conn| conn.owner.worker() == Some(worker);
        let ids: Vec<_> =
            self.conns.iter().filter(|(_, conn)| is_its(conn)).map(|(&id, _)| id).collect();
        ids.into_iter().for_each(|id| self.close(id));
    }

    pub fn send(&mut self, id: ConnId, message: &Message) {
        let Some(conn) = self.conns.get_mut(&id) else { return };
        conn.channel.queue(message);
        self.flush(id);
    }

    /// Writes what a connection has queued.
    pub fn flush(&mut self, id: ConnId) {
        self.resume_sweep();
        let Some(conn) = self.conns.get_mut(&id) else { return };
        let flushed = conn.channel.flush();
        if conn.channel.has_failed() {
            self.failed.push(id);
        }
        self.wait(id, flushed.err(), None);
    }

    /// Receives the connection's next message. If there is none, arranges to be called
    /// again when one may have come.
    pub fn receive(&mut self, id: ConnId) -> Result<Option<Message>> {
        self.resume_sweep();
        let is_read =
            |conn: &&mut Conn| !conn.is_unconfirmed && !matches!(conn.owner, Owner::Lane(_));
        let conn = self.conns.get_mut(&id).map(Box::as_mut).filter(is_read);
        let Some(Conn { channel, owner, .. }) = conn else { return Ok(None) };
        let writing = channel.flush().err();
        let received =
            if writing == Some(Stall::Backlog) { Err(Stall::Socket) } else { channel.receive()? };
        let is_timed = !channel.local && !matches!(owner, Owner::Control(_));
        let timeout = self.network.settings.handshake_timeout.0.filter(|_| is_timed);
        match received {
            Ok(_) => self.set_deadline(id, timeout),
            Err(reading) => self.wait(id, writing, Some(reading)),
        }
        Ok(received.ok())
    }

    /// Watches the socket for events, or sets a retry timer if no event would report the end of the
    /// stall.
    pub fn wait(&mut self, id: ConnId, writing: Option<Stall>, reading: Option<Stall>) {
        let Some(socket) = self.socket(id) else { return };
        let interest = if writing.is_some() { Interest::ReadWrite } else { Interest::Read };
        let has_events = [writing, reading].iter().flatten().all(|&stall| stall == Stall::Socket);
        if has_events && self.events.watch(&*socket, interest, id).is_ok() {
            return;
        }
        self.events.forget(&*socket);
        self.set_timer_once(RETRY_INTERVAL, Timer::Retry(id));
    }

    pub fn warn_of_files(&mut self) {
        self.warn("the open-file limit is reached (raise it with ulimit -n)");
    }

    pub fn warn_of_backlog(&mut self) {
        self.warn(
            "a peer on this host accepts none, and its queue is full (see net.core.somaxconn)",
        );
    }

    fn warn(&mut self, why: &'static str) {
        if self.warned.insert(why) {
            ucs::warn!("new connections are waiting: {why}");
        }
    }

    fn data_connection(&mut self, id: ConnId) -> Option<&mut Conn> {
        self.get(id).ok().filter(|conn| matches!(conn.owner, Owner::Lane(_)))
    }

    /// Watches a data connection for a failure, and for room if its lane has a backlog. The lane
    /// handles the end of the stream, because only it knows whether a goodbye came before.
    pub fn watch_data_connection(&mut self, id: ConnId, has_backlog: bool) {
        self.resume_sweep();
        let Some(conn) = self.data_connection(id) else { return };
        conn.has_backlog = has_backlog;
        let Some(socket) = self.socket(id) else { return };
        let interest = if has_backlog { Interest::Write } else { Interest::Failure };
        if let Err(error) = self.events.watch(&*socket, interest, id) {
            ucs::warn!("{error}; the death of a peer may go unnoticed");
        }
    }

    /// Stops watching a data connection for `UNWATCHED_TIME`, while its worker reads the socket.
    pub fn unwatch_data_connection(&mut self, id: ConnId, key: PairKey) {
        let Some(conn) = self.data_connection(id).filter(|conn| !conn.has_backlog) else { return };
        let until = Instant::now() + UNWATCHED_TIME;
        if let Some(old) = conn.unwatched_until.replace(until) {
            self.timers.remove(&(old, Timer::Rewatch(key)));
        }
        self.timers.insert((until, Timer::Rewatch(key)));
        self.socket(id).into_iter().for_each(|socket| self.events.forget(&*socket));
    }

    pub fn why_ended(&self, id: ConnId) -> Error {
        match self.socket(id).and_then(|socket| socket.take_error().ok()?) {
            Some(cause) => Error::os("use the connection", cause),
            None => Error::new(Status::ConnectionReset, "the connection ended"),
        }
    }

    pub fn set_timer(&mut self, after: Duration, timer: Timer) {
        self.timers.insert((Instant::now() + after, timer));
    }

    fn set_timer_once(&mut self, after: Duration, timer: Timer) {
        if self.set_once.insert(timer) {
            self.set_timer(after, timer);
        }
    }

    pub fn retry_soon(&mut self, timer: Timer) {
        self.set_timer(RETRY_INTERVAL, timer);
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|&(due, _)| due)
    }

    pub fn take_due_timer(&mut self, now: Instant) -> Option<Timer> {
        self.timers.first().filter(|(due, _)| *due <= now)?;
        let (_, timer) = self.timers.pop_first()?;
        self.set_once.remove(&timer);
        Some(timer)
    }
}

impl Wire for Conns {
    fn send(&mut self, conn: ConnId, message: &Message) {
        self.send(conn, message);
    }

    fn close(&mut self, conn: ConnId) {
        self.close(conn);
    }
}

fn silence(time: Duration) -> Error {
    let why = format!("its host has not answered for {time:.1?} (see UCX_KEEPALIVE_INTERVAL)");
    Error::new(Status::EndpointTimeout, why)
}

/// A quarter of the open-file limit, but at least 8.
pub(super) fn quarter_of_files() -> usize {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(limit, _)| limit);
    (limit / 4).max(8) as usize
}
