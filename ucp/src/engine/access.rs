//! Starting puts, gets and atomics: directly on a mapped region, or else through the peer's queue.

use std::time::Duration;

use ucs::{Error, Result, Status};
use uct::{Access, Atomic, Endpoint, MemoryType, Reach, Rkeys};

use super::progress::Engine;
use super::submit;
use crate::core::{Active, Core, Delivery, EndpointKey, Lanes, Op, RemoteKey, TagKind, explain};
use crate::proto::rendezvous;

/// How long unpacking a key waits for the connection that lets it map the region.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The endpoint, the address and the key of an access.
type Target<'a> = (EndpointKey, u64, &'a RemoteKey);

/// Reads a key. If the peer is on this host, this connects, and maps the region if the peer allocated it.
pub fn unpack_key(engine: &mut Engine, endpoint: EndpointKey, bytes: &[u8]) -> Result<RemoteKey> {
    let mut inner = uct::RemoteKey::from_bytes(bytes)?;
    let address = engine.core.state.endpoints.check_open(endpoint)?.address.clone();
    let owner = address.as_ref().map(uct::Address::id);
    let is_near = |address| engine.transport.can_reach(&address).is_ok_and(|r| r != Reach::Network);
    let is_near = address.is_some_and(is_near);
    if inner.is_allocated() && is_near {
        let (key, start) = (engine.bind(endpoint)?, engine.core.state.clock.now());
        while engine.core.peers.get(key).is_some_and(|peer| peer.lanes.is_none())
            && engine.core.state.clock.now() - start < CONNECT_TIMEOUT
        {
            if engine.progress() == 0 {
                engine.core.state.clock.sleep(Duration::from_micros(20));
            }
        }
        engine.core.state.endpoints.check_open(endpoint)?;
        if let Some(peer) = engine.core.peers.get_mut(key) {
            let attach = |lanes: &mut Lanes| {
                // The bulk lane needs no answer from the owner.
                lanes.bulk().map_or(Ok(()), |bulk| bulk.attach(&mut inner))?;
                lanes.messages.attach(&mut inner)
            };
            match peer.lanes.as_mut().map_or(Ok(()), attach) {
                Err(error) if error.status() == Status::InvalidAddr => return Err(error),
                Err(error) => {
                    ucs::warn!("{error}; the region is accessed through messages instead")
                }
                Ok(()) => {}
            }
            peer.accesses.is_mapped |= inner.is_mapped();
        }
    } else if is_near {
        // Under Yama, an owner that is stopped later can be reached only if it has connected by then.
        // If this fails, so does the first access.
        let _ = engine.bind(endpoint);
    }
    Ok(RemoteKey { inner, owner })
}

/// Progresses once if a flush covers a peer with mapped regions. Mapped accesses and their
/// flushes are complete at once, so a program of only those would never progress, nor learn of
/// the peer's death. `endpoint` is `None` for a flush of the worker.
#[cold]
pub fn notice_dead_owner(engine: &mut Engine, endpoint: Option<EndpointKey>) {
    let Core { peers, state, .. } = &engine.core;
    let is_mapped = |key| peers.get(key).is_some_and(|peer| peer.accesses.is_mapped);
    let is_covered = match endpoint {
        Some(key) => state.endpoints.get(key).is_some_and(|record| is_mapped(record.peer())),
        None => state.unflushed().iter().copied().any(is_mapped),
    };
    if is_covered {
        let (arrivals, events) = (engine.core.state.matcher.arrivals(), engine.progress());
        engine.core.state.postpone_events(arrivals, events);
    }
}

/// Completes a put or a get on mapped memory, which fails only if its datatype does.
fn finish_direct(engine: &mut Engine, request: Active, endpoint: EndpointKey) {
    match request.outcome {
        Status::Ok => engine.core.state.complete(request),
        failure => submit::refuse(engine, request, endpoint, &failure.into()),
    }
}

/// Checks an access against its key, and returns its address if it can be done in this process.
fn check_access(
    engine: &mut Engine,
    (endpoint, address, key): Target<'_>,
    len: usize,
    needed: Access,
    may_map: bool,
) -> Result<Option<*mut u8>> {
    let peer = engine.bind(endpoint)?;
    let peer = &mut engine.core.peers[peer];
    if key.owner.is_some() && peer.id() != key.owner {
        let why = "the remote key was unpacked for another peer";
        return Err(Error::new(Status::InvalidParam, why));
    }
    let is_direct = may_map && peer.direct_lane(key).is_some();
    let checked = if key.inner.is_mapped() {
        key.inner.locate(address, len, needed)
    } else {
        key.inner.check(address, len, needed).map(|_| std::ptr::null_mut())
    };
    let memory = checked.map_err(|status| explain(status, &key.inner, address, len))?;
    if is_direct && needed != Access::Read {
        peer.accesses.has_written = true;
        engine.core.state.mark_unflushed(peer);
    } else if !is_direct {
        peer.unfenced = true;
        engine.core.state.endpoints.note_access(endpoint);
    }
    if is_direct {
        peer.count_direct(len);
    }
    Ok(is_direct.then_some(memory))
}

