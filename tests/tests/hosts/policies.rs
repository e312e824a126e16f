//! What seccomp or a limit forbids one rank costs only its own pairs a transport, and one warning.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, c_long};
use rucx_tests::Rank;

use crate::steps::{Side, limit};
use crate::world::{one_warning, warnings};

const CMA: [c_long; 2] = [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev];
const DENY: u32 = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;

/// Has seccomp answer a system call of every thread with `verdict`: always, or for one first argument.
fn forbid(call: c_long, argument: Option<i32>, verdict: u32) {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0);
    let (place, value) = argument.map_or((0, call as u32), |argument| (16, argument as u32));
    let mut steps = [
        load(0),
        step(BPF_JMP | BPF_JEQ, call as u32, 3),
        load(place),
        step(BPF_JMP | BPF_JEQ, value, 1),
        step(BPF_RET, verdict, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the program outlives the call.
    assert_eq!(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) }, 0);
}

#[derive(PartialEq)]
enum When {
    AtStart,
    BeforeConnecting,
}

/// Rank 0 is restricted, and must reach both others by `transports`. They keep the best.
fn fall_back(rank: &Rank, when: When, restrict: impl Fn(), transports: &[&str], words: &[&str]) {
    let restrict_if = |now| (rank.index == 0 && when == now).then(&restrict);
    restrict_if(When::AtStart);
    let side = Side::new(rank);
    let endpoints = rank.endpoints(&side.worker);
    restrict_if(When::BeforeConnecting);
    rank.barrier();
    for peer in (0..rank.size).filter(|&peer| peer != rank.index) {
        side.talk(&endpoints[peer], peer);
        let expected = if rank.index.min(peer) == 0 { transports } else { &["shm", "cma"] };
        assert_eq!(endpoints[peer].describe().unwrap().transports, expected);
    }
    side.meet();
    if rank.index == 0 && !words.is_empty() {
        one_warning(words);
    }
}

fn without_cma(rank: &Rank, calls: &[c_long], verdict: u32) {
    let restrict = || calls.iter().for_each(|&call| forbid(call, None, verdict));
    fall_back(rank, When::AtStart, restrict, &["shm"], &["cma is not used", "seccomp"]);
}

