//! The service thread's sockets and timers.

use std::collections::{BTreeSet, HashMap};
use std::net::Shutdown;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ucs::event::{EventSet, Interest};
use ucs::{Error, Result, Status};

use crate::PeerId;
use crate::link::channel::{Channel, Stall};
use crate::link::message::Message;
use crate::link::negotiate::Negotiation;
use crate::link::service::{Inbox, PairKey};
use crate::link::{LinkId, LinkInfo, Network};

/// How soon to try again when no event will say that it is worth it.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// How long a worker that reads a link itself may go without saying so again.
const LOAN: Duration = Duration::from_millis(250);

/// How long the lanes of a handshake that was cut off are kept. A peer that has them dials at once.
const STRANDED_TIME: Duration = Duration::from_secs(2);

/// Whose business a link is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::link) enum Owner {
    /// It was accepted, by the listener with this id, and has proved nothing.
    Stranger(LinkId),
    /// It was answered a challenge to this worker. Whatever it sends from now on proves it.
    Challenged(PeerId),
    /// A client of the listener with this id, which has its key and has not knocked yet.
    Client(LinkId),
    /// A client that waits for this worker's answer.
    Knocking(PeerId),
    /// A client that may now say hello.
    Admitted(PairKey),
    /// This worker's call to a listener.
    Calling(PeerId, u64),
    /// It carries this worker's appeal to a peer.
    Appealing(PairKey),
    /// In a handshake.
    Pair(PairKey),
    /// It carries a session. Its bytes are its lane's.
    Carrier(PairKey),
}

impl Owner {
    fn handshakes(self) -> usize {
        matches!(self, Self::Pair(_)).into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::link) enum Timer {
    Widen(PairKey),
    Reclaim(PairKey),
    Appeal(PairKey),
    Accept(LinkId),
    Retry(LinkId),
    Deadline(LinkId),
    Connected(LinkId),
    Redial(PairKey),
    Sweep,
    Patrol,
    Departures,
    Pacing,
}

pub(in crate::link) struct Link {
    pub channel: Channel,
    pub owner: Owner,
    pub negotiation: Option<Box<Negotiation>>,
    /// A lane sends its data on it.
    pub has_lane: bool,
    /// That lane only stands by, and the service thread reads for it.
    pub stands_by: bool,
    alive: Arc<AtomicBool>,
    deadline: Option<Instant>,
    retry_is_set: bool,
    is_stranded: bool,
    has_backlog: bool,
    lent_until: Option<Instant>,
}

impl Link {
    pub fn info(&self, network: Arc<Network>) -> LinkInfo {
        LinkInfo {
            socket: self.channel.socket.clone(),
            alive: self.alive.clone(),
            network,
            answer: None,
            local: self.channel.local,
        }
    }
}

pub(in crate::link) struct Links {
    pub events: EventSet,
    pub inbox: Arc<Inbox>,
    pub network: Arc<Network>,
    /// Links whose failure was seen in the middle of something else, and is still to be reported.
    pub failed: Vec<LinkId>,
    pub sweep_is_set: bool,
    pub patrol_is_set: bool,
    /// Boxed, since half of a table may be empty.
    links: HashMap<LinkId, Box<Link>>,
    /// How many of them are a pair's, and carry no session yet.
    handshakes: usize,
    timers: BTreeSet<(Instant, Timer)>,
    has_warned_of_files: bool,
    has_warned_of_backlog: bool,
}

impl Links {
    pub fn new(inbox: Arc<Inbox>, network: Arc<Network>) -> Result<Self> {
        let (failed, links, timers, has_warned_of_files) = Default::default();
        Ok(Self {
            events: EventSet::new()?,
            inbox,
            network,
            failed,
            sweep_is_set: false,
            patrol_is_set: false,
            links,
            handshakes: 0,
            timers,
            has_warned_of_files,
            has_warned_of_backlog: false,
        })
    }

    pub fn add(&mut self, channel: Channel, owner: Owner) -> LinkId {
        let (id, alive) = (self.inbox.new_id(), Arc::new(AtomicBool::new(true)));
        if !channel.local && !std::mem::replace(&mut self.sweep_is_set, true) {
            self.set_timer(Duration::ZERO, Timer::Sweep);
        }
        self.handshakes += owner.handshakes();
        self.links.insert(
            id,
            Box::new(Link {
                channel,
                owner,
                negotiation: None,
                has_lane: true,
                stands_by: false,
                alive,
                deadline: None,
                retry_is_set: false,
                is_stranded: false,
                has_backlog: false,
                lent_until: None,
            }),
        );
        id
    }

