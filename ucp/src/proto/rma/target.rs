//! Carrying out a peer's puts, gets and atomics. Each is checked against a live region first,
//! whatever the peer's key says. Atomics go to the region's executor: this CPU, or an adapter.
//!
//! A write ends at the [gate](uct::WriteGate) before its answer leaves. A process that is stopped once it
//! has answered would otherwise seem to be in the middle of it, and the peer's puts would wait.

use ucs::Status;
use uct::{Access, Atomic, Payload, Slot, Target};
use zerocopy::IntoBytes;

use crate::core::request::internal;
use crate::core::{
    Active, Assembly, ControlMessage, DataHeader, Envelope, Memory, MessageId, Op, Peer, Protocol,
    Purpose, PutHeader, Reason, RegionAddress, RegionRange, Remote, Rtr, Stage, State, Task,
};
use crate::proto::{control, refusal, rendezvous};

/// Where a zero-copy put goes, if its region lives and allows it.
pub fn place_put(state: &mut State, put: PutHeader, len: usize) -> Option<Target<'_>> {
    let range = locate_on_host(state, put.at, len).ok()?;
    Some(state.regions.place(range))
}

/// The range of a zero-copy put, which a transport cannot write on a device.
fn locate_on_host(state: &mut State, at: RegionAddress, len: usize) -> Result<RegionRange, Status> {
    let range = state.locate(at, len, Access::Write)?;
    if range.is_on_device() { Err(Status::Unsupported) } else { Ok(range) }
}

/// A request that reads or writes a range for the peer.
fn hold_access(peer: &mut Peer, range: RegionRange, task: Task, state: &mut State) -> Active {
    control::hold_one(peer, state);
    internal::request(Purpose::Access(peer.key), Memory::Region(range), task)
}

pub fn refuse_put(peer: &mut Peer, channel: u64, status: Status, state: &mut State) {
    peer.accesses.last_put_refused = Some(status);
    refusal::send(peer, channel, status, state);
}

/// Answers a flush that follows `posted` puts and atomics.
pub fn handle_flush(peer: &mut Peer, id: u64, posted: u64, state: &mut State) {
    peer.accesses.executed = posted.min(u64::MAX / 2);
    refusal::forget(peer);
    control::send_ats(peer, id, Status::Ok, state);
}

/// Tells the peer, unasked, how many of its puts and atomics were executed. The peer's flush
/// can then report the right status even if this worker never answers again.
pub fn report_executed(peer: &mut Peer, state: &mut State) {
    if peer.accesses.executed > 0 && peer.lanes.is_some() {
        refusal::forget(peer);
        control::send(peer, ControlMessage::Executed(peer.accesses.executed), state);
    }
}

pub fn handle_whole_put(peer: &mut Peer, put: PutHeader, bytes: Payload<'_>, state: &mut State) {
    peer.accesses.executed += 1;
    if peer.begin_write() {
        let range = state.locate(put.at, bytes.len(), Access::Write);
        if let Err(status) = range.and_then(|mut range| range.write(bytes)) {
            refuse_put(peer, put.channel, status, state);
        }
    }
    peer.end_write();
}

/// Handles the end of a zero-copy put. A revoked region stays revoked, so if the region allows
/// the put now, it has taken every piece.
pub fn handle_placed_put(peer: &mut Peer, put: PutHeader, len: usize, state: &mut State) {
    peer.accesses.executed += 1;
    state.regions.placed();
    if let Err(status) = locate_on_host(state, put.at, len) {
        refuse_put(peer, put.channel, status, state);
    }
}

/// A longer put has begun. Returns where its payload goes, if that follows.
pub fn handle_put_start(
    peer: &mut Peer,
    envelope: &Envelope,
    at: RegionAddress,
    state: &mut State,
) -> Option<Assembly> {
    peer.accesses.last_put_refused = None;
    let Envelope { channel, len, .. } = *envelope;
    if !peer.begin_write() {
        peer.end_write();
        return envelope.rts().is_none().then_some(Assembly::Put {
            range: None,
            missing: len,
            channel,
        });
    }
    let range = state.locate(at, len, Access::Write);
    match (range.map(|range| range.ending_put_at(peer.gate().cloned())), envelope.rts()) {
        (Ok(range), Some(rts)) => {
            let request = hold_access(peer, range, Remote::unowned(Op::PutTarget), state);
            rendezvous::accept(peer, request, rts, [][..].into(), state);
        }
        (Err(status), Some(rts)) => {
            peer.end_write();
            control::send_ats(peer, rts.id, status, state);
        }
        (range, None) => {
            if let Err(status) = range {
                refuse_put(peer, channel, status, state);
                peer.end_write();
            }
            return Some(Assembly::Put { range: range.ok(), missing: len, channel });
        }
    }
    None
}

pub fn handle_get(peer: &mut Peer, at: RegionAddress, rtr: Rtr, state: &mut State) {
    let Rtr { receiver, len, .. } = rtr;
    let range = match state.locate(at, len, Access::Read) {
        Ok(range) if len > 0 => range,
        Ok(_) => return control::send_ats(peer, receiver, Status::InvalidParam, state),
        Err(status) => return control::send_ats(peer, receiver, status, state),
    };
    let Some(table) = peer.table() else { return };
    let is_on_host = !range.is_on_device();
    let is_read = is_on_host && !table.is_eager(len, true) && table.is_read_by_cpu(len);
    let pack = |slot: &mut Slot<'_>| {
        slot.push(DataHeader { receiver, offset: 0 }.as_bytes());
        slot.push_payload(range.bytes());
    };
    if !is_read
        && is_on_host
        && len <= table.fragment
        && peer.send_message(MessageId::DATA, size_of::<DataHeader>() + len, pack).is_some()
    {
        return peer.count(Protocol::Eager, len);
    }
    let mut request = hold_access(peer, range, Remote::unowned(Op::Reply), state);
    if is_read {
        let rts = rendezvous::make_rts(peer, &mut request, Reason::Large, state);
        request.remote().stage = Stage::Waiting;
        peer.await_answer(request);
        control::send(peer, ControlMessage::Readable { id: receiver, rts }, state);
    } else {
        rendezvous::start_transfer(peer, request, rtr, state);
    }
}

pub fn handle_atomic(
    peer: &mut Peer,
    (id, channel): (u64, u64),
    at: RegionAddress,
    atomic: Atomic,
    state: &mut State,
) {
    peer.begin_write();
    let word = state.locate(at, atomic.width as usize, Access::ReadWrite);
    let outcome = word.and_then(|word| word.execute(atomic));
    peer.accesses.executed += u64::from(id == 0);
    if let (0, Err(status)) = (id, outcome) {
        refusal::send(peer, channel, status, state);
    }
    peer.end_write();
    match (id, outcome) {
        (0, _) => {}
        (id, Ok(value)) => {
            control::send(peer, ControlMessage::Ats { id, status: Status::Ok, value }, state)
        }
        (id, Err(status)) => control::send_ats(peer, id, status, state),
    }
}
