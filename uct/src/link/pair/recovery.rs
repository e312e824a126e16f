//! A link that breaks with `Ready` on its way. The decider has the session by then, and its worker
//! may have sent on it, while the other side cannot tell whether the answer ever arrived.
//!
//! So that side keeps its lanes for a while. If the decider then names the session, in the hello of
//! a repair or in a welcome, the session begins on the broken link and is repaired like any other.

use ucs::{Error, Status};

use super::{Environment, Epoch, Pair, Stage};
use crate::link::{LinkId, SessionId};
use crate::transports::TransportSet;

fn broken() -> Error {
    Error::new(Status::ConnectionReset, "the connection broke")
}

impl Pair {
    /// The links on which this side waits for the `Ready` of a new session.
    fn unready(&self) -> impl Iterator<Item = (LinkId, Epoch)> {
        self.candidates.iter().filter_map(|candidate| match candidate.stage {
            Stage::Answered(epoch) if !candidate.repairs => Some((candidate.link, epoch)),
            _ => None,
        })
    }

    /// A link that does not carry the session has failed, or has been kept for long enough.
    pub(super) fn cut_off(&mut self, link: LinkId, error: Error, env: &mut impl Environment) {
        self.stranded.retain(|&(kept, _)| kept != link);
        let unready = self.unready().find(|&(unready, _)| unready == link);
        match unready.filter(|_| self.session.is_none() && env.keep(link)) {
            Some((_, epoch)) => {
                self.forget_candidate(link, error);
                self.stranded.push((link, epoch.session));
                self.confirm(epoch, env);
            }
            None => self.drop_candidate(link, error, env),
        }
    }

    /// The peer repairs a session, so its `Ready` will not come if it has not yet.
    pub(super) fn hear_of_repair(&mut self, epoch: Epoch, env: &mut impl Environment) {
        let link = self.unready_for(epoch.session);
        link.into_iter().for_each(|link| self.cut_off(link, broken(), env));
        self.confirm(epoch, env);
    }

    pub(super) fn unready_for(&self, session: SessionId) -> Option<LinkId> {
        self.unready().find(|(_, epoch)| epoch.session == session).map(|(link, _)| link)
    }

    /// If the epoch has lanes, the decider has said `Ready` with them.
    pub(super) fn confirm(&mut self, epoch: Epoch, env: &mut impl Environment) {
        if epoch.lanes == TransportSet(0) {
            return;
        }
        // The decider may have begun repairs that this side has never heard of.
        let epoch = Epoch { generation: 0, ..epoch };
        let unready = self.unready_for(epoch.session);
        for candidate in self.candidates.iter_mut().filter(|c| Some(c.link) == unready) {
            candidate.stage = Stage::Answered(epoch);
        }
        let kept = self.stranded.extract_if(.., |kept| kept.1 == epoch.session).next();
        let Some((link, _)) = kept else { return };
        match self.commit(link, epoch, Some(epoch.lanes), env) {
            Ok(()) => self.break_link(broken(), env),
            Err(_) => env.close(link),
        }
    }
}
