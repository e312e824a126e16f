//! Services under the transports and protocols of rucx: statuses, settings, logging, pools,
//! intrusive queues, time, events, forks, topology, the registration cache, and everything that depends on
//! the CPU.

pub mod config;
pub mod cpu;
mod error;
pub mod event;
pub mod fork;
pub mod list;
pub mod log;
pub mod mmio;
pub mod os;
pub mod packed;
pub mod pool;
pub mod rcache;
mod status;
pub mod streams;
pub mod sync;
pub mod time;
pub mod topology;

pub use error::{Error, Result};
pub use status::Status;
