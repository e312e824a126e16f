//! A rail: a queue pair for accesses, and how it comes back after it has failed.
//!
//! ```text
//!  Up ── a fault, or the peer's Stopped ──► Stopped ── both have stopped, ──► Ready ── so is the peer ──► Up
//!                                                      and no work is left
//! ```
//!
//! Neither end is connected again before the other has stopped, so no old packet meets a new
//! connection. A rail whose packets get no answer, or whose work keeps failing, is given up. All
//! its work asks for a completion when it is rung, so a rail that has stopped is sure to become
//! idle.
//!
//! A dynamic rail stops only at the end that failed, and is up again once it has given back its
//! initiator.

use std::collections::VecDeque;

use ucs::Status;

use super::contact::Fact;
use super::header::MessageKind;
use super::lane::Lane;
use super::queue::{Destination, Entry, Purpose, Queue};
use super::tx_context::TxContexts;
use crate::verbs::queues::{Backend, Sends};
use crate::verbs::{Fault, warn_once};
use crate::{Payload, UnlandedPut};

/// After this many faults in a row, other than refused keys, a rail is given up.
const MOST_FAULTS: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Up,
    Stopped,
    Ready,
    Dead,
}

pub(super) struct Rail<B: Backend> {
    pub queue: Queue<B>,
    state: State,
    /// The state that the peer last reported for its end.
    theirs: State,
    /// The rail has posted an RDMA write since the last flush.
    pub has_written: bool,
    /// The peer refused the key of a write or an atomic, and so has carried out nothing that came
    /// after it.
    was_refused: bool,
    /// The number of faults since an access last succeeded.
    faults: u8,
    first_packet: u32,
    /// The puts that were reported done and that a failure has held back.
    unlanded: VecDeque<(Destination, Vec<u8>)>,
}

impl<B: Backend> Rail<B> {
    pub fn new(queue: Queue<B>, first_packet: u32, is_dead: bool, has_written: bool) -> Self {
        let (was_refused, faults, unlanded) = Default::default();
        Self {
            queue,
            state: if is_dead { State::Dead } else { State::Up },
            theirs: State::Up,
            has_written,
            was_refused,
            faults,
            first_packet,
            unlanded,
        }
    }

    pub fn is_up(&self) -> bool {
        self.state == State::Up
    }

    pub fn is_dead(&self) -> bool {
        self.state == State::Dead
    }

    pub fn has_backlog(&self) -> bool {
        !self.unlanded.is_empty()
    }

    fn take_unlanded(&mut self) -> impl Iterator<Item = UnlandedPut> {
        let put =
            |(Destination { region, address, .. }, bytes)| UnlandedPut { region, address, bytes };
        self.unlanded.drain(..).map(put)
    }
}

impl<B: Backend> Lane<B> {
    fn stop_rail(&mut self, index: usize) {
        let rail = &mut self.rails[index];
        if rail.is_up() {
            rail.queue.stop();
            rail.state = State::Stopped;
            if !B::IS_DYNAMIC {
                self.messages.tell(MessageKind::Stopped, index);
            }
        }
    }

    pub fn give_up_rail(&mut self, index: usize) {
        let rail = &mut self.rails[index];
        if std::mem::replace(&mut rail.state, State::Dead) != State::Dead {
            rail.queue.stop();
            self.messages.tell(MessageKind::Dead, index);
        }
    }

    /// Handles the peer's control message about a rail. Returns false if it violates the protocol.
    #[cold]
    pub fn handle_rail_message(&mut self, kind: MessageKind, index: usize) -> bool {
        let Some(rail) = self.rails.get_mut(index) else { return false };
        match (kind, rail.theirs, rail.state) {
            (MessageKind::Dead, ..) | (.., State::Dead) => self.give_up_rail(index),
            _ if B::IS_DYNAMIC => return false,
            (MessageKind::Stopped, State::Up, _) => {
                rail.theirs = State::Stopped;
                self.stop_rail(index);
            }
            (MessageKind::Ready, State::Stopped, State::Ready) => {
                (rail.state, rail.theirs) = (State::Up, State::Up)
            }
            (MessageKind::Ready, State::Stopped, _) => rail.theirs = State::Ready,
            _ => return false,
        }
        true
    }

    pub fn pump_rails(&mut self, tx_contexts: &mut TxContexts<B>) {
        for index in 0..self.rails.len() {
            let rail = &mut self.rails[index];
            if rail.state == State::Stopped && rail.queue.is_idle() {
                if B::IS_DYNAMIC {
                    rail.queue.end_turn(&mut tx_contexts[rail.queue.tx_context]);
                    (rail.state, rail.was_refused) = (State::Up, false);
                } else if rail.theirs != State::Up {
                    self.reconnect_rail(index);
                }
            }
            let rail = &mut self.rails[index];
            if rail.is_dead() && rail.queue.is_idle() {
                self.returned.extend(rail.take_unlanded());
            }
            while rail.is_up()
                && let Some((to, bytes)) = rail.unlanded.pop_front()
            {
                // SAFETY: the bytes are a vector's, and came from a buffer of at most a segment.
                if unsafe { rail.push_copied_put(tx_contexts, &*bytes, to) }.is_err() {
                    rail.unlanded.push_front((to, bytes));
                    break;
                }
            }
        }
    }

    /// Releases the idle rails of a failed lane, and returns their undelivered puts to the lane
    /// instead of posting them again.
    pub fn wind_down_rails(&mut self, tx_contexts: &mut TxContexts<B>) {
        for rail in self.rails.iter_mut().filter(|rail| rail.queue.is_idle()) {
            rail.queue.turn.is_waiting = false;
            rail.queue.end_turn(&mut tx_contexts[rail.queue.tx_context]);
            self.returned.extend(rail.take_unlanded());
        }
    }

