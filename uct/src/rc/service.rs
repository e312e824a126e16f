//! What the service thread does for a worker's RDMA lanes: it connects new lanes, progresses sends
//! while the worker does not, and takes the messages of a failed lane for replay.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};

use socket2::Socket;
use ucs::sync::{Visitor, lock};
use ucs::{Error, Result, Status};

use super::Listed;
use super::contact::{Contact, Fact};
use super::keepalive::Keepalive;
use super::lane::Parting;
use super::params::LaneParams;
use super::resources::Resources;
use super::transmitter::Transmitter;
use crate::cm::{Delivery, Introduction, LinkInfo, Mailbox, Network, Session};
use crate::contract::{self, Completion};
use crate::tcp::{BackupLane, Primary, Replay};
use crate::verbs::queues::Backend;
use crate::verbs::{Alarm, Device, LOOK_AT_DRIVER, warn_once};

/// The service thread progresses an absent worker's sends at each of this many patrols, and after
/// that once in this many.
const EAGER_VISITS: u32 = 5;

struct Rounds<B: Backend> {
    /// The worker's ticks at the last patrol, and for how many patrols there has been none.
    ticks: u32,
    absence: u32,
    keepalive: Keepalive<B>,
}

pub(super) struct Service<B: Backend> {
    this: Weak<Self>,
    transmitter: Mutex<Visitor<Transmitter<B>>>,
    rounds: Mutex<Rounds<B>>,
    is_last_resort: bool,
    resources: Arc<Resources<B>>,
}

impl<B: Backend> Service<B> {
    pub fn new(
        resources: Arc<Resources<B>>,
        transmitter: Visitor<Transmitter<B>>,
        is_last_resort: bool,
    ) -> Arc<Self> {
        let rounds = Mutex::new(Rounds { ticks: 0, absence: 0, keepalive: Keepalive::new() });
        let transmitter = Mutex::new(transmitter);
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            transmitter,
            rounds,
            is_last_resort,
            resources,
        })
    }
}

impl<B: Listed> contract::Port for Service<B> {
    fn propose(
        &self,
        link: &LinkInfo,
        offer: Option<&Introduction>,
    ) -> Result<Option<(Introduction, Completion)>> {
        // A peer with a local control connection is served by shared memory.
        let Some(service) = self.this.upgrade().filter(|_| !link.is_local()) else {
            return Ok(None);
        };
        let warn = |error: &Error| {
            warn_once(
                error.status(),
                format_args!("{} is not used with some peers: {error}", B::NAME),
            );
        };
        let offer = offer.map(Introduction::read::<LaneParams>).transpose()?;
        let earlier = link.answer.as_ref().map(Introduction::read::<LaneParams>).transpose()?;
        let choices = match &offer {
            Some(offer) => self.resources.choose_answer(offer, &link.network),
            None => self.resources.choose_offer(earlier.as_ref(), &link.network),
        };
        let proposal = self.resources.propose(choices, offer.as_ref()).inspect_err(warn)?;
        let is_guess = offer.is_none() && earlier.is_none();
        let network = link.network.clone();
        let ours = Introduction::of(&proposal.params());
        let complete = move |theirs: Introduction| {
            let theirs = theirs.read()?;
            if is_guess && service.resources.is_off_route(&proposal.params(), &theirs, &network) {
                let why = "the route to its GID starts from another than the one that it took";
                return Err(Error::new(Status::Canceled, why));
            }
            let mut opened = proposal.connect(&theirs).inspect_err(warn)?;
            let lane = ServiceLane { service, contact: opened.contact.clone() };
            opened.repair = Some(Box::new(BackupLane::new(lane)));
            Ok(B::opened(opened.into()))
        };
        Ok(Some((ours, Box::new(complete))))
    }

    fn is_last_resort(&self) -> bool {
        self.is_last_resort
    }

