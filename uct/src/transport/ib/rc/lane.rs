//! The sending half of a lane: its queues, what they have completed, and flushes.
//!
//! Work that cannot be posted at once stays in the lane, and [`Lane::pump`] posts it when there is
//! room. Until then the lane takes nothing new of that kind, so nothing overtakes it.
//!
//! When a lane fails, its messages stop at once. Its rails may finish the accesses under way, so
//! that no atomic fails for another queue's fault. They are aborted if they do not finish in time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::cpu::Stores;
use ucs::{Error, Status};

use super::counters::{CompletionCounters, QueueCounts};
use super::header::{HEADER, Header, MAX_MESSAGE, MessageKind};
use super::messages::{Counts, Messages};
use super::queue::Queue;
use super::queue_pair::QueuePairs;
use super::rails::Rails;
use super::send_buffers::{SMALL, SendBuffer};
use super::shared_lane::{Flag, SharedLane};
use super::tx_context::TxContexts;
use crate::api::{Milestone, Pace, Posted, Slot};
use crate::session::Log;
use crate::transport::ib::verbs::{Backend, Completion, Fault, Segment};

/// How long an adapter may make no progress while it holds memory that the user wants back.
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);

/// The state of a lane that has nothing under way and no queue pairs. A new lane starts from it
/// too.
pub(super) struct Dormant<B: Backend> {
    pub shared: Arc<SharedLane<B>>,
    /// The value at which the lane's counters resume. No ticket or queue count so far is higher.
    pub base: u64,
    pub counts: Counts,
    /// The rails' [bits](Rails::bits).
    pub rails: [u8; 2],
}

/// How far a lane has come in closing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Closing {
    No,
    /// The lane waits for the flush with this number.
    Flushing(u64),
    Flushed,
}

pub(super) struct Lane<B: Backend> {
    pub queue: Queue<B>,
    pub messages: Messages,
    /// Messages shorter than this may be inline sends.
    inline_limit: usize,
    /// New sends are refused, because of a fence, a backlog or a failure.
    is_held: bool,
    /// Whether the lane is on the list that the next progress pumps, and on the list that the next
    /// tick looks at.
    pub is_active: bool,
    pub is_warm: bool,
    pub has_failed: bool,
    pub closing: Closing,
    /// The progress count at the last tick, and when it last changed or the lane failed.
    pub progress_at_last_tick: u64,
    pub still_since: Instant,
    /// The rails' queue pairs are dropped before the registrations of the accesses in `counters`.
    pub rails: Rails<B>,
    pub counters: CompletionCounters,
    pub shared: Arc<SharedLane<B>>,
}

impl<B: Backend> Lane<B> {
    pub fn new(
        Dormant { shared, base, counts, rails }: Dormant<B>,
        (queue_pairs, first_packet): QueuePairs<B>,
        tx_contexts: &TxContexts<B>,
    ) -> Box<Self> {
        let settings = shared.settings();
        let max_inline = queue_pairs.first().map_or(settings.inline.0, |it| it.max_inline as usize);
        let mut queue_pairs = queue_pairs.into_iter();
        let mut queue =
            |number| Queue::new(&shared, (number, queue_pairs.next()), base, tx_contexts);
        let messages = queue(0);
        Box::new(Self {
            queue: messages,
            messages: Messages::new(&shared, counts),
            inline_limit: (max_inline.min(SMALL) + 1).saturating_sub(HEADER),
            is_held: false,
            is_active: false,
            is_warm: false,
            has_failed: false,
            closing: Closing::No,
            progress_at_last_tick: 0,
            still_since: Instant::now(),
            counters: CompletionCounters::new(base),
            rails: Rails::new(&shared, queue, first_packet, rails),
            shared,
        })
    }

    pub fn queues(&self) -> impl Iterator<Item = &Queue<B>> {
        [&self.queue].into_iter().chain(self.rails.queues())
    }

    pub fn queues_mut(&mut self) -> impl Iterator<Item = &mut Queue<B>> {
        [&mut self.queue].into_iter().chain(self.rails.queues_mut())
    }

    /// The lane's dormant state, or `None` if it has something under way.
    pub fn dormant(&self) -> Option<Dormant<B>> {
        let is_idle = !self.has_failed
            && self.closing == Closing::No
            && self.is_drained()
            && self.queues().all(|queue| queue.queue_pair.is_none() && !queue.is_waiting);
        let counts = self.messages.counts().filter(|_| is_idle)?;
        let base = self.queues().map(|queue| queue.pushed).fold(self.counters.base()?, u64::max);
        Some(Dormant { shared: self.shared.clone(), base, counts, rails: self.rails.bits() })
    }

