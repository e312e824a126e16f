//! Deposits: a rendezvous whose sender closes its endpoint before a receive has matched it.
//!
//! The sender may exit once its close is complete, and the receive may never come. So the receiver
//! fetches the data into its own memory, if its budget has room. The record of the offer keeps its
//! place among the unexpected messages, and from then on stands for the deposit.

use ucs::Status;

use crate::engine::internal::{self, Purpose};
use crate::engine::{DepositKey, EndpointKey, Peer, Sender, State, Stored};
use crate::protocol::{Note, charge};
use crate::request::{Active, Data, Remote, Stage, TagKind, Task, What};

pub(crate) enum Deposit {
    /// Its data is on its way.
    Coming,
    /// The same, and a receive has matched it.
    Claimed(Active),
    /// Its data is here, or it has failed with this status and cause.
    Settled(Result<Stored, (Status, u32)>),
}

impl Peer {
    /// Asks the peer to take the unmatched offers of an endpoint that closes.
    #[cold]
    pub fn deposit_offers(&mut self, endpoint: EndpointKey, state: &mut State) {
        let note = |request: &Active| match &request.task {
            Task::Remote(Remote { id, stage: Stage::Offered, what: What::Tag(kind), .. })
                if request.belongs_to(endpoint) && *kind != TagKind::Synchronous =>
            {
                Some(Note::Deposit { id: *id, tag: request.tag })
            }
            _ => None,
        };
        let awaiting = self.work.make().awaiting.places();
        let notes: Vec<_> = awaiting.filter_map(|place| note(place.as_ref()?)).collect();
        notes.into_iter().for_each(|note| self.note(note, state));
    }

    /// If there is no room for it, the message stays an offer.
    #[cold]
    pub fn hear_deposit(&mut self, id: u64, tag: u64, state: &mut State) -> Option<()> {
        let Sender::Offer(offer) = *state.matcher.sender_of(self.key, id, tag)? else {
            return None;
        };
        state.budget.reserve(charge(offer.len)).then_some(())?;
        let mut whole = self.hold_paid(offer.len, [][..].into(), state).ok()?;
        whole.tag = tag;
        let (key, data) =
            (state.deposits.insert(Deposit::Coming), Data::contiguous(whole.data(), offer.len));
        if let Some(sender) = state.matcher.sender_of(self.key, id, tag) {
            (*sender, self.held) = (Sender::Deposit(key, offer.len), self.held - 1);
        }
        // SAFETY: the data is that of the message, which the purpose keeps.
        let request =
            unsafe { internal::request(Purpose::Deposit(key, whole), data, Task::Committed) };
        self.accept(request, offer, state);
        Some(())
    }
}

impl State {
    /// The data of a deposit has come, or will not.
    pub fn settle_deposit(&mut self, key: DepositKey, mut whole: Stored, end: (Status, u32)) {
        let outcome = if end.0.is_error() || !self.deposits.contains_key(key) {
            self.discard(whole);
            Err(end)
        } else {
            // SAFETY: the request that filled it has succeeded.
            unsafe { whole.assume_filled() };
            Ok(whole)
        };
        let Some(deposit) = self.deposits.get_mut(key) else { return };
        if let Deposit::Claimed(request) = std::mem::replace(deposit, Deposit::Settled(outcome)) {
            self.claim_deposit(key, request);
        }
    }

    /// Completes a receive that has matched a deposit, now or when the data has come.
    #[cold]
    pub fn claim_deposit(&mut self, key: DepositKey, mut request: Active) {
        if let Some(deposit @ Deposit::Coming) = self.deposits.get_mut(key) {
            *deposit = Deposit::Claimed(request);
            return;
        }
        match self.deposits.remove(key) {
            Some(Deposit::Settled(Ok(whole))) => {
                request.store(whole.bytes().into());
                self.discard(whole);
            }
            Some(Deposit::Settled(Err(end))) => (request.outcome, request.cause) = end,
            _ => request.outcome = Status::Canceled,
        }
        self.complete(request);
    }

    /// Gives up a deposit that no receive has matched.
    #[cold]
    pub fn drop_deposit(&mut self, key: DepositKey) {
        if let Some(Deposit::Settled(Ok(whole))) = self.deposits.remove(key) {
            self.discard(whole);
        }
    }
}
