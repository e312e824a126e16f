//! Faults that a test injects into its own processes.

use std::net::TcpStream;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::descriptors;

/// Sends a signal to a process of this test.
pub fn signal(pid: u32, signal: i32) {
    // SAFETY: the call takes no pointer.
    assert_eq!(unsafe { libc::kill(pid as i32, signal) }, 0);
}

/// Aborts this process's TCP connections, and returns how many there were. The kernel drops what each
/// had queued in both directions, and sends its peer a reset.
pub fn reset_connections() -> usize {
    // SAFETY: the number is used only to copy the descriptor, which fails if it was closed.
    let copy = |fd| unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned().ok();
    let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
    // SAFETY: the address has that size.
    let abort = |socket: &TcpStream| unsafe {
        libc::connect(socket.as_raw_fd(), &nowhere, size_of_val(&nowhere) as _) == 0
    };
    let sockets = descriptors().into_iter().filter_map(copy).map(TcpStream::from);
    sockets.filter(|socket| socket.peer_addr().is_ok()).filter(abort).count()
}
