//! Doorbells in shared memory: a worker's own, with the numbers that it gives its peers, and a peer's.

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use socket2::Socket;
use ucs::Result;
use ucs::sync::lock;

use super::doorbell::Doorbell;
use crate::link::Network;
use crate::memory::{Mapping, create_file};

/// A mapped doorbell.
pub(super) struct Page(Mapping);

impl Page {
    pub fn map(file: BorrowedFd<'_>) -> Result<Self> {
        Mapping::of_file(file, 0, size_of::<Doorbell>()).map(Self)
    }

    #[inline(always)]
    pub fn doorbell(&self) -> &Doorbell {
        // SAFETY: the mapping is aligned and large enough, and any bits are a doorbell.
        unsafe { &*self.0.start().cast() }
    }
}

/// The file of a worker's doorbell, and the numbers that are free for new peers.
pub(super) struct Door {
    pub file: Arc<OwnedFd>,
    /// The numbers given back, and the next that was never used.
    numbers: Mutex<(Vec<usize>, usize)>,
}

impl Door {
    pub fn new() -> Result<(Arc<Self>, Page)> {
        let file = create_file(c"rucx-doorbell", size_of::<Doorbell>())?;
        let page = Page::map(file.as_fd())?;
        Ok((Arc::new(Self { file: Arc::new(file), numbers: Mutex::default() }), page))
    }

    pub fn take_number(self: &Arc<Self>) -> Number {
        let (free, next) = &mut *lock(&self.numbers);
        let value = free.pop().unwrap_or_else(|| std::mem::replace(next, *next + 1));
        Number { value, door: self.clone() }
    }
}

/// A peer's number at a door, until it is dropped.
pub(super) struct Number {
    pub value: usize,
    door: Arc<Door>,
}

impl Drop for Number {
    fn drop(&mut self) {
        lock(&self.door.numbers).0.push(self.value);
    }
}

/// The way to get a peer's attention.
pub(super) struct Bell {
    pub page: Page,
    pub number: usize,
    /// A byte on the link wakes the peer.
    pub link: Arc<Socket>,
    /// Says where the peer's context can be dialed.
    pub network: Arc<Network>,
    /// The address of the next record to the peer, if one was sent since the peer's last; else zero.
    pub reply_address: Cell<usize>,
}

impl Bell {
    /// In a conversation a reply is likely, and its line is in the cache of the peer, who polls it.
    /// Fetching it now overlaps that miss with the work before the reply. If that work takes longer
    /// than the miss, the peer takes the line back and nothing is gained.
    #[inline(always)]
    pub fn anticipate_reply(&self) {
        if let address @ 1.. = self.reply_address.take() {
            ucs::cpu::prefetch_for_write(std::ptr::without_provenance(address));
        }
    }

    #[cold]
    #[inline(never)]
    pub fn ring(&self) {
        if self.page.doorbell().ring(self.number) {
            // If the socket is full the peer has bytes to wake it, and if it is closed, nobody sleeps.
            let _ = self.link.send_with_flags(&[0], libc::MSG_NOSIGNAL);
        }
    }
}
