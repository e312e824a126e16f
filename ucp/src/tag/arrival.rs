//! Tagged messages that arrive, and receives that take a message that the worker holds.

use ucs::{Error, Status};
use uct::{Flow, Payload};

use crate::engine::{Core, Peer, Sender, State, Stored};
use crate::protocol::{Assembly, Envelope, Fault, Heard, Note, Reason, charge};
use crate::request::{Active, Stage, Task};

const NO_HEADER: &[u8] = &[];

impl Peer {
    /// A whole message has arrived. The usual case is here, and all others are one call away.
    #[inline(always)]
    pub fn hear_tagged(&mut self, mut bytes: Payload<'_>, state: &mut State) -> Flow {
        let Some(tag) = bytes.take_word() else { return self.condemn(Fault::Malformed, state) };
        if self.allowance.can_spare(bytes.len())
            && let Some(mut request) = state
                .matcher
                .claim_first(tag, |request| request.data.has_room_in_place(bytes.len()))
        {
            self.allowance.spend_spare(bytes.len());
            request.store_whole(bytes);
            state.complete(request);
            return state.matcher.flow_after_match();
        }
        self.hear_any_tagged(tag, bytes, state)
    }

    #[inline(never)]
    fn hear_any_tagged(&mut self, tag: u64, bytes: Payload<'_>, state: &mut State) -> Flow {
        let heard = self.spend(charge(bytes.len()), state).and_then(|()| {
            if let Some(mut request) = state.matcher.claim(tag) {
                request.matched(tag, bytes.len());
                request.store(bytes);
                state.complete(request);
                return Ok(state.matcher.flow_after_match());
            }
            let mut message = self.hold_paid(bytes.len(), NO_HEADER.into(), state)?;
            message.tag = tag;
            message.append(bytes);
            state.matcher.keep(message);
            Ok(Flow::Continue)
        });
        heard.unwrap_or_else(|fault| self.condemn(fault, state))
    }

    /// Any other message has begun. Returns where its payload goes, if that follows.
    pub fn hear_tag_start(
        &mut self,
        envelope: &Envelope,
        (tag, guarded): (u64, bool),
        rest: Payload<'_>,
        state: &mut State,
    ) -> Heard<Option<Assembly>> {
        let offer = envelope.offer();
        if offer.is_none() {
            self.spend(charge(envelope.len), state)?;
        }
        if let Some(status) = self.accesses.last_put_refused.filter(|_| guarded) {
            offer.into_iter().for_each(|offer| self.note(Note::done(offer.id, status), state));
            return Ok(None);
        }
        let Some(mut request) = state.matcher.claim(tag) else {
            let mut message = match offer {
                Some(_) => self.record(envelope, NO_HEADER.into(), state)?,
                None => self.hold_paid(envelope.len, NO_HEADER.into(), state)?,
            };
            message.tag = tag;
            if offer.is_none() && envelope.id != 0 {
                message.sender = Sender::Match(envelope.id);
                state.shortage.note_offer(false);
            }
            return Ok(Some(Assembly::Tagged(message)));
        };
        request.task = Task::Committed;
        request.matched(tag, envelope.len);
        if let Some(offer) = offer {
            state.matcher.note_match();
            state.shortage.note_offer(false);
            request.receive_from(offer.channel);
            self.accept_with_keys(request, offer, rest, state);
            return Ok(None);
        }
        if envelope.id != 0 {
            self.note(Note::done(envelope.id, Status::Ok), state);
            request.remote().stage = Stage::Waiting;
        }
        Ok(Some(Assembly::Receive { request, missing: envelope.len, channel: envelope.channel }))
    }

    /// A message that had no receive when it began is whole. One may have been posted since.
    pub fn match_held(&mut self, mut message: Stored, state: &mut State) {
        if let Some(request) = state.matcher.claim(message.tag) {
            message.arrival = request.arrival;
            return receive(request, message, Some(self), state);
        }
        if matches!(message.sender, Sender::Offer(offer) if offer.reason == Reason::Speed)
            && !self.deposit_if_expected(&mut message.sender, state)
        {
            state.shortage.note_offer(true);
        }
        state.matcher.keep(message);
    }

    pub fn hear_cancel(&mut self, id: u64, tag: u64, state: &mut State) {
        if let Some(message) = state.matcher.take_sent_by(self.key, id, tag) {
            self.refuse_held(&message, Status::Canceled, state);
            state.discard(message);
        }
    }

    /// Tells a sender that waits that its message ends with `status`.
    pub fn refuse_held(&mut self, message: &Stored, status: Status, state: &mut State) {
        self.held -= u32::from(matches!(message.sender, Sender::Offer(_)));
        message.sender.id().into_iter().for_each(|id| self.note(Note::done(id, status), state));
    }
}

impl Core {
    /// Receives a message that the worker holds, or whose offer it holds.
    #[inline(always)]
    pub fn receive_held(&mut self, mut request: Active, message: Stored) {
        if message.is_ready_for(&request.data) {
            (request.tag, request.arrival) = (message.tag, message.arrival);
            request.store_whole(message.bytes().into());
            self.state.complete(request);
            return self.state.discard(message);
        }
        let peer = self.peers.get_mut(message.peer);
        receive(request, message, peer, &mut self.state);
    }

    /// Drops a message that the application will not receive. A sender that waits is told `status`.
    #[inline]
    pub fn drop_held(&mut self, mut message: Stored, status: Status) {
        self.state.deposits.refresh(&mut message);
        match message.sender {
            Sender::Nothing => {}
            Sender::Deposit(key, _) => self.state.drop_deposit(key),
            Sender::Match(_) | Sender::Offer(_) => {
                let peer = self.peers.get_mut(message.peer).into_iter();
                peer.for_each(|peer| peer.refuse_held(&message, status, &mut self.state));
                self.state.shortage.note_offer(false);
            }
        }
        self.state.discard(message);
    }
}

#[inline(never)]
fn receive(mut request: Active, mut message: Stored, peer: Option<&mut Peer>, state: &mut State) {
    state.deposits.refresh(&mut message);
    (request.task, request.arrival) = (Task::Committed, message.arrival);
    request.matched(message.tag, message.len());
    match (message.sender, peer) {
        (Sender::Offer(offer), Some(peer)) if !peer.has_ended(offer.channel, state) => {
            peer.held -= 1;
            state.shortage.note_offer(false);
            request.receive_from(offer.channel);
            peer.accept_with_keys(request, offer, message.bytes().into(), state)
        }
        (Sender::Offer(_), peer) => {
            if let Some(peer) = peer {
                peer.refuse_held(&message, Status::ConnectionReset, state);
            }
            let why = "the message's sender is gone, and its data with it";
            state.fail(request, &Error::new(Status::ConnectionReset, why));
        }
        (Sender::Deposit(key, _), _) => state.claim_deposit(key, request),
        (Sender::Match(id), Some(peer)) => {
            state.shortage.note_offer(false);
            peer.note(Note::done(id, Status::Ok), state);
            request.store(message.bytes().into());
            peer.conclude_after_notes(request, state);
        }
        (Sender::Nothing | Sender::Match(_), _) => {
            request.store(message.bytes().into());
            state.complete(request);
        }
    }
    state.discard(message);
}
