//! The workers of a context, their pairs, and the control connections of those.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use ucs::packed::PackedMap;
use ucs::{Error, Status};

use super::conns::ControlConnections;
use super::effects::Effects;
use super::pair_state::{PairState, Parked};
use crate::api::{Address, PeerId, SessionId};
use crate::cm::command::PairKey;
use crate::cm::message::RemainderPiece;
use crate::cm::network::no_route;
use crate::cm::pair::Pair;
use crate::cm::redial::Redial;
use crate::cm::route::{DialTarget, Route};
use crate::cm::{BackupEvent, ConnId, Delivery, Notice, Periodic, Registration};

pub(super) struct Pairs {
    pub conns: ControlConnections,
    workers: HashMap<PeerId, (Arc<Registration>, Address)>,
    /// The entries are boxed, since half of a table may be empty.
    pairs: HashMap<PairKey, Box<PairState>>,
    parked: PackedMap<PairKey, Parked>,
}

impl Pairs {
    pub fn new(conns: ControlConnections) -> Self {
        let (workers, pairs, parked) = Default::default();
        Self { conns, workers, pairs, parked }
    }

    pub fn add_worker(&mut self, worker: Arc<Registration>, address: Address) {
        self.workers.insert(worker.id, (worker, address));
    }

    pub fn remove_worker(&mut self, worker: PeerId) {
        self.workers.remove(&worker);
        self.pairs.retain(|key, _| key.worker != worker);
        self.parked.retain(|key| key.worker != worker);
        self.conns.close_all_of(worker);
    }

    pub fn worker(&self, id: PeerId) -> Option<&Registration> {
        self.workers.get(&id).map(|(worker, _)| &**worker)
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
        let parked = self.parked.values().map(|parked| parked.session.key());
        self.pairs.keys().copied().chain(parked).collect()
    }

    /// Tells a pair that one of its control connections has failed.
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

    /// Stops watching a pair's control connection for a moment, because the worker is reading it.
    pub fn unwatch_socket(&mut self, key: PairKey) {
        let state = self.pairs.get(&key).filter(|state| state.repair.is_some());
        if let Some(conn) = state.and_then(|state| state.pair.conn()) {
            self.conns.unwatch_session_socket(conn, key);
        }
    }

    /// Gives an input to a pair. The pair is created on demand, and removed when it has no state
    /// left.
    pub fn drive(&mut self, key: PairKey, input: impl FnOnce(&mut Pair, &mut Effects<'_>)) {
        let Some((worker, address)) = self.workers.get(&key.worker) else { return };
        let state = self.pairs.entry(key).or_insert_with(|| match self.parked.remove(&key) {
            Some(parked) => parked.unpark(key, &self.conns.network).into(),
            None => {
                let (session, repair, goodbye, redial) = Default::default();
                let pair = Pair::new(key.worker, key.peer);
                PairState { pair, session, repair, goodbye, redial }.into()
            }
        });
        let (PairState { pair, session, repair, goodbye, redial }, conns) =
            (&mut **state, &mut self.conns);
        input(pair, &mut Effects { conns, key, worker, address, session, repair, goodbye, redial });
        if pair.is_idle() {
            self.pairs.remove(&key);
        } else if pair.parked().is_some()
            && let Some(state) = self.pairs.remove(&key)
        {
            match state.park(&self.conns.network) {
                Ok(parked) => _ = self.parked.insert(key, parked),
                Err(state) => _ = self.pairs.insert(key, state),
            }
        }
    }

    pub fn contains(&self, key: PairKey) -> bool {
        self.pairs.contains_key(&key) || self.parked.contains_key(&key)
    }

    /// Connects a worker to a peer. `open` is a control connection to the peer that is there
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
        let Some(PairState { pair, repair: Some(repair), .. }) =
            self.pairs.get_mut(&key).map(Box::as_mut)
        else {
            return;
        };
        if let Some(conn) = pair.conn() {
            self.conns.watch_session_socket(conn, repair.push());
        }
        // This may have completed operations that the worker waits for.
        if let Some((worker, _)) = self.workers.get(&key.worker) {
            worker.mailbox.wake();
        }
    }

