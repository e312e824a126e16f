//! The receiving side of shared memory: which rings are polled, and which wait for the doorbell.
//!
//! A peer that rings is polled from then on, if there is room among the busy ones. One that stays
//! silent for a tick is asked to ring again, and is polled for one more tick, since its writer does
//! not fence and may have missed the request. Each tick also looks at one quiet ring in turn, so
//! even a request that is missed for longer than that loses nothing.
//!
//! Between near cores, a stream of small messages is limited by this side's instructions, and not
//! by memory.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;

use socket2::Socket;
use ucs::cpu::{CACHE_LINE as LINE, prefetch};
use ucs::sync::atomic::Ordering;
use ucs::time::{self, Ticks};
use ucs::{Error, Result, Status};

use super::doorbell::BITS;
use super::doorbells::{DoorbellNumber, DoorbellPage, PeerDoorbell};
use super::ping_pong::{self, SlotRecord};
use super::prefetch_state::MOST_AHEAD;
use super::segment::{Permits, Ring, RingLimit};
use super::{Endpoint, Settings};
use crate::api::{self, Flow, Payload, Rest, SessionId, Sink, Token};
use crate::cm::{Delivery, LaneHandle, NewLane, Session};
use crate::transport::ring::{
    Corrupt, HEADER, Memory, Reader, Record, SHORT, StopReason, record_size,
};

/// The most bytes that one progress reads from one ring.
const BYTES_PER_POLL: usize = 16 << 10;
/// How long a reader leaves a ring alone after it has caught up with a stream.
const BACKOFF_NANOS: u64 = 200;

/// How long a record may take to become visible, if its writer has not fenced.
const SETTLE_NANOS: u64 = 100_000;

/// How far a reader fetches ahead once it has found more than one record.
const READ_AHEAD_LINES: usize = 12;

/// How much of a record from a far core is fetched at once if a reply may be waiting for it.
const FAR_AHEAD_LINES: usize = 64;

/// Starts to fetch that many lines after the one at `address`.
#[inline(always)]
fn fetch_lines(address: *const u8, count: usize) {
    (1..count + 1).for_each(|line| prefetch(address.wrapping_add(line * LINE)));
}

/// What the traffic with a peer has been like since its last record.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Traffic {
    /// This side has sent nothing.
    Stream,
    /// This side has sent, and then waited.
    PingPong,
    Mixed,
}

/// Both halves of a new lane.
pub(crate) struct Opened {
    pub(super) outbound: Ring,
    pub(super) inbound: Ring,
    pub(super) number: DoorbellNumber,
    pub(super) bell: PeerDoorbell,
}

impl NewLane for Opened {
    fn take_handle(&mut self) -> Option<Box<dyn LaneHandle>> {
        Some(Box::new(self.outbound.clone()))
    }
}

impl LaneHandle for Ring {
    /// The goodbye is a flag beside the ring, which may be full. The peer reads it only once the
    /// session has ended, so the lane can still be used after it is set.
    fn leave(&mut self, _: SessionId) -> Delivery {
        self.signals().goodbye.store(1, Ordering::Release);
        Delivery::Complete
    }
}

/// The receiving half of a lane.
struct Inbound {
    reader: Reader<Ring>,
    token: Token,
    /// When the reader last caught up with a stream, until its backoff is over.
    caught_up_at: Option<Ticks>,
    /// The last poll found nothing.
    was_waiting: bool,
    peer_may_sleep: bool,
    /// The peer was asked to ring.
    was_asked_to_ring: bool,
    corrupt: bool,
    sequence_at_tick: u32,
    number: DoorbellNumber,
    bell: Rc<PeerDoorbell>,
    outbound: Ring,
    session: Session,
}

