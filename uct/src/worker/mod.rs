//! The worker: one thread's interfaces, its connections, and the loop that serves them.

mod handler;
mod wait_set;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::packed::PackedMap;
use ucs::time::{self, Ticks};
use ucs::{Error, Result, Status};

pub use self::handler::{Connection, Handler};
use self::wait_set::WaitSet;
use crate::api::{self, Address, Interface, PeerId, Reach, Rest, Secret, SessionId};
use crate::cm::{
    AsyncProgress, Command, ConnectionRequest, Established, HandshakeHooks, Listener, Mailbox,
    Notice, Registration, Session, SessionFlag, Waiter,
};
use crate::registry::{self, Interfaces, Lane};
use crate::shared::Shared;

const PROGRESS_CALLS_PER_CLOCK_READING: u32 = 256;
const TICK_NANOS: u64 = 10_000_000;
const BRIEF_REST: Duration = Duration::from_millis(1);
/// How long the report of a peer's departure waits for the last messages on its lanes.
const LATENESS: Duration = Duration::from_millis(200);

fn name_listener(error: Error, listener: Option<SocketAddr>) -> Error {
    let Some(listener) = listener else { return error };
    let remedy = match error.status() {
        Status::Unreachable | Status::EndpointTimeout => {
            "; check that a server listens there, and that no firewall is in the way"
        }
        _ => "",
    };
    let why = format!("no connection to the server at {listener}: {error}{remedy}");
    Error::new(error.status(), why)
}

/// How to make a worker.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("WorkerOptions {{ wakeup: {wakeup}, silence_limit: {silence_limit:?}, .. }}")]
#[non_exhaustive]
pub struct WorkerOptions {
    /// The worker may sleep. Its shared-memory peers then pay a fence for each message.
    pub wakeup: bool,
    /// For how long a peer whose host does not answer is dialed, if that is longer than the
    /// keepalive time. The connection goes on afterwards with nothing lost or repeated.
    /// [`Handler::silent`] is called when the keepalive time is over. The two sides of a connection
    /// may differ in this.
    pub silence_limit: Option<Duration>,
    /// What to grant each new peer.
    #[doc(hidden)]
    pub hooks: Option<Arc<dyn HandshakeHooks>>,
    /// What progresses the worker while its user is away.
    #[doc(hidden)]
    pub async_progress: Option<Arc<dyn AsyncProgress>>,
}

/// Wakes a sleeping worker from any thread.
#[derive(Clone, derive_more::Debug)]
#[debug("Waker {{ .. }}")]
pub struct Waker(Arc<Mailbox>);

impl Waker {
    /// Makes the worker's descriptor readable, or its next [`Worker::arm`] fail.
    pub fn wake(&self) {
        self.0.wake();
    }
}

/// An interface for each open transport, and the connections over them.
#[derive(derive_more::Debug)]
#[debug("{:?}", self.id())]
pub struct Worker {
    interfaces: Interfaces,
    mailbox: Arc<Mailbox>,
    calls_until_clock_reading: u32,
    calls_per_clock_reading: u32,
    last_reading: Ticks,
    /// The notices that wait for a lane to drain, each with the time when it came.
    held_notices: VecDeque<(Instant, Notice)>,
    last_tick: Ticks,
    sessions: PackedMap<PeerId, Session>,
    /// The connected peers that the handler has been told are silent. They may have come back
    /// since.
    reported_silent: BTreeSet<PeerId>,
    /// The listener of each call that has no answer yet.
    calls: BTreeMap<u64, SocketAddr>,
    registration: Arc<Registration>,
    address: Option<Address>,
    wait_set: Option<WaitSet>,
    context: Shared,
}

impl Worker {
    pub(crate) fn new(context: Shared, options: WorkerOptions) -> Result<Self> {
        let (interfaces, transports, connectors) =
            context.transports.open_interfaces(options.wakeup)?;
        let mailbox = Arc::new(Mailbox::new(options.wakeup)?);
        let wait_set =
            mailbox.descriptor().map(|mail| WaitSet::new(mail, &interfaces)).transpose()?;
        let registration = Arc::new(Registration {
            id: PeerId(api::random()?).worker(),
            secret: Secret(api::random_bytes()?),
            transports,
            carries_messages: interfaces.carry_messages(),
            connectors,
            hooks: options.hooks,
            async_progress: options.async_progress,
            silence_limit: options.silence_limit,
            mailbox: mailbox.clone(),
            handle: Default::default(),
        });
        Ok(Self {
            interfaces,
            mailbox,
            calls_until_clock_reading: 1,
            calls_per_clock_reading: 1,
            last_reading: Ticks::now(),
            held_notices: VecDeque::new(),
            last_tick: Ticks::now(),
            sessions: PackedMap::default(),
            reported_silent: BTreeSet::new(),
            calls: BTreeMap::new(),
            registration,
            address: None,
            wait_set,
            context,
        })
    }

