//! How two workers come to have exactly one control connection, and replace it when it breaks.
//! There is no I/O here: every effect goes through an [`Environment`].
//!
//! ```text
//! dialer   Hello   ->  acceptor     names itself, and the session that it repairs
//!          <- Welcome               names the session that it holds
//! decider  Offer   ->  other        chooses this connection, and proposes lanes
//!          <- Answer                the lanes that opened there
//!          Ready   ->               the lanes that opened on both sides; or another offer
//! ```
//!
//! The control connection has been [authenticated](super::auth) before. Either side may dial,
//! several routes at once. The side with the lower id is the *decider*. It makes its offer on one
//! verified connection at a time, so both sides end up with the same one. Whoever dialed a
//! connection that is not needed closes it.
//!
//! A decider that has a session cannot tell a late dial from the dial of a peer that has ended that
//! session, since the end of a TCP control connection waits behind data that only the worker reads.
//! So its welcome names the session, and a dialer that no longer has it says `Forgotten`.

mod dialing;
mod environment;
mod handshake;
mod parking;
mod recovery;
#[cfg(all(test, not(loom)))]
mod tests;

use ucs::{Error, Status};

use self::dialing::{Dialing, close_open_routes};
pub(super) use self::environment::{Environment, Failure, Route, Target};
use super::message::{Epoch, Hello, Message};
use super::{ConnId, SessionId};
use crate::PeerId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// The connection of a client that was admitted, whose `Hello` is expected.
    Expected,
    Dialed,
    Verified,
    Offered(Epoch),
    Answered(Epoch),
}

#[derive(Debug)]
struct Candidate {
    conn: ConnId,
    stage: Stage,
    /// The route, if this side dialed.
    route: Option<Route>,
    repairs: bool,
    /// The session that this side's welcome named.
    named: Option<SessionId>,
}

#[derive(Debug)]
struct Session {
    epoch: Epoch,
    /// `None` while the session is parked or being repaired.
    conn: Option<ConnId>,
    redial: Option<Target>,
    was_parked: bool,
}

#[derive(Debug)]
pub(super) struct Pair {
    /// This side's name, as the peer knows it.
    name: PeerId,
    peer: PeerId,
    candidates: Vec<Candidate>,
    /// Control connections that broke before `Ready` came, with the sessions that they were to
    /// carry.
    stranded: Vec<(ConnId, SessionId)>,
    dialing: Option<Dialing>,
    session: Option<Session>,
}

impl Pair {
    pub fn new(worker: PeerId, peer: PeerId) -> Self {
        let name = if peer == worker { PeerId(worker.0 | 1) } else { worker };
        let (candidates, stranded, dialing, session) = Default::default();
        Self { name, peer, candidates, stranded, dialing, session }
    }

    /// Whether the pair has no state, and so can be dropped.
    pub fn is_idle(&self) -> bool {
        self.candidates.is_empty()
            && self.stranded.is_empty()
            && self.dialing.is_none()
            && self.session.is_none()
    }

    /// This side's name, as the peer knows it.
    pub fn name(&self) -> PeerId {
        self.name
    }

    /// The routes on which the session's control connection is replaced.
    pub fn routes(&self) -> impl Iterator<Item = Route> {
        let target = self.session.as_ref().and_then(|session| session.redial.as_ref());
        target.map(|target| target.routes.clone()).unwrap_or_default().into_iter()
    }

    /// The control connection that carries the session.
    pub fn conn(&self) -> Option<ConnId> {
        self.session.as_ref()?.conn
    }

    /// Whether the pair has a session, or is dialing for one.
    pub fn is_engaged(&self) -> bool {
        self.session.is_some() || self.dialing.is_some()
    }

    /// Starts to dial the peer at the worker's request, unless the pair has a session or is dialing
    /// already.
    pub fn connect(&mut self, target: Target, env: &mut impl Environment) {
        if self.is_engaged() {
            close_open_routes(&target, env);
        } else {
            self.dialing = Some(Dialing::new(target, None));
        }
        self.settle(env);
    }

    /// Records that the worker has admitted the peer as a client on this control connection.
    pub fn expect(&mut self, conn: ConnId) {
        self.candidates.push(Candidate {
            conn,
            stage: Stage::Expected,
            route: None,
            repairs: false,
            named: None,
        });
    }

    /// Allows one more route to be dialed in parallel, because those dialed so far are slow.
    pub fn widen(&mut self, env: &mut impl Environment) {
        if let Some(dialing) = &mut self.dialing {
            dialing.may_widen = true;
        }
        self.settle(env);
    }

