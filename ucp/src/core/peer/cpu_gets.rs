//! Rendezvous whose data the receiver's CPU copies from the sender's memory. A sender that is
//! progressing [helps](super::helps), in the way that the receiver asks for.
//!
//! The sender's count of revocations is in the lane's shared control words. The receiver checks it
//! before and after it reads.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use uct::{ControlWords, Endpoint, Payload, Posted};

use super::copy_costs::CopyCosts;
use super::helps::{DELEGATED, GENERATION_SHIFT, PUSHED, WORDS};
use super::split::{self, Claim, Pieces};
use crate::core::{
    Active, Clock, ControlMessage, DataHeader, Filter, Lanes, Protocol, Rts, extract,
};

const REVOCATIONS: usize = ControlWords::WORDS - 1;
/// A helper that takes this long over one piece is not running.
const HELPER_TIMEOUT: Duration = Duration::from_millis(100);
const HELPER_POLL: Duration = Duration::from_micros(50);

/// How long a get that has left its copy to the sender waits for that, before it reads by itself:
/// at first, and once the sender has begun.
const PATIENCE: [Duration; 2] = [Duration::from_micros(10), Duration::from_micros(100)];
/// For how many accesses after the two sides' have overlapped they count as two-way.
const TWO_WAY_ACCESSES: u8 = 4;

/// Who copies the data of a get.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Copier {
    Receiver,
    /// The sender writes from the back while the receiver reads from the front.
    Both,
    /// The sender writes all of it.
    Sender,
    /// The sender pushes it through the ring.
    Ring,
}

pub(crate) struct CpuGet {
    pub request: Active,
    pub rts: Rts,
    copier: Copier,
    /// The ring may take the place of `copier`, if it has been cheaper.
    may_use_ring: bool,
    /// The index of the get's control word, if the sender was asked to write.
    word: Option<usize>,
    /// The bytes that have arrived, if it was not.
    done: usize,
    /// The last of those bytes came through the ring.
    is_pushed: bool,
    /// A read has failed, or the sender has revoked its buffer.
    is_abandoned: bool,
    /// The get is abandoned because the receive's endpoint is gone, so nobody wants its data.
    pub is_disowned: bool,
}

/// A time during which gets are running without a break. They all use the ring or all do not, so that
/// the time is the cost of one method.
struct Period {
    start: Instant,
    first_len: usize,
    bytes: usize,
    uses_ring: bool,
}

#[derive(Default)]
pub(crate) struct CpuGets {
    running: VecDeque<CpuGet>,
    waiting: VecDeque<CpuGet>,
    /// A bit for each control word that is in use.
    words: u64,
    /// Since when the gets have waited for the sender with nothing else to do.
    idle_since: Option<Instant>,
    two_way_accesses: u8,
    costs: Option<Box<(CopyCosts, Option<Period>)>>,
}

impl CpuGets {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    /// The rendezvous requests that are being read, or are about to be.
    pub fn rts_list(&self) -> impl Iterator<Item = &Rts> {
        self.running.iter().chain(&self.waiting).map(|get| &get.rts)
    }

    pub fn shrink(&mut self) {
        self.waiting.shrink_to(self.waiting.len() * 2);
    }

    /// Queues a get of `rts.len` bytes into a contiguous receive that has room for them.
    pub fn push(&mut self, request: Active, rts: Rts, copier: Copier, may_use_ring: bool) {
        let (word, done, is_pushed, is_abandoned, is_disowned) = Default::default();
        let get = CpuGet {
            request,
            rts,
            copier,
            may_use_ring,
            word,
            done,
            is_pushed,
            is_abandoned,
            is_disowned,
        };
        self.waiting.push_back(get);
    }

    /// Counts an access, which `overlaps` one of the other side's or not. Returns whether any lately has.
    pub fn is_two_way(&mut self, overlaps: bool) -> bool {
        self.two_way_accesses =
            if overlaps { TWO_WAY_ACCESSES } else { self.two_way_accesses.saturating_sub(1) };
        self.two_way_accesses > 0
    }

    pub fn can_admit(&self) -> bool {
        self.running.len() < WORDS && !self.waiting.is_empty()
    }

