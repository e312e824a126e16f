//! `ucp_add`, `ucp_fadd`, `ucp_swap` and `ucp_cswap`. Operation number `n` takes the peer's word from
//! `n` to `n + 1`, whichever it is.

use std::ops::Range;

use anyhow::Result;
use ucp::{AtomicOp, Fits, RemoteKey, Word};

use super::outstanding::Outstanding;
use super::runner::Runner;
use super::variant::Variant;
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

pub fn measure<V: Variant, W: Operand>(runner: &Runner<'_, V>) -> Result<()>
where
    (): Fits<V::Mode>,
{
    runner.incoming.memory.write(0, &[0; size_of::<u64>()])?;
    let key = runner.exchange_keys(&runner.incoming.memory)?;
    runner.measure(|numbers, meter| {
        runner.scope(|scope| {
            let atomics = Atomics::<V, W> {
                runner,
                key: &key,
                address: key.address(),
                operation: runner.run.test.kind.operation,
                adds: Outstanding::new(runner, scope),
                fetches: Outstanding::new(runner, scope),
                unchecked: numbers.start..numbers.start,
            };
            traffic::round(runner.run, OneSided(atomics), numbers, meter)
        })
    })
}

struct Atomics<'scope, 'env, V: Variant, W> {
    runner: &'env Runner<'env, V>,
    key: &'scope RemoteKey,
    address: u64,
    operation: Operation,
    adds: Outstanding<'scope, 'env, V, (), ()>,
    fetches: Outstanding<'scope, 'env, V, W, ()>,
    /// If the test verifies: the operations that have started and are not yet checked.
    unchecked: Range<u64>,
}

impl<V: Variant, W: Operand> Atomics<'_, '_, V, W> {
    #[inline(always)]
    fn check_oldest(&mut self, found: W) -> Result<()> {
        if self.runner.verifies()
            && let Some(number) = self.unchecked.next()
        {
            check_word(number, found.into(), size_of::<W>())?;
        }
        Ok(())
    }
}

impl<V: Variant, W: Operand> Initiator for Atomics<'_, '_, V, W>
where
    (): Fits<V::Mode>,
{
    const IS_PLAIN: bool = V::IS_PLAIN;

    #[inline(always)]
    fn issue(&mut self, number: u64) -> Result<()> {
        let (endpoint, address, key) = (&self.runner.endpoint, self.address, self.key);
        if self.runner.verifies() {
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
        let (runner, endpoint) = (self.runner, &self.runner.endpoint);
        self.adds.drain()?;
        while let Some(found) = self.fetches.finish_oldest()? {
            self.check_oldest(found)?;
        }
        runner.complete(endpoint.flush())?;
        if runner.verifies() {
            let read = endpoint.atomic_fetch(AtomicOp::Add, W::of(0), self.address, self.key);
            check_word(self.unchecked.end, runner.complete(read)?.into(), size_of::<W>())?;
        }
        Ok(())
    }
}
