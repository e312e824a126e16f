//! Sending messages, keeping them for replay, and their flow control.
//!
//! A lane has at most a window of messages in its peer's receive buffers. Every message says how
//! many its sender has consumed, and when half a window is consumed with no such message, a credit
//! message is sent. So a receiver that does not progress stops its senders, and their adapters
//! retry nothing.
//!
//! The same count is the acknowledgement. Until it arrives, a message stays in its send buffer for
//! a [replay](super::failover). A sender that needs the count sooner asks for it, with at most one
//! request outstanding.

use std::collections::VecDeque;

use ucs::Status;

use super::MAX_MESSAGE;
use super::header::{self, Header, MessageKind};
use super::lane::Lane;
use super::queue::Purpose;
use super::send_buffers::{Fifo, SMALL, SendBuffer, SendBuffers, Stack};
use super::tx_context::TxContexts;
use super::zero_copy::Lent;
use crate::contract::Milestone;
use crate::verbs::queues::{Backend, Operation, Segment};
use crate::{Pace, Posted, Slot};

/// The message counts that a dormant lane keeps.
#[derive(Clone, Copy, Default)]
#[repr(Rust, packed(2))]
pub(super) struct Counts {
    pub whole: u64,
    sent: u16,
    reported: u16,
    unreported: u16,
}

#[derive(Default)]
pub(super) struct Messages {
    /// The messages and pieces that this side has sent, and how many the peer is known to have
    /// consumed.
    pub sent: u64,
    pub acknowledged: u64,
    /// How many of the acknowledged ones were whole messages, or the last piece of one.
    pub whole: u64,
    /// The value of `sent` when the peer was last asked for an acknowledgement.
    asked: u64,
    window: u64,
    /// The peer's messages that were consumed here, and how many of them it has been told of.
    pub consumed: u64,
    reported: u64,
    report_after: u64,
    /// The peer has asked to be told of at least this many consumed messages.
    owed: u64,
    /// The bits of a header that hold the peer's connection index.
    address: u64,
    batch: u64,
    /// The lane has sent a message since the last progress.
    pub in_burst: bool,
    /// How many work requests the queue had after the last message.
    pub last: u64,
    /// The buffers of the unacknowledged messages, and how many of them are not small.
    pub kept: Fifo,
    bulky: usize,
    /// Small buffers for [short sends](super::express).
    pub spare: Stack,
    controls: VecDeque<(MessageKind, u8)>,
    pub lent: VecDeque<Lent>,
    /// How many work requests the queue had after the last that reads the user's memory.
    pub last_borrowing: u64,
}

impl Messages {
    pub fn new(
        their_conn_index: u32,
        [window, our_window, batch]: [u32; 3],
        counts: Counts,
    ) -> Self {
        let (window, report_after, batch) = (window.into(), (our_window / 2).into(), batch.into());
        let (whole, sent, reported) = (counts.whole, counts.sent.into(), counts.reported.into());
        let (acknowledged, consumed) = (sent, reported + u64::from(counts.unreported));
        let address =
            Header { id: 0, kind: MessageKind::Message, consumed: 0, conn_index: their_conn_index }
                .encode();
        let rest = Self { window, report_after, address, batch, ..Self::default() };
        Self { whole, sent, acknowledged, consumed, reported, ..rest }
    }

    /// The counts for a dormant lane, or `None` while a message is unacknowledged or still to be
    /// sent.
    pub fn counts(&self) -> Option<Counts> {
        let is_idle =
            self.sent == self.acknowledged && self.lent.is_empty() && !self.owes_control();
        is_idle.then(|| Counts {
            whole: self.whole,
            sent: self.sent as u16,
            reported: self.reported as u16,
            unreported: (self.consumed - self.reported) as u16,
        })
    }

    #[inline(always)]
    pub fn owes_control(&self) -> bool {
        self.consumed - self.reported >= self.report_after
            || self.reported < self.owed
            || !self.controls.is_empty()
    }

    pub fn tell(&mut self, kind: MessageKind, rail: usize) {
        self.controls.push_back((kind, rail as u8));
    }

