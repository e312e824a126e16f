//! Cross-memory attach: the kernel copies between two processes of one host, in one step.
//!
//! The peer's process id comes from the kernel, as seen from this process's namespace. The lane
//! opens only after a random word was read from that process and written back, which proves that
//! the id names the peer and that no policy forbids the calls.

mod filter;
mod process;
mod regions;
mod yama;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use ucs::{Error, Result, Status};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use self::process::PeerProcess;
pub use self::regions::{PeerRegions, StoppedPeer};
use crate::api::memory::{Access, Label, RemoteKey, WriteGate};
use crate::api::{self, Capabilities, Costs, GateId, Posted, Reach, Resource, Rma, warn_unused};
use crate::cm::{self, ConnInfo, Connector, NewLane, Proposal, Session, WireupData};

const CAPABILITIES: Capabilities = Capabilities {
    transport: "cma",
    reach: Reach::Host,
    max_message: 0,
    max_zero_copy: 0,
    rma: Rma::Any,
    atomics: Rma::None,
    memory_types: crate::api::memory::MemoryTypes::HOST,
    rails: 1,
    registration: None,
    costs: Costs { latency: 1200.0, overhead: 1200.0, bandwidth: 12.0 },
};

/// The word by which peers recognise this process. It is static, so that a peer may probe it at any
/// time.
static MARK: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Domain(());

impl Domain {
    pub fn new() -> Result<Self> {
        let _ = MARK.compare_exchange(0, api::random()? | 1, Ordering::Relaxed, Ordering::Relaxed);
        Ok(Self(()))
    }
}

impl super::Domain for Domain {
    /// Nothing is received by this transport.
    type Interface = ();

    fn resources(&self) -> Vec<Resource> {
        Resource::in_memory(CAPABILITIES)
    }

