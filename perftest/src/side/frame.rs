//! What crosses the side channel: a line of greeting each way, then frames of a type byte, a 32-bit
//! little-endian length and that many bytes. A length is bounded before anything is allocated.

use std::io::{self, ErrorKind, Read, Write};

/// The start of every version's greeting.
pub const PRODUCT: &str = "rucx ucx_perftest protocol ";
/// Raise this whenever frames, `Flags` or the drivers' exchanges change.
pub const VERSION: u32 = 1;
const MAX_PAYLOAD: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    /// From the client: the flags of the next test.
    Test = 1,
    /// One side's half of an exchange.
    Data,
    /// The client has no more tests, or the server confirms that.
    Done,
    /// Why the sender is about to exit.
    Failed,
}

pub fn write(mut to: impl Write, kind: Type, payload: &[u8]) -> io::Result<()> {
    let length = bounded(payload.len())? as u32;
    to.write_all(&[&[kind as u8][..], &length.to_le_bytes(), payload].concat())
}

pub fn read(mut from: impl Read) -> io::Result<(Type, Vec<u8>)> {
    let mut header = [0; 5];
    from.read_exact(&mut header)?;
    let [code, length @ ..] = header;
    let kind = [Type::Test, Type::Data, Type::Done, Type::Failed]
        .into_iter()
        .find(|&kind| kind as u8 == code)
        .ok_or_else(|| invalid(format!("there is no frame of type {code}")))?;
    let mut payload = vec![0; bounded(u32::from_le_bytes(length) as usize)?];
    from.read_exact(&mut payload)?;
    Ok((kind, payload))
}

fn bounded(length: usize) -> io::Result<usize> {
    if length > MAX_PAYLOAD {
        return Err(invalid(format!("a frame of {length} bytes is over the limit, {MAX_PAYLOAD}")));
    }
    Ok(length)
}

fn invalid(reason: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_enormous_length_or_unknown_type_is_refused_from_the_header_alone() {
        for header in [[2, 0xff, 0xff, 0xff, 0xff], [9, 1, 0, 0, 0]] {
            assert_eq!(read(&header[..]).unwrap_err().kind(), ErrorKind::InvalidData);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_frame_is_read_back_whole_or_not_at_all(payload: Vec<u8>, cut: prop::sample::Index) {
            let mut bytes = Vec::new();
            write(&mut bytes, Type::Data, &payload).unwrap();
            prop_assert_eq!(read(&bytes[..]).unwrap(), (Type::Data, payload));
            prop_assert!(read(&bytes[..cut.index(bytes.len())]).is_err());
        }
    }
}
