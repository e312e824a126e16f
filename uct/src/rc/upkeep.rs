//! The transmitter's rare work: taking back what idle and ended lanes hold. It looks only at lanes
//! that were used lately.

use std::time::{Duration, Instant};

use super::transmitter::{LaneState, Transmitter};
use super::tx_context::AFTERMATH;
use crate::verbs::queues::Backend;

/// After this long, an idle dynamic lane keeps no more than its counts.
const DORMANT_AFTER: Duration = Duration::from_millis(100);
/// The lists of lanes keep room for this many.
const USUAL_LANES: usize = 32;

impl<B: Backend> Transmitter<B> {
    pub fn tick(&mut self) {
        self.reclaim();
        let mut warm = std::mem::take(&mut self.warm);
        if !warm.is_empty() {
            let now = Instant::now();
            warm.retain(|&conn_index| self.cool(conn_index, now));
        }
        warm.append(&mut self.warm);
        self.warm = warm;
        for list in [&mut self.warm, &mut self.active] {
            list.shrink_to(USUAL_LANES.max(4 * list.len()));
        }
        if B::IS_DYNAMIC {
            self.end_standstills();
        }
    }

    /// Takes back the resources of a lane that has been idle since the last tick. Returns whether
    /// the next tick must look at the lane again, even if nothing happens to it.
    fn cool(&mut self, conn_index: usize, now: Instant) -> bool {
        let LaneState::Open(lane) = &mut self.lanes[conn_index] else { return false };
        let reading = lane.odometer() + lane.messages.consumed;
        if lane.has_failed {
            lane.is_warm = !lane.is_drained();
        } else if std::mem::replace(&mut lane.reading, reading) != reading {
            lane.still_since = now;
            return true;
        } else {
            lane.queues_mut()
                .for_each(|queue| queue.end_turn(&mut self.tx_contexts[queue.tx_context]));
            lane.messages.return_spares(&mut self.tx_contexts[lane.queue.tx_context].buffers);
            if B::IS_DYNAMIC || lane.messages.keeps_much() {
                lane.messages.ask();
            }
            if let Some(dormant) = B::IS_DYNAMIC.then(|| lane.dormant()).flatten() {
                let stays = lane.is_active || now - lane.still_since < DORMANT_AFTER;
                if !stays {
                    self.lanes[conn_index] = LaneState::Dormant(dormant);
                }
                return stays;
            }
            lane.is_warm = lane.messages.owes_control();
        }
        let is_warm = lane.is_warm;
        if is_warm {
            self.activate(conn_index);
        }
        is_warm
    }

    /// Frees buffers that only wait for a peer to progress, when no more can be had.
    #[cold]
    pub fn relieve(&mut self) {
        for conn_index in 0..self.lanes.len() {
            let LaneState::Open(lane) = &mut self.lanes[conn_index] else { continue };
            let (queue, messages) = (&mut lane.queue, &mut lane.messages);
            let tx_context = &mut self.tx_contexts[queue.tx_context];
            if tx_context.buffers.is_starved && !lane.has_failed {
                messages.return_spares(&mut tx_context.buffers);
                messages.spill(&mut tx_context.buffers, queue.messages_under_way());
                if queue.signalled < queue.pushed && queue.push_echo(tx_context) {
                    self.activate(conn_index);
                }
            }
        }
        self.tx_contexts.iter_mut().for_each(|tx_context| tx_context.buffers.is_starved = false);
        self.events += 1;
    }

    /// Frees the room that retired queues held. Returns whether a lane may wait for something that
    /// raises no event.
    pub fn reclaim(&mut self) -> bool {
        for index in 0..self.tx_contexts.len() {
            let is_old = |(since, _): &mut (Instant, usize)| since.elapsed() > AFTERMATH;
            while let Some((_, room)) = self.tx_contexts[index].remains.pop_front_if(is_old) {
                while self.reap() > 0 {}
                self.events += usize::from(self.tx_contexts[index].is_short());
                self.tx_contexts[index].room += room;
            }
        }
        self.tx_contexts.iter().any(|tx_context| {
            !tx_context.remains.is_empty() && tx_context.is_short()
                || !tx_context.pool.waiters.is_empty()
        })
    }
}