    fn open(&self, _: bool) -> Result<super::Opened<()>> {
        Ok(((), Some(Arc::new(Self(())))))
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct CmaParams {
    mark_address: u64,
    mark: u64,
    labels: u64,
    gate: GateId,
}

impl Connector for Domain {
    fn propose(&self, conn: &ConnInfo, _: Option<&WireupData>) -> Result<Option<Proposal>> {
        let Some(socket) = conn.link.socket().filter(|_| conn.is_local()) else { return Ok(None) };
        // The process id is zero for a process outside this one's PID namespace.
        let pid = getsockopt(&**socket, PeerCredentials).map_or(0, |peer| peer.pid());
        // The calls would reach all of either side's memory, whatever the keys allow.
        if !cm::is_same_user(socket) {
            return Err(refusal(Status::Unsupported, "the peer is another user's"));
        }
        yama::admit(pid);
        let (gate, gate_id) = WriteGate::new(pid as u32)?;
        let params = CmaParams {
            mark_address: MARK.as_ptr().addr() as u64,
            mark: MARK.load(Ordering::Relaxed),
            labels: Label::table_address(),
            gate: gate_id,
        };
        let complete = move |theirs: WireupData| {
            let theirs: CmaParams = theirs.read()?;
            let regions = PeerRegions::connected(pid, theirs.labels, theirs.gate);
            let endpoint = Endpoint { regions, gate, was_denied: false };
            endpoint.probe(&theirs).map(|()| Box::new(Opened(endpoint)) as _)
        };
        Ok(Some((WireupData::of(&params), Box::new(complete))))
    }
}

pub(crate) struct Endpoint {
    pub regions: PeerRegions,
    pub gate: Option<WriteGate>,
    was_denied: bool,
}

pub(crate) struct Opened(Endpoint);

impl Opened {
    pub fn adopt(mut self, session: &Session) -> Endpoint {
        let process = &mut self.0.regions.process;
        *process = PeerProcess::new(process.pid(), Some(session.clone()));
        self.0
    }
}

impl NewLane for Opened {
    fn carries_messages(&self) -> bool {
        false
    }
}

fn refusal(status: Status, why: &str) -> Error {
    let remedy = "large messages go through shared memory (UCX_TLS=^cma chooses that)";
    Error::new(status, format!("{why}; {remedy}"))
}

impl Endpoint {
    fn probe(&self, theirs: &CmaParams) -> Result<()> {
        if self.regions.process.pid() <= 0 {
            return Err(refusal(Status::Unreachable, "the peer is in another PID namespace"));
        }
        if filter::is_fatal() {
            let why = "seccomp would kill this process for accessing another's memory";
            return Err(refusal(Status::Unsupported, why));
        }
        let mut mark = 0u64;
        let outcome =
            self.regions.process.read(mark.as_mut_bytes(), theirs.mark_address).and_then(|()| {
                if mark != theirs.mark {
                    return Err(Status::InvalidAddr);
                }
                // SAFETY: the peer's word is written only with its own value.
                unsafe { self.regions.process.write_raw(mark.as_bytes(), theirs.mark_address) }
            });
        outcome.map_err(|status| match status {
            Status::ConnectionReset => Error::new(status, "the peer is gone"),
            Status::InvalidAddr => {
                refusal(status, "the socket belongs to another process than the peer")
            }
            _ => self.denial(),
        })
    }

    /// Why the last call was refused.
    fn denial(&self) -> Error {
        let why = format!(
            "cannot access the memory of process {}: {}; seccomp forbids it, or Yama does, \
             which admits only the processes of one launcher",
            self.regions.process.pid(),
            Errno::last().desc(),
        );
        refusal(Status::Unsupported, &why)
    }

    /// Warns once if access is denied. A process may lose the right after the handshake, as when it
    /// or its peer drops privileges.
    #[cold]
    fn note_failure(&mut self, status: Status) {
        if status == Status::Unsupported && !std::mem::replace(&mut self.was_denied, true) {
            warn_unused("cma", "any longer", &self.denial());
        }
    }
}

/// Returns the key if it is mapped. With such a key, the caller does not guarantee the remote
/// addresses, which may have another use by now, so only the mapping is safe to access.
fn mapped(key: Option<&RemoteKey>) -> Option<&RemoteKey> {
    key.filter(|key| key.is_mapped())
}

impl api::Endpoint for Endpoint {
    #[inline]
    fn capabilities(&self) -> &Capabilities {
        &CAPABILITIES
    }

    fn is_alive(&self) -> bool {
        self.regions.process.is_alive()
    }

    /// If the key cannot be mapped in this way, this lane still reaches its region.
    fn attach(&mut self, key: &mut RemoteKey) -> Result<()> {
        if key.can_be_mapped() && self.is_alive() {
            key.map_from_process(self.regions.process.pid());
        }
        Ok(())
    }

    unsafe fn put(
        &mut self,
        source: *const [u8],
        target: u64,
        key: Option<&RemoteKey>,
    ) -> Result<Posted, Status> {
        if let Some(key) = mapped(key) {
            // SAFETY: `source` is readable, as this method requires.
            return unsafe { key.put(source, target) };
        }
        key.map(|key| key.check(target, source.len(), Access::Write)).transpose()?;
        // SAFETY: `source` is readable and the peer has exposed `target` for writing, as this
        // method requires for a key that is not mapped.
        unsafe { self.regions.process.write_raw(source, target) }
            .map(|()| Posted::Done)
            .inspect_err(|&status| self.note_failure(status))
    }

    unsafe fn get(
        &mut self,
        target: *mut [u8],
        source: u64,
        key: Option<&RemoteKey>,
    ) -> Result<Posted, Status> {
        if let Some(key) = mapped(key) {
            // SAFETY: `target` is writable, as this method requires.
            return unsafe { key.get(target, source) };
        }
        key.map(|key| key.check(source, target.len(), Access::Read)).transpose()?;
        // SAFETY: `target` is writable and the peer has exposed `source` for reading, as this
        // method requires for a key that is not mapped.
        unsafe { self.regions.process.read_raw(target, source) }
            .map(|()| Posted::Done)
            .inspect_err(|&status| self.note_failure(status))
    }
}
