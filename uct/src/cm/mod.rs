//! Connection management: how two workers find each other, agree on their lanes, and learn that the
//! other is gone.
//!
//! The context's [service] thread does all of it, so that neither worker has to progress. It uses
//! Unix sockets where the two can meet, [RDMA datagrams](link) if both contexts have them, and TCP
//! otherwise. A pair of workers dials a connection for its handshake, by the rules in [pair]. What
//! becomes of that connection depends on the lane:
//!
//! | The lane | The connection |
//! |---|---|
//! | sends on a socket | becomes its *data connection* |
//! | cannot tell when its peer dies | merges into the [*control connection*](control) of the two contexts |
//! | watches its peer by itself | is closed |
//!
//! A session without a data connection is *parked*.
//!
//! Liveness has one verdict. A connection that ends or [falls silent](keepalive), or a lane's own
//! probe, only raises a suspicion. The pair then [dials again](redial), and the peer is gone if that
//! fails. The end of a Unix socket needs no such check.
//!
//! A lane's probes, unlike the kernel's, wake the process. So they pause while its worker
//! [needs none](AsyncProgress::needs_no_keepalive).
//!
//! This layer knows a transport only as a [`Connector`], and a lane only by the traits in
//! [connector].

mod auth;
mod channel;
mod command;
mod connector;
mod control;
mod devices;
mod directory;
mod fetch;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub(crate) mod fuzz;
mod hooks;
mod keepalive;
mod link;
mod listener;
mod mailbox;
mod message;
mod negotiate;
mod network;
mod pair;
mod reactor;
mod redial;
mod service;
mod session;
mod settings;
mod socket;
mod sockets;
mod syscalls;
mod tls;

use std::time::Duration;

pub(crate) use command::{Command, PairKey};
pub(crate) use connector::{
    ConnInfo, Connector, Connectors, DataLane, Delivery, EventSource, LaneHandle, MAX_RAILS,
    NewLane, Periodic, Proposal, Rail,
};
pub(crate) use devices::NetDevice;
pub(crate) use fetch::fetch_arena;
pub use hooks::{AsyncProgress, HandshakeHooks, Waiter};
pub(crate) use link::{Datagrams, Link, Served, Stream};
pub use listener::{Admission, ConnectionRequest, Listener};
pub(crate) use mailbox::{Established, Mailbox, Notice, Registration};
pub(crate) use message::WireupData;
pub(crate) use network::Network;
pub(crate) use service::Service;
pub(crate) use session::{Session, SessionFlag};
pub(crate) use settings::Settings;
pub(crate) use socket::Socket;
pub(crate) use sockets::{is_same_user, local_listener, plain_address, try_lock_name};
pub(crate) use syscalls::part;
pub(crate) use tls::Settings as EncryptionSettings;
use ucs::{Error, Status};

/// The time between [periodic checks](Connector::check_lanes) of the transports' lanes.
pub(crate) const CHECK_PERIOD: Duration = Duration::from_millis(200);
/// After a burst, the queues between the threads keep room for this many entries.
const USUAL_BURST: usize = 32;

/// The most that a worker keeps of what a departing peer could not send on its connection.
const MAX_REMAINDER: usize = 64 << 20;

/// The id of a socket on the service thread. No id is used twice.
type ConnId = u64;

fn malformed() -> Error {
    Error::new(Status::IoError, "the other side does not keep to rucx's handshake")
}
