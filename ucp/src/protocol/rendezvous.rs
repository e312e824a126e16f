//! Rendezvous: the sender announces a message with an RTS, and the data moves once the receiver has
//! a place for it.
//!
//! ```text
//! sender                          receiver
//!   RTS    ->                       matches it, now or later, and then either
//!                      <- RTR       asks for the data,
//!   data, data, ... ->
//!                      <- ATS       or pulls it (see `pull` and `offload`)
//! ```

use ucs::Status;
use uct::{Endpoint, Payload, Posted, Rkeys, Target};

use super::{Class, ControlMessage, Envelope, Fault, Handled, MessageId, Protocol, Source, Step};
use crate::engine::{Peer, State};
use crate::request::{Active, Stage, What};

/// The most in one zero-copy message. Other messages to the peer wait for as long as one takes.
const ZERO_COPY_PIECE: usize = 1 << 20;

/// Why a message is a rendezvous, which says when its receiver may [take](super::deposit) the data
/// without a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    /// The send is synchronous, so its data is never taken early.
    Synchronous,
    /// The message is large, so its data is taken early only when its sender closes the endpoint.
    Size,
    /// A rendezvous is faster if the receive is posted, but the sender expects not to wait for one.
    Speed,
    /// The message would have been eager if the receiver had had room.
    NoCredit,
}

impl Reason {
    pub const ALL: [Self; 4] = [Self::Synchronous, Self::Size, Self::Speed, Self::NoCredit];

    /// Whether the sender may count on its send completing before a receive is posted.
    pub fn expects_buffering(self) -> bool {
        matches!(self, Self::Speed | Self::NoCredit)
    }
}

/// A rendezvous request (ready to send): a message whose data is still with its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Rts {
    /// The sender's request.
    pub id: u64,
    pub len: usize,
    /// The channel of the sender's endpoint.
    pub channel: u64,
    /// Where the data may be read, or zero.
    pub address: u64,
    /// The address holds only for as long as the sender's count of revocations is this.
    pub revocations: u32,
    pub reason: Reason,
}

impl Peer {
    /// Gives a send a wire id, and makes the RTS for its remaining data.
    pub fn describe(&mut self, request: &mut Active, reason: Reason, state: &mut State) -> Rts {
        let is_readable = self.lanes.as_ref().is_some_and(|lanes| lanes.table.bulk.is_some());
        let memory = request
            .data
            .as_contiguous()
            .filter(|_| is_readable && !matches!(request.remote().what, What::Stream));
        Rts {
            id: self.name(request, state),
            len: request.data.remaining(),
            address: memory.map_or(0, |memory| memory.cast::<u8>().expose_provenance() as u64),
            revocations: self.revocations,
            channel: state.endpoints.channel(request.remote().endpoint),
            reason,
        }
    }

    pub fn send_rts(
        &mut self,
        request: &mut Active,
        class: Class,
        reason: Reason,
        state: &mut State,
    ) -> Step {
        request.remote().expects_buffering = reason.expects_buffering();
        let may_go = match class {
            Class::Put { .. } => self.may_access(),
            _ => self.may_send_rts(state),
        };
        if !may_go {
            return Step::Blocked;
        }
        let Rts { id, len, channel, address, revocations, .. } =
            self.describe(request, reason, state);
        let keys = self.has_adapter().then(|| self.expose(request).map(Rkeys::to_bytes));
        let (address, keys) = match &keys {
            None => (address, &[][..]),
            // An address is of no use to an adapter without rkeys.
            Some(None) => (0, &[][..]),
            Some(Some(keys)) => (address, &keys[..]),
        };
        let source = Some(Source { address, revocations, reason });
        let envelope = Envelope { class, channel, len, id, source };
        if self.put_envelope(request, envelope, (keys, 0), state).is_none() {
            return Step::Blocked;
        }
        request.remote().stage = Stage::RtsSent;
        Step::Awaits
    }

    /// Starts to move the data of an RTS into a receive, as much as that has room for.
    pub fn accept(&mut self, mut request: Active, rts: Rts, state: &mut State) {
        let len = rts.len.min(request.data.remaining());
        request.remote().stage = Stage::Waiting;
        let can_pull =
            rts.address != 0 && !self.has_adapter() && request.data.as_contiguous().is_some();
        match self.lanes.as_ref().map(|lanes| lanes.table.transfer(len)) {
            _ if len == 0 => {
                self.send_control(ControlMessage::ats(rts.id, Status::Ok), state);
                self.conclude_after_control(request, state);
            }
            Some(protocol @ (Protocol::Get | Protocol::Split)) if can_pull => {
                self.start_pull(request, Rts { len, ..rts }, protocol == Protocol::Split, state);
            }
            _ => self.ask_for_data(request, rts.id, len, true, state),
        }
    }

    /// Sends an RTR for the next `len` bytes of a rendezvous. After the `last` of them, the send is
    /// complete.
    pub fn ask_for_data(
        &mut self,
        mut request: Active,
        id: u64,
        len: usize,
        last: bool,
        state: &mut State,
    ) {
        let (receiver, in_place) =
            (self.name(&mut request, state), request.data.as_contiguous().is_some());
        request.remote().stage = Stage::Receiving { arrived: 0, expected: len };
        self.await_answer(request);
        self.send_control(ControlMessage::Rtr { id, receiver, len, in_place, last }, state);
    }

