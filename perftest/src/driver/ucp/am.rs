//! `ucp_am_lat` and `ucp_am_bw`.
//!
//! The handler counts a message whose data came with it, and copies the data only with `-y`. It
//! keeps any other for the loop, which receives it into the buffer. With `--verify` it keeps all.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use ucp::{ActiveMessage, Mode};
use ucs::sync::lock;

use super::buffers::Buffers;
use super::flight::Flight;
use super::station::Station;
use super::style::Style;
use crate::driver::pattern::Pattern;
use crate::driver::traffic::{self, Channel};

pub const HANDLER: u16 = 5;

/// What the handler leaves for the loop. Both run on one thread, so the counts need no ordering.
pub struct Inbox<M: Mode> {
    /// Messages with which the handler has done all that there was to do.
    handled: AtomicU64,
    kept: Mutex<VecDeque<ActiveMessage<M>>>,
    /// The length of `kept`, which spares a waiting loop the lock.
    kept_count: AtomicU64,
    keeps_all: bool,
    copy_to: Option<Arc<Buffers>>,
    failure: OnceLock<anyhow::Error>,
}

/// Changes a count without the cost of a locked instruction.
#[inline(always)]
fn adjust(count: &AtomicU64, change: i64) {
    count.store(count.load(Relaxed).wrapping_add_signed(change), Relaxed);
}

impl<M: Mode> Inbox<M> {
    #[inline(always)]
    pub fn handle(&self, message: ActiveMessage<M>) {
        let Some(data) = message.data().filter(|_| !self.keeps_all) else {
            lock(&self.kept).push_back(message);
            return adjust(&self.kept_count, 1);
        };
        match self.copy_to.as_ref().map_or(Ok(()), |buffers| buffers.store(data)) {
            Ok(()) => adjust(&self.handled, 1),
            Err(error) => _ = self.failure.set(error),
        }
    }

    #[inline(always)]
    fn take_kept(&self) -> Option<ActiveMessage<M>> {
        if self.kept_count.load(Relaxed) == 0 {
            return None;
        }
        adjust(&self.kept_count, -1);
        lock(&self.kept).pop_front()
    }
}

pub fn measure<S: Style>(station: &Station<'_, S>) -> Result<()> {
    let inbox = Arc::new(Inbox {
        handled: 0.into(),
        kept: Mutex::default(),
        kept_count: 0.into(),
        keeps_all: station.verifies(),
        copy_to: station.options.copy_in_handler.then(|| station.incoming.clone()),
        failure: OnceLock::new(),
    });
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
        while inbox.handled.load(Relaxed) == 0 {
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
            if let Some(error) = inbox.failure.get() {
                bail!("cannot copy a message in its handler: {error:#}");
            }
            station.idle()?;
        }
        adjust(&inbox.handled, -1);
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        self.sends.drain()
    }

    fn acknowledge(&mut self) -> Result<()> {
        self.station.acknowledge()
    }
}
