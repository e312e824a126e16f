//! A peer: the connection to one other worker, and everything that waits on it. All the endpoints to
//! that worker share it.
//!
//! Three queues feed the lane. Notes go first, then the data that the peer has asked for, then new
//! sends in the order of their posting. So a send that waits for credit holds up no answer.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use slotmap::{Key, KeyData, SlotMap};
use ucs::Error;
use uct::{Address, Endpoint, Lane, Pace, Posted, Rest, Ticket};

use super::{PeerKey, RequestId, State};
use crate::protocol::{
    Allowance, Assembly, Credit, Fault, Kind, Note, Offloads, Protocol, Pulls, Step, Table,
};
use crate::request::{Active, Queue, Stage, Task, What};
use crate::rma::Accesses;
use crate::statistics::Counters;
use crate::wireup::{Dial, Release};

/// The messages that one call sends for one queue, so that a long transfer does not hold up the rest.
const MESSAGES_PER_TURN: usize = 256;

/// The lanes that are in use.
pub(crate) struct Link {
    pub messages: Lane,
    /// A second lane that reaches any memory, if the first does not.
    pub bulk: Option<Box<Lane>>,
    pub table: Rc<Table>,
    /// The table's, one load nearer.
    pub counters: Arc<Counters>,
}

impl Link {
    /// The lane for put and get on any memory.
    pub fn bulk(&mut self) -> &mut Lane {
        self.bulk.as_deref_mut().unwrap_or(&mut self.messages)
    }
}

/// Requests that wait for the lane, in three queues whose tickets each complete in order.
#[derive(Default)]
pub(crate) struct Tickets {
    pub copied: VecDeque<(Ticket, Active)>,
    pub in_place: VecDeque<(Ticket, Active)>,
    pub flushes: VecDeque<(Ticket, Active)>,
}

impl Tickets {
    pub fn queues(&mut self) -> [&mut VecDeque<(Ticket, Active)>; 3] {
        [&mut self.copied, &mut self.in_place, &mut self.flushes]
    }

    fn is_empty(&self) -> bool {
        self.copied.is_empty() && self.in_place.is_empty() && self.flushes.is_empty()
    }
}

#[derive(Default)]
pub(crate) struct Peer {
    /// Messages shorter than this may go straight to the lane. Zero while anything must go first.
    pub single_limit: usize,
    pub credit: Credit,
    pub allowance: Allowance,
    pub link: Option<Link>,
    pub key: PeerKey,
    /// `None` while a listener has not answered.
    pub address: Option<Address>,
    /// Its name among the connections, which is its address's unless it is the far end of a loop.
    pub id: Option<uct::PeerId>,
    pub dial: Dial,
    pub notes: VecDeque<Note>,
    /// The ticket of the last note that the lane did not pass on at once.
    pub last_note: Option<Ticket>,
    /// Receives that have their data, and wait for the notes that say so to leave.
    pub answered: Queue<Active>,
    pub transfers: Queue<Active>,
    pub sends: Queue<Active>,
    /// Every request that has a name on the wire. It is here while it awaits the peer.
    pub awaiting: SlotMap<RequestId, Option<Active>>,
    pub tickets: Tickets,
    /// Closes that wait for their endpoints' requests.
    pub closers: Vec<Active>,
    pub assembly: Option<Assembly>,
    pub pulls: Pulls,
    pub offloads: Option<Box<Offloads>>,
    pub accesses: Accesses,
    pub release: Release,
    /// The stream that was heard from last.
    pub last_stream: Option<(u64, super::EndpointKey)>,
    /// Why the connection must end, until the engine gets to it.
    pub doom: Option<Error>,
    /// What the peer has done to bring that about.
    pub fault: Option<Fault>,
    /// Its offers and accesses that the worker holds.
    pub held: usize,
    /// How many endpoints the worker has made by itself for it.
    pub channels: usize,
    pub wants_top_up: bool,
    pub is_attended: bool,
    pub is_unflushed: bool,
}

impl Peer {
    #[inline]
    pub fn fragment(&self) -> usize {
        self.link.as_ref().map_or(0, |link| link.table.fragment)
    }

    /// Counts a message whose data this worker moves.
    #[inline(always)]
    pub fn count(&self, protocol: Protocol, len: usize) {
        self.link.iter().for_each(|link| link.counters.count(protocol, len));
    }

