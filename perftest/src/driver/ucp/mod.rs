//! The UCP tests.
//!
//! Each loop is written once and compiled for each [`Style`], so that a test with no special flag
//! has nothing in its loop but the operation.

mod am;
mod atomic;
mod buffers;
mod flight;
mod inbox;
mod rma;
mod station;
mod stream;
mod style;
mod tag;

use anyhow::Result;
use ucp::{Context, Fits, Multi, Serialized, Single};

use super::Run;
use crate::spec::{Operation, ThreadMode, UcpLayout, UcpOptions, WaitMode};
use station::Station;
use style::{General, Plain, Style};

/// Runs this side of a UCP test.
pub fn run(run: &Run<'_>, options: &UcpOptions) -> Result<()> {
    let context = Context::new()?;
    let is_plain = [options.send_layout, options.receive_layout] == [UcpLayout::Contig; 2]
        && options.wait_mode == WaitMode::Poll
        && !(options.wakeup || options.unexpected || options.error_handling)
        && !(run.test.verify || run.crowded);
    let body = match options.thread_mode {
        ThreadMode::Single if is_plain => run_thread::<Plain>,
        ThreadMode::Single => run_thread::<General<Single>>,
        ThreadMode::Serialized => run_thread::<General<Serialized>>,
        ThreadMode::Multi => run_thread::<General<Multi>>,
    };
    run.on_threads(|thread| body(run, options, &context, thread))
}

fn run_thread<S: Style>(
    run: &Run<'_>,
    options: &UcpOptions,
    context: &Context,
    thread: usize,
) -> Result<()>
where
    (): Fits<S::Mode>,
{
    let station = Station::<S>::open(run, options, context, thread)?;
    match run.test.kind.operation {
        Operation::Tag => tag::measure::<S, false>(&station),
        Operation::TagSync => tag::measure::<S, true>(&station),
        Operation::ActiveMessage => am::measure(&station),
        Operation::Stream => stream::measure(&station),
        Operation::Put => rma::measure_put(&station),
        Operation::Get => rma::measure_get(&station),
        _ if run.test.size() == size_of::<u32>() => atomic::measure::<S, u32>(&station),
        _ => atomic::measure::<S, u64>(&station),
    }?;
    station.close()
}
