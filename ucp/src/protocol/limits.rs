//! What a peer can make a worker hold beside its budget, and what becomes of one that asks for
//! more.
//!
//! A sender keeps within a *window* of rendezvous requests that await their receives, and the
//! receiver grows that window when a [shortage](super::shortage) calls for it. So only a peer that
//! breaks the protocol meets the limits here.

use ucs::{Error, Status};
use uct::Flow;

use super::{ControlMessage, Fault, Handled, Limit};
use crate::engine::{DATA_OFFSET, EndpointKey, Peer, Sender, State};

/// The rendezvous requests and synchronous sends that may await one peer's receives, until the
/// window grows.
pub(super) const FIRST_WINDOW: u32 = 1 << 18;
/// The accesses that await one peer's answer. Later ones wait in the queue.
const MOST_ACCESSES: u32 = 1 << 17;
/// The most rendezvous requests and accesses that are held for one peer, and the most control
/// messages that it has not read, while no window has grown.
const MOST_HELD: usize = 2 * FIRST_WINDOW as usize;
/// The endpoints that a worker makes by itself for one peer's streams and replies.
const MOST_CHANNELS: usize = 1 << 16;
/// A peer's endpoints are counted each time that this many more were made.
const CHANNELS_PER_COUNT: u16 = 1 << 10;

/// The two windows of a connection. Most peers never fill one, and then this allocates nothing.
#[derive(Default)]
pub(crate) struct Window(Option<Box<WindowState>>);

impl std::ops::Deref for Window {
    type Target = WindowState;

    #[inline]
    fn deref(&self) -> &WindowState {
        self.0.as_deref().unwrap_or(&WindowState::FIRST)
    }
}

pub(crate) struct WindowState {
    /// What the peer has added to this worker's window.
    received: u32,
    /// The most by which this worker's own sends have passed the first window. Each can add a
    /// control message to the queue, for which the peer is not to blame.
    pub excess: usize,
    /// What this worker has added to the peer's window.
    pub granted: u32,
    /// The places that the headers of this worker's rendezvous active messages take, beyond one
    /// each.
    pub headers: u32,
    /// The peer knows that this worker's next send waits for the window.
    pub has_reported: bool,
    /// The peer's next send waits for its window.
    pub is_peer_stalled: bool,
}

impl WindowState {
    const FIRST: Self = Self {
        received: 0,
        excess: 0,
        granted: 0,
        headers: 0,
        has_reported: false,
        is_peer_stalled: false,
    };
}

impl Window {
    /// The state, to be changed.
    #[cold]
    pub fn make(&mut self) -> &mut WindowState {
        self.0.get_or_insert_with(|| Box::new(WindowState::FIRST))
    }

    /// The receiver's memory for this many places.
    pub fn memory(places: u32) -> usize {
        places as usize * DATA_OFFSET
    }

    /// The places that the header of an active message takes.
    pub fn places(header_len: u16) -> u32 {
        u32::from(header_len) / DATA_OFFSET as u32
    }
}

impl Fault {
    /// Makes the error that says what one worker, the culprit, has done to the other.
    fn explain(self, culprit: &str, victim: &str) -> Error {
        match self {
            Self::Malformed => {
                Error::new(Status::IoError, format!("{culprit} does not keep to the protocol"))
            }
            Self::NoMemory => Error::new(
                Status::NoMemory,
                format!("{victim} cannot hold a message from {culprit}: out of memory"),
            ),
            Self::Excess => Error::new(
                Status::ExceedsLimit,
                format!(
                    "{culprit} has made {victim} hold more than {MOST_HELD} requests or unread \
                     answers, or {MOST_CHANNELS} endpoints"
                ),
            ),
        }
    }
}

impl Peer {
    fn title(&self) -> String {
        self.id().map(|id| id.to_string()).unwrap_or_default()
    }

    /// Marks the connection to be ended for the peer's fault, once the transports are not borrowed.
    #[cold]
    pub fn reject(&mut self, fault: Fault, state: &mut State) -> Flow {
        if !self.has_pending_error {
            let error = fault.explain(&self.title(), "this worker");
            ucs::warn!("{error}; the connection is ended");
            self.work.make().fault = Some(fault);
            self.fail_soon(error, state);
        }
        Flow::Pause
    }

