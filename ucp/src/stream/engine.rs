//! Streams in the engine.
//!
//! A stream is sent eagerly, piece by piece, for as long as there is credit. Without credit, the
//! rest of a send becomes a rendezvous, which the receiver fetches a piece at a time as it reads.
//!
//! After its last byte, a stream that its writer closed gives `ConnectionReset`. No other end does.

use slotmap::Key;
use ucs::{Error, Status};
use uct::{Flow, Payload};

use crate::engine::internal::{self, Purpose};
use crate::engine::{Core, EndpointKey, Peer, PeerKey, Peers, Sender, State, Stored};
use crate::protocol::{
    Class, ControlMessage, CreditCheck, Envelope, Fault, Handled, MessageId, Protocol, Reason,
    Step, charge,
};
use crate::request::{Active, Data, Queue, Stage, Task};

/// The most bytes of a rendezvous that are fetched at once.
const FETCH_PIECE: usize = 256 << 10;
const NO_HEADER: &[u8] = &[];
const SENDER_IS_GONE: &str = "its sender gave up or is gone";

/// The receiving end of an endpoint's stream. While it holds bytes, no receive waits past the next
/// progress.
#[derive(Default)]
pub(crate) struct Stream {
    /// The bytes that dropped receives have given back, by position. They come before all others.
    returned: Queue<Stored>,
    /// How many bytes receives have been given for the first time, wrapping around.
    position: u32,
    /// Bytes, rendezvous requests and deposits, in order.
    pieces: Queue<Stored>,
    pub receives: Queue<Active>,
    /// A piece that comes before all those in the queue is on its way.
    is_fetching: bool,
    /// The endpoint is among the endpoints that are reported as readable.
    pub is_listed: bool,
    /// Why nothing more will come.
    end: Option<Error>,
}

impl Stream {
    pub fn is_drained(&self) -> bool {
        self.pieces.is_empty() && self.returned.is_empty() && !self.is_fetching
    }

    /// Moves new bytes into a receive, and returns how many it took.
    #[inline]
    fn fill(&mut self, request: &mut Active, bytes: Payload<'_>) -> usize {
        let len = fill(request, bytes, self.position);
        self.position = self.position.wrapping_add(len as u32);
        len
    }
}

/// Whether a receive has what it waits for, once no more bytes are at hand.
#[inline]
fn is_satisfied(request: &Active) -> bool {
    let Task::Streaming { multiple, .. } = request.task else { return true };
    let done = request.data.done();
    request.data.remaining() == 0 || done > 0 && (multiple <= 1 || done.is_multiple_of(multiple))
}

/// Whether a receive that has nothing yet takes `len` bytes in place, and then has what it waits
/// for.
#[inline(always)]
fn is_satisfied_by(request: &Active, len: usize) -> bool {
    let takes_any = matches!(request.task, Task::Streaming { multiple: 1, .. });
    request.data.done() == 0
        && request.data.has_room_in_place(len)
        && (len == request.data.remaining() || takes_any && len > 0)
}

/// Moves the bytes at a position of the stream into a receive, and returns how many it took.
#[inline]
fn fill(request: &mut Active, bytes: Payload<'_>, position: u32) -> usize {
    if request.len == 0 {
        request.arrival = position;
    }
    let len = bytes.len().min(request.data.remaining());
    request.store(bytes);
    (request.len, request.has_stream_bytes) = (request.data.done(), true);
    len
}

