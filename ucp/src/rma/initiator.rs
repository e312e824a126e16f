//! Starting puts, gets and atomics: directly where the region is mapped, and otherwise through the
//! peer's queue, from which they go to the adapter or as messages to the [target](super::target).

use std::time::{Duration, Instant};

use ucs::{Error, Result, Status};
use uct::{Access, Atomic, Endpoint, Lane, Pace, Posted, Reach, Rkeys};

use super::RemoteKey;
use crate::engine::{Core, EndpointKey, Engine, Peer, State};
use crate::protocol::{
    ControlMessage, Delivery, Fault, Handled, MessageId, NO_CHANNEL, Protocol, Rts, Step,
};
use crate::request::{Active, Stage, TagKind, What};

/// How long unpacking a key waits for the connection that lets it map the region.
const CONNECT_PATIENCE: Duration = Duration::from_secs(5);

fn refusal(status: Status) -> &'static str {
    match status {
        Status::InvalidAddr => "it has freed the region",
        Status::OutOfRange => "the region does not cover it",
        Status::Rejected => "the region does not allow it",
        _ => "it could not be executed",
    }
}

/// The accesses that travel between this worker and a peer.
#[derive(Default)]
pub(crate) struct Accesses {
    /// The number of this worker's accesses that await an answer.
    pub in_flight: u32,
    /// How many puts and atomics this worker has sent that get no answer.
    pub posted: u64,
    /// How many of those the peer is known to have executed or refused.
    pub confirmed: u64,
    /// How many such puts and atomics of the peer's this worker has executed or refused.
    pub executed: u64,
    /// An RDMA adapter has completed puts locally that may not have reached the peer's memory.
    pub has_put: bool,
    /// This worker has mapped a region of the peer's, where accesses succeed even if the peer is
    /// dead.
    pub is_mapped: bool,
    /// This worker has written to such a region since the last flush.
    pub has_written: bool,
    /// Why the peer's last put was refused, if it was. A notification that follows it is dropped.
    pub last_put_refused: Option<Status>,
}

impl Accesses {
    #[inline]
    pub fn is_unconfirmed(&self) -> bool {
        self.confirmed < self.posted
    }

    /// The peer has dealt with the first `count` of those that were posted.
    pub fn confirm(&mut self, count: u64) {
        self.confirmed = count.clamp(self.confirmed, self.posted);
    }
}

impl Peer {
    /// The lane on which to access a region with loads and stores, if that overtakes no fence.
    #[inline(always)]
    pub fn direct_lane(&mut self, key: &RemoteKey) -> Option<&mut Lane> {
        let is_allowed = key.inner.is_mapped() && self.fences == 0 && self.id() == key.owner;
        Some(&mut self.lanes.as_mut().filter(|_| is_allowed)?.messages)
    }

    /// Runs an access of `len` bytes on the direct lane, and returns whether that has done it.
    #[inline(always)]
    pub fn access_directly(
        &mut self,
        key: &RemoteKey,
        len: usize,
        access: impl FnOnce(&mut Lane) -> Result<Posted, Status>,
    ) -> bool {
        let is_done = self.direct_lane(key).is_some_and(|lane| access(lane) == Ok(Posted::Done));
        if is_done && let Some(lanes) = &self.lanes {
            lanes.counters.count_direct(len);
        }
        is_done
    }

    pub fn send_access(&mut self, request: &mut Active, state: &mut State) -> Step {
        if !self.may_access() {
            return Step::Blocked;
        }
        let (len, in_place) = (request.data.remaining(), request.data.as_contiguous().is_some());
        let control = match request.remote().what {
            What::Get { region, address, .. } => ControlMessage::Get {
                id: self.name(request, state),
                region,
                address,
                len,
                in_place,
            },
            What::Atomic { region, address, atomic, fetch, .. } => ControlMessage::Atomic {
                id: if fetch { self.name(request, state) } else { 0 },
                channel: state.endpoints.channel(request.remote().endpoint),
                region,
                address,
                atomic,
            },
            _ => return Step::Blocked,
        };
        let Some(posted) = self.try_send_control(control, Pace::Burst) else {
            self.unname(request, state);
            return Step::Blocked;
        };
        if let ControlMessage::Atomic { atomic, .. } = control {
            self.count(Protocol::Eager, atomic.width as usize);
        }
        request.remote().stage = match control {
            ControlMessage::Atomic { id: 0, .. } => {
                self.accesses.posted += 1;
                return Step::Sent(posted);
            }
            ControlMessage::Get { .. } => Stage::Receiving { arrived: 0, expected: len },
            _ => Stage::Waiting,
        };
        Step::Awaits
    }

    /// Starts a put that leaves in zero-copy pieces, each of which is a whole put to its target. It
    /// counts as in flight until the lane is done with its buffer.
    pub fn start_put_in_place(&mut self, request: &mut Active, state: &mut State) -> Step {
        if !self.may_access() {
            return Step::Blocked;
        }
        self.name(request, state);
        self.count(Protocol::ZeroCopy, request.data.remaining());
        request.remote().stage = Stage::InPlace;
        Step::Partial
    }