    /// Gives back the room that a burst of handshakes has taken.
    pub fn shrink(&mut self) {
        self.links.shrink_to(4 * self.links.len());
    }

    pub fn get(&mut self, id: LinkId) -> Result<&mut Link> {
        self.links
            .get_mut(&id)
            .map(Box::as_mut)
            .ok_or_else(|| Error::new(Status::ConnectionReset, "the connection was closed"))
    }

    pub fn channels(&mut self) -> impl Iterator<Item = (LinkId, &mut Channel)> {
        self.links.iter_mut().map(|(&id, link)| (id, &mut link.channel))
    }

    pub fn is_overdue(&self, id: LinkId) -> bool {
        self.links.get(&id).and_then(|link| link.deadline).is_some_and(|due| due <= Instant::now())
    }

    pub fn owner(&self, id: LinkId) -> Option<Owner> {
        self.links.get(&id).map(|link| link.owner)
    }

    pub fn set_owner(&mut self, id: LinkId, owner: Owner) {
        let Some(link) = self.links.get_mut(&id) else { return };
        self.handshakes += owner.handshakes();
        self.handshakes -= std::mem::replace(&mut link.owner, owner).handshakes();
    }

    pub fn handshakes(&self) -> usize {
        self.handshakes
    }

    /// Limits the time until the link's next message.
    pub fn set_deadline(&mut self, id: LinkId, after: Option<Duration>) {
        let Some(link) = self.links.get_mut(&id) else { return };
        let deadline = after.and_then(|after| Instant::now().checked_add(after));
        if let Some(old) = std::mem::replace(&mut link.deadline, deadline) {
            self.timers.remove(&(old, Timer::Deadline(id)));
        }
        self.timers.extend(deadline.map(|deadline| (deadline, Timer::Deadline(id))));
    }

    pub fn close(&mut self, id: LinkId) {
        self.set_deadline(id, None);
        let Some(link) = self.links.remove(&id) else { return };
        self.handshakes -= link.owner.handshakes();
        link.alive.store(false, Ordering::Release);
        self.events.forget(&*link.channel.socket);
        // A lane may hold the socket for a while yet, but the peer is to know now.
        let _ = link.channel.socket.shutdown(Shutdown::Write);
    }

    /// Ends a TCP link, but keeps its negotiation until its deadline. Returns whether it is one.
    /// If it fell silent, the peer cannot dial before the outage is over, so the silence limit holds.
    pub fn strand(&mut self, id: LinkId, silence_limit: Option<Duration>) -> bool {
        let Some(link) = self.links.get_mut(&id).filter(|link| !link.channel.local) else {
            return false;
        };
        let mut socket = &*link.channel.socket;
        self.events.forget(socket);
        // A lane must not find the rest of the handshake. What followed that is sent again.
        let _ = socket.shutdown(Shutdown::Both);
        let _ = std::io::copy(&mut socket, &mut std::io::sink());
        link.is_stranded = true;
        let time = silence_limit.filter(|_| link.channel.pulse.lost_at.is_some());
        self.set_deadline(id, time.max(Some(STRANDED_TIME)));
        true
    }

    pub fn close_all_of(&mut self, worker: PeerId) {
        let is_its = |link: &Link| match link.owner {
            Owner::Stranger(_) | Owner::Challenged(_) | Owner::Client(_) => false,
            Owner::Appealing(key) => key.worker == worker,
            Owner::Knocking(id) | Owner::Calling(id, _) => id == worker,
            Owner::Admitted(key) | Owner::Pair(key) | Owner::Carrier(key) => key.worker == worker,
        };
        let ids: Vec<_> =
            self.links.iter().filter(|(_, link)| is_its(link)).map(|(&id, _)| id).collect();
        ids.into_iter().for_each(|id| self.close(id));
    }

    pub fn send(&mut self, id: LinkId, message: &Message) {
        let Some(link) = self.links.get_mut(&id) else { return };
        link.channel.queue(message);
        self.flush(id);
    }

    /// Writes what a link has queued.
    pub fn flush(&mut self, id: LinkId) {
        let Some(link) = self.links.get_mut(&id) else { return };
        let flushed = link.channel.flush();
        if link.channel.has_failed() {
            self.failed.push(id);
        }
        self.wait(id, flushed.err(), None);
    }

