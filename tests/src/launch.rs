//! Starts the running test binary again, to run one of its tests in a child process.
//!
//! The tests of `ucs` and `uct` include this file by its path, so that they need not depend on
//! `ucp`. It may therefore use only `std` and `libc`.
#![allow(dead_code, reason = "each suite uses a part")]

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Output, Stdio};

/// The name of the test whose own thread calls this.
pub fn current_test() -> String {
    std::thread::current().name().expect("a test's thread has the test's name").into()
}

/// A command that runs only `test`, even if it is ignored. The words of `wrapper` come before the
/// binary.
pub fn command(wrapper: &[&str], test: &str) -> Command {
    let binary = std::env::current_exe().unwrap();
    let mut words = wrapper.iter().map(OsString::from).chain([binary.into()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command.args(["--exact", test, "--nocapture", "--test-threads=1", "--include-ignored"]);
    command
}

/// Has the kernel end the child when the thread that starts it ends, and after `seconds` if given.
pub fn limit_lifetime(command: &mut Command, seconds: Option<u32>) {
    // SAFETY: the hook makes only system calls, which are safe between fork and exec.
    unsafe {
        command.pre_exec(move || {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            if let Some(seconds) = seconds {
                libc::alarm(seconds);
            }
            Ok(())
        })
    };
}

/// Starts a child that has `socket` as its standard input, and no standard output. Its lifetime is
/// [limited](limit_lifetime).
pub fn spawn(mut command: Command, socket: impl Into<OwnedFd>, seconds: Option<u32>) -> Child {
    limit_lifetime(&mut command, seconds);
    command.stdin(socket.into()).stdout(Stdio::null()).spawn().unwrap()
}

/// In a child that [`spawn`] has started, the socket to its parent.
pub fn parent_socket<S: From<OwnedFd>>() -> S {
    std::io::stdin().as_fd().try_clone_to_owned().unwrap().into()
}

/// Whether a child has found its test, and the test has passed.
pub fn has_passed(output: &Output) -> bool {
    String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed")
}
