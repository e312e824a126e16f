//! What the service thread asks of a lane.

use std::any::Any;
use std::sync::Arc;

use socket2::Socket;
use ucs::Error;

use super::Session;
use crate::api::SessionId;

/// A callback that marks a lane's end as orderly, for lanes where that takes only a store. It may
/// be called on any thread.
pub(crate) type Goodbye = Box<dyn Fn() + Send>;

/// A lane that both sides have agreed on, on its way to the worker. Only the registry knows its
/// type.
pub(crate) trait NewLane: Any + Send {
    fn carries_messages(&self) -> bool {
        true
    }

    /// The means to say goodbye when the process exits, if the lane has no [`Repair`] to do that.
    fn goodbye(&self) -> Option<Goodbye> {
        None
    }

    /// The means to move the lane to a new control connection, if it depends on its control
    /// connection, or fails over to it.
    fn take_repair(&mut self) -> Option<Box<dyn Repair>> {
        None
    }
}

/// The service thread's handle on the sending side of a lane that runs over its control connection.
pub(crate) trait Repair: Send {
    /// Goes on over a new control connection, starting with what the peer has not acknowledged.
    fn resume(&mut self, socket: Arc<Socket>) -> ucs::Result<()>;

    /// Writes what is waiting, and returns whether some is left.
    fn push(&mut self) -> bool;

    /// Tells the peer that this side is departing, and pushes on the delivery of what was sent. It
    /// is called again for as long as the delivery is not complete. It never waits for the worker.
    /// `session` is the id that both sides know.
    fn leave(&mut self, session: SessionId) -> Delivery;

    /// Whether the peer announced its own departure before the control connection ended. Behind
    /// address translation, nothing else shows that it will take no more.
    fn has_peer_left(&mut self, session: SessionId) -> bool;

    /// The bytes that would be sent on a new control connection. `None` if they exceed `limit`, or
    /// if the lane has no such bytes.
    fn remainder(&mut self, limit: usize) -> Option<Vec<u8>>;

    /// The lane as a backup lane, whose control connection the service thread reads. `None` if it
    /// is not one.
    fn backup_lane(&mut self) -> Option<&mut dyn Backup> {
        None
    }
}

/// How far the messages of a departing lane have been delivered.
pub(crate) enum Delivery {
    /// Some messages have not reached the peer's host. The number grows as they arrive.
    At(u64),
    /// All messages have reached the peer's host, but the goodbye after them has not.
    GoodbyeLeft,
    Complete,
}

/// A backup lane: it waits on the control connection until an RDMA lane fails.
pub(crate) trait Backup {
    /// Called when the session has been agreed. `is_near` says whether the peer may be on this
    /// host.
    fn begin(&mut self, session: &Session, is_near: bool);

    /// Takes over this side's messages. A `cause` is given if it has not been logged yet.
    fn fail_over(&mut self, cause: Option<Error>) -> ucs::Result<()>;

    fn has_failed_over(&self) -> bool;

    /// Reads the control connection. After any result but `BackupEvent::Nothing`, the backup lane
    /// no longer reads that connection.
    fn next_event(&mut self) -> BackupEvent;
}

pub(crate) enum BackupEvent {
    Nothing,
    /// Neither side needs the control connection for now.
    Park,
    /// Both sides have failed over, and their messages go on over the control connection. The
    /// worker is to be given this lane.
    Takeover(Box<dyn Any + Send>),
    Broken(Error),
    /// The session is over.
    End(Error),
}
