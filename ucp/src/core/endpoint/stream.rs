//! The receiving end of a [stream](crate::proto::stream).

use ucs::Error;
use uct::Payload;

use crate::core::{Active, Queue, Stored};

/// The receiving end of an endpoint's stream. While it holds bytes, no receive waits past the next
/// progress.
#[derive(Default)]
pub(crate) struct Stream {
    /// The bytes that dropped receives have given back, by position. They come before all others.
    pub returned: Queue<Stored>,
    /// How many bytes receives have been given for the first time, wrapping around.
    pub position: u32,
    /// Bytes, rendezvous requests and bounce buffers, in order.
    pub pieces: Queue<Stored>,
    pub receives: Queue<Active>,
    /// A piece that comes before all those in the queue is on its way.
    pub is_fetching: bool,
    /// The endpoint is among the endpoints that are reported as readable.
    pub is_listed: bool,
    /// Why nothing more will come.
    pub end: Option<Error>,
}

impl Stream {
    pub fn is_drained(&self) -> bool {
        self.pieces.is_empty() && self.returned.is_empty() && !self.is_fetching
    }

    /// Moves new bytes into a receive, and returns how many it took.
    #[inline]
    pub fn fill(&mut self, request: &mut Active, bytes: Payload<'_>) -> usize {
        let len = fill_at(request, bytes, self.position);
        self.position = self.position.wrapping_add(len as u32);
        len
    }
}

/// Moves the bytes at a position of the stream into a receive, and returns how many it took.
#[inline]
pub(crate) fn fill_at(request: &mut Active, bytes: Payload<'_>, position: u32) -> usize {
    if request.len == 0 {
        request.arrival = position;
    }
    let len = bytes.len().min(request.data.remaining());
    request.store(bytes);
    (request.len, request.has_stream_bytes) = (request.data.done(), true);
    len
}
