//! Trying the routes to a peer in turn, several at once if they are slow, and saying why all failed.

use ucs::{Error, Status};

use super::{Candidate, Environment, Pair, Route, Stage, Target};
use crate::link::message::{Hello, Message};

#[derive(Debug)]
pub(super) struct Dialing {
    target: Target,
    pub may_widen: bool,
    /// Why the session's link broke, in a repair.
    cause: Option<Error>,
    pub failures: Vec<(Option<Route>, Error)>,
}

impl Dialing {
    pub fn new(target: Target, cause: Option<Error>) -> Self {
        Self { target, may_widen: false, cause, failures: Vec::new() }
    }
}

impl Pair {
    pub(super) fn stop_dialing(&mut self, env: &mut impl Environment) {
        self.dialing.take().into_iter().for_each(|dialing| close_open_routes(&dialing.target, env));
    }

    /// Returns whether the state has changed.
    pub(super) fn dial_next(&mut self, env: &mut impl Environment) -> bool {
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

pub(super) fn close_open_routes(target: &Target, env: &mut impl Environment) {
    for route in &target.routes {
        if let Route::Open(link) = *route {
            env.close(link);
        }
    }
}