impl Peer {
    pub fn send_stream(&mut self, request: &mut Active, state: &mut State) -> Step {
        let (len, channel) = (
            request.data.remaining().min(self.fragment()),
            state.endpoints.channel(request.remote().endpoint),
        );
        if len == 0 {
            return Step::Sent(uct::Posted::Done);
        }
        if let Some(record) =
            state.endpoints.get(request.remote().endpoint).filter(|r| !r.has_reader())
        {
            let error = match record.has_broken_stream {
                true => Error::new(Status::NotConnected, "an earlier send has broken the stream"),
                false => Error::new(
                    Status::ConnectionReset,
                    "the stream's reader has closed its endpoint",
                ),
            };
            (request.outcome, request.cause) = (error.status(), state.record(&error));
            return Step::Sent(uct::Posted::Done);
        }
        match if request.remote().is_denied {
            CreditCheck::Denied
        } else {
            self.check_credit(charge(len), state)
        } {
            CreditCheck::Enough => {}
            CreditCheck::Asked => return Step::Blocked,
            CreditCheck::Denied => {
                return self.send_rts(request, Class::Stream, Reason::NoCredit, state);
            }
        }
        let before = request.data.done();
        let Some(posted) = self.put_message(MessageId::STREAM, size_of::<u64>() + len, |slot| {
            slot.push_word(channel);
            request.load(slot, len);
        }) else {
            return Step::Blocked;
        };
        self.credit.left -= charge(request.data.done() - before);
        self.count(Protocol::Eager, request.data.done() - before);
        request.remote().stage = Stage::Started;
        if request.outcome.is_error() {
            // What follows must not be read as if it came next.
            if let Some(record) =
                state.endpoints.get_mut(request.remote().endpoint).filter(|_| before > 0)
            {
                record.has_broken_stream = true;
                self.send_control(ControlMessage::StreamBroken(channel), state);
            }
        } else if request.data.remaining() > 0 {
            return Step::Partial;
        }
        Step::Sent(posted)
    }

    pub fn handle_broken_stream(&mut self, channel: u64, state: &mut State) {
        if let Some(key) = self.stream_of(channel, state) {
            let why = "the stream was cut short: a send has failed part of the way";
            state.end_stream(key, &Error::new(Status::NotConnected, why));
        }
    }

    /// The endpoint whose stream a channel feeds, unless that was closed.
    #[inline]
    fn stream_of(&mut self, channel: u64, state: &mut State) -> Option<EndpointKey> {
        let is_current =
            |key| state.endpoints.get(key).is_some_and(|record| record.stream.is_some());
        let last = self.work.get().and_then(|work| work.last_stream);
        if let Some((_, key)) = last.filter(|&(last, key)| last == channel && is_current(key)) {
            return Some(key);
        }
        let key = self.counterpart(channel, false, state)?;
        self.work.make().last_stream = Some((channel, key));
        Some(key)
    }

    /// Handles a piece of a stream. The fast path is here: the bytes complete the first receive.
    #[inline(always)]
    pub fn handle_stream(&mut self, mut bytes: Payload<'_>, state: &mut State) -> Handled<Flow> {
        let channel = bytes.take_word().ok_or(Fault::Malformed)?;
        self.spend(charge(bytes.len()), state)?;
        if let Some((last, key)) = self.work.get().and_then(|work| work.last_stream)
            && last == channel
            && let Some(record) = state.endpoints.get_mut(key)
            && let Some(stream) = &mut record.stream
            && stream.is_drained()
            && let Some(mut request) =
                stream.receives.pop_front_if(|request| is_satisfied_by(request, bytes.len()))
        {
            let flow = if stream.receives.is_empty() { Flow::Pause } else { Flow::Continue };
            request.arrival = stream.position;
            stream.position = stream.position.wrapping_add(bytes.len() as u32);
            request.store_whole(bytes);
            state.complete(request);
            return Ok(flow);
        }
        self.handle_any_stream(channel, bytes, state)
    }

    #[inline(never)]
    fn handle_any_stream(
        &mut self,
        channel: u64,
        mut bytes: Payload<'_>,
        state: &mut State,
    ) -> Handled<Flow> {
        let Some(key) = self.stream_of(channel, state) else { return Ok(Flow::Continue) };
        let mut flow = Flow::Continue;
        while !bytes.is_empty()
            && let Some(stream) = state.endpoints.stream(key).filter(|stream| stream.is_drained())
            && let Some(mut request) = stream.receives.pop_front()
        {
            bytes.take(stream.fill(&mut request, bytes));
            if is_satisfied(&request) {
                // As with tags, what follows is better left in the transport until the next
                // receive.
                flow = if stream.receives.is_empty() { Flow::Pause } else { Flow::Continue };
                state.complete(request);
            } else {
                stream.receives.push_front(request);
            }
        }
        if !bytes.is_empty() {
            let mut piece = self.hold_paid(bytes.len(), NO_HEADER.into(), state)?;
            piece.append(bytes);
            state.keep_piece(key, piece);
        }
        Ok(flow)
    }

