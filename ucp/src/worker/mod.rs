//! The safe worker: a [raw worker](raw::Worker) behind its mode's lock, with the memory for
//! requests.

mod drive;
mod listener;
mod mode;
mod release;
mod sleep;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::task::Waker;
use std::time::Instant;

pub use listener::{ConnectionRequest, Listener};
pub(crate) use mode::sealed::Threaded;
pub use mode::{Fits, Mode, Multi, Serialized, Single};
use release::Releases;
pub use sleep::Signal;
use ucs::Result;
use uct::Address;

use crate::operation::RequestSlots;
use crate::raw::{self, Action};
use crate::{Call, Context, Endpoint};

/// How to make a worker.
#[derive(Clone, Debug, Default)]
pub struct WorkerOptions {
    wakeup: bool,
}

impl WorkerOptions {
    /// Whether the worker can sleep, which by default it cannot. If so, it has a descriptor, and
    /// waiting for an operation uses no CPU after a short spin. Its shared-memory peers then pay a
    /// fence for each message to it.
    #[must_use]
    pub fn wakeup(mut self, wakeup: bool) -> Self {
        self.wakeup = wakeup;
        self
    }
}

/// What the lock protects.
pub(crate) struct Locked {
    /// This field is first, so that it is dropped while the slots of its requests still exist.
    pub raw: raw::Worker,
    pub slots: Rc<RequestSlots>,
    /// The wakers of deadlines, by due time and a number that tells apart those of one instant.
    pub timers: RefCell<BTreeMap<(Instant, usize), Waker>>,
    pub has_timers: Cell<bool>,
    /// The threads and tasks that are asleep on the descriptor.
    pub sleepers: Cell<usize>,
}

pub struct Inner<M: Mode> {
    locked: Locked,
    lock: M::Lock,
    releases: Releases,
    waker: uct::Waker,
    is_signalled: Arc<AtomicBool>,
    /// What `Debug` prints, which takes no lock.
    name: String,
}

impl<M: Mode> Drop for Inner<M> {
    fn drop(&mut self) {
        self.releases.run(&self.locked);
        // A waker or a buffer's destructor that panics must not keep the other requests from
        // ending.
        while !self.locked.raw.is_inherited()
            && ucs::unwind::contain(|| self.locked.raw.shut_down()).is_none()
        {}
    }
}

// SAFETY: everything in `Locked` is reached only under the lock, none of its `Rc`s is ever outside
// it, and what it holds of the user's is `Send`. Releases, too, run only under the lock.
unsafe impl<M: Mode + Threaded> Send for Inner<M> {}
// SAFETY: shared access reaches `Locked` only under the lock, and the queue of releases only under
// its mutex.
unsafe impl<M: Mode + Threaded> Sync for Inner<M> {}

pub(crate) struct Guard<'a, M: Mode> {
    locked: &'a Locked,
    _lock: M::Guard<'a>,
}

impl<M: Mode> Deref for Guard<'_, M> {
    type Target = Locked;

    #[inline(always)]
    fn deref(&self) -> &Locked {
        self.locked
    }
}

/// Progresses communication, and matches the messages that arrive. Clones are handles to the same
/// worker, which lives until they and all its endpoints, operations and messages are dropped.
///
/// Nothing moves unless the worker progresses. The calls that wait do that themselves.
pub struct Worker<M: Mode = Single> {
    inner: M::Shared<Inner<M>>,
    marker: M::Marker,
}

impl Context {
    /// A single-threaded worker that never sleeps. [`Worker::new`] makes the other kinds.
    pub fn worker(&self) -> Result<Worker> {
        Worker::new(self, WorkerOptions::default())
    }
}

