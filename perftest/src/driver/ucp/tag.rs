//! `tag_lat`, `tag_bw`, `tag_sync_lat` and `tag_sync_bw`.

use std::ops::Range;

use anyhow::Result;
use ucp::{ANY, EXACT, Received};

use super::outstanding::Outstanding;
use super::runner::Runner;
use super::variant::Variant;
use crate::driver::traffic::{self, Channel};

const TAG: u64 = 0x1337_a880;

pub fn measure<V: Variant, const SYNCHRONOUS: bool>(runner: &Runner<'_, V>) -> Result<()> {
    runner.measure(|numbers, meter| {
        runner.scope(|scope| {
            let tags = Tags::<V, SYNCHRONOUS> {
                runner,
                sends: Outstanding::new(runner, scope),
                receives: Outstanding::new(runner, scope),
                mask: if runner.options.wildcard { ANY } else { EXACT },
                receives_singly: runner.run.test.window == 1 || runner.options.unexpected,
            };
            traffic::round(runner.run, tags, numbers, meter)
        })
    })
}

struct Tags<'scope, 'env, V: Variant, const SYNCHRONOUS: bool> {
    runner: &'env Runner<'env, V>,
    sends: Outstanding<'scope, 'env, V, (), V::Borrowed<'env>>,
    receives: Outstanding<'scope, 'env, V, Received, V::Borrowed<'env>>,
    mask: u64,
    receives_singly: bool,
}

impl<'env, V: Variant, const SYNCHRONOUS: bool> Channel for Tags<'_, 'env, V, SYNCHRONOUS>
where
    V::Borrowed<'env>: 'env,
{
    const IS_PLAIN: bool = V::IS_PLAIN;

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        self.sends.make_room()?;
        let (endpoint, buffer) = (&self.runner.endpoint, self.runner.source(number)?);
        self.sends.start(if SYNCHRONOUS {
            endpoint.send_sync(TAG, buffer)
        } else {
            endpoint.send(TAG, buffer)
        })
    }

    #[inline(always)]
    fn receive(&mut self, number: u64, end: u64) -> Result<()> {
        let (runner, worker) = (self.runner, &self.runner.worker);
        if self.receives_singly {
            while !V::IS_PLAIN
                && runner.options.unexpected
                && worker.probe(TAG, self.mask).is_none()
            {
                runner.idle()?;
            }
            let received = runner.complete(worker.recv(TAG, self.mask, runner.sink(number)?))?;
            return runner.check(number, received.len);
        }
        let mut next = number + self.receives.len() as u64;
        while next < end && !self.receives.is_full() {
            self.receives.push(worker.recv(TAG, self.mask, runner.sink(next)?));
            next += 1;
        }
        let received = self.receives.finish_oldest()?;
        runner.check(number, received.map_or(0, |received| received.len))
    }

    /// The same window as `receive` keeps, with each new receive put in the place of the oldest.
    #[inline(always)]
    fn receive_all(&mut self, mut numbers: Range<u64>) -> Result<()> {
        let (runner, scope, mask, end) =
            (self.runner, self.receives.scope(), self.mask, numbers.end);
        if self.receives_singly || !V::IS_PLAIN {
            return numbers.try_for_each(|number| self.receive(number, end));
        }
        let buffer = |number| -> Result<V::Borrowed<'env>> { runner.sink(number) };
        let first = numbers.by_ref().take(runner.run.test.window);
        let post =
            |number| Ok(Some(runner.worker.recv(TAG, mask, buffer(number)?).start_in(scope)));
        let mut window = first.map(post).collect::<Result<Vec<_>>>()?;
        while !numbers.is_empty() {
            for (place, number) in window.iter_mut().zip(numbers.by_ref()) {
                if let Some(oldest) = place.take() {
                    runner.finish(oldest)?;
                }
                let next = runner.worker.recv(TAG, mask, buffer(number)?).start_in(scope);
                // The place is empty, so nothing needs dropping.
                std::mem::forget(place.replace(next));
            }
        }
        window.into_iter().flatten().try_for_each(|receive| runner.finish(receive).map(drop))
    }

    fn drain(&mut self) -> Result<()> {
        self.sends.drain()
    }

    fn acknowledge(&mut self) -> Result<()> {
        self.runner.acknowledge()
    }
}
