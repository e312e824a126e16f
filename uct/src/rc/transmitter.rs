//! The sending halves of a worker's lanes. They share a completion queue on each port, so whichever
//! of them polls it serves them all.
//!
//! The worker owns the transmitter, behind a biased lock. The service thread takes the lock when a
//! lane fails, and now and then while the worker does not progress, so that what was reported sent
//! arrives.

use std::sync::Arc;

use ucs::{Error, Result, Status};

use super::conn_table::conn_number;
use super::contact::{Contact, Fact};
use super::counters::CompletionCounters;
use super::header::Header;
use super::lane::{Dormant, Lane};
use super::queue::{Queue, QueuePair};
use super::tx_context::{TxContext, TxContexts};
use crate::tcp::Replay;
use crate::verbs::MAX_RAILS;
use crate::verbs::queues::{Backend, Completions, Sends};
use crate::{Ticket, UnlandedPut};

/// The low bits of a queue's name tell it from the others of its lane.
const QUEUE_BITS: u32 = (MAX_RAILS + 1).next_power_of_two().ilog2();

pub(super) fn queue_name(conn_index: usize, queue: usize) -> u32 {
    (conn_index << QUEUE_BITS | queue) as u32
}

fn queue_number(name: u32) -> usize {
    name as usize & ((1 << QUEUE_BITS) - 1)
}

#[derive(Default)]
pub(super) enum LaneState<B: Backend> {
    #[default]
    None,
    Open(Box<Lane<B>>),
    Dormant(Dormant<B>),
    /// The lane has ended, but its endpoint may still ask about tickets.
    Ended(Box<CompletionCounters>),
}

pub(super) struct Transmitter<B: Backend> {
    /// The lanes, by connection index.
    pub lanes: Vec<LaneState<B>>,
    /// The lanes that have sent since the last progress, or have something to post.
    pub active: Vec<usize>,
    /// The recently used lanes, which may hold resources that an idle lane should return.
    pub warm: Vec<usize>,
    /// The lanes that have undelivered puts to return to the handler.
    pub returning: Vec<usize>,
    /// The number of events that no progress has reported yet.
    pub events: usize,
    pub tx_contexts: Vec<TxContext<B>>,
}

// SAFETY: the transmitter's pointers lead to its own buffers, and to memory that the user keeps
// valid until a lane releases it.
unsafe impl<B: Backend> Send for Transmitter<B> {}

impl<B: Backend> Transmitter<B> {
    pub fn new() -> Self {
        let (lanes, active, warm, returning, events, tx_contexts) = Default::default();
        Self { lanes, active, warm, returning, events, tx_contexts }
    }

    pub fn conn_index_of(queue: u32) -> usize {
        (queue >> QUEUE_BITS) as usize
    }

    /// Adds a new lane with its queue pairs. `silent` has a bit for each rail that failed its
    /// trial.
    pub fn admit(
        &mut self,
        contact: &Arc<Contact<B>>,
        queue_pairs: (Vec<Box<QueuePair<B>>>, u32),
        silent: u8,
    ) -> Result<()> {
        for send_port in contact.rails.iter().map(|far| &far.way.send_port) {
            if !self
                .tx_contexts
                .iter()
                .any(|tx_context| Arc::ptr_eq(&tx_context.send_port, send_port))
            {
                // SAFETY: all queues on a worker's doorbells belong to its one transmitter, which
                // one thread uses at a time.
                self.tx_contexts.push(unsafe { TxContext::new(send_port.clone()) }?);
            }
        }
        let (base, counts, dead, written) = Default::default();
        let new = Dormant { contact: contact.clone(), base, counts, dead, written };
        let (conn_index, mut lane) =
            (contact.conn_index.number(), Lane::new(new, queue_pairs, &self.tx_contexts));
        let mut failed = None;
        for queue in lane.queues_mut() {
            let tx_context = &mut self.tx_contexts[queue.tx_context];
            if let Some(queue_pair) = &mut queue.queue_pair {
                // SAFETY: the queue pair belongs to this transmitter, which one thread uses at a
                // time.
                unsafe { B::attach(&mut tx_context.completions, &mut queue_pair.sends) };
            }
            failed = failed.or(tx_context.has_failed.then(|| cannot_poll(tx_context)));
        }
        (0..lane.rails.len())
            .filter(|rail| silent >> rail & 1 != 0)
            .for_each(|rail| lane.give_up_rail(rail));
        if let Some(error) = failed {
            lane.break_off(error);
        }
        if contact.is(Fact::Failed) {
            lane.halt();
        }
        if self.lanes.len() <= conn_index {
            self.lanes.resize_with(conn_index + 1, LaneState::default);
        }
        self.lanes[conn_index] = LaneState::Open(lane);
        self.activate(conn_index);
        Ok(())
    }

