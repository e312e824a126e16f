//! Payloads in which every byte depends on its place, and a seeded source of choices.

/// SplitMix64: the same seed gives every rank the same choices.
#[derive(Clone, Debug)]
pub struct Random(pub u64);

impl Random {
    /// The next number.
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// A number below `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        (self.word() % limit as u64) as usize
    }
}

/// The first `len` bytes of the pattern with this seed.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let (mut random, mut bytes) = (Random(Random(seed).word()), vec![0; len.next_multiple_of(8)]);
    bytes.as_chunks_mut().0.iter_mut().for_each(|word| *word = random.word().to_le_bytes());
    bytes.truncate(len);
    bytes
}

/// Asserts that `bytes` are the start of the pattern with this seed.
#[track_caller]
pub fn check(seed: u64, bytes: &[u8]) {
    let expected = pattern(seed, bytes.len());
    if bytes != expected {
        let first = bytes.iter().zip(expected).position(|(&found, expected)| found != expected);
        panic!("of {} bytes with seed {seed}, the one at {first:?} is wrong", bytes.len());
    }
}
