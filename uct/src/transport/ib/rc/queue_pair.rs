//! A queue pair or a DC initiator, with its limits.

use crate::transport::ib::verbs::Port;
use crate::transport::ib::verbs::queues::{Backend, Sends};

pub(super) struct QueuePair<B: Backend> {
    pub sends: B::Sends,
    /// How many work requests the send queue holds.
    pub depth: u32,
    pub max_inline: u32,
    pub number: u32,
    pub is_broken: bool,
}

impl<B: Backend> QueuePair<B> {
    pub fn new(sends: B::Sends, depth: u32) -> Box<Self> {
        let (max_inline, number) = (sends.qp().max_inline as u32, sends.qp().number);
        Box::new(Self { sends, depth, max_inline, number, is_broken: false })
    }
}

/// The number of work requests in a send queue on this port, which is a power of two.
pub(super) fn depth(port: &Port) -> u32 {
    1 << port.device.settings.send_queue.min(port.device.attributes.max_qp_wr as u32).max(2).ilog2()
}
