//! Zero-copy messages. Each goes as a run of [pieces](Piece), from the user's memory if that can be
//! registered, and is complete when the peer has acknowledged the last.

use smallvec::SmallVec;
use ucs::Status;
use ucs::rcache::{Access, Lease};

use super::SEGMENT;
use super::header::{self, MessageKind, Piece};
use super::lane::Lane;
use super::messages::Messages;
use super::tx_context::TxContexts;
use crate::Posted;
use crate::contract::Milestone;
use crate::verbs::Mr;
use crate::verbs::queues::{Backend, Segment};

/// Copying a shorter payload is faster than looking up its registration.
const SHORTEST_REGISTERED: usize = 2048;

/// A zero-copy message that is not complete.
pub(super) struct Lent {
    pub id: u8,
    pub header: SmallVec<[u8; 32]>,
    pub payload: *const [u8],
    /// How many bytes of the payload were posted.
    posted: usize,
    /// Once all is posted: the counts of work requests and of sent messages after the last piece.
    pub ends: Option<(u64, u64)>,
    lease: Option<Lease<Mr>>,
    /// A copy of the payload, once the user's memory was given back.
    copy: Option<Vec<u8>>,
}

impl Messages {
    pub fn has_backlog(&self) -> bool {
        self.lent.back().is_some_and(|lent| lent.ends.is_none())
    }

    /// Lets go of the zero-copy messages that are complete, and returns how many.
    #[inline]
    pub fn release(&mut self, completed: u64) -> u64 {
        let is_over = |(work, count)| work <= completed && count <= self.acknowledged;
        let next = || self.lent.pop_front_if(|lent| lent.ends.is_some_and(is_over));
        std::iter::from_fn(next).count() as u64
    }

    /// Copies the payloads of the zero-copy messages, so that the user can have the memory back.
    pub fn detach(&mut self) {
        for lent in self.lent.iter_mut().filter(|lent| lent.copy.is_none()) {
            // SAFETY: the user keeps the payload readable until it is detached.
            let copy = unsafe { crate::Payload::new(lent.payload.cast(), lent.payload.len()) };
            lent.payload = &raw const **lent.copy.insert(copy.to_vec());
        }
    }

    /// Posts no more of a zero-copy message, which never completes.
    pub fn abandon(&mut self) {
        if let Some(lent) = self.lent.back_mut() {
            lent.ends.get_or_insert((u64::MAX, u64::MAX));
        }
    }
}

impl<B: Backend> Lane<B> {
    /// # Safety
    /// As for [`Endpoint::send_zero_copy`](crate::Endpoint::send_zero_copy).
    pub unsafe fn send_zero_copy(
        &mut self,
        tx_contexts: &mut TxContexts<B>,
        id: u8,
        header: &[u8],
        payload: *const [u8],
    ) -> Result<Posted, Status> {
        if self.is_held || self.messages.credit() == 0 {
            return Err(Status::NoResource);
        }
        let (device, start) =
            (&self.contact.path().port.device, payload.cast::<u8>().expose_provenance());
        // Memory that cannot be registered can still be copied.
        let lease = (payload.len() >= SHORTEST_REGISTERED && device.attributes.max_sge > 1)
            .then(|| device.cache.get(start..start + payload.len(), Access::LOCAL_READ).ok())
            .flatten();
        let (header, posted, ends, copy) = (header.into(), 0, None, None);
        self.messages.lent.push_back(Lent { id, header, payload, posted, ends, lease, copy });
        let number = self.counters.zero_copies + self.messages.lent.len() as u64;
        self.pump(tx_contexts);
        Ok(Milestone::Released(number).into())
    }

    pub fn push_piece(
        &mut self,
        tx_contexts: &mut TxContexts<B>,
        lent: &mut Lent,
    ) -> Result<(), Status> {
        let Lent { id, ref header, payload, posted: offset, .. } = *lent;
        if self.messages.credit() == 0 {
            return Err(Status::NoResource);
        }
        let (lead, total) = (size_of::<u64>() + header.len(), payload.len());
        let start = payload.cast::<u8>().wrapping_add(offset);
        let len = (total - offset).min(SEGMENT - header::LEN - lead);
        let lease = lent.lease.as_ref().filter(|_| lent.copy.is_none());
        let (copied, more) =
            lease.map_or((len, Segment::NONE), |lease| (0, Segment::new(start, len, lease.lkey)));
        let mut buffer = self
            .queue
            .reserve(&mut tx_contexts[self.queue.tx_context], header::LEN + lead + copied)?;
        buffer.set_partial(offset + len < total);
        // SAFETY: the buffer has room for the piece's word, the header and the copied bytes. The
        // payload stays readable and registered until
        // the last of its pieces is complete.
        unsafe {
            let body = buffer.start().add(header::LEN);
            body.cast::<u64>().write(Piece { header_len: header.len(), offset, total }.encode());
            ucs::cpu::copy(header.as_ptr(), body.add(size_of::<u64>()), header.len());
            ucs::cpu::copy(start, body.add(lead), copied);
            self.push_message(tx_contexts, (MessageKind::Piece, id), (buffer, lead + copied), more);
        }
        self.queue.wants_signal = true;
        if lease.is_some() {
            self.messages.last_borrowing = self.queue.pushed;
        }
        lent.posted += len;
        lent.ends = (lent.posted == total).then_some((self.queue.pushed, self.messages.sent));
        Ok(())
    }

    pub fn ask_for_lent(&mut self) {
        let Messages { lent, acknowledged, .. } = &self.messages;
        if lent.iter().rev().find_map(|lent| lent.ends).is_some_and(|ends| ends.1 > *acknowledged) {
            self.messages.ask();
        }
    }
}
