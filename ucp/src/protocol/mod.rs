//! The protocols that all kinds of message share.
//!
//! A message travels *eagerly*, in one piece or in fragments, if the receiver has granted [credit]
//! for it. Otherwise, and when it is large, it becomes a [rendezvous]: the sender sends an RTS, and
//! once it is matched the receiver [pulls](pull) it from the sender's memory, has its
//! [adapter](offload) read it, or asks for it. The [table] says which is cheapest.

mod arrival;
mod credit;
mod deposit;
mod limits;
mod memory_limit;
mod offload;
mod pull;
mod rendezvous;
mod send;
mod shortage;
mod split;
mod table;
mod wire;

pub(crate) use arrival::Assembly;
pub(crate) use credit::{Allowance, Budget, Credit, CreditCheck, Free, charge};
pub(crate) use deposit::{Deposits, Fetched};
pub(crate) use limits::Window;
pub(crate) use offload::Offloads;
pub(crate) use pull::Pulls;
pub(crate) use rendezvous::{Reason, Rts};
pub(crate) use send::Step;
pub(crate) use shortage::{Limit, Shortage};
pub(crate) use table::Table;
pub use table::{Protocol, ProtocolRange};
pub(crate) use wire::{Class, ControlMessage, Envelope, MessageId, NO_CHANNEL, Source};

/// Whether a message waits for its receiver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delivery {
    /// As the protocol table says.
    #[default]
    Auto,
    /// The message is sent at once, unless the receiver has no room for it.
    Eager,
    /// The data moves only when the receiver asks for it.
    Rendezvous,
}

/// Why a peer's message cannot be dealt with, which ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Malformed,
    NoMemory,
    /// The peer has exceeded one of the [limits].
    Excess,
}

impl Fault {
    pub const ALL: [Self; 3] = [Self::Malformed, Self::NoMemory, Self::Excess];
}

pub(crate) type Handled<T = ()> = Result<T, Fault>;
