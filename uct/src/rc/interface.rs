//! The receiving side of a worker's lanes, and their beginning and end.
//!
//! A peer may send as soon as its own side is agreed, so a message can arrive before the worker has
//! its lane. It then stays in its buffer until the worker does.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::{Error, Result, Status};

use super::accesses::Accesses;
use super::header::{Header, Kind, Piece};
use super::hub::{AFTERMATH, Hub, queue_name};
use super::lane::{Lane, Line};
use super::messages::Messages;
use super::queue::Queue;
use super::rail::Rail;
use super::station::{Chunk, Inlet, REPOSTED_AT_ONCE, Seat, Share, Station};
use super::{Endpoint, Opened, capabilities};
use crate::link::{Session, SessionId};
use crate::verbs::queues::{Backend, Completion, Completions, Receives, Segment, Sends};
use crate::verbs::{Device, Qp};
use crate::{Flow, Handler, Payload, Posted, Rest, Token, contract};

/// How long a lane that is closed waits for what it sent to reach the peer's host.
const LINGER: Duration = Duration::from_secs(2);

/// The receiving half of a lane. The queue pair goes before its buffers.
struct Inbound<B: Backend> {
    qp_number: u32,
    inbox: usize,
    token: Token,
    /// How much of the current zero-copy message has come.
    placed: usize,
    is_deaf: bool,
    receives: Option<B::Receives>,
    _qp: Arc<Qp>,
    _share: Share<B>,
    seat: Rc<Seat>,
    line: Rc<Line>,
    device: Arc<Device>,
}

/// The worker's side of an [`Inlet`].
struct Inbox<B: Backend> {
    completions: B::Completions,
    /// Shared buffers that are free, and not posted yet.
    emptied: Vec<Segment>,
    inlet: Arc<Inlet<B>>,
}

/// A filled buffer, with the index of its [`Inbox`].
type Arrival = (usize, Completion);

pub(crate) struct Interface<B: Backend> {
    hub: Rc<RefCell<Hub<B>>>,
    arrivals: VecDeque<Arrival>,
    /// By seat.
    lanes: Vec<Option<Inbound<B>>>,
    seats: HashMap<SessionId, usize>,
    early: Vec<Arrival>,
    /// A queue pair that is destroyed takes its completions with it, and so their shared buffers.
    closed: VecDeque<(Instant, Inbound<B>)>,
    inboxes: Vec<Inbox<B>>,
    /// Once the worker is being dropped: when it stops waiting.
    last_moment: Option<Instant>,
    station: Arc<Station<B>>,
}

impl<B: Backend> Inbox<B> {
    #[inline(always)]
    fn recycle(&mut self, address: u64, own: Option<&B::Receives>) -> Result<()> {
        // SAFETY: a completion's id is a buffer of this inlet.
        let buffer = unsafe { Chunk::buffer_at(address) };
        // SAFETY: the buffers came from the queue that gets them, and nothing reads them any more.
        let posted = unsafe {
            match (&self.inlet.shared, own) {
                (Some((shared, _)), _) => {
                    self.emptied.push(buffer);
                    if self.emptied.len() < REPOSTED_AT_ONCE {
                        return Ok(());
                    }
                    let posted = shared.post(&self.emptied);
                    self.emptied.clear();
                    posted
                }
                (None, own) => own.map_or(Ok(()), |own| own.post(&[buffer])),
            }
        };
        posted.map_err(|_| self.inlet.cannot_post())
    }
}

impl<B: Backend> Inbound<B> {
    /// `None` if the piece does not go on from the last.
    fn place<H: Handler>(&mut self, id: u8, mut bytes: Payload<'_>, handler: &mut H) -> Option<()> {
        let Piece { header_len, offset, total } = Piece::decode(bytes.take_word()?)?;
        let header = bytes.take(header_len)?;
        let end =
            Some(offset + bytes.len()).filter(|&end| offset == self.placed && end <= total)?;
        if let Some(target) = handler
            .place(self.token, id, header, total)
            .filter(|target| target.memory.len() >= total)
        {
            // SAFETY: the target may be written, and the piece lies in it.
            unsafe {
                ucs::cpu::copy(bytes.as_ptr(), target.memory.cast::<u8>().add(offset), bytes.len())
            };
        }
        self.placed = if end == total { 0 } else { end };
        if end == total {
            handler.placed(self.token, id, header, total);
        }
        Some(())
    }

