//! The sending halves of a worker's lanes. They share a completion queue on each port, so whichever
//! of them polls it serves them all.
//!
//! The worker owns the transmitter, behind a biased lock. The service thread visits when a lane fails, and
//! now and then while the worker is away, so that what was reported sent arrives.

use std::sync::Arc;

use ucs::{Error, Result, Status};

use super::contact::{Contact, Fact};
use super::header::Header;
use super::lane::{Dormant, Lane};
use super::outbox::{Outbox, Outboxes};
use super::queue::{Queue, QueuePair};
use super::seats::seat_number;
use super::tally::Tally;
use crate::tcp::Replay;
use crate::verbs::MAX_RAILS;
use crate::verbs::queues::{Backend, Completions, Sends};
use crate::{Ticket, UnlandedPut};

/// The low bits of a queue's name tell it from the others of its lane.
const QUEUE_BITS: u32 = (MAX_RAILS + 1).next_power_of_two().ilog2();

pub(super) fn queue_name(seat: usize, queue: usize) -> u32 {
    (seat << QUEUE_BITS | queue) as u32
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
    /// Its endpoint may still ask about tickets.
    Ended(Box<Tally>),
}

pub(super) struct Transmitter<B: Backend> {
    /// By seat.
    pub lanes: Vec<LaneState<B>>,
    /// The lanes that have sent since the last progress, or have something to post.
    pub active: Vec<usize>,
    /// Those that may hold what an idle lane should not.
    pub warm: Vec<usize>,
    /// Those that have puts for the handler.
    pub returning: Vec<usize>,
    /// What has happened that no progress has reported yet.
    pub events: usize,
    pub outboxes: Vec<Outbox<B>>,
}

// SAFETY: its pointers lead to its own buffers, and to memory that the user keeps until a lane lets go of it.
unsafe impl<B: Backend> Send for Transmitter<B> {}

impl<B: Backend> Transmitter<B> {
    pub fn new() -> Self {
        let (lanes, active, warm, returning, events, outboxes) = Default::default();
        Self { lanes, active, warm, returning, events, outboxes }
    }

    pub fn seat_of(queue: u32) -> usize {
        (queue >> QUEUE_BITS) as usize
    }

    /// Takes a new lane, with the queue pairs that it has, and a bit for each rail that failed its trial.
    pub fn admit(
        &mut self,
        contact: &Arc<Contact<B>>,
        queue_pairs: (Vec<Box<QueuePair<B>>>, u32),
        silent: u8,
    ) -> Result<()> {
        for send_port in contact.rails.iter().map(|far| &far.way.send_port) {
            if !self.outboxes.iter().any(|outbox| Arc::ptr_eq(&outbox.send_port, send_port)) {
                // SAFETY: the queues of a worker's doorbells all come to its one transmitter.
                self.outboxes.push(unsafe { Outbox::new(send_port.clone()) }?);
            }
        }
        let (base, counts, dead, written) = Default::default();
        let new = Dormant { contact: contact.clone(), base, counts, dead, written };
        let (seat, mut lane) = (contact.seat.number(), Lane::new(new, queue_pairs, &self.outboxes));
        let mut failed = None;
        for queue in lane.queues_mut() {
            let outbox = &mut self.outboxes[queue.outbox];
            if let Some(queue_pair) = &mut queue.queue_pair {
                // SAFETY: as above.
                unsafe { B::attach(&mut outbox.completions, &mut queue_pair.sends) };
            }
            failed = failed.or(outbox.has_failed.then(|| cannot_poll(outbox)));
        }
        (0..lane.rails.len())
            .filter(|rail| silent >> rail & 1 != 0)
            .for_each(|rail| lane.give_up_rail(rail));
        failed.into_iter().for_each(|error| lane.break_off(error));
        if contact.is(Fact::Failed) {
            lane.halt();
        }
        if self.lanes.len() <= seat {
            self.lanes.resize_with(seat + 1, LaneState::default);
        }
        self.lanes[seat] = LaneState::Open(lane);
        self.activate(seat);
        Ok(())
    }

