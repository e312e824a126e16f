//! Whole messages that are sent one at a time, as `benches/message` counts them for C: each kind, in
//! each thread mode, at each size.

use std::cell::Cell;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use ucp::{Config, Context, EXACT, Multi, Single, Worker, WorkerOptions};

pub const MESSAGES: usize = 2000;
const WARM_UP: usize = 200;
pub const SIZES: [usize; 5] = [0, 4, 8, 64, 256];
/// The rows in the order of their running, each with the most that it may take on x86-64 at each size.
/// A serialized worker has the lock of a multi-threaded one.
pub const ROWS: [(&str, [f64; SIZES.len()]); 6] = [
    ("expected/single", [595.0, 600.0, 590.0, 660.0, 760.0]),
    ("unexpected/single", [500.0, 510.0, 495.0, 590.0, 710.0]),
    ("active/single", [585.0, 600.0, 590.0, 680.0, 775.0]),
    ("expected/multi", [670.0, 675.0, 665.0, 735.0, 835.0]),
    ("unexpected/multi", [550.0, 560.0, 545.0, 640.0, 760.0]),
    ("active/multi", [670.0, 685.0, 675.0, 765.0, 865.0]),
];

/// Callgrind counts inside this, and writes a dump after each call.
#[inline(never)]
#[unsafe(no_mangle)]
fn step_cell(run: &mut dyn FnMut(usize) -> Result<()>) -> Result<()> {
    black_box(run(MESSAGES))
}

/// Runs the cells of one kind. `pass` moves one message, of which the first byte is checked.
fn run_row(
    progress_sender: impl Fn() -> usize,
    mut pass: impl FnMut(&[u8], &mut [u8]) -> ucp::Result<()>,
) -> Result<()> {
    let (mut sent, mut received) = ([0u8; 256], [0; 256]);
    for size in SIZES {
        let mut run = |count| {
            for index in 0..count {
                sent[0] = sent[0].wrapping_add(1);
                pass(black_box(&sent[..size]), &mut received[..size])?;
                ensure!(size == 0 || received[0] == sent[0], "a payload is wrong");
                // The sender takes its credit back now and then.
                if index % 64 == 0 {
                    progress_sender();
                }
            }
            Ok(())
        };
        run(WARM_UP)?;
        step_cell(&mut run)?;
    }
    Ok(())
}

macro_rules! run_rows {
    ($context:expr, $mode:ty) => {{
        let new = || Worker::<$mode>::new($context, WorkerOptions::default());
        let (sender, receiver) = (new()?, new()?);
        let endpoint = sender.endpoint(&receiver.address()?)?;
        endpoint.describe()?;
        receiver.endpoint(&sender.address()?)?.describe()?;
        let progress_sender = || sender.progress();
        run_row(progress_sender, |sent, received| {
            receiver.scope(|scope| {
                let receive = receiver.recv(1, EXACT, received).start_in(scope);
                endpoint.send(1, sent).wait()?;
                receive.wait().0.map(drop)
            })
        })?;
        run_row(progress_sender, |sent, received| {
            endpoint.send(1, sent).wait()?;
            receiver.progress();
            receiver.recv(1, EXACT, received).wait().map(drop)
        })?;
        let shared = Arc::new([AtomicU8::new(0), AtomicU8::new(0)]);
        let ([arrivals, first], own, sends) = (&*shared, shared.clone(), Cell::new(0u8));
        receiver.set_am_handler(0, move |message| {
            own[0].store(own[0].load(Relaxed).wrapping_add(1), Relaxed);
            own[1].store(message.data().and_then(|it| it.first().copied()).unwrap_or(0), Relaxed);
        });
        run_row(progress_sender, |sent, received| {
            endpoint.am_send(0, &[], sent).wait()?;
            sends.set(sends.get().wrapping_add(1));
            while arrivals.load(Relaxed) != sends.get() {
                receiver.progress();
            }
            received.iter_mut().take(1).for_each(|byte| *byte = first.load(Relaxed));
            Ok(())
        })?;
    }};
}

pub fn run() -> Result<()> {
    let context = Context::with_config(Config::default().set("NET_DEVICES", "lo")?)?;
    run_rows!(&context, Single);
    run_rows!(&context, Multi);
    Ok(())
}
