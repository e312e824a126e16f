//! Control connections: the sockets over which two workers find each other and agree on their
//! lanes.
//!
//! A control connection is a Unix socket where the two can meet, and a TCP connection otherwise.
//! The context's [service] thread dials and accepts them, so that neither worker has to progress.
//! The rules are the state machine in [pair]. After the handshake the connection stays open,
//! because the kernel reports the peer's death by ending it; the `tcp` transport also sends its
//! data on it. Only a transport that monitors its peers by itself closes the connection, until it
//! needs one again.

mod auth;
mod channel;
mod devices;
mod directory;
mod exit;
mod fetch;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub(crate) mod fuzz;
mod keepalive;
mod listener;
mod mailbox;
mod message;
mod negotiate;
mod network;
mod pair;
mod process;
mod reactor;
mod redial;
mod service;
mod session;
mod sockets;
mod unauthenticated;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

pub(crate) use devices::Port;
pub(crate) use fetch::fetch_arena;
pub use listener::{Admission, ConnectionRequest, Listener};
pub(crate) use mailbox::{Established, Mailbox, Notice};
pub(crate) use network::{Network, Place, Settings};
pub(crate) use process::Process;
pub(crate) use service::{Command, Registration, Service, Watched};
pub(crate) use session::{Delivery, Heard, Repair, Session, SessionId, StandingBy};
use socket2::Socket;
pub(crate) use sockets::{is_same_user, plain_address, unacknowledged};
use ucs::{Error, Result, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The time between [patrols](crate::contract::Port::patrol).
pub(crate) const PATROL_PERIOD: Duration = Duration::from_millis(200);
/// After a burst, the queues between the threads keep room for this many entries.
const USUAL_BURST: usize = 32;

/// The most that a worker keeps of what a departing peer could not send on its control connection.
const MAX_REMAINDER: usize = 64 << 20;

/// A callback that marks a lane's end as orderly, for lanes where that takes only a store. It may
/// be called on any thread.
pub(crate) type Goodbye = Box<dyn Fn() + Send>;

/// The id of a socket on the service thread. No id is used twice.
type ConnId = u64;

/// What a transport knows of the control connection on which it proposes a lane.
#[derive(Clone)]
pub(crate) struct LinkInfo {
    pub socket: Arc<Socket>,
    /// Cleared when the control connection has ended.
    pub alive: Arc<AtomicBool>,
    pub network: Arc<Network>,
    /// The peer's answer to an offer that the transport has
    /// [withdrawn](crate::contract::Completion).
    pub answer: Option<Introduction>,
    local: bool,
}

impl LinkInfo {
    /// Whether the control connection is a Unix socket, which can pass files.
    pub fn is_local(&self) -> bool {
        self.local
    }
}

/// The parameters and files that one side of a lane sends to the other in the handshake.
#[derive(Clone, Debug, Default)]
pub(crate) struct Introduction {
    pub bytes: Vec<u8>,
    pub files: Vec<Arc<OwnedFd>>,
}

impl Introduction {
    pub fn of(params: &(impl IntoBytes + Immutable)) -> Self {
        Self { bytes: params.as_bytes().to_vec(), files: Vec::new() }
    }

    pub fn read<T: FromBytes>(&self) -> Result<T> {
        T::read_from_bytes(&self.bytes).map_err(|_| malformed())
    }
}

fn malformed() -> Error {
    Error::new(Status::IoError, "the other side does not keep to rucx's handshake")
}

/// A random number that is not zero, and that nobody can guess.
pub(crate) fn random() -> Result<u64> {
    Ok(u64::from_le_bytes(random_bytes()?).max(2))
}

pub(crate) fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let failed = |cause| Error::new(Status::IoError, format!("cannot get random numbers: {cause}"));
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map(|()| bytes).map_err(failed)
}
