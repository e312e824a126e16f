//! One side of a UCT test: its worker, its lane to the peer, and the operations pending on that.

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::{Context as _, Result};
use ucs::Status;
use uct::{Address, Context, Endpoint, Lane, Posted, Ticket, Worker, WorkerOptions};

use super::buffer::Buffer;
use super::inbox::Inbox;
use crate::driver::rounds::Loop;
use crate::driver::traffic::Numbering;
use crate::driver::{Measurement, Meter, Run};
use crate::exit;
use crate::spec::{Operation, UctLayout, UctOptions};

/// The lane and worker come first, so that they are dropped while the buffers still exist.
pub struct Runner<'a> {
    pub lane: Lane,
    worker: Worker,
    pub inbox: Inbox,
    /// The buffer that this side's operations name, laid out as `-D` says.
    pub local: Buffer,
    /// The buffer that the peer's operations access.
    pub target: Buffer,
    pub run: &'a Run<'a>,
    pub options: &'a UctOptions,
    pending: VecDeque<Ticket>,
}

impl<'a> Runner<'a> {
    pub fn connect(run: &'a Run<'a>, options: &'a UctOptions, context: &Context) -> Result<Self> {
        let is_message = run.test.kind.operation == Operation::ActiveMessage;
        let scattering = if is_message { UctLayout::ShortIov } else { UctLayout::Zcopy };
        let local = Buffer::allocate(context, run.test, options.layout == scattering)?;
        let target = Buffer::allocate(context, run.test, false)?;
        let mut inbox = Inbox::new(run.test, is_message && options.layout == UctLayout::Zcopy);

        let mut worker = context.worker(WorkerOptions::default())?;
        let peer = run.side.exchange(worker.address()?.as_bytes())?;
        worker.connect(&Address::from_bytes(&peer)?)?;
        let lane = loop {
            worker.progress(&mut inbox);
            inbox.status().context("cannot connect the two sides")?;
            match inbox.lane.take() {
                Some(lane) => break lane,
                None => std::thread::yield_now(),
            }
        };
        let pending = VecDeque::with_capacity(run.test.window);
        Ok(Self { lane, worker, inbox, local, target, run, options, pending })
    }

    /// Warms up and times `round`, which gets the numbers of its messages.
    pub fn measure(
        mut self,
        round: impl FnMut(&mut Self, Range<u64>, Meter<'_>) -> Result<Measurement>,
    ) -> Result<()> {
        let run = self.run;
        run.side.barrier(|| {
            self.worker.progress(&mut self.inbox);
            run.yield_if_oversubscribed();
        })?;
        let mut rounds = Rounds { runner: self, numbering: Numbering::default(), round };
        // The peer must receive the error before it sees the worker close.
        run.measure(0, &mut rounds).or_else(|error| exit::abort(run.side, &error))
    }

    /// Progresses the worker once, and fails if the handler has seen an error.
    #[inline(always)]
    pub fn idle(&mut self) -> Result<()> {
        if self.worker.progress(&mut self.inbox) == 0 {
            self.run.yield_if_oversubscribed();
        }
        self.inbox.status()
    }

    /// Repeats `attempt`, which gets the lane and the local buffer, until the lane has room for it.
    #[inline(always)]
    pub fn post(
        &mut self,
        mut attempt: impl FnMut(&mut Lane, &Buffer) -> Result<Posted, Status>,
    ) -> Result<Posted> {
        loop {
            match attempt(&mut self.lane, &self.local) {
                Ok(posted) => return Ok(posted),
                Err(Status::NoResource) => self.idle()?,
                Err(status) => {
                    return Err(ucs::Error::from(status))
                        .context("the transport refused an operation");
                }
            }
        }
    }

    /// Starts an operation that has a place in the window of `-O` while it is pending.
    #[inline(always)]
    pub fn start(
        &mut self,
        attempt: impl FnMut(&mut Lane, &Buffer) -> Result<Posted, Status>,
    ) -> Result<()> {
        if !self.pending.is_empty() {
            self.wait_for_all_but(self.run.test.window - 1)?;
        }
        if let Posted::Pending(ticket) = self.post(attempt)? {
            self.pending.push_back(ticket);
        }
        Ok(())
    }

    fn wait_for_all_but(&mut self, count: usize) -> Result<()> {
        while self.pending.len() > count {
            if self.lane.is_complete(self.pending[0]) {
                self.lane
                    .outcome(self.pending[0])
                    .map_err(ucs::Error::from)
                    .context("an access failed")?;
                self.pending.pop_front();
            } else {
                self.idle()?;
            }
        }
        Ok(())
    }

    /// Waits until no operation uses the local buffer.
    pub fn wait_for_all(&mut self) -> Result<()> {
        self.wait_for_all_but(0)
    }

    /// Waits until all operations have reached the peer.
    pub fn flush(&mut self) -> Result<()> {
        if let Posted::Pending(ticket) = self.lane.flush() {
            self.pending.push_back(ticket);
        }
        self.wait_for_all()
    }
}

struct Rounds<'a, F> {
    runner: Runner<'a>,
    numbering: Numbering,
    round: F,
}

impl<'a, F> Loop for Rounds<'a, F>
where
    F: FnMut(&mut Runner<'a>, Range<u64>, Meter<'_>) -> Result<Measurement>,
{
    fn progress(&mut self) {
        if self.runner.run.test.progress_target {
            self.runner.worker.progress(&mut self.runner.inbox);
        }
    }

    #[inline(never)]
    fn round(&mut self, iterations: u64, meter: Meter<'_>) -> Result<Measurement> {
        let numbers = self.numbering.take(self.runner.run, iterations);
        (self.round)(&mut self.runner, numbers, meter)
    }
}