    #[inline(always)]
    pub fn lane(&mut self, conn_index: usize) -> Option<&mut Lane<B>> {
        if let Some(LaneState::Open(lane)) = self.lanes.get_mut(conn_index) {
            Some(lane)
        } else {
            None
        }
    }

    pub fn queue(&mut self, name: u32) -> Option<(&mut Queue<B>, &mut TxContext<B>)> {
        let LaneState::Open(lane) = self.lanes.get_mut(Self::conn_index_of(name))? else {
            return None;
        };
        let queue = lane.queues_mut().nth(queue_number(name))?;
        let tx_context = &mut self.tx_contexts[queue.tx_context];
        Some((queue, tx_context))
    }

    #[cold]
    fn wake(&mut self, conn_index: usize) {
        self.lanes[conn_index] = match std::mem::take(&mut self.lanes[conn_index]) {
            LaneState::Dormant(lane) => {
                LaneState::Open(Lane::new(lane, (Vec::new(), 0), &self.tx_contexts))
            }
            other => other,
        };
    }

    /// Runs an action on a lane that has not ended, and has the next tick look at it.
    #[inline(always)]
    pub fn touch<T>(
        &mut self,
        conn_index: usize,
        action: impl FnOnce(&mut Lane<B>, &mut TxContexts<B>, &mut Vec<usize>) -> T,
    ) -> Option<T> {
        if B::IS_DYNAMIC && matches!(self.lanes.get(conn_index)?, LaneState::Dormant(_)) {
            self.wake(conn_index);
        }
        let LaneState::Open(lane) = self.lanes.get_mut(conn_index)? else { return None };
        if !std::mem::replace(&mut lane.is_warm, true) {
            self.warm.push(conn_index);
        }
        Some(action(lane, &mut self.tx_contexts, &mut self.active))
    }

    /// Like `touch`, and also has the next progress pump the lane.
    #[inline(always)]
    pub fn with<T>(
        &mut self,
        conn_index: usize,
        action: impl FnOnce(&mut Lane<B>, &mut TxContexts<B>) -> T,
    ) -> Option<T> {
        self.touch(
            conn_index,
            #[inline(always)]
            |lane, tx_contexts, active| {
                if !std::mem::replace(&mut lane.is_active, true) {
                    active.push(conn_index);
                }
                action(lane, tx_contexts)
            },
        )
    }

    pub fn activate(&mut self, conn_index: usize) {
        self.with(conn_index, |_, _| ());
    }

    /// Before a lane posts: if no initiator is free, reaps completions to free one whose work is
    /// done.
    #[inline(always)]
    pub fn make_way(&mut self, conn_index: usize) {
        let is_dry = |tx_context: &TxContext<B>| {
            tx_context.pool.free.is_empty() && tx_context.pool.waiters.is_empty()
        };
        if B::IS_DYNAMIC
            && self.tx_contexts.iter().any(is_dry)
            && self.lane(conn_index).is_none_or(|lane| lane.queue.queue_pair.is_none())
        {
            self.reap();
            self.share();
        }
    }

    /// The lane's completion counters, or `None` for a dormant lane, whose tickets are all
    /// complete.
    #[inline]
    pub fn counters(&mut self, conn_index: usize) -> Option<&mut CompletionCounters> {
        match self.lanes.get_mut(conn_index)? {
            LaneState::Open(lane) => Some(&mut lane.counters),
            LaneState::Ended(counters) => Some(counters),
            LaneState::None | LaneState::Dormant(_) => None,
        }
    }

    #[inline]
    pub fn is_complete(&mut self, conn_index: usize, ticket: Ticket) -> bool {
        self.counters(conn_index).is_none_or(|counters| counters.is_complete(ticket))
    }

    /// Passes the header of a received message to its lane. Returns false if it violates the
    /// protocol.
    #[inline(always)]
    pub fn hear(&mut self, header: Header) -> bool {
        let conn_index = conn_number(header.conn_index);
        let heard = self.touch(
            conn_index,
            #[inline(always)]
            |lane, tx_contexts, active| {
                let makes_sense = lane.hear(header, tx_contexts);
                if (header.kind.is_of_rail() || lane.messages.owes_control())
                    && !std::mem::replace(&mut lane.is_active, true)
                {
                    active.push(conn_index);
                }
                makes_sense
            },
        );
        heard.unwrap_or(true)
    }

    /// Ends the bursts of the active lanes, and posts what they have room for.
    #[inline]
    pub fn pump(&mut self) {
        if B::IS_DYNAMIC {
            self.share();
        }
        if self.tx_contexts.iter().any(|tx_context| tx_context.buffers.is_starved) {
            self.relieve();
        }
        self.active.retain(|&conn_index| {
            let LaneState::Open(lane) = &mut self.lanes[conn_index] else { return false };
            let before = lane.odometer();
            (lane.messages.in_burst, lane.is_active) = (false, lane.pump(&mut self.tx_contexts));
            self.events += usize::from(lane.odometer() != before);
            if !lane.returned.is_empty() && !self.returning.contains(&conn_index) {
                self.returning.push(conn_index);
            }
            lane.is_active
        });
    }

