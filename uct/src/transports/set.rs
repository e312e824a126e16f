//! Sets of transports, as addresses and handshakes carry them.

use std::fmt;

use super::{TRANSPORTS, Transport};
use crate::Reach;

/// Some of [`TRANSPORTS`], as a bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TransportSet(pub u8);

impl TransportSet {
    pub const ALL: Self = Self(u8::MAX);

    pub fn contains(self, number: u8) -> bool {
        self.0.checked_shr(number.into()).is_some_and(|bits| bits & 1 != 0)
    }

    pub fn common(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// The members that need an RDMA adapter.
    pub fn adapters(self) -> Self {
        self.members().filter(|(_, t)| t.needs_adapter).map(|(number, _)| number).collect()
    }

    pub fn reaches(self, reach: Reach) -> bool {
        self.members().any(|(_, transport)| transport.reach == reach)
    }

    pub fn with_reach(self, reach: Reach) -> Self {
        self.members().filter(|(_, t)| t.reach == reach).map(|(number, _)| number).collect()
    }

    fn members(self) -> impl Iterator<Item = (u8, &'static Transport)> {
        (0..).zip(TRANSPORTS).filter(move |&(number, _)| self.contains(number))
    }
}

impl FromIterator<u8> for TransportSet {
    fn from_iter<I: IntoIterator<Item = u8>>(numbers: I) -> Self {
        Self(numbers.into_iter().fold(0, |bits, number| bits | 1 << number))
    }
}

impl fmt::Display for TransportSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.members().map(|(_, transport)| transport.name).collect();
        f.write_str(&if names.is_empty() { "none".into() } else { names.join(",") })
    }
}
