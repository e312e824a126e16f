//! A process that is killed on this host is noticed within a second, wherever it ran. Keepalive is
//! off, so that it has no part in that.

use std::time::Instant;

use rucx_tests::Rank;
use ucp::{Endpoint, Status};

use crate::steps::{SECOND, Side};
use crate::world::{sh, warnings, within};

/// Rank 0 is killed. Rank 1 runs `meanwhile` before it looks.
fn notice(side: &Side, endpoint: Endpoint, meanwhile: impl FnOnce()) {
    let send = endpoint.send_sync(50, "").start();
    side.meet();
    if side.rank.index == 0 {
        side.rank.die();
    }
    meanwhile();
    let start = Instant::now();
    let (error, _) = side.sleep_until_failure(&endpoint);
    within(start, SECOND);
    assert_eq!(error.status(), Status::ConnectionReset, "{error}");
    assert_eq!(send.wait().0, Err(error));
}

fn notice_over(rank: &Rank, transports: &[&str]) {
    let side = Side::new(rank);
    notice(&side, side.pair(transports), || {});
}

scenes! {
    fn over_shared_memory(rank, KEEPALIVE_INTERVAL = "inf") in "", ["here", "here"] => {
        notice_over(rank, &["shm", "cma"]);
    }

    fn over_loopback(rank, KEEPALIVE_INTERVAL = "inf", TLS = "tcp") in "", ["here", "here"] => {
        notice_over(rank, &["tcp"]);
    }

    fn in_another_network(rank, KEEPALIVE_INTERVAL = "inf")
        in "wired", ["container a", "container b"] =>
    {
        notice_over(rank, &["tcp"]);
    }

    fn behind_address_translation(rank, KEEPALIVE_INTERVAL = "inf")
        in "translated", ["container a", "container b"] =>
    {
        let side = Side::new(rank);
        notice(&side, side.call("0.0.0.0:7000", "198.51.100.2:7000"), || {});
    }

    fn whose_network_is_gone_before_the_survivor_looks(rank, KEEPALIVE_INTERVAL = "inf")
        in "routed", ["container a", "container b"] =>
    {
        let side = Side::new(rank);
        notice(&side, side.pair(&["tcp"]), || {
            sh("while [[ $(port b) ]]; do sleep 0.01; done; filter router forward drop");
        });
    }

    /// Its network refuses one attempt to connect, and is then silent.
    fn in_a_container_that_is_torn_down(rank, KEEPALIVE_INTERVAL = "inf")
        in "wired", ["container a $own_pids", "container b"] =>
    {
        let side = Side::new(rank);
        let endpoint = side.pair(&["tcp"]);
        if rank.index == 1 {
            // A refusal has this sequence number. An earlier attempt may still find the port open.
            sh("filter a output tcp sequence 0 numgen inc mod 10000 != 0 drop
                filter a input meta nfproto ipv6 drop");
        }
        notice(&side, endpoint, || {});
    }

    fn in_a_container_that_shares_memory(rank, KEEPALIVE_INTERVAL = "inf", POSIX_DIR = "/run/meet")
        in "node a b", ["container a $own_pids", "container b"] =>
    {
        notice_over(rank, &["shm"]);
        assert!(warnings().iter().all(|warning| warning.contains("cma is not used")));
    }
}
