//! Streams in the engine.
//!
//! A stream is sent eagerly, piece by piece, for as long as there is credit. Without credit, the
//! rest of a send becomes an offer, which the receiver fetches a piece at a time as it reads.

use ucs::{Error, Status};
use uct::{Flow, Payload};

use crate::engine::internal::{self, Purpose};
use crate::engine::{Core, EndpointKey, Peer, Peers, Sender, State, Stored};
use crate::protocol::{Class, Envelope, Fault, Funds, Heard, Kind, Note, Protocol, Step, charge};
use crate::request::{Active, Data, Queue, Stage, Task};

/// The most of an offer that is fetched at once.
const FETCH_PIECE: usize = 256 << 10;
const NO_HEADER: &[u8] = &[];

/// The receiving end of an endpoint's stream. While it holds bytes, no receive waits.
#[derive(Default)]
pub(crate) struct Stream {
    /// Bytes and offers, in order.
    pieces: Queue<Stored>,
    pub receives: Queue<Active>,
    /// A piece that comes before all those in the queue is on its way.
    is_fetching: bool,
    /// It is among the endpoints that are reported as readable.
    pub is_listed: bool,
    /// Why nothing more will come.
    end: Option<Error>,
}

impl Stream {
    pub fn is_drained(&self) -> bool {
        self.pieces.is_empty() && !self.is_fetching
    }
}

/// Whether a receive has what it waits for, once no more bytes are at hand.
#[inline]
fn is_satisfied(request: &Active) -> bool {
    let Task::Streaming { multiple, .. } = request.task else { return true };
    let done = request.data.done();
    request.data.remaining() == 0 || done > 0 && (multiple <= 1 || done.is_multiple_of(multiple))
}

/// Whether a receive that has nothing yet takes `len` bytes in place, and then has what it waits for.
#[inline(always)]
fn is_satisfied_by(request: &Active, len: usize) -> bool {
    let takes_any = matches!(request.task, Task::Streaming { multiple: 1, .. });
    request.data.done() == 0
        && request.data.has_room_in_place(len)
        && (len == request.data.remaining() || takes_any && len > 0)
}

