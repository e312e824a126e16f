//! What a lane's worker and its service thread both know of it. Of an idle dynamic lane, little else is left.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use socket2::Socket;
use ucs::sync::lock;
use ucs::{Error, Result, Status};

use super::resources::{Resources, SendPort};
use crate::PeerId;
use crate::link::Session;
use crate::verbs::Path;
use crate::verbs::queues::{Backend, Operation};

/// The low bits of a seat's name are its number. The others tell it from the seat's earlier lanes.
const NUMBER_BITS: u32 = 20;

/// What the peer's adapter reads and writes. Each port has a table of them, by seat.
#[repr(C)]
pub(super) struct Words {
    /// The peer's count of revocations, exclusive-or the mark.
    pub revocations: AtomicU64,
    /// A random number, which shows the peer that it has reached this lane. Zero once that has ended.
    pub mark: AtomicU64,
}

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
    Diverted = 1 << 2,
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
    pub seat: Seat<B>,
    pub their_seat: u32,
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
        } else if self.seat.resources.settings.fails_over {
            session.divert(cause, is_news);
        } else {
            if is_news {
                ucs::error!("{cause}");
            }
            self.end(cause);
        }
    }

    /// Tells the peer that the lane has ended in good order, if it has a link.
    pub fn say_goodbye(&self) {
        lock(&self.link).take().iter().for_each(|socket| crate::tcp::say_goodbye(socket));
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
        let words = self.seat.words();
        words.revocations.load(Ordering::Acquire) ^ words.mark.load(Ordering::Relaxed)
    }
}

struct Slot<B: Backend> {
    name: u32,
    /// It is taken, and the worker does not have its lane yet.
    is_new: bool,
    contact: Weak<Contact<B>>,
}

/// A worker's lanes, from before their peers can know of them.
pub(super) struct Seats<B: Backend> {
    slots: Vec<Slot<B>>,
    /// The one that was left first is taken first, so that a name is slow to come again.
    free: VecDeque<u32>,
}

/// A lane's place in its worker.
pub(super) struct Seat<B: Backend> {
    pub name: u32,
    /// In the table of the first rail's port.
    words: *const Words,
    pub resources: Arc<Resources<B>>,
}

// SAFETY: the words are atomic, and the resources hold their table.
unsafe impl<B: Backend> Send for Seat<B> {}
// SAFETY: as above.
unsafe impl<B: Backend> Sync for Seat<B> {}

#[inline(always)]
pub(super) fn seat_number(name: u32) -> usize {
    (name & ((1 << NUMBER_BITS) - 1)) as usize
}

impl<B: Backend> Seats<B> {
    pub fn new() -> Mutex<Self> {
        Mutex::new(Self { slots: Vec::new(), free: VecDeque::new() })
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn are_empty(&self) -> bool {
        self.slots.len() == self.free.len()
    }

    pub fn awaits(&self, name: u32) -> bool {
        self.slots.get(seat_number(name)).is_some_and(|slot| slot.is_new && slot.name == name)
    }

    pub fn settle(&mut self, seat: &Seat<B>) {
        self.slots[seat.number()].is_new = false;
    }

    pub fn introduce(&mut self, contact: &Arc<Contact<B>>) {
        self.slots[contact.seat.number()].contact = Arc::downgrade(contact);
    }
}

impl<B: Backend> Resources<B> {
    /// A seat whose words are on that send port's port.
    pub fn take_seat(self: &Arc<Self>, send_port: &SendPort<B>) -> Result<Seat<B>> {
        let seats = &mut *lock(&self.seats);
        let number = seats.free.front().map_or(seats.slots.len(), |&number| number as usize);
        if number >> NUMBER_BITS != 0 {
            let why = format!("a worker has at most {} RDMA peers", 1 << NUMBER_BITS);
            return Err(Error::new(Status::ExceedsLimit, why));
        }
        let (words, _) = send_port.words(number)?;
        if seats.free.pop_front().is_none() {
            seats.slots.push(Slot { name: number as u32, is_new: false, contact: Weak::new() });
        }
        let slot = &mut seats.slots[number];
        (slot.name, slot.is_new) = (slot.name.wrapping_add(1 << NUMBER_BITS), true);
        Ok(Seat { name: slot.name, words, resources: self.clone() })
    }

    /// The lane at a seat. It must not be dropped under the lock of the seats.
    pub fn contact(&self, seat: usize) -> Option<Arc<Contact<B>>> {
        lock(&self.seats).slots.get(seat)?.contact.upgrade()
    }

    pub fn contacts(&self) -> impl Iterator<Item = Arc<Contact<B>>> {
        let count = lock(&self.seats).len();
        (0..count).filter_map(|seat| self.contact(seat))
    }
}

impl<B: Backend> Seat<B> {
    #[inline(always)]
    pub fn number(&self) -> usize {
        seat_number(self.name)
    }

    pub fn words(&self) -> &Words {
        // SAFETY: the resources hold the table.
        unsafe { &*self.words }
    }

    /// Lets the peer's probes find that the lane has ended.
    pub fn unmark(&self) {
        self.words().mark.store(0, Ordering::Release);
    }
}

impl<B: Backend> Drop for Seat<B> {
    fn drop(&mut self) {
        self.unmark();
        let seats = &mut *lock(&self.resources.seats);
        seats.slots[self.number()] = Slot { name: self.name, is_new: false, contact: Weak::new() };
        seats.free.push_back(self.number() as u32);
    }
}
