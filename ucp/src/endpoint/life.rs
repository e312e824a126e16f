//! Making, freeing and failing endpoints.

use std::net::SocketAddr;

use ucs::{Error, Result};
use uct::{Address, ConnectionRequest, PeerId};

use super::close::stream_end;
use super::table::{ACCEPTED, Condition, Record, counterpart};
use crate::engine::internal::{self, Purpose};
use crate::engine::{Core, EndpointKey, Engine, Event, Peer, PeerKey, State};
use crate::protocol::ControlMessage;
use crate::request::{FlushKind, Task};

impl Engine {
    pub fn create_endpoint(&mut self, address: &Address, loopback: bool) -> Result<EndpointKey> {
        let Core { peers, state, by_id, .. } = &mut self.core;
        let address = match by_id.get(&address.id()) {
            // All endpoints to a peer share one copy of its address.
            Some(&peer) => {
                peers[peer].address().filter(|&known| known == address).unwrap_or(address)
            }
            None => self.transport.can_reach(address).map(|_| address)?,
        };
        let is_crossed = !loopback && address.id() == self.transport.id();
        let (key, early_close) = state.endpoints.create(address, is_crossed);
        if let Some(is_aborted) = early_close {
            state.end_stream(key, &stream_end(is_aborted));
        }
        Ok(key)
    }

    /// Enables error handling: the endpoint connects now, so that it learns of its peer's failure
    /// even if it never sends.
    pub fn handle_errors(&mut self, key: EndpointKey) {
        if let Some(record) = self.core.state.endpoints.get_mut(key) {
            record.handles_errors = true;
            // If it cannot connect, it fails like any other endpoint.
            let peer = self.bind(key).ok().and_then(|peer| self.core.peers.get(peer));
            // If the peer is silent already, connecting again has that reported again.
            if let Some(address) =
                peer.filter(|peer| peer.lanes.is_some()).and_then(|peer| peer.address())
            {
                let _ = self.transport.connect(address);
            }
        }
    }

    pub fn call(
        &mut self,
        listener: SocketAddr,
        from: Option<SocketAddr>,
        client_id: u64,
    ) -> Result<EndpointKey> {
        let (call, waiting) =
            (self.transport.call(listener, from, client_id)?, self.core.new_peer());
        Ok(self.core.state.endpoints.call(call, waiting))
    }

    pub fn accept(&mut self, request: ConnectionRequest) -> Result<EndpointKey> {
        let (client, call, to, from) =
            (request.address.clone(), request.call, request.to, request.from);
        self.transport.accept(request)?;
        let key = self.core.state.endpoints.accept(&client, call);
        self.core.state.endpoints.set_sockets(key, to, from);
        // If the client cannot be reached, the endpoint fails like any other.
        if let Ok(peer) = self.bind(key) {
            self.core.peers[peer].announce_acceptance(key, &mut self.core.state);
        }
        self.notify_sleepers();
        Ok(key)
    }
}

impl Core {
    /// Releases one handle. With the last one the endpoint closes, unless the peer still needs it.
    pub fn release_endpoint(&mut self, key: EndpointKey) {
        let Some(record) = self.state.endpoints.get_mut(key) else { return };
        record.handles = record.handles.saturating_sub(1);
        match record.condition {
            _ if record.handles > 0 => {}
            Condition::Open if record.ends_with_its_handles() => {
                self.post_flush(
                    internal::empty_request(Purpose::Background, Task::Committed),
                    key,
                    FlushKind::Close,
                );
            }
            Condition::Open | Condition::Closing => {}
            Condition::Failed(..) if !record.is_owned && record.has_data() => {}
            Condition::Failed(..) | Condition::Closed => self.state.close_endpoint(key),
        }
    }

    /// Handles a failed connection request. If the server has accepted it all the same, it is told
    /// not to wait for this side.
    pub fn disown_call(&mut self, key: EndpointKey) {
        let Some(record) = self.state.endpoints.get(key) else { return };
        if let Some(peer) = record.details.as_ref().and_then(|p| self.peers.get_mut(p.acceptor)) {
            peer.send_control(
                ControlMessage::Closed { channel: record.channel, is_aborted: true },
                &mut self.state,
            );
        }
    }
}

