//! The service thread's loop: it turns commands, socket events and timers into inputs of the
//! [pairs](super::pair), and carries out their effects.

mod backup_lane;
mod conns;
mod departures;
mod effects;
mod pacing;
mod service_requests;
mod watch;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::event::{Event, Interest};
use ucs::packed::PackedMap;
use ucs::{Error, Result};

pub(super) use self::conns::{ControlConnection, ControlConnections, Owner, Timer};
use self::effects::Effects;
use super::message::Message;
use super::pair::{Pair, Route, Target};
use super::redial::Redial;
use super::service::{Inbox, PairKey};
use super::unauthenticated::Acceptors;
use super::{
    Command, ConnId, Goodbye, Network, Notice, Registration, Repair, Session, Watched, network,
};
use crate::{Address, PeerId};

/// The event token of the inbox. No control connection has this id.
const INBOX_TOKEN: u64 = 0;

struct PairState {
    pair: Pair,
    session: Option<Session>,
    repair: Option<Box<dyn Repair>>,
    goodbye: Option<Goodbye>,
    redial: Redial,
}

pub(super) struct Reactor {
    pub conns: ControlConnections,
    pub acceptors: Acceptors,
    pub workers: HashMap<PeerId, (Arc<Registration>, Address)>,
    /// The entries are boxed, since half of a table may be empty.
    pairs: HashMap<PairKey, Box<PairState>>,
    parked: PackedMap<PairKey, backup_lane::Parked>,
    service_requests: service_requests::ServiceRequests,
    departures: departures::Departures,
    /// The connections, each as a worker and a peer, that pacing has not let start yet.
    to_connect: VecDeque<(PeerId, Address)>,
    pacing: pacing::Pacing,
    watched: HashMap<ConnId, Arc<dyn Watched>>,
}

impl Reactor {
    pub fn new(
        inbox: Arc<Inbox>,
        network: Arc<Network>,
        devices: &[Arc<dyn Watched>],
    ) -> Result<Self> {
        let conns = ControlConnections::new(inbox, network)?;
        conns.events.watch(&conns.inbox.signal, Interest::Read, INBOX_TOKEN)?;
        let watched: HashMap<_, _> =
            devices.iter().map(|device| (conns.inbox.new_id(), device.clone())).collect();
        for (&token, device) in &watched {
            conns.events.watch(device.descriptor(), Interest::Read, token)?;
        }
        let (acceptors, workers, pairs, parked, service_requests, to_connect) = Default::default();
        let (departures, pacing) = Default::default();
        Ok(Self {
            conns,
            acceptors,
            workers,
            pairs,
            parked,
            service_requests,
            departures,
            pacing,
            to_connect,
            watched,
        })
    }

    pub fn run(mut self) {
        let mut commands = Vec::new();
        loop {
            let events =
                self.conns.events.wait(self.conns.time_to_next_timer()).inspect_err(|error| {
                    ucs::error!("{error}");
                    std::thread::sleep(Duration::from_secs(1));
                });
            // Commands come first: a worker registers before anyone can know its address.
            self.conns.inbox.take(&mut commands);
            for command in commands.drain(..) {
                if matches!(command, Command::Stop) {
                    return;
                }
                self.obey(command);
            }
            events.into_iter().flatten().for_each(|event| self.attend(event));
            let now = Instant::now();
            while let Some(timer) = self.conns.take_due_timer(now) {
                self.expire(timer);
            }
            self.start_connections();
            while let Some(conn) = self.conns.failed.pop() {
                self.read(conn);
                self.start_connections();
            }
        }
    }

