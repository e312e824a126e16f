//! Every byte arrives, at the sizes on both sides of every protocol switch.

use rucx_tests::{Rank, check, jobs, pattern, until};
use ucp::inspect::Protocol;
use ucp::{EXACT, Endpoint, Worker};

/// The sizes around each switch of an endpoint's protocol table, and a few more.
fn boundary_sizes(endpoint: &Endpoint) -> Vec<usize> {
    let description = endpoint.describe().unwrap();
    let switches = description
        .contiguous
        .iter()
        .chain(&description.noncontiguous)
        .map(|row| *row.sizes.start());
    let around = |size: usize| size.saturating_sub(1)..=size + 1;
    let mut sizes: Vec<_> = switches
        .chain([8, 48, 64, 4096, 1 << 20])
        .flat_map(around)
        .chain([(3 << 20) + 5])
        .collect();
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

/// Both sides send at once, plainly and synchronously, to receives that come early and late.
fn exchange_all_sizes(rank: &Rank, worker: &Worker, endpoint: &Endpoint) {
    let (ours, theirs) = (rank.index as u64, (rank.size - 1 - rank.index) as u64);
    for (len, round) in boundary_sizes(endpoint).into_iter().zip(0..) {
        for (case, (is_expected, is_synchronous)) in
            (0..).zip([(true, false), (true, true), (false, false), (false, true)])
        {
            let tag = (4 * round + case) << 1;
            let post = || worker.recv(tag | theirs, EXACT, vec![0xee; len + 8]).start();
            let early = is_expected.then(post).inspect(|_| rank.progress_barrier(worker));
            let call = if is_synchronous { Endpoint::send_sync } else { Endpoint::send };
            let send = call(endpoint, tag | ours, pattern(tag | ours, len)).start();
            let receive = early.unwrap_or_else(|| {
                until(worker, || worker.probe(tag | theirs, EXACT).is_some());
                post()
            });
            until(worker, || receive.is_complete() && send.is_complete());
            let (received, buffer) = receive.wait();
            assert_eq!(received.map(|r| (r.tag, r.len)), Ok((tag | theirs, len)));
            check(tag | theirs, &buffer[..len]);
            assert_eq!(buffer[len..], [0xee; 8]);
            send.wait().0.unwrap();
        }
    }
    endpoint.close().wait().unwrap();
}

/// Runs the exchange between two ranks, and returns the protocols that it used.
fn between_two(rank: &Rank) -> Vec<Protocol> {
    let (worker, endpoint) = rank.pair();
    let rows = endpoint.describe().unwrap().contiguous;
    exchange_all_sizes(rank, &worker, &endpoint);
    rows.iter().map(|row| row.protocol).collect()
}

fn with_itself(rank: &Rank) {
    let worker = rank.context().worker().unwrap();
    exchange_all_sizes(rank, &worker, &rank.endpoints(&worker)[0]);
}

/// The sides take turns to send bursts with one tag, of the lengths that `burst` gives for each turn.
fn converse(rank: &Rank, turns: u64, burst: impl Fn(u64) -> Vec<usize>) {
    let (worker, endpoint) = rank.pair();
    for turn in 0..turns {
        let messages = (turn << 8..).zip(burst(turn));
        if turn % 2 == rank.index as u64 {
            let send = |(seed, len)| endpoint.send(0, pattern(seed, len)).start();
            let sends: Vec<_> = messages.map(send).collect();
            sends.into_iter().for_each(|send| send.wait().0.unwrap());
        } else {
            let post = |(seed, len)| (seed, len, worker.recv(0, EXACT, vec![0xee; len]).start());
            for (seed, len, receive) in messages.map(post).collect::<Vec<_>>() {
                let (received, buffer) = receive.wait();
                assert_eq!(received.unwrap().len, len);
                check(seed, &buffer);
            }
        }
    }
    endpoint.close().wait().unwrap();
}

jobs! {
    fn short_and_long_replies_keep_their_order(rank, ranks = 2) on [shm] {
        let lens = [0, 48, 49, 8, 3000, 1072, 1, 1073, 300];
        let pick = |turn: u64, index: u64| lens[(turn / 6 + 4 * index) as usize % lens.len()];
        converse(rank, 540, |turn| (0..=turn % 5).map(|index| pick(turn, index)).collect());
    }

    fn every_byte_arrives_of_many_split_copies_at_once(
        rank, ranks = 2, RNDV_THRESH = "0", RNDV_SCHEME = "split"
    ) on [shm] {
        let lens = [1, 4097, 70_000, 8192, (1 << 20) + 1, 33_333, (5 << 19) + 7];
        converse(rank, 12, |turn| lens.into_iter().cycle().skip(turn as usize).take(9).collect());
    }

    fn every_byte_arrives_past_the_caches(
        rank, ranks = 2, SHM_STREAMING_STORES = "y", RNDV_THRESH = "80k"
    ) on [shm] {
        assert!(between_two(rank).contains(&Protocol::Fragmented));
    }

    fn every_byte_arrives(rank, ranks = 2) {
        let protocols = between_two(rank);
        assert!(protocols[0] == Protocol::Eager && protocols.last().unwrap().is_rendezvous());
    }

    fn every_byte_arrives_from_the_worker_itself(rank, ranks = 1) {
        with_itself(rank);
    }

    fn every_byte_arrives_from_the_worker_itself_by_rendezvous(rank, ranks = 1, RNDV_THRESH = "0") {
        with_itself(rank);
    }

    fn every_byte_arrives_by_rendezvous(
        rank, ranks = 2, RNDV_THRESH = "0"
    ) on [shm, shm_without_cma, tcp] {
        assert!(between_two(rank).iter().all(|protocol| protocol.is_rendezvous()));
    }

    fn every_byte_arrives_eagerly(rank, ranks = 2, RNDV_THRESH = "inf") on [shm, tcp] {
        assert_eq!(between_two(rank), [Protocol::Eager, Protocol::Fragmented]);
    }

    fn every_byte_arrives_by_get(
        rank, ranks = 2, RNDV_THRESH = "0", RNDV_SCHEME = "get_zcopy"
    ) on [shm, tcp] {
        assert!(!between_two(rank).contains(&Protocol::Split));
    }

    fn every_byte_arrives_by_split_copy(
        rank, ranks = 2, RNDV_THRESH = "0", RNDV_SCHEME = "split"
    ) on [shm, shm_without_cma] {
        assert!(!between_two(rank).contains(&Protocol::Get));
    }

    fn every_byte_arrives_by_pipeline(
        rank, ranks = 2, RNDV_THRESH = "0", RNDV_SCHEME = "am", ZCOPY_THRESH = "inf"
    ) on [shm, tcp] {
        assert_eq!(between_two(rank), [Protocol::Pipeline]);
    }

    fn every_byte_arrives_without_a_copy(
        rank, ranks = 2, RNDV_THRESH = "0", ZCOPY_THRESH = "0"
    ) on [tcp] {
        assert_eq!(between_two(rank), [Protocol::ZeroCopy]);
    }
}
