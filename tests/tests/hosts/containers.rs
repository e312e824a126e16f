//! Ranks in separate namespaces share memory where they can meet, and use TCP where they cannot.

use std::os::unix::net::UnixListener;

use crate::steps::Side;
use crate::world::{one_warning, pair_was_warned, sh};

fn sockets() -> Vec<String> {
    sh("ls /run/meet").lines().map(String::from).collect()
}

scenes! {
    fn separate_users_share_memory_without_cma(rank) in "", ["here $own_users", "here $own_users"] => {
        for _ in 0..3 {
            Side::new(rank).pair(&["shm"]);
        }
        pair_was_warned(rank, &["cma is not used", "not permitted", "shared memory"]);
    }

    /// Both have the same id, with which cma would reach the process itself.
    fn a_foreign_process_id_is_not_used(rank) in "", ["here $own_pids", "here $own_pids"] => {
        assert_eq!(crate::steps::pids(rank), [2, 2]);
        Side::new(rank).pair(&["shm"]);
        pair_was_warned(rank, &["cma is not used", "another PID namespace"]);
    }

    fn nor_is_cma_if_only_one_side_sees_the_other(rank) in "", ["here", "here $own_pids"] => {
        for _ in 0..8 {
            Side::new(rank).pair(&["shm"]);
        }
        if rank.index == 1 {
            one_warning(&["cma is not used", "another PID namespace"]);
        }
    }

    fn separate_networks_use_tcp_and_say_why(rank) in "wired", ["container a", "container b"] => {
        let side = Side::new(rank);
        let description = side.pair(&["tcp"]).describe().unwrap().to_string();
        assert!(description.contains("another network namespace"), "{description}");
        side.meet();
    }

    fn separate_networks_meet_in_a_shared_directory_and_leave_nothing(rank, POSIX_DIR = "/run/meet")
        in "node a b", ["container a", "container b"] =>
    {
        Side::new(rank).pair(&["shm", "cma"]);
        rank.barrier();
        assert_eq!(sockets(), [""; 0]);
    }

    fn so_do_containers_that_share_nothing_else(rank, POSIX_DIR = "/run/meet")
        in "wired", ["container a $own_users $own_pids", "container b $own_users $own_pids"] =>
    {
        Side::new(rank).pair(&["shm"]);
        pair_was_warned(rank, &["cma is not used"]);
    }

    /// As on a network file system.
    fn hosts_that_see_one_directory_use_tcp(rank, POSIX_DIR = "/run/meet")
        in "wired", ["machine a", "machine b"] =>
    {
        Side::new(rank).pair(&["tcp"]);
    }

    fn a_directory_that_cannot_be_written_costs_a_warning(rank, POSIX_DIR = "/run/meet")
        in "wired; mkdir /run/meet; mount -t tmpfs -o ro tmpfs /run/meet",
        ["container a", "container b"] =>
    {
        Side::new(rank).pair(&["tcp"]);
        one_warning(&["shm is not used", "UCX_POSIX_DIR", "Read-only"]);
    }

    fn the_next_start_removes_only_the_sockets_of_this_hosts_dead(rank, POSIX_DIR = "/run/meet")
        in "", ["here", "here"] =>
    {
        let side = Side::new(rank);
        let endpoint = side.pair(&["shm", "cma"]);
        if rank.index == 1 {
            rank.die();
        }
        side.sleep_until_failure(&endpoint);
        // The listening socket may close a moment after the connection.
        sh("while (($(ss -Hxl src '/run/meet/*' | wc -l) > 1)); do sleep 0.01; done");
        let others = ["another-program", "rucx-0000000000000001-0000000000000001"];
        others.iter().for_each(|name| _ = UnixListener::bind(format!("/run/meet/{name}")).unwrap());
        let before = sockets();
        assert_eq!(before.len(), 4);
        Side::new(rank).worker.address().unwrap();
        assert_eq!(sockets().len(), 3);
        drop((endpoint, side));
        assert_eq!(sockets(), others);
    }

    fn neither_proc_nor_sys_nor_dev_shm_is_needed(rank)
        in "", [BARE, BARE] =>
    {
        Side::new(rank).pair(&["shm", "cma"]);
        let mut config = rank.config.clone();
        Side::with(rank, config.set("TLS", "tcp").unwrap(), true).pair(&["tcp"]);
    }
}

const BARE: &str = "here unshare --mount sh -ec \
    'for at in /dev/shm /sys /proc; do mount -t tmpfs -o ro tmpfs $at; done; exec \"$@\"' -";
