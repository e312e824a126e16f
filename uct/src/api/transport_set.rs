//! Sets of transports, as addresses and handshakes carry them.
//!
//! A transport is known by its number, which also says how far it reaches. So an address shows
//! which routes are worth trying, and the layers below the registry need no list of transports.
//!
//! | Number | Reaches |
//! |---|---|
//! | 0 | the worker itself |
//! | 1 and 2 | its host |
//! | 3 | the network, over the control connection |
//! | 4 to 7 | the network, through an RDMA adapter; the preferred transport comes first |

use super::Reach;

/// A bit for each transport's number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TransportSet(pub u8);

impl TransportSet {
    pub const ALL: Self = Self(u8::MAX);
    /// The transports that need an RDMA adapter.
    pub const ADAPTERS: Self = Self(0xf0);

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
        self.common(Self::ADAPTERS)
    }

    pub fn reaches(self, reach: Reach) -> bool {
        self.with_reach(reach).0 != 0
    }

    pub fn with_reach(self, reach: Reach) -> Self {
        self.members().filter(|&number| Self::reach_of(number) == reach).collect()
    }

    pub fn reach_of(number: u8) -> Reach {
        match number {
            0 => Reach::Worker,
            1 | 2 => Reach::Host,
            _ => Reach::Network,
        }
    }

    pub fn members(self) -> impl Iterator<Item = u8> {
        (0..u8::BITS as u8).filter(move |&number| self.contains(number))
    }
}

impl FromIterator<u8> for TransportSet {
    fn from_iter<I: IntoIterator<Item = u8>>(numbers: I) -> Self {
        Self(numbers.into_iter().fold(0, |bits, number| bits | 1 << number))
    }
}

/// Looks up a transport's name by its number, for messages to the user.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TransportNames(pub fn(u8) -> Option<&'static str>);

impl TransportNames {
    pub fn of(self, number: u8) -> &'static str {
        self.0(number).unwrap_or_default()
    }

    /// The name of the first transport that has this reach.
    pub fn first_with(self, reach: Reach) -> &'static str {
        TransportSet::ALL.with_reach(reach).members().find_map(self.0).unwrap_or_default()
    }

    pub fn list(self, transports: TransportSet) -> String {
        let names: Vec<_> = transports.members().filter_map(self.0).collect();
        if names.is_empty() { "none".into() } else { names.join(",") }
    }
}