    /// The worker's name, as its peers know it.
    pub fn id(&self) -> PeerId {
        self.registration.id
    }

    /// The worker's address. From the first call on, peers can connect, whether or not the worker
    /// progresses.
    pub fn address(&mut self) -> Result<Address> {
        self.context.origin.check()?;
        if let Some(address) = &self.address {
            return Ok(address.clone());
        }
        let address = self.context.service.register(&self.registration)?;
        Ok(self.address.insert(address).clone())
    }

    /// Starts to connect, unless the two are connected. It never waits: the outcome goes to the
    /// handler.
    pub fn connect(&mut self, peer: &Address) -> Result<()> {
        self.address()?;
        if self.sessions.contains_key(&peer.id()) && !self.reported_silent.remove(&peer.id()) {
            return Ok(());
        }
        if peer.id() == self.id() && self.interfaces.has_loopback() {
            self.mailbox.post(Notice::Loopback);
        } else {
            self.command(Command::Connect { worker: self.id(), peer: peer.clone() });
        }
        Ok(())
    }

    /// Checks, without any traffic, that a transport is open on both sides that may reach the peer.
    /// Returns the reach of the nearest.
    #[doc(hidden)]
    pub fn can_reach(&self, peer: &Address) -> Result<Reach> {
        if peer.id() == self.id() && self.interfaces.has_loopback() {
            return Ok(Reach::Worker);
        }
        self.context.service.network().check_reach(self.registration.transports, peer)
    }

    /// Every transport, with why a connected peer has no lane on it; `None` if it has one.
    #[doc(hidden)]
    pub fn passed_over(&self, peer: PeerId) -> Vec<(&'static str, Option<String>)> {
        let explain = |session| registry::explain(session, self.registration.transports);
        self.sessions.get(&peer).map(explain).unwrap_or_default()
    }

    /// Ends a connection in good order. Messages that were not flushed may be lost, and the handler
    /// is told nothing more about the connection.
    pub fn disconnect(&mut self, peer: PeerId) {
        if let Some(session) = self.sessions.remove(&peer) {
            self.reported_silent.remove(&peer);
            session.set(SessionFlag::Closed, true);
            self.interfaces.close(session.id);
            session.release();
        }
    }

    /// Asks the [`HandshakeHooks`] of a connected peer to cancel the disconnect that `subject`
    /// names. The peer's worker need not progress. If the hooks grant the request, the handler is
    /// told. The request replaces an earlier service request to that peer.
    #[doc(hidden)]
    pub fn request_cancel_disconnect(&mut self, peer: PeerId, subject: u64) {
        if let Some(session) = self.sessions.get(&peer) {
            session.command(|key| Command::ServiceRequest(key, session.address.clone(), subject));
        }
    }

    /// Accepts clients at a socket address, until the listener is dropped.
    pub fn listen(&mut self, at: SocketAddr) -> Result<Listener> {
        self.address()?;
        self.context.service.listen(self.id(), at)
    }

    /// Asks the listener at a socket address for a connection. The answer goes to the handler, with
    /// the number that this returns; the listener sees that number and `client_id`. The call comes
    /// `from` a local address, or from one that the system picks.
    pub fn call(
        &mut self,
        listener: SocketAddr,
        from: Option<SocketAddr>,
        client_id: u64,
    ) -> Result<u64> {
        self.address()?;
        let call = api::random()?;
        self.calls.insert(call, listener);
        self.command(Command::Call { worker: self.id(), listener, from, call, client_id });
        Ok(call)
    }

    /// Gives a client of any worker's listener this worker's address. The client then connects.
    pub fn accept(&mut self, request: ConnectionRequest) -> Result<()> {
        self.address().map(|address| request.admit(address))
    }

    /// Delivers what has happened to `handler`, moves pending operations on, and returns the number
    /// of events. It never waits.
    #[inline(always)]
    pub fn progress<H: Handler>(&mut self, handler: &mut H) -> usize {
        let mut events = self.interfaces.progress(handler);
        self.calls_until_clock_reading -= 1;
        if self.calls_until_clock_reading == 0 || self.mailbox.has_mail() {
            events += self.do_rare_work(handler);
        }
        events
    }

