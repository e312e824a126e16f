//! The options of workers and of operations.

use crate::core::Delivery;

/// How to make a worker.
#[derive(Clone, Debug, Default)]
pub struct WorkerOptions {
    pub(super) wakeup: bool,
}

impl WorkerOptions {
    /// Whether the worker can sleep, which by default it cannot. If so, it has a descriptor, and
    /// waiting for an operation uses no CPU after a short spin. Its shared-memory peers then pay a
    /// fence for each message to it.
    #[must_use]
    pub fn wakeup(mut self, wakeup: bool) -> Self {
        self.wakeup = wakeup;
        self
    }
}

/// How to send an active message.
#[derive(Clone, Copy, Debug, Default)]
pub struct AmOptions {
    pub(super) reply: bool,
    pub(super) delivery: Delivery,
}

impl AmOptions {
    /// Whether the handler gets an [endpoint to reply on](crate::ActiveMessage::reply_endpoint). By
    /// default it does not.
    #[must_use]
    pub fn reply(mut self, reply: bool) -> Self {
        self.reply = reply;
        self
    }

    /// Whether the data waits for the handler to ask for it. By default its size decides.
    #[must_use]
    pub fn delivery(mut self, delivery: Delivery) -> Self {
        self.delivery = delivery;
        self
    }
}

/// The mask with which every tag matches.
pub const ANY: u64 = 0;
