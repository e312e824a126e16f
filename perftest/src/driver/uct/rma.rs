//! The put, get and atomic tests of UCT.
//!
//! A lane has one put and one get, so `short` and `bcopy` are the same call, and `zcopy` makes one
//! for each piece. Atomic operation number `n` takes the peer's word from `n` to `n + 1`.

use std::ops::Range;

use anyhow::Result;
use uct::{Atomic, AtomicOp, Endpoint, RemoteKey, Width};

use super::runner::Runner;
use crate::driver::pattern::{Bytes, Pattern, check_word};
use crate::driver::traffic::{self, Channel, Initiator, OneSided};
use crate::spec::{Operation, Traffic};

const WORD: usize = size_of::<u64>();
/// What the target of a get holds.
const CONTENTS: Pattern = Pattern(0);

pub fn measure<const VERIFY: bool>(mut runner: Runner<'_>) -> Result<()> {
    let (run, operation) = (runner.run, runner.run.test.kind.operation);
    if operation.is_atomic() {
        runner.target.store(0, &[0; WORD])?;
    } else if VERIFY && operation == Operation::Get {
        runner.target.fill(CONTENTS)?;
    }
    let mut key = RemoteKey::from_bytes(&run.side.exchange(&runner.target.region.key())?)?;
    runner.lane.attach(&mut key)?;
    runner.measure(|runner, numbers, meter| {
        let accesses = Accesses::<VERIFY> {
            key: &key,
            base: key.range().start,
            operation,
            width: if run.test.size() == WORD { Width::U64 } else { Width::U32 },
            end: numbers.end,
            sequence_offsets: [&runner.local, &runner.target]
                .map(|buffer| if VERIFY { buffer.spare_offset() } else { buffer.last_offset() }),
            runner,
        };
        match run.test.kind.traffic {
            Traffic::PingPong => traffic::round(run, accesses, numbers, meter),
            Traffic::OneWay => traffic::round(run, OneSided(accesses), numbers, meter),
        }
    })
}

struct Accesses<'n, 'a, const VERIFY: bool> {
    runner: &'n mut Runner<'a>,
    key: &'n RemoteKey,
    base: u64,
    operation: Operation,
    width: Width,
    end: u64,
    /// Where `put_lat` has its sequence number, in the local and the target buffer: the message's
    /// last byte. The others may arrive after that, so to verify, it is a byte that follows a
    /// fence.
    sequence_offsets: [usize; 2],
}

impl<const VERIFY: bool> Accesses<'_, '_, VERIFY> {
    /// Puts or gets one range of the local buffer.
    #[inline(always)]
    fn copy<const PUT: bool>(&mut self, range: Range<usize>, address: u64) -> Result<()> {
        let (memory, key) = (self.runner.local.at(range), Some(self.key));
        // SAFETY: the range lies in the local buffer, which outlives the lane. The peer keeps what
        // its key names until both sides have finished.
        self.runner.start(
            #[inline(always)]
            |lane, _| unsafe {
                if PUT { lane.put(memory, address, key) } else { lane.get(memory, address, key) }
            },
        )
    }

    /// Puts or gets the whole message.
    #[inline(always)]
    fn copy_all<const PUT: bool>(&mut self) -> Result<()> {
        let mut address = self.base;
        for index in 0..self.runner.local.pieces.len() {
            let piece = self.runner.local.pieces[index].clone();
            self.copy::<PUT>(piece.clone(), address)?;
            address += piece.len() as u64;
        }
        Ok(())
    }

    #[inline(always)]
    fn put(&mut self, number: u64) -> Result<()> {
        if VERIFY {
            self.runner.wait_for_all()?;
            self.runner.local.fill(Pattern(number))?;
        }
        self.copy_all::<true>()
    }

    /// Gets the peer's buffer, which must hold `pattern`.
    fn get_and_check(&mut self, pattern: Pattern) -> Result<()> {
        self.runner.flush()?;
        self.runner.local.fill(pattern.inverted())?;
        self.copy_all::<false>()?;
        self.runner.wait_for_all()?;
        self.runner.local.check(pattern)
    }

    /// Applies an operation to the word that holds `number`. The old value goes to the local buffer.
    #[inline(always)]
    fn atomic(&mut self, op: AtomicOp, operand: u64, number: u64) -> Result<()> {
        let (atomic, result) =
            (Atomic::new(op, self.width, operand, number), self.runner.local.at(0..WORD));
        let (address, key) = (self.base, self.key);
        self.runner.start(
            #[inline(always)]
            |lane, _| {
                // SAFETY: `result` is the first word of the local buffer, which is aligned and
                // outlives the lane. The peer keeps what its key names until both sides have
                // finished.
                unsafe { lane.atomic(atomic, address, key, result.cast()) }
            },
        )?;
        if VERIFY {
            let mut old = [0; WORD];
            self.runner.wait_for_all()?;
            self.runner.local.load(0, &mut old)?;
            check_word(number, u64::from_le_bytes(old), self.width as usize)?;
        }
        Ok(())
    }
}

impl<const VERIFY: bool> Initiator for Accesses<'_, '_, VERIFY> {
    const IS_PLAIN: bool = !VERIFY;

    #[inline(always)]
    fn issue(&mut self, number: u64) -> Result<()> {
        match self.operation {
            Operation::Put if VERIFY => {
                self.put(number)?;
                self.get_and_check(Pattern(number))
            }
            Operation::Put => self.put(number),
            Operation::Get if VERIFY => self.get_and_check(CONTENTS),
            Operation::Get => self.copy_all::<false>(),
            Operation::Swap => self.atomic(AtomicOp::Swap, number + 1, number),
            Operation::CompareSwap => self.atomic(AtomicOp::CompareSwap, number + 1, number),
            _ => self.atomic(AtomicOp::Add, 1, number),
        }
    }

    fn flush(&mut self) -> Result<()> {
        if VERIFY && self.operation.is_atomic() {
            self.atomic(AtomicOp::Add, 0, self.end)?;
        }
        self.runner.flush()
    }
}

/// `put_lat` and `add_lat`, in which each side watches the low byte of the other's sequence number.
impl<const VERIFY: bool> Channel for Accesses<'_, '_, VERIFY> {
    const IS_PLAIN: bool = !VERIFY;
    const CARRIES_ONE_WAY: bool = false;

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        if self.operation == Operation::Add {
            return self.atomic(AtomicOp::Add, 1, number);
        }
        let [written, watched] = self.sequence_offsets;
        self.runner.local.store(written, &[(number + 1) as u8])?;
        self.put(number)?;
        if VERIFY {
            self.runner.lane.fence();
            self.copy::<true>(written..written + 1, self.base + watched as u64)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn receive(&mut self, number: u64, _: u64) -> Result<()> {
        let (runner, is_put, mut byte) = (&mut *self.runner, self.operation == Operation::Put, [0]);
        let watched = if is_put { self.sequence_offsets[1] } else { 0 };
        loop {
            runner.target.load(watched, &mut byte)?;
            if byte == [(number + 1) as u8] {
                break;
            } else if runner.run.test.progress_target {
                runner.idle()?;
            } else {
                runner.run.yield_if_oversubscribed();
            }
        }
        if VERIFY && is_put { runner.target.check(Pattern(number)) } else { Ok(()) }
    }

    fn drain(&mut self) -> Result<()> {
        self.runner.flush()
    }
}
