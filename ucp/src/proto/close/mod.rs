//! The end of an endpoint: an orderly close, or a failure.

mod detach;
mod end;

pub(crate) use detach::{must_wait, reconsider, stop_waiting_for_receives};
pub(crate) use end::{
    announce, closed_by_peer, fail_endpoint, fail_endpoints, free_endpoint, stream_end,
    tell_counterpart, unused,
};
