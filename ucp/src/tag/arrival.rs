//! Tagged messages that arrive, and receives that take a message that the worker holds.

use ucs::{Error, Status};
use uct::{Flow, Payload};

use crate::engine::{Core, Peer, Sender, State, Stored};
use crate::protocol::{Assembly, ControlMessage, Envelope, Fault, Handled, Reason, charge};
use crate::request::{Active, Stage, Task};

const NO_HEADER: &[u8] = &[];

impl Peer {
    /// Handles an eager message that came in one piece. The usual case is here, and all others are
    /// one call away.
    #[inline(always)]
    pub fn handle_tagged(&mut self, mut bytes: Payload<'_>, state: &mut State) -> Flow {
        let Some(tag) = bytes.take_word() else { return self.reject(Fault::Malformed, state) };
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
        self.handle_any_tagged(tag, bytes, state)
    }

    #[inline(never)]
    fn handle_any_tagged(&mut self, tag: u64, bytes: Payload<'_>, state: &mut State) -> Flow {
        let handled = self.spend(charge(bytes.len()), state).and_then(|()| {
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
        handled.unwrap_or_else(|fault| self.reject(fault, state))
    }

    /// Handles the start of any other tagged message. Returns where its payload goes, if that
    /// follows.
    pub fn handle_tag_start(
        &mut self,
        envelope: &Envelope,
        (tag, guarded): (u64, bool),
        rest: Payload<'_>,
        state: &mut State,
    ) -> Handled<Option<Assembly>> {
        let rts = envelope.rts();
        if rts.is_none() {
            self.spend(charge(envelope.len), state)?;
        }
        if let Some(status) = self.accesses.last_put_refused.filter(|_| guarded) {
            if let Some(rts) = rts {
                self.send_control(ControlMessage::ats(rts.id, status), state);
            }
            return Ok(None);
        }
        let Some(mut request) = state.matcher.claim(tag) else {
            let mut message = match rts {
                Some(_) => self.record(envelope, NO_HEADER.into(), state)?,
                None => self.hold_paid(envelope.len, NO_HEADER.into(), state)?,
            };
            message.tag = tag;
            if rts.is_none() && envelope.id != 0 {
                message.sender = Sender::Match { id: envelope.id, channel: envelope.channel };
                self.has_held_synchronous = true;
            }
            return Ok(Some(Assembly::Tagged(message)));
        };
        request.task = Task::Committed;
        request.matched(tag, envelope.len);
        if let Some(rts) = rts {
            state.matcher.note_match();
            request.receive_from(rts.channel);
            self.accept_with_keys(request, rts, rest, state);
            return Ok(None);
        }
        if envelope.id != 0 {
            self.send_control(ControlMessage::ats(envelope.id, Status::Ok), state);
            request.remote().stage = Stage::Waiting;
        }
        Ok(Some(Assembly::Receive { request, missing: envelope.len, channel: envelope.channel }))
    }

    /// Matches a complete message that was unexpected when it began. A receive may have been posted
    /// since.
    pub fn match_held(&mut self, mut message: Stored, state: &mut State) {
        if let Some(request) = state.matcher.claim(message.tag) {
            message.arrival = request.arrival;
            return receive(request, message, Some(self), state);
        }
        if matches!(message.sender, Sender::Rts(rts) if rts.reason == Reason::Speed)
            && !self.deposit_if_expected(&mut message.sender, state)
        {
            state.shortage.note_held_back();
        }
        state.matcher.keep(message);
    }

    pub fn handle_cancel(&mut self, id: u64, tag: u64, state: &mut State) {
        if let Some(message) = state.matcher.take_sent_by(self.key, id, tag) {
            self.refuse_held(&message, Status::Canceled, state);
            state.discard(message);
        }
    }

    /// Tells a sender that waits that its message ends with `status`.
    pub fn refuse_held(&mut self, message: &Stored, status: Status, state: &mut State) {
        self.held -= u32::from(matches!(message.sender, Sender::Rts(_)));
        if let Some(id) = message.sender.id() {
            self.send_control(ControlMessage::ats(id, status), state);
        }
    }
}

impl Core {
    /// Receives an unexpected message: an eager one, or the data of an RTS.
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
            Sender::Match { .. } | Sender::Rts(_) => {
                if let Some(peer) = self.peers.get_mut(message.peer) {
                    peer.refuse_held(&message, status, &mut self.state);
                }
                if let Sender::Rts(rts) = &message.sender {
                    self.state.shortage.note_taken(rts);
                }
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
        (Sender::Rts(rts), Some(peer)) if !peer.has_ended(rts.channel, state) => {
            peer.held -= 1;
            state.shortage.note_taken(&rts);
            request.receive_from(rts.channel);
            peer.accept_with_keys(request, rts, message.bytes().into(), state)
        }
        (Sender::Rts(_), peer) => {
            if let Some(peer) = peer {
                peer.refuse_held(&message, Status::ConnectionReset, state);
            }
            let why = "the message's sender is gone, and its data with it";
            state.fail(request, &Error::new(Status::ConnectionReset, why));
        }
        (Sender::Deposit(key, _), _) => state.claim_deposit(key, request),
        (Sender::Match { id, .. }, Some(peer)) => {
            peer.send_control(ControlMessage::ats(id, Status::Ok), state);
            request.store(message.bytes().into());
            peer.conclude_after_control(request, state);
        }
        (Sender::Nothing | Sender::Match { .. }, _) => {
            request.store(message.bytes().into());
            state.complete(request);
        }
    }
    state.discard(message);
}
