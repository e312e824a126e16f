//! Flow control. An eager message spends credit that its receiver has granted, so what a worker
//! holds for unexpected messages, plus all the credit that is out, never exceeds its budget.
//!
//! The receiver grants more when half is spent, whether or not the messages were received. A sender
//! that runs out says how much it needs, and waits. If the budget cannot cover that, the answer is
//! a denial, and its messages are rendezvous until credit comes again. If that stalls the job, the
//! budget may [grow](super::shortage).

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{ControlMessage, Fault, Handled, Limit};
use crate::engine::{Peer, PeerKey, Peers, State};

/// What a held message costs beside its bytes.
const OVERHEAD: usize = 192;
/// The credit that a new peer starts with, and that an idle one keeps.
const FIRST_WINDOW: usize = 256 << 10;
const LARGEST_WINDOW: usize = 4 << 20;

/// The credit that a message of this length spends.
#[inline(always)]
pub(crate) fn charge(len: usize) -> usize {
    len.saturating_add(OVERHEAD)
}

/// The part of the budget that is neither held nor granted. The service thread grants from it too.
pub(crate) struct Free {
    left: AtomicUsize,
    total: usize,
}

impl Free {
    /// Takes what `amount` asks for, given what is free. If that is too much, it takes nothing.
    fn take(&self, amount: impl Fn(usize) -> usize) -> Option<usize> {
        self.left
            .fetch_update(Relaxed, Relaxed, |free| free.checked_sub(amount(free)))
            .ok()
            .map(amount)
    }

    /// The credit of a new peer, which may never spend it. So half of the budget is not for this.
    pub fn first_grant(&self) -> usize {
        self.take(|free| FIRST_WINDOW.min(free.saturating_sub(self.total / 2) / 256)).unwrap_or(0)
    }

    pub fn take_back(&self, amount: usize) {
        self.left.fetch_add(amount, Relaxed);
    }
}

/// A worker's budget. Only grants touch the shared counter; a message changes plain ones.
pub(crate) struct Budget {
    free: Arc<Free>,
    total: usize,
    /// The charges of the messages that the worker holds.
    pub held: usize,
    /// Credit that peers have spent or lost, as far as it is counted, and that is not yet free
    /// again. What of it is not held can be freed.
    spent: usize,
    /// The peers that were denied.
    starved: Vec<PeerKey>,
}

impl Budget {
    /// A budget of this much memory. The pools round a message up by a quarter at most.
    pub fn new(memory: usize) -> Self {
        let total = (memory - memory / 5).min(isize::MAX as usize);
        Self {
            free: Arc::new(Free { left: AtomicUsize::new(total), total }),
            total,
            held: 0,
            spent: 0,
            starved: Vec::new(),
        }
    }

    pub fn free(&self) -> Arc<Free> {
        self.free.clone()
    }

    #[inline]
    pub fn has_starved(&self) -> bool {
        !self.starved.is_empty()
    }

    /// The memory that the budget stands for now.
    pub fn memory(&self) -> usize {
        self.total.saturating_add(self.total / 4)
    }

    /// Adds this much memory.
    pub fn grow(&mut self, memory: usize) {
        self.total += memory - memory / 5;
        self.free.take_back(memory - memory / 5);
    }

    /// Takes back as much of its growth as is free, once the messages would fit without that.
    /// Returns the memory by which it has shrunk.
    pub fn shrink(&mut self) -> usize {
        let (before, growth) = (self.memory(), self.total - self.free.total);
        if growth > 0 && self.held < self.free.total / 2 {
            self.settle();
            let spare = |free: usize| growth.min(free.saturating_sub(self.free.total / 4));
            self.total -= self.free.take(spare).unwrap_or(0);
        }
        before - self.memory()
    }

    /// Takes back the credit of a connection that has ended.
    pub fn reclaim(&mut self, allowance: &Allowance) {
        self.spent += allowance.counted;
        self.settle();
    }

    /// Takes room for a message that spends no credit, and that is held from now on.
    pub fn reserve(&mut self, charge: usize) -> bool {
        self.settle();
        self.free.take(|_| charge).inspect(|charge| self.spent += charge).is_some()
    }

    fn settle(&mut self) {
        let unused = self.spent.saturating_sub(self.held);
        if unused > 0 {
            self.spent -= unused;
            self.free.left.fetch_add(unused, Relaxed);
        }
    }

    /// Counts what a peer has spent since the last time.
    fn count(&mut self, allowance: &mut Allowance) {
        self.spent += std::mem::replace(&mut allowance.counted, allowance.left) - allowance.left;
        self.settle();
    }

