//! The sending half of a lane: its queues, what they have completed, and flushes.
//!
//! Work that cannot be posted at once stays in the lane, and [`Lane::pump`] posts it when there is
//! room. Until then the lane takes nothing new of that kind, so nothing overtakes it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use ucs::{Error, Status};

use super::accesses::Accesses;
use super::contact::Contact;
use super::counters::CompletionCounters;
use super::header::MessageKind;
use super::messages::{Counts, Messages};
use super::queue::{Queue, QueuePair};
use super::rail::Rail;
use super::transmitter::queue_name;
use super::tx_context::TxContexts;
use crate::contract::Milestone;
use crate::verbs::queues::{Backend, Completion, Sends};
use crate::verbs::{Fault, MAX_RAILS};
use crate::{Posted, UnlandedPut};

#[derive(Default)]
pub(super) struct Flushes {
    wanted: u64,
    posted: u64,
    /// The flush that later operations wait for.
    fence: u64,
    /// Each posted flush, with the count of work requests that the message queue and each rail must
    /// complete for it.
    running: VecDeque<(u64, [u64; 1 + MAX_RAILS])>,
}

/// The state of a lane that has nothing under way and no queue pairs. A new lane starts from it
/// too.
pub(super) struct Dormant<B: Backend> {
    pub contact: Arc<Contact<B>>,
    /// The value at which the lane's counters resume. No ticket or queue count so far is higher.
    pub base: u64,
    pub counts: Counts,
    /// A bit for each rail that is given up, and for each that has written since the last flush.
    pub dead: u8,
    pub written: u8,
}

/// How far a lane has come in closing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Parting {
    No,
    /// The lane waits for the flush with this number.
    Flushing(u64),
    Flushed,
}

pub(super) struct Lane<B: Backend> {
    pub queue: Queue<B>,
    pub messages: Messages,
    pub express_limit: usize,
    /// New sends are refused, because of a fence, a backlog or a failure.
    pub is_held: bool,
    /// Whether the lane is on the list that the next progress pumps, and on the list that the next
    /// tick looks at.
    pub is_active: bool,
    pub is_warm: bool,
    pub has_failed: bool,
    pub parting: Parting,
    /// The odometer at the last tick, and when it last changed or the lane failed.
    pub reading: u64,
    pub still_since: Instant,
    pub counters: CompletionCounters,
    pub rails: Vec<Rail<B>>,
    pub accesses: Accesses,
    /// Puts that were reported done and that no rail can carry, until the handler has them.
    pub returned: Vec<UnlandedPut>,
    pub flushes: Flushes,
    pub contact: Arc<Contact<B>>,
}

impl<B: Backend> Lane<B> {
    /// `queue_pairs` holds the queue pair for messages and then those of the rails. It is empty for
    /// a dynamic lane.
    pub fn new(
        Dormant { contact, base, counts, dead, written }: Dormant<B>,
        (queue_pairs, first_packet): (Vec<Box<QueuePair<B>>>, u32),
        tx_contexts: &TxContexts<B>,
    ) -> Box<Self> {
        let settings = &contact.conn_index.resources.settings;
        let max_inline = queue_pairs
            .first()
            .map_or(settings.inline.0, |queue_pair| queue_pair.max_inline as usize);
        let mut queue_pairs = queue_pairs.into_iter();
        let mut queue = |number: usize, moderation| {
            let far = contact.rails[number.saturating_sub(1)].clone();
            let tx_context = tx_contexts
                .iter()
                .position(|tx_context| Arc::ptr_eq(&tx_context.send_port, &far.way.send_port));
            let home = (tx_context.unwrap_or(0), queue_name(contact.conn_index.number(), number));
            Queue::new((queue_pairs.next(), far), home, (base, moderation), contact.access_key)
        };
        let messages = queue(0, settings.moderation);
        let rail = |index: usize| {
            let (is_dead, has_written) = (dead >> index & 1 != 0, written >> index & 1 != 0);
            Rail::new(queue(1 + index, 1), first_packet, is_dead, has_written)
        };
        let limits = [contact.their_window.into(), contact.our_window.into(), settings.batch];
        let (written, zero_copies, flushes, accesses) = (base, base, base, base);
        Box::new(Self {
            queue: messages,
            messages: Messages::new(contact.their_conn_index, limits, counts),
            express_limit: Self::express_limit_with(max_inline),
            is_held: false,
            is_active: false,
            is_warm: false,
            has_failed: false,
            parting: Parting::No,
            reading: 0,
            still_since: Instant::now(),
            counters: CompletionCounters {
                written,
                zero_copies,
                flushes,
                accesses,
                ..CompletionCounters::default()
            },
            rails: (0..contact.rails.len()).map(rail).collect(),
            accesses: Accesses::new(settings.stripe.0),
            returned: Vec::new(),
            flushes: Flushes { wanted: base, posted: base, ..Flushes::default() },
            contact,
        })
    }

