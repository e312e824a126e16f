//! Closing an endpoint: in good order, whatever the peer is doing, and by force.

use rucx_tests::{Heap, Rank, check, expect, jobs, pattern, until};
use ucp::{ANY, EXACT, Generic, Pack, Status};

const LARGE: usize = 3 << 20;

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

/// A message whose sender dies when its data is asked for.
struct Fatal<'a>(&'a Rank);

impl Pack for Fatal<'_> {
    fn packed_len(&self) -> usize {
        LARGE
    }

    fn pack(&mut self, _: usize, _: &mut [u8]) -> ucp::Result<usize> {
        self.0.die()
    }
}

jobs! {
    fn a_close_does_not_wait_for_receives_and_its_messages_still_arrive(rank, ranks = 2) {
        let (worker, endpoint) = rank.pair();
        let messages = || (0..).zip([LARGE, 8, 300_000, LARGE, 0]);
        let sends: Vec<_> =
            messages().map(|(tag, len)| endpoint.send(tag, pattern(tag, len)).start()).collect();
        endpoint.close().wait().unwrap();
        sends.into_iter().for_each(|send| send.wait().0.unwrap());
        rank.progress_barrier(&worker);
        if rank.index == 0 {
            rank.exit();
        }
        rank.barrier();
        for (tag, len) in messages() {
            let (received, bytes) = worker.recv(0, ANY, vec![0; len]).start().wait();
            assert_eq!(received.map(|received| (received.tag, received.len)), Ok((tag, len)));
            check(tag, &bytes);
        }
    }

    fn a_message_of_a_closing_endpoint_may_be_received_or_dropped_at_any_moment(rank, ranks = 2) {
        let (worker, _kept) = rank.pair();
        let (address, before) = (rank.addresses(&worker).remove(1), Heap::bytes());
        for tag in 0..16 {
            let closing = (rank.index == 0).then(|| {
                let endpoint = worker.endpoint(&address).unwrap();
                (endpoint.send(tag, pattern(tag, LARGE)).start(), endpoint.close().start())
            });
            for turn in 0..tag as usize / 2 * 3 {
                rank.barrier();
                (turn % 2 == rank.index).then(|| worker.progress());
            }
            match closing {
                Some((send, close)) => close.wait().0.and(send.wait().0).unwrap(),
                None if tag % 2 == 0 => expect(&worker, tag, LARGE),
                None => until(&worker, || worker.take_message(tag, EXACT).is_some()),
            }
            rank.progress_barrier(&worker);
        }
        until(&worker, || Heap::bytes() < before + LARGE / 2);
        rank.barrier();
    }

    fn past_the_receivers_budget_a_close_waits_for_the_receive(
        rank, ranks = 2, UNEXPECTED_BUDGET = LARGE
    ) on [shm, tcp] {
        let (worker, endpoint) = rank.pair();
        let other = rank.endpoints(&worker).remove(1 - rank.index);
        let (send, close) = (endpoint.send(1, pattern(1, LARGE)).start(), endpoint.close().start());
        for tag in 2..5 {
            other.send(tag, "").wait().unwrap();
            expect(&worker, tag, 0);
        }
        assert!(!send.is_complete() && !close.is_complete() && Heap::bytes() < 2 * LARGE);
        rank.progress_barrier(&worker);
        expect(&worker, 1, LARGE);
        close.wait().0.and(send.wait().0).unwrap();
        rank.progress_barrier(&worker);
    }

    fn a_receive_fails_if_its_sender_has_died_in_its_close(rank, ranks = 2) on [shm, tcp] {
        let (worker, endpoint) = rank.pair();
        if rank.index == 0 {
            worker.scope(|scope| {
                let _send = endpoint.send(1, Generic::new(Fatal(rank))).start_in(scope);
                endpoint.close().wait()
            }).unwrap();
        }
        until(&worker, || endpoint.status().is_err());
        assert!(Heap::bytes() < LARGE, "the message's memory was not freed");
        let received = worker.recv(1, EXACT, vec![0; LARGE]).start().wait().0;
        assert_eq!(received.unwrap_err(), endpoint.status().unwrap_err());
    }

    fn a_close_that_is_under_way_does_not_touch_a_new_endpoint(rank, ranks = 2) on [shm, tcp] {
        let worker = rank.context().worker().unwrap();
        let address = rank.addresses(&worker).remove(1 - rank.index);
        for is_forced in [false, true] {
            let old = worker.endpoint(&address).unwrap();
            let (unmatched, close) = (old.send_sync(1, "").start(), old.close().start());
            let new = worker.endpoint(&address).unwrap();
            let read = new.stream_recv_all(vec![0; 200]).start();
            let send = new.send(2, pattern(2, LARGE)).start();
            new.stream_send(&pattern(3, 200)[..100]).wait().unwrap();
            rank.progress_barrier(&worker);
            if is_forced { old.abort() } else { expect(&worker, 1, 0) }
            assert_eq!([close.wait().0.is_err(), unmatched.wait().0.is_err()], [is_forced; 2]);
            rank.progress_barrier(&worker);
            new.stream_send(&pattern(3, 200)[100..]).wait().unwrap();
            expect(&worker, 2, LARGE);
            check(3, &read.wait().1);
            send.wait().0.and(new.close().wait()).unwrap();
        }
        rank.progress_barrier(&worker);
    }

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
