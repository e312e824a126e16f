//! Warnings, errors and the end of the process.
//!
//! Any thread may end the process, since the one in the loop cannot be interrupted. The first to
//! try wins, so a failure is reported once. The server of a `--pair` is killed with its client.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::{self, Child, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::progress;
use crate::side::{Loss, Side};

/// What a shell reports for a process that `SIGPIPE` ended.
const CLOSED_PIPE: i32 = 141;

static QUIET: AtomicBool = AtomicBool::new(false);
static CLIENT_REPORTS: AtomicBool = AtomicBool::new(false);
static SERVER: Mutex<Option<Child>> = Mutex::new(None);

/// Standard output was a pipe, and its reader has closed it.
#[derive(Debug, thiserror::Error)]
#[error("its output was closed")]
pub struct OutputClosed;

/// Stops all output to standard error.
pub fn be_quiet() {
    QUIET.store(true, Relaxed);
}

/// Makes the server of a `--pair` report no failure but its client's death. The two share a
/// terminal, and the client reports the others.
pub fn let_client_report() {
    CLIENT_REPORTS.store(true, Relaxed);
}

pub fn warn(message: impl Display) {
    print("warning", message);
}

fn print(level: &str, message: impl Display) {
    if !QUIET.load(Relaxed) {
        // If standard error is closed, the message is lost.
        let _ = io::stderr().write_all(format!("ucx_perftest: {level}: {message}\n").as_bytes());
    }
}

fn server() -> MutexGuard<'static, Option<Child>> {
    SERVER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes sure that `child` does not outlive a failure of this process.
pub fn register_server(child: Child) {
    *server() = Some(child);
}

/// Waits for the registered server, if there is one.
pub fn wait_for_server() -> io::Result<Option<ExitStatus>> {
    let child = server().take();
    child.map(|mut child| child.wait()).transpose()
}

/// Reports `error` and exits with a failure.
pub fn fail(error: &anyhow::Error) -> ! {
    if error.is::<OutputClosed>() {
        terminate(CLOSED_PIPE, None);
    }
    let is_ours =
        !CLIENT_REPORTS.load(Relaxed) || matches!(error.downcast_ref(), Some(Loss::Gone { .. }));
    terminate(1, is_ours.then_some(error))
}

/// Like [`fail`], but tells the peer first.
pub fn abort(side: &Side, error: &anyhow::Error) -> ! {
    // The library may see the peer's end first, but only the side channel can tell the cause.
    if error.is::<ucs::Error>()
        && let Some(loss) = side.await_loss()
    {
        fail(&loss.into());
    }
    side.send_failure(error);
    fail(error)
}

/// Exits with a failure that has been reported already.
pub fn fail_silently() -> ! {
    terminate(1, None)
}

fn terminate(code: i32, error: Option<&anyhow::Error>) -> ! {
    // The lock is never released, which blocks any other thread that fails.
    let mut server = server();
    if let Some(child) = server.as_mut() {
        // Either call fails only if the child is gone already.
        let _ = child.kill();
        let _ = child.wait();
    }
    progress::clear();
    if let Some(error) = error {
        print("error", format_args!("{error:#}"));
    }
    process::exit(code)
}
