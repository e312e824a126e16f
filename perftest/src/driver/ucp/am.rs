//! `ucp_am_lat` and `ucp_am_bw`.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ucp::ActiveMessage;

use super::inbox::{HANDLER, Inbox};
use super::outstanding::Outstanding;
use super::runner::Runner;
use super::variant::Variant;
use crate::driver::pattern::Pattern;
use crate::driver::traffic::{self, Channel};

pub fn measure<V: Variant>(runner: &Runner<'_, V>) -> Result<()> {
    let copy_to = runner.options.copy_in_handler.then(|| runner.incoming.clone());
    let inbox = Arc::new(Inbox::new(runner.verifies(), copy_to));
    V::set_am_handler(&runner.worker, inbox.clone());
    runner.measure(|numbers, meter| {
        runner.scope(|scope| {
            let messages = Messages {
                runner,
                inbox: &inbox,
                header: vec![0; runner.run.test.header_size],
                sends: Outstanding::new(runner, scope),
                receives: Outstanding::new(runner, scope),
            };
            traffic::round(runner.run, messages, numbers, meter)
        })
    })
}

struct Messages<'scope, 'env, V: Variant> {
    runner: &'env Runner<'env, V>,
    inbox: &'scope Inbox<V::Mode>,
    header: Vec<u8>,
    sends: Outstanding<'scope, 'env, V, (), V::Borrowed<'env>>,
    receives: Outstanding<'scope, 'env, V, usize, V::Borrowed<'env>>,
}

fn header_pattern(number: u64) -> Pattern {
    Pattern(number).inverted()
}

impl<V: Variant> Messages<'_, '_, V> {
    /// Checks all of a message that can be seen before it is received.
    fn check_arrival(&self, number: u64, message: &ActiveMessage<V::Mode>) -> Result<()> {
        let (length, size) = (message.header().len(), self.header.len());
        ensure!(length == size, "message {number} arrived with {length} of {size} header bytes");
        header_pattern(number).check(0, message.header()).context("a header is wrong")?;
        Pattern(number).check(0, message.data().unwrap_or_default())
    }
}

impl<V: Variant> Channel for Messages<'_, '_, V> {
    const IS_PLAIN: bool = V::IS_PLAIN;

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        self.sends.make_room()?;
        if self.runner.verifies() {
            header_pattern(number).fill(0, &mut self.header);
        }
        let buffer = self.runner.source(number)?;
        self.sends.start(self.runner.endpoint.am_send(HANDLER, &self.header, buffer))
    }

    #[inline(always)]
    fn receive(&mut self, number: u64, _: u64) -> Result<()> {
        let (runner, inbox) = (self.runner, self.inbox);
        while !inbox.take_handled() {
            while !self.receives.is_full()
                && let Some(message) = inbox.take_kept()
            {
                let next = number + self.receives.len() as u64;
                if runner.verifies() {
                    self.check_arrival(next, &message)?;
                }
                self.receives.push(message.recv(runner.sink(next)?));
            }
            if let Some(length) = self.receives.finish_oldest()? {
                return runner.check(number, length);
            }
            inbox.status()?;
            runner.idle()?;
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        self.sends.drain()
    }

    fn acknowledge(&mut self) -> Result<()> {
        self.runner.acknowledge()
    }
}