    /// Asks for the acknowledgement of all that was sent, unless an answer is due.
    pub fn ask(&mut self) {
        if self.asked <= self.acknowledged && self.acknowledged < self.sent {
            self.asked = self.sent;
            self.tell(MessageKind::Ask, 0);
        }
    }

    /// How many whole messages the lane has sent.
    pub fn total(&mut self) -> u64 {
        let mut total = self.whole;
        self.kept.exchange(|buffer| {
            total += u64::from(!buffer.is_partial());
            buffer
        });
        total
    }

    pub fn keeps_much(&self) -> bool {
        self.bulky > 0
    }

    #[inline(always)]
    pub fn credit(&self) -> u64 {
        self.window - (self.sent - self.acknowledged)
    }

    #[inline(always)]
    pub fn header(&mut self, kind: MessageKind, id: u8) -> u64 {
        self.reported = self.consumed;
        Header { id, kind, consumed: self.consumed as u16, conn_index: 0 }.encode() | self.address
    }

    /// Counts a message that needs credit, and keeps its buffer until it is acknowledged. `pushed`
    /// is the queue's count of work requests after it.
    #[inline(always)]
    pub fn keep(&mut self, buffer: SendBuffer, pushed: u64) {
        self.kept.push(buffer);
        (self.sent, self.last) = (self.sent + 1, pushed);
    }

    /// Counts a message that has arrived, and takes the acknowledgement that it brings. False if
    /// the peer claims to have consumed more than was sent.
    ///
    /// An adapter may still retransmit a message whose buffer has been reused. The peer's adapter
    /// ignores such a duplicate.
    #[inline(always)]
    fn hear(&mut self, header: Header, buffers: &mut SendBuffers) -> bool {
        match header.kind {
            MessageKind::Message | MessageKind::Piece => self.consumed += 1,
            MessageKind::Ask => self.owed = self.consumed,
            _ => {}
        }
        let count = u64::from(header.consumed.wrapping_sub(self.acknowledged as u16));
        if count > self.sent - self.acknowledged {
            return false;
        }
        self.acknowledged += count;
        for _ in 0..count {
            let Some(mut buffer) = self.kept.pop() else { break };
            self.whole += u64::from(!buffer.is_partial());
            buffer.set_partial(false);
            if buffer.is_small() {
                self.spare.push(buffer);
            } else {
                self.bulky -= 1;
                buffers.release(buffer);
            }
        }
        true
    }

    pub fn return_spares(&mut self, buffers: &mut SendBuffers) {
        std::iter::from_fn(|| self.spare.pop()).for_each(|buffer| buffers.release(buffer));
    }

    /// Moves the kept messages out of registered buffers, except for the last `under_way`, which
    /// the adapter has not finished.
    pub fn spill(&mut self, buffers: &mut SendBuffers, under_way: u64) {
        let mut left = (self.sent - self.acknowledged).saturating_sub(under_way);
        self.kept.exchange(|buffer| {
            let Some(fewer) = left.checked_sub(1) else { return buffer };
            let was_small = buffer.is_small();
            let copy = buffers.spill(buffer);
            (left, self.bulky) = (fewer, self.bulky + usize::from(was_small && !copy.is_small()));
            copy
        });
    }

    /// Drops all kept messages. The adapter must have stopped reading them.
    pub fn discard(&mut self, buffers: &mut SendBuffers) {
        while let Some(mut buffer) = self.kept.pop() {
            buffer.set_partial(false);
            buffers.release(buffer);
        }
        self.return_spares(buffers);
        (self.lent, self.bulky) = (VecDeque::new(), 0);
    }
}

impl<B: Backend> Lane<B> {
    /// Handles the header of a received message. Returns false if it violates the protocol.
    #[inline(always)]
    pub fn hear(&mut self, header: Header, tx_contexts: &mut TxContexts<B>) -> bool {
        if self.has_failed {
            return true;
        }
        let makes_sense =
            self.messages.hear(header, &mut tx_contexts[self.queue.tx_context].buffers);
        if !self.messages.lent.is_empty() {
            self.counters.zero_copies += self.messages.release(self.queue.completed);
            self.ask_for_lent();
        }
        makes_sense
            && (!header.kind.is_of_rail()
                || self.handle_rail_message(header.kind, header.id.into()))
    }

