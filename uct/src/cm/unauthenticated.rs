//! Control connections that belong to no pair yet: accepting them, checking what they claim, and
//! calls to listeners.
//!
//! An unauthenticated connection is told nothing, and what it may cost is limited: it gets one
//! short message and a deadline, and the number of such connections is bounded. A connection whose
//! [challenge](super::auth) is valid, or that is the client of a listener, needs a round trip for
//! its next message. It is counted separately, so that a storm of connections does not evict it
//! meanwhile.

use std::collections::{HashMap, VecDeque};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use socket2::Socket;
use ucs::event::Interest;
use ucs::{Error, Status};

use super::auth::{self, Block, Cipher, Opening, Proof};
use super::channel::Channel;
use super::message::{Hello, Message};
use super::reactor::{ControlConnection, ControlConnections, Owner, Reactor, Timer};
use super::service::PairKey;
use super::{
    ConnId, ConnectionRequest, Notice, USUAL_BURST, is_same_user, malformed, plain_address, sockets,
};
use crate::{Address, Admission, PeerId};

/// How long an accepted connection may stay silent. A peer sends as soon as it has connected, and
/// dials again if it was too slow.
const PATIENCE: Duration = Duration::from_secs(30);
/// Past this many unauthenticated connections, or a quarter of the open-file limit, the oldest is
/// dropped.
const MAX_UNAUTHENTICATED: usize = 512;
/// The most clients that may wait for the application's answer. More are rejected.
const MAX_KNOCKING: usize = 4096;
/// Few connections are accepted at a time, so that they are read before later ones evict them.
const ACCEPTS_PER_EVENT: usize = 8;

const NOT_HERE: &str = "that worker is not here";
const NO_LISTENER: &str = "nothing listens for clients here";

#[derive(Default)]
pub(super) struct Acceptors {
    /// The listening sockets. That of a `Listener` comes with the worker whose clients it accepts.
    sockets: HashMap<ConnId, (Arc<Socket>, Option<PeerId>)>,
    unauthenticated: VecDeque<ConnId>,
    /// The connections whose challenge was answered, each with the nonce of that challenge.
    challenged: Vec<(ConnId, Block)>,
    knocking: Vec<ConnId>,
    has_warned_of_versions: bool,
}

fn max_unauthenticated() -> usize {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(limit, _)| limit);
    (limit / 4).clamp(ACCEPTS_PER_EVENT as u64, MAX_UNAUTHENTICATED as u64) as usize
}

impl Reactor {
    pub(super) fn listen(&mut self, id: ConnId, socket: Arc<Socket>, worker: Option<PeerId>) {
        self.acceptors.sockets.insert(id, (socket, worker));
        self.resume_accepting(id);
    }

    pub(super) fn stop_listening(&mut self, id: ConnId) {
        if let Some((socket, _)) = self.acceptors.sockets.remove(&id) {
            self.conns.events.forget(&*socket);
        }
    }

    pub(super) fn resume_accepting(&mut self, id: ConnId) {
        let Some((socket, _)) = self.acceptors.sockets.get(&id) else { return };
        if self.conns.events.watch(&**socket, Interest::Read, id).is_err() {
            self.conns.retry_soon(Timer::Accept(id));
        }
    }

