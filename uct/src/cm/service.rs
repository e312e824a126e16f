//! The service thread as workers see it: how it is started and stopped, and what it can be asked.
//!
//! There is one for each context, started when the first address is needed. It has every signal
//! blocked, runs no code of the user's, and sleeps unless a control connection needs it.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use socket2::Socket;
use ucs::event::Signal;
use ucs::fork::Origin;
use ucs::os::spawn_without_signals;
use ucs::sync::lock;
use ucs::{Error, Result};

use super::directory::Name;
use super::exit::{self, Heartbeat};
use super::reactor::Reactor;
use super::session::{Home, Record};
use super::{ConnId, Listener, Mailbox, Network, Place, Session, SessionId, random, sockets};
use crate::address::Secret;
use crate::contract::Port;
use crate::memory::Arena;
use crate::transports::TransportSet;
use crate::{Address, HandshakeHooks, PeerId, Reach, fallback};

/// A worker as the service thread knows it.
pub(crate) struct Registration {
    pub id: PeerId,
    pub secret: Secret,
    pub transports: TransportSet,
    /// The worker has a transport for messages to other workers, so a connection without such a
    /// lane is of no use.
    pub carries_messages: bool,
    /// The transports' ports, each with its transport's number.
    pub ports: Vec<(u8, Arc<dyn Port>)>,
    pub hooks: Option<Arc<dyn HandshakeHooks>>,
    pub silence_limit: Option<Duration>,
    pub mailbox: Arc<Mailbox>,
    pub home: OnceLock<Arc<Home>>,
}

/// A device whose events the service thread reads.
pub(crate) trait Watched: Send + Sync {
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Deals with what has made the descriptor readable. Returns whether to go on watching.
    fn attend(&self) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PairKey {
    pub worker: PeerId,
    pub peer: PeerId,
}

pub(crate) enum Command {
    Register(Arc<Registration>, Address),
    Deregister(PeerId),
    Connect {
        worker: PeerId,
        peer: Address,
    },
    Release(PairKey, SessionId),
    Push(PairKey),
    Borrow(PairKey),
    ServiceRequest(PairKey, Address, u64),
    /// `FailOver`, `Doubt` and `Trust` name the session by the worker's id for it.
    FailOver((PairKey, SessionId), Error, bool),
    Doubt((PairKey, SessionId), Duration),
    Trust((PairKey, SessionId)),
    /// Accepts connections on a socket: the clients of the named worker, or with `None`, peers that
    /// have a worker address.
    Listen(ConnId, Arc<Socket>, Option<PeerId>),
    Close(ConnId),
    Call {
        worker: PeerId,
        listener: SocketAddr,
        from: Option<SocketAddr>,
        call: u64,
        client_id: u64,
    },
    Admit {
        conn: ConnId,
        client: PeerId,
        server: Address,
    },
    Reject(ConnId),
    /// The sockets of these pairs, or of all pairs if `None`, are about to be closed.
    Leave(Option<Vec<PairKey>>, Heartbeat),
    Stop,
}

/// What workers share with the running thread.
pub(crate) struct Inbox {
    commands: Mutex<Vec<Command>>,
    pub(super) signal: Signal,
    pub(super) arena: Arc<Arena>,
    last_id: AtomicU64,
    has_stopped: AtomicBool,
    pub(super) origin: Origin,
}

impl Inbox {
    pub(super) fn send(&self, command: Command) {
        if self.origin.is_inherited() {
            // The thread is not in this process, and may have held the lock at the fork.
            return std::mem::forget(command);
        }
        lock(&self.commands).push(command);
        self.signal.raise();
    }

    /// Swaps the queued commands for an empty list, whose capacity spares the next sender an
    /// allocation.
    pub(super) fn take(&self, empty: &mut Vec<Command>) {
        self.signal.clear();
        empty.shrink_to(super::USUAL_BURST);
        std::mem::swap(&mut *lock(&self.commands), empty);
    }

    /// Whether the thread was told to stop. A listener keeps the inbox for longer than that.
    pub(super) fn has_stopped(&self) -> bool {
        self.has_stopped.load(Ordering::Relaxed)
    }