    /// Starts the next get that waits. Returns the message that asks its sender to help.
    pub fn admit(
        &mut self,
        serial: u32,
        lanes: Option<&Lanes>,
        clock: &dyn Clock,
    ) -> Option<ControlMessage> {
        let mut get = self.waiting.pop_front()?;
        if self.join_period(&get, clock) {
            get.copier = Copier::Ring;
        }
        let (Rts { id, len, .. }, target) = (get.rts, get.start().expose_provenance() as u64);
        let claim = match (get.copier, lanes.and_then(|lanes| lanes.messages.control_words())) {
            (Copier::Receiver, _) | (_, None) => None,
            (Copier::Ring, _) => {
                let class = self.costs.as_deref_mut().and_then(|(costs, _)| costs.of(len));
                Some(
                    PUSHED
                        | if class.is_some_and(|it| it.has_chosen_ring()) { DELEGATED } else { 0 },
                )
            }
            (Copier::Both | Copier::Sender, Some(words)) => {
                let word = self.words.trailing_ones() as usize;
                (self.words, get.word) = (self.words | 1 << word, Some(word));
                let generation = split::open(&words.ours[word], serial.into(), Pieces::new(len));
                let flag = if get.copier == Copier::Sender { DELEGATED } else { 0 };
                Some(generation << GENERATION_SHIFT | flag | word as u64)
            }
        };
        self.running.push_back(get);
        self.idle_since = None;
        claim.map(|claim| ControlMessage::Help { id, target, len, claim })
    }

    /// Counts a new get in the current period, or starts one. Returns whether the get uses the ring.
    fn join_period(&mut self, get: &CpuGet, clock: &dyn Clock) -> bool {
        if self.running.is_empty() && (get.may_use_ring || self.costs.is_some()) {
            let ((costs, period), first_len) =
                (&mut **self.costs.get_or_insert_default(), get.rts.len);
            *period = costs.of(first_len).filter(|_| get.may_use_ring).map(|class| Period {
                start: clock.now(),
                first_len,
                bytes: 0,
                uses_ring: class.uses_ring(),
            });
        }
        let Some((_, Some(period))) = self.costs.as_deref_mut() else { return false };
        period.bytes = period.bytes.saturating_add(get.rts.len);
        period.uses_ring && get.may_use_ring
    }

    fn end_period(&mut self, clock: &dyn Clock) {
        if let Some((costs, period)) = self.costs.as_deref_mut()
            && let Some(Period { start, first_len, bytes, .. }) = period.take()
            && let Some(class) = costs.of(first_len)
        {
            class.record((clock.now() - start).as_secs_f32() * 1e9 / bytes as f32);
        }
    }

    /// Stores a fragment that the sender has pushed, unless its get has read past it or has ended.
    pub fn store_pushed(
        &mut self,
        DataHeader { receiver: id, offset }: DataHeader,
        bytes: Payload<'_>,
    ) {
        let is_wanted = |get: &&mut CpuGet| get.rts.id == id && get.copier == Copier::Ring;
        let Some(get) = self.running.iter_mut().find(is_wanted) else { return };
        let end = offset.saturating_add(bytes.len());
        if offset <= get.done && get.done < end && end <= get.rts.len {
            // SAFETY: the fragment lies in the receive's buffer, which is writable while that is active.
            unsafe { ucs::cpu::copy(bytes.as_ptr(), get.start().add(offset), bytes.len()) };
            (get.done, get.is_pushed, self.idle_since) = (end, true, None);
        }
    }

    /// Says that this side has been busy, so that the time does not count as waiting for the sender.
    pub fn note_busy(&mut self) {
        self.idle_since = None;
    }

    /// Copies one piece. Returns the number of events, or else a get that has ended.
    pub fn advance(&mut self, lanes: &mut Lanes, clock: &dyn Clock) -> ControlFlow<CpuGet, usize> {
        let (mut index, mut events, mut idle) = (0, 0, None);
        while index < self.running.len() {
            let has_successor = index + 1 < self.running.len();
            let is_patient = |has_begun: bool| {
                let idle = *idle.get_or_insert_with(|| {
                    let now = clock.now();
                    now - *self.idle_since.get_or_insert(now)
                });
                idle < PATIENCE[usize::from(has_begun)]
            };
            match self.running[index].step(lanes, has_successor, is_patient) {
                Progress::Waiting => index += 1,
                // A second step finds whether that was the last piece, or copies another.
                Progress::Copied if events == 0 => events = 1,
                Progress::Copied => break,
                Progress::Ended => {
                    let Some(get) = self.running.remove(index) else { break };
                    self.words &= !get.word.map_or(0, |word| 1 << word);
                    if self.running.is_empty() && !get.is_abandoned {
                        self.end_period(clock);
                    }
                    return ControlFlow::Break(get);
                }
            }
        }
        ControlFlow::Continue(events)
    }

    /// Abandons the selected gets whose helper is stopped in the middle of a write, and passes
    /// their receives to `disown`. They end once that write is over.
    pub fn disown_stuck(
        &mut self,
        lanes: &Lanes,
        selected: Filter,
        clock: &dyn Clock,
        mut disown: impl FnMut(&mut Active),
    ) {
        let Some(words) = lanes.messages.control_words() else { return };
        let start = clock.now();
        for get in self.running.iter_mut().filter(|get| selected(&get.request)) {
            let is_writing = || get.word.is_some_and(|word| split::close(&words.ours[word]));
            while is_writing() && clock.now() - start < HELPER_TIMEOUT {
                clock.sleep(HELPER_POLL);
            }
            if is_writing() {
                disown(&mut get.request);
                (get.is_abandoned, get.is_disowned) = (true, true);
            }
        }
    }