    #[cold]
    fn fail(&mut self, error: Error, hub: &RefCell<Hub<B>>) {
        self.is_deaf = true;
        hub.borrow_mut()
            .lane(self.seat.number)
            .into_iter()
            .for_each(|lane| lane.fail(error.clone()));
    }
}

impl<B: Backend> Interface<B> {
    pub(super) fn new(station: Arc<Station<B>>) -> Self {
        let (arrivals, lanes, seats, early, closed, inboxes, last_moment) = Default::default();
        let hub = Rc::new(RefCell::new(Hub::new()));
        Self { hub, arrivals, lanes, seats, early, closed, inboxes, last_moment, station }
    }

    /// Whether progress has anything to look at.
    pub fn is_in_use(&self) -> bool {
        !self.seats.is_empty() || !self.closed.is_empty() || !self.arrivals.is_empty()
    }

    fn inbox_of(&mut self, inlet: &Arc<Inlet<B>>) -> Result<usize> {
        if let Some(index) = self.inboxes.iter().position(|inbox| Arc::ptr_eq(&inbox.inlet, inlet))
        {
            return Ok(index);
        }
        let mut completions = B::Completions::new(inlet.completions.cq.clone())?;
        inlet.shared.iter().for_each(|(shared, _)| B::attach_receives(&mut completions, shared));
        self.inboxes.push(Inbox { completions, emptied: Vec::new(), inlet: inlet.clone() });
        Ok(self.inboxes.len() - 1)
    }

    pub fn adopt(&mut self, opened: Opened<B>, session: &Session) -> Result<Endpoint<B>> {
        let inbox = self.inbox_of(&opened.share.inlet)?;
        let (mut hub, settings) = (self.hub.borrow_mut(), &self.station.settings);
        let outboxes: Vec<_> =
            opened.rails.iter().map(|rail| hub.outbox_of(&rail.0.outlet)).collect::<Result<_>>()?;
        let Opened { messages: (wire, far), rails, receives, share, seat, socket, alive, .. } =
            opened;
        let (seat, qp, port) = (Rc::new(seat), wire.sends.qp().clone(), far.path.port.clone());
        let line = Rc::new(Line { session: session.clone(), socket, alive });
        let vital = [
            qp.raw().addr(),
            wire.outlet.completions.cq.raw().addr(),
            share.inlet.completions.cq.raw().addr(),
        ];
        port.device.alarms.set(
            session,
            vital.into_iter().chain(share.inlet.shared.iter().map(|(_, srq)| srq.raw().addr())),
        );
        let mut lane = Lane {
            queue: Queue::new(
                wire,
                far,
                outboxes[0],
                queue_name(seat.number, 0),
                settings.moderation as usize,
            ),
            messages: Messages::new(
                opened.their_seat,
                [opened.their_window, share.inlet.window, settings.batch],
            ),
            is_held: false,
            is_active: false,
            has_failed: false,
            tally: Default::default(),
            rails: Vec::new(),
            accesses: Accesses::new(settings.stripe.0),
            flushes: Default::default(),
            line: line.clone(),
        };
        for (index, (wire, far, works)) in rails.into_iter().enumerate() {
            let queue =
                Queue::new(wire, far, outboxes[index], queue_name(seat.number, 1 + index), 1);
            lane.rails.push(Rail::new(queue, opened.first_packet));
            if !works {
                lane.give_up_rail(index);
            }
        }
        let capabilities =
            capabilities::<B>(&port, lane.rails.iter().filter(|rail| rail.is_up()).count().max(1));
        hub.admit(&seat, lane);
        if self.lanes.len() <= seat.number {
            self.lanes.resize_with(seat.number + 1, || None);
        }
        self.lanes[seat.number] = Some(Inbound {
            qp_number: qp.number,
            inbox,
            token: 0,
            placed: 0,
            is_deaf: false,
            receives,
            _qp: qp,
            _share: share,
            seat: seat.clone(),
            line: line.clone(),
            device: port.device,
        });
        self.seats.insert(session.id, seat.number);
        drop(hub);
        self.retry_early();
        Ok(Endpoint { hub: self.hub.clone(), seat, line, capabilities })
    }

    pub fn name(&mut self, session: SessionId, token: Token) {
        if let Some(inbound) = self.seats.get(&session).and_then(|&seat| self.lanes[seat].as_mut())
        {
            inbound.token = token;
        }
    }