    pub(super) fn new_id(&self) -> ConnId {
        self.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }
}

struct Running {
    inbox: Arc<Inbox>,
    place: Place,
    thread: JoinHandle<()>,
    /// The socket's name in the shared directory.
    _name: Option<Name>,
}

pub(crate) struct Service {
    network: Arc<Network>,
    transports: TransportSet,
    arena: Arc<Arena>,
    watched: Vec<Arc<dyn Watched>>,
    running: OnceLock<Running>,
    starting: Mutex<()>,
}

impl Service {
    pub fn new(
        network: Network,
        transports: TransportSet,
        arena: Arc<Arena>,
        watched: Vec<Arc<dyn Watched>>,
    ) -> Self {
        let (running, starting) = Default::default();
        Self { network: Arc::new(network), transports, arena, watched, running, starting }
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    /// Makes a worker reachable, and returns its address.
    pub fn register(&self, worker: &Arc<Registration>) -> Result<Address> {
        let running = self.running()?;
        let address = Address::new(worker.id, worker.secret, worker.transports, &running.place);
        running.inbox.send(Command::Register(worker.clone(), address.clone()));
        Ok(address)
    }

    /// Sends a command to the service thread. Only a registered worker sends any, so the thread is
    /// running.
    pub fn command(&self, command: Command) {
        if let Some(running) = self.running.get() {
            running.inbox.send(command);
        }
    }

    /// Waits until the hosts of these peers have all that a worker has sent them.
    pub fn leave(&self, worker: PeerId, peers: Vec<PeerId>) {
        if let Some(running) = self.running.get().filter(|_| !peers.is_empty()) {
            let pairs = peers.into_iter().map(|peer| PairKey { worker, peer }).collect();
            exit::leave(std::slice::from_ref(&running.inbox), Some(pairs));
        }
    }

    pub fn listen(&self, worker: PeerId, at: SocketAddr) -> Result<Listener> {
        let inbox = self.running()?.inbox.clone();
        let socket = sockets::listen(at, &self.network)
            .map_err(|cause| Error::os(format_args!("listen at {at}"), cause))?;
        let address =
            socket.local_addr().ok().and_then(|address| address.as_socket()).unwrap_or(at);
        let id = inbox.new_id();
        inbox.send(Command::Listen(id, socket.clone(), Some(worker)));
        Ok(Listener { id, socket, address, inbox })
    }

    /// A session of a worker with itself, which has no control connection.
    pub fn local_session(&self, worker: &Registration, address: Address) -> Option<Session> {
        Some(Session(Arc::new(Record {
            id: 0,
            agreed: 0,
            peer: worker.id,
            address,
            lanes: worker.transports.with_reach(Reach::Worker),
            failures: None,
            home: worker.home(&self.running.get()?.inbox),
        })))
    }

    fn running(&self) -> Result<&Running> {
        let _only_starter = lock(&self.starting);
        match self.running.get() {
            Some(running) => Ok(running),
            None => self.start().map(|running| self.running.get_or_init(|| running)),
        }
    }

    fn start(&self) -> Result<Running> {
        let (commands, last_id, has_stopped, origin) = Default::default();
        let inbox = Arc::new(Inbox {
            commands,
            signal: Signal::new()?,
            arena: self.arena.clone(),
            last_id,
            has_stopped,
            origin,
        });
        let (place, _name) = self.listen_for_peers(&inbox)?;
        let reactor = Reactor::new(inbox.clone(), self.network.clone(), &self.watched)?;
        let thread = spawn_without_signals("rucx-service", "the service thread", || reactor.run())?;
        exit::enroll(&inbox);
        Ok(Running { inbox, place, thread, _name })
    }

    /// Opens the sockets that the transports need. One of them is enough to go on with.
    fn listen_for_peers(&self, inbox: &Inbox) -> Result<(Place, Option<Name>)> {
        let (mut context, mut port, mut name, mut failures) = (0, 0, None, Vec::new());
        let listen = |socket| inbox.send(Command::Listen(inbox.new_id(), socket, None));
        if self.transports.reaches(Reach::Host) {
            let id = random()?;
            match sockets::listen_locally(id).map(listen) {
                Ok(()) => context = id,
                Err(error) => failures.push(("shm", "with the peers that dial", error)),
            }
            match self.network.directory.as_ref().map(|directory| directory.listen(id)) {
                Some(Ok((socket, bound))) => {
                    listen(socket);
                    (context, name) = (id, Some(bound));
                }
                Some(Err(error)) => failures.push(("shm", "across network namespaces", error)),
                None => {}
            }
        }
        if self.transports.reaches(Reach::Network) {
            match sockets::listen_in_range(&self.network) {
                Ok((number, sockets)) => {
                    sockets.into_iter().for_each(listen);
                    port = number;
                }
                Err(error) => failures.push(("tcp", "with the peers that dial", error)),
            }
        }
        let is_fatal = |error| (context, port) == (0, 0) || fallback::passes(error);
        if let Some((_, _, error)) = failures.iter().rfind(|(_, _, error)| is_fatal(error)) {
            return Err(error.clone());
        }
        failures.iter().for_each(|(name, scope, error)| fallback::warn(name, scope, error));
        Ok((self.network.place(context, port), name))
    }
}

/// The child of a fork never drops the [context](crate::Context) that holds this.
impl Drop for Service {
    fn drop(&mut self) {
        let Some(running) = self.running.take() else { return };
        running.inbox.has_stopped.store(true, Ordering::Relaxed);
        running.inbox.send(Command::Stop);
        let _ = running.thread.join();
    }
}
