//! Sending the request at the head of a peer's queue: eagerly, or by rendezvous.

use uct::{Endpoint, Pace, Posted, Slot, Ticket};

use super::credit::CreditCheck;
use super::{Class, ControlMessage, Delivery, Envelope, MessageId, Protocol, Reason, charge};
use crate::engine::{Peer, State};
use crate::request::{Active, Stage, TagKind, What};

/// How far a request has come.
pub(crate) enum Step {
    /// The request cannot go on now.
    Blocked,
    /// Some of the request has left, and more can.
    Partial,
    /// All of the request has left.
    Sent(Posted),
    /// The request waits for the peer's answer.
    Awaits,
    /// The request waits for the adapter.
    Offloaded(Ticket),
}

impl Peer {
    /// Sends one message on the lane, or gives `None` if that has no room.
    #[inline(always)]
    pub fn put_message(
        &mut self,
        kind: u8,
        capacity: usize,
        pack: impl FnOnce(&mut Slot<'_>),
    ) -> Option<Posted> {
        self.lanes.as_mut()?.messages.send(kind, capacity, Pace::Burst, pack).ok()
    }

    /// Sends the next message of a tagged or active message, or of a put.
    pub fn send_message(&mut self, request: &mut Active, state: &mut State) -> Step {
        let posted = match request.remote().stage {
            Stage::Queued => match self.start_message(request, state) {
                Step::Sent(posted) => Some(posted),
                other => return other,
            },
            Stage::InPlace => return self.send_put_piece(request, state),
            _ => {
                let len = request.data.remaining().min(self.fragment());
                self.put_message(MessageId::MORE, len, |slot| request.load(slot, len))
            }
        };
        let Some(posted) = posted else { return Step::Blocked };
        request.remote().stage = Stage::Started;
        if request.outcome.is_error() {
            self.send_control(ControlMessage::Abort, state);
        } else if request.data.remaining() > 0 {
            return Step::Partial;
        } else if let What::Put { notify: true, .. } = request.remote().what {
            let remote = request.remote();
            (remote.what, remote.delivery) =
                (What::Tag(TagKind::Notice { guarded: true }), Delivery::Eager);
            (remote.stage, remote.is_denied) = (Stage::Queued, false);
            return Step::Partial;
        }
        Step::Sent(posted)
    }

    fn start_message(&mut self, request: &mut Active, state: &mut State) -> Step {
        let Some(table) = self.lanes.as_ref().map(|lanes| &*lanes.table) else {
            return Step::Blocked;
        };
        let (len, contiguous, tag) =
            (request.data.remaining(), request.data.as_contiguous().is_some(), request.tag);
        let remote = request.remote();
        let (class, header_len) = match remote.what {
            What::Am { id, reply, header_len, .. } => {
                (Class::Am { id, header_len, reply }, header_len.into())
            }
            What::Put { region, address, .. } => (Class::Put { region, address }, 0),
            What::Tag(kind) => {
                (Class::Tag { tag, guarded: kind == TagKind::Notice { guarded: true } }, 0)
            }
            _ => return Step::Blocked,
        };
        let room = (table.fragment - header_len) / 16 * 16;
        let is_single = contiguous && len <= room;
        let is_put = matches!(class, Class::Put { .. });
        let is_synchronous = matches!(remote.what, What::Tag(TagKind::Synchronous));
        let large = match remote.what {
            What::Tag(kind) if table.is_buffered(len, kind == TagKind::Fast, contiguous) => {
                Reason::Speed
            }
            _ => Reason::Size,
        };
        let wants_eager = match remote.delivery {
            // The answer to a synchronous send must not come while it is still in the queue.
            _ if is_synchronous && !is_single => false,
            _ if matches!(remote.what, What::Put { notify: true, .. }) => true,
            Delivery::Auto if table.is_eager(len, contiguous) => true,
            // A put that goes through the lane needs no answer first, and later messages follow it.
            Delivery::Auto if is_put => match table.transfer(len) {
                Protocol::Get | Protocol::Split if contiguous && !self.has_adapter() => false,
                Protocol::ZeroCopy if contiguous => return self.start_put_in_place(request, state),
                _ => true,
            },
            Delivery::Auto if !self.has_adapter() => false,
            Delivery::Auto => {
                // The choice holds for as long as the send waits for credit or room.
                let is_copied = self.would_copy(request, len, Protocol::Fragmented, true);
                request.remote().delivery =
                    if is_copied { Delivery::Eager } else { Delivery::Rendezvous };
                is_copied
            }
            Delivery::Eager => true,
            Delivery::Rendezvous => false,
        };
        // A put is never held, so it needs no credit.
        let cost = if is_put { 0 } else { charge(len.saturating_add(header_len)) };
        let may_be_eager = wants_eager && !(request.remote().is_denied && cost > 0);
        match if may_be_eager { self.check_credit(cost, state) } else { CreditCheck::Denied } {
            CreditCheck::Enough if is_synchronous && !self.may_send_rts(state) => {
                return Step::Blocked;
            }
            CreditCheck::Enough => {}
            CreditCheck::Asked => return Step::Blocked,
            CreditCheck::Denied => {
                let reason = match (is_synchronous, wants_eager) {
                    (true, _) => Reason::Synchronous,
                    (false, true) => Reason::NoCredit,
                    (false, false) => large,
                };
                return self.send_rts(request, class, reason, state);
            }
        }
        let posted =
            if is_single && !is_synchronous && class == (Class::Tag { tag, guarded: false }) {
                self.put_message(MessageId::TAG, size_of::<u64>() + len, |slot| {
                    slot.push_word(tag);
                    request.load(slot, len);
                })
            } else {
                let id = if is_synchronous { self.name(request, state) } else { 0 };
                let channel = state.endpoints.channel(request.remote().endpoint);
                self.put_envelope(
                    request,
                    Envelope { class, channel, len, id, source: None },
                    (&[], len.min(room)),
                    state,
                )
            };
        let Some(posted) = posted else { return Step::Blocked };
        self.credit.left -= cost;
        let protocol = if len <= room { Protocol::Eager } else { Protocol::Fragmented };
        self.count(protocol, len + header_len);
        self.accesses.posted += u64::from(is_put);
        if is_synchronous {
            request.remote().stage = Stage::RtsSent;
            return Step::Awaits;
        }
        Step::Sent(posted)
    }

    /// Sends an envelope, the header of an active message, and `keys` or up to `len` bytes of
    /// payload. If the lane has no room, the request gives up the wire id that it got for this.
    pub fn put_envelope(
        &mut self,
        request: &mut Active,
        envelope: Envelope,
        (keys, len): (&[u8], usize),
        state: &mut State,
    ) -> Option<Posted> {
        let header = match &mut request.remote().what {
            What::Am { header, .. } => header.take(),
            _ => None,
        };
        let header_bytes = header.as_ref().map_or(&[][..], |header| header.header());
        let posted = self.put_message(
            MessageId::START,
            Envelope::MAX_LEN + header_bytes.len() + keys.len() + len,
            |slot| {
                envelope.write(slot);
                slot.push(header_bytes);
                slot.push(keys);
                request.load(slot, len);
            },
        );
        match (&mut request.remote().what, header) {
            (What::Am { header: place, .. }, header) if posted.is_none() => *place = header,
            (_, header) => {
                if let Some(header) = header {
                    state.store.put(header);
                }
            }
        }
        if posted.is_none() {
            self.unname(request, state);
        }
        posted
    }
}