    pub fn handle_stream_rts(&mut self, envelope: &Envelope, state: &mut State) -> Handled {
        let rts = envelope.rts().filter(|rts| rts.len > 0).ok_or(Fault::Malformed)?;
        let Some(key) = self.stream_of(rts.channel, state) else {
            self.send_control(ControlMessage::ats(rts.id, Status::ConnectionReset), state);
            return Ok(());
        };
        let piece = self.record(envelope, NO_HEADER.into(), state)?;
        state.keep_piece(key, piece);
        state.ready_streams.push(key);
        state.has_work = true;
        Ok(())
    }
}

impl State {
    fn keep_piece(&mut self, key: EndpointKey, piece: Stored) {
        match self.endpoints.stream(key) {
            Some(stream) if stream.end.is_none() => stream.pieces.push_back(piece),
            _ => return self.refuse_piece(piece),
        }
        self.list_readable(key);
    }

    fn refuse_piece(&mut self, piece: Stored) {
        self.unwanted.push_back(piece);
        self.has_work = true;
    }

    /// Takes back the bytes that a dropped receive had at a position, or `None` if they are lost.
    /// Receives get them at the next progress, by when others may have been dropped too.
    pub fn unread(&mut self, key: EndpointKey, bytes: Option<Stored>, position: u32) {
        match (self.endpoints.open_stream(key), bytes) {
            (Some(stream), Some(mut piece)) => {
                let age = |position: u32| stream.position.wrapping_sub(position).wrapping_sub(1);
                piece.arrival = position;
                stream.returned.insert(piece, |other| age(other.arrival) > age(position));
                self.list_readable(key);
            }
            (Some(_), None) => {
                self.break_stream(key, "there was no memory for the bytes of a dropped receive")
            }
            (None, bytes) => {
                if let Some(bytes) = bytes {
                    self.discard(bytes);
                }
                return;
            }
        }
        self.ready_streams.push(key);
        self.has_work = true;
    }

    /// Lets `update` change what the sender of each piece of each stream waits for.
    pub fn update_stream_senders(
        &mut self,
        mut update: impl FnMut(PeerKey, &mut Sender, &mut Self),
    ) {
        let holding = self.endpoints.with_streams().filter(|(_, stream)| !stream.is_fetching);
        for key in holding.map(|(key, _)| key).collect::<Vec<_>>() {
            let Some(stream) = self.endpoints.open_stream(key) else { continue };
            let mut pieces = std::mem::take(&mut stream.pieces);
            pieces.update(|piece| update(piece.peer, &mut piece.sender, self));
            match self.endpoints.open_stream(key) {
                Some(stream) => stream.pieces = pieces,
                None => pieces.for_each(|piece| self.refuse_piece(piece)),
            }
        }
    }

    /// A deposit has settled, so the streams that were waiting for one may go on.
    pub fn resume_waiting_streams(&mut self) {
        while let Some(key) = self.awaiting_deposits.pop() {
            self.ready_streams.push(key);
            if self.endpoints.open_stream(key).is_some() {
                self.list_readable(key);
            }
        }
    }

    fn list_readable(&mut self, key: EndpointKey) {
        if self
            .endpoints
            .stream(key)
            .is_some_and(|stream| !std::mem::replace(&mut stream.is_listed, true))
        {
            self.endpoints.readable.push_back(key);
        }
    }

    /// Nothing more will come on a stream. What it holds can still be read.
    pub fn end_stream(&mut self, key: EndpointKey, why: &Error) {
        if let Some(stream) = self.endpoints.stream(key) {
            stream.end.get_or_insert_with(|| why.clone());
            self.ready_streams.push(key);
            self.has_work = true;
        }
    }

    /// Ends a stream for a failure of the endpoint, which must not look like the writer's close.
    pub fn cut_stream(&mut self, key: EndpointKey, why: &Error) {
        let cut = || Error::new(Status::NotConnected, format!("the stream was cut short: {why}"));
        let why = if why.status() == Status::ConnectionReset { cut() } else { why.clone() };
        self.end_stream(key, &why);
    }

