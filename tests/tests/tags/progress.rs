//! What completion means, and what happens while one side does not call the library.

use rucx_tests::{expect, jobs, pattern, until};
use ucp::EXACT;
use ucp::inspect::Protocol;

jobs! {
    fn a_synchronous_send_completes_only_with_its_receive(rank, ranks = 2) {
        rank.each_protocol(|worker, endpoint, _, len| {
            let send = endpoint.send_sync(1, pattern(1, len)).start();
            until(worker, || worker.probe(1, EXACT).is_some());
            // An answer to the arrival would come before this message.
            endpoint.send(2, "").wait().unwrap();
            expect(worker, 2, 0);
            assert!(!send.is_complete());
            rank.progress_barrier(worker);
            expect(worker, 1, len);
            send.wait().0.unwrap();
        });
    }

    fn a_receiver_that_can_read_the_sender_finishes_alone(rank, ranks = 2) on [shm] {
        rank.each_protocol(|worker, endpoint, protocol, len| match (protocol, rank.index) {
            (Protocol::Get | Protocol::Split, 0) => {
                let send = endpoint.send(1, pattern(1, len)).start();
                rank.barrier();
                send.wait().0.unwrap();
            }
            (Protocol::Get | Protocol::Split, _) => {
                expect(worker, 1, len);
                rank.barrier();
            }
            _ => {}
        });
    }

    /// Some MPIs yield the core at each progress call.
    fn a_stream_of_lone_receives_takes_few_progress_calls(rank, ranks = 2) on [shm] {
        const MESSAGES: u64 = 500;
        let (worker, endpoint) = rank.pair_with(&[("ASYNC_PROGRESS", "n")]);
        if rank.index == 0 {
            (0..MESSAGES).for_each(|tag| endpoint.send(tag, pattern(tag, 4)).wait().unwrap());
        }
        rank.barrier();
        let mut calls = 0;
        for tag in (0..MESSAGES).filter(|_| rank.index == 1) {
            let receive = worker.recv(tag, EXACT, vec![0; 4]).start();
            while !receive.is_complete() {
                calls += u64::from(worker.progress() > 0);
            }
            assert_eq!(receive.wait().1, pattern(tag, 4));
        }
        assert!(calls < MESSAGES / 10, "{calls}");
        rank.barrier();
    }

    fn completed_sends_arrive_though_the_sender_never_calls_again(rank, ranks = 2) {
        rank.each_protocol(|worker, endpoint, _, len| {
            if rank.index == 0 {
                let sends = [1, 2, 3, 4, 5].map(|tag| endpoint.send(tag, pattern(tag, len)).start());
                sends.into_iter().for_each(|send| send.wait().0.unwrap());
            } else {
                (1..=5).for_each(|tag| expect(worker, tag, len));
            }
            rank.barrier();
        });
    }

    /// The answers are more than the lane holds while the sender is not reading.
    fn so_do_the_answers_of_receives_that_are_complete(
        rank, ranks = 2, SHM_RING_SIZE = "64k", TCP_SNDBUF = "4k", TCP_RCVBUF = "64k"
    ) {
        const COUNT: u64 = 4000;
        for (threshold, len) in [("inf", 8), ("0", 0), ("0", 8)] {
            let (worker, endpoint) = rank.pair_with(&[("RNDV_THRESH", threshold)]);
            let send = |tag| endpoint.send_sync(tag, vec![0; len]).start();
            let sends: Vec<_> = (0..COUNT).filter(|_| rank.index == 0).map(send).collect();
            until(&worker, || rank.index == 0 || worker.probe(COUNT - 1, EXACT).is_some());
            rank.progress_barrier(&worker);
            rank.barrier();
            let receive = |tag| worker.recv(tag, EXACT, vec![0; len]).start();
            let receives: Vec<_> = (0..COUNT).filter(|_| rank.index == 1).map(receive).collect();
            until(&worker, || worker.progress() == 0);
            rank.barrier();
            receives.into_iter().for_each(|receive| _ = receive.wait().0.unwrap());
            sends.into_iter().for_each(|send| send.wait().0.unwrap());
            rank.barrier();
        }
    }

    fn sends_complete_though_their_receiver_never_calls_again(rank, ranks = 2) {
        rank.each_protocol(|worker, endpoint, _, len| {
            let receives: Vec<_> = (0..3 * rank.index as u64)
                .map(|tag| worker.recv(tag, EXACT, vec![0; len]).start())
                .collect();
            rank.barrier();
            if rank.index == 0 {
                let sends = [0, 1, 2].map(|tag| endpoint.send_sync(tag, pattern(tag, len)).start());
                until(worker, || sends.iter().all(|send| send.is_complete()));
                sends.into_iter().for_each(|send| send.wait().0.unwrap());
            }
            receives.into_iter().for_each(|receive| assert_eq!(receive.wait().0.unwrap().len, len));
            rank.barrier();
        });
    }
}