    fn patrol(&self, network: &Network, mailbox: &Mailbox) -> bool {
        let rounds = &mut *lock(&self.rounds);
        if B::IS_DYNAMIC {
            rounds.keepalive.patrol(&self.resources, network.keepalive_time());
        }
        if lock(&self.resources.conn_table).are_empty() {
            return false;
        }
        let ticks = self.resources.ticks.load(Ordering::Relaxed);
        let is_away = std::mem::replace(&mut rounds.ticks, ticks) == ticks;
        rounds.absence = if is_away { rounds.absence.wrapping_add(1) } else { 0 };
        let is_due = rounds.absence < EAGER_VISITS || rounds.absence.is_multiple_of(EAGER_VISITS);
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
                mailbox.wake();
            }
        }
        true
    }
}

impl<B: Backend> Alarm for Service<B> {
    fn sound(&self, device: &Device, queue: Option<usize>, what: &str) {
        let why = format!("{what} on {}; {LOOK_AT_DRIVER}", device.pd.name);
        let (resources, cause) = (&self.resources, Error::new(Status::IoError, why));
        let mut is_shared = false;
        for port in resources.ports.iter().filter(|port| port.device.index == device.index) {
            if queue.is_none_or(|queue| resources.shares_queue(port, queue)) {
                // The failure of a whole device has been logged.
                resources.lose_port(port, &cause, queue.is_some());
                is_shared = true;
            }
        }
        let has_queue_pairs = !B::IS_DYNAMIC && !lock(&resources.conn_table).are_empty();
        if let Some(queue) = queue.filter(|_| has_queue_pairs && !is_shared)
            && let Some(mut transmitter) = lock(&self.transmitter).lock()
        {
            transmitter.fail_queue_pair(queue, |contact| {
                Error::new(Status::IoError, format!("for {}, {cause}", contact.peer()))
            });
        }
    }
}

/// The service thread's handle to one lane, for as long as its session lasts.
struct ServiceLane<B: Backend> {
    service: Arc<Service<B>>,
    contact: Arc<Contact<B>>,
}

impl<B: Backend> Primary for ServiceLane<B> {
    const NEEDS_LINK: bool = !B::IS_DYNAMIC;

    fn begin(&self, session: &Session, is_near: bool) {
        self.contact.session.get_or_init(|| session.clone());
        if is_near {
            self.contact.note(Fact::Near);
        }
        lock(&self.service.resources.conn_table).introduce(&self.contact);
    }

    fn set_link(&self, socket: Option<Arc<Socket>>) {
        *lock(&self.contact.link) = socket;
    }

    fn handle_goodbye(&self, messages: u64) {
        self.contact.their_total.store(messages as u32, Ordering::Relaxed);
        self.contact.note(Fact::SaidGoodbye);
    }

    fn leave(&self) -> Delivery {
        let mut visitor = lock(&self.service.transmitter);
        let Some(mut transmitter) = visitor.try_lock() else { return Delivery::At(0) };
        while transmitter.reap() > 0 {}
        transmitter.begin_round();
        transmitter.end_standstills();
        transmitter.pump();
        let delivery = transmitter.with(self.contact.conn_index.number(), |lane, tx_contexts| {
            lane.part(tx_contexts);
            lane.pump(tx_contexts);
            if lane.has_parted() && !lane.has_failed {
                self.contact.say_goodbye(lane.messages.total());
                Delivery::Complete
            } else if lane.parting == Parting::Flushed {
                Delivery::GoodbyeLeft
            } else {
                Delivery::At(lane.odometer())
            }
        });
        // A lane that the worker has not taken up yet has sent nothing.
        delivery.unwrap_or_else(|| {
            self.contact.say_goodbye(0);
            Delivery::Complete
        })
    }

    fn surrender(&self) -> Option<Replay> {
        Some(lock(&self.service.transmitter).lock()?.surrender(&self.contact))
    }
}

impl<B: Backend> Drop for ServiceLane<B> {
    fn drop(&mut self) {
        self.contact.note(Fact::Gone);
        self.set_link(None);
    }
}
