//! The payload of `--verify`.
//!
//! Each byte depends on the message's number and on its place in the message, so a byte that is
//! stale, misplaced or from another message shows. Any part can be written or checked alone, which
//! scatter lists and streams need.

use std::ops::Range;

use anyhow::{Result, bail, ensure};

const WORD: usize = size_of::<u64>();
/// How much of a [`Bytes`] is copied at a time.
const CHUNK: usize = 1024;

/// What buffers hold at first. It is not the first sequence number of any test.
pub const FILLER: u8 = 0xa5;

/// Memory that a peer may write, and that is therefore reached only by copying.
pub trait Bytes {
    fn load(&self, offset: usize, target: &mut [u8]) -> Result<()>;
    fn store(&self, offset: usize, source: &[u8]) -> Result<()>;
}

/// The contents of the message with this number.
#[derive(Clone, Copy, Debug)]
pub struct Pattern(pub u64);

impl Pattern {
    /// A pattern that differs from this one in every byte.
    pub fn inverted(self) -> Self {
        Self(self.0 ^ 0xff)
    }

    /// Writes the bytes that begin at `offset` in the message.
    pub fn fill(self, offset: usize, part: &mut [u8]) {
        let (head, rest) = part.split_at_mut(head_length(offset, part.len()));
        head.copy_from_slice(&self.word(offset / WORD)[offset % WORD..][..head.len()]);
        let (words, tail) = rest.as_chunks_mut::<WORD>();
        let first = offset.div_ceil(WORD);
        for (index, word) in words.iter_mut().enumerate() {
            *word = self.word(first + index);
        }
        tail.copy_from_slice(&self.word(first + words.len())[..tail.len()]);
    }

    /// Checks the bytes that begin at `offset` in the message, and names the first wrong one.
    pub fn check(self, offset: usize, part: &[u8]) -> Result<()> {
        const BLOCK: usize = 256;
        let mut expected = [0; BLOCK];
        for (block, start) in part.chunks(BLOCK).zip((offset..).step_by(BLOCK)) {
            let expected = &mut expected[..block.len()];
            self.fill(start, expected);
            if block != expected {
                let at = block.iter().zip(&*expected).take_while(|(a, b)| a == b).count();
                bail!(
                    "message {} arrived corrupt: byte {} is {:#04x} and should be {:#04x}",
                    self.0,
                    start + at,
                    block[at],
                    expected[at]
                );
            }
        }
        Ok(())
    }

    /// Writes the whole message to these pieces of `memory`.
    pub fn fill_pieces(self, memory: &impl Bytes, pieces: &[Range<usize>]) -> Result<()> {
        for_each_chunk(pieces, |offset, place, chunk| {
            self.fill(offset, chunk);
            memory.store(place, chunk)
        })
    }

    /// Checks the whole message in these pieces of `memory`.
    pub fn check_pieces(self, memory: &impl Bytes, pieces: &[Range<usize>]) -> Result<()> {
        for_each_chunk(pieces, |offset, place, chunk| {
            memory.load(place, chunk)?;
            self.check(offset, chunk)
        })
    }

    fn word(self, index: usize) -> [u8; WORD] {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let seed = (self.0 >> 8).wrapping_mul(ODD).wrapping_add(index as u64 + 1);
        let mixed = (seed ^ seed >> 32).wrapping_mul(ODD);
        // The number's low byte goes into every byte unmixed, so that even one-byte messages differ
        // from their neighbours.
        (mixed ^ mixed >> 32 ^ u64::from_le_bytes([self.0 as u8; WORD])).to_le_bytes()
    }
}

/// Checks a word of `width` bytes that `count` atomic operations have each raised by one.
pub fn check_word(count: u64, found: u64, width: usize) -> Result<()> {
    let expected = count & u64::MAX >> (8 * (WORD - width));
    ensure!(found == expected, "after {count} atomic operations the word is corrupt: {found:#x}");
    Ok(())
}

/// Calls `visit` with each chunk's offset in the message, its place in memory, and a buffer for it.
fn for_each_chunk(
    pieces: &[Range<usize>],
    mut visit: impl FnMut(usize, usize, &mut [u8]) -> Result<()>,
) -> Result<()> {
    let (mut chunk, mut offset) = ([0; CHUNK], 0);
    for piece in pieces {
        for place in piece.clone().step_by(CHUNK) {
            let length = CHUNK.min(piece.end - place);
            visit(offset, place, &mut chunk[..length])?;
            offset += length;
        }
    }
    Ok(())
}

/// How many of `length` bytes at `offset` come before a word boundary.
fn head_length(offset: usize, length: usize) -> usize {
    (offset.next_multiple_of(WORD) - offset).min(length)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn message(number: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        Pattern(number).fill(0, &mut bytes);
        bytes
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_part_can_be_written_and_checked_alone(
            number: u64, start in 0..600usize, length in 0..600usize,
        ) {
            let mut part = vec![0; length];
            Pattern(number).fill(start, &mut part);
            prop_assert_eq!(&part[..], &message(number, start + length)[start..]);
            prop_assert!(Pattern(number).check(start, &part).is_ok());
        }

        #[test]
        fn a_flipped_bit_is_found_and_named(number: u64, at in 0..1000usize, bit in 0..8u8) {
            let mut bytes = message(number, 1000);
            bytes[at] ^= 1u8 << bit;
            let error = Pattern(number).check(0, &bytes).unwrap_err().to_string();
            prop_assert!(error.contains(&format!("byte {at} ")), "{}", error);
        }
    }

    #[test]
    fn a_word_must_hold_the_count_cut_to_its_width() {
        let count = 1 << 32 | 7;
        assert!(check_word(count, 7, 4).is_ok() && check_word(count, count, 8).is_ok());
        assert!(check_word(count, 7, 8).is_err() && check_word(count, 8, 4).is_err());
    }

    #[test]
    fn stale_or_shifted_data_does_not_pass() {
        assert!(Pattern(1).check(0, &message(0, 1)).is_err());
        assert!(Pattern(256).check(0, &message(0, 8)).is_err());
        assert!(Pattern(0).check(4096, &message(0, 8)).is_err());
        assert!(Pattern(0).check(0, &[0; 8]).is_err());
    }
}
