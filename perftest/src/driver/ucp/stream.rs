//! `stream_lat` and `stream_bw`. A message is the next `-s` bytes of the stream.

use anyhow::Result;

use super::flight::Flight;
use super::station::Station;
use super::style::Style;
use crate::driver::pattern::Pattern;
use crate::driver::traffic::{self, Channel};
use crate::spec::StreamReceive;

pub fn measure<S: Style>(station: &Station<'_, S>) -> Result<()> {
    station.measure(|numbers, meter| {
        station.scope(|scope| {
            let stream = Stream {
                station,
                sends: Flight::new(station, scope),
                mode: station.options.stream_receive,
                size: station.run.test.size(),
                taken: 0,
            };
            traffic::round(station.run, stream, numbers, meter)
        })
    })
}

struct Stream<'scope, 'env, S: Style> {
    station: &'env Station<'env, S>,
    sends: Flight<'scope, 'env, S, (), S::Lent<'env>>,
    mode: StreamReceive,
    size: usize,
    /// With `-r recv_data`: the bytes that were taken from the start of the next message on.
    taken: usize,
}

impl<S: Style> Stream<'_, '_, S> {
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

impl<S: Style> Channel for Stream<'_, '_, S> {
    const IS_BARE: bool = S::IS_PLAIN;

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        self.sends.make_room()?;
        self.sends.start(self.station.endpoint.stream_send(self.station.source(number)?))
    }

    #[inline(always)]
    fn receive(&mut self, number: u64, _: u64) -> Result<()> {
        let (station, endpoint) = (self.station, &self.station.endpoint);
        if self.mode == StreamReceive::Recv {
            let length = station.complete(endpoint.stream_recv_all(station.sink(number)?))?;
            return station.check(number, length);
        }
        while self.taken < self.size {
            let Some(bytes) = endpoint.take_stream_data()? else {
                station.idle()?;
                continue;
            };
            if station.verifies() {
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
        self.station.acknowledge()
    }
}
