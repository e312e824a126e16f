//! Moving the data of a rendezvous as messages: the receiver sends an RTR, and the sender answers
//! with `DATA` messages.

use ucs::Status;
use uct::{Payload, Reach, Target};
use zerocopy::IntoBytes;

use crate::core::{
    Active, ControlMessage, DataHeader, ExportHeader, Fault, Handled, MessageId, NO_CHANNEL, Op,
    Peer, Protocol, Remote, Rtr, Rts, Stage, State, Table,
};
use crate::proto::transmit::{self, Step};
use crate::proto::{completion, control, refusal};

/// Whether the two sides may read each other's device memory. An export opens a whole allocation, so it
/// goes only to a peer whose CPU may read all of this process anyway.
pub fn shares_gpus(peer: &Peer, state: &State) -> bool {
    let is_trusted = |table: &Table| table.bulk.is_some() && table.messages.reach != Reach::Network;
    peer.table().is_some_and(is_trusted) && state.context.transport.exports_device_memory()
}

/// Whether a request's buffer is one that the two sides' GPUs can copy without the host.
#[inline]
pub fn suits_ipc(peer: &Peer, request: &Active, state: &State) -> bool {
    request.data.as_device().is_some() && shares_gpus(peer, state)
}

/// Sends an RTR for the next `len` bytes of an RTS. The send completes once it has no more.
pub fn send_rtr(peer: &mut Peer, request: Active, rts: Rts, len: usize, state: &mut State) {
    let imports = suits_ipc(peer, &request, state);
    ask(peer, request, rts.id, (len, len == rts.len), imports, state)
}

pub(super) fn ask(
    peer: &mut Peer,
    mut request: Active,
    id: u64,
    (len, is_last): (usize, bool),
    imports: bool,
    state: &mut State,
) {
    let receiver = completion::assign_id(peer, &mut request, state);
    let is_contiguous = request.data.as_contiguous().is_some();
    let rtr = Rtr { receiver, len, is_contiguous, imports, is_last };
    request.remote().stage = Stage::Receiving { arrived: 0, expected: len };
    peer.await_answer(request);
    control::send(peer, ControlMessage::Rtr { id, rtr }, state);
}

pub fn handle_rtr(peer: &mut Peer, id: u64, rtr: Rtr, state: &mut State) -> Handled {
    let Rtr { receiver, len, .. } = rtr;
    let Some(mut request) = peer.take_awaiting(id) else {
        control::send_ats(peer, receiver, Status::Canceled, state);
        return Ok(());
    };
    if !request.remote().has_unread_data() || len == 0 || len > request.data.remaining() {
        peer.await_answer(request);
        return Err(Fault::Malformed);
    }
    start_transfer(peer, request, rtr, state);
    Ok(())
}

/// Queues the data that the peer has asked for.
pub fn start_transfer(peer: &mut Peer, mut request: Active, rtr: Rtr, state: &mut State) {
    let (Rtr { receiver, len, is_contiguous, imports, is_last: last }, start) =
        (rtr, request.data.done());
    let is_cheaper =
        peer.table().is_some_and(|table| table.matched_protocol(len) == Protocol::ZeroCopy);
    let zero_copy = is_cheaper && is_contiguous && request.data.as_contiguous().is_some();
    let exports = imports && last && suits_ipc(peer, &request, state);
    request.remote().stage =
        Stage::Sending { receiver, start, end: start + len, zero_copy, last, exports };
    peer.work.make().transfers.push_back(request);
    if !exports {
        peer.count(if zero_copy { Protocol::ZeroCopy } else { Protocol::Pipeline }, len);
    }
    state.mark_unflushed(peer);
    state.schedule(peer);
}