    /// Takes the puts that no rail can carry from one lane, with that lane's connection index.
    pub fn take_returned(&mut self) -> Option<(usize, Vec<UnlandedPut>)> {
        let conn_index = self.returning.pop()?;
        let puts = self.with(conn_index, |lane, _| std::mem::take(&mut lane.returned));
        Some((conn_index, puts.unwrap_or_default()))
    }

    /// Takes some completions from each port, and returns how many.
    #[inline]
    pub fn reap(&mut self) -> usize {
        let mut count = 0;
        for index in 0..self.tx_contexts.len() {
            let (tx_context, mut reaped) =
                (&mut self.tx_contexts[index], smallvec::SmallVec::<[_; 16]>::new());
            if tx_context.completions.poll(|completion| reaped.push(completion)).is_err() {
                self.fail_tx_context(index);
            } else if B::IS_DYNAMIC && !reaped.is_empty() {
                tx_context.pool.still_since = None;
            }
            count += reaped.len();
            for completion in reaped {
                let name = (completion.id >> 32) as u32;
                let (conn_index, queue) = (Self::conn_index_of(name), queue_number(name));
                let needs_pump = self.touch(conn_index, |lane, tx_contexts, _| {
                    lane.complete(queue, completion, tx_contexts);
                    // A rail that has stopped waits for its last completion.
                    lane.has_failed || queue > 0 && lane.rails.iter().any(|rail| !rail.is_up())
                });
                if needs_pump == Some(true) {
                    self.activate(conn_index);
                }
            }
        }
        self.events += count;
        count
    }

    #[cold]
    fn fail_tx_context(&mut self, index: usize) {
        let tx_context = &mut self.tx_contexts[index];
        if !std::mem::replace(&mut tx_context.has_failed, true) {
            let (error, port) = (cannot_poll(tx_context), tx_context.send_port.port.clone());
            let resources = self.lanes.iter().find_map(|state| match state {
                LaneState::Open(lane) => Some(&lane.contact.conn_index.resources),
                LaneState::Dormant(lane) => Some(&lane.contact.conn_index.resources),
                _ => None,
            });
            if let Some(resources) = resources {
                resources.lose_port(&port, &error, true);
            }
        }
    }

    /// Fails the lane whose messages take the queue pair at that address, if there is one.
    pub fn fail_queue_pair(&mut self, address: usize, cause: impl Fn(&Contact<B>) -> Error) {
        let is_it = |state: &LaneState<B>| {
            let LaneState::Open(lane) = state else { return false };
            lane.queue
                .queue_pair
                .as_ref()
                .is_some_and(|queue_pair| queue_pair.sends.qp().raw().addr() == address)
        };
        // Reap first, since a failed completion explains more than the event does.
        while self.reap() > 0 {}
        if let Some(conn_index) = self.lanes.iter().position(is_it) {
            self.with(conn_index, |lane, _| lane.fail(cause(&lane.contact)));
        }
    }

    /// Asks for an event at the next completion. Returns false if a completion queue cannot be
    /// armed.
    pub fn arm(&mut self) -> bool {
        self.tx_contexts.iter_mut().all(|tx_context| {
            if let Some(channel) = &tx_context.send_port.completions.channel {
                channel.clear();
            }
            tx_context.completions.arm().is_ok() || tx_context.has_failed
        })
    }

    /// Stops a lane's messages, and returns those that the peer may lack for replay. The worker may
    /// not have adopted the lane yet.
    pub fn surrender(&mut self, contact: &Contact<B>) -> Replay {
        contact.note(Fact::Failed);
        self.with(contact.conn_index.number(), Lane::surrender).unwrap_or_else(|| Replay::after(0))
    }

    /// Stops a lane for good. No adapter touches the user's memory for it afterwards.
    pub fn end(&mut self, conn_index: usize) {
        let counters = self.touch(conn_index, |lane, tx_contexts, _| {
            lane.halt();
            lane.sever_rails(tx_contexts);
            lane.wind_down(tx_contexts);
            lane.messages.discard(&mut tx_contexts[lane.queue.tx_context].buffers);
            lane.contact.conn_index.unmark();
            std::mem::take(&mut lane.counters)
        });
        let Some(counters) = counters else { return };
        self.lanes[conn_index] = LaneState::Ended(Box::new(counters));
    }
}

fn cannot_poll<B: Backend>(tx_context: &TxContext<B>) -> Error {
    let why = format!("cannot poll for completions on {}", tx_context.send_port.port.name);
    Error::new(Status::IoError, why)
}
