//! Waiting, when a worker is dropped or the process exits, until the peers' hosts have what was
//! sent.
//!
//! The [service thread](super::reactor) does the work, since at an exit any other thread may be
//! using the workers. The hook is a destructor of the binary and not an `atexit` handler. So it
//! runs after the application's handlers, which may still communicate, and after the destructors of
//! the libraries that depend on this one.

use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::Duration;

use ucs::sync::lock;

use super::Command;
use super::service::{Inbox, PairKey};
use crate::per_process::PerProcess;

/// How long to wait for a peer whose host accepts no more data.
pub(super) const PATIENCE: Duration = Duration::from_secs(5);

/// The inboxes of this process's service threads. The child of a fork finds none of its parent's,
/// and so leaves the parent's connections alone.
static SERVICES: PerProcess<Vec<Weak<Inbox>>> = PerProcess::new();

/// The priority makes it the last destructor of a program that has the library linked in.
#[used]
#[unsafe(link_section = ".fini_array.00101")]
static AT_EXIT: extern "C" fn() = at_exit;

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

    /// Waits until the departure is done, or has had no beat for [`PATIENCE`].
    fn wait(&self) {
        let mut state = lock(&self.state);
        loop {
            (state, _) = self
                .changed
                .wait_timeout_while(state, PATIENCE, |state| *state == State::Silent)
                .unwrap_or_else(PoisonError::into_inner);
            if std::mem::take(&mut *state) != State::Working {
                return;
            }
        }
    }
}

impl Heartbeat {
    pub fn beat(&self) {
        self.0.0.set(State::Working);
    }
}

impl Drop for DoneOnDrop {
    fn drop(&mut self) {
        self.0.set(State::Done);
    }
}

/// Registers a service thread, so that its connections are closed in good order when the process
/// exits.
pub(super) fn enroll(inbox: &Arc<Inbox>) {
    // A linker takes the hook out of a static library only if something refers to it.
    std::hint::black_box(&AT_EXIT);
    SERVICES.with(|services| {
        services.retain(|service| service.strong_count() > 0);
        services.push(Arc::downgrade(inbox));
    });
}

/// Starts the departure from the peers of `pairs`, or from all peers if that is `None`, and waits
/// until it is complete.
pub(super) fn leave(inboxes: &[Arc<Inbox>], pairs: Option<Vec<PairKey>>) {
    let progress = Arc::<Progress>::default();
    let heartbeat = Heartbeat(Arc::new(DoneOnDrop(progress.clone())));
    for inbox in inboxes {
        inbox.send(Command::Leave(pairs.clone(), heartbeat.clone()));
    }
    drop(heartbeat);
    // The wait has a timeout, because the service thread blocks if it needs a lock that the exiting
    // thread holds.
    progress.wait();
}

extern "C" fn at_exit() {
    let upgrade =
        |services: &mut Vec<Weak<Inbox>>| services.iter().filter_map(Weak::upgrade).collect();
    let mut inboxes: Vec<Arc<Inbox>> = SERVICES.with_existing(upgrade).unwrap_or_default();
    inboxes.retain(|inbox| !inbox.has_stopped());
    leave(&inboxes, None);
}
