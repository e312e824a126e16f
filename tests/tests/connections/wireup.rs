//! Getting connected, and the errors when that cannot be.

use rucx_tests::{descriptors, expect, jobs, pattern};
use ucp::{Address, Context, Status};

jobs! {
    fn only_a_first_use_connects_and_the_receiver_needs_no_endpoint(rank, ranks = 2) {
        let worker = rank.context().worker().unwrap();
        let address = rank.addresses(&worker).remove(1 - rank.index);
        let open = descriptors().len();
        let endpoint = (rank.index == 0).then(|| worker.endpoint(&address).unwrap());
        rank.progress_barrier(&worker);
        assert_eq!(descriptors().len(), open);
        rank.barrier();
        if let Some(endpoint) = endpoint {
            endpoint.send(1, pattern(1, 1000)).wait().unwrap();
            rank.barrier();
            endpoint.send(2, pattern(2, 2 << 20)).wait().unwrap();
            expect(&worker, 3, 1000);
        } else {
            // The sender gets this far without a call of the receiver's.
            rank.barrier();
            expect(&worker, 1, 1000);
            expect(&worker, 2, 2 << 20);
            worker.endpoint(&address).unwrap().send(3, pattern(3, 1000)).wait().unwrap();
        }
        rank.progress_barrier(&worker);
    }

    fn first_sends_that_cross_all_arrive(rank, ranks = 3) {
        let context = rank.context();
        for _ in 0..15 {
            let worker = context.worker().unwrap();
            let endpoints = rank.endpoints(&worker);
            let messages = |from: usize| [(2 * from as u64, 8), (2 * from as u64 + 1, 300_000)];
            let sends: Vec<_> = (endpoints.iter())
                .flat_map(|to| messages(rank.index).map(|(tag, len)| to.send(tag, pattern(tag, len)).start()))
                .collect();
            (0..rank.size).flat_map(messages).for_each(|(tag, len)| expect(&worker, tag, len));
            sends.into_iter().for_each(|send| send.wait().0.unwrap());
            rank.progress_barrier(&worker);
        }
    }

    fn without_a_common_transport_the_error_says_what_to_check(rank, ranks = 2) on [shm] {
        let mut config = rank.config.clone();
        config.set("TLS", ["tcp", "posix"][rank.index]).unwrap();
        let worker = Context::with_config(&config).unwrap().worker().unwrap();
        let error = worker.endpoint(&rank.addresses(&worker)[1 - rank.index]).unwrap_err();
        assert_eq!(error.status(), Status::Unreachable);
        assert!(error.to_string().contains("UCX_TLS"), "{error}");
    }

    fn an_address_that_is_cut_short_or_is_something_else_is_refused(rank, ranks = 1) on [shm] {
        let worker = rank.context().worker().unwrap();
        let address = worker.address().unwrap();
        for len in 0..address.as_bytes().len() {
            assert!(Address::from_bytes(&address.as_bytes()[..len]).is_err(), "{len} bytes");
        }
        for bytes in [vec![0; 4096], vec![0xff; 4096], pattern(1, 4096)] {
            assert!(Address::from_bytes(&bytes).is_err());
        }
    }

    fn a_send_to_a_worker_that_no_longer_exists_fails(rank, ranks = 2) {
        let context = rank.context();
        let (worker, gone) = (context.worker().unwrap(), context.worker().unwrap());
        // It keeps the context's sockets open, so that nothing else can take their place.
        worker.address().unwrap();
        let address = rank.addresses(&gone).remove(1 - rank.index);
        drop(gone);
        rank.barrier();
        let endpoint = worker.endpoint(&address).unwrap();
        let error = endpoint.send_sync(1, "anyone?").wait().unwrap_err();
        assert_eq!(endpoint.status(), Err(error));
        rank.barrier();
    }
}
