//! One send register: tells doorbells and BlueFlame copies from the stores that make them up.

use crate::abi::MLX5_SEND_WQE_BB;
use crate::wire::Kind;

/// A register is two buffers, which software uses in turn.
pub const SIZE: usize = 2 * BUFFER;
const BUFFER: usize = 256;
const DOORBELL: usize = 8;

pub struct Register {
    /// The buffer that is being written, and how much of it has been.
    start: usize,
    filled: usize,
    /// Whether its first store was a doorbell by itself. Nothing tells if more will follow one.
    rung: bool,
    bytes: [u8; BUFFER],
}

impl Default for Register {
    fn default() -> Self {
        Self { start: 0, filled: 0, rung: false, bytes: [0; BUFFER] }
    }
}

impl Register {
    /// Takes an aligned store of 8 to 64 bytes, and returns what the adapter is to hear of now.
    pub fn store(
        &mut self,
        offset: usize,
        bytes: &[u8],
    ) -> Result<Option<(Kind, &[u8])>, &'static str> {
        let filled = std::mem::take(&mut self.filled);
        let within = offset % BUFFER;
        if within == 0 {
            if filled > DOORBELL {
                return Err(
                    "a BlueFlame copy that is shorter than its WQE, or longer than the buffer",
                );
            }
            (self.start, self.rung) = (offset, bytes.len() == DOORBELL);
        } else if offset != self.start + filled {
            return Err("a BlueFlame copy whose stores do not ascend from its start to its end");
        }
        let filled = within + bytes.len();
        self.bytes[within..filled].copy_from_slice(bytes);

        let length = (usize::from(self.bytes[7] & 0x3f) * 16).next_multiple_of(MLX5_SEND_WQE_BB);
        if filled == DOORBELL || filled < length {
            self.filled = filled;
            return Ok((filled == DOORBELL).then(|| (Kind::Ring, &self.bytes[..filled])));
        }
        Ok(Some((if self.rung { Kind::Copy } else { Kind::Ring }, &self.bytes[..filled])))
    }
}
