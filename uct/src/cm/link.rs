//! What a connection runs over: a socket, or a stream of RDMA datagrams, which needs no IP.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::Result;

use super::socket::Socket;
use crate::api::DatagramAddress;

/// A context's datagram ports, on which the service thread dials and accepts streams.
pub(crate) trait Datagrams: Send + Sync {
    /// Where peers may dial this context.
    fn addresses(&self) -> Vec<DatagramAddress>;

    /// Those of a peer's addresses that are worth dialing, the best first.
    fn reachable(&self, theirs: &[DatagramAddress]) -> Vec<DatagramAddress>;

    fn dial(&self, to: DatagramAddress) -> Result<Arc<dyn Stream>>;

    /// What is readable when [`serve`](Self::serve) is to be called before it is due.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Receives, acknowledges and retransmits for all streams, whether or not any worker progresses.
    /// `keepalive` is how long a peer may be silent.
    fn serve(&self, keepalive: Option<Duration>) -> Served;

    /// Stops or resumes the pings on idle streams, which are sent at first.
    fn pause_keepalive(&self, is_paused: bool);

    /// Waits a moment for peers to acknowledge what was sent, since no kernel would repeat it after
    /// the context has gone.
    fn settle(&self);
}

pub(crate) struct Served {
    pub due: Option<Instant>,
    pub accepted: Vec<Arc<dyn Stream>>,
    /// The tokens of the streams that have something to be received.
    pub ready: Vec<u64>,
    /// The streams that were due for a ping have had it.
    pub has_kept_alive: bool,
}

/// Reliable, ordered messages. Dropping a stream closes it behind what was sent.
pub(crate) trait Stream: Send + Sync {
    /// Gives the stream its token in [`Served::ready`].
    fn report_as(&self, token: u64);

    fn send(&self, message: Vec<u8>);

    fn receive(&self) -> Result<Option<Vec<u8>>>;

    /// The other end, once it has answered.
    fn peer(&self) -> Option<DatagramAddress>;

    /// Whether the peer has answered, and is not silent now.
    fn is_answering(&self) -> bool;

    /// Whether the stream has neither failed nor been closed by the peer.
    fn is_open(&self) -> bool;

    /// From now on, fails soon after the peer falls silent. `is_near` says whether the peer may be
    /// on this host.
    fn keep_alive(&self, is_near: bool);
}

#[derive(Clone)]
pub(crate) enum Link {
    Socket(Arc<Socket>),
    Stream(Arc<dyn Stream>),
}

impl Link {
    pub fn socket(&self) -> Option<&Arc<Socket>> {
        if let Self::Socket(socket) = self { Some(socket) } else { None }
    }

    /// The other end of a stream that has answered.
    pub fn datagram_peer(&self) -> Option<DatagramAddress> {
        if let Self::Stream(stream) = self { stream.peer() } else { None }
    }

    /// Whether the peer's host has accepted the connection.
    pub(super) fn is_connected(&self) -> bool {
        match self {
            Self::Socket(socket) => socket.peer_addr().is_ok(),
            Self::Stream(stream) => stream.is_answering(),
        }
    }
}
