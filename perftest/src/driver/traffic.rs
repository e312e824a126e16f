//! The order in which the two sides send and receive, whatever carries the messages.
//!
//! Messages are numbered from 0 in each direction, on through all rounds, so one that is left over
//! from an earlier round cannot pass for a new one.

use std::ops::Range;

use anyhow::Result;

use super::{Measurement, Meter, Run};
use crate::side::Role;
use crate::spec::Traffic;

/// Sends and receives the numbered messages of one round.
pub trait Channel {
    /// Whether it does nothing but the operation, so that a call's overhead would show.
    const IS_PLAIN: bool;
    const CARRIES_PING_PONG: bool = true;
    const CARRIES_ONE_WAY: bool = true;

    /// Starts a message, first waiting for room in the window.
    fn send(&mut self, number: u64) -> Result<()>;

    /// Waits for a message. The round's last one is `end - 1`.
    fn receive(&mut self, number: u64, end: u64) -> Result<()>;

    /// Waits for all the messages of a one-way round.
    #[inline(always)]
    fn receive_all(&mut self, numbers: Range<u64>) -> Result<()> {
        let end = numbers.end;
        for number in numbers {
            self.receive(number, end)?;
        }
        Ok(())
    }

    /// Waits until nothing that this side has started is in flight.
    fn drain(&mut self) -> Result<()>;

    /// Ends a one-way round: the server says that it has everything, and the client waits for that.
    /// A channel whose [`drain`](Self::drain) shows as much needs none.
    fn acknowledge(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Accesses the peer's memory during one round.
pub trait Initiator {
    /// As [`Channel::IS_PLAIN`].
    const IS_PLAIN: bool;

    /// Starts an access, first waiting for room in the window.
    fn issue(&mut self, number: u64) -> Result<()>;

    /// Waits until every access has taken effect.
    fn flush(&mut self) -> Result<()>;
}

/// An initiator as a channel whose other end has nothing to do.
pub struct OneSided<I>(pub I);

impl<I: Initiator> Channel for OneSided<I> {
    const IS_PLAIN: bool = I::IS_PLAIN;
    const CARRIES_PING_PONG: bool = false;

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
///
/// Each inlined call of the library is much code to compile. So only a plain channel between two
/// processes is inlined into its loop, and the others share loops that call through a pointer.
#[inline(always)]
pub fn round<C: Channel>(
    run: &Run<'_>,
    mut channel: C,
    numbers: Range<u64>,
    mut meter: Meter<'_>,
) -> Result<Measurement> {
    let (kind, role) = (run.test.kind, run.role);
    let is_one_way = kind.traffic == Traffic::OneWay;
    if is_one_way && role == Role::Server && kind.operation.is_one_sided() {
        // The target serves the client while it waits for the next round.
        return Ok(meter.finish());
    }
    if role == Role::Loopback {
        loopback(&mut channel, kind.messages_per_iteration(), numbers, &mut meter)?;
    } else if const { C::IS_PLAIN && C::CARRIES_ONE_WAY } && is_one_way {
        one_way(&mut channel, role, numbers, &mut meter)?;
    } else if const { C::IS_PLAIN && C::CARRIES_PING_PONG } && !is_one_way {
        ping_pong(&mut channel, role, numbers, &mut meter)?;
    } else if is_one_way {
        one_way::<dyn Steps>(&mut channel, role, numbers, &mut meter)?;
    } else {
        ping_pong::<dyn Steps>(&mut channel, role, numbers, &mut meter)?;
    }
    channel.drain()?;
    if is_one_way && role != Role::Loopback {
        channel.acknowledge()?;
    }
    Ok(meter.finish())
}

/// What a loop needs of a channel, in a form that can be called through a pointer.
trait Steps {
    fn send(&mut self, number: u64) -> Result<()>;
    fn receive(&mut self, number: u64, end: u64) -> Result<()>;
    fn receive_all(&mut self, numbers: Range<u64>) -> Result<()>;
}

impl<C: Channel> Steps for C {
    #[inline(never)]
    fn receive_all(&mut self, numbers: Range<u64>) -> Result<()> {
        Channel::receive_all(self, numbers)
    }

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        Channel::send(self, number)
    }

    #[inline(always)]
    fn receive(&mut self, number: u64, end: u64) -> Result<()> {
        Channel::receive(self, number, end)
    }
}

#[inline(never)]
fn ping_pong<C: Steps + ?Sized>(
    channel: &mut C,
    role: Role,
    numbers: Range<u64>,
    meter: &mut Meter<'_>,
) -> Result<()> {
    // The server's loop is the client's, begun halfway.
    let (is_client, mut number) = (role == Role::Client, numbers.start);
    let mut has_turn = is_client;
    while number < numbers.end {
        if has_turn {
            channel.send(number)?;
            if is_client {
                meter.tick(1);
            } else {
                number += 1;
            }
        }
        if number < numbers.end {
            channel.receive(number, numbers.end)?;
            number += u64::from(is_client);
        }
        has_turn = true;
    }
    Ok(())
}

#[inline(never)]
fn one_way<C: Steps + ?Sized>(
    channel: &mut C,
    role: Role,
    numbers: Range<u64>,
    meter: &mut Meter<'_>,
) -> Result<()> {
    if role == Role::Client {
        return meter.in_batches(
            numbers,
            #[inline(always)]
            |number| channel.send(number),
        );
    }
    channel.receive_all(numbers)
}

/// Sends and receives `each` messages in an iteration.
#[inline(never)]
fn loopback(
    channel: &mut dyn Steps,
    each: u64,
    numbers: Range<u64>,
    meter: &mut Meter<'_>,
) -> Result<()> {
    meter.in_batches(numbers.start / each..numbers.end / each, |iteration| {
        for number in iteration * each..(iteration + 1) * each {
            channel.send(number)?;
            channel.receive(number, numbers.end)?;
        }
        Ok(())
    })
}
