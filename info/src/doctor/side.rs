//! The socket over which two doctors take their steps together. Each step is a line of JSON each way.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, Socket, Type};
use ucp::{Error, Result, Status};

/// The number rises whenever the steps change.
const GREETING: &str = "rucx ucx_info --doctor 2";
const MAX_LINE: u64 = 64 << 10;
/// How long a read sleeps before the caller's idle work has another turn.
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// Dropping a worker waits five seconds for a peer's host that takes no more data.
const LINGER: Duration = Duration::from_secs(6);

pub struct Side {
    socket: BufReader<Socket>,
    timeout: Duration,
    child: Option<Child>,
}

impl Side {
    fn greet(socket: impl Into<OwnedFd>, timeout: Duration, child: Option<Child>) -> Result<Self> {
        let mut side = Self { socket: BufReader::new(socket.into().into()), timeout, child };
        let socket = side.socket.get_ref();
        (socket
            .set_read_timeout(Some(POLL_INTERVAL))
            .and_then(|()| socket.set_write_timeout(Some(timeout))))
        .map_err(|cause| Error::os("set up a socket", cause))?;
        match side.exchange(&GREETING.to_owned(), || {})? {
            greeting if greeting == GREETING => Ok(side),
            _ => Err(other_program()),
        }
    }

    /// Starts a second process of this program.
    pub fn spawn(timeout: Duration) -> Result<Self> {
        let spawn = || {
            let (ours, theirs) = UnixStream::pair()?;
            let mut command = Command::new(std::env::current_exe()?);
            command.args(["--doctor", "--assist", &format!("--timeout={}us", timeout.as_micros())]);
            let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn()?;
            io::Result::Ok((ours, child))
        };
        let (socket, child) =
            spawn().map_err(|cause| Error::os("start a second process", cause))?;
        Self::greet(socket, timeout, Some(child))
    }

    pub fn of_parent(timeout: Duration) -> Result<Self> {
        let socket = io::stdin().as_fd().try_clone_to_owned();
        Self::greet(socket.map_err(|cause| Error::os("use standard input", cause))?, timeout, None)
    }

    /// Waits for a doctor, however long that takes. Any other connection is closed.
    pub fn accept(address: SocketAddr, timeout: Duration) -> Result<Self> {
        let failed = |cause| Error::os(format_args!("listen on {address}"), cause);
        let listen = |address: SocketAddr| {
            let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            address.is_ipv6().then(|| socket.set_only_v6(false)).transpose()?;
            socket.bind(&address.into()).and_then(|()| socket.listen(8)).map(|()| socket)
        };
        let listener = match listen(address) {
            // A kernel may have no IPv6.
            Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
                listen(([0; 4], address.port()).into())
            }
            outcome => outcome,
        };
        let listener = std::net::TcpListener::from(listener.map_err(failed)?);
        let note = |text| _ = writeln!(io::stderr(), "ucx_info: {text}");
        note(format!(
            "waiting for the peer on port {}",
            listener.local_addr().map_err(failed)?.port()
        ));
        loop {
            match listener.accept() {
                Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => {}
                Err(cause) => return Err(failed(cause)),
                Ok((socket, from)) => match Self::greet(socket, timeout, None) {
                    Err(error) => note(format!("{from} is turned away: {error}")),
                    side => return side,
                },
            }
        }
    }

    /// Keeps trying, since the two sides are often started at once.
    pub fn connect(host: &str, port: u16, timeout: Duration) -> Result<Self> {
        let failed = |cause| Error::os(format_args!("reach {host} port {port}"), cause);
        let addresses: Vec<_> = (host, port).to_socket_addrs().map_err(failed)?.collect();
        let (start, each) = (Instant::now(), timeout / addresses.len().max(1) as u32);
        let mut cause = ErrorKind::NotFound.into();
        while start.elapsed() < timeout {
            for address in &addresses {
                match TcpStream::connect_timeout(address, each) {
                    Ok(socket) => return Self::greet(socket, timeout, None),
                    Err(error) => cause = error,
                }
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        Err(failed(cause))
    }

    /// The local and the remote address, unless the other side is a second process.
    pub fn addresses(&self) -> Option<[SocketAddr; 2]> {
        let socket = self.socket.get_ref();
        Some([socket.local_addr().ok()?.as_socket()?, socket.peer_addr().ok()?.as_socket()?])
    }

    /// Gives the other side `ours`, and calls `idle` until it has theirs.
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &mut self,
        ours: &T,
        mut idle: impl FnMut(),
    ) -> Result<T> {
        let failed = |cause| Error::os("talk to the other doctor", cause);
        let line = serde_json::to_string(ours).map_err(|cause| failed(cause.into()))? + "\n";
        self.socket.get_ref().write_all(line.as_bytes()).map_err(failed)?;
        let (start, mut line) = (Instant::now(), Vec::new());
        let mut bounded = (&mut self.socket).take(MAX_LINE);
        // The other side may spend all of its own time-out, and drop a worker, before it takes this
        // step.
        while start.elapsed() < 2 * self.timeout + LINGER {
            match bounded.read_until(b'\n', &mut line) {
                Ok(_) if line.is_empty() => return Err(failed(ErrorKind::UnexpectedEof.into())),
                Ok(_) => return decode(&line),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => idle(),
                Err(cause) => return Err(failed(cause)),
            }
        }
        Err(failed(ErrorKind::TimedOut.into()))
    }
}

pub fn decode<T: DeserializeOwned>(line: &[u8]) -> Result<T> {
    serde_json::from_slice(line).map_err(|_| other_program())
}

fn other_program() -> Error {
    Error::new(Status::Unsupported, "the other side is not the doctor of this release of rucx")
}

impl Drop for Side {
    fn drop(&mut self) {
        // The second process has nothing more to send, and may be stuck.
        self.child.iter_mut().for_each(|child| _ = child.kill().and_then(|()| child.wait()));
    }
}
