//! A session: one connection between two workers, which may outlive several links.

use std::sync::Arc;

use socket2::Socket;
use ucs::Error;

use super::service::{Inbox, PairKey};
use super::{Command, Mailbox, Notice};
use crate::memory::Arena;
use crate::{Address, PeerId};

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

    /// Has the service thread write what the lane could not, since the worker may not come back.
    pub fn hand_over_backlog(&self) {
        self.inbox.send(Command::Push(self.key()));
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
