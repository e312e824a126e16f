//! The receiver's choice of how the data of a matched RTS moves.

use ucs::Status;
use uct::{Payload, Rkeys};

use super::{cpu_get, data, rdma_get};
use crate::core::{Active, Peer, Protocol, Rts, Stage, State};
use crate::proto::{completion, control, held, transmit};

/// Starts to move the data of an RTS into a receive, as much as that has room for.
pub fn accept(peer: &mut Peer, mut request: Active, rts: Rts, state: &mut State) {
    let len = rts.len.min(request.data.remaining());
    request.remote().stage = Stage::Waiting;
    let can_get = rts.address != 0 && !peer.has_adapter() && request.data.as_contiguous().is_some();
    match peer.lanes.as_ref().map(|lanes| lanes.table.transfer(len)) {
        _ if len == 0 => {
            control::send_ats(peer, rts.id, Status::Ok, state);
            completion::conclude_after_control(peer, request, state);
        }
        Some(protocol @ (Protocol::Get | Protocol::Split)) if can_get => {
            cpu_get::start(peer, request, Rts { len, ..rts }, protocol == Protocol::Split, state);
        }
        _ => data::send_rtr(peer, request, rts.id, len, true, state),
    }
}

/// Like [`accept`], for an RTS that `keys` may have followed.
pub fn accept_with_keys(
    peer: &mut Peer,
    mut request: Active,
    rts: Rts,
    keys: Payload<'_>,
    state: &mut State,
) {
    let (len, mut bytes) = (rts.len.min(request.data.remaining()), [0; Rkeys::LEN]);
    let is_read = held::keys_len(peer, &rts) > 0
        && keys.copy_to(&mut bytes) == Rkeys::LEN
        && len > 0
        && request.data.as_contiguous().is_some()
        && peer.lanes.as_ref().is_some_and(|lanes| lanes.table.transfer(len) == Protocol::Get)
        && !transmit::would_copy(peer, &request, len, Protocol::Pipeline, false);
    if !is_read {
        return accept(peer, request, rts, state);
    }
    request.remote().stage = Stage::Waiting;
    peer.work.make().offloads.waiting.push_back((
        request,
        Rts { len, ..rts },
        Rkeys::from_bytes(bytes),
    ));
    rdma_get::start_reads(peer, state);
    state.schedule(peer);
}
