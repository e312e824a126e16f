//! One run of a program that must be told how many iterations to make, and how many those are.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::cells::{Cell, SERVICES};
use crate::child::{self, Child};

const RUN_LIMIT: Duration = Duration::from_secs(60);
/// As in `programs/flow.h`.
pub const FLOW_WARM_UP: Duration = Duration::from_secs(1);
const FIRST_TRIAL: u64 = 20;
const ITERATIONS: [u64; 2] = [2, 1 << 32];

/// The CPUs of the two processes.
pub type Cpus = (usize, usize);

/// Nanoseconds for a message, by the `ucx_perftest` that `program` starts.
pub fn perftest(
    program: impl Fn() -> Command,
    cpus: Cpus,
    cell: &Cell,
    iterations: u64,
) -> Result<f64> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    let side = |cpu: usize| {
        let (mut command, test, size) = (program(), cell.test, cell.size);
        command.args(
            format!("-p {port} -c {cpu} -t {test} -s {size} -n {iterations} -f -v").split(' '),
        );
        command
    };
    let mut server = Child::start(&mut side(cpus.0), RUN_LIMIT)?;
    // Connecting to find out would use up the one connection that UCX's server accepts.
    server.wait_until(|| {
        is_listening(&fs::read_to_string("/proc/net/tcp").unwrap_or_default(), port)
    })?;
    let csv = child::output(side(cpus.1).arg("127.0.0.1"), RUN_LIMIT)?;
    server.finish()?;
    overall_nanos(&csv).with_context(|| format!("ucx_perftest printed no result: {csv}"))
}

/// Nanoseconds for a message, by a loop of the `bare` that `program` starts.
pub fn bare(
    mut program: Command,
    cpus: Cpus,
    name: &str,
    size: usize,
    iterations: u64,
) -> Result<f64> {
    let words = format!("{name} -c {},{} -s {size} -n {iterations}", cpus.0, cpus.1);
    number(program.args(words.split(' ')))
}

/// Nanoseconds for a request, by the `cache` that `program` starts.
pub fn cache(mut program: Command, cpus: Cpus, cell: &Cell, spell: Duration) -> Result<f64> {
    let (_, _, load, _) = SERVICES[cell.service().context("the cell is no service")?];
    let words = format!("--cpus {},{} --milliseconds {} {load}", cpus.0, cpus.1, spell.as_millis());
    number(program.args(words.split(' ')))
}

/// The number that a program prints.
pub fn number(program: &mut Command) -> Result<f64> {
    let text = child::output(program, RUN_LIMIT)?;
    text.trim().parse().with_context(|| format!("{program:?} printed no result: {text}"))
}

/// Nanoseconds for a cache line to pass between the two CPUs, just now.
pub fn distance(program: &Path, cpus: Cpus) -> Result<f64> {
    bare(Command::new(program), cpus, "distance", 8, 2000)
}

/// The iterations that fill a spell, if a message takes `nanos`.
pub fn iterations(cell: &Cell, spell: Duration, nanos: f64) -> u64 {
    let messages = if cell.is_latency() { 2.0 } else { 1.0 };
    ((spell.as_nanos() as f64 / nanos / messages) as u64).clamp(ITERATIONS[0], ITERATIONS[1])
}

/// The same, from trial runs that give the time of a message, unless it is `known`.
pub fn calibrated(
    known: &mut Option<u64>,
    cell: &Cell,
    spell: Duration,
    run: impl Fn(u64) -> Result<f64>,
) -> Result<u64> {
    let mut tried = FIRST_TRIAL;
    loop {
        if let Some(count) = *known {
            return Ok(count);
        }
        let wanted = iterations(cell, spell, run(tried)?);
        // A trial much shorter than the run says little, so it only sizes the next trial.
        *known = Some(wanted).filter(|&wanted| wanted <= 10 * tried);
        tried = (wanted / 4).min(1000 * tried);
    }
}

/// Whether `sockets`, in the form of `/proc/net/tcp`, has a listener on `port`.
fn is_listening(sockets: &str, port: u16) -> bool {
    const LISTEN: &str = "0A";
    let suffix = format!(":{port:04X}");
    sockets.lines().any(|line| {
        let fields: Vec<_> = line.split_whitespace().take(4).collect();
        matches!(fields[..], [_, local, _, LISTEN] if local.ends_with(&suffix))
    })
}

/// The overall time of a message in the last row of the CSV.
fn overall_nanos(csv: &str) -> Option<f64> {
    let row = csv.lines().rev().find_map(|line| {
        let fields: Option<Vec<f64>> =
            line.split(',').map(|field| field.trim().parse().ok()).collect();
        <[f64; 8]>::try_from(fields?).ok()
    })?;
    // Both are rounded to whole numbers, so the larger has kept more digits.
    let (nanos, rate) = (row[3] * 1e3, row[7]);
    Some(if rate > nanos { 1e9 / rate } else { nanos }).filter(|nanos| nanos.is_normal())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_comes_from_the_column_with_more_digits() {
        let fast = "iterations,a,b,c,d,e,f,g\n9,0.001,0.001,0.003,1,1,1,400000000\na warning\n";
        assert_eq!(overall_nanos(fast), Some(2.5));
        assert_eq!(overall_nanos(" 100,1,1,2622.5,1,1,381,381\n"), Some(2_622_500.0));
    }

    #[test]
    fn output_without_a_usable_row_is_no_result() {
        for csv in ["", "an error", "1,2,3", "0,0,0,0,0,0,0,0", "1,1,1,inf,1,1,1,nan"] {
            assert_eq!(overall_nanos(csv), None, "{csv}");
        }
    }

    #[test]
    fn calibration_sees_past_a_start_up_cost() {
        let cell = crate::cells::select(&["ucp_am_bw".into()]).unwrap().remove(0);
        for nanos in [1.0, 100.0, 1e4, 3e6] {
            let run = |count| Ok(nanos + 1e5 / count as f64);
            let iterations = calibrated(&mut None, &cell, Duration::from_millis(300), run).unwrap();
            let share = iterations as f64 * nanos / 0.3e9;
            assert!((0.9..=1.0).contains(&share), "{nanos}: {share}");
        }
    }

    #[test]
    fn a_listener_is_told_from_a_connection() {
        let sockets = "0: 00000000:3419 00000000:0000 0A 0\n1: 0100007F:341A 0100007F:3419 01 0";
        assert!(is_listening(sockets, 0x3419) && !is_listening(sockets, 0x341a));
    }
}
