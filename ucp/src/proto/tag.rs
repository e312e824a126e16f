//! Tagged messages that arrive, and receives that take a message that the worker holds.

use ucs::{Error, Status};
use uct::{Flow, Payload};

use super::{completion, control, credit, held, rendezvous};
use crate::core::{
    Active, Assembly, Core, Envelope, Fault, Handled, Peer, Reason, SenderWaitsFor, Stage, State,
    Stored, Task, charge,
};

/// Handles an eager message that came in one piece. All but the usual case are one call away.
#[inline(always)]
pub fn handle_whole(peer: &mut Peer, mut bytes: Payload<'_>, state: &mut State) -> Flow {
    let Some(tag) = bytes.take_word() else {
        return control::reject(peer, Fault::Malformed, state);
    };
    if peer.allowance.can_spare(bytes.len())
        && let Some(mut request) = state.matcher.claim_first(tag, bytes.len())
    {
        request.store_whole(bytes);
        peer.allowance.spend_spare(bytes.len());
        state.complete(request);
        return state.matcher.flow_after_match(bytes.len(), peer.credit.left);
    }
    match_whole(peer, tag, bytes, state)
}

#[inline(never)]
fn match_whole(peer: &mut Peer, tag: u64, bytes: Payload<'_>, state: &mut State) -> Flow {
    // No transport delivers so much at once. The limit tells the compiler that no sum overflows.
    if bytes.len() > i32::MAX as usize {
        return control::reject(peer, Fault::Malformed, state);
    }
    let handled = credit::spend(peer, charge(bytes.len()), state).and_then(|()| {
        if let Some(mut request) = state.matcher.claim(tag) {
            request.matched(tag, bytes.len());
            request.store(bytes);
            state.complete(request);
            return Ok(state.matcher.flow_after_match(bytes.len(), peer.credit.left));
        }
        let mut message = held::hold_paid(peer, bytes.len(), [][..].into(), state)?;
        message.tag = tag;
        message.append(bytes);
        state.matcher.keep(message);
        Ok(Flow::Continue)
    });
    handled.unwrap_or_else(|fault| control::reject(peer, fault, state))
}

/// Handles the start of any other tagged message. Returns where its payload goes, if that follows.
pub fn handle_start(
    peer: &mut Peer,
    envelope: &Envelope,
    (tag, depends_on_put): (u64, bool),
    rest: Payload<'_>,
    state: &mut State,
) -> Handled<Option<Assembly>> {
    let rts = envelope.rts();
    if rts.is_none() {
        credit::spend(peer, charge(envelope.len), state)?;
    }
    if let Some(status) = peer.accesses.last_put_refused.filter(|_| depends_on_put) {
        if let Some(rts) = rts {
            control::send_ats(peer, rts.id, status, state);
        }
        return Ok(None);
    }
    let Some(mut request) = state.matcher.claim(tag) else {
        let mut message = match rts {
            Some(_) => held::hold_envelope(peer, envelope, [][..].into(), state)?,
            None => held::hold_paid(peer, envelope.len, [][..].into(), state)?,
        };
        message.tag = tag;
        if rts.is_none() && envelope.id != 0 {
            message.sender = SenderWaitsFor::Match { id: envelope.id, channel: envelope.channel };
            peer.has_held_synchronous = true;
        }
        return Ok(Some(Assembly::Tagged(message)));
    };
    request.task = Task::Committed;
    request.matched(tag, envelope.len);
    if let Some(rts) = rts {
        state.matcher.note_match();
        request.receive_from(rts.channel);
        rendezvous::accept(peer, request, rts, rest, state);
        return Ok(None);
    }
    if envelope.id != 0 {
        control::send_ats(peer, envelope.id, Status::Ok, state);
        request.remote().stage = Stage::Waiting;
    }
    Ok(Some(Assembly::Receive { request, missing: envelope.len, channel: envelope.channel }))
}

/// Matches a complete message that was unexpected when it began. A receive may be posted by now.
pub fn match_held(peer: &mut Peer, mut message: Stored, state: &mut State) {
    if let Some(request) = state.matcher.claim(message.tag) {
        message.arrival = request.arrival;
        return receive(request, message, Some(peer), state);
    }
    if matches!(message.sender, SenderWaitsFor::Rts(rts) if rts.reason == Reason::Buffered)
        && !rendezvous::bounce_if_expected(peer, &mut message.sender, state)
    {
        state.note_held_back();
    }
    state.matcher.keep(message);
}

pub fn handle_cancel(peer: &mut Peer, id: u64, tag: u64, state: &mut State) {
    if let Some(message) = state.matcher.take_sent_by(peer.key, id, tag) {
        held::refuse(peer, &message, Status::Canceled, state);
        state.discard(message);
    }
}

/// Receives an unexpected message: an eager one, or the data of an RTS.
#[inline(always)]
pub fn receive_held(core: &mut Core, mut request: Active, message: Stored) {
    if message.is_ready_for(&request.data) {
        (request.tag, request.arrival) = (message.tag, message.arrival);
        request.store_whole(message.bytes().into());
        core.state.complete(request);
        return core.state.discard(message);
    }
    let peer = core.peers.get_mut(message.peer);
    receive(request, message, peer, &mut core.state);
}

/// Drops a message that the application will not receive. A sender that waits is told `status`.
#[inline]
pub fn drop_held(core: &mut Core, mut message: Stored, status: Status) {
    core.state.bounce_buffers.refresh(&mut message);
    match message.sender {
        SenderWaitsFor::Nothing => {}
        SenderWaitsFor::Bounced(key, _) => rendezvous::drop_bounce(&mut core.state, key),
        SenderWaitsFor::Match { .. } | SenderWaitsFor::Rts(_) => {
            if let Some(peer) = core.peers.get_mut(message.peer) {
                held::refuse(peer, &message, status, &mut core.state);
            }
            if let SenderWaitsFor::Rts(rts) = &message.sender {
                core.state.backpressure.note_taken(rts);
            }
        }
    }
    core.state.discard(message);
}

#[inline(never)]
fn receive(mut request: Active, mut message: Stored, peer: Option<&mut Peer>, state: &mut State) {
    state.bounce_buffers.refresh(&mut message);
    (request.task, request.arrival) = (Task::Committed, message.arrival);
    request.matched(message.tag, message.len());
    match (message.sender, peer) {
        (SenderWaitsFor::Rts(rts), Some(peer)) if !held::has_ended(peer, rts.channel, state) => {
            peer.held -= 1;
            state.backpressure.note_taken(&rts);
            request.receive_from(rts.channel);
            rendezvous::accept(peer, request, rts, message.bytes().into(), state)
        }
        (SenderWaitsFor::Rts(_), peer) => {
            if let Some(peer) = peer {
                held::refuse(peer, &message, Status::ConnectionReset, state);
            }
            let why = "the message's sender is gone, and its data with it";
            state.fail(request, &Error::new(Status::ConnectionReset, why));
        }
        (SenderWaitsFor::Bounced(key, _), _) => rendezvous::claim_bounce(state, key, request),
        (SenderWaitsFor::Match { id, .. }, Some(peer)) => {
            control::send_ats(peer, id, Status::Ok, state);
            request.store(message.bytes().into());
            completion::complete_after_control(peer, request, state);
        }
        (SenderWaitsFor::Nothing | SenderWaitsFor::Match { .. }, _) => {
            request.store(message.bytes().into());
            state.complete(request);
        }
    }
    state.discard(message);
}