    pub fn send_put_piece(&mut self, request: &mut Active, state: &mut State) -> Step {
        let (offset, left) = (request.data.done() as u64, request.data.remaining());
        let remote = request.remote();
        let What::Put { region, address, .. } = remote.what else { return Step::Blocked };
        let header = [state.endpoints.channel(remote.endpoint), region, address + offset];
        let Some(posted) = self.put_in_place(request, MessageId::PUT, header, left) else {
            return Step::Blocked;
        };
        self.accesses.posted += 1;
        if request.data.remaining() > 0 { Step::Partial } else { Step::Sent(posted) }
    }

    /// The target has refused a put or an atomic from this worker's endpoint on `channel`.
    #[cold]
    pub fn handle_refusal(&mut self, channel: u64, status: Status, state: &mut State) {
        let why = format!("the peer has refused a put or an atomic: {}", refusal(status));
        let end = (status, state.record(&Error::new(status, why)));
        match self.id().and_then(|id| state.endpoints.on(id, channel)) {
            Some(endpoint) => self.lose_accesses(endpoint, end, state),
            None if channel == NO_CHANNEL => self.lose_accesses(EndpointKey::default(), end, state),
            None => state.failures.record(EndpointKey::default(), self.key, end),
        }
    }

    /// Handles the RTS with which the target answers a get: the initiator fetches the data.
    pub fn handle_readable(&mut self, id: u64, rts: Rts, state: &mut State) -> Handled {
        let Some(mut request) = self.take_awaiting(id) else {
            self.send_control(ControlMessage::ats(rts.id, Status::Canceled), state);
            return Ok(());
        };
        let remote = request.remote();
        if !matches!(remote.what, What::Get { .. })
            || remote.stage != (Stage::Receiving { arrived: 0, expected: rts.len })
        {
            self.await_answer(request);
            return Err(Fault::Malformed);
        }
        self.accept(request, rts, state);
        Ok(())
    }
}

impl Active {
    pub fn finish_atomic(&mut self, old: u64, status: Status) {
        let What::Atomic { atomic, .. } = self.remote().what else { return };
        (self.tag, self.outcome) = (old, status);
        if status == Status::Ok {
            self.store(old.to_le_bytes()[..atomic.width as usize].into());
        }
    }
}

impl Engine {
    /// Reads a key, and maps its region if the peer is on this host and allocated it.
    pub fn unpack_key(&mut self, endpoint: EndpointKey, bytes: &[u8]) -> Result<RemoteKey> {
        let mut inner = uct::RemoteKey::from_bytes(bytes)?;
        let address = self.core.state.endpoints.check_open(endpoint)?.address.clone();
        let owner = address.as_ref().map(uct::Address::id);
        if inner.is_allocated()
            && address.is_some_and(|address| {
                self.transport.can_reach(&address).is_ok_and(|r| r != Reach::Network)
            })
        {
            let (key, start) = (self.bind(endpoint)?, Instant::now());
            while self.core.peers.get(key).is_some_and(|peer| peer.lanes.is_none())
                && start.elapsed() < CONNECT_PATIENCE
            {
                if self.progress() == 0 {
                    std::thread::sleep(Duration::from_micros(20));
                }
            }
            self.core.state.endpoints.check_open(endpoint)?;
            match self
                .core
                .peers
                .get_mut(key)
                .and_then(|peer| peer.lanes.as_mut())
                .map(|lanes| lanes.messages.attach(&mut inner))
            {
                Some(Err(error)) if error.status() == Status::InvalidAddr => return Err(error),
                Some(Err(error)) => {
                    ucs::warn!("{error}; the region is accessed through messages instead")
                }
                _ => {}
            }
            if let Some(peer) = self.core.peers.get_mut(key) {
                peer.accesses.is_mapped |= inner.is_mapped();
            }
        }
        Ok(RemoteKey { inner, owner })
    }

    /// Progresses once if a flush covers a peer with mapped regions. Mapped accesses and their
    /// flushes are complete at once, so a program of only those would never progress, nor learn of
    /// the peer's death. `endpoint` is `None` for a flush of the worker.
    #[cold]
    pub fn notice_dead_owner(&mut self, endpoint: Option<EndpointKey>) {
        let Core { peers, state, .. } = &self.core;
        let is_mapped = |key| peers.get(key).is_some_and(|peer| peer.accesses.is_mapped);
        let is_covered = match endpoint {
            Some(endpoint) => {
                state.endpoints.get(endpoint).is_some_and(|record| is_mapped(record.peer))
            }
            None => state.unflushed.iter().copied().any(is_mapped),
        };
        if is_covered {
            self.progress();
        }
    }

