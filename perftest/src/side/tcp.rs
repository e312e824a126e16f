//! How a client finds its server over TCP, and how each checks the other's greeting.

use std::io::{ErrorKind, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use ucs::side_channel::{self, Retry};

use super::PROTOCOL;

/// How long a server waits for a greeting.
const SERVER_TIMEOUT: Duration = Duration::from_secs(5);
/// A client waits for twice that, in case a silent connection is ahead of it in the server's queue.
const CLIENT_TIMEOUT: Duration = SERVER_TIMEOUT.saturating_mul(2);
const RETRY: Retry = Retry {
    timeout: CLIENT_TIMEOUT,
    pause: Duration::from_millis(20),
    period: Duration::from_secs(2),
    is_transient: |error| error.kind() == ErrorKind::ConnectionRefused,
};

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
    let admit = |mut stream: TcpStream, address| {
        let Err(error) = greet(&mut stream, SERVER_TIMEOUT) else { return Some((stream, address)) };
        // The other program may have closed the connection already.
        let _ = stream.write_all(format!("refusing this client: {error:#}\n").as_bytes());
        refused(error.context(format!("refused {address}")));
        None
    };
    side_channel::accept(listener, admit).context("cannot accept a connection")
}

pub fn connect(host: &str, port: u16, ipv6: bool) -> Result<TcpStream> {
    let found = (host, port).to_socket_addrs();
    let mut addresses: Vec<_> =
        found.with_context(|| format!("cannot find the server {host:?}"))?.collect();
    addresses.retain(|address| !ipv6 || address.is_ipv6());
    ensure!(!addresses.is_empty(), "{host} has no IPv6 address; drop -6");
    addresses.sort_by_key(SocketAddr::is_ipv6);

    let mut stream = side_channel::connect(&addresses, &RETRY).with_context(|| {
        format!("cannot reach {host} port {port} (start ucx_perftest -p {port} there)")
    })?;
    greet(&mut stream, CLIENT_TIMEOUT).with_context(|| format!("cannot use {host} port {port}"))?;
    Ok(stream)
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

    let ours = PROTOCOL.version;
    match PROTOCOL.greet(stream, timeout) {
        Ok(Some(theirs)) if theirs == ours => Ok(()),
        Ok(Some(theirs)) => bail!(
            "it speaks protocol {theirs} and this program {ours}; use one version on both sides"
        ),
        Ok(None) | Err(_) => bail!(OTHER_PROGRAM),
    }
}

#[cfg(test)]
mod tests {
    use std::{io, thread};

    use super::*;

    fn local_listener() -> (TcpListener, u16) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        (listener, port)
    }

    #[test]
    fn a_server_turns_strangers_away_and_still_takes_its_client() {
        let (listener, port) = local_listener();
        let strangers =
            [vec![0; 500], format!("{}999\n", PROTOCOL.product).into_bytes()].map(|opening| {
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