impl Inbound {
    #[inline(always)]
    fn poll<H: Sink>(&mut self, handler: &mut H) -> usize {
        if self.caught_up_at.is_some() && self.is_backing_off() {
            // A caller may take zero to mean that nothing has arrived.
            return 1;
        }
        let prefetch_state = &self.bell.prefetch_state;
        let Some(record @ Record { id, offset, len }) = self.reader.peek() else {
            let is_backing_off = prefetch_state.is_backing_off(&self.outbound);
            let Some(slot_record) = (!is_backing_off).then(|| self.slot_record()).flatten() else {
                self.was_waiting = true;
                return is_backing_off.into();
            };
            if !H::defers(slot_record.id) {
                prefetch_state.anticipate_reply(&self.outbound, true);
            }
            self.was_waiting = false;
            return self.deliver_slot_record(slot_record, handler);
        };
        let traffic = match (prefetch_state.has_sent(), std::mem::take(&mut self.was_waiting)) {
            (false, _) => Traffic::Stream,
            (true, true) => Traffic::PingPong,
            (true, false) => Traffic::Mixed,
        };
        if traffic != Traffic::Stream {
            if len > SHORT {
                let most =
                    if prefetch_state.distance.is_far() { FAR_AHEAD_LINES } else { MOST_AHEAD };
                fetch_lines(self.reader.memory.at(offset), (record_size(len) / LINE - 1).min(most));
            }
            prefetch_state.note_ring_record(len);
            if !H::defers(id) {
                prefetch_state.anticipate_reply(&self.outbound, false);
            }
        }
        // Most polls find one record, and are spared the setting up of a loop.
        let mut delivered = 0;
        if self.reader.take(record) {
            // SAFETY: the record lies in the ring, which stays mapped during the call.
            let payload = unsafe { Payload::new(self.reader.memory.at(offset), len) };
            // Looking for a second record is a cache miss, which would come before the reply.
            if handler.message(self.token, id, payload) == Flow::Pause
                || traffic == Traffic::PingPong
                || len > BYTES_PER_POLL / 2
                || !self.reader.has_record()
            {
                if self.reader.has_read_a_batch() {
                    self.publish_if_due(traffic);
                }
                return 1;
            }
            delivered = 1;
        }
        self.consume(handler, traffic, delivered)
    }

    /// The next record, if it is in the ping-pong slot.
    #[inline(always)]
    fn slot_record(&self) -> Option<SlotRecord> {
        self.bell.prefetch_state.turn.peek(self.reader.memory.ping_pong().0, self.reader.sequence())
    }

    fn has_record(&self) -> bool {
        self.reader.has_record() || self.slot_record().is_some()
    }

    /// Delivers the record in the ping-pong slot, or else some of the records in the ring.
    fn collect<H: Sink>(&mut self, handler: &mut H) -> usize {
        match self.slot_record() {
            Some(slot_record) => self.deliver_slot_record(slot_record, handler),
            None => self.consume(handler, Traffic::Mixed, 0),
        }
    }

    /// Delivers the record in the ping-pong slot. A short one is copied first, which frees the slot
    /// for the handler's own reply.
    #[inline(never)]
    fn deliver_slot_record<H: Sink>(&mut self, record: SlotRecord, handler: &mut H) -> usize {
        let SlotRecord { id, len } = record;
        if len > ping_pong::ROOM {
            return self.give_up();
        }
        let (mut start, mut copy) =
            (self.reader.memory.ping_pong().1, MaybeUninit::<[u8; SHORT]>::uninit());
        let prefetch_state = &self.bell.prefetch_state;
        if len <= SHORT {
            // SAFETY: the ping-pong slot and the copy each hold at least `SHORT` bytes.
            unsafe { ucs::cpu::copy(start, copy.as_mut_ptr().cast(), SHORT) };
            start = copy.as_mut_ptr().cast();
            prefetch_state.turn.take();
        } else {
            fetch_lines(start, record_size(len) / LINE - 1);
        }
        self.reader.skip();
        // SAFETY: the bytes lie in the ping-pong slot, which stays mapped during the call, or in
        // the copy.
        _ = handler.message(self.token, id, unsafe { Payload::new(start, len) });
        if len > SHORT {
            prefetch_state.turn.take();
        }
        1
    }

    #[inline(never)]
    fn is_backing_off(&mut self) -> bool {
        self.caught_up_at.take_if(|then| then.has_aged(time::roughly(BACKOFF_NANOS)));
        self.caught_up_at.is_some()
    }