    /// From now on, all the lanes that are closed share one wait.
    pub fn linger(&mut self) {
        self.last_moment = Some(Instant::now() + LINGER);
        self.seats.values().for_each(|&seat| _ = self.hub.borrow_mut().with(seat, Lane::flush));
    }

    fn retry_early(&mut self) {
        self.early.drain(..).rev().for_each(|arrival| self.arrivals.push_front(arrival));
    }

    /// Takes some completions from each port, and returns how many.
    #[inline]
    fn poll(&mut self) -> usize {
        let mut count = 0;
        for (index, inbox) in self.inboxes.iter_mut().enumerate() {
            match inbox.completions.poll(|completion| self.arrivals.push_back((index, completion)))
            {
                Ok(polled) => count += polled,
                Err(_) => {
                    let error = Error::new(
                        Status::IoError,
                        format!("cannot poll for messages on {}", inbox.inlet.port.name),
                    );
                    let lanes =
                        self.lanes.iter_mut().flatten().filter(|inbound| inbound.inbox == index);
                    lanes.for_each(|inbound| inbound.fail(error.clone(), &self.hub));
                }
            }
        }
        count
    }

    #[inline(always)]
    fn deliver<H: Handler>(
        &mut self,
        arrival @ (inbox, completion): Arrival,
        handler: &mut H,
    ) -> Flow {
        let (start, len) = (
            std::ptr::with_exposed_provenance(completion.id as usize),
            completion.outcome.unwrap_or(0),
        );
        // SAFETY: the buffer is this inlet's, and the adapter has filled no more than it.
        let mut bytes = unsafe { Payload::new(start, len as usize) };
        let header = bytes.take_word().and_then(Header::decode);
        let is_its = |inbound: &&mut Inbound<B>| {
            (inbound.qp_number, inbound.inbox) == (completion.qp, inbox) && !inbound.is_deaf
        };
        let inbound = header
            .and_then(|header| self.lanes.get_mut(header.seat as usize)?.as_mut().filter(is_its));
        let (Some(header), Some(inbound)) = (header, inbound) else {
            self.set_aside(arrival, header);
            return Flow::Continue;
        };
        let flow = match header.kind {
            Kind::Message => Some(handler.message(inbound.token, header.id, bytes)),
            Kind::Piece => inbound.place(header.id, bytes, handler).map(|()| Flow::Continue),
            _ => Some(Flow::Continue),
        };
        // The buffer is free before the peer can hear that it is.
        if let Err(error) = self.inboxes[inbox].recycle(completion.id, inbound.receives.as_ref()) {
            inbound.fail(error, &self.hub);
        }
        if flow.is_none() || !self.hub.borrow_mut().hear(header) {
            inbound.fail(malformed(&inbound.line), &self.hub);
        }
        flow.unwrap_or(Flow::Continue)
    }

    /// Deals with a completion that is not a message of a lane that is open.
    #[cold]
    fn set_aside(&mut self, arrival @ (inbox, completion): Arrival, header: Option<Header>) {
        let is_its =
            |inbound: &Inbound<B>| (inbound.qp_number, inbound.inbox) == (completion.qp, inbox);
        let was_closed = self.closed.iter().any(|(_, inbound)| is_its(inbound));
        match (self.lanes.iter_mut().flatten().find(|inbound| is_its(inbound)), completion.outcome)
        {
            // This side has stopped the queue pair, which flushes a receive queue of its own.
            (Some(inbound), Err(_))
                if self.hub.borrow_mut().lane(inbound.seat.number).is_none() => {}
            (Some(inbound), Err(fault)) => {
                let (peer, port) =
                    (inbound.line.session.peer, &self.inboxes[inbox].inlet.port.name);
                // The failure of a send tells more than the receives that it has flushed.
                while self.hub.borrow_mut().reap() > 0 {}
                inbound.fail(
                    fault.explain(format_args!("a receive from {peer}"), format_args!("on {port}")),
                    &self.hub,
                );
            }
            (Some(inbound), Ok(_)) => inbound.fail(malformed(&inbound.line), &self.hub),
            (None, _)
                if !was_closed
                    && header.is_some_and(|header| {
                        self.station.seats.has(header.seat as usize, completion.qp)
                    }) =>
            {
                return self.early.push(arrival);
            }
            (None, _) => {}
        }
        // A queue that takes no more buffers fails the next lane that receives.
        let _ = self.inboxes[inbox].recycle(completion.id, None);
    }

