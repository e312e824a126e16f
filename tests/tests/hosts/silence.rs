//! A link that goes silent is reported in the keepalive time. One that is slow or comes back is not.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rucx_tests::{Rank, expect, pattern, stop, until};
use ucp::{Endpoint, Operation, Status};

use crate::steps::{SECOND, Side, pids, signal};
use crate::world::{log, sh, within};

const SILENCE: &str = "filter router forward drop";
/// The keepalive time is 2 s, and the last attempt to connect may end a moment after it.
const LIMIT: Duration = Duration::from_millis(2500);
const PIECES: u64 = 64;
const PIECE: usize = 30_000;

/// More than the sockets of the scenes that use it hold.
fn flood(endpoint: &Endpoint) -> Vec<Operation<(), Vec<u8>>> {
    (0..PIECES).map(|tag| endpoint.send(tag, pattern(tag, PIECE)).start()).collect()
}

fn idle_for(side: &Side, time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {
        side.idle();
    }
}

/// Both ranks sleep, and rank 0 runs `cut`.
fn sleep_through(rank: &Rank, cut: impl FnOnce(&Endpoint)) {
    let side = Side::new(rank);
    let endpoint = side.pair(&["tcp"]);
    let (send, calls) = (endpoint.send_sync(50, "").start(), Rc::new(Cell::new(0)));
    let counter = calls.clone();
    endpoint.set_error_handler(move |_| counter.set(counter.get() + 1));
    endpoint.flush().wait().unwrap();
    side.meet();
    if rank.index == 0 {
        cut(&endpoint);
    }
    rank.barrier();
    let start = Instant::now();
    let (error, wakeups) = side.sleep_until_failure(&endpoint);
    within(start, LIMIT);
    assert_eq!(error.status(), Status::EndpointTimeout, "{error}");
    assert_eq!((send.wait().0, calls.get()), (Err(error), 1));
    assert!(wakeups <= 2, "it was woken {wakeups} times");
    side.settle();
    assert!(!side.is_woken(SECOND / 4));
}

