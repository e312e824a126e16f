//! `tag_lat`, `tag_bw`, `tag_sync_lat` and `tag_sync_bw`.

use std::ops::Range;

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

impl<'env, S: Style, const SYNCHRONOUS: bool> Channel for Tags<'_, 'env, S, SYNCHRONOUS>
where
    S::Lent<'env>: 'env,
{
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

    /// The same window as `receive` keeps, with each new receive put in the place of the oldest.
    #[inline(always)]
    fn receive_all(&mut self, mut numbers: Range<u64>) -> Result<()> {
        let (station, scope, mask, end) =
            (self.station, self.receives.scope(), self.mask, numbers.end);
        if self.receives_singly || !S::IS_PLAIN {
            return numbers.try_for_each(|number| self.receive(number, end));
        }
        let buffer = |number| -> Result<S::Lent<'env>> { station.sink(number) };
        let first = numbers.by_ref().take(station.run.test.window);
        let post =
            |number| Ok(Some(station.worker.recv(TAG, mask, buffer(number)?).start_in(scope)));
        let mut window = first.map(post).collect::<Result<Vec<_>>>()?;
        while !numbers.is_empty() {
            for (place, number) in window.iter_mut().zip(numbers.by_ref()) {
                if let Some(oldest) = place.take() {
                    station.finish(oldest)?;
                }
                let next = station.worker.recv(TAG, mask, buffer(number)?).start_in(scope);
                // The place is empty, so nothing needs dropping.
                std::mem::forget(place.replace(next));
            }
        }
        window.into_iter().flatten().try_for_each(|receive| station.finish(receive).map(drop))
    }

    fn drain(&mut self) -> Result<()> {
        self.sends.drain()
    }

    fn acknowledge(&mut self) -> Result<()> {
        self.station.acknowledge()
    }
}
