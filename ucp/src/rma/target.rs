//! Carrying out a peer's puts, gets and atomics. Each is checked against a live region first,
//! whatever the peer's key says. Atomics go to the region's executor: this CPU, or an adapter.

use std::sync::Arc;

use ucs::Status;
use uct::{Access, Atomic, Payload, Target};

use super::{Exposed, Landing};
use crate::engine::internal::{self, Purpose};
use crate::engine::{EndpointKey, Peer, State};
use crate::protocol::{Assembly, ControlMessage, Delivery, Envelope, MessageId, Protocol, Reason};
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

    /// Where a zero-copy put goes, if its region lives and allows it.
    pub fn place_put(&mut self, [_, region, address]: [u64; 3], len: usize) -> Option<Target<'_>> {
        let (exposed, target) = self.locate(region, (address, len), Access::Write).ok()?;
        self.regions.placing = Some(exposed);
        // SAFETY: the range lies in a region that allows writing, which `placing` keeps until the
        // transport has made its next call.
        Some(unsafe { Target::new(std::ptr::slice_from_raw_parts_mut(target, len)) })
    }
}

impl Peer {
    fn hold_access(&mut self, exposed: Arc<Exposed>, state: &mut State) -> Purpose {
        self.hold_one(state);
        Purpose::Access(self.key, exposed)
    }

    /// Tells the peer that an access which gets no answer has failed. Once is enough for each
    /// flush.
    #[cold]
    fn refuse(&mut self, channel: u64, status: Status, state: &mut State) {
        let refused = &mut self.work.make().refused;
        if refused.insert(channel) {
            let count = refused.len();
            self.check_held(count, state);
            self.send_control(ControlMessage::Refused { channel, status }, state);
        }
    }

    pub fn refuse_put(&mut self, channel: u64, status: Status, state: &mut State) {
        self.accesses.last_put_refused = Some(status);
        self.refuse(channel, status, state);
    }

    /// Answers a flush that follows `posted` puts and atomics.
    pub fn handle_flush(&mut self, id: u64, posted: u64, state: &mut State) {
        self.accesses.executed = posted.min(u64::MAX / 2);
        self.forget_refusals();
        self.send_control(ControlMessage::ats(id, Status::Ok), state);
    }

    /// Tells the peer, unasked, how many of its puts and atomics were executed. The peer's flush
    /// can then report the right status even if this worker never answers again.
    pub fn report_executed(&mut self, state: &mut State) {
        if self.accesses.executed > 0 && self.lanes.is_some() {
            self.forget_refusals();
            self.send_control(ControlMessage::Executed(self.accesses.executed), state);
        }
    }

    fn forget_refusals(&mut self) {
        if let Some(work) = self.work.get_mut() {
            work.refused.clear();
        }
    }

    pub fn handle_whole_put(
        &mut self,
        [channel, region, address]: [u64; 3],
        bytes: Payload<'_>,
        state: &mut State,
    ) {
        self.accesses.executed += 1;
        match state.locate(region, (address, bytes.len()), Access::Write) {
            // SAFETY: the range lies in a live region that allows writing, and is never a slice.
            Ok((_alive, target)) => unsafe { ucs::cpu::copy(bytes.as_ptr(), target, bytes.len()) },
            Err(status) => self.refuse_put(channel, status, state),
        }
    }

    /// Handles the end of a zero-copy put. A revoked region stays revoked, so if the region allows
    /// the put now, it has taken every piece.
    pub fn handle_placed_put(
        &mut self,
        [channel, region, address]: [u64; 3],
        len: usize,
        state: &mut State,
    ) {
        self.accesses.executed += 1;
        state.regions.placing = None;
        if let Err(status) = state.locate(region, (address, len), Access::Write) {
            self.refuse_put(channel, status, state);
        }
    }

    /// A longer put has begun. Returns where its payload goes, if that follows.
    pub fn handle_put_start(
        &mut self,
        envelope: &Envelope,
        region: u64,
        address: u64,
        state: &mut State,
    ) -> Option<Assembly> {
        self.accesses.last_put_refused = None;
        match (state.locate(region, (address, envelope.len), Access::Write), envelope.rts()) {
            (Ok((exposed, target)), Some(rts)) => {
                let data = Data::contiguous(target, rts.len);
                let purpose = self.hold_access(exposed, state);
                // SAFETY: the data lies in the region, which `purpose` keeps alive.
                self.accept(
                    unsafe { internal::request(purpose, data, Task::Committed) },
                    rts,
                    state,
                );
            }
            (Err(status), Some(rts)) => {
                self.send_control(ControlMessage::ats(rts.id, status), state)
            }
            (Ok((exposed, _)), None) => {
                let landing = Landing { exposed, address, channel: envelope.channel };
                return Some(Assembly::Put(Some(landing), envelope.len));
            }
            (Err(status), None) => {
                self.refuse_put(envelope.channel, status, state);
                return Some(Assembly::Put(None, envelope.len));
            }
        }
        None
    }

    pub fn handle_get(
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
                return self.send_control(
                    ControlMessage::ats(id, found.err().unwrap_or(Status::InvalidParam)),
                    state,
                );
            }
        };
        let Some(table) = self.lanes.as_ref().map(|lanes| &lanes.table) else { return };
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
            && self.put_message(MessageId::DATA, 2 * size_of::<u64>() + len, pack).is_some()
        {
            return self.count(Protocol::Eager, len);
        }
        let purpose = self.hold_access(exposed, state);
        let task = Task::Remote(Remote::new(EndpointKey::default(), What::Reply, Delivery::Auto));
        // SAFETY: the data lies in the region, which `purpose` keeps alive.
        let mut request =
            unsafe { internal::request(purpose, Data::contiguous(source, len), task) };
        if is_pulled {
            let rts = self.describe(&mut request, Reason::Size, state);
            request.remote().stage = Stage::Waiting;
            self.await_answer(request);
            self.send_control(ControlMessage::Readable { id, rts }, state);
        } else {
            self.start_transfer(request, id, len, (in_place, true), state);
        }
    }

    pub fn handle_atomic(
        &mut self,
        (id, channel): (u64, u64),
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
        self.accesses.executed += u64::from(id == 0);
        match (id, outcome) {
            (0, Ok(_)) => {}
            (0, Err(status)) => self.refuse(channel, status, state),
            (id, Ok(value)) => {
                self.send_control(ControlMessage::Ats { id, status: Status::Ok, value }, state)
            }
            (id, Err(status)) => self.send_control(ControlMessage::ats(id, status), state),
        }
    }
}