scenes! {
    fn an_idle_sleeper_wakes_with_the_error_and_sleeps_on(rank, KEEPALIVE_INTERVAL = "2s")
        in "routed", ["machine a", "machine b"] =>
    {
        sleep_through(rank, |_| _ = sh(SILENCE));
    }

    /// The service thread sleeps too by then, so the verdict is the kernel's.
    fn so_does_one_that_has_slept_for_long(rank, KEEPALIVE_INTERVAL = "2s")
        in "routed", ["machine a", "machine b"] =>
    {
        sleep_through(rank, |_| _ = sh(&format!("sleep 1.5; {SILENCE}")));
    }

    /// TCP sends no probe of its own then.
    fn so_does_one_with_data_in_flight(rank, KEEPALIVE_INTERVAL = "2s")
        in "routed", ["machine a", "machine b"] =>
    {
        sleep_through(rank, |endpoint| {
            sh(SILENCE);
            endpoint.send(51, "lost").wait().unwrap();
        });
    }

    fn so_does_one_that_sends_after_a_long_sleep(rank, KEEPALIVE_INTERVAL = "2s")
        in "routed", ["machine a", "machine b"] =>
    {
        sleep_through(rank, |endpoint| {
            sh(&format!("sleep 1.5; {SILENCE}"));
            endpoint.send(51, "lost").wait().unwrap();
        });
    }

    fn so_does_one_whose_cable_is_pulled(rank, KEEPALIVE_INTERVAL = "2s")
        in "wired", ["container a", "container b"] =>
    {
        sleep_through(rank, |_| _ = sh("ip -n a link del eth0"));
    }

    fn a_polling_sender_with_full_buffers_notices_too(rank, ASYNC_PROGRESS = "n", KEEPALIVE_INTERVAL = "2s", TCP_RCVBUF = "16k")
        in "routed", ["machine a", "machine b"] =>
    {
        let side = Side::with(rank, &rank.config, false);
        let endpoint = side.pair(&["tcp"]);
        rank.barrier();
        if rank.index == 0 {
            let (sends, flush) = (flood(&endpoint), endpoint.flush().start());
            idle_for(&side, SECOND / 2);
            assert!(!flush.is_complete());
            sh(SILENCE);
            let start = Instant::now();
            until(&side.worker, || endpoint.status().is_err());
            // Before Linux 6.15, the probes of a full peer grow further apart.
            within(start, LIMIT + SECOND);
            assert_eq!(flush.wait().0.unwrap_err().status(), Status::EndpointTimeout);
            assert!(sends.iter().all(Operation::is_complete));
        }
        rank.barrier();
        rank.exit();
    }

    fn a_stopped_peer_with_full_buffers_is_waited_for(rank, KEEPALIVE_INTERVAL = "2s", TCP_RCVBUF = "16k")
        in "routed", ["machine a", "machine b"] =>
    {
        let side = Side::new(rank);
        let (endpoint, peer) = (side.pair(&["tcp"]), pids(rank)[1]);
        if rank.index == 0 {
            stop(peer as u32);
            let (_sends, flush) = (flood(&endpoint), endpoint.flush().start());
            idle_for(&side, 3 * SECOND);
            assert!(!flush.is_complete() && !log().contains("goes on over"));
            // Its kernel accepts the new connection, but it cannot answer.
            sh("on a ss -Kt state established");
            idle_for(&side, 3 * SECOND);
            signal(peer, libc::SIGCONT);
            flush.wait().0.unwrap();
        } else {
            (0..PIECES).for_each(|tag| expect(&side.worker, tag, PIECE));
        }
        side.meet();
    }

    fn a_peer_that_is_stopped_before_the_first_message_is_waited_for(rank, KEEPALIVE_INTERVAL = "2s")
        in "routed", ["machine a", "machine b"] =>
    {
        let side = Side::new(rank);
        let (endpoint, peer) = (rank.endpoints(&side.worker).swap_remove(1), pids(rank)[1]);
        if rank.index == 0 {
            stop(peer as u32);
            let send = endpoint.send_sync(1, pattern(1, 8)).start();
            idle_for(&side, 3 * SECOND);
            signal(peer, libc::SIGCONT);
            send.wait().0.unwrap();
        } else {
            expect(&side.worker, 1, 8);
        }
        side.meet();
    }

    fn a_slow_link_that_loses_packets_is_not_silent(rank, KEEPALIVE_INTERVAL = "2s")
        in "routed", ["machine a", "machine b"] =>
    {
        let side = Side::new(rank);
        let endpoint = side.pair(&["tcp"]);
        if rank.index == 0 {
            sh("tc -n router qdisc add dev to-b root tbf rate 4mbit burst 16k latency 100ms");
            flood(&endpoint).into_iter().for_each(|send| send.wait().0.unwrap());
        } else {
            (0..PIECES).for_each(|tag| expect(&side.worker, tag, PIECE));
        }
        side.meet();
        assert_eq!(endpoint.status(), Ok(()));
        side.meet();
    }

    fn traffic_moves_to_another_wire_when_its_own_goes_silent(rank, KEEPALIVE_INTERVAL = "4s")
        in "wired; wire a eth1 10.1.0.1/24 b eth1 10.1.0.2/24; ip -n a link set eth1 arp off",
        ["machine a", "machine b"] =>
    {
        let side = Side::new(rank);
        let endpoint = side.pair(&["tcp"]);
        if rank.index == 0 {
            sh("ip -n a link set eth1 arp on; for n in a b; do
                    ip -n $n neighbour flush all; filter $n input iifname eth0 drop
                done");
        }
        side.meet();
        side.talk(&endpoint, 1 - rank.index);
        side.meet();
        assert!(log().contains("goes on over a new one"));
    }

    /// The filter answers just as the kernel of a dead process would.
    fn a_filter_that_resets_everything_for_a_while_is_outlasted(rank)
        in "wired", ["container a", "container b"] =>
    {
        let side = Side::new(rank);
        let endpoint = side.pair(&["tcp"]);
        if rank.index == 0 {
            sh("for n in a b; do filter $n input tcp flags != rst tcp flags != rst,ack reject with tcp reset; done");
            let send = endpoint.send_sync(50, pattern(50, 8)).start();
            idle_for(&side, 2 * SECOND);
            assert!(!send.is_complete());
            sh("unfilter a; unfilter b");
            send.wait().0.unwrap();
        } else {
            expect(&side.worker, 50, 8);
        }
        side.talk(&endpoint, 1 - rank.index);
        side.meet();
        assert!(log().contains("goes on over a new one"));
    }
}