    #[inline(always)]
    pub fn lane(&mut self, seat: usize) -> Option<&mut Lane<B>> {
        if let Some(LaneState::Open(lane)) = self.lanes.get_mut(seat) { Some(lane) } else { None }
    }

    pub fn queue(&mut self, name: u32) -> Option<(&mut Queue<B>, &mut Outbox<B>)> {
        let LaneState::Open(lane) = self.lanes.get_mut(Self::seat_of(name))? else { return None };
        let queue = lane.queues_mut().nth(queue_number(name))?;
        let outbox = &mut self.outboxes[queue.outbox];
        Some((queue, outbox))
    }

    #[cold]
    fn wake(&mut self, seat: usize) {
        self.lanes[seat] = match std::mem::take(&mut self.lanes[seat]) {
            LaneState::Dormant(lane) => {
                LaneState::Open(Lane::new(lane, (Vec::new(), 0), &self.outboxes))
            }
            other => other,
        };
    }

    /// Runs an action on a lane that has not ended, and has the next tick look at it.
    #[inline(always)]
    pub fn touch<T>(
        &mut self,
        seat: usize,
        action: impl FnOnce(&mut Lane<B>, &mut Outboxes<B>, &mut Vec<usize>) -> T,
    ) -> Option<T> {
        if B::IS_DYNAMIC && matches!(self.lanes.get(seat)?, LaneState::Dormant(_)) {
            self.wake(seat);
        }
        let LaneState::Open(lane) = self.lanes.get_mut(seat)? else { return None };
        if !std::mem::replace(&mut lane.is_warm, true) {
            self.warm.push(seat);
        }
        Some(action(lane, &mut self.outboxes, &mut self.active))
    }

    /// The same, and has the next progress pump it.
    #[inline(always)]
    pub fn with<T>(
        &mut self,
        seat: usize,
        action: impl FnOnce(&mut Lane<B>, &mut Outboxes<B>) -> T,
    ) -> Option<T> {
        self.touch(
            seat,
            #[inline(always)]
            |lane, outboxes, active| {
                if !std::mem::replace(&mut lane.is_active, true) {
                    active.push(seat);
                }
                action(lane, outboxes)
            },
        )
    }

    pub fn activate(&mut self, seat: usize) {
        self.with(seat, |_, _| ());
    }

    /// Before new work of a lane: frees an initiator for it, if one only seems busy.
    #[inline(always)]
    pub fn make_way(&mut self, seat: usize) {
        let is_dry =
            |outbox: &Outbox<B>| outbox.pool.free.is_empty() && outbox.pool.waiters.is_empty();
        if B::IS_DYNAMIC
            && self.outboxes.iter().any(is_dry)
            && self.lane(seat).is_none_or(|lane| lane.queue.queue_pair.is_none())
        {
            self.reap();
            self.share();
        }
    }

    /// `None` for a lane that is dormant, of which all tickets are complete.
    #[inline]
    pub fn tally(&mut self, seat: usize) -> Option<&mut Tally> {
        match self.lanes.get_mut(seat)? {
            LaneState::Open(lane) => Some(&mut lane.tally),
            LaneState::Ended(tally) => Some(tally),
            LaneState::None | LaneState::Dormant(_) => None,
        }
    }

    #[inline]
    pub fn is_complete(&mut self, seat: usize, ticket: Ticket) -> bool {
        self.tally(seat).is_none_or(|tally| tally.is_complete(ticket))
    }

