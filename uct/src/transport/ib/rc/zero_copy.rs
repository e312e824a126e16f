//! Zero-copy messages. Each goes as a run of [pieces](super::header::Piece), from the user's memory
//! if that can be registered, and is complete when the peer has acknowledged the last.

use smallvec::SmallVec;
use ucs::rcache::{Access, Lease};

use crate::api::Payload;
use crate::transport::ib::verbs::{Device, Mr};

/// Copying a shorter payload is faster than looking up its registration.
const SHORTEST_REGISTERED: usize = 2048;

/// A zero-copy message that is not complete.
pub(super) struct ZeroCopy {
    pub id: u8,
    pub header: SmallVec<[u8; 32]>,
    pub payload: *const [u8],
    /// How many bytes of the payload were posted.
    pub posted: usize,
    /// Once all is posted: the counts of work requests and of sent messages after the last piece.
    pub ends: Option<(u64, u64)>,
    lease: Option<Lease<Mr>>,
    /// A copy of the payload, once the user's memory was given back.
    copy: Option<Vec<u8>>,
}
impl ZeroCopy {
    /// # Safety
    /// The payload stays readable until the message is complete or detached.
    #[inline]
    pub unsafe fn new(device: &Device, id: u8, header: &[u8], payload: *const [u8]) -> Self {
        let start = payload.cast::<u8>().expose_provenance();
        // Memory that cannot be registered can still be copied.
        let lease = (payload.len() >= SHORTEST_REGISTERED && device.attributes.max_sge > 1)
            .then(|| device.cache.get(start..start + payload.len(), Access::LOCAL_READ).ok())
            .flatten();
        Self { id, header: header.into(), payload, posted: 0, ends: None, lease, copy: None }
    }

    /// The lkey of the payload, if the adapter can read it in place.
    #[inline]
    pub fn lkey(&self) -> Option<u32> {
        self.lease.as_ref().filter(|_| self.copy.is_none()).map(|lease| lease.lkey)
    }

    /// Copies the payload, so that the user can have the memory back.
    pub fn detach(&mut self) {
        if self.copy.is_none() {
            // SAFETY: the payload is readable until it is detached, as `new` requires.
            let payload = unsafe { Payload::new(self.payload.cast(), self.payload.len()) };
            self.payload = &raw const **self.copy.insert(payload.to_vec());
        }
    }
}
