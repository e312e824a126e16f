//! Ending a connection that neither side uses, without losing a message if one starts to use it again.
//!
//! ```text
//! A, unused:  Propose ->                 A may still send, and then no longer wants to end it
//! B, unused:          <- Agree           from here B holds its sends
//! A:          disconnects, or Keep ->    B sends what it held, on a new connection or on this one
//! ```
//!
//! This is a state machine without I/O. The serial number ties an agreement to its proposal.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReleaseNote {
    Propose(u64),
    Agree(u64),
    Keep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reaction {
    Nothing,
    Send(ReleaseNote),
    Disconnect,
}

#[derive(Debug, Default)]
pub(crate) struct Release {
    /// An endpoint was closed or a release was refused, and no proposal has been made since.
    is_due: bool,
    serial: u64,
    /// The last proposal stands.
    is_proposed: bool,
    /// The agreements that the peer has not yet answered.
    agreements: u32,
}

impl Release {
    /// Whether this side has agreed that the connection may end at any moment.
    #[inline]
    pub fn holds_sends(&self) -> bool {
        self.agreements > 0
    }

    pub fn endpoint_closed(&mut self) {
        self.is_due = true;
    }

    pub fn is_due(&self) -> bool {
        self.is_due
    }

    /// An endpoint has started to use the connection.
    pub fn used(&mut self) {
        self.is_proposed = false;
    }

    /// To be called when it is due, and the connection is unused.
    pub fn propose(&mut self) -> ReleaseNote {
        (self.is_due, self.is_proposed, self.serial) = (false, true, self.serial + 1);
        ReleaseNote::Propose(self.serial)
    }

    pub fn hear(&mut self, note: ReleaseNote, is_unused: bool) -> Reaction {
        // The peer will not ask again, so whoever stands in the way proposes once it no longer does.
        self.is_due |= !is_unused && note != ReleaseNote::Keep;
        match note {
            ReleaseNote::Propose(serial) if is_unused => {
                self.agreements = self.agreements.saturating_add(1);
                Reaction::Send(ReleaseNote::Agree(serial))
            }
            ReleaseNote::Propose(_) => Reaction::Nothing,
            ReleaseNote::Agree(serial)
                if is_unused && self.is_proposed && serial == self.serial =>
            {
                // Until the connection is gone, this side holds its sends too.
                self.agreements = u32::MAX;
                Reaction::Disconnect
            }
            ReleaseNote::Agree(_) => Reaction::Send(ReleaseNote::Keep),
            ReleaseNote::Keep => {
                self.agreements = self.agreements.saturating_sub(1);
                Reaction::Nothing
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[derive(Default)]
    struct Side {
        release: Release,
        has_endpoint: bool,
        /// `None` stands for a message of the application's.
        inbox: VecDeque<Option<ReleaseNote>>,
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 4096, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn a_release_loses_no_message_and_leaves_nobody_holding(
            steps in prop::collection::vec((any::<bool>(), 0..5u8), 0..40),
        ) {
            let mut sides = [Side::default(), Side::default()];
            let deliveries = (0..200).map(|turn| (turn % 2 == 0, 4));
            for (first, step) in steps.into_iter().chain(deliveries) {
                let [a, b] = &mut sides;
                let (side, other) = if first { (a, b) } else { (b, a) };
                match step {
                    0 => {
                        side.has_endpoint = true;
                        side.release.used();
                    }
                    1 if side.has_endpoint && !side.release.holds_sends() => other.inbox.push_back(None),
                    2 if side.has_endpoint => {
                        side.has_endpoint = false;
                        other.inbox.push_back(Some(side.release.propose()));
                    }
                    _ => match side.inbox.pop_front().flatten().map(|note| side.release.hear(note, !side.has_endpoint)) {
                        Some(Reaction::Send(note)) => other.inbox.push_back(Some(note)),
                        Some(Reaction::Disconnect) => {
                            prop_assert!(!side.inbox.contains(&None) && other.release.holds_sends());
                            return Ok(());
                        }
                        _ => {}
                    },
                }
            }
            prop_assert!(sides.iter().all(|side| !side.release.holds_sends()));
        }
    }
}
