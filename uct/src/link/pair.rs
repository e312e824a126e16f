//! How two workers come to have exactly one link, and replace it when it breaks. There is no I/O
//! here: every effect goes through an [`Environment`].
//!
//! ```text
//! dialer   Hello   ->  acceptor     proves that it holds the address
//!          <- Welcome               proves that it is that worker
//! decider  Offer   ->  other        chooses this link, and proposes lanes
//!          <- Answer                the lanes that opened there
//!          Ready   ->               the lanes that opened on both sides
//! ```
//!
//! Either side may dial, several routes at once. The side with the lower name is the decider, and
//! offers on one verified link at a time, so both end up with the same one. Whoever dialed a link
//! that is not needed closes it.
//!
//! A decider that has a session cannot tell a late dial from the dial of a peer that has ended that
//! session, since the end of a TCP link waits behind data that only the worker reads. So its welcome
//! names the session, and a dialer that no longer has it says `Forgotten`.

use std::collections::VecDeque;
use std::fmt;
use std::net::SocketAddr;

use ucs::{Error, Result, Status};

use super::message::{Epoch, Hello, Message, Terms};
use super::{LinkId, SessionId, malformed};
use crate::PeerId;
use crate::address::Secret;
use crate::transports::TransportSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// The Unix socket of a context.
    Local(u64),
    Tcp(SocketAddr),
    /// The connection that this side made to the peer's listener.
    Open(LinkId),
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(_) => f.write_str("this host"),
            Self::Tcp(address) => address.fmt(f),
            Self::Open(_) => f.write_str("its listener"),
        }
    }
}

/// What it takes to dial a peer.
#[derive(Clone, Debug)]
pub(super) struct Target {
    pub secret: Secret,
    pub routes: VecDeque<Route>,
}

pub(super) trait Environment {
    fn dial(&mut self, route: Route) -> Result<LinkId>;
    fn send(&mut self, link: LinkId, message: Message);
    fn close(&mut self, link: LinkId);
    /// Calls [`Pair::widen`] after a moment.
    fn widen_soon(&mut self);
    /// Starts lanes as the decider, and names their session.
    fn propose(&mut self, link: LinkId) -> Result<(SessionId, Terms)>;
    /// Opens lanes as the other side.
    fn answer(&mut self, link: LinkId, offer: Terms) -> Result<Terms>;
    /// Finishes the decider's lanes, and returns those that opened.
    fn conclude(&mut self, link: LinkId, answer: Terms) -> Result<TransportSet>;
    /// Gives the lanes to the worker. Returns how to dial again, if they can be repaired.
    fn establish(
        &mut self,
        link: LinkId,
        session: SessionId,
        lanes: TransportSet,
    ) -> Result<Option<Target>>;
    /// Moves the session's lanes to a new link.
    fn resume(&mut self, link: LinkId, session: SessionId) -> Result<()>;
    /// Tells the worker that its session has ended, or that none could be made.
    fn lose(&mut self, session: Option<SessionId>, error: Error);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// A client that was admitted may say hello on it.
    Expected,
    Dialed {
        proof: u64,
    },
    Verified,
    Offered(Epoch),
    Answered(Epoch),
}

#[derive(Debug)]
struct Candidate {
    link: LinkId,
    stage: Stage,
    /// The route, if this side dialed.
    route: Option<Route>,
    repairs: bool,
}

#[derive(Debug)]
struct Session {
    epoch: Epoch,
    /// `None` while it is being repaired.
    link: Option<LinkId>,
    redial: Option<Target>,
}

#[derive(Debug)]
struct Dialing {
    target: Target,
    may_widen: bool,
    /// Why the session's link broke, in a repair.
    cause: Option<Error>,
    failures: Vec<(Option<Route>, Error)>,
}

#[derive(Debug)]
pub(super) struct Pair {
    /// This side's name, as the peer knows it.
    name: PeerId,
    peer: PeerId,
    candidates: Vec<Candidate>,
    dialing: Option<Dialing>,
    session: Option<Session>,
}

impl Pair {
    pub fn new(worker: PeerId, peer: PeerId) -> Self {
        let name = if peer == worker { PeerId(worker.0 | 1) } else { worker };
        Self { name, peer, candidates: Vec::new(), dialing: None, session: None }
    }

    /// Whether there is nothing to remember.
    pub fn is_idle(&self) -> bool {
        self.candidates.is_empty() && self.dialing.is_none() && self.session.is_none()
    }

