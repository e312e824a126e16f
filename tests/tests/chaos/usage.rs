//! What a process holds of the machine.

use rucx_tests::{Heap, descriptors};
use serde::{Deserialize, Serialize};

/// Hash tables and queues keep the size of their busiest moment, and a worker remembers how many
/// endpoints it has made to each peer that it has parted with.
const HEAP_SLACK: usize = 256 << 10;
const RESIDENT_SLACK: usize = 8 << 20;
/// The allocator's, for threads and large blocks.
const MAPPINGS_SLACK: usize = 8;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Usage {
    heap: usize,
    resident: usize,
    descriptors: usize,
    mappings: usize,
}

impl Usage {
    pub fn now() -> Self {
        // SAFETY: the calls take no pointer.
        let page = unsafe {
            #[cfg(target_env = "gnu")]
            libc::malloc_trim(0);
            libc::sysconf(libc::_SC_PAGESIZE) as usize
        };
        let read = |name| std::fs::read_to_string(format!("/proc/self/{name}")).unwrap();
        Self {
            heap: Heap::bytes(),
            resident: page * read("statm").split(' ').nth(1).unwrap().parse::<usize>().unwrap(),
            descriptors: descriptors().len(),
            mappings: read("maps").lines().count(),
        }
    }

    pub fn is_flat_since(&self, first: &Self) -> bool {
        self.descriptors <= first.descriptors
            && self.heap <= first.heap + HEAP_SLACK
            && self.resident <= first.resident + RESIDENT_SLACK
            && self.mappings <= first.mappings + MAPPINGS_SLACK
    }
}

impl std::fmt::Display for Usage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { heap, resident, descriptors, mappings } = self;
        let (heap, resident) = (heap >> 10, resident >> 10);
        write!(f, "heap {heap} KiB, resident {resident} KiB, {descriptors} fds, {mappings} maps")
    }
}

/// How many sockets this process has open.
pub fn sockets() -> usize {
    let target = |fd| std::fs::read_link(format!("/proc/self/fd/{fd}")).ok();
    let targets = descriptors().into_iter().filter_map(target);
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}
