//! The socket of a connection. Its bytes pass through [TLS](super::tls) if the context encrypts.
//!
//! Either way it behaves as a kernel's socket does: it is readable whenever a read would bring
//! something, and what a write reports is with the kernel.

use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::OnceLock;
use std::time::Duration;

use ucs::{Error, Result};

use super::message::Block;
use super::syscalls;
use super::tls::{Connection, Handshake};

#[derive(derive_more::Deref)]
pub(crate) struct Socket {
    /// For the socket's options and state. Its own reads and writes would bypass TLS.
    #[deref]
    raw: socket2::Socket,
    tls: OnceLock<Box<Connection>>,
}

impl From<socket2::Socket> for Socket {
    fn from(raw: socket2::Socket) -> Self {
        Self { raw, tls: OnceLock::new() }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.raw.as_fd()
    }
}

impl Socket {
    /// Puts TLS on a socket that has carried nothing yet.
    pub(super) fn encrypt(&self, connection: Option<Connection>) {
        connection.map(|connection| self.tls.set(connection.into()));
    }

    /// Moves the TLS handshake on, if there is one.
    pub(super) fn handshake(&self) -> Result<Handshake> {
        self.tls.get().map_or(Ok(Handshake::Done), |tls| tls.handshake(&self.raw))
    }

    /// A value that both ends of one TLS connection share, and that nobody who sits between two
    /// connections can make equal on both. Without TLS it is all zeros.
    pub(super) fn binding(&self) -> Result<Block> {
        self.tls.get().map_or(Ok(Block::default()), |tls| tls.binding())
    }

    /// Why TLS has ended the connection, if it has.
    pub(super) fn failure(&self) -> Option<Error> {
        self.tls.get()?.failure()
    }

    /// Whether the rest of a TLS record has not come for this long. Nothing protects a record's
    /// length, so after a change to it the reader may wait for bytes that were never sent.
    pub(super) fn lacks_rest_of_record(&self, time: Duration) -> bool {
        let is_quiet =
            |info: libc::tcp_info| u128::from(info.tcpi_last_data_recv) >= time.as_millis();
        self.is_within_record()
            && ucs::sys::tcp_info(&self.raw).is_some_and(is_quiet)
            && syscalls::peek(&self.raw, &mut Vec::new(), 1).is_err()
    }

    /// Whether only a part of a TLS record has been read.
    pub(super) fn is_within_record(&self) -> bool {
        self.tls.get().is_some_and(|tls| tls.is_within_record())
    }

    /// Writes from the start of the parts, and returns how much. The next call must go on with the
    /// bytes that follow those.
    ///
    /// # Safety
    /// The parts may be read.
    #[inline]
    pub unsafe fn send_parts(&self, parts: &[libc::iovec]) -> nix::Result<usize> {
        // SAFETY: the parts may be read, as this function requires.
        unsafe {
            match self.tls.get() {
                None => syscalls::send(self.raw.as_raw_fd(), parts),
                Some(tls) => tls.send(&self.raw, parts),
            }
        }
    }

    /// # Safety
    /// The parts may be written.
    #[inline]
    pub unsafe fn receive_parts(&self, parts: &[libc::iovec]) -> nix::Result<usize> {
        // SAFETY: the parts may be written, as this function requires.
        unsafe {
            match self.tls.get() {
                None => syscalls::receive(self.raw.as_raw_fd(), parts),
                Some(tls) => tls.receive(&self.raw, parts),
            }
        }
    }

    pub fn send(&self, bytes: &[u8]) -> nix::Result<usize> {
        // SAFETY: a slice may be read.
        unsafe { self.send_parts(&[syscalls::part(bytes, usize::MAX)]) }
    }

    pub fn receive(&self, bytes: &mut [u8]) -> nix::Result<usize> {
        // SAFETY: a mutable slice may be written.
        unsafe { self.receive_parts(&[syscalls::part(&raw mut *bytes, usize::MAX)]) }
    }

    /// A copy of the bytes that wait to be read. They are still read afterwards.
    pub fn peek_all(&self) -> Vec<u8> {
        let (mut bytes, limit) = (Vec::new(), self.raw.recv_buffer_size().unwrap_or(0));
        match self.tls.get() {
            None => _ = syscalls::peek(&self.raw, &mut bytes, limit),
            Some(tls) => bytes = tls.peek(&self.raw, limit),
        }
        bytes
    }

    /// The most bytes, of those that were written, that the peer may be unable to read yet.
    pub fn unacknowledged(&self) -> Option<usize> {
        let bytes = ucs::sys::unacknowledged(&self.raw)?;
        // A record is of no use until its last byte has come.
        let is_in_record = bytes > 0 && self.tls.get().is_some();
        Some(if is_in_record { bytes + super::tls::MAX_RECORD } else { bytes })
    }

    /// Ends the connection, and drops what has not been read.
    pub(super) fn discard(&self) {
        let _ = self.raw.shutdown(Shutdown::Both);
        while let Ok(1..) = self.receive(&mut [0; 4096]) {}
    }
}