impl Peer {
    /// The endpoints that use this connection, and are not closed.
    pub fn endpoints<'a>(
        &self,
        state: &'a State,
    ) -> impl Iterator<Item = (EndpointKey, &'a Record)> + use<'a> {
        let (key, all) = (self.key, self.id().map(|id| state.endpoints.of_peer(id)));
        all.into_iter().flatten().filter(move |(_, record)| record.peer == key)
    }

    /// If the endpoint was made by accepting a client, tells that client so.
    pub fn announce_acceptance(&mut self, key: EndpointKey, state: &mut State) {
        let channel = state.endpoints.channel(key);
        if channel & ACCEPTED == ACCEPTED {
            self.send_control(ControlMessage::Accepted(channel), state);
        }
    }

    /// The peer has accepted a connection request. The control connection to its listener may break
    /// before it delivers that answer.
    pub fn handle_accepted(&mut self, channel: u64, state: &mut State) {
        let key = self.id().and_then(|id| state.endpoints.paired(id, channel));
        match key.and_then(|key| state.endpoints.get_mut(key)) {
            Some(record) => record.details.get_or_insert_default().acceptor = self.key,
            None => self.send_control(
                ControlMessage::Closed { channel: counterpart(channel), is_aborted: true },
                state,
            ),
        }
    }
}

impl State {
    /// Frees what an endpoint holds, and the endpoint itself once it has no handle.
    pub fn close_endpoint(&mut self, key: EndpointKey) {
        self.drop_stream(key);
        self.failures.close(key);
        let endpoints = &mut self.endpoints;
        endpoints.shortcuts.forget(key);
        let Some(record) = endpoints.records.get_mut(key) else { return };
        record.condition = Condition::Closed;
        let (channel, handles, is_peer_gone) =
            (record.channel, record.handles, record.is_peer_gone);
        if let Some(id) = record.address.as_ref().map(Address::id)
            && endpoints.by_channel.get(&(id, channel)) == Some(&key)
        {
            endpoints.vacate((id, channel));
            if is_peer_gone {
                endpoints.forget(id);
            }
        }
        // An endpoint that still waits for its listener stays, so that the answer finds its peer.
        if handles == 0 && endpoints.calls.get(&channel) != Some(&key) {
            endpoints.records.remove(key);
        }
    }

    pub fn close_all_endpoints(&mut self) {
        let keys: Vec<_> = self.endpoints.records.keys().collect();
        keys.into_iter().for_each(|key| self.close_endpoint(key));
    }

    /// Fails the endpoints of a peer whose connection has ended. A peer without an id stands for a
    /// connection request that no listener has answered.
    pub fn fail_endpoints(
        &mut self,
        peer: PeerKey,
        id: Option<PeerId>,
        error: &Error,
        is_orderly: bool,
    ) {
        let endpoints = &mut self.endpoints;
        let keys: Vec<_> = match id {
            Some(id) => endpoints.of_peer(id).map(|(key, _)| key).collect(),
            None => endpoints
                .calls
                .extract_if(|_, key| endpoints.records[*key].peer == peer)
                .map(|(_, key)| key)
                .collect(),
        };
        if !is_orderly && !keys.is_empty() {
            ucs::info!("{error}");
        }
        for key in keys {
            if let Some(record) = self.endpoints.get_mut(key) {
                record.is_peer_gone = true;
            }
            self.fail_endpoint(key, error, is_orderly);
        }
        if let Some(id) = id {
            self.endpoints.forget(id);
        }
    }

    /// Fails an endpoint whose requests have been ended. A stream that has not ended by now is cut
    /// short.
    pub(super) fn fail_endpoint(&mut self, key: EndpointKey, error: &Error, is_orderly: bool) {
        self.endpoints.shortcuts.forget(key);
        let Some(record) = self.endpoints.get_mut(key) else { return };
        match record.condition {
            Condition::Open if record.handles > 0 || record.has_data() => {
                record.condition = Condition::Failed(is_orderly);
                record.details.get_or_insert_default().failure = Some(error.clone());
                if !record.is_owned {
                    self.endpoints.departed.push(key);
                }
                self.cut_stream(key, error);
                self.announce(Event::Failed(key, error.clone()));
            }
            Condition::Open | Condition::Closed => self.close_endpoint(key),
            Condition::Closing => self.cut_stream(key, error),
            Condition::Failed(..) => {}
        }
    }
}
