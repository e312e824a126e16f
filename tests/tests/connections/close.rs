//! Closing an endpoint: in good order, whatever the peer is doing, and by force.

use rucx_tests::{Rank, check, expect, jobs, pattern, until};
use ucp::{EXACT, Status};

/// Rank 0 closes without waiting for its sends, and ends with nothing dropped.
fn close_and_exit(rank: &Rank, lengths: &[usize], receiver_waits: bool) {
    let (worker, endpoint) = rank.pair();
    let messages = (0..).zip(lengths.iter().copied());
    if rank.index == 0 {
        messages.for_each(|(tag, len)| drop(endpoint.send(tag, pattern(tag, len)).start()));
        endpoint.close().wait().unwrap();
        rank.exit();
    }
    if receiver_waits {
        rank.barrier();
    }
    messages.for_each(|(tag, len)| expect(&worker, tag, len));
}

jobs! {
    fn all_arrives_after_a_flushing_close_and_exit(rank, ranks = 2, RNDV_THRESH = "200k") {
        close_and_exit(rank, &[8, 100_000, 2 << 20, 5000, 0].repeat(8), false);
    }

    fn a_flushing_close_does_not_need_the_peer_to_progress(rank, ranks = 2) {
        close_and_exit(rank, &[8, 100, 0].repeat(30), true);
    }

    fn a_close_succeeds_after_the_peer_has_left_in_good_order(rank, ranks = 2) {
        for has_noticed in [false, true] {
            let (worker, endpoint) = rank.pair();
            let send = endpoint.send(1, pattern(1, 1 << 20)).start();
            expect(&worker, 1, 1 << 20);
            send.wait().0.unwrap();
            if rank.index == 0 {
                endpoint.close().wait().unwrap();
                drop((endpoint, worker));
                rank.barrier();
                continue;
            }
            rank.barrier();
            until(&worker, || !has_noticed || endpoint.status().is_err());
            endpoint.close().wait().unwrap();
        }
    }

    fn a_closed_endpoint_refuses_sends(rank, ranks = 2) on [shm, tcp] {
        let (worker, endpoint) = rank.pair();
        endpoint.close().wait().unwrap();
        assert_eq!(endpoint.send(1, "late").wait().unwrap_err().status(), Status::NotConnected);
        assert_eq!(endpoint.try_send(1, b"late").unwrap_err().status(), Status::NotConnected);
        rank.progress_barrier(&worker);
    }

    fn an_abort_ends_its_operations_and_spares_another_endpoint(rank, ranks = 2) {
        const COUNT: u64 = 8;
        rank.each_protocol(|worker, spared, _, len| {
            let address = rank.addresses(worker).remove(1 - rank.index);
            // The more turns before the abort, the further the operations have come.
            for (round, turns) in (0..).zip([0, 1, 3, 10]) {
                let tags = round * 2 * COUNT..(round + 1) * 2 * COUNT;
                let is_spared = |tag: u64| tag % 2 == 1;
                let take_turns = || for turn in 0..2 * turns {
                    rank.barrier();
                    (turn % 2 != rank.index).then(|| worker.progress());
                };
                if rank.index == 0 {
                    let doomed = worker.endpoint(&address).unwrap();
                    let send = |tag| {
                        let endpoint = if is_spared(tag) { spared } else { &doomed };
                        endpoint.send(tag, pattern(tag, len)).start()
                    };
                    let (kept, lost): (Vec<_>, Vec<_>) =
                        tags.map(|tag| (tag, send(tag))).partition(|(tag, _)| is_spared(*tag));
                    take_turns();
                    doomed.abort();
                    for (_, send) in lost {
                        assert!(send.is_complete());
                        let (sent, mut buffer) = send.wait();
                        assert!(sent.err().is_none_or(|error| error.status() == Status::Canceled));
                        std::hint::black_box(&mut buffer).fill(0);
                        std::hint::black_box(buffer);
                    }
                    kept.into_iter().for_each(|(_, send)| send.wait().0.unwrap());
                    spared.send(u64::MAX, "").wait().unwrap();
                } else {
                    let receives: Vec<_> =
                        tags.map(|tag| (tag, worker.recv(tag, EXACT, vec![0; len]).start())).collect();
                    take_turns();
                    expect(worker, u64::MAX, 0);
                    for (tag, receive) in receives {
                        receive.cancel();
                        match receive.wait() {
                            (Ok(_), buffer) => check(tag, &buffer),
                            (Err(error), _) => {
                                assert_eq!((error.status(), is_spared(tag)), (Status::Canceled, false));
                            }
                        }
                    }
                }
                rank.progress_barrier(worker);
            }
        });
    }
}
