//! Ending a connection that neither side uses. If one starts to use it again, no message is lost,
//! and no send waits for the other's progress.
//!
//! ```text
//! A, unused:  Propose ->                 A may use it again at any time, and then says Keep
//! B, unused:          <- Agree           from here B holds its sends
//! A:          disconnects, or Keep ->    B sends what it held, on a new connection or on this one
//! ```
//!
//! A may not progress for a long time after it has proposed. So when B has something to send, it
//! asks A's service thread to cancel the disconnect. The [`PendingDisconnects`] decides who came
//! first: either the proposal is void and B goes on, or A is disconnecting and B connects again.
//!
//! This is a state machine without I/O.

use std::collections::HashMap;
use std::sync::Mutex;

use ucs::sync::lock;

use crate::core::{DisconnectMessage, Serial};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reaction {
    Nothing,
    Send(DisconnectMessage),
    Disconnect,
}

/// A worker's proposals, which it shares with its service thread.
#[derive(Default)]
pub(crate) struct PendingDisconnects(Mutex<Proposals>);

#[derive(Default)]
struct Proposals {
    last_connection: u32,
    /// Each connection that has had a proposal and is not ending, with the proposal that stands.
    open: HashMap<u32, Option<Serial>>,
}

fn connection_of(serial: Serial) -> u32 {
    (serial >> 32) as u32
}

impl PendingDisconnects {
    /// Enters the proposal that follows a connection's `last`.
    fn enter(&self, last: Option<Serial>) -> Serial {
        let mut proposals = lock(&self.0);
        let (connection, count) = match last {
            Some(last) => (connection_of(last), (last as u32).wrapping_add(1)),
            None => {
                proposals.last_connection = proposals.last_connection.wrapping_add(1);
                (proposals.last_connection, 0)
            }
        };
        let serial = u64::from(connection) << 32 | u64::from(count);
        proposals.open.insert(connection, Some(serial));
        serial
    }

    /// Makes sure that a proposal does not end its connection. Returns false if it is too late.
    pub fn withdraw_proposal(&self, serial: Serial) -> bool {
        let mut proposals = lock(&self.0);
        let standing = proposals.open.get_mut(&connection_of(serial));
        standing.map(|standing| standing.take_if(|standing| *standing == serial)).is_some()
    }

    /// Decides that a proposal ends its connection. Returns false if it is void.
    fn commit_proposal(&self, serial: Serial) -> bool {
        let mut proposals = lock(&self.0);
        proposals.open.get(&connection_of(serial)) == Some(&Some(serial))
            && proposals.open.remove(&connection_of(serial)).is_some()
    }
}

/// What this side has committed itself to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Commitment {
    #[default]
    None,
    /// The peer may end the connection at any moment.
    Agreed(Serial),
    /// As `Agreed`, until the peer's service thread has canceled the disconnect.
    Canceling(Serial),
    /// This side ends the connection.
    Leaving,
}

#[derive(Debug, Default)]
struct Negotiation {
    commitment: Commitment,
    /// An endpoint was closed or a proposal came to nothing, and no proposal has been made since.
    is_due: bool,
    last: Option<Serial>,
    /// The peer has not been told to forget the last proposal.
    is_proposed: bool,
}

/// One side's state in the negotiation. It allocates nothing until either side closes an endpoint.
#[derive(Debug, Default)]
pub(crate) struct Disconnect(Option<Box<Negotiation>>);

impl Disconnect {
    #[inline]
    fn commitment(&self) -> Commitment {
        self.0.as_ref().map_or(Commitment::None, |negotiation| negotiation.commitment)
    }

    fn negotiation(&mut self) -> &mut Negotiation {
        self.0.get_or_insert_default()
    }

    /// Whether the connection may end at any moment.
    #[inline]
    pub fn holds_sends(&self) -> bool {
        !matches!(self.commitment(), Commitment::None)
    }

    pub fn endpoint_closed(&mut self) {
        self.negotiation().is_due = true;
    }

    pub fn is_due(&self) -> bool {
        self.0.as_ref().is_some_and(|negotiation| negotiation.is_due)
    }

    /// Proposes to disconnect. Call this when a proposal is due and the connection is unused.
    pub fn propose(&mut self, pending: &PendingDisconnects) -> Option<DisconnectMessage> {
        let negotiation = self.negotiation();
        negotiation.is_due = false;
        if negotiation.commitment == Commitment::Leaving {
            return None;
        }
        negotiation.is_proposed = true;
        Some(DisconnectMessage::Propose(*negotiation.last.insert(pending.enter(negotiation.last))))
    }

    /// Takes back this side's proposal, if there is one. Call it before any use of the connection.
    pub fn withdraw(&mut self) -> Option<DisconnectMessage> {
        let negotiation = self.0.as_mut()?;
        negotiation.is_due |= negotiation.is_proposed;
        std::mem::take(&mut negotiation.is_proposed).then_some(DisconnectMessage::Keep)
    }

    /// There is something to send. Returns whether that takes a new [cancel
    /// request](Self::cancel_request).
    pub fn needs_connection(&mut self) -> bool {
        let Commitment::Agreed(serial) = self.commitment() else { return false };
        self.negotiation().commitment = Commitment::Canceling(serial);
        true
    }

    /// The proposal that the peer's service thread is to
    /// [void](PendingDisconnects::withdraw_proposal).
    pub fn cancel_request(&self) -> Option<Serial> {
        if let Commitment::Canceling(serial) = self.commitment() { Some(serial) } else { None }
    }

    /// The peer's service thread has voided a proposal.
    pub fn disconnect_canceled(&mut self, serial: Serial) {
        if self.commitment() == Commitment::Canceling(serial) {
            self.negotiation().commitment = Commitment::None;
        }
    }

    pub fn handle(
        &mut self,
        control: DisconnectMessage,
        is_unused: bool,
        pending: &PendingDisconnects,
    ) -> Reaction {
        let negotiation = self.negotiation();
        match control {
            _ if negotiation.commitment == Commitment::Leaving => Reaction::Nothing,
            DisconnectMessage::Propose(serial) if is_unused => {
                negotiation.commitment = Commitment::Agreed(serial);
                Reaction::Send(DisconnectMessage::Agree(serial))
            }
            DisconnectMessage::Propose(_) => {
                // The peer will not ask again, so this side proposes once it no longer uses the
                // connection.
                (negotiation.commitment, negotiation.is_due) = (Commitment::None, true);
                Reaction::Nothing
            }
            DisconnectMessage::Agree(serial)
                if !negotiation.is_proposed || negotiation.last != Some(serial) =>
            {
                Reaction::Nothing
            }
            DisconnectMessage::Agree(serial) if is_unused && pending.commit_proposal(serial) => {
                (negotiation.commitment, negotiation.is_proposed) = (Commitment::Leaving, false);
                Reaction::Disconnect
            }
            DisconnectMessage::Agree(_) => {
                self.withdraw().map_or(Reaction::Nothing, Reaction::Send)
            }
            DisconnectMessage::Keep => {
                negotiation.commitment = Commitment::None;
                Reaction::Nothing
            }
        }
    }

    /// The connection has ended, for whatever reason.
    pub fn end(&self, pending_disconnects: &PendingDisconnects) {
        if let Some(last) = self.0.as_ref().and_then(|negotiation| negotiation.last) {
            lock(&pending_disconnects.0).open.remove(&connection_of(last));
        }
    }
}

#[cfg(test)]
mod tests;
