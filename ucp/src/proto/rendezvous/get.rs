//! Accepting a matched RTS, and reading its data from the sender's buffer: by the
//! [CPU](crate::core::CpuGets) if a lane reaches any memory, or else by an RDMA adapter.
//!
//! A sender that gives a buffer up before its receiver is done, as in a forced close, first raises
//! its count of revocations. The receiver checks that count after it has read. If a get fails or
//! was revoked, the receiver sends an RTR instead, and the sender sends the data or says it is
//! gone.

use std::ops::ControlFlow;

use ucs::Status;
use uct::{Payload, Rkeys};

use super::data;
use crate::core::request::internal;
use crate::core::{Active, Copier, End, Filter, Op, Peer, Protocol, Rts, Scheme, Stage, State};
use crate::proto::{completion, control, transmit};

/// Starts to move the data of an RTS into a receive, as much as that has room for. `rest` is what
/// followed the RTS, which is the rkeys if it has any.
pub fn accept(peer: &mut Peer, mut recv: Active, rts: Rts, rest: Payload<'_>, state: &mut State) {
    let (len, mut bytes) = (rts.len.min(recv.data.remaining()), [0; Rkeys::LEN]);
    let rts = Rts { len, ..rts };
    let is_on_gpu = || recv.data.as_device().is_some() && peer.has_adapter();
    let is_readable = rts.address != 0 && (recv.data.as_contiguous().is_some() || is_on_gpu());
    recv.remote().stage = Stage::Waiting;
    match peer.table().map(|table| table.matched_protocol(len)) {
        _ if len == 0 => return acknowledge(peer, recv, rts.id, state),
        Some(protocol @ (Protocol::Get | Protocol::Split))
            if is_readable && !peer.has_adapter() =>
        {
            let (copier, may_use_ring) = choose_copier(peer, &recv.remote().op, protocol, state);
            peer.work.make().cpu_gets.push(recv, rts, copier, may_use_ring);
            admit(peer, state);
        }
        Some(Protocol::Get)
            if is_readable
                && rest.copy_to(&mut bytes) == Rkeys::LEN
                && !transmit::would_copy(peer, &recv, len, Protocol::Pipeline, false) =>
        {
            peer.work.make().offloads.push_read(recv, rts, Rkeys::from_bytes(bytes));
            start_reads(peer, state);
        }
        _ => return data::send_rtr(peer, recv, rts, len, state),
    }
    state.schedule(peer);
}

/// Who copies the data of a CPU get, and whether the ring may carry it instead.
///
/// Dividing a copy gains nothing while each side has an access of its own to copy. Its initiator then
/// copies alone, which keeps the lines in the cache of the side that uses them.
fn choose_copier(peer: &mut Peer, op: &Op, protocol: Protocol, state: &State) -> (Copier, bool) {
    let usual = if protocol == Protocol::Split { Copier::Both } else { Copier::Receiver };
    if state.context.settings.scheme != Scheme::Auto || !peer.is_remote() {
        return (usual, false);
    }
    let (overlaps, initiator) = match op {
        Op::PutTarget => (peer.accesses.in_flight() > 0, Copier::Sender),
        Op::Get { .. } => (peer.held > 0, Copier::Receiver),
        _ => return (usual, true),
    };
    (if peer.work.make().cpu_gets.is_two_way(overlaps) { initiator } else { usual }, true)
}

/// Ends a get. `by` is the protocol that read the data; with `None`, an RTR is sent instead.
fn finish(peer: &mut Peer, mut request: Active, rts: Rts, by: Option<Protocol>, state: &mut State) {
    let Some(protocol) = by else {
        return data::send_rtr(peer, request, rts, rts.len, state);
    };
    request.data.skip(rts.len);
    peer.count(protocol, rts.len);
    acknowledge(peer, request, rts.id, state);
}

pub(super) fn acknowledge(peer: &mut Peer, mut request: Active, id: u64, state: &mut State) {
    internal::end_put(&mut request);
    control::send_ats(peer, id, Status::Ok, state);
    completion::complete_after_control(peer, request, state);
}

