//! The sending half of a shared-memory lane.

use std::os::fd::AsFd;
use std::rc::Rc;

use ucs::cpu::{CACHE_LINE as LINE, Stores, prefetch_for_write};
use ucs::{Result, Status};

use super::doorbells::PeerDoorbell;
use super::ping_pong::SlotRecord;
use super::prefetch_state::MOST_AHEAD;
use super::segment::{Ring, RingLimit};
use super::{MAX_MESSAGE, capabilities};
use crate::api::{
    self, Access, Atomic, Capabilities, ControlWords, Pace, Payload, Posted, RemoteKey, Rest, Slot,
};
use crate::cm;
use crate::transport::ring::{HEADER, Memory, PREFETCH_DISTANCE, SHORT, Writer, record_size};

/// The most lines of a stream's next record that are fetched ahead of a copy into the cache: a page,
/// with its headers. On a Xeon that makes a stream of 2 KiB twice as fast.
const MOST_AHEAD_CACHED: usize = 66;

pub(crate) struct Endpoint {
    writer: Writer<Ring>,
    peer_may_sleep: bool,
    /// A send was refused for lack of room, and the reader has not been seen to move since.
    blocked: bool,
    /// The kind of stores that the distance to the peer last called for.
    stores: Stores,
    bell: Rc<PeerDoorbell>,
    /// Boxed, because a lane of any transport is as large as the largest endpoint.
    cold: Box<Cold>,
}

/// The rarely used parts of an endpoint.
struct Cold {
    width: RingLimit,
    inbound: Ring,
    /// This worker may sleep, so the peer fences, and rings when it has made room.
    may_sleep: bool,
}

impl Endpoint {
    pub(super) fn new(
        [outbound, inbound]: [Ring; 2],
        bell: Rc<PeerDoorbell>,
        may_sleep: bool,
        width: RingLimit,
    ) -> Self {
        let cold = Box::new(Cold { width, inbound, may_sleep });
        let (stores, peer_may_sleep) =
            (bell.prefetch_state.distance.stores(), bell.waker.is_some());
        Self { writer: Writer::new(outbound), peer_may_sleep, blocked: false, stores, bell, cold }
    }

