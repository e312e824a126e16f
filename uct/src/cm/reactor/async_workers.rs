//! The workers that the service thread progresses [asynchronously](crate::AsyncProgress), each
//! with its timer.

use std::sync::Arc;
use std::time::Instant;

use super::conns::Conns;
use crate::api::PeerId;
use crate::cm::{Registration, Waiter};

struct Entry {
    worker: Arc<Registration>,
    /// The token of the worker's descriptors in the wait set.
    token: u64,
    due: Option<Instant>,
    /// The periodic checks of the worker's lanes start again when it next runs.
    are_checks_paused: bool,
    /// Likewise the probes that those checks send.
    are_probes_paused: bool,
    /// What the worker has answered since it last ran, if it was asked.
    needs_no_keepalive: Option<bool>,
    is_peer_waiting: bool,
}

impl Entry {
    fn needs_no_keepalive(&mut self) -> bool {
        let ask = || self.worker.async_progress.as_ref().is_some_and(|it| it.needs_no_keepalive());
        self.due.is_none() && *self.needs_no_keepalive.get_or_insert_with(ask)
    }
}

#[derive(Default)]
pub(super) struct AsyncWorkers(Vec<Entry>);

impl AsyncWorkers {
    pub fn add(&mut self, worker: &Arc<Registration>, token: u64) {
        let entry = Entry {
            worker: worker.clone(),
            token,
            due: Some(Instant::now()),
            are_checks_paused: false,
            are_probes_paused: false,
            needs_no_keepalive: None,
            is_peer_waiting: false,
        };
        self.0.extend(Some(entry).filter(|entry| entry.worker.async_progress.is_some()));
    }

    pub fn remove(&mut self, worker: PeerId) {
        self.0.retain(|entry| entry.worker.id != worker);
    }

    pub fn wake(&mut self, worker: PeerId) {
        self.make_due(|entry| entry.worker.id == worker);
    }

    /// Like `wake`, at the request of a peer.
    pub fn wake_for_peer(&mut self, worker: PeerId) {
        if let Some(entry) = self.0.iter_mut().find(|entry| entry.worker.id == worker) {
            (entry.due, entry.is_peer_waiting) = (Some(Instant::now()), true);
        }
    }

    /// Returns whether the token is that of a worker.
    pub fn handle_event(&mut self, token: u64) -> bool {
        self.make_due(|entry| entry.token == token)
    }

    fn make_due(&mut self, is_it: impl Fn(&Entry) -> bool) -> bool {
        let entry = self.0.iter_mut().find(|entry| is_it(entry));
        entry.map(|entry| entry.due = Some(Instant::now())).is_some()
    }

    /// Returns whether the worker sleeps until an event or its application's next call.
    pub fn pause_checks(&mut self, worker: PeerId) -> bool {
        let entry =
            self.0.iter_mut().find(|entry| entry.worker.id == worker && entry.due.is_none());
        entry.map(|entry| entry.are_checks_paused = true).is_some()
    }

    /// Whether this check of the worker's lanes is to probe their peers.
    pub fn keeps_alive(&self, worker: PeerId) -> bool {
        !self.0.iter().any(|entry| entry.worker.id == worker && entry.are_probes_paused)
    }

    /// Has later checks send no probes until the worker next runs, if it needs none. So the first
    /// check after a run always probes, and an application that calls only now and then finds a death.
    pub fn pause_probes(&mut self, worker: PeerId) {
        if let Some(entry) = self.0.iter_mut().find(|entry| entry.worker.id == worker) {
            entry.are_probes_paused = entry.needs_no_keepalive();
        }
    }

    /// Whether all `count` workers of the context sleep until an event or their applications' next calls.
    pub fn are_asleep(&self, count: usize) -> bool {
        self.0.len() == count && self.0.iter().all(|entry| entry.due.is_none())
    }

    /// Whether, beside that, none of them needs a keepalive.
    pub fn need_no_keepalive(&mut self, count: usize) -> bool {
        self.are_asleep(count) && self.0.iter_mut().all(Entry::needs_no_keepalive)
    }

    /// Runs those that are due or have mail, and returns when the next is due.
    pub fn run(&mut self, conns: &mut Conns) -> Option<Instant> {
        let now = Instant::now();
        for entry in &mut self.0 {
            if entry.due.is_some_and(|due| due <= now) || entry.worker.mailbox.has_mail() {
                let (events, token) = (&conns.events, entry.token);
                let is_peer_waiting = std::mem::take(&mut entry.is_peer_waiting);
                let waiter = Waiter { events, token, is_peer_waiting };
                entry.due = entry.worker.async_progress.as_ref().and_then(|it| it.run(&waiter));
                if std::mem::take(&mut entry.are_checks_paused) {
                    conns.check_lanes_soon();
                }
                (entry.are_probes_paused, entry.needs_no_keepalive) = (false, None);
                conns.pause_pings(false);
                conns.resume_sweep();
            }
        }
        self.0.iter().filter_map(|entry| entry.due).min()
    }
}
