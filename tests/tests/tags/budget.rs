//! Unexpected messages stay within the receiver's budget, and senders get their credit back.

use rucx_tests::{Heap, Random, Rank, check, expect, jobs, pattern, until};
use ucp::{ANY, EXACT, Endpoint, Status, Worker};

const BUDGET: usize = 1 << 20;
const FLOOD: u64 = 1000;
/// What each send that is still outstanding may add.
const HEADER: usize = 192;
/// The buffers that a connection gets with its first traffic, and the pools' last chunks.
const FIXED: usize = 320 << 10;

fn len(tag: u64) -> usize {
    [8, 5000, 12_000, 70_000][Random(tag).below(4)]
}

/// Rank 0 sends twenty times the budget, of which rank 1 receives nothing until it has seen the last.
fn flood(rank: &Rank, worker: &Worker, endpoint: &Endpoint, budget: usize) {
    if rank.index == 0 {
        let send = |tag| endpoint.send(tag, pattern(tag, len(tag))).start();
        let sends: Vec<_> = (0..FLOOD).map(send).collect();
        sends.into_iter().for_each(|send| send.wait().0.unwrap());
    } else {
        let mut buffer = vec![0; 70_000];
        let before = Heap::bytes();
        until(worker, || worker.probe(FLOOD - 1, EXACT).is_some());
        let held = Heap::bytes().saturating_sub(before);
        assert!(held <= budget + FLOOD as usize * HEADER + FIXED, "{held} bytes");
        for tag in 0..FLOOD {
            let received = worker.recv(0, ANY, &mut buffer).wait().unwrap();
            assert_eq!((received.tag, received.len), (tag, len(tag)));
            check(tag, &buffer[..received.len]);
        }
    }
    rank.progress_barrier(worker);
}

/// Only an eager message can go by `try_send`.
fn send_eagerly(worker: &Worker, endpoint: &Endpoint, tag: u64, len: usize) {
    until(worker, || match endpoint.try_send(tag, &pattern(tag, len)) {
        Err(error) if error.status() == Status::NoResource => false,
        outcome => outcome.map(|()| true).unwrap(),
    });
}

jobs! {
    fn a_flood_stays_in_the_budget_and_in_order_and_eager_sends_resume(
        rank, ranks = 2, UNEXPECTED_BUDGET = BUDGET, RNDV_THRESH = "inf"
    ) {
        let (worker, endpoint) = rank.pair();
        for _ in 0..2 {
            flood(rank, &worker, &endpoint, BUDGET);
            (0..50).for_each(|tag| send_eagerly(&worker, &endpoint, tag, 8000));
            (0..50).for_each(|tag| expect(&worker, tag, 8000));
            rank.progress_barrier(&worker);
        }
    }

    fn so_does_a_flood_on_a_stream(rank, ranks = 2, UNEXPECTED_BUDGET = BUDGET) on [shm, tcp] {
        let (worker, endpoint) = rank.pair();
        if rank.index == 0 {
            let send = |seed| endpoint.stream_send(pattern(seed, len(seed))).start();
            let sends: Vec<_> = (0..FLOOD).map(send).collect();
            endpoint.send(0, "").wait().unwrap();
            sends.into_iter().for_each(|send| send.wait().0.unwrap());
        } else {
            let (mut buffer, before) = (vec![0; 70_000], Heap::bytes());
            expect(&worker, 0, 0);
            let held = Heap::bytes().saturating_sub(before);
            assert!(held <= BUDGET + FLOOD as usize * HEADER + FIXED, "{held} bytes");
            for seed in 0..FLOOD {
                endpoint.stream_recv_all(&mut buffer[..len(seed)]).wait().unwrap();
                check(seed, &buffer[..len(seed)]);
            }
        }
        rank.progress_barrier(&worker);
    }

    fn without_a_budget_no_payload_is_held(rank, ranks = 2, UNEXPECTED_BUDGET = 0) {
        let (worker, endpoint) = rank.pair();
        flood(rank, &worker, &endpoint, 0);
    }

    fn two_sides_that_flood_each_other_do_not_deadlock(rank, ranks = 2) on [shm, tcp] {
        for budget in ["0", "500", "1000", "4k", "100k"] {
            let (worker, endpoint) = rank.pair_with(&[("UNEXPECTED_BUDGET", budget)]);
            let len = |tag: u64| [0, 8, 300, 700, 5000][Random(tag).below(5)];
            for tags in [0..200, 200..203, 203..210, 210..240] {
                let send = |tag| endpoint.send(tag, pattern(tag, len(tag))).start();
                let sends: Vec<_> = tags.clone().map(send).collect();
                tags.rev().for_each(|tag| expect(&worker, tag, len(tag)));
                sends.into_iter().for_each(|send| send.wait().0.unwrap());
            }
            if budget != "0" {
                send_eagerly(&worker, &endpoint, 0, 0);
                expect(&worker, 0, 0);
            }
            rank.progress_barrier(&worker);
        }
    }

    fn credit_that_is_spent_after_a_denial_comes_back(
        rank, ranks = 2, UNEXPECTED_BUDGET = 5120
    ) on [shm, tcp] {
        const MOST: usize = 3700;
        let (worker, endpoint) = rank.pair();
        // This gets nearly all of the budget as credit, which is then too little for the next.
        assert_eq!(endpoint.try_send(0, &[0; MOST]).unwrap_err().status(), Status::NoResource);
        let denied = endpoint.send(0, pattern(0, 5000)).start();
        expect(&worker, 0, 5000);
        denied.wait().0.unwrap();
        for tag in 1..4 {
            send_eagerly(&worker, &endpoint, tag, MOST);
            expect(&worker, tag, MOST);
        }
        rank.progress_barrier(&worker);
    }

    fn a_sender_whose_messages_never_fit_leaves_the_budget_to_others(
        rank, ranks = 3, UNEXPECTED_BUDGET = "64k", RNDV_THRESH = "inf"
    ) on [shm, tcp] {
        let worker = rank.context().worker().unwrap();
        let endpoints = rank.endpoints(&worker);
        for tag in 0..100 {
            match rank.index {
                0 => expect(&worker, tag, 70_000),
                1 => endpoints[0].send(tag, pattern(tag, 70_000)).wait().unwrap(),
                _ => {}
            }
        }
        rank.barrier();
        match rank.index {
            0 => expect(&worker, 0, 8000),
            1 => {}
            _ => send_eagerly(&worker, &endpoints[0], 0, 8000),
        }
        rank.barrier();
    }
}
