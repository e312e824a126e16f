//! Appeals: a request to the service thread of a peer that may not be progressing. It is a matter for
//! that worker's [`Greeter`](crate::Greeter), or the remainder of a [departure](super::departures).
//!
//! The pair's own link belongs to its lane, so an appeal has links of its own. Hearing one twice
//! changes nothing, so all routes are tried at once, and again if none brings an answer. The request
//! goes on the first link that is authenticated.

use std::collections::HashMap;
use std::time::Duration;

use super::{Owner, Reactor, Timer};
use crate::link::auth::Opening;
use crate::link::message::{Message, Piece};
use crate::link::pair::Route;
use crate::link::service::PairKey;
use crate::link::{LinkId, Notice, SessionId, sockets};
use crate::{Address, PeerId, fallback};

/// The pause after the first round. It doubles with each of the others.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const ROUNDS: u32 = 12;

/// A pair has one appeal at a time.
pub(super) type Appeals = HashMap<PairKey, Appeal>;

pub(super) struct Appeal {
    to: Address,
    request: Request,
    links: Vec<LinkId>,
    /// The link on which the request was sent.
    chosen: Option<LinkId>,
    round: u32,
}

pub(super) enum Request {
    Matter(u64),
    Remainder { from: PeerId, session: SessionId, bytes: Vec<u8> },
}

impl Request {
    fn send(&self, mut send: impl FnMut(&Message)) {
        match *self {
            Self::Matter(matter) => send(&Message::Appeal(matter)),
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
    pub(super) fn appeal(&mut self, key: PairKey, to: Address, request: Request) {
        self.drop_appeal(key);
        self.appeals.insert(key, Appeal { to, request, links: Vec::new(), chosen: None, round: 0 });
        self.dial_appeal(key);
    }

    /// Starts the next round, unless one is under way or the pair has parted.
    pub(super) fn dial_appeal(&mut self, key: PairKey) {
        let worker = self.workers.get(&key.worker).filter(|_| self.has_pair(key));
        let Some((worker, _)) = worker else { return self.drop_appeal(key) };
        let Some(appeal) = self.appeals.get_mut(&key).filter(|appeal| appeal.links.is_empty())
        else {
            return;
        };
        let mut routes = self.links.network.routes(worker.transports, &appeal.to);
        // A listener's port may be the only one that a firewall admits.
        if let Some(state) = self.pairs.get(&key) {
            let dialed: Vec<_> =
                state.pair.routes().filter(|route| !routes.contains(route)).collect();
            routes.extend(dialed);
        }
        // Where a Unix socket may reach the peer, the first round needs no other.
        if appeal.round == 0 && matches!(routes.first(), Some(Route::Local(_))) {
            routes.truncate(1);
        }
        for route in routes {
            let network = &self.links.network;
            let (channel, patience) = match route {
                Route::Local(context) => (sockets::dial_locally(context, network), None),
                Route::Tcp(at) => {
                    (sockets::dial(at, network), network.settings.handshake_timeout.0)
                }
                Route::Open(_) => continue,
            };
            let challenge = Opening::challenge(appeal.to.id(), appeal.to.secret());
            if channel.as_ref().is_err_and(fallback::passes) {
                self.links.warn_of_files();
            }
            let (Ok(channel), Ok(challenge)) = (channel, challenge) else { continue };
            let link = self.links.add(channel.open(challenge), Owner::Appealing(key));
            self.links.set_deadline(link, patience);
            self.links.flush(link);
            appeal.links.push(link);
        }
        self.end_round(key);
    }

    /// One of an appeal's links has failed, or has not led to the peer.
    pub(super) fn lose_appeal(&mut self, key: PairKey, link: LinkId) {
        self.links.close(link);
        self.appeals.entry(key).and_modify(|appeal| appeal.links.retain(|&other| other != link));
        self.end_round(key);
    }

    fn end_round(&mut self, key: PairKey) {
        let Some(appeal) = self.appeals.get_mut(&key).filter(|appeal| appeal.links.is_empty())
        else {
            return;
        };
        self.links.set_timer(FIRST_PAUSE * (1 << appeal.round), Timer::Appeal(key));
        appeal.round += 1;
        if appeal.round == ROUNDS {
            ucs::info!("{} cannot be dialed, so sends to it may wait for its progress", key.peer);
            self.drop_appeal(key);
        }
    }

    pub(super) fn hear_ruling(&mut self, key: PairKey, link: LinkId, message: Message) {
        match (self.appeals.get_mut(&key), message) {
            (Some(appeal), Message::Response(_)) if appeal.chosen != Some(link) => {
                appeal.chosen = Some(link);
                let others = appeal.links.extract_if(.., |&mut other| other != link);
                others.for_each(|other| self.links.close(other));
                appeal.request.send(|message| self.links.send(link, message));
            }
            (Some(Appeal { request, .. }), Message::Ruling { is_upheld }) => {
                match (request, self.workers.get(&key.worker)) {
                    (Request::Matter(matter), Some((worker, _))) if is_upheld => {
                        worker.mailbox.post(Notice::Upheld(key.peer, *matter))
                    }
                    (Request::Matter(_), _) => {}
                    // The peer has it, or has ended the session.
                    (Request::Remainder { .. }, _) => _ = self.departures.remove(&key),
                }
                self.drop_appeal(key);
            }
            _ => self.lose_appeal(key, link),
        }
    }

    /// How much of a pair's request has yet to reach the peer's host, if it is on its way.
    pub(super) fn unsent_of_appeal(&mut self, key: PairKey) -> Option<usize> {
        let link = self.appeals.get(&key)?.chosen?;
        Some(self.links.get(link).ok()?.channel.unsent())
    }

    pub(super) fn drop_appeal(&mut self, key: PairKey) {
        let links = self.appeals.remove(&key).into_iter().flat_map(|appeal| appeal.links);
        links.for_each(|link| self.links.close(link));
    }

    /// Answers a peer's appeal to a worker of this context.
    pub(in crate::link) fn rule(&mut self, link: LinkId, to: PeerId, matter: u64) {
        let greeter = self.workers.get(&to).and_then(|(worker, _)| worker.greeter.as_ref());
        let is_upheld = greeter.is_some_and(|greeter| greeter.uphold(matter));
        self.links.send(link, &Message::Ruling { is_upheld });
        self.links.close(link);
    }
}
