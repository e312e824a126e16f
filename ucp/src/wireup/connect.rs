//! Getting a peer its lanes: dialing at first use, and choosing among the lanes that opened.

use std::rc::Rc;
use std::time::Duration;

use ucs::{Error, Result, Status};
use uct::{Address, Admission, Connection, Endpoint, Lane, Pace, PeerId, Rma};

use super::release::{Reaction, ReleaseMessage};
use crate::endpoint::{CALLED, Description};
use crate::engine::{Core, EndpointKey, Engine, Lanes, Peer, PeerKey, State, Work};
use crate::protocol::{Allowance, ControlMessage, Credit, Table};
use crate::settings::Report;

/// The size at which lanes are compared for messages.
const TYPICAL_MESSAGE: f64 = 1024.0;

/// How long a peer that a listener connected has to agree to the end of the connection.
const RELEASE_PATIENCE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Dial {
    /// The peer is connected, or nothing needs a connection.
    #[default]
    No,
    Wanted,
    Started,
    /// This worker has agreed to disconnect, and must ask the peer to cancel that.
    CancelDisconnect,
    /// Both sides have agreed to end the connection.
    Disconnect,
}

impl Peer {
    /// Whether the engine must do something for this peer with the transports.
    #[inline]
    pub fn needs_wireup(&self) -> bool {
        matches!(self.dial, Dial::Wanted | Dial::CancelDisconnect | Dial::Disconnect)
            || self.has_pending_error
    }

    fn is_unused(&self, state: &State) -> bool {
        self.is_idle() && self.id().is_some_and(|id| state.endpoints.of_peer(id).next().is_none())
    }

    pub fn propose_release(&mut self, state: &mut State) {
        let is_loop = self
            .lanes
            .as_ref()
            .is_none_or(|lanes| lanes.table.messages.reach == uct::Reach::Worker);
        if self.release.is_due()
            && !is_loop
            && self.is_unused(state)
            && let Some(control) = self.release.propose(&state.pending_disconnects)
        {
            self.send_control(ControlMessage::Release(control), state);
        }
    }

    /// An endpoint that a listener made is closed. The peer may have stopped progressing, and must
    /// not keep the connection's descriptors in use for that.
    pub fn expect_release(&mut self, is_aborted: bool, state: &mut State) {
        if !self.is_addressed && !state.is_published {
            state.deadlines.releases.start((self.key, is_aborted), RELEASE_PATIENCE);
        }
    }

    /// There is something to send, which must not wait for the peer to end the connection.
    #[inline]
    pub fn cancel_release(&mut self, state: &mut State) {
        if self.release.needs_connection() {
            self.dial = Dial::CancelDisconnect;
            state.schedule(self);
        }
    }

    pub fn handle_release(&mut self, control: ReleaseMessage, state: &mut State) {
        match self.release.handle(control, self.is_unused(state), &state.pending_disconnects) {
            Reaction::Nothing => {}
            Reaction::Send(control) => self.send_control(ControlMessage::Release(control), state),
            Reaction::Disconnect => self.dial = Dial::Disconnect,
        }
        self.refresh();
        state.schedule(self);
    }
}

impl Engine {
    /// The peer of an open endpoint. At the endpoint's first use, this starts to connect.
    #[inline]
    pub fn bind(&mut self, endpoint: EndpointKey) -> Result<PeerKey> {
        match self.core.open_peer(endpoint) {
            Some(peer) => Ok(peer.key),
            None => self.bind_slowly(endpoint),
        }
    }

    #[cold]
    fn bind_slowly(&mut self, endpoint: EndpointKey) -> Result<PeerKey> {
        let key = self.core.attach_endpoint(endpoint)?;
        if matches!(self.core.peers[key].dial, Dial::Wanted | Dial::CancelDisconnect) {
            self.wire_up(key);
        }
        self.core.state.endpoints.check_open(endpoint).map(|_| key)
    }