    /// Delivers some records, and returns their number with that of those `delivered` just before.
    #[inline(never)]
    fn consume<H: Sink>(&mut self, handler: &mut H, traffic: Traffic, delivered: usize) -> usize {
        let (start, before) = (self.reader.memory.at(0), self.reader.sequence());
        let mut recipient = handler.recipient(self.token);
        let budget = if traffic == Traffic::PingPong { 0 } else { BYTES_PER_POLL };
        let mut fetch_after = if delivered > 0 { 0 } else { self.reader.cursor() + HEADER };
        let end = self.reader.read(
            budget,
            #[inline(always)]
            |Record { id, offset, len }| {
                // Each header says where the next is, so the CPU cannot overlap their misses by
                // itself.
                if offset > fetch_after {
                    fetch_after = offset + READ_AHEAD_LINES / 2 * LINE;
                    fetch_lines(start.wrapping_add(offset), READ_AHEAD_LINES);
                }
                // SAFETY: a record lies in the ring, which stays mapped during the call.
                recipient(id, unsafe { Payload::new(start.add(offset), len) }) == Flow::Continue
            },
        );
        let events = delivered + self.reader.sequence().wrapping_sub(before) as usize;
        match end {
            // A reader that closely follows a streaming writer takes each cache line away while it
            // is being written, which slows both.
            Ok(StopReason::Empty) if traffic == Traffic::Stream && events > 1 => {
                self.caught_up_at = Some(Ticks::now())
            }
            Ok(_) => {}
            Err(Corrupt) => return self.give_up(),
        }
        if self.reader.has_read_a_batch() {
            self.publish_if_due(traffic);
        }
        events
    }

    #[inline(never)]
    fn publish_if_due(&mut self, traffic: Traffic) {
        if self.reader.should_publish(traffic != Traffic::PingPong) {
            self.publish();
        }
    }

    #[inline(always)]
    fn publish(&mut self) {
        self.reader.publish();
        let wants_room = &self.reader.memory.signals().writer_wants_room;
        if self.peer_may_sleep && wants_room.is_requested(true) {
            wants_room.withdraw();
            self.bell.ring();
        }
    }

    #[cold]
    fn give_up(&mut self) -> usize {
        if !std::mem::replace(&mut self.corrupt, true) {
            let why = format!("{} has damaged the memory that it shares", self.session.peer);
            self.session.end(Error::new(Status::IoError, why));
        }
        0
    }

    fn ask_to_ring(&mut self) {
        self.was_asked_to_ring = true;
        self.publish();
        self.reader.memory.signals().reader_is_quiet.request();
    }

    fn stop_ringing(&mut self) {
        self.was_asked_to_ring = false;
        self.reader.memory.signals().reader_is_quiet.withdraw();
    }
}

pub(crate) struct Interface {
    busy: Vec<Inbound>,
    page: DoorbellPage,
    /// The peers that are not polled, by doorbell number. A busy peer's entry is `None`.
    quiet: Vec<Option<Inbound>>,
    numbers: HashMap<SessionId, usize>,
    max_busy: usize,
    next_to_check: usize,
    /// When arming last asked a peer to ring.
    asked_at: Ticks,
    permits: Rc<Permits>,
    /// `None` if the worker never sleeps.
    sleeper: Option<Socket>,
}

impl Interface {
    pub(super) fn new(page: DoorbellPage, settings: &Settings, sleeper: Option<Socket>) -> Self {
        Self {
            busy: Vec::new(),
            page,
            quiet: Vec::new(),
            numbers: HashMap::new(),
            max_busy: settings.polled_peers,
            next_to_check: 0,
            asked_at: Ticks::default(),
            permits: Permits::new(settings.wide_rings, settings.ring_size.0.next_power_of_two()),
            sleeper,
        }
    }

    pub fn adopt(&mut self, opened: Opened, session: &Session) -> Result<Endpoint> {
        let Opened { outbound, inbound, number, mut bell } = opened;
        bell.session = Some(session.clone());
        let (index, peer_may_sleep, bell) = (number.value, bell.waker.is_some(), Rc::new(bell));
        let rings = [outbound.clone(), inbound.clone()];
        let width = RingLimit::new(self.permits.clone());
        let endpoint = Endpoint::new(rings, bell.clone(), self.sleeper.is_some(), width);
        if self.quiet.len() <= index {
            self.quiet.resize_with(index + 1, || None);
        }
        self.numbers.insert(session.id, index);
        self.quiet[index] = Some(Inbound {
            reader: Reader::new(inbound),
            token: 0,
            caught_up_at: None,
            was_waiting: false,
            peer_may_sleep,
            was_asked_to_ring: true,
            corrupt: false,
            sequence_at_tick: 0,
            number,
            bell,
            outbound,
            session: session.clone(),
        });
        // The peer may have rung before its number meant anything here.
        self.remind(index);
        Ok(endpoint)
    }

    /// Rings this worker's own doorbell for a peer.
    fn remind(&self, number: usize) {
        // A sleeper on another thread is woken by whatever made this thread find work.
        self.page.doorbell().remind(number);
    }

    fn find(&mut self, session: SessionId) -> Option<&mut Inbound> {
        let number = *self.numbers.get(&session)?;
        let quiet = self.quiet.get_mut(number)?.as_mut();
        quiet.or_else(|| self.busy.iter_mut().find(|busy| busy.number.value == number))
    }

