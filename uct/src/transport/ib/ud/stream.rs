//! A stream: its protocol and its path, whom it tells of news, and how it watches its peer.
//!
//! A stream that is idle asks for an acknowledgement now and then, unless the context's keepalive is
//! paused. A peer that gives none may be stopped, so silence is only a suspicion, on which the
//! connection manager dials the peer.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ucs::event::Signal;
use ucs::sync::lock;
use ucs::{Error, Result, Status};

use super::port::Route;
use super::protocol::{Kind, Protocol};
use crate::cm::{Command, Session, SessionFlag};

/// How long a peer may owe an answer before it is suspected, and how often one on this host is asked.
pub(super) const SUSPICION: Duration = Duration::from_millis(400);
/// What each stream of a context adds to the time between two pings of any one, which bounds their
/// rate: the first amount until that is the time for a peer on another host, and then the second.
const PING_PAUSES: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(1)];
/// After this much silence, a control connection is dialed again.
const CONTROL_SILENCE: Duration = Duration::from_secs(2);
/// A handshake may be silent for the keepalive time, or for this long if there is none.
const HANDSHAKE_SILENCE: Duration = Duration::from_secs(20);
/// A lane fails when its peer has answered this many dials, and no datagram meanwhile.
const ANSWERED_DIALS: u8 = 10;
/// A closed stream goes on acknowledging for the first time, and retransmitting for the second.
const LINGER: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(5)];

/// A worker or the connection manager, with the tokens of its streams that have news.
pub(super) struct Reader {
    /// The flag says that the signal is to be raised for the next token.
    ready: Mutex<(Vec<u64>, bool)>,
    pub signal: Signal,
}