fn admit(peer: &mut Peer, state: &mut State) {
    while peer.work.has(|work| work.cpu_gets.can_admit()) {
        let serial = peer.next_serial();
        if let Some(help) =
            peer.work.make().cpu_gets.admit(serial, peer.lanes.as_ref(), &*state.clock)
        {
            control::send(peer, help, state);
        }
    }
}

/// Copies one piece, or finishes a get that has ended. Returns the number of events.
pub fn serve_cpu_gets(peer: &mut Peer, state: &mut State) -> usize {
    let (Some(work), Some(lanes)) = (peer.work.get_mut(), &mut peer.lanes) else { return 0 };
    // The peer waits for a push, and not for a write.
    let pushed = work.helps.push(&mut work.awaiting, lanes);
    if pushed > 0 {
        work.cpu_gets.note_busy();
    }
    let get = match work.cpu_gets.advance(lanes, &*state.clock) {
        ControlFlow::Continue(events) => {
            let written = work.helps.write(&mut work.awaiting, lanes);
            if written > 0 {
                work.cpu_gets.note_busy();
            }
            return pushed + events.max(written);
        }
        ControlFlow::Break(get) => get,
    };
    if get.is_disowned {
        control::send_ats(peer, get.rts.id, Status::Canceled, state);
        completion::complete(peer, get.request, state);
    } else {
        let protocol = get.protocol();
        finish(peer, get.request, get.rts, protocol, state);
    }
    admit(peer, state);
    1
}

/// Takes the selected gets from their endpoint if their helper is stopped in the middle of a write.
/// They end with `outcome` once that is over, and the endpoint need not wait for it.
pub fn disown_stuck_gets(peer: &mut Peer, selected: Filter, outcome: End, state: &mut State) {
    let (Some(work), Some(lanes)) = (peer.work.get_mut(), &peer.lanes) else { return };
    work.cpu_gets.disown_stuck(lanes, selected, &*state.clock, |request| {
        state.endpoints.disown(request.remote());
        request.set_end(outcome);
    });
}

/// Ends the selected gets, and returns their receives.
pub fn stop_cpu_gets(peer: &mut Peer, selected: Filter, state: &mut State) -> Vec<Active> {
    let Some(work) = peer.work.get_mut() else { return Vec::new() };
    let stopped = work.cpu_gets.stop(peer.lanes.as_mut(), selected, &*state.clock);
    let stopped = stopped.into_iter().map(|get| (get.request, Some(get.rts)));
    let requests = tell_senders(peer, stopped, state);
    admit(peer, state);
    requests
}

/// Takes the selected requests from the adapter, once that is done with their buffers.
pub fn stop_offloads(peer: &mut Peer, selected: Filter, state: &mut State) -> Vec<Active> {
    let stopped = peer.offloading().map(|(offloads, lane)| offloads.stop(lane, selected));
    tell_senders(peer, stopped.into_iter().flatten(), state)
}

/// Cancels the sends whose reads were stopped, and returns the requests.
fn tell_senders(
    peer: &mut Peer,
    stopped: impl Iterator<Item = (Active, Option<Rts>)>,
    state: &mut State,
) -> Vec<Active> {
    let (requests, reads): (_, Vec<_>) = stopped.unzip();
    reads.iter().flatten().for_each(|rts| control::send_ats(peer, rts.id, Status::Canceled, state));
    requests
}

/// Gives the adapter the reads that wait, for as long as the lane has room. Returns how many.
pub fn start_reads(peer: &mut Peer, state: &mut State) -> usize {
    let mut events = 0;
    while let Some(read) = peer.offloading().and_then(|(offloads, lane)| offloads.start_read(lane))
    {
        if let Some((request, Some(rts), outcome)) = read {
            finish_read(peer, request, rts, outcome.is_ok(), state);
        }
        events += 1;
    }
    events
}

/// Ends an adapter's read, which counts only if the sender has not revoked its buffer meanwhile.
pub fn finish_read(peer: &mut Peer, request: Active, rts: Rts, is_whole: bool, state: &mut State) {
    let revocations = peer.lanes.as_ref().and_then(|lanes| lanes.messages.revocations());
    let is_valid = is_whole && revocations == Some(rts.revocations.into());
    finish(peer, request, rts, is_valid.then_some(Protocol::Get), state);
}
