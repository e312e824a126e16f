//! The sending half of a shared-memory lane.

use std::os::fd::AsFd;
use std::rc::Rc;

use ucs::{Result, Status};

use super::bell::Bell;
use super::ring::{HEADER, PREFETCH_DISTANCE, Writer};
use super::segment::Ring;
use super::width::Width;
use super::{CAPABILITIES, MAX_MESSAGE};
use crate::{
    Address, Atomic, Board, Capabilities, Pace, Posted, RemoteKey, Rest, Slot, contract, link,
};

pub(crate) struct Endpoint {
    writer: Writer<Ring>,
    peer_may_sleep: bool,
    /// A send was refused for lack of room, and the reader has not been seen to move since.
    blocked: bool,
    bell: Rc<Bell>,
    /// It is apart since a lane of any transport is as large as the largest.
    far: Box<Far>,
}

/// The other side, and what else is seldom needed.
struct Far {
    width: Width,
    inbound: Ring,
    address: Address,
}

impl Endpoint {
    pub(super) fn new(
        [outbound, inbound]: [Ring; 2],
        bell: Rc<Bell>,
        peer_may_sleep: bool,
        peer: Address,
        width: Width,
    ) -> Self {
        let far = Box::new(Far { width, inbound, address: peer });
        Self { writer: Writer::new(outbound), peer_may_sleep, blocked: false, bell, far }
    }

    #[inline(always)]
    pub fn send_inline(&mut self, id: u8, len: usize, pack: impl FnOnce(&mut Slot<'_>)) -> bool {
        let Some(offset) = self.writer.vacancy(len) else { return false };
        // SAFETY: there is room for `len` bytes at the offset.
        unsafe { self.write(id, offset, len, pack) };
        true
    }

    /// # Safety
    /// `capacity` bytes are reserved at `offset`.
    #[inline(always)]
    unsafe fn write(
        &mut self,
        id: u8,
        offset: usize,
        capacity: usize,
        pack: impl FnOnce(&mut Slot<'_>),
    ) {
        let record = self.writer.memory.at(offset - HEADER);
        if self.writer.is_clear_ahead() {
            ucs::cpu::prefetch_ahead_for_write::<PREFETCH_DISTANCE>(record);
        }
        // SAFETY: the caller's promise; a slot is filled with at most its capacity.
        let size = unsafe {
            let len = Slot::fill(record.add(HEADER), capacity, pack);
            self.writer.commit(offset, id, len)
        };
        self.bell.reply_address.set(record.addr() + size);
        if self.writer.memory.signals().reader_is_quiet.may_be_requested(self.peer_may_sleep) {
            self.ring_if_requested();
        }
    }

    /// It cannot unwind, so a C entry point that inlines the send needs no frame for it.
    #[cold]
    #[inline(never)]
    extern "C" fn ring_if_requested(&self) {
        if self.writer.memory.signals().reader_is_quiet.is_requested(self.peer_may_sleep) {
            self.bell.ring();
        }
    }
}

impl contract::Endpoint for Endpoint {
    #[inline]
    fn capabilities(&self) -> &Capabilities {
        &CAPABILITIES
    }

    #[inline(always)]
    fn send(
        &mut self,
        id: u8,
        capacity: usize,
        _: Pace,
        pack: impl FnOnce(&mut Slot<'_>),
    ) -> Result<Posted, Status> {
        if capacity > MAX_MESSAGE {
            return Err(Status::InvalidParam);
        }
        let offset = self.writer.reserve_asking(capacity, || self.far.width.widen());
        self.blocked |= offset.is_none();
        // SAFETY: `capacity` bytes were just reserved.
        unsafe { self.write(id, offset.ok_or(Status::NoResource)?, capacity, pack) };
        Ok(Posted::Done)
    }

    #[inline(always)]
    unsafe fn put(
        &mut self,
        source: *const [u8],
        target: u64,
        key: Option<&RemoteKey>,
    ) -> Result<Posted, Status> {
        // SAFETY: the caller's promise.
        unsafe { key.ok_or(Status::Unsupported)?.put(source, target) }
    }

    #[inline(always)]
    unsafe fn get(
        &mut self,
        target: *mut [u8],
        source: u64,
        key: Option<&RemoteKey>,
    ) -> Result<Posted, Status> {
        // SAFETY: the caller's promise.
        unsafe { key.ok_or(Status::Unsupported)?.get(target, source) }
    }

    #[inline(always)]
    unsafe fn atomic(
        &mut self,
        atomic: Atomic,
        target: u64,
        key: &RemoteKey,
        result: *mut u64,
    ) -> Result<Posted, Status> {
        // SAFETY: the caller's promise.
        unsafe { key.atomic(atomic, target, result) }
    }

    fn attach(&mut self, key: &mut RemoteKey) -> Result<()> {
        if key.can_be_mapped() {
            key.map(link::fetch_arena(&self.far.address, &self.bell.network)?.as_fd())?;
        }
        Ok(())
    }

    #[inline(always)]
    fn anticipate_reply(&self) {
        self.bell.anticipate_reply();
    }

    fn arm(&mut self) -> Rest {
        if !self.blocked {
            return Rest::Yes;
        }
        self.writer.memory.signals().writer_wants_room.request();
        if self.writer.reader_has_moved() {
            self.blocked = false;
            return Rest::No;
        }
        Rest::Yes
    }

    fn trim(&mut self) {
        // To a second call, any ring that is empty looks idle.
        let tries = 1 + usize::from(self.far.width.is_envied());
        if let Some(unused) = (0..tries).find_map(|_| self.writer.shrink()) {
            unused.into_iter().for_each(|range| self.writer.memory.discard(range));
            self.far.width.narrow();
        }
    }

    #[inline]
    fn board(&self) -> Option<Board<'_>> {
        Some(Board { ours: self.writer.memory.board(), theirs: self.far.inbound.board() })
    }
}
