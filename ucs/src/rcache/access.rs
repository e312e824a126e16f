//! The access rights of a registration.

use std::ops::BitOr;

/// What a registration allows, beyond reading by the local adapter. The cache never adds a right
/// that was not asked for, so constants can be sent and a source cannot be written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Access(u8);

impl Access {
    /// The local adapter reads it, which every registration allows.
    pub const LOCAL_READ: Self = Self(0);
    /// The local adapter writes it.
    pub const LOCAL_WRITE: Self = Self(1);
    /// Peers read it.
    pub const REMOTE_READ: Self = Self(2);
    /// Peers write it.
    pub const REMOTE_WRITE: Self = Self(4);
    /// Peers apply atomics to it.
    pub const REMOTE_ATOMIC: Self = Self(8);

    /// How many combinations there are.
    pub(super) const COUNT: usize = 16;

    /// The number of this combination, which is below [`Self::COUNT`].
    #[inline]
    pub(super) const fn index(self) -> usize {
        self.0 as usize
    }

    /// Whether this allows all that `other` does.
    #[inline]
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }
}

impl BitOr for Access {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