    /// The link that carries the session.
    pub fn link(&self) -> Option<LinkId> {
        self.session.as_ref()?.link
    }

    /// The worker wants a connection.
    pub fn connect(&mut self, target: Target, env: &mut impl Environment) {
        if self.session.is_some() || self.dialing.is_some() {
            close_open_routes(&target, env);
        } else {
            self.dialing =
                Some(Dialing { target, may_widen: false, cause: None, failures: Vec::new() });
        }
        self.settle(env);
    }

    /// The worker has admitted the peer as a client on this link.
    pub fn expect(&mut self, link: LinkId) {
        self.candidates.push(Candidate {
            link,
            stage: Stage::Expected,
            route: None,
            repairs: false,
        });
    }

    /// The routes that were dialed are slow, so one more may be tried beside them.
    pub fn widen(&mut self, env: &mut impl Environment) {
        self.dialing.iter_mut().for_each(|dialing| dialing.may_widen = true);
        self.settle(env);
    }

    /// The peer has dialed, and shown the secret's first half. `proof` is the second.
    pub fn hello(&mut self, link: LinkId, hello: Hello, proof: u64, env: &mut impl Environment) {
        self.candidates.retain(|candidate| candidate.link != link);
        let ours = self.session.as_ref().map(|session| session.epoch);
        match (hello.repairs, ours) {
            (None, _) => {}
            (Some(theirs), Some(ours)) if theirs.session == ours.session => {
                if theirs.generation >= ours.generation {
                    self.break_link(
                        Error::new(Status::ConnectionReset, "the connection broke"),
                        env,
                    );
                }
            }
            (Some(_), _) => {
                env.send(link, Message::Refuse("it has closed the connection".into()));
                env.close(link);
                return self.settle(env);
            }
        }
        let repairs = hello.repairs.is_some();
        let holds = self.session.as_ref().filter(|_| self.decides() && !repairs);
        let holds = holds.map(|session| session.epoch.session);
        env.send(link, Message::Welcome { proof, holds });
        self.candidates.push(Candidate { link, stage: Stage::Verified, route: None, repairs });
        self.settle(env);
    }

    pub fn message(&mut self, link: LinkId, message: Message, env: &mut impl Environment) {
        if let Err(error) = self.step(link, message, env) {
            self.refuse(link, error, env);
        }
        self.settle(env);
    }

    /// A link has failed, or was closed by the peer.
    pub fn lost(&mut self, link: LinkId, error: Error, env: &mut impl Environment) {
        if self.link() == Some(link) {
            self.break_link(error, env);
        } else {
            self.drop_candidate(link, error, env);
        }
        self.settle(env);
    }

    /// The worker is done with a session.
    pub fn release(&mut self, session: SessionId, env: &mut impl Environment) {
        if self.has_session(session) {
            self.end_session(None, env);
            self.settle(env);
        }
    }

    fn step(&mut self, link: LinkId, message: Message, env: &mut impl Environment) -> Result<()> {
        let index = self.candidates.iter().position(|c| c.link == link).ok_or_else(malformed)?;
        let (stage, repairs) = (self.candidates[index].stage, self.candidates[index].repairs);
        let stage = match (stage, message) {
            (_, Message::Refuse(why)) => {
                self.drop_candidate(link, Error::new(Status::Unreachable, why), env);
                return Ok(());
            }
            (Stage::Dialed { proof }, Message::Welcome { proof: shown, holds })
                if shown == proof =>
            {
                if let Some(session) = holds.filter(|&session| !self.knows(session)) {
                    env.send(link, Message::Forgotten(session));
                }
                Stage::Verified
            }
            (Stage::Verified | Stage::Offered(_), Message::Forgotten(session)) => {
                if self.has_session(session) {
                    self.end_session(Some(self.superseded()), env);
                }
                stage
            }
            (Stage::Verified, Message::Offer(epoch, Some(offer)))
                if !self.decides() && !repairs =>
            {
                self.end_session(Some(self.superseded()), env);
                let answer = env.answer(link, offer)?;
                env.send(link, Message::Answer(Some(answer)));
                Stage::Answered(epoch)
            }
            (Stage::Verified, Message::Offer(epoch, None)) if !self.decides() && repairs => {
                self.break_link(Error::new(Status::ConnectionReset, "the connection broke"), env);
                let session =
                    self.session.as_mut().filter(|ours| ours.epoch.session == epoch.session);
                session.ok_or_else(malformed)?.epoch = epoch;
                env.send(link, Message::Answer(None));
                Stage::Answered(epoch)
            }
            (Stage::Offered(epoch), Message::Answer(answer)) if answer.is_none() == repairs => {
                let lanes = answer
                    .map(|answer| env.conclude(link, answer))
                    .transpose()?
                    .unwrap_or_default();
                env.send(link, Message::Ready(lanes));
                return self.commit(link, epoch, (!repairs).then_some(lanes), env);
            }
            (Stage::Answered(epoch), Message::Ready(lanes)) => {
                return self.commit(link, epoch, (!repairs).then_some(lanes), env);
            }
            _ => return Err(malformed()),
        };
        self.candidates.iter_mut().filter(|c| c.link == link).for_each(|c| c.stage = stage);
        Ok(())
    }

