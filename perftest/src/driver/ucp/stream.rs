//! `stream_lat` and `stream_bw`. A message is the next `-s` bytes of the stream.

use anyhow::Result;

use super::outstanding::Outstanding;
use super::runner::Runner;
use super::variant::Variant;
use crate::driver::pattern::Pattern;
use crate::driver::traffic::{self, Channel};
use crate::spec::StreamReceive;

pub fn measure<V: Variant>(runner: &Runner<'_, V>) -> Result<()> {
    runner.measure(|numbers, meter| {
        runner.scope(|scope| {
            let stream = Stream {
                runner,
                sends: Outstanding::new(runner, scope),
                mode: runner.options.stream_receive,
                size: runner.run.test.size(),
                taken: 0,
            };
            traffic::round(runner.run, stream, numbers, meter)
        })
    })
}

struct Stream<'scope, 'env, V: Variant> {
    runner: &'env Runner<'env, V>,
    sends: Outstanding<'scope, 'env, V, (), V::Borrowed<'env>>,
    mode: StreamReceive,
    size: usize,
    /// With `-r recv_data`: the bytes that were taken from the start of the next message on.
    taken: usize,
}

impl<V: Variant> Stream<'_, '_, V> {
    /// Checks the next bytes of the stream, which may reach from message `number` into later ones.
    fn check(&self, number: u64, mut bytes: &[u8]) -> Result<()> {
        let (mut pattern, mut offset) = (Pattern(number), self.taken);
        while !bytes.is_empty() {
            let (part, rest) = bytes.split_at(bytes.len().min(self.size - offset));
            pattern.check(offset, part)?;
            (pattern, offset, bytes) = (Pattern(pattern.0 + 1), 0, rest);
        }
        Ok(())
    }
}

impl<V: Variant> Channel for Stream<'_, '_, V> {
    const IS_PLAIN: bool = V::IS_PLAIN;

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        self.sends.make_room()?;
        self.sends.start(self.runner.endpoint.stream_send(self.runner.source(number)?))
    }

    #[inline(always)]
    fn receive(&mut self, number: u64, _: u64) -> Result<()> {
        let (runner, endpoint) = (self.runner, &self.runner.endpoint);
        if self.mode == StreamReceive::Recv {
            let length = runner.complete(endpoint.stream_recv_all(runner.sink(number)?))?;
            return runner.check(number, length);
        }
        while self.taken < self.size {
            let Some(bytes) = endpoint.take_stream_data()? else {
                runner.idle()?;
                continue;
            };
            if runner.verifies() {
                self.check(number, &bytes)?;
            }
            self.taken += bytes.len();
        }
        self.taken -= self.size;
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        self.sends.drain()
    }

    fn acknowledge(&mut self) -> Result<()> {
        self.runner.acknowledge()
    }
}