    /// Pushes the `len` bytes that follow the header in `buffer`, and then `more`.
    ///
    /// # Safety
    /// The buffer was just reserved and filled, and `more` stays valid until the work is complete.
    #[inline(always)]
    pub unsafe fn push_message(
        &mut self,
        tx_contexts: &mut TxContexts<B>,
        (kind, id): (MessageKind, u8),
        (mut buffer, len): (SendBuffer, usize),
        more: Segment,
    ) {
        let work = (Operation::Send, [buffer.first(header::LEN + len), more]);
        // SAFETY: the queue has room, the buffer is filled and `more` stays valid, as this function
        // requires. The buffer is kept until the peer has the message.
        unsafe {
            buffer.start().cast::<u64>().write(self.messages.header(kind, id));
            buffer.set_len(header::LEN + len);
            self.queue.push_unlogged(&mut tx_contexts[self.queue.tx_context], work);
        }
        if !buffer.is_small() {
            // Only a buffer that the adapter is known to be done with can be spilled.
            (self.messages.bulky, self.queue.wants_signal) = (self.messages.bulky + 1, true);
        }
        self.messages.keep(buffer, self.queue.pushed);
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        tx_contexts: &mut TxContexts<B>,
        (id, capacity, pace): (u8, usize, Pace),
        pack: impl FnOnce(&mut Slot<'_>),
    ) -> Result<Posted, Status> {
        debug_assert!(capacity <= MAX_MESSAGE);
        let (tx_context, len) = (&mut tx_contexts[self.queue.tx_context], header::LEN + capacity);
        if self.is_held || self.messages.credit() == 0 || !self.queue.has_room(tx_context) {
            return Err(Status::NoResource);
        }
        let spare = (len <= SMALL).then(|| self.messages.spare.pop()).flatten();
        let buffer = spare.or_else(|| tx_context.buffers.take(len)).ok_or(Status::NoResource)?;
        // SAFETY: the queue has room, and the buffer holds the header and the capacity, which the
        // endpoint has checked.
        unsafe {
            let len = Slot::fill(buffer.start().add(header::LEN), capacity, pack);
            self.push_message(
                tx_contexts,
                (MessageKind::Message, id),
                (buffer, len),
                Segment::NONE,
            );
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

    pub fn pump_messages(&mut self, tx_contexts: &mut TxContexts<B>) {
        if let Some(mut lent) = self.messages.lent.pop_back_if(|lent| lent.ends.is_none()) {
            while lent.ends.is_none() && self.push_piece(tx_contexts, &mut lent).is_ok() {}
            self.messages.lent.push_back(lent);
            self.ask_for_lent();
        }
        let tx_context = &mut tx_contexts[self.queue.tx_context];
        while self.messages.owes_control()
            && let Ok(buffer) = self.queue.reserve(tx_context, header::LEN)
        {
            let (kind, id) = self.messages.controls.pop_front().unwrap_or((MessageKind::Credit, 0));
            let work = (Operation::Send, buffer.first(header::LEN));
            // SAFETY: the buffer was just reserved.
            unsafe {
                buffer.start().cast::<u64>().write(self.messages.header(kind, id));
                self.queue.push(tx_context, work, Some(buffer), Purpose::Control);
            }
        }
    }

    /// Pushes an RDMA write of the count of revocations to the peer. It needs no credit, so the
    /// peer need not progress. Returns the queue's count of work requests after it, or `None` if
    /// there is no room.
    pub fn push_revocations(&mut self, tx_contexts: &mut TxContexts<B>, count: u64) -> Option<u64> {
        let (queue, len) = (&mut self.queue, size_of::<u64>());
        let tx_context = &mut tx_contexts[queue.tx_context];
        let buffer = queue.reserve(tx_context, len).ok()?;
        let write = Operation::Write { address: queue.far.words, key: queue.far.key };
        // SAFETY: the buffer was just reserved, and is aligned.
        unsafe {
            buffer.start().cast::<u64>().write(count ^ self.contact.their_mark);
            queue.push(tx_context, (write, buffer.first(len)), Some(buffer), Purpose::Control);
        }
        queue.wants_signal = true;
        Some(queue.pushed)
    }
}