    /// Grants `needed`, and as much more as fills the peer's window and is its share.
    fn grant(&mut self, allowance: &mut Allowance, needed: usize, peers: usize) -> Option<usize> {
        self.count(allowance);
        let window = (2 * allowance.window as usize)
            .clamp(FIRST_WINDOW, LARGEST_WINDOW)
            .min(self.total / (2 * peers.max(1)));
        allowance.window = window as u32;
        let wanted = window.saturating_sub(allowance.left);
        // Shares of the last quarter shrink so fast that it outlasts any number of idle peers.
        let share =
            |free: usize| (free.saturating_sub(self.total / 4) / 8).max(free / (4 * peers.max(2)));
        let granted = self
            .free
            .take(|free| needed.saturating_add(wanted.min(share(free.saturating_sub(needed)))));
        allowance.left += granted.unwrap_or(0);
        allowance.counted = allowance.left;
        // With nothing granted, no top-up is due: the peer asks when it needs more.
        allowance.low =
            if granted.is_some_and(|granted| granted > OVERHEAD) { allowance.left / 2 } else { 0 };
        granted
    }
}

/// The credit that a peer has from this worker.
#[derive(Default)]
pub(crate) struct Allowance {
    left: usize,
    /// Below this, more is granted.
    low: usize,
    /// What was left when the budget last counted it.
    counted: usize,
    window: u32,
    is_starved: bool,
    /// The peer has a message that can only be eager, and waits for credit.
    pub is_stalled: bool,
}

impl Allowance {
    /// Whether a message of the lane can be counted without a grant becoming due.
    #[inline(always)]
    pub fn can_spare(&self, len: usize) -> bool {
        self.left >= self.low + len + OVERHEAD
    }

    #[inline(always)]
    pub fn spend_spare(&mut self, len: usize) {
        self.left -= len + OVERHEAD;
    }

    pub fn new(granted: usize) -> Self {
        Self {
            left: granted,
            low: granted / 2,
            counted: granted,
            window: granted.min(LARGEST_WINDOW) as u32,
            is_starved: false,
            is_stalled: false,
        }
    }
}

/// The credit that this worker has from a peer.
#[derive(Default)]
pub(crate) struct Credit {
    pub left: usize,
    is_asking: bool,
    is_denied: bool,
    /// The peer knows that a message waits for the denial to end.
    has_reported: bool,
    /// The low half of what was left at the last trim.
    left_at_trim: u32,
}

impl Credit {
    pub fn new(received: usize) -> Self {
        Self { left: received, ..Self::default() }
    }
}

/// Whether an eager message can go.
#[derive(PartialEq, Eq)]
pub(crate) enum CreditCheck {
    Enough,
    Asked,
    Denied,
}

impl Peer {
    /// Checks the credit for a send, and asks for more if that is worth it.
    #[inline]
    pub fn check_credit(&mut self, charge: usize, state: &mut State) -> CreditCheck {
        if charge <= self.credit.left {
            return CreditCheck::Enough;
        }
        if self.credit.is_denied {
            return CreditCheck::Denied;
        }
        if !std::mem::replace(&mut self.credit.is_asking, true) {
            self.send_control(ControlMessage::Need(charge), state);
        }
        CreditCheck::Asked
    }

    /// A message that cannot become a rendezvous was denied credit. The peer is told of that once.
    pub fn report_denial(&mut self, state: &mut State) {
        if !std::mem::replace(&mut self.credit.has_reported, true) {
            self.send_control(ControlMessage::Stalled(Limit::Budget), state);
        }
    }

    /// Counts an eager message that has arrived.
    #[inline(always)]
    pub fn spend(&mut self, charge: usize, state: &mut State) -> Handled {
        self.allowance.left = self.allowance.left.checked_sub(charge).ok_or(Fault::Malformed)?;
        if self.allowance.left < self.allowance.low {
            // The message may be about to be held, so the budget must not be settled yet.
            self.allowance.low = 0;
            self.wants_top_up = true;
            state.schedule(self);
        }
        Ok(())
    }

    /// Grants credit that the peer has not asked for.
    pub fn top_up(&mut self, state: &mut State) {
        if self.allowance.is_starved {
            // A starved peer will not ask again, so all that it spends is counted towards its next
            // grant.
            state.budget.count(&mut self.allowance);
            self.allowance.low = self.allowance.left;
        } else if let Some(amount @ 1..) =
            state.budget.grant(&mut self.allowance, 0, state.connections)
        {
            self.send_control(ControlMessage::Grant(amount), state);
        }
    }

