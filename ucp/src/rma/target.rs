//! Carrying out a peer's puts, gets and atomics. Each is checked against a live region first, whatever
//! the peer's key says. Atomics go to the region's executor: this CPU, or an adapter.

use std::sync::Arc;

use ucs::Status;
use uct::{Access, Atomic, Payload};

use super::{Exposed, Landing};
use crate::engine::internal::{self, Purpose};
use crate::engine::{EndpointKey, Peer, State};
use crate::protocol::{Assembly, Delivery, Envelope, Kind, Note, Protocol};
use crate::request::{Data, Remote, Stage, Task, What};

impl State {
    #[inline]
    fn locate(
        &mut self,
        region: u64,
        range: (u64, usize),
        needed: Access,
    ) -> Result<(Arc<Exposed>, *mut u8), Status> {
        self.regions.locate(&self.context.0.regions, region, range, needed)
    }
}

impl Peer {
    fn hold_access(&mut self, exposed: Arc<Exposed>, state: &mut State) -> Purpose {
        self.hold_one(state);
        Purpose::Access(self.key, exposed)
    }

    pub fn hear_whole_put(
        &mut self,
        region: u64,
        address: u64,
        bytes: Payload<'_>,
        state: &mut State,
    ) {
        match state.locate(region, (address, bytes.len()), Access::Write) {
            // SAFETY: the range lies in a live region that allows writing, and is never a slice.
            Ok((_alive, target)) => unsafe { ucs::cpu::copy(bytes.as_ptr(), target, bytes.len()) },
            Err(status) => self.accesses.refuse_put(status),
        }
    }

    /// A longer put has begun. Returns where its payload goes, if that follows.
    pub fn hear_put_start(
        &mut self,
        envelope: &Envelope,
        region: u64,
        address: u64,
        state: &mut State,
    ) -> Option<Assembly> {
        self.accesses.last_put_refused = None;
        match (state.locate(region, (address, envelope.len), Access::Write), envelope.offer()) {
            (Ok((exposed, target)), Some(offer)) => {
                let data = Data::contiguous(target, offer.len);
                let purpose = self.hold_access(exposed, state);
                // SAFETY: the data lies in the region, which the purpose keeps.
                self.accept(
                    unsafe { internal::request(purpose, data, Task::Committed) },
                    offer,
                    state,
                );
            }
            (Err(status), Some(offer)) => self.note(Note::done(offer.id, status), state),
            (Ok((exposed, _)), None) => {
                return Some(Assembly::Put(Some(Landing { exposed, address }), envelope.len));
            }
            (Err(status), None) => {
                self.accesses.refuse_put(status);
                return Some(Assembly::Put(None, envelope.len));
            }
        }
        None
    }

    pub fn hear_get(
        &mut self,
        id: u64,
        region: u64,
        address: u64,
        (len, in_place): (usize, bool),
        state: &mut State,
    ) {
        let (exposed, source) = match state.locate(region, (address, len), Access::Read) {
            Ok(found) if len > 0 => found,
            found => {
                return self
                    .note(Note::done(id, found.err().unwrap_or(Status::InvalidParam)), state);
            }
        };
        let Some(table) = self.link.as_ref().map(|link| &link.table) else { return };
        let is_pulled = !self.has_adapter()
            && !table.is_eager(len, true)
            && matches!(table.transfer(len), Protocol::Get | Protocol::Split);
        let pack = |slot: &mut uct::Slot<'_>| {
            slot.push_word(id);
            slot.push_word(0);
            // SAFETY: the range lies in a live region that allows reading, and the slot holds it.
            unsafe { slot.push_raw(source, len) }
        };
        if !is_pulled
            && len <= table.fragment
            && self.put_message(Kind::DATA, 2 * size_of::<u64>() + len, pack).is_some()
        {
            return self.count(Protocol::Eager, len);
        }
        let purpose = self.hold_access(exposed, state);
        let task = Task::Remote(Remote::new(EndpointKey::default(), What::Reply, Delivery::Auto));
        // SAFETY: the data lies in the region, which the purpose keeps.
        let mut request =
            unsafe { internal::request(purpose, Data::contiguous(source, len), task) };
        if is_pulled {
            let offer = self.describe(&mut request, state);
            request.remote().stage = Stage::Waiting;
            self.await_answer(request);
            self.note(Note::Readable { id, offer }, state);
        } else {
            self.start_transfer(request, id, len, (in_place, true), state);
        }
    }

    pub fn hear_atomic(
        &mut self,
        id: u64,
        region: u64,
        address: u64,
        atomic: Atomic,
        state: &mut State,
    ) {
        let width = atomic.width as usize;
        let outcome = state.locate(region, (address, width), Access::ReadWrite).and_then(
            |(exposed, word)| {
                if !word.addr().is_multiple_of(width) {
                    return Err(Status::InvalidParam);
                }
                // SAFETY: the word is aligned, and lies in a live region that allows writing.
                unsafe { exposed.region.execute(atomic, word) }.map_err(|error| error.status())
            },
        );
        match (id, outcome) {
            (0, Ok(_)) => {}
            (0, Err(status)) => _ = self.accesses.refused.get_or_insert(status),
            (id, Ok(value)) => self.note(Note::Done { id, status: Status::Ok, value }, state),
            (id, Err(status)) => self.note(Note::done(id, status), state),
        }
    }
}
