//! The registration cache, with a mock adapter and the real kernel.
//!
//! The monitor of unmaps is global to a process, so each test has its own, which runs as an
//! ordinary user.
#![cfg(not(loom))]

mod kernel;
mod limits;
mod lookup;
mod process;
mod rig;
#[path = "../sandbox/mod.rs"]
mod sandbox;
mod sources;
mod unreported;
