//! What a transport sends to its counterpart in the handshake.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use ucs::Result;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::malformed;

/// The parameters and files that one side of a lane sends to the other in the handshake.
#[derive(Clone, Debug, Default)]
pub(crate) struct WireupData {
    pub bytes: Vec<u8>,
    pub files: Vec<Arc<OwnedFd>>,
}

impl WireupData {
    pub fn of(params: &(impl IntoBytes + Immutable)) -> Self {
        Self { bytes: params.as_bytes().to_vec(), files: Vec::new() }
    }

    pub fn read<T: FromBytes>(&self) -> Result<T> {
        T::read_from_bytes(&self.bytes).map_err(|_| malformed())
    }
}