    fn retire(&mut self, selected: impl FnMut(&mut Inbound) -> bool) {
        for inbound in self.busy.extract_if(.., selected) {
            let number = inbound.number.value;
            self.quiet[number] = Some(inbound);
        }
    }

    #[inline(never)]
    fn answer_doorbell<H: Sink>(&mut self, handler: &mut H) -> usize {
        let Self { busy, page, quiet, max_busy, .. } = self;
        let mut events = 0;
        page.doorbell().answer(|bit| {
            // A peer that is still polled would otherwise ring for each message until the next tick.
            let rung = busy.iter_mut().filter(|it| it.was_asked_to_ring && it.number.value == bit);
            rung.for_each(Inbound::stop_ringing);
            for place in quiet.iter_mut().skip(bit).step_by(BITS) {
                let Some(inbound) = place else { continue };
                let found = inbound.collect(handler);
                events += found;
                if found > 0 && busy.len() < *max_busy {
                    inbound.stop_ringing();
                    busy.extend(place.take());
                    continue;
                }
                inbound.publish();
                if inbound.has_record() && !inbound.corrupt {
                    let _ = page.doorbell().ring(bit);
                }
            }
        });
        events
    }
}

impl api::Interface for Interface {
    #[inline(always)]
    fn progress<H: Sink>(&mut self, handler: &mut H) -> usize {
        let mut events = 0;
        for inbound in &mut self.busy {
            events += inbound.poll(handler);
        }
        if self.page.doorbell().was_rung() {
            events += self.answer_doorbell(handler);
        }
        events
    }

    fn tick(&mut self) {
        self.retire(|inbound| {
            let sequence = inbound.reader.sequence();
            let silent = std::mem::replace(&mut inbound.sequence_at_tick, sequence) == sequence;
            match (silent && !inbound.has_record(), inbound.was_asked_to_ring) {
                (true, true) => return true,
                (true, false) => inbound.ask_to_ring(),
                (false, true) => inbound.stop_ringing(),
                (false, false) => {}
            }
            false
        });
        self.next_to_check = (self.next_to_check + 1) % self.quiet.len().max(1);
        if let Some(Some(inbound)) = self.quiet.get(self.next_to_check)
            && inbound.has_record()
        {
            self.remind(self.next_to_check);
        }
    }

    fn arm(&mut self) -> Rest {
        if let Some(sleeper) = &self.sleeper {
            // Takes the bytes that have woken the worker.
            let _ = sleeper.recv_with_flags(&mut [MaybeUninit::uninit(); 512], libc::MSG_DONTWAIT);
        }
        if self.busy.iter().any(|inbound| !inbound.was_asked_to_ring) {
            self.asked_at = Ticks::now();
        }
        // Only the peers of a worker that may sleep fence. Any other may miss the request while its
        // record is on the way, so its ring is looked at once more.
        let is_settled =
            self.sleeper.is_some() || self.asked_at.has_aged(time::roughly(SETTLE_NANOS));
        let mut has_record = false;
        self.retire(|inbound| {
            inbound.ask_to_ring();
            has_record |= inbound.has_record();
            is_settled && !inbound.has_record()
        });
        match (!has_record && self.page.doorbell().fall_asleep(), self.busy.is_empty()) {
            (false, _) => Rest::No,
            (true, false) => Rest::Briefly,
            (true, true) => Rest::Yes,
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.sleeper.as_ref().map(AsFd::as_fd)
    }

    fn drain<H: Sink>(&mut self, session: SessionId, handler: &mut H) -> bool {
        let Some(inbound) = self.find(session) else { return false };
        // A peer that has closed left at most one full ring. A peer that still writes is not waited
        // for.
        for _ in 0..inbound.reader.memory.capacity() / LINE {
            if inbound.corrupt || !inbound.has_record() {
                break;
            }
            inbound.collect(handler);
        }
        !inbound.corrupt && inbound.reader.memory.signals().goodbye.load(Ordering::Acquire) != 0
    }

    fn close(&mut self, session: SessionId) {
        let Some(number) = self.numbers.remove(&session) else { return };
        self.retire(|inbound| inbound.number.value == number);
        if let Some(mut inbound) = self.quiet[number].take() {
            inbound.outbound.leave(session);
        }
    }

    fn start(&mut self, session: SessionId, api::Position { token, .. }: api::Position) {
        if let Some(inbound) = self.find(session) {
            inbound.token = token;
        }
    }
}
