//! What keeps a session's messages whole and in order when a lane breaks: sequence numbers,
//! acknowledgement, replay and failover.
//!
//! All of it rests on a stream of [frames](frame) over the pair's control connection. The [sender]
//! keeps every message in a [log] until the peer's [receiver] has acknowledged it. When the
//! connection breaks and the peer lives, the stream goes on over a new one, with nothing lost,
//! repeated or reordered.
//!
//! The `tcp` transport uses the stream as its lane. For an RDMA lane it is the
//! [backup lane](backup_lane), which starts with a replay of that lane's unacknowledged messages
//! and then serves as its [fallback].

mod backup_lane;
mod endpoint;
mod fallback;
mod frame;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub(crate) mod fuzz;
mod interface;
mod log;
mod receiver;
mod sender;
mod syscalls;

pub(crate) use backup_lane::{BackupLane, Primary, Replay, Takeover, say_goodbye};
pub(crate) use endpoint::Endpoint;
pub(crate) use fallback::Fallback;
pub(crate) use frame::{MAX_MESSAGE, MAX_ZERO_COPY};
pub(crate) use interface::{Interface, Opened};
