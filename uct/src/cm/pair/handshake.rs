//! The handshake on one control connection: which message may come at which stage, and what it
//! leads to.

use ucs::{Error, Result, Status};

use super::{Candidate, Environment, Pair, Session, Stage};
use crate::cm::message::{Epoch, Message};
use crate::cm::{ConnId, SessionId, malformed};
use crate::transports::TransportSet;

impl Pair {
    pub(super) fn step(
        &mut self,
        conn: ConnId,
        message: Message,
        env: &mut impl Environment,
    ) -> Result<()> {
        let index = self.candidates.iter().position(|c| c.conn == conn).ok_or_else(malformed)?;
        let (stage, repairs) = (self.candidates[index].stage, self.candidates[index].repairs);
        let stage = match (stage, message) {
            (_, Message::Refuse(why)) => {
                self.drop_candidate(conn, Error::new(Status::Unreachable, why), env);
                return Ok(());
            }
            (Stage::Dialed, Message::Welcome { holds }) => {
                if let Some(epoch) = holds {
                    self.confirm(epoch, env);
                }
                if let Some(epoch) = holds.filter(|epoch| !self.knows(epoch.session)) {
                    env.send(conn, Message::Forgotten(epoch.session));
                }
                Stage::Verified
            }
            (Stage::Verified | Stage::Offered(_), Message::Forgotten(session)) => {
                if self.has_session(session) {
                    self.end_session(Some(self.superseded()), env);
                }
                stage
            }
            (Stage::Verified | Stage::Answered(_), Message::Offer(epoch, Some(offer)))
                if !self.decides() && !repairs =>
            {
                self.end_session(Some(self.superseded()), env);
                let answer = env.answer(conn, offer)?;
                env.send(conn, Message::Answer(Some(answer)));
                Stage::Answered(epoch)
            }
            (Stage::Verified, Message::Offer(epoch, None)) if !self.decides() && repairs => {
                self.take_up(epoch, env)?;
                env.send(conn, Message::Answer(None));
                Stage::Answered(epoch)
            }
            (Stage::Offered(epoch), Message::Answer(answer)) if answer.is_none() == repairs => {
                let concluded = answer.map(|answer| env.conclude(conn, answer)).transpose()?;
                let Some(lanes) = concluded.unwrap_or(Some(TransportSet(0))) else {
                    self.offer(conn, env);
                    return Ok(());
                };
                env.send(conn, Message::Ready(lanes));
                return self.commit(conn, epoch, (!repairs).then_some(lanes), env);
            }
            (Stage::Answered(epoch), Message::Ready(lanes)) => {
                return self.commit(conn, epoch, (!repairs).then_some(lanes), env);
            }
            _ => return Err(malformed()),
        };
        self.candidates.iter_mut().filter(|c| c.conn == conn).for_each(|c| c.stage = stage);
        Ok(())
    }

    /// Adopts the generation that a repair's offer names. The decider has given up all earlier
    /// generations, whose messages may still arrive on other control connections.
    fn take_up(&mut self, epoch: Epoch, env: &mut impl Environment) -> Result<()> {
        let precedes = |ours: &&mut Session| {
            ours.epoch.session == epoch.session && ours.epoch.generation < epoch.generation
        };
        self.session.as_mut().filter(precedes).ok_or_else(malformed)?.epoch = epoch;
        self.break_link(Error::new(Status::ConnectionReset, "the connection broke"), env);
        self.close_candidates(|c| c.repairs && matches!(c.stage, Stage::Answered(_)), env);
        Ok(())
    }

    /// Makes a candidate the session's control connection, with new lanes or with those that the
    /// session has.
    pub(super) fn commit(
        &mut self,
        conn: ConnId,
        epoch: Epoch,
        lanes: Option<TransportSet>,
        env: &mut impl Environment,
    ) -> Result<()> {
        if let Some(lanes) = lanes {
            self.end_session(Some(self.superseded()), env);
            let redial = env.establish(conn, epoch.session, lanes);
            let redial = redial.inspect_err(|_| self.disown(epoch.session, env))?;
            self.stranded.drain(..).for_each(|(conn, _)| env.close(conn));
            if redial.is_some() && !self.decides() {
                // The decider has given up the other candidates, but an earlier offer may still
                // arrive on one of them.
                let is_spare = |c: &Candidate| c.conn != conn && c.stage != Stage::Expected;
                self.close_candidates(is_spare, env);
            }
            let epoch = Epoch { lanes, ..epoch };
            self.session = Some(Session { epoch, conn: Some(conn), redial, was_parked: false });
        } else {
            let session = self.session.as_mut().filter(|session| session.conn.is_none());
            let session = session.ok_or_else(malformed)?;
            env.resume(conn, epoch.session)?;
            session.conn = Some(conn);
        }
        self.candidates.retain(|candidate| candidate.conn != conn);
        self.stop_dialing(env);
        self.close_candidates(|candidate| candidate.route.is_some(), env);
        self.candidates.shrink_to_fit();
        Ok(())
    }

    /// Tells the decider, on the control connections that wait for its offer, that a session could
    /// not be established.
    fn disown(&self, session: SessionId, env: &mut impl Environment) {
        let waits =
            |c: &&Candidate| !self.decides() && c.stage == Stage::Verified && c.route.is_some();
        for candidate in self.candidates.iter().filter(waits) {
            env.send(candidate.conn, Message::Forgotten(session));
        }
    }

    /// Whether this side has the session, or is about to.
    fn knows(&self, session: SessionId) -> bool {
        let answered =
            |c: &Candidate| matches!(c.stage, Stage::Answered(e) if e.session == session);
        self.has_session(session) || self.candidates.iter().any(answered)
    }

    pub(super) fn offer(&mut self, conn: ConnId, env: &mut impl Environment) {
        let repairs =
            self.candidates.iter().any(|candidate| candidate.conn == conn && candidate.repairs);
        let offer = match &mut self.session {
            Some(Session { epoch, .. }) if repairs => {
                epoch.generation = epoch.generation.saturating_add(1);
                Ok((*epoch, None))
            }
            _ => {
                self.end_session(Some(self.superseded()), env);
                env.propose(conn).map(|(session, params)| (Epoch::new(session, 0), Some(params)))
            }
        };
        match offer {
            Ok((epoch, params)) => {
                env.send(conn, Message::Offer(epoch, params));
                self.candidates
                    .iter_mut()
                    .filter(|c| c.conn == conn)
                    .for_each(|c| c.stage = Stage::Offered(epoch));
            }
            Err(error) => self.refuse(conn, error, env),
        }
    }
}
