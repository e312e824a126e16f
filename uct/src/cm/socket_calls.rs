//! Calls on a single socket that need no settings.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use socket2::{Domain, SockAddr, Socket, Type};

/// The backlog of listening sockets. The kernel lowers it to its own limit.
pub(super) const BACKLOG: i32 = i32::MAX;

pub(super) fn new_socket(domain: Domain) -> io::Result<Arc<Socket>> {
    ucs::fork::private(|| Socket::new(domain, Type::STREAM.nonblocking(), None))
}

pub(super) fn listen_at(address: &SockAddr) -> io::Result<Arc<Socket>> {
    let socket = new_socket(Domain::UNIX)?;
    socket.bind(address)?;
    socket.listen(BACKLOG).map(|()| socket)
}

/// Whether the kernel says that the other end of a Unix socket is a process of this one's user.
pub(crate) fn is_same_user(socket: &Socket) -> bool {
    let user = nix::unistd::geteuid().as_raw();
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    // Every user that this process's namespace does not map appears under the overflow id.
    let is_ambiguous = || {
        user == read("/proc/sys/kernel/overflowuid").trim().parse().unwrap_or(65534)
            && !read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"])
    };
    getsockopt(socket, PeerCredentials).is_ok_and(|peer| peer.uid() == user) && !is_ambiguous()
}

/// Sets an option that the kernel may lack, which then keeps its default.
pub(super) fn set_tcp_option(socket: &Socket, option: libc::c_int, value: libc::c_int) {
    let (place, len) = ((&raw const value).cast(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the call reads an int, which lives through it.
    unsafe { libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, option, place, len) };
}

/// The bytes that were written to a socket and that the peer's host has not acknowledged.
pub(crate) fn unacknowledged(socket: &Socket) -> Option<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one int, which lives through the call.
    let outcome = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    usize::try_from(bytes).ok().filter(|_| outcome == 0)
}

/// Whether an address of this host may have a listener. The check does not keep a new listener from
/// binding.
pub(super) fn has_listener(address: SocketAddr) -> bool {
    let bind = |socket: Arc<Socket>| {
        socket.set_reuse_address(true).and_then(|()| socket.bind(&address.into()))
    };
    new_socket(Domain::for_address(address)).and_then(bind).is_err_and(|cause| is_in_use(&cause))
}

pub(super) fn is_in_use(cause: &io::Error) -> bool {
    cause.kind() == io::ErrorKind::AddrInUse
}

/// An IPv4 peer of a socket for both versions appears under an IPv6 address, which this undoes.
pub(crate) fn plain_address(address: io::Result<SockAddr>) -> Option<SocketAddr> {
    let mut address = address.ok()?.as_socket()?;
    if address.ip() != address.ip().to_canonical() {
        address.set_ip(address.ip().to_canonical());
    }
    Some(address)
}
