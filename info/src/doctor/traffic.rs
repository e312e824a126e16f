//! The checked traffic between two doctors. Both do the same, each with its own pattern.

use std::time::Instant;

use ucp::{Access, AtomicOp, Context, EXACT, Endpoint, Error, Memory, Operation, Outcome};
use ucp::{Result, Status, Timed, Worker};

/// A size for each protocol. With the largest, both sides stay under a locked-memory limit of 8 MiB.
const SIZES: [usize; 5] = [8, 1000, 9001, 70_001, LARGEST];
const LARGEST: usize = 1 << 20;
/// A region has a word for atomics, and then the place of puts.
const WORD: usize = size_of::<u64>();

pub const DESCRIPTION: &str = "messages of up to 1 MiB, puts, gets and atomics";

/// Runs one side of the traffic, with its worker and its region.
pub struct Runner {
    pub worker: Worker,
    pub memory: Memory,
}

/// The pattern has no short period, so a misplaced piece shows.
fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let byte = |at| (seed.wrapping_add(at).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    (0..len as u64).map(byte).collect()
}

fn ensure(holds: bool, what: &str) -> Result<()> {
    holds.then_some(()).ok_or_else(|| Error::new(Status::IoError, format!("{what} came out wrong")))
}

pub fn finish<T: Outcome, B>(
    operation: Operation<T, B>,
    what: &str,
    by: Instant,
) -> Result<(T, B)> {
    match operation.wait_until(by) {
        Timed::Done(result, buffer) => Ok((result?, buffer)),
        _ => Err(Error::new(Status::TimedOut, format!("{what} did not end in time (--timeout)"))),
    }
}

impl Runner {
    pub fn new(context: &Context) -> Result<Self> {
        let memory = context.allocate(WORD + LARGEST, Access::ReadWrite)?;
        Ok(Self { worker: context.worker()?, memory })
    }

    /// Waits for the peer's first message, after which there is a connection.
    pub fn await_peer(&self, by: Instant) {
        while self.worker.probe(0, EXACT).is_none() && Instant::now() < by {
            self.worker.progress();
            std::thread::yield_now();
        }
    }

    /// `seeds` are this side's and the peer's.
    pub fn run(&self, endpoint: &Endpoint, key: &[u8], seeds: [u64; 2], by: Instant) -> Result<()> {
        let [ours, theirs] = seeds;
        for (tag, len) in (0..).zip(SIZES) {
            let what = format!("a message of {len} bytes");
            let receive = self.worker.recv(tag, EXACT, vec![0; len]).start();
            finish(endpoint.send(tag, pattern(ours, len)).start(), &what, by)?;
            let (received, bytes) = finish(receive, &what, by)?;
            ensure(received.len == len && bytes == pattern(theirs, len), &what)?;
        }
        let key = endpoint.unpack_key(key)?;
        let (word, place) = (key.address(), key.address().saturating_add(WORD as u64));
        for len in SIZES {
            let what = format!("a put and get of {len} bytes");
            let bytes = pattern(ours ^ len as u64, len);
            let ((), bytes) = finish(endpoint.put(bytes, place, &key).start(), &what, by)?;
            finish(endpoint.flush().start(), &what, by)?;
            let ((), back) = finish(endpoint.get(vec![0; len], place, &key).start(), &what, by)?;
            ensure(back == bytes, &what)?;
        }
        for expected in [0, ours] {
            let add = endpoint.atomic_fetch(AtomicOp::Add, ours, word, &key).start();
            ensure(finish(add, "an atomic", by)?.0 == expected, "an atomic")?;
        }
        Ok(())
    }
}
