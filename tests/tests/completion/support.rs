//! What the tests of this suite share.

use std::time::{Duration, Instant};

use rucx_tests::{Rank, until};
use ucp::{
    Access, Context, Endpoint, Memory, Operation, Outcome, RemoteKey, Result, Status, Worker,
};

/// A size that is a rendezvous which waits for its receive, on every transport.
pub const LARGE: usize = 3 << 20;

/// One of two ranks, connected to the other.
pub struct Side<'a> {
    pub rank: &'a Rank,
    pub context: Context,
    pub worker: Worker,
    pub endpoint: Endpoint,
    pub is_first: bool,
}

impl<'a> Side<'a> {
    pub fn by_address(rank: &'a Rank) -> Self {
        let context = rank.context();
        let worker = context.worker().unwrap();
        let endpoint = rank.endpoints(&worker).swap_remove(1 - rank.index);
        Self::connect(rank, context, endpoint)
    }

    /// The first rank is the server.
    pub fn by_listener(rank: &'a Rank) -> Self {
        let context = rank.context();
        let worker = context.worker().unwrap();
        let mut listener = worker.listen(([127, 0, 0, 1], 0).into()).unwrap();
        let port = rank.gather(&listener.local_addr().port().to_le_bytes()).swap_remove(0);
        let endpoint = match rank.index {
            0 => worker.block_on(listener.next()).accept().unwrap(),
            _ => worker
                .connect(([127, 0, 0, 1], u16::from_le_bytes([port[0], port[1]])).into())
                .unwrap(),
        };
        Self::connect(rank, context, endpoint)
    }

    /// Runs `body` on a pair of each kind.
    pub fn each(rank: &'a Rank, mut body: impl FnMut(Self)) {
        for make in [Self::by_address, Self::by_listener] {
            body(make(rank));
            rank.barrier();
        }
    }

    fn connect(rank: &'a Rank, context: Context, endpoint: Endpoint) -> Self {
        assert_eq!(endpoint.describe().unwrap().transports[0], rank.setup.transport);
        let worker = endpoint.worker().clone();
        let side = Self { rank, context, worker, endpoint, is_first: rank.index == 0 };
        side.sync();
        side
    }

    /// Returns once each side has seen all that the other has sent. Neither progresses afterwards.
    pub fn sync(&self) {
        const TAG: u64 = 1 << 40;
        let send = self.endpoint.send(TAG, "").start();
        self.worker.recv(TAG, ucp::EXACT, &mut [0; 0]).wait().unwrap();
        send.wait().0.unwrap();
        self.meet();
    }

    pub fn meet(&self) {
        self.rank.progress_barrier(&self.worker);
        self.rank.barrier();
    }

    /// A registered region of this side's, and the key to one like it of the other's.
    pub fn regions(&self, len: usize) -> (Memory, RemoteKey) {
        let memory = self.context.register(vec![0; len], Access::ReadWrite).unwrap();
        let theirs = self.rank.gather(&memory.pack_key()).swap_remove(1 - self.rank.index);
        (memory, self.endpoint.unpack_key(&theirs).unwrap())
    }

    /// Waits for an operation, and fails the test if that never ends.
    #[track_caller]
    pub fn end<T: Outcome, B>(&self, operation: Operation<T, B>) -> Status {
        until(&self.worker, || operation.is_complete());
        status(operation.wait().0)
    }

    /// Progresses for this long.
    pub fn linger(&self, millis: u64) {
        let end = Instant::now() + Duration::from_millis(millis);
        until(&self.worker, || Instant::now() > end);
    }
}

pub fn status<T>(result: Result<T>) -> Status {
    result.map_or_else(|error| error.status(), |_| Status::Ok)
}

pub fn contents(memory: &Memory) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes).unwrap();
    bytes
}