    /// Does what a peer needs of the transports. Returns the number of events.
    #[cold]
    pub fn wire_up(&mut self, key: PeerKey) -> usize {
        let (peer, state) = (&mut self.core.peers[key], &mut self.core.state);
        let why = match (peer.pending_error(), peer.dial, peer.address()) {
            (Some(error), ..) => Err(error),
            (None, Dial::Disconnect, _) => Ok(()),
            (None, Dial::CancelDisconnect, _) => {
                peer.dial = Dial::No;
                let cancel_request = peer.id().zip(peer.release.cancel_request());
                if let Some((id, serial)) = cancel_request {
                    self.transport.request_cancel_disconnect(id, serial);
                }
                return 0;
            }
            (None, _, address) => {
                match address.map_or(Ok(()), |address| self.transport.connect(address)) {
                    Ok(()) => {
                        peer.dial = Dial::Started;
                        return 0;
                    }
                    Err(error) => Err(error),
                }
            }
        };
        // Only while the connection is open does the kernel say whether a helper can still be
        // writing.
        for request in peer.stop_pulls(|_| true, state) {
            peer.work.make().closers.push(request);
        }
        // If the lane has no room for this, the peer learns only that this worker has left.
        peer.fault()
            .and_then(|fault| peer.try_send_control(ControlMessage::FaultReport(fault), Pace::Now));
        if let Some(id) = peer.id() {
            self.transport.disconnect(id);
        }
        self.core.lose_connection(key, why);
        1
    }
}

impl Core {
    /// Adds a peer that has no identity yet.
    pub fn new_peer(&mut self) -> PeerKey {
        self.peers.add()
    }

    fn peer_named(&mut self, id: PeerId, address: &Address) -> PeerKey {
        if let Some(&key) = self.by_id.get(&id) {
            return key;
        }
        let key = self.new_peer();
        self.peers[key].identity = Some((id, address.clone()));
        self.by_id.insert(id, key);
        key
    }

    /// Ties an endpoint to the peer of its address, and marks that as wanting a connection.
    pub fn attach_endpoint(&mut self, key: EndpointKey) -> Result<PeerKey> {
        let address =
            self.state.endpoints.check_open(key)?.address.clone().ok_or(Status::NotConnected)?;
        let peer = self.peer_named(address.id(), &address);
        self.state.endpoints.attach(key, peer);
        self.peers[peer].is_addressed |= self.state.endpoints.channel(key) & CALLED == 0;
        self.peers[peer].want_connection(&mut self.state);
        Ok(peer)
    }

    /// Ends a connection without the peer's agreement, if the peer can have no use for it. The peer
    /// has no endpoint that is not paired with one here, since it was never given this worker's
    /// address.
    pub fn release_unanswered(&mut self, key: PeerKey, is_aborted: bool) {
        let (Some(peer), state) = (self.peers.get_mut(key), &mut self.state) else { return };
        let is_needed =
            |work: &Work| work.has_own_requests() || !is_aborted && !work.control_queue.is_empty();
        if peer.lanes.as_ref().is_some_and(|lanes| lanes.table.messages.reach != uct::Reach::Worker)
            && peer.dial == Dial::No
            && !(peer.is_addressed || state.is_published || state.endpoints.has_calls())
            && peer.id().is_some_and(|id| state.endpoints.of_peer(id).next().is_none())
            && peer.sends.is_empty()
            && !peer.work.has(is_needed)
        {
            peer.dial = Dial::Disconnect;
            state.schedule(peer);
        }
    }

    /// Takes a new connection into use.
    pub fn adopt(&mut self, connection: Connection) -> PeerKey {
        let Connection { peer: id, address, lanes, granted, received, .. } = connection;
        let key = self.peer_named(id, &address);
        let (peer, state) = (&mut self.peers[key], &mut self.state);
        state.endpoints.share_address(&address);
        if peer.address() == Some(&address) {
            peer.identity = Some((id, address));
        }
        (peer.credit, peer.allowance) =
            (Credit::new(received as usize), Allowance::new(granted as usize));
        let tables = state.tables.len();
        (peer.lanes, peer.dial) = (state.choose_lanes(lanes), Dial::No);
        if state.tables.len() > tables && state.context.0.settings.print_protocols == Report::Yes {
            state.unreported.push(key);
        }
        match peer.lanes {
            Some(_) => state.connections += 1,
            None => {
                let why = format!(
                    "cannot reach {id}: no transport in common carries messages; check UCX_TLS"
                );
                peer.fail_soon(Error::new(Status::Unreachable, why), state);
            }
        }
        peer.refresh();
        state.schedule(peer);
        key
    }

