//! Outcomes of operations. The numbers are UCX's, so that C callers need no translation.

use std::ffi::CStr;
use std::fmt;

macro_rules! statuses {
    ($($name:ident = $code:literal, $text:literal, $doc:literal;)*) => {
        /// The outcome of an operation, with the value that UCX gives it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(i8)]
        pub enum Status {
            $(#[doc = $doc] $name = $code,)*
        }

        impl Status {
            /// The status with this value, if there is one.
            #[inline]
            pub const fn from_code(code: i8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }

            /// A short description, for C callers.
            pub const fn as_c_str(self) -> &'static CStr {
                match self {
                    $(Self::$name => $text,)*
                }
            }
        }
    };
}

statuses! {
    Ok = 0, c"Success", "The operation is complete.";
    InProgress = 1, c"Operation in progress", "The operation has started and is not complete.";
    NoMessage = -1, c"No pending message", "No message is waiting.";
    NoResource = -2, c"No resources are available now", "Back-pressure: progress, then try again.";
    IoError = -3, c"Input/output error", "A system call or a device failed.";
    NoMemory = -4, c"Out of memory", "Memory could not be had.";
    InvalidParam = -5, c"Invalid parameter", "An argument or a setting is not valid.";
    Unreachable = -6, c"Destination is unreachable", "No transport reaches the peer.";
    InvalidAddr = -7, c"Address not valid", "An address is malformed, or names nothing.";
    NotImplemented = -8, c"Function not implemented", "The function does not exist here.";
    MessageTruncated = -9, c"Message truncated", "The message is longer than the buffer.";
    NoProgress = -10, c"No progress", "Nothing happened.";
    BufferTooSmall = -11, c"Provided buffer is too small", "The result does not fit the buffer.";
    NoElem = -12, c"No such element", "What was asked for does not exist.";
    SomeConnectsFailed = -13, c"Some connections failed", "Only some endpoints connected.";
    NoDevice = -14, c"No such device", "No usable device was found.";
    Busy = -15, c"Device is busy", "The object is in use, or has events to process.";
    Canceled = -16, c"Request canceled", "The operation was withdrawn.";
    ShmemSegment = -17, c"Shared memory error", "Shared memory could not be set up.";
    AlreadyExists = -18, c"Element already exists", "The object exists already.";
    OutOfRange = -19, c"Index out of range", "An index or an access is out of bounds.";
    TimedOut = -20, c"Operation timed out", "A deadline passed.";
    ExceedsLimit = -21, c"Limit was reached", "A limit of the system or the library was reached.";
    Unsupported = -22, c"Unsupported operation", "The operation cannot be done here.";
    Rejected = -23, c"Operation rejected by remote peer", "The peer refused.";
    NotConnected = -24, c"Endpoint is not connected", "The endpoint has no peer.";
    ConnectionReset = -25, c"Connection reset by remote peer", "The peer is gone.";
    EndpointTimeout = -80, c"Endpoint timeout", "The peer's host stopped answering.";
}

impl Status {
    /// The value that UCX gives this status.
    #[inline]
    pub const fn code(self) -> i8 {
        self as i8
    }

    /// Whether this is a failure.
    #[inline]
    pub const fn is_error(self) -> bool {
        self.code() < 0
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.as_c_str().to_string_lossy())
    }
}
