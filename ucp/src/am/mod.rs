//! Active messages, which run a handler at the receiver: the safe calls here, and the engine's side
//! in the submodule.

mod arrival;

use std::rc::Rc;

use crate::operation::Held;
use crate::raw::Action;
use crate::{Call, Delivery, Endpoint, Fits, Mode, Single, Sink, Source, Worker};

/// The longest header of an active message, in bytes.
pub const MAX_AM_HEADER: usize = 8192;

/// How to send an active message.
#[derive(Clone, Copy, Debug, Default)]
pub struct AmOptions {
    reply: bool,
    delivery: Delivery,
}

impl AmOptions {
    /// Whether the handler gets an [endpoint to reply on](ActiveMessage::reply_endpoint). By
    /// default it does not.
    #[must_use]
    pub fn reply(mut self, reply: bool) -> Self {
        self.reply = reply;
        self
    }

    /// Whether the data waits for the handler to ask for it. By default its size decides.
    #[must_use]
    pub fn delivery(mut self, delivery: Delivery) -> Self {
        self.delivery = delivery;
        self
    }
}

impl<M: Mode> Endpoint<M> {
    /// Sends a header of at most [`MAX_AM_HEADER`] bytes and a buffer to the peer's handler for
    /// `id`. The header is copied when the operation starts.
    #[inline(always)]
    pub fn am_send<'a, B: Source>(
        &'a self,
        id: u16,
        header: &'a [u8],
        buffer: B,
    ) -> Call<'a, (), B, M> {
        self.am_send_with(id, header, buffer, AmOptions::default())
    }

    /// Like [`am_send`](Self::am_send), with options.
    #[inline(always)]
    pub fn am_send_with<'a, B: Source>(
        &'a self,
        id: u16,
        header: &'a [u8],
        buffer: B,
        options: AmOptions,
    ) -> Call<'a, (), B, M> {
        let AmOptions { reply, delivery } = options;
        Call::reading(
            &self.worker,
            Action::AmSend { endpoint: self.key, id, header, reply, delivery },
            buffer,
        )
    }
}

impl<M: Mode> Worker<M> {
    /// Sets the handler of the active messages with this id. Progress calls it with each one, in
    /// the order in which a peer sent them. The handler may use the worker, and is re-entered if it
    /// progresses the worker.
    ///
    /// A handler that holds a handle to the worker keeps it alive until the handler is removed; it
    /// can use the message's handle instead.
    pub fn set_am_handler(&self, id: u16, handler: impl Fn(ActiveMessage<M>) + Fits<M> + 'static) {
        let worker = self.weak();
        let handler = move |message| {
            if let Some(worker) = worker() {
                // SAFETY: the message came from `worker`, the worker on which this handler is set.
                handler(ActiveMessage(unsafe { Held::new(worker, message) }));
            }
        };
        // SAFETY: each message is held with a handle to this worker.
        unsafe { self.lock().raw.set_am_handler(id, Some(Rc::new(handler))) }
    }

    /// Removes a handler. Messages that have none are dropped with a warning.
    pub fn remove_am_handler(&self, id: u16) {
        // SAFETY: there is no handler to use a message.
        unsafe { self.lock().raw.set_am_handler(id, None) }
    }
}

/// An active message. The handler may keep it for as long as it likes. Dropping it frees it, and
/// completes a send that was waiting for its data to be received.
pub struct ActiveMessage<M: Mode = Single>(Held<M>);

impl<M: Mode> ActiveMessage<M> {
    /// The header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        self.0.header()
    }

    /// The length of the data, in bytes.
    #[inline]
    pub fn data_len(&self) -> usize {
        self.0.payload_len()
    }

    /// The data, if it came with the message. Otherwise it is still with the sender, and must be
    /// [received](Self::recv). That can happen at any size, when this worker is short of room.
    #[inline]
    pub fn data(&self) -> Option<&[u8]> {
        self.0.payload()
    }

    /// An endpoint to the sender, if it asked for a [reply](AmOptions::reply).
    pub fn reply_endpoint(&self) -> Option<Endpoint<M>> {
        self.0.reply_endpoint().map(|key| Endpoint::retain(&self.0.worker, key))
    }

    /// The worker at which the message arrived.
    #[inline]
    pub fn worker(&self) -> &Worker<M> {
        &self.0.worker
    }

    /// Receives the data into a buffer, wherever it is now, and gives its length.
    #[inline]
    pub fn recv<B: Sink>(self, buffer: B) -> Call<'static, usize, B, M> {
        Call::receiving(self.0, buffer)
    }
}

impl<M: Mode> std::fmt::Debug for ActiveMessage<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
