//! `ucp_add`, `ucp_fadd`, `ucp_swap` and `ucp_cswap`. Operation number `n` takes the peer's word from
//! `n` to `n + 1`, whichever it is.

use std::ops::Range;

use anyhow::Result;
use ucp::{AtomicOp, Fits, RemoteKey, Word};

use super::flight::Flight;
use super::station::Station;
use super::style::Style;
use crate::driver::pattern::check_word;
use crate::driver::traffic::{self, Initiator, OneSided};
use crate::spec::Operation;

pub trait Operand: Word {
    /// The low bits of `number`.
    fn of(number: u64) -> Self;
}

impl Operand for u32 {
    fn of(number: u64) -> Self {
        number as u32
    }
}

impl Operand for u64 {
    fn of(number: u64) -> Self {
        number
    }
}

pub fn measure<S: Style, W: Operand>(station: &Station<'_, S>) -> Result<()>
where
    (): Fits<S::Mode>,
{
    station.incoming.memory.write(0, &[0; size_of::<u64>()])?;
    let key = station.swap_keys(&station.incoming.memory)?;
    station.measure(|numbers, meter| {
        station.scope(|scope| {
            let atomics = Atomics::<S, W> {
                station,
                key: &key,
                address: key.address(),
                operation: station.run.test.kind.operation,
                adds: Flight::new(station, scope),
                fetches: Flight::new(station, scope),
                unchecked: numbers.start..numbers.start,
            };
            traffic::round(station.run, OneSided(atomics), numbers, meter)
        })
    })
}

struct Atomics<'scope, 'env, S: Style, W> {
    station: &'env Station<'env, S>,
    key: &'scope RemoteKey,
    address: u64,
    operation: Operation,
    adds: Flight<'scope, 'env, S, (), ()>,
    fetches: Flight<'scope, 'env, S, W, ()>,
    /// If the test verifies: the operations that have started and are not yet checked.
    unchecked: Range<u64>,
}

impl<S: Style, W: Operand> Atomics<'_, '_, S, W> {
    #[inline(always)]
    fn check_oldest(&mut self, found: W) -> Result<()> {
        if self.station.verifies()
            && let Some(number) = self.unchecked.next()
        {
            check_word(number, found.into(), size_of::<W>())?;
        }
        Ok(())
    }
}

impl<S: Style, W: Operand> Initiator for Atomics<'_, '_, S, W>
where
    (): Fits<S::Mode>,
{
    const IS_BARE: bool = S::IS_PLAIN;

    #[inline(always)]
    fn issue(&mut self, number: u64) -> Result<()> {
        let (endpoint, address, key) = (&self.station.endpoint, self.address, self.key);
        if self.station.verifies() {
            self.unchecked.end += 1;
        }
        if self.operation == Operation::Add {
            self.adds.make_room()?;
            return self.adds.start(endpoint.atomic(AtomicOp::Add, W::of(1), address, key));
        }
        if let Some(found) = self.fetches.make_room()? {
            self.check_oldest(found)?;
        }
        let (old, new) = (W::of(number), W::of(number + 1));
        self.fetches.start(match self.operation {
            Operation::Swap => endpoint.atomic_fetch(AtomicOp::Swap, new, address, key),
            Operation::CompareSwap => endpoint.compare_swap(old, new, address, key),
            _ => endpoint.atomic_fetch(AtomicOp::Add, W::of(1), address, key),
        })
    }

    fn flush(&mut self) -> Result<()> {
        let (station, endpoint) = (self.station, &self.station.endpoint);
        self.adds.drain()?;
        while let Some(found) = self.fetches.finish_oldest()? {
            self.check_oldest(found)?;
        }
        station.complete(endpoint.flush())?;
        if station.verifies() {
            let read = endpoint.atomic_fetch(AtomicOp::Add, W::of(0), self.address, self.key);
            check_word(self.unchecked.end, station.complete(read)?.into(), size_of::<W>())?;
        }
        Ok(())
    }
}
