//! Service requests: requests to the service thread of a peer whose worker may not be progressing.
//! A request holds either a subject for that worker's [`HandshakeHooks`](crate::HandshakeHooks), or
//! the remainder of a [departure](super::departures).
//!
//! The pair's own control connection belongs to its lane, so a service request dials connections of
//! its own. Receiving a request twice changes nothing, so all routes are tried at once, and tried
//! again if none brings an answer. The request is sent on the first connection that is
//! authenticated.

use std::collections::HashMap;
use std::time::Duration;

use super::{Owner, Reactor, Timer};
use crate::cm::auth::Opening;
use crate::cm::message::{Message, Piece};
use crate::cm::pair::Route;
use crate::cm::service::PairKey;
use crate::cm::{ConnId, Notice, SessionId, sockets};
use crate::{Address, PeerId, fallback};

/// The pause after the first round of dialing. It doubles with each later round.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const ROUNDS: u32 = 12;

/// A pair has one service request at a time.
pub(super) type ServiceRequests = HashMap<PairKey, ServiceRequest>;

pub(super) struct ServiceRequest {
    to: Address,
    request: Request,
    conns: Vec<ConnId>,
    /// The control connection on which the request was sent.
    chosen: Option<ConnId>,
    round: u32,
}

pub(super) enum Request {
    Subject(u64),
    Remainder { from: PeerId, session: SessionId, bytes: Vec<u8> },
}

impl Request {
    fn send(&self, mut send: impl FnMut(&Message)) {
        match *self {
            Self::Subject(subject) => send(&Message::ServiceRequest(subject)),
            Self::Remainder { from, session, ref bytes } => {
                for (index, piece) in bytes.chunks(Piece::MAX_LEN).enumerate() {
                    let offset = index * Piece::MAX_LEN;
                    let is_last = offset + piece.len() == bytes.len();
                    let (offset, bytes) = (offset as u64, piece.to_vec());
                    send(&Message::Remainder(Piece { from, session, offset, is_last, bytes }));
                }
            }
        }
    }
}

impl Reactor {
    pub(super) fn request_service(&mut self, key: PairKey, to: Address, request: Request) {
        self.drop_service_request(key);
        self.service_requests
            .insert(key, ServiceRequest { to, request, conns: Vec::new(), chosen: None, round: 0 });
        self.dial_service_request(key);
    }

    /// Starts the next round of dialing, unless one is under way or the pair no longer exists.
    pub(super) fn dial_service_request(&mut self, key: PairKey) {
        let worker = self.workers.get(&key.worker).filter(|_| self.has_pair(key));
        let Some((worker, _)) = worker else { return self.drop_service_request(key) };
        let Some(request_service) = self
            .service_requests
            .get_mut(&key)
            .filter(|request_service| request_service.conns.is_empty())
        else {
            return;
        };
        let mut routes = self.conns.network.routes(worker.transports, &request_service.to);
        // A listener's port may be the only one that a firewall admits.
        if let Some(state) = self.pairs.get(&key) {
            let dialed: Vec<_> =
                state.pair.routes().filter(|route| !routes.contains(route)).collect();
            routes.extend(dialed);
        }
        // If a Unix socket may reach the peer, the first round tries no other route.
        if request_service.round == 0 && matches!(routes.first(), Some(Route::Local(_))) {
            routes.truncate(1);
        }
        for route in routes {
            let network = &self.conns.network;
            let (channel, patience) = match route {
                Route::Local(context) => (sockets::dial_locally(context, network), None),
                Route::Tcp(at) => {
                    (sockets::dial(at, network), network.settings.handshake_timeout.0)
                }
                Route::Open(_) => continue,
            };
            let challenge =
                Opening::challenge(request_service.to.id(), request_service.to.secret());
            if channel.as_ref().is_err_and(fallback::passes) {
                self.conns.warn_of_files();
            }
            let (Ok(channel), Ok(challenge)) = (channel, challenge) else { continue };
            let conn = self.conns.add(channel.open(challenge), Owner::Requesting(key));
            self.conns.set_deadline(conn, patience);
            self.conns.flush(conn);
            request_service.conns.push(conn);
        }
        self.end_round(key);
    }

    /// Handles a connection of a service request that has failed, or has not led to the peer.
    pub(super) fn lose_service_request(&mut self, key: PairKey, conn: ConnId) {
        self.conns.close(conn);
        self.service_requests
            .entry(key)
            .and_modify(|request_service| request_service.conns.retain(|&other| other != conn));
        self.end_round(key);
    }

    fn end_round(&mut self, key: PairKey) {
        let Some(request_service) = self
            .service_requests
            .get_mut(&key)
            .filter(|request_service| request_service.conns.is_empty())
        else {
            return;
        };
        self.conns
            .set_timer(FIRST_PAUSE * (1 << request_service.round), Timer::ServiceRequest(key));
        request_service.round += 1;
        if request_service.round == ROUNDS {
            ucs::info!("{} cannot be dialed, so sends to it may wait for its progress", key.peer);
            self.drop_service_request(key);
        }
    }

    pub(super) fn handle_service_reply(&mut self, key: PairKey, conn: ConnId, message: Message) {
        match (self.service_requests.get_mut(&key), message) {
            (Some(request_service), Message::Response(_))
                if request_service.chosen != Some(conn) =>
            {
                request_service.chosen = Some(conn);
                let others = request_service.conns.extract_if(.., |&mut other| other != conn);
                others.for_each(|other| self.conns.close(other));
                request_service.request.send(|message| self.conns.send(conn, message));
            }
            (Some(ServiceRequest { request, .. }), Message::Ruling { is_granted }) => {
                match (request, self.workers.get(&key.worker)) {
                    (Request::Subject(subject), Some((worker, _))) if is_granted => {
                        worker.mailbox.post(Notice::Granted(key.peer, *subject))
                    }
                    (Request::Subject(_), _) => {}
                    // The peer has the remainder, or has ended the session.
                    (Request::Remainder { .. }, _) => _ = self.departures.remove(&key),
                }
                self.drop_service_request(key);
            }
            _ => self.lose_service_request(key, conn),
        }
    }

    /// How much of a pair's request has yet to reach the peer's host, if it is on its way.
    pub(super) fn unsent_of_service_request(&mut self, key: PairKey) -> Option<usize> {
        let conn = self.service_requests.get(&key)?.chosen?;
        Some(self.conns.get(conn).ok()?.channel.unsent())
    }

    pub(super) fn drop_service_request(&mut self, key: PairKey) {
        let conns = self
            .service_requests
            .remove(&key)
            .into_iter()
            .flat_map(|request_service| request_service.conns);
        conns.for_each(|conn| self.conns.close(conn));
    }

    /// Answers a peer's service request to a worker of this context.
    pub(in crate::cm) fn rule(&mut self, conn: ConnId, to: PeerId, subject: u64) {
        let hooks = self.workers.get(&to).and_then(|(worker, _)| worker.hooks.as_ref());
        let is_granted = hooks.is_some_and(|hooks| hooks.cancel_disconnect(subject));
        self.conns.send(conn, &Message::Ruling { is_granted });
        self.conns.close(conn);
    }
}