    /// Whether a new send may go to the lane without overtaking anything.
    #[inline]
    pub fn is_clear(&self) -> bool {
        self.sends.is_empty() && self.notes.is_empty() && self.may_send()
    }

    #[inline]
    fn may_send(&self) -> bool {
        self.link.is_some() && !self.release.holds_sends() && self.doom.is_none()
    }

    #[inline]
    pub fn refresh(&mut self) {
        self.single_limit = self
            .link
            .as_ref()
            .filter(|_| self.is_clear())
            .map_or(0, |link| link.table.single_limit());
    }

    /// Whether each progress must look at it.
    pub fn has_work(&self) -> bool {
        let has_queued =
            !self.notes.is_empty() || !self.transfers.is_empty() || !self.sends.is_empty();
        self.link.is_some()
            && (has_queued
                || !self.tickets.is_empty()
                || !self.answered.is_empty()
                || !self.pulls.is_empty()
                || self.offloads.as_ref().is_some_and(|offloads| !offloads.is_idle()))
    }

    /// Whether nothing is under way in either direction.
    pub fn is_idle(&self) -> bool {
        !self.has_work()
            && self.sends.is_empty()
            && self.awaiting.is_empty()
            && self.assembly.is_none()
    }

    /// Makes the next flush of the worker include this peer.
    #[inline]
    pub fn mark_unflushed(&mut self, state: &mut State) {
        if !std::mem::replace(&mut self.is_unflushed, true) {
            state.unflushed.push(self.key);
        }
    }

    /// Sends a note, now if the lane has room.
    pub fn note(&mut self, note: Note, state: &mut State) {
        // Outside progress, nothing may come later to finish a burst.
        let pace = if state.is_progressing { Pace::Burst } else { Pace::Now };
        if !self.notes.is_empty() || self.put_note(note, pace).is_none() {
            self.notes.push_back(note);
            self.single_limit = 0;
            self.check_held(self.notes.len(), state);
            state.attend(self);
        }
        self.mark_unflushed(state);
    }

    pub fn put_note(&mut self, note: Note, pace: Pace) -> Option<Posted> {
        let (lane, words) = (&mut self.link.as_mut()?.messages, note.words());
        let pack = |slot: &mut uct::Slot<'_>| words.iter().for_each(|&word| slot.push_word(word));
        let posted = lane.send(Kind::NOTE, size_of_val(&*words), pace, pack).ok()?;
        if let Posted::Pending(ticket) = posted {
            self.last_note = Some(ticket);
        }
        Some(posted)
    }

    /// Whether the notes so far arrive even if this worker never progresses again.
    fn has_said_all(&mut self) -> bool {
        if let Some(link) = &mut self.link {
            self.last_note.take_if(|ticket| link.messages.is_complete(*ticket));
        }
        self.notes.is_empty() && self.last_note.is_none()
    }

    /// Completes a receive whose sender waits for a note. Until that has left, the receive is what
    /// keeps the application progressing.
    pub fn conclude_after_notes(&mut self, request: Active, state: &mut State) {
        if self.has_said_all() {
            return self.conclude(request, state);
        }
        self.answered.push_back(request);
        state.attend(self);
    }

    /// Takes a new send, and gets it as far as it can go.
    pub fn enqueue(&mut self, request: Active, state: &mut State) {
        let was_clear = self.is_clear();
        self.sends.push_back(request);
        self.mark_unflushed(state);
        if was_clear {
            self.run_sends(state);
        } else {
            self.regret_release(state);
        }
        self.refresh();
        if self.has_work() || self.link.is_none() {
            state.attend(self);
        }
    }

