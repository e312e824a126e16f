//! The cells that are compared, and the sets and words that select them.

use anyhow::{Result, ensure};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// Up to here a ring is the floor on shared memory, and from there on a split copy.
const LARGEST_IN_RING: usize = 16 * KIB;

/// Which program runs, and so against whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    /// The C program, against UCX.
    Ucp,
    /// The MPI program, against Open MPI on UCX and on its own transports.
    Mpi,
    /// The C program, against rucx with each protocol forced.
    Forced,
    /// Each library's own `ucx_perftest`, for the other families of operations.
    Perftest,
    /// The C program between two network namespaces, against UCX.
    Links,
    /// The C program with a rank outside the library, against UCX.
    Progress,
    /// The block cache on tokio, against the same on tokio's sockets.
    Service,
    /// The steps of applications under Open MPI, against it on UCX and on its own transports.
    Openmpi,
    /// The same under MPICH, against MPICH without `rucx-run`.
    Mpich,
    /// The C program's keys and scattered accesses, against UCX.
    Access,
    /// The first all-to-all of a job under Open MPI, against it on UCX.
    Alltoall,
    /// The C program, against the same workload on libfabric.
    Fabric,
}

impl Program {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Shm,
    Tcp,
    /// TCP on one link with a long round trip.
    Long,
    /// TCP on two slow links.
    Dual,
}

/// What joins two network namespaces.
#[derive(Clone, Copy)]
pub struct Links {
    pub count: u8,
    /// Of each link, in a second.
    pub megabits: u32,
    pub round_trip_millis: u16,
}

