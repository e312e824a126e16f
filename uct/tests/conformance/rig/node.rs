//! One side of a test: a worker with its handler, and the ways to send and to wait.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ucs::Status;
use uct::{Context, Endpoint, HandshakeHooks, Lane, Pace, Posted, Region, Worker, WorkerOptions};

use super::{Inbox, Tally, Transport, header, pattern};

/// Only a test that has failed waits this long.
const PATIENCE: Duration = Duration::from_secs(30);

/// Waits until `step` gives `None`. Otherwise it tells whether it found work.
#[track_caller]
pub fn spin(mut step: impl FnMut() -> Option<bool>) {
    let (start, mut idle) = (Instant::now(), 0);
    while let Some(busy) = step() {
        idle = if busy { 0 } else { idle + 1 };
        // The other side may need this core.
        if idle > 50 {
            assert!(start.elapsed() < PATIENCE, "what was awaited did not happen");
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}

/// Grants the process's id, and knows how much is out.
#[derive(Default)]
pub struct Bank(pub AtomicU64);

impl HandshakeHooks for Bank {
    fn grant(&self) -> u64 {
        self.0.fetch_add(std::process::id().into(), Relaxed);
        std::process::id().into()
    }

    fn revoke(&self, amount: u64) {
        self.0.fetch_sub(amount, Relaxed);
    }
}

pub struct Node {
    pub transport: Transport,
    pub context: Context,
    pub worker: Worker,
    pub inbox: Inbox,
    pub sent: Tally,
    pub bank: Arc<Bank>,
    pub regions: Vec<Region>,
    /// It does not progress between calls, nor while it waits for one's result.
    pub frozen: bool,
}

impl Node {
    pub fn new(transport: Transport) -> Self {
        Self::on(transport, Context::new(&transport.config()).unwrap(), false)
    }

    pub fn on(transport: Transport, context: Context, wakeup: bool) -> Self {
        let (mut options, bank) = (WorkerOptions::default(), Arc::<Bank>::default());
        options.wakeup = wakeup;
        options.hooks = Some(bank.clone());
        let worker = context.worker(options).unwrap();
        let (inbox, sent, regions) = Default::default();
        Self { transport, context, worker, inbox, sent, bank, regions, frozen: false }
    }

    /// Starts again with a new worker.
    pub fn renew(&mut self, wakeup: bool) {
        *self = Self::on(self.transport, self.context.clone(), wakeup);
    }

    /// Starts again with a new context, which has these settings too.
    pub fn reopen(&mut self, settings: &[(&str, &str)]) {
        let mut config = self.transport.config();
        settings.iter().for_each(|(name, value)| config.set(name, value).unwrap());
        *self = Self::on(self.transport, Context::new(&config).unwrap(), false);
    }

    /// The lane of the newest connection.
    pub fn lane(&mut self) -> &mut Lane {
        &mut self.inbox.connections.last_mut().unwrap().lanes[0]
    }

    pub fn progress(&mut self) -> usize {
        self.worker.progress(&mut self.inbox)
    }

    #[track_caller]
    pub fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        spin(|| (!done(self)).then(|| self.progress() > 0));
    }

    /// Like `until`, but sleeps whenever it may, so that a lost wake-up ends the test.
    #[track_caller]
    pub fn sleep_until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        while !done(self) {
            if self.progress() == 0 && self.arm(None) {
                assert!(self.wakes_within(PATIENCE), "a wake-up was lost");
            }
        }
    }

    /// Whether the worker may sleep.
    pub fn arm(&mut self, limit: Option<Duration>) -> bool {
        let lanes = self.inbox.connections.last_mut().map_or(uct::Rest::Yes, |c| c.lanes[0].arm());
        let armed = self.worker.arm(lanes, limit);
        armed.inspect_err(|error| assert_eq!(error.status(), Status::Busy)).is_ok()
    }

    /// Progresses until the worker is armed and its descriptor is not readable.
    pub fn settle(&mut self) {
        self.until(|node| node.arm(None) && !node.wakes_within(Duration::ZERO));
    }

    pub fn wakes_within(&self, time: Duration) -> bool {
        let mut descriptor = [PollFd::new(self.worker.descriptor().unwrap(), PollFlags::POLLIN)];
        poll(&mut descriptor, PollTimeout::try_from(time).unwrap()).unwrap() == 1
    }

    #[track_caller]
    pub fn is_woken(&self) -> bool {
        self.wakes_within(PATIENCE)
    }

    /// Posts the next message in whatever way `post` does, given its id and bytes. `None` if refused.
    pub fn try_post(
        &mut self,
        len: usize,
        post: impl FnOnce(&mut Lane, u8, &'static [u8]) -> Result<Posted, Status>,
    ) -> Option<Posted> {
        let number = self.sent.count;
        match post(self.lane(), number as u8, pattern(number, len)) {
            Err(Status::NoResource) => None,
            outcome => {
                self.sent.add(len);
                Some(outcome.unwrap())
            }
        }
    }

    pub fn try_send(&mut self, len: usize, pace: Pace) -> Option<Posted> {
        self.try_post(len, |lane, id, bytes| lane.send(id, len, pace, |slot| slot.push(bytes)))
    }

    pub fn try_send_zero_copy(&mut self, len: usize) -> Option<Posted> {
        let header = header(self.sent.count);
        // SAFETY: the payload is static.
        self.try_post(len, |lane, id, bytes| unsafe { lane.send_zero_copy(id, header, bytes) })
    }

    /// Progresses until `attempt` is not refused.
    #[track_caller]
    pub fn insist(&mut self, mut attempt: impl FnMut(&mut Self) -> Option<Posted>) -> Posted {
        let mut posted = None;
        self.until(|node| {
            posted = attempt(node);
            posted.is_some()
        });
        posted.unwrap()
    }

    #[track_caller]
    pub fn send(&mut self, len: usize, pace: Pace) -> Posted {
        self.insist(|node| node.try_send(len, pace))
    }

    /// Sends, without progress, until the lane refuses. Returns the last that it took.
    pub fn fill(&mut self, len: usize, pace: Pace) -> Posted {
        std::iter::from_fn(|| self.try_send(len, pace)).last().unwrap()
    }

    pub fn is_complete(&mut self, posted: Posted) -> bool {
        match posted {
            Posted::Done => true,
            Posted::Pending(ticket) => self.lane().is_complete(ticket),
        }
    }

    #[track_caller]
    pub fn complete(&mut self, posted: Posted) {
        self.until(|node| node.is_complete(posted));
    }

    /// Starts an access, and waits for its outcome.
    #[track_caller]
    pub fn access(
        &mut self,
        mut post: impl FnMut(&mut Lane) -> Result<Posted, Status>,
    ) -> Result<(), Status> {
        let mut posted = Err(Status::NoResource);
        self.until(|node| {
            posted = post(node.lane());
            posted != Err(Status::NoResource)
        });
        let Posted::Pending(ticket) = posted? else { return Ok(()) };
        assert_eq!(self.lane().capabilities().rma, uct::Rma::Registered);
        self.complete(posted?);
        self.lane().outcome(ticket)
    }

    #[track_caller]
    pub fn flush(&mut self) {
        let posted = self.lane().flush();
        self.complete(posted);
    }

    /// Waits for the messages that the other side has counted, and for no others.
    #[track_caller]
    pub fn expect(&mut self, sent: Tally) {
        self.until(|node| node.inbox.received.count >= sent.count || !node.inbox.ended.is_empty());
        assert_eq!(self.inbox.received, sent, "ended: {:?}", self.inbox.ended);
    }

    /// Waits until a connection ends or fails.
    #[track_caller]
    pub fn ending(&mut self) -> ucs::Result<()> {
        self.until(|node| !node.inbox.ended.is_empty());
        self.inbox.ended.remove(0).1
    }

    pub fn disconnect(&mut self) {
        self.worker.disconnect(self.inbox.connections.last().unwrap().peer);
    }

    #[track_caller]
    pub fn await_connections(&mut self, count: u64) {
        self.until(|node| node.inbox.connections.len() as u64 >= count);
        assert_eq!(self.inbox.connections.len() as u64, count);
    }
}
