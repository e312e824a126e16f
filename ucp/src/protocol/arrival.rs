//! What happens to each message that arrives from a peer.
//!
//! A peer sends one eager message at a time, so there is one assembly for each peer. An unexpected
//! message is matched against receives only once it is whole.

use ucs::Status;
use uct::{Flow, Payload};

use super::{Class, ControlMessage, Envelope, Fault, Handled, MessageId, Reason, charge};
use crate::engine::{Peer, Sender, State, Stored};
use crate::request::{Active, Stage, Task, What};
use crate::rma::Landing;

/// Where the fragments of an eager message go.
pub(crate) enum Assembly {
    /// Into a receive, which awaits `missing` more bytes from the endpoint on `channel`.
    Receive {
        request: Active,
        missing: usize,
        channel: u64,
    },
    Tagged(Stored),
    Am(Stored),
    /// Into a region, or nowhere if the put has failed.
    Put(Option<Landing>, usize),
    /// Nowhere, because the receive has ended with its endpoint. This many bytes are still to come.
    Discard(usize),
}

impl Peer {
    /// Deals with the messages that have no path of their own.
    #[inline]
    pub fn handle(&mut self, kind: u8, mut bytes: Payload<'_>, state: &mut State) -> Handled<Flow> {
        let mut word = || bytes.take_word().ok_or(Fault::Malformed);
        match kind {
            MessageId::PUT => {
                let header = [word()?, word()?, word()?];
                self.handle_whole_put(header, bytes, state);
            }
            MessageId::START => {
                let envelope = Envelope::read(&mut bytes).ok_or(Fault::Malformed)?;
                self.handle_start(envelope, bytes, state)?;
            }
            MessageId::MORE => self.assemble(bytes, state)?,
            MessageId::DATA => {
                let (id, offset) = (word()?, word()? as usize);
                self.handle_data(id, offset, bytes.len(), Some(bytes), state)?;
            }
            MessageId::CONTROL => {
                self.handle_control(ControlMessage::read(bytes).ok_or(Fault::Malformed)?, state)?
            }
            _ => return Err(Fault::Malformed),
        }
        Ok(state.matcher.flow())
    }

    /// Spends the peer's credit on room for an eager message.
    #[inline(always)]
    pub fn hold(&mut self, len: usize, header: Payload<'_>, state: &mut State) -> Handled<Stored> {
        self.spend(charge(len + header.len()), state)?;
        self.hold_paid(len, header, state)
    }

    /// Makes room for an eager message whose credit is spent.
    #[inline(always)]
    pub fn hold_paid(&self, len: usize, header: Payload<'_>, state: &mut State) -> Handled<Stored> {
        let mut message = state.store.get(len, header).ok_or(Fault::NoMemory)?;
        (message.peer, message.is_charged) = (self.key, true);
        state.budget.held += charge(message.size());
        Ok(message)
    }

    /// Makes the record of a message: with room for its payload, or with its RTS and room for the
    /// rkeys that follow it.
    pub fn record(
        &mut self,
        envelope: &Envelope,
        header: Payload<'_>,
        state: &mut State,
    ) -> Handled<Stored> {
        let Some(rts) = envelope.rts() else { return self.hold(envelope.len, header, state) };
        let mut message = state.store.get(self.keys_len(&rts), header).ok_or(Fault::NoMemory)?;
        (message.peer, message.sender) = (self.key, Sender::Rts(rts));
        self.hold_one(state);
        if rts.reason == Reason::NoCredit {
            state.shortage.note_held_back();
        }
        Ok(message)
    }

