//! How a client finds its server over TCP, and how each checks the other's greeting.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::{setsockopt, sockopt};

use super::frame::{PRODUCT, VERSION};

/// How long a server waits for a greeting. A client waits for twice that, in case a silent
/// connection is ahead of it in the server's queue.
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a client retries a refused connection, since scripts start both sides at once.
const SERVER_START: Duration = Duration::from_secs(2);
const MAX_GREETING: usize = 64;

pub fn listen(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address} (-p chooses another port)"))
}

/// Waits for a client. Any other connection is closed and reported to `refused`, and the wait goes
/// on.
pub fn accept(
    listener: &TcpListener,
    mut refused: impl FnMut(anyhow::Error),
) -> Result<(TcpStream, SocketAddr)> {
    loop {
        let (mut stream, address) = match listener.accept() {
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => continue,
            outcome => outcome.context("cannot accept a connection")?,
        };
        match greet(&mut stream, GREETING_TIMEOUT) {
            Ok(()) => return Ok((stream, address)),
            Err(error) => {
                // The other program may have closed the connection already.
                let _ = stream.write_all(format!("refusing this client: {error:#}\n").as_bytes());
                refused(error.context(format!("refused {address}")));
            }
        }
    }
}

pub fn connect(host: &str, port: u16, ipv6: bool) -> Result<TcpStream> {
    let found = (host, port).to_socket_addrs();
    let mut addresses: Vec<_> =
        found.with_context(|| format!("cannot find the server {host:?}"))?.collect();
    addresses.retain(|address| !ipv6 || address.is_ipv6());
    ensure!(!addresses.is_empty(), "{host} has no IPv6 address; drop -6");
    addresses.sort_by_key(SocketAddr::is_ipv6);

    let deadline = Instant::now() + SERVER_START;
    let mut stream = loop {
        match connect_to_any(&addresses) {
            Err(error) if is_refusal(&error) && Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(20));
            }
            outcome => {
                break outcome.with_context(|| {
                    format!("cannot reach {host} port {port} (start ucx_perftest -p {port} there)")
                })?;
            }
        }
    };
    greet(&mut stream, 2 * GREETING_TIMEOUT)
        .with_context(|| format!("cannot use {host} port {port}"))?;
    Ok(stream)
}

fn is_refusal(error: &io::Error) -> bool {
    error.kind() == ErrorKind::ConnectionRefused
}

/// The first address that answers, or the first one's error.
fn connect_to_any(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut first_error = None;
    for address in addresses {
        match TcpStream::connect_timeout(address, 2 * GREETING_TIMEOUT) {
            Ok(stream) => return Ok(stream),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.unwrap_or_else(|| ErrorKind::NotFound.into()))
}

fn greet(stream: &mut TcpStream, timeout: Duration) -> Result<()> {
    const OTHER_PROGRAM: &str =
        "it is not rucx's ucx_perftest; run that on both sides, as UCX's cannot talk to it";
    stream.set_nodelay(true)?;
    // A machine that loses power closes no socket. These probes notice it within half a minute.
    setsockopt(stream, sockopt::KeepAlive, &true)?;
    setsockopt(stream, sockopt::TcpKeepIdle, &10)?;
    setsockopt(stream, sockopt::TcpKeepInterval, &5)?;
    setsockopt(stream, sockopt::TcpKeepCount, &3)?;

    stream.write_all(format!("{PRODUCT}{VERSION}\n").as_bytes()).context(OTHER_PROGRAM)?;
    let deadline = Instant::now() + timeout;
    let next_byte = || {
        stream.set_read_timeout(Some(deadline.checked_duration_since(Instant::now())?)).ok()?;
        let mut byte = [0];
        stream.read_exact(&mut byte).ok().map(|()| byte[0])
    };
    match read_version(next_byte) {
        Some(VERSION) => Ok(stream.set_read_timeout(None)?),
        Some(other) => bail!(
            "it speaks protocol {other} and this program {VERSION}; use one version on both sides"
        ),
        None => bail!(OTHER_PROGRAM),
    }
}

/// Reads a greeting, giving up at the first byte that cannot be part of one.
pub fn read_version(mut next_byte: impl FnMut() -> Option<u8>) -> Option<u32> {
    let mut line = String::new();
    while line.len() < MAX_GREETING && (PRODUCT.starts_with(&line) || line.starts_with(PRODUCT)) {
        match next_byte()? {
            b'\n' => return line.strip_prefix(PRODUCT)?.parse().ok(),
            byte => line.push(byte.into()),
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn local_listener() -> (TcpListener, u16) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        (listener, port)
    }

    #[test]
    fn a_server_turns_strangers_away_and_still_takes_its_client() {
        let (listener, port) = local_listener();
        let strangers = [vec![0; 500], format!("{PRODUCT}999\n").into_bytes()].map(|opening| {
            let mut stranger = TcpStream::connect(("127.0.0.1", port)).unwrap();
            stranger.write_all(&opening).unwrap();
            stranger
        });
        let client = thread::spawn(move || connect("127.0.0.1", port, false).unwrap());
        let mut refusals = Vec::new();
        let (_, from) = accept(&listener, |error| refusals.push(format!("{error:#}"))).unwrap();
        assert_eq!(from, client.join().unwrap().local_addr().unwrap());
        assert!(refusals[0].contains("not rucx's"), "{refusals:?}");
        assert!(refusals[1].contains("protocol 999"), "{refusals:?}");
        let told = io::read_to_string(&strangers[1]).unwrap();
        assert!(told.contains("refusing this client"), "{told}");
    }

    #[test]
    fn a_client_says_when_something_else_answers() {
        let (listener, port) = local_listener();
        let other = thread::spawn(move || listener.accept().unwrap().0.write_all(b"220 hello\r\n"));
        let error = format!("{:#}", connect("127.0.0.1", port, false).unwrap_err());
        assert!(error.contains("not rucx's"), "{error}");
        other.join().unwrap().unwrap();
    }
}
