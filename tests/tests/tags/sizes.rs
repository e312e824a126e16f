//! Every byte arrives, at the sizes on both sides of every protocol switch.

use rucx_tests::{check, jobs, pattern};
use ucp::{EXACT, Endpoint};

/// The sizes around each switch of an endpoint's protocol table, and a few more.
pub fn boundary_sizes(endpoint: &Endpoint) -> Vec<usize> {
    let description = endpoint.describe().unwrap();
    let switches =
        description.contiguous.iter().chain(&description.other).map(|row| *row.sizes.start());
    let around = |size: usize| size.saturating_sub(1)..=size + 1;
    let mut sizes: Vec<_> =
        switches.chain([8, 48, 64, 4096, 1 << 20, 5 << 20]).flat_map(around).collect();
    sizes.sort_unstable();
    sizes.dedup();
    sizes
}

jobs! {
    fn every_byte_makes_a_round_trip(rank, ranks = 2) {
        let (worker, endpoint) = rank.pair();
        for len in boundary_sizes(&endpoint) {
            let mut buffer = vec![0; len];
            if rank.index == 0 {
                endpoint.send(1, pattern(len as u64, len)).wait().unwrap();
            }
            assert_eq!(worker.recv(1, EXACT, &mut buffer).wait().unwrap().len, len);
            check(len as u64, &buffer);
            if rank.index == 1 {
                endpoint.send(1, &buffer).wait().unwrap();
            }
        }
        endpoint.close().wait().unwrap();
    }
}
