//! Sending messages, and their flow control.
//!
//! A lane has at most a window of messages in its peer's receive buffers. Every message says how
//! many its sender has consumed, and when half a window goes by without one, a message of its own
//! does. So a receiver that does not progress stops its senders, and their adapters retry nothing.

use std::collections::VecDeque;

use ucs::Status;
use ucs::rcache::{Access, Lease};

use super::header::{self, Header, Kind, Piece};
use super::lane::{Lane, Outboxes};
use super::queue::{Place, Purpose};
use super::{MAX_MESSAGE, SEGMENT};
use crate::contract::Milestone;
use crate::verbs::Mr;
use crate::verbs::queues::{Backend, Operation, Segment};
use crate::{Pace, Posted, Slot};

/// A shorter payload is copied sooner than its registration is found.
const SHORTEST_REGISTERED: usize = 2048;

/// A zero-copy message that is not all posted.
struct Outgoing {
    id: u8,
    header: Vec<u8>,
    /// What is left of the payload.
    rest: *const [u8],
    total: usize,
    /// Without it, the pieces are copied.
    key: Option<u32>,
    /// Holds the rest, once the user's memory was given back.
    copy: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Messages {
    /// The messages that this side has sent, and how many of them the peer is known to have consumed.
    sent: u64,
    acknowledged: u64,
    window: u64,
    /// The peer's messages that were consumed here, and how many of them it has been told of.
    consumed: u64,
    reported: u64,
    report_after: u64,
    their_seat: u32,
    batch: u64,
    /// It has sent since the last progress.
    pub in_burst: bool,
    /// How many work requests the queue had after the last message.
    pub last: u64,
    controls: VecDeque<(Kind, u8)>,
    outgoing: Option<Box<Outgoing>>,
    /// For each zero-copy message: how many work requests end it, and its registration.
    lent: VecDeque<(u64, Option<Lease<Mr>>)>,
    /// How many work requests the queue had after the last that reads the user's memory.
    pub last_borrowing: u64,
}

impl Messages {
    pub fn new(their_seat: u32, [window, our_window, batch]: [u32; 3]) -> Self {
        let (window, report_after, batch) = (window.into(), (our_window / 2).into(), batch.into());
        Self { window, report_after, their_seat, batch, ..Self::default() }
    }

    pub fn has_backlog(&self) -> bool {
        self.outgoing.is_some()
    }

    #[inline(always)]
    pub fn owes_control(&self) -> bool {
        self.consumed - self.reported >= self.report_after || !self.controls.is_empty()
    }

    pub fn tell(&mut self, kind: Kind, rail: usize) {
        self.controls.push_back((kind, rail as u8));
    }

    #[inline(always)]
    fn has_credit(&self) -> bool {
        self.sent - self.acknowledged < self.window
    }

    #[inline(always)]
    fn header(&mut self, kind: Kind, id: u8) -> u64 {
        self.reported = self.consumed;
        Header { id, kind, consumed: self.consumed as u16, seat: self.their_seat }.encode()
    }

    /// Counts a message that has arrived, and takes the credit that it brings. False if the peer
    /// claims to have consumed more than was sent.
    #[inline(always)]
    pub fn hear(&mut self, header: Header) -> bool {
        self.consumed += u64::from(matches!(header.kind, Kind::Message | Kind::Piece));
        let acknowledged =
            self.acknowledged + u64::from(header.consumed.wrapping_sub(self.acknowledged as u16));
        self.acknowledged = acknowledged.min(self.sent);
        acknowledged <= self.sent
    }

    /// Lets go of the zero-copy messages that are complete, and returns how many.
    #[inline]
    pub fn release(&mut self, completed: u64) -> u64 {
        std::iter::from_fn(|| self.lent.pop_front_if(|(end, _)| *end <= completed)).count() as u64
    }

    /// Copies what is not posted of a zero-copy message.
    pub fn detach(&mut self) {
        if let Some(outgoing) = self.outgoing.as_mut().filter(|outgoing| outgoing.copy.is_empty()) {
            // SAFETY: the payload is readable until now.
            outgoing.copy =
                unsafe { crate::Payload::new(outgoing.rest.cast(), outgoing.rest.len()) }.to_vec();
            (outgoing.rest, outgoing.key) = (&raw const *outgoing.copy, None);
        }
    }

