//! What workers ask of the service thread, the queue that carries it, and how a thread that drops a
//! worker, or exits, waits for the departure that it has asked for.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use ucs::event::Signal;
use ucs::fork::Origin;
use ucs::sync::lock;
use ucs::{Error, Result};

use super::ConnId;
use super::socket::Socket;
use crate::api::{Address, Arena, PeerId, SessionId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PairKey {
    pub worker: PeerId,
    pub peer: PeerId,
}

impl PairKey {
    /// This side's name, as the peer knows it.
    pub(super) fn name(self) -> PeerId {
        if self.peer == self.worker { PeerId(self.worker.0 | 1) } else { self.worker }
    }

    /// Whether this side makes the offers of the pair's handshakes.
    pub(super) fn decides(self) -> bool {
        self.name() < self.peer
    }
}

pub(crate) enum Command {
    Deregister(PeerId),
    Connect {
        worker: PeerId,
        peer: Address,
    },
    Release(PairKey, SessionId),
    AsyncProgress(PeerId),
    WakePeer(PairKey),
    /// Asks for up to that many rails. They are closed when the asking has stopped.
    WantRails(PairKey, usize),
    /// Watches the connection and writes the lane's backlog, since the worker may not progress
    /// again.
    Push(PairKey),
    /// Stops watching the connection for a moment, since the worker is reading it. A socket that
    /// nobody waits on spares the kernel a callback for each packet, which makes a round trip 5 %
    /// faster.
    Unwatch(PairKey),
    /// Watches the connection again at once, since the worker has found it broken.
    Watch(PairKey),
    /// Sends a service request with this subject to the peer's handshake hooks.
    ServiceRequest(PairKey, Address, u64),
    /// `FailOver`, `ProbePeer` and `CancelProbe` name the session by the worker's id for it.
    FailOver((PairKey, SessionId), u8, Error, bool),
    /// Finds out whether a peer is alive that has no connection and has not answered for so long.
    ProbePeer((PairKey, SessionId), Duration),
    /// Cancels `ProbePeer`, because the peer has answered.
    CancelProbe((PairKey, SessionId)),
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
    pub(super) fn new(arena: Arc<Arena>) -> Result<Self> {
        let (commands, last_id, has_stopped, origin) = Default::default();
        Ok(Self { commands, signal: Signal::new()?, arena, last_id, has_stopped, origin })
    }

    pub(super) fn stop(&self) {
        self.has_stopped.store(true, Ordering::Relaxed);
        self.send(Command::Stop);
    }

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

/// How long to wait for a peer whose host accepts no more data.
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);

/// The service threads beat while they wait for peers, and drop their clones when they are done.
///
/// This is not a channel, because waiting on one allocates a handle for the calling thread that is
/// never freed, which Valgrind reports in C programs.
#[derive(Clone)]
pub(crate) struct Heartbeat(Arc<DoneOnDrop>);

struct DoneOnDrop(Arc<Progress>);

#[derive(Default)]
struct Progress {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Silent,
    Working,
    Done,
}

impl Progress {
    fn set(&self, state: State) {
        *lock(&self.state) = state;
        self.changed.notify_one();
    }

    /// Waits until the departure is done, or has had no beat for [`TIMEOUT`].
    fn wait(&self) {
        let mut state = lock(&self.state);
        loop {
            let waited = self.changed.wait_timeout_while(state, TIMEOUT, |it| *it == State::Silent);
            (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
            if std::mem::take(&mut *state) != State::Working {
                return;
            }
        }
    }
}

impl Heartbeat {
    /// Gives `start` a heartbeat, and waits until all its clones are dropped. The wait has a
    /// timeout, because a service thread blocks if it needs a lock that the exiting thread holds.
    pub fn wait_for(start: impl FnOnce(&Self)) {
        let progress = Arc::<Progress>::default();
        start(&Self(Arc::new(DoneOnDrop(progress.clone()))));
        progress.wait();
    }

    pub fn beat(&self) {
        self.0.0.set(State::Working);
    }
}

impl Drop for DoneOnDrop {
    fn drop(&mut self) {
        self.0.set(State::Done);
    }
}
