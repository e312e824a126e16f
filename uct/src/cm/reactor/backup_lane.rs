//! Sessions whose lane is RDMA: their control connection holds a backup lane, or is parked (closed)
//! until it is needed.

use std::time::Duration;

use ucs::{Error, Status};

use super::{PairState, Reactor, Timer};
use crate::cm::message::Epoch;
use crate::cm::pair::{Pair, Route};
use crate::cm::redial::Redial;
use crate::cm::service::PairKey;
use crate::cm::{ConnId, Heard, Network, Notice, PATROL_PERIOD, Repair, Session, SessionId};

/// All that is kept of a pair while the pair has no control connection. The rest is worked out
/// again from the address.
pub(super) struct Parked {
    pub repair: Box<dyn Repair>,
    pub session: Session,
    /// A route that is known to work, and that the address does not give.
    dialed: Option<Box<Route>>,
    generation: u32,
    /// The index of the witness (see `redial`) among the routes that the address gives.
    witness: Option<u8>,
    sees_process: bool,
}

impl PairState {
    /// Reduces the state to a `Parked`, or returns it unchanged if that is not possible.
    pub fn park(self: Box<Self>, network: &Network) -> Result<Parked, Box<Self>> {
        let parked = self.pair.parked().and_then(|(epoch, target)| {
            let routes = self.session.as_ref()?.routes(network);
            let dialed = target.routes.iter().find(|route| !routes.contains(route));
            let witness = routes.iter().position(|&route| Some(route) == self.redial.witness());
            let witness = witness.and_then(|place| place.try_into().ok());
            Some((epoch.generation.try_into().ok()?, dialed.copied().map(Box::new), witness))
        });
        let sees_process = self.redial.sees_process();
        match (parked, *self) {
            (
                Some((generation, dialed, witness)),
                Self { repair: Some(repair), session: Some(session), .. },
            ) => Ok(Parked { repair, session, dialed, generation, witness, sees_process }),
            (_, state) => Err(state.into()),
        }
    }
}

impl Parked {
    pub fn thaw(self, key: PairKey, network: &Network) -> PairState {
        let Self { repair, session, dialed, generation, witness, sees_process } = self;
        let routes = session.routes(network);
        let witness = witness.and_then(|place| routes.get(usize::from(place)).copied());
        let redial = Redial::new(session.address.place(), witness, sees_process);
        let target = redial.target(&session, routes, dialed.map(|route| *route));
        let epoch = Epoch::new(session.agreed, generation.into());
        let pair = Pair::new(key.worker, key.peer).with_parked(epoch, target);
        PairState { pair, session: Some(session), repair: Some(repair), goodbye: None, redial }
    }
}

impl Reactor {
    /// Fails a session's messages over to TCP, and dials the peer if the session is parked.
    pub(super) fn fail_over(
        &mut self,
        (key, id): (PairKey, SessionId),
        cause: Error,
        is_news: bool,
    ) {
        self.drive(key, |pair, effects| {
            match effects.backup_lane(id).map(|lane| lane.fail_over(is_news.then(|| cause.clone())))
            {
                Some(Ok(())) => pair.unpark(cause, effects),
                Some(Err(error)) => pair.end(error, effects),
                None => {}
            }
        });
        self.push(key);
    }

    /// Dials a parked peer that has not answered over RDMA for `silence`, to find out whether it is
    /// alive.
    pub(super) fn doubt(&mut self, (key, id): (PairKey, SessionId), silence: Duration) {
        self.drive(key, |pair, effects| {
            if effects.backup_lane(id).is_some() && pair.parked().is_some() {
                effects.redial.note_silence(silence);
                let cause = Error::new(Status::EndpointTimeout, "its adapter does not answer");
                pair.unpark(cause, effects);
            }
        });
    }

    /// Stops the dialing that `doubt` began, because RDMA reaches the peer again. The peer's
    /// process may be stopped, in which case it would answer no dial.
    pub(super) fn trust(&mut self, (key, id): (PairKey, SessionId)) {
        self.drive(key, |pair, effects| {
            if effects.backup_lane(id).is_some_and(|lane| !lane.has_failed_over()) {
                pair.stay_parked(effects);
            }
        });
    }

    /// Reads a control connection if it holds a backup lane, and returns whether it holds one.
    pub(super) fn listen_on(&mut self, key: PairKey, conn: ConnId) -> bool {
        let Some(PairState { repair: Some(repair), session: Some(session), .. }) =
            self.pairs.get_mut(&key).map(Box::as_mut)
        else {
            return false;
        };
        let Some(lane) = repair.backup_lane() else { return false };
        match (lane.listen(), lane.has_failed_over()) {
            (Heard::Nothing, false) => {}
            (Heard::Nothing, true) => self.push(key),
            (Heard::Park, _) => self.drive(key, |pair, effects| pair.park(effects)),
            (Heard::Takeover(lane), _) => {
                session.home.mailbox.post(Notice::FailedOver(session.clone(), lane));
                self.conns.get(conn).into_iter().for_each(|conn| conn.stands_by = false);
                self.push(key);
            }
            (Heard::Broken(error), _) => {
                self.drive(key, |pair, effects| pair.lost(conn, error, effects))
            }
            (Heard::End(error), _) => self.drive(key, |pair, effects| pair.end(error, effects)),
        }
        true
    }

    /// Calls each transport's periodic `patrol`, for work that neither workers nor control
    /// connections trigger. The timer is set again for as long as a transport has lanes.
    pub(super) fn patrol(&mut self) {
        self.conns.patrol_is_set = false;
        for (worker, _) in self.workers.values() {
            for (_, port) in &worker.ports {
                self.conns.patrol_is_set |= port.patrol(&self.conns.network, &worker.mailbox);
            }
        }
        if self.conns.patrol_is_set {
            self.conns.set_timer(PATROL_PERIOD, Timer::Patrol);
        }
        self.pairs.shrink_to(4 * self.pairs.len());
        self.conns.shrink();
    }
}
