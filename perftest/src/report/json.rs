//! One test's result as a JSON object, in whole units: bytes, nanoseconds and seconds.

use serde_json::{Value, json};

use super::figures::{Summary, TAIL};
use crate::cli::Case;

pub fn result(case: &Case, summary: &Summary) -> Value {
    let (test, overall) = (&case.test, &summary.row.overall);
    let mut time = json!({ "mean": overall.nanos_per_message, "p50": summary.median_nanos });
    for ((name, _), nanos) in TAIL.iter().zip(summary.tail_nanos) {
        time[name] = nanos.into();
    }
    time[format!("p{}", test.percentile_rank)] = summary.row.percentile_nanos.into();
    json!({
        "names": case.names,
        "test": test.kind.name,
        "size": test.size(),
        "window": test.window,
        "threads": test.threads,
        "verified": test.verify,
        "iterations": test.iterations,
        "seconds": summary.seconds,
        "time_ns": time,
        "bytes_per_second": overall.bytes_per_second,
        "messages_per_second": overall.messages_per_second,
    })
}
