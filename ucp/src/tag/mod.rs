//! Tagged messages: the safe calls here, and the engine's side in the submodules.

mod arrival;
mod matcher;

pub(crate) use matcher::Matcher;
use ucs::Result;

use crate::operation::Held;
use crate::raw::{Action, Data};
use crate::{Call, Endpoint, Mode, Single, Sink, Source, Worker};

/// The mask with which every bit of a tag counts.
pub const EXACT: u64 = u64::MAX;

/// The mask with which every tag matches.
pub const ANY: u64 = 0;

/// The longest message that [`Endpoint::try_send`] takes, in bytes.
pub const MAX_TRY_SEND: usize = 8192;

/// What a receive or a probe has matched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The sender's tag.
    pub tag: u64,
    /// The length of the message, in bytes.
    pub len: usize,
}

impl<M: Mode> Endpoint<M> {
    /// Sends a message. It is complete when the buffer can be reused, which for a large message is
    /// once a receive has taken it. Messages to one worker are matched in the order of their
    /// posting.
    #[inline(always)]
    pub fn send<B: Source>(&self, tag: u64, buffer: B) -> Call<'_, (), B, M> {
        Call::reading(
            &self.worker,
            Action::Send { endpoint: self.key, tag, synchronous: false },
            buffer,
        )
    }

    /// Like [`send`](Self::send), but it is complete only once a receive has matched it.
    #[inline(always)]
    pub fn send_sync<B: Source>(&self, tag: u64, buffer: B) -> Call<'_, (), B, M> {
        Call::reading(
            &self.worker,
            Action::Send { endpoint: self.key, tag, synchronous: true },
            buffer,
        )
    }

    /// Sends a copy of at most [`MAX_TRY_SEND`] bytes now. If that cannot be done, as before the
    /// endpoint is connected, it fails with [`Status::NoResource`](crate::Status::NoResource) and
    /// sends nothing: progress, then try again. It is also refused for as long as the receiver's
    /// `UCX_UNEXPECTED_BUDGET` has no room for the message.
    #[inline(always)]
    pub fn try_send(&self, tag: u64, bytes: &[u8]) -> Result<()> {
        let data = Data::contiguous(bytes.as_ptr().cast_mut(), bytes.len());
        // SAFETY: `data` describes `bytes`, which is borrowed for the whole call.
        if unsafe { self.worker.lock().raw.send_words(self.key, tag, &data) } {
            return Ok(());
        }
        self.try_send_any(tag, bytes)
    }

    /// The general case of `try_send`. It is a separate function, so that a short send saves no
    /// registers for it.
    #[inline(never)]
    fn try_send_any(&self, tag: u64, bytes: &[u8]) -> Result<()> {
        let (worker, action) =
            (self.worker.lock(), Action::Send { endpoint: self.key, tag, synchronous: false });
        let data = Data::contiguous(bytes.as_ptr().cast_mut(), bytes.len());
        if bytes.len() <= MAX_TRY_SEND
            // SAFETY: `data` describes the borrowed `bytes`, and a send only reads it.
            && unsafe { worker.raw.post_inline(&action, &data) }.is_some()
        {
            return Ok(());
        }
        worker.raw.try_send(self.key, tag, bytes)
    }
}

impl<M: Mode> Worker<M> {
    /// Receives the first message, from any peer, whose tag equals `tag` in the bits of `mask`. A
    /// longer message fills the buffer, and the receive fails with
    /// [`Status::MessageTruncated`](crate::Status::MessageTruncated).
    #[inline(always)]
    pub fn recv<B: Sink>(&self, tag: u64, mask: u64, buffer: B) -> Call<'_, Received, B, M> {
        Call::writing(self, Action::Receive { tag, mask }, buffer)
    }

    /// The message that [`recv`](Self::recv) would get now, if one has arrived. This does not
    /// progress the worker.
    pub fn probe(&self, tag: u64, mask: u64) -> Option<Received> {
        self.lock().raw.probe(tag, mask).map(|(tag, len)| Received { tag, len })
    }

    /// Like [`probe`](Self::probe), but it takes the message, so that no other receive can.
    pub fn take_message(&self, tag: u64, mask: u64) -> Option<Message<M>> {
        // SAFETY: the message is held with a handle to this worker.
        unsafe {
            self.lock()
                .raw
                .take_message(tag, mask)
                .map(|message| Message(Held::new(self.clone(), message)))
        }
    }
}

/// A message that [`Worker::take_message`] has matched. Dropping it discards it.
pub struct Message<M: Mode = Single>(Held<M>);

impl<M: Mode> Message<M> {
    /// The message's tag and length.
    pub fn matched(&self) -> Received {
        Received { tag: self.0.tag(), len: self.0.payload_len() }
    }

    /// Receives the message into `buffer`.
    #[inline]
    pub fn recv<B: Sink>(self, buffer: B) -> Call<'static, Received, B, M> {
        Call::receiving(self.0, buffer)
    }
}

impl<M: Mode> std::fmt::Debug for Message<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