    /// A record of one line for which the ring has room is written here, with no call.
    #[inline(always)]
    pub fn send_inline(&mut self, id: u8, len: usize, pack: impl FnOnce(&mut Slot<'_>)) -> bool {
        let written = if len <= SHORT && self.bell.prefetch_state.turn.is_ours() {
            // SAFETY: it is this side's turn, and one line fits the ping-pong slot.
            unsafe { self.write_slot_record(id, len, pack) }
        } else {
            if len <= SHORT && self.writer.room() > PREFETCH_DISTANCE {
                ucs::cpu::prefetch_ahead_for_write::<PREFETCH_DISTANCE>(self.next_record());
            } else {
                ucs::cpu::cold_path();
                if len > SHORT || self.writer.vacancy(len).is_none() {
                    return self.send_any(id, len, pack);
                }
            }
            // SAFETY: either check shows that there is room.
            unsafe { self.write_record(id, len, pack) }
        };
        written.map(|()| self.notify_reader()).is_some()
    }

    /// Sends a record of any length, and makes room for it if the reader has left enough.
    #[inline(never)]
    fn send_any(&mut self, id: u8, len: usize, pack: impl FnOnce(&mut Slot<'_>)) -> bool {
        let prefetch_state = &self.bell.prefetch_state;
        let written = if prefetch_state.turn.is_ours() && prefetch_state.suits_ping_pong(len) {
            // SAFETY: it is this side's turn and `len` fits the ping-pong slot, as was just
            // checked.
            unsafe { self.write_slot_record(id, len, pack) }
        } else if len <= MAX_MESSAGE && (self.writer.vacancy(len).is_some() || self.make_room(len))
        {
            // SAFETY: the ring has a vacancy, or has just been given one.
            unsafe { self.write_record(id, len, pack) }
        } else {
            None
        };
        written.map(|()| self.notify_reader()).is_some()
    }

    #[inline(always)]
    fn notify_reader(&self) {
        if self.writer.memory.signals().reader_is_quiet.may_be_requested(self.peer_may_sleep) {
            self.ring_if_requested();
        }
    }

    #[inline(always)]
    fn next_record(&self) -> *mut u8 {
        self.writer.memory.at(self.writer.cursor())
    }

    /// # Safety
    /// It is this side's turn, and `capacity` bytes fit the ping-pong slot.
    #[inline(always)]
    unsafe fn write_slot_record(
        &mut self,
        id: u8,
        capacity: usize,
        pack: impl FnOnce(&mut Slot<'_>),
    ) -> Option<()> {
        // SAFETY: `capacity` bytes fit the ping-pong slot and it is this side's turn, as this
        // function requires. The peer leaves the slot alone during that turn.
        let len = unsafe {
            Slot::try_fill(Stores::PLAIN, self.writer.memory.ping_pong().1, capacity, pack)
        }?;
        let (sequence, prefetch_state) = (self.writer.skip(), &self.bell.prefetch_state);
        prefetch_state.turn.pass(
            self.writer.memory.ping_pong().0,
            sequence,
            SlotRecord { id, len },
        );
        prefetch_state.note_slot_record(record_size(len), self.writer.cursor());
        Some(())
    }

    /// # Safety
    /// The ring has a [vacancy](Writer::vacancy) for `capacity` bytes.
    #[inline(always)]
    unsafe fn write_record(
        &mut self,
        id: u8,
        capacity: usize,
        pack: impl FnOnce(&mut Slot<'_>),
    ) -> Option<()> {
        let (offset, record) = (self.writer.cursor() + HEADER, self.next_record());
        // SAFETY: the ring has room for `capacity` bytes, as this function requires, and
        // `try_fill` writes no more than that.
        let size = unsafe {
            let len = Slot::try_fill(self.stores, record.add(HEADER), capacity, pack)?;
            self.writer.commit(offset, id, len)
        };
        let next = offset - HEADER + size;
        if size <= MOST_AHEAD * LINE {
            self.bell.prefetch_state.note_record(size, next);
            self.prefetch_next(size);
            return Some(());
        }
        // Lines that will be stored past the caches are better not fetched.
        let is_streamed = size > Stores::SHORTEST && self.stores.is_streaming();
        self.bell.prefetch_state.note_record(if is_streamed { 2 * LINE } else { size }, next);
        if size <= MOST_AHEAD_CACHED * LINE && !is_streamed {
            self.prefetch_next(size);
        }
        Some(())
    }

    /// Prefetches the lines of the next record, which is likely to have the `size` of the last. The
    /// first is left out, because the reader polls it.
    #[inline(always)]
    fn prefetch_next(&self, size: usize) {
        if size > LINE && size <= self.writer.room() {
            let (record, mut offset) = (self.next_record(), LINE);
            while offset < size {
                prefetch_for_write(record.wrapping_add(offset));
                offset += LINE;
            }
        }
    }

    /// Makes room in the ring for `len` bytes, and returns whether the reader has left enough.
    #[cold]
    #[inline(never)]
    fn make_room(&mut self, len: usize) -> bool {
        if len > SHORT {
            self.bell.prefetch_state.distance.sample(self.writer.memory.position());
            self.stores = self.bell.prefetch_state.distance.stores();
        }
        self.blocked |= self.writer.reserve_asking(len, |end| self.cold.width.widen(end)).is_none();
        self.writer.vacancy(len).is_some()
    }

    /// Rings the peer's doorbell if the peer asked for that. This function cannot unwind, so a C
    /// entry point that inlines the send needs no frame for it.
    #[cold]
    #[inline(never)]
    extern "C" fn ring_if_requested(&self) {
        if self.writer.memory.signals().reader_is_quiet.is_requested(self.peer_may_sleep) {
            self.bell.ring();
        }
    }

    #[inline(always)]
    pub fn anticipate_reply(&self) {
        self.bell.prefetch_state.anticipate_reply(&self.writer.memory, false);
    }

    pub fn wake_peer(&self) {
        if let Some(session) = &self.bell.session {
            session.wake_peer();
        }
    }

    pub fn unread(&self) -> Vec<(u8, Payload<'_>)> {
        let (ring, (header, slot)) = (&self.writer.memory, self.writer.memory.ping_pong());
        let in_ring = self.writer.unreleased();
        let in_ring = in_ring.map(|(number, it)| (number, it.id, ring.at(it.offset), it.len));
        let in_slot = self.bell.prefetch_state.turn.last_passed(header);
        let mut all: Vec<_> =
            in_ring.chain(in_slot.map(|(number, it)| (number, it.id, slot, it.len))).collect();
        all.sort_by_key(|&(number, ..)| number.wrapping_sub(self.writer.sequence()));
        // SAFETY: each record lies in the ring or the slot, which stay mapped while `self` is borrowed.
        all.into_iter()
            .map(|(_, id, start, len)| (id, unsafe { Payload::new(start, len) }))
            .collect()
    }

    #[inline]
    pub fn control_words(&self) -> ControlWords<'_> {
        ControlWords {
            ours: self.writer.memory.control_words(),
            theirs: self.cold.inbound.control_words(),
        }
    }
}

impl api::Endpoint for Endpoint {
    #[inline]
    fn capabilities(&self) -> &Capabilities {
        capabilities()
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
        self.send_inline(id, capacity, pack).then_some(Posted::Done).ok_or(Status::NoResource)
    }

    #[inline(always)]
    unsafe fn put(
        &mut self,
        source: *const [u8],
        target: u64,
        key: Option<&RemoteKey>,
    ) -> Result<Posted, Status> {
        // SAFETY: `source` is readable, as this function requires.
        unsafe { key.ok_or(Status::Unsupported)?.put(source, target) }
    }

    #[inline(always)]
    unsafe fn get(
        &mut self,
        target: *mut [u8],
        source: u64,
        key: Option<&RemoteKey>,
    ) -> Result<Posted, Status> {
        // SAFETY: `target` is writable, as this function requires.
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
        if !key.allows_cpu_atomics(atomic.width) {
            let is_allowed = key.access() == Access::ReadWrite;
            return Err(if is_allowed { Status::Unsupported } else { Status::Rejected });
        }
        let word = key.locate(target, atomic.width as usize, Access::None)?;
        if !word.addr().is_multiple_of(atomic.width as usize) {
            return Err(Status::InvalidParam);
        }
        // SAFETY: the word is aligned and lies in the mapping, and `result` is writable, as this
        // function requires.
        unsafe { result.write(atomic.execute(word)) };
        Ok(Posted::Done)
    }

    fn attach(&mut self, key: &mut RemoteKey) -> Result<()> {
        if key.can_be_mapped()
            && let Some(session) = &self.bell.session
            && let Some(arena) = cm::fetch_arena(&session.address, &self.bell.network)?
        {
            key.map(arena.as_fd())?;
        }
        Ok(())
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
        if self.cold.may_sleep { Rest::Yes } else { Rest::Briefly }
    }

    fn trim(&mut self) {
        // A second `shrink` treats any empty ring as idle, which frees a wide ring sooner for a
        // peer that wants one.
        let tries = 1 + usize::from(self.cold.width.is_wanted_elsewhere());
        if let Some(unused) = (0..tries).find_map(|_| self.writer.shrink()) {
            unused.into_iter().for_each(|range| self.writer.memory.discard(range));
            self.cold.width.narrow();
        }
    }
}
