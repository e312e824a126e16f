//! The sending halves of a worker's lanes. They share a completion queue on each port, so whichever
//! of them polls it serves them all.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::{Error, Result, Status};

use super::header::{Header, Kind};
use super::lane::{Lane, Outboxes, Tally};
use super::queue::{Outbox, Place, Queue};
use super::station::{Outlet, Seat};
use crate::Ticket;
use crate::verbs::queues::{Backend, Completions, Sends};
use crate::verbs::{MAX_RAILS, Pinned};

/// By this time after a queue pair has stopped, its last completions have come.
pub(super) const AFTERMATH: Duration = Duration::from_millis(20);
/// The low bits of a queue's name tell it from the others of its lane.
const QUEUE_BITS: u32 = (MAX_RAILS + 1).next_power_of_two().ilog2();

pub(super) fn queue_name(seat: usize, queue: usize) -> u32 {
    (seat << QUEUE_BITS | queue) as u32
}

#[derive(Default)]
enum Tenant<B: Backend> {
    #[default]
    None,
    Open(Box<Lane<B>>),
    /// Its endpoint may still ask about tickets.
    Ended(Box<Tally>),
}

/// What the work of a queue that was stopped still holds.
struct Remains {
    since: Instant,
    outbox: usize,
    places: Vec<Place>,
    _memory: Pinned,
}

pub(super) struct Hub<B: Backend> {
    /// By seat.
    lanes: Vec<Tenant<B>>,
    /// The lanes that have sent since the last progress, or have something to post.
    active: Vec<usize>,
    /// What has happened that no progress has reported yet.
    pub events: usize,
    remains: Vec<Remains>,
    pub outboxes: Vec<Outbox<B>>,
}

impl<B: Backend> Hub<B> {
    pub fn new() -> Self {
        let (lanes, active, events, remains, outboxes) = Default::default();
        Self { lanes, active, events, remains, outboxes }
    }

    pub fn outbox_of(&mut self, outlet: &Arc<Outlet<B>>) -> Result<usize> {
        if let Some(index) =
            self.outboxes.iter().position(|outbox| Arc::ptr_eq(&outbox.outlet, outlet))
        {
            return Ok(index);
        }
        self.outboxes.push(Outbox::new(outlet.clone())?);
        Ok(self.outboxes.len() - 1)
    }

    pub fn admit(&mut self, seat: &Seat, mut lane: Lane<B>) {
        for queue in lane.rails.iter_mut().map(|rail| &mut rail.queue).chain([&mut lane.queue]) {
            // SAFETY: the queues of a station's doorbells all come to its one hub.
            unsafe {
                B::attach(&mut self.outboxes[queue.outbox].completions, &mut queue.wire.sends)
            };
        }
        if self.lanes.len() <= seat.number {
            self.lanes.resize_with(seat.number + 1, Tenant::default);
        }
        self.lanes[seat.number] = Tenant::Open(Box::new(lane));
        self.activate(seat.number);
    }

    #[inline(always)]
    pub fn lane(&mut self, seat: usize) -> Option<&mut Lane<B>> {
        if let Some(Tenant::Open(lane)) = self.lanes.get_mut(seat) { Some(lane) } else { None }
    }

    /// Runs an action on a lane that is open, and has the next progress pump it.
    #[inline(always)]
    pub fn with<T>(
        &mut self,
        seat: usize,
        action: impl FnOnce(&mut Lane<B>, &mut Outboxes<B>) -> T,
    ) -> Option<T> {
        let Some(Tenant::Open(lane)) = self.lanes.get_mut(seat) else { return None };
        if !std::mem::replace(&mut lane.is_active, true) {
            self.active.push(seat);
        }
        Some(action(lane, &mut self.outboxes))
    }

    #[inline]
    pub fn tally(&mut self, seat: usize) -> Option<&mut Tally> {
        match self.lanes.get_mut(seat)? {
            Tenant::Open(lane) => Some(&mut lane.tally),
            Tenant::Ended(tally) => Some(tally),
            Tenant::None => None,
        }
    }

    #[inline]
    pub fn is_complete(&mut self, seat: usize, ticket: Ticket) -> bool {
        self.tally(seat).is_some_and(|tally| tally.is_complete(ticket))
    }

    /// Tells a lane of a message that has arrived. False if its header makes no sense.
    #[inline(always)]
    pub fn hear(&mut self, header: Header) -> bool {
        let seat = header.seat as usize;
        let Some(lane) = self.lane(seat) else { return true };
        let is_of_rail = matches!(header.kind, Kind::Stopped | Kind::Ready | Kind::Dead);
        let makes_sense = lane.messages.hear(header)
            && (!is_of_rail || lane.hear_of_rail(header.kind, header.id.into()));
        if is_of_rail || lane.messages.owes_control() {
            self.activate(seat);
        }
        makes_sense
    }

    fn activate(&mut self, seat: usize) {
        self.with(seat, |_, _| ());
    }