    /// Frees what closed lanes held. Returns whether that which is left could hold up other lanes.
    fn bury(&mut self) -> bool {
        let old = self.closed.iter().take_while(|(since, _)| since.elapsed() > AFTERMATH).count();
        if old > 0 {
            while self.poll() > 0 {}
            let is_old = |&(inbox, completion): &Arrival| {
                self.closed
                    .iter()
                    .take(old)
                    .any(|(_, closed)| (closed.qp_number, closed.inbox) == (completion.qp, inbox))
            };
            let stale: VecDeque<_>;
            (stale, self.arrivals) =
                std::mem::take(&mut self.arrivals).into_iter().partition(is_old);
            stale.into_iter().for_each(|arrival| self.set_aside(arrival, None));
            self.closed.drain(..old);
        }
        self.hub.borrow_mut().bury()
    }
}

fn malformed(line: &Line) -> Error {
    Error::new(Status::IoError, format!("{} sent a malformed message", line.session.peer))
}

impl<B: Backend> contract::Interface for Interface<B> {
    #[inline(never)]
    fn progress<H: Handler>(&mut self, handler: &mut H) -> usize {
        self.hub.borrow_mut().pump();
        if self.arrivals.is_empty() {
            self.poll();
        }
        let mut events = 0;
        while let Some(arrival) = self.arrivals.pop_front() {
            events += 1;
            if self.deliver(arrival, handler) == Flow::Pause {
                break;
            }
        }
        let mut hub = self.hub.borrow_mut();
        if hub.reap() + events > 0 {
            hub.pump();
        }
        events + std::mem::take(&mut hub.events)
    }

    fn tick(&mut self) {
        self.bury();
        // The handshake of some may have failed.
        self.retry_early();
        self.station.ports.iter().for_each(|port| port.device.cache.collect());
    }

    fn arm(&mut self) -> Rest {
        let needs_burial = self.bury();
        let mut is_armed = self.hub.borrow_mut().arm();
        for inbox in &mut self.inboxes {
            inbox.inlet.completions.channel.iter().for_each(|channel| channel.clear());
            is_armed &= inbox.completions.arm().is_ok();
        }
        // Only a completion that comes from now on raises an event.
        self.poll();
        let mut hub = self.hub.borrow_mut();
        hub.reap();
        hub.pump();
        if std::mem::take(&mut hub.events) > 0 || !self.arrivals.is_empty() {
            Rest::No
        } else if needs_burial || !is_armed {
            Rest::Briefly
        } else {
            Rest::Yes
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.station.events.as_ref().map(AsFd::as_fd)
    }

    fn drain<H: Handler>(&mut self, session: SessionId, handler: &mut H) -> bool {
        let Some(&seat) = self.seats.get(&session) else { return false };
        let mut hub = self.hub.borrow_mut();
        while hub.reap() > 0 {}
        hub.end(seat);
        drop(hub);
        while self.poll() > 0 {}
        while let Some(arrival) = self.arrivals.pop_front() {
            self.deliver(arrival, handler);
        }
        self.lanes[seat]
            .as_ref()
            .is_some_and(|inbound| !inbound.is_deaf && inbound.line.has_heard_goodbye())
    }

    fn close(&mut self, session: SessionId) {
        let Some(seat) = self.seats.remove(&session) else { return };
        let Some(inbound) = self.lanes[seat].take() else { return };
        let (mut hub, line) = (self.hub.borrow_mut(), &inbound.line);
        let flush = hub.with(seat, |lane, outboxes| {
            lane.messages.abandon();
            lane.accesses.abandon(Status::Canceled, &mut lane.tally);
            lane.flush(outboxes)
        });
        let patience = self
            .last_moment
            .map_or(LINGER, |moment| moment.saturating_duration_since(Instant::now()));
        let is_delivered = flush.map(|flush| match flush {
            Posted::Done => true,
            Posted::Pending(ticket) => {
                hub.wait(seat, patience, |lane, _| lane.tally.is_complete(ticket))
            }
        });
        let has_failed = hub.lane(seat).is_none_or(|lane| lane.has_failed);
        match is_delivered {
            Some(true) => line.say_goodbye(),
            Some(false) if !has_failed && !line.has_ended() => {
                let peer = line.session.peer;
                ucs::warn!("messages to {peer} may be lost: its adapter has not acknowledged them");
            }
            _ => {}
        }
        hub.end(seat);
        inbound.device.alarms.clear(session);
        self.closed.push_back((Instant::now(), inbound));
    }
}