    /// Moves everything on that can move, and returns the number of events.
    pub fn serve(&mut self, state: &mut State) -> usize {
        let mut events = 0;
        if std::mem::take(&mut self.wants_top_up) {
            self.top_up(state);
        }
        // The last note ends the burst, since this may be the worker's last progress.
        let pace = |left| if left > 1 { Pace::Burst } else { Pace::Now };
        while let Some(&note) = self.notes.front()
            && self.put_note(note, pace(self.notes.len())).is_some()
        {
            self.notes.pop_front();
            events += 1;
        }
        if self.offloads.is_some() {
            events += self.serve_offloads(state);
        }
        events += self.run(|peer| &mut peer.transfers, Self::send_data, state);
        if self.may_send() {
            events += self.run_sends(state);
        }
        if !self.pulls.is_empty() {
            events += self.pull(state);
        }
        events += self.redeem_tickets(state);
        if !self.answered.is_empty() && self.has_said_all() {
            let answered = std::mem::take(&mut self.answered);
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
            && self.notes.is_empty()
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
        let Posted::Pending(ticket) = posted else { return self.conclude(request, state) };
        let remote = request.remote();
        let queue = match (std::mem::replace(&mut remote.stage, Stage::Waiting), &remote.what) {
            (Stage::Sending { zero_copy: true, .. }, _) => &mut self.tickets.in_place,
            (_, What::Flush(_)) => &mut self.tickets.flushes,
            _ => &mut self.tickets.copied,
        };
        queue.push_back((ticket, request));
        state.attend(self);
    }

    pub fn redeem_tickets(&mut self, state: &mut State) -> usize {
        let mut events = 0;
        for index in 0..if self.tickets.is_empty() { 0 } else { 3 } {
            while let Some(link) = &mut self.link
                && let Some((_, request)) = self.tickets.queues()[index]
                    .pop_front_if(|(ticket, _)| link.messages.is_complete(*ticket))
            {
                self.conclude(request, state);
                events += 1;
            }
        }
        events
    }

    /// Gives a request a name on the wire, unless it has one.
    pub fn name(&mut self, request: &mut Active, state: &mut State) -> u64 {
        let remote = request.remote();
        if remote.id.is_null() {
            remote.id = self.awaiting.insert(None);
            self.accesses.in_flight += usize::from(remote.what.is_access());
            state.endpoints.count_request(remote.endpoint, 1);
        }
        remote.id.data().as_ffi()
    }

    /// Frees a request's name, if it has one.
    pub fn unname(&mut self, request: &mut Active, state: &mut State) {
        let Task::Remote(remote) = &mut request.task else { return };
        if self.awaiting.remove(std::mem::take(&mut remote.id)).is_some() {
            self.accesses.in_flight -= usize::from(remote.what.is_access());
            if state.endpoints.count_request(remote.endpoint, -1) && !self.closers.is_empty() {
                let endpoint = remote.endpoint;
                self.closers
                    .extract_if(.., |close| close.belongs_to(endpoint))
                    .for_each(|close| self.sends.push_back(close));
                self.single_limit = 0;
                state.attend(self);
            }
        }
    }

    /// Keeps a request until the peer answers it. A close has no name, and waits for its endpoint.
    pub fn await_answer(&mut self, mut request: Active) {
        match self.awaiting.get_mut(request.remote().id) {
            Some(place) => *place = Some(request),
            None => self.closers.push(request),
        }
    }

    pub fn awaiting_mut(&mut self, id: u64) -> Option<&mut Active> {
        self.awaiting.get_mut(KeyData::from_ffi(id).into())?.as_mut()
    }

    /// Takes out a request that awaits the peer. It keeps its name.
    pub fn take_awaiting(&mut self, id: u64) -> Option<Active> {
        self.awaiting.get_mut(KeyData::from_ffi(id).into())?.take()
    }

    /// Completes a request that this peer held, and frees what it had here.
    pub fn conclude(&mut self, mut request: Active, state: &mut State) {
        self.unname(&mut request, state);
        self.offloads.iter_mut().for_each(|offloads| offloads.release(&request));
        if let Task::Remote(remote) = &mut request.task {
            match &mut remote.what {
                What::Am { header, .. } => {
                    header.take().into_iter().for_each(|header| state.store.put(header))
                }
                &mut What::Flush(kind) => self.finish_flush(&mut request, kind),
                _ => {}
            }
        }
        state.complete(request);
    }

    /// How long the worker may sleep as far as this peer's work goes.
    pub fn arm(&mut self) -> Rest {
        let rest = self.link.as_mut().map_or(Rest::Yes, |link| link.messages.arm());
        // No event says that a helper has finished its piece.
        if self.pulls.is_empty() { rest } else { rest.min(Rest::Briefly) }
    }

    /// Gives back what a busy spell has left behind.
    pub fn trim(&mut self, state: &mut State) {
        const KEPT: usize = 256;
        let Some(link) = &mut self.link else { return };
        link.messages.trim();
        self.return_idle_credit(state);
        self.propose_release(state);
        self.pulls.shrink();
        self.notes.shrink_to(KEPT);
        self.tickets
            .queues()
            .into_iter()
            .for_each(|queue| queue.shrink_to(KEPT.max(2 * queue.len())));
    }
}
