//! Active messages that arrive. Each is copied out of the transport and queued for its handler,
//! because safe code must never see memory that a peer can write.

use uct::{Flow, Payload};

use super::{control, held};
use crate::core::{Envelope, Fault, Handled, MAX_AM_HEADER, Peer, Reason, State, Stored};

#[inline(always)]
pub fn handle_whole(peer: &mut Peer, mut bytes: Payload<'_>, state: &mut State) -> Handled<Flow> {
    let first = bytes.take_word().ok_or(Fault::Malformed)?;
    let header_len = Some((first >> 16) as usize).filter(|&len| len <= MAX_AM_HEADER);
    let header = header_len.and_then(|len| bytes.take(len)).ok_or(Fault::Malformed)?;
    let mut message = held::hold(peer, bytes.len(), header, state)?;
    message.tag = (first as u16).into();
    message.append(bytes);
    state.upcalls.push_message(message);
    if let Some(lanes) = &peer.lanes {
        lanes.messages.anticipate_reply();
    }
    Ok(Flow::Continue)
}

/// Makes the record of an active message that has begun.
pub fn handle_start(
    peer: &mut Peer,
    envelope: &Envelope,
    id: u16,
    header: Payload<'_>,
    reply: bool,
    state: &mut State,
) -> Handled<Stored> {
    if header.len() > MAX_AM_HEADER {
        return Err(Fault::Malformed);
    }
    let mut message = held::hold_envelope(peer, envelope, header, state)?;
    message.tag = id.into();
    if let Some(rts) = envelope.rts().filter(|rts| rts.reason == Reason::NoCredit) {
        state.bounce_buffers.track(peer.key, rts);
    }
    if reply {
        message.reply =
            control::paired_endpoint(peer, envelope.channel, true, state).unwrap_or_default();
        // The message holds the endpoint for as long as it exists.
        state.endpoints.retain(message.reply);
    }
    Ok(message)
}
