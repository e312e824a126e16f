//! Every UCP test and flag, on shared memory and on TCP.

use crate::rig::{Running, SHM, TCP, one_cpu, refuse, run_all, take_turn, verify_all};

const TAGS: &[&str] = &["-t tag_lat", "-t tag_bw", "-t tag_sync_lat", "-t tag_sync_bw"];
const ACTIVE: &[&str] = &["-t ucp_am_lat", "-t ucp_am_bw"];
const STREAMS: &[&str] = &["-t stream_lat", "-t stream_bw"];
const COPIES: &[&str] = &["-t ucp_put_lat", "-t ucp_put_bw", "-t ucp_get"];
const ATOMICS: &[&str] = &["-t ucp_add", "-t ucp_fadd", "-t ucp_swap", "-t ucp_cswap"];

fn messages() -> Vec<&'static str> {
    [TAGS, ACTIVE, STREAMS].concat()
}

fn everything() -> Vec<&'static str> {
    [&messages(), COPIES, ATOMICS].concat()
}

fn verify_on_both(lists: &[&[&str]]) {
    verify_all(SHM, lists);
    verify_all(TCP, lists);
}

#[test]
fn every_test_that_moves_bytes_moves_them_all_from_one_to_a_mebibyte() {
    let sizes = ["-s 1 -n 300", "-s 9001", "-s 1048576 -n 3 -w 0 -O 2"];
    verify_on_both(&[&[&messages(), COPIES].concat(), &sizes]);
}

#[test]
fn every_atomic_test_counts_right_in_both_widths_and_in_a_window() {
    verify_on_both(&[ATOMICS, &["-s 4", "-s 8 -O 5"]]);
}

#[test]
fn tagged_and_active_messages_may_be_empty() {
    verify_on_both(&[&[TAGS, ACTIVE].concat(), &["-s 0"]]);
}

#[test]
fn every_test_runs_in_its_bare_loop() {
    for settings in [SHM, TCP] {
        run_all("--pair -n 5 -w 0", settings, &[&everything()]);
    }
    run_all("--pair -n 5 -w 0 -s 1M", SHM, &[&[&messages(), COPIES].concat()]);
}

#[test]
fn every_test_runs_in_loopback() {
    run_all("-l --verify", SHM, &[&everything()]);
    run_all("-l -n 3", SHM, &[&[&messages(), COPIES].concat(), &["-s 8", "-s 1M"]]);
}

#[test]
fn scatter_lists_work_on_either_side() {
    let layouts = ["-D iov -s 5,0,30,1 -i 64", "-D contig,iov -s 40k:3 -i 41k -n 5"];
    verify_on_both(&[&messages(), &layouts]);
    verify_on_both(&[COPIES, &["-D iov,contig -s 5,30,0 -i 64"]]);
}

#[test]
fn tags_can_be_received_with_a_wildcard_or_after_a_probe() {
    verify_on_both(&[TAGS, &["-C", "-U", "-U -C -s 300k -n 4"]]);
}

#[test]
fn active_messages_carry_a_header_and_can_be_copied_in_the_handler() {
    verify_on_both(&[ACTIVE, &["-H 8100", "-H 3 -s 300k -n 4"]]);
    let copies = ["-y", "-y -D iov -s 5,9 -i 16"];
    run_all(&format!("--pair {}", one_cpu()), SHM, &[ACTIVE, &copies]);
}

#[test]
fn a_stream_can_be_read_where_the_library_holds_it() {
    verify_on_both(&[STREAMS, &["-r recv_data -s 7 -O 9", "-r recv_data -s 300k -n 4"]]);
}

#[test]
fn every_test_runs_on_each_kind_of_worker() {
    verify_all(SHM, &[&everything(), &["-M serialized -z", "-M multi -e", "-I"]]);
}

#[test]
fn every_test_runs_on_two_threads() {
    let results = verify_all(SHM, &[&everything(), &["-T 2"]]);
    assert!(results.iter().all(|result| result["threads"] == 2));
}

#[test]
fn every_test_that_can_sleep_does_not_sleep_for_ever() {
    let mut tests = everything();
    tests.retain(|&test| test != "-t ucp_put_lat");
    verify_on_both(&[&tests, &["-E sleep"]]);
}

#[test]
fn private_memory_is_accessed_through_the_targets_progress() {
    let private = [SHM, &[("UCX_ALLOC_PRIO", "heap")]].concat();
    verify_all(&private, &[&[COPIES, ATOMICS].concat()]);
    refuse("-t ucp_get -o", &private, "-o cannot apply");
}

#[test]
fn a_target_without_progress_serves_on_shared_memory_and_is_refused_on_tcp() {
    verify_all(SHM, &[&[COPIES, ATOMICS].concat(), &["-o"]]);
    refuse("-t ucp_put_bw -o", TCP, "-o cannot apply");
}

#[test]
fn a_sweep_verifies_each_size_and_draws_them() {
    let (_turn, folder) = (take_turn(), tempfile::tempdir().unwrap());
    let plot = folder.path().join("sweep.svg");
    let flags = format!("{} --plot {}", one_cpu(), plot.display());
    let words = format!("--pair -t tag_bw --sweep=4k:32k -n 9 -w 0 --verify -f -v {flags}");
    let csv = Running::start(&words, SHM).succeed();
    let sizes: Vec<_> = csv.lines().map(|row| row.split(',').next().unwrap().trim()).collect();
    assert_eq!(sizes, ["size", "4096", "8192", "16384", "32768"]);
    assert!(std::fs::read_to_string(plot).unwrap().contains("<polyline"));
}