/// Moves bytes into a receive, and returns how many it took.
#[inline]
fn fill(request: &mut Active, bytes: Payload<'_>) -> usize {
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
        match if request.remote().is_denied {
            Funds::Denied
        } else {
            self.funds(charge(len), state)
        } {
            Funds::Enough => {}
            Funds::Asked => return Step::Blocked,
            Funds::Denied => return self.offer(request, Class::Stream { channel }, state),
        }
        let before = request.data.done();
        let Some(posted) = self.put_message(Kind::STREAM, size_of::<u64>() + len, |slot| {
            slot.push_word(channel);
            request.load(slot, len);
        }) else {
            return Step::Blocked;
        };
        self.credit.left -= charge(request.data.done() - before);
        self.count(Protocol::Eager, request.data.done() - before);
        request.remote().stage = Stage::Started;
        if request.data.remaining() > 0 && !request.outcome.is_error() {
            Step::Partial
        } else {
            Step::Sent(posted)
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

    /// The usual case is here: the bytes are all that the first receive waits for.
    #[inline(always)]
    pub fn hear_stream(&mut self, mut bytes: Payload<'_>, state: &mut State) -> Heard<Flow> {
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
            request.store_whole(bytes);
            state.complete(request);
            return Ok(flow);
        }
        self.hear_any_stream(channel, bytes, state)
    }

    #[inline(never)]
    fn hear_any_stream(
        &mut self,
        channel: u64,
        mut bytes: Payload<'_>,
        state: &mut State,
    ) -> Heard<Flow> {
        let Some(key) = self.stream_of(channel, state) else { return Ok(Flow::Continue) };
        let mut flow = Flow::Continue;
        while !bytes.is_empty()
            && let Some(stream) = state.endpoints.stream(key).filter(|stream| stream.is_drained())
            && let Some(mut request) = stream.receives.pop_front()
        {
            bytes.take(fill(&mut request, bytes));
            if is_satisfied(&request) {
                // As with tags, what follows is better left in the transport until the next receive.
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

    pub fn hear_stream_offer(
        &mut self,
        envelope: &Envelope,
        channel: u64,
        state: &mut State,
    ) -> Heard {
        let offer = envelope.offer().filter(|offer| offer.len > 0).ok_or(Fault::Malformed)?;
        let Some(key) = self.stream_of(channel, state) else {
            self.note(Note::done(offer.id, Status::Ok), state);
            return Ok(());
        };
        let piece = self.record(envelope, NO_HEADER.into(), state)?;
        state.keep_piece(key, piece);
        state.stirred_streams.push(key);
        state.has_work = true;
        Ok(())
    }
}

impl State {
    fn keep_piece(&mut self, key: EndpointKey, piece: Stored) {
        let Some(stream) = self.endpoints.stream(key) else { return self.discard(piece) };
        stream.pieces.push_back(piece);
        self.list_readable(key);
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
            self.stirred_streams.push(key);
            self.has_work = true;
        }
    }

    /// Cancels a stream's receives, and drops what it holds.
    pub fn drop_stream(&mut self, key: EndpointKey) {
        let Some(stream) = self.endpoints.get_mut(key).and_then(|record| record.stream.take())
        else {
            return;
        };
        stream.receives.for_each(|request| self.finish(request, Status::Canceled));
        stream.pieces.for_each(|piece| self.unwanted.push_back(piece));
        self.has_work = true;
    }

    /// The next bytes of a stream. If those are an offer's, this starts to fetch them and gives `None`.
    fn next_piece(&mut self, key: EndpointKey, peers: &mut Peers) -> Option<Stored> {
        let stream = self.endpoints.stream(key).filter(|stream| !stream.is_fetching)?;
        let mut next = stream.pieces.pop_front()?;
        let Sender::Offer(offer) = next.sender else { return Some(next) };
        let len = offer.len.min(FETCH_PIECE);
        let (Some(peer), Some(piece)) =
            (peers.get_mut(next.peer), self.store.get(len, NO_HEADER.into()))
        else {
            self.unwanted.push_back(next);
            self.break_stream(key, Status::ConnectionReset);
            return None;
        };
        let data = Data::contiguous(piece.data(), len);
        // SAFETY: the data is the piece's, which the purpose keeps.
        let request =
            unsafe { internal::request(Purpose::StreamPiece(key, piece), data, Task::Committed) };
        peer.ask_for_data(request, offer.id, len, len == offer.len, self);
        peer.held -= u32::from(len == offer.len);
        let stream = self.endpoints.stream(key)?;
        stream.is_fetching = true;
        if len < offer.len {
            next.sender = Sender::Offer(crate::protocol::Offer { len: offer.len - len, ..offer });
            stream.pieces.push_front(next);
        } else {
            self.discard(next);
        }
        None
    }

    /// Bytes of a stream are lost, so those after them must not be read either.
    fn break_stream(&mut self, key: EndpointKey, status: Status) {
        let Some(stream) = self.endpoints.stream(key) else { return };
        stream.end =
            Some(Error::new(status, "the stream broke off: its sender gave up or is gone"));
        std::mem::take(&mut stream.pieces).for_each(|piece| self.unwanted.push_back(piece));
        self.has_work = true;
    }
}

impl Core {
    /// Where a new receive goes if it only has to wait: on a connected stream that has nothing for it.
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
                request.task = Task::Streaming { endpoint: key, multiple };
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
            is_awaited && slotmap::Key::is_null(&record.peer)
        });
        if is_unwatched {
            // It fails only for an endpoint that is closing, which ends the receives anyway.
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
            while request.data.remaining() > 0
                && let Some(mut piece) = state.next_piece(key, peers)
            {
                piece.consume(fill(&mut request, piece.bytes().into()));
                match state.endpoints.stream(key) {
                    Some(stream) if !piece.bytes().is_empty() => stream.pieces.push_front(piece),
                    _ => state.discard(piece),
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
        if !has_receives && let Some(mut piece) = state.next_piece(key, peers) {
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

    pub fn finish_stream_piece(&mut self, key: EndpointKey, mut piece: Stored, outcome: Status) {
        let Some(stream) =
            self.state.endpoints.get_mut(key).and_then(|record| record.stream.as_mut())
        else {
            return self.state.discard(piece);
        };
        stream.is_fetching = false;
        if outcome.is_error() {
            self.state.discard(piece);
            self.state.break_stream(key, outcome);
        } else {
            // SAFETY: the request that filled it has succeeded.
            unsafe { piece.assume_filled() };
            stream.pieces.push_front(piece);
            self.state.list_readable(key);
        }
        self.feed_stream(key);
    }
}
