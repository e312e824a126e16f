//! The state of a lane that its worker and the service thread share. An idle dynamic lane keeps
//! little else.

use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use socket2::Socket;
use ucs::Error;
use ucs::sync::lock;

use super::conn_table::{ConnectionIndex, Words};
use super::send_port::SendPort;
use crate::PeerId;
use crate::cm::Session;
use crate::verbs::Path;
use crate::verbs::queues::{Backend, Operation};

/// A path from a local port to a port of another host. The lanes to that host's workers share it.
pub(super) struct Way<B: Backend> {
    pub path: Path,
    pub vector: B::Vector,
    pub send_port: Arc<SendPort<B>>,
}

/// The other end of a rail.
pub(super) struct Far<B: Backend> {
    pub way: Arc<Way<B>>,
    /// The address and rkey of the peer's [`Words`].
    pub words: u64,
    pub key: u32,
    /// The number of the peer's queue pair, or of its DC target.
    pub qp: u32,
}

impl<B: Backend> Clone for Far<B> {
    fn clone(&self) -> Self {
        Self { way: self.way.clone(), ..*self }
    }
}

impl<B: Backend> Far<B> {
    pub fn read_mark(&self) -> Operation {
        let address = self.words + std::mem::offset_of!(Words, mark) as u64;
        Operation::Read { address, key: self.key }
    }
}

/// The flags in a lane's state.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Fact {
    /// The lane's messages no longer go over RDMA.
    Failed = 1,
    /// The lane's puts, gets and atomics will never complete either.
    Broken = 1 << 1,
    /// The worker has replaced the lane with a TCP lane.
    FailedOver = 1 << 2,
    /// The session has ended, or is about to.
    Gone = 1 << 3,
    SaidGoodbye = 1 << 4,
    /// The peer was given keys of the user's buffers.
    Exposed = 1 << 5,
    /// The peer is on this host.
    Near = 1 << 6,
    /// The last probe got no answer.
    Doubted = 1 << 7,
}

pub(super) struct Contact<B: Backend> {
    pub conn_index: ConnectionIndex<B>,
    pub their_conn_index: u32,
    /// How many messages fit in the peer's receive buffers, and in this side's.
    pub their_window: u16,
    pub our_window: u16,
    pub their_mark: u64,
    pub access_key: u64,
    /// The peer's end of each rail. Messages use the path of the first.
    pub rails: Box<[Far<B>]>,
    /// The number of the keepalive patrol that last probed the peer.
    pub probed: AtomicU16,
    pub facts: AtomicU8,
    /// The low bits of the peer's message count, from its goodbye on the control connection.
    pub their_total: AtomicU32,
    pub session: OnceLock<Session>,
    /// The control connection, for as long as a goodbye may be written to it.
    pub link: Mutex<Option<Arc<Socket>>>,
}

impl<B: Backend> Contact<B> {
    #[inline(always)]
    pub fn is(&self, fact: Fact) -> bool {
        self.facts.load(Ordering::Acquire) & fact as u8 != 0
    }

    /// Sets a flag, and returns whether it was clear before.
    pub fn note(&self, fact: Fact) -> bool {
        self.facts.fetch_or(fact as u8, Ordering::AcqRel) & fact as u8 == 0
    }

    /// Clears a flag, and returns whether it was set before.
    pub fn forget(&self, fact: Fact) -> bool {
        self.facts.fetch_and(!(fact as u8), Ordering::AcqRel) & fact as u8 != 0
    }

    pub fn peer(&self) -> PeerId {
        self.session.get().map_or(PeerId(0), |session| session.peer)
    }

    pub fn path(&self) -> &Path {
        &self.rails[0].way.path
    }

    /// Fails over to TCP, or ends the session if failover is off. `is_news` is false if the cause
    /// has already been logged.
    pub fn fail(&self, cause: Error, is_news: bool) {
        let Some(session) = self.session.get().filter(|_| self.note(Fact::Failed)) else { return };
        if self.is(Fact::Gone) {
            ucs::debug!("{cause}");
        } else if self.conn_index.resources.settings.fails_over {
            session.fail_over(cause, is_news);
        } else {
            if is_news {
                ucs::error!("{cause}");
            }
            self.end(cause);
        }
    }

    /// Tells the peer that the lane has closed in good order after that many messages. It does
    /// nothing without a control connection.
    pub fn say_goodbye(&self, messages: u64) {
        if let Some(socket) = &lock(&self.link).take() {
            crate::tcp::say_goodbye(socket, messages);
        }
    }

    pub fn end(&self, why: Error) {
        self.note(Fact::Gone);
        if let Some(session) = self.session.get() {
            session.end(why);
        }
    }

    /// Keeps a peer that cannot be notified from reading the user's buffers after they are returned
    /// to the user. A DC target cannot be closed to one peer, so the rkeys themselves are
    /// invalidated.
    pub fn withdraw_keys(&self) {
        if self.forget(Fact::Exposed) {
            ucs::rcache::report_unmap(0, usize::MAX);
            self.rails.iter().for_each(|far| far.way.path.port.device.cache.collect());
        }
    }

    /// The count of revocations that the peer wrote last. A stale peer encodes its count with
    /// another mark, so what it writes matches no count of this lane.
    pub fn revocations(&self) -> u64 {
        let words = self.conn_index.words();
        words.revocations.load(Ordering::Acquire) ^ words.mark.load(Ordering::Relaxed)
    }
}