    /// The peer ends the connection, for what this worker has sent.
    #[cold]
    pub fn handle_fault_report(&mut self, fault: Fault, state: &mut State) {
        let why = fault.explain("this worker", "it");
        let text = format!("{} has ended the connection: {why}", self.title());
        self.fail_soon(Error::new(why.status(), text), state);
    }

    /// Why the connection must end, if it must.
    pub fn pending_error(&self) -> Option<Error> {
        self.work.get()?.pending_error.clone()
    }

    /// The peer's fault that caused the pending error, if any.
    pub fn fault(&self) -> Option<Fault> {
        self.work.get()?.fault
    }

    pub fn fail_soon(&mut self, error: Error, state: &mut State) {
        (self.work.make().pending_error, self.has_pending_error) = (Some(error), true);
        // Without credit, whatever else the peer has sent is refused too.
        state.budget.reclaim(&std::mem::take(&mut self.allowance));
        self.single_limit = 0;
        state.schedule(self);
    }

    /// Whether one more access may await the peer's answer.
    #[inline]
    pub fn may_access(&self) -> bool {
        self.accesses.in_flight < MOST_ACCESSES
    }

    /// Whether one more send may await a receive. If not, the peer is told.
    #[inline]
    pub fn may_send_rts(&mut self, state: &mut State) -> bool {
        let named = self.work.get().map_or(0, |work| work.awaiting.count());
        let used = named - self.accesses.in_flight as usize + self.window.headers as usize;
        if self.window.0.is_none() && used < FIRST_WINDOW as usize {
            return true;
        }
        let window = self.window.make();
        window.excess = window.excess.max(used.saturating_sub(FIRST_WINDOW as usize));
        let has_room = used < FIRST_WINDOW as usize + window.received as usize;
        if !std::mem::replace(&mut window.has_reported, !has_room) && !has_room {
            self.send_control(ControlMessage::Stalled(Limit::Window), state);
        }
        has_room
    }

    pub fn handle_window_growth(&mut self, count: u32) {
        let window = self.window.make();
        (window.received, window.has_reported) = (window.received.saturating_add(count), false);
    }

    /// Gives back what the window has grown by, once no send awaits a receive.
    pub fn return_idle_window(&mut self, state: &mut State) {
        if self.window.received > 0 && self.is_idle() {
            let window = self.window.make();
            let count = std::mem::take(&mut window.received);
            window.excess = 0;
            self.send_control(ControlMessage::ShrinkWindow(count), state);
        }
    }

    pub fn handle_window_return(&mut self, count: u32, state: &mut State) -> Handled {
        self.window.make().granted =
            self.window.granted.checked_sub(count).ok_or(Fault::Malformed)?;
        state.shortage.give_back(Window::memory(count));
        Ok(())
    }

    /// Counts an RTS or an access that is held for the peer.
    #[inline]
    pub fn hold_one(&mut self, state: &mut State) {
        self.held += 1;
        self.check_held(self.held as usize, state);
    }

    #[inline]
    pub fn check_held(&mut self, count: usize, state: &mut State) {
        if count > MOST_HELD + self.window.granted as usize {
            self.reject(Fault::Excess, state);
        }
    }

    /// The endpoint that is [paired](crate::endpoint::Endpoints::pair) with one of the peer's
    /// channels.
    pub fn counterpart(
        &mut self,
        channel: u64,
        even_if_closed: bool,
        state: &mut State,
    ) -> Option<EndpointKey> {
        let (address, before) = (&self.identity.as_ref()?.1, state.endpoints.count());
        let key = state.endpoints.pair(address, channel, even_if_closed)?;
        if state.endpoints.count() > before {
            self.channels = self.channels.wrapping_add(1);
            let all = state.endpoints.of_peer(address.id());
            let uninvited =
                all.filter(|(_, record)| !record.is_owned && !record.is_counterpart_closed);
            if self.channels.is_multiple_of(CHANNELS_PER_COUNT) && uninvited.count() > MOST_CHANNELS
            {
                self.reject(Fault::Excess, state);
            }
        }
        Some(key)
    }

    /// Drops the rendezvous requests of a peer that has sent too many. After any other error they
    /// stay, so that the receives that match them fail.
    pub fn drop_excess(&self, state: &mut State) {
        if self.fault() != Some(Fault::Excess) {
            return;
        }
        let is_rts = |sender| matches!(sender, Sender::Rts(_));
        let rts_list = state.matcher.take_all(|held| held.peer == self.key && is_rts(held.sender));
        rts_list.for_each(|rts| state.discard(rts));
    }
}