    /// Whether the next progress has a connection event to report, such as a peer's death.
    #[doc(hidden)]
    #[inline]
    pub fn has_connection_event(&self) -> bool {
        self.mailbox.has_mail() || !self.held_notices.is_empty()
    }

    /// The descriptor that becomes readable at the first event after [`arm`](Self::arm). Only a
    /// worker made with [`WorkerOptions::wakeup`] has one.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.wait_set.as_ref().map(|wait_set| wait_set.events.as_fd())
    }

    /// A handle with which other threads end this worker's sleep.
    pub fn waker(&self) -> Waker {
        Waker(self.mailbox.clone())
    }

    /// Prepares to sleep on the descriptor, for at most `limit`. `lanes` is the least that
    /// [`Endpoint::arm`](crate::Endpoint::arm) gave for the lanes with refused or pending
    /// operations. Fails with [`Status::Busy`] if there is work to do: then progress, and try
    /// again.
    pub fn arm(&mut self, lanes: Rest, limit: Option<Duration>) -> Result<()> {
        self.context.origin.check()?;
        if self.wait_set.is_none() {
            let why = "cannot sleep: the worker was made without wake-up";
            return Err(Error::new(Status::Unsupported, why));
        }
        if lanes == Rest::No || self.mailbox.take_wakeup() || self.mailbox.has_mail() {
            return Err(Status::Busy.into());
        }
        let limit = match lanes.min(self.arm_interfaces()) {
            Rest::No => return Err(Status::Busy.into()),
            Rest::Briefly => Some(limit.map_or(BRIEF_REST, |limit| limit.min(BRIEF_REST))),
            Rest::Yes => limit,
        };
        self.wait_set.as_mut().map_or(Ok(()), |wait_set| wait_set.set_timer(limit))
    }

    /// Has the service thread run the worker's [`AsyncProgress`] at the next event, and returns how long
    /// that may rest. It takes no wake-up away from a user who sleeps on the worker's descriptor.
    #[doc(hidden)]
    pub fn arm_for_async_progress(&mut self, waiter: &Waiter<'_>) -> Rest {
        let rest = if self.mailbox.has_mail() { Rest::No } else { self.arm_interfaces() };
        let mut descriptors = self.interfaces.descriptors();
        match rest == Rest::No || descriptors.all(|descriptor| waiter.watch(descriptor).is_ok()) {
            true => rest,
            false => Rest::Briefly,
        }
    }

    /// Has the service thread run the worker's [`AsyncProgress`].
    #[doc(hidden)]
    pub fn request_async_progress(&self) {
        self.command(Command::AsyncProgress(self.id()));
    }

    fn command(&self, command: Command) {
        self.context.service.command(command);
    }

    #[cold]
    #[inline(never)]
    fn do_rare_work<H: Handler>(&mut self, handler: &mut H) -> usize {
        // A program that progresses slowly has the clock read after fewer calls.
        let is_slow = self.last_reading.has_aged(time::roughly(TICK_NANOS));
        let more = PROGRESS_CALLS_PER_CLOCK_READING.min(2 * self.calls_per_clock_reading);
        self.calls_per_clock_reading = if is_slow { 1 } else { more };
        (self.calls_until_clock_reading, self.last_reading) =
            (self.calls_per_clock_reading, Ticks::now());
        handler.poll_timers();
        if self.last_tick.has_aged(time::roughly(TICK_NANOS)) {
            self.last_tick = Ticks::now();
            self.interfaces.tick();
            handler.tick();
        }
        let mut events = 0;
        while let Some(notice) = self.next_notice(handler) {
            events += 1;
            match notice {
                Notice::Loopback => self.connect_to_self(handler),
                Notice::Up(established) => self.adopt(*established, handler),
                Notice::Reconnected(session, socket) => {
                    self.interfaces.reconnect(session, socket, handler)
                }
                Notice::FailedOver(session, lane) => {
                    if let Some((token, to)) = self.interfaces.fail_over(&session, lane, handler) {
                        handler.failed_over(token, to);
                    }
                }
                Notice::Down(peer, session, error) => self.end(peer, session, error, handler),
                Notice::Unreachable(peer, _) if self.sessions.contains_key(&peer) => {}
                Notice::Unreachable(peer, error) => handler.disconnected(peer, Err(error)),
                Notice::Silent(peer, session, why) => {
                    if self.sessions.get(&peer).map(|session| session.id) == session {
                        self.reported_silent.extend(session.and(Some(peer)));
                        handler.silent(peer, why);
                    }
                }
                Notice::Granted(peer, subject) => handler.disconnect_canceled(peer, subject),
                Notice::Requested(request) => handler.requested(request),
                Notice::Answered(call, answer) => {
                    let listener = self.calls.remove(&call);
                    handler.answered(call, answer.map_err(|error| name_listener(error, listener)))
                }
            }
        }
        events
    }

    /// The next notice. That of a departure waits while its lanes drain, and only other departures pass it.
    fn next_notice<H: Handler>(&mut self, handler: &mut H) -> Option<Notice> {
        if self.held_notices.capacity() == 0 && !self.mailbox.has_mail() {
            return None;
        }
        let now = Instant::now();
        self.held_notices.extend(std::iter::from_fn(|| self.mailbox.take()).map(|it| (now, it)));
        for (index, (since, notice)) in self.held_notices.iter().enumerate() {
            match *notice {
                Notice::Down(_, id, _)
                    if now - *since < LATENESS && self.interfaces.is_draining(id, handler) => {}
                Notice::Down(..) => return self.held_notices.remove(index).map(|held| held.1),
                _ if index == 0 => return self.held_notices.pop_front().map(|held| held.1),
                _ => break,
            }
        }
        if self.held_notices.is_empty() {
            self.held_notices = VecDeque::new();
        } else {
            self.calls_until_clock_reading = 1;
        }
        None
    }

    fn arm_interfaces(&mut self) -> Rest {
        match self.held_notices.front() {
            Some((since, _)) if since.elapsed() > LATENESS => Rest::No,
            Some(_) => self.interfaces.arm().min(Rest::Briefly),
            None => self.interfaces.arm(),
        }
    }

    fn connect_to_self<H: Handler>(&mut self, handler: &mut H) {
        let Some(address) = self.address.clone() else { return };
        if self.sessions.contains_key(&self.id()) {
            return;
        }
        let Some(session) = self.context.service.local_session(&self.registration, address) else {
            return;
        };
        let lanes = self.interfaces.adopt_loopback(&session).into_iter().collect();
        let credit = self.registration.hooks.as_ref().map_or(0, |hooks| hooks.grant());
        self.announce(session, lanes, (credit, credit), handler);
    }

    fn adopt<H: Handler>(&mut self, established: Established, handler: &mut H) {
        let Established { session, lanes, granted, received } = established;
        session.set(SessionFlag::Adopted, true);
        let lanes = lanes.into_iter().map(|lane| self.interfaces.adopt(lane, &session)).collect();
        self.announce(session, lanes, (granted.keep(), received), handler);
    }

    fn announce<H: Handler>(
        &mut self,
        session: Session,
        lanes: Result<Vec<Lane>>,
        (granted, received): (u64, u64),
        handler: &mut H,
    ) {
        let (peer, id, address) = (session.peer, session.id, session.address.clone());
        let is_dialer = session.is(SessionFlag::Dialed);
        self.sessions.insert(peer, session);
        match lanes {
            Ok(lanes) => {
                let connection = Connection { peer, address, lanes, granted, received, is_dialer };
                let token = handler.connected(connection);
                self.interfaces.start(id, api::Position { token, delivered: 0 });
            }
            Err(error) => {
                if let Some(hooks) = &self.registration.hooks {
                    hooks.revoke(granted);
                }
                self.disconnect(peer);
                handler.disconnected(peer, Err(error));
            }
        }
    }

    fn end<H: Handler>(&mut self, peer: PeerId, id: SessionId, error: Error, handler: &mut H) {
        if let Some(session) = self.sessions.get(&peer).filter(|session| session.id == id) {
            let goodbye =
                self.interfaces.drain(id, handler) || session.is(SessionFlag::UnusedByPeer);
            self.disconnect(peer);
            handler.disconnected(peer, if goodbye { Ok(()) } else { Err(error) });
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.context.origin.is_inherited() {
            // The connections are the parent's.
            std::mem::forget(std::mem::take(&mut self.held_notices));
            return std::mem::forget(std::mem::take(&mut self.interfaces));
        }
        self.context.service.leave(self.registration.id, self.interfaces.linger());
        for session in self.sessions.values() {
            session.set(SessionFlag::Closed, true);
            self.interfaces.close(session.id);
        }
        if self.address.is_some() {
            self.command(Command::Deregister(self.id()));
        }
        self.mailbox.close();
    }
}
