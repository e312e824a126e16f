//! Messages that the worker hands out: those that a probe took, active messages, and stream data.

use std::ptr::NonNull;
use std::rc::Rc;

use slotmap::Key;
use ucs::{Result, Status};

use super::{Data, EndpointKey, Worker};
use crate::engine::{DATA_OFFSET, Pin, Sender, Stored};
use crate::protocol::Reason;
use crate::request::Handle;

/// A message in its worker's memory. It must go back to that worker, to be received or dropped.
#[must_use]
pub struct Message(pub(crate) Stored);

impl Message {
    /// The tag, or the id of an active message.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.0.tag
    }

    /// The length of the payload, whether or not that is here.
    #[inline]
    pub fn payload_len(&self) -> usize {
        self.0.len()
    }

    /// The payload, unless it is still with the sender.
    #[inline]
    pub fn payload(&self) -> Option<&[u8]> {
        (!matches!(self.0.sender, Sender::Rts(_) | Sender::Deposit(..))).then(|| self.0.bytes())
    }

    /// Whether an active message's payload is with the sender only because this worker had no room.
    #[inline]
    pub fn is_postponed(&self) -> bool {
        matches!(self.0.sender, Sender::Rts(rts) if rts.reason == Reason::NoCredit)
    }

    /// A number that the messages of one connection share.
    #[inline]
    pub fn source(&self) -> u64 {
        self.0.peer.data().as_ffi()
    }

    /// The header of an active message.
    #[inline]
    pub fn header(&self) -> &[u8] {
        self.0.header()
    }

    /// The endpoint on which to answer an active message. The message counts as one of its handles.
    #[inline]
    pub fn reply_endpoint(&self) -> Option<EndpointKey> {
        Some(self.0.reply).filter(|key| !key.is_null())
    }

    /// Keeps the header in place, even once the message is received or dropped, until
    /// [`Worker::unpin`].
    #[inline]
    pub fn pin(&mut self) -> Pin {
        self.0.pin()
    }

    /// Turns the message into the address of its payload, which is aligned to 64 bytes.
    #[inline]
    pub fn into_raw(self) -> NonNull<u8> {
        // SAFETY: the payload follows in the same allocation.
        unsafe { self.0.into_raw().cast::<u8>().add(DATA_OFFSET) }
    }

    /// # Safety
    /// The address came from [`into_raw`](Self::into_raw), and is turned back only once.
    #[inline]
    pub unsafe fn from_raw(payload: NonNull<u8>) -> Self {
        // SAFETY: `payload` came from `into_raw`, so it is `DATA_OFFSET` bytes into a message that
        // nothing else owns.
        Self(unsafe { Stored::from_raw(payload.sub(DATA_OFFSET).cast()) })
    }
}

impl std::fmt::Debug for Message {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Message")
            .field("tag", &self.tag())
            .field("len", &self.payload_len())
            .finish()
    }
}

impl Worker {
    /// The tag and the length of the oldest unexpected message that matches.
    pub fn probe(&self, tag: u64, mask: u64) -> Option<(u64, usize)> {
        let state = &mut self.engine().ok()?.core.state;
        let found = state.matcher.peek(tag, mask);
        state.shortage.has_probed |= found.is_none();
        found
    }

    /// Takes the oldest unexpected message that matches, so that no other receive can.
    ///
    /// # Safety
    /// The message is not used after this worker is dropped.
    pub unsafe fn take_message(&self, tag: u64, mask: u64) -> Option<Message> {
        let state = &mut self.engine().ok()?.core.state;
        let found = state.matcher.take(tag, mask);
        state.shortage.has_probed |= found.is_none();
        found.map(Message)
    }

    /// Takes the next bytes of an endpoint's stream, if there are any and no receive waits for
    /// them.
    ///
    /// # Safety
    /// The message is not used after this worker is dropped.
    pub unsafe fn take_stream_data(&self, endpoint: EndpointKey) -> Result<Option<Message>> {
        let mut engine = self.engine()?;
        let piece = engine.core.take_stream_piece(endpoint);
        if engine.core.state.has_work {
            engine.notify_sleepers();
        }
        Ok(piece?.map(Message))
    }

    /// The next endpoint whose stream has come to hold data since it was last reported.
    pub fn next_readable(&self) -> Option<EndpointKey> {
        self.engine().ok()?.core.next_readable()
    }

    /// Makes an active message that takes the place of `rts`, header and reply endpoint included,
    /// once the rendezvous data has been received into the returned [`Data`].
    ///
    /// # Safety
    /// `rts` came from this worker. The new message is not used after this worker is dropped, nor
    /// its payload before that receive has succeeded.
    pub unsafe fn make_room_for(&self, rts: &mut Message) -> Option<(Message, Data)> {
        let len = rts.payload_len();
        let mut whole = self.engine().ok()?.core.state.store.get(len, rts.header().into())?;
        (whole.tag, whole.peer, whole.reply) =
            (rts.0.tag, rts.0.peer, std::mem::take(&mut rts.0.reply));
        // SAFETY: the payload is not read until a receive has filled it, as this function requires.
        unsafe { whole.assume_filled() };
        let data = Data::contiguous(whole.data(), len);
        Some((Message(whole), data))
    }

    /// Frees a message. If its sender waits, it is told that the message was delivered.
    ///
    /// # Safety
    /// The message came from this worker.
    #[inline]
    pub unsafe fn drop_message(&self, message: Message) {
        // Most messages are eager, and hold no reply endpoint.
        if matches!(message.0.sender, Sender::Nothing)
            && message.0.reply.is_null()
            && let Ok(mut engine) = self.engine.try_borrow_mut()
        {
            engine.core.state.discard(message.0);
            return engine.notify_sleepers();
        }
        // SAFETY: the message came from this worker, as this function requires.
        unsafe { self.refuse_message(message, Status::Ok) }
    }

    /// Frees a message. If its sender waits, its send ends with `status`.
    ///
    /// # Safety
    /// The message came from this worker.
    #[inline(never)]
    pub unsafe fn refuse_message(&self, message: Message, status: Status) {
        self.eventually(move |engine| engine.core.drop_held(message.0, status));
    }

    /// Ends what [`Message::pin`] began.
    ///
    /// # Safety
    /// The message came from this worker, and was not pinned already.
    #[inline]
    pub unsafe fn unpin(&self, pin: Pin) {
        self.eventually(move |engine| engine.core.state.store.unpin(pin));
    }

    /// Sets or removes the handler of the active messages with this id.
    ///
    /// # Safety
    /// The handler does not use a message after this worker is dropped.
    pub unsafe fn set_am_handler(&self, id: u16, handler: Option<Rc<dyn Fn(Message)>>) {
        let (mut handlers, id) = (self.handlers.borrow_mut(), usize::from(id));
        if handlers.messages.len() <= id {
            handlers.messages.resize(id + 1, None);
        }
        let old = std::mem::replace(&mut handlers.messages[id], handler);
        // Dropping a handler runs the user's code.
        drop(handlers);
        drop(old);
    }

    #[inline]
    pub(super) fn deliver(&self, message: Message) {
        let handler =
            self.handlers.borrow().messages.get(message.tag() as usize).cloned().flatten();
        let Some(handler) = handler else {
            ucs::warn!("an active message was dropped: no handler has the id {}", message.tag());
            // SAFETY: the message came from this worker's own queue.
            return unsafe { self.drop_message(message) };
        };
        handler(message);
    }
}
