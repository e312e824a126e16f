//! One buffer type that can be any datatype, so that a test can choose at run time.

use ucp::raw::Data;
use ucp::{Generic, Pack, Sink, Source, Unpack, Vectored};

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    Contiguous,
    Scattered,
    Generic,
}

pub const SHAPES: [Shape; 3] = [Shape::Contiguous, Shape::Scattered, Shape::Generic];

/// Bytes that are packed in pieces of an odd size, and that insist on being visited in order.
#[derive(Debug)]
pub struct Tape {
    bytes: Vec<u8>,
    next: usize,
}

impl Pack for Tape {
    fn packed_len(&self) -> usize {
        self.bytes.len()
    }

    fn pack(&mut self, offset: usize, target: &mut [u8]) -> ucp::Result<usize> {
        assert_eq!(offset, self.next);
        let len = target.len().min(self.bytes.len() - offset).min(3001);
        target[..len].copy_from_slice(&self.bytes[offset..][..len]);
        self.next += len;
        Ok(len)
    }
}

impl Unpack for Tape {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> ucp::Result<()> {
        assert_eq!(offset, self.next);
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
        self.next += bytes.len();
        Ok(())
    }
}

#[derive(Debug)]
pub enum Buffer {
    Contiguous(Vec<u8>),
    Scattered(Vectored<Vec<u8>>),
    Generic(Generic<Tape>),
}

impl Shape {
    /// A buffer of these bytes. A scatter list has empty entries at its start, middle and end.
    pub fn of(self, bytes: Vec<u8>) -> Buffer {
        let len = bytes.len();
        match self {
            Self::Contiguous => Buffer::Contiguous(bytes),
            Self::Scattered => {
                let cuts = [0, 0, len / 7, len / 2, len / 2, len.saturating_sub(1), len, len];
                let parts = cuts.windows(2).map(|cut| bytes[cut[0]..cut[1]].to_vec());
                Buffer::Scattered(Vectored::new(parts))
            }
            Self::Generic => Buffer::Generic(Generic::new(Tape { bytes, next: 0 })),
        }
    }

    pub fn room(self, len: usize) -> Buffer {
        self.of(vec![0; len])
    }
}

impl Buffer {
    pub fn into_bytes(self) -> Vec<u8> {
        match self {
            Self::Contiguous(bytes) => bytes,
            Self::Scattered(list) => list.parts().concat(),
            Self::Generic(tape) => tape.into_inner().bytes,
        }
    }
}

impl ucp::raw::Sealed for Buffer {}

// SAFETY: each variant keeps the terms.
unsafe impl Source for Buffer {
    fn source(&mut self) -> Data {
        match self {
            Self::Contiguous(bytes) => bytes.source(),
            Self::Scattered(list) => list.source(),
            Self::Generic(tape) => tape.source(),
        }
    }
}

// SAFETY: each variant keeps the terms.
unsafe impl Sink for Buffer {
    fn sink(&mut self) -> Data {
        match self {
            Self::Contiguous(bytes) => bytes.sink(),
            Self::Scattered(list) => list.sink(),
            Self::Generic(tape) => tape.sink(),
        }
    }
}
