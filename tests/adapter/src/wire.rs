//! What the preloaded library and the adapter say to each other. Both are built from this file.
//!
//! Each open device is one sequenced-packet connection, so its commands and doorbells keep their order.
//! A packet is a [`Header`] and a body. Doorbells get no reply, as they are posted writes on PCIe.

use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

/// The variable that names the fabric's folder.
pub const FABRIC: &str = "RUCX_ADAPTER";
/// The adapter's socket, in that folder.
pub const SOCKET: &str = "socket";
/// The variable that is not empty where the adapter polls doorbell records, and no store is trapped.
pub const POLLED: &str = "RUCX_ADAPTER_POLLED";
/// No packet is longer.
pub const MAX_PACKET: usize = 16 << 10;

/// What a packet to the adapter is.
#[derive(Clone, Copy, Debug, PartialEq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u32)]
pub enum Kind {
    /// Opens the device `value`. Gets a [`Reply`].
    Open,
    /// Closes it, so that no DMA follows the [`Reply`].
    Close,
    /// The body is what was written to the device file. Gets a [`Reply`].
    Command,
    /// The descriptor that came with the last reply has the number `value`.
    Installed,
    /// The body was stored to a send register: a doorbell, or a whole BlueFlame copy. `value` is the
    /// queue's doorbell record at that moment.
    Ring,
    /// The body is the whole BlueFlame copy, of which the first eight bytes were already sent as a ring.
    Copy,
    /// The body was stored to the CQ register. `value` is the CQ's arm record at that moment.
    Arm,
    /// The body describes an access to the page that no adapter takes.
    Irregular,
    /// The body is a fault to inject. The reply is empty, or the text of an error.
    Inject,
    /// Asks for the counters, as text.
    Counters,
}

/// The start of each packet to the adapter.
#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub kind: Kind,
    pub value: u32,
    /// For a store, the offset in the device file at which its page was mapped.
    pub page: u64,
}

/// [`Reply::status`] of a call that is to crash.
pub const CRASH: i32 = -1;
/// [`Reply::status`] of a call that is never to return.
pub const HANG: i32 = -2;

/// The start of a reply. The response follows. A descriptor may come with it, and its number then
/// belongs in the response's first four bytes.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Reply {
    /// Zero, an `errno`, [`CRASH`] or [`HANG`].
    pub status: i32,
    /// If not zero, a QP or CQ whose record is at `record` from now on; or nowhere, if that is zero.
    pub queue: u32,
    pub record: u64,
    /// Where the caller wants the response.
    pub response: u64,
}
