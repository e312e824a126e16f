//! The receiving side of TCP: which sockets are read directly, and which are left to the event set.
//!
//! Reading a socket finds a message sooner than asking the event set and then reading. So the few
//! lanes that received data last are *hot*, and are read whenever progress comes by. The event set
//! is asked about the others, at most every few microseconds while they are quiet.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ucs::event::{EventSet, Interest};
use ucs::sync::{Owner, Visitor};
use ucs::time::{self, Ticks};
use ucs::{Error, Result, Status};

use super::Endpoint;
use super::endpoint::{ActiveLanes, SharedSender, Window, Windows};
use super::receiver::{Malformed, Read, Receiver};
use super::sender::Sender;
use crate::api::{self, Capabilities, PeerId, Position, Rest, SessionId, Sink};
use crate::cm::{Command, LaneHandle, NewLane, Session, Socket};
use crate::session::{Control, Sequence};

const MAX_HOT: usize = 2;
const TICKS_PER_UNWATCH: u32 = 10;
/// How long hot sockets are not read once they are empty. A read takes the socket's lock, and the
/// kernel's delivery of the next packet waits for that.
const HOT_PAUSE_NANOS: u64 = 400;
/// How many progress calls in a row may write without reading lanes that were last found empty.
const MOST_SKIPPED_READS: u8 = 7;
const QUIET_POLL_NANOS: u64 = 3_000;

/// Both halves of a new lane.
pub(crate) struct Opened {
    pub(super) socket: Option<Arc<Socket>>,
    pub(super) sender: Owner<Sender>,
    pub(super) handle: Option<Visitor<Sender>>,
    pub(super) capabilities: Capabilities,
}

impl NewLane for Opened {
    fn take_handle(&mut self) -> Option<Box<dyn LaneHandle>> {
        Some(Box::new(self.handle.take()?))
    }
}

/// The receiving half of a lane.
struct Inbound {
    /// `None` from the end of one socket until the next.
    socket: Option<Arc<Socket>>,
    receiver: Receiver,
    shared: Rc<SharedSender>,
    has_read_since_tick: bool,
    hot_ticks: u32,
    /// What the event set reports of the socket.
    interest: Option<Interest>,
}

impl Inbound {
    fn watch(&mut self, events: &EventSet, interest: Option<Interest>) -> Result<()> {
        let Some(socket) = self.socket.as_ref().filter(|_| self.interest != interest) else {
            return Ok(());
        };
        match interest {
            Some(interest) => events.watch(&**socket, interest, self.shared.session.id)?,
            None => events.forget(&**socket),
        }
        self.interest = interest;
        Ok(())
    }

    /// Like `watch`, but a failure ends the session, whose messages would otherwise go unnoticed.
    fn must_watch(&mut self, events: &EventSet, interest: Option<Interest>) {
        if let Err(error) = self.watch(events, interest) {
            self.shared.session.end(error);
        }
    }

    /// Watches each socket of the lane for what the lane waits for there.
    fn arm(&mut self, events: &EventSet, watched_rails: &mut Vec<Arc<Socket>>) {
        let session = &self.shared.session;
        let awaited = self.receiver.awaited_rails().filter_map(|id| session.rail(id));
        let mut rails: Vec<_> = awaited.map(|rail| (rail, Interest::Read)).collect();
        let writes = self.shared.active.get()
            && self.shared.with(|sender| {
                let blocked = sender.striping.iter().flat_map(|striping| striping.blocked());
                rails.extend(
                    blocked.filter(|_| sender.socket.is_some()).map(|it| (it, Interest::Write)),
                );
                !sender.waits_for_rails()
            });
        for (rail, interest) in rails {
            match events.watch(&*rail, interest, session.id) {
                Ok(()) => watched_rails.push(rail),
                Err(error) => session.end(error),
            }
        }
        let interest = match (self.receiver.waits_for_rails(), writes) {
            (false, false) => Some(Interest::Read),
            (false, true) => Some(Interest::ReadWrite),
            (true, true) => Some(Interest::Write),
            (true, false) => None,
        };
        self.must_watch(events, interest);
    }

    fn drop_socket(&mut self, events: &EventSet) -> Option<Arc<Socket>> {
        self.must_watch(events, None);
        self.socket.take()
    }

