//! A session that does without a link until it needs one, and then dials as for a repair.
//!
//! Each side says on the link that it needs none, and closes it when it hears the same. So neither
//! parks a session that the other does not have.

use ucs::Error;

use super::dialing::Dialing;
use super::{Environment, Epoch, Pair, Session, Target};

impl Pair {
    pub fn with_parked(self, epoch: Epoch, target: Target) -> Self {
        Self {
            session: Some(Session { epoch, conn: None, redial: Some(target), was_parked: true }),
            ..self
        }
    }

    fn is_parked(&self) -> bool {
        self.session.is_some() && self.conn().is_none() && self.dialing.is_none()
    }

    /// All that it need remember, if it is parked and nobody has dialed.
    pub fn parked(&self) -> Option<(Epoch, &Target)> {
        let session =
            self.session.as_ref().filter(|_| self.is_parked() && self.candidates.is_empty())?;
        Some((session.epoch, session.redial.as_ref()?))
    }

    /// Neither side needs the link.
    pub fn park(&mut self, env: &mut impl Environment) {
        if let Some(session) = &mut self.session {
            session.was_parked = true;
            session.conn.take().into_iter().for_each(|conn| env.close(conn));
        }
        self.settle(env);
    }

    /// This side needs one, for that cause.
    pub fn unpark(&mut self, cause: Error, env: &mut impl Environment) {
        if self.is_parked() {
            let target = self.session.as_ref().and_then(|session| session.redial.clone());
            self.dialing = target.map(|target| Dialing::new(target, Some(cause)));
            self.settle(env);
        }
    }

    /// It no longer does. What the peer has dialed goes on.
    pub fn stay_parked(&mut self, env: &mut impl Environment) {
        if self.session.as_ref().is_some_and(|session| session.was_parked && session.conn.is_none())
        {
            self.stop_dialing(env);
            self.close_candidates(|candidate| candidate.route.is_some(), env);
            self.settle(env);
        }
    }
}
