//! A peer: the connection to one other worker, and everything that waits on it. All the endpoints
//! to that worker share it.

mod accesses;
mod copy_costs;
mod cpu_gets;
mod disconnect;
mod helps;
mod ids;
mod lanes;
mod offloads;
mod split;
mod work;

use ucs::Error;
use uct::{Address, Endpoint, Lane, Pace, PeerId, Posted, Reach, Rest, Rma, Slot, WriteGate};

pub(crate) use self::{
    accesses::*, cpu_gets::*, disconnect::*, helps::*, ids::*, lanes::*, offloads::*, work::*,
};
use super::{
    Active, Allowance, ControlMessage, Credit, EndpointKey, Fault, MessageId, Op, PeerKey,
    Protocol, Queue, Remote, RemoteKey, RequestId, Table, Window,
};

/// The accesses that await one peer's answer. Later ones wait in the queue.
const MOST_ACCESSES: u32 = 1 << 17;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Wireup {
    /// The peer is connected, or nothing needs a connection.
    #[default]
    No,
    Wanted,
    Started,
    /// This worker has agreed to disconnect, and must ask the peer to cancel that.
    CancelDisconnect,
    /// Both sides have agreed to end the connection.
    Disconnect,
}

/// A process may have a hundred thousand peers, so what only a busy one needs is in [`Work`].
#[derive(Default)]
pub(crate) struct Peer {
    inline_limit: u32,
    pub credit: Credit,
    pub allowance: Allowance,
    pub window: Window,
    pub lanes: Option<Lanes>,
    pub key: PeerKey,
    /// The peer's id among the connections, and its address. The id is the address's, except at the
    /// far end of a loopback connection. `None` until a listener has answered.
    pub(super) identity: Option<(PeerId, Address)>,
    pub wireup: Wireup,
    pub sends: Queue<Active>,
    pub work: LazyWork,
    pub accesses: Accesses,
    /// Accesses were posted since the last fence.
    pub unfenced: bool,
    /// The number of this worker's fences that are not complete.
    fences: u32,
    /// A fence awaits the peer's answer, and an RDMA access would overtake it.
    pub is_fence_out: bool,
    pub disconnect: Disconnect,
    /// The last serial number given to a request or a get, which tells it from earlier ones.
    serial: u32,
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
    has_pending_error: bool,
    /// A close has detached a freed send, whose data the peer may not have taken yet.
    pub owes_data: bool,
    /// The worker has held a synchronous message of the peer's that came with its data.
    pub has_held_synchronous: bool,
    pub wants_top_up: bool,
    /// The peer is on the list of that name in the worker's `State`.
    pub(super) is_scheduled: bool,
    pub(super) is_unflushed: bool,
}

impl Peer {
    pub(super) fn new(key: PeerKey) -> Self {
        Self { key, ..Self::default() }
    }

    #[inline(always)]
    pub fn id(&self) -> Option<PeerId> {
        self.identity.as_ref().map(|identity| identity.0)
    }

    pub fn address(&self) -> Option<&Address> {
        self.identity.as_ref().map(|identity| &identity.1)
    }

    /// The peer's name in an error.
    pub fn name(&self) -> String {
        self.id().map(|id| id.to_string()).unwrap_or_default()
    }

    /// Takes a connection into use. The peer shares that connection's copy of its address.
    pub fn connect(&mut self, identity: (PeerId, Address), lanes: Option<Lanes>) {
        if self.address() == Some(&identity.1) {
            self.identity = Some(identity);
        }
        (self.lanes, self.wireup) = (lanes, Wireup::No);
        self.work.get_mut().and_then(|work| work.watch.unconnected.take());
    }

    /// The protocols for this peer, once it is connected.
    #[inline(always)]
    pub fn table(&self) -> Option<&Table> {
        self.lanes.as_ref().map(Lanes::table)
    }

    /// Whether the peer is connected, and is another worker.
    pub fn is_remote(&self) -> bool {
        self.table().is_some_and(|table| table.messages.reach != Reach::Worker)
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
        self.table().map_or(0, |table| table.fragment)
    }

    /// Counts a message whose data this worker moves.
    #[inline(always)]
    pub fn count(&self, protocol: Protocol, len: usize) {
        if let Some(lanes) = &self.lanes {
            lanes.counters().count(protocol, len);
        }
    }

    /// Counts a put, a get or an atomic that needed no message.
    #[inline(always)]
    pub fn count_direct(&self, len: usize) {
        if let Some(lanes) = &self.lanes {
            lanes.counters().count_direct(len);
        }
    }

