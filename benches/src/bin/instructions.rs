//! Counts the instructions of the fast path, with Valgrind's callgrind.
//!
//! Two workers of one process exchange 8-byte messages over shared memory. Each step is a function
//! of its own, and one run of callgrind for each counts only what happens inside it.

use std::hint::black_box;
use std::process::Command;

use anyhow::{Context as _, Result, ensure};
use ucp::{Config, Context, EXACT, Endpoint, Scope, Scoped, Worker};

const BATCHES: usize = 2000;
const BATCH: usize = 32;
const STEPS: [&str; 6] =
    ["try_send", "blocking_send", "post_receive", "deliver", "finish_receive", "idle_progress"];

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
fn step_idle_progress(worker: &Worker) -> usize {
    // This keeps the compiler from merging the function with `step_deliver`.
    worker.progress() + 1
}

fn exchange(blocking: bool) -> Result<()> {
    let context = Context::with_config(Config::default().set("NET_DEVICES", "lo")?)?;
    let (sender, receiver) = (context.worker()?, context.worker()?);
    let endpoint = sender.endpoint(&receiver.address()?)?;
    endpoint.describe()?;
    receiver.endpoint(&sender.address()?)?.describe()?;
    let mut buffers = [[0; 8]; BATCH];
    for _ in 0..BATCHES {
        receiver.scope(|scope| {
            let receives = buffers
                .each_mut()
                .map(|buffer| step_post_receive(&receiver, scope, black_box(buffer)));
            for _ in 0..BATCH {
                let send = if blocking { step_blocking_send } else { step_try_send };
                while !send(&endpoint, black_box(&[7; 8])) {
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
    }
    Ok(())
}

fn count(step: &str) -> Result<f64> {
    let output = tempfile::NamedTempFile::new()?;
    let status = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind", &format!("--toggle-collect=*step_{step}*")])
        .arg(format!("--callgrind-out-file={}", output.path().display()))
        .arg(std::env::current_exe()?)
        .arg(step)
        .status()
        .context("cannot run valgrind; install it")?;
    ensure!(status.success(), "the run for {step} has failed");
    let report = std::fs::read_to_string(output.path())?;
    let total = report
        .lines()
        .find_map(|line| line.strip_prefix("totals: "))
        .context("callgrind gave no total")?;
    Ok(total.trim().parse::<f64>()? / (BATCHES * BATCH) as f64)
}

fn main() -> Result<()> {
    if let Some(step) = std::env::args().nth(1) {
        return exchange(step == "blocking_send");
    }
    println!("| Step | Instructions a message |\n|---|--:|");
    for step in STEPS {
        println!("| {} | {:.0} |", step.replace('_', " "), count(step)?);
    }
    Ok(())
}
