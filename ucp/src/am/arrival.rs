//! Active messages in the engine. Each is copied out of the transport and queued for its handler.

use ucs::{Error, Status};
use uct::{Endpoint, Flow, Payload};

use super::MAX_AM_HEADER;
use crate::engine::{EndpointKey, Engine, Peer, State, Stored};
use crate::protocol::{Delivery, Envelope, Fault, Handled, Reason};
use crate::request::{Active, What};

impl Engine {
    pub fn post_am(
        &mut self,
        request: Active,
        endpoint: EndpointKey,
        (id, reply, delivery): (u16, bool, Delivery),
        header: &[u8],
    ) {
        let state = &mut self.core.state;
        if header.len() > MAX_AM_HEADER {
            let why = format!(
                "cannot send a header of {} bytes: the limit is {MAX_AM_HEADER}",
                header.len()
            );
            return state.fail(request, &Error::new(Status::InvalidParam, why));
        }
        let copy = if header.is_empty() { None } else { state.store.get(0, header.into()) };
        if copy.is_none() && !header.is_empty() {
            return state.finish(request, Status::NoMemory);
        }
        let what = What::Am { id, reply, header_len: header.len() as u16, header: copy };
        self.submit(request, endpoint, what, delivery);
    }
}

impl Peer {
    #[inline(always)]
    pub fn handle_whole_am(&mut self, mut bytes: Payload<'_>, state: &mut State) -> Handled<Flow> {
        let first = bytes.take_word().ok_or(Fault::Malformed)?;
        let header_len = Some((first >> 16) as usize).filter(|&len| len <= MAX_AM_HEADER);
        let header = header_len.and_then(|len| bytes.take(len)).ok_or(Fault::Malformed)?;
        let mut message = self.hold(bytes.len(), header, state)?;
        message.tag = (first as u16).into();
        message.append(bytes);
        state.deliver_am(message);
        if let Some(lanes) = &self.lanes {
            lanes.messages.anticipate_reply();
        }
        Ok(Flow::Continue)
    }

    /// Makes the record of an active message that has begun.
    pub fn handle_am_start(
        &mut self,
        envelope: &Envelope,
        id: u16,
        header: Payload<'_>,
        reply: bool,
        state: &mut State,
    ) -> Handled<Stored> {
        if header.len() > MAX_AM_HEADER {
            return Err(Fault::Malformed);
        }
        let mut message = self.record(envelope, header, state)?;
        message.tag = id.into();
        if let Some(rts) = envelope.rts().filter(|rts| rts.reason == Reason::NoCredit) {
            state.deposits.track(self.key, rts);
        }
        if reply {
            message.reply = self.counterpart(envelope.channel, true, state).unwrap_or_default();
            // The message holds the endpoint for as long as it exists.
            state.endpoints.retain(message.reply);
        }
        Ok(message)
    }
}

impl State {
    #[inline]
    pub fn deliver_am(&mut self, message: Stored) {
        self.upcalls.push_message(message);
    }
}