    /// The link's next message. If there is none, the link waits for whatever it needs.
    pub fn receive(&mut self, id: LinkId) -> Result<Option<Message>> {
        let is_read =
            |link: &&mut Link| !link.is_stranded && !matches!(link.owner, Owner::Carrier(_));
        let link = self.links.get_mut(&id).map(Box::as_mut).filter(is_read);
        let Some(Link { channel, .. }) = link else { return Ok(None) };
        let writing = channel.flush().err();
        let received =
            if writing == Some(Stall::Backlog) { Err(Stall::Socket) } else { channel.receive()? };
        let patience = self.network.settings.handshake_timeout.0.filter(|_| !channel.local);
        match received {
            Ok(_) => self.set_deadline(id, patience),
            Err(reading) => self.wait(id, writing, Some(reading)),
        }
        Ok(received.ok())
    }

    /// Waits for the socket, or for a moment if its events would not tell when to go on.
    pub fn wait(&mut self, id: LinkId, writing: Option<Stall>, reading: Option<Stall>) {
        let Some(link) = self.links.get_mut(&id) else { return };
        let interest = if writing.is_some() { Interest::ReadWrite } else { Interest::Read };
        let has_events = [writing, reading].iter().flatten().all(|&stall| stall == Stall::Socket);
        if has_events && self.events.watch(&*link.channel.socket, interest, id).is_ok() {
            return;
        }
        self.events.forget(&*link.channel.socket);
        if !std::mem::replace(&mut link.retry_is_set, true) {
            self.retry_soon(Timer::Retry(id));
        }
    }

    pub fn warn_of_files(&mut self) {
        if !std::mem::replace(&mut self.has_warned_of_files, true) {
            ucs::warn!(
                "new connections are waiting: the open-file limit is reached (raise it with ulimit -n)"
            );
        }
    }

    pub fn warn_of_backlog(&mut self) {
        if !std::mem::replace(&mut self.has_warned_of_backlog, true) {
            ucs::warn!(
                "new connections are waiting: a peer on this host accepts none, and its queue is full \
                 (see net.core.somaxconn)"
            );
        }
    }

    /// Watches a session's link for its end, and for room if its lane has a backlog.
    pub fn watch_carrier(&mut self, id: LinkId, has_backlog: bool) {
        let Some(link) = self.links.get_mut(&id) else { return };
        link.has_backlog = has_backlog;
        let channel = &link.channel;
        let interest = match (link.has_lane, has_backlog) {
            (false, _) => Interest::HangUp,
            (true, false) if link.stands_by => Interest::Read,
            (true, true) if link.stands_by => Interest::ReadWrite,
            // The end of a TCP stream is for the lane to judge, which knows of a goodbye before it.
            (true, false) => Interest::Failure,
            (true, true) => Interest::Write,
        };
        if let Err(error) = self.events.watch(&*channel.socket, interest, id) {
            ucs::warn!("{error}; the death of a peer may go unnoticed");
        }
    }

    /// Leaves a session's link to its worker for a while, after which it is watched again.
    pub fn lend_carrier(&mut self, id: LinkId, key: PairKey) {
        let Some(link) = self.links.get_mut(&id).filter(|link| !link.has_backlog) else { return };
        self.events.forget(&*link.channel.socket);
        let until = Instant::now() + LOAN;
        if let Some(old) = link.lent_until.replace(until) {
            self.timers.remove(&(old, Timer::Reclaim(key)));
        }
        self.timers.insert((until, Timer::Reclaim(key)));
    }

    pub fn why_ended(&self, id: LinkId) -> Error {
        match self.links.get(&id).and_then(|link| link.channel.socket.take_error().ok()?) {
            Some(cause) => Error::os("use the connection", cause),
            None => Error::new(Status::ConnectionReset, "the connection ended"),
        }
    }

    pub fn set_timer(&mut self, after: Duration, timer: Timer) {
        self.timers.insert((Instant::now() + after, timer));
    }

    pub fn retry_soon(&mut self, timer: Timer) {
        self.set_timer(RETRY_INTERVAL, timer);
    }

    pub fn time_to_next_timer(&self) -> Option<Duration> {
        self.timers.first().map(|(due, _)| due.saturating_duration_since(Instant::now()))
    }

    pub fn take_due_timer(&mut self, now: Instant) -> Option<Timer> {
        self.timers.first().filter(|(due, _)| *due <= now)?;
        let (_, timer) = self.timers.pop_first()?;
        if let Timer::Retry(id) = timer {
            self.links.entry(id).and_modify(|link| link.retry_is_set = false);
        }
        Some(timer)
    }
}
