//! An ordinary user's limit on locked memory costs speed, and never the job.

use std::os::fd::{AsRawFd, FromRawFd};

use rucx_tests::{Rank, expect, jobs, pattern};
use ucp::{Context, Endpoint, Worker};
use ucs::rcache;

use crate::support::become_ordinary;

/// Sends a message from rank 0 to rank 1, and returns the buffer, so that its address is not reused.
fn transfer(rank: &Rank, worker: &Worker, endpoint: &Endpoint, tag: u64, len: usize) -> Vec<u8> {
    let message = pattern(tag, len);
    match rank.index {
        0 => endpoint.send(tag, &message).wait().unwrap(),
        _ => expect(worker, tag, len),
    }
    message
}

/// Runs a job in which these ranks may lock 64 KiB. Each of them must warn once, and no other.
fn falls_back_to_tcp(rank: &Rank, limited: &[usize]) {
    let is_limited = limited.contains(&rank.index);
    become_ordinary(if is_limited { 64 << 10 } else { 8 << 20 });
    // SAFETY: the name is a C string, and nothing else owns the new descriptor.
    let log = unsafe { std::fs::File::from_raw_fd(libc::memfd_create(c"log".as_ptr(), 0)) };
    let (path, mut config) = (format!("/proc/self/fd/{}", log.as_raw_fd()), rank.config.clone());
    config.set("TLS", "rc_v,tcp").unwrap().set("LOG_FILE", &path).unwrap();

    let worker = Context::with_config(&config).unwrap().worker().unwrap();
    let endpoint = rank.endpoints(&worker).swap_remove(1 - rank.index);
    assert_eq!(endpoint.describe().unwrap().transports, ["tcp"]);
    for len in [8, 1 << 20] {
        transfer(rank, &worker, &endpoint, 1, len);
    }
    rank.progress_barrier(&worker);

    let log = std::fs::read_to_string(path).unwrap();
    assert_eq!(log.lines().count(), usize::from(is_limited), "{log}");
    let words = ["WARN", "locked-memory limit", "64 KiB", "ulimit -l"];
    assert!(!is_limited || words.iter().all(|word| log.contains(word)), "{log}");
}

jobs! {
    fn a_limit_of_64_kib_gives_one_warning_and_tcp(rank, ranks = 2) on [rc_verbs] {
        falls_back_to_tcp(rank, &[0, 1]);
    }

    fn so_does_that_limit_on_one_side(rank, ranks = 2) on [rc_verbs] {
        falls_back_to_tcp(rank, &[1]);
    }

    fn more_buffers_than_may_be_locked_take_turns(rank, ranks = 2, RNDV_THRESH = "8k", RNDV_SCHEME = "get_zcopy") on [rc_verbs] {
        become_ordinary(8 << 20);
        let (worker, endpoint) = rank.pair();
        let send = |tag| transfer(rank, &worker, &endpoint, tag, 1 << 20);
        let _buffers: Vec<_> = (0..9).map(send).collect();
        assert!(rank.index == 1 || rcache::counters().evictions > 0, "{}", rcache::counters());
        rank.progress_barrier(&worker);
    }

    fn a_message_larger_than_the_limit_arrives(rank, ranks = 2) on [rc_verbs] {
        become_ordinary(8 << 20);
        let (worker, endpoint) = rank.pair();
        transfer(rank, &worker, &endpoint, 1, 9 << 20);
        rank.progress_barrier(&worker);
    }
}