/// Sends the next message of a transfer.
pub fn send_data(peer: &mut Peer, request: &mut Active, state: &mut State) -> Step {
    let Stage::Sending { receiver, start, end, zero_copy, last, exports } = request.remote().stage
    else {
        return Step::Blocked;
    };
    let left = end - request.data.done();
    if exports {
        if let Some(step) = send_export(peer, request, receiver, state) {
            return step;
        }
        request.remote().stage =
            Stage::Sending { receiver, start, end, zero_copy, last, exports: false };
        peer.count(Protocol::Pipeline, left);
    }
    let header = DataHeader { receiver, offset: request.data.done() - start };
    let posted = if zero_copy {
        transmit::send_zero_copy(peer, request, MessageId::DATA, header.as_bytes(), left)
    } else {
        let len = left.min(peer.fragment());
        peer.send_message(MessageId::DATA, size_of_val(&header) + len, |slot| {
            slot.push(header.as_bytes());
            request.load(slot, len);
        })
    };
    let Some(posted) = posted else { return Step::Blocked };
    if request.outcome.is_error() {
        control::send_ats(peer, receiver, Status::Canceled, state);
    } else if request.data.done() < end {
        return Step::Partial;
    } else if let Remote { op: Op::Put { .. }, endpoint, .. } = *request.remote() {
        // A put ends here once its data has left, so a flush must ask whether that has landed.
        state.count_posted(peer, endpoint);
    }
    if !last && !request.outcome.is_error() {
        request.remote().stage = Stage::RtsSent;
        return Step::Awaits;
    }
    Step::Sent(posted)
}

/// Lets the receiver [copy](super::ipc) the data itself, unless the memory cannot be exported.
#[cold]
fn send_export(
    peer: &mut Peer,
    request: &mut Active,
    receiver: u64,
    state: &mut State,
) -> Option<Step> {
    let export = uct::device::export(request.data.as_device()?.cast());
    let export = export
        .inspect_err(|why| ucs::debug!("device memory moves through the host: {why}"))
        .ok()?;
    let id = completion::assign_id(peer, request, state);
    let header = ExportHeader { receiver, id, revocations: peer.revocations.into() };
    let len = size_of_val(&header) + size_of_val(&export);
    let posted = peer.send_message(MessageId::EXPORT, len, |slot| {
        slot.push(header.as_bytes());
        slot.push(export.as_bytes());
    });
    if posted.is_none() {
        return Some(Step::Blocked);
    }
    request.remote().stage = Stage::Waiting;
    Some(Step::Awaits)
}

/// Where data for a request goes, if the request awaits exactly that.
pub fn place_data(peer: &mut Peer, header: DataHeader, len: usize) -> Option<Target<'_>> {
    let request = peer.awaiting_mut(header.receiver)?;
    let Stage::Receiving { arrived, expected } = request.remote().stage else { return None };
    request
        .target(len)
        .filter(|_| header.offset == arrived && (1..=expected - arrived).contains(&len))
}

/// Counts `len` bytes of data: those in `bytes`, or else those that were placed.
pub fn handle_data(
    peer: &mut Peer,
    DataHeader { receiver: id, offset }: DataHeader,
    len: usize,
    bytes: Option<Payload<'_>>,
    state: &mut State,
) -> Handled {
    let Some(request) = peer.awaiting_mut(id) else { return Ok(()) };
    let Stage::Receiving { arrived, expected } = request.remote().stage else {
        return Err(Fault::Malformed);
    };
    if offset != arrived || len > expected - arrived {
        return Err(Fault::Malformed);
    }
    match bytes {
        Some(bytes) => request.store(bytes),
        None if request.data.as_contiguous().is_some() => request.data.skip(len),
        None => return Err(Fault::Malformed),
    }
    request.remote().stage = Stage::Receiving { arrived: arrived + len, expected };
    if arrived + len == expected
        && let Some(mut request) = peer.take_awaiting(id)
    {
        if matches!(request.remote().op, Op::PutTarget) {
            peer.accesses.executed += 1;
            // The sender of a put's data awaits no answer, so its flush must be told.
            if request.outcome.is_error() {
                refusal::send(peer, NO_CHANNEL, request.outcome, state);
            }
        }
        completion::complete(peer, request, state);
    }
    Ok(())
}