    /// Makes a candidate the session's link, with new lanes or with those that the session has.
    fn commit(
        &mut self,
        link: LinkId,
        epoch: Epoch,
        lanes: Option<TransportSet>,
        env: &mut impl Environment,
    ) -> Result<()> {
        if let Some(lanes) = lanes {
            self.end_session(Some(self.superseded()), env);
            let redial = env.establish(link, epoch.session, lanes)?;
            self.session = Some(Session { epoch, link: Some(link), redial });
        } else {
            let session = self.session.as_mut().filter(|session| session.link.is_none());
            let session = session.ok_or_else(malformed)?;
            env.resume(link, epoch.session)?;
            session.link = Some(link);
        }
        self.candidates.retain(|candidate| candidate.link != link);
        self.stop_dialing(env);
        self.close_candidates(|candidate| candidate.route.is_some(), env);
        Ok(())
    }

    /// Whether this side has the session, or is about to.
    fn knows(&self, session: SessionId) -> bool {
        let answered =
            |c: &Candidate| matches!(c.stage, Stage::Answered(e) if e.session == session);
        self.has_session(session) || self.candidates.iter().any(answered)
    }

    fn has_session(&self, session: SessionId) -> bool {
        self.session.as_ref().is_some_and(|ours| ours.epoch.session == session)
    }

    fn decides(&self) -> bool {
        self.name < self.peer
    }

    fn superseded(&self) -> Error {
        Error::new(Status::ConnectionReset, format!("{} has given up its connection", self.peer))
    }

    fn break_link(&mut self, error: Error, env: &mut impl Environment) {
        let Some(session) = &mut self.session else { return };
        let Some(link) = session.link.take() else { return };
        env.close(link);
        match session.redial.clone() {
            Some(target) => {
                self.dialing = Some(Dialing {
                    target,
                    may_widen: false,
                    cause: Some(error),
                    failures: Vec::new(),
                });
            }
            None => {
                let why = format!("{} is gone: it has exited or was killed", self.peer);
                self.end_session(Some(Error::new(Status::ConnectionReset, why)), env);
            }
        }
    }

    /// Ends the session if there is one, and tells the worker unless that was its own wish.
    fn end_session(&mut self, error: Option<Error>, env: &mut impl Environment) {
        let Some(session) = self.session.take() else { return };
        session.link.into_iter().for_each(|link| env.close(link));
        self.stop_dialing(env);
        self.close_candidates(|candidate| candidate.repairs, env);
        error.into_iter().for_each(|error| env.lose(Some(session.epoch.session), error));
    }

    fn stop_dialing(&mut self, env: &mut impl Environment) {
        self.dialing.take().into_iter().for_each(|dialing| close_open_routes(&dialing.target, env));
    }

    fn close_candidates(
        &mut self,
        selected: impl Fn(&Candidate) -> bool,
        env: &mut impl Environment,
    ) {
        self.candidates
            .extract_if(.., |candidate| selected(candidate))
            .for_each(|c| env.close(c.link));
    }

    fn refuse(&mut self, link: LinkId, error: Error, env: &mut impl Environment) {
        env.send(link, Message::Refuse(error.to_string()));
        self.drop_candidate(link, error, env);
    }

    fn drop_candidate(&mut self, link: LinkId, error: Error, env: &mut impl Environment) {
        env.close(link);
        let dropped = self.candidates.extract_if(.., |candidate| candidate.link == link).last();
        if let (Some(candidate), Some(dialing)) = (dropped, &mut self.dialing) {
            dialing.failures.push((candidate.route, error));
        }
    }

