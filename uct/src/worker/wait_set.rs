//! The wait set, on which a worker sleeps: its interfaces' descriptors, its mailbox and a timer.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use ucs::event::{EventSet, Interest};
use ucs::{Error, Result};

use crate::registry::Interfaces;

pub(super) struct WaitSet {
    pub events: EventSet,
    timer: TimerFd,
    timer_is_set: bool,
}

impl WaitSet {
    pub fn new(mail: BorrowedFd<'_>, interfaces: &Interfaces) -> Result<Self> {
        let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
        let timer = ucs::streams::avoid(|| TimerFd::new(ClockId::CLOCK_MONOTONIC, flags))
            .map_err(|cause| Error::os("create a timer", cause))?;
        let events = EventSet::new()?;
        for fd in interfaces.descriptors().chain([mail, timer.as_fd()]) {
            events.watch(fd, Interest::Read, 0)?;
        }
        Ok(Self { events, timer, timer_is_set: false })
    }

    /// Setting the timer also clears an expiry that was not read.
    pub fn set_timer(&mut self, after: Option<Duration>) -> Result<()> {
        const LONGEST: Duration = Duration::from_secs(1 << 30);
        let was_set = std::mem::replace(&mut self.timer_is_set, after.is_some());
        match after.map(|after| after.clamp(Duration::from_nanos(1), LONGEST)) {
            Some(after) => {
                self.timer.set(Expiration::OneShot(after.into()), TimerSetTimeFlags::empty())
            }
            None if was_set => self.timer.unset(),
            None => Ok(()),
        }
        .map_err(|cause| Error::os("set a timer", cause))
    }
}
