//! `tag_lat`, `tag_bw`, `tag_sync_lat` and `tag_sync_bw`.

use anyhow::Result;
use ucp::{ANY, EXACT, Received};

use super::flight::Flight;
use super::station::Station;
use super::style::Style;
use crate::driver::traffic::{self, Channel};

const TAG: u64 = 0x1337_a880;

pub fn measure<S: Style, const SYNCHRONOUS: bool>(station: &Station<'_, S>) -> Result<()> {
    station.measure(|numbers, meter| {
        station.scope(|scope| {
            let tags = Tags::<S, SYNCHRONOUS> {
                station,
                sends: Flight::new(station, scope),
                receives: Flight::new(station, scope),
                mask: if station.options.wildcard { ANY } else { EXACT },
                receives_singly: station.run.test.window == 1 || station.options.unexpected,
            };
            traffic::round(station.run, tags, numbers, meter)
        })
    })
}

struct Tags<'scope, 'env, S: Style, const SYNCHRONOUS: bool> {
    station: &'env Station<'env, S>,
    sends: Flight<'scope, 'env, S, (), S::Lent<'env>>,
    receives: Flight<'scope, 'env, S, Received, S::Lent<'env>>,
    mask: u64,
    receives_singly: bool,
}

impl<S: Style, const SYNCHRONOUS: bool> Channel for Tags<'_, '_, S, SYNCHRONOUS> {
    const IS_BARE: bool = S::IS_PLAIN;

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        self.sends.make_room()?;
        let (endpoint, buffer) = (&self.station.endpoint, self.station.source(number)?);
        self.sends.start(if SYNCHRONOUS {
            endpoint.send_sync(TAG, buffer)
        } else {
            endpoint.send(TAG, buffer)
        })
    }

    #[inline(always)]
    fn receive(&mut self, number: u64, end: u64) -> Result<()> {
        let (station, worker) = (self.station, &self.station.worker);
        if self.receives_singly {
            while !S::IS_PLAIN
                && station.options.unexpected
                && worker.probe(TAG, self.mask).is_none()
            {
                station.idle()?;
            }
            let received = station.complete(worker.recv(TAG, self.mask, station.sink(number)?))?;
            return station.check(number, received.len);
        }
        let mut next = number + self.receives.len() as u64;
        while next < end && !self.receives.is_full() {
            self.receives.push(worker.recv(TAG, self.mask, station.sink(next)?));
            next += 1;
        }
        let received = self.receives.finish_oldest()?;
        station.check(number, received.map_or(0, |received| received.len))
    }

    fn drain(&mut self) -> Result<()> {
        self.sends.drain()
    }

    fn acknowledge(&mut self) -> Result<()> {
        self.station.acknowledge()
    }
}