    /// Handles the `Hello` of a peer that has dialed, and has proved that it holds this worker's
    /// address.
    pub fn hello(&mut self, conn: ConnId, hello: Hello, env: &mut impl Environment) {
        self.candidates.retain(|candidate| candidate.conn != conn);
        if let Some(epoch) = hello.repairs {
            self.handle_repair(epoch, env);
        }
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
                env.send(conn, Message::Refuse("it has closed the connection".into()));
                env.close(conn);
                return self.settle(env);
            }
        }
        let repairs = hello.repairs.is_some();
        let holds = self.session.as_ref().filter(|_| self.decides() && !repairs);
        let holds = holds.map(|session| session.epoch);
        let named = holds.map(|epoch| epoch.session);
        env.send(conn, Message::Welcome { holds });
        self.candidates.push(Candidate {
            conn,
            stage: Stage::Verified,
            route: None,
            repairs,
            named,
        });
        self.settle(env);
    }

    pub fn message(&mut self, conn: ConnId, message: Message, env: &mut impl Environment) {
        if let Err(error) = self.step(conn, message, env) {
            self.refuse(conn, error, env);
        }
        self.settle(env);
    }

    /// Handles a control connection that has failed, or was closed by the peer.
    pub fn lost(&mut self, conn: ConnId, error: Error, env: &mut impl Environment) {
        if self.conn() == Some(conn) {
            self.break_link(error, env);
        } else {
            self.cut_off(conn, error, env);
        }
        self.settle(env);
    }

    /// Ends a session at the worker's request.
    pub fn release(&mut self, session: SessionId, env: &mut impl Environment) {
        if self.has_session(session) {
            self.end_session(None, env);
            self.settle(env);
        }
    }

    /// Ends the session because its lane has ended, and tells the worker why.
    pub fn end(&mut self, why: Error, env: &mut impl Environment) {
        self.end_session(Some(why), env);
        self.settle(env);
    }

    pub fn has_session(&self, session: SessionId) -> bool {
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
        let Some(conn) = session.conn.take() else { return };
        env.close(conn);
        match session.redial.clone() {
            Some(target) => {
                let ours = Some(session.epoch.session);
                self.dialing = Some(Dialing::new(target, Some(error)));
                // A peer that never got `Ready` would wait for an offer on these candidates, which
                // would delay the repair.
                let is_spare =
                    |c: &Candidate| c.stage == Stage::Verified && !c.repairs && c.named != ours;
                if self.decides() {
                    self.close_candidates(is_spare, env);
                }
            }
            None => {
                let why = format!("{} is gone: it has exited or was killed", self.peer);
                self.end_session(Some(Error::new(Status::ConnectionReset, why)), env);
            }
        }
    }

    /// Ends the session if there is one. The worker is told if there is an `error`, which there is
    /// unless the worker asked for the end.
    fn end_session(&mut self, error: Option<Error>, env: &mut impl Environment) {
        let Some(session) = self.session.take() else { return };
        if let Some(conn) = session.conn {
            env.close(conn);
        }
        self.stop_dialing(env);
        self.close_candidates(|candidate| candidate.repairs, env);
        if let Some(error) = error {
            env.lose(Some(session.epoch.session), error);
        }
    }

    fn close_candidates(
        &mut self,
        selected: impl Fn(&Candidate) -> bool,
        env: &mut impl Environment,
    ) {
        self.candidates
            .extract_if(.., |candidate| selected(candidate))
            .for_each(|c| env.close(c.conn));
    }

    fn refuse(&mut self, conn: ConnId, error: Error, env: &mut impl Environment) {
        env.send(conn, Message::Refuse(error.to_string()));
        self.drop_candidate(conn, error, env);
    }

    fn drop_candidate(&mut self, conn: ConnId, error: Error, env: &mut impl Environment) {
        env.close(conn);
        self.forget_candidate(conn, error);
    }

    fn forget_candidate(&mut self, conn: ConnId, error: Error) {
        let dropped = self.candidates.extract_if(.., |candidate| candidate.conn == conn).last();
        if let (Some(candidate), Some(dialing)) = (dropped, &mut self.dialing) {
            dialing.failures.push((candidate.route, error));
        }
    }

    /// Makes offers and dials routes as the state requires, until the pair has to wait for an
    /// event.
    fn settle(&mut self, env: &mut impl Environment) {
        while self.conn().is_none() {
            let has =
                |wanted: fn(Stage) -> bool| self.candidates.iter().position(|c| wanted(c.stage));
            if has(|stage| matches!(stage, Stage::Offered(_) | Stage::Answered(_))).is_some() {
                return;
            }
            // Only the peer can say that it no longer has the session.
            let is_usable =
                |c: &Candidate| c.stage == Stage::Verified && (c.repairs || self.session.is_none());
            match self.candidates.iter().position(is_usable) {
                Some(index) if self.decides() => self.offer(self.candidates[index].conn, env),
                Some(_) => return,
                None if has(|stage| stage == Stage::Expected).is_some() => return,
                None if self.dial_next(env) => {}
                None => return,
            }
        }
    }
}
