//! A session: one connection between two workers, which may outlive several links.

use std::sync::Arc;

use socket2::Socket;
use ucs::Error;

use super::service::{Inbox, PairKey};
use super::{Command, Mailbox, Notice};
use crate::memory::Arena;
use crate::transports::{TRANSPORTS, TransportSet};
use crate::{Address, PeerId, Reach};

/// A name of a session.
pub(crate) type SessionId = u64;

/// The worker's handle on a session.
#[derive(Clone)]
pub(crate) struct Session {
    /// Its name in this worker, where no other has it.
    pub id: SessionId,
    /// The random name that both sides know. It is no key here: a peer chooses it, and both ends of
    /// a worker's connection to itself have the same.
    pub(super) agreed: SessionId,
    pub peer: PeerId,
    pub address: Address,
    /// The transports that have a lane, and those that failed to open one here.
    pub(super) lanes: TransportSet,
    pub(super) failures: Arc<[(u8, Error)]>,
    pub(super) worker: PeerId,
    pub(super) mailbox: Arc<Mailbox>,
    pub(super) inbox: Arc<Inbox>,
}

impl Session {
    /// Has the worker end the session, once it is out of the interface that found the cause.
    pub fn end(&self, error: Error) {
        self.mailbox.post(Notice::Down(self.peer, self.id, error));
    }

    /// Has the service thread close the link.
    pub fn release(&self) {
        self.inbox.send(Command::Release(self.key(), self.agreed));
    }

    /// Has the service thread watch the link, and write what the lane could not, since the worker may
    /// not come back.
    pub fn hand_over(&self) {
        self.inbox.send(Command::Push(self.key()));
    }

    /// Has the service thread stop watching the link for a moment, since the worker is reading it. A
    /// socket that nobody waits on spares the kernel a callback for each packet.
    pub fn borrow_link(&self) {
        self.inbox.send(Command::Borrow(self.key()));
    }

    /// Has the service thread put a matter to the peer's greeter.
    pub fn appeal(&self, matter: u64) {
        self.inbox.send(Command::Appeal(self.key(), self.address.clone(), matter));
    }

    /// Every transport, with why the session has no lane on it. `ours` are those of the worker.
    pub fn explain(&self, ours: TransportSet) -> Vec<(&'static str, Option<String>)> {
        let explain = |number, reach| {
            let failure = self.failures.iter().find(|failure| failure.0 == number);
            Some(
                match reach {
                    _ if self.lanes.contains(number) => return None,
                    _ if !ours.contains(number) => "the settings leave it out, or it did not open",
                    Reach::Worker => "it reaches only the worker itself",
                    _ if !self.address.transports().contains(number) => {
                        "the peer does not offer it"
                    }
                    _ if failure.is_some() => return failure.map(|(_, error)| error.to_string()),
                    _ if self.lanes.reaches(Reach::Worker) => "the peer is the worker itself",
                    Reach::Network if self.lanes.reaches(Reach::Host) => "the peer is on this host",
                    Reach::Network
                        if !TRANSPORTS[usize::from(number)].needs_adapter
                            && self.lanes.reaches(Reach::Network) =>
                    {
                        "RDMA is faster"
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
        self.inbox.arena.clone()
    }

    fn key(&self) -> PairKey {
        PairKey { worker: self.worker, peer: self.peer }
    }
}

/// The service thread's hold on the sending side of a lane that runs over its link.
pub(crate) trait Repair: Send {
    /// Goes on over a new link, starting with what the peer has not acknowledged.
    fn resume(&mut self, socket: Arc<Socket>) -> ucs::Result<()>;

    /// Writes what is waiting, and returns whether some is left.
    fn push(&mut self) -> bool;
}