    /// Whether nothing is left on the rails that a later operation on another lane could overtake.
    pub fn is_drained(&self) -> bool {
        !self.counters.has_accesses() && !self.rails.has_backlog() && self.rails.are_idle()
    }

    fn refresh(&mut self) {
        self.is_held = self.has_failed || self.counters.is_fenced() || self.messages.has_backlog();
        if self.is_held {
            self.queue.inline_end = 0;
        }
    }

    /// Gives the adapter the messages that were pushed.
    #[inline(always)]
    fn ring(&mut self, tx_contexts: &TxContexts<B>) {
        match self.queue.ring(&tx_contexts[self.queue.tx_context]) {
            Ok(()) => self.counters.written = self.queue.rung,
            Err(fault) => self.fail_posting(fault),
        }
    }

    /// Posts what is waiting, as far as there is room. Returns whether to try again at the next
    /// progress.
    pub fn pump(&mut self, tx_contexts: &mut TxContexts<B>) -> bool {
        if !self.has_failed {
            self.rails.pump(tx_contexts, (&mut self.counters, &mut self.messages), &self.shared);
            self.pump_close();
            let tx_context = &mut tx_contexts[self.queue.tx_context];
            self.messages.pump(&mut self.queue, tx_context);
            self.pump_flush(tx_contexts);
            self.ring(tx_contexts);
            self.ring_rails(tx_contexts);
            self.count_flushes();
        }
        if self.has_failed {
            self.wind_down(tx_contexts);
            return false;
        }
        let has_more = self.has_backlog()
            || self.messages.owes_control()
            || self.counters.has_unposted_flush()
            || matches!(self.closing, Closing::Flushing(_));
        // A lane that waits for an initiator is activated again when it gets one.
        has_more && !(B::IS_DYNAMIC && self.queues().any(|queue| queue.is_waiting))
    }

    fn has_backlog(&self) -> bool {
        self.messages.has_backlog() || self.rails.has_backlog()
    }

    /// Changes whenever something is posted or completes.
    pub fn progress_count(&self) -> u64 {
        self.queues().map(|queue| queue.rung + queue.completed).sum::<u64>()
            + self.counters.flushes()
    }

    /// Starts to close the lane: drops what is not posted, flushes, and then says goodbye.
    pub fn start_close(&mut self, tx_contexts: &mut TxContexts<B>) {
        if self.closing == Closing::No {
            self.messages.abandon();
            self.rails.abandon(&mut self.counters);
            let _ = self.flush(tx_contexts);
            self.closing = Closing::Flushing(self.counters.wanted_flush());
        }
    }

    fn pump_close(&mut self) {
        if matches!(self.closing, Closing::Flushing(flush) if self.counters.flushes() >= flush) {
            self.closing = Closing::Flushed;
            self.messages.queue_control(MessageKind::Goodbye, 0);
        }
    }

    pub fn has_closed(&self) -> bool {
        self.closing == Closing::Flushed && self.queue.is_idle() && !self.messages.owes_control()
    }

    pub fn flush(&mut self, tx_contexts: &mut TxContexts<B>) -> Posted {
        let is_flushed = !self.has_backlog()
            && self.messages.last_work <= self.queue.completed
            && self.rails.are_flushed();
        if is_flushed && self.counters.lost.is_none() && !self.has_failed {
            return Posted::Done;
        }
        let flush = self.counters.want_flush();
        self.pump(tx_contexts);
        Milestone::Delivered(flush).into()
    }

    pub fn fence(&mut self, tx_contexts: &mut TxContexts<B>) {
        if self.flush(tx_contexts) != Posted::Done {
            self.counters.fence();
            self.refresh();
        }
    }

    fn pump_flush(&mut self, tx_contexts: &mut TxContexts<B>) {
        if !self.counters.has_unposted_flush() || self.has_backlog() {
            return;
        }
        let (mut counts, last) = (QueueCounts::default(), self.messages.last_work);
        counts[0] = last;
        if self.queue.signal_up_to(&mut tx_contexts[self.queue.tx_context], last)
            && self.rails.push_flush(tx_contexts, &mut counts[1..])
        {
            self.counters.post_flushes(counts);
        }
    }

    fn count_flushes(&mut self) {
        self.counters.count_flushes(|counts| {
            let queues = [&self.queue].into_iter().chain(self.rails.queues());
            queues.zip(counts).all(|(queue, &count)| queue.completed >= count)
        });
        self.refresh();
    }

