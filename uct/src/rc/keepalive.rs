//! Keepalive for dynamic lanes, which have no control connection to reveal that a peer has died.
//!
//! Each periodic *patrol* reads the marks of the peers that are due, with the
//! [prober](super::prober) of their port, and checks the answers to the previous patrol. A peer
//! that does not answer is only doubted: a new control connection decides whether it is dead.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ucs::sync::lock;

use super::contact::{Contact, Fact};
use super::prober::BATCH;
use super::resources::Resources;
use crate::cm::PATROL_PERIOD;
use crate::verbs::queues::Backend;

/// The most connection indices that one patrol looks at.
const INDICES_AT_ONCE: usize = 4096;
/// The patrols from one probe of a peer on this host to the next.
const NEAR_PERIOD: u16 = 2;

pub(super) struct Keepalive<B: Backend> {
    patrol: u16,
    /// The connection index at which the next patrol starts.
    next: usize,
    /// The peers that the last patrol probed, grouped by port.
    asked: Vec<Arc<Contact<B>>>,
    /// How many peers after a silent one are doubted with it. It grows while patrols keep finding
    /// new ones.
    doubted_along: usize,
}

fn on_one_port<B: Backend>(one: &Arc<Contact<B>>, other: &Arc<Contact<B>>) -> bool {
    Arc::ptr_eq(&one.rails[0].way.send_port, &other.rails[0].way.send_port)
}

impl<B: Backend> Keepalive<B> {
    pub fn new() -> Self {
        Self { patrol: 0, next: 0, asked: Vec::new(), doubted_along: 0 }
    }

    /// `keepalive` is how long a peer on another host may be silent.
    pub fn patrol(&mut self, resources: &Resources<B>, keepalive: Option<Duration>) {
        let patrols = |time: Duration| (time.div_duration_f32(PATROL_PERIOD) / 4.0).max(1.0) as u16;
        let period = |contact: &Contact<B>| match contact.is(Fact::Near) {
            true => Some(NEAR_PERIOD),
            false => keepalive.map(patrols),
        };
        let mut due = self.judge(|contact| PATROL_PERIOD * period(contact).unwrap_or(0).into());
        self.patrol = self.patrol.wrapping_add(1);
        due.iter().for_each(|contact| contact.probed.store(self.patrol, Ordering::Relaxed));
        let conn_table = lock(&resources.conn_table).len();
        for _ in 0..conn_table.min(INDICES_AT_ONCE) {
            if due.len() == BATCH {
                break;
            }
            self.next = (self.next + 1) % conn_table;
            let Some(contact) = resources.contact(self.next) else { continue };
            let since = self.patrol.wrapping_sub(contact.probed.load(Ordering::Relaxed));
            let is_over = contact.is(Fact::Failed) || contact.is(Fact::Gone);
            if !is_over && period(&contact).is_some_and(|period| since >= period) {
                contact.probed.store(self.patrol, Ordering::Relaxed);
                due.push(contact);
            }
        }
        // Peers that are likely to stay silent go last, where they delay no other probe.
        due.sort_by_key(|contact| {
            (Arc::as_ptr(&contact.rails[0].way.send_port), contact.is(Fact::Doubted))
        });
        for contact in &due {
            let far = &contact.rails[0];
            if let Some(prober) = &far.way.send_port.prober {
                lock(prober).ask(far, contact.access_key);
            }
        }
        self.asked = due;
    }

    /// Acts on the answers, and returns the peers whose probes were only delayed by a silent peer.
    fn judge(&mut self, silence: impl Fn(&Contact<B>) -> Duration) -> Vec<Arc<Contact<B>>> {
        let (mut held_up, mut has_found) = (Vec::new(), false);
        for batch in std::mem::take(&mut self.asked).chunk_by(on_one_port) {
            let Some(prober) = &batch[0].rails[0].way.send_port.prober else { continue };
            let marks = lock(prober).answers(Some(Duration::ZERO));
            for (index, contact) in batch.iter().enumerate() {
                let Some(session) = contact.session.get().filter(|_| !contact.is(Fact::Gone))
                else {
                    continue;
                };
                if marks.get(index) == Some(&contact.their_mark) {
                    if contact.forget(Fact::Doubted) {
                        session.trust();
                    }
                } else if index <= marks.len() + self.doubted_along {
                    has_found |= contact.note(Fact::Doubted) && index == marks.len();
                    session.doubt(silence(contact));
                } else {
                    held_up.push(contact.clone());
                }
            }
        }
        self.doubted_along =
            if has_found { (4 * self.doubted_along + 3).min(BATCH / 4) } else { 0 };
        held_up
    }
}
