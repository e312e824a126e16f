//! What is under way with a peer. A peer has this only while it needs it, and for a second or two
//! after that, so that an idle one stays small. State that must last longer belongs in `Peer`.

use std::collections::{HashSet, VecDeque};

use ucs::Error;
use uct::{Endpoint, Lane, PeerRegions, Ticket};

use crate::core::{
    Active, ControlMessage, CpuGets, EndpointKey, Fault, Filter, Helps, Offloads, Op, Queue,
    RegionRange, RequestIds, Stage, Stored, extract,
};

/// Requests that wait for the lane, in three queues whose tickets each complete in order.
#[derive(Default)]
pub(crate) struct Tickets {
    copied: VecDeque<(Ticket, Active)>,
    zero_copy: VecDeque<(Ticket, Active)>,
    flushes: VecDeque<(Ticket, Active)>,
}

impl Tickets {
    fn queues(&mut self) -> [&mut VecDeque<(Ticket, Active)>; 3] {
        [&mut self.copied, &mut self.zero_copy, &mut self.flushes]
    }

    fn is_empty(&self) -> bool {
        self.copied.is_empty() && self.zero_copy.is_empty() && self.flushes.is_empty()
    }

    /// Keeps a request until the ticket of its last message is complete.
    pub fn push(&mut self, ticket: Ticket, mut request: Active) {
        let remote = request.remote();
        let queue = match (remote.stage, &remote.op) {
            (Stage::Sending { zero_copy: true, .. } | Stage::ZeroCopy, _) => &mut self.zero_copy,
            (_, Op::Flush(_)) => &mut self.flushes,
            _ => &mut self.copied,
        };
        if remote.stage != Stage::Announced {
            remote.stage = Stage::Waiting;
        }
        queue.push_back((ticket, request));
    }

    #[inline]
    pub(super) fn pop_complete(&mut self, lane: &mut Lane) -> Option<Active> {
        let mut queues = self.queues().into_iter();
        Some(
            queues.find_map(|queue| queue.pop_front_if(|(ticket, _)| lane.is_complete(*ticket)))?.1,
        )
    }

    pub fn requests(&mut self) -> impl Iterator<Item = &mut Active> {
        self.queues().into_iter().flatten().map(|(_, request)| request)
    }

    pub fn extract(&mut self, selected: Filter) -> impl Iterator<Item = Active> {
        let take = |queue| extract(queue, |(_, request): &(_, _)| selected(request));
        self.queues().map(take).into_iter().flatten().map(|(_, request)| request)
    }
}

/// Where the fragments of an eager message go.
pub(crate) enum Assembly {
    /// Into a receive, which awaits `missing` more bytes from the endpoint on `channel`.
    Receive { request: Active, missing: usize, channel: u64 },
    /// Into an unexpected tagged message.
    Tagged(Stored),
    /// Into an active message.
    Am(Stored),
    /// Into a region, or nowhere if the put has failed.
    Put { range: Option<RegionRange>, missing: usize, channel: u64 },
    /// Nowhere, because the receive has ended with its endpoint. This many bytes are still to come.
    Discard(usize),
}

/// What is known of a peer on this host whose answers accesses wait for.
#[derive(Default)]
pub(crate) struct Watch {
    /// A count that changes whenever the peer answers a request, or a get is done without it.
    pub answers: u16,
    /// A timer is running that looks whether the peer answers.
    pub has_timer: bool,
    /// The peer was stopped when that was last looked at.
    pub was_stopped: bool,
    /// An access may be queued behind other sends.
    pub has_queued_access: bool,
    /// How many more gets go through CMA before the peer is asked again.
    pub direct_gets: u8,
    /// A timer is running that looks whether the peer cannot connect, because it is stopped.
    pub has_connect_timer: bool,
    /// The regions of such a peer, until it connects.
    pub unconnected: Option<Box<PeerRegions>>,
}

