//! The error type of every layer: a status for programs, and a sentence for people.

use std::sync::Arc;
use std::{fmt, io};

use crate::Status;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. One made from a bare [`Status`] allocates nothing.
///
/// It converts to an [`io::Error`] of the nearest kind:
///
/// ```
/// let error = ucs::Error::new(ucs::Status::ConnectionReset, "the peer has died");
/// let error = std::io::Error::from(error);
/// assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
/// assert_eq!(error.to_string(), "the peer has died");
/// ```
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
pub struct Error {
    status: Status,
    detail: Option<Arc<Detail>>,
}

#[derive(PartialEq, Eq)]
struct Detail {
    message: String,
    os_code: Option<i32>,
    received_len: usize,
}

impl Error {
    /// An error whose message says what failed, on what, why, and what the user can do.
    #[cold]
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        Self::with(status, Detail { message: message.into(), os_code: None, received_len: 0 })
    }

    fn with(status: Status, detail: Detail) -> Self {
        Self { status, detail: Some(Arc::new(detail)) }
    }

    /// The same failure, of a stream receive that had taken `received_len` bytes.
    #[cold]
    #[doc(hidden)]
    #[must_use]
    pub fn after_receiving(self, received_len: usize) -> Self {
        let message = format!("{self}, after the receive had taken {received_len} bytes");
        Self::with(self.status, Detail { message, os_code: self.os_code(), received_len })
    }

    /// How many bytes a stream receive had taken when it failed. They are at the start of its
    /// buffer. For any other failure this is zero.
    pub fn received_len(&self) -> usize {
        self.detail.as_ref().map_or(0, |detail| detail.received_len)
    }

    /// The failure of a system call, as `cannot {action}: {cause}`, with a remedy where one is
    /// known.
    #[cold]
    #[doc(hidden)]
    pub fn os(action: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let (status, remedy) = match cause.raw_os_error().unwrap_or(0) {
            libc::EMFILE | libc::ENFILE | libc::ETOOMANYREFS => {
                (Status::ExceedsLimit, "; the open-file limit is reached (raise it with ulimit -n)")
            }
            libc::ENOMEM | libc::ENOBUFS => (Status::NoMemory, ""),
            libc::EADDRINUSE => (Status::Busy, ""),
            libc::EADDRNOTAVAIL | libc::EFAULT => (Status::InvalidAddr, ""),
            libc::ECONNREFUSED | libc::ENETUNREACH | libc::EHOSTUNREACH => {
                (Status::Unreachable, "")
            }
            libc::ECONNRESET | libc::EPIPE | libc::ESRCH => (Status::ConnectionReset, ""),
            libc::ETIMEDOUT => (Status::EndpointTimeout, ""),
            _ => (Status::IoError, ""),
        };
        let message = format!("cannot {action}: {cause}{remedy}");
        Self::with(status, Detail { message, os_code: cause.raw_os_error(), received_len: 0 })
    }

    /// The system's number for the cause, if a system call has failed.
    pub fn os_code(&self) -> Option<i32> {
        self.detail.as_ref()?.os_code
    }

    /// The kind of failure.
    #[inline]
    pub fn status(&self) -> Status {
        self.status
    }
}

impl From<Status> for Error {
    #[inline]
    fn from(status: Status) -> Self {
        Self { status, detail: None }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Kind;
        let kind = match (error.os_code(), error.status) {
            (Some(code), _) => Self::from_raw_os_error(code).kind(),
            (_, Status::NoResource) => Kind::WouldBlock,
            (_, Status::NoMemory) => Kind::OutOfMemory,
            (_, Status::InvalidParam | Status::InvalidAddr | Status::OutOfRange) => {
                Kind::InvalidInput
            }
            (_, Status::Unreachable) => Kind::HostUnreachable,
            (_, Status::Rejected) => Kind::ConnectionRefused,
            (_, Status::NotConnected) => Kind::NotConnected,
            (_, Status::ConnectionReset) => Kind::ConnectionReset,
            (_, Status::TimedOut | Status::EndpointTimeout) => Kind::TimedOut,
            (_, Status::Unsupported | Status::NotImplemented) => Kind::Unsupported,
            _ => Kind::Other,
        };
        Self::new(kind, error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.detail {
            Some(detail) => f.write_str(&detail.message),
            None => self.status.fmt(f),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.status)
    }
}