scenes! {
    fn cma_is_denied(rank) in "", ["here", "here", "here"] => { without_cma(rank, &CMA, DENY) }

    fn only_its_writes_are_denied(rank) in "", ["here", "here", "here"] => {
        without_cma(rank, &CMA[1..], libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32);
    }

    fn cma_is_punished_with_death(rank) in "", ["here", "here", "here"] => {
        without_cma(rank, &CMA, libc::SECCOMP_RET_KILL_PROCESS);
    }

    fn cma_is_punished_with_a_signal(rank) in "", ["here", "here", "here"] => {
        without_cma(rank, &CMA[1..], libc::SECCOMP_RET_TRAP);
    }

    fn a_filter_of_other_calls_leaves_cma(rank) in "", ["here", "here", "here"] => {
        let calls = [libc::SYS_membarrier, libc::SYS_userfaultfd, libc::SYS_pidfd_open];
        let restrict = || calls.into_iter().for_each(|call| forbid(call, None, DENY));
        fall_back(rank, When::AtStart, restrict, &["shm", "cma"], &[]);
    }

    fn cma_is_denied_once_it_is_in_use(rank) in "", ["here", "here"] => {
        let side = Side::new(rank);
        let endpoint = side.pair(&["shm", "cma"]);
        for restricted in 0..2 {
            if rank.index == restricted {
                CMA.into_iter().for_each(|call| forbid(call, None, DENY));
            }
            (0..3).for_each(|_| side.talk(&endpoint, 1 - rank.index));
        }
        side.meet();
        one_warning(&["cma is not used", "shared memory"]);
    }

    /// The kernel refuses as it does under Yama.
    fn a_peer_may_not_be_traced(rank) in "", [UNPRIVILEGED, UNPRIVILEGED] => {
        // SAFETY: the call takes no pointer.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_DUMPABLE, rank.index) }, 0);
        Side::new(rank).pair(&["shm"]);
        if rank.index == 1 {
            one_warning(&["cma is not used", "Yama"]);
        }
    }

    fn memory_files_are_denied(rank) in "", ["here", "here", "here"] => {
        let restrict = || forbid(libc::SYS_memfd_create, None, DENY);
        fall_back(rank, When::AtStart, restrict, &["tcp"], &["shm is not used", "not permitted"]);
    }

    /// Neither shared memory nor the log may bring on the signal with which the kernel enforces it.
    fn files_may_not_grow(rank) in "", ["here", "here"] => {
        limit(libc::RLIMIT_FSIZE, 16 << 10);
        Side::new(rank).pair(&["tcp"]);
        let found = warnings();
        assert!(found.len() <= 2 && found.iter().all(|line| line.contains("ulimit -f")), "{found:?}");
        assert!(rank.gather(found.concat().as_bytes()).concat().windows(6).any(|it| it == b"shm is"));
        limit(libc::RLIMIT_FSIZE, 0);
        Side::new(rank).pair(&["tcp"]);
    }

    fn shared_memory_fails_only_when_a_pair_connects(rank) in "", ["here", "here", "here"] => {
        let restrict = || forbid(libc::SYS_fcntl, None, DENY);
        fall_back(rank, When::BeforeConnecting, restrict, &["tcp"], &[]);
        if rank.index == 0 {
            let found = warnings();
            assert_eq!(found.iter().filter(|line| line.contains("shm is not used")).count(), 1);
        }
    }

    fn unix_sockets_are_denied(rank) in "", ["here", "here", "here"] => {
        let restrict = || forbid(libc::SYS_socket, Some(libc::AF_UNIX), DENY);
        fall_back(rank, When::AtStart, restrict, &["tcp"], &["shm is not used", "not permitted"]);
    }

    fn internet_sockets_are_denied(rank) in "", ["here", "here", "here"] => {
        let families = [libc::AF_INET, libc::AF_INET6];
        let restrict = || families.into_iter().for_each(|it| forbid(libc::SYS_socket, Some(it), DENY));
        fall_back(rank, When::AtStart, restrict, &["shm", "cma"], &["tcp is not used"]);
    }

    fn the_devices_cannot_be_listed(rank) in "", ["here", "here", "here"] => {
        let restrict = || forbid(libc::SYS_socket, Some(libc::AF_NETLINK), DENY);
        fall_back(rank, When::AtStart, restrict, &["shm", "cma"], &["tcp is not used", "devices"]);
    }

    fn tcp_does_without_ipv6_and_membarrier(rank) in "wired", ["machine a", "machine b"] => {
        forbid(libc::SYS_membarrier, None, DENY);
        if rank.index == 0 {
            forbid(libc::SYS_socket, Some(libc::AF_INET6), DENY);
        }
        let side = Side::new(rank);
        let endpoint = side.pair(&["tcp"]);
        if rank.index == 1 {
            crate::world::sh("ss -Kt state established");
        }
        side.talk(&endpoint, 1 - rank.index);
        side.meet();
    }

    fn a_rank_whose_ports_are_taken_is_reached_by_its_own_connection(rank, TCP_PORT_RANGE = "5000")
        in "wired", ["machine a", "machine b"] =>
    {
        let _taken = (rank.index == 0).then(|| std::net::TcpListener::bind("0.0.0.0:5000").unwrap());
        Side::new(rank).call("0.0.0.0:7000", "192.0.2.2:7000");
        if rank.index == 0 {
            one_warning(&["tcp is not used", "UCX_TCP_PORT_RANGE"]);
        }
    }
}

const UNPRIVILEGED: &str = "here setpriv --bounding-set -all --inh-caps -all";
