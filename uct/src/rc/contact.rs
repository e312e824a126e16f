//! What a lane's worker and its service thread both know of it. Of an idle dynamic lane, little else is left.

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

/// From a port to a port of another host. The lanes to that host's workers share it.
pub(super) struct Way<B: Backend> {
    pub path: Path,
    pub vector: B::Vector,
    pub send_port: Arc<SendPort<B>>,
}

/// The other end of a rail.
pub(super) struct Far<B: Backend> {
    pub way: Arc<Way<B>>,
    /// The address of its [`Words`], and their key.
    pub words: u64,
    pub key: u32,
    /// Its queue pair, or target.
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

/// What may be known of a lane.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Fact {
    /// Its messages no longer go by the adapter.
    Failed = 1,
    /// Its accesses will never complete either.
    Broken = 1 << 1,
    /// The worker has a TCP lane in its place.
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
    /// How many messages the peer's buffers take, and this side's.
    pub their_window: u16,
    pub our_window: u16,
    pub their_mark: u64,
    pub access_key: u64,
    /// Messages take the way of the first.
    pub rails: Box<[Far<B>]>,
    /// The number of the patrol that last probed it.
    pub probed: AtomicU16,
    pub facts: AtomicU8,
    /// The low bits of the count of messages that a goodbye on the link has given.
    pub their_total: AtomicU32,
    pub session: OnceLock<Session>,
    /// The pair's link, for as long as a goodbye may be written there.
    pub link: Mutex<Option<Arc<Socket>>>,
}

impl<B: Backend> Contact<B> {
    #[inline(always)]
    pub fn is(&self, fact: Fact) -> bool {
        self.facts.load(Ordering::Acquire) & fact as u8 != 0
    }

    /// Returns whether that is news.
    pub fn note(&self, fact: Fact) -> bool {
        self.facts.fetch_or(fact as u8, Ordering::AcqRel) & fact as u8 == 0
    }

    /// Returns whether it was known.
    pub fn forget(&self, fact: Fact) -> bool {
        self.facts.fetch_and(!(fact as u8), Ordering::AcqRel) & fact as u8 != 0
    }

    pub fn peer(&self) -> PeerId {
        self.session.get().map_or(PeerId(0), |session| session.peer)
    }

    pub fn path(&self) -> &Path {
        &self.rails[0].way.path
    }

    /// Has the traffic move to TCP. Unless it `is_news`, the cause has been logged.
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

    /// Tells the peer that the lane has ended in good order after that many messages, if it has a link.
    pub fn say_goodbye(&self, messages: u64) {
        lock(&self.link).take().iter().for_each(|socket| crate::tcp::say_goodbye(socket, messages));
    }

    pub fn end(&self, why: Error) {
        self.note(Fact::Gone);
        self.session.get().into_iter().for_each(|session| session.end(why.clone()));
    }

    /// Keeps a peer that cannot be told from reading the user's buffers, once they are given back. A
    /// target cannot be closed to one peer, so the keys themselves must go.
    pub fn withdraw_keys(&self) {
        if self.forget(Fact::Exposed) {
            ucs::rcache::report_unmap(0, usize::MAX);
            self.rails.iter().for_each(|far| far.way.path.port.device.cache.collect());
        }
    }

    /// The count that the peer has set last. What a stale peer writes matches no count of this one's.
    pub fn revocations(&self) -> u64 {
        let words = self.conn_index.words();
        words.revocations.load(Ordering::Acquire) ^ words.mark.load(Ordering::Relaxed)
    }
}
