//! Making the sockets of links, with their options.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};
use ucs::config::Auto;
use ucs::{Error, Result};

use super::Settings;
use super::channel::Channel;

/// The kernel lowers it to its own limit.
const BACKLOG: i32 = i32::MAX;
/// The range that the kernel accepts for keepalive times.
const KEEPALIVE_TIMES: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(32767));

fn new_socket(domain: Domain) -> io::Result<Socket> {
    Socket::new(domain, Type::STREAM.nonblocking(), None)
}

/// The name is in the abstract namespace, so nothing is left behind in the file system.
fn local_address(context: u64) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0rucx-{context:016x}"))
}

pub(super) fn listen_locally(context: u64) -> Result<Socket> {
    let listen = || {
        let socket = new_socket(Domain::UNIX)?;
        socket.bind(&local_address(context)?)?;
        socket.listen(BACKLOG).map(|()| socket)
    };
    listen().map_err(|cause: io::Error| Error::os("listen for peers on this host", cause))
}

pub(super) fn dial_locally(context: u64) -> Result<Channel> {
    let dial = || Ok(Channel::new(new_socket(Domain::UNIX)?, true, Some(local_address(context)?)));
    dial().map_err(|cause: io::Error| Error::os("create a socket", cause))
}

/// Accepted connections inherit these options from their listener.
fn new_tcp_socket(address: SocketAddr, settings: &Settings) -> io::Result<Socket> {
    let socket = new_socket(Domain::for_address(address))?;
    socket.set_tcp_nodelay(true)?;
    if let (Some(idle), Some(interval)) = (settings.keep_idle.0, settings.keep_interval.0) {
        let [idle, interval] =
            [idle, interval].map(|t| t.clamp(KEEPALIVE_TIMES.0, KEEPALIVE_TIMES.1));
        let keepalive = TcpKeepalive::new().with_time(idle).with_interval(interval);
        socket.set_tcp_keepalive(&keepalive.with_retries(settings.keep_count))?;
    }
    if let Auto::Value(size) = settings.send_buffer {
        socket.set_send_buffer_size(size.0.min(i32::MAX as usize))?;
    }
    if let Auto::Value(size) = settings.receive_buffer {
        socket.set_recv_buffer_size(size.0.min(i32::MAX as usize))?;
    }
    Ok(socket)
}

pub(super) fn listen(address: SocketAddr, settings: &Settings) -> io::Result<Socket> {
    let socket = new_tcp_socket(address, settings)?;
    // A server that restarts gets its port back at once. A live listener still keeps it.
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG).map(|()| socket)
}

/// Listens on every address of both IP versions, on the first free port of the range.
pub(super) fn listen_in_range(settings: &Settings) -> Result<Socket> {
    let mut outcome = Err(io::ErrorKind::AddrInUse.into());
    let in_use = |outcome: &io::Result<Socket>| {
        outcome.as_ref().is_err_and(|e| e.kind() == io::ErrorKind::AddrInUse)
    };
    for port in settings.ports.first..=settings.ports.last {
        outcome = listen((Ipv6Addr::UNSPECIFIED, port).into(), settings);
        if outcome.is_err() && !in_use(&outcome) {
            outcome = listen((Ipv4Addr::UNSPECIFIED, port).into(), settings);
        }
        if !in_use(&outcome) {
            break;
        }
    }
    outcome.map_err(|cause| Error::os("listen on a port of UCX_TCP_PORT_RANGE", cause))
}

pub(super) fn dial(address: SocketAddr, settings: &Settings) -> Result<Channel> {
    let socket =
        new_tcp_socket(address, settings).map_err(|cause| Error::os("create a socket", cause))?;
    let count = settings.syn_count as libc::c_int;
    // SAFETY: the option takes an int, which lives through the call. A failure keeps the default.
    unsafe {
        use std::os::fd::AsRawFd;
        let (value, len) = ((&raw const count).cast(), size_of_val(&count) as libc::socklen_t);
        libc::setsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_SYNCNT, value, len);
    }
    Ok(Channel::new(socket, false, Some(address.into())))
}

/// An IPv4 peer of a socket for both versions appears under an IPv6 address, which this undoes.
pub(crate) fn plain_address(address: io::Result<SockAddr>) -> Option<SocketAddr> {
    let mut address = address.ok()?.as_socket()?;
    if address.ip() != address.ip().to_canonical() {
        address.set_ip(address.ip().to_canonical());
    }
    Some(address)
}