    /// Handles a completion of the message queue, which is queue zero, or of a rail.
    #[inline]
    pub fn complete(&mut self, queue: usize, done: Completion, tx_contexts: &mut TxContexts<B>) {
        match queue.checked_sub(1) {
            Some(rail) => {
                let is_live = || !self.has_failed && !self.shared.is(Flag::Gone);
                let peer = || is_live().then(|| self.shared.peer());
                let state = (&mut self.counters, &mut self.messages);
                self.rails.complete((rail, done), tx_contexts, state, peer);
            }
            None if self.has_failed => {}
            None => {
                let (count, outcome) = (self.queue.covered_by(done.id, done.qp), done.outcome);
                let tx_context = &mut tx_contexts[self.queue.tx_context];
                // The failed request stays in the queue, as do all that follow it.
                self.queue.advance(tx_context, count.saturating_sub(outcome.is_err().into()));
                self.counters.zero_copies += self.messages.release(self.queue.completed);
                if let (Err(fault), 1..) = (outcome, count) {
                    self.fail_message(fault);
                }
            }
        }
        if self.counters.has_running_flush() {
            self.count_flushes();
        }
    }

    #[cold]
    fn fail_message(&mut self, fault: Fault) {
        let len = self.messages.len_of_oldest(self.queue.messages_under_way());
        self.fail(self.queue.explain(fault, self.shared.peer(), len));
    }
}

/// Posting.
impl<B: Backend> Lane<B> {
    /// Starts a run of inline sends for a message of that length, unless the lane is in one. Credit
    /// and room are checked once for the whole run.
    #[inline(always)]
    pub fn prepare_inline(&mut self, tx_contexts: &mut TxContexts<B>, capacity: usize) {
        let fits = capacity < self.inline_limit && !self.is_held;
        if fits && (self.queue.pushed >= self.queue.inline_end || self.messages.spare.is_empty()) {
            let tx_context = &mut tx_contexts[self.queue.tx_context];
            self.messages.start_inline_run(&mut self.queue, tx_context);
        }
    }

    /// Takes the buffer for the next inline send of the run, if that admits this length.
    #[inline(always)]
    pub fn reserve_inline(&mut self, capacity: usize) -> Option<SendBuffer> {
        if capacity >= self.inline_limit || self.queue.pushed >= self.queue.inline_end {
            return None;
        }
        self.messages.spare.pop()
    }

