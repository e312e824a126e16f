//! Having an RDMA adapter read the data of a rendezvous.

use ucs::Status;
use uct::{Endpoint, Posted, RemoteKey};

use super::data;
use crate::core::{Active, Peer, Protocol, Rts, State};
use crate::proto::{completion, control};

pub fn start_reads(peer: &mut Peer, state: &mut State) -> usize {
    let mut events = 0;
    while let Some((offloads, lane)) = peer.offloading()
        && let Some((request, rts, keys)) = offloads.waiting.pop_front()
    {
        let start = request.data.as_contiguous().map_or(std::ptr::null_mut(), <*mut [u8]>::cast);
        let target = std::ptr::slice_from_raw_parts_mut(start, rts.len);
        let key = RemoteKey::of_adapters(keys, rts.address, rts.len);
        // SAFETY: the receive has room for `rts.len` bytes, and is held until the lane is done
        // with it.
        match unsafe { lane.get(target, rts.address, Some(&key)) } {
            Ok(Posted::Pending(ticket)) => offloads.running.push_back((ticket, request, Some(rts))),
            Err(Status::NoResource) => {
                offloads.waiting.push_front((request, rts, keys));
                break;
            }
            outcome => finish_read(peer, request, rts, outcome.is_ok(), state),
        }
        events += 1;
    }
    events
}

pub fn finish_read(
    peer: &mut Peer,
    mut request: Active,
    rts: Rts,
    is_whole: bool,
    state: &mut State,
) {
    let revocations = peer.lanes.as_ref().and_then(|lanes| lanes.messages.revocations());
    if is_whole && revocations == Some(rts.revocations.into()) {
        request.data.skip(rts.len);
        peer.count(Protocol::Get, rts.len);
        control::send_ats(peer, rts.id, Status::Ok, state);
        completion::conclude_after_control(peer, request, state);
    } else {
        data::send_rtr(peer, request, rts.id, rts.len, true, state);
    }
}
