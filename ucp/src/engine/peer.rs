//! A peer: the connection to one other worker, and everything that waits on it. All the endpoints
//! to that worker share it.
//!
//! Three queues feed the lane. Control messages go first, then the data that the peer has asked
//! for, then new sends in the order of their posting. So a send that waits for credit holds up no
//! answer.

use std::rc::Rc;
use std::sync::Arc;

use slotmap::Key;
use uct::{Address, Endpoint, Lane, Pace, PeerId, Posted, Rest};

use super::{EndpointKey, PeerKey, RequestId, State, Work, Workload};
use crate::protocol::{
    Allowance, ControlMessage, Credit, MessageId, Protocol, Step, Table, Window,
};
use crate::request::{Active, FlushKind, Queue, Stage, Task, What};
use crate::rma::Accesses;
use crate::statistics::Counters;
use crate::wireup::{Dial, Release};

/// The messages that one call sends for one queue, so that a long transfer does not hold up the
/// rest.
const MESSAGES_PER_TURN: usize = 256;

/// The lanes that are in use.
pub(crate) struct Lanes {
    pub messages: Lane,
    /// A second lane that reaches any memory, if the first does not.
    pub bulk: Option<Box<Lane>>,
    pub table: Rc<Table>,
    /// A copy of `table.counters`, which saves a load.
    pub counters: Arc<Counters>,
}

impl Lanes {
    /// The lane for put and get on any memory.
    pub fn bulk(&mut self) -> &mut Lane {
        self.bulk.as_deref_mut().unwrap_or(&mut self.messages)
    }
}

/// A process may have a hundred thousand peers, so what only a busy one needs is in [`Work`].
#[derive(Default)]
pub(crate) struct Peer {
    /// Messages shorter than this may go straight to the lane. Zero while anything must go first.
    pub single_limit: u32,
    pub credit: Credit,
    pub allowance: Allowance,
    pub window: Window,
    pub lanes: Option<Lanes>,
    pub key: PeerKey,
    /// The peer's id among the connections, and its address. The id is the address's, except at the
    /// far end of a loopback connection. `None` until a listener has answered.
    pub identity: Option<(PeerId, Address)>,
    pub dial: Dial,
    pub sends: Queue<Active>,
    pub work: Workload,
    pub accesses: Accesses,
    /// Accesses were posted since the last fence.
    pub unfenced: bool,
    /// The number of this worker's fences that are not complete.
    pub fences: u32,
    /// A fence awaits the peer's answer, and an RDMA access would overtake it.
    pub is_fence_out: bool,
    pub release: Release,
    /// The last serial number given to a request or a pull, which tells it from earlier ones.
    pub serial: u32,
    /// How many times this worker has revoked the buffer addresses that it sent to the peer.
    pub revocations: u32,
    /// How many of the peer's rendezvous requests and accesses the worker holds.
    pub held: u32,
    /// How many endpoints the worker has made implicitly for this peer, wrapping around.
    pub channels: u16,
    /// This worker has used an endpoint to the peer that was made from its address, and not by a
    /// listener.
    pub is_addressed: bool,
    /// An error is pending: the next progress ends the connection with it.
    pub has_pending_error: bool,
    /// A close has detached a freed send, whose data the peer may not have taken yet.
    pub owes_data: bool,
    /// The worker has held a synchronous message of the peer's that came with its data.
    pub has_held_synchronous: bool,
    pub wants_top_up: bool,
    pub is_scheduled: bool,
    pub is_unflushed: bool,
}

impl Peer {
    #[inline(always)]
    pub fn id(&self) -> Option<PeerId> {
        self.identity.as_ref().map(|identity| identity.0)
    }

    pub fn address(&self) -> Option<&Address> {
        self.identity.as_ref().map(|identity| &identity.1)
    }

    #[inline]
    pub fn next_serial(&mut self) -> u32 {
        self.serial = self.serial.wrapping_add(1);
        self.serial
    }

    /// Whether control messages wait for room in the lane.
    #[inline(always)]
    pub fn has_pending_control(&self) -> bool {
        self.work.has(|work| !work.control_queue.is_empty())
    }

    #[inline]
    pub fn fragment(&self) -> usize {
        self.lanes.as_ref().map_or(0, |lanes| lanes.table.fragment)
    }

