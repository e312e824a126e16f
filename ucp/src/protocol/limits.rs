//! What a peer can make a worker hold beside its budget, and what becomes of one that asks for more.
//!
//! A sender keeps well within the limits, so only a peer that breaks the protocol meets them.

use ucs::{Error, Status};
use uct::Flow;

use super::Fault;
use crate::engine::{EndpointKey, Peer, Sender, State};

/// The requests to one peer that await its answer. Later ones wait in the queue.
const MOST_OUTSTANDING: usize = 1 << 18;
/// The most offers and accesses that are held for one peer, and the most notes that it has not read.
const MOST_HELD: usize = 2 * MOST_OUTSTANDING;
/// The endpoints that a worker makes by itself for one peer's streams and replies.
const MOST_CHANNELS: usize = 1 << 16;
/// They are counted each time that this many more were made.
const CHANNELS_PER_COUNT: u16 = 1 << 10;

impl Fault {
    /// What one worker, the culprit, has done to another.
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

    /// Has the connection ended, once the transports are no longer borrowed.
    #[cold]
    pub fn condemn(&mut self, fault: Fault, state: &mut State) -> Flow {
        if !self.is_doomed {
            let error = fault.explain(&self.title(), "this worker");
            ucs::warn!("{error}; the connection is ended");
            self.work.make().fault = Some(fault);
            self.fail_soon(error, state);
        }
        Flow::Pause
    }

    /// The peer ends the connection, for what this worker has sent.
    #[cold]
    pub fn hear_expulsion(&mut self, fault: Fault, state: &mut State) {
        let why = fault.explain("this worker", "it");
        let text = format!("{} has ended the connection: {why}", self.title());
        self.fail_soon(Error::new(why.status(), text), state);
    }

    /// Why the connection must end, if it must.
    pub fn doom(&self) -> Option<Error> {
        self.work.get()?.doom.clone()
    }

    /// What the peer has done to bring that about.
    pub fn fault(&self) -> Option<Fault> {
        self.work.get()?.fault
    }

    pub fn fail_soon(&mut self, error: Error, state: &mut State) {
        (self.work.make().doom, self.is_doomed) = (Some(error), true);
        // Without credit, whatever else it has sent is refused too.
        state.budget.reclaim(&std::mem::take(&mut self.allowance));
        self.single_limit = 0;
        state.attend(self);
    }

    /// Whether one more request may await the peer's answer.
    #[inline]
    pub fn may_ask(&self) -> bool {
        !self.work.has(|work| work.awaiting.count() >= MOST_OUTSTANDING)
    }

    /// Counts in an offer or an access that is held for the peer.
    #[inline]
    pub fn hold_one(&mut self, state: &mut State) {
        self.held += 1;
        self.check_held(self.held as usize, state);
    }

    #[inline]
    pub fn check_held(&mut self, count: usize, state: &mut State) {
        if count > MOST_HELD {
            self.condemn(Fault::Excess, state);
        }
    }

    /// The endpoint that is [paired](crate::endpoint::Endpoints::pair) with one of the peer's channels.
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
            let uninvited = all.filter(|(_, record)| !record.is_owned && !record.is_widowed);
            if self.channels.is_multiple_of(CHANNELS_PER_COUNT) && uninvited.count() > MOST_CHANNELS
            {
                self.condemn(Fault::Excess, state);
            }
        }
        Some(key)
    }

    /// Drops the offers of a peer that has made too many. Those of any other stay, to fail their receives.
    pub fn drop_excess(&self, state: &mut State) {
        if self.fault() != Some(Fault::Excess) {
            return;
        }
        for message in state.matcher.take_unexpected() {
            match message.sender {
                Sender::Offer(_) if message.peer == self.key => state.discard(message),
                _ => state.matcher.keep(message),
            }
        }
    }
}
