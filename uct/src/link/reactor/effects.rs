//! The real environment of a pair: sockets, transports, and the worker's mailbox.

use std::sync::Arc;
use std::time::Duration;

use ucs::{Error, Result, Status};

use super::links::{Link, Links, Owner, Timer};
use crate::address::Secret;
use crate::link::auth::Opening;
use crate::link::message::{Message, Terms};
use crate::link::negotiate::Negotiation;
use crate::link::pair::{Environment, Failure, Route, Target};
use crate::link::redial::Redial;
use crate::link::service::PairKey;
use crate::link::session::Record;
use crate::link::{
    Established, Goodbye, LinkId, Notice, PATROL_PERIOD, Registration, Repair, Session, SessionId,
    StandingBy, malformed, random, sockets,
};
use crate::transports::{Opened, TransportSet};
use crate::{Address, fallback};

/// How long a route has to itself before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(50);

pub(in crate::link) struct Effects<'a> {
    pub links: &'a mut Links,
    pub key: PairKey,
    pub worker: &'a Arc<Registration>,
    pub address: &'a Address,
    pub session: &'a mut Option<Session>,
    pub repair: &'a mut Option<Box<dyn Repair>>,
    pub goodbye: &'a mut Option<Goodbye>,
    pub redial: &'a mut Redial,
}

impl Effects<'_> {
    /// The worker's name for the pair's session.
    fn handle(&self) -> SessionId {
        self.session.as_ref().map_or(0, |session| session.id)
    }

    /// The lane that stands by for the session which the worker names so.
    pub fn standby(&mut self, id: SessionId) -> Option<&mut dyn StandingBy> {
        let is_current = self.handle() == id;
        self.repair.as_mut().filter(|_| is_current)?.standby()
    }

    /// The link, if the handshake has left it, so that a lane's bytes cannot overtake any of it.
    fn flushed(&mut self, link: LinkId) -> Result<&mut Link> {
        let link = Some(self.links.get(link)?).filter(|link| link.channel.is_flushed());
        link.ok_or_else(|| {
            Error::new(Status::ConnectionReset, "the connection broke in the handshake")
        })
    }

    fn carry(&mut self, link: LinkId, has_backlog: bool) {
        self.links.set_owner(link, Owner::Carrier(self.key));
        let stands_by = self.standby(self.handle()).is_some();
        if let Ok(link) = self.links.get(link) {
            (link.has_lane, link.stands_by) = (self.repair.is_some(), stands_by);
            self.redial.carry(&link.channel);
            link.channel.shrink();
        }
        if stands_by && !std::mem::replace(&mut self.links.patrol_is_set, true) {
            self.links.set_timer(PATROL_PERIOD, Timer::Patrol);
        }
        self.links.set_deadline(link, None);
        self.links.watch_carrier(link, has_backlog);
    }
}