#[derive(Default)]
pub(crate) struct Work {
    pub watch: Watch,
    pub(super) control_queue: VecDeque<ControlMessage>,
    /// The ticket of the last control message that the lane did not pass on at once.
    pub(super) last_control: Option<Ticket>,
    /// Receives that have their data, and wait for their acknowledgments to leave.
    pub answered: Queue<Active>,
    pub transfers: Queue<Active>,
    pub awaiting: RequestIds,
    pub tickets: Tickets,
    /// Closes that wait for their endpoints' requests.
    pub closers: Vec<Active>,
    pub assembly: Option<Assembly>,
    pub cpu_gets: CpuGets,
    pub helps: Helps,
    pub offloads: Offloads,
    /// The channel and endpoint of the stream that last received a message.
    pub last_stream: Option<(u64, EndpointKey)>,
    /// The peer's channels that were told of a refused access since its last flush.
    pub refused: HashSet<u64>,
    /// The channels that the peer has aborted, kept while the worker holds any RTS from it.
    pub aborted: HashSet<u64>,
    /// Why the connection must end, until the engine gets to it.
    pub(super) pending_error: Option<Error>,
    /// The peer's fault that caused `pending_error`, if any.
    pub(super) fault: Option<Fault>,
    /// The work was [needed](LazyWork::make) since the last trim.
    was_needed: bool,
}

impl Work {
    /// Whether this side's CPU has a part in a get, of either side.
    #[inline]
    pub fn has_copies(&self) -> bool {
        !self.cpu_gets.is_empty() || !self.helps.is_empty()
    }

    /// Whether it has one that goes on even if the peer reads nothing from its ring.
    pub fn is_copying(&self) -> bool {
        !self.cpu_gets.is_empty() || self.helps.has_writes()
    }

    /// Whether any of the work can advance without a message from the peer.
    #[inline]
    pub fn is_running(&self) -> bool {
        !self.control_queue.is_empty()
            || !self.transfers.is_empty()
            || !self.tickets.is_empty()
            || !self.answered.is_empty()
            || self.has_copies()
            || !self.offloads.is_idle()
    }

    /// The number of the selected sends and closes.
    pub fn count_if(&self, selected: Filter) -> usize {
        let Tickets { copied, zero_copy, flushes } = &self.tickets;
        let ticketed = [copied, zero_copy, flushes].into_iter().flatten().map(|entry| &entry.1);
        let others = self.awaiting.requests().chain(&self.closers).chain(ticketed);
        self.transfers.count_if(selected) + others.filter(|request| selected(request)).count()
    }

    pub fn take_closes(&mut self, endpoint: EndpointKey) -> impl Iterator<Item = Active> {
        self.closers.extract_if(.., move |close| close.belongs_to(endpoint))
    }

    pub fn awaits_peer(&self) -> bool {
        self.awaiting.count() > 0 || self.assembly.is_some()
    }

    /// Whether ending the connection would fail a request that is not an answer to the peer.
    pub fn has_own_requests(&self) -> bool {
        self.awaiting.count() > 0
            || matches!(self.assembly, Some(Assembly::Receive { .. }))
            || !(self.tickets.copied.is_empty() && self.tickets.flushes.is_empty())
            || !(self.answered.is_empty() && !self.has_copies() && self.offloads.is_idle())
    }

    fn is_empty(&self) -> bool {
        !self.is_running()
            && !self.awaits_peer()
            && self.last_control.is_none()
            && self.watch.unconnected.is_none()
            && self.closers.is_empty()
            && self.aborted.is_empty()
            && self.offloads.is_empty()
            && self.pending_error.is_none()
    }
}

/// A peer's work, if it has any.
#[derive(Default)]
pub(crate) struct LazyWork(Option<Box<Work>>);

impl LazyWork {
    #[inline(always)]
    pub fn get(&self) -> Option<&Work> {
        self.0.as_deref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self) -> Option<&mut Work> {
        self.0.as_deref_mut()
    }

    #[inline(always)]
    pub fn has(&self, op: impl FnOnce(&Work) -> bool) -> bool {
        self.get().is_some_and(op)
    }

    /// Returns the work to add to, and allocates it if there is none.
    #[inline(always)]
    pub fn make(&mut self) -> &mut Work {
        #[cold]
        #[inline(never)]
        fn new() -> Box<Work> {
            Box::default()
        }
        let work = self.0.get_or_insert_with(new);
        work.was_needed = true;
        work
    }

    /// Frees the memory that is left unused after a busy period.
    pub fn trim(&mut self) {
        const KEPT: usize = 256;
        self.0.take_if(|work| !std::mem::take(&mut work.was_needed) && work.is_empty());
        let Some(work) = self.get_mut() else { return };
        work.cpu_gets.shrink();
        work.control_queue.shrink_to(KEPT);
        for queue in work.tickets.queues() {
            queue.shrink_to(KEPT.max(2 * queue.len()));
        }
    }
}
