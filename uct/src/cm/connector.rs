//! What the service thread asks of a transport, and of its lanes.

use std::any::Any;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use ucs::{Error, Result};

use super::socket::Socket;
use super::{Link, Network, Session, WireupData, malformed};
use crate::api::SessionId;

/// What a transport knows of the connection on which it proposes a lane.
#[derive(Clone)]
pub(crate) struct ConnInfo {
    pub link: Link,
    pub network: Arc<Network>,
    /// An offer that the transport has [withdrawn](FinishLane), and the peer's answer to it.
    pub withdrawn: Option<(WireupData, WireupData)>,
    pub(super) local: bool,
}

impl ConnInfo {
    /// Whether the connection is a Unix socket, which can pass files.
    pub fn is_local(&self) -> bool {
        self.local
    }

    /// Whether the peer has neither closed nor reset the connection.
    pub fn is_open(&self) -> bool {
        let flags = libc::MSG_PEEK | libc::MSG_DONTWAIT;
        let socket = match &self.link {
            Link::Socket(socket) => socket,
            Link::Stream(stream) => return stream.is_open(),
        };
        match socket.recv_with_flags(&mut [MaybeUninit::uninit()], flags) {
            Ok(len) => len > 0,
            Err(error) => error.kind() == std::io::ErrorKind::WouldBlock,
        }
    }
}

/// Finishes a lane, given the peer's wireup data. That is empty if the peer has left an RDMA
/// transport's offer out of its answer.
///
/// By failing with the status `Canceled`, an RDMA transport withdraws its offer, in order to make
/// another that takes [the outcome](ConnInfo::withdrawn) into account. On the side that answers, the
/// same status, here or from [`Connector::propose`], says that such an offer is expected.
pub(crate) type FinishLane = Box<dyn FnOnce(WireupData) -> Result<Box<dyn NewLane>> + Send>;

/// A lane that has been started: the data to send to the peer, and how to finish it.
pub(crate) type Proposal = (WireupData, FinishLane);

/// A worker's connectors, each with its transport's number. Of several with one number, each side
/// of a connection uses the first that can create its queues, so no peer costs the queues of two.
pub(crate) type Connectors = Vec<(u8, Arc<dyn Connector>)>;

/// The part of a worker's transport that runs on the service thread.
pub(crate) trait Connector: Send + Sync {
    /// Starts a lane to the peer at the other end of a connection, or gives `None` if this
    /// transport cannot use that connection. The side that answers is given the other side's
    /// `offer`.
    fn propose(&self, conn: &ConnInfo, offer: Option<&WireupData>) -> Result<Option<Proposal>>;

    /// Whether the transport is offered only to peers with which no other RDMA transport works.
    fn is_last_resort(&self) -> bool {
        false
    }

    /// Whether the transport has as many lanes as it should. It then gives way to any other.
    fn is_full(&self) -> bool {
        false
    }

    /// Does the periodic work that the transport's lanes need whether or not their worker
    /// progresses. Once a session has a lane on an adapter, it is called a few times a second, for as long
    /// as any connector has lanes. Peers that are not suspected are probed only if `keeps_alive`.
    fn check_lanes(&self, _: &Network, _keeps_alive: bool) -> Periodic {
        Periodic::NoLanes
    }
}

/// The result of a periodic check. Of several results, the greatest counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Periodic {
    NoLanes,
    /// The lanes need no further check until their worker does something.
    Idle,
    Unchanged,
    /// Operations have moved on, so a worker that sleeps must be woken.
    Progressed,
}

/// A device whose events the service thread reads.
pub(crate) trait EventSource: Send + Sync {
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Deals with what has made the descriptor readable. Returns whether to go on watching.
    fn handle_events(&self) -> bool;
}

/// A lane that both sides have agreed on, on its way to the worker. Only the registry knows its
/// type.
pub(crate) trait NewLane: Any + Send {
    fn carries_messages(&self) -> bool {
        true
    }

    /// The service thread's handle, if the lane carries messages.
    fn take_handle(&mut self) -> Option<Box<dyn LaneHandle>> {
        None
    }
}

/// The service thread's handle on what carries a session's messages. That is a list of lanes, of
/// which one is in use, and both sides know a lane by its *index* in the list.
pub(crate) trait LaneHandle: Send {
    /// Called when the session has been agreed. `is_near` says whether the peer may be on this
    /// host.
    fn begin(&mut self, _session: &Session, _is_near: bool) {}

    /// Whether the lane probes its peer by itself, and so needs no control connection.
    fn watches_peer(&self) -> bool {
        false
    }

    /// Says goodbye to the peer, behind the lane's last message, and pushes on the delivery of what
    /// was sent. It is called again for as long as the delivery is not complete. It never waits for
    /// the worker. `session` is the id that both sides know.
    fn leave(&mut self, session: SessionId) -> Delivery;

    /// The lane in use, if it sends on a socket.
    fn data_lane(&mut self) -> Option<&mut dyn DataLane> {
        None
    }

    /// The index of the lane in use.
    fn lane_index(&self) -> u8 {
        0
    }

    /// Moves this side's messages to the lane at `lane_index`, unless they are there or further on. A
    /// `cause` is given if it has not been logged yet.
    fn fail_over(&mut self, _position: u8, _cause: Option<Error>) -> Result<()> {
        Err(malformed())
    }

    /// Whether the worker has yet to be given the lane in use.
    fn has_successor(&self) -> bool {
        false
    }

    /// Takes that lane, once the peer has failed over to it too.
    fn take_successor(&mut self) -> Option<Box<dyn NewLane>> {
        None
    }
}

/// The handle of a session in which no lane carries messages.
impl LaneHandle for () {
    fn leave(&mut self, _: SessionId) -> Delivery {
        Delivery::Complete
    }
}

/// The most rails that a lane may have beside its data connection, in each direction.
pub(crate) const MAX_RAILS: usize = 7;

/// A further connection to the peer, through another device.
pub(crate) struct Rail {
    /// The id by which the peer [finds](Session::rail) its end.
    pub id: u32,
    pub socket: Arc<Socket>,
    /// The device's speed, if the driver reports it.
    pub megabits: Option<u32>,
}

/// The sending side of a lane that has a data connection.
pub(crate) trait DataLane {
    /// Goes on over a new connection, starting with what the peer has not acknowledged. It fails
    /// only if the lane is closed.
    fn resume(&mut self, socket: Arc<Socket>) -> Result<()>;

    /// Gives the lane a rail, which it has until the data connection is replaced.
    fn add_rail(&mut self, rail: Rail);

    /// Takes all rails away, unless the peer has yet to acknowledge what went over them.
    fn drop_rails(&mut self) -> bool;

    /// Writes what is waiting, and returns whether some is left for the data connection.
    fn push(&mut self) -> bool;

    /// Whether the peer announced its own departure before the connection ended. Behind address
    /// translation, nothing else shows that it will take no more.
    fn has_peer_left(&mut self, session: SessionId) -> bool;

    /// The bytes that would be sent on a new connection, unless they exceed `limit`.
    fn remainder(&mut self, limit: usize) -> Option<Vec<u8>>;
}

/// How far the messages of a departing lane have been delivered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Delivery {
    /// Some messages have not reached the peer's host. The number grows as they arrive.
    At(u64),
    /// All messages have reached the peer's host, but the goodbye after them has not.
    GoodbyeLeft,
    Complete,
}
