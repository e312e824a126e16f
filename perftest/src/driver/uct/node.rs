//! One side of a UCT test: its worker, its lane to the peer, and the operations pending on that.

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::{Context as _, Result};
use ucs::Status;
use uct::{Address, Context, Endpoint, Lane, Posted, Ticket, Worker, WorkerOptions};

use super::inbox::Inbox;
use super::space::Space;
use crate::driver::rounds::Loop;
use crate::driver::traffic::Numbering;
use crate::driver::{Measurement, Meter, Run};
use crate::exit;
use crate::spec::{Operation, UctLayout, UctOptions};

/// The lane and worker come first, so that they are dropped while the buffers still exist.
pub struct Node<'a> {
    pub lane: Lane,
    worker: Worker,
    pub inbox: Inbox,
    /// The buffer that this side's operations name, laid out as `-D` says.
    pub local: Space,
    /// The buffer that the peer's operations access.
    pub exposed: Space,
    pub run: &'a Run<'a>,
    pub options: &'a UctOptions,
    pending: VecDeque<Ticket>,
}

impl<'a> Node<'a> {
    pub fn connect(run: &'a Run<'a>, options: &'a UctOptions, context: &Context) -> Result<Self> {
        let is_message = run.test.kind.operation == Operation::ActiveMessage;
        let scattering = if is_message { UctLayout::ShortIov } else { UctLayout::Zcopy };
        let local = Space::allocate(context, run.test, options.layout == scattering)?;
        let exposed = Space::allocate(context, run.test, false)?;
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
        Ok(Self { lane, worker, inbox, local, exposed, run, options, pending })
    }

    /// Warms up and times `round`, which gets the numbers of its messages.
    pub fn measure(
        mut self,
        round: impl FnMut(&mut Self, Range<u64>, Meter<'_>) -> Result<Measurement>,
    ) -> Result<()> {
        let run = self.run;
        run.side.barrier(|| {
            self.worker.progress(&mut self.inbox);
            run.relax();
        })?;
        let mut rounds = Rounds { node: self, numbering: Numbering::default(), round };
        // The peer must hear of an error before it sees the worker go.
        run.measure(0, &mut rounds).or_else(|error| exit::abort(run.side, &error))
    }

    /// One turn of a wait.
    #[inline(always)]
    pub fn idle(&mut self) -> Result<()> {
        if self.worker.progress(&mut self.inbox) == 0 {
            self.run.relax();
        }
        self.inbox.status()
    }

    /// Repeats `attempt`, which gets the lane and the local buffer, until the lane has room for it.
    #[inline(always)]
    pub fn insist(
        &mut self,
        mut attempt: impl FnMut(&mut Lane, &Space) -> Result<Posted, Status>,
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
        attempt: impl FnMut(&mut Lane, &Space) -> Result<Posted, Status>,
    ) -> Result<()> {
        if !self.pending.is_empty() {
            self.wait_for_all_but(self.run.test.window - 1)?;
        }
        if let Posted::Pending(ticket) = self.insist(attempt)? {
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
    pub fn settle(&mut self) -> Result<()> {
        self.wait_for_all_but(0)
    }

    /// Waits until all operations have reached the peer.
    pub fn flush(&mut self) -> Result<()> {
        if let Posted::Pending(ticket) = self.lane.flush() {
            self.pending.push_back(ticket);
        }
        self.settle()
    }
}

struct Rounds<'a, F> {
    node: Node<'a>,
    numbering: Numbering,
    round: F,
}

impl<'a, F> Loop for Rounds<'a, F>
where
    F: FnMut(&mut Node<'a>, Range<u64>, Meter<'_>) -> Result<Measurement>,
{
    fn progress(&mut self) {
        if self.node.run.test.progress_target {
            self.node.worker.progress(&mut self.node.inbox);
        }
    }

    #[inline(never)]
    fn round(&mut self, iterations: u64, meter: Meter<'_>) -> Result<Measurement> {
        let numbers = self.numbering.take(self.node.run, iterations);
        (self.round)(&mut self.node, numbers, meter)
    }
}