    /// Takes out the selected gets. It waits for a helper that is in the middle of a write, unless
    /// that is dead.
    pub fn stop(
        &mut self,
        lanes: Option<&mut Lanes>,
        selected: Filter,
        clock: &dyn Clock,
    ) -> Vec<CpuGet> {
        let mut stopped = extract(&mut self.running, |get| selected(&get.request));
        stopped.extend(extract(&mut self.waiting, |get| selected(&get.request)));
        if let Some(lanes) = lanes {
            for word in stopped.iter().filter_map(|get| get.word) {
                while lanes
                    .messages
                    .control_words()
                    .is_some_and(|words| split::close(&words.ours[word]))
                    && lanes.bulk().is_some_and(|bulk| bulk.is_alive())
                {
                    clock.sleep(HELPER_POLL);
                }
                self.words &= !(1 << word);
            }
        }
        stopped
    }

    /// The peer's revocation count, which is read after all that was read of its buffers.
    pub fn revocations(lanes: &Lanes) -> Option<u64> {
        fence(Ordering::Acquire);
        Some(lanes.messages.control_words()?.theirs[REVOCATIONS].load(Ordering::Acquire))
    }

    /// Publishes the revocation count. Call it before the buffers go back to the application.
    pub fn revoke(lanes: &Lanes, count: u32) {
        if let Some(words) = lanes.messages.control_words() {
            words.ours[REVOCATIONS].store(count.into(), Ordering::SeqCst);
            fence(Ordering::SeqCst);
        }
    }
}

enum Progress {
    Copied,
    Waiting,
    /// The get is whole, unless it is abandoned.
    Ended,
}

impl CpuGet {
    /// With `has_successor`, the sender has a later get to help with.
    fn step(
        &mut self,
        lanes: &mut Lanes,
        has_successor: bool,
        mut is_patient: impl FnMut(bool) -> bool,
    ) -> Progress {
        let (len, pieces) = (self.rts.len, Pieces::new(self.rts.len));
        let Some(control_words) = lanes.messages.control_words() else {
            self.is_abandoned = true;
            return Progress::Ended;
        };
        let word = self.word.map(|word| &control_words.ours[word]);
        let claim = match word {
            _ if self.is_abandoned => Claim::Finished,
            Some(word)
                if self.copier == Copier::Sender
                    && split::has_pieces_left(word)
                    && is_patient(false) =>
            {
                Claim::Wait
            }
            Some(word) => split::claim_front(word, pieces, pieces.step(has_successor)),
            None if self.done == len => Claim::Finished,
            None if self.copier == Copier::Ring && is_patient(self.is_pushed) => Claim::Wait,
            None => Claim::Bytes(self.done..len.min(self.done.saturating_add(split::STRETCH))),
        };
        // Orders the reads of the sender's memory before this load of its count.
        fence(Ordering::Acquire);
        self.is_abandoned |= control_words.theirs[REVOCATIONS].load(Ordering::Acquire)
            != u64::from(self.rts.revocations);
        match claim {
            _ if self.is_abandoned && word.is_some_and(split::close) => Progress::Waiting,
            _ if self.is_abandoned => Progress::Ended,
            Claim::Wait => Progress::Waiting,
            Claim::Finished => {
                let filled =
                    std::ptr::slice_from_raw_parts(self.start().cast_const(), self.rts.len);
                ucs::cpu::note_foreign_write(filled);
                Progress::Ended
            }
            Claim::Bytes(bytes) => {
                let start = self.start().wrapping_add(bytes.start);
                let target = std::ptr::slice_from_raw_parts_mut(start, bytes.len());
                let source = self.rts.address.wrapping_add(bytes.start as u64);
                // SAFETY: the piece lies in the receive's buffer, and the RTS gave the source.
                let read = lanes.bulk().map(|bulk| unsafe { bulk.get(target, source, None) });
                self.is_abandoned = read != Some(Ok(Posted::Done));
                (self.done, self.is_pushed) = (bytes.end, false);
                Progress::Copied
            }
        }
    }

    /// The protocol by which a get that has ended has read its data, unless it was abandoned.
    pub fn protocol(&self) -> Option<Protocol> {
        let protocol = match self.copier {
            Copier::Receiver => Protocol::Get,
            Copier::Both | Copier::Sender => Protocol::Split,
            Copier::Ring => Protocol::Pipeline,
        };
        (!self.is_abandoned).then_some(protocol)
    }

    fn start(&self) -> *mut u8 {
        self.request.data.as_contiguous().map_or(std::ptr::null_mut(), |memory| memory.cast())
    }
}
