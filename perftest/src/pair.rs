//! `--pair`: starts this program again as the server.
//!
//! The two talk over a socket pair, so there is no port to collide or to leave open, and the
//! kernel tells each when the other is gone.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::{env, io};

use anyhow::{Context, Result, bail};
use nix::sys::socket::{getsockopt, sockopt};

use crate::exit;

/// Starts the server on `cpus`, and returns the socket to it.
pub fn start_server(cpus: &[usize], quiet: bool) -> Result<OwnedFd> {
    let (ours, theirs) = UnixStream::pair().context("cannot make a socket pair for --pair")?;
    let program = env::current_exe().context("cannot find this program to start its server")?;
    let cpus: Vec<String> = cpus.iter().map(usize::to_string).collect();
    let server = Command::new(&program)
        .args(["--serve-pair", "-c", &cpus.join(",")])
        .args(quiet.then_some("-q"))
        .stdin(OwnedFd::from(theirs))
        // Whatever the server's library prints must stay out of the results.
        .stdout(io::stderr())
        .spawn()
        .with_context(|| format!("cannot start {} as the server", program.display()))?;
    exit::register_server(server);
    Ok(ours.into())
}

/// Waits for the server to exit.
pub fn wait_for_server() -> Result<()> {
    match exit::wait_for_server().context("cannot wait for the server")? {
        Some(status) if !status.success() => bail!("the server failed at the end ({status})"),
        _ => Ok(()),
    }
}

/// In the server: the socket to the client.
pub fn socket_to_client() -> Result<OwnedFd> {
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    getsockopt(&socket, sockopt::SockType).context("only --pair can start --serve-pair")?;
    Ok(socket)
}
