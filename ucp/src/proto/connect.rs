//! Asking for a connection at an endpoint's first use, and confirming one that a listener made.

use ucs::{Result, Status};

use super::{control, disconnect};
use crate::core::{
    ACCEPTED, CLIENT_SERVER, ControlMessage, Core, EndpointKey, Peer, PeerKey, State, Wireup,
    counterpart,
};

/// Ties an endpoint to the peer of its address, and marks that as wanting a connection.
pub fn attach_endpoint(core: &mut Core, key: EndpointKey) -> Result<PeerKey> {
    let address =
        core.state.endpoints.check_open(key)?.address.clone().ok_or(Status::NotConnected)?;
    let peer = core.peers.find_or_add(address.id(), &address);
    core.state.endpoints.attach(key, peer);
    core.peers[peer].is_addressed |= core.state.endpoints.channel(key) & CLIENT_SERVER == 0;
    want_connection(&mut core.peers[peer], &mut core.state);
    Ok(peer)
}

pub fn want_connection(peer: &mut Peer, state: &mut State) {
    if let Some(control) = peer.disconnect.withdraw() {
        control::send(peer, ControlMessage::Disconnect(control), state);
    }
    disconnect::cancel(peer, state);
    if peer.lanes.is_none() && peer.wireup == Wireup::No {
        peer.wireup = Wireup::Wanted;
        state.schedule(peer);
    }
}

/// If the endpoint was made by accepting a client, tells that client so.
pub fn announce_acceptance(peer: &mut Peer, key: EndpointKey, state: &mut State) {
    let channel = state.endpoints.channel(key);
    if channel & ACCEPTED == ACCEPTED {
        control::send(peer, ControlMessage::Accepted(channel), state);
    }
}

/// The peer has accepted a connection request. The control connection to its listener may break
/// before it delivers that answer.
pub fn handle_accepted(peer: &mut Peer, channel: u64, state: &mut State) {
    let key = peer.id().and_then(|id| state.endpoints.paired(id, channel));
    match key.and_then(|key| state.endpoints.get_mut(key)) {
        Some(record) => record.details.get_or_insert_default().acceptor = peer.key,
        None => refuse_channel(peer, counterpart(channel), state),
    }
}

/// Handles a failed connection request. If the server has accepted it all the same, it is told
/// not to wait for this side.
pub fn abandon_request(core: &mut Core, key: EndpointKey) {
    let Some(record) = core.state.endpoints.get(key) else { return };
    if let Some(peer) = record.details.as_ref().and_then(|p| core.peers.get_mut(p.acceptor)) {
        refuse_channel(peer, record.channel, &mut core.state);
    }
}

fn refuse_channel(peer: &mut Peer, channel: u64, state: &mut State) {
    control::send(peer, ControlMessage::Closed { channel, is_aborted: true }, state);
}
