//! A worker's doorbell: a two-level bit set that all its quiet peers share, so that it need not
//! poll their rings, and on which it can go to sleep.
//!
//! A ringer sets its bit, then its group's bit in the summary. The owner clears them the other way
//! round, so a set bit is always either in the summary or about to be.

use ucs::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

const GROUPS: usize = if cfg!(loom) { 2 } else { 63 };
/// In the summary: the owner sleeps, and must be woken. The bits of the groups follow it.
const ASLEEP: u64 = 1;

/// Peers past this number share bits.
pub(super) const BITS: usize = GROUPS * 64;

#[repr(C)]
pub(super) struct Doorbell {
    summary: AtomicU64,
    groups: [AtomicU64; GROUPS],
}

impl Doorbell {
    #[cfg(test)]
    pub fn new() -> Self {
        Self { summary: AtomicU64::new(0), groups: std::array::from_fn(|_| AtomicU64::new(0)) }
    }

    /// Rings for a peer. Returns true if the ringer must wake the owner.
    #[must_use]
    pub fn ring(&self, peer: usize) -> bool {
        let (group, bit) = (peer % BITS / 64, 1 << (peer % 64));
        // Publishes the ringer's records. If the bit was already set, the owner has yet to handle
        // an earlier notification.
        self.groups[group].fetch_or(bit, Ordering::AcqRel) & bit == 0
            && self.summary.fetch_or(2 << group, Ordering::AcqRel) & ASLEEP != 0
    }

    /// Sets a peer's bit on the owner's own behalf. It always sets the summary too, since a peer
    /// that set the bit may have been killed before it reached the summary.
    pub fn remind(&self, peer: usize) {
        let group = peer % BITS / 64;
        self.groups[group].fetch_or(1 << (peer % 64), Ordering::AcqRel);
        self.summary.fetch_or(2 << group, Ordering::AcqRel);
    }

    #[inline(always)]
    pub fn was_rung(&self) -> bool {
        self.summary.load(Ordering::Relaxed) > ASLEEP
    }

    /// Clears the bell, and calls `answer` with each bit that was set.
    pub fn answer(&self, mut answer: impl FnMut(usize)) {
        for group in
            set_bits(self.summary.swap(0, Ordering::AcqRel) >> 1).filter(|&group| group < GROUPS)
        {
            // Acquires the ringers' records.
            let bits = self.groups[group].swap(0, Ordering::AcqRel);
            set_bits(bits).for_each(|bit| answer(group * 64 + bit));
        }
    }

    /// Asks ringers to wake the owner. Returns false if one has rung already.
    pub fn fall_asleep(&self) -> bool {
        self.summary.fetch_or(ASLEEP, Ordering::AcqRel) & !ASLEEP == 0
    }
}

fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(bit)
    })
}

/// A flag with which one side of a ring asks the other to ring its doorbell: a reader when it stops
/// polling, a writer when it wants to sleep until there is room.
///
/// The asker raises the flag and then looks at the ring; the other side changes the ring and then
/// looks at the flag. With a full fence on both sides, at least one of them sees the other. The
/// second fence is on the data path, so it is paid only towards a worker that may sleep. A worker
/// that never sleeps looks at the ring again later instead. `membarrier` would also work, but would
/// interrupt every rank on the host.
#[repr(transparent)]
pub(super) struct RingRequest(AtomicU32);

impl RingRequest {
    #[cfg(all(test, loom))]
    pub fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    /// Asks the other side to ring the doorbell. The caller must look at the ring afterwards.
    pub fn request(&self) {
        self.0.store(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    pub fn withdraw(&self) {
        self.0.store(0, Ordering::Relaxed);
    }

    /// Whether [`is_requested`](Self::is_requested) must be asked, in a single branch.
    #[inline(always)]
    pub fn may_be_requested(&self, asker_may_sleep: bool) -> bool {
        self.0.load(Ordering::Relaxed) as u8 | u8::from(asker_may_sleep) != 0
    }

    /// After a change to the ring: whether the doorbell must be rung.
    #[inline(always)]
    pub fn is_requested(&self, asker_may_sleep: bool) -> bool {
        if asker_may_sleep {
            fence(Ordering::SeqCst);
        }
        self.0.load(Ordering::Relaxed) != 0
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_reminder_is_heard_after_a_ringer_died_halfway() {
        let doorbell = Doorbell::new();
        doorbell.groups[1].store(1 << 6, Ordering::Relaxed);
        doorbell.remind(70);
        assert!(doorbell.was_rung() && !doorbell.fall_asleep());
        let mut heard = Vec::new();
        doorbell.answer(|peer| heard.push(peer));
        assert_eq!(heard, [70]);
    }
}