pub fn put(engine: &mut Engine, mut request: Active, target: Target<'_>, notify: Option<u64>) {
    let ((endpoint, address, key), len) = (target, request.data.remaining());
    match check_access(engine, target, len, Access::Write, true) {
        Err(error) => submit::refuse(engine, request, endpoint, &error),
        Ok(Some(memory)) => {
            // SAFETY: the range lies in the key's mapping.
            unsafe { request.load_into(memory) };
            let kind = TagKind::Notification { depends_on_put: false };
            match notify.filter(|_| !request.outcome.is_error()) {
                Some(tag) => submit::tagged(engine, request, endpoint, tag, kind),
                None => finish_direct(engine, request, endpoint),
            }
        }
        Ok(None) => {
            request.tag = notify.unwrap_or(0);
            // The target drops the notification of a failed put, so the put must go as
            // messages, which the target sees.
            let keys = if notify.is_some() { Rkeys::default() } else { *key.inner.rkeys() };
            let op = Op::Put { at: key.at(address), notify: notify.is_some(), keys };
            let delivery = match key.inner.memory_type() {
                MemoryType::Host => Delivery::Auto,
                _ => delivery_to_device(&mut engine.core, &request, endpoint),
            };
            submit::to_peer(engine, request, endpoint, op, delivery);
        }
    }
}

/// Unless an adapter does, only its owner's GPU writes a region on a device: from the fragments of a
/// message, or from this side's device.
#[cold]
fn delivery_to_device(core: &mut Core, put: &Active, endpoint: EndpointKey) -> Delivery {
    let is_direct = core.peer_at(endpoint).is_some_and(|(peer, state)| {
        let is_large = peer.table().is_some_and(|it| !it.is_eager(put.data.remaining(), true));
        is_large && rendezvous::suits_ipc(peer, put, state)
    });
    if is_direct { Delivery::Rendezvous } else { Delivery::Eager }
}

pub fn get(engine: &mut Engine, mut request: Active, target: Target<'_>) {
    let ((endpoint, address, key), len) = (target, request.data.remaining());
    match check_access(engine, target, len, Access::Read, true) {
        Err(error) => submit::refuse(engine, request, endpoint, &error),
        Ok(None) if len > 0 => {
            let op = Op::Get { at: key.at(address), keys: *key.inner.rkeys() };
            submit::to_peer(engine, request, endpoint, op, Delivery::Auto)
        }
        Ok(source) => {
            if let Some(source) = source {
                // SAFETY: the range lies in the key's mapping.
                request.store(unsafe { uct::Payload::new(source, len) });
            }
            finish_direct(engine, request, endpoint);
        }
    }
}

pub fn atomic(
    engine: &mut Engine,
    mut request: Active,
    at: Target<'_>,
    atomic: Atomic,
    fetch: bool,
) {
    let ((endpoint, address, key), width) = (at, atomic.width as usize);
    if !address.is_multiple_of(width as u64) {
        let why = format!(
            "cannot apply an atomic at {address:#x}: the address is not a multiple of {width}"
        );
        return submit::refuse(engine, request, endpoint, &Error::new(Status::InvalidParam, why));
    }
    if key.inner.memory_type() == MemoryType::Cuda {
        let why = "cannot apply an atomic to cuda memory, which no CPU reaches; use managed memory";
        return submit::refuse(engine, request, endpoint, &Error::new(Status::Unsupported, why));
    }
    let op = Op::Atomic { at: key.at(address), atomic, fetch, keys: *key.inner.rkeys() };
    let may_map = key.inner.allows_cpu_atomics(atomic.width);
    match check_access(engine, at, width, Access::ReadWrite, may_map) {
        Err(error) => submit::refuse(engine, request, endpoint, &error),
        Ok(None) => submit::to_peer(engine, request, endpoint, op, Delivery::Auto),
        Ok(Some(word)) => {
            request.remote().op = op;
            // SAFETY: the word lies in the key's mapping, which is aligned like the owner's.
            request.finish_atomic(unsafe { atomic.execute(word) }, Status::Ok);
            engine.core.state.complete(request);
        }
    }
}
