//! The keys by which a worker's objects refer to each other. A stale key names nothing.

slotmap::new_key_type! {
    pub(crate) struct PeerKey;
    pub(crate) struct GroupKey;
    pub(crate) struct BounceKey;
    /// Names an endpoint of a [`raw::Worker`](crate::raw::Worker).
    pub struct EndpointKey;
}

/// A request's id on the wire: a serial number in the high half, and its slot, counted from one, in
/// the low half. The serial number tells it from the slot's earlier requests. Zero is no request.
pub(crate) type RequestId = u64;