    /// Ends the bursts of the active lanes, and posts what they have room for.
    #[inline]
    pub fn pump(&mut self) {
        self.active.retain(|&seat| {
            let Tenant::Open(lane) = &mut self.lanes[seat] else { return false };
            let before = lane.odometer();
            (lane.messages.in_burst, lane.is_active) = (false, lane.pump(&mut self.outboxes));
            self.events += usize::from(lane.odometer() != before);
            lane.is_active
        });
    }

    /// Takes some completions from each port, and returns how many.
    #[inline]
    pub fn reap(&mut self) -> usize {
        let mut count = 0;
        for index in 0..self.outboxes.len() {
            let mut reaped = smallvec::SmallVec::<[_; 16]>::new();
            if self.outboxes[index].completions.poll(|completion| reaped.push(completion)).is_err()
            {
                self.fail_all(index);
            }
            count += reaped.len();
            for completion in reaped {
                let name = (completion.id >> 32) as usize;
                let (seat, queue) = (name >> QUEUE_BITS, name & ((1 << QUEUE_BITS) - 1));
                if let Some(Tenant::Open(lane)) = self.lanes.get_mut(seat) {
                    lane.complete(queue, completion, &mut self.outboxes);
                    // A rail that has stopped waits for its last completion.
                    if queue > 0 && lane.rails.iter().any(|rail| !rail.is_up()) {
                        self.activate(seat);
                    }
                }
            }
        }
        self.events += count;
        count
    }

    #[cold]
    fn fail_all(&mut self, outbox: usize) {
        let port = self.outboxes[outbox].outlet.port.clone();
        for seat in 0..self.lanes.len() {
            let uses_it =
                |lane: &&mut Lane<B>| lane.rails.iter().any(|rail| rail.queue.outbox == outbox);
            if let Some(lane) = self.lane(seat).filter(uses_it) {
                lane.fail(Error::new(
                    Status::IoError,
                    format!("cannot poll for completions on {}", port.name),
                ));
            }
        }
    }

    /// Asks for an event at the next completion. False if that cannot be had.
    pub fn arm(&mut self) -> bool {
        self.outboxes.iter_mut().all(|outbox| {
            outbox.outlet.completions.channel.iter().for_each(|channel| channel.clear());
            outbox.completions.arm().is_ok()
        })
    }

    /// Waits for the adapter alone, until `is_done` holds for a lane. False if the lane has ended
    /// or failed instead, or has stood still for `patience`.
    pub fn wait(
        &mut self,
        seat: usize,
        patience: Duration,
        mut is_done: impl FnMut(&mut Lane<B>, &mut Outboxes<B>) -> bool,
    ) -> bool {
        let (mut odometer, mut since) = (None, Instant::now());
        loop {
            while self.reap() > 0 {}
            let step = self.with(seat, |lane, outboxes| {
                let is_done = is_done(lane, outboxes);
                lane.pump(outboxes);
                (is_done, lane.odometer(), !is_done && (lane.has_failed || lane.line.has_ended()))
            });
            match step {
                Some((true, ..)) => return true,
                None | Some((.., true)) => return false,
                Some((_, reading, _)) if odometer != Some(reading) => {
                    (odometer, since) = (Some(reading), Instant::now())
                }
                Some(_) if since.elapsed() > patience => return false,
                Some(_) if since.elapsed() > Duration::from_micros(50) => {
                    std::thread::sleep(Duration::from_micros(50))
                }
                Some(_) => std::hint::spin_loop(),
            }
        }
    }

    /// Stops a lane for good. Its rails are destroyed, so no adapter touches the user's memory
    /// afterwards, whichever side had asked for that.
    pub fn end(&mut self, seat: usize) {
        let Some(tenant @ Tenant::Open(_)) = self.lanes.get_mut(seat) else { return };
        let Tenant::Open(lane) = std::mem::take(tenant) else { return };
        let Lane { queue, rails, tally, .. } = *lane;
        *tenant = Tenant::Ended(Box::new(tally));
        self.active.retain(|&active| active != seat);
        queue.wire.sends.qp().stop();
        for queue in rails.into_iter().map(|rail| rail.queue).chain([queue]) {
            let (places, Queue { outbox, wire, .. }) = (queue.places(), queue);
            drop(wire.sends);
            self.remains.push(Remains {
                since: Instant::now(),
                outbox,
                places,
                _memory: wire.memory,
            });
        }
    }

    /// Frees what ended lanes held. Returns whether that which is left could hold up other lanes.
    pub fn bury(&mut self) -> bool {
        let old =
            self.remains.iter().take_while(|remains| remains.since.elapsed() > AFTERMATH).count();
        while old > 0 && self.reap() > 0 {}
        for Remains { outbox, places, .. } in self.remains.drain(..old) {
            self.events += usize::from(self.outboxes[outbox].is_short());
            places.into_iter().for_each(|place| self.outboxes[outbox].release(place));
        }
        self.remains.iter().any(|remains| self.outboxes[remains.outbox].is_short())
    }
}