    /// Does whatever the state calls for, until it has to wait.
    fn settle(&mut self, env: &mut impl Environment) {
        while self.link().is_none() {
            let has =
                |wanted: fn(Stage) -> bool| self.candidates.iter().position(|c| wanted(c.stage));
            if has(|stage| matches!(stage, Stage::Offered(_) | Stage::Answered(_))).is_some() {
                return;
            }
            match has(|stage| stage == Stage::Verified) {
                Some(index) if self.decides() => self.offer(self.candidates[index].link, env),
                Some(_) => return,
                None if has(|stage| stage == Stage::Expected).is_some() => return,
                None if self.dial_next(env) => {}
                None => return,
            }
        }
    }

    fn offer(&mut self, link: LinkId, env: &mut impl Environment) {
        let repairs =
            self.candidates.iter().any(|candidate| candidate.link == link && candidate.repairs);
        let offer = match &mut self.session {
            Some(Session { epoch, .. }) if repairs => {
                epoch.generation = epoch.generation.saturating_add(1);
                Ok((*epoch, None))
            }
            _ => {
                self.end_session(Some(self.superseded()), env);
                env.propose(link)
                    .map(|(session, terms)| (Epoch { session, generation: 0 }, Some(terms)))
            }
        };
        match offer {
            Ok((epoch, terms)) => {
                env.send(link, Message::Offer(epoch, terms));
                self.candidates
                    .iter_mut()
                    .filter(|c| c.link == link)
                    .for_each(|c| c.stage = Stage::Offered(epoch));
            }
            Err(error) => self.refuse(link, error, env),
        }
    }

    /// Returns whether the state has changed.
    fn dial_next(&mut self, env: &mut impl Environment) -> bool {
        let Some(dialing) = &mut self.dialing else { return false };
        // TCP must not overtake a Unix socket, which brings faster lanes and is never silent.
        let waits_for_local =
            self.candidates.iter().any(|c| matches!(c.route, Some(Route::Local(_))));
        if waits_for_local || !(self.candidates.is_empty() || dialing.may_widen) {
            return false;
        }
        let Some(route) = dialing.target.routes.pop_front() else {
            if self.candidates.is_empty() {
                self.give_up(env);
            }
            return false;
        };
        dialing.may_widen = false;
        match env.dial(route) {
            Ok(link) => {
                let (secret, repairs) =
                    (dialing.target.secret, self.session.as_ref().map(|s| s.epoch));
                let hello = Hello {
                    to: self.peer.worker(),
                    proof: secret.dialer,
                    from: self.name,
                    repairs,
                };
                env.send(link, Message::Hello(hello));
                env.widen_soon();
                let stage = Stage::Dialed { proof: secret.acceptor };
                self.candidates.push(Candidate {
                    link,
                    stage,
                    route: Some(route),
                    repairs: repairs.is_some(),
                });
            }
            Err(error) => {
                dialing.failures.push((Some(route), error));
                dialing.may_widen = true;
            }
        }
        true
    }

    fn give_up(&mut self, env: &mut impl Environment) {
        let Some(Dialing { cause, failures, .. }) = self.dialing.take() else { return };
        let describe = |(route, error): &(Option<Route>, Error)| match route {
            Some(route) => format!("at {route}: {error}"),
            None => error.to_string(),
        };
        let tried = failures.iter().map(describe).collect::<Vec<_>>().join("; ");
        let any = |status| failures.iter().any(|(_, error)| error.status() == status);
        if let Some(cause) = cause {
            let timed_out = cause.status() == Status::EndpointTimeout;
            let status = if timed_out { Status::EndpointTimeout } else { Status::ConnectionReset };
            let why = format!("{} is gone: {cause}, and a new one failed ({tried})", self.peer);
            self.end_session(Some(Error::new(status, why)), env);
        } else {
            let status =
                if any(Status::ExceedsLimit) { Status::ExceedsLimit } else { Status::Unreachable };
            env.lose(None, Error::new(status, format!("cannot reach {} ({tried})", self.peer)));
        }
    }
}

fn close_open_routes(target: &Target, env: &mut impl Environment) {
    for route in &target.routes {
        if let Route::Open(link) = *route {
            env.close(link);
        }
    }
}