    fn handle_start(
        &mut self,
        envelope: Envelope,
        mut bytes: Payload<'_>,
        state: &mut State,
    ) -> Handled {
        if self.work.has(|work| work.assembly.is_some()) {
            return Err(Fault::Malformed);
        }
        if envelope.id != 0 && self.window.is_peer_stalled {
            self.window.make().is_peer_stalled = false;
        }
        if envelope.source.is_some()
            && !matches!(envelope.class, Class::Put { .. })
            && !self.admits_rts(envelope.channel, state)
        {
            self.send_control(ControlMessage::ats(envelope.id, Status::ConnectionReset), state);
            return Ok(());
        }
        let assembly = match envelope.class {
            Class::Tag { tag, guarded } => {
                self.handle_tag_start(&envelope, (tag, guarded), bytes, state)?
            }
            Class::Am { id, header_len, reply } => {
                let header = bytes.take(header_len.into()).ok_or(Fault::Malformed)?;
                Some(Assembly::Am(self.handle_am_start(&envelope, id, header, reply, state)?))
            }
            Class::Stream => return self.handle_stream_rts(&envelope, state),
            Class::Put { region, address } => {
                self.handle_put_start(&envelope, region, address, state)
            }
        };
        if assembly.is_none() {
            return Ok(());
        }
        self.work.make().assembly = assembly;
        self.assemble(bytes, state)
    }

    /// Adds a fragment to the assembly, and passes the message on if that was the last.
    fn assemble(&mut self, bytes: Payload<'_>, state: &mut State) -> Handled {
        let count = |missing: &mut usize| {
            missing.checked_sub(bytes.len()).map(|rest| *missing = rest).ok_or(Fault::Malformed)
        };
        let assembly = &mut self.work.get_mut().ok_or(Fault::Malformed)?.assembly;
        let mut refused = None;
        let missing = match assembly.as_mut().ok_or(Fault::Malformed)? {
            Assembly::Receive { request, missing, .. } => {
                count(missing)?;
                request.store(bytes);
                *missing
            }
            Assembly::Tagged(message) | Assembly::Am(message) => {
                count(&mut message.missing())?;
                message.append(bytes);
                message.missing()
            }
            Assembly::Put(landing, missing) => {
                count(missing)?;
                if let Some(Err(status)) = landing.as_mut().map(|landing| landing.write(bytes)) {
                    refused = landing.take().map(|landing| (landing.channel, status));
                }
                *missing
            }
            Assembly::Discard(missing) => {
                count(missing)?;
                *missing
            }
        };
        let whole = assembly.take_if(|_| missing == 0);
        if let Some((channel, status)) = refused {
            self.refuse_put(channel, status, state);
        }
        match whole {
            Some(Assembly::Receive { request, .. }) => {
                state.matcher.note_match();
                match request.task {
                    // The receive has acknowledged a synchronous send.
                    Task::Remote(_) => self.conclude_after_control(request, state),
                    _ => state.complete(request),
                }
            }
            Some(Assembly::Tagged(message)) => self.match_held(message, state),
            Some(Assembly::Am(message)) => state.deliver_am(message),
            Some(Assembly::Put(..)) => self.accesses.executed += 1,
            Some(Assembly::Discard(_)) | None => {}
        }
        Ok(())
    }

    /// Ends the assembly of a message that will never be whole.
    pub fn abandon_assembly(&mut self, status: Status, cause: u32, state: &mut State) {
        match self.work.get_mut().and_then(|work| work.assembly.take()) {
            Some(Assembly::Receive { mut request, .. }) => {
                (request.outcome, request.cause) = (status, cause);
                state.complete(request);
            }
            Some(Assembly::Tagged(message) | Assembly::Am(message)) => {
                self.held -= u32::from(matches!(message.sender, Sender::Rts(_)));
                state.discard(message);
            }
            Some(Assembly::Put(..) | Assembly::Discard(_)) | None => {}
        }
    }

    /// Ends the receive that is being filled from a channel. The rest of its message is dropped.
    pub fn cancel_assembly(
        &mut self,
        from: u64,
        (status, cause): (Status, u32),
        state: &mut State,
    ) {
        if let Some(&Assembly::Receive { missing, channel, .. }) =
            self.work.get().and_then(|work| work.assembly.as_ref())
            && channel == from
        {
            self.abandon_assembly(status, cause, state);
            self.work.make().assembly = Some(Assembly::Discard(missing));
        }
    }

