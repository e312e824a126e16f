//! Which adapters carry one large message, by the kernel's count of their packets.

use rucx_tests::{Rank, expect, jobs, pattern};

use crate::support::{packets, ports};

const LEN: usize = 1 << 20;
/// The most that any port puts in a packet.
const LARGEST_MTU: usize = 4096;

/// How many ports carried at least a quarter of a message. Other tests must not run meanwhile.
fn rails_of_a_message(rank: &Rank) -> usize {
    let (worker, endpoint) = rank.pair();
    let sent = || ports().iter().map(|port| packets(port)).collect::<Vec<_>>();
    assert!(ports().len() >= 2, "RUCX_TEST_RDMA must name two ports of Soft-RoCE");
    let before = sent();
    rank.progress_barrier(&worker);
    match rank.index {
        0 => endpoint.send(1, &pattern(1, LEN)).wait().unwrap(),
        _ => expect(&worker, 1, LEN),
    }
    rank.progress_barrier(&worker);
    let counts = sent().into_iter().zip(before).map(|(after, before)| (after - before) as usize);
    counts.filter(|count| count * LARGEST_MTU >= LEN / 4).count()
}

jobs! {
    fn two_rails_both_carry_one_message(rank, ranks = 2) on [rc_verbs] {
        assert_eq!(rails_of_a_message(rank), 2);
    }

    fn one_rail_is_used_if_that_is_the_limit(rank, ranks = 2, MAX_RNDV_RAILS = 1) on [rc_verbs] {
        assert_eq!(rails_of_a_message(rank), 1);
    }
}
