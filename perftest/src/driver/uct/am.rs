//! `am_lat` and `am_bw`.
//!
//! In `am_bw` the server says how many messages it has, twice in each flow-control window.

use anyhow::Result;
use uct::{Endpoint, Pace};

use super::inbox::{ACKNOWLEDGEMENT, DATA};
use super::runner::Runner;
use crate::driver::pattern::Pattern;
use crate::driver::traffic::{self, Channel};
use crate::side::Role;
use crate::spec::{Traffic, UctLayout};

const WORD: usize = size_of::<u64>();

pub fn measure<const VERIFY: bool>(runner: Runner<'_>) -> Result<()> {
    runner.measure(|runner, numbers, meter| {
        let (run, options) = (runner.run, runner.options);
        let is_stream = run.test.kind.traffic == Traffic::OneWay;
        let has_flow_control = is_stream && run.role != Role::Loopback;
        let messages = Messages::<VERIFY> {
            runner,
            layout: options.layout,
            pace: if is_stream { Pace::Burst } else { Pace::Now },
            size: run.test.size(),
            flow_window: if has_flow_control { options.flow_window as u64 } else { u64::MAX },
            reported: numbers.start,
            end: numbers.end,
        };
        traffic::round(run, messages, numbers, meter)
    })
}

struct Messages<'n, 'a, const VERIFY: bool> {
    runner: &'n mut Runner<'a>,
    layout: UctLayout,
    pace: Pace,
    size: usize,
    flow_window: u64,
    /// How many messages this side has acknowledged.
    reported: u64,
    end: u64,
}

impl<const VERIFY: bool> Messages<'_, '_, VERIFY> {
    fn report(&mut self, count: u64) -> Result<()> {
        self.reported = count;
        self.runner
            .post(|lane, _| lane.send_short(ACKNOWLEDGEMENT, count, &[], Pace::Now))
            .map(drop)
    }
}

impl<const VERIFY: bool> Channel for Messages<'_, '_, VERIFY> {
    const IS_PLAIN: bool = !VERIFY;

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        let (runner, size, pace) = (&mut *self.runner, self.size, self.pace);
        while number.saturating_sub(runner.inbox.acknowledged) >= self.flow_window {
            runner.idle()?;
        }
        if VERIFY {
            runner.wait_for_all()?;
            runner.local.fill(Pattern(number))?;
        }
        // SAFETY: the buffer holds a message of any layout. In this test the peer has no key to it,
        // and this side writes it only above.
        let bytes = unsafe { &*runner.local.region.memory() };
        // A copied message needs no place in the window, since its buffer is free at once.
        match self.layout {
            UctLayout::Short => {
                let header = bytes.first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
                runner
                    .post(
                        #[inline(always)]
                        |lane, _| lane.send_short(DATA, header, &bytes[WORD..size], pace),
                    )
                    .map(drop)
            }
            UctLayout::ShortIov | UctLayout::Bcopy => runner
                .post(|lane, local| {
                    lane.send(DATA, size, pace, |slot| {
                        local.pieces.iter().for_each(|piece| slot.push(&bytes[piece.clone()]));
                    })
                })
                .map(drop),
            UctLayout::Zcopy => {
                let (header, payload) = bytes[..size].split_at(runner.run.test.header_size);
                // SAFETY: the buffer outlives the lane and the worker.
                runner.start(|lane, _| unsafe { lane.send_zero_copy(DATA, header, payload) })
            }
        }
    }

    #[inline(always)]
    fn receive(&mut self, number: u64, _: u64) -> Result<()> {
        while self.runner.inbox.received <= number {
            self.runner.idle()?;
        }
        // The round's last message is acknowledged apart.
        if number + 1 - self.reported >= self.flow_window / 2 && number + 1 < self.end {
            self.report(number + 1)?;
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        self.runner.wait_for_all()?;
        self.runner.inbox.status()
    }

    fn acknowledge(&mut self) -> Result<()> {
        if self.runner.run.role == Role::Server {
            return self.report(self.end);
        }
        while self.runner.inbox.acknowledged < self.end {
            self.runner.idle()?;
        }
        Ok(())
    }
}