    fn handle_control(&mut self, control: ControlMessage, state: &mut State) -> Handled {
        match control {
            ControlMessage::Ats { id, status, value } => {
                self.handle_ats(id, status, value, state)?
            }
            ControlMessage::Rtr { id, receiver, len, in_place, last } => {
                self.handle_rtr(id, receiver, len, (in_place, last), state)?
            }
            ControlMessage::Help { id, target, len, claim } => {
                self.handle_help(id, target, len, claim, state)
            }
            ControlMessage::Cancel { id, tag } => self.handle_cancel(id, tag, state),
            ControlMessage::Deposit(channel) => self.handle_deposit(channel, state),
            ControlMessage::Matched(id) => self.handle_matched(id),
            ControlMessage::FaultReport(fault) => self.handle_fault_report(fault, state),
            ControlMessage::Accepted(channel) => self.handle_accepted(channel, state),
            ControlMessage::Abort => self.abandon_assembly(Status::Canceled, 0, state),
            ControlMessage::Grant(amount) => self.handle_grant(amount),
            ControlMessage::Need(charge) => self.handle_need(charge, state),
            ControlMessage::Deny => self.handle_denial(),
            ControlMessage::Return(amount) => self.handle_return(amount, state)?,
            ControlMessage::Stalled(limit) => self.handle_stall(limit, state),
            ControlMessage::GrowWindow(count) => self.handle_window_growth(count),
            ControlMessage::ShrinkWindow(count) => self.handle_window_return(count, state)?,
            ControlMessage::Closed { channel, is_aborted } => {
                self.handle_closed(channel, is_aborted, state)
            }
            ControlMessage::StreamBroken(channel) => self.handle_broken_stream(channel, state),
            ControlMessage::Release(control) => self.handle_release(control, state),
            ControlMessage::Get { id, region, address, len, in_place } => {
                self.handle_get(id, region, address, (len, in_place), state)
            }
            ControlMessage::Atomic { id, channel, region, address, atomic } => {
                self.handle_atomic((id, channel), region, address, atomic, state)
            }
            ControlMessage::Flush { id, posted } => self.handle_flush(id, posted, state),
            ControlMessage::Refused { channel, status } => {
                self.handle_refusal(channel, status, state)
            }
            ControlMessage::Executed(count) => self.accesses.confirm(count),
            ControlMessage::Readable { id, rts } => self.handle_readable(id, rts, state)?,
        }
        Ok(())
    }

    /// Records that a receive at the peer has matched the RTS with this id.
    pub fn handle_matched(&mut self, id: u64) {
        if let Some(remote) = self.awaiting_mut(id).map(|request| request.remote())
            && remote.stage.is_unmatched()
        {
            remote.stage = Stage::Waiting;
        }
    }

    /// An unknown id belongs to a request that was given up, so it is not a protocol error.
    fn handle_ats(&mut self, id: u64, status: Status, value: u64, state: &mut State) -> Handled {
        let Some(mut request) = self.take_awaiting(id) else { return Ok(()) };
        let lacks_data =
            matches!(request.remote().stage, Stage::Receiving { .. }) && status == Status::Ok;
        match &request.task {
            Task::Remote(remote) if matches!(remote.what, What::Flush(_)) => {
                self.confirm_flush(request, state);
                return Ok(());
            }
            Task::Remote(remote) if matches!(remote.what, What::Atomic { .. }) => {
                request.finish_atomic(value, status);
            }
            _ if lacks_data => request.outcome = Status::IoError,
            _ if status.is_error() => request.outcome = status,
            _ => {}
        }
        self.conclude(request, state);
        if lacks_data { Err(Fault::Malformed) } else { Ok(()) }
    }
}
