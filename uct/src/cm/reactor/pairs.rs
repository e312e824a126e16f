//! The workers of a context, their pairs, and the connections of those.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ucs::packed::PackedMap;
use ucs::{Error, Status};

use super::async_workers::AsyncWorkers;
use super::conns::{Conns, Owner};
use super::effects::Effects;
use super::pair_state::{Active, PairState, Parked};
use crate::api::{Address, PeerId, SessionId};
use crate::cm::control::{Controls, PeerContext};
use crate::cm::message::{Message, RemainderPiece};
use crate::cm::network::{DialTarget, Route, no_route};
use crate::cm::pair::Pair;
use crate::cm::redial::Redial;
use crate::cm::{
    ConnId, DataLane, Delivery, Notice, PairKey, Periodic, Registration, Session, SessionFlag,
    Socket, malformed,
};

pub(super) struct Pairs {
    pub conns: Conns,
    workers: HashMap<PeerId, (Arc<Registration>, Address)>,
    /// The entries are boxed, since half of a table may be empty.
    pairs: HashMap<PairKey, Box<PairState>>,
    parked: PackedMap<PairKey, Parked>,
    controls: Controls,
    /// The context of each first dialing that has ended since this was last taken.
    dialed: Vec<u64>,
}

impl Pairs {
    pub fn new(conns: Conns) -> Self {
        let (workers, pairs, parked, controls, dialed) = Default::default();
        Self { conns, workers, pairs, parked, controls, dialed }
    }

    pub fn add_worker(&mut self, worker: Arc<Registration>, address: Address) {
        self.workers.insert(worker.id, (worker, address));
    }

    pub fn remove_worker(&mut self, worker: PeerId) {
        let Some((_, address)) = self.workers.remove(&worker) else { return };
        let whole = self.pairs.values().filter_map(|state| state.active.as_ref());
        for active in whole.chain(self.parked.values().map(|parked| &parked.active)) {
            if active.session.key().worker == worker {
                let key = active.control_key(&address);
                self.controls.send(key, &active.closed(), &mut self.conns);
                self.controls.detach(key, &mut self.conns);
            }
        }
        let removed = self.pairs.extract_if(|key, _| key.worker == worker);
        self.dialed.extend(removed.filter_map(|(_, state)| state.paced));
        self.parked.retain(|key| key.worker != worker);
        self.conns.close_all_of(worker);
    }

    pub fn worker(&self, id: PeerId) -> Option<&Registration> {
        self.workers.get(&id).map(|(worker, _)| &**worker)
    }

    pub fn worker_count(&self) -> usize {
        self.workers.len()
    }

    pub fn address(&self, worker: PeerId) -> Option<&Address> {
        self.workers.get(&worker).map(|(_, address)| address)
    }

    pub fn notify(&self, worker: PeerId, notice: Notice) {
        if let Some(worker) = self.worker(worker) {
            worker.mailbox.post(notice);
        }
    }

    /// The state of a pair that is not parked.
    pub fn state(&mut self, key: PairKey) -> Option<&mut PairState> {
        self.pairs.get_mut(&key).map(Box::as_mut)
    }

    pub fn keys(&self) -> Vec<PairKey> {
        let parked = self.parked.values().map(|parked| parked.active.session.key());
        self.pairs.keys().copied().chain(parked).collect()
    }

    /// The sending side of a pair's lane, if that has a data connection or is getting one.
    pub fn data_lane(&mut self, key: PairKey) -> Option<&mut dyn DataLane> {
        self.state(key)?.active.as_mut()?.lane.data_lane()
    }

    /// A pair's data connection, with its socket and its session.
    pub fn data_connection(&mut self, key: PairKey) -> Option<(ConnId, Arc<Socket>, Session)> {
        let state = self.pairs.get(&key)?;
        let (id, session) = (state.pair.conn()?, &state.active.as_ref()?.session);
        let conn = self.conns.get(id).ok().filter(|conn| conn.owner == Owner::Lane(key))?;
        Some((id, conn.channel.link.socket()?.clone(), session.clone()))
    }

