//! The ping-pong slot: a few cache lines that the two sides of a pair write in turns, so that a
//! short reply goes into the lines that have just brought its request. The lines of a ring would
//! first have to be taken from its reader's cache.
//!
//! ```text
//! | header: sequence (32 bits), length (16), writer (8), id (8) | payload |
//! ```
//!
//! Sending through the slot passes the turn to the peer, who has it once it has read the record.
//! The record is ordered among the ring's records by a sequence number that the ring skips.

use std::cell::Cell;

use ucs::cpu::CACHE_LINE;
use ucs::sync::atomic::{AtomicU64, Ordering};

use crate::transport::ring::HEADER;

/// The longest payload.
pub(super) const ROOM: usize = 17 * CACHE_LINE - HEADER;

/// For how many of the peer's records a side that has seen two records cross leaves the slot unused.
const PAUSE: u8 = u8::MAX;

#[derive(Clone, Copy, PartialEq)]
enum Holder {
    Peer,
    Own,
    /// This side has the turn, and does not use it until its pause is over.
    Pausing,
}

/// One side's view of the ping-pong slot.
pub(super) struct Turn {
    holder: Cell<Holder>,
    pause: Cell<u8>,
    /// This side's name as a writer: 1 or 2.
    name: u8,
}

/// A record that has come through the ping-pong slot.
#[derive(Clone, Copy)]
pub(super) struct SlotRecord {
    pub id: u8,
    /// The length as the peer wrote it, which may exceed the slot's room.
    pub len: usize,
}

impl Turn {
    /// One side of a pair is the first, and starts with the turn.
    pub fn new(is_first: bool) -> Self {
        let holder = if is_first { Holder::Own } else { Holder::Peer };
        Self { holder: holder.into(), pause: 0.into(), name: 1 + u8::from(is_first) }
    }

    #[inline(always)]
    pub fn is_ours(&self) -> bool {
        self.holder.get() == Holder::Own
    }

    /// Publishes the payload that was written during this turn, which ends it.
    #[inline(always)]
    pub fn pass(&self, header: &AtomicU64, sequence: u32, SlotRecord { id, len }: SlotRecord) {
        self.holder.set(Holder::Peer);
        let rest = len as u64 | u64::from(self.name) << 16 | u64::from(id) << 24;
        header.store(u64::from(sequence) | rest << 32, Ordering::Release);
    }

    /// The peer's record, if it is the next one. During this side's turn the slot holds only a
    /// record that was already read.
    #[inline(always)]
    pub fn peek(&self, header: &AtomicU64, sequence: u32) -> Option<SlotRecord> {
        if self.holder.get() != Holder::Peer {
            return None;
        }
        // Acquires the payload, and the peer's last read of the one before.
        let header = header.load(Ordering::Acquire);
        let ([.., writer, id], len) = (header.to_le_bytes(), (header >> 32) as u16);
        (header as u32 == sequence && writer ^ self.name == 3)
            .then_some(SlotRecord { id, len: len.into() })
    }

    /// This side's last record with its sequence number, unless the peer has replied through the slot.
    pub fn last_passed(&self, header: &AtomicU64) -> Option<(u32, SlotRecord)> {
        let header = header.load(Ordering::Acquire);
        let ([.., writer, id], len) = (header.to_le_bytes(), usize::from((header >> 32) as u16));
        (writer == self.name && len <= ROOM).then_some((header as u32, SlotRecord { id, len }))
    }

    /// Takes the turn, once the payload of the peer's record has been read.
    #[inline(always)]
    pub fn take(&self) {
        self.holder.set(if self.pause.get() == 0 { Holder::Own } else { Holder::Pausing });
    }

    /// Leaves the slot unused for a while, from this side's next turn on.
    #[inline(always)]
    pub fn pause(&self) {
        self.pause.set(PAUSE);
    }

    /// Counts a record of the peer's towards the end of the pause.
    #[inline(always)]
    pub fn count_down(&self) {
        if let left @ 1.. = self.pause.get() {
            self.pause.set(left - 1);
            if left == 1 && self.holder.get() == Holder::Pausing {
                self.holder.set(Holder::Own);
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_pause_ends_with_the_turn_where_it_was_and_shows_no_old_record() {
        for has_turn in [false, true] {
            let (header, [first, second]) = (AtomicU64::new(0), [true, false].map(Turn::new));
            second.pause();
            if has_turn {
                first.pass(&header, 1, SlotRecord { id: 0, len: 0 });
                second.take();
            }
            for _ in 0..PAUSE {
                assert!(!second.is_ours() && second.peek(&header, 1).is_none());
                second.count_down();
            }
            assert_eq!([first.is_ours(), second.is_ours()], [!has_turn, has_turn]);
        }
    }

    #[test]
    fn no_header_passes_for_a_record_but_the_peers_next() {
        for sequence in [0, 1, u32::MAX] {
            let (header, [first, second]) = (AtomicU64::new(0), [true, false].map(Turn::new));
            let finds =
                |turn: &Turn| turn.peek(&header, sequence).map(|found| (found.id, found.len));
            assert_eq!((finds(&first), finds(&second)), (None, None));
            for (writer, reader) in [(&first, &second), (&second, &first)] {
                assert!(writer.is_ours() && !reader.is_ours());
                writer.pass(&header, sequence, SlotRecord { id: 255, len: ROOM });
                assert!(reader.peek(&header, sequence.wrapping_sub(1)).is_none());
                assert_eq!((finds(writer), finds(reader)), (None, Some((255, ROOM))));
                reader.take();
                // The sequence numbers come round again.
                assert_eq!((finds(writer), finds(reader)), (None, None));
            }
        }
    }
}
