//! How a thread that drops a worker, or exits, waits for the service threads to finish a departure.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use ucs::sync::lock;

/// How long to wait for a peer whose host accepts no more data.
pub(super) const TIMEOUT: Duration = Duration::from_secs(5);

/// The service threads beat while they wait for peers, and drop their clones when they are done.
///
/// This is not a channel, because waiting on one allocates a handle for the calling thread that is
/// never freed, which Valgrind reports in C programs.
#[derive(Clone)]
pub(crate) struct Heartbeat(Arc<DoneOnDrop>);

struct DoneOnDrop(Arc<Progress>);

#[derive(Default)]
struct Progress {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Silent,
    Working,
    Done,
}

impl Progress {
    fn set(&self, state: State) {
        *lock(&self.state) = state;
        self.changed.notify_one();
    }

    /// Waits until the departure is done, or has had no beat for [`TIMEOUT`].
    fn wait(&self) {
        let mut state = lock(&self.state);
        loop {
            (state, _) = self
                .changed
                .wait_timeout_while(state, TIMEOUT, |state| *state == State::Silent)
                .unwrap_or_else(PoisonError::into_inner);
            if std::mem::take(&mut *state) != State::Working {
                return;
            }
        }
    }
}

impl Heartbeat {
    /// Gives `start` a heartbeat, and waits until all its clones are dropped. The wait has a
    /// timeout, because a service thread blocks if it needs a lock that the exiting thread holds.
    pub fn wait_for(start: impl FnOnce(&Self)) {
        let progress = Arc::<Progress>::default();
        start(&Self(Arc::new(DoneOnDrop(progress.clone()))));
        progress.wait();
    }

    pub fn beat(&self) {
        self.0.0.set(State::Working);
    }
}

impl Drop for DoneOnDrop {
    fn drop(&mut self) {
        self.0.set(State::Done);
    }
}
