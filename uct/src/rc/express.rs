//! The short send: a small message goes to the adapter at once, in a few dozen instructions.
//!
//! Credit, and room in the send queue and in the completion queue, are checked once for a run of
//! such sends. Any other work on the queue ends the run, as does a fence, a backlog or a failure.

use super::header::{self, MessageKind};
use super::lane::Lane;
use super::send_buffers::SMALL;
use super::tx_context::TxContexts;
use crate::Slot;
use crate::verbs::queues::Backend;

/// The most buffers that a lane takes ahead of their use.
const SPARES_AT_ONCE: u64 = 16;

impl<B: Backend> Lane<B> {
    /// Returns whether a short send of that length may follow, and reserves room and buffers for it
    /// where it can.
    #[inline(always)]
    pub fn prepare_express(&mut self, tx_contexts: &mut TxContexts<B>, capacity: usize) -> bool {
        let fits = capacity < self.express_limit && !self.is_held;
        if fits && (self.queue.pushed >= self.queue.express_end || self.messages.spare.is_empty()) {
            self.renew(tx_contexts);
        }
        fits
    }

    /// The exclusive limit on the length of short sends. It is zero unless it admits the longest
    /// message that a caller may send without preparing.
    pub fn express_limit_with(max_inline: usize) -> usize {
        let limit = (max_inline.min(SMALL) + 1).saturating_sub(header::LEN);
        if limit > crate::Lane::MAX_EXPRESS { limit } else { 0 }
    }

    #[inline(never)]
    fn renew(&mut self, tx_contexts: &mut TxContexts<B>) {
        let (messages, tx_context) = (&mut self.messages, &mut tx_contexts[self.queue.tx_context]);
        self.queue.allow_express(tx_context, messages.credit());
        if messages.spare.is_empty() && self.queue.pushed < self.queue.express_end {
            let count = (1 + messages.sent - messages.acknowledged).min(SPARES_AT_ONCE);
            let buffers = (0..count).map_while(|_| tx_context.buffers.take(SMALL));
            buffers.for_each(|buffer| messages.spare.push(buffer));
        }
    }

    /// Sends at most `capacity` bytes, or does nothing and returns false.
    ///
    /// # Safety
    /// The capacity was [prepared](Self::prepare_express), or is at most
    /// [`MAX_EXPRESS`](crate::Lane::MAX_EXPRESS).
    #[inline(always)]
    pub unsafe fn send_express(
        &mut self,
        (id, capacity): (u8, usize),
        pack: impl FnOnce(&mut Slot<'_>),
    ) -> bool {
        if self.queue.pushed >= self.queue.express_end {
            return false;
        }
        let Some(mut buffer) = self.messages.spare.pop() else { return false };
        let start = buffer.start();
        // SAFETY: a run of short sends has credit and room, and all earlier work has been rung. The
        // buffer holds the header and the capacity, and the adapter takes that much inline.
        let outcome = unsafe {
            let len = header::LEN + Slot::fill(start.add(header::LEN), capacity, pack);
            start.cast::<u64>().write(self.messages.header(MessageKind::Message, id));
            buffer.set_len(len);
            self.messages.keep(buffer, self.queue.pushed + 1);
            self.queue.send_now(std::ptr::slice_from_raw_parts(start, len))
        };
        outcome.unwrap_or_else(|fault| self.fail_posting(fault));
        true
    }
}
