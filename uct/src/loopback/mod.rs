//! The `self` transport, from a worker to itself: a ring in private memory, and plain copies.

use std::os::fd::AsFd;
use std::ptr;
use std::sync::Arc;

use ucs::config::Config;
use ucs::{Result, Status};

use crate::cm::{Session, SessionId};
use crate::context::Devices;
use crate::memory::Arena;
use crate::shm::ring::{self, Reader, Writer};
use crate::shm::segment::Ring;
use crate::transports::Interfaces;
use crate::{
    Access, Atomic, Capabilities, ControlWords, Costs, Flow, Handler, Pace, Payload, Posted, Reach,
    RemoteKey, Resource, Rest, Rma, Slot, Token, contract,
};

const RING_SIZE: usize = 128 << 10;
const RECORDS_PER_POLL: usize = 64;

const CAPABILITIES: Capabilities = Capabilities {
    transport: "self",
    reach: Reach::Worker,
    max_message: (16 << 10) - ring::HEADER,
    max_zero_copy: 0,
    rma: Rma::Any,
    atomics: Rma::Any,
    rails: 1,
    registration: None,
    costs: Costs { latency: 10.0, overhead: 10.0, bandwidth: 30.0 },
};

struct Domain;

pub(crate) fn open(_: &Config, _: &Devices) -> Result<Arc<dyn contract::Domain>> {
    Ok(Arc::new(Domain))
}

impl contract::Domain for Domain {
    fn resources(&self) -> Vec<Resource> {
        Resource::in_memory(CAPABILITIES)
    }

    fn open(
        &self,
        interfaces: &mut Interfaces,
        _: bool,
    ) -> Result<Option<Arc<dyn contract::Port>>> {
        interfaces.loopback = Some(Interface(None));
        Ok(None)
    }
}

struct Inbound {
    reader: Reader<Ring>,
    token: Token,
    session: SessionId,
}

pub(crate) struct Interface(Option<Inbound>);

impl Interface {
    pub fn connect(&mut self, session: &Session) -> Result<Endpoint> {
        let ring = Ring::private(RING_SIZE)?;
        self.0 = Some(Inbound { reader: Reader::new(ring.clone()), token: 0, session: session.id });
        Ok(Endpoint { writer: Writer::new(ring), arena: session.arena() })
    }

    pub fn name(&mut self, session: SessionId, token: Token) {
        if let Some(inbound) = self.0.as_mut().filter(|inbound| inbound.session == session) {
            inbound.token = token;
        }
    }
}

impl Inbound {
    #[inline(never)]
    fn poll<H: Handler>(&mut self, handler: &mut H) -> usize {
        let mut events = 0;
        while events < RECORDS_PER_POLL && self.reader.has_record() {
            events += 1;
            let Ok(Some(record)) = self.reader.next() else { continue };
            // SAFETY: a record lies in the ring, which stays mapped during the call.
            let payload = unsafe { Payload::new(self.reader.memory.at(record.offset), record.len) };
            if handler.message(self.token, record.id, payload) == Flow::Pause {
                break;
            }
        }
        self.reader.publish();
        events
    }
}

impl contract::Interface for Interface {
    #[inline(always)]
    fn progress<H: Handler>(&mut self, handler: &mut H) -> usize {
        match &mut self.0 {
            Some(inbound) if inbound.reader.has_record() => inbound.poll(handler),
            _ => 0,
        }
    }

    fn arm(&mut self) -> Rest {
        if self.0.as_ref().is_some_and(|inbound| inbound.reader.has_record()) {
            Rest::No
        } else {
            Rest::Yes
        }
    }

    fn drain<H: Handler>(&mut self, _: SessionId, _: &mut H) -> bool {
        false
    }

    fn close(&mut self, session: SessionId) {
        self.0.take_if(|inbound| inbound.session == session);
    }
}

pub(crate) struct Endpoint {
    writer: Writer<Ring>,
    arena: Arc<Arena>,
}

/// Finds a range in this process, and checks it against the key. With a mapped key, it also checks
/// that the region is still alive.
#[inline]
fn locate(
    address: u64,
    len: usize,
    key: Option<&RemoteKey>,
    needed: Access,
) -> Result<*mut u8, Status> {
    match key {
        Some(key) if key.is_mapped() => return key.locate(address, len, needed),
        Some(key) => _ = key.check(address, len, needed)?,
        None => {}
    }
    Ok(ptr::with_exposed_provenance_mut(address as usize))
}

impl contract::Endpoint for Endpoint {
    #[inline]
    fn capabilities(&self) -> &Capabilities {
        &CAPABILITIES
    }

    #[inline]
    fn send(
        &mut self,
        id: u8,
        capacity: usize,
        _: Pace,
        pack: impl FnOnce(&mut Slot<'_>),
    ) -> Result<Posted, Status> {
        if capacity > CAPABILITIES.max_message {
            return Err(Status::InvalidParam);
        }
        let offset = self.writer.reserve(capacity).ok_or(Status::NoResource)?;
        // SAFETY: `capacity` bytes were just reserved, and a slot is filled with at most that.
        unsafe {
            let len = Slot::fill(self.writer.memory.at(offset), capacity, pack);
            self.writer.commit(offset, id, len);
        }
        Ok(Posted::Done)
    }

    unsafe fn put(
        &mut self,
        source: *const [u8],
        target: u64,
        key: Option<&RemoteKey>,
    ) -> Result<Posted, Status> {
        let target = locate(target, source.len(), key, Access::Write)?;
        // SAFETY: `source` is readable, and `target` is mapped or exposed for writing, as this
        // method requires. The ranges may overlap.
        unsafe { ucs::cpu::copy(source.cast(), target, source.len()) };
        Ok(Posted::Done)
    }

    unsafe fn get(
        &mut self,
        target: *mut [u8],
        source: u64,
        key: Option<&RemoteKey>,
    ) -> Result<Posted, Status> {
        let source = locate(source, target.len(), key, Access::Read)?;
        // SAFETY: `target` is writable, and `source` is mapped or exposed for reading, as this
        // method requires. The ranges may overlap.
        unsafe { ucs::cpu::copy(source, target.cast(), target.len()) };
        Ok(Posted::Done)
    }

    unsafe fn atomic(
        &mut self,
        atomic: Atomic,
        target: u64,
        key: &RemoteKey,
        result: *mut u64,
    ) -> Result<Posted, Status> {
        let word = locate(target, atomic.width as usize, Some(key), Access::ReadWrite)?;
        if !word.addr().is_multiple_of(atomic.width as usize) {
            return Err(Status::InvalidParam);
        }
        if !key.allows_cpu_atomics(atomic.width) {
            return Err(Status::Unsupported);
        }
        // SAFETY: the word was checked to be aligned. It is mapped or exposed for writing, and
        // `result` is aligned and writable, as this method requires.
        unsafe { result.write(atomic.execute(word)) };
        Ok(Posted::Done)
    }

    fn attach(&mut self, key: &mut RemoteKey) -> Result<()> {
        if key.can_be_mapped() {
            key.map(self.arena.file().ok_or(Status::InvalidAddr)?.as_fd())?;
        }
        Ok(())
    }

    fn control_words(&self) -> Option<ControlWords<'_>> {
        let words = self.writer.memory.control_words();
        Some(ControlWords { ours: words, theirs: words })
    }
}
