//! Deposits: rendezvous whose data the receiver fetches into its own memory, before any receive has
//! matched them. That completes a send that [must not wait](super::Reason) for its receive.
//!
//! A deposit counts against the budget. The record of the RTS keeps its place among the unexpected
//! messages or in its stream, and from then on stands for the deposit.

use std::collections::BTreeMap;

use slotmap::SlotMap;
use ucs::Status;

use super::{Reason, Rts, charge};
use crate::engine::internal::{self, Purpose};
use crate::engine::{Core, DepositKey, Peer, PeerKey, Sender, State, Stored};
use crate::request::{Active, Data, Task};

/// The end of a deposit: its data, as far as there is any, and the status and cause for its
/// receive.
pub(crate) type Fetched = (Option<Stored>, (Status, u32));

enum Deposit {
    /// Its data is on its way, and a receive may have matched it.
    Coming(Option<Active>),
    Settled(Fetched),
}

#[derive(Default)]
pub(crate) struct Deposits {
    all: SlotMap<DepositKey, Deposit>,
    /// The active messages that came as an RTS for lack of credit, by peer and id. The application
    /// holds their records, so changes are kept here until it gives them back.
    messages: BTreeMap<(PeerKey, u64), Sender>,
}

impl Deposits {
    /// A deposit whose data is on its way.
    pub fn open(&mut self) -> DepositKey {
        self.all.insert(Deposit::Coming(None))
    }

    pub fn keys(&self) -> Vec<DepositKey> {
        self.all.keys().collect()
    }

    /// Lets the RTS of an active message be deposited while the application holds its record.
    pub fn track(&mut self, peer: PeerKey, rts: Rts) {
        self.messages.insert((peer, rts.id), Sender::Rts(rts));
    }

    /// Brings the record of a message up to date, as it comes back from the application.
    #[inline]
    pub fn refresh(&mut self, message: &mut Stored) {
        if let Sender::Rts(rts) = message.sender
            && let Some(sender) = self.messages.remove(&(message.peer, rts.id))
        {
            message.sender = sender;
        }
    }

    pub fn has_waiting_messages(&self) -> bool {
        self.messages.values().any(|sender| matches!(sender, Sender::Rts(_)))
    }

    /// Takes a deposit's data, unless that is still on its way.
    pub fn take_settled(&mut self, key: DepositKey) -> Option<Fetched> {
        if let Some(Deposit::Coming(_)) = self.all.get(key) {
            return None;
        }
        match self.all.remove(key) {
            Some(Deposit::Settled(fetched)) => Some(fetched),
            _ => Some((None, (Status::Canceled, 0))),
        }
    }

    /// Takes back the receive that waits for a deposit.
    pub fn unclaim(&mut self, key: DepositKey) -> Option<Active> {
        if let Deposit::Coming(receive) = self.all.get_mut(key)? { receive.take() } else { None }
    }
}

impl Peer {
    /// Starts to fetch the data of an RTS that the worker holds, if the budget has room. Returns
    /// what replaces the RTS in the message's record.
    pub fn deposit(&mut self, rts: Rts, state: &mut State) -> Option<Sender> {
        if self.has_ended(rts.channel, state) || !state.budget.reserve(charge(rts.len)) {
            return None;
        }
        let whole = self.hold_paid(rts.len, [][..].into(), state).ok()?;
        let (key, data) = (state.deposits.open(), Data::contiguous(whole.data(), rts.len));
        // SAFETY: `data` is the payload of `whole`, which the purpose keeps alive.
        let mut request =
            unsafe { internal::request(Purpose::Deposit(key, whole), data, Task::Committed) };
        request.receive_from(rts.channel);
        self.held -= 1;
        self.accept(request, rts, state);
        Some(Sender::Deposit(key, rts.len))
    }

    /// Deposits a held message if its sender expects that. Returns false if there is no room for
    /// it.
    pub fn deposit_if_expected(&mut self, sender: &mut Sender, state: &mut State) -> bool {
        match *sender {
            Sender::Rts(rts)
                if rts.reason.expects_buffering() && !self.has_ended(rts.channel, state) =>
            {
                self.deposit(rts, state).map(|deposit| *sender = deposit).is_some()
            }
            _ => true,
        }
    }

    /// The peer is closing its endpoint on `channel`, and may exit when that is done.
    #[cold]
    pub fn handle_deposit(&mut self, channel: u64, state: &mut State) {
        if self.held == 0 && state.shortage.deadline().is_none() {
            return;
        }
        let (mut matcher, mut has_room) = (std::mem::take(&mut state.matcher), true);
        matcher.update_senders(|peer, sender| {
            if let Sender::Rts(rts) = sender
                && (peer, rts.channel) == (self.key, channel)
                && rts.reason != Reason::Synchronous
            {
                rts.reason = Reason::NoCredit;
                has_room &= self.deposit_if_expected(sender, state);
            }
        });
        state.matcher = matcher;
        if !has_room || state.shortage.deadline().is_some() {
            state.shortage.is_closing = true;
            state.shortage.note_held_back();
        }
    }
}

impl Core {
    /// Deposits every RTS whose sender expects that. Returns whether there was room for them all.
    pub fn deposit_waiting_sends(&mut self) -> bool {
        let (Self { peers, state, .. }, mut has_room) = (self, true);
        let mut update = |peer: PeerKey, sender: &mut Sender, state: &mut State| {
            if let Some(peer) = peers.get_mut(peer) {
                has_room &= peer.deposit_if_expected(sender, state);
            }
        };
        let mut matcher = std::mem::take(&mut state.matcher);
        matcher.update_senders(|peer, sender| update(peer, sender, state));
        state.matcher = matcher;
        let mut messages = std::mem::take(&mut state.deposits.messages);
        messages.iter_mut().for_each(|(&(peer, _), sender)| update(peer, sender, state));
        state.deposits.messages = messages;
        state.update_stream_senders(update);
        has_room
    }
}

impl State {
    /// The data of a deposit has come, or will not.
    pub fn settle_deposit(&mut self, key: DepositKey, fetched: Fetched) {
        let Some(deposit) = self.deposits.all.get_mut(key) else {
            return self.discard_fetched(fetched);
        };
        if let Deposit::Coming(Some(request)) =
            std::mem::replace(deposit, Deposit::Settled(fetched))
        {
            self.claim_deposit(key, request);
        }
    }

    /// Completes a receive that has matched a deposit, now or when the data has come.
    pub fn claim_deposit(&mut self, key: DepositKey, mut request: Active) {
        let Some((whole, (status, cause))) = self.deposits.take_settled(key) else {
            request.task = Task::Claiming(key);
            self.deposits.all[key] = Deposit::Coming(Some(request));
            return;
        };
        request.task = Task::Committed;
        if status.is_error() {
            (request.outcome, request.cause) = (status, cause);
        }
        if let Some(whole) = whole {
            request.store(whole.bytes().into());
            self.discard(whole);
        }
        self.complete(request);
    }

    /// Gives up a deposit that no receive has matched.
    #[cold]
    pub fn drop_deposit(&mut self, key: DepositKey) {
        if let Some(Deposit::Settled(fetched)) = self.deposits.all.remove(key) {
            self.discard_fetched(fetched);
        }
    }

    fn discard_fetched(&mut self, (whole, _): Fetched) {
        if let Some(whole) = whole {
            self.discard(whole);
        }
    }
}