    /// Fails the accesses that are under way. This side's adapter touches none of their memory
    /// afterwards, and on queue pairs of the lane's own, neither does the peer's.
    pub fn sever_rails(&mut self, tx_contexts: &mut TxContexts<B>) {
        self.accesses.abandon(Status::Canceled, &mut self.counters);
        for index in 0..self.rails.len() {
            let rail = &mut self.rails[index];
            rail.state = State::Dead;
            for entry in rail.queue.retire(&mut tx_contexts[rail.queue.tx_context]) {
                self.finish_on_rail(index, entry, Err(Status::ConnectionReset), tx_contexts);
            }
        }
    }

    #[cold]
    fn reconnect_rail(&mut self, index: usize) {
        let rail = &mut self.rails[index];
        let Queue { queue_pair: Some(queue_pair), far, .. } = &mut rail.queue else { return };
        // Both ends add the same step, to reach packet sequence numbers that the old connection is
        // unlikely to have used.
        rail.first_packet = rail.first_packet.wrapping_add(0x5b_7a91);
        if let Err(error) = far.way.path.reconnect(queue_pair.sends.qp(), far.qp, rail.first_packet)
        {
            ucs::warn!("a rail to {} is given up: {error}", self.contact.peer());
            return self.give_up_rail(index);
        }
        queue_pair.sends.reset();
        (rail.state, rail.was_refused) = (State::Ready, false);
        if rail.theirs == State::Ready {
            (rail.state, rail.theirs) = (State::Up, State::Up);
        }
        self.messages.tell(MessageKind::Ready, index);
    }

    pub fn ring_rails(&mut self, tx_contexts: &TxContexts<B>) {
        for index in 0..self.rails.len() {
            let queue = &mut self.rails[index].queue;
            queue.wants_signal = true;
            if let Err(fault) = queue.ring(&tx_contexts[queue.tx_context]) {
                self.fail_posting(fault);
            }
        }
    }

    pub fn complete_on_rail(
        &mut self,
        index: usize,
        (id, qp): (u64, u32),
        fault: Option<Fault>,
        tx_contexts: &mut TxContexts<B>,
    ) {
        let count = self.rails.get(index).map_or(0, |rail| rail.queue.covered_by(id, qp));
        for left in (0..count).rev() {
            let outcome = fault
                .filter(|_| left == 0)
                .map_or(Ok(()), |fault| Err(self.fail_rail(index, fault)));
            let Rail { queue, faults, .. } = &mut self.rails[index];
            if let Some(entry) = queue.pop(&mut tx_contexts[queue.tx_context]) {
                if outcome.is_ok() && !matches!(entry.purpose, Purpose::Control) {
                    *faults = 0;
                }
                self.finish_on_rail(index, entry, outcome, tx_contexts);
            }
        }
    }

    #[inline]
    fn finish_on_rail(
        &mut self,
        index: usize,
        Entry { purpose, len, buffer, .. }: Entry,
        outcome: Result<(), Status>,
        tx_contexts: &mut TxContexts<B>,
    ) {
        // SAFETY: the buffer holds that many bytes until it is released.
        let bytes =
            buffer.as_ref().map(|buffer| unsafe { Payload::new(buffer.start(), len as usize) });
        match (purpose, outcome, bytes) {
            (Purpose::CopiedPut(_), Err(Status::InvalidAddr), _) => {
                _ = self.counters.lost.get_or_insert(Status::InvalidAddr)
            }
            (Purpose::CopiedPut(to), Err(_), Some(bytes)) => {
                self.rails[index].unlanded.push_back((to, bytes.to_vec()));
                self.restart_flushes();
            }
            (Purpose::Fetch { access, target }, Ok(()), Some(bytes)) => {
                // SAFETY: the target stays writable until its access is complete.
                unsafe { ucs::cpu::copy(bytes.as_ptr(), target, bytes.len()) };
                self.accesses.finish_part(access, outcome, &mut self.counters);
            }
            (Purpose::Fetch { access, .. } | Purpose::Part(access), ..) => {
                self.accesses.finish_part(access, outcome, &mut self.counters)
            }
            _ => {}
        }
        let buffers = &mut tx_contexts[self.rails[index].queue.tx_context].buffers;
        if let Some(buffer) = buffer {
            buffers.release(buffer);
        }
    }

    /// Deals with the failure of a rail's oldest work, and returns that work's status.
    #[cold]
    fn fail_rail(&mut self, index: usize, fault: Fault) -> Status {
        let rail = &self.rails[index];
        if !fault.is_flush() && !self.has_failed && !self.contact.is(Fact::Gone) {
            let (peer, what) = (self.contact.peer(), rail.queue.oldest().map(|entry| entry.what));
            let port = &rail.queue.path().port.name;
            let kind = format_args!("{peer} {port} {what:?} {}", fault.status);
            warn_once(kind, self.explain(fault, &rail.queue, 0));
        }
        let status =
            if fault.is_flush() && rail.was_refused { Status::Canceled } else { fault.status() };
        let rail = &mut self.rails[index];
        // A refused read proves nothing: it may lose its region after later work has run.
        rail.was_refused |= fault.is_refusal() && rail.queue.oldest().is_some_and(|it| !it.is_read);
        rail.faults = rail.faults.saturating_add((!fault.is_flush() && !fault.is_refusal()).into());
        if status == Status::EndpointTimeout || rail.faults >= MOST_FAULTS {
            self.give_up_rail(index)
        } else {
            self.stop_rail(index)
        }
        status
    }
}
