//! Put, get and atomics. Short accesses are copied through the lane's send buffers. Long ones use
//! the user's memory directly, in pieces that are striped over the rails.

use std::collections::VecDeque;

use smallvec::SmallVec;
use ucs::Status;
use ucs::rcache::{Access as Rights, Lease};

use super::SEGMENT;
use super::contact::Fact;
use super::counters::CompletionCounters;
use super::lane::Lane;
use super::queue::{Destination, Purpose};
use super::rail::Rail;
use super::tx_context::TxContexts;
use crate::contract::Milestone;
use crate::verbs::queues::{Backend, Operation, Segment};
use crate::verbs::{Mr, warn_once};
use crate::{Atomic, Exposure, Posted, RemoteKey, Rkeys};

/// Longer pieces gain nothing, and delay what shares their rail.
const LONGEST_PIECE: usize = 1 << 20;
const PAGE: usize = 4096;

struct Running {
    /// The number of incomplete work requests, plus one while some are not posted yet.
    parts: usize,
    outcome: Result<(), Status>,
    _leases: SmallVec<[Lease<Mr>; 2]>,
}

/// The part of the newest access that is not posted yet.
struct Unposted {
    is_put: bool,
    local: *mut [u8],
    remote: u64,
    piece: usize,
    /// The index, local key and remote key of each rail that the access uses, the next one first.
    rails: SmallVec<[(usize, u32, u32); 2]>,
}

/// Accesses are numbered from one, and count as complete in that order.
#[derive(Default)]
pub(super) struct Accesses {
    running: VecDeque<Running>,
    unposted: Option<Unposted>,
    /// The fewest bytes for which an access uses one more rail.
    stripe: usize,
}

impl Accesses {
    pub fn new(stripe: usize) -> Self {
        Self { stripe, ..Self::default() }
    }

    pub fn has_backlog(&self) -> bool {
        self.unposted.is_some()
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    fn start(&mut self, leases: SmallVec<[Lease<Mr>; 2]>, counters: &CompletionCounters) -> u64 {
        self.running.push_back(Running { parts: 1, outcome: Ok(()), _leases: leases });
        counters.accesses + self.running.len() as u64
    }

    pub fn finish_part(
        &mut self,
        number: u64,
        outcome: Result<(), Status>,
        counters: &mut CompletionCounters,
    ) {
        if let Some(access) = self.running.get_mut((number - counters.accesses - 1) as usize) {
            (access.parts, access.outcome) = (access.parts - 1, access.outcome.and(outcome));
        }
        while let Some(access) = self.running.pop_front_if(|access| access.parts == 0) {
            counters.accesses += 1;
            counters
                .failures
                .extend(access.outcome.err().map(|status| (counters.accesses, status)));
        }
    }

    /// Fails the newest access if part of it is not posted yet, and drops that part.
    pub fn abandon(&mut self, status: Status, counters: &mut CompletionCounters) {
        if self.unposted.take().is_some() {
            self.finish_part(counters.accesses + self.running.len() as u64, Err(status), counters);
        }
    }
}

impl<B: Backend> Rail<B> {
    /// # Safety
    /// The source is readable, and no longer than a [`SEGMENT`].
    pub unsafe fn push_copied_put(
        &mut self,
        tx_contexts: &mut TxContexts<B>,
        source: *const [u8],
        to @ Destination { address, key, .. }: Destination,
    ) -> Result<(), Status> {
        let tx_context = &mut tx_contexts[self.queue.tx_context];
        let buffer = self.queue.reserve(tx_context, source.len())?;
        let work = (Operation::Write { address, key }, buffer.first(source.len()));
        // SAFETY: `reserve` has found room in the queue, and a buffer that holds the source.
        unsafe {
            ucs::cpu::copy(source.cast(), buffer.start(), source.len());
            self.queue.push(tx_context, work, Some(buffer), Purpose::CopiedPut(to));
        }
        self.has_written = true;
        Ok(())
    }

