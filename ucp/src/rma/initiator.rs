//! Starting puts, gets and atomics: directly where the region is mapped, and otherwise through the
//! peer's queue, from which they go to the adapter or as messages to the [target](super::target).

use std::time::{Duration, Instant};

use ucs::{Error, Result, Status};
use uct::{Access, AdapterKeys, Atomic, Endpoint, Lane, Pace, Posted, Reach};

use super::RemoteKey;
use crate::engine::{EndpointKey, Engine, Peer, State};
use crate::protocol::{Delivery, Fault, Heard, Note, Offer, Protocol, Step};
use crate::request::{Active, Stage, TagKind, What};

/// How long unpacking a key waits for the connection that lets it map the region.
const CONNECT_PATIENCE: Duration = Duration::from_secs(5);

/// The accesses that travel between this worker and a peer.
#[derive(Default)]
pub(crate) struct Accesses {
    /// Those of ours that await an answer.
    pub in_flight: u32,
    /// Some of ours have left that get no answer.
    pub unconfirmed: bool,
    /// An adapter has completed puts of ours that may not have landed.
    pub has_put: bool,
    /// Some of ours were posted since the last fence.
    pub unfenced: bool,
    /// Our fences that are not complete.
    pub fences: u32,
    /// One of them awaits the peer, which an adapter would overtake.
    pub is_fence_out: bool,
    /// We have mapped a region of the peer's, whose accesses succeed whether or not it lives.
    pub is_mapped: bool,
    /// Why the peer refused one of ours, until a flush reports it.
    pub failure: Option<Status>,
    /// Why we refused one of the peer's that gets no answer, until its flush asks.
    pub refused: Option<Status>,
    pub last_put_refused: Option<Status>,
}

impl Accesses {
    pub fn refuse_put(&mut self, status: Status) {
        self.last_put_refused = Some(status);
        self.refused.get_or_insert(status);
    }
}

impl Peer {
    /// The lane on which to access a region with loads and stores, if that overtakes no fence.
    #[inline(always)]
    pub fn direct_lane(&mut self, key: &RemoteKey) -> Option<&mut Lane> {
        let is_allowed =
            key.inner.is_mapped() && self.accesses.fences == 0 && self.id() == key.owner;
        Some(&mut self.link.as_mut().filter(|_| is_allowed)?.messages)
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
        self.link.iter().filter(|_| is_done).for_each(|link| link.counters.count_direct(len));
        is_done
    }

    pub fn send_access(&mut self, request: &mut Active, state: &mut State) -> Step {
        if !self.may_ask() {
            return Step::Blocked;
        }
        let (len, in_place) = (request.data.remaining(), request.data.as_contiguous().is_some());
        let note = match request.remote().what {
            What::Get { region, address, .. } => {
                Note::Get { id: self.name(request, state), region, address, len, in_place }
            }
            What::Atomic { region, address, atomic, fetch, .. } => Note::Atomic {
                id: if fetch { self.name(request, state) } else { 0 },
                region,
                address,
                atomic,
            },
            _ => return Step::Blocked,
        };
        let Some(posted) = self.put_note(note, Pace::Burst) else {
            self.unname(request, state);
            return Step::Blocked;
        };
        if let Note::Atomic { atomic, .. } = note {
            self.count(Protocol::Eager, atomic.width as usize);
        }
        request.remote().stage = match note {
            Note::Atomic { id: 0, .. } => {
                self.accesses.unconfirmed = true;
                return Step::Sent(posted);
            }
            Note::Get { .. } => Stage::Receiving { arrived: 0, expected: len },
            _ => Stage::Waiting,
        };
        Step::Awaits
    }

    /// The target lets a get pull its data.
    pub fn hear_readable(&mut self, id: u64, offer: Offer, state: &mut State) -> Heard {
        let Some(mut request) = self.take_awaiting(id) else {
            self.note(Note::done(offer.id, Status::Canceled), state);
            return Ok(());
        };
        let remote = request.remote();
        if !matches!(remote.what, What::Get { .. })
            || remote.stage != (Stage::Receiving { arrived: 0, expected: offer.len })
        {
            self.await_answer(request);
            return Err(Fault::Malformed);
        }
        self.accept(request, offer, state);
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
            while self.core.peers.get(key).is_some_and(|peer| peer.link.is_none())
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
                .and_then(|peer| peer.link.as_mut())
                .map(|link| link.messages.attach(&mut inner))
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

    /// Mapped accesses and their flushes are complete at once, so a program of only those never
    /// progresses. Its flushes must take the news of the peer's death themselves.
    #[cold]
    pub fn hear_of_owner(&mut self, endpoint: EndpointKey) {
        let peer = self.core.state.endpoints.check_open(endpoint).map(|record| record.peer);
        if peer
            .is_ok_and(|key| self.core.peers.get(key).is_some_and(|peer| peer.accesses.is_mapped))
        {
            self.progress();
        }
    }

    /// Checks an access against its key, and returns where it is in this process if it can be done there.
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
        peer.accesses.unfenced |= !is_direct;
        peer.link.iter().filter(|_| is_direct).for_each(|link| link.counters.count_direct(len));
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
            Err(error) => self.core.state.fail(request, &error),
            Ok(Some(target)) => {
                // SAFETY: the range lies in the key's mapping.
                unsafe { request.load_into(target) };
                match notify.filter(|_| !request.outcome.is_error()) {
                    Some(tag) => {
                        self.post_tagged(request, endpoint, tag, TagKind::Notice { guarded: false })
                    }
                    None => self.core.state.complete(request),
                }
            }
            Ok(None) => {
                request.tag = notify.unwrap_or(0);
                // A notice is guarded by its target, which must see the put for that.
                let keys = if notify.is_some() {
                    AdapterKeys::default()
                } else {
                    *key.inner.adapter_keys()
                };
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
            Err(error) => self.core.state.fail(request, &error),
            Ok(None) if len > 0 => self.submit(
                request,
                endpoint,
                What::Get { region: key.inner.id(), address, keys: *key.inner.adapter_keys() },
                Delivery::Auto,
            ),
            Ok(source) => {
                // SAFETY: the range lies in the key's mapping.
                source
                    .into_iter()
                    .for_each(|source| request.store(unsafe { uct::Payload::new(source, len) }));
                self.core.state.complete(request);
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
            return self.core.state.fail(request, &Error::new(Status::InvalidParam, why));
        }
        let what = What::Atomic {
            region: key.inner.id(),
            address,
            atomic,
            fetch,
            keys: *key.inner.adapter_keys(),
        };
        let may_map = key.inner.allows_cpu_atomics(atomic.width);
        match self.check_access(endpoint, (key, may_map), (address, width), Access::ReadWrite) {
            Err(error) => self.core.state.fail(request, &error),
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
