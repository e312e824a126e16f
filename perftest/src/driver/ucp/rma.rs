//! `ucp_put_lat`, `ucp_put_bw` and `ucp_get`. Both sides lay out their buffers alike, so a message
//! has the same offset in the peer's region as in this side's.

use std::ops::Range;

use anyhow::Result;
use ucp::{Fits, RemoteKey};

use super::flight::Flight;
use super::station::Station;
use super::style::Style;
use crate::driver::pattern::Pattern;
use crate::driver::traffic::{self, Channel, Initiator, OneSided};
use crate::side::Role;
use crate::spec::Traffic;

pub fn measure_put<S: Style>(station: &Station<'_, S>) -> Result<()>
where
    (): Fits<S::Mode>,
{
    let key = station.swap_keys(&station.incoming.memory)?;
    station.measure(|numbers, meter| {
        station.scope(|scope| {
            let accesses = Accesses::new(station, &key, Flight::new(station, scope), &numbers);
            match station.run.test.kind.traffic {
                Traffic::PingPong => {
                    traffic::round(station.run, Echo::new(accesses), numbers, meter)
                }
                Traffic::OneWay => {
                    traffic::round(station.run, OneSided(Puts(accesses)), numbers, meter)
                }
            }
        })
    })
}

pub fn measure_get<S: Style>(station: &Station<'_, S>) -> Result<()>
where
    (): Fits<S::Mode>,
{
    if station.verifies() {
        (0..station.run.test.window as u64)
            .try_for_each(|number| station.outgoing.fill(number, Pattern(number)))?;
    }
    let key = station.swap_keys(&station.outgoing.memory)?;
    station.measure(|numbers, meter| {
        station.scope(|scope| {
            let accesses = Accesses::new(station, &key, Flight::new(station, scope), &numbers);
            traffic::round(station.run, OneSided(Gets(accesses)), numbers, meter)
        })
    })
}

struct Accesses<'scope, 'env, S: Style> {
    station: &'env Station<'env, S>,
    key: &'scope RemoteKey,
    base: u64,
    flight: Flight<'scope, 'env, S, (), S::Lent<'env>>,
    /// If the test verifies: the accesses that have started and are not yet checked.
    unchecked: Range<u64>,
}

impl<'scope, 'env, S: Style> Accesses<'scope, 'env, S> {
    fn new(
        station: &'env Station<'env, S>,
        key: &'scope RemoteKey,
        flight: Flight<'scope, 'env, S, (), S::Lent<'env>>,
        numbers: &Range<u64>,
    ) -> Self {
        Self { station, key, base: key.address(), flight, unchecked: numbers.start..numbers.start }
    }

    /// Where the peer has this message.
    #[inline(always)]
    fn address(&self, number: u64) -> u64 {
        if self.station.verifies() {
            return self.base + self.station.incoming.of(number).offset() as u64;
        }
        self.base
    }

    #[inline(always)]
    fn put(&mut self, number: u64) -> Result<()> {
        let buffer = self.station.source(number)?;
        self.flight.start(self.station.endpoint.put(buffer, self.address(number), self.key))
    }

    fn flush(&mut self) -> Result<()>
    where
        (): Fits<S::Mode>,
    {
        self.flight.drain()?;
        self.station.complete(self.station.endpoint.flush())
    }
}

/// A stream of puts. To verify, it reads each window of them back, as the target may not take part.
struct Puts<'scope, 'env, S: Style>(Accesses<'scope, 'env, S>);

impl<S: Style> Initiator for Puts<'_, '_, S>
where
    (): Fits<S::Mode>,
{
    const IS_BARE: bool = S::IS_PLAIN;

    #[inline(always)]
    fn issue(&mut self, number: u64) -> Result<()> {
        if self.0.station.verifies() {
            if self.0.flight.is_full() {
                self.flush()?;
            }
            self.0.unchecked.end += 1;
        }
        self.0.flight.make_room()?;
        self.0.put(number)
    }

    fn flush(&mut self) -> Result<()> {
        let (station, accesses) = (self.0.station, &mut self.0);
        accesses.flush()?;
        while let Some(number) = accesses.unchecked.next() {
            if station.run.role != Role::Loopback {
                let (buffer, address) = (station.sink(number)?, accesses.address(number));
                station.complete(station.endpoint.get(buffer, address, accesses.key))?;
            }
            station.incoming.check(number, Pattern(number))?;
        }
        Ok(())
    }
}

/// A stream of gets. The peer's buffers never change, and each holds the pattern of its own index.
struct Gets<'scope, 'env, S: Style>(Accesses<'scope, 'env, S>);

impl<S: Style> Gets<'_, '_, S> {
    fn pattern(&self, number: u64) -> Pattern {
        Pattern(number % self.0.station.run.test.window as u64)
    }

    fn check_oldest(&mut self) -> Result<()> {
        let Some(number) = self.0.unchecked.next() else { return Ok(()) };
        self.0.station.incoming.check(number, self.pattern(number))
    }
}

impl<S: Style> Initiator for Gets<'_, '_, S>
where
    (): Fits<S::Mode>,
{
    const IS_BARE: bool = S::IS_PLAIN;

    #[inline(always)]
    fn issue(&mut self, number: u64) -> Result<()> {
        let (station, was_full) = (self.0.station, self.0.flight.make_room()?.is_some());
        let mut buffer = station.incoming.first();
        if station.verifies() {
            if was_full {
                self.check_oldest()?;
            }
            self.0.unchecked.end += 1;
            station.incoming.fill(number, self.pattern(number).spoiled())?;
            buffer = station.incoming.of(number);
        }
        let get = station.endpoint.get(S::lend(buffer), self.0.address(number), self.0.key);
        self.0.flight.start(get)
    }

    fn flush(&mut self) -> Result<()> {
        self.0.flush()?;
        self.0.unchecked.clone().try_for_each(|_| self.check_oldest())
    }
}

/// Puts that answer each other. A side knows that one has come by the number in its last byte.
///
/// The other bytes may land after that one. So to verify, the number follows behind a fence.
struct Echo<'scope, 'env, S: Style> {
    accesses: Accesses<'scope, 'env, S>,
    /// The offsets of the number in the outgoing and the incoming region.
    written: usize,
    watched: usize,
}

impl<'scope, 'env, S: Style> Echo<'scope, 'env, S> {
    fn new(accesses: Accesses<'scope, 'env, S>) -> Self {
        let station = accesses.station;
        let [written, watched] = [&station.outgoing, &*station.incoming].map(|buffers| {
            if station.verifies() { buffers.spare_byte() } else { buffers.first() }.last_offset()
        });
        Self { accesses, written, watched }
    }
}

impl<S: Style> Channel for Echo<'_, '_, S>
where
    (): Fits<S::Mode>,
{
    const IS_BARE: bool = S::IS_PLAIN;
    const CARRIES_ONE_WAY: bool = false;

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        let Accesses { station, key, base, .. } = self.accesses;
        self.accesses.flight.make_room()?;
        station.outgoing.memory.write(self.written, &[number as u8])?;
        self.accesses.put(number)?;
        if station.verifies() {
            station.worker.fence()?;
            let byte = S::lend(station.outgoing.spare_byte());
            station.complete(station.endpoint.put(byte, base + self.watched as u64, key))?;
        }
        Ok(())
    }

    #[inline(always)]
    fn receive(&mut self, number: u64, _: u64) -> Result<()> {
        let (station, mut byte) = (self.accesses.station, [0]);
        loop {
            station.incoming.memory.read(self.watched, &mut byte)?;
            if byte == [number as u8] {
                break;
            } else if station.run.test.progress_target {
                station.idle()?;
            } else {
                station.run.relax();
            }
        }
        if station.verifies() { station.incoming.check(number, Pattern(number)) } else { Ok(()) }
    }

    fn drain(&mut self) -> Result<()> {
        self.accesses.flush()
    }
}
