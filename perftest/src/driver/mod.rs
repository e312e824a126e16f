//! The loops that call the library, and all that they need from the rest of the tool.
//!
//! [`run`] is called once on each side for each test. A driver opens the library, swaps addresses
//! and keys over [`Run::side`], and hands a [`Loop`] for each thread to [`Run::measure`], which
//! warms it up and times it, and returns once both sides have finished. A driver never prints, and
//! never has to notice that the peer has died.
//!
//! `traffic` has the order of sends and receives, and `ucp` and `uct` have the calls that make them.

mod catalog;
mod description;
mod meter;
mod pattern;
mod rounds;
mod traffic;
mod ucp;
mod uct;

use anyhow::Result;

pub use catalog::{Api, KINDS, Kind, Operation, Traffic};
pub use description::{
    Layer, StreamReceive, Test, ThreadMode, UcpLayout, UcpOptions, UctLayout, UctOptions, WaitMode,
};
pub use meter::{Gauge, Measurement, Meter, Reading, percentile};
pub use rounds::Run;

/// This process's part in a test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Issues the operations of a one-way test, and reports.
    Client,
    /// Receives, answers, or is the target.
    Server,
    /// Does both, over an endpoint to its own worker.
    Loopback,
}

/// One thread's part in a test.
pub trait Loop {
    /// Progresses the library without sleeping. It is called while the thread waits for the others
    /// between rounds and after the last, so the target of a one-sided test may leave
    /// [`Loop::round`] at once and serve the client from here.
    fn progress(&mut self);

    /// Runs `iterations` iterations, which both sides begin together, and leaves none in flight.
    /// The clock is already running. Except on the server, the ticks must add up to `iterations`.
    fn round(&mut self, iterations: u64, meter: Meter<'_>) -> Result<Measurement>;
}

/// Runs this side of a test.
pub fn run(run: &Run<'_>) -> Result<()> {
    match &run.test.layer {
        Layer::Ucp(options) => ucp::run(run, options),
        Layer::Uct(options) => uct::run(run, options),
    }
}
