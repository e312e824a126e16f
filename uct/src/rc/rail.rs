//! A rail: a queue pair for accesses, and how it comes back after it has failed.
//!
//! ```text
//!  Up ── a fault, or the peer's Stopped ──► Stopped ── both have stopped, ──► Ready ── so is the peer ──► Up
//!                                                      and no work is left
//! ```
//!
//! Neither end is connected again before the other has stopped, so no old packet meets a new
//! connection. A rail whose packets get no answer is given up. All its work asks for a completion
//! when it is rung, so a rail that has stopped is sure to become idle.

use std::collections::VecDeque;

use ucs::Status;

use super::header::Kind;
use super::lane::{Lane, Outboxes};
use super::queue::{Purpose, Queue};
use crate::Payload;
use crate::verbs::Fault;
use crate::verbs::queues::{Backend, Sends};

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
    /// What the peer said last.
    theirs: State,
    /// It has written since the last flush.
    pub has_written: bool,
    /// The peer refused a key, and so has carried out nothing that came after it.
    was_refused: bool,
    first_packet: u32,
    /// The puts that were reported done and that a failure has held back: address, key and bytes.
    unlanded: VecDeque<(u64, u32, Vec<u8>)>,
}

impl<B: Backend> Rail<B> {
    pub fn new(queue: Queue<B>, first_packet: u32) -> Self {
        let (has_written, was_refused, unlanded) = Default::default();
        Self {
            queue,
            state: State::Up,
            theirs: State::Up,
            has_written,
            was_refused,
            first_packet,
            unlanded,
        }
    }

    pub fn is_up(&self) -> bool {
        self.state == State::Up
    }

    pub fn has_backlog(&self) -> bool {
        !self.unlanded.is_empty()
    }
}

impl<B: Backend> Lane<B> {
    fn stop_rail(&mut self, index: usize) {
        let rail = &mut self.rails[index];
        if rail.is_up() {
            rail.queue.wire.sends.qp().stop();
            rail.state = State::Stopped;
            self.messages.tell(Kind::Stopped, index);
        }
    }

    pub fn give_up_rail(&mut self, index: usize) {
        let rail = &mut self.rails[index];
        if std::mem::replace(&mut rail.state, State::Dead) != State::Dead {
            rail.queue.wire.sends.qp().stop();
            self.messages.tell(Kind::Dead, index);
        }
    }

    /// Takes the peer's word on a rail. False if that makes no sense.
    #[cold]
    pub fn hear_of_rail(&mut self, kind: Kind, index: usize) -> bool {
        let Some(rail) = self.rails.get_mut(index) else { return false };
        match (kind, rail.theirs, rail.state) {
            (Kind::Dead, ..) | (.., State::Dead) => self.give_up_rail(index),
            (Kind::Stopped, State::Up, _) => {
                rail.theirs = State::Stopped;
                self.stop_rail(index);
            }
            (Kind::Ready, State::Stopped, State::Ready) => {
                (rail.state, rail.theirs) = (State::Up, State::Up)
            }
            (Kind::Ready, State::Stopped, _) => rail.theirs = State::Ready,
            _ => return false,
        }
        true
    }

    pub fn pump_rails(&mut self, outboxes: &mut Outboxes<B>) {
        for index in 0..self.rails.len() {
            let rail = &self.rails[index];
            if rail.state == State::Stopped && rail.theirs != State::Up && rail.queue.is_idle() {
                self.reconnect_rail(index);
            }
            let rail = &mut self.rails[index];
            if rail.state == State::Dead && rail.has_backlog() {
                rail.unlanded.clear();
                self.tally.lost.get_or_insert(Status::EndpointTimeout);
            }
            while rail.is_up()
                && let Some((address, key, bytes)) = rail.unlanded.pop_front()
            {
                // SAFETY: the bytes are a vector's.
                if unsafe { rail.push_copied_put(outboxes, &*bytes, address, key) }.is_err() {
                    rail.unlanded.push_front((address, key, bytes));
                    break;
                }
            }
        }
    }

    #[cold]
    fn reconnect_rail(&mut self, index: usize) {
        let rail = &mut self.rails[index];
        let Queue { wire, far, .. } = &mut rail.queue;
        // Both ends take the same step, to numbers that the old connection is unlikely to have used.
        rail.first_packet = rail.first_packet.wrapping_add(0x5b_7a91);
        if let Err(error) = far.path.reconnect(wire.sends.qp(), far.qp, rail.first_packet) {
            ucs::warn!("a rail to {} is given up: {error}", self.line.session.peer);
            return self.give_up_rail(index);
        }
        wire.sends.reset();
        (rail.state, rail.was_refused) = (State::Ready, false);
        if rail.theirs == State::Ready {
            (rail.state, rail.theirs) = (State::Up, State::Up);
        }
        self.messages.tell(Kind::Ready, index);
    }

    pub fn ring_rails(&mut self, outboxes: &Outboxes<B>) {
        for index in 0..self.rails.len() {
            let queue = &mut self.rails[index].queue;
            queue.wants_signal = true;
            if let Err(fault) = queue.ring(&outboxes[queue.outbox]) {
                let error = fault.explain(
                    format_args!("posting to {}", self.line.session.peer),
                    &queue.far.path,
                );
                self.fail(error);
            }
        }
    }

    pub fn complete_on_rail(
        &mut self,
        index: usize,
        (id, qp): (u64, u32),
        fault: Option<Fault>,
        outboxes: &mut Outboxes<B>,
    ) {
        let count = self.rails.get(index).map_or(0, |rail| rail.queue.covered_by(id, qp));
        for left in (0..count).rev() {
            let entry = self.rails[index].queue.oldest();
            let outcome = fault
                .filter(|_| left == 0)
                .map_or(Ok(()), |fault| Err(self.fail_rail(index, fault)));
            // SAFETY: the place holds that many bytes until the entry is popped.
            let bytes = || unsafe { Payload::new(entry.place.start(), entry.len as usize) };
            match (entry.purpose, outcome) {
                (Purpose::CopiedPut { .. }, Err(Status::InvalidAddr)) => {
                    _ = self.tally.lost.get_or_insert(Status::InvalidAddr)
                }
                (Purpose::CopiedPut { address, key }, Err(_)) => {
                    self.rails[index].unlanded.push_back((address, key, bytes().to_vec()));
                    self.restart_flushes();
                }
                (Purpose::Fetch { access, target }, Ok(())) => {
                    // SAFETY: the target stays writable until its access is complete.
                    unsafe { ucs::cpu::copy(bytes().as_ptr(), target, bytes().len()) };
                    self.accesses.finish_part(access, outcome, &mut self.tally);
                }
                (Purpose::Fetch { access, .. } | Purpose::Part(access), _) => {
                    self.accesses.finish_part(access, outcome, &mut self.tally)
                }
                _ => {}
            }
            let queue = &mut self.rails[index].queue;
            queue.pop(&mut outboxes[queue.outbox]);
        }
    }

    /// Deals with the failure of a rail's oldest work, and returns that work's status.
    #[cold]
    fn fail_rail(&mut self, index: usize, fault: Fault) -> Status {
        let rail = &self.rails[index];
        if !fault.is_flush() && !self.line.has_ended() {
            ucs::warn!("{}", self.explain(fault, &rail.queue, rail.queue.oldest()));
        }
        let status =
            if fault.is_flush() && rail.was_refused { Status::Canceled } else { fault.status() };
        self.rails[index].was_refused |= fault.is_refusal();
        if status == Status::EndpointTimeout {
            self.give_up_rail(index)
        } else {
            self.stop_rail(index)
        }
        status
    }
}
