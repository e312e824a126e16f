//! Becoming an ordinary user, and the counters that the kernel keeps of an adapter.

const NOBODY: u32 = 65534;

/// Gives up root's right to pin any amount of memory, and sets the limit on it.
pub fn become_ordinary(locked_bytes: u64) {
    let limit = libc::rlimit { rlim_cur: locked_bytes, rlim_max: locked_bytes };
    // SAFETY: the limit outlives the call, and the others take no pointer.
    unsafe {
        assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit), 0);
        if libc::geteuid() == 0 {
            assert_eq!(libc::setuid(NOBODY), 0);
            // The change of user has undone these two.
            libc::prctl(libc::PR_SET_DUMPABLE, 1);
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        }
    }
}

/// The ports under test, each as in `rxe0:1`.
pub fn ports() -> Vec<String> {
    std::env::var("RUCX_TEST_RDMA").unwrap_or_default().split(',').map(Into::into).collect()
}

/// How many packets a Soft-RoCE port has sent, for all processes.
pub fn packets(port: &str) -> u64 {
    let (device, number) = port.split_once(':').unwrap();
    let path = format!("/sys/class/infiniband/{device}/ports/{number}/hw_counters/sent_pkts");
    // The kernel answers from a copy that may be up to 10 ms old.
    std::thread::sleep(std::time::Duration::from_millis(30));
    std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
}
