//! Driving a peer's [gets by the CPU](CpuGets).

use std::ops::ControlFlow;

use ucs::Status;

use super::data;
use crate::core::{Active, CpuGet, End, Peer, Protocol, Rts, State};
use crate::proto::{completion, control};

/// Queues a get of `rts.len` bytes into a contiguous receive that has room for them.
pub fn start(peer: &mut Peer, request: Active, rts: Rts, wants_help: bool, state: &mut State) {
    peer.work.make().cpu_gets.push(request, rts, wants_help);
    admit(peer, state);
    state.schedule(peer);
}

fn admit(peer: &mut Peer, state: &mut State) {
    while peer.work.has(|work| work.cpu_gets.can_admit()) {
        let serial = peer.next_serial();
        if let Some(help) = peer.work.make().cpu_gets.admit(serial, peer.lanes.as_ref()) {
            control::send(peer, help, state);
        }
    }
}

/// Copies one piece, or finishes a get that has ended. Returns the number of events.
pub fn serve_cpu_gets(peer: &mut Peer, state: &mut State) -> usize {
    let (Some(work), Some(lanes)) = (peer.work.get_mut(), &mut peer.lanes) else { return 0 };
    let CpuGet { mut request, rts, word, is_abandoned, is_disowned, .. } =
        match work.cpu_gets.advance(lanes) {
            ControlFlow::Continue(events) => {
                return events.max(work.cpu_gets.help(&mut work.awaiting, lanes));
            }
            ControlFlow::Break(get) => get,
        };
    if !is_abandoned {
        if let Some(room) = request.data.as_contiguous() {
            ucs::cpu::note_foreign_write(std::ptr::slice_from_raw_parts(room.cast(), rts.len));
        }
        request.data.skip(rts.len);
        peer.count(if word.is_some() { Protocol::Split } else { Protocol::Get }, rts.len);
        control::send_ats(peer, rts.id, Status::Ok, state);
        completion::conclude_after_control(peer, request, state);
    } else if is_disowned {
        control::send_ats(peer, rts.id, Status::Canceled, state);
        completion::conclude(peer, request, state);
    } else {
        data::send_rtr(peer, request, rts.id, rts.len, true, state);
    }
    admit(peer, state);
    1
}

/// Takes the selected gets from their endpoint if their helper is stopped in the middle of a write.
/// They end with `outcome` once that is over, and the endpoint need not wait for it.
pub fn disown_stuck_gets(
    peer: &mut Peer,
    selected: impl Fn(&Active) -> bool,
    outcome: End,
    state: &mut State,
) {
    let (Some(work), Some(lanes)) = (peer.work.get_mut(), &peer.lanes) else { return };
    work.cpu_gets.disown_stuck(lanes, selected, |request| {
        state.endpoints.disown(request.remote());
        (request.outcome, request.cause) = outcome;
    });
}

/// Ends the selected gets, and returns their receives.
pub fn stop_cpu_gets(
    peer: &mut Peer,
    selected: impl Fn(&Active) -> bool,
    state: &mut State,
) -> Vec<Active> {
    let Some(work) = peer.work.get_mut() else { return Vec::new() };
    let stopped = work.cpu_gets.stop(peer.lanes.as_ref(), selected);
    for get in &stopped {
        control::send_ats(peer, get.rts.id, Status::Canceled, state);
    }
    admit(peer, state);
    stopped.into_iter().map(|get| get.request).collect()
}
