//! Agreeing on the lanes of a new session. A transport that fails on either side is left out.

use std::sync::Arc;

use ucs::{Error, Result, Status};

use super::message::Terms;
use super::{Introduction, LinkInfo, Registration, malformed};
use crate::contract::Completion;
use crate::transports::{Opened, TRANSPORTS, TransportSet};
use crate::{Address, Greeter, PeerId, fallback};

/// What a greeter has granted. It is taken back unless it is kept.
pub(crate) struct Grant {
    amount: u64,
    greeter: Option<Arc<dyn Greeter>>,
}

impl Grant {
    pub fn keep(mut self) -> u64 {
        self.greeter = None;
        self.amount
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.greeter.iter().for_each(|greeter| greeter.revoke(self.amount));
    }
}

/// One side's lanes, from when they are proposed until both sides have them.
pub(super) struct Negotiation {
    pub grant: Grant,
    proposed: Vec<(u8, Introduction, Completion)>,
    pub opened: Vec<(u8, Opened)>,
    /// The peer's address and grant.
    pub peer: Option<(Address, u64)>,
    needs_messages: bool,
    /// Why transports were left out, each with its number.
    pub failures: Vec<(u8, Error)>,
}

impl Negotiation {
    /// Starts a lane on each of the worker's transports that suits the link, and that is in the
    /// peer's offer if this side answers one.
    pub fn start(worker: &Registration, link: &LinkInfo, offer: Option<&Terms>) -> Self {
        let greeter = worker.greeter.clone();
        let mut this = Self {
            grant: Grant { amount: greeter.as_ref().map_or(0, |greeter| greeter.grant()), greeter },
            proposed: Vec::new(),
            opened: Vec::new(),
            peer: None,
            needs_messages: worker.carries_messages,
            failures: Vec::new(),
        };
        for (number, port) in &worker.ports {
            let offered = offer.and_then(|offer| offer.lanes.iter().find(|lane| lane.0 == *number));
            if offer.is_some() && offered.is_none() {
                continue;
            }
            match port.propose(link, offered.map(|lane| &lane.1)) {
                Ok(lane) => {
                    this.proposed.extend(lane.map(|(ours, complete)| (*number, ours, complete)))
                }
                Err(error) => this.fail(*number, "with a peer", error),
            }
        }
        this
    }

    /// This side's terms. They take the files with them, so that those close once they are sent.
    pub fn terms(&mut self, address: &Address) -> Terms {
        let lanes =
            self.proposed.iter_mut().map(|(number, ours, _)| (*number, std::mem::take(ours)));
        Terms { address: address.clone(), grant: self.grant.amount, lanes: lanes.collect() }
    }

    /// Finishes the lanes that the peer has too, and returns those that opened.
    pub fn complete(&mut self, peer: PeerId, mut theirs: Terms) -> Result<TransportSet> {
        if theirs.address.id() != peer.worker() {
            return Err(malformed());
        }
        for (number, _, complete) in std::mem::take(&mut self.proposed) {
            let Some((_, introduction)) = theirs.lanes.iter_mut().find(|lane| lane.0 == number)
            else {
                continue;
            };
            match complete(std::mem::take(introduction)) {
                Ok(opened) => self.opened.push((number, opened)),
                Err(error) => self.fail(number, format_args!("with {peer}"), error),
            }
        }
        self.peer = Some((theirs.address, theirs.grant));
        self.keep(TransportSet(u8::MAX))
    }

    fn fail(&mut self, number: u8, scope: impl std::fmt::Display, error: Error) {
        let transport = &TRANSPORTS[usize::from(number)];
        // An adapter's transport gives its own warnings.
        if transport.needs_adapter {
            ucs::info!("{} is not used {scope}: {error}", transport.name);
        } else {
            fallback::warn(transport.name, scope, &error);
        }
        self.failures.push((number, error));
    }

    /// Keeps the lanes that both sides have. Of those that cross the network it keeps only an
    /// adapter's, if there is one: an idle socket would cost each progress a system call.
    pub fn settle(&mut self, agreed: TransportSet) -> Result<TransportSet> {
        let opened = self.keep(agreed)?;
        let needs_adapter = |number: u8| TRANSPORTS[usize::from(number)].needs_adapter;
        let adapter =
            self.opened.iter().map(|&(number, _)| number).find(|&number| needs_adapter(number));
        self.keep(adapter.map_or(opened, |number| [number].into_iter().collect()))
    }

    /// Drops the lanes that are not in `agreed`, and checks that the rest are of use.
    fn keep(&mut self, agreed: TransportSet) -> Result<TransportSet> {
        self.opened.retain(|&(number, _)| agreed.contains(number));
        if self.opened.iter().any(|(_, lane)| lane.carries_messages() || !self.needs_messages) {
            return Ok(self.opened.iter().map(|&(number, _)| number).collect());
        }
        Err(self.failures.first().map(|(_, error)| error.clone()).unwrap_or_else(|| {
            let why = "the two workers have no transport in common there; check UCX_TLS and UCX_NET_DEVICES";
            Error::new(Status::Unreachable, why)
        }))
    }
}