    /// Fails a session's messages over to TCP, and dials the peer if the session is parked.
    pub fn fail_over(&mut self, (key, id): (PairKey, SessionId), cause: Error, should_log: bool) {
        self.drive(key, |pair, effects| {
            match effects
                .backup_lane(id)
                .map(|lane| lane.fail_over(should_log.then(|| cause.clone())))
            {
                Some(Ok(())) => pair.unpark(cause, effects),
                Some(Err(error)) => pair.end(error, effects),
                None => {}
            }
        });
        self.push(key);
    }

    /// Dials a parked peer that has not answered over RDMA for `silence`, to find out whether it is
    /// alive.
    pub fn probe_peer(&mut self, (key, id): (PairKey, SessionId), silence: Duration) {
        self.drive(key, |pair, effects| {
            if effects.backup_lane(id).is_some() && pair.parked().is_some() {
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
            if effects.backup_lane(id).is_some_and(|lane| !lane.has_failed_over()) {
                pair.stay_parked(effects);
            }
        });
    }

    /// Reads a control connection if it holds a backup lane, and returns whether it holds one.
    pub fn read_backup_lane(&mut self, key: PairKey, conn: ConnId) -> bool {
        let Some(PairState { repair: Some(repair), session: Some(session), .. }) =
            self.pairs.get_mut(&key).map(Box::as_mut)
        else {
            return false;
        };
        let Some(lane) = repair.backup_lane() else { return false };
        match (lane.next_event(), lane.has_failed_over()) {
            (BackupEvent::Nothing, false) => {}
            (BackupEvent::Nothing, true) => self.push(key),
            (BackupEvent::Park, _) => self.drive(key, |pair, effects| pair.park(effects)),
            (BackupEvent::Takeover(lane), _) => {
                let notice = Notice::FailedOver(session.clone(), lane);
                self.notify(key.worker, notice);
                if let Ok(conn) = self.conns.get(conn) {
                    conn.is_backup = false;
                }
                self.push(key);
            }
            (BackupEvent::Broken(error), _) => self.lose(key, conn, error),
            (BackupEvent::End(error), _) => {
                self.drive(key, |pair, effects| pair.end(error, effects))
            }
        }
        true
    }

    /// Has each transport check its lanes, and sets the timer again for as long as any has some.
    pub fn check_lanes(&mut self) {
        for (worker, _) in self.workers.values() {
            let checked =
                worker.connectors.iter().map(|(_, it)| it.check_lanes(&self.conns.network));
            let outcome = checked.max().unwrap_or(Periodic::NoLanes);
            if outcome == Periodic::Progressed {
                worker.mailbox.wake();
            }
            if outcome != Periodic::NoLanes {
                self.conns.check_lanes_soon();
            }
        }
        self.pairs.shrink_to(4 * self.pairs.len());
        self.conns.shrink();
    }

    /// Moves the departure of a pair's lane on, and returns how far it is. `None` if the pair has
    /// no lane that could lose messages, or if the peer has left too.
    pub fn leave_lane(&mut self, key: PairKey) -> Option<Delivery> {
        if let Some(state) = self.pairs.get_mut(&key) {
            let (session, repair) = (state.session.as_ref()?.agreed, state.repair.as_mut()?);
            let has_left = state.pair.conn().is_none() && repair.has_peer_left(session);
            return (!has_left).then(|| repair.leave(session));
        }
        let mut parked = self.parked.remove(&key)?;
        let delivery = parked.repair.leave(parked.session.agreed);
        self.parked.insert(key, parked);
        Some(delivery)
    }

    /// Keeps a piece of a departing peer's remainder. Returns whether the worker still has that
    /// session, or `None` if the piece is refused. The peer tries again after a refusal, and by
    /// then the messages of a failed RDMA lane have moved to TCP.
    pub fn keep_remainder(&mut self, worker: PeerId, piece: &RemainderPiece) -> Option<bool> {
        let state = self.state(PairKey { worker, peer: piece.from });
        match state.filter(|state| state.pair.has_session(piece.session)) {
            Some(PairState { session: Some(session), repair: Some(repair), .. }) => {
                (repair.backup_lane().is_none() && session.add_to_remainder(piece)).then_some(true)
            }
            _ => Some(false),
        }
    }
}