    pub fn handle_need(&mut self, charge: usize, state: &mut State) {
        let missing = charge.saturating_sub(self.allowance.left);
        match state.budget.grant(&mut self.allowance, missing, state.connections) {
            Some(amount) => self.send_control(ControlMessage::Grant(amount), state),
            None => {
                self.send_control(ControlMessage::Deny, state);
                self.allowance.low = self.allowance.left;
                state.has_work = true;
                if !std::mem::replace(&mut self.allowance.is_starved, true) {
                    state.budget.starved.push(self.key);
                }
            }
        }
    }

    /// A limit of this worker's keeps the peer from sending.
    pub fn handle_stall(&mut self, limit: Limit, state: &mut State) {
        match limit {
            Limit::Budget => self.allowance.is_stalled = self.allowance.is_starved,
            Limit::Window => self.window.make().is_peer_stalled = true,
        }
        state.shortage.note_held_back();
    }

    pub fn handle_grant(&mut self, amount: usize) {
        self.credit.left = self.credit.left.saturating_add(amount);
        (self.credit.is_asking, self.credit.is_denied) = (false, false);
        self.credit.has_reported = false;
    }

    pub fn handle_denial(&mut self) {
        (self.credit.is_asking, self.credit.is_denied) = (false, true);
        // A grant may follow at once, and still not be enough for the message that asked.
        if let Some(mut asker) = self.sends.pop_front() {
            asker.remote().is_denied = true;
            self.sends.push_front(asker);
        }
    }

    pub fn handle_return(&mut self, amount: usize, state: &mut State) -> Handled {
        let allowance = &mut self.allowance;
        let left = allowance.left.checked_sub(amount).ok_or(Fault::Malformed)?;
        state.budget.spent += allowance.counted - left;
        state.budget.settle();
        state.has_work |= state.budget.has_starved();
        *allowance = Allowance { is_starved: allowance.is_starved, ..Allowance::new(left) };
        Ok(())
    }

    /// Returns surplus credit to the peer, if none was spent since the last trim.
    pub fn return_idle_credit(&mut self, state: &mut State) {
        let left = self.credit.left as u32;
        let was_idle = std::mem::replace(&mut self.credit.left_at_trim, left) == left;
        if was_idle && self.credit.left > FIRST_WINDOW && self.sends.is_empty() {
            let amount = std::mem::replace(&mut self.credit.left, FIRST_WINDOW) - FIRST_WINDOW;
            self.send_control(ControlMessage::Return(amount), state);
        }
    }
}

impl State {
    /// Grants credit to the peers that were denied, for as long as there is a useful amount.
    pub fn feed_starved(&mut self, peers: &mut Peers) {
        let least = (self.budget.total / 64).clamp(OVERHEAD, FIRST_WINDOW / 16);
        while let Some(&key) = self.budget.starved.last() {
            let free = self.budget.spent.saturating_sub(self.budget.held)
                + self.budget.free.left.load(Relaxed);
            // With nothing held, no more will become free.
            let is_worth_it = free >= 2 * least || self.budget.held == 0;
            if let Some(peer) = peers.get_mut(key) {
                // A peer whose messages never fit must not gather the budget, a denial at a time.
                let missing = least.saturating_sub(peer.allowance.left);
                let grant = || self.budget.grant(&mut peer.allowance, missing, self.connections);
                let Some(amount) = is_worth_it.then(grant).flatten() else { return };
                (peer.allowance.is_starved, peer.allowance.is_stalled) = (false, false);
                peer.send_control(ControlMessage::Grant(amount), self);
            }
            self.budget.starved.pop();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_peers_leave_credit_for_one_more() {
        for messages in [0, 1, 20] {
            let mut budget = Budget::new(256 << 20);
            for peers in 1..=128_000 {
                let mut allowance = Allowance::new(budget.free.first_grant());
                for _ in 0..messages {
                    if let missing @ 1.. = charge(8000).saturating_sub(allowance.left) {
                        assert!(budget.grant(&mut allowance, missing, peers).is_some(), "{peers}");
                    }
                    allowance.left -= charge(8000);
                    if allowance.left < allowance.low {
                        budget.grant(&mut allowance, 0, peers);
                    }
                }
                budget.count(&mut allowance);
            }
            assert!(budget.reserve(1 << 20), "after {messages} messages of each");
        }
    }
}
