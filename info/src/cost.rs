//! What making an object costs this process: resident memory, descriptors and time.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use ucp::Result;

use crate::report::Report;
use crate::system::proc_field;

/// Memory and descriptors are unknown where `/proc` is not mounted.
pub struct Cost {
    bytes: Option<usize>,
    descriptors: Option<usize>,
    time: Duration,
}

impl Cost {
    pub fn of<T>(make: impl FnOnce() -> Result<T>) -> Result<(T, Self)> {
        let (bytes, descriptors, start) = (resident_bytes(), open_descriptors(), Instant::now());
        let object = make()?;
        let time = start.elapsed();
        let growth =
            |before: Option<usize>, after: Option<usize>| Some(after?.saturating_sub(before?));
        let bytes = growth(bytes, resident_bytes());
        Ok((object, Self { bytes, descriptors: growth(descriptors, open_descriptors()), time }))
    }

    /// Ends an object's text with its cost, and adds both to the JSON as `name`.
    pub fn conclude(&self, name: &str, mut object: Value, report: &mut Report) {
        let megabytes = |bytes| format!("{:.3}MB", bytes as f64 / f64::from(1 << 20));
        report.comment(format_args!(
            "\nmemory: {}, file descriptors: {}\ncreate time: {:.3} ms",
            self.bytes.map_or("unknown".into(), megabytes),
            self.descriptors.map_or("unknown".into(), |count| count.to_string()),
            self.time.as_secs_f64() * 1e3,
        ));
        object["memory_bytes"] = json!(self.bytes);
        object["descriptors"] = json!(self.descriptors);
        object["create_seconds"] = json!(self.time.as_secs_f64());
        report.member(name, object);
    }
}

/// Pages of the program's own file are left out: they come in once, whatever runs first.
fn resident_bytes() -> Option<usize> {
    let kibibytes = |name| -> Option<usize> {
        proc_field("/proc/self/smaps_rollup", name)?.strip_suffix(" kB")?.parse().ok()
    };
    Some((kibibytes("Anonymous")? + kibibytes("Pss_Shmem")?) << 10)
}

fn open_descriptors() -> Option<usize> {
    std::fs::read_dir("/proc/self/fd").ok().map(Iterator::count)
}
