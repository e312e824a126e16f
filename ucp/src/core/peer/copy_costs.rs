//! Whether a peer on this host had better send the data of its rendezvous through the ring, as
//! measured.
//!
//! No model can tell. CMA copies once, and wins where the sender's lines are still in the reader's
//! cache. The ring copies twice, but can be twice as fast for data that was just written, most of all
//! between cores that share no cache. So for each size, the receiver times the method in use, and tries
//! the other one less and less often, or at once when that time changes.

use std::ops::RangeInclusive;

/// The sizes that are measured, as powers of two. Larger ones fit no cache.
const SIZES: RangeInclusive<u32> = 13..=22;
/// A method's cost is the least of this many samples, since much can delay a transfer.
const SAMPLES: u8 = 4;
/// The most groups of samples between two trials.
const LONGEST_INTERVAL: u16 = 256;
/// A cost has changed if it has grown or shrunk by this factor.
const CHANGE: f32 = 2.0;
/// The ring's time counts for this much. After CMA, the application still pays for the lines of its
/// buffers that the other side's cache has taken.
const RING_WEIGHT: f32 = 0.9;
/// A trial goes on while its cost falls by this factor, as it does while a ring gets its pages.
const WARMING: f32 = 1.2;

#[derive(Default)]
pub(super) struct CopyCosts([SizeClass; (*SIZES.end() - *SIZES.start() + 1) as usize]);

/// Costs are in nanoseconds for a byte.
#[derive(Default)]
pub(super) struct SizeClass {
    prefers_ring: bool,
    /// The other method is being tried.
    is_trial: bool,
    samples: u8,
    least: f32,
    /// The cost of the trial's last group of samples.
    tried: f32,
    /// The preferred method's cost at the last trial.
    preferred: f32,
    /// The groups of samples since the last trial, and how many there are to be.
    groups: u16,
    interval: u16,
}

impl CopyCosts {
    pub fn of(&mut self, len: usize) -> Option<&mut SizeClass> {
        self.0.get_mut(len.checked_ilog2()?.checked_sub(*SIZES.start())? as usize)
    }
}

impl SizeClass {
    /// Whether the next transfer goes through the ring.
    pub fn uses_ring(&self) -> bool {
        self.prefers_ring != self.is_trial
    }

    /// Whether that is so because the ring has been cheaper, and not for a trial.
    pub fn has_chosen_ring(&self) -> bool {
        self.prefers_ring && !self.is_trial
    }

    /// Records the cost of the transfer that [`uses_ring`](Self::uses_ring) was last asked for.
    pub fn record(&mut self, cost: f32) {
        let cost = if self.uses_ring() { RING_WEIGHT * cost } else { cost };
        self.least = if self.samples == 0 { cost } else { self.least.min(cost) };
        self.samples = (self.samples + 1) % SAMPLES;
        if self.samples > 0 {
            return;
        }
        if !std::mem::take(&mut self.is_trial) {
            self.groups += 1;
            let has_changed =
                self.least > CHANGE * self.preferred || self.preferred > CHANGE * self.least;
            if has_changed || self.groups >= self.interval {
                (self.is_trial, self.preferred, self.groups) = (true, self.least, 0);
                self.tried = f32::INFINITY;
            }
            if has_changed {
                self.interval = 0;
            }
        } else if self.least < self.preferred {
            (self.prefers_ring, self.preferred) = (!self.prefers_ring, self.least);
            self.interval = 4;
        } else if WARMING * self.least < std::mem::replace(&mut self.tried, self.least) {
            self.is_trial = true;
        } else {
            self.interval = (4 * self.interval).clamp(4, LONGEST_INTERVAL);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of some transfers that go through the ring, if every seventh is delayed.
    fn share(class: &mut SizeClass, [cma, ring]: [f32; 2], transfers: usize) -> f32 {
        let through_ring = (0..transfers).filter(|index| {
            let uses_ring = class.uses_ring();
            class.record(
                if uses_ring { ring } else { cma } * if index % 7 == 0 { 50.0 } else { 1.0 },
            );
            uses_ring
        });
        through_ring.count() as f32 / transfers as f32
    }

    #[test]
    fn the_cheaper_method_is_soon_used_for_nearly_all_whichever_cost_changes() {
        let class = &mut SizeClass::default();
        // In the last two phases, only the cost of the method that is not in use changes.
        for (costs, settling) in [
            ([1.0, 2.0], 16),
            ([4.0, 2.0], 16),
            ([0.3, 0.6], 16),
            ([0.3, 0.2], 1100),
            ([0.1, 0.2], 1100),
        ] {
            share(class, costs, settling);
            let wanted = f32::from(costs[1] < costs[0]);
            assert!((share(class, costs, 4000) - wanted).abs() < 0.02, "{costs:?}");
        }
    }
}
