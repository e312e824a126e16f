//! What the tests of this suite share.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rucx_tests::Rank;
use ucp::{
    Access, ActiveMessage, Context, Endpoint, Memory, Mode, RemoteKey, Result, Single, Status,
    Worker, WorkerOptions,
};

/// A size that is a rendezvous on every transport.
pub const LARGE: usize = 3 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Allocated,
    Registered,
}

pub const KINDS: [Kind; 2] = [Kind::Allocated, Kind::Registered];

impl Kind {
    pub fn region(self, context: &Context, len: usize, access: Access) -> Memory {
        match self {
            Self::Allocated => context.allocate(len, access).unwrap(),
            Self::Registered => context.register(vec![0; len], access).unwrap(),
        }
    }
}

/// One of two ranks, connected to the other.
pub struct Side<'a, M: Mode = Single> {
    pub rank: &'a Rank,
    pub context: Context,
    pub worker: Worker<M>,
    pub endpoint: Endpoint<M>,
    pub is_first: bool,
}

impl<'a> Side<'a> {
    pub fn new(rank: &'a Rank) -> Self {
        Self::with(rank, false)
    }

    /// Keeps the active messages with this id.
    pub fn inbox(&self, id: u16) -> Inbox {
        Inbox::new(&self.worker, id)
    }
}

impl<'a, M: Mode> Side<'a, M> {
    pub fn with(rank: &'a Rank, wakeup: bool) -> Self {
        let context = rank.context();
        let worker = Worker::new(&context, WorkerOptions::default().wakeup(wakeup)).unwrap();
        let endpoint = rank.endpoints(&worker).swap_remove(1 - rank.index);
        assert_eq!(endpoint.describe().unwrap().transports[0], rank.setup.transport);
        rank.progress_barrier(&worker);
        // Neither side progresses from here on, unless its test does.
        rank.barrier();
        Self { rank, context, worker, endpoint, is_first: rank.index == 0 }
    }

    pub fn meet(&self) {
        self.rank.progress_barrier(&self.worker);
        self.rank.barrier();
    }

    /// Gives the other side some bytes, and gets its.
    pub fn swap(&self, bytes: &[u8]) -> Vec<u8> {
        let mut all = self.rank.gather_while(bytes, || _ = self.worker.progress());
        self.rank.barrier();
        all.swap_remove(1 - self.rank.index)
    }

    /// A region of this side's, and the key to one like it of the other's.
    pub fn regions(&self, kind: Kind, len: usize, access: Access) -> (Memory, RemoteKey) {
        let memory = kind.region(&self.context, len, access);
        let key = self.endpoint.unpack_key(&self.swap(&memory.pack_key())).unwrap();
        self.meet();
        (memory, key)
    }

    /// The sizes around each switch of protocol, and a few more.
    pub fn sizes(&self) -> Vec<usize> {
        let table = self.endpoint.describe().unwrap();
        let switches =
            table.contiguous.iter().chain(&table.noncontiguous).map(|row| *row.sizes.start());
        let switches = switches.filter(|&size| size < LARGE).chain([8, 4096]);
        let around = switches.flat_map(|size| size.saturating_sub(1)..=size + 1);
        let mut sizes: Vec<_> = around.chain([LARGE]).collect();
        sizes.sort_unstable();
        sizes.dedup();
        sizes
    }
}

pub struct Inbox(Worker, Rc<RefCell<VecDeque<ActiveMessage>>>, u16);

impl Inbox {
    pub fn new(worker: &Worker, id: u16) -> Self {
        let inbox = Self(worker.clone(), Rc::default(), id);
        let messages = inbox.1.clone();
        worker.set_am_handler(id, move |message| messages.borrow_mut().push_back(message));
        inbox
    }

    pub fn next(&self) -> ActiveMessage {
        until(&self.0, || self.1.borrow_mut().pop_front())
    }

    pub fn is_empty(&self) -> bool {
        self.1.borrow().is_empty()
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.0.remove_am_handler(self.2);
    }
}

/// Progresses until there is an outcome.
pub fn until<T, M: Mode>(worker: &Worker<M>, mut outcome: impl FnMut() -> Option<T>) -> T {
    loop {
        if let Some(outcome) = outcome() {
            return outcome;
        }
        if worker.progress() == 0 {
            std::thread::yield_now();
        }
    }
}

/// Gives something that must not happen the chance to.
pub fn linger<M: Mode>(worker: &Worker<M>) {
    let end = Instant::now() + Duration::from_millis(15);
    until(worker, || (Instant::now() > end).then_some(()));
}

pub fn contents(memory: &Memory) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes).unwrap();
    bytes
}

pub fn status<T>(result: Result<T>) -> Status {
    result.map_or_else(|error| error.status(), |_| Status::Ok)
}
