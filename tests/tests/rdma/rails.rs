//! Which adapters carry one large message, by the kernel's count of their packets, and rails that fall silent.

use rucx_tests::{Rank, expect, jobs, pattern};
use ucp::EXACT;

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

    // Soft-RoCE may stop a queue pair whose memory goes in the middle of a read, and leave the reader unaware.
    fn a_read_ends_although_its_rail_falls_silent(rank, ranks = 2, RC_TIMEOUT = "200ms") on [rc_verbs] {
        // SAFETY: it takes no pointer. Each buffer that is freed is then unmapped, and so loses its key.
        unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, LEN as i32) };
        let (worker, _endpoint) = rank.pair();
        let peer = rank.addresses(&worker).swap_remove(1 - rank.index);
        for round in 0..24 {
            if rank.index == 0 {
                let doomed = worker.endpoint(&peer).unwrap();
                let send = doomed.send(round, vec![1; 4 * LEN]).start();
                rank.progress_barrier(&worker);
                (0..round % 4 * 8).for_each(|_| _ = worker.progress());
                doomed.abort();
                drop(send.wait());
            } else {
                let message = loop {
                    match worker.take_message(round, EXACT) {
                        Some(message) => break message,
                        None => _ = worker.progress(),
                    }
                };
                rank.barrier();
                let (received, bytes) = message.recv(vec![0; 4 * LEN]).start().wait();
                assert!(received.is_err() || bytes == vec![1; 4 * LEN]);
            }
            rank.progress_barrier(&worker);
        }
    }
}
