//! On one host, whoever copies a large transfer, its data is right, and its receiver can finish alone.

use std::time::Duration;

use rucx_tests::{Random, await_stop, check, jobs, pattern, signal, stop, until};
use ucp::{Access, Context, EXACT};

use crate::support::Side;

/// Enough transfers of one size for each method to be tried several times.
const TRANSFERS: u64 = 100;
const SIZES: [usize; 3] = [100_001, 300_000, 3 << 20];
const NO_HELP: [(&str, &str); 1] = [("ASYNC_PROGRESS", "n")];

jobs! {
    fn exchanges_in_both_directions_are_right_whatever_their_number(rank, ranks = 2) on [shm] {
        let (worker, endpoint) = rank.pair();
        for (len, round) in SIZES.into_iter().flat_map(|len| (0..TRANSFERS / 2).map(move |round| (len, round))) {
            let seeds = 3 * round..3 * round + 1 + round % 3;
            let receives: Vec<_> = seeds.clone().map(|_| worker.recv(1, EXACT, vec![0; len]).start()).collect();
            let sends: Vec<_> = seeds.clone().map(|seed| endpoint.send(1, pattern(seed, len)).start()).collect();
            for (seed, (receive, send)) in seeds.zip(receives.into_iter().zip(sends)) {
                let (received, bytes) = receive.wait();
                assert_eq!(received.unwrap().len, len);
                check(seed, &bytes);
                send.wait().0.unwrap();
            }
        }
        rank.progress_barrier(&worker);
    }

    fn a_receive_finishes_wherever_its_sender_stops_progressing(rank, ranks = 2) on [shm] {
        let (worker, endpoint) = rank.pair_with(&NO_HELP);
        let (is_sender, mut random) = (rank.index == 0, Random(1));
        for (len, seed) in SIZES.into_iter().flat_map(|len| (0..TRANSFERS).map(move |seed| (len, seed))) {
            rank.progress_barrier(&worker);
            if is_sender {
                let send = endpoint.send(1, pattern(seed, len)).start();
                // The receiver's request for help has then arrived.
                rank.barrier();
                (0..random.below(12)).for_each(|_| _ = worker.progress());
                rank.barrier();
                send.wait().0.unwrap();
            } else {
                let receive = worker.recv(1, EXACT, vec![0; len]).start();
                while worker.progress() == 0 && !receive.is_complete() {}
                rank.barrier();
                std::thread::sleep(Duration::from_micros(100 * (seed % 3)));
                let (received, bytes) = receive.wait();
                rank.barrier();
                assert_eq!(received.unwrap().len, len);
                check(seed, &bytes);
            }
        }
    }

    /// A sender that was asked for data through the ring may find that full for as long as the stop lasts.
    fn accesses_finish_wherever_a_receiver_is_stopped(rank, ranks = 2) on [shm] {
        let side = Side::by_address(rank);
        let ((_memory, key), endpoint, len) = (side.regions(8), &side.endpoint, SIZES[2]);
        let id = rank.gather(&std::process::id().to_le_bytes()).swap_remove(1);
        let receiver = u32::from_le_bytes(id.try_into().unwrap());
        for seed in 0..16 {
            let send = side.is_first.then(|| endpoint.send(1, pattern(seed, len)).start());
            if let Some(send) = send {
                assert!(await_stop(receiver));
                side.linger(2);
                endpoint.put(pattern(seed, 8), key.address(), &key).start().wait().0.unwrap();
                check(seed, &endpoint.get(vec![0; 8], key.address(), &key).start().wait().1);
                signal(receiver, libc::SIGCONT);
                send.wait().0.unwrap();
            } else {
                until(&side.worker, || side.worker.probe(1, EXACT).is_some());
                let receive = side.worker.recv(1, EXACT, vec![0; len]).start();
                signal(receiver, libc::SIGSTOP);
                check(seed, &receive.wait().1);
            }
            side.meet();
        }
    }

    fn puts_and_gets_in_both_directions_are_right(rank, ranks = 2) on [shm] {
        let side = Side::by_address(rank);
        let ((_memory, key), endpoint) = (side.regions(SIZES[2]), &side.endpoint);
        for (len, seed) in SIZES.into_iter().flat_map(|len| (0..TRANSFERS / 4).map(move |seed| (len, seed))) {
            endpoint.put(pattern(seed, len), key.address(), &key).wait().unwrap();
            endpoint.flush().wait().unwrap();
            check(seed, &endpoint.get(vec![0; len], key.address(), &key).start().wait().1);
        }
        side.meet();
    }

    fn any_number_of_gets_finishes_without_the_owner(rank, ranks = 2) on [shm] {
        let mut config = rank.config.clone();
        let context = Context::with_config(config.set(NO_HELP[0].0, NO_HELP[0].1).unwrap()).unwrap();
        let worker = context.worker().unwrap();
        let endpoint = rank.endpoints(&worker).swap_remove(1 - rank.index);
        let memory = context.register(pattern(1, 4096), Access::Read).unwrap();
        let key = endpoint.unpack_key(&rank.gather(&memory.pack_key())[1 - rank.index]).unwrap();
        endpoint.flush().wait().unwrap();
        rank.progress_barrier(&worker);
        if rank.index == 0 {
            for count in [1, 33, 3000] {
                let gets: Vec<_> = (0..count).map(|_| endpoint.get(vec![0; 4096], key.address(), &key).start()).collect();
                gets.into_iter().for_each(|get| check(1, &get.wait().1));
            }
        }
        rank.barrier();
    }

    fn a_stopped_owners_allocation_is_mapped_without_it(rank, ranks = 2) on [shm] {
        let Side { context, worker, endpoint, .. } = Side::by_address(rank);
        let memory = context.allocate(4096, Access::Read).unwrap();
        memory.write(0, &pattern(1, 4096)).unwrap();
        let (packed, id) = (rank.gather(&memory.pack_key()), rank.gather(&std::process::id().to_le_bytes()));
        endpoint.flush().wait().unwrap();
        rank.progress_barrier(&worker);
        if rank.index == 0 {
            let owner = u32::from_le_bytes(id[1][..].try_into().unwrap());
            stop(owner);
            let key = endpoint.unpack_key(&packed[1]);
            signal(owner, libc::SIGCONT);
            let key = key.unwrap();
            key.direct_ptr(key.address()).unwrap();
            check(1, &endpoint.get(vec![0; 4096], key.address(), &key).start().wait().1);
        }
        rank.progress_barrier(&worker);
    }
}
