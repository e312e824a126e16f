//! Keeping the library's descriptors off the numbers of the standard streams.
//!
//! A daemon may have closed those. A socket or a ring that took one would get whatever is printed.

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags};

/// Runs `open` while placeholder descriptors, which accept no bytes, occupy the numbers of any
/// closed standard streams.
pub fn avoid<T>(open: impl FnOnce() -> T) -> T {
    // SAFETY: the call takes no pointer, and only asks about the number.
    let is_closed =
        |&fd: &i32| unsafe { libc::fcntl(fd, libc::F_GETFD) } < 0 && Errno::last() == Errno::EBADF;
    let closed = (0..=libc::STDERR_FILENO).filter(is_closed).count();
    let _placeholders: Vec<_> =
        (0..closed).map(|_| Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)).collect();
    open()
}
