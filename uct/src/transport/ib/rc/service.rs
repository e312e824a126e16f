//! What the service thread does for a worker's RDMA lanes: it connects new lanes, progresses sends
//! while the worker does not, and takes the messages of a failed lane for replay.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use ucs::sync::{Visitor, lock};
use ucs::{Error, Result, Status};

use super::choice::{Chooser, LaneParams};
use super::connect::ProposedLane;
use super::lane::Closing;
use super::prober::BATCH;
use super::shared_lane::{ConnectionTable, Flag, SharedLane};
use super::transmitter::Transmitter;
use super::trials::FailedTrials;
use crate::api::{SessionId, warn_once};
use crate::cm::{
    CHECK_PERIOD, Command, ConnInfo, Connector, Delivery, LaneHandle, Network, Periodic, Proposal,
    Session, WireupData,
};
use crate::session::{Backups, Failover, Log, Replayable};
use crate::transport::ib::verbs::{Backend, Device, FailureListener, LOOK_AT_DRIVER};

/// The service thread progresses an absent worker's sends at each of this many checks, and after
/// that once in this many.
const EAGER_VISITS: u32 = 5;

struct Checks<B: Backend> {
    /// The worker's ticks at the last check, and for how many checks there has been none.
    ticks: u32,
    absence: u32,
    keepalive: DcKeepalive<B>,
}

pub(super) struct RcConnector<B: Backend> {
    this: Weak<Self>,
    transmitter: Mutex<Visitor<Transmitter<B>>>,
    checks: Mutex<Checks<B>>,
    is_last_resort: bool,
    backups: Backups,
    table: Arc<ConnectionTable<B>>,
}

impl<B: Backend> RcConnector<B> {
    pub fn new(
        table: Arc<ConnectionTable<B>>,
        transmitter: Visitor<Transmitter<B>>,
        is_last_resort: bool,
        backups: Backups,
    ) -> Arc<Self> {
        let keepalive = DcKeepalive {
            start: Instant::now(),
            next: 0,
            asked: Vec::new(),
            suspects: Vec::new(),
            suspected_along: 0,
        };
        let checks = Mutex::new(Checks { ticks: 0, absence: 0, keepalive });
        let transmitter = Mutex::new(transmitter);
        let new = |this| Self { this, transmitter, checks, is_last_resort, backups, table };
        Arc::new_cyclic(|this| new(this.clone()))
    }

    fn chooser<'a>(&'a self, network: &'a Network) -> Chooser<'a> {
        let resources = &self.table.resources;
        let trials = FailedTrials::of_process(B::IS_DYNAMIC);
        Chooser::new(&resources.ports, &trials, resources.settings.rails, network)
    }
}

impl<B: Backend> Connector for RcConnector<B> {
    fn propose(&self, conn: &ConnInfo, offer: Option<&WireupData>) -> Result<Option<Proposal>> {
        // A peer that a Unix socket reaches is served by shared memory.
        let Some(service) = self.this.upgrade().filter(|_| !conn.is_local()) else {
            return Ok(None);
        };
        let warn = |error: &Error| {
            let message = format_args!("{} is not used with some peers: {error}", B::NAME);
            warn_once(error.status(), message);
        };
        let offer = offer.map(WireupData::read::<LaneParams>).transpose()?;
        let withdraw = |why: &str| Error::new(Status::Canceled, why.to_owned());
        let earlier = conn
            .withdrawn
            .as_ref()
            .map(|(ours, theirs)| ours.read().map(|ours| (ours, theirs.read().ok())));
        let choices = match &offer {
            Some(offer) => self.chooser(&conn.network).choose_answer(offer),
            None => self.chooser(&conn.network).choose_offer(earlier.transpose()?),
        };
        if choices.rails.is_empty()
            && choices.has_other_link_layer()
            && offer.as_ref().is_some_and(LaneParams::has_other_link_layer)
        {
            return Err(withdraw("no port on that link layer leads to the peer's"));
        }
        let proposal = ProposedLane::new(&self.table, choices, offer.as_ref()).inspect_err(warn)?;
        let (is_offer, conn, params) = (offer.is_none(), conn.clone(), proposal.params());
        let ours = WireupData::of(&params);
        let complete = move |theirs: WireupData| {
            if is_offer && theirs.bytes.is_empty() && params.has_other_link_layer() {
                return Err(withdraw("the peer has made no lane on that link layer"));
            }
            let theirs = theirs.read()?;
            if is_offer && service.chooser(&conn.network).is_off_route(&params, &theirs) {
                return Err(withdraw(
                    "the route to its GID starts from another than the one that it took",
                ));
            }
            let can_switch = params.has_other_link_layer() && theirs.has_other_link_layer();
            let mut opened = match proposal.connect(&theirs, &conn, can_switch) {
                Err(error) if can_switch => {
                    let message = format_args!("some peers get the other link layer: {error}");
                    warn_once("link layer", message);
                    return Err(withdraw("its link layer does not connect"));
                }
                outcome => outcome.inspect_err(warn)?,
            };
            let (backups, shared) = (service.backups, opened.shared.clone());
            opened.handle = Some(Box::new(Failover::new(ServiceLane { service, shared }, backups)));
            Ok(Box::new(opened) as _)
        };
        Ok(Some((ours, Box::new(complete))))
    }

