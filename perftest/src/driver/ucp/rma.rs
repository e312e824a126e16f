//! `ucp_put_lat`, `ucp_put_bw` and `ucp_get`. Both sides lay out their buffers alike, so a message
//! has the same offset in the peer's region as in this side's.

use std::ops::Range;

use anyhow::Result;
use ucp::{Fits, RemoteKey};

use super::outstanding::Outstanding;
use super::runner::Runner;
use super::variant::Variant;
use crate::driver::pattern::Pattern;
use crate::driver::traffic::{self, Channel, Initiator, OneSided};
use crate::side::Role;
use crate::spec::Traffic;

pub fn measure_put<V: Variant>(runner: &Runner<'_, V>) -> Result<()>
where
    (): Fits<V::Mode>,
{
    let key = runner.exchange_keys(&runner.incoming.memory)?;
    runner.measure(|numbers, meter| {
        runner.scope(|scope| {
            let accesses = Accesses::new(runner, &key, Outstanding::new(runner, scope), &numbers);
            match runner.run.test.kind.traffic {
                Traffic::PingPong => {
                    traffic::round(runner.run, PingPongPuts::new(accesses), numbers, meter)
                }
                Traffic::OneWay => {
                    traffic::round(runner.run, OneSided(Puts(accesses)), numbers, meter)
                }
            }
        })
    })
}

pub fn measure_get<V: Variant>(runner: &Runner<'_, V>) -> Result<()>
where
    (): Fits<V::Mode>,
{
    if runner.verifies() {
        (0..runner.run.test.window as u64)
            .try_for_each(|number| runner.outgoing.fill(number, Pattern(number)))?;
    }
    let key = runner.exchange_keys(&runner.outgoing.memory)?;
    runner.measure(|numbers, meter| {
        runner.scope(|scope| {
            let accesses = Accesses::new(runner, &key, Outstanding::new(runner, scope), &numbers);
            traffic::round(runner.run, OneSided(Gets(accesses)), numbers, meter)
        })
    })
}

struct Accesses<'scope, 'env, V: Variant> {
    runner: &'env Runner<'env, V>,
    key: &'scope RemoteKey,
    base: u64,
    outstanding: Outstanding<'scope, 'env, V, (), V::Borrowed<'env>>,
    /// If the test verifies: the accesses that have started and are not yet checked.
    unchecked: Range<u64>,
}

impl<'scope, 'env, V: Variant> Accesses<'scope, 'env, V> {
    fn new(
        runner: &'env Runner<'env, V>,
        key: &'scope RemoteKey,
        outstanding: Outstanding<'scope, 'env, V, (), V::Borrowed<'env>>,
        numbers: &Range<u64>,
    ) -> Self {
        Self {
            runner,
            key,
            base: key.address(),
            outstanding,
            unchecked: numbers.start..numbers.start,
        }
    }

    /// Where the peer has this message.
    #[inline(always)]
    fn address(&self, number: u64) -> u64 {
        if self.runner.verifies() {
            return self.base + self.runner.incoming.of(number).offset() as u64;
        }
        self.base
    }

    #[inline(always)]
    fn put(&mut self, number: u64) -> Result<()> {
        let buffer = self.runner.source(number)?;
        self.outstanding.start(self.runner.endpoint.put(buffer, self.address(number), self.key))
    }

    fn flush(&mut self) -> Result<()>
    where
        (): Fits<V::Mode>,
    {
        self.outstanding.drain()?;
        self.runner.complete(self.runner.endpoint.flush())
    }
}

/// A stream of puts. To verify, it reads each window of them back, as the target may not take part.
struct Puts<'scope, 'env, V: Variant>(Accesses<'scope, 'env, V>);

impl<V: Variant> Initiator for Puts<'_, '_, V>
where
    (): Fits<V::Mode>,
{
    const IS_PLAIN: bool = V::IS_PLAIN;

    #[inline(always)]
    fn issue(&mut self, number: u64) -> Result<()> {
        if self.0.runner.verifies() {
            if self.0.outstanding.is_full() {
                self.flush()?;
            }
            self.0.unchecked.end += 1;
        }
        self.0.outstanding.make_room()?;
        self.0.put(number)
    }

    fn flush(&mut self) -> Result<()> {
        let (runner, accesses) = (self.0.runner, &mut self.0);
        accesses.flush()?;
        while let Some(number) = accesses.unchecked.next() {
            if runner.run.role != Role::Loopback {
                let (buffer, address) = (runner.sink(number)?, accesses.address(number));
                runner.complete(runner.endpoint.get(buffer, address, accesses.key))?;
            }
            runner.incoming.check(number, Pattern(number))?;
        }
        Ok(())
    }
}

/// A stream of gets. The peer's buffers never change, and each holds the pattern of its own index.
struct Gets<'scope, 'env, V: Variant>(Accesses<'scope, 'env, V>);

impl<V: Variant> Gets<'_, '_, V> {
    fn pattern(&self, number: u64) -> Pattern {
        Pattern(number % self.0.runner.run.test.window as u64)
    }

    fn check_oldest(&mut self) -> Result<()> {
        let Some(number) = self.0.unchecked.next() else { return Ok(()) };
        self.0.runner.incoming.check(number, self.pattern(number))
    }
}

impl<V: Variant> Initiator for Gets<'_, '_, V>
where
    (): Fits<V::Mode>,
{
    const IS_PLAIN: bool = V::IS_PLAIN;

    #[inline(always)]
    fn issue(&mut self, number: u64) -> Result<()> {
        let (runner, was_full) = (self.0.runner, self.0.outstanding.make_room()?.is_some());
        let mut buffer = runner.incoming.first();
        if runner.verifies() {
            if was_full {
                self.check_oldest()?;
            }
            self.0.unchecked.end += 1;
            runner.incoming.fill(number, self.pattern(number).inverted())?;
            buffer = runner.incoming.of(number);
        }
        let get = runner.endpoint.get(V::borrow(buffer), self.0.address(number), self.0.key);
        self.0.outstanding.start(get)
    }

    fn flush(&mut self) -> Result<()> {
        self.0.flush()?;
        self.0.unchecked.clone().try_for_each(|_| self.check_oldest())
    }
}

/// Puts that answer each other. A side knows that one has come by the number in its last byte.
///
/// The other bytes may arrive after that one. So to verify, the number follows behind a fence.
struct PingPongPuts<'scope, 'env, V: Variant> {
    accesses: Accesses<'scope, 'env, V>,
    /// The offsets of the number in the outgoing and the incoming region.
    written: usize,
    watched: usize,
}

impl<'scope, 'env, V: Variant> PingPongPuts<'scope, 'env, V> {
    fn new(accesses: Accesses<'scope, 'env, V>) -> Self {
        let runner = accesses.runner;
        let [written, watched] = [&runner.outgoing, &*runner.incoming].map(|buffers| {
            if runner.verifies() { buffers.spare_byte() } else { buffers.first() }.last_offset()
        });
        Self { accesses, written, watched }
    }
}

impl<V: Variant> Channel for PingPongPuts<'_, '_, V>
where
    (): Fits<V::Mode>,
{
    const IS_PLAIN: bool = V::IS_PLAIN;
    const CARRIES_ONE_WAY: bool = false;

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        let Accesses { runner, key, base, .. } = self.accesses;
        self.accesses.outstanding.make_room()?;
        runner.outgoing.memory.write(self.written, &[number as u8])?;
        self.accesses.put(number)?;
        if runner.verifies() {
            runner.worker.fence()?;
            let byte = V::borrow(runner.outgoing.spare_byte());
            runner.complete(runner.endpoint.put(byte, base + self.watched as u64, key))?;
        }
        Ok(())
    }

    #[inline(always)]
    fn receive(&mut self, number: u64, _: u64) -> Result<()> {
        let (runner, mut byte) = (self.accesses.runner, [0]);
        loop {
            runner.incoming.memory.read(self.watched, &mut byte)?;
            if byte == [number as u8] {
                break;
            } else if runner.run.test.progress_target {
                runner.idle()?;
            } else {
                runner.run.yield_if_oversubscribed();
            }
        }
        if runner.verifies() { runner.incoming.check(number, Pattern(number)) } else { Ok(()) }
    }

    fn drain(&mut self) -> Result<()> {
        self.accesses.flush()
    }
}
