//! Services under the transports and protocols of rucx: statuses, settings, logging, pools,
//! intrusive queues, time, events, topology, and everything that depends on the CPU.

mod error;
mod status;

pub use error::{Error, Result};
pub use status::Status;
