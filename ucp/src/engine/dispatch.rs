//! Passing each message that has no path of its own to its protocol.

use ucs::Status;
use uct::{Flow, Payload};

use super::abort;
use crate::core::{
    ControlMessage, DataHeader, Envelope, Fault, Handled, MessageId, Op, Peer, PutHeader, Remote,
    Stage, State,
};
use crate::proto::{
    assembly, completion, connect, control, credit, disconnect, flush, rendezvous, rma, stream, tag,
};

/// Deals with the messages that have no path of their own.
#[inline]
pub fn handle(
    peer: &mut Peer,
    message_id: u8,
    mut rest: Payload<'_>,
    state: &mut State,
) -> Handled<Flow> {
    state.note_need();
    match message_id {
        MessageId::PUT => {
            let header = PutHeader::read(&mut rest).ok_or(Fault::Malformed)?;
            rma::handle_whole_put(peer, header, rest, state);
        }
        MessageId::START => {
            let envelope = Envelope::read(&mut rest).ok_or(Fault::Malformed)?;
            assembly::handle_start(peer, envelope, rest, state)?;
        }
        MessageId::MORE => assembly::assemble(peer, rest, state)?,
        MessageId::DATA => {
            let header = DataHeader::read(&mut rest).ok_or(Fault::Malformed)?;
            rendezvous::handle_data(peer, header, rest.len(), Some(rest), state)?;
        }
        MessageId::PUSH => {
            let header = DataHeader::read(&mut rest).ok_or(Fault::Malformed)?;
            if let Some(work) = peer.work.get_mut() {
                work.cpu_gets.store_pushed(header, rest);
            }
        }
        MessageId::EXPORT => rendezvous::handle_export(peer, rest, state)?,
        MessageId::CONTROL => {
            handle_control(peer, ControlMessage::read(rest).ok_or(Fault::Malformed)?, state)?
        }
        _ => return Err(Fault::Malformed),
    }
    Ok(state.matcher.flow())
}

fn handle_control(peer: &mut Peer, control: ControlMessage, state: &mut State) -> Handled {
    match control {
        ControlMessage::Ats { id, status, value } => handle_ats(peer, id, status, value, state)?,
        ControlMessage::Rtr { id, rtr } => rendezvous::handle_rtr(peer, id, rtr, state)?,
        ControlMessage::Help { id, target, len, claim } => {
            rendezvous::handle_matched(peer, id);
            peer.work.make().helps.add(id, target, len, claim);
            state.schedule(peer);
        }
        ControlMessage::Cancel { id, tag } => tag::handle_cancel(peer, id, tag, state),
        ControlMessage::FetchAll(channel) => rendezvous::handle_fetch_all(peer, channel, state),
        ControlMessage::Matched(id) => rendezvous::handle_matched(peer, id),
        ControlMessage::FaultReport(fault) => control::handle_fault_report(peer, fault, state),
        ControlMessage::Accepted(channel) => connect::handle_accepted(peer, channel, state),
        ControlMessage::Abort => assembly::abandon(peer, (Status::Canceled, 0), state),
        ControlMessage::Grant(amount) => peer.credit.grant(amount),
        ControlMessage::Need(charge) => credit::handle_need(peer, charge, state),
        ControlMessage::Deny => credit::handle_denial(peer),
        ControlMessage::Return(amount) => credit::handle_return(peer, amount, state)?,
        ControlMessage::Stalled(limit) => credit::handle_stall(peer, limit, state),
        ControlMessage::GrowWindow(count) => peer.window.grow(count),
        ControlMessage::ShrinkWindow(count) => credit::handle_window_return(peer, count, state)?,
        ControlMessage::Closed { channel, is_aborted } => {
            abort::handle_closed(peer, channel, is_aborted, state)
        }
        ControlMessage::StreamEnd { channel, is_broken } => {
            stream::handle_end(peer, channel, is_broken, state)
        }
        ControlMessage::Disconnect(control) => disconnect::handle(peer, control, state),
        ControlMessage::Get { at, rtr } => rma::handle_get(peer, at, rtr, state),
        ControlMessage::Atomic { id, channel, at, atomic } => {
            rma::handle_atomic(peer, (id, channel), at, atomic, state)
        }
        ControlMessage::Flush { id, posted } => rma::handle_flush(peer, id, posted, state),
        ControlMessage::Refused { channel, status } => {
            rma::handle_refusal(peer, channel, status, state)
        }
        ControlMessage::Executed(count) => peer.accesses.confirm(count),
        ControlMessage::Readable { id, rts } => rma::handle_readable(peer, id, rts, state)?,
    }
    Ok(())
}

/// Completes the request that an ATS names. An unknown id belongs to a request that was given up,
/// so it is not a protocol error.
fn handle_ats(peer: &mut Peer, id: u64, status: Status, value: u64, state: &mut State) -> Handled {
    let Some(mut request) = peer.take_awaiting(id) else { return Ok(()) };
    let Remote { op, stage, .. } = request.remote();
    let lacks_data = matches!(stage, Stage::Receiving { .. }) && status == Status::Ok;
    match op {
        Op::Flush(_) => {
            flush::confirm(peer, request, state);
            return Ok(());
        }
        Op::Atomic { .. } => request.finish_atomic(value, status),
        _ if lacks_data => request.outcome = Status::IoError,
        _ if status.is_error() => request.outcome = status,
        _ => {}
    }
    completion::complete(peer, request, state);
    if lacks_data { Err(Fault::Malformed) } else { Ok(()) }
}