    fn is_last_resort(&self) -> bool {
        self.is_last_resort
    }

    fn is_full(&self) -> bool {
        let bound = self.table.resources.settings.rc_bound().filter(|_| !B::IS_DYNAMIC);
        bound.is_some_and(|bound| self.table.len() >= bound)
    }

    fn check_lanes(&self, network: &Network, keeps_alive: bool) -> Periodic {
        let checks = &mut *lock(&self.checks);
        let is_probing = B::IS_DYNAMIC
            && checks.keepalive.check(&self.table, network.keepalive_time(), keeps_alive);
        if self.table.is_empty() {
            return Periodic::NoLanes;
        }
        let ticks = self.table.resources.ticks.load(Ordering::Relaxed);
        let is_away = std::mem::replace(&mut checks.ticks, ticks) == ticks;
        checks.absence = if is_away { checks.absence.wrapping_add(1) } else { 0 };
        let is_due = checks.absence < EAGER_VISITS || checks.absence.is_multiple_of(EAGER_VISITS);
        if is_away
            && is_due
            && let Some(mut transmitter) = lock(&self.transmitter).try_lock()
        {
            let before = transmitter.events;
            while transmitter.reap() > 0 {}
            transmitter.begin_round();
            transmitter.tick();
            transmitter.pump();
            if transmitter.events != before || !transmitter.returning.is_empty() {
                return Periodic::Progressed;
            } else if !is_probing && transmitter.is_idle() {
                return Periodic::Idle;
            }
        }
        Periodic::Unchanged
    }
}

impl<B: Backend> FailureListener for RcConnector<B> {
    fn handle_failure(&self, device: &Device, queue: Option<usize>, what: &str) {
        let why = format!("{what} on {}; {LOOK_AT_DRIVER}", device.pd.name);
        let (resources, cause) = (&self.table.resources, Error::new(Status::IoError, why));
        let mut is_shared = false;
        for port in resources.ports.iter().filter(|port| port.device.index == device.index) {
            if queue.is_none_or(|queue| resources.shares_queue(port, queue)) {
                // The failure of a whole device has been logged.
                self.table.lose_port(port, &cause, queue.is_some());
                is_shared = true;
            }
        }
        let has_queue_pairs = !B::IS_DYNAMIC && !self.table.is_empty();
        if let Some(queue) = queue.filter(|_| has_queue_pairs && !is_shared)
            && let Some(mut transmitter) = lock(&self.transmitter).lock()
        {
            transmitter.fail_queue_pair(queue, |shared| {
                Error::new(Status::IoError, format!("for {}, {cause}", shared.peer()))
            });
        }
    }
}

/// The service thread's handle to one lane, for as long as its session lasts.
struct ServiceLane<B: Backend> {
    service: Arc<RcConnector<B>>,
    shared: Arc<SharedLane<B>>,
}

impl<B: Backend> LaneHandle for ServiceLane<B> {
    fn watches_peer(&self) -> bool {
        B::IS_DYNAMIC
    }

    fn begin(&mut self, session: &Session, is_near: bool) {
        self.shared.session.get_or_init(|| session.clone());
        if is_near {
            self.shared.set(Flag::Near);
        }
        self.service.table.insert(&self.shared);
    }

    fn leave(&mut self, _: SessionId) -> Delivery {
        let mut visitor = lock(&self.service.transmitter);
        let Some(mut transmitter) = visitor.try_lock() else { return Delivery::At(0) };
        transmitter.catch_up();
        let delivery = transmitter.with(self.shared.conn_index.number(), |lane, tx_contexts| {
            lane.start_close(tx_contexts);
            lane.pump(tx_contexts);
            if lane.has_closed() && !lane.has_failed {
                Delivery::Complete
            } else if lane.closing == Closing::Flushed {
                Delivery::GoodbyeLeft
            } else {
                Delivery::At(lane.progress_count())
            }
        });
        // A lane that the worker has not taken up yet has sent nothing.
        delivery.unwrap_or(Delivery::Complete)
    }
}

impl<B: Backend> Replayable for ServiceLane<B> {
    fn take_replay(&mut self) -> Option<Log> {
        Some(lock(&self.service.transmitter).lock()?.take_replay(&self.shared))
    }
}

impl<B: Backend> Drop for ServiceLane<B> {
    fn drop(&mut self) {
        self.shared.set(Flag::Gone);
    }
}

/// The most connection indices that one round looks at.
const INDICES_AT_ONCE: usize = 4096;
/// The rounds from one probe of a peer on this host to the next.
const NEAR_PERIOD: u16 = 2;

