//! Trying the routes to a peer in turn, several at once if they are slow, for as many rounds as the
//! environment allows, and saying why all failed.

use std::collections::VecDeque;

use ucs::{Error, Status};

use super::{Candidate, Environment, Failure, Pair, Route, Stage, Target};
use crate::PeerId;
use crate::cm::message::{Hello, Message};

/// Once this many dialed connections are slow, each further wait doubles their number.
const MANY_SLOW: usize = 4;
/// The most failures that an error message lists.
const FAILURES_TOLD: usize = 8;

#[derive(Debug)]
pub(super) struct Dialing {
    /// The peer's secret, and the routes that are left to try in this round.
    target: Target,
    tried: VecDeque<Route>,
    round: u32,
    is_paused: bool,
    pub may_widen: bool,
    /// Why the session's control connection broke, in a repair.
    cause: Option<Error>,
    /// The failures of this round.
    pub failures: Vec<Failure>,
}

impl Dialing {
    pub fn new(target: Target, cause: Option<Error>) -> Self {
        let (tried, round, is_paused, may_widen, failures) = Default::default();
        Self { target, tried, round, is_paused, may_widen, cause, failures }
    }

    /// Why the peer was not reached in this round.
    fn error(&self, peer: PeerId, was_refused: bool) -> Error {
        let describe = |(route, error): &Failure| match route {
            Some(route) => format!("at {route}: {error}"),
            None => error.to_string(),
        };
        let mut tried: Vec<_> = self.failures.iter().take(FAILURES_TOLD).map(describe).collect();
        match self.failures.len() {
            0 => tried.push("no route leads there".into()),
            1..=FAILURES_TOLD => {}
            all => tried.push(format!("{} more routes failed", all - FAILURES_TOLD)),
        }
        let tried = tried.join("; ");
        if let Some(cause) = &self.cause {
            let timed_out = cause.status() == Status::EndpointTimeout && !was_refused;
            let status = if timed_out { Status::EndpointTimeout } else { Status::ConnectionReset };
            let why = format!("{peer} is gone: {cause}, and a new connection failed ({tried})");
            Error::new(status, why)
        } else {
            let is_limit = self.failures.iter().any(|(_, e)| e.status() == Status::ExceedsLimit);
            let status = if is_limit { Status::ExceedsLimit } else { Status::Unreachable };
            Error::new(status, format!("cannot reach {peer} ({tried})"))
        }
    }
}

impl Pair {
    /// Starts the next round of dialing, when the pause after the last one is over.
    pub fn redial(&mut self, env: &mut impl Environment) {
        if let Some(dialing) = self.dialing.as_mut().filter(|dialing| dialing.is_paused) {
            dialing.target.routes = std::mem::take(&mut dialing.tried);
            dialing.failures.clear();
            (dialing.round, dialing.is_paused) = (dialing.round.saturating_add(1), false);
        }
        self.settle(env);
    }

    pub(super) fn stop_dialing(&mut self, env: &mut impl Environment) {
        if let Some(dialing) = self.dialing.take() {
            close_open_routes(&dialing.target, env);
        }
    }

    /// Dials the next route if that is due, or ends the round. Returns whether the state has
    /// changed.
    pub(super) fn dial_next(&mut self, env: &mut impl Environment) -> bool {
        let Some(dialing) = &mut self.dialing else { return false };
        // TCP must not overtake a Unix socket, which brings faster lanes and is never silent.
        let waits_for_local =
            self.candidates.iter().any(|c| matches!(c.route, Some(Route::Local(_))));
        if waits_for_local || !(self.candidates.is_empty() || dialing.may_widen) {
            return false;
        }
        let Some(route) = dialing.target.routes.pop_front() else {
            if self.candidates.is_empty() && !dialing.is_paused {
                let repairs = dialing.cause.is_some();
                dialing.is_paused = env.redial_soon(repairs, dialing.round, &dialing.failures);
                if !dialing.is_paused {
                    self.give_up(env);
                } else if env.is_silence_due() {
                    let why = dialing.error(self.peer, env.was_refused());
                    env.report_silence(repairs, why);
                }
            }
            return false;
        };
        dialing.tried.extend(Some(route).filter(|route| !matches!(route, Route::Open(_))));
        let slow = self.candidates.len();
        dialing.may_widen = slow >= MANY_SLOW && !(slow + 1).is_power_of_two();
        match env.dial(route, dialing.target.secret) {
            Ok(conn) => {
                let repairs = self.session.as_ref().map(|session| session.epoch);
                env.send(conn, Message::Hello(Hello { from: self.name, repairs }));
                env.widen_soon();
                env.hurry(conn, dialing.cause.is_some(), &dialing.failures);
                self.candidates.push(Candidate {
                    conn,
                    stage: Stage::Dialed,
                    route: Some(route),
                    repairs: repairs.is_some(),
                    named: None,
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
        let Some(dialing) = self.dialing.take() else { return };
        let error = dialing.error(self.peer, env.was_refused());
        if dialing.cause.is_some() {
            self.end_session(Some(error), env);
        } else {
            env.lose(None, error);
        }
    }
}

pub(super) fn close_open_routes(target: &Target, env: &mut impl Environment) {
    for route in &target.routes {
        if let Route::Open(conn) = *route {
            env.close(conn);
        }
    }
}
