//! Control connections: the sockets over which two workers find each other and agree on their
//! lanes.
//!
//! A control connection is a Unix socket where the two can meet, and a TCP connection otherwise.
//! The context's [service] thread dials and accepts them, so that neither worker has to progress.
//! The rules are the state machine in [pair]. After the handshake the connection stays open,
//! because the kernel reports the peer's death by ending it, and a lane may also send its data on
//! it. Only a transport that monitors its peers by itself closes the connection, until it needs one
//! again.
//!
//! This layer knows a transport only as a [`Connector`], and a lane only by the traits in [lane].

mod auth;
mod channel;
mod command;
mod connector;
mod devices;
mod directory;
mod exit;
mod fetch;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub(crate) mod fuzz;
mod heartbeat;
mod hooks;
mod keepalive;
mod lane;
mod listener;
mod mailbox;
mod message;
mod negotiate;
mod network;
mod pair;
mod reactor;
mod redial;
mod registration;
mod route;
mod service;
mod session;
mod settings;
mod socket_calls;
mod sockets;
mod wireup_data;

use std::time::Duration;

pub(crate) use command::Command;
pub(crate) use connector::{ConnInfo, Connector, Connectors, EventSource, Periodic, Proposal};
pub(crate) use devices::NetDevice;
pub(crate) use fetch::fetch_arena;
pub use hooks::HandshakeHooks;
pub(crate) use lane::{Backup, BackupEvent, Delivery, Goodbye, NewLane, Repair};
pub use listener::{Admission, ConnectionRequest, Listener};
pub(crate) use mailbox::{Established, Mailbox, Notice};
pub(crate) use network::Network;
pub(crate) use registration::Registration;
pub(crate) use service::Service;
pub(crate) use session::Session;
pub(crate) use settings::Settings;
pub(crate) use socket_calls::{is_same_user, plain_address, unacknowledged};
use ucs::{Error, Status};
pub(crate) use wireup_data::WireupData;

/// The time between [periodic checks](Connector::check_lanes) of the transports' lanes.
pub(crate) const CHECK_PERIOD: Duration = Duration::from_millis(200);
/// After a burst, the queues between the threads keep room for this many entries.
const USUAL_BURST: usize = 32;

/// The most that a worker keeps of what a departing peer could not send on its control connection.
const MAX_REMAINDER: usize = 64 << 20;

/// The id of a socket on the service thread. No id is used twice.
type ConnId = u64;

fn malformed() -> Error {
    Error::new(Status::IoError, "the other side does not keep to rucx's handshake")
}
