//! The contract that every transport keeps.
//!
//! | Part | One for each | Runs on | Job |
//! |---|---|---|---|
//! | [`Domain`] | context | any thread | finds devices, and opens interfaces |
//! | [`Port`] | worker | the service thread | agrees on a lane with a peer |
//! | [`Interface`] | worker | the worker | receives from all its peers |
//! | [`Endpoint`] | peer | the worker | sends, and accesses remote memory |
//!
//! Sending and receiving are separate objects, so a [`Handler`] may send while it is given a
//! message.

mod atomic;
mod bytes;
mod capabilities;
mod endpoint;
mod handler;
mod ticket;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

pub use atomic::{Atomic, AtomicOp, Width};
pub use bytes::{Payload, Slot, Target};
pub use capabilities::{Capabilities, Costs, Reach, Resource, Rma};
pub(crate) use endpoint::Sealed;
pub use endpoint::{ControlWords, Endpoint, Pace, Rest};
pub use handler::{Connection, Flow, Handler, HandshakeHooks, Token, UnlandedPut};
pub(crate) use ticket::Milestone;
pub use ticket::{Posted, Ticket};
use ucs::Result;

use crate::cm::{Introduction, LinkInfo, Mailbox, Network, SessionId};
use crate::transports::{Interfaces, Opened};

/// A transport's part of a context.
pub(crate) trait Domain: Send + Sync {
    /// The devices that the transport can use.
    fn resources(&self) -> Vec<Resource>;

    /// Adds the transport's interface to a new worker. Returns its port, if it reaches other
    /// workers.
    fn open(&self, interfaces: &mut Interfaces, wakeup: bool) -> Result<Option<Arc<dyn Port>>>;
}

/// Finishes a lane, given the parameters that the peer's port sent. By failing with the status
/// `Canceled`, an RDMA transport withdraws its offer, in order to make one more that takes
/// [the peer's answer](LinkInfo::answer) into account.
pub(crate) type Completion = Box<dyn FnOnce(Introduction) -> Result<Opened> + Send>;

/// The part of an interface that the service thread uses.
pub(crate) trait Port: Send + Sync {
    /// Starts a lane to the peer at the other end of a control connection, or gives `None` if this
    /// transport cannot use that connection. The side that answers is given the other side's
    /// `offer`.
    fn propose(
        &self,
        link: &LinkInfo,
        offer: Option<&Introduction>,
    ) -> Result<Option<(Introduction, Completion)>>;

    /// Whether the transport is offered only to peers with which no other RDMA transport works.
    fn is_last_resort(&self) -> bool {
        false
    }

    /// Does the periodic work that the transport's lanes need whether or not their worker
    /// progresses. Once a session has a backup lane, it is called a few times a second, for as long
    /// as any port returns true.
    fn patrol(&self, _: &Network, _: &Mailbox) -> bool {
        false
    }
}

/// The receiving side of a transport in one worker.
pub(crate) trait Interface {
    /// Delivers what has arrived, and returns the number of events.
    fn progress<H: Handler>(&mut self, handler: &mut H) -> usize;

    /// Does rare work. It is called about every 10 ms while the worker progresses.
    fn tick(&mut self) {}

    /// Prepares to sleep: makes the descriptor readable at the next event.
    fn arm(&mut self) -> Rest;

    /// What to sleep on, in a worker that may sleep.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Delivers all that a departed peer left. Returns whether it said goodbye.
    fn drain<H: Handler>(&mut self, session: SessionId, handler: &mut H) -> bool;

    /// Ends the session's lane, if there is one here. No buffer of the user's is touched
    /// afterwards.
    fn close(&mut self, session: SessionId);
}
