//! A completion queue that can wake its worker.

use std::os::fd::AsFd;
use std::sync::Arc;

use ucs::Result;
use ucs::event::{EventSet, Interest};

use crate::transport::ib::verbs::queues::Backend;
use crate::transport::ib::verbs::{Channel, Cq, Port, with_room};

/// A completion queue, with its channel in a worker that may sleep.
pub(super) struct WatchedCq {
    pub cq: Arc<Cq>,
    pub entries: u32,
    pub channel: Option<Arc<Channel>>,
}

impl WatchedCq {
    /// `events` is the wait set of a worker that may sleep.
    pub fn new<B: Backend>(port: &Port, entries: u32, events: Option<&EventSet>) -> Result<Self> {
        let (pd, entries) = (&port.device.pd, entries.min(port.device.attributes.max_cqe as u32));
        let channel = events.map(|_| Channel::new(pd).map(Arc::new)).transpose()?;
        let cq =
            Arc::new(with_room(|| B::completion_queue(&port.device, entries, channel.as_ref()))?);
        if let (Some(events), Some(channel)) = (events, &channel) {
            events.watch(channel.as_fd(), Interest::Read, 0)?;
        }
        Ok(Self { cq, entries, channel })
    }
}
