//! How the queues of a dynamic transport share a port's few DC initiators (DCIs).
//!
//! A queue keeps its initiator until all its work is complete, which keeps that work in order.
//! While other queues wait, it may post only a quota, and they are served first come, first served.
//! So an initiator holds the work of one peer at a time, and its failure affects no other peer.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ucs::{Error, Status};

use super::queue::{Queue, QueuePair};
use super::transmitter::Transmitter;
use super::tx_context::TxContext;
use crate::verbs::queues::Backend;

/// How long peers that receive nothing may hold all initiators while other queues wait.
const STANDSTILL: Duration = Duration::from_secs(2);

/// The initiators of a dynamic transport, which queues take turns with.
pub(super) struct InitiatorPool<B: Backend> {
    pub free: Vec<Box<QueuePair<B>>>,
    /// The names of the queues that hold an initiator, and of those that wait for one.
    pub holders: Vec<u32>,
    pub waiters: VecDeque<u32>,
    /// How many work requests a queue may post in one turn while others wait.
    pub quota: u64,
    /// Counts the worker's progress calls.
    pub round: u32,
    /// Since when queues have waited with nothing completing.
    pub still_since: Option<Instant>,
}

pub(super) struct Turn {
    /// The queue's count of work requests and the pool's round when the turn began.
    start: u64,
    round: u32,
    pub is_waiting: bool,
    /// The access key that the peer's DC targets require.
    access_key: u64,
}

impl Turn {
    pub fn new(access_key: u64) -> Self {
        Self { start: 0, round: 0, is_waiting: false, access_key }
    }
}

impl<B: Backend> Queue<B> {
    #[inline(always)]
    pub fn has_turn(&mut self, tx_context: &mut TxContext<B>) -> bool {
        let pool = &tx_context.pool;
        match self.queue_pair {
            Some(_) => pool.waiters.is_empty() || self.pushed - self.turn.start < pool.quota,
            None => self.ask_for_turn(tx_context),
        }
    }

    #[inline(never)]
    fn ask_for_turn(&mut self, tx_context: &mut TxContext<B>) -> bool {
        if tx_context.pool.waiters.is_empty() && !tx_context.pool.free.is_empty() {
            self.begin_turn(tx_context);
        } else if !std::mem::replace(&mut self.turn.is_waiting, true) {
            tx_context.pool.waiters.push_back(self.name());
        }
        self.queue_pair.is_some()
    }

    fn begin_turn(&mut self, tx_context: &mut TxContext<B>) {
        let Some(mut queue_pair) = tx_context.pool.free.pop() else { return };
        B::aim(&mut queue_pair.sends, &self.far.way.vector, self.far.qp, self.turn.access_key);
        tx_context.pool.holders.push(self.name());
        (self.turn.start, self.turn.round) = (self.pushed, tx_context.pool.round);
        (self.queue_pair, self.turn.is_waiting) = (Some(queue_pair), false);
    }

    /// Returns the queue's unused room to the TX context, and its initiator too if that is idle.
    pub fn end_turn(&mut self, tx_context: &mut TxContext<B>) {
        self.refund(tx_context);
        if B::IS_DYNAMIC
            && self.is_idle()
            && let Some(queue_pair) = self.queue_pair.take()
        {
            tx_context.take_back(queue_pair, self.name());
        }
    }
}

impl<B: Backend> Transmitter<B> {
    #[inline(always)]
    pub fn begin_round(&mut self) {
        for pool in self
            .tx_contexts
            .iter_mut()
            .map(|tx_context| &mut tx_context.pool)
            .filter(|_| B::IS_DYNAMIC)
        {
            pool.round = pool.round.wrapping_add(1);
        }
    }

    /// Passes idle initiators to waiting queues, in each pool that has none to spare.
    #[inline]
    pub fn share(&mut self) {
        for index in 0..self.tx_contexts.len() {
            let pool = &self.tx_contexts[index].pool;
            if pool.free.is_empty() || !pool.waiters.is_empty() {
                self.share_pool(index);
            }
        }
    }

    #[inline(never)]
    fn share_pool(&mut self, index: usize) {
        for holder in (0..self.tx_contexts[index].pool.holders.len()).rev() {
            let name = self.tx_contexts[index].pool.holders[holder];
            let Some((queue, tx_context)) = self.queue(name) else { continue };
            // A queue that has just got its turn keeps it for a whole progress call, so that the
            // user can retry the send.
            let is_fresh = queue.pushed == queue.turn.start
                && tx_context.pool.round.wrapping_sub(queue.turn.round) < 2;
            if queue.is_idle() && !is_fresh {
                queue.end_turn(tx_context);
            }
        }
        loop {
            let pool = &mut self.tx_contexts[index].pool;
            let is_lost = pool.free.is_empty() && pool.holders.is_empty();
            let is_due = is_lost || !pool.free.is_empty();
            let Some(name) = pool.waiters.pop_front_if(|_| is_due) else { return };
            let waiter = self.queue(name);
            let waiter =
                waiter.filter(|(queue, _)| queue.turn.is_waiting && queue.tx_context == index);
            let Some((queue, tx_context)) = waiter else { continue };
            queue.begin_turn(tx_context);
            let why = || format!("no initiator on {} works", tx_context.send_port.port.name);
            let error = is_lost.then(|| Error::new(Status::IoError, why()));
            self.with(Self::conn_index_of(name), |lane, _| {
                error.map(|error| lane.break_off(error))
            });
            self.events += 1;
        }
    }

    /// Takes an initiator from a peer that is stopped or dead, if it has held up others for too
    /// long.
    pub fn end_standstills(&mut self) {
        for index in 0..self.tx_contexts.len() {
            let pool = &mut self.tx_contexts[index].pool;
            if pool.waiters.is_empty() {
                pool.still_since = None;
                pool.waiters.shrink_to(pool.free.capacity());
            } else if pool.still_since.get_or_insert_with(Instant::now).elapsed() > STANDSTILL
                && let Some(&name) = pool.holders.first()
                && self.queue(name).is_some_and(|(queue, _)| !queue.is_idle())
            {
                self.with(Self::conn_index_of(name), |lane, _| {
                    lane.break_off(lane.silence(format_args!("{STANDSTILL:?} while others wait")))
                });
            }
        }
    }
}
