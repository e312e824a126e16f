//! The order in which the two sides send and receive, whatever carries the messages.
//!
//! Messages are numbered from 0 in each direction, on through all rounds, so one that is left over
//! from an earlier round cannot pass for a new one.

use std::ops::Range;

use anyhow::Result;

use super::{Measurement, Meter, Role, Run, Traffic};

/// A way to move numbered messages, for one round.
pub trait Channel {
    /// Starts a message, first waiting for room in the window.
    fn send(&mut self, number: u64) -> Result<()>;

    /// Waits for a message. The round's last one is `end - 1`.
    fn receive(&mut self, number: u64, end: u64) -> Result<()>;

    /// Waits until nothing that this side has started is in flight.
    fn drain(&mut self) -> Result<()>;

    /// Ends a one-way round: the server says that it has everything, and the client waits for that.
    /// A channel whose [`drain`](Self::drain) shows as much needs none.
    fn acknowledge(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A way to access the peer's memory, for one round.
pub trait Initiator {
    /// Starts an access, first waiting for room in the window.
    fn issue(&mut self, number: u64) -> Result<()>;

    /// Waits until every access has taken effect.
    fn flush(&mut self) -> Result<()>;
}

/// An initiator as a channel whose other end has nothing to do.
pub struct OneSided<I>(pub I);

impl<I: Initiator> Channel for OneSided<I> {
    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        self.0.issue(number)
    }

    fn receive(&mut self, _: u64, _: u64) -> Result<()> {
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        self.0.flush()
    }
}

/// The number of a loop's next message.
#[derive(Default)]
pub struct Numbering(u64);

impl Numbering {
    /// The numbers of a round's messages in one direction.
    pub fn take(&mut self, run: &Run<'_>, iterations: u64) -> Range<u64> {
        // In loopback, one side sends both halves of a round trip.
        let each =
            if run.role == Role::Loopback { run.test.kind.messages_per_iteration() } else { 1 };
        let start = self.0;
        self.0 = start.saturating_add(iterations.saturating_mul(each));
        start..self.0
    }
}

/// Runs this side of one round.
#[inline(always)]
pub fn round(
    run: &Run<'_>,
    mut channel: impl Channel,
    numbers: Range<u64>,
    mut meter: Meter<'_>,
) -> Result<Measurement> {
    let (end, traffic) = (numbers.end, run.test.kind.traffic);
    match (traffic, run.role) {
        (Traffic::PingPong, Role::Client) => {
            for number in numbers {
                channel.send(number)?;
                meter.tick(1);
                channel.receive(number, end)?;
            }
        }
        (Traffic::PingPong, Role::Server) => {
            for number in numbers {
                channel.receive(number, end)?;
                channel.send(number)?;
            }
        }
        (Traffic::OneWay, Role::Client) => meter.in_batches(
            numbers,
            #[inline(always)]
            |number| channel.send(number),
        )?,
        // The target serves the client while it waits for the next round.
        (Traffic::OneWay, Role::Server) if run.test.kind.operation.is_one_sided() => {
            return Ok(meter.finish());
        }
        (Traffic::OneWay, Role::Server) => {
            for number in numbers {
                channel.receive(number, end)?;
            }
        }
        (_, Role::Loopback) => {
            let each = run.test.kind.messages_per_iteration();
            meter.in_batches(numbers.start / each..end / each, |iteration| {
                for number in iteration * each..(iteration + 1) * each {
                    channel.send(number)?;
                    channel.receive(number, end)?;
                }
                anyhow::Ok(())
            })?;
        }
    }
    channel.drain()?;
    if traffic == Traffic::OneWay && run.role != Role::Loopback {
        channel.acknowledge()?;
    }
    Ok(meter.finish())
}
