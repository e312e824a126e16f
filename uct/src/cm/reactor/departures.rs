//! Departures: this side is about to close its sockets, and no message that was reported sent may
//! be lost.
//!
//! The kernel drops what a closed TCP socket has not sent as soon as any byte arrives for it, and
//! the peer's kernel takes no more than its buffer holds while the peer does not progress. So the
//! service thread waits until the peer's host has everything. If delivery stalls, it sends a copy
//! of all that is not acknowledged, the *remainder*, to the peer's service thread as a
//! [service request](super::service_requests). The peer's worker reads the remainder after the end
//! of its socket, and skips what it has.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::service_requests::Request;
use super::{Reactor, Timer};
use crate::PeerId;
use crate::cm::exit::{Heartbeat, PATIENCE};
use crate::cm::message::{Message, Piece};
use crate::cm::service::PairKey;
use crate::cm::{ConnId, Delivery, MAX_REMAINDER};

/// No event says that the peer's kernel has acknowledged, so the lanes are looked at this often.
const PERIOD: Duration = Duration::from_micros(500);
/// After this long without progress, the remainder is sent. A kernel's delayed acknowledgement
/// takes less time.
const STANDSTILL: Duration = Duration::from_millis(50);
/// How long to wait for the delivery of the goodbye that follows the last message. The peer may be
/// gone already.
const GOODBYE_TIME: Duration = Duration::from_millis(200);

pub(super) type Departures = HashMap<PairKey, Departure>;

pub(super) struct Departure {
    waiters: Vec<Heartbeat>,
    /// The furthest position that the lane has delivered, and (in `unsent`) the bytes of the
    /// remainder that are still to go.
    position: u64,
    unsent: Option<usize>,
    /// When `position` or `unsent` last changed.
    since: Instant,
    has_sent_remainder: bool,
}

impl Reactor {
    /// Starts the departure from the peers of `pairs`, or from all peers if that is `None`.
    pub(super) fn leave(&mut self, pairs: Option<Vec<PairKey>>, waiter: Heartbeat) {
        let all = || {
            let parked = self.parked.values().map(|parked| parked.session.key());
            self.pairs.keys().copied().chain(parked).collect()
        };
        let was_waiting = !self.departures.is_empty();
        for key in pairs.unwrap_or_else(all) {
            if let Some(say_goodbye) = self.pairs.get(&key).and_then(|state| state.goodbye.as_ref())
            {
                say_goodbye();
            }
            let departure = self.departures.entry(key).or_insert_with(|| Departure {
                waiters: Vec::new(),
                position: 0,
                unsent: None,
                since: Instant::now(),
                has_sent_remainder: false,
            });
            departure.waiters.push(waiter.clone());
        }
        if !was_waiting {
            self.check_departures();
        }
    }

    pub(super) fn check_departures(&mut self) {
        let mut departures = std::mem::take(&mut self.departures);
        departures.retain(|&key, departure| self.must_wait(key, departure));
        self.departures = departures;
        if !self.departures.is_empty() {
            self.conns.set_timer(PERIOD, Timer::Departures);
        }
    }

    /// Moves the departure of a pair's lane on, and returns how far it is. `None` if the pair has
    /// no lane that could lose messages, or if the peer has left too.
    fn leave_lane(&mut self, key: PairKey) -> Option<Delivery> {
        if let Some(state) = self.pairs.get_mut(&key) {
            let (session, repair) = (state.session.as_ref()?.agreed, state.repair.as_mut()?);
            let has_left = state.pair.conn().is_none() && repair.has_peer_left(session);
            return (!has_left).then(|| repair.leave(session));
        }
        let mut parked = self.parked.remove(&key)?;
        let delivery = parked.repair.leave(parked.session.agreed);
        self.parked.insert(key, parked);
        Some(delivery)
    }

    fn must_wait(&mut self, key: PairKey, departure: &mut Departure) -> bool {
        let is_gone = self.pairs.get(&key).is_some_and(|state| state.redial.was_refused());
        let Some(delivery) = self.leave_lane(key).filter(|_| !is_gone) else { return false };
        departure.waiters.iter().for_each(Heartbeat::beat);
        let position = match delivery {
            Delivery::Complete => return false,
            Delivery::GoodbyeLeft => return departure.since.elapsed() < GOODBYE_TIME,
            Delivery::At(position) => position,
        };
        let unsent = self.unsent_of_service_request(key);
        if position > departure.position || unsent.is_some() && unsent != departure.unsent {
            (departure.position, departure.unsent) = (position.max(departure.position), unsent);
            departure.since = Instant::now();
        }
        let standstill = departure.since.elapsed();
        if standstill > PATIENCE {
            let peer = key.peer;
            ucs::warn!("messages to {peer} may be lost: its host has taken none for {PATIENCE:?}");
            return false;
        }
        if standstill > STANDSTILL && !departure.has_sent_remainder {
            departure.has_sent_remainder = self.send_remainder(key);
        }
        true
    }

    /// Sends the lane's remainder to the peer's service thread. Returns whether the lane has a
    /// remainder.
    fn send_remainder(&mut self, key: PairKey) -> bool {
        let Some(state) = self.pairs.get_mut(&key) else { return false };
        let (Some(session), Some(repair)) = (&state.session, &mut state.repair) else {
            return false;
        };
        let Some(bytes) = repair.remainder(MAX_REMAINDER) else { return false };
        let (to, from) = (session.address.clone(), state.pair.name());
        let request = Request::Remainder { from, session: session.agreed, bytes };
        self.request_service(key, to, request);
        true
    }

    /// Keeps a piece of a departing peer's remainder for a worker of this context.
    pub(in crate::cm) fn keep_remainder(&mut self, conn: ConnId, worker: PeerId, piece: Piece) {
        let state = self.pairs.get_mut(&PairKey { worker, peer: piece.from });
        let state = state.filter(|state| state.pair.has_session(piece.session));
        let is_kept = match state.map(|state| (&state.session, &mut state.repair)) {
            Some((Some(session), Some(repair))) => {
                // The peer tries again after a refusal. By then the messages of a failed RDMA lane
                // have moved to TCP.
                if repair.backup_lane().is_some() || !session.add_to_remainder(&piece) {
                    return self.turn_away(conn, "the connection cannot take that");
                }
                true
            }
            _ => false,
        };
        if piece.is_last {
            self.conns.send(conn, &Message::Ruling { is_granted: is_kept });
            self.conns.close(conn);
        }
    }
}
