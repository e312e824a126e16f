//! Sending a tagged message, an active message or a put: eagerly, in one piece or in fragments, or
//! else by starting a rendezvous.

use super::transmit::{self, Step};
use super::{completion, control, credit, rendezvous, rma};
use crate::core::{
    Active, Class, ControlMessage, CreditCheck, Delivery, Envelope, MessageId, Op, Peer, Protocol,
    Reason, Remote, Stage, State, TagKind, charge,
};

/// With more peers than this, a message that takes several fragments is a rendezvous where the receiver
/// can read it. A rank that is late for an all-to-all would otherwise hold a copy from every peer.
const FEW_PEERS: usize = 32;

/// Sends the next message of a tagged or active message, or of a put.
pub fn send(peer: &mut Peer, request: &mut Active, state: &mut State) -> Step {
    let posted = match request.remote().stage {
        Stage::Queued => match start(peer, request, state) {
            Step::Sent(posted) => Some(posted),
            other => return other,
        },
        Stage::ZeroCopy => return rma::send_put_piece(peer, request, state),
        _ => {
            let len = request.data.remaining().min(peer.fragment());
            peer.send_message(MessageId::MORE, len, |slot| request.load(slot, len))
        }
    };
    let Some(posted) = posted else { return Step::Blocked };
    request.remote().stage = Stage::Started;
    if request.outcome.is_error() {
        control::send(peer, ControlMessage::Abort, state);
    } else if request.data.remaining() > 0 {
        return Step::Partial;
    } else if let Remote { op: Op::Put { notify, .. }, endpoint, .. } = *request.remote() {
        // Puts are numbered as they end, which is how their target counts them.
        state.count_posted(peer, endpoint);
        if !notify {
            return Step::Sent(posted);
        }
        let remote = request.remote();
        (remote.op, remote.delivery) =
            (Op::Tag(TagKind::Notification { depends_on_put: true }), Delivery::Eager);
        (remote.stage, remote.is_denied) = (Stage::Queued, false);
        return Step::Partial;
    }
    Step::Sent(posted)
}

fn start(peer: &mut Peer, request: &mut Active, state: &mut State) -> Step {
    let Some(table) = peer.table() else { return Step::Blocked };
    let (len, contiguous, tag) =
        (request.data.remaining(), request.data.as_contiguous().is_some(), request.tag);
    let needs_no_staging = request.data.as_device().is_some()
        && (peer.has_adapter() || rendezvous::shares_gpus(peer, state));
    let remote = request.remote();
    let (class, header_len) = match remote.op {
        Op::Am { id, reply, header_len, .. } => {
            (Class::Am { id, header_len, reply }, header_len.into())
        }
        Op::Put { at, .. } => (Class::Put(at), 0),
        Op::Tag(kind) => (
            Class::Tag {
                tag,
                depends_on_put: kind == TagKind::Notification { depends_on_put: true },
            },
            0,
        ),
        _ => return Step::Blocked,
    };
    let room = (table.fragment - header_len) / 16 * 16;
    let is_single = contiguous && len <= room;
    let is_put = matches!(class, Class::Put(_));
    // A rendezvous may let an adapter or the receiver's GPU read a buffer on a device.
    let is_direct = contiguous || !is_put && needs_no_staging;
    let is_synchronous = matches!(remote.op, Op::Tag(TagKind::Synchronous));
    let large = match remote.op {
        Op::Tag(kind) if table.is_buffered(len, kind == TagKind::Fast, is_direct) => {
            Reason::Buffered
        }
        _ => Reason::Large,
    };
    let wants_eager = match remote.delivery {
        // The answer to a synchronous send must not come while it is still in the queue.
        _ if is_synchronous && !is_single => false,
        _ if matches!(remote.op, Op::Put { notify: true, .. }) => true,
        Delivery::Auto
            if len >= table.rendezvous_from_with_many_peers
                && contiguous
                && !is_put
                && state.connections > FEW_PEERS =>
        {
            false
        }
        Delivery::Auto if table.is_eager(len, is_direct) => true,
        // A put that goes through the lane needs no answer first, and later messages follow it.
        Delivery::Auto if is_put => match table.matched_protocol(len) {
            Protocol::Get | Protocol::Split if contiguous && !peer.has_adapter() => false,
            Protocol::ZeroCopy if contiguous => {
                return rma::start_zero_copy_put(peer, request, state);
            }
            _ => true,
        },
        // It does not wait for its receive either way, so the choice cannot make a program deadlock.
        Delivery::Auto
            if large == Reason::Buffered
                && peer.work.get_mut().is_some_and(|work| work.helps.take_eager_send(len)) =>
        {
            request.remote().delivery = Delivery::Eager;
            true
        }
        Delivery::Auto if !peer.has_adapter() => false,
        Delivery::Auto => {
            // The choice holds for as long as the send waits for credit or room.
            let is_copied = transmit::would_copy(peer, request, len, Protocol::Fragmented, true);
            request.remote().delivery =
                if is_copied { Delivery::Eager } else { Delivery::Rendezvous };
            is_copied
        }
        Delivery::Eager => true,
        Delivery::Rendezvous => false,
    };
    // A put is never stored as unexpected, so it needs no credit.
    let cost = if is_put { 0 } else { charge(len.saturating_add(header_len)) };
    let may_be_eager = wants_eager && !(request.remote().is_denied && cost > 0);
    match if may_be_eager { credit::check(peer, cost, state) } else { CreditCheck::Denied } {
        CreditCheck::Enough if is_synchronous && !credit::may_send_rts(peer, state) => {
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
            return rendezvous::send_rts(peer, request, class, reason, state);
        }
    }
    let posted = if is_single
        && !is_synchronous
        && matches!(class, Class::Tag { depends_on_put: false, .. })
    {
        peer.send_message(MessageId::TAG, size_of::<u64>() + len, |slot| {
            slot.push_word(tag);
            request.load(slot, len);
        })
    } else {
        let id = if is_synchronous { completion::assign_id(peer, request, state) } else { 0 };
        let channel = state.endpoints.channel(request.remote().endpoint);
        let envelope = Envelope { class, channel, len, id, source: None };
        transmit::send_envelope(peer, request, envelope, (&[], len.min(room)), state)
    };
    let Some(posted) = posted else { return Step::Blocked };
    peer.credit.left -= cost;
    let protocol = if len <= room { Protocol::Eager } else { Protocol::Fragmented };
    peer.count(protocol, len + header_len);
    if is_synchronous {
        request.remote().stage = Stage::RtsSent;
        return Step::Awaits;
    }
    Step::Sent(posted)
}
