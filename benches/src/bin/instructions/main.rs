//! Counts the instructions of the fast path, with Valgrind's callgrind.
//!
//! Two workers of one process exchange 8-byte messages over shared memory. Each step is a function
//! of its own, and one run of callgrind for each counts only what happens inside it.
//!
//! A second run does the same among 100,000 other posted receives and as many unexpected messages.
//! The program fails if that makes a step much dearer, as it would if matching searched them, or if a
//! step or a whole message passes its limit.

mod grid;

use std::collections::HashMap;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use ucp::{Config, Context, EXACT, Endpoint, Scope, Scoped, Worker};

const BATCHES: usize = 500;
const BATCH: usize = 32;
const CROWD: u64 = 100_000;
const GREATEST_SLOWDOWN: f64 = 2.0;
/// Each with the most that it may take on x86-64, unless only its messages are limited.
const STEPS: [(&str, Option<f64>); 10] = [
    ("try_send", None),
    ("blocking_send", None),
    ("scoped_send", None),
    ("post_receive", Some(105.0)),
    ("deliver", None),
    ("finish_receive", Some(55.0)),
    ("receive_unexpected", Some(190.0)),
    ("handle_active_message", Some(335.0)),
    ("receive_stream", Some(465.0)),
    ("idle_progress", Some(98.0)),
];
/// A whole message is one of the sends and these steps.
const RECEIVING: [&str; 3] = ["post_receive", "deliver", "finish_receive"];
/// Each send, with the most that its whole message may take on x86-64.
const MESSAGES: [(&str, f64); 3] =
    [("try_send", 365.0), ("blocking_send", 365.0), ("scoped_send", 405.0)];

type Receive<'s, 'e> = Scoped<'s, ucp::Received, &'e mut [u8]>;

#[inline(never)]
fn step_try_send(endpoint: &Endpoint, bytes: &[u8]) -> bool {
    endpoint.try_send(1, bytes).is_ok()
}

#[inline(never)]
fn step_blocking_send(endpoint: &Endpoint, bytes: &[u8]) -> bool {
    endpoint.send(1, bytes).wait().is_ok()
}

#[inline(never)]
fn step_scoped_send<'s, 'e>(
    endpoint: &Endpoint,
    scope: &'s Scope<'s, 'e>,
    bytes: &'e [u8],
) -> bool {
    endpoint.send(1, bytes).start_in(scope).wait().0.is_ok()
}

#[inline(never)]
fn step_post_receive<'s, 'e>(
    worker: &Worker,
    scope: &'s Scope<'s, 'e>,
    buffer: &'e mut [u8],
) -> Receive<'s, 'e> {
    worker.recv(1, EXACT, buffer).start_in(scope)
}

/// One call delivers a batch.
#[inline(never)]
fn step_deliver(worker: &Worker) -> usize {
    worker.progress()
}

#[inline(never)]
fn step_finish_receive(receive: Receive<'_, '_>) -> bool {
    receive.wait().0.is_ok()
}

#[inline(never)]
fn step_receive_unexpected(worker: &Worker, buffer: &mut [u8]) -> bool {
    worker.recv(1, EXACT, buffer).wait().is_ok()
}

/// One call runs the handler for a batch.
#[inline(never)]
fn step_handle_active_message(worker: &Worker) -> usize {
    worker.progress() + 2
}

#[inline(never)]
fn step_receive_stream(endpoint: &Endpoint, buffer: &mut [u8]) -> bool {
    endpoint.stream_recv_all(buffer).wait().is_ok()
}

#[inline(never)]
fn step_idle_progress(worker: &Worker) -> usize {
    // This keeps the compiler from merging the function with `step_deliver`.
    worker.progress() + 1
}

fn exchange(step: &str, crowd: u64) -> Result<()> {
    let context = Context::with_config(Config::default().set("NET_DEVICES", "lo")?)?;
    let (sender, receiver) = (context.worker()?, context.worker()?);
    let endpoint = sender.endpoint(&receiver.address()?)?;
    endpoint.describe()?;
    let reverse = receiver.endpoint(&sender.address()?)?;
    reverse.describe()?;
    receiver.set_am_handler(0, |message| _ = black_box(message.data_len()));
    let send_all = |tags: &mut dyn Iterator<Item = u64>| {
        for tag in tags {
            while endpoint.try_send(tag, &[7; 8]).is_err() {
                receiver.progress();
                sender.progress();
            }
        }
        while receiver.progress() + sender.progress() > 0 {}
    };
    let _posted: Vec<_> =
        (0..crowd).map(|n| receiver.recv(2 + 2 * n, EXACT, Vec::<u8>::new()).start()).collect();
    send_all(&mut (0..crowd).map(|n| 3 + 2 * n));
    let mut buffers = [[0; 8]; BATCH];
    // The compiler knows neither the bytes nor their number, as in a call from C.
    let send = |bytes: &[u8]| match step {
        "blocking_send" => Ok(step_blocking_send(&endpoint, bytes)),
        "scoped_send" => sender.scope(|scope| Ok(step_scoped_send(&endpoint, scope, bytes))),
        _ => Ok(step_try_send(&endpoint, bytes)),
    };
    for _ in 0..BATCHES {
        receiver.scope(|scope| {
            let receives = buffers
                .each_mut()
                .map(|buffer| step_post_receive(&receiver, scope, black_box(buffer)));
            for _ in 0..BATCH {
                while !send(black_box(&[7; 8][..]))? {
                    receiver.progress();
                    sender.progress();
                }
            }
            while !receives[BATCH - 1].is_complete() {
                step_deliver(&receiver);
            }
            assert!(receives.into_iter().all(step_finish_receive));
            (0..BATCH).for_each(|_| _ = black_box(step_idle_progress(&receiver)));
            sender.progress();
            Ok(())
        })?;
        send_all(&mut std::iter::repeat_n(1, BATCH));
        ensure!(
            buffers.iter_mut().all(|buffer| step_receive_unexpected(&receiver, black_box(buffer)))
        );
        sender.progress();
        (0..BATCH).try_for_each(|_| endpoint.am_send(0, &[], &[7; 8]).wait())?;
        while step_handle_active_message(&receiver) > 2 {}
        sender.progress();
        (0..BATCH).try_for_each(|_| endpoint.stream_send(&[7; 8]).wait())?;
        ensure!(buffers.iter_mut().all(|buffer| step_receive_stream(&reverse, black_box(buffer))));
        sender.progress();
    }
    Ok(())
}

