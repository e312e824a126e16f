//! Streams of bytes between two paired endpoints: the safe calls here, and the engine's side in the
//! submodule.

mod engine;

pub(crate) use engine::Stream;
use ucs::Result;

use crate::operation::Held;
use crate::raw::Action;
use crate::{Call, Endpoint, Mode, Single, Sink, Source, Worker};

impl<M: Mode> Endpoint<M> {
    /// Appends bytes to the stream that the peer reads from its paired endpoint.
    ///
    /// A client's endpoint is paired with the one that accepted it. Of endpoints made from
    /// addresses, the first that each worker makes to the other are a pair, then the second, and so
    /// on.
    #[inline(always)]
    pub fn stream_send<B: Source>(&self, buffer: B) -> Call<'_, (), B, M> {
        Call::reading(&self.worker, Action::StreamSend(self.key), buffer)
    }

    /// Receives at least one byte of the stream, and gives how many. Once the peer's endpoint is
    /// closed and all is read, it fails with
    /// [`Status::ConnectionReset`](crate::Status::ConnectionReset).
    #[inline(always)]
    pub fn stream_recv<B: Sink>(&self, buffer: B) -> Call<'_, usize, B, M> {
        Call::writing(
            &self.worker,
            Action::StreamReceive { endpoint: self.key, multiple: 1 },
            buffer,
        )
    }

    /// Like [`stream_recv`](Self::stream_recv), but it is complete only when the buffer is full.
    /// Once it has some bytes, it can no longer be withdrawn. If it fails,
    /// [`Error::received_len`](crate::Error::received_len) says how many it took.
    #[inline(always)]
    pub fn stream_recv_all<B: Sink>(&self, buffer: B) -> Call<'_, usize, B, M> {
        Call::writing(
            &self.worker,
            Action::StreamReceive { endpoint: self.key, multiple: usize::MAX },
            buffer,
        )
    }

    /// Takes the next bytes of the stream where the worker holds them, with no further copy. `None`
    /// if there are none yet. This does not progress the worker.
    #[inline]
    pub fn take_stream_data(&self) -> Result<Option<StreamData<M>>> {
        // SAFETY: the piece came from this worker, and is held with a handle to it.
        unsafe {
            let piece = self.worker.lock().raw.take_stream_data(self.key)?;
            Ok(piece.map(|piece| StreamData(Held::new(self.worker.clone(), piece))))
        }
    }
}

impl<M: Mode> Worker<M> {
    /// An endpoint whose stream has unread data. Each is reported once, and again when more
    /// arrives.
    pub fn next_readable(&self) -> Option<Endpoint<M>> {
        let worker = self.lock();
        let key = worker.raw.next_readable()?;
        worker.raw.retain_endpoint(key);
        Some(Endpoint::new(self.clone(), key))
    }
}

/// Bytes of a stream, in the worker's memory.
pub struct StreamData<M: Mode = Single>(Held<M>);

impl<M: Mode> std::ops::Deref for StreamData<M> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.payload().unwrap_or_default()
    }
}

impl<M: Mode> std::fmt::Debug for StreamData<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "StreamData({} bytes)", self.len())
    }
}
