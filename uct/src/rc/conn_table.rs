//! The table of a worker's lanes. A lane's *connection index* is its position in all of the
//! worker's tables, and each message to the lane carries the *name* of that index.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use ucs::sync::lock;
use ucs::{Error, Result, Status};

use super::contact::Contact;
use super::resources::Resources;
use super::send_port::SendPort;
use crate::verbs::queues::Backend;

/// The low bits of a name are the connection index. The others are a generation count, which tells
/// the lane from earlier lanes with that index.
const NUMBER_BITS: u32 = 20;

/// The words of a lane that the peer's adapter reads and writes. Each port has a table of them, by
/// connection index.
#[repr(C)]
pub(super) struct Words {
    /// The peer's count of revocations, XORed with `mark`.
    pub revocations: AtomicU64,
    /// A random number, which shows the peer that it has reached this lane. It is zero once the
    /// lane has ended.
    pub mark: AtomicU64,
}

struct TableEntry<B: Backend> {
    name: u32,
    /// The index is allocated, but the worker has not adopted its lane yet.
    is_new: bool,
    contact: Weak<Contact<B>>,
}

/// A worker's lanes. Each is entered before its peer can know of it.
pub(super) struct ConnectionTable<B: Backend> {
    slots: Vec<TableEntry<B>>,
    /// The free indices, reused oldest first so that a name is slow to recur.
    free: VecDeque<u32>,
}

/// A lane's index in its worker's tables, which is freed on drop.
pub(super) struct ConnectionIndex<B: Backend> {
    pub name: u32,
    /// The lane's words, in the table of the first rail's port.
    words: *const Words,
    pub resources: Arc<Resources<B>>,
}

// SAFETY: the words are atomic, and the resources hold their table.
unsafe impl<B: Backend> Send for ConnectionIndex<B> {}
// SAFETY: the words are atomic, and the resources hold their table.
unsafe impl<B: Backend> Sync for ConnectionIndex<B> {}

#[inline(always)]
pub(super) fn conn_number(name: u32) -> usize {
    (name & ((1 << NUMBER_BITS) - 1)) as usize
}

impl<B: Backend> ConnectionTable<B> {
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
        self.slots.get(conn_number(name)).is_some_and(|slot| slot.is_new && slot.name == name)
    }

    pub fn settle(&mut self, conn_index: &ConnectionIndex<B>) {
        self.slots[conn_index.number()].is_new = false;
    }

    pub fn introduce(&mut self, contact: &Arc<Contact<B>>) {
        self.slots[contact.conn_index.number()].contact = Arc::downgrade(contact);
    }
}

impl<B: Backend> Resources<B> {
    /// Allocates a connection index whose words are in the table of `send_port`.
    pub fn take_conn_index(
        self: &Arc<Self>,
        send_port: &SendPort<B>,
    ) -> Result<ConnectionIndex<B>> {
        let conn_table = &mut *lock(&self.conn_table);
        let number =
            conn_table.free.front().map_or(conn_table.slots.len(), |&number| number as usize);
        if number >> NUMBER_BITS != 0 {
            let why = format!("a worker has at most {} RDMA peers", 1 << NUMBER_BITS);
            return Err(Error::new(Status::ExceedsLimit, why));
        }
        let (words, _) = send_port.words(number)?;
        if conn_table.free.pop_front().is_none() {
            conn_table.slots.push(TableEntry {
                name: number as u32,
                is_new: false,
                contact: Weak::new(),
            });
        }
        let slot = &mut conn_table.slots[number];
        (slot.name, slot.is_new) = (slot.name.wrapping_add(1 << NUMBER_BITS), true);
        Ok(ConnectionIndex { name: slot.name, words, resources: self.clone() })
    }

    /// The contact of the lane with that index. It must not be dropped while the connection table
    /// is locked.
    pub fn contact(&self, conn_index: usize) -> Option<Arc<Contact<B>>> {
        lock(&self.conn_table).slots.get(conn_index)?.contact.upgrade()
    }

    pub fn contacts(&self) -> impl Iterator<Item = Arc<Contact<B>>> {
        let count = lock(&self.conn_table).len();
        (0..count).filter_map(|conn_index| self.contact(conn_index))
    }
}

impl<B: Backend> ConnectionIndex<B> {
    #[inline(always)]
    pub fn number(&self) -> usize {
        conn_number(self.name)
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

impl<B: Backend> Drop for ConnectionIndex<B> {
    fn drop(&mut self) {
        self.unmark();
        let conn_table = &mut *lock(&self.resources.conn_table);
        conn_table.slots[self.number()] =
            TableEntry { name: self.name, is_new: false, contact: Weak::new() };
        conn_table.free.push_back(self.number() as u32);
    }
}
