//! A session: one connection between two workers, which may outlive several control connections.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use socket2::Socket;
use ucs::Error;
use ucs::sync::lock;

use super::message::Piece;
use super::pair::Route;
use super::service::{Inbox, PairKey};
use super::{Command, MAX_REMAINDER, Mailbox, Network, Notice, Registration};
use crate::memory::Arena;
use crate::tcp::Takeover;
use crate::transports::{TRANSPORTS, TransportSet};
use crate::{Address, PeerId, Reach};

/// The id of a session.
pub(crate) type SessionId = u64;

/// The worker's handle on a session.
#[derive(Clone)]
pub(crate) struct Session(pub(super) Arc<Record>);

pub(crate) struct Record {
    /// The session's id in this worker, which no other session of the worker has.
    pub id: SessionId,
    /// The random id that both sides know. It cannot serve as a key in this worker: a peer chooses
    /// it, and both ends of a worker's connection to itself have the same one.
    pub agreed: SessionId,
    pub peer: PeerId,
    pub address: Address,
    /// The transports that have a lane, and (in `failures`) those that failed to open one on this
    /// side.
    pub(super) lanes: TransportSet,
    #[expect(clippy::box_collection, reason = "most sessions have none, and pay one word")]
    pub(super) failures: Option<Box<Vec<(u8, Error)>>>,
    pub(super) home: Arc<Home>,
}

/// What the sessions of a worker have in common.
pub(crate) struct Home {
    worker: PeerId,
    transports: TransportSet,
    pub(super) mailbox: Arc<Mailbox>,
    inbox: Arc<Inbox>,
    /// For each departing peer, the bytes that it could not send on its control connection.
    remainders: Mutex<HashMap<PeerId, Remainder>>,
}

#[derive(Default)]
struct Remainder {
    /// The session's id that both sides know.
    session: SessionId,
    bytes: Vec<u8>,
    is_whole: bool,
}

impl Home {
    pub(super) fn drop_remainder(&self, peer: PeerId, agreed: SessionId) {
        let mut remainders = lock(&self.remainders);
        if remainders.get(&peer).is_some_and(|remainder| remainder.session == agreed) {
            remainders.remove(&peer);
        }
    }
}

impl Registration {
    pub(super) fn home(&self, inbox: &Arc<Inbox>) -> Arc<Home> {
        let new = || {
            let (mailbox, inbox) = (self.mailbox.clone(), inbox.clone());
            let remainders = Mutex::default();
            Arc::new(Home {
                worker: self.id,
                transports: self.transports,
                mailbox,
                inbox,
                remainders,
            })
        };
        self.home.get_or_init(new).clone()
    }
}

impl Deref for Session {
    type Target = Record;

    #[inline(always)]
    fn deref(&self) -> &Record {
        &self.0
    }
}

impl Session {
    /// Asks the worker to end the session, after it has returned from the interface that found the
    /// error.
    pub fn end(&self, error: Error) {
        self.home.mailbox.post(Notice::Down(self.peer, self.id, error));
    }

    /// Has the service thread close the control connection.
    pub fn release(&self) {
        self.home.inbox.send(Command::Release(self.key(), self.agreed));
    }

    /// Asks the service thread to watch the control connection and to write the lane's backlog,
    /// since the worker may not progress again.
    pub fn hand_over(&self) {
        self.home.inbox.send(Command::Push(self.key()));
    }

    /// Has the service thread stop watching the control connection for a moment, since the worker
    /// is reading it. A socket that nobody waits on spares the kernel a callback for each packet.
    pub fn borrow_link(&self) {
        self.home.inbox.send(Command::Borrow(self.key()));
    }

    /// Asks the service thread to send a service request with this subject to the peer's handshake
    /// hooks.
    pub fn request_service(&self, subject: u64) {
        self.home.inbox.send(Command::ServiceRequest(self.key(), self.address.clone(), subject));
    }

    /// Asks the service thread to fail the messages over to TCP. `is_news` is false if the cause
    /// has been logged already.
    pub fn fail_over(&self, cause: Error, is_news: bool) {
        self.home.inbox.send(Command::FailOver((self.key(), self.id), cause, is_news));
    }

    /// Asks the service thread to find out whether a peer is alive that has no control connection
    /// and has not answered for `silence`.
    pub fn doubt(&self, silence: Duration) {
        self.home.inbox.send(Command::Doubt((self.key(), self.id), silence));
    }

    /// Cancels [`doubt`](Self::doubt), because the peer has answered.
    pub fn trust(&self) {
        self.home.inbox.send(Command::Trust((self.key(), self.id)));
    }

    /// Appends a piece to the peer's remainder. Returns false if the piece does not follow the last
    /// one, or if there is no room for it.
    pub(super) fn add_to_remainder(&self, piece: &Piece) -> bool {
        let mut remainders = lock(&self.home.remainders);
        let remainder = remainders.entry(self.peer).or_default();
        if piece.offset == 0 {
            *remainder = Remainder { session: self.agreed, ..Remainder::default() };
        }
        let Remainder { session, bytes, is_whole } = remainder;
        let fits = (*session, bytes.len() as u64) == (self.agreed, piece.offset)
            && bytes.len() + piece.bytes.len() <= MAX_REMAINDER
            && bytes.try_reserve(piece.bytes.len()).is_ok();
        if fits {
            bytes.extend(&piece.bytes);
            *is_whole = piece.is_last;
        }
        fits
    }

