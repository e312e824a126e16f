//! What is compared, and how much faster than UCX rucx means to be.

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// How the two processes reach each other, and whose memory they send from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Path {
    /// Shared memory, with buffers that the library allocated, as `ucx_perftest` does by default.
    Shm,
    /// Shared memory, with buffers from the process's heap, as an application's would be.
    ShmHeap,
    Tcp,
}

#[derive(Debug)]
pub struct Row {
    pub path: Path,
    pub test: &'static str,
    pub size: usize,
    /// The loop of the `bare` program that is this row's floor.
    pub bare: Option<&'static str>,
    /// The least ratio of UCX's time to ours.
    pub target: f64,
}

impl Row {
    pub fn name(&self) -> String {
        let (path, note) = match self.path {
            Path::Shm => ("shm", ""),
            Path::ShmHeap => ("shm", " heap"),
            Path::Tcp => ("tcp", ""),
        };
        let size = match self.size {
            MIB.. => format!("{} MiB", self.size / MIB),
            KIB.. => format!("{} KiB", self.size / KIB),
            _ => format!("{} B", self.size),
        };
        format!("{path} {} {size}{note}", self.test)
    }

    /// The settings that both libraries get.
    pub fn environment(&self) -> &'static [(&'static str, &'static str)] {
        match self.path {
            Path::Shm => &[("UCX_TLS", "shm")],
            Path::ShmHeap => &[("UCX_TLS", "shm"), ("UCX_ALLOC_PRIO", "heap")],
            Path::Tcp => &[("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "lo")],
        }
    }

    pub fn messages_per_iteration(&self) -> f64 {
        if self.test.ends_with("_lat") { 2.0 } else { 1.0 }
    }
}

#[rustfmt::skip]
pub const ROWS: &[Row] = {
    use Path::*;
    const fn row(
        path: Path, test: &'static str, size: usize, bare: Option<&'static str>, target: f64,
    ) -> Row {
        Row { path, test, size, bare, target }
    }
    &[
        row(Shm,     "tag_lat",     8,        Some("ring-lat"), 1.15),
        row(Shm,     "tag_lat",     256,      Some("ring-lat"), 1.3),
        row(Shm,     "tag_lat",     64 * KIB, Some("cma-lat"),  1.5),
        row(Shm,     "tag_bw",      8,        Some("ring-bw"),  2.0),
        row(Shm,     "tag_bw",      256,      Some("ring-bw"),  1.5),
        row(Shm,     "tag_bw",      MIB,      Some("cma-bw"),   1.5),
        row(ShmHeap, "tag_bw",      MIB,      Some("cma-bw"),   1.5),
        row(Shm,     "tag_bw",      16 * MIB, Some("cma-bw"),   1.5),
        row(Shm,     "ucp_am_lat",  8,        Some("ring-lat"), 1.0),
        row(Shm,     "ucp_am_bw",   8,        Some("ring-bw"),  1.0),
        row(Shm,     "ucp_put_lat", 8,        Some("ring-lat"), 1.0),
        row(Shm,     "ucp_put_bw",  8,        None,             1.0),
        row(Shm,     "ucp_get",     8,        None,             1.0),
        row(ShmHeap, "ucp_get",     8,        None,             3.0),
        row(Shm,     "ucp_fadd",    8,        None,             1.0),
        row(Shm,     "stream_lat",  8,        Some("ring-lat"), 1.0),
        row(Shm,     "stream_bw",   8,        Some("ring-bw"),  1.0),
        row(Tcp,     "tag_lat",     8,        Some("tcp-lat"),  1.2),
        row(Tcp,     "tag_lat",     64 * KIB, Some("tcp-lat"),  1.5),
        row(Tcp,     "tag_bw",      8,        Some("tcp-bw"),   8.0),
        row(Tcp,     "tag_bw",      MIB,      Some("tcp-bw"),   3.0),
        row(Tcp,     "ucp_am_lat",  8,        Some("tcp-lat"),  1.0),
        row(Tcp,     "ucp_am_bw",   8,        Some("tcp-bw"),   1.0),
        row(Tcp,     "ucp_put_lat", 8,        Some("tcp-lat"),  1.0),
        row(Tcp,     "ucp_put_bw",  8,        Some("tcp-bw"),   1.0),
        row(Tcp,     "ucp_get",     8,        None,             1.0),
        row(Tcp,     "ucp_fadd",    8,        None,             1.0),
        row(Tcp,     "stream_lat",  8,        Some("tcp-lat"),  1.0),
        row(Tcp,     "stream_bw",   8,        None,             1.0),
    ]
};

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_two_rows_have_one_name() {
        assert_eq!(ROWS.iter().map(Row::name).collect::<HashSet<_>>().len(), ROWS.len());
    }
}
