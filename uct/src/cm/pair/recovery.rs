//! Recovery from a control connection that breaks while `Ready` is in flight. The decider has the
//! session by then, and its worker may have sent on it, while the other side cannot tell whether
//! the answer ever arrived.
//!
//! So that side keeps its lanes for a while. If the decider then names the session, in the hello of
//! a repair or in a welcome, the session begins on the broken control connection and is repaired
//! like any other.

use ucs::{Error, Status};

use super::{Environment, Epoch, Pair, Stage};
use crate::cm::{ConnId, SessionId};
use crate::transports::TransportSet;

fn broken() -> Error {
    Error::new(Status::ConnectionReset, "the connection broke")
}

impl Pair {
    /// The control connections on which this side waits for the `Ready` of a new session.
    fn unready(&self) -> impl Iterator<Item = (ConnId, Epoch)> {
        self.candidates.iter().filter_map(|candidate| match candidate.stage {
            Stage::Answered(epoch) if !candidate.repairs => Some((candidate.conn, epoch)),
            _ => None,
        })
    }

    /// Handles a control connection that does not carry the session, when it has failed or its
    /// lanes have been kept for long enough.
    pub(super) fn cut_off(&mut self, conn: ConnId, error: Error, env: &mut impl Environment) {
        self.stranded.retain(|&(kept, _)| kept != conn);
        let unready = self.unready().find(|&(unready, _)| unready == conn);
        match unready.filter(|_| self.session.is_none() && env.keep(conn)) {
            Some((_, epoch)) => {
                self.forget_candidate(conn, error);
                self.stranded.push((conn, epoch.session));
                self.confirm(epoch, env);
            }
            None => self.drop_candidate(conn, error, env),
        }
    }

    /// Handles the peer's repair of a session. If the `Ready` of that session has not come yet, it
    /// never will.
    pub(super) fn handle_repair(&mut self, epoch: Epoch, env: &mut impl Environment) {
        if let Some(conn) = self.unready_for(epoch.session) {
            self.cut_off(conn, broken(), env);
        }
        self.confirm(epoch, env);
    }

    pub(super) fn unready_for(&self, session: SessionId) -> Option<ConnId> {
        self.unready().find(|(_, epoch)| epoch.session == session).map(|(conn, _)| conn)
    }

    /// Begins a session whose `Ready` was missed. An epoch that has lanes shows that the decider
    /// has sent `Ready` with those lanes.
    pub(super) fn confirm(&mut self, epoch: Epoch, env: &mut impl Environment) {
        if epoch.lanes == TransportSet(0) {
            return;
        }
        // The decider may have begun repairs that this side knows nothing of.
        let epoch = Epoch { generation: 0, ..epoch };
        let unready = self.unready_for(epoch.session);
        for candidate in self.candidates.iter_mut().filter(|c| Some(c.conn) == unready) {
            candidate.stage = Stage::Answered(epoch);
        }
        let kept = self.stranded.extract_if(.., |kept| kept.1 == epoch.session).next();
        let Some((conn, _)) = kept else { return };
        match self.commit(conn, epoch, Some(epoch.lanes), env) {
            Ok(()) => self.break_link(broken(), env),
            Err(_) => env.close(conn),
        }
    }
}
