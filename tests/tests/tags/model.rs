//! Random sends, receives, probes and cancels against a plain model of matching.
//!
//! Both ranks run the same model from the same seed. They take turns, and end each with a message, so
//! that all of one turn has arrived before the next begins.

use std::collections::HashMap;

use rucx_tests::{Random, Rank, check, expect, jobs, pattern};
use ucp::{Endpoint, Operation, Received, Status, Worker};

const THRESHOLD: usize = 80_000;
const LENGTHS: [usize; 8] = [0, 1, 8, 100, 5000, 20_000, THRESHOLD - 1, THRESHOLD];
/// The tag that ends a turn. Every mask has this bit.
const TURN: u64 = 1 << 63;

#[derive(Clone, Copy)]
struct Sent {
    number: u64,
    tag: u64,
    len: usize,
    awaits_match: bool,
}

#[derive(Clone, Copy)]
struct Posted {
    number: u64,
    tag: u64,
    mask: u64,
}

impl Posted {
    fn matches(&self, sent: &Sent) -> bool {
        (self.tag ^ sent.tag) & self.mask == 0
    }
}

struct Run<'a> {
    worker: &'a Worker,
    /// Only the sender has it.
    endpoint: Option<&'a Endpoint>,
    random: Random,
    count: u64,
    unexpected: Vec<Sent>,
    posted: Vec<Posted>,
    /// What each receive must get, and how each send must end.
    matched: HashMap<u64, Sent>,
    withdrawn: Vec<u64>,
    sends: HashMap<u64, Operation<(), Vec<u8>>>,
    receives: HashMap<u64, Operation<Received, Vec<u8>>>,
}

impl Run<'_> {
    fn number(&mut self) -> u64 {
        self.count += 1;
        self.count
    }

    fn tag(&mut self) -> u64 {
        self.random.word() & (3 << 40 | 3)
    }

    fn send(&mut self) {
        let (number, tag) = (self.number(), self.tag());
        let (len, is_synchronous) = (LENGTHS[self.random.below(8)], self.random.below(3) == 0);
        let sent = Sent { number, tag, len, awaits_match: is_synchronous || len >= THRESHOLD };
        match self.posted.iter().position(|posted| posted.matches(&sent)) {
            Some(index) => _ = self.matched.insert(self.posted.remove(index).number, sent),
            None => self.unexpected.push(sent),
        }
        if let Some(endpoint) = self.endpoint {
            let call = if is_synchronous { Endpoint::send_sync } else { Endpoint::send };
            self.sends.insert(number, call(endpoint, tag, pattern(number, len)).start());
        }
    }

    fn cancel_send(&mut self, number: u64) {
        let is_it = |sent: &Sent| sent.number == number && sent.awaits_match;
        if let Some(index) = self.unexpected.iter().position(is_it) {
            self.withdrawn.push(self.unexpected.remove(index).number);
        }
        self.sends.get(&number).into_iter().for_each(Operation::cancel);
    }

    fn receive(&mut self, tag: u64, mask: u64, by_probe: bool) {
        let posted = Posted { number: self.number(), tag, mask: mask | TURN };
        let index = self.unexpected.iter().position(|sent| posted.matches(sent));
        let found = index.map(|index| self.unexpected.remove(index));
        match found {
            Some(sent) => _ = self.matched.insert(posted.number, sent),
            None if by_probe => {}
            None => self.posted.push(posted),
        }
        if self.endpoint.is_none() {
            let seen = self.worker.probe(tag, posted.mask).map(|seen| (seen.tag, seen.len));
            assert_eq!(seen, found.map(|sent| (sent.tag, sent.len)));
            let buffer = vec![0; THRESHOLD];
            let receive = if by_probe {
                self.worker.take_message(tag, posted.mask).map(|taken| taken.recv(buffer).start())
            } else {
                Some(self.worker.recv(tag, posted.mask, buffer).start())
            };
            self.receives.extend(receive.map(|receive| (posted.number, receive)));
        }
    }

    fn cancel_receive(&mut self, number: u64) {
        self.posted.retain(|posted| posted.number != number);
        self.receives.get(&number).into_iter().for_each(Operation::cancel);
    }

    /// A few numbers of recent operations.
    fn victims(&mut self) -> Vec<u64> {
        (0..4).map(|_| self.count.saturating_sub(self.random.below(30) as u64)).collect()
    }

    fn finish(mut self) {
        (0..=self.count).for_each(|number| self.cancel_receive(number));
        (0..self.unexpected.len()).for_each(|_| self.receive(0, 0, false));
        for (number, send) in self.sends {
            let fate = self.withdrawn.contains(&number).then_some(Status::Canceled);
            assert_eq!(send.wait().0.err().map(|error| error.status()), fate, "send {number}");
        }
        for (number, receive) in self.receives {
            let ((received, buffer), sent) = (receive.wait(), self.matched.get(&number));
            let received = received.map(|r| (r.tag, r.len)).map_err(|error| error.status());
            assert_eq!(received, sent.map(|sent| (sent.tag, sent.len)).ok_or(Status::Canceled));
            sent.into_iter().for_each(|sent| check(sent.number, &buffer[..sent.len]));
        }
    }
}

fn play(rank: &Rank, worker: &Worker, endpoint: &Endpoint, seed: u64) {
    let end_turn_of = |index: usize| match rank.index == index {
        true => endpoint.send(TURN, "").wait().unwrap(),
        false => expect(worker, TURN, 0),
    };
    let (count, unexpected, posted, matched, withdrawn, sends, receives) = Default::default();
    let (endpoint, random) = ((rank.index == 0).then_some(endpoint), Random(seed));
    let mut run = Run {
        worker,
        endpoint,
        random,
        count,
        unexpected,
        posted,
        matched,
        withdrawn,
        sends,
        receives,
    };
    for _ in 0..40 {
        run.victims().into_iter().for_each(|number| run.cancel_send(number));
        (0..run.random.below(12)).for_each(|_| run.send());
        end_turn_of(0);
        for _ in 0..run.random.below(12) {
            let mask = [u64::MAX, u64::MAX, 0, 3, run.random.word()][run.random.below(5)];
            let (tag, by_probe) = (run.tag(), run.random.below(4) == 0);
            run.receive(tag, mask, by_probe);
        }
        run.victims().into_iter().for_each(|number| run.cancel_receive(number));
        end_turn_of(1);
    }
    run.finish();
    rank.progress_barrier(worker);
}

jobs! {
    fn matching_follows_the_model(rank, ranks = 2, RNDV_THRESH = THRESHOLD) {
        let (worker, endpoint) = rank.pair();
        (1..=5).for_each(|seed| play(rank, &worker, &endpoint, seed));
    }
}