impl Reader {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { ready: Mutex::default(), signal: Signal::new()? }))
    }

    pub fn take(&self, tokens: &mut Vec<u64>) {
        tokens.append(&mut lock(&self.ready).0);
    }

    /// Has the signal raised at the next news, unless there is some. Returns whether there is none.
    pub fn arm(&self) -> bool {
        let (tokens, is_armed) = &mut *lock(&self.ready);
        if tokens.is_empty() && !std::mem::replace(is_armed, true) {
            self.signal.clear();
        }
        tokens.is_empty()
    }

    fn push(&self, token: u64) {
        let (tokens, is_armed) = &mut *lock(&self.ready);
        tokens.push(token);
        if std::mem::take(is_armed) {
            self.signal.raise();
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// A lane whose handshake is not over here. It acknowledges nothing, since it may be dropped.
    Proposed,
    Open,
    /// It has failed, or has handed its messages to a backup lane. It sends and accepts nothing.
    Halted,
    Closed(Instant),
}

/// What a stream is used for, which decides what follows from its silence.
pub(super) enum Role {
    Handshake,
    Control,
    /// With how many times its peer was dialed in the present silence.
    Lane(Session, u8),
    /// A lane whose session has ended.
    Ended,
}

pub(super) struct Stream {
    pub protocol: Protocol,
    pub route: Arc<Route>,
    /// The peer's queue pair.
    pub qp: u32,
    pub phase: Phase,
    pub role: Role,
    /// The peer may be on this host.
    pub is_near: bool,
    pub reader: Option<(Arc<Reader>, u64)>,
    /// The reader has its token, and has not looked yet.
    pub is_listed: bool,
    /// The reader waits for an acknowledgement or for credit, and (in `is_answered`) a packet has come since.
    pub is_awaited: bool,
    pub is_answered: bool,
    /// It is in the stack's list of those with something to send, and (in `is_timed`) with a deadline.
    pub is_pending: bool,
    pub is_timed: bool,
    /// The last `Leaving` or `Goodbye` that this side has sent.
    said: Option<Kind>,
    pub failure: Option<Error>,
}

impl Stream {
    pub fn new(id: u64, (route, qp): (Arc<Route>, u32), phase: Phase) -> Self {
        Self {
            protocol: Protocol::new(id ^ 1, route.mtu(), Instant::now()),
            route,
            qp,
            phase,
            role: Role::Handshake,
            is_near: false,
            reader: None,
            is_listed: false,
            is_awaited: false,
            is_answered: false,
            is_pending: false,
            is_timed: false,
            said: None,
            failure: None,
        }
    }

    pub fn transmits(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Closed(_))
    }

    pub fn is_closed_by_peer(&self) -> bool {
        self.protocol.farewell() == Some(Kind::Goodbye)
    }

    /// Whether something is on its way that the peer may still acknowledge.
    pub fn is_unsettled(&self, now: Instant) -> bool {
        self.transmits()
            && !self.protocol.is_flushed()
            && !self.is_closed_by_peer()
            && !matches!(self.role, Role::Ended)
            && self.protocol.silence(now) < 2 * SUSPICION
    }

    pub fn send(&mut self, id: u8, bytes: Vec<u8>) {
        self.said.take_if(|said| *said == Kind::Leaving);
        self.protocol.push(Kind::Data, (id, bytes));
    }

    /// Queues a `Leaving` or a `Goodbye`, unless the peer has been told as much.
    pub fn say(&mut self, farewell: Kind) {
        if ![Some(farewell), Some(Kind::Goodbye)].contains(&self.said) {
            self.said = Some(farewell);
            self.protocol.push(farewell, Default::default());
        }
    }

    /// Tells the reader if there is something for it. A lane's session is told of a failure instead.
    pub fn notify(&mut self) {
        let has_failed =
            self.failure.is_some() && matches!(self.role, Role::Handshake | Role::Control);
        if let Some((reader, token)) = &self.reader
            && (self.is_answered || self.protocol.is_readable() || has_failed)
            && !std::mem::replace(&mut self.is_listed, true)
        {
            self.is_answered = false;
            reader.push(*token);
        }
    }

    /// Gives the stream up. A lane fails over, unless the peer has broken the protocol.
    pub fn fail(&mut self, cause: Error, is_peers_fault: bool) {
        let was_closed = matches!(self.phase, Phase::Closed(_)) || self.is_closed_by_peer();
        if self.phase == Phase::Halted || was_closed {
            return;
        } else if let Role::Lane(session, _) = &self.role {
            match self.route.path.port.settings.fails_over && !is_peers_fault {
                true => session.fail_over(0, cause.clone(), true),
                false => session.end(cause.clone()),
            }
        }
        (self.phase, self.failure) = (Phase::Halted, Some(cause));
        self.notify();
    }

    /// Whether a closed stream can be forgotten.
    pub fn has_expired(&self, now: Instant) -> bool {
        let is_waiting = !self.protocol.is_flushed() && !self.is_closed_by_peer();
        matches!(self.phase, Phase::Closed(at) if now - at > LINGER[usize::from(is_waiting)])
    }

    /// Acts on the peer's silence, or asks an idle peer for an answer. The context has `count`
    /// streams. Returns when to look again.
    pub fn watch(
        &mut self,
        now: Instant,
        (keepalive, is_paused): (Option<Duration>, bool),
        count: u32,
    ) -> Option<Instant> {
        match self.phase {
            Phase::Closed(_) => return Some(now),
            Phase::Open if !self.is_closed_by_peer() => {}
            _ => return None,
        }
        let (silence, path) = (self.protocol.silence(now), &self.route.path);
        let far = keepalive.map(|time| time / 4);
        let near = (PING_PAUSES[0] * count).min(far.unwrap_or(Duration::MAX)).max(SUSPICION);
        let period = if self.is_near { Some(near) } else { far };
        // Among many peers, a slow answer is likelier than a death, and a dial would add to the load.
        let patience = SUSPICION.max(near / 2);
        let silent =
            || Error::new(Status::EndpointTimeout, format!("no datagram comes back {path}"));
        let is_lost = match &mut self.role {
            Role::Ended => return None,
            Role::Handshake => silence > keepalive.unwrap_or(HANDSHAKE_SILENCE),
            Role::Control => silence > CONTROL_SILENCE,
            Role::Lane(session, dials) if silence < patience => {
                if std::mem::take(dials) > 0 {
                    session.command(|key| Command::CancelProbe((key, session.id)));
                }
                false
            }
            Role::Lane(session, _) if self.protocol.farewell().is_some() => {
                session.end(Status::ConnectionReset.into());
                self.role = Role::Ended;
                return None;
            }
            Role::Lane(session, dials) => {
                // Only a handshake with the peer clears the flag while the silence lasts.
                *dials = (*dials + u8::from(!session.is(SessionFlag::Suspected))).max(1);
                session.set(SessionFlag::Suspected, true);
                let silence = period.unwrap_or_default();
                session.command(|key| Command::ProbePeer((key, session.id), silence));
                *dials > ANSWERED_DIALS
            }
        };
        if is_lost {
            self.fail(silent(), false);
            return None;
        } else if !self.protocol.is_flushed() {
            return Some(now);
        }
        self.protocol.shrink();
        // Only silence ends a handshake, or the lane of a peer that has said that it leaves.
        if is_paused && !matches!(self.role, Role::Handshake) && self.protocol.farewell().is_none()
        {
            return None;
        }
        let due = self.protocol.quiet_since() + period?.max(PING_PAUSES[1] * count);
        if due <= now {
            self.protocol.ping();
        }
        Some(due)
    }
}