impl<M: Mode> Worker<M> {
    /// A worker of this mode.
    pub fn new(context: &Context, options: WorkerOptions) -> Result<Self> {
        let (raw, slots) =
            (raw::Worker::new(context, options.wakeup)?, Rc::<RequestSlots>::default());
        let trimmed = slots.clone();
        raw.on_trim(move || trimmed.trim());
        let (timers, has_timers, sleepers, lock, releases, is_signalled) = Default::default();
        let inner = Inner {
            waker: raw.waker().clone(),
            name: format!("{raw:?}"),
            locked: Locked { raw, slots, timers, has_timers, sleepers },
            lock,
            releases,
            is_signalled,
        };
        let inner = M::share(inner);
        // SAFETY: the raw worker stays in its shared allocation until it is dropped.
        unsafe { inner.locked.raw.guard_against_forks() };
        Ok(Self { inner, marker: M::Marker::default() })
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, M> {
        self.enter(M::lock(&self.inner.lock))
    }

    /// Does the [releases](release) that have waited for the lock, which is now held.
    #[inline(always)]
    fn enter<'a>(&'a self, lock: M::Guard<'a>) -> Guard<'a, M> {
        let Inner { locked, releases, .. } = &*self.inner;
        if M::IS_THREADED && releases.any() {
            releases.run(locked);
        }
        Guard { _lock: lock, locked }
    }

    /// A weak reference to the worker, for handlers that the worker itself keeps.
    pub(crate) fn weak(&self) -> impl Fn() -> Option<Self> + use<M> {
        let weak = M::downgrade(&self.inner);
        move || Some(Self { inner: M::upgrade(&weak)?, marker: M::Marker::default() })
    }

    /// The address from which peers make endpoints to this worker. From the first call on they can
    /// connect, whether or not the worker progresses.
    pub fn address(&self) -> Result<Address> {
        self.lock().raw.address()
    }

    /// An endpoint to another worker, or to this one. It connects at its first use.
    pub fn endpoint(&self, address: &Address) -> Result<Endpoint<M>> {
        self.lock().raw.endpoint(address).map(|key| Endpoint::new(self.clone(), key))
    }

    /// An endpoint to the worker that [listens](Self::listen) at a socket address. It can be used
    /// at once, and fails if the server is not there or rejects it.
    pub fn connect(&self, listener: SocketAddr) -> Result<Endpoint<M>> {
        self.connect_as(listener, 0)
    }

    /// Like [`connect`](Self::connect), with a number that the server sees before it accepts.
    pub fn connect_as(&self, listener: SocketAddr, client_id: u64) -> Result<Endpoint<M>> {
        self.lock()
            .raw
            .connect(listener, None, client_id)
            .map(|key| Endpoint::new(self.clone(), key))
    }

    /// Moves communication on, runs handlers, and returns the number of events. It never waits.
    #[inline(always)]
    pub fn progress(&self) -> usize {
        let worker = self.lock();
        let events = worker.raw.progress();
        if worker.has_timers.get() { events + worker.fire_timers() } else { events }
    }

    /// [Flushes](Endpoint::flush) every endpoint. It also fails, once, after a peer has died with
    /// puts or atomics that no flush had confirmed.
    pub fn flush(&self) -> Call<'_, (), (), M> {
        Call::bare(self, Action::FlushAll)
    }

    /// Makes the puts, gets and atomics that were posted so far take effect at each peer before
    /// those that are posted later.
    pub fn fence(&self) -> Result<()> {
        self.lock().raw.fence()
    }
}

impl Locked {
    /// Takes one timer at a time, so that a waker's panic leaves the others for the next progress.
    #[cold]
    fn fire_timers(&self) -> usize {
        let now = Instant::now();
        let next = || {
            let mut timers = self.timers.borrow_mut();
            let waker = timers.first_entry().filter(|timer| timer.key().0 <= now)?.remove();
            self.has_timers.set(!timers.is_empty());
            Some(waker)
        };
        std::iter::from_fn(next).map(Waker::wake).count()
    }
}

impl<M: Mode> Clone for Worker<M> {
    #[inline(always)]
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), marker: self.marker }
    }
}

impl<M: Mode> PartialEq for Worker<M> {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(&*self.inner, &*other.inner)
    }
}

impl<M: Mode> Eq for Worker<M> {}

impl<M: Mode> Unpin for Worker<M> {}

impl<M: Mode> std::fmt::Debug for Worker<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.inner.name)
    }
}
