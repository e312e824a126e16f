//! Parking: a session does without a control connection until it needs one, and then dials as for a
//! repair.
//!
//! Each side sends `Park` to say that it does not need the connection, and closes the connection
//! when it receives the same. So neither side parks a session that the other does not have.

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

    /// The state that must be kept of the pair, if its session is parked and neither side has
    /// dialed.
    pub fn parked(&self) -> Option<(Epoch, &Target)> {
        let session =
            self.session.as_ref().filter(|_| self.is_parked() && self.candidates.is_empty())?;
        Some((session.epoch, session.redial.as_ref()?))
    }

    /// Closes the control connection, which neither side needs, and keeps the session.
    pub fn park(&mut self, env: &mut impl Environment) {
        if let Some(session) = &mut self.session {
            session.was_parked = true;
            if let Some(conn) = session.conn.take() {
                env.close(conn);
            }
        }
        self.settle(env);
    }

    /// Dials the peer of a parked session, because `cause` makes this side need a control
    /// connection.
    pub fn unpark(&mut self, cause: Error, env: &mut impl Environment) {
        if self.is_parked() {
            let target = self.session.as_ref().and_then(|session| session.redial.clone());
            self.dialing = target.map(|target| Dialing::new(target, Some(cause)));
            self.settle(env);
        }
    }

    /// Stops the dialing that `unpark` began, because this side no longer needs a control
    /// connection. Connections that the peer has dialed go on.
    pub fn stay_parked(&mut self, env: &mut impl Environment) {
        if self.session.as_ref().is_some_and(|session| session.was_parked && session.conn.is_none())
        {
            self.stop_dialing(env);
            self.close_candidates(|candidate| candidate.route.is_some(), env);
            self.settle(env);
        }
    }
}