/// Runs a step under callgrind, and returns the file of its counts, which is kept for callgrind_annotate.
fn profile(step: &str, crowd: u64) -> Result<PathBuf> {
    let output = std::env::current_exe()?.with_file_name(format!("callgrind.{step}.{crowd}"));
    let status = Command::new("valgrind")
        .args([
            "--quiet",
            "--fair-sched=yes",
            "--tool=callgrind",
            &format!("--toggle-collect=*step_{step}*"),
        ])
        .arg("--dump-after=step_cell")
        .arg(format!("--callgrind-out-file={}", output.display()))
        .arg(std::env::current_exe()?)
        .args([step, &crowd.to_string()])
        .status()
        .context("cannot run valgrind; install it")?;
    ensure!(status.success(), "the run for {step} has failed");
    Ok(output)
}

fn total(counts: &Path) -> Result<f64> {
    let report = std::fs::read_to_string(counts)?;
    let total = report.lines().find_map(|line| line.strip_prefix("totals: "));
    Ok(total.context("callgrind gave no total")?.trim().parse()?)
}

fn count(step: &str, crowd: u64) -> Result<f64> {
    Ok(total(&profile(step, crowd)?)? / (BATCHES * BATCH) as f64)
}

/// Prints the [grid], and returns the cells that pass their limits.
fn report_grid() -> Result<Vec<String>> {
    let titles = grid::SIZES.map(|size| format!(" {size} B |")).concat();
    println!("\n| Message |{titles}\n|---|{}", "--:|".repeat(grid::SIZES.len()));
    let (output, mut dumps, mut dear) = (profile("cell", 0)?, 1.., Vec::new());
    for (row, limits) in grid::ROWS {
        print!("| {row} |");
        for ((size, limit), dump) in grid::SIZES.into_iter().zip(limits).zip(&mut dumps) {
            let mean =
                total(&output.with_added_extension(dump.to_string()))? / grid::MESSAGES as f64;
            print!(" {mean:.0} |");
            ensure!(mean > 0.0, "callgrind has not found {row}");
            if cfg!(target_arch = "x86_64") && mean > limit {
                dear.push(format!("{row} at {size} B"));
            }
        }
        println!();
    }
    Ok(dear)
}

fn main() -> Result<()> {
    if let [_, step, crowd] = &std::env::args().collect::<Vec<_>>()[..] {
        return if step == "cell" { grid::run() } else { exchange(step, crowd.parse()?) };
    }
    println!("| Step | Instructions | Among {CROWD} others | Limit |\n|---|--:|--:|--:|");
    let (mut counts, mut dear) = (HashMap::new(), Vec::new());
    let mut report = |name: String, (alone, crowded): (f64, f64), limit: Option<f64>| {
        let shown = limit.map(|limit| limit.to_string()).unwrap_or_default();
        println!("| {name} | {alone:.0} | {crowded:.0} | {shown} |");
        if cfg!(target_arch = "x86_64") && limit.is_some_and(|limit| alone > limit) {
            dear.push(name);
        }
    };
    for (step, limit) in STEPS {
        let (alone, crowded) = (count(step, 0)?, count(step, CROWD)?);
        report(step.replace('_', " "), (alone, crowded), limit);
        ensure!(alone > 0.0, "callgrind has not found {step}");
        ensure!(crowded <= GREATEST_SLOWDOWN * alone, "the cost of {step} grows with the queues");
        counts.insert(step, (alone, crowded));
    }
    for (send, limit) in MESSAGES {
        let steps = RECEIVING.iter().map(|step| counts[step]);
        let whole = steps.fold(counts[send], |sum, step| (sum.0 + step.0, sum.1 + step.1));
        report(format!("whole message, {}", send.replace('_', " ")), whole, Some(limit));
    }
    dear.extend(report_grid()?);
    ensure!(dear.is_empty(), "these pass their limits: {}", dear.join(", "));
    Ok(())
}