    /// Cancels a stream's receives, and drops what it holds.
    pub fn drop_stream(&mut self, key: EndpointKey) {
        let Some(stream) = self.endpoints.get_mut(key).and_then(|record| record.stream.take())
        else {
            return;
        };
        stream.receives.for_each(|request| self.finish(request, Status::Canceled));
        stream.returned.chain(stream.pieces).for_each(|piece| self.refuse_piece(piece));
        self.has_work = true;
    }

    /// The next new bytes of a stream. If an RTS stands for them, this starts to fetch them and
    /// gives `None`.
    fn next_piece(&mut self, key: EndpointKey, peers: &mut Peers) -> Option<Stored> {
        let stream = self.endpoints.stream(key).filter(|stream| !stream.is_fetching)?;
        let mut next = stream.pieces.pop_front()?;
        let rts = match next.sender {
            Sender::Rts(rts) => rts,
            Sender::Deposit(deposit, _) => {
                let Some((whole, _)) = self.deposits.take_settled(deposit) else {
                    stream.pieces.push_front(next);
                    if !self.awaiting_deposits.contains(&key) {
                        self.awaiting_deposits.push(key);
                    }
                    return None;
                };
                self.discard(next);
                if whole.is_none() {
                    self.break_stream(key, SENDER_IS_GONE);
                }
                return whole;
            }
            _ => return Some(next),
        };
        let len = rts.len.min(FETCH_PIECE);
        let peer = peers.get_mut(next.peer).filter(|peer| !peer.has_ended(rts.channel, self));
        let Some((peer, piece)) =
            peer.and_then(|peer| Some((peer, self.store.get(len, NO_HEADER.into())?)))
        else {
            self.refuse_piece(next);
            self.break_stream(key, SENDER_IS_GONE);
            return None;
        };
        self.shortage.note_taken(&rts);
        let data = Data::contiguous(piece.data(), len);
        // SAFETY: `data` is the payload of `piece`, which the purpose keeps alive.
        let mut request =
            unsafe { internal::request(Purpose::StreamPiece(key, piece), data, Task::Committed) };
        request.receive_from(rts.channel);
        peer.ask_for_data(request, rts.id, len, len == rts.len, self);
        peer.held -= u32::from(len == rts.len);
        let stream = self.endpoints.stream(key)?;
        stream.is_fetching = true;
        if len < rts.len {
            next.sender = Sender::Rts(crate::protocol::Rts { len: rts.len - len, ..rts });
            stream.pieces.push_front(next);
        } else {
            self.discard(next);
        }
        None
    }

    /// Bytes of a stream are lost, so those after them must not be read either.
    fn break_stream(&mut self, key: EndpointKey, why: &str) {
        let Some(stream) = self.endpoints.stream(key) else { return };
        stream.end =
            Some(Error::new(Status::NotConnected, format!("the stream was cut short: {why}")));
        std::mem::take(&mut stream.pieces).for_each(|piece| self.unwanted.push_back(piece));
        self.has_work = true;
    }
}

impl Core {
    /// Where a new receive goes if it only has to wait: on a connected stream that has nothing for
    /// it.
    #[inline(always)]
    pub fn waiting_receives(&mut self, key: EndpointKey) -> Option<&mut Queue<Active>> {
        let record = self.state.endpoints.get_mut(key)?;
        let stream = record.open_peer().and(record.stream.as_mut())?;
        let is_open = stream.end.is_none();
        (is_open && stream.is_drained()).then_some(&mut stream.receives)
    }

    pub fn receive_stream(&mut self, mut request: Active, key: EndpointKey, multiple: usize) {
        let has_stream =
            self.state.endpoints.get(key).is_some_and(|record| record.stream.is_some());
        match (has_stream, self.state.endpoints.check_open(key).err()) {
            (false, Some(error)) => self.state.fail(request, &error),
            _ if request.data.remaining() == 0 => self.state.complete(request),
            _ => {
                (request.task, request.tag) =
                    (Task::Streaming { endpoint: key, multiple }, key.data().as_ffi());
                let Some(stream) = self.state.endpoints.stream(key) else {
                    return self.state.finish(request, Status::NotConnected);
                };
                stream.receives.push_back(request);
                self.feed_stream(key);
                self.watch_stream(key);
            }
        }
    }