    /// Completes a put or a get on mapped memory, which fails only if its datatype does.
    fn finish_direct(&mut self, request: Active, endpoint: EndpointKey) {
        match request.outcome {
            Status::Ok => self.core.state.complete(request),
            failure => self.refuse(request, endpoint, &failure.into()),
        }
    }

    /// Checks an access against its key, and returns where it is in this process if it can be done
    /// there.
    fn check_access(
        &mut self,
        endpoint: EndpointKey,
        (key, may_map): (&RemoteKey, bool),
        (address, len): (u64, usize),
        needed: Access,
    ) -> Result<Option<*mut u8>> {
        let peer = self.bind(endpoint)?;
        let peer = &mut self.core.peers[peer];
        if key.owner.is_some() && peer.id() != key.owner {
            return Err(Error::new(
                Status::InvalidParam,
                "the remote key was unpacked for another peer",
            ));
        }
        let is_direct = may_map && peer.direct_lane(key).is_some();
        let checked = if key.inner.is_mapped() {
            key.inner.locate(address, len, needed)
        } else {
            key.inner.check(address, len, needed).map(|_| std::ptr::null_mut())
        };
        let memory = checked.map_err(|status| super::explain(status, &key.inner, address, len))?;
        if is_direct && needed != Access::Read {
            peer.accesses.has_written = true;
            peer.mark_unflushed(&mut self.core.state);
        } else if !is_direct {
            peer.unfenced = true;
            self.core.state.endpoints.note_access(endpoint);
        }
        if is_direct && let Some(lanes) = &peer.lanes {
            lanes.counters.count_direct(len);
        }
        Ok(is_direct.then_some(memory))
    }

    pub fn post_put(
        &mut self,
        mut request: Active,
        endpoint: EndpointKey,
        address: u64,
        key: &RemoteKey,
        notify: Option<u64>,
    ) {
        let len = request.data.remaining();
        match self.check_access(endpoint, (key, true), (address, len), Access::Write) {
            Err(error) => self.refuse(request, endpoint, &error),
            Ok(Some(target)) => {
                // SAFETY: the range lies in the key's mapping.
                unsafe { request.load_into(target) };
                match notify.filter(|_| !request.outcome.is_error()) {
                    Some(tag) => {
                        self.post_tagged(request, endpoint, tag, TagKind::Notice { guarded: false })
                    }
                    None => self.finish_direct(request, endpoint),
                }
            }
            Ok(None) => {
                request.tag = notify.unwrap_or(0);
                // The target drops the notification of a failed put, so the put must go as
                // messages, which the target sees.
                let keys = if notify.is_some() { Rkeys::default() } else { *key.inner.rkeys() };
                self.submit(
                    request,
                    endpoint,
                    What::Put { region: key.inner.id(), address, notify: notify.is_some(), keys },
                    Delivery::Auto,
                );
            }
        }
    }

    pub fn post_get(
        &mut self,
        mut request: Active,
        endpoint: EndpointKey,
        address: u64,
        key: &RemoteKey,
    ) {
        let len = request.data.remaining();
        match self.check_access(endpoint, (key, true), (address, len), Access::Read) {
            Err(error) => self.refuse(request, endpoint, &error),
            Ok(None) if len > 0 => self.submit(
                request,
                endpoint,
                What::Get { region: key.inner.id(), address, keys: *key.inner.rkeys() },
                Delivery::Auto,
            ),
            Ok(source) => {
                if let Some(source) = source {
                    // SAFETY: the range lies in the key's mapping.
                    request.store(unsafe { uct::Payload::new(source, len) });
                }
                self.finish_direct(request, endpoint);
            }
        }
    }

    pub fn post_atomic(
        &mut self,
        mut request: Active,
        endpoint: EndpointKey,
        (address, key): (u64, &RemoteKey),
        atomic: Atomic,
        fetch: bool,
    ) {
        let width = atomic.width as usize;
        if !address.is_multiple_of(width as u64) {
            let why = format!(
                "cannot apply an atomic at {address:#x}: the address is not a multiple of {width}"
            );
            return self.refuse(request, endpoint, &Error::new(Status::InvalidParam, why));
        }
        let what = What::Atomic {
            region: key.inner.id(),
            address,
            atomic,
            fetch,
            keys: *key.inner.rkeys(),
        };
        let may_map = key.inner.allows_cpu_atomics(atomic.width);
        match self.check_access(endpoint, (key, may_map), (address, width), Access::ReadWrite) {
            Err(error) => self.refuse(request, endpoint, &error),
            Ok(None) => self.submit(request, endpoint, what, Delivery::Auto),
            Ok(Some(word)) => {
                request.remote().what = what;
                // SAFETY: the word lies in the key's mapping, which is aligned like the owner's.
                request.finish_atomic(unsafe { atomic.execute(word) }, Status::Ok);
                self.core.state.complete(request);
            }
        }
    }
}
