//! Every UCT test on the transports that have it, and the reasons that the others give.

use crate::rig::{one_cpu, refuse, run_all, verify_all};

const SHM: &str = "-x shm -d memory";
const TCP: &str = "-x tcp -d lo";
const CMA: &str = "-x cma -d memory";
const SELF: &str = "-x self -d memory";

const ACTIVE: &[&str] = &["-t am_lat", "-t am_bw"];
const PUTS: &[&str] = &["-t put_lat", "-t put_bw"];
const GETS: &[&str] = &["-t get", "-t get_bw"];
const ATOMICS: &[&str] = &["-t add_lat", "-t add_mr", "-t fadd", "-t swap", "-t cswap"];

/// The transports with put and get between processes. Some machines deny cross-memory attach.
fn copiers() -> &'static [&'static str] {
    use nix::sys::uio::{RemoteIoVec, process_vm_readv};
    let (source, mut target) = ([1u8], [0u8]);
    let remote = [RemoteIoVec { base: source.as_ptr().expose_provenance(), len: 1 }];
    let local = &mut [std::io::IoSliceMut::new(&mut target)];
    let yama = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let is_denied = yama.starts_with(['2', '3'])
        || process_vm_readv(nix::unistd::getpid(), local, &remote).is_err();
    if is_denied { &[SHM] } else { &[SHM, CMA] }
}

#[test]
fn active_messages_arrive_whole_in_every_layout() {
    let layouts = ["-s 8 -n 300", "-s 999", "-D shortiov -s 9,0,70 -i 99", "-D bcopy -s 4k -H 20"];
    verify_all(&[], &[&[SHM, TCP], ACTIVE, &layouts]);
    verify_all(&[], &[&[TCP], ACTIVE, &["-D zcopy -s 9", "-D zcopy -s 300k -H 100 -n 5"]]);
}

#[test]
fn a_stream_of_active_messages_ends_under_any_flow_window() {
    verify_all(&[], &[&[SHM, TCP], &["-t am_bw"], &["-W 1", "-W 2", "-W 7"]]);
}

#[test]
fn puts_and_gets_move_every_byte_in_every_layout() {
    let layouts = ["-s 1 -n 300", "-D bcopy -s 9001 -o", "-D zcopy -s 5,0,70k -i 80k -O 3"];
    verify_all(&[], &[copiers(), &[PUTS, GETS].concat(), &layouts]);
}

#[test]
fn atomics_count_right_in_both_widths() {
    verify_all(&[], &[&[SHM], ATOMICS, &["-s 4 -n 300", "-s 8 -o"]]);
}

#[test]
fn every_test_runs_in_loopback() {
    run_all("-l --verify", &[], &[&[SELF, SHM], &[ACTIVE, PUTS, GETS, ATOMICS].concat()]);
}

#[test]
fn every_test_runs_in_its_bare_loop_and_under_ucxs_name_for_shared_memory() {
    let words = format!("--pair -n 300 {}", one_cpu());
    run_all(&words, &[], &[&["-x posix -d memory"], &[ACTIVE, PUTS, GETS, ATOMICS].concat()]);
    run_all(&words, &[], &[&[TCP], ACTIVE, &["-s 8", "-D zcopy -s 64k -O 4 -n 20"]]);
}

#[test]
fn what_a_transport_cannot_do_is_refused_with_the_reason() {
    for (transport, test, reason) in [
        ("-x shm -d eth9", "am_lat", "use -x self -d memory"),
        (SELF, "am_lat", "use -l"),
        (SHM, "am_bw -D bcopy -s 16M", "longest message"),
        (SHM, "am_bw -D zcopy", "no zero-copy"),
        (TCP, "am_bw -D zcopy -s 1k -H 129", "longest header"),
        (TCP, "am_bw -D zcopy -s 8,8 -i 16", "contiguous"),
        (TCP, "put_bw", "no put or get"),
        (TCP, "fadd", "no atomics"),
    ] {
        refuse(&format!("{transport} -t {test}"), &[], reason);
    }
}