    /// Counts a message whose data this worker moves.
    #[inline(always)]
    pub fn count(&self, protocol: Protocol, len: usize) {
        if let Some(lanes) = &self.lanes {
            lanes.counters.count(protocol, len);
        }
    }

    /// Whether a new send may go to the lane without overtaking anything.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.sends.is_empty() && !self.has_pending_control() && self.may_send()
    }

    #[inline]
    fn may_send(&self) -> bool {
        self.lanes.is_some() && !self.release.holds_sends() && !self.has_pending_error
    }

    #[inline]
    pub fn refresh(&mut self) {
        self.single_limit = self
            .lanes
            .as_ref()
            .filter(|_| self.is_clear())
            .map_or(0, |lanes| lanes.table.single_limit() as u32);
    }

    /// Whether each progress must look at this peer.
    pub fn has_work(&self) -> bool {
        self.lanes.is_some() && (!self.sends.is_empty() || self.work.has(Work::is_running))
    }

    /// Whether nothing is under way in either direction.
    pub fn is_idle(&self) -> bool {
        !self.has_work() && self.sends.is_empty() && !self.work.has(Work::awaits_peer)
    }

    /// Makes the next flush of the worker include this peer.
    #[inline]
    pub fn mark_unflushed(&mut self, state: &mut State) {
        if !std::mem::replace(&mut self.is_unflushed, true) {
            state.unflushed.push(self.key);
        }
    }

    /// Sends a control message, now if the lane has room.
    pub fn send_control(&mut self, control: ControlMessage, state: &mut State) {
        // Outside progress, nothing may come later to finish a burst.
        let pace = if state.is_progressing { Pace::Burst } else { Pace::Now };
        if self.has_pending_control() || self.try_send_control(control, pace).is_none() {
            let control_queue = &mut self.work.make().control_queue;
            control_queue.push_back(control);
            let count = control_queue.len();
            self.single_limit = 0;
            self.check_held(count.saturating_sub(self.window.excess), state);
            state.schedule(self);
        }
        self.mark_unflushed(state);
    }

    pub fn try_send_control(&mut self, control: ControlMessage, pace: Pace) -> Option<Posted> {
        let (lane, words) = (&mut self.lanes.as_mut()?.messages, control.words());
        let pack = |slot: &mut uct::Slot<'_>| words.iter().for_each(|&word| slot.push_word(word));
        let posted = lane.send(MessageId::CONTROL, size_of_val(&*words), pace, pack).ok()?;
        if let Posted::Pending(ticket) = posted {
            self.work.make().last_control = Some(ticket);
        }
        Some(posted)
    }

    /// Whether the control messages so far arrive even if this worker never progresses again.
    pub fn is_control_sent(&mut self) -> bool {
        let Some(work) = self.work.get_mut() else { return true };
        if let Some(lanes) = &mut self.lanes {
            work.last_control.take_if(|ticket| lanes.messages.is_complete(*ticket));
        }
        work.control_queue.is_empty() && work.last_control.is_none()
    }

    /// Completes a receive whose sender waits for a control message, once that message has left.
    /// Until then, the pending receive keeps the application progressing.
    pub fn conclude_after_control(&mut self, request: Active, state: &mut State) {
        if self.is_control_sent() {
            return self.conclude(request, state);
        }
        self.work.make().answered.push_back(request);
        state.schedule(self);
    }

    /// Queues a new send, and sends as much of it as the lane takes now.
    pub fn enqueue(&mut self, request: Active, state: &mut State) {
        let was_clear = self.is_clear();
        self.sends.push_back(request);
        self.mark_unflushed(state);
        if was_clear {
            self.run_sends(state);
        } else {
            self.cancel_release(state);
        }
        self.refresh();
        if self.has_work() || self.lanes.is_none() {
            state.schedule(self);
        }
    }

    /// Advances all of this peer's work that can advance, and returns the number of events.
    pub fn serve(&mut self, state: &mut State) -> usize {
        let mut events = 0;
        if std::mem::take(&mut self.wants_top_up) {
            self.top_up(state);
        }
        // The last control message ends the burst, since this may be the worker's last progress.
        let pace = |left| if left > 1 { Pace::Burst } else { Pace::Now };
        while let Some(Work { control_queue, .. }) = self.work.get()
            && let (Some(&control), left) = (control_queue.front(), control_queue.len())
            && self.try_send_control(control, pace(left)).is_some()
        {
            self.work.make().control_queue.pop_front();
            events += 1;
        }
        if self.work.has(|work| !work.offloads.is_idle()) {
            events += self.serve_offloads(state);
        }
        if self.work.has(|work| !work.transfers.is_empty()) {
            events += self.run(|peer| &mut peer.work.make().transfers, Self::send_data, state);
        }
        if self.may_send() {
            events += self.run_sends(state);
        }
        if self.work.has(|work| !work.pulls.is_empty()) {
            events += self.pull(state);
        }
        events += self.complete_tickets(state);
        if self.work.has(|work| !work.answered.is_empty()) && self.is_control_sent() {
            let answered = std::mem::take(&mut self.work.make().answered);
            events += answered.map(|request| self.conclude(request, state)).count();
        }
        self.propose_release(state);
        self.refresh();
        events
    }

    fn run_sends(&mut self, state: &mut State) -> usize {
        let step = |peer: &mut Self, request: &mut Active, state: &mut State| {
            let what = &request.remote().what;
            if let What::Put { keys, .. } | What::Get { keys, .. } | What::Atomic { keys, .. } =
                what
                && !keys.is_empty()
                && let Some(step) = peer.offload(request, state)
            {
                return step;
            }
            match request.remote().what {
                What::Stream => peer.send_stream(request, state),
                What::Get { .. } | What::Atomic { .. } => peer.send_access(request, state),
                What::Flush(kind) => peer.send_flush(request, kind, state),
                _ => peer.send_message(request, state),
            }
        };
        self.run(|peer| &mut peer.sends, step, state)
    }

    #[inline(always)]
    fn run(
        &mut self,
        queue: fn(&mut Self) -> &mut Queue<Active>,
        step: impl Fn(&mut Self, &mut Active, &mut State) -> Step,
        state: &mut State,
    ) -> usize {
        let mut events = 0;
        while events < MESSAGES_PER_TURN
            && !self.has_pending_control()
            && let Some(mut request) = queue(self).pop_front()
        {
            match step(self, &mut request, state) {
                Step::Blocked => {
                    queue(self).push_front(request);
                    break;
                }
                Step::Partial => queue(self).push_front(request),
                Step::Sent(posted) => self.settle(request, posted, state),
                Step::Awaits => self.await_answer(request),
                Step::Offloaded(ticket) => self.await_adapter(ticket, request),
            }
            events += 1;
        }
        events
    }

    /// Completes a request whose last message has been posted, now or with its ticket.
    pub fn settle(&mut self, mut request: Active, posted: Posted, state: &mut State) {
        let Posted::Pending(ticket) = posted else { return self.conclude_sent(request, state) };
        let (remote, tickets) = (request.remote(), &mut self.work.make().tickets);
        let queue = match (remote.stage, &remote.what) {
            (Stage::Sending { zero_copy: true, .. } | Stage::InPlace, _) => &mut tickets.in_place,
            (_, What::Flush(_)) => &mut tickets.flushes,
            _ => &mut tickets.copied,
        };
        if remote.stage != Stage::Announced {
            remote.stage = Stage::Waiting;
        }
        queue.push_back((ticket, request));
        state.schedule(self);
    }

    /// Completes a request that the lane is done with. A process may exit after a close, and only
    /// the control message tells the stream's reader that it has ended in order.
    #[inline]
    fn conclude_sent(&mut self, mut request: Active, state: &mut State) {
        match request.remote().stage {
            Stage::Announced => self.conclude_after_control(request, state),
            _ => self.conclude(request, state),
        }
    }

    pub fn complete_tickets(&mut self, state: &mut State) -> usize {
        let mut events = 0;
        for index in 0..if self.work.has(|work| !work.tickets.is_empty()) { 3 } else { 0 } {
            while let (Some(lanes), Some(work)) = (&mut self.lanes, self.work.get_mut())
                && let Some((_, request)) = work.tickets.queues()[index]
                    .pop_front_if(|(ticket, _)| lanes.messages.is_complete(*ticket))
            {
                self.conclude_sent(request, state);
                events += 1;
            }
        }
        events
    }

    /// Gives a request an id on the wire, unless it has one.
    pub fn name(&mut self, request: &mut Active, state: &mut State) -> RequestId {
        let remote = request.remote();
        if remote.id == 0 {
            let serial = self.next_serial();
            remote.id = self.work.make().awaiting.add(serial);
            self.accesses.in_flight += u32::from(remote.what.is_access());
            if let What::Am { header_len, .. } = remote.what
                && Window::places(header_len) > 0
            {
                self.window.make().headers += Window::places(header_len);
            }
            state.endpoints.count_request(remote.endpoint, 1);
        }
        remote.id
    }

    /// Frees a request's wire id, if it has one.
    pub fn unname(&mut self, request: &mut Active, state: &mut State) {
        let (Task::Remote(remote), Some(work)) = (&mut request.task, self.work.get_mut()) else {
            return;
        };
        if work.awaiting.remove(std::mem::take(&mut remote.id)) {
            self.accesses.in_flight -= u32::from(remote.what.is_access());
            if let What::Am { header_len, .. } = remote.what
                && Window::places(header_len) > 0
            {
                self.window.make().headers -= Window::places(header_len);
            }
            if state.endpoints.count_request(remote.endpoint, -1) && !work.closers.is_empty() {
                self.resume_close(remote.endpoint, state);
            }
        }
    }

    /// Puts the close of an endpoint back in the queue, if it was waiting for the endpoint's
    /// requests.
    pub fn resume_close(&mut self, endpoint: EndpointKey, state: &mut State) {
        let closers = &mut self.work.make().closers;
        closers
            .extract_if(.., |close| close.belongs_to(endpoint))
            .for_each(|close| self.sends.push_back(close));
        self.single_limit = 0;
        state.schedule(self);
    }

    /// Keeps a request until the peer answers it. A close has no wire id, and waits for its
    /// endpoint.
    pub fn await_answer(&mut self, mut request: Active) {
        let work = self.work.make();
        match work.awaiting.place(request.remote().id) {
            Some(place) => *place = Some(request),
            None => work.closers.push(request),
        }
    }

    pub fn awaiting_mut(&mut self, id: RequestId) -> Option<&mut Active> {
        self.work.get_mut()?.awaiting.place(id)?.as_mut()
    }

    /// Takes out a request that awaits the peer. It keeps its wire id.
    pub fn take_awaiting(&mut self, id: RequestId) -> Option<Active> {
        self.work.get_mut()?.awaiting.place(id)?.take()
    }

    /// Completes a request that this peer held, and frees what it had here.
    pub fn conclude(&mut self, mut request: Active, state: &mut State) {
        self.unname(&mut request, state);
        if let Some(work) = self.work.get_mut() {
            work.offloads.release(&request);
        }
        let end = (request.outcome, request.cause);
        if let Task::Remote(remote) = &mut request.task {
            match &mut remote.what {
                What::Am { header, .. } => {
                    if let Some(header) = header.take() {
                        state.store.put(header);
                    }
                }
                What::Flush(FlushKind::Fence) => {
                    self.fences -= 1;
                    self.is_fence_out = false;
                }
                // The part of a worker's flush belongs to no endpoint, and completes with its
                // group.
                What::Flush(_) if !remote.endpoint.is_null() => {
                    state.failures.note_completion(&request)
                }
                What::Put { .. } | What::Get { .. } | What::Atomic { .. }
                    if end.0.is_error() && !remote.is_withdrawn =>
                {
                    self.lose_accesses(remote.endpoint, end, state)
                }
                _ => {}
            }
        }
        state.complete(request);
    }

    /// How long the worker may sleep as far as this peer's work goes.
    pub fn arm(&mut self) -> Rest {
        let rest = self.lanes.as_mut().map_or(Rest::Yes, |lanes| lanes.messages.arm());
        // No event says that a helper has finished its piece.
        if self.work.has(|work| !work.pulls.is_empty()) { rest.min(Rest::Briefly) } else { rest }
    }

    /// Returns the credit, window and memory that are left unused after a busy period.
    pub fn trim(&mut self, state: &mut State) {
        let Some(lanes) = &mut self.lanes else { return };
        lanes.messages.trim();
        self.return_idle_credit(state);
        self.return_idle_window(state);
        if let (0, Some(work)) = (self.held, self.work.get_mut()) {
            work.aborted.clear();
        }
        self.propose_release(state);
        // This forgets the ticket of a control message that has left.
        self.is_control_sent();
        self.work.trim();
    }
}