    pub(super) fn accept(&mut self, id: ConnId) {
        let Some((listener, _)) = self.acceptors.sockets.get(&id).cloned() else { return };
        for _ in 0..ACCEPTS_PER_EVENT {
            match sockets::accept(&listener) {
                Ok(channel) => self.add_unauthenticated(channel, id),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return,
                Err(cause) => {
                    if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
                        self.conns.warn_of_files();
                    }
                    // The connection stays queued, so the socket would be reported without end.
                    self.conns.events.forget(&*listener);
                    return self.conns.retry_soon(Timer::Accept(id));
                }
            }
        }
    }

    fn patience(&self) -> Option<Duration> {
        self.conns.network.settings.handshake_timeout.0.into_iter().chain([PATIENCE]).min()
    }

    fn add_unauthenticated(&mut self, channel: Channel, listener: ConnId) {
        let conn = self.conns.add(channel, Owner::Unauthenticated(listener));
        self.conns.set_deadline(conn, self.patience());
        self.conns.wait(conn, None, None);
        let is_unauthenticated = |conns: &ControlConnections, conn| {
            matches!(conns.owner(conn), Some(Owner::Unauthenticated(_)))
        };
        let unauthenticated = &mut self.acceptors.unauthenticated;
        unauthenticated.retain(|&conn| is_unauthenticated(&self.conns, conn));
        unauthenticated.push_back(conn);
        if unauthenticated.len() > max_unauthenticated()
            && let Some(oldest) = unauthenticated.pop_front()
        {
            // In a storm of connections, the oldest may be a real peer whose message has not been
            // read yet.
            self.read(oldest);
            if is_unauthenticated(&self.conns, oldest) {
                self.conns.close(oldest);
            }
        }
    }

    pub(super) fn handle_unauthenticated(&mut self, conn: ConnId, owner: Owner, message: Message) {
        match (owner, message) {
            (Owner::Unauthenticated(_), Message::Challenge(to, proof)) => {
                self.respond(conn, to, proof)
            }
            (Owner::Unauthenticated(listener), Message::KeyShare(key)) => {
                self.share_key(conn, listener, key)
            }
            (Owner::Challenged(worker), _) if !self.workers.contains_key(&worker) => {
                self.turn_away(conn, NOT_HERE)
            }
            (Owner::Challenged(worker), Message::Hello(hello)) => self.hello(conn, worker, hello),
            (Owner::Admitted(PairKey { worker, peer }), Message::Hello(hello))
                if hello.from == peer =>
            {
                self.hello(conn, worker, hello);
            }
            (Owner::Client(listener), Message::Knock { call, client_id, address }) => {
                self.knock(conn, listener, (call, client_id), address);
            }
            (Owner::Challenged(_), Message::FetchArena) => self.send_arena(conn),
            (Owner::Challenged(worker), Message::ServiceRequest(subject)) => {
                self.rule(conn, worker, subject)
            }
            (Owner::Challenged(worker), Message::Remainder(piece)) => {
                self.keep_remainder(conn, worker, piece)
            }
            // The `Knock` goes out now, and the server's application may take any time to answer
            // it.
            (Owner::Calling(..), Message::KeyShare(_)) => self.conns.set_deadline(conn, None),
            (Owner::Calling(worker, call), Message::Admit(server)) => {
                self.admitted(conn, worker, call, server)
            }
            (Owner::Calling(..), Message::Refuse(why)) => {
                self.lose(conn, Error::new(Status::Rejected, why))
            }
            _ => self.lose(conn, malformed()),
        }
    }

    pub(super) fn lose_unauthenticated(&mut self, conn: ConnId, owner: Owner, error: Error) {
        match owner {
            Owner::Calling(worker, call) => self.notify(worker, Notice::Answered(call, Err(error))),
            _ if error.status() == Status::Unsupported => {
                // An unauthenticated connection must not be able to fill the log.
                if std::mem::replace(&mut self.acceptors.has_warned_of_versions, true) {
                    ucs::debug!("a connection was dropped: {error}");
                } else {
                    ucs::warn!("a connection was dropped: {error}");
                }
                self.conns.send(conn, &Message::Refuse(error.to_string()));
            }
            _ => ucs::debug!("a connection was dropped: {error}"),
        }
        self.conns.close(conn);
    }

    pub(super) fn turn_away(&mut self, conn: ConnId, why: &str) {
        self.conns.send(conn, &Message::Refuse(why.into()));
        self.lose(conn, Error::new(Status::Rejected, why));
    }

    /// The local and the remote address of a TCP control connection.
    fn socket_addresses(&mut self, conn: ConnId) -> Option<(SocketAddr, SocketAddr)> {
        let socket = &self.conns.get(conn).ok()?.channel.socket;
        Some((plain_address(socket.local_addr())?, plain_address(socket.peer_addr())?))
    }

    fn notify(&self, worker: PeerId, notice: Notice) {
        if let Some((worker, _)) = self.workers.get(&worker) {
            worker.mailbox.post(notice);
        }
    }

    /// Answers the first message of a control connection, and gives it a limited time for its
    /// second.
    fn answer(&mut self, conn: ConnId, owner: Owner, answer: (Cipher, Message)) {
        let Ok(accepted) = self.conns.get(conn) else { return };
        accepted.channel.answer(answer);
        self.conns.set_owner(conn, owner);
        self.conns.set_deadline(conn, self.patience());
    }

    fn respond(&mut self, conn: ConnId, to: PeerId, proof: Proof) {
        let secret = self.workers.get(&to).map(|(worker, _)| worker.secret);
        let Some(response) = secret.and_then(|secret| auth::respond(to, secret, proof)) else {
            return self.turn_away(conn, NOT_HERE);
        };
        let challenged = &mut self.acceptors.challenged;
        challenged
            .retain(|&(conn, _)| matches!(self.conns.owner(conn), Some(Owner::Challenged(_))));
        challenged.shrink_to(USUAL_BURST.max(4 * challenged.len()));
        // Whoever replays a challenge can hold one control connection with it, and no more.
        if challenged.iter().any(|(_, nonce)| *nonce == proof.nonce) {
            return self.turn_away(conn, NOT_HERE);
        }
        challenged.push((conn, proof.nonce));
        self.answer(conn, Owner::Challenged(to), response);
    }

    fn share_key(&mut self, conn: ConnId, listener: ConnId, key: Block) {
        let Some((_, Some(_))) = self.acceptors.sockets.get(&listener) else {
            return self.turn_away(conn, NO_LISTENER);
        };
        if !self.make_room_for_client() {
            return self.turn_away(conn, "too many clients are waiting for the server");
        }
        self.acceptors.knocking.push(conn);
        match auth::share_key(key) {
            Ok(answer) => self.answer(conn, Owner::Client(listener), answer),
            Err(error) => self.turn_away(conn, &error.to_string()),
        }
    }

    /// Returns whether another client fits. At the limit it drops the oldest client that has not
    /// sent its `Knock`, since the application cannot reject such a client.
    fn make_room_for_client(&mut self) -> bool {
        let (knocking, conns) = (&mut self.acceptors.knocking, &mut self.conns);
        if knocking.len() >= MAX_KNOCKING {
            knocking.retain(|&conn| {
                matches!(conns.owner(conn), Some(Owner::Client(_) | Owner::Knocking(_)))
            });
        }
        if knocking.len() >= MAX_KNOCKING
            && let Some(oldest) = knocking
                .iter()
                .position(|&conn| matches!(conns.owner(conn), Some(Owner::Client(_))))
        {
            conns.close(knocking.remove(oldest));
        }
        knocking.len() < MAX_KNOCKING
    }

    /// Answers `FetchArena`. The arena's file opens all regions for reading and writing, whatever
    /// their keys allow. So a peer of another user gets none, and accesses them by messages.
    fn send_arena(&mut self, conn: ConnId) {
        let Some(file) = self.conns.inbox.arena.file() else {
            return self.turn_away(conn, "cannot use the remote key: the peer has no such region");
        };
        let may_map =
            |conn: &mut ControlConnection| conn.channel.local && is_same_user(&conn.channel.socket);
        let file = self.conns.get(conn).is_ok_and(may_map).then_some(file);
        self.conns.send(conn, &Message::Arena(file));
        self.conns.set_deadline(conn, self.patience());
    }

    fn hello(&mut self, conn: ConnId, worker: PeerId, hello: Hello) {
        let key = PairKey { worker, peer: hello.from };
        self.conns.set_owner(conn, Owner::Pair(key));
        self.drive(key, |pair, effects| pair.hello(conn, hello, effects));
    }

    fn knock(
        &mut self,
        conn: ConnId,
        listener: ConnId,
        (call, client_id): (u64, u64),
        address: Address,
    ) {
        let Some(&(_, Some(worker))) = self.acceptors.sockets.get(&listener) else {
            return self.turn_away(conn, NO_LISTENER);
        };
        let Some((to, from)) = self.socket_addresses(conn) else {
            return self.conns.close(conn);
        };
        self.conns.set_owner(conn, Owner::Knocking(worker));
        // The application answers next, and may take any time.
        self.conns.set_deadline(conn, None);
        let (conn, inbox) = (Some(conn), self.conns.inbox.clone());
        let request =
            ConnectionRequest { listener, from, to, call, client_id, address, conn, inbox };
        self.notify(worker, Notice::Requested(request));
    }

    pub(super) fn admit(&mut self, conn: ConnId, client: PeerId, server: Address) {
        let Some(Owner::Knocking(_)) = self.conns.owner(conn) else { return };
        let worker = server.id();
        self.conns.send(conn, &Message::Admit(server));
        // A worker of another context is reached by its address alone.
        if client == worker || !self.workers.contains_key(&worker) {
            return self.conns.close(conn);
        }
        let key = PairKey { worker, peer: client };
        self.conns.set_owner(conn, Owner::Admitted(key));
        self.conns.set_deadline(conn, self.conns.network.settings.handshake_timeout.0);
        self.drive(key, |pair, _| pair.expect(conn));
    }

    pub(super) fn call(
        &mut self,
        worker: PeerId,
        (listener, from): (SocketAddr, Option<SocketAddr>),
        call: u64,
        client_id: u64,
    ) {
        let Some((_, address)) = self.workers.get(&worker) else { return };
        let open = |channel: Channel| Ok(channel.open(Opening::key_share()?));
        let bind = |channel: Channel| match from
            .map(|from| (from, channel.socket.bind(&from.into())))
        {
            Some((from, Err(cause))) => Err(Error::os(format_args!("connect from {from}"), cause)),
            _ => Ok(channel),
        };
        match sockets::dial(listener, &self.conns.network).and_then(bind).and_then(open) {
            Ok(channel) => {
                let conn = self.conns.add(channel, Owner::Calling(worker, call));
                self.conns
                    .send(conn, &Message::Knock { call, client_id, address: address.clone() });
            }
            Err(error) => self.notify(worker, Notice::Answered(call, Err(error))),
        }
    }

    /// Handles the server's `Admit`. The connection is kept as a route to the server, since behind
    /// address translation it is the only one.
    fn admitted(&mut self, conn: ConnId, worker: PeerId, call: u64, server: Address) {
        let Some((from, to)) = self.socket_addresses(conn) else {
            return self.lose(conn, Error::new(Status::ConnectionReset, "the server is gone"));
        };
        self.notify(
            worker,
            Notice::Answered(call, Ok(Admission { address: server.clone(), from, to })),
        );
        if server.id() == worker {
            return self.conns.close(conn);
        }
        self.conns.set_owner(conn, Owner::Pair(PairKey { worker, peer: server.id() }));
        self.connect(worker, &server, Some(conn));
    }
}
