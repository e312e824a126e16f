//! One send queue: what it has posted, and the memory that holds each request's data until the
//! adapter has had it acknowledged.
//!
//! ```text
//! | Words | a small slot for each entry of the queue |
//! ```
//!
//! What does not fit a slot takes a buffer of the port's [`Outbox`].

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use ucs::{Result, Status};

use super::SEGMENT;
use super::station::{Chunk, Outlet, SEND_BUFFERS_AT_ONCE};
use crate::verbs::queues::{Backend, Completions, Operation, Segment, Sends, Work};
use crate::verbs::{Fault, Path, Pinned, warn_once};

pub(super) const SLOT: usize = 128;
/// The id of work that no queue counts.
pub(super) const UNCOUNTED: u64 = u64::MAX;

/// What the peer's adapter reads and writes.
#[repr(C, align(128))]
pub(super) struct Words {
    /// The peer's count of revocations.
    pub revocations: AtomicU64,
    /// A random number, which shows the peer that it has reached this queue pair.
    pub mark: AtomicU64,
    /// Where the peer's mark lands.
    pub echo: AtomicU64,
}

/// What a work request is for.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Message,
    /// Of the transport itself.
    Control,
    /// A put that was reported done, so that only a flush can tell of its failure.
    CopiedPut {
        address: u64,
        key: u32,
    },
    /// A piece of the access with this number, from or to the user's memory.
    Part(u64),
    /// A get or an atomic, whose result is copied to the target.
    Fetch {
        access: u64,
        target: *mut u8,
    },
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub purpose: Purpose,
    pub what: &'static str,
    pub len: u32,
    pub place: Place,
}

/// Room for the data of a work request.
#[derive(Clone, Copy)]
pub(super) struct Place {
    address: u64,
    key: u32,
    is_buffer: bool,
}

impl Place {
    pub const NONE: Self = Self { address: 0, key: 0, is_buffer: false };

    #[inline(always)]
    pub fn start(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    #[inline(always)]
    pub fn first(self, len: usize) -> Segment {
        Segment { address: self.address, len: len as u32, key: self.key }
    }
}

/// The worker's side of an [`Outlet`].
pub(super) struct Outbox<B: Backend> {
    pub completions: B::Completions,
    /// How much more work may be posted. When a queue pair fails, all of its work gets a
    /// completion, so even that which asks for none takes room.
    room: usize,
    /// With less room than this, all work asks for a completion, so idle lanes cannot hold it all.
    scarce: usize,
    free: Vec<Place>,
    chunks: Vec<Chunk>,
    pub outlet: Arc<Outlet<B>>,
}

impl<B: Backend> Outbox<B> {
    pub fn new(outlet: Arc<Outlet<B>>) -> Result<Self> {
        // The rest is for the trials of new connections.
        let room = outlet.completions.entries as usize / 16 * 15;
        let completions = B::Completions::new(outlet.completions.cq.clone())?;
        let free = outlet.first_buffers.buffers().map(Self::place_of).collect();
        Ok(Self { completions, room, scarce: room / 2, free, chunks: Vec::new(), outlet })
    }

    fn place_of(buffer: Segment) -> Place {
        Place { address: buffer.address, key: buffer.key, is_buffer: true }
    }

    pub fn is_short(&self) -> bool {
        self.room < self.scarce || self.free.is_empty()
    }

    #[cold]
    fn grow(&mut self) -> Option<Place> {
        let chunk = Chunk::new(&self.outlet.port.device.pd, SEND_BUFFERS_AT_ONCE)
            .inspect_err(|error| warn_once("buffers", format_args!("{error}; sends may be slow")))
            .ok()?;
        self.free.extend(chunk.buffers().map(Self::place_of));
        self.chunks.push(chunk);
        self.free.pop()
    }

    #[inline(always)]
    pub fn release(&mut self, place: Place) {
        self.room += 1;
        if place.is_buffer {
            self.free.push(place);
        }
    }
}

/// A queue pair and its memory, as the service thread has connected them.
pub(super) struct Wire<B: Backend> {
    pub sends: B::Sends,
    pub memory: Pinned,
    pub outlet: Arc<Outlet<B>>,
    /// A power of two.
    pub depth: usize,
}

impl<B: Backend> Wire<B> {
    #[inline(always)]
    pub fn words(&self) -> &Words {
        // SAFETY: the memory starts with room for them, and any bits are their value.
        unsafe { &*self.memory.start().cast() }
    }