    /// Tells a pair that one of its connections has failed.
    pub fn lose(&mut self, key: PairKey, conn: ConnId, error: Error) {
        self.drive(key, |pair, effects| pair.lost(conn, error, effects));
    }

    /// Ends a session at its worker's request.
    pub fn release(&mut self, key: PairKey, session: SessionId) {
        self.drive(key, |pair, effects| {
            if let Some(worker) = effects.worker.handle.get() {
                worker.drop_remainder(key.peer, session);
            }
            pair.release(session, effects)
        })
    }

    /// Stops watching a pair's connection for a moment, because the worker is reading it.
    pub fn unwatch_socket(&mut self, key: PairKey) {
        if let Some(conn) = self.pairs.get(&key).and_then(|state| state.pair.conn()) {
            self.conns.unwatch_data_connection(conn, key);
        }
    }

    /// Watches a pair's connection for its end. Unlike `push`, this does not wake the worker.
    pub fn watch_socket(&mut self, key: PairKey) {
        if let Some(conn) = self.pairs.get(&key).and_then(|state| state.pair.conn()) {
            self.conns.watch_data_connection(conn, false);
        }
    }

    /// Gives an input to a pair. The pair is created on demand, and removed when it has no state
    /// left.
    pub fn drive(&mut self, key: PairKey, input: impl FnOnce(&mut Pair, &mut Effects<'_>)) {
        let Some((worker, address)) = self.workers.get(&key.worker) else { return };
        let state = self.pairs.entry(key).or_insert_with(|| match self.parked.remove(&key) {
            Some(parked) => parked.unpark(&self.conns.network).into(),
            None => PairState::new(Pair::new(key)).into(),
        });
        let PairState { pair, active, redial, paced } = &mut **state;
        let (conns, controls) = (&mut self.conns, &mut self.controls);
        input(pair, &mut Effects { conns, key, worker, address, controls, active, redial });
        self.dialed.extend(paced.take_if(|_| !pair.is_dialing()));
        if pair.is_idle() {
            self.pairs.remove(&key);
        } else if let Some(parked) = state.park(&self.conns.network) {
            self.pairs.remove(&key);
            self.parked.insert(key, parked);
        }
    }

    /// Connects a worker to a peer if that is still wanted, and reports the peer's context to
    /// [`take_dialed`](Self::take_dialed) once the dialing is over.
    pub fn connect_paced(&mut self, worker: PeerId, peer: &Address, is_wanted: bool) {
        if is_wanted {
            self.connect(worker, peer, None);
        }
        match self.state(PairKey { worker, peer: peer.id() }) {
            Some(state) if state.pair.is_dialing() && state.paced.is_none() => {
                state.paced = Some(peer.context_id())
            }
            _ => self.dialed.push(peer.context_id()),
        }
    }

    pub fn take_dialed(&mut self) -> Option<u64> {
        self.dialed.pop()
    }

    pub fn contains(&self, key: PairKey) -> bool {
        self.pairs.contains_key(&key) || self.parked.contains_key(&key)
    }

    /// Connects a worker to a peer. `open` is a connection to the peer that is there
    /// already.
    pub fn connect(&mut self, worker: PeerId, peer: &Address, open: Option<ConnId>) {
        let Some((registration, _)) = self.workers.get(&worker) else { return };
        let mut routes = self.conns.network.routes(registration.transports, peer);
        if let Some(conn) = open {
            let after_local =
                routes.iter().take_while(|route| matches!(route, Route::Local(_))).count();
            routes.insert(after_local, Route::Open(conn));
        }
        let key = PairKey { worker, peer: peer.id() };
        if routes.is_empty() && !self.contains(key) {
            let error = no_route(registration.transports, peer);
            return registration.mailbox.post(Notice::Unreachable(peer.id(), error));
        }
        let target = DialTarget { secret: peer.secret(), routes: routes.into() };
        self.drive(key, |pair, effects| {
            if pair.is_engaged() {
                effects.redial.report_again();
            } else {
                *effects.redial = Redial::new(peer.place(), None, false);
            }
            pair.connect(target, effects)
        });
    }

    /// Writes a lane's backlog, and watches its socket for room for as long as there is one.
    pub fn push(&mut self, key: PairKey) {
        let Some(PairState { pair, active: Some(active), .. }) = self.state(key) else { return };
        if let Some((conn, lane)) = pair.conn().zip(active.lane.data_lane()) {
            let has_backlog = lane.push();
            self.conns.watch_data_connection(conn, has_backlog);
        }
        // This may have completed operations that the worker waits for.
        if let Some(worker) = self.worker(key.worker) {
            worker.mailbox.wake();
        }
    }

    /// Handles the message that follows a handshake. `ours` is the index that this side has sent.
    pub fn handle_resume(&mut self, key: PairKey, conn: ConnId, ours: u8, message: Message) {
        let Message::Resume(theirs) = message else { return self.lose(key, conn, malformed()) };
        self.drive(key, |pair, effects| {
            if let Err(error) = effects.use_connection(pair, conn, ours.max(theirs)) {
                pair.end(error, effects);
            }
        });
        self.push(key);
        self.wake_peer(key);
    }

    pub fn handle_control(&mut self, peer: PeerContext, conn: ConnId, message: Message) {
        let (Message::Closed { session, .. } | Message::Redial(session)) = message else {
            if let Err(error) = self.controls.handle(peer, conn, &message, &mut self.conns) {
                self.lose_control(peer, conn, error);
            }
            return;
        };
        let Some(key) = self.controls.pair(peer, session) else { return };
        self.drive(key, |pair, effects| {
            let (Message::Closed { is_unused, .. }, Some(active)) = (message, &effects.active)
            else {
                return pair.unpark(Error::new(Status::IoError, "its lane has failed"), effects);
            };
            active.session.set(SessionFlag::UnusedByPeer, is_unused);
            effects.detach();
            let why = format!("{} has closed its connection", key.peer);
            pair.end(Error::new(Status::ConnectionReset, why), effects);
        });
    }

    /// The worker of a session that is attached to a control connection.
    pub fn worker_of(&self, peer: PeerContext, session: SessionId) -> Option<PeerId> {
        self.controls.pair(peer, session).map(|key| key.worker)
    }

    /// Wakes the peer if its lane has asked for that. A session that has no control connection yet
    /// does it when it gets one.
    pub fn wake_peer(&mut self, key: PairKey) {
        let parked = self.parked.get(&key).map(|parked| &parked.active);
        let active = parked.or_else(|| self.pairs.get(&key)?.active.as_ref());
        let Some((active, (_, address))) = active.zip(self.workers.get(&key.worker)) else {
            return;
        };
        let (peer, session) = active.control_key(address);
        if active.session.is(SessionFlag::WakesPeer) && self.controls.pair(peer, session).is_some()
        {
            active.session.set(SessionFlag::WakesPeer, false);
            self.controls.send((peer, session), &Message::Wake(session), &mut self.conns);
        }
    }

    /// Suspects the peers of all sessions that a failed control connection had.
    pub fn lose_control(&mut self, peer: PeerContext, conn: ConnId, error: Error) {
        let lost_at = self.conns.get(conn).ok().and_then(|conn| conn.channel.liveness.lost_at);
        for key in self.controls.lose(peer, conn, &mut self.conns) {
            self.drive(key, |pair, effects| {
                effects.redial.lose(lost_at);
                pair.unpark(error.clone(), effects);
            });
        }
    }

    /// Moves a session's messages to the lane at `lane_index`. Both sides then dial, since only one of
    /// them may be able to.
    pub fn fail_over(
        &mut self,
        (key, id): (PairKey, SessionId),
        lane_index: u8,
        cause: Error,
        should_log: bool,
    ) {
        self.drive(key, |pair, effects| {
            let Some(lane) = effects.lane(id) else { return };
            match lane.fail_over(lane_index, should_log.then(|| cause.clone())) {
                Ok(()) => {
                    effects.tell_peer(|active| Message::Redial(active.session.agreed));
                    pair.unpark(cause, effects);
                }
                Err(error) => pair.end(error, effects),
            }
        });
    }

    /// Dials a parked peer that has not answered over RDMA for `silence`, to find out whether it is
    /// alive.
    pub fn probe_peer(&mut self, (key, id): (PairKey, SessionId), silence: Duration) {
        self.drive(key, |pair, effects| {
            if effects.lane(id).is_some() && pair.parked().is_some() {
                effects.redial.note_silence(silence);
                let cause = Error::new(Status::EndpointTimeout, "its adapter does not answer");
                pair.unpark(cause, effects);
            }
        });
    }

    /// Stops the dialing that `probe_peer` began, because RDMA reaches the peer again. The peer's
    /// process may be stopped, in which case it would answer no dial.
    pub fn cancel_probe(&mut self, (key, id): (PairKey, SessionId)) {
        self.drive(key, |pair, effects| {
            if effects.lane(id).is_some_and(|lane| lane.watches_peer()) {
                pair.stay_parked(effects);
                if let Some(active) = effects.active {
                    active.session.set(SessionFlag::Suspected, false);
                }
            }
        });
    }

    /// Has each transport check its lanes, and sets the timer again for as long as any has some.
    /// Idle lanes need no timer if the service thread is sure to learn of their worker's next call.
    pub fn check_lanes(&mut self, async_workers: &mut AsyncWorkers) {
        for (worker, _) in self.workers.values() {
            let (network, keeps_alive) =
                (&self.conns.network, async_workers.keeps_alive(worker.id));
            let checked =
                worker.connectors.iter().map(|(_, it)| it.check_lanes(network, keeps_alive));
            let outcome = checked.max().unwrap_or(Periodic::NoLanes);
            if outcome == Periodic::Progressed {
                worker.mailbox.wake();
            }
            let can_pause = outcome == Periodic::Idle && async_workers.pause_checks(worker.id);
            if outcome != Periodic::NoLanes && !can_pause {
                async_workers.pause_probes(worker.id);
                self.conns.check_lanes_soon();
            }
        }
        self.pairs.shrink_to(4 * self.pairs.len());
        self.conns.shrink();
    }

    /// Moves the departure of a pair's lane on, and returns how far it is. `None` if the pair has
    /// no lane that could lose messages, or if the peer has left too.
    pub fn leave_lane(&mut self, key: PairKey) -> Option<Delivery> {
        let mut delivery = None;
        self.drive(key, |pair, effects| {
            let Some(active) = effects.active else { return };
            let (session, lane) = (active.session.agreed, &mut active.lane);
            if pair.conn().is_none() && lane.data_lane().is_some_and(|it| it.has_peer_left(session))
            {
                return;
            }
            delivery = Some(lane.leave(session));
            // The end of a TCP connection alone would make the peer dial this process.
            if delivery == Some(Delivery::Complete) && active.is_repairable() {
                effects.tell_peer(Active::closed);
            }
        });
        delivery
    }

    /// Keeps a piece of a departing peer's remainder. Returns whether the worker still has that
    /// session, or `None` if the piece is refused. The peer tries again after a refusal, and by
    /// then the messages of a failed RDMA lane have moved to TCP.
    pub fn keep_remainder(&mut self, worker: PeerId, piece: &RemainderPiece) -> Option<bool> {
        let key = PairKey { worker, peer: piece.from };
        if self.parked.contains_key(&key) {
            return None;
        }
        let state = self.state(key);
        let state = state.filter(|state| state.pair.has_session(piece.session));
        let Some(Active { session, lane }) = state.and_then(|it| it.active.as_mut()) else {
            return Some(false);
        };
        let is_read = lane.data_lane().is_some() && !lane.has_successor();
        (is_read && session.add_to_remainder(piece)).then_some(true)
    }
}