impl Environment for Effects<'_> {
    fn dial(&mut self, route: Route, secret: Secret) -> Result<LinkId> {
        let (owner, network) = (Owner::Pair(self.key), &self.links.network);
        let warn = |error: &Error| {
            if !fallback::passes(error) {
                fallback::warn("shm", format_args!("with {}", self.key.peer), error);
            }
        };
        let patience = network.settings.handshake_timeout.0;
        let (channel, patience) = match route {
            Route::Open(link) => return self.links.get(link).map(|_| link),
            // Nothing but the peer has this name, so it may take as long as it needs.
            Route::Local(context) => {
                (sockets::dial_locally(context, network).inspect_err(warn)?, None)
            }
            Route::Tcp(address) => (sockets::dial(address, network)?, patience),
        };
        let challenge = Opening::challenge(self.key.peer.worker(), secret)?;
        let link = self.links.add(channel.open(challenge), owner);
        self.links.set_deadline(link, patience);
        Ok(link)
    }

    fn send(&mut self, link: LinkId, message: Message) {
        self.links.send(link, &message);
    }

    fn close(&mut self, link: LinkId) {
        if let Ok(Link { owner: Owner::Carrier(_), channel, .. }) = self.links.get(link) {
            self.redial.lose(channel);
        }
        self.links.close(link);
    }

    fn keep(&mut self, link: LinkId) -> bool {
        self.links.strand(link, self.worker.silence_limit)
    }

    fn hurry(&mut self, link: LinkId, repairs: bool, failures: &[Failure]) {
        if let Some(time) = self.redial.connect_time(&self.links.network, repairs, failures) {
            self.links.set_timer(time, Timer::Connected(link));
        }
    }

    fn redial_soon(&mut self, repairs: bool, round: u32, failures: &[Failure]) -> bool {
        // A peer that has sent its remainder is about to close its sockets.
        if repairs && self.session.as_ref().is_some_and(Session::has_remainder) {
            return false;
        }
        if repairs && failures.iter().any(|(_, error)| fallback::passes(error)) {
            self.links.warn_of_files();
        }
        let (network, limit) = (&self.links.network, self.worker.silence_limit);
        let pause = match repairs {
            true => self.redial.pause(network, limit, round, failures),
            false => self.redial.first_pause(network, limit, round, failures),
        };
        pause.map(|pause| self.links.set_timer(pause, Timer::Redial(self.key))).is_some()
    }

    fn is_silence_due(&mut self) -> bool {
        self.redial.take_report()
    }

    fn report_silence(&mut self, repairs: bool, why: Error) {
        ucs::info!("{} is dialed on: {why}", self.key.peer);
        let session = repairs.then(|| self.handle());
        self.worker.mailbox.post(Notice::Silent(self.key.peer, session, why));
    }

    fn was_refused(&self) -> bool {
        self.redial.was_refused()
    }

    fn widen_soon(&mut self) {
        self.links.set_timer(HEAD_START, Timer::Widen(self.key));
    }

    fn propose(&mut self, link: LinkId) -> Result<(SessionId, Terms)> {
        let (network, link) = (self.links.network.clone(), self.links.get(link)?);
        let rounds = link.negotiation.take().map(|last| last.into_rounds()).unwrap_or_default();
        let negotiation = Negotiation::offer(self.worker, &link.info(network), rounds);
        Ok((random()?, link.negotiation.insert(negotiation.into()).terms(self.address)))
    }

    fn answer(&mut self, link: LinkId, offer: Terms) -> Result<Terms> {
        let (network, link) = (self.links.network.clone(), self.links.get(link)?);
        let rounds = link.negotiation.take().map(|last| last.into_rounds()).unwrap_or_default();
        let negotiation = Negotiation::answer(self.worker, &link.info(network), &offer, rounds)?;
        let negotiation = link.negotiation.insert(negotiation.into());
        let mut terms = negotiation.terms(self.address);
        negotiation.complete(self.key.peer, offer)?;
        let opened = negotiation.answered(self.worker)?;
        terms.lanes.retain(|lane| opened.contains(lane.0));
        Ok(terms)
    }

    fn conclude(&mut self, link: LinkId, answer: Terms) -> Result<Option<TransportSet>> {
        let negotiation = self.links.get(link)?.negotiation.as_mut().ok_or_else(malformed)?;
        negotiation.complete(self.key.peer, answer)?;
        negotiation.conclude(self.worker)
    }

    fn establish(
        &mut self,
        link: LinkId,
        agreed: SessionId,
        lanes: TransportSet,
    ) -> Result<Option<Target>> {
        let Link { negotiation, channel, .. } = self.flushed(link)?;
        let (socket, dialed) = (channel.socket.clone(), channel.dialed);
        let mut negotiation = negotiation.take().ok_or_else(malformed)?;
        let opened_on = negotiation.settle(lanes)?;
        let Negotiation { grant: granted, opened, peer, rounds, .. } = *negotiation;
        let (address, received) = peer.ok_or_else(malformed)?;
        ucs::debug!("connected to {} by {opened_on}", self.key.peer);
        let mut lanes: Vec<_> = opened.into_iter().map(|(_, lane)| lane).collect();
        let session = Session(Arc::new(Record {
            id: link,
            agreed,
            peer: self.key.peer,
            address,
            lanes: opened_on,
            failures: (!rounds.failures.is_empty()).then(|| rounds.failures.into()),
            home: self.worker.home(&self.links.inbox),
        }));
        let (mut repair, place) =
            (lanes.iter_mut().find_map(|lane| lane.take_repair()), session.address.place());
        if let Some(repair) = &mut repair
            && let Some(standby) = repair.standby()
        {
            standby.begin(&session, self.links.network.may_share_host(&place));
            repair.resume(socket)?;
        }
        (*self.repair, *self.session) = (repair, Some(session.clone()));
        *self.goodbye = lanes.iter().find_map(Opened::goodbye);
        self.redial.meet(&self.links.network, place);
        self.carry(link, false);
        let redial = self.repair.is_some().then(|| {
            self.redial.target(
                &session,
                session.routes(&self.links.network),
                dialed.map(Route::Tcp),
            )
        });
        let established = Established { session, lanes, granted, received };
        self.worker.mailbox.post(Notice::Up(established.into()));
        Ok(redial)
    }

    fn resume(&mut self, link: LinkId, _: SessionId) -> Result<()> {
        let socket = self.flushed(link)?.channel.socket.clone();
        let repair = self.repair.as_mut().ok_or_else(malformed)?;
        repair.resume(socket.clone())?;
        let (has_backlog, is_workers) = (repair.push(), repair.standby().is_none());
        self.carry(link, has_backlog);
        if is_workers {
            ucs::info!("the connection to {} broke, and goes on over a new one", self.key.peer);
            self.worker.mailbox.post(Notice::Relinked(self.handle(), socket));
        }
        Ok(())
    }

    fn lose(&mut self, session: Option<SessionId>, error: Error) {
        (*self.repair, *self.goodbye) = (None, None);
        self.worker.mailbox.post(match session {
            Some(_) => Notice::Down(self.key.peer, self.handle(), error),
            None => Notice::Unreachable(self.key.peer, error),
        });
    }
}
