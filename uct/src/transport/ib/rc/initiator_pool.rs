//! How the queues of a dynamic transport share a port's few DC initiators (DCIs).
//!
//! A queue keeps its initiator until all its work is complete, which keeps that work in order.
//! While other queues wait, it may post only a quota, and they are served first come, first served.
//! So an initiator holds the work of one peer at a time, and its failure affects no other peer.

use std::collections::VecDeque;
use std::time::Instant;

use super::queue_pair::QueuePair;
use crate::transport::ib::verbs::queues::Backend;

/// The initiators of a dynamic transport, which queues take turns with.
pub(super) struct InitiatorPool<B: Backend> {
    pub free: Vec<Box<QueuePair<B>>>,
    /// The names of the queues that hold an initiator, and of those that wait for one.
    pub holders: Vec<u32>,
    pub waiters: VecDeque<u32>,
    /// How many work requests a queue may post in one turn while others wait.
    pub quota: u64,
    /// Counts the worker's progress calls.
    pub round: u32,
    /// Since when queues have waited with nothing completing.
    pub still_since: Option<Instant>,
}