    pub fn queues(&self) -> impl Iterator<Item = &Queue<B>> {
        [&self.queue].into_iter().chain(self.rails.iter().map(|rail| &rail.queue))
    }

    pub fn queues_mut(&mut self) -> impl Iterator<Item = &mut Queue<B>> {
        [&mut self.queue].into_iter().chain(self.rails.iter_mut().map(|rail| &mut rail.queue))
    }

    /// The lane's dormant state, or `None` if it has something under way.
    pub fn dormant(&self) -> Option<Dormant<B>> {
        let CompletionCounters { zero_copies, flushes, accesses, ref failures, lost, .. } =
            self.counters;
        let is_idle = !self.has_failed
            && self.parting == Parting::No
            && self.is_drained()
            && self.queues().all(|queue| queue.queue_pair.is_none() && !queue.turn.is_waiting)
            && (flushes, failures.len(), lost) == (self.flushes.wanted, 0, None);
        let counts = self.messages.counts().filter(|_| is_idle)?;
        let base = self.queues().map(|queue| queue.pushed).chain([zero_copies, flushes, accesses]);
        let bits = |is_set: fn(&Rail<B>) -> bool| {
            self.rails.iter().rfold(0, |bits, rail| bits << 1 | u8::from(is_set(rail)))
        };
        let (dead, written) = (bits(Rail::is_dead), bits(|rail| rail.has_written));
        Some(Dormant { contact: self.contact.clone(), base: base.max()?, counts, dead, written })
    }

    pub fn is_fenced(&self) -> bool {
        self.has_failed || self.counters.flushes < self.flushes.fence
    }

    pub fn refresh(&mut self) {
        self.is_held = self.is_fenced() || self.messages.has_backlog();
        if self.is_held {
            self.queue.express_end = 0;
        }
    }

    /// Gives the adapter the messages that were pushed.
    #[inline(always)]
    pub fn ring(&mut self, tx_contexts: &TxContexts<B>) {
        match self.queue.ring(&tx_contexts[self.queue.tx_context]) {
            Ok(()) => self.counters.written = self.queue.rung,
            Err(fault) => self.fail_posting(fault),
        }
    }

