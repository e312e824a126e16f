//! Making, closing and failing endpoints.

use std::net::SocketAddr;

use ucs::{Error, Result, Status};
use uct::{Address, ConnectionRequest, PeerId};

use super::table::{CALLED, Condition, Record};
use crate::engine::internal::{self, Purpose};
use crate::engine::{Core, EndpointKey, Engine, Event, Peer, PeerKey, State};
use crate::protocol::Note;
use crate::request::{FlushKind, Task};

impl Engine {
    pub fn create_endpoint(&mut self, address: &Address) -> Result<EndpointKey> {
        if !self.core.by_id.contains_key(&address.id()) {
            self.transport.can_reach(address)?;
        }
        Ok(self.core.state.endpoints.create(address))
    }

    pub fn call(&mut self, listener: SocketAddr, client_id: u64) -> Result<EndpointKey> {
        let (call, waiting) = (self.transport.call(listener, client_id)?, self.core.new_peer());
        Ok(self.core.state.endpoints.call(call, waiting))
    }

    pub fn accept(&mut self, request: ConnectionRequest) -> EndpointKey {
        let key = self.core.state.endpoints.accept(&request.address, request.call);
        self.core.state.endpoints.set_sockets(key, request.to, request.from);
        request.accept();
        // If the client cannot be reached, the endpoint fails like any other.
        let _ = self.bind(key);
        self.disturb();
        key
    }
}

impl Core {
    /// Counts a handle out. An endpoint that the application made closes with its last one.
    pub fn release_endpoint(&mut self, key: EndpointKey) {
        let Some(record) = self.state.endpoints.get_mut(key) else { return };
        record.handles = record.handles.saturating_sub(1);
        match record.condition {
            _ if record.handles > 0 => {}
            Condition::Open if record.is_owned => {
                self.post_flush(
                    internal::empty_request(Purpose::Background, Task::Committed),
                    key,
                    FlushKind::Close,
                );
            }
            Condition::Open | Condition::Closing => {}
            Condition::Failed(..) | Condition::Closed => self.state.close_endpoint(key),
        }
    }

    /// Closes an endpoint at once. Its requests complete as cancelled.
    pub fn abort_endpoint(&mut self, key: EndpointKey) {
        let Self { peers, state, .. } = self;
        match state
            .endpoints
            .get(key)
            .filter(|record| !matches!(record.condition, Condition::Closed))
            .and_then(|record| peers.get_mut(record.peer))
        {
            Some(peer) => {
                peer.abort_endpoint(key, Status::Canceled, 0, state);
                peer.announce_close(key, state);
            }
            None => state.close_endpoint(key),
        }
    }
}

impl Peer {
    /// Closes an endpoint that has nothing more to send, and tells its counterpart.
    pub fn announce_close(&mut self, key: EndpointKey, state: &mut State) {
        let channel = state.endpoints.channel(key);
        state.close_endpoint(key);
        self.note(Note::Closed(channel), state);
        self.release.endpoint_closed();
        state.attend(self);
    }

    /// The peer has closed an endpoint. That ends its counterpart's stream, and ends the counterpart
    /// itself if the two were made as one connection.
    pub fn hear_closed(&mut self, channel: u64, state: &mut State) {
        let Some(key) = self.id.and_then(|id| state.endpoints.paired(id, channel)) else { return };
        let error = Error::new(Status::ConnectionReset, "the peer has closed its endpoint");
        if channel & CALLED != 0 {
            self.release.endpoint_closed();
            state.fail_endpoint(key, &error, true);
        } else {
            state.end_stream(key, &error);
            let is_abandoned = |r: &Record| {
                r.handles == 0 && !r.is_owned && r.stream.as_ref().is_none_or(|s| s.is_drained())
            };
            if state.endpoints.get(key).is_some_and(is_abandoned)
                && !state.endpoints.has_requests(key)
                && self.sends.is_empty()
            {
                state.close_endpoint(key);
            }
        }
    }
}

impl State {
    /// Frees what an endpoint holds, and the endpoint itself once it has no handle.
    pub fn close_endpoint(&mut self, key: EndpointKey) {
        self.drop_stream(key);
        let endpoints = &mut self.endpoints;
        let Some(record) = endpoints.records.get_mut(key) else { return };
        (record.condition, record.open_peer) = (Condition::Closed, PeerKey::default());
        if let Some(address) = &record.address
            && endpoints.by_channel.get(&(address.id(), record.channel)) == Some(&key)
        {
            endpoints.by_channel.remove(&(address.id(), record.channel));
        }
        // One that still waits for its listener stays, so that the answer finds its peer.
        if record.handles == 0 && endpoints.calls.get(&record.channel) != Some(&key) {
            endpoints.records.remove(key);
        }
    }

    pub fn close_all_endpoints(&mut self) {
        let keys: Vec<_> = self.endpoints.records.keys().collect();
        keys.into_iter().for_each(|key| self.close_endpoint(key));
    }

    /// Fails the endpoints of a peer whose connection has ended. One that has no name was a call.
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
        keys.into_iter().for_each(|key| self.fail_endpoint(key, error, is_orderly));
        id.into_iter().for_each(|id| self.endpoints.forget(id));
    }

    fn fail_endpoint(&mut self, key: EndpointKey, error: &Error, is_orderly: bool) {
        let Some(record) = self.endpoints.get_mut(key) else { return };
        let has_data = record.stream.as_ref().is_some_and(|stream| !stream.is_drained());
        match record.condition {
            Condition::Open if record.handles > 0 || has_data => {
                (record.condition, record.open_peer) =
                    (Condition::Failed(error.clone(), is_orderly), PeerKey::default());
                self.end_stream(key, error);
                self.announce(Event::Failed(key, error.clone()));
            }
            Condition::Open | Condition::Closed => self.close_endpoint(key),
            Condition::Failed(..) | Condition::Closing => {}
        }
    }
}