    fn register(&self, memory: *const [u8], rights: Rights) -> Result<Lease<Mr>, Status> {
        let start = memory.cast::<u8>().expose_provenance();
        self.queue.path().port.device.cache.get(start..start + memory.len(), rights).map_err(
            |error| {
                warn_once("buffer", format_args!("{error}; such data is copied through messages"));
                Status::Unsupported
            },
        )
    }
}

impl<B: Backend> Lane<B> {
    /// The rails that are up and lead to a device for which `key_on` has a key, each with that key.
    fn rails_for(
        &self,
        key_on: impl Fn(u8) -> Option<u32>,
    ) -> Result<SmallVec<[(usize, u32); 4]>, Status> {
        let up = self.rails.iter().enumerate().filter(|(_, rail)| rail.is_up());
        let rails: SmallVec<_> = up
            .filter_map(|(index, rail)| Some((index, key_on(rail.queue.path().theirs.device)?)))
            .collect();
        if rails.is_empty() || self.has_failed {
            Err(Status::Unsupported)
        } else if self.is_fenced() || self.accesses.has_backlog() {
            Err(Status::NoResource)
        } else {
            Ok(rails)
        }
    }

    /// # Safety
    /// As for [`Endpoint::put`](crate::Endpoint::put) or [`Endpoint::get`](crate::Endpoint::get).
    pub unsafe fn transfer(
        &mut self,
        tx_contexts: &mut TxContexts<B>,
        is_put: bool,
        local: *mut [u8],
        remote: u64,
        region: &RemoteKey,
    ) -> Result<Posted, Status> {
        if local.is_empty() {
            return Ok(Posted::Done);
        }
        let rails = self.rails_for(|device| region.rkeys().on(device))?;
        let (first, key) = rails[0];
        if local.len() <= SEGMENT && is_put {
            let to = Destination { region: region.id(), address: remote, key };
            // SAFETY: `local` is readable, as a put requires, and is no longer than a segment.
            unsafe { self.rails[first].push_copied_put(tx_contexts, local, to) }?;
            self.ring_rails(tx_contexts);
            return Ok(Posted::Done);
        } else if local.len() <= SEGMENT {
            // SAFETY: `local` stays writable until completion, as a get requires, and is no longer
            // than a segment.
            return unsafe {
                self.fetch(tx_contexts, first, Operation::Read { address: remote, key }, local)
            };
        }
        let count = (local.len() / self.accesses.stripe).clamp(1, rails.len());
        let (mut leases, mut taken) = (SmallVec::<[_; 2]>::new(), SmallVec::new());
        let mut piece = local.len().div_ceil(count).next_multiple_of(PAGE).min(LONGEST_PIECE);
        for &(index, key) in &rails[..count] {
            let rail = &self.rails[index];
            let lease = rail
                .register(local, if is_put { Rights::LOCAL_READ } else { Rights::LOCAL_WRITE })?;
            piece = piece.min((rail.queue.path().port.attributes.max_msg_sz as usize).max(PAGE));
            taken.push((index, lease.lkey, key));
            leases.push(lease);
        }
        let number = self.accesses.start(leases, &self.counters);
        self.accesses.unposted = Some(Unposted { is_put, local, remote, piece, rails: taken });
        self.pump(tx_contexts);
        Ok(Milestone::Accessed(number).into())
    }

    /// # Safety
    /// The target stays writable until completion, and is no longer than a [`SEGMENT`].
    unsafe fn fetch(
        &mut self,
        tx_contexts: &mut TxContexts<B>,
        rail: usize,
        operation: Operation,
        target: *mut [u8],
    ) -> Result<Posted, Status> {
        let queue = &mut self.rails[rail].queue;
        let tx_context = &mut tx_contexts[queue.tx_context];
        let buffer = queue.reserve(tx_context, target.len())?;
        let access = self.accesses.start(SmallVec::new(), &self.counters);
        let work = (operation, buffer.first(target.len()));
        // SAFETY: the queue has room, the result lands in the buffer, and `target` stays writable
        // until completion, as this function requires.
        unsafe {
            queue.push(
                tx_context,
                work,
                Some(buffer),
                Purpose::Fetch { access, target: target.cast() },
            )
        };
        self.ring_rails(tx_contexts);
        Ok(Milestone::Accessed(access).into())
    }