    /// A listener has answered an endpoint's connection request. What the endpoint has queued moves
    /// to its real peer.
    pub fn handle_answer(&mut self, call: u64, answer: Result<Admission>) {
        let Some((endpoint, waiting)) = self.state.endpoints.take_call(call) else { return };
        let Admission { address, from, to, .. } = match answer {
            Ok(admission) => admission,
            Err(error) => {
                self.disown_call(endpoint);
                return self.lose_connection(waiting, Err(error));
            }
        };
        let key = self.peer_named(address.id(), &address);
        self.state.endpoints.set_sockets(endpoint, from, to);
        self.state.endpoints.resolve(endpoint, address, key);
        let Some(mut waiting) = self.peers.remove(waiting, &mut self.state) else { return };
        let (peer, state) = (&mut self.peers[key], &mut self.state);
        peer.want_connection(state);
        peer.fences += waiting.fences;
        peer.unfenced |= waiting.unfenced;
        waiting.sends.for_each(|request| peer.enqueue(request, state));
        waiting
            .work
            .make()
            .control_queue
            .drain(..)
            .for_each(|control| peer.send_control(control, state));
    }
}

impl Peer {
    pub fn want_connection(&mut self, state: &mut State) {
        if let Some(control) = self.release.withdraw() {
            self.send_control(ControlMessage::Release(control), state);
        }
        self.cancel_release(state);
        if self.lanes.is_none() && self.dial == Dial::No {
            self.dial = Dial::Wanted;
            state.schedule(self);
        }
    }
}

impl State {
    /// The fastest lane for messages, and the fastest that reaches any memory.
    fn choose_lanes(&mut self, mut lanes: Vec<Lane>) -> Option<Lanes> {
        let mut take_best = |price: fn(&uct::Capabilities) -> Option<f64>| {
            let prices = lanes
                .iter()
                .enumerate()
                .filter_map(|(index, lane)| Some((index, price(lane.capabilities())?)));
            prices.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| lanes.swap_remove(index))
        };
        let messages = take_best(|lane| {
            let costs = lane.costs;
            lane.carries_messages()
                .then(|| costs.latency + costs.overhead + TYPICAL_MESSAGE / costs.bandwidth)
        })?;
        // A pull needs the shared control words to learn of revocations.
        let can_pull = messages.control_words().is_some();
        let bulk = take_best(|lane| (lane.rma == Rma::Any).then(|| 1.0 / lane.costs.bandwidth))
            .filter(|_| can_pull);
        let own = Some(*messages.capabilities())
            .filter(|lane| can_pull && lane.rma == Rma::Any || lane.rma == Rma::Registered);
        let table = self.table_for(
            *messages.capabilities(),
            bulk.as_ref().map(|lane| *lane.capabilities()).or(own),
        );
        Some(Lanes { messages, bulk: bulk.map(Box::new), counters: table.counters.clone(), table })
    }

    /// Switches lanes whose adapter has failed to the protocols that need only messages. An RTS
    /// keeps its layout, since some are in flight.
    pub fn fail_over(&mut self, lanes: &mut Lanes, transport: &'static str) {
        let mut messages = lanes.table.messages;
        messages.transport = transport;
        lanes.table = self.table_for(messages, None);
        lanes.counters = lanes.table.counters.clone();
    }

    fn table_for(
        &mut self,
        messages: uct::Capabilities,
        bulk: Option<uct::Capabilities>,
    ) -> Rc<Table> {
        if let Some(table) =
            self.tables.iter().find(|table| (table.messages, table.bulk) == (messages, bulk))
        {
            return table.clone();
        }
        let table = Rc::new(Table::new(messages, bulk, &self.context.0.settings));
        self.tables.push(table.clone());
        table
    }
}

impl Engine {
    /// What a peer uses, once it is connected.
    pub fn describe(&self, key: PeerKey) -> Option<Description> {
        let peer = self.core.peers.get(key)?;
        Some(Description::new(&peer.lanes.as_ref()?.table, self.transport.passed_over(peer.id()?)))
    }

    /// Logs the tables that are new, if the settings ask for that.
    #[cold]
    pub fn report_tables(&mut self) {
        for key in std::mem::take(&mut self.core.state.unreported) {
            if let Some(description) = self.describe(key) {
                ucs::log::report(description);
            }
        }
    }
}
