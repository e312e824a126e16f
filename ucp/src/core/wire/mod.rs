//! The messages between two workers. Every header is a few 64-bit words, which a lane's message id
//! gives the meaning of. A request is named by an index with a generation, never by a pointer.

mod control;
mod envelope;
mod headers;
#[cfg(test)]
mod tests;

pub(crate) use self::{control::*, envelope::*, headers::*};

/// The ids of a lane's messages.
pub(crate) struct MessageId;

impl MessageId {
    /// A whole tagged message: the tag, then the payload.
    pub const TAG: u8 = 0;
    /// A whole active message: its id and the header's length, the header, then the payload.
    pub const AM: u8 = 1;
    /// A piece of a stream: the channel, then the bytes.
    pub const STREAM: u8 = 2;
    /// A whole put, copied or zero-copy: a [`PutHeader`](headers::PutHeader), then the bytes.
    pub const PUT: u8 = 3;
    /// Any message: an [`Envelope`], an active message's header, then the first bytes of an eager
    /// payload or the rkeys by which an adapter reads the data of a rendezvous.
    pub const START: u8 = 4;
    /// The next bytes of the message that was started last.
    pub const MORE: u8 = 5;
    /// Data that was asked for: a [`DataHeader`](headers::DataHeader), then the bytes.
    pub const DATA: u8 = 6;
    /// A [`ControlMessage`].
    pub const CONTROL: u8 = 7;
    /// In place of the data that was asked for: an [`ExportHeader`](headers::ExportHeader), then an
    /// [`Export`](uct::device::Export).
    pub const EXPORT: u8 = 8;
    /// Data for a get that has asked for [help](ControlMessage::Help) through the ring: a
    /// [`DataHeader`](headers::DataHeader) that names the send, then the bytes.
    pub const PUSH: u8 = 9;
}

/// The longest header of an active message, in bytes.
pub const MAX_AM_HEADER: usize = 8192;