impl Path {
    /// Those that need no namespaces.
    pub const LOCAL: [Self; 2] = [Self::Shm, Self::Tcp];

    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Long => "long",
            Self::Dual => "dual",
        }
    }

    pub fn links(self) -> Option<Links> {
        match self {
            Self::Shm | Self::Tcp => None,
            Self::Long => Some(Links { count: 1, megabits: 8000, round_trip_millis: 20 }),
            Self::Dual => Some(Links { count: 2, megabits: 1000, round_trip_millis: 0 }),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Cell {
    pub program: Program,
    pub path: Path,
    /// A pattern of the workload, or a test of `ucx_perftest`.
    pub test: &'static str,
    /// A habit of the workload.
    pub habit: &'static str,
    pub size: usize,
    pub sets: Vec<&'static str>,
}

pub fn size_name(size: usize) -> String {
    match size {
        MIB.. => format!("{} MiB", size / MIB),
        KIB.. => format!("{} KiB", size / KIB),
        _ => format!("{size} B"),
    }
}

impl Cell {
    pub fn name(&self) -> String {
        let (program, size) = (self.program.name(), size_name(self.size));
        let name = format!("{program} {} {} {size} {}", self.path.name(), self.test, self.habit);
        name.trim_end_matches(" reused").into()
    }

    /// Whether it has each word of `choice`, in its name or as a set.
    fn is_among(&self, choice: &str) -> bool {
        let name = self.name();
        let own = name.split(' ').chain(self.sets.iter().copied()).chain([self.habit, "all"]);
        choice.split_whitespace().all(|word| own.clone().any(|own| own.eq_ignore_ascii_case(word)))
    }

    /// Its habit, if that says how its processes must be started.
    pub fn start_up(&self) -> Option<&'static str> {
        matches!(self.habit, "threads" | "nolocal").then_some(self.habit)
    }

    /// Its index in [`STEPS`].
    pub fn step(&self) -> Option<usize> {
        STEPS
            .iter()
            .position(|&(work, size, _)| (work, size) == ((self.test, self.habit), self.size))
    }

    /// Its index in [`CASES`].
    pub fn case(&self) -> Option<usize> {
        let own = (self.program, (self.test, self.habit), self.size);
        CASES.iter().position(|&(program, work, size, ..)| (program, work, size) == own)
    }

    /// Its index in [`SERVICES`].
    pub fn service(&self) -> Option<usize> {
        SERVICES.iter().position(|&(work, ..)| work == (self.test, self.habit))
    }

    pub fn is_latency(&self) -> bool {
        self.test == "latency" || self.test.ends_with("_lat")
    }

    /// The loop of the `bare` program that is its floor, and how many of that loop's messages an
    /// operation takes.
    pub fn bare(&self) -> Option<(&'static str, u32)> {
        let is_get = self.test == "get";
        let is_message = matches!(self.test, "stream" | "ucp_am_bw") || self.is_latency() || is_get;
        let loops = match self.path {
            Path::Long => return Some(("tcp-flow", 1)),
            Path::Dual => None?,
            _ if !is_message || self.habit != "reused" || self.program == Program::Forced => None?,
            Path::Shm if self.size <= LARGEST_IN_RING => ["ring-bw", "ring-lat"],
            Path::Shm => ["cma-bw", "cma-lat"],
            Path::Tcp => ["tcp-bw", "tcp-lat"],
        };
        Some((loops[usize::from(self.is_latency() || is_get)], if is_get { 2 } else { 1 }))
    }
}

/// The sizes at which the default set runs each program.
const MAIN_SIZES: [(Program, &[usize]); 2] = [
    (Program::Ucp, &[8, 256, 4 * KIB, 64 * KIB, MIB, 16 * MIB]),
    (Program::Mpi, &[8, 4 * KIB, 64 * KIB, MIB]),
];

const HABITS: [(&str, &str); 6] = [
    ("latency", "rewritten"),
    ("latency", "fresh"),
    ("stream", "rewritten"),
    ("stream", "fresh"),
    ("stream", "unexpected"),
    ("stream", "both"),
];

const PERFTESTS: [&str; 8] = [
    "ucp_am_lat",
    "ucp_am_bw",
    "ucp_put_lat",
    "ucp_put_bw",
    "ucp_get",
    "ucp_fadd",
    "stream_lat",
    "stream_bw",
];

/// The tests of the set progress in the order of their rows, each with its size and its row's label.
pub const ABSENCES: [(&str, usize, &str); 7] = [
    ("get", 8, "8 B get, µs"),
    ("atomic", 8, "8 B fetch-and-add, µs"),
    ("get", MIB, "1 MiB get, µs"),
    ("first_get", 8, "8 B get as the peer leaves, µs"),
    ("burst", 8, "100 sends of 8 B, µs"),
    ("receiver_overlap", 16 * MIB, "16 MiB overlap, receiver away, %"),
    ("overlap", 16 * MIB, "16 MiB overlap, both away, %"),
];

/// The tests of the set service in the order of their rows. Each has its habit, its largest block, its
/// arguments of `cache`, and its row's label.
pub const SERVICES: [((&str, &str), usize, &str, &str); 6] = [
    (("rate", "1"), 256 * KIB, "--tasks 1", "1 task"),
    (("rate", "16"), 256 * KIB, "--tasks 16", "16 tasks"),
    (("rate", "256"), 256 * KIB, "--tasks 256", "256 tasks"),
    (("rate", "4096"), 256 * KIB, "--tasks 4096", "4,096 tasks"),
    (("cpu", "paced"), 256 * KIB, "--rate 500", "CPU time at 500 requests a second"),
    (("encrypted", "16"), MIB, "--tasks 16 --sizes 1048576", "1 MiB, 16 tasks, encrypted"),
];

/// A test with its habit.
type Work = (&'static str, &'static str);

/// The set steps in the order of its rows, each with its size and its row's label.
pub const STEPS: [(Work, usize, &str); 11] = [
    (("halo", "reused"), 8, "halo exchange, 8 B"),
    (("halo", "threads"), 8, "halo exchange, 8 B, threads"),
    (("halo", "reused"), 4 * KIB, "halo exchange, 4 KiB"),
    (("halo", "reused"), 64 * KIB, "halo exchange, 64 KiB"),
    (("halo", "reused"), MIB, "halo exchange, 1 MiB"),
    (("strided", "reused"), 32 * KIB, "strided halo, 32 KiB"),
    (("allreduce", "reused"), 8, "allreduce, 8 B"),
    (("allreduce", "reused"), 256 * KIB, "allreduce, 256 KiB"),
    (("probed", "threads"), 256, "probe and receive, 256 B, threads"),
    (("onesided", "reused"), 8, "put and get with flushes, 8 B"),
    (("onesided", "reused"), 256 * KIB, "put and get with flushes, 256 KiB"),
];

/// The set cases in the order of its rows, each with its size, its paths and its row's label.
pub const CASES: [(Program, Work, usize, &[Path], &str); 8] = [
    (Program::Mpich, ("blocking", "nolocal"), 4, &[Path::Shm], "Blocking 4 B sends under MPICH 5"),
    (Program::Alltoall, ("first", "reused"), 8, &[Path::Shm], "First all-to-all of 16 ranks"),
    (
        Program::Access,
        ("unpack", "reused"),
        MIB,
        &[Path::Shm],
        "Unpacking an allocated region's key",
    ),
    (Program::Access, ("scattered_get", "reused"), 4 * KIB, &Path::LOCAL, "Scattered 4 KiB gets"),
    (Program::Access, ("scattered_put", "reused"), 4 * KIB, &Path::LOCAL, "Scattered 4 KiB puts"),
    (Program::Fabric, ("latency", "reused"), 8, &Path::LOCAL, "8 B latency, over libfabric"),
    (
        Program::Fabric,
        ("latency", "reused"),
        4 * KIB,
        &Path::LOCAL,
        "4 KiB latency, over libfabric",
    ),
    (
        Program::Fabric,
        ("latency", "reused"),
        64 * KIB,
        &Path::LOCAL,
        "64 KiB latency, over libfabric",
    ),
];

/// Every cell once, with those of one program and path together.
fn all() -> Vec<Cell> {
    let mut cells: Vec<Cell> = Vec::new();
    let mut add = |set, program, path, (test, habit), size| {
        let new = Cell { program, path, test, habit, size, sets: vec![set] };
        let key = |cell: &Cell| (cell.program, cell.path, cell.test, cell.habit, cell.size);
        match cells.iter_mut().find(|cell| key(cell) == key(&new)) {
            Some(cell) => cell.sets.push(set),
            None => cells.push(new),
        }
    };
    for path in Path::LOCAL {
        add("targets", Program::Ucp, path, ("get", "reused"), 8);
        for work in [("latency", "reused"), ("stream", "reused")] {
            for (program, sizes) in MAIN_SIZES {
                sizes.iter().for_each(|&size| add("targets", program, path, work, size));
            }
            (0..=26).for_each(|power| add("sizes", Program::Ucp, path, work, 1 << power));
            for power in [3].into_iter().chain((6..=24).step_by(2)) {
                add("sizes", Program::Mpi, path, work, 1 << power);
            }
            for power in 10..=21 {
                add("forced", Program::Forced, path, work, 1 << power);
            }
        }
        for work in HABITS {
            for size in [8, 4 * KIB, 64 * KIB, MIB] {
                add("habits", Program::Ucp, path, work, size);
            }
            add("habits", Program::Mpi, path, work, 64 * KIB);
        }
        for test in PERFTESTS {
            add("perftest", Program::Perftest, path, (test, "reused"), 8);
        }
        for (work, size, ..) in SERVICES {
            if path == Path::Tcp || work.0 != "encrypted" {
                add("service", Program::Service, path, work, size);
            }
        }
        for (test, size, _) in ABSENCES {
            for habit in ["sleeping", "busy"] {
                add("progress", Program::Progress, path, (test, habit), size);
            }
        }
    }
    for (work, size, _) in STEPS {
        add("steps", Program::Openmpi, Path::Shm, work, size);
        add("steps", Program::Mpich, Path::Shm, work, size);
    }
    for (program, work, size, paths, _) in CASES {
        paths.iter().for_each(|&path| add("cases", program, path, work, size));
    }
    for habit in ["tagged", "streamed", "iov"] {
        for size in [4 * KIB, 16 * KIB, 64 * KIB, MIB] {
            add("links", Program::Links, Path::Long, ("flow", habit), size);
        }
        add("links", Program::Links, Path::Dual, ("flow", habit), 4 * MIB);
    }
    cells.sort_by_key(|cell| {
        let work = (cell.habit != "reused", cell.habit, cell.test);
        (cell.program as u8, cell.path as u8, work, cell.size)
    });
    cells
}

/// The cells that match any of the choices, each of which must match some.
pub fn select(choices: &[String]) -> Result<Vec<Cell>> {
    let mut cells = all();
    for choice in choices {
        ensure!(
            cells.iter().any(|cell| cell.is_among(choice)),
            "no cell has all the words of {choice:?}; `compare all --list` names the cells"
        );
    }
    cells.retain(|cell| choices.iter().any(|choice| cell.is_among(choice)));
    Ok(cells)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn names(choices: &[&str]) -> Result<Vec<String>> {
        let choices: Vec<String> = choices.iter().map(|&choice| choice.into()).collect();
        Ok(select(&choices)?.iter().map(Cell::name).collect())
    }

    #[test]
    fn no_two_cells_have_one_name() {
        assert_eq!(all().iter().map(Cell::name).collect::<HashSet<_>>().len(), all().len());
    }

    #[test]
    fn a_choice_takes_whole_words_in_any_order_and_a_stray_one_is_refused() {
        let chosen = names(&["8 b  sizes tcp latency ucp", "targets 16 MiB shm stream"]).unwrap();
        assert_eq!(chosen, ["ucp shm stream 16 MiB", "ucp tcp latency 8 B"]);
        assert!(names(&["shm", "udp"]).is_err() && names(&["forced fresh"]).is_err());
    }

    #[test]
    fn a_cell_of_two_sets_is_selected_once() {
        let chosen = names(&["sizes ucp shm stream 8 B", "targets ucp shm stream 8 B"]).unwrap();
        assert_eq!(chosen, ["ucp shm stream 8 B"]);
    }
}
