//! Loops through shared memory: a cache line each way, and single-writer rings.
//!
//! A ring's slots are whole cache lines: a word with the message's number, then its payload. The
//! reader polls that word, and in a stream tells the writer its position only now and then.

use std::hint::{black_box, spin_loop};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::{Result, ensure};
use ucs::cpu::{CACHE_LINE, prefetch_for_write};

use crate::pair::{Pair, Traffic};
use crate::shared::{APART, await_at_least, words};

const WORD: usize = size_of::<u64>();
const MAX_SIZE: usize = 64 << 10;
/// About the bytes in a ring: enough to keep reader and writer apart, and well within an L2 cache.
const RING_BYTES: usize = 128 << 10;
const FEWEST_SLOTS: usize = 8;
/// How far ahead of itself a streaming writer claims cache lines.
const CLAIM_AHEAD_BYTES: usize = 1024;
/// Pauses of a streaming reader that has caught up. Polling at once would take from the writer
/// each line that it is about to fill.
const READER_BACKOFF: usize = 32;

/// The time for a write on one core to be seen on the other.
pub fn distance(pair: &Pair) -> Result<f64> {
    let lines = words(2 * APART)?;
    let (ping, pong) = (&lines[0], &lines[APART]);
    pair.time(|side| {
        Ok(move |numbers: Range<u64>| {
            for number in numbers {
                if side.leads {
                    ping.store(number, Release);
                    await_at_least(pong, number);
                } else {
                    await_at_least(ping, number);
                    pong.store(number, Release);
                }
            }
            Ok(())
        })
    })
}

pub fn measure(pair: &Pair, size: usize) -> Result<f64> {
    ensure!(size <= MAX_SIZE, "a ring takes at most {MAX_SIZE} bytes; try a CMA loop");
    let (forth, back) = (Ring::new(size)?, Ring::new(size)?);
    pair.time(|side| {
        let mut message = vec![1; size];
        Ok(move |numbers: Range<u64>| {
            let rings = if side.leads { (forth, back) } else { (back, forth) };
            // With the size known to the compiler, a copy is a few moves and not a call.
            match size {
                8 => run(pair.traffic, side.leads, rings, &mut message[..8], numbers),
                256 => run(pair.traffic, side.leads, rings, &mut message[..256], numbers),
                _ => run(pair.traffic, side.leads, rings, &mut message, numbers),
            }
            Ok(())
        })
    })
}

#[inline(always)]
fn run(
    traffic: Traffic,
    leads: bool,
    rings: (Ring, Ring),
    message: &mut [u8],
    numbers: Range<u64>,
) {
    let (outgoing, incoming) = rings;
    match (traffic, leads) {
        (Traffic::PingPong, _) => {
            for number in numbers {
                if leads {
                    outgoing.write(number, message);
                }
                incoming.read(number, message, 0);
                if !leads {
                    outgoing.write(number, message);
                }
            }
        }
        (Traffic::Stream, true) => outgoing.write_all(numbers, message),
        (Traffic::Stream, false) => incoming.read_all(numbers, message),
    }
}

#[derive(Clone, Copy)]
struct Ring {
    /// The number of the last message that the reader has told of.
    position: &'static AtomicU64,
    slots: &'static [AtomicU64],
    slot_words: usize,
    /// A power of two.
    capacity: u64,
}

impl Ring {
    fn new(size: usize) -> Result<Self> {
        let slot_bytes = (WORD + size).next_multiple_of(CACHE_LINE);
        let capacity = (RING_BYTES / slot_bytes).max(FEWEST_SLOTS).next_power_of_two();
        let slot_words = slot_bytes / WORD;
        let (head, slots) = words(APART + capacity * slot_words)?.split_at(APART);
        Ok(Self { position: &head[0], slots, slot_words, capacity: capacity as u64 })
    }

    /// A message's header, and the address of its payload.
    #[inline(always)]
    fn slot(self, number: u64, size: usize) -> (&'static AtomicU64, *mut u8) {
        let start = (number & (self.capacity - 1)) as usize * self.slot_words;
        let slot = &self.slots[start..][..1 + size.div_ceil(WORD)];
        (&slot[0], slot[1..].as_ptr().cast_mut().cast())
    }

    #[inline(always)]
    fn write(self, number: u64, message: &[u8]) {
        let (header, payload) = self.slot(number, message.len());
        // SAFETY: `slot` checked the length, atomics may be written through a shared reference, and
        // the reader is done with this slot and returns to it only after the store below.
        unsafe { payload.copy_from_nonoverlapping(message.as_ptr(), message.len()) };
        header.store(number, Release);
    }

    #[inline(always)]
    fn read(self, number: u64, message: &mut [u8], pauses: usize) {
        let (header, payload) = self.slot(number, message.len());
        while header.load(Acquire) != number {
            (0..pauses).for_each(|_| spin_loop());
        }
        // SAFETY: `slot` checked the length, and the writer leaves a published slot alone until it
        // hears that the slot was read.
        unsafe { payload.copy_to_nonoverlapping(message.as_mut_ptr(), message.len()) };
        black_box(message.as_mut_ptr());
    }

    #[inline(always)]
    fn write_all(self, numbers: Range<u64>, message: &[u8]) {
        let slot_bytes = self.slot_words * WORD;
        let ahead = (CLAIM_AHEAD_BYTES / slot_bytes) as u64 + 1;
        let (last, mut writable) = (numbers.end - 1, 0);
        for number in numbers {
            if number + ahead > writable {
                let needed = (number + ahead).saturating_sub(self.capacity);
                writable = await_at_least(self.position, needed) + self.capacity;
            }
            let claimed = self.slot(number + ahead, 0).0.as_ptr().cast::<u8>();
            for offset in (0..WORD + message.len()).step_by(CACHE_LINE) {
                prefetch_for_write(claimed.wrapping_add(offset));
            }
            self.write(number, message);
        }
        await_at_least(self.position, last);
    }

    #[inline(always)]
    fn read_all(self, numbers: Range<u64>, message: &mut [u8]) {
        let last = numbers.end - 1;
        for number in numbers {
            self.read(number, message, READER_BACKOFF);
            if number & (self.capacity / 4 - 1) == 0 || number == last {
                self.position.store(number, Release);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_come_out_as_they_went_in_over_several_laps() {
        for size in [1, 8, 57, 256, MAX_SIZE] {
            let ring = Ring::new(size).unwrap();
            for number in 1..3 * ring.capacity {
                let (sent, mut received) = (vec![number as u8; size], vec![0; size]);
                ring.write(number, &sent);
                ring.read(number, &mut received, 0);
                assert_eq!(received, sent);
            }
        }
    }
}