    /// The work that reads the mark of the peer's [`Words`]. Its completion also shows that all
    /// earlier writes are in the peer's memory, which their own does not.
    pub fn echo(&self, far: &Far) -> (Operation, Segment) {
        let address = far.words + std::mem::offset_of!(Words, mark) as u64;
        let echo =
            Segment::new(self.words().echo.as_ptr().cast(), size_of::<u64>(), self.memory.mr.lkey);
        (Operation::Read { address, key: far.key }, echo)
    }
}

/// The other end of a queue pair.
#[derive(Clone)]
pub(super) struct Far {
    pub path: Path,
    pub qp: u32,
    /// The address of its [`Words`], and their key.
    pub words: u64,
    pub key: u32,
}

pub(super) struct Queue<B: Backend> {
    /// The numbers of work requests that were queued, that the adapter was given, that a completion
    /// will cover, and that one has covered.
    pub pushed: u64,
    pub rung: u64,
    pub signalled: u64,
    pub completed: u64,
    /// Something that is not rung yet is waited for, or holds a buffer.
    pub wants_signal: bool,
    moderation: u64,
    max_inline: usize,
    /// The high half of its work's ids.
    name: u64,
    /// The index of its [`Outbox`].
    pub outbox: usize,
    log: Box<[Entry]>,
    pub wire: Wire<B>,
    pub far: Far,
}

impl<B: Backend> Queue<B> {
    pub fn new(wire: Wire<B>, far: Far, outbox: usize, name: u32, moderation: usize) -> Self {
        let idle = Entry { purpose: Purpose::Control, what: "", len: 0, place: Place::NONE };
        let (pushed, rung, signalled, completed, wants_signal) = Default::default();
        Self {
            pushed,
            rung,
            signalled,
            completed,
            wants_signal,
            moderation: moderation.min(wire.depth / 2) as u64,
            max_inline: wire.sends.qp().max_inline,
            name: u64::from(name) << 32,
            outbox,
            log: vec![idle; wire.depth].into(),
            wire,
            far,
        }
    }

    #[inline(always)]
    fn index(&self, number: u64) -> usize {
        number as usize & (self.log.len() - 1)
    }

    /// One entry is left to the connection's trial, which gets no completion.
    #[inline(always)]
    pub fn has_room(&self, outbox: &Outbox<B>) -> bool {
        self.pushed - self.completed + 1 < self.log.len() as u64 && outbox.room > 0
    }

    pub fn is_idle(&self) -> bool {
        self.completed == self.pushed
    }

    /// Room for the next request and up to a [`SEGMENT`] of its data, which must then be pushed.
    #[inline(always)]
    pub fn reserve(&mut self, outbox: &mut Outbox<B>, len: usize) -> Result<Place, Status> {
        debug_assert!(len <= SEGMENT);
        if !self.has_room(outbox) {
            return Err(Status::NoResource);
        }
        if len > SLOT {
            self.wants_signal = true;
            return outbox.free.pop().or_else(|| outbox.grow()).ok_or(Status::NoResource);
        }
        let memory = &self.wire.memory;
        let start = memory.start().addr() + size_of::<Words>() + self.index(self.pushed) * SLOT;
        Ok(Place { address: start as u64, key: memory.mr.lkey, is_buffer: false })
    }

    /// # Safety
    /// The queue has room. The data lies in `place`, or stays valid until the work is complete.
    #[inline(always)]
    pub unsafe fn push(
        &mut self,
        outbox: &mut Outbox<B>,
        (operation, data): (Operation, [Segment; 2]),
        place: Place,
        purpose: Purpose,
    ) {
        let len = data[0].len + data[1].len;
        let (what, is_outbound) = match operation {
            Operation::Send => ("a send", true),
            Operation::Write { .. } => ("an RDMA write", true),
            Operation::Read { .. } => ("an RDMA read", false),
            Operation::Add { .. } | Operation::CompareSwap { .. } => ("an atomic", false),
        };
        let (id, is_inline) =
            (self.name | self.pushed & 0xffff_ffff, is_outbound && len as usize <= self.max_inline);
        // SAFETY: the caller's promise.
        unsafe { self.wire.sends.push(Work { id, operation, data, is_inline }) };
        self.log[self.index(self.pushed)] = Entry { purpose, what, len, place };
        self.pushed += 1;
        outbox.room -= 1;
    }

    /// Pushes an [echo](Wire::echo), if there is room.
    pub fn push_echo(&mut self, outbox: &mut Outbox<B>) -> bool {
        let ((operation, echo), has_room) = (self.wire.echo(&self.far), self.has_room(outbox));
        if has_room {
            // SAFETY: the echo lands in the queue's own memory.
            unsafe {
                self.push(outbox, (operation, [echo, Segment::NONE]), Place::NONE, Purpose::Control)
            };
            self.wants_signal = true;
        }
        has_room
    }

    /// Gives the adapter what was pushed. After a failure, the queue is of no more use.
    #[inline(always)]
    pub fn ring(&mut self, outbox: &Outbox<B>) -> Result<(), Fault> {
        if self.rung == self.pushed {
            return Ok(());
        }
        let is_due = self.pushed - self.signalled >= self.moderation || outbox.room < outbox.scarce;
        let signal = std::mem::take(&mut self.wants_signal) || is_due;
        self.wire.sends.ring(signal)?;
        self.rung = self.pushed;
        if signal {
            self.signalled = self.pushed;
        }
        Ok(())
    }

    /// How many requests a completion covers. It is none for work that is not outstanding here.
    #[inline(always)]
    pub fn covered_by(&self, id: u64, qp: u32) -> u64 {
        let count = u64::from((id as u32).wrapping_sub(self.completed as u32)) + 1;
        if qp == self.wire.sends.qp().number && count <= self.rung - self.completed {
            count
        } else {
            0
        }
    }

    /// The oldest request that is outstanding.
    #[inline(always)]
    pub fn oldest(&self) -> Entry {
        self.log[self.index(self.completed)]
    }

    /// Counts that one as complete, and frees what it held.
    #[inline(always)]
    pub fn pop(&mut self, outbox: &mut Outbox<B>) {
        outbox.release(self.oldest().place);
        self.completed += 1;
    }

    /// The places of all that is outstanding.
    pub fn places(&self) -> Vec<Place> {
        (self.completed..self.pushed).map(|number| self.log[self.index(number)].place).collect()
    }
}
