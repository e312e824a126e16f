//! Each end of a ring against a peer that writes whatever it likes: no cursor or record leaves the
//! ring.

use std::sync::atomic::Ordering::Relaxed;

use super::*;

/// Memory that panics at any access outside the ring.
#[derive(Clone, Copy)]
pub(super) struct Checked<'a> {
    pub words: &'a [AtomicU64],
    pub position: &'a AtomicU64,
}

impl Memory for Checked<'_> {
    fn capacity(&self) -> usize {
        size_of_val(self.words)
    }

    unsafe fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(HEADER));
        &self.words[offset / HEADER]
    }

    fn position(&self) -> &AtomicU64 {
        self.position
    }
}

impl Checked<'_> {
    pub fn range(&self, offset: usize, len: usize) -> &[AtomicU64] {
        &self.words[offset / HEADER..(offset + len).div_ceil(HEADER)]
    }
}

fn zeros(capacity: usize) -> Vec<AtomicU64> {
    (0..capacity / HEADER).map(|_| AtomicU64::new(0)).collect()
}

/// Each move is the position that the reader claims, a length to write, and whether to shrink.
pub(super) fn against_reader(capacity: usize, moves: impl IntoIterator<Item = (u64, usize, bool)>) {
    let memory = Checked { words: &zeros(capacity), position: &AtomicU64::new(0) };
    let mut writer = Writer::new(memory);
    for (position, len, shrink) in moves {
        memory.position.store(position, Relaxed);
        let len = len % (capacity / 4 + LINE);
        if let Some(offset) = writer.reserve(len) {
            assert!(offset + len <= capacity);
            // SAFETY: the room was just reserved.
            unsafe { writer.commit(offset, 0, len) };
        }
        if shrink && let Some(unused) = writer.shrink().or_else(|| writer.shrink()) {
            assert!(unused.iter().all(|range| range.start <= range.end && range.end <= capacity));
        }
        assert!(writer.cursor < capacity && writer.limit <= capacity);
    }
}

/// Each move is the upper half of the next header, and the word after it.
pub(super) fn against_writer(capacity: usize, moves: impl IntoIterator<Item = (u64, u64)>) {
    let memory = Checked { words: &zeros(capacity), position: &AtomicU64::new(0) };
    let mut reader = Reader::new(memory);
    for (len, target) in moves {
        let [header, word] = memory.range(reader.cursor, 2 * HEADER) else { unreachable!() };
        header.store(len << 32 | u64::from(reader.sequence), Relaxed);
        word.store(target, Relaxed);
        if let Ok(Some(record)) = reader.next() {
            assert!(record.offset + record.len <= capacity);
        }
        assert!(reader.cursor < capacity && reader.cursor.is_multiple_of(LINE));
    }
}

/// The first byte gives the capacity, and each pair of 32-bit numbers after it a move.
pub(crate) fn check(bytes: &[u8]) {
    let Some((power, moves)) = bytes.split_first() else { return };
    let capacity = 1024 << (power % 7);
    let moves = moves.as_chunks().0.iter().map(|&pair| {
        let [len, place]: [i32; 2] = zerocopy::transmute!(u64::from_le_bytes(pair));
        (len as u64, place as u64)
    });
    against_reader(capacity, moves.clone().map(|(len, at)| (at, len as usize, len >> 63 != 0)));
    against_writer(capacity, moves);
}

pub(crate) fn samples() -> Vec<Vec<u8>> {
    let moves = [[200, 0], [200, 256], [JUMP as u32, 960], [8, 512], [240, 768], [u32::MAX, 0]];
    vec![[&[0], zerocopy::IntoBytes::as_bytes(&moves.repeat(4)[..])].concat()]
}
