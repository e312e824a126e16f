//! Links that belong to no pair yet: accepting them, checking what they claim, and calls to listeners.
//!
//! A stranger is told nothing and may cost little: it has one short message, a deadline, and a place
//! among a bounded number of others. One whose [challenge](super::auth) holds, or that is the client of
//! a listener, needs a round trip for its next message. It is counted apart, so that a storm of
//! connections does not push it out meanwhile.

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
use super::reactor::{Link, Links, Owner, Reactor, Timer};
use super::service::PairKey;
use super::{
    ConnectionRequest, LinkId, Notice, USUAL_BURST, is_same_user, malformed, plain_address, sockets,
};
use crate::{Address, Admission, PeerId};

/// A peer speaks as soon as it has connected, and dials again if it was too slow.
const PATIENCE: Duration = Duration::from_secs(30);
/// Past this many silent strangers, or a quarter of the open-file limit, the oldest is dropped.
const MAX_STRANGERS: usize = 512;
/// Clients that wait for the application's answer. More are rejected.
const MAX_KNOCKING: usize = 4096;
/// So that those accepted are heard before later ones push them out.
const ACCEPTS_PER_EVENT: usize = 8;

const NOT_HERE: &str = "that worker is not here";
const NO_LISTENER: &str = "nothing listens for clients here";

#[derive(Default)]
pub(super) struct Acceptors {
    /// Each with the worker whose clients it accepts, if it is a listener.
    sockets: HashMap<LinkId, (Arc<Socket>, Option<PeerId>)>,
    strangers: VecDeque<LinkId>,
    /// Each with the nonce of its challenge.
    challenged: Vec<(LinkId, Block)>,
    knocking: Vec<LinkId>,
    has_warned_of_versions: bool,
}

fn max_strangers() -> usize {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(limit, _)| limit);
    (limit / 4).clamp(ACCEPTS_PER_EVENT as u64, MAX_STRANGERS as u64) as usize
}

impl Reactor {
    pub(super) fn listen(&mut self, id: LinkId, socket: Arc<Socket>, worker: Option<PeerId>) {
        self.acceptors.sockets.insert(id, (socket, worker));
        self.resume_accepting(id);
    }

    pub(super) fn stop_listening(&mut self, id: LinkId) {
        if let Some((socket, _)) = self.acceptors.sockets.remove(&id) {
            self.links.events.forget(&*socket);
        }
    }

    pub(super) fn resume_accepting(&mut self, id: LinkId) {
        let Some((socket, _)) = self.acceptors.sockets.get(&id) else { return };
        if self.links.events.watch(&**socket, Interest::Read, id).is_err() {
            self.links.retry_soon(Timer::Accept(id));
        }
    }