    /// The inline send, which gives at most `capacity` bytes to the adapter at once.
    ///
    /// # Safety
    /// The buffer has just been [reserved](Self::reserve_inline) for that capacity.
    #[inline(always)]
    pub unsafe fn send_inline(
        &mut self,
        mut buffer: SendBuffer,
        (id, capacity): (u8, usize),
        pack: impl FnOnce(&mut Slot<'_>),
    ) {
        let start = buffer.start();
        // SAFETY: a run of inline sends has credit and room, and all earlier work has been rung. The
        // buffer holds the header and the capacity, and the adapter takes that much inline.
        let outcome = unsafe {
            let len = HEADER + Slot::fill(start.add(HEADER), capacity, pack);
            start.cast::<u64>().write(self.messages.header(MessageKind::Message, id));
            buffer.set_len(len);
            self.messages.keep(buffer, self.queue.pushed + 1);
            self.queue.send_now(std::ptr::slice_from_raw_parts(start, len))
        };
        outcome.unwrap_or_else(|fault| self.fail_posting(fault));
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        tx_contexts: &mut TxContexts<B>,
        (id, capacity, pace): (u8, usize, Pace),
        pack: impl FnOnce(&mut Slot<'_>),
    ) -> Result<Posted, Status> {
        debug_assert!(capacity <= MAX_MESSAGE);
        let (tx_context, len) = (&mut tx_contexts[self.queue.tx_context], HEADER + capacity);
        if self.is_held || self.messages.credit() == 0 || !self.queue.has_room(tx_context) {
            return Err(Status::NoResource);
        }
        let spare = (len <= SMALL).then(|| self.messages.spare.pop()).flatten();
        let buffer = spare.or_else(|| tx_context.buffers.take(len)).ok_or(Status::NoResource)?;
        // SAFETY: the queue has room, and the buffer holds the header and the capacity, which the
        // endpoint has checked.
        unsafe {
            let Some(len) =
                Slot::try_fill(Stores::PLAIN, buffer.start().add(HEADER), capacity, pack)
            else {
                tx_context.buffers.release(buffer);
                return Err(Status::MessageTruncated);
            };
            let (queue, kind) = ((&mut self.queue, tx_context), MessageKind::Message);
            self.messages.push(queue, (kind, id), (buffer, len), Segment::NONE);
        }
        let may_wait = std::mem::replace(&mut self.messages.in_burst, true) && pace == Pace::Burst;
        if !may_wait || self.queue.pushed - self.queue.rung >= self.messages.batch {
            self.ring(tx_contexts);
        }
        Ok(if self.counters.written == self.queue.pushed || pace == Pace::NowOrNever {
            Posted::Done
        } else {
            Milestone::Written(self.queue.pushed).into()
        })
    }

    /// # Safety
    /// As for [`Endpoint::send_zero_copy`](crate::Endpoint::send_zero_copy).
    pub unsafe fn send_zero_copy(
        &mut self,
        tx_contexts: &mut TxContexts<B>,
        message: (u8, &[u8], *const [u8]),
    ) -> Result<Posted, Status> {
        if self.is_held || self.messages.credit() == 0 {
            return Err(Status::NoResource);
        }
        let device = &self.shared.path().port.device;
        // SAFETY: the payload stays readable until completion, as this function requires.
        let number =
            self.counters.zero_copies + unsafe { self.messages.add_zero_copy(device, message) };
        self.pump(tx_contexts);
        Ok(Milestone::Released(number).into())
    }

    /// Lets `start` begin a put, get or atomic on the rails, and gives the adapter its work.
    #[inline(always)]
    pub fn access(
        &mut self,
        tx_contexts: &mut TxContexts<B>,
        start: impl FnOnce(&mut Self, &mut TxContexts<B>) -> Result<Posted, Status>,
    ) -> Result<Posted, Status> {
        if self.has_failed {
            return Err(Status::Unsupported);
        }
        let posted = start(self, tx_contexts)?;
        if self.rails.has_unposted() {
            self.pump(tx_contexts);
        } else {
            self.ring_rails(tx_contexts);
        }
        Ok(posted)
    }

    fn ring_rails(&mut self, tx_contexts: &TxContexts<B>) {
        if let Err(fault) = self.rails.ring(tx_contexts) {
            self.fail_posting(fault);
        }
    }

    /// Handles the header of a received message. Returns false if it violates the protocol.
    #[inline(always)]
    pub fn handle_header(&mut self, header: Header, tx_contexts: &mut TxContexts<B>) -> bool {
        if self.has_failed {
            return true;
        }
        let is_valid =
            self.messages.handle_header(header, &mut tx_contexts[self.queue.tx_context].buffers);
        if self.messages.has_zero_copy() {
            self.counters.zero_copies += self.messages.release(self.queue.completed);
            self.messages.request_zero_copy_ack();
        }
        is_valid
            && (!header.kind.is_of_rail() || self.rails.handle_message(header, &mut self.messages))
    }
}

/// Failure.
impl<B: Backend> Lane<B> {
    /// Marks the lane as failed, so that it sends no more. Its next pump winds it down.
    pub fn halt(&mut self) {
        if !std::mem::replace(&mut self.has_failed, true) {
            self.still_since = Instant::now();
            self.counters.restart_flushes();
            self.refresh();
        }
    }

    #[cold]
    pub fn fail(&mut self, cause: Error) {
        self.shared.fail(cause, true);
        self.halt();
    }

    /// Fails the lane without waiting for the accesses on its rails to finish.
    #[cold]
    pub fn abort(&mut self, cause: Error) {
        self.shared.set(Flag::Broken);
        self.fail(cause);
    }

    #[cold]
    fn fail_posting(&mut self, fault: Fault) {
        let (peer, path) = (self.shared.peer(), self.shared.path());
        self.abort(fault.explain(format_args!("posting to {peer}"), path));
    }

    #[cold]
    fn wind_down(&mut self, tx_contexts: &mut TxContexts<B>) {
        let tx_context = &mut tx_contexts[self.queue.tx_context];
        let buffers = self.queue.retire(tx_context).into_iter().filter_map(|entry| entry.buffer);
        buffers.for_each(|buffer| tx_context.buffers.release(buffer));
        self.rails.abandon(&mut self.counters);
        self.ring_rails(tx_contexts);
        let cannot_finish = self.shared.is(Flag::Broken)
            || self.still_since.elapsed() > TIMEOUT
            || self.rails.queues().any(|queue| queue.path().port.is_down());
        if cannot_finish {
            self.rails.abort(tx_contexts, &mut self.counters);
        }
        self.rails.wind_down(tx_contexts);
    }

    /// Stops the lane, and returns the unacknowledged messages for replay.
    pub fn take_replay(&mut self, tx_contexts: &mut TxContexts<B>) -> Log {
        self.halt();
        self.wind_down(tx_contexts);
        self.messages.take_replay(&mut tx_contexts[self.queue.tx_context].buffers)
    }

    /// Stops the lane for good, and returns its counters. No adapter touches the user's memory for
    /// it afterwards.
    pub fn end(&mut self, tx_contexts: &mut TxContexts<B>) -> CompletionCounters {
        self.halt();
        self.rails.abort(tx_contexts, &mut self.counters);
        self.wind_down(tx_contexts);
        self.messages.discard(&mut tx_contexts[self.queue.tx_context].buffers);
        self.shared.conn_index.clear_cookie();
        self.counters.take()
    }
}
