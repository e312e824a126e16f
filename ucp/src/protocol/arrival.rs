//! What happens to each message that arrives from a peer.
//!
//! A peer sends one eager message at a time, so there is one assembly for each peer. An unexpected
//! message is offered to receives only once it is whole.

use ucs::Status;
use uct::{Flow, Payload};

use super::{Class, Envelope, Fault, Heard, Kind, Note, charge};
use crate::engine::{Peer, Sender, State, Stored};
use crate::request::{Active, Stage, Task, What};
use crate::rma::Landing;

/// Where the fragments of an eager message go.
pub(crate) enum Assembly {
    /// Into a receive, which awaits this many more bytes.
    Receive(Active, usize),
    Tagged(Stored),
    Am(Stored),
    /// Into a region, or nowhere if the put has failed.
    Put(Option<Landing>, usize),
}

impl Peer {
    /// Deals with the messages that have no path of their own.
    #[inline]
    pub fn hear(&mut self, kind: u8, mut bytes: Payload<'_>, state: &mut State) -> Heard<Flow> {
        let mut word = || bytes.take_word().ok_or(Fault::Malformed);
        match kind {
            Kind::PUT => {
                let (region, address) = (word()?, word()?);
                self.hear_whole_put(region, address, bytes, state);
            }
            Kind::START => {
                let envelope = Envelope::read(&mut bytes).ok_or(Fault::Malformed)?;
                self.hear_start(envelope, bytes, state)?;
            }
            Kind::MORE => self.assemble(bytes, state)?,
            Kind::DATA => {
                let (id, offset) = (word()?, word()? as usize);
                self.hear_data(id, offset, bytes.len(), Some(bytes), state)?;
            }
            Kind::NOTE => self.hear_note(Note::read(bytes).ok_or(Fault::Malformed)?, state)?,
            _ => return Err(Fault::Malformed),
        }
        Ok(state.matcher.flow())
    }

    /// Spends the peer's credit on room for an eager message.
    #[inline(always)]
    pub fn hold(&mut self, len: usize, header: Payload<'_>, state: &mut State) -> Heard<Stored> {
        self.spend(charge(len + header.len()), state)?;
        self.hold_paid(len, header, state)
    }

    /// Makes room for an eager message whose credit is spent.
    #[inline(always)]
    pub fn hold_paid(&self, len: usize, header: Payload<'_>, state: &mut State) -> Heard<Stored> {
        let mut message = state.store.get(len, header).ok_or(Fault::NoMemory)?;
        (message.peer, message.is_charged) = (self.key, true);
        state.budget.held += charge(message.size());
        Ok(message)
    }

    /// Makes the record of a message: with room for its payload, or with its offer and room
    /// for the keys that follow that.
    pub fn record(
        &mut self,
        envelope: &Envelope,
        header: Payload<'_>,
        state: &mut State,
    ) -> Heard<Stored> {
        let Some(offer) = envelope.offer() else { return self.hold(envelope.len, header, state) };
        let mut message = state.store.get(self.keys_len(&offer), header).ok_or(Fault::NoMemory)?;
        (message.peer, message.sender) = (self.key, Sender::Offer(offer));
        self.hold_one(state);
        Ok(message)
    }

    fn hear_start(
        &mut self,
        envelope: Envelope,
        mut bytes: Payload<'_>,
        state: &mut State,
    ) -> Heard {
        if self.work.has(|work| work.assembly.is_some()) {
            return Err(Fault::Malformed);
        }
        let assembly = match envelope.class {
            Class::Tag { tag, guarded } => {
                self.hear_tag_start(&envelope, (tag, guarded), bytes, state)?
            }
            Class::Am { id, header_len, reply, eager } => {
                let header = bytes.take(header_len.into()).ok_or(Fault::Malformed)?;
                let mut message = self.hear_am_start(&envelope, id, header, reply, state)?;
                message.wants_eager = eager;
                Some(Assembly::Am(message))
            }
            Class::Stream { channel } => return self.hear_stream_offer(&envelope, channel, state),
            Class::Put { region, address } => {
                self.hear_put_start(&envelope, region, address, state)
            }
        };
        if assembly.is_none() {
            return Ok(());
        }
        self.work.make().assembly = assembly;
        self.assemble(bytes, state)
    }

