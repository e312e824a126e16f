//! Appeals: a worker asks the [`Greeter`](crate::Greeter) of a peer that may not be progressing.
//!
//! The pair's own link belongs to its lane, so an appeal has links of its own. Hearing one twice
//! changes nothing, so all routes are tried at once, and again if none brings an answer.

use std::collections::HashMap;
use std::time::Duration;

use super::{Owner, Reactor, Timer};
use crate::link::auth::Opening;
use crate::link::message::Message;
use crate::link::pair::Route;
use crate::link::service::PairKey;
use crate::link::{LinkId, Notice, sockets};
use crate::{Address, PeerId};

/// The pause after the first round. It doubles with each of the others.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const ROUNDS: u32 = 12;

/// A pair has one appeal at a time.
pub(super) type Appeals = HashMap<PairKey, Appeal>;

pub(super) struct Appeal {
    to: Address,
    matter: u64,
    links: Vec<LinkId>,
    round: u32,
}

impl Reactor {
    pub(super) fn appeal(&mut self, key: PairKey, to: Address, matter: u64) {
        self.drop_appeal(key);
        self.appeals.insert(key, Appeal { to, matter, links: Vec::new(), round: 0 });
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
            let (Ok(channel), Ok(challenge)) = (channel, challenge) else { continue };
            let link = self.links.add(channel.open(challenge), Owner::Appealing(key));
            self.links.set_deadline(link, patience);
            self.links.send(link, &Message::Appeal(appeal.matter));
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
        match (self.appeals.get(&key), message) {
            (Some(_), Message::Response(_)) => {}
            (Some(Appeal { matter, .. }), Message::Ruling { is_upheld }) => {
                if let Some((worker, _)) = self.workers.get(&key.worker).filter(|_| is_upheld) {
                    worker.mailbox.post(Notice::Upheld(key.peer, *matter));
                }
                self.drop_appeal(key);
            }
            _ => self.lose_appeal(key, link),
        }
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
