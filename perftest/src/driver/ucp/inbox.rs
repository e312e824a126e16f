//! The active-message handler of the UCP tests.
//!
//! The handler counts a message whose data came with it, and copies the data only with `-y`. It
//! keeps any other for the loop, which receives it into the buffer. With `--verify` it keeps all.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Result, bail};
use ucp::{ActiveMessage, Mode};
use ucs::sync::lock;

use super::buffers::Buffers;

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
    pub fn new(keeps_all: bool, copy_to: Option<Arc<Buffers>>) -> Self {
        let (handled, kept, kept_count, failure) = Default::default();
        Self { handled, kept, kept_count, keeps_all, copy_to, failure }
    }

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

    /// Fails if the handler could not copy a message.
    #[inline(always)]
    pub fn status(&self) -> Result<()> {
        match self.failure.get() {
            Some(error) => bail!("cannot copy a message in its handler: {error:#}"),
            None => Ok(()),
        }
    }

    /// Takes a message that the handler has finished with, and says whether there was one.
    #[inline(always)]
    pub fn take_handled(&self) -> bool {
        if self.handled.load(Relaxed) == 0 {
            return false;
        }
        adjust(&self.handled, -1);
        true
    }

    #[inline(always)]
    pub fn take_kept(&self) -> Option<ActiveMessage<M>> {
        if self.kept_count.load(Relaxed) == 0 {
            return None;
        }
        adjust(&self.kept_count, -1);
        lock(&self.kept).pop_front()
    }
}
