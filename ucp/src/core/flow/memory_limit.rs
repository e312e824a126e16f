//! How much memory this process may use.

use std::fs::read_to_string;
use std::path::Path;

/// The limits of this process's memory cgroup and its ancestors, under either version of cgroups.
fn cgroup_limits() -> Vec<usize> {
    let memberships = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let mut limits = Vec::new();
    for line in memberships.lines() {
        let (mount, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let text = read_to_string(Path::new(mount).join(group).join(file));
            limits.extend(text.ok().and_then(|text| text.trim().parse::<usize>().ok()));
        }
    }
    limits
}

/// The least of the host's memory, the cgroups' limits, `ulimit -v` and `ulimit -d`, in bytes.
pub(super) fn memory_limit() -> usize {
    let ulimits = [libc::RLIMIT_AS, libc::RLIMIT_DATA].map(|resource| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: the call writes only to `limit`, and leaves it alone if it fails.
        unsafe { libc::getrlimit(resource, &mut limit) };
        limit.rlim_cur as usize
    });
    // SAFETY: the call takes no pointer.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
    let host = (pages as usize).saturating_mul(ucs::os::page_size());
    cgroup_limits().into_iter().chain(ulimits).fold(host, usize::min)
}