    /// Connects an endpoint whose stream is waited on. Only a connection tells of its peer's end.
    fn watch_stream(&mut self, key: EndpointKey) {
        let is_unwatched = self.state.endpoints.get(key).is_some_and(|record| {
            let is_awaited = record.stream.as_ref().is_some_and(|s| !s.receives.is_empty());
            is_awaited && record.peer.is_null()
        });
        if is_unwatched {
            // This fails only for an endpoint that is closing, which ends the receives anyway.
            let _ = self.attach_endpoint(key);
        }
    }

    /// Gives a stream's bytes to its receives, and its end once there are no more.
    pub fn feed_stream(&mut self, key: EndpointKey) {
        let Self { peers, state, .. } = self;
        while let Some(mut request) = state
            .endpoints
            .get_mut(key)
            .and_then(|record| record.stream.as_mut()?.receives.pop_front())
        {
            // Bytes that were given back need not be next to those behind them, so they end a
            // receive.
            while !is_satisfied(&request)
                && let Some(stream) = state.endpoints.open_stream(key)
                && let Some(mut piece) = stream.returned.pop_front()
            {
                let len = fill(&mut request, piece.bytes().into(), piece.arrival);
                piece.consume(len);
                piece.arrival = piece.arrival.wrapping_add(len as u32);
                match piece.bytes() {
                    [] => state.discard(piece),
                    _ => stream.returned.push_front(piece),
                }
            }
            let wants_more = !is_satisfied(&request);
            while wants_more
                && request.data.remaining() > 0
                && let Some(mut piece) = state.next_piece(key, peers)
            {
                let Some(stream) = state.endpoints.open_stream(key) else {
                    state.discard(piece);
                    break;
                };
                piece.consume(stream.fill(&mut request, piece.bytes().into()));
                match piece.bytes() {
                    [] => state.discard(piece),
                    _ => stream.pieces.push_front(piece),
                }
            }
            match state.endpoints.stream(key).filter(|_| !is_satisfied(&request)) {
                None => state.complete(request),
                Some(stream) => match stream.end.clone().filter(|_| stream.is_drained()) {
                    Some(end) => state.fail(request, &end),
                    None => return stream.receives.push_front(request),
                },
            }
        }
    }

    /// Takes the next bytes of a stream as the worker holds them.
    pub fn take_stream_piece(&mut self, key: EndpointKey) -> ucs::Result<Option<Stored>> {
        let Self { peers, state, .. } = self;
        if state.endpoints.get(key).is_none_or(|record| record.stream.is_none()) {
            return state.endpoints.check_open(key).map(|_| None);
        }
        let has_receives =
            state.endpoints.stream(key).is_some_and(|stream| !stream.receives.is_empty());
        let returned = |state: &mut State| state.endpoints.open_stream(key)?.returned.pop_front();
        if !has_receives
            && let Some(mut piece) = returned(state).or_else(|| state.next_piece(key, peers))
        {
            state.uncharge(&mut piece);
            piece.compact();
            return Ok(Some(piece));
        }
        let end = state
            .endpoints
            .stream(key)
            .filter(|stream| stream.is_drained())
            .and_then(|stream| stream.end.clone());
        end.map_or(Ok(None), Err)
    }

    /// The next endpoint whose stream has come to hold data.
    pub fn next_readable(&mut self) -> Option<EndpointKey> {
        while let Some(key) = self.state.endpoints.readable.pop_front() {
            let Some(record) = self.state.endpoints.get_mut(key) else { continue };
            let Some(stream) = &mut record.stream else { continue };
            stream.is_listed = false;
            if !stream.is_drained() && record.handles > 0 {
                return Some(key);
            }
        }
        None
    }

    /// The fetch of a piece has ended, with the piece if it has succeeded.
    pub fn finish_stream_piece(&mut self, key: EndpointKey, piece: Option<Stored>) {
        let Some(stream) = self.state.endpoints.open_stream(key) else {
            if let Some(piece) = piece {
                self.state.discard(piece);
            }
            return;
        };
        stream.is_fetching = false;
        match piece {
            Some(piece) => {
                stream.pieces.push_front(piece);
                self.state.list_readable(key);
            }
            None => self.state.break_stream(key, SENDER_IS_GONE),
        }
        self.feed_stream(key);
    }
}