    /// Gives an input to a pair. The pair is created on demand, and removed when it has no state
    /// left.
    pub fn drive(&mut self, key: PairKey, input: impl FnOnce(&mut Pair, &mut Effects<'_>)) {
        let Some((worker, address)) = self.workers.get(&key.worker) else { return };
        let state = self.pairs.entry(key).or_insert_with(|| match self.parked.remove(&key) {
            Some(parked) => parked.thaw(key, &self.conns.network).into(),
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

    fn has_pair(&self, key: PairKey) -> bool {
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
        if routes.is_empty() && !self.has_pair(key) {
            let error = network::no_route(registration.transports, peer);
            return registration.mailbox.post(Notice::Unreachable(peer.id(), error));
        }
        let target = Target { secret: peer.secret(), routes: routes.into() };
        self.drive(key, |pair, effects| {
            if pair.is_engaged() {
                effects.redial.report_again();
            } else {
                *effects.redial = Redial::new(peer.place(), None, false);
            }
            pair.connect(target, effects)
        });
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Register(worker, address) => {
                _ = self.workers.insert(worker.id, (worker, address))
            }
            Command::Deregister(worker) => {
                self.workers.remove(&worker);
                self.pairs.retain(|key, _| key.worker != worker);
                self.parked.retain(|key| key.worker != worker);
                self.service_requests.retain(|key, _| key.worker != worker);
                self.conns.close_all_of(worker);
            }
            Command::Connect { worker, peer } => {
                self.to_connect.push_back((worker, peer));
                self.start_connections();
            }
            Command::ServiceRequest(key, to, subject) => {
                self.request_service(key, to, service_requests::Request::Subject(subject))
            }
            Command::Release(key, session) => {
                self.drop_service_request(key);
                self.drive(key, |pair, effects| {
                    if let Some(home) = effects.worker.home.get() {
                        home.drop_remainder(key.peer, session);
                    }
                    pair.release(session, effects)
                })
            }
            Command::FailOver(session, cause, is_news) => self.fail_over(session, cause, is_news),
            Command::Doubt(session, silence) => self.doubt(session, silence),
            Command::Trust(session) => self.trust(session),
            Command::Push(key) => self.push(key),
            Command::Borrow(key) => {
                let conn = self
                    .pairs
                    .get(&key)
                    .filter(|state| state.repair.is_some())
                    .and_then(|state| state.pair.conn());
                if let Some(conn) = conn {
                    self.conns.lend_carrier(conn, key);
                }
            }
            Command::Listen(id, socket, worker) => self.listen(id, socket, worker),
            Command::Close(id) => self.stop_listening(id),
            Command::Call { worker, listener, from, call, client_id } => {
                self.call(worker, (listener, from), call, client_id)
            }
            Command::Admit { conn, client, server } => self.admit(conn, client, server),
            Command::Reject(conn) => self.turn_away(conn, "the server rejected the connection"),
            Command::Leave(pairs, waiter) => self.leave(pairs, waiter),
            Command::Stop => {}
        }
    }

    /// Writes a lane's backlog, and watches its socket for room for as long as there is one.
    fn push(&mut self, key: PairKey) {
        let Some(PairState { pair, repair: Some(repair), .. }) =
            self.pairs.get_mut(&key).map(Box::as_mut)
        else {
            return;
        };
        if let Some(conn) = pair.conn() {
            self.conns.watch_carrier(conn, repair.push());
        }
        // This may have completed operations that the worker waits for.
        if let Some((worker, _)) = self.workers.get(&key.worker) {
            worker.mailbox.wake();
        }
    }

    fn attend(&mut self, event: Event) {
        let conn = event.token;
        match self.conns.owner(conn) {
            None => match self.watched.get(&conn) {
                Some(device) if !device.attend() => self.conns.events.forget(device.descriptor()),
                Some(_) => {}
                None => self.accept(conn),
            },
            Some(Owner::Carrier(key)) if self.listen_on(key, conn) => {}
            Some(Owner::Carrier(key)) if event.ended => {
                let error = self.conns.why_ended(conn);
                self.drive(key, |pair, effects| pair.lost(conn, error, effects));
            }
            Some(Owner::Carrier(key)) => self.push(key),
            Some(_) => self.read(conn),
        }
    }

    fn expire(&mut self, timer: Timer) {
        match timer {
            Timer::Widen(key) => self.drive(key, |pair, effects| pair.widen(effects)),
            Timer::Reclaim(key) => self.push(key),
            Timer::ServiceRequest(key) => self.dial_service_request(key),
            Timer::Accept(id) => self.resume_accepting(id),
            Timer::Retry(conn) => self.retry(conn),
            Timer::Deadline(conn) => self.check_deadline(conn),
            Timer::Connected(conn) => self.check_connected(conn),
            Timer::Redial(key) => self.drive(key, |pair, effects| pair.redial(effects)),
            Timer::Sweep => self.sweep(),
            Timer::Departures => self.check_departures(),
            Timer::Pacing => self.check_pacing(),
            Timer::Patrol => self.patrol(),
        }
    }

    /// Moves a control connection's handshake on as far as it can go.
    pub fn read(&mut self, conn: ConnId) {
        loop {
            let message = match self.conns.receive(conn) {
                Ok(Some(message)) => message,
                Ok(None) => return,
                Err(error) => return self.lose(conn, error),
            };
            match self.conns.owner(conn) {
                // The channel has verified the response, and the next turn of the loop sends the
                // `Hello`.
                Some(Owner::Pair(_)) if matches!(message, Message::Response(_)) => {}
                Some(Owner::Pair(key)) => {
                    self.drive(key, |pair, effects| pair.message(conn, message, effects))
                }
                Some(Owner::Requesting(key)) => self.handle_service_reply(key, conn, message),
                Some(owner) => self.handle_unauthenticated(conn, owner, message),
                None => return,
            }
        }
    }

    pub fn lose(&mut self, conn: ConnId, error: Error) {
        match self.conns.owner(conn) {
            Some(Owner::Pair(key) | Owner::Admitted(key)) => {
                self.drive(key, |pair, effects| pair.lost(conn, error, effects));
            }
            Some(Owner::Requesting(key)) => self.lose_service_request(key, conn),
            Some(Owner::Carrier(_)) | None => {}
            Some(owner) => self.lose_unauthenticated(conn, owner, error),
        }
    }
}
