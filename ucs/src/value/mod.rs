//! The types that a setting can have, and their syntax. Other crates reach them through `config`.

mod choice;
mod parse;
mod units;

pub use parse::{AllowList, Auto, PortRange, Value};
pub use units::{Bytes, Count, Interval, Threshold};