/// Keepalive for dynamic lanes, which have no control connection to reveal that a peer has died.
///
/// Each periodic round reads the cookies of the peers that are due, with the
/// [prober](super::prober) of their port, and checks the answers to the previous round. A peer
/// that does not answer is only suspected: a new control connection decides whether it is dead.
struct DcKeepalive<B: Backend> {
    /// Rounds are numbered by the time since this, so that those of a pause count too.
    start: Instant,
    /// The connection index at which the next round starts.
    next: usize,
    /// The peers that the last round probed, grouped by port.
    asked: Vec<Arc<SharedLane<B>>>,
    /// The peers that have not answered since they were suspected. The rounds go on while there is one.
    suspects: Vec<Weak<SharedLane<B>>>,
    /// How many peers after a silent one are suspected with it. It grows while rounds keep finding
    /// new ones.
    suspected_along: usize,
}

fn on_one_port<B: Backend>(one: &Arc<SharedLane<B>>, other: &Arc<SharedLane<B>>) -> bool {
    Arc::ptr_eq(&one.rails[0].resolved.send_port, &other.rails[0].resolved.send_port)
}

impl<B: Backend> DcKeepalive<B> {
    /// `keepalive` is how long a peer on another host may be silent. Unless the worker `keeps_alive`,
    /// this only finishes what earlier rounds have begun. Returns whether another round is needed.
    pub fn check(
        &mut self,
        table: &ConnectionTable<B>,
        keepalive: Option<Duration>,
        keeps_alive: bool,
    ) -> bool {
        let rounds = |time: Duration| (time.div_duration_f32(CHECK_PERIOD) / 4.0).max(1.0) as u16;
        let period = |shared: &SharedLane<B>| match shared.is(Flag::Near) {
            true => Some(NEAR_PERIOD),
            false => keepalive.map(rounds),
        };
        let mut due = self.judge(|shared| CHECK_PERIOD * period(shared).unwrap_or(0).into());
        let is_over = |shared: &SharedLane<B>| shared.is(Flag::Failed) || shared.is(Flag::Gone);
        self.suspects
            .retain(|it| it.upgrade().is_some_and(|it| it.is(Flag::Suspected) && !is_over(&it)));
        self.suspects.shrink_to(4 * self.suspects.len());
        if !keeps_alive && due.is_empty() && self.suspects.is_empty() {
            return false;
        }
        let round = (self.start.elapsed().as_millis() / CHECK_PERIOD.as_millis()) as u16;
        due.iter().for_each(|shared| shared.probed.store(round, Ordering::Relaxed));
        let indices = table.capacity();
        for _ in 0..indices.min(INDICES_AT_ONCE) {
            if due.len() == BATCH {
                break;
            }
            self.next = (self.next + 1) % indices;
            let Some(shared) = table.get(self.next) else { continue };
            let since = round.wrapping_sub(shared.probed.load(Ordering::Relaxed));
            if !is_over(&shared) && period(&shared).is_some_and(|period| since >= period) {
                shared.probed.store(round, Ordering::Relaxed);
                due.push(shared);
            }
        }
        // Peers that are likely to stay silent go last, where they delay no other probe.
        due.sort_by_key(|shared| {
            (Arc::as_ptr(&shared.rails[0].resolved.send_port), shared.is(Flag::Suspected))
        });
        for shared in &due {
            let remote = &shared.rails[0];
            if let Some(prober) = &remote.resolved.send_port.prober {
                lock(prober).ask(remote.probe(shared.access_key));
            }
        }
        self.asked = due;
        true
    }

    /// Acts on the answers, and returns the peers whose probes were only delayed by a silent peer.
    fn judge(&mut self, silence: impl Fn(&SharedLane<B>) -> Duration) -> Vec<Arc<SharedLane<B>>> {
        let (mut held_up, mut has_found) = (Vec::new(), false);
        for batch in std::mem::take(&mut self.asked).chunk_by(on_one_port) {
            let Some(prober) = &batch[0].rails[0].resolved.send_port.prober else { continue };
            let cookies = lock(prober).answers(Some(Duration::ZERO));
            for (index, shared) in batch.iter().enumerate() {
                let Some(session) = shared.session.get().filter(|_| !shared.is(Flag::Gone)) else {
                    continue;
                };
                if cookies.get(index) == Some(&shared.their_cookie) {
                    if shared.clear(Flag::Suspected) {
                        session.command(|key| Command::CancelProbe((key, session.id)));
                    }
                } else if index <= cookies.len() + self.suspected_along {
                    if shared.set(Flag::Suspected) {
                        has_found |= index == cookies.len();
                        self.suspects.push(Arc::downgrade(shared));
                    }
                    session.command(|key| Command::ProbePeer((key, session.id), silence(shared)));
                } else {
                    held_up.push(shared.clone());
                }
            }
        }
        self.suspected_along =
            if has_found { (4 * self.suspected_along + 3).min(BATCH / 4) } else { 0 };
        held_up
    }
}
