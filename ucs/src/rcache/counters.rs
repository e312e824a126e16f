//! What a cache has done, and what it holds.

use std::fmt;
use std::ops::AddAssign;

use super::Source;

/// What happened to the ranges that one [`Source`] covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SourceCounters {
    /// Uses of a registration that was kept.
    pub hits: u64,
    /// Registrations that were made and kept.
    pub misses: u64,
    /// Registrations given up because their memory was, or may have been, unmapped.
    pub invalidations: u64,
}

/// The counts of one cache, or of several.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    sources: [SourceCounters; Source::ALL.len()],
    /// Registrations that could not be kept, for lack of a source or of room.
    pub uncached: u64,
    /// Idle registrations given up to make room.
    pub evictions: u64,
    /// The registrations that are kept now.
    pub regions: usize,
    /// The sum of their lengths.
    pub bytes: usize,
}

impl Counters {
    /// The counts of one source.
    pub fn of(&self, source: Source) -> SourceCounters {
        self.sources[source as usize]
    }

    pub(super) fn of_mut(&mut self, source: Source) -> &mut SourceCounters {
        &mut self.sources[source as usize]
    }
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        for (sum, part) in self.sources.iter_mut().zip(other.sources) {
            sum.hits += part.hits;
            sum.misses += part.misses;
            sum.invalidations += part.invalidations;
        }
        self.uncached += other.uncached;
        self.evictions += other.evictions;
        self.regions += other.regions;
        self.bytes += other.bytes;
    }
}

impl fmt::Display for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for source in Source::ALL {
            let SourceCounters { hits, misses, invalidations } = self.of(source);
            write!(f, "{source}: {hits} hits, {misses} misses, {invalidations} invalidations; ")?;
        }
        write!(f, "{} uncached, {} evictions", self.uncached, self.evictions)
    }
}
