//! The sender's part in a peer's [CPU gets](super::cpu_gets): it writes pieces through CMA, or pushes
//! the data through the ring. The receiver can always finish without that.

use std::collections::VecDeque;

use uct::{Endpoint, Pace, Posted, Slot};
use zerocopy::IntoBytes;

use super::split::{self, Pieces};
use crate::core::{DataHeader, Lanes, MessageId, RequestIds};

/// The most gets that run at once. Each can have one of the shared control words.
pub(crate) const WORDS: usize = 64;
/// In a request for help, the bits of `claim` between the word's index and its generation: the
/// receiver leaves all pieces to the sender, or wants them pushed. Both together say that it has
/// chosen the ring for this size.
pub(super) const DELEGATED: u64 = 1 << 6;
pub(super) const PUSHED: u64 = 1 << 7;
pub(super) const GENERATION_SHIFT: u32 = 8;
/// The fragments that one progress pushes.
const FRAGMENTS_PER_TURN: usize = 8;
/// The sends that may skip the rendezvous after such a choice. The next lets the receiver measure again.
const EAGER_SENDS: u8 = 15;

/// A peer's get of one of this worker's sends.
#[derive(Clone, Copy)]
struct Help {
    id: u64,
    target: u64,
    len: usize,
    claim: u64,
    pushed: usize,
}

#[derive(Default)]
pub(crate) struct Helps {
    queue: VecDeque<Help>,
    /// The power of two of the size for which the peer has last chosen the ring, and the eager sends left.
    eager: (u32, u8),
}

impl Helps {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether there is a piece to write, which unlike a push never waits for the peer.
    pub fn has_writes(&self) -> bool {
        !self.queue.iter().all(Help::is_pushed)
    }

    /// Takes on the peer's request to help with the send `id`.
    pub fn add(&mut self, id: u64, target: u64, len: usize, claim: u64) {
        if claim & (PUSHED | DELEGATED) == PUSHED | DELEGATED {
            self.eager = (len.max(1).ilog2(), EAGER_SENDS);
        }
        // The peer runs at most `WORDS` gets, so with more than that the oldest has ended.
        if self.queue.len() >= WORDS {
            self.queue.pop_front();
        }
        self.queue.push_back(Help { id, target, len, claim, pushed: 0 });
    }

    /// Whether the peer would have a send of this length pushed anyway. That answer is given only so often.
    pub fn take_eager_send(&mut self, len: usize) -> bool {
        let is_wanted = self.eager.1 > 0 && len.checked_ilog2() == Some(self.eager.0);
        self.eager.1 -= u8::from(is_wanted);
        is_wanted
    }

    /// Pushes some fragments of the oldest send that is wanted so. Returns their number.
    pub fn push(&mut self, sends: &mut RequestIds, lanes: &mut Lanes) -> usize {
        let mut events = 0;
        while events < FRAGMENTS_PER_TURN
            && let Some(index) = self.queue.iter().position(Help::is_pushed)
        {
            match self.queue[index].push_fragment(sends, lanes) {
                Some(true) => events += 1,
                Some(false) => break,
                None => _ = self.queue.remove(index),
            }
        }
        events
    }

    /// Writes one piece of a send. Returns the number of events.
    pub fn write(&mut self, sends: &mut RequestIds, lanes: &mut Lanes) -> usize {
        loop {
            let is_over = |help: &mut Help| {
                let word = lanes.messages.control_words().map(|words| &words.theirs[help.word()]);
                let is_open =
                    word.is_some_and(|word| split::has_unclaimed(word, help.generation()));
                !is_open && !help.is_pushed()
            };
            // The receiver works from the oldest on, so the two meet as late as can be.
            while self.queue.len() > 1 && self.queue.pop_front_if(is_over).is_some() {}
            let Some(index) = self.queue.iter().rposition(|help| !help.is_pushed()) else {
                return 0;
            };
            if self.queue[index].write_piece(sends, lanes, index > 0).is_some() {
                return 1;
            }
            self.queue.remove(index);
        }
    }
}

impl Help {
    fn is_pushed(&self) -> bool {
        self.claim & PUSHED != 0
    }

    fn word(&self) -> usize {
        self.claim as usize % WORDS
    }

    fn generation(&self) -> u64 {
        self.claim >> GENERATION_SHIFT
    }

    /// The start of the send's buffer, if that still awaits a receiver that could read it, and is long enough.
    fn source(&self, sends: &mut RequestIds, lanes: &Lanes) -> Option<*const u8> {
        lanes.table().bulk.as_ref().and(lanes.messages.control_words())?;
        let request = sends.place(self.id)?.as_mut()?;
        let is_rts = request.remote().has_unread_data();
        let memory = request.data.as_contiguous().filter(|all| is_rts && self.len <= all.len())?;
        Some(memory.cast_const().cast())
    }

    /// Returns whether the ring had room, or `None` if nothing is left to push.
    fn push_fragment(&mut self, sends: &mut RequestIds, lanes: &mut Lanes) -> Option<bool> {
        let len = (self.len - self.pushed).min(lanes.table().fragment);
        let source = self.source(sends, lanes).filter(|_| len > 0)?.wrapping_add(self.pushed);
        let header = DataHeader { receiver: self.id, offset: self.pushed };
        let pack = |slot: &mut Slot<'_>| {
            slot.push(header.as_bytes());
            // SAFETY: the fragment lies in the send's buffer, and the slot has room for it.
            unsafe { slot.push_raw(source, len) };
        };
        let capacity = size_of_val(&header) + len;
        let is_sent =
            lanes.messages.send_connected(MessageId::PUSH, capacity, Pace::Now, pack).is_ok();
        self.pushed += if is_sent { len } else { 0 };
        Some(is_sent)
    }

    fn write_piece(self, sends: &mut RequestIds, lanes: &mut Lanes, has_older: bool) -> Option<()> {
        let start = self.source(sends, lanes)?;
        let (pieces, word) = (Pieces::new(self.len), self.word());
        let most = pieces.step(has_older || self.claim & DELEGATED != 0);
        let words = lanes.messages.control_words()?;
        let indices = split::claim_back(&words.theirs[word], self.generation(), most)?;
        let (count, bytes) = (indices.end - indices.start, pieces.bytes(indices));
        let source = std::ptr::slice_from_raw_parts(start.wrapping_add(bytes.start), bytes.len());
        let target = self.target.wrapping_add(bytes.start as u64);
        // SAFETY: the piece lies in the send's buffer, and the peer has exposed the target.
        let written = unsafe { lanes.bulk()?.put(source, target, None) } == Ok(Posted::Done);
        let unwritten = if written { 0 } else { count };
        split::release_back(&lanes.messages.control_words()?.theirs[word], unwritten);
        written.then_some(())
    }
}