    /// Whether a new send may go to the lane without overtaking anything.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.sends.is_empty() && !self.has_pending_control() && self.may_send()
    }

    #[inline]
    pub fn may_send(&self) -> bool {
        self.lanes.is_some() && !self.disconnect.holds_sends() && !self.has_pending_error
    }

    /// Messages below this length may go inline. It is zero while anything must go first.
    #[inline(always)]
    pub fn inline_limit(&self) -> u32 {
        self.inline_limit
    }

    #[inline(always)]
    pub fn has_pending_error(&self) -> bool {
        self.has_pending_error
    }

    /// Whether the next flush of the worker includes this peer.
    #[inline(always)]
    pub fn is_unflushed(&self) -> bool {
        self.is_unflushed
    }

    /// Sets the [inline limit](Self::inline_limit), after a change to what must go first.
    #[inline]
    pub fn refresh(&mut self) {
        let lanes = self.lanes.as_ref().filter(|_| self.is_clear());
        self.inline_limit = lanes.map_or(0, |lanes| lanes.table().inline_limit() as u32);
    }

    /// Whether each progress must look at this peer.
    pub fn has_work(&self) -> bool {
        self.lanes.is_some() && (!self.sends.is_empty() || self.work.has(Work::is_running))
    }

    /// Whether nothing is under way in either direction.
    pub fn is_idle(&self) -> bool {
        !self.has_work() && self.sends.is_empty() && !self.work.has(Work::awaits_peer)
    }

    /// Whether the engine must do something for this peer with the transports.
    #[inline]
    pub fn needs_wireup(&self) -> bool {
        matches!(self.wireup, Wireup::Wanted | Wireup::CancelDisconnect | Wireup::Disconnect)
            || self.has_pending_error
    }

    /// Has the next progress end the connection. Nothing is sent until then.
    pub fn set_pending_error(&mut self, error: Error, fault: Option<Fault>) {
        let work = self.work.make();
        (work.pending_error, work.fault) = (Some(error), fault.or(work.fault));
        (self.has_pending_error, self.inline_limit) = (true, 0);
    }

    /// Why the connection must end, if it must.
    pub fn pending_error(&self) -> Option<Error> {
        self.work.get()?.pending_error.clone()
    }

    /// The peer's fault that caused the pending error, if any.
    pub fn fault(&self) -> Option<Fault> {
        self.work.get()?.fault
    }

    /// Whether the peer's lane reaches registered memory.
    #[inline]
    pub fn has_adapter(&self) -> bool {
        self.table().is_some_and(|table| table.messages.rma == Rma::Registered)
    }

    pub fn has_unflushed_puts(&self) -> bool {
        self.accesses.has_put || self.work.has(|work| work.offloads.flush.is_some())
    }

    #[inline(always)]
    pub fn gate(&self) -> Option<&WriteGate> {
        self.lanes.as_ref()?.gate()
    }

    /// Counts a put or an atomic that this worker has sent.
    #[inline(always)]
    pub fn count_write(&mut self) {
        if let Some(lanes) = &mut self.lanes {
            lanes.count_write();
        }
    }

    /// Begins the peer's next put or atomic. Returns false for a put that the peer has executed itself.
    #[inline(always)]
    pub fn begin_write(&self) -> bool {
        self.gate().is_none_or(WriteGate::begin)
    }

    #[inline(always)]
    pub fn end_write(&self) {
        if let Some(gate) = self.gate() {
            gate.end();
        }
    }

    /// Whether one more access may await the peer's answer.
    #[inline]
    pub fn may_access(&self) -> bool {
        self.accesses.in_flight < MOST_ACCESSES
    }

    /// Whether accesses were posted since the last fence. If so, the caller must queue a new one.
    pub fn start_fence(&mut self) -> bool {
        self.fences += u32::from(self.unfenced);
        std::mem::take(&mut self.unfenced)
    }

    pub fn end_fence(&mut self) {
        (self.fences, self.is_fence_out) = (self.fences - 1, false);
    }

    /// Counts the fences among the sends that this peer takes over from one that it replaces.
    pub fn inherit_fences(&mut self, old: &Self) {
        (self.fences, self.unfenced) = (self.fences + old.fences, self.unfenced | old.unfenced);
    }

    /// Whether a flush would have nothing to wait for.
    pub fn is_flushed(&mut self) -> bool {
        self.accesses.in_flight == 0
            && !self.accesses.is_unconfirmed()
            && !self.has_unflushed_puts()
            && self.sends.is_empty()
            && !self.has_pending_control()
            && self.lanes.as_mut().is_none_or(|lanes| lanes.messages.flush() == Posted::Done)
    }

    /// Sends one message on the lane, or gives `None` if that has no room.
    #[inline(always)]
    pub fn send_message(
        &mut self,
        message_id: u8,
        capacity: usize,
        pack: impl FnOnce(&mut Slot<'_>),
    ) -> Option<Posted> {
        self.lanes.as_mut()?.messages.send_connected(message_id, capacity, Pace::Burst, pack).ok()
    }

    pub fn try_send_control(&mut self, control: ControlMessage, pace: Pace) -> Option<Posted> {
        let (lane, words) = (&mut self.lanes.as_mut()?.messages, control.words());
        let pack = |slot: &mut Slot<'_>| words.iter().for_each(|&word| slot.push_word(word));
        let posted =
            lane.send_connected(MessageId::CONTROL, size_of_val(&*words), pace, pack).ok()?;
        if let Posted::Pending(ticket) = posted {
            self.work.make().last_control = Some(ticket);
        }
        Some(posted)
    }

    /// Keeps a control message until the lane has room. Returns how many wait.
    pub fn queue_control(&mut self, control: ControlMessage) -> usize {
        self.inline_limit = 0;
        let queue = &mut self.work.make().control_queue;
        queue.push_back(control);
        queue.len()
    }

    pub fn take_queued_control(&mut self) -> impl Iterator<Item = ControlMessage> {
        self.work.make().control_queue.drain(..)
    }

    /// Sends the control messages that wait, as far as the lane has room. Returns how many.
    pub fn send_queued_control(&mut self) -> usize {
        // The last control message ends the burst, since this may be the worker's last progress.
        let (pace, mut events) = (|left| if left > 1 { Pace::Burst } else { Pace::Now }, 0);
        while let Some(Work { control_queue, .. }) = self.work.get()
            && let (Some(&control), left) = (control_queue.front(), control_queue.len())
            && self.try_send_control(control, pace(left)).is_some()
        {
            self.work.make().control_queue.pop_front();
            events += 1;
        }
        events
    }

    /// Whether the control messages so far arrive even if this worker never progresses again.
    pub fn is_control_sent(&mut self) -> bool {
        let Some(work) = self.work.get_mut() else { return true };
        if let Some(lanes) = &mut self.lanes {
            work.last_control.take_if(|ticket| lanes.messages.is_complete(*ticket));
        }
        work.control_queue.is_empty() && work.last_control.is_none()
    }

    /// Gives a request an id on the wire, and counts it among the accesses or in the window.
    #[inline]
    pub fn assign_id(&mut self, remote: &mut Remote) {
        let serial = self.next_serial();
        remote.id = self.work.make().awaiting.add(serial);
        self.count_id(&remote.op, 1);
    }

    /// Frees a request's id, and returns whether it had one.
    #[inline]
    pub fn free_id(&mut self, remote: &mut Remote) -> bool {
        let Some(work) = self.work.get_mut() else { return false };
        work.awaiting
            .remove(std::mem::take(&mut remote.id))
            .then(|| self.count_id(&remote.op, -1))
            .is_some()
    }

    #[inline]
    fn count_id(&mut self, op: &Op, change: i32) {
        match *op {
            Op::Am { header_len, .. } => self.window.count_header(header_len, change),
            _ if op.is_access() => {
                self.accesses.in_flight = self.accesses.in_flight.wrapping_add_signed(change)
            }
            _ => {}
        }
    }

    /// How many requests have an id on the wire.
    #[inline]
    pub fn ids(&self) -> usize {
        self.work.get().map_or(0, |work| work.awaiting.count())
    }

    /// Puts the close of an endpoint back in the queue, if it was waiting for the endpoint's
    /// requests.
    pub fn resume_close(&mut self, endpoint: EndpointKey) {
        self.work.make().take_closes(endpoint).for_each(|close| self.sends.push_back(close));
        self.inline_limit = 0;
    }

    /// Puts a request ahead of all the sends that it may overtake.
    pub fn retry(&mut self, request: Active) {
        let started = self.sends.pop_front_if(|head| head.must_go_next());
        self.sends.push_front(request);
        if let Some(head) = started {
            self.sends.push_front(head);
        }
        self.inline_limit = 0;
    }

    /// Takes the next request whose ticket is complete.
    #[inline]
    pub fn take_sent(&mut self) -> Option<Active> {
        self.work.get_mut()?.tickets.pop_complete(&mut self.lanes.as_mut()?.messages)
    }

    /// Keeps a request until the peer answers it. A close has no id, and waits for its endpoint.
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
        let work = self.work.get_mut()?;
        work.watch.answers = work.watch.answers.wrapping_add(1);
        work.awaiting.place(id)?.take()
    }

    /// The adapter's work and the lane that does it, if the peer has any work.
    pub fn offloading(&mut self) -> Option<(&mut Offloads, &mut Lane)> {
        Some((&mut self.work.get_mut()?.offloads, &mut self.lanes.as_mut()?.messages))
    }

    /// The lane on which to access a region with loads and stores, if that overtakes no fence.
    #[inline(always)]
    pub fn direct_lane(&mut self, key: &RemoteKey) -> Option<&mut Lane> {
        let is_allowed = key.inner.is_mapped() && self.fences == 0 && self.id() == key.owner;
        Some(&mut self.lanes.as_mut().filter(|_| is_allowed)?.messages)
    }

    /// How long the worker may sleep as far as this peer's work goes.
    pub fn arm(&mut self) -> Rest {
        let rest = self.lanes.as_mut().map_or(Rest::Yes, |lanes| lanes.messages.arm());
        // No event says that a helper has finished its piece.
        if self.work.has(|work| work.is_copying()) { rest.min(Rest::Briefly) } else { rest }
    }
}
