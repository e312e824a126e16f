//! The forms of the safe API: `try_send`, blocking, scoped, and owned.

use rucx_tests::{check, expect, jobs, pattern, until};
use ucp::{ANY, EXACT, MAX_TRY_SEND, Status};

jobs! {
    fn try_send_sends_all_or_nothing(rank, ranks = 2) {
        let (worker, endpoint) = rank.pair();
        let len = |tag: u64| [0, 1, 100, MAX_TRY_SEND][tag as usize % 4];
        let try_send = |tag: u64| match endpoint.try_send(tag, &pattern(tag, len(tag))) {
            Err(error) if error.status() == Status::NoResource => false,
            outcome => outcome.map(|()| true).unwrap(),
        };
        if rank.index == 0 {
            let too_long = endpoint.try_send(0, &[0; MAX_TRY_SEND + 1]);
            assert_eq!(too_long.unwrap_err().status(), Status::ExceedsLimit);
            let refused = (0..1000).find(|&tag| !try_send(tag)).expect("credit has no end");
            rank.barrier();
            (refused..1000).for_each(|tag| until(&worker, || try_send(tag)));
            endpoint.close().wait().unwrap();
        } else {
            rank.barrier();
            let mut buffer = [0; MAX_TRY_SEND];
            for tag in 0..1000 {
                let received = worker.recv(0, ANY, &mut buffer).wait().unwrap();
                assert_eq!((received.tag, received.len), (tag, len(tag)));
                check(tag, &buffer[..received.len]);
            }
        }
        rank.progress_barrier(&worker);
    }

    fn blocking_calls_make_a_round_trip(rank, ranks = 2) {
        rank.each_protocol(|worker, endpoint, _, len| {
            for tag in 0..4 {
                match (tag as usize % 2 == rank.index, tag < 2) {
                    (true, true) => endpoint.send(tag, &pattern(tag, len)).wait().unwrap(),
                    (true, false) => endpoint.send_sync(tag, &pattern(tag, len)).wait().unwrap(),
                    (false, _) => expect(worker, tag, len),
                }
            }
        });
    }

    fn a_scope_waits_for_its_borrowed_buffers(rank, ranks = 2) {
        rank.each_protocol(|worker, endpoint, _, len| {
            let (outgoing, mut incoming) = (pattern(rank.index as u64, 4 * len), vec![0; 4 * len]);
            worker.scope(|scope| {
                for (from, to) in outgoing.chunks(len).zip(incoming.chunks_mut(len)) {
                    endpoint.send(1, from).start_in(scope);
                    worker.recv(1, EXACT, to).start_in(scope);
                }
                Ok(())
            }).unwrap();
            check(1 - rank.index as u64, &incoming);
        });
    }

    fn owned_operations_are_futures_that_give_their_buffers_back(rank, ranks = 2) {
        rank.each_protocol(|worker, endpoint, _, len| worker.block_on(async {
            let send = endpoint.send(1, pattern(1, len)).start();
            let (received, incoming) = worker.recv(1, EXACT, vec![0; len]).await;
            let (sent, outgoing) = send.await;
            assert_eq!((received.unwrap().len, sent), (len, Ok(())));
            check(1, &incoming);
            assert!(incoming == outgoing);
        }));
    }
}