    /// Forgets it instead.
    pub fn abandon(&mut self) {
        self.outgoing = None;
    }
}

impl<B: Backend> Lane<B> {
    /// Pushes the `len` bytes that follow the header in `place`, and then `more`.
    ///
    /// # Safety
    /// The place was just reserved, and `more` stays valid until the work is complete.
    #[inline(always)]
    unsafe fn push_message(
        &mut self,
        outboxes: &mut Outboxes<B>,
        (kind, id): (Kind, u8),
        place: Place,
        len: usize,
        more: Segment,
    ) {
        let is_counted = matches!(kind, Kind::Message | Kind::Piece);
        let purpose = if is_counted { Purpose::Message } else { Purpose::Control };
        let work = (Operation::Send, [place.first(header::LEN + len), more]);
        // SAFETY: the caller's promise. A place is aligned.
        unsafe {
            place.start().cast::<u64>().write(self.messages.header(kind, id));
            self.queue.push(&mut outboxes[self.queue.outbox], work, place, purpose);
        }
        if is_counted {
            (self.messages.sent, self.messages.last) = (self.messages.sent + 1, self.queue.pushed);
        }
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        outboxes: &mut Outboxes<B>,
        (id, capacity, pace): (u8, usize, Pace),
        pack: impl FnOnce(&mut Slot<'_>),
    ) -> Result<Posted, Status> {
        debug_assert!(capacity <= MAX_MESSAGE);
        if self.is_held || !self.messages.has_credit() {
            return Err(Status::NoResource);
        }
        let place = self.queue.reserve(&mut outboxes[self.queue.outbox], header::LEN + capacity)?;
        // SAFETY: the place has room for the header and the capacity.
        unsafe {
            let len = Slot::fill(place.start().add(header::LEN), capacity, pack);
            self.push_message(outboxes, (Kind::Message, id), place, len, Segment::NONE);
        }
        let may_wait = std::mem::replace(&mut self.messages.in_burst, true) && pace == Pace::Burst;
        if !may_wait || self.queue.pushed - self.queue.rung >= self.messages.batch {
            self.ring(outboxes);
        }
        Ok(if self.tally.written == self.queue.pushed || pace == Pace::NowOrNever {
            Posted::Done
        } else {
            Milestone::Written(self.queue.pushed).into()
        })
    }

    /// # Safety
    /// As for [`Endpoint::send_zero_copy`](crate::Endpoint::send_zero_copy).
    pub unsafe fn send_zero_copy(
        &mut self,
        outboxes: &mut Outboxes<B>,
        id: u8,
        header: &[u8],
        payload: *const [u8],
    ) -> Result<Posted, Status> {
        if self.is_held || !self.messages.has_credit() {
            return Err(Status::NoResource);
        }
        let (device, start) =
            (&self.queue.far.path.port.device, payload.cast::<u8>().expose_provenance());
        // Memory that cannot be registered can still be copied.
        let lease = (payload.len() >= SHORTEST_REGISTERED && device.attributes.max_sge > 1)
            .then(|| device.cache.get(start..start + payload.len(), Access::LOCAL_READ).ok())
            .flatten();
        let (total, key) = (payload.len(), lease.as_ref().map(|lease| lease.lkey));
        self.messages.outgoing = Some(Box::new(Outgoing {
            id,
            header: header.into(),
            rest: payload,
            total,
            key,
            copy: Vec::new(),
        }));
        self.messages.lent.push_back((u64::MAX, lease));
        let number = self.tally.zero_copies + self.messages.lent.len() as u64;
        self.pump(outboxes);
        Ok(Milestone::Released(number).into())
    }

    pub fn pump_messages(&mut self, outboxes: &mut Outboxes<B>) {
        while let Some(mut outgoing) = self.messages.outgoing.take() {
            match self.push_piece(outboxes, &mut outgoing) {
                Ok(()) if outgoing.rest.is_empty() => {
                    self.messages
                        .lent
                        .back_mut()
                        .into_iter()
                        .for_each(|lent| lent.0 = self.queue.pushed);
                }
                pushed => {
                    self.messages.outgoing = Some(outgoing);
                    if pushed.is_err() {
                        break;
                    }
                }
            }
        }
        while self.messages.owes_control()
            && let Ok(place) = self.queue.reserve(&mut outboxes[self.queue.outbox], header::LEN)
        {
            let control = self.messages.controls.pop_front().unwrap_or((Kind::Credit, 0));
            // SAFETY: the place was just reserved.
            unsafe { self.push_message(outboxes, control, place, 0, Segment::NONE) };
        }
    }

    fn push_piece(
        &mut self,
        outboxes: &mut Outboxes<B>,
        outgoing: &mut Outgoing,
    ) -> Result<(), Status> {
        let Outgoing { id, ref header, rest, total, key, .. } = *outgoing;
        if !self.messages.has_credit() {
            return Err(Status::NoResource);
        }
        let lead = size_of::<u64>() + header.len();
        let (start, len) = (rest.cast::<u8>(), rest.len().min(SEGMENT - header::LEN - lead));
        let (copied, more) =
            key.map_or((len, Segment::NONE), |key| (0, Segment::new(start, len, key)));
        let place =
            self.queue.reserve(&mut outboxes[self.queue.outbox], header::LEN + lead + copied)?;
        let piece = Piece { header_len: header.len(), offset: total - rest.len(), total };
        // SAFETY: the place has room for all three. The payload stays readable and registered until
        // the last of its pieces is complete.
        unsafe {
            let body = place.start().add(header::LEN);
            body.cast::<u64>().write(piece.encode());
            ucs::cpu::copy(header.as_ptr(), body.add(size_of::<u64>()), header.len());
            ucs::cpu::copy(start, body.add(lead), copied);
            self.push_message(outboxes, (Kind::Piece, id), place, lead + copied, more);
        }
        self.queue.wants_signal = true;
        if key.is_some() {
            self.messages.last_borrowing = self.queue.pushed;
        }
        outgoing.rest = std::ptr::slice_from_raw_parts(start.wrapping_add(len), rest.len() - len);
        Ok(())
    }

    /// Pushes the write of a count of revocations to the peer. It needs no credit, so the peer need
    /// not progress. Returns how many work requests end it.
    pub fn push_revocations(&mut self, outboxes: &mut Outboxes<B>, count: u64) -> Option<u64> {
        let (queue, len) = (&mut self.queue, size_of::<u64>());
        let outbox = &mut outboxes[queue.outbox];
        let place = queue.reserve(outbox, len).ok()?;
        let write = Operation::Write { address: queue.far.words, key: queue.far.key };
        // SAFETY: the place was just reserved, and is aligned.
        unsafe {
            place.start().cast::<u64>().write(count);
            queue.push(outbox, (write, [place.first(len), Segment::NONE]), place, Purpose::Control);
        }
        queue.wants_signal = true;
        Some(queue.pushed)
    }
}