    pub(super) fn accept(&mut self, id: LinkId) {
        let Some((listener, _)) = self.acceptors.sockets.get(&id).cloned() else { return };
        for _ in 0..ACCEPTS_PER_EVENT {
            match sockets::accept(&listener) {
                Ok(channel) => self.add_stranger(channel, id),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return,
                Err(cause) => {
                    if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
                        self.links.warn_of_files();
                    }
                    // The connection stays queued, so the socket would be reported without end.
                    self.links.events.forget(&*listener);
                    return self.links.retry_soon(Timer::Accept(id));
                }
            }
        }
    }

    fn patience(&self) -> Option<Duration> {
        self.links.network.settings.handshake_timeout.0.into_iter().chain([PATIENCE]).min()
    }

    fn add_stranger(&mut self, channel: Channel, listener: LinkId) {
        let link = self.links.add(channel, Owner::Stranger(listener));
        self.links.set_deadline(link, self.patience());
        self.links.wait(link, None, None);
        let is_stranger =
            |links: &Links, link| matches!(links.owner(link), Some(Owner::Stranger(_)));
        let strangers = &mut self.acceptors.strangers;
        strangers.retain(|&link| is_stranger(&self.links, link));
        strangers.push_back(link);
        if strangers.len() > max_strangers()
            && let Some(oldest) = strangers.pop_front()
        {
            // In a storm of connections, it may be a peer whose turn has not come.
            self.read(oldest);
            if is_stranger(&self.links, oldest) {
                self.links.close(oldest);
            }
        }
    }

    pub(super) fn hear_stranger(&mut self, link: LinkId, owner: Owner, message: Message) {
        match (owner, message) {
            (Owner::Stranger(_), Message::Challenge(to, proof)) => self.respond(link, to, proof),
            (Owner::Stranger(listener), Message::KeyShare(key)) => {
                self.share_key(link, listener, key)
            }
            (Owner::Challenged(worker), _) if !self.workers.contains_key(&worker) => {
                self.turn_away(link, NOT_HERE)
            }
            (Owner::Challenged(worker), Message::Hello(hello)) => self.hello(link, worker, hello),
            (Owner::Admitted(PairKey { worker, peer }), Message::Hello(hello))
                if hello.from == peer =>
            {
                self.hello(link, worker, hello);
            }
            (Owner::Client(listener), Message::Knock { call, client_id, address }) => {
                self.knock(link, listener, (call, client_id), address);
            }
            (Owner::Challenged(_), Message::FetchArena) => self.send_arena(link),
            (Owner::Challenged(worker), Message::Appeal(matter)) => self.rule(link, worker, matter),
            (Owner::Challenged(worker), Message::Remainder(piece)) => {
                self.keep_remainder(link, worker, piece)
            }
            // The knock goes out now, and the server's application may take any time to answer it.
            (Owner::Calling(..), Message::KeyShare(_)) => self.links.set_deadline(link, None),
            (Owner::Calling(worker, call), Message::Admit(server)) => {
                self.admitted(link, worker, call, server)
            }
            (Owner::Calling(..), Message::Refuse(why)) => {
                self.lose(link, Error::new(Status::Rejected, why))
            }
            _ => self.lose(link, malformed()),
        }
    }

    pub(super) fn lose_stranger(&mut self, link: LinkId, owner: Owner, error: Error) {
        match owner {
            Owner::Calling(worker, call) => self.notify(worker, Notice::Answered(call, Err(error))),
            _ if error.status() == Status::Unsupported => {
                // A stranger must not be able to fill the log.
                if std::mem::replace(&mut self.acceptors.has_warned_of_versions, true) {
                    ucs::debug!("a connection was dropped: {error}");
                } else {
                    ucs::warn!("a connection was dropped: {error}");
                }
                self.links.send(link, &Message::Refuse(error.to_string()));
            }
            _ => ucs::debug!("a connection was dropped: {error}"),
        }
        self.links.close(link);
    }

    pub(super) fn turn_away(&mut self, link: LinkId, why: &str) {
        self.links.send(link, &Message::Refuse(why.into()));
        self.lose(link, Error::new(Status::Rejected, why));
    }

    /// The local and the remote address of a TCP link.
    fn socket_addresses(&mut self, link: LinkId) -> Option<(SocketAddr, SocketAddr)> {
        let socket = &self.links.get(link).ok()?.channel.socket;
        Some((plain_address(socket.local_addr())?, plain_address(socket.peer_addr())?))
    }

    fn notify(&self, worker: PeerId, notice: Notice) {
        if let Some((worker, _)) = self.workers.get(&worker) {
            worker.mailbox.post(notice);
        }
    }

    /// Answers the first message of a link, and gives it a limited time for its second.
    fn answer(&mut self, link: LinkId, owner: Owner, answer: (Cipher, Message)) {
        let Ok(accepted) = self.links.get(link) else { return };
        accepted.channel.answer(answer);
        self.links.set_owner(link, owner);
        self.links.set_deadline(link, self.patience());
    }

    fn respond(&mut self, link: LinkId, to: PeerId, proof: Proof) {
        let secret = self.workers.get(&to).map(|(worker, _)| worker.secret);
        let Some(response) = secret.and_then(|secret| auth::respond(to, secret, proof)) else {
            return self.turn_away(link, NOT_HERE);
        };
        let challenged = &mut self.acceptors.challenged;
        challenged
            .retain(|&(link, _)| matches!(self.links.owner(link), Some(Owner::Challenged(_))));
        challenged.shrink_to(USUAL_BURST.max(4 * challenged.len()));
        // Whoever replays a challenge can hold one link with it, and no more.
        if challenged.iter().any(|(_, nonce)| *nonce == proof.nonce) {
            return self.turn_away(link, NOT_HERE);
        }
        challenged.push((link, proof.nonce));
        self.answer(link, Owner::Challenged(to), response);
    }

    fn share_key(&mut self, link: LinkId, listener: LinkId, key: Block) {
        let Some((_, Some(_))) = self.acceptors.sockets.get(&listener) else {
            return self.turn_away(link, NO_LISTENER);
        };
        if !self.make_room_for_client() {
            return self.turn_away(link, "too many clients are waiting for the server");
        }
        self.acceptors.knocking.push(link);
        match auth::share_key(key) {
            Ok(answer) => self.answer(link, Owner::Client(listener), answer),
            Err(error) => self.turn_away(link, &error.to_string()),
        }
    }

    /// At the limit it drops the oldest client that has not knocked, since the application cannot.
    fn make_room_for_client(&mut self) -> bool {
        let (knocking, links) = (&mut self.acceptors.knocking, &mut self.links);
        if knocking.len() >= MAX_KNOCKING {
            knocking.retain(|&link| {
                matches!(links.owner(link), Some(Owner::Client(_) | Owner::Knocking(_)))
            });
        }
        if knocking.len() >= MAX_KNOCKING
            && let Some(oldest) = knocking
                .iter()
                .position(|&link| matches!(links.owner(link), Some(Owner::Client(_))))
        {
            links.close(knocking.remove(oldest));
        }
        knocking.len() < MAX_KNOCKING
    }

    /// The file opens all regions for reading and writing, whatever their keys allow. So a peer of
    /// another user gets none, and accesses them by messages.
    fn send_arena(&mut self, link: LinkId) {
        let Some(file) = self.links.inbox.arena.file() else {
            return self.turn_away(link, "cannot use the remote key: the peer has no such region");
        };
        let may_map = |link: &mut Link| link.channel.local && is_same_user(&link.channel.socket);
        let file = self.links.get(link).is_ok_and(may_map).then_some(file);
        self.links.send(link, &Message::Arena(file));
        self.links.set_deadline(link, self.patience());
    }

    fn hello(&mut self, link: LinkId, worker: PeerId, hello: Hello) {
        let key = PairKey { worker, peer: hello.from };
        self.links.set_owner(link, Owner::Pair(key));
        self.drive(key, |pair, effects| pair.hello(link, hello, effects));
    }

    fn knock(
        &mut self,
        link: LinkId,
        listener: LinkId,
        (call, client_id): (u64, u64),
        address: Address,
    ) {
        let Some(&(_, Some(worker))) = self.acceptors.sockets.get(&listener) else {
            return self.turn_away(link, NO_LISTENER);
        };
        let Some((to, from)) = self.socket_addresses(link) else {
            return self.links.close(link);
        };
        self.links.set_owner(link, Owner::Knocking(worker));
        // It is the application's turn.
        self.links.set_deadline(link, None);
        let (link, inbox) = (Some(link), self.links.inbox.clone());
        let request =
            ConnectionRequest { listener, from, to, call, client_id, address, link, inbox };
        self.notify(worker, Notice::Requested(request));
    }

    pub(super) fn admit(&mut self, link: LinkId, client: PeerId, server: Address) {
        let Some(Owner::Knocking(_)) = self.links.owner(link) else { return };
        let worker = server.id();
        self.links.send(link, &Message::Admit(server));
        // A worker of another context is reached by its address alone.
        if client == worker || !self.workers.contains_key(&worker) {
            return self.links.close(link);
        }
        let key = PairKey { worker, peer: client };
        self.links.set_owner(link, Owner::Admitted(key));
        self.links.set_deadline(link, self.links.network.settings.handshake_timeout.0);
        self.drive(key, |pair, _| pair.expect(link));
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
        match sockets::dial(listener, &self.links.network).and_then(bind).and_then(open) {
            Ok(channel) => {
                let link = self.links.add(channel, Owner::Calling(worker, call));
                self.links
                    .send(link, &Message::Knock { call, client_id, address: address.clone() });
            }
            Err(error) => self.notify(worker, Notice::Answered(call, Err(error))),
        }
    }

    /// The link stays as a route to the server, since behind address translation it is the only one.
    fn admitted(&mut self, link: LinkId, worker: PeerId, call: u64, server: Address) {
        let Some((from, to)) = self.socket_addresses(link) else {
            return self.lose(link, Error::new(Status::ConnectionReset, "the server is gone"));
        };
        self.notify(
            worker,
            Notice::Answered(call, Ok(Admission { address: server.clone(), from, to })),
        );
        if server.id() == worker {
            return self.links.close(link);
        }
        self.links.set_owner(link, Owner::Pair(PairKey { worker, peer: server.id() }));
        self.connect(worker, &server, Some(link));
    }
}
