//! The owner's half of the lock under which a peer on this host accesses regions through CMA while
//! the owner is stopped.
//!
//! The peer's *writes*, which are its puts and atomics, are numbered in the order of their messages.
//! The owner publishes the number of each before it executes it, and then looks at the lock. The peer
//! takes the lock, sees that every thread of the owner is stopped, and then reads those numbers. A
//! stop is a memory barrier, so the owner needs none. The peer executes the puts that the owner has
//! not begun, and leaves the number of the last one, up to which the owner skips them.
//!
//! Each connection has a gate. A context has one more for the peers that have no connection yet, and
//! so no writes: its lock only keeps regions from being freed. Those peers take turns at it.

use std::process;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, compiler_fence, fence};
use std::time::Duration;

use ucs::Result;
use zerocopy::{FromBytes, IntoBytes};

use super::Label;
use crate::api::{GateId, Process, StaticTable, TableEntry, random};

const LOOK_AGAIN: Duration = Duration::from_micros(50);

/// Once this is full, a further peer waits for a stopped owner.
static GATES: StaticTable<GateWords<AtomicU64>, { 1 << 14 }> = StaticTable::new();

/// What the two sides share, in the owner's memory.
#[derive(Default, FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct GateWords<W> {
    /// A random number that tells this gate from the entry's earlier ones.
    pub name: W,
    /// How many writes the owner has begun and ended. They differ for good once the gate is closed.
    pub begun: W,
    pub ended: W,
    /// The peer writes these three. While it has the lock, that is the gate's name, at a context's gate
    /// XORed with the peer's process id. `skipped` is the number of its last put.
    pub lock: W,
    pub skipped: W,
    pub was_locked: W,
    /// How many refusals of writes the owner has sent, or queued for sending.
    pub refusals: W,
    /// Where the owner has its table of labels.
    pub labels: W,
    /// Zero at a context's gate.
    peer_pid: W,
    own_pid: W,
}

impl TableEntry for GateWords<AtomicU64> {
    const FREE: Self = Self {
        name: AtomicU64::new(0),
        begun: AtomicU64::new(0),
        ended: AtomicU64::new(0),
        lock: AtomicU64::new(0),
        skipped: AtomicU64::new(0),
        was_locked: AtomicU64::new(0),
        refusals: AtomicU64::new(0),
        labels: AtomicU64::new(0),
        peer_pid: AtomicU64::new(0),
        own_pid: AtomicU64::new(0),
    };

    fn owner(&self) -> &AtomicU64 {
        &self.name
    }
}

impl GateWords<AtomicU64> {
    #[inline(always)]
    fn wait_for_peer(&self) {
        if self.lock.load(Acquire) != 0 {
            self.wait_for_unlock();
        }
    }

    #[cold]
    fn wait_for_unlock(&self) {
        loop {
            let lock = self.lock.load(Acquire);
            // A peer that was late has written the name of an earlier gate. The child of a fork has a
            // copy of the lock, which no peer releases.
            let is_held = u32::try_from(lock ^ self.name.load(Relaxed)).is_ok_and(|pid| {
                let peer = Process::visible(pid | self.peer_pid.load(Relaxed) as u32);
                self.own_pid.load(Relaxed) == u64::from(process::id())
                    && peer.has_ended() != Some(true)
            });
            if lock == 0
                || !is_held && self.lock.compare_exchange(lock, 0, Acquire, Relaxed).is_ok()
            {
                return;
            }
            std::thread::sleep(LOOK_AGAIN);
        }
    }
}

/// Waits until no peer accesses a region whose label was wiped before this call.
pub(super) fn wait_for_peers() {
    fence(SeqCst);
    GATES.used().iter().for_each(GateWords::wait_for_peer);
}

/// A gate. Only the worker of its connection passes writes through it.
#[derive(Clone)]
pub struct WriteGate {
    /// A copy of the claim's reference, which saves each write a load.
    words: &'static GateWords<AtomicU64>,
    _claim: Arc<Claim>,
}

struct Claim {
    words: &'static GateWords<AtomicU64>,
    index: usize,
}

impl WriteGate {
    /// The gate is `None` if the table is full, and its id then has the address zero.
    pub(crate) fn new(peer_pid: u32) -> Result<(Option<Self>, GateId)> {
        let name = random()? | 1 << 63;
        let Some(index) = GATES.claim(|_| name) else {
            return Ok((None, GateId { address: 0, name }));
        };
        let words @ GateWords { begun, ended, lock, skipped, refusals, .. } = GATES.get(index);
        [begun, ended, lock, skipped, refusals].iter().for_each(|word| word.store(0, Relaxed));
        words.labels.store(Label::table_address(), Relaxed);
        words.own_pid.store(process::id().into(), Relaxed);
        words.peer_pid.store(peer_pid.into(), SeqCst);
        let address = std::ptr::from_ref(words).expose_provenance() as u64;
        Ok((
            Some(Self { words, _claim: Arc::new(Claim { words, index }) }),
            GateId { address, name },
        ))
    }

    /// Begins the peer's next write, and returns false if the peer has executed that itself.
    #[inline(always)]
    pub fn begin(&self) -> bool {
        let (words, number) = (self.words, self.words.begun.load(Relaxed) + 1);
        words.begun.store(number, Relaxed);
        compiler_fence(SeqCst);
        words.wait_for_peer();
        number > words.skipped.load(Relaxed)
    }

    /// Ends a write that was begun.
    #[inline(always)]
    pub fn end(&self) {
        self.words.ended.store(self.words.ended.load(Relaxed).wrapping_add(1), Release);
    }

    /// Counts a refusal that is about to be sent. The peer takes no lock until it has that.
    pub fn count_refusal(&self) {
        self.words.refusals.fetch_add(1, SeqCst);
    }

    /// Whether the peer has had the lock since the last call. It may then have completed a flush by itself.
    pub fn take_was_locked(&self) -> bool {
        self.words.was_locked.swap(0, SeqCst) != 0
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.words.ended.store(1 << 63, SeqCst);
        fence(SeqCst);
        self.words.wait_for_peer();
        GATES.release(self.index, self.words.name.load(Relaxed));
    }
}
