//! Eight processes hold checked conversations while a supervisor kills, stops and replaces them, and
//! has their TCP connections reset. `.ci/chaos` runs it, in a network of its own.
//!
//! A conversation may fail only if its peer was killed, or its call to a listener was reset before
//! the answer. It must end either way. At each checkpoint all
//! come to rest, and those that are never killed must be as small as they were at the first.

mod conversation;
mod line;
mod member;
mod supervisor;
mod usage;

use std::time::Duration;

#[global_allocator]
static HEAP: rucx_tests::Heap = rucx_tests::Heap;

const TEST: &str = "eight_processes_outlast_kills_stops_and_resets";
/// Only a process that hangs takes this long for anything.
const PATIENCE: Duration = Duration::from_secs(60);

/// Numbers the processes of a run, in the order of their starts.
type Life = u16;

fn setting<T: std::str::FromStr>(name: &str) -> Option<T> {
    let value = std::env::var(name).ok()?;
    Some(value.parse().unwrap_or_else(|_| panic!("{name} cannot be {value}")))
}

#[test]
#[ignore = "it dials the ports of dead processes, so it needs the network that .ci/chaos makes"]
fn eight_processes_outlast_kills_stops_and_resets() {
    let seed = setting("RUCX_CHAOS_SEED").expect("run .ci/chaos");
    match setting("RUCX_CHAOS_LIFE") {
        Some(life) => member::run(life, seed),
        None => supervisor::run(Duration::from_secs(setting("RUCX_CHAOS_SECONDS").unwrap()), seed),
    }
}
