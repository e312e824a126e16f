//! The state of one endpoint, and of the receiving end of its [stream](crate::proto::stream).

use std::net::SocketAddr;

use slotmap::Key;
use ucs::Error;
use uct::{Address, Payload};

use crate::core::{Active, PeerKey, Queue, Stored};

/// Marks the channels of connections made by socket address, which are random and not counted.
pub(crate) const CLIENT_SERVER: u64 = 1 << 63;
/// Marks the server's channel of such a connection.
pub(crate) const ACCEPTED: u64 = CLIENT_SERVER | 1;
/// Marks the channels of a worker's endpoints to itself that are paired with each other.
pub(crate) const CROSSED: u64 = 1 << 62;

pub(crate) fn counterpart(channel: u64) -> u64 {
    if channel & (CLIENT_SERVER | CROSSED) != 0 { channel ^ 1 } else { channel }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Condition {
    #[default]
    Open,
    /// The endpoint has failed. The flag says whether the peer left in good order.
    Failed(bool),
    Closing,
    Closed,
}

/// Fields that few endpoints need, kept out of their records.
#[derive(Default)]
pub(crate) struct Details {
    /// Why the endpoint has failed.
    pub(super) failure: Option<Error>,
    /// The peer that reported accepting the connection request before its listener answered.
    pub acceptor: PeerKey,
    /// The local and the remote socket address, if the endpoint was connected through a listener.
    pub sockets: Option<(SocketAddr, SocketAddr)>,
    /// For such an endpoint, the [number](crate::core::Accesses::count_posted) of its last access that
    /// gets no answer.
    pub(super) last_posted: u64,
    /// The application takes its stream sends for written once they are posted.
    pub(super) lingers: bool,
    /// It was given an error handler although it has no error handling, as C allows.
    pub has_error_handler: bool,
}

/// An endpoint's state. Only its [table](super::table) changes `peer` and `condition`, since the
/// [peer cache](super::cache) depends on them.
#[derive(Default)]
pub(crate) struct Record {
    pub(super) peer: PeerKey,
    pub channel: u64,
    /// `None` until a listener has answered.
    pub address: Option<Address>,
    pub(super) condition: Condition,
    /// The application's handles.
    pub handles: u32,
    /// The application asked for this endpoint, so releasing the last handle closes it.
    pub is_owned: bool,
    /// The paired endpoint at the peer is closed.
    pub is_counterpart_closed: bool,
    /// The pair was connected through a listener, so the peer's close has ended this side too.
    pub is_peer_closed: bool,
    /// The stream was shut down, or a send has failed part of the way, so no more can follow.
    pub has_ended_stream: bool,
    /// The endpoint has error handling: it is told of its peer's failure.
    pub handles_errors: bool,
    /// The endpoint has posted a put, a get or an atomic that was not done on mapped memory.
    pub has_accessed: bool,
    /// The worker at `address` is gone for good.
    pub is_peer_gone: bool,
    /// The number of the endpoint's requests that have a request id on the wire.
    pub(super) requests: u32,
    pub stream: Option<Box<Stream>>,
    pub details: Option<Box<Details>>,
}

impl Record {
    /// The endpoint's peer. Null until the endpoint is first used.
    #[inline(always)]
    pub fn peer(&self) -> PeerKey {
        self.peer
    }

    pub fn condition(&self) -> Condition {
        self.condition
    }

    /// The endpoint's peer, if the endpoint is open and has been used.
    #[inline(always)]
    pub fn open_peer(&self) -> Option<PeerKey> {
        (self.condition == Condition::Open && !self.peer.is_null()).then_some(self.peer)
    }

    /// Whether the endpoint closes once it has no handle. One that the worker made by itself stays
    /// for as long as its counterpart does, or its stream holds data.
    pub fn ends_with_its_handles(&self) -> bool {
        self.is_owned || self.is_counterpart_closed && !self.has_data()
    }

    /// Whether the peer can still read bytes that are sent on the endpoint's stream.
    #[inline(always)]
    pub fn has_reader(&self) -> bool {
        !self.is_counterpart_closed && !self.has_ended_stream
    }

    /// Only the close of a pair that a listener has connected asks for this number.
    #[inline(always)]
    pub fn note_posted(&mut self, number: u64) {
        if self.channel & CLIENT_SERVER != 0 {
            self.details.get_or_insert_default().last_posted = number;
        }
    }

    pub fn last_posted(&self) -> u64 {
        self.details.as_ref().map_or(0, |details| details.last_posted)
    }

    pub fn lingers(&self) -> bool {
        self.details.as_ref().is_some_and(|details| details.lingers)
    }

    pub fn has_data(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| !stream.is_drained())
    }
}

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
