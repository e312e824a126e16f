//! Which receive gets which message: masks, probes, truncation, order, and very long queues.

use rucx_tests::{Random, check, expect, jobs, pattern, until};
use ucp::{ANY, EXACT, Endpoint, Status};

const MANY: u64 = 100_000;
const LAST: u64 = u64::MAX;

/// Tags that differ only in their high bits, only in their low bits, or in steps of a page.
fn awkward_tag(index: u64) -> u64 {
    [index << 44, index, index << 12 | 1 << 40][index as usize % 3]
}

jobs! {
    fn every_bit_of_a_mask_counts(rank, ranks = 2) on [shm, tcp] {
        let (worker, endpoint) = rank.pair();
        let post = |bit: u32| worker.recv(u64::MAX, 1 << bit, vec![0; 8]).start();
        let early: Vec<_> = (0..64).rev().map(post).collect();
        rank.barrier();
        for tag in (0..128).map(|bit| 1 << (bit % 64)).chain([0]) {
            endpoint.send(tag, pattern(tag, 8)).wait().unwrap();
        }
        expect(&worker, 0, 8);
        let late: Vec<_> = (0..64).rev().map(post).collect();
        for (bit, receive) in (0..64).rev().cycle().zip(early.into_iter().chain(late)) {
            let (received, buffer) = receive.wait();
            assert_eq!(received.unwrap().tag, 1 << bit);
            check(1 << bit, &buffer);
        }
        rank.progress_barrier(&worker);
    }

    fn a_probe_sees_a_message_and_a_matched_probe_takes_it(rank, ranks = 2) {
        rank.each_protocol(|worker, endpoint, _, len| {
            let sends = [5, 6, 7].map(|tag| endpoint.send(tag, pattern(tag, len)).start());
            until(worker, || worker.probe(7, EXACT).is_some());
            let seen = worker.probe(0, ANY).unwrap();
            assert_eq!((seen.tag, seen.len, worker.probe(4, EXACT)), (5, len, None));
            let first = worker.take_message(4, !3).unwrap();
            assert_eq!((first.matched(), worker.probe(5, EXACT)), (seen, None));
            drop(worker.take_message(0, ANY).unwrap());
            assert_eq!(worker.probe(0, ANY).unwrap().tag, 7);
            expect(worker, 7, len);
            let mut buffer = vec![0; len];
            assert_eq!(first.recv(&mut buffer).wait(), Ok(seen));
            check(5, &buffer);
            sends.into_iter().for_each(|send| send.wait().0.unwrap());
        });
    }

    fn a_truncated_receive_is_filled_and_tells_the_tag_and_length(rank, ranks = 2) {
        rank.each_protocol(|worker, endpoint, _, len| {
            let cases = [0, 1, len / 2, len - 1].map(|room| [(room, true), (room, false)]);
            for (tag, &(room, is_expected)) in (0..).zip(cases.as_flattened()) {
                let mut buffer = vec![0xee; len];
                let (target, beyond) = buffer.split_at_mut(room);
                worker.scope(|scope| {
                    let send = || endpoint.send(tag, pattern(tag, len)).start_in(scope);
                    if !is_expected {
                        send();
                        until(worker, || worker.probe(tag, EXACT).is_some());
                    }
                    let receive = worker.recv(tag, EXACT, &mut *target).start_in(scope);
                    if is_expected {
                        rank.progress_barrier(worker);
                        send();
                    }
                    until(worker, || receive.is_complete());
                    assert_eq!(receive.matched().map(|m| (m.tag, m.len)), Some((tag, len)));
                    assert_eq!(receive.wait().0.unwrap_err().status(), Status::MessageTruncated);
                    Ok(())
                }).unwrap();
                check(tag, target);
                assert!(beyond.iter().all(|&byte| byte == 0xee));
            }
        });
    }

    fn each_of_three_senders_is_matched_in_order_across_protocols(
        rank, ranks = 4, RNDV_THRESH = "128k"
    ) {
        const EACH: usize = 60;
        let worker = rank.context().worker().unwrap();
        let endpoints = rank.endpoints(&worker);
        let len = |tag: u64| [0, 8, 3000, 100_000, 200_000][Random(tag).below(5)];
        if rank.index > 0 {
            let send = |tag: u64| {
                let call = if tag.is_multiple_of(7) { Endpoint::send_sync } else { Endpoint::send };
                call(&endpoints[0], tag, pattern(tag, len(tag))).start()
            };
            let sends: Vec<_> = (0..EACH).map(|n| send((rank.index << 32 | n) as u64)).collect();
            sends.into_iter().for_each(|send| send.wait().0.unwrap());
        } else {
            let mut next = [0; 4];
            for _ in 0..3 * EACH / 12 {
                let receives = [(); 12].map(|()| worker.recv(0, ANY, vec![0; 200_000]).start());
                for (received, buffer) in receives.map(|receive| receive.wait()) {
                    let received = received.unwrap();
                    let next = &mut next[received.tag as usize >> 32];
                    assert_eq!((received.tag as u32, received.len), (*next, len(received.tag)));
                    check(received.tag, &buffer[..received.len]);
                    *next += 1;
                }
            }
        }
        rank.progress_barrier(&worker);
    }

    /// A search from the oldest would take billions of steps.
    fn very_many_posted_and_unexpected_tags_are_matched_newest_first(
        rank, ranks = 2
    ) on [shm, tcp] {
        let (worker, endpoint) = rank.pair();
        if rank.index == 0 {
            rank.barrier();
            worker.scope(|scope| {
                for tag in (0..MANY).rev().chain(MANY..2 * MANY).map(awkward_tag).chain([LAST]) {
                    endpoint.send(tag, pattern(tag, 8)).start_in(scope);
                }
                Ok(())
            }).unwrap();
        } else {
            let post = |tag| (tag, worker.recv(tag, EXACT, vec![0; 8]).start());
            let posted: Vec<_> = (0..MANY).map(awkward_tag).map(post).collect();
            rank.barrier();
            expect(&worker, LAST, 8);
            (MANY..2 * MANY).rev().for_each(|index| expect(&worker, awkward_tag(index), 8));
            posted.into_iter().for_each(|(tag, receive)| check(tag, &receive.wait().1));
            assert_eq!(worker.probe(0, ANY), None);
        }
        rank.progress_barrier(&worker);
    }
}