    /// # Safety
    /// `result` stays writable until completion.
    pub unsafe fn atomic(
        &mut self,
        tx_contexts: &mut TxContexts<B>,
        atomic: Atomic,
        target: u64,
        keys: &Rkeys,
        result: *mut u64,
    ) -> Result<Posted, Status> {
        Operation::atomic(atomic, target, 0).ok_or(Status::Unsupported)?;
        let rails = self.rails_for(|device| keys.for_atomics_on(device))?;
        let can =
            |&(index, _): &(usize, u32)| self.rails[index].queue.path().port.device.has_atomics();
        let (rail, key) = rails.into_iter().find(can).ok_or(Status::Unsupported)?;
        let operation = Operation::atomic(atomic, target, key).ok_or(Status::Unsupported)?;
        // SAFETY: `result` stays writable until completion, as this function requires, and a word
        // is shorter than a segment.
        unsafe {
            self.fetch(
                tx_contexts,
                rail,
                operation,
                std::ptr::slice_from_raw_parts_mut(result.cast(), size_of::<u64>()),
            )
        }
    }

    pub fn pump_accesses(&mut self, tx_contexts: &mut TxContexts<B>) {
        let number = self.counters.accesses + self.accesses.running.len() as u64;
        while let (Some(rest), Some(access)) =
            (&mut self.accesses.unposted, self.accesses.running.back_mut())
        {
            let (index, local_key, key) = rest.rails[0];
            let (rail, start, address) =
                (&mut self.rails[index], rest.local.cast::<u8>(), rest.remote);
            let (tx_context, len) =
                (&mut tx_contexts[rail.queue.tx_context], rest.local.len().min(rest.piece));
            if !rail.is_up() || access.outcome.is_err() {
                return self.accesses.abandon(Status::Canceled, &mut self.counters);
            } else if !rail.queue.has_room(tx_context) {
                return;
            }
            let operation = if rest.is_put {
                Operation::Write { address, key }
            } else {
                Operation::Read { address, key }
            };
            let work = (operation, Segment::new(start, len, local_key));
            // SAFETY: the access holds the registration, and the user keeps the memory valid, until
            // the access is complete.
            unsafe { rail.queue.push(tx_context, work, None, Purpose::Part(number)) };
            rail.has_written |= rest.is_put;
            rest.rails.rotate_left(1);
            rest.local =
                std::ptr::slice_from_raw_parts_mut(start.wrapping_add(len), rest.local.len() - len);
            rest.remote = address.wrapping_add(len as u64);
            if rest.local.is_empty() {
                self.accesses.unposted = None;
            } else {
                access.parts += 1;
            }
        }
    }

    /// Registers memory for the peer to read. Longer memory is registered on more rails.
    ///
    /// # Safety
    /// As for [`Endpoint::expose`](crate::Endpoint::expose).
    pub unsafe fn expose(&mut self, memory: *const [u8]) -> Result<Exposure, Status> {
        let mut exposure = Exposure { keys: Rkeys::default(), leases: SmallVec::new() };
        let count = if memory.is_empty() || self.has_failed {
            0
        } else {
            (memory.len() / self.accesses.stripe).max(1)
        };
        for rail in self.rails.iter().filter(|rail| rail.is_up()).take(count) {
            let lease = rail.register(memory, Rights::REMOTE_READ)?;
            exposure.keys.set(&rail.queue.path().port.device, lease.rkey);
            exposure.leases.push(lease);
        }
        if B::IS_DYNAMIC && !self.contact.is(Fact::Exposed) {
            self.contact.note(Fact::Exposed);
        }
        if exposure.keys.is_empty() { Err(Status::Unsupported) } else { Ok(exposure) }
    }
}
