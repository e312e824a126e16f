//! How a failed lane winds down, and hands TCP the messages that its peer may not have received.
//!
//! The lane's messages stop at once. Its rails may finish the accesses under way, so that no atomic
//! fails for another queue's fault. They are severed if they do not finish in time.

use std::fmt::Display;
use std::time::{Duration, Instant};

use ucs::{Error, Status};

use super::contact::Fact;
use super::header::{Header, MessageKind};
use super::lane::Lane;
use super::rail::Rail;
use super::tx_context::TxContexts;
use crate::tcp::Replay;
use crate::verbs::Fault;
use crate::verbs::queues::Backend;

/// How long an adapter may make no progress while it holds memory that the user wants back.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);

impl<B: Backend> Lane<B> {
    /// Marks the lane as failed, so that it sends no more. Its next pump winds it down.
    pub fn halt(&mut self) {
        if !std::mem::replace(&mut self.has_failed, true) {
            self.still_since = Instant::now();
            self.restart_flushes();
            self.refresh();
        }
    }

    #[cold]
    pub fn fail(&mut self, cause: Error) {
        self.contact.fail(cause, true);
        self.halt();
    }

    /// Fails the lane without waiting for the accesses on its rails to finish.
    #[cold]
    pub fn break_off(&mut self, cause: Error) {
        self.contact.note(Fact::Broken);
        self.fail(cause);
    }

    #[cold]
    pub fn fail_posting(&mut self, fault: Fault) {
        let (peer, path) = (self.contact.peer(), self.contact.path());
        self.break_off(fault.explain(format_args!("posting to {peer}"), path));
    }

    pub fn silence(&self, time: impl Display) -> Error {
        let (peer, path) = (self.contact.peer(), self.contact.path());
        let why = format!("the adapter has had no answer from {peer} for {time}, {path}");
        Error::new(Status::EndpointTimeout, why)
    }

    #[cold]
    pub fn wind_down(&mut self, tx_contexts: &mut TxContexts<B>) {
        let tx_context = &mut tx_contexts[self.queue.tx_context];
        let buffers = self.queue.retire(tx_context).into_iter().filter_map(|entry| entry.buffer);
        buffers.for_each(|buffer| tx_context.buffers.release(buffer));
        self.accesses.abandon(Status::Canceled, &mut self.counters);
        self.ring_rails(tx_contexts);
        let is_hopeless = self.contact.is(Fact::Broken)
            || self.still_since.elapsed() > PATIENCE
            || self.rails.iter().any(|rail| rail.queue.path().port.is_down());
        if is_hopeless {
            self.sever_rails(tx_contexts);
        }
        self.wind_down_rails(tx_contexts);
    }

    /// Whether nothing is left that a later operation on another lane could overtake.
    pub fn is_drained(&self) -> bool {
        let is_over = |rail: &Rail<B>| rail.queue.is_idle() && !rail.has_backlog();
        self.accesses.is_idle() && self.returned.is_empty() && self.rails.iter().all(is_over)
    }

    /// Stops the lane, and returns the unacknowledged messages for replay. A message that was sent
    /// in pieces is replayed whole, however many of them had arrived.
    pub fn surrender(&mut self, tx_contexts: &mut TxContexts<B>) -> Replay {
        self.halt();
        self.wind_down(tx_contexts);
        let messages = &mut self.messages;
        let (mut replay, acknowledged) = (Replay::after(messages.whole), messages.acknowledged);
        let mut lent =
            messages.lent.iter().filter(|lent| lent.ends.is_none_or(|ends| ends.1 > acknowledged));
        let mut resend_lent = |replay: &mut Replay, is_posted: bool| {
            if let Some(lent) = lent.next().filter(|lent| lent.ends.is_some() == is_posted) {
                // SAFETY: the payload stays readable until its message is complete.
                unsafe { replay.zero_copy(lent.id, &lent.header, lent.payload) };
            }
        };
        messages.kept.exchange(|buffer| {
            let mut bytes = buffer.bytes();
            match bytes.take_word().and_then(Header::decode) {
                Some(Header { kind: MessageKind::Message, id, .. }) => replay.message(id, bytes),
                _ if buffer.is_partial() => {}
                _ => resend_lent(&mut replay, true),
            }
            buffer
        });
        resend_lent(&mut replay, false);
        messages.discard(&mut tx_contexts[self.queue.tx_context].buffers);
        replay
    }
}
