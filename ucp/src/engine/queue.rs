//! Serving one peer: each request at the head of a queue goes to its protocol.
//!
//! Three queues feed the lane. Control messages go first, then the data that the peer has asked
//! for, then new sends in the order of their posting. So a send that waits for credit holds up no
//! answer.

use uct::Posted;

use crate::core::{Active, Op, Peer, Queue, State};
use crate::proto::transmit::Step;
use crate::proto::{
    completion, credit, disconnect, eager, flush, rendezvous, rma, stream, unanswered,
};

/// The messages that one call sends for one queue, so that a long transfer holds up no other.
const MESSAGES_PER_TURN: usize = 256;

/// Queues a new send, and sends as much of it as the lane takes now.
pub fn enqueue(peer: &mut Peer, request: Active, state: &mut State) {
    let was_clear = peer.is_clear();
    if !peer.sends.is_empty() && unanswered::is_access(&request) {
        peer.work.make().watch.has_queued_access = true;
    }
    peer.sends.push_back(request);
    state.mark_unflushed(peer);
    if was_clear {
        run_sends(peer, state);
    } else {
        disconnect::cancel(peer, state);
    }
    peer.refresh();
    unanswered::watch(peer, state);
    if peer.has_work() || peer.lanes.is_none() {
        state.schedule(peer);
    }
}

/// Advances all of this peer's work that can advance, and returns the number of events.
pub fn serve(peer: &mut Peer, state: &mut State) -> usize {
    if std::mem::take(&mut peer.wants_top_up) {
        credit::top_up(peer, state);
    }
    let mut events = peer.send_queued_control();
    if peer.work.has(|work| !work.offloads.is_idle()) {
        events += rma::serve_offloads(peer, state);
    }
    if peer.work.has(|work| !work.transfers.is_empty()) {
        events += run_transfers(peer, state);
    }
    if peer.may_send() {
        events += run_sends(peer, state);
    }
    if peer.work.has(|work| work.has_copies()) {
        events += rendezvous::serve_cpu_gets(peer, state);
    }
    events += completion::complete_tickets(peer, state);
    if peer.work.has(|work| !work.answered.is_empty()) && peer.is_control_sent() {
        let answered = std::mem::take(&mut peer.work.make().answered);
        events += answered.map(|request| completion::complete(peer, request, state)).count();
    }
    disconnect::propose(peer, state);
    peer.refresh();
    unanswered::watch(peer, state);
    events
}

/// A transfer that only the application can pack holds up no other.
fn run_transfers(peer: &mut Peer, state: &mut State) -> usize {
    let transfers = &mut peer.work.make().transfers;
    let waiting = state.is_async().then(|| transfers.extract(|send| state.cannot_pack(send)));
    let events = run(peer, |peer| &mut peer.work.make().transfers, rendezvous::send_data, state);
    waiting.into_iter().flatten().for_each(|send| peer.work.make().transfers.push_back(send));
    events
}

fn run_sends(peer: &mut Peer, state: &mut State) -> usize {
    let step = |peer: &mut Peer, request: &mut Active, state: &mut State| {
        if state.cannot_pack(request) {
            return Step::Blocked;
        } else if request.remote().op.adapter_target().is_some()
            && let Some(step) = rma::offload(peer, request, state)
        {
            return step;
        }
        match request.remote().op {
            Op::Stream => stream::send(peer, request, state),
            Op::StreamEnd => stream::send_end(peer, request, state),
            Op::Get { .. } => match unanswered::get_at_once(peer, request) {
                true => Step::Sent(Posted::Done),
                false => rma::send_access(peer, request, state),
            },
            Op::Atomic { .. } => rma::send_access(peer, request, state),
            Op::Flush(kind) => flush::send(peer, request, kind, state),
            _ => eager::send(peer, request, state),
        }
    };
    run(peer, |peer| &mut peer.sends, step, state)
}

#[inline(always)]
fn run(
    peer: &mut Peer,
    queue: fn(&mut Peer) -> &mut Queue<Active>,
    step: impl Fn(&mut Peer, &mut Active, &mut State) -> Step,
    state: &mut State,
) -> usize {
    let mut events = 0;
    while events < MESSAGES_PER_TURN
        && !peer.has_pending_control()
        && let Some(mut request) = queue(peer).pop_front()
    {
        match step(peer, &mut request, state) {
            Step::Blocked => {
                queue(peer).push_front(request);
                break;
            }
            Step::Partial => queue(peer).push_front(request),
            Step::Sent(posted) => completion::complete_when_sent(peer, request, posted, state),
            Step::Awaits => peer.await_answer(request),
            Step::Offloaded(ticket) => peer.work.make().offloads.push_access(ticket, request),
        }
        events += 1;
    }
    events
}