    pub fn handle_rtr(
        &mut self,
        id: u64,
        receiver: u64,
        len: usize,
        (in_place, last): (bool, bool),
        state: &mut State,
    ) -> Handled {
        let Some(mut request) = self.take_awaiting(id) else {
            self.send_control(ControlMessage::ats(receiver, Status::Canceled), state);
            return Ok(());
        };
        let remote = request.remote();
        let is_rts = remote.stage.awaits_receiver()
            && matches!(
                remote.what,
                What::Tag(_) | What::Am { .. } | What::Stream | What::Put { .. } | What::Reply
            );
        if !is_rts || len == 0 || len > request.data.remaining() {
            self.await_answer(request);
            return Err(Fault::Malformed);
        }
        // A put ends here once its data has left, so a flush must ask whether that has landed.
        self.accesses.posted += u64::from(matches!(request.remote().what, What::Put { .. }));
        self.start_transfer(request, receiver, len, (in_place, last), state);
        Ok(())
    }

    /// Queues the next `len` bytes of a request as data for the peer's request `receiver`.
    pub fn start_transfer(
        &mut self,
        mut request: Active,
        receiver: u64,
        len: usize,
        (in_place, last): (bool, bool),
        state: &mut State,
    ) {
        let is_cheaper = self
            .lanes
            .as_ref()
            .is_some_and(|lanes| lanes.table.transfer(len) == Protocol::ZeroCopy);
        let (start, zero_copy) =
            (request.data.done(), is_cheaper && in_place && request.data.as_contiguous().is_some());
        request.remote().stage =
            Stage::Sending { receiver, start, end: start + len, zero_copy, last };
        self.work.make().transfers.push_back(request);
        self.count(if zero_copy { Protocol::ZeroCopy } else { Protocol::Pipeline }, len);
        self.mark_unflushed(state);
        state.schedule(self);
    }

    /// Sends the next message of a transfer.
    pub fn send_data(&mut self, request: &mut Active, state: &mut State) -> Step {
        let Stage::Sending { receiver, start, end, zero_copy, last } = request.remote().stage
        else {
            return Step::Blocked;
        };
        let (left, header) =
            (end - request.data.done(), [receiver, (request.data.done() - start) as u64]);
        let posted = if zero_copy {
            self.put_in_place(request, MessageId::DATA, header, left)
        } else {
            let len = left.min(self.fragment());
            self.put_message(MessageId::DATA, size_of_val(&header) + len, |slot| {
                header.into_iter().for_each(|word| slot.push_word(word));
                request.load(slot, len);
            })
        };
        let Some(posted) = posted else { return Step::Blocked };
        if request.outcome.is_error() {
            self.send_control(ControlMessage::ats(receiver, Status::Canceled), state);
        } else if request.data.done() < end {
            return Step::Partial;
        } else if !last {
            request.remote().stage = Stage::RtsSent;
            return Step::Awaits;
        }
        Step::Sent(posted)
    }

    /// Sends the next piece of the `left` bytes of a contiguous buffer without a copy.
    pub fn put_in_place<const WORDS: usize>(
        &mut self,
        request: &mut Active,
        kind: u8,
        header: [u64; WORDS],
        left: usize,
    ) -> Option<Posted> {
        let lanes = self.lanes.as_mut()?;
        let len = left.min(ZERO_COPY_PIECE).min(lanes.table.messages.max_zero_copy);
        let payload =
            std::ptr::slice_from_raw_parts(request.data.as_contiguous()?.cast::<u8>(), len);
        let header = header.map(u64::to_le_bytes);
        // SAFETY: the request completes only with the ticket of its last piece, after the lane was
        // detached from it, or after the connection has ended.
        let posted =
            unsafe { lanes.messages.send_zero_copy(kind, header.as_flattened(), payload) }.ok()?;
        request.data.skip(len);
        Some(posted)
    }

    /// Where data for a request goes, if the request awaits exactly that.
    pub fn place_data(&mut self, id: u64, offset: usize, len: usize) -> Option<Target<'_>> {
        let request = self.awaiting_mut(id)?;
        let Stage::Receiving { arrived, expected } = request.remote().stage else { return None };
        let memory = request.data.as_contiguous().filter(|memory| len <= memory.len())?;
        // SAFETY: whoever posted the receive keeps its memory writable while it is active.
        (offset == arrived && (1..=expected - arrived).contains(&len))
            .then(|| unsafe { Target::new(std::ptr::slice_from_raw_parts_mut(memory.cast(), len)) })
    }

    /// Counts `len` bytes of data: those in `bytes`, or else those that were placed.
    pub fn handle_data(
        &mut self,
        id: u64,
        offset: usize,
        len: usize,
        bytes: Option<Payload<'_>>,
        state: &mut State,
    ) -> Handled {
        let Some(request) = self.awaiting_mut(id) else { return Ok(()) };
        let Stage::Receiving { arrived, expected } = request.remote().stage else {
            return Err(Fault::Malformed);
        };
        if offset != arrived || len > expected - arrived {
            return Err(Fault::Malformed);
        }
        match bytes {
            Some(bytes) => request.store(bytes),
            None if request.data.as_contiguous().is_some() => request.data.skip(len),
            None => return Err(Fault::Malformed),
        }
        request.remote().stage = Stage::Receiving { arrived: arrived + len, expected };
        if arrived + len == expected
            && let Some(request) = self.take_awaiting(id)
        {
            self.conclude(request, state);
        }
        Ok(())
    }
}