    /// Reads and delivers once, and returns whether there was anything.
    #[inline]
    fn poll<H: Sink>(&mut self, common: &mut Common, handler: &mut H) -> bool {
        let Some(socket) = &self.socket else { return false };
        let receiver = &mut self.receiver;
        let read = if receiver.paused {
            Read::Bytes
        } else if !receiver.is_busy() {
            receiver.read(socket, &mut common.spare, handler)
        } else {
            let own = match receiver.waits_for_rails() {
                true => Read::Nothing,
                false => receiver.read(socket, &mut common.spare, handler),
            };
            own.max(receiver.read_rails(&self.shared.session, handler))
        };
        if receiver.has_read_departure(self.shared.session.agreed) {
            self.shared.with(|sender| sender.peer_is_leaving = true);
        }
        let outcome = if read == Read::Bytes { receiver.deliver(handler) } else { Ok(()) };
        receiver.return_buffer(&mut common.spare);
        if read == Read::Nothing {
            return false;
        }
        self.has_read_since_tick = true;
        match outcome.and_then(|()| self.exchange_acks(&common.active)) {
            Ok(()) if read == Read::Bytes && !self.receiver.goodbye => {}
            outcome => self.finish(&common.events, outcome.is_err()),
        }
        true
    }

    #[inline]
    fn exchange_acks(&mut self, active: &ActiveLanes) -> Result<(), Malformed> {
        if let Some(count) = self.receiver.sequence.take_ack() {
            self.shared.with(|sender| sender.control(Control::Ack, count));
            self.shared.activate(active);
        }
        match self.receiver.peer_has.take() {
            Some(count) if !self.shared.with(|s| s.closed || s.log.acknowledge(count)) => {
                Err(Malformed)
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn finish(&mut self, events: &EventSet, malformed: bool) {
        self.receiver.stop();
        let (socket, session) = (self.drop_socket(events), &self.shared.session);
        if malformed {
            self.receiver.forget_departure();
            let why = format!("{} sent a malformed frame", session.peer);
            session.end(Error::new(Status::IoError, why));
        } else if self.receiver.is_complete() || session.has_remainder() {
            session.end(Status::ConnectionReset.into());
        } else if let Some(socket) = socket {
            // The service thread sees the shutdown, and finds out whether the peer is still alive.
            let _ = socket.shutdown(Shutdown::Both);
            session.command(Command::Watch);
        }
    }
}

struct Common {
    events: EventSet,
    active: ActiveLanes,
    spare: Vec<u8>,
}

pub(crate) struct Interface {
    /// The hot lanes. Those past `MAX_HOT` are here only until their buffers hold no whole frame.
    hot: Vec<Inbound>,
    quiet: HashMap<SessionId, Inbound>,
    common: Common,
    /// The rails that are in the event set, from an `arm` until the next one or the next tick.
    watched_rails: Vec<Arc<Socket>>,
    /// When the hot sockets were last read, if all were empty.
    emptied_at: Option<Ticks>,
    skipped_reads: u8,
    last_quiet_poll: Ticks,
    quiet_poll_interval: u64,
    wakeup: bool,
    windows: Rc<Windows>,
}

impl Interface {
    pub fn new(wakeup: bool, windows: Rc<Windows>) -> Result<Self> {
        Ok(Self {
            hot: Vec::new(),
            quiet: HashMap::new(),
            common: Common { events: EventSet::new()?, active: Rc::default(), spare: Vec::new() },
            watched_rails: Vec::new(),
            emptied_at: None,
            skipped_reads: 0,
            last_quiet_poll: Ticks::default(),
            quiet_poll_interval: time::roughly(QUIET_POLL_NANOS),
            wakeup,
            windows,
        })
    }

    pub fn adopt(&mut self, opened: Opened, session: &Session) -> Result<Endpoint> {
        let sender = RefCell::new(opened.sender);
        let shared =
            Rc::new(SharedSender { sender, active: Cell::new(false), session: session.clone() });
        let mut inbound = Inbound {
            socket: opened.socket,
            receiver: Receiver::default(),
            shared: shared.clone(),
            has_read_since_tick: false,
            hot_ticks: 0,
            interest: None,
        };
        inbound.watch(&self.common.events, Some(Interest::Read))?;
        self.quiet.insert(session.id, inbound);
        self.last_quiet_poll = Ticks::default();
        let window = Window::new(&self.windows);
        Ok(Endpoint::new(shared, self.common.active.clone(), opened.capabilities, window))
    }

    /// Whether progress has anything to look at.
    #[inline(always)]
    pub fn is_in_use(&self) -> bool {
        !self.hot.is_empty() || !self.quiet.is_empty()
    }

    pub fn reconnect<H: Sink>(&mut self, session: SessionId, socket: Arc<Socket>, handler: &mut H) {
        // What a flush has delivered to the old socket is not sent again if the peer exits now.
        api::Interface::drain(self, session, handler);
        let Some(mut inbound) = self.take(session) else { return };
        inbound.drop_socket(&self.common.events);
        inbound.socket = Some(socket);
        inbound.receiver.restart();
        inbound.must_watch(&self.common.events, Some(Interest::Read));
        inbound.shared.activate(&self.common.active);
        self.quiet.insert(session, inbound);
    }

    /// Writes what is waiting, and returns the peers whose hosts do not have all that was sent.
    pub fn undelivered(&mut self) -> Vec<PeerId> {
        let lanes = self.hot.iter().chain(self.quiet.values()).map(|lane| &lane.shared);
        let undelivered = lanes.filter(|shared| {
            shared.with(|sender| {
                sender.write();
                !sender.is_delivered()
            })
        });
        undelivered.map(|shared| shared.session.peer).collect()
    }

    fn unwatch_rails(&mut self) {
        self.watched_rails.drain(..).for_each(|rail| self.common.events.forget(&*rail));
    }

    fn take(&mut self, session: SessionId) -> Option<Inbound> {
        let hot = self.hot.iter().position(|inbound| inbound.shared.session.id == session);
        hot.map(|index| self.hot.remove(index)).or_else(|| self.quiet.remove(&session))
    }

    fn cool(&mut self, from: usize, selected: impl Fn(&mut Inbound) -> bool) {
        for mut inbound in
            self.hot.extract_if(from.., |lane| !lane.receiver.is_busy() && selected(lane))
        {
            inbound.must_watch(&self.common.events, Some(Interest::Read));
            self.quiet.insert(inbound.shared.session.id, inbound);
        }
    }

    /// Writes for the lanes that have sent, which ends their bursts. Returns how many of them wrote
    /// anything.
    #[inline]
    fn write_backlogs(&mut self) -> usize {
        let mut events = 0;
        self.common.active.borrow_mut().retain(|shared| {
            let has_backlog = shared.with(|sender| {
                let before = sender.log.cursor;
                let has_backlog = !sender.write();
                events += usize::from(sender.log.cursor != before);
                has_backlog
            });
            shared.active.set(has_backlog);
            has_backlog
        });
        events
    }

    #[inline(never)]
    fn serve<H: Sink>(&mut self, handler: &mut H) -> usize {
        let mut events = self.write_backlogs();
        // A sender that waits for each send would otherwise pay for an empty read with each write.
        if events > 0 && self.emptied_at.is_some() && self.skipped_reads < MOST_SKIPPED_READS {
            self.skipped_reads += 1;
        } else if self.emptied_at.is_none_or(|then| then.has_aged(time::roughly(HOT_PAUSE_NANOS))) {
            let hot = self.hot.iter_mut();
            let found: usize =
                hot.map(|lane| usize::from(lane.poll(&mut self.common, handler))).sum();
            self.emptied_at = (found == 0 && !self.hot.is_empty()).then(Ticks::now);
            (events, self.skipped_reads) = (events + found, 0);
        }
        if self.hot.len() > MAX_HOT {
            self.cool(MAX_HOT, |_| true);
        }
        if !self.quiet.is_empty() && self.last_quiet_poll.has_aged(self.quiet_poll_interval) {
            let found = self.poll_quiet(handler);
            self.last_quiet_poll = if found > 0 { Ticks::default() } else { Ticks::now() };
            events += found;
        }
        if events > 0 {
            self.write_backlogs();
        }
        events
    }

    fn poll_quiet<H: Sink>(&mut self, handler: &mut H) -> usize {
        let mut events = 0;
        for event in self.common.events.wait(Some(Duration::ZERO)).into_iter().flatten() {
            let Some(inbound) = self.quiet.get_mut(&event.token) else { continue };
            let found = inbound.poll(&mut self.common, handler);
            events += usize::from(found);
            let has_room = self.hot.len() < MAX_HOT;
            // Out of the event set, a socket spares the kernel a callback for each packet.
            let interest = (self.wakeup || !found || !has_room).then_some(Interest::Read);
            inbound.must_watch(&self.common.events, interest);
            if found && (has_room || inbound.receiver.is_busy()) {
                self.hot.extend(self.quiet.remove(&event.token));
                self.emptied_at = None;
            }
        }
        events
    }
}

impl api::Interface for Interface {
    #[inline(always)]
    fn progress<H: Sink>(&mut self, handler: &mut H) -> usize {
        if self.is_in_use() { self.serve(handler) } else { 0 }
    }

    fn tick(&mut self) {
        self.unwatch_rails();
        self.cool(0, |inbound| !std::mem::take(&mut inbound.has_read_since_tick));
        for inbound in self.hot.iter_mut().filter(|lane| !self.wakeup && lane.socket.is_some()) {
            // The socket is in the event set if the worker was armed for the service thread.
            inbound.must_watch(&self.common.events, None);
            if inbound.hot_ticks.is_multiple_of(TICKS_PER_UNWATCH) {
                inbound.shared.session.command(Command::Unwatch);
            }
            inbound.hot_ticks = inbound.hot_ticks.wrapping_add(1);
        }
    }

    fn arm(&mut self) -> Rest {
        if self.hot.iter().any(|inbound| inbound.receiver.paused) || self.write_backlogs() > 0 {
            return Rest::No;
        }
        (self.emptied_at, self.last_quiet_poll) = (None, Ticks::default());
        self.unwatch_rails();
        let (events, rails) = (&self.common.events, &mut self.watched_rails);
        self.hot.iter_mut().for_each(|inbound| inbound.arm(events, rails));
        for shared in self.common.active.borrow().iter() {
            if let Some(inbound) = self.quiet.get_mut(&shared.session.id) {
                inbound.arm(events, rails);
            }
        }
        Rest::Yes
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.common.events.as_fd())
    }

    fn drain<H: Sink>(&mut self, session: SessionId, handler: &mut H) -> bool {
        let Some(inbound) = self.take(session) else { return false };
        // The lane stays in a table where `close` finds it, even if the handler panics.
        let inbound = self.quiet.entry(session).or_insert(inbound);
        // After this, reads end with what has arrived, even if the peer goes on sending.
        if let Some(socket) = &inbound.socket {
            _ = socket.shutdown(Shutdown::Both);
        }
        while inbound.poll(&mut self.common, handler) {}
        if let Some(bytes) = inbound.shared.session.take_remainder() {
            inbound.receiver.deliver_remainder(bytes, handler);
            inbound.shared.session.end(Status::ConnectionReset.into());
        }
        inbound.receiver.is_complete()
    }

    fn close(&mut self, session: SessionId) {
        let Some(mut inbound) = self.take(session) else { return };
        self.unwatch_rails();
        if self.hot.is_empty() && self.quiet.is_empty() {
            self.common.spare = Vec::new();
        }
        inbound.shared.with(|sender| {
            sender.control(Control::Goodbye, inbound.shared.session.agreed);
            sender.write();
            sender.close();
        });
        self.common.active.borrow_mut().retain(|shared| !Rc::ptr_eq(shared, &inbound.shared));
        if let Some(socket) = inbound.drop_socket(&self.common.events) {
            // Closing a socket with unread bytes resets it, which could overtake the goodbye.
            let _ = socket.recv(&mut [MaybeUninit::uninit(); 4096]);
        }
    }

    fn start(&mut self, session: SessionId, Position { token, delivered }: Position) {
        if let Some(Inbound { receiver, .. }) = self.quiet.get_mut(&session) {
            (receiver.token, receiver.sequence) = (token, Sequence::after(delivered));
        }
    }

    fn stop<H: Sink>(&mut self, session: SessionId, _: &mut H) -> Option<Position> {
        let mut inbound = self.take(session)?;
        inbound.drop_socket(&self.common.events);
        let Receiver { token, sequence, .. } = inbound.receiver;
        Some(Position { token, delivered: sequence.delivered() })
    }
}