    /// Adds a fragment to the assembly, and passes the message on if that was the last.
    fn assemble(&mut self, bytes: Payload<'_>, state: &mut State) -> Heard {
        let count = |missing: &mut usize| {
            missing.checked_sub(bytes.len()).map(|rest| *missing = rest).ok_or(Fault::Malformed)
        };
        let assembly = &mut self.work.get_mut().ok_or(Fault::Malformed)?.assembly;
        let missing = match assembly.as_mut().ok_or(Fault::Malformed)? {
            Assembly::Receive(request, missing) => {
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
                    *landing = None;
                    self.accesses.refuse_put(status);
                }
                *missing
            }
        };
        match assembly.take_if(|_| missing == 0) {
            Some(Assembly::Receive(request, _)) => {
                state.matcher.note_match();
                match request.task {
                    // It has answered a synchronous send.
                    Task::Remote(_) => self.conclude_after_notes(request, state),
                    _ => state.complete(request),
                }
            }
            Some(Assembly::Tagged(message)) => self.match_held(message, state),
            Some(Assembly::Am(message)) => state.deliver_am(message),
            Some(Assembly::Put(..)) | None => {}
        }
        Ok(())
    }

    /// Ends the assembly of a message that will never be whole.
    pub fn abandon_assembly(&mut self, status: Status, cause: u32, state: &mut State) {
        match self.work.get_mut().and_then(|work| work.assembly.take()) {
            Some(Assembly::Receive(mut request, _)) => {
                (request.outcome, request.cause) = (status, cause);
                state.complete(request);
            }
            Some(Assembly::Tagged(message) | Assembly::Am(message)) => {
                self.held -= u32::from(matches!(message.sender, Sender::Offer(_)));
                state.discard(message);
            }
            Some(Assembly::Put(..)) | None => {}
        }
    }

    fn hear_note(&mut self, note: Note, state: &mut State) -> Heard {
        match note {
            Note::Done { id, status, value } => self.hear_done(id, status, value, state)?,
            Note::Send { id, receiver, len, in_place, last } => {
                self.hear_send(id, receiver, len, (in_place, last), state)?
            }
            Note::Help { id, target, len, claim } => self.hear_help(id, target, len, claim, state),
            Note::Cancel { id, tag } => self.hear_cancel(id, tag, state),
            Note::Deposit { id, tag } => _ = self.hear_deposit(id, tag, state),
            Note::Expel(fault) => self.hear_expulsion(fault, state),
            Note::Accepted(channel) => self.hear_accepted(channel, state),
            Note::Abort => self.abandon_assembly(Status::Canceled, 0, state),
            Note::Grant(amount) => self.hear_grant(amount),
            Note::Need(charge) => self.hear_need(charge, state),
            Note::Deny => self.hear_denial(),
            Note::Return(amount) => self.hear_return(amount, state)?,
            Note::Closed(channel) => self.hear_closed(channel, state),
            Note::Release(note) => self.hear_release(note, state),
            Note::Get { id, region, address, len, in_place } => {
                self.hear_get(id, region, address, (len, in_place), state)
            }
            Note::Atomic { id, region, address, atomic } => {
                self.hear_atomic(id, region, address, atomic, state)
            }
            Note::Flush { id } => {
                let status = std::mem::take(&mut self.accesses.refused).unwrap_or(Status::Ok);
                self.note(Note::done(id, status), state);
            }
            Note::Readable { id, offer } => self.hear_readable(id, offer, state)?,
        }
        Ok(())
    }

    /// An id that names nothing is that of a request that was given up, so it is no fault.
    fn hear_done(&mut self, id: u64, status: Status, value: u64, state: &mut State) -> Heard {
        let Some(mut request) = self.take_awaiting(id) else { return Ok(()) };
        let lacks_data =
            matches!(request.remote().stage, Stage::Receiving { .. }) && status == Status::Ok;
        match &request.task {
            Task::Remote(remote) if matches!(remote.what, What::Flush(_)) => {
                self.confirm_flush(request, status, state);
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