    /// Posts what is waiting, as far as there is room. Returns whether to try again at the next
    /// progress.
    pub fn pump(&mut self, tx_contexts: &mut TxContexts<B>) -> bool {
        if !self.has_failed {
            self.pump_rails(tx_contexts);
            self.pump_accesses(tx_contexts);
            self.pump_parting();
            self.pump_messages(tx_contexts);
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
            || self.flushes.posted < self.flushes.wanted
            || matches!(self.parting, Parting::Flushing(_));
        // A lane that waits for an initiator is activated again when it gets one.
        has_more && !(B::IS_DYNAMIC && self.queues().any(|queue| queue.turn.is_waiting))
    }

    fn has_backlog(&self) -> bool {
        self.messages.has_backlog()
            || self.accesses.has_backlog()
            || self.rails.iter().any(Rail::has_backlog)
            || !self.returned.is_empty()
    }

    /// Changes whenever something is posted or completes.
    pub fn odometer(&self) -> u64 {
        self.queues().map(|queue| queue.rung + queue.completed).sum::<u64>() + self.counters.flushes
    }

    /// Starts to close the lane: drops what is not posted, and flushes. A lane without a control
    /// connection then sends its goodbye over RDMA.
    pub fn part(&mut self, tx_contexts: &mut TxContexts<B>) {
        if self.parting == Parting::No {
            self.messages.abandon();
            self.accesses.abandon(Status::Canceled, &mut self.counters);
            let _ = self.flush(tx_contexts);
            self.parting = Parting::Flushing(self.flushes.wanted);
        }
    }

    fn pump_parting(&mut self) {
        if matches!(self.parting, Parting::Flushing(flush) if self.counters.flushes >= flush) {
            self.parting = Parting::Flushed;
            if B::IS_DYNAMIC {
                self.messages.tell(MessageKind::Goodbye, 0);
            }
        }
    }

    pub fn has_parted(&self) -> bool {
        let has_said_all = self.queue.is_idle() && !self.messages.owes_control();
        self.parting == Parting::Flushed && (!B::IS_DYNAMIC || has_said_all)
    }

    pub fn flush(&mut self, tx_contexts: &mut TxContexts<B>) -> Posted {
        let is_flushed = !self.has_backlog()
            && self.messages.last <= self.queue.completed
            && self.rails.iter().all(|rail| rail.queue.is_idle() && !rail.has_written);
        if is_flushed && self.counters.lost.is_none() && !self.has_failed {
            return Posted::Done;
        }
        self.flushes.wanted += 1;
        self.pump(tx_contexts);
        Milestone::Delivered(self.flushes.wanted).into()
    }

    pub fn fence(&mut self, tx_contexts: &mut TxContexts<B>) {
        if self.flush(tx_contexts) != Posted::Done {
            self.flushes.fence = self.flushes.wanted;
            self.refresh();
        }
    }

    fn pump_flush(&mut self, tx_contexts: &mut TxContexts<B>) {
        if self.flushes.posted == self.flushes.wanted || self.has_backlog() {
            return;
        }
        let (queue, mut marks) = (&mut self.queue, [0; 1 + MAX_RAILS]);
        if self.messages.last > queue.signalled {
            queue.wants_signal = true;
            if queue.rung == queue.pushed && !queue.push_echo(&mut tx_contexts[queue.tx_context]) {
                return;
            }
        }
        marks[0] = self.messages.last;
        for (rail, mark) in self.rails.iter_mut().zip(&mut marks[1..]) {
            if rail.has_written
                && rail.is_up()
                && !rail.queue.push_echo(&mut tx_contexts[rail.queue.tx_context])
            {
                return;
            }
            (rail.has_written, *mark) = (false, rail.queue.pushed);
        }
        self.flushes.posted = self.flushes.wanted;
        self.flushes.running.push_back((self.flushes.posted, marks));
    }

    /// Restarts the flushes under way, so that they also wait for work that is to be posted again.
    pub fn restart_flushes(&mut self) {
        self.flushes.running.clear();
        self.flushes.posted = self.counters.flushes;
    }

    fn count_flushes(&mut self) {
        while let Some(&(number, marks)) = self.flushes.running.front()
            && self.queues().zip(marks).all(|(queue, mark)| queue.completed >= mark)
        {
            self.counters.flushes = number;
            self.flushes.running.pop_front();
        }
        self.refresh();
    }

    /// Handles a completion of the message queue, which is queue zero, or of a rail.
    #[inline]
    pub fn complete(
        &mut self,
        queue: usize,
        Completion { id, qp, outcome }: Completion,
        tx_contexts: &mut TxContexts<B>,
    ) {
        match queue.checked_sub(1) {
            Some(rail) => self.complete_on_rail(rail, (id, qp), outcome.err(), tx_contexts),
            None if self.has_failed => {}
            None => {
                let (count, tx_context) =
                    (self.queue.covered_by(id, qp), &mut tx_contexts[self.queue.tx_context]);
                // The failed request stays in the queue, as do all that follow it.
                self.queue.advance(tx_context, count.saturating_sub(outcome.is_err().into()));
                self.counters.zero_copies += self.messages.release(self.queue.completed);
                if let (Err(fault), 1..) = (outcome, count) {
                    self.fail_message(fault);
                }
            }
        }
        if !self.flushes.running.is_empty() {
            self.count_flushes();
        }
    }

    #[cold]
    fn fail_message(&mut self, fault: Fault) {
        let (mut number, mut len) = (self.messages.acknowledged, 0);
        let failed = self.messages.sent - self.queue.messages_under_way();
        self.messages.kept.exchange(|buffer| {
            (len, number) = (if number == failed { buffer.bytes().len() } else { len }, number + 1);
            buffer
        });
        self.fail(self.explain(fault, &self.queue, len));
    }

    /// Builds the error for the failure of a queue's oldest request. `len` is used if that request
    /// is a message.
    #[cold]
    pub fn explain(&self, fault: Fault, queue: &Queue<B>, len: usize) -> Error {
        let (what, len) =
            queue.oldest().map_or(("a send", len), |entry| (entry.what, entry.len as usize));
        let queue_pair = queue.queue_pair.as_ref();
        let (qp, wqe) = queue_pair
            .map(|queue_pair| (queue_pair.number, queue_pair.sends.describe(fault)))
            .unwrap_or_default();
        let peer = self.contact.peer();
        fault.explain(
            format_args!("{what} of {len} bytes for {peer} on queue pair {qp:#x}{wqe}"),
            queue.path(),
        )
    }
}
