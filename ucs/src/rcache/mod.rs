//! The registration cache: keeps memory registered with an adapter from one use to the next.
//!
//! A registration pins pages, not addresses. Once an address has other pages behind it, the old
//! registration would silently send the old data. So a range is cached only while a [`Source`] is
//! sure to tell of that, and any other range is registered for one use.
//!
//! ```text
//!  userfaultfd ── monitor ──┐
//!  report_unmap ────────────┼──► journal ──► each Cache, before it answers
//!  Owned, fork ─────────────┘
//! ```
//!
//! The kernel sends no event for `shmat` or `MADV_GUARD_INSTALL`, so a hit also asks it about the
//! range.
//!
//! Nothing runs, and no handler is installed, until the first [`Cache`] is made.

mod cache;
mod counters;
mod frames;
mod index;
mod journal;
mod lease;
mod maps;
mod monitor;
mod process;
mod settings;
mod uncovered;
mod userfaultfd;

use std::ops::{BitOr, Range};

pub use cache::Cache;
pub use counters::{Counters, SourceCounters};
pub use lease::Lease;
pub use process::{Owned, counters, expect_reports, release_idle, report_unmap};
pub use settings::Settings;

use crate::Result;
use crate::os::page_size;

/// Registers memory with one adapter.
pub trait Registrar: Send + Sync + 'static {
    /// A live registration, which ends when it is dropped. That may happen on any thread, and after
    /// the registrar has gone.
    type Registration: Send + Sync + 'static;

    /// Registers a range of addresses, which is not empty.
    ///
    /// The statuses `InvalidAddr`, `InvalidParam` and `Unsupported` blame the request. After any
    /// other failure, the cache gives up idle registrations and asks again.
    fn register(&self, range: Range<usize>, access: Access) -> Result<Self::Registration>;
}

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
    const COUNT: usize = 16;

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

crate::choice! {
    /// How a cache learns that a range has lost its pages.
    #[non_exhaustive]
    pub enum Source {
        /// The library made the mapping, and says when it ends: see [`Owned`].
        Owned = "owned",
        /// The kernel tells, of private anonymous memory.
        Userfaultfd = "userfaultfd" | "uffd",
        /// The application tells, of private anonymous memory: see [`expect_reports`].
        External = "external",
    }
}

impl Source {
    const ALL: [Self; 3] = [Self::Owned, Self::Userfaultfd, Self::External];
}

fn covers(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

fn overlaps(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

/// The whole pages that a range touches.
fn pages(range: &Range<usize>) -> Range<usize> {
    let page = page_size();
    range.start / page * page..range.end.checked_next_multiple_of(page).unwrap_or(usize::MAX)
}
