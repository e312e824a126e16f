//! A worker's part of the adapters as the service thread uses it: it agrees on new lanes, stands in
//! while the worker is away, and takes the messages of a lane that has failed.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, Weak};

use socket2::Socket;
use ucs::sync::{Visitor, lock};
use ucs::{Error, Result, Status};

use super::Listed;
use super::contact::{Contact, Fact};
use super::hub::Hub;
use super::probes::Probes;
use super::station::Station;
use super::terms::Terms;
use crate::contract::{self, Completion};
use crate::link::{Introduction, LinkInfo, Mailbox, Network, Session};
use crate::tcp::{Primary, Replay, Standby};
use crate::verbs::queues::Backend;
use crate::verbs::{Alarm, Device, warn_once};

/// A worker that stays away is visited at each of this many patrols, and then once in as many.
const EAGER_VISITS: u32 = 5;

struct Rounds<B: Backend> {
    /// The worker's ticks at the last patrol, and for how many patrols there has been none.
    ticks: u32,
    absence: u32,
    probes: Probes<B>,
}

pub(super) struct Dock<B: Backend> {
    this: Weak<Self>,
    hub: Mutex<Visitor<Hub<B>>>,
    rounds: Mutex<Rounds<B>>,
    is_last_resort: bool,
    station: Arc<Station<B>>,
}

impl<B: Backend> Dock<B> {
    pub fn new(station: Arc<Station<B>>, hub: Visitor<Hub<B>>, is_last_resort: bool) -> Arc<Self> {
        let rounds = Mutex::new(Rounds { ticks: 0, absence: 0, probes: Probes::new() });
        let hub = Mutex::new(hub);
        Arc::new_cyclic(|this| Self { this: this.clone(), hub, rounds, is_last_resort, station })
    }
}

impl<B: Listed> contract::Port for Dock<B> {
    fn propose(
        &self,
        link: &LinkInfo,
        offer: Option<&Introduction>,
    ) -> Result<Option<(Introduction, Completion)>> {
        // Shared memory serves those that can meet over such a link.
        let Some(dock) = self.this.upgrade().filter(|_| !link.is_local()) else { return Ok(None) };
        let warn = |error: &Error| {
            warn_once(
                error.status(),
                format_args!("{} is not used with some peers: {error}", B::NAME),
            );
        };
        let offer = offer.map(Introduction::read::<Terms>).transpose()?;
        let earlier = link.answer.as_ref().map(Introduction::read::<Terms>).transpose()?;
        let choices = match &offer {
            Some(offer) => self.station.choose_answer(offer, &link.network),
            None => self.station.choose_offer(earlier.as_ref(), &link.network),
        };
        let proposal = self.station.propose(choices, offer.as_ref()).inspect_err(warn)?;
        let is_guess = offer.is_none() && earlier.is_none();
        let network = link.network.clone();
        let ours = Introduction::of(&proposal.terms());
        let complete = move |theirs: Introduction| {
            let theirs = theirs.read()?;
            if is_guess && dock.station.is_off_route(&proposal.terms(), &theirs, &network) {
                let why = "the route to its GID starts from another than the one that it took";
                return Err(Error::new(Status::Canceled, why));
            }
            let mut opened = proposal.connect(&theirs).inspect_err(warn)?;
            let lifeline = Lifeline { dock, contact: opened.contact.clone() };
            opened.repair = Some(Box::new(Standby::new(lifeline)));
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
            rounds.probes.patrol(&self.station, network.keepalive_time());
        }
        if lock(&self.station.seats).are_empty() {
            return false;
        }
        let ticks = self.station.ticks.load(Ordering::Relaxed);
        let is_away = std::mem::replace(&mut rounds.ticks, ticks) == ticks;
        rounds.absence = if is_away { rounds.absence.wrapping_add(1) } else { 0 };
        let is_due = rounds.absence < EAGER_VISITS || rounds.absence.is_multiple_of(EAGER_VISITS);
        if is_away
            && is_due
            && let Some(mut hub) = lock(&self.hub).try_lock()
        {
            let before = hub.events;
            while hub.reap() > 0 {}
            hub.begin_round();
            hub.tick();
            hub.pump();
            if hub.events != before || !hub.returning.is_empty() {
                mailbox.wake();
            }
        }
        true
    }
}

impl<B: Backend> Alarm for Dock<B> {
    fn sound(&self, device: &Device, queue: Option<usize>, what: &str) {
        let why = format!(
            "{what} on {}; look for errors of the adapter in the kernel's log",
            device.pd.name
        );
        let (station, cause) = (&self.station, Error::new(Status::IoError, why));
        let mut is_shared = false;
        for port in station.ports.iter().filter(|port| port.device.index == device.index) {
            if queue.is_none_or(|queue| station.shares_queue(port, queue)) {
                // The failure of a whole device has been logged.
                station.lose_port(port, &cause, queue.is_some());
                is_shared = true;
            }
        }
        let has_queue_pairs = !B::IS_DYNAMIC && !lock(&station.seats).are_empty();
        if let Some(queue) = queue.filter(|_| has_queue_pairs && !is_shared)
            && let Some(mut hub) = lock(&self.hub).lock()
        {
            hub.fail_queue_pair(queue, |contact| {
                Error::new(Status::IoError, format!("for {}, {cause}", contact.peer()))
            });
        }
    }
}

/// The service thread's hold on one lane, for as long as its session lasts.
struct Lifeline<B: Backend> {
    dock: Arc<Dock<B>>,
    contact: Arc<Contact<B>>,
}

impl<B: Backend> Primary for Lifeline<B> {
    const NEEDS_LINK: bool = !B::IS_DYNAMIC;

    fn begin(&self, session: &Session, is_near: bool) {
        self.contact.session.get_or_init(|| session.clone());
        if is_near {
            self.contact.note(Fact::Near);
        }
        lock(&self.dock.station.seats).introduce(&self.contact);
    }

    fn set_link(&self, socket: Option<Arc<Socket>>) {
        *lock(&self.contact.link) = socket;
    }

    fn hear_goodbye(&self) {
        self.contact.note(Fact::SaidGoodbye);
    }

    fn surrender(&self) -> Option<Replay> {
        Some(lock(&self.dock.hub).lock()?.surrender(&self.contact))
    }
}

impl<B: Backend> Drop for Lifeline<B> {
    fn drop(&mut self) {
        self.contact.note(Fact::Gone);
        self.set_link(None);
    }
}
