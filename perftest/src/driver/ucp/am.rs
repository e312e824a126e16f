//! `ucp_am_lat` and `ucp_am_bw`.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ucp::ActiveMessage;

use super::flight::Flight;
use super::inbox::{HANDLER, Inbox};
use super::station::Station;
use super::style::Style;
use crate::driver::pattern::Pattern;
use crate::driver::traffic::{self, Channel};

pub fn measure<S: Style>(station: &Station<'_, S>) -> Result<()> {
    let copy_to = station.options.copy_in_handler.then(|| station.incoming.clone());
    let inbox = Arc::new(Inbox::new(station.verifies(), copy_to));
    S::deliver_to(&station.worker, inbox.clone());
    station.measure(|numbers, meter| {
        station.scope(|scope| {
            let messages = Messages {
                station,
                inbox: &inbox,
                header: vec![0; station.run.test.header_size],
                sends: Flight::new(station, scope),
                receives: Flight::new(station, scope),
            };
            traffic::round(station.run, messages, numbers, meter)
        })
    })
}

struct Messages<'scope, 'env, S: Style> {
    station: &'env Station<'env, S>,
    inbox: &'scope Inbox<S::Mode>,
    header: Vec<u8>,
    sends: Flight<'scope, 'env, S, (), S::Lent<'env>>,
    receives: Flight<'scope, 'env, S, usize, S::Lent<'env>>,
}

fn header_pattern(number: u64) -> Pattern {
    Pattern(number).spoiled()
}

impl<S: Style> Messages<'_, '_, S> {
    /// Checks all of a message that can be seen before it is received.
    fn check_arrival(&self, number: u64, message: &ActiveMessage<S::Mode>) -> Result<()> {
        let (length, size) = (message.header().len(), self.header.len());
        ensure!(length == size, "message {number} arrived with {length} of {size} header bytes");
        header_pattern(number).check(0, message.header()).context("a header is wrong")?;
        Pattern(number).check(0, message.data().unwrap_or_default())
    }
}

impl<S: Style> Channel for Messages<'_, '_, S> {
    const IS_BARE: bool = S::IS_PLAIN;

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        self.sends.make_room()?;
        if self.station.verifies() {
            header_pattern(number).fill(0, &mut self.header);
        }
        let buffer = self.station.source(number)?;
        self.sends.start(self.station.endpoint.am_send(HANDLER, &self.header, buffer))
    }

    #[inline(always)]
    fn receive(&mut self, number: u64, _: u64) -> Result<()> {
        let (station, inbox) = (self.station, self.inbox);
        while !inbox.take_handled() {
            while !self.receives.is_full()
                && let Some(message) = inbox.take_kept()
            {
                let next = number + self.receives.len() as u64;
                if station.verifies() {
                    self.check_arrival(next, &message)?;
                }
                self.receives.push(message.recv(station.sink(next)?));
            }
            if let Some(length) = self.receives.finish_oldest()? {
                return station.check(number, length);
            }
            inbox.status()?;
            station.idle()?;
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        self.sends.drain()
    }

    fn acknowledge(&mut self) -> Result<()> {
        self.station.acknowledge()
    }
}