    /// Whether the peer is departing, and all of its remainder (its lane's last bytes) has arrived
    /// by a service request.
    pub fn has_remainder(&self) -> bool {
        let remainders = lock(&self.home.remainders);
        remainders.get(&self.peer).is_some_and(|it| it.session == self.agreed && it.is_whole)
    }

    /// Takes the peer's remainder, if it is whole. Its bytes start like those of a new control
    /// connection.
    pub fn take_remainder(&self) -> Option<Vec<u8>> {
        let mut remainders = lock(&self.home.remainders);
        remainders.get(&self.peer).filter(|it| it.session == self.agreed && it.is_whole)?;
        remainders.remove(&self.peer).map(|remainder| remainder.bytes)
    }

    /// The routes on which a broken control connection is replaced.
    pub(super) fn routes(&self, network: &Network) -> Vec<Route> {
        network.routes(self.home.transports.with_reach(Reach::Network), &self.address)
    }

    /// Every transport, with why the session has no lane on it.
    pub fn explain(&self) -> Vec<(&'static str, Option<String>)> {
        let explain = |number, reach| {
            let failure =
                self.failures.iter().flat_map(|all| &**all).find(|failure| failure.0 == number);
            Some(
                match reach {
                    _ if self.lanes.contains(number) => return None,
                    _ if !self.home.transports.contains(number) => {
                        "the settings leave it out, or it did not open"
                    }
                    Reach::Worker => "it reaches only the worker itself",
                    _ if !self.address.transports().contains(number) => {
                        "the peer does not offer it"
                    }
                    _ if failure.is_some() => return failure.map(|(_, error)| error.to_string()),
                    _ if self.lanes.reaches(Reach::Worker) => "the peer is the worker itself",
                    Reach::Network if self.lanes.reaches(Reach::Host) => "the peer is on this host",
                    Reach::Network if self.lanes.adapters() != TransportSet(0) => {
                        match TRANSPORTS[usize::from(number)].needs_adapter {
                            true => "another RDMA transport serves (see UCX_DC_MLX5_MIN_EPS)",
                            false => "RDMA is faster",
                        }
                    }
                    Reach::Host if !self.lanes.reaches(Reach::Host) => {
                        "the peer is on another host, or in another network namespace"
                    }
                    _ => "it could not be opened between the two processes",
                }
                .into(),
            )
        };
        (0..).zip(TRANSPORTS).map(|(number, t)| (t.name, explain(number, t.reach))).collect()
    }

    pub fn arena(&self) -> Arc<Arena> {
        self.home.inbox.arena.clone()
    }

    pub(super) fn key(&self) -> PairKey {
        PairKey { worker: self.home.worker, peer: self.peer }
    }
}

/// The service thread's handle on the sending side of a lane that runs over its control connection.
pub(crate) trait Repair: Send {
    /// Goes on over a new control connection, starting with what the peer has not acknowledged.
    fn resume(&mut self, socket: Arc<Socket>) -> ucs::Result<()>;

    /// Writes what is waiting, and returns whether some is left.
    fn push(&mut self) -> bool;

    /// Tells the peer that this side is departing, and pushes on the delivery of what was sent. It
    /// is called again for as long as the delivery is not complete. It never waits for the worker.
    /// `session` is the id that both sides know.
    fn leave(&mut self, session: SessionId) -> Delivery;

    /// Whether the peer announced its own departure before the control connection ended. Behind
    /// address translation, nothing else shows that it will take no more.
    fn has_peer_left(&mut self, session: SessionId) -> bool;

    /// The bytes that would be sent on a new control connection. `None` if they exceed `limit`, or
    /// if the lane has no such bytes.
    fn remainder(&mut self, limit: usize) -> Option<Vec<u8>>;

    /// The lane as a backup lane, whose control connection the service thread reads. `None` if it
    /// is not one.
    fn backup_lane(&mut self) -> Option<&mut dyn StandingBy> {
        None
    }
}

/// How far the messages of a departing lane have been delivered.
pub(crate) enum Delivery {
    /// Some messages have not reached the peer's host. The number grows as they arrive.
    At(u64),
    /// All messages have reached the peer's host, but the goodbye after them has not.
    GoodbyeLeft,
    Complete,
}

/// A backup lane: it waits on the control connection until an RDMA lane fails.
pub(crate) trait StandingBy {
    /// Called when the session has been agreed. `is_near` says whether the peer may be on this
    /// host.
    fn begin(&mut self, session: &Session, is_near: bool);

    /// Takes over this side's messages. A `cause` is given if it has not been logged yet.
    fn fail_over(&mut self, cause: Option<Error>) -> ucs::Result<()>;

    fn has_failed_over(&self) -> bool;

    /// Reads the control connection. After any result but `Heard::Nothing`, the backup lane no
    /// longer reads that connection.
    fn listen(&mut self) -> Heard;
}

pub(crate) enum Heard {
    Nothing,
    /// Neither side needs the control connection for now.
    Park,
    /// Both sides have failed over, and their messages go on over the control connection.
    Takeover(Box<Takeover>),
    Broken(Error),
    /// The session is over.
    End(Error),
}