    /// Tells a lane of a message that has arrived. False if its header makes no sense.
    #[inline(always)]
    pub fn hear(&mut self, header: Header) -> bool {
        let seat = seat_number(header.seat);
        let heard = self.touch(
            seat,
            #[inline(always)]
            |lane, outboxes, active| {
                let makes_sense = lane.hear(header, outboxes);
                if (header.kind.is_of_rail() || lane.messages.owes_control())
                    && !std::mem::replace(&mut lane.is_active, true)
                {
                    active.push(seat);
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
        if self.outboxes.iter().any(|outbox| outbox.buffers.is_starved) {
            self.relieve();
        }
        self.active.retain(|&seat| {
            let LaneState::Open(lane) = &mut self.lanes[seat] else { return false };
            let before = lane.odometer();
            (lane.messages.in_burst, lane.is_active) = (false, lane.pump(&mut self.outboxes));
            self.events += usize::from(lane.odometer() != before);
            if !lane.returned.is_empty() && !self.returning.contains(&seat) {
                self.returning.push(seat);
            }
            lane.is_active
        });
    }

    /// The puts of some lane that no rail can carry, with its seat.
    pub fn take_returned(&mut self) -> Option<(usize, Vec<UnlandedPut>)> {
        let seat = self.returning.pop()?;
        let puts = self.with(seat, |lane, _| std::mem::take(&mut lane.returned));
        Some((seat, puts.unwrap_or_default()))
    }

    /// Takes some completions from each port, and returns how many.
    #[inline]
    pub fn reap(&mut self) -> usize {
        let mut count = 0;
        for index in 0..self.outboxes.len() {
            let (outbox, mut reaped) =
                (&mut self.outboxes[index], smallvec::SmallVec::<[_; 16]>::new());
            if outbox.completions.poll(|completion| reaped.push(completion)).is_err() {
                self.fail_outbox(index);
            } else if B::IS_DYNAMIC && !reaped.is_empty() {
                outbox.pool.still_since = None;
            }
            count += reaped.len();
            for completion in reaped {
                let name = (completion.id >> 32) as u32;
                let (seat, queue) = (Self::seat_of(name), queue_number(name));
                let needs_pump = self.touch(seat, |lane, outboxes, _| {
                    lane.complete(queue, completion, outboxes);
                    // A rail that has stopped waits for its last completion.
                    lane.has_failed || queue > 0 && lane.rails.iter().any(|rail| !rail.is_up())
                });
                if needs_pump == Some(true) {
                    self.activate(seat);
                }
            }
        }
        self.events += count;
        count
    }

    #[cold]
    fn fail_outbox(&mut self, index: usize) {
        let outbox = &mut self.outboxes[index];
        if !std::mem::replace(&mut outbox.has_failed, true) {
            let (error, port) = (cannot_poll(outbox), outbox.send_port.port.clone());
            let resources = self.lanes.iter().find_map(|state| match state {
                LaneState::Open(lane) => Some(&lane.contact.seat.resources),
                LaneState::Dormant(lane) => Some(&lane.contact.seat.resources),
                _ => None,
            });
            resources.into_iter().for_each(|resources| resources.lose_port(&port, &error, true));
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
        // Its completions tell more.
        while self.reap() > 0 {}
        if let Some(seat) = self.lanes.iter().position(is_it) {
            self.with(seat, |lane, _| lane.fail(cause(&lane.contact)));
        }
    }

    /// Asks for an event at the next completion. False if that cannot be had.
    pub fn arm(&mut self) -> bool {
        self.outboxes.iter_mut().all(|outbox| {
            outbox.send_port.completions.channel.iter().for_each(|channel| channel.clear());
            outbox.completions.arm().is_ok() || outbox.has_failed
        })
    }

    /// Stops a lane's messages, and gives up those that the peer may lack. The worker may not have
    /// the lane yet.
    pub fn surrender(&mut self, contact: &Contact<B>) -> Replay {
        contact.note(Fact::Failed);
        self.with(contact.seat.number(), Lane::surrender).unwrap_or_else(|| Replay::after(0))
    }

    /// Stops a lane for good. No adapter touches the user's memory for it afterwards.
    pub fn end(&mut self, seat: usize) {
        let tally = self.touch(seat, |lane, outboxes, _| {
            lane.halt();
            lane.sever_rails(outboxes);
            lane.wind_down(outboxes);
            lane.messages.discard(&mut outboxes[lane.queue.outbox].buffers);
            lane.contact.seat.unmark();
            std::mem::take(&mut lane.tally)
        });
        let Some(tally) = tally else { return };
        self.lanes[seat] = LaneState::Ended(Box::new(tally));
    }
}

fn cannot_poll<B: Backend>(outbox: &Outbox<B>) -> Error {
    let why = format!("cannot poll for completions on {}", outbox.send_port.port.name);
    Error::new(Status::IoError, why)
}
