//! Warnings, errors and the end of the process.
//!
//! Any thread may end the process, since the one in the loop cannot be interrupted. The first to
//! try wins, so a failure is told once, and it takes the server of a `--pair` along.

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
static DEFERRING: AtomicBool = AtomicBool::new(false);
static SERVER: Mutex<Option<Child>> = Mutex::new(None);

/// Standard output was a pipe, and its reader has seen enough.
#[derive(Debug, thiserror::Error)]
#[error("its output was closed")]
pub struct ReaderLeft;

/// Stops all output to standard error.
pub fn be_quiet() {
    QUIET.store(true, Relaxed);
}

/// For the server of a `--pair`, which shares a terminal with its client: leaves it to the client
/// to tell of any failure but the client's own death.
pub fn defer_to_client() {
    DEFERRING.store(true, Relaxed);
}

pub fn warn(message: impl Display) {
    say("warning", message);
}

fn say(level: &str, message: impl Display) {
    if !QUIET.load(Relaxed) {
        // With standard error closed there is nobody left to tell.
        let _ = io::stderr().write_all(format!("ucx_perftest: {level}: {message}\n").as_bytes());
    }
}

fn server() -> MutexGuard<'static, Option<Child>> {
    SERVER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Makes sure that `child` does not outlive a failure of this process.
pub fn adopt(child: Child) {
    *server() = Some(child);
}

/// Waits for the adopted process, if there is one.
pub fn wait_for_adopted() -> io::Result<Option<ExitStatus>> {
    let child = server().take();
    child.map(|mut child| child.wait()).transpose()
}

/// Tells of `error` and exits with a failure.
pub fn fail(error: &anyhow::Error) -> ! {
    if error.is::<ReaderLeft>() {
        leave(CLOSED_PIPE, None);
    }
    let is_ours =
        !DEFERRING.load(Relaxed) || matches!(error.downcast_ref(), Some(Loss::Gone { .. }));
    leave(1, is_ours.then_some(error))
}

/// Like [`fail`], but tells the peer first.
pub fn abort(side: &Side, error: &anyhow::Error) -> ! {
    // The library may see the peer's end first, but only the side channel can tell the cause.
    if error.is::<ucs::Error>()
        && let Some(loss) = side.await_loss()
    {
        fail(&loss.into());
    }
    side.confess(error);
    fail(error)
}

/// Exits with a failure that has been told already.
pub fn fail_silently() -> ! {
    leave(1, None)
}

fn leave(code: i32, error: Option<&anyhow::Error>) -> ! {
    // The lock is never released, which holds back any other thread that fails.
    let mut server = server();
    if let Some(child) = server.as_mut() {
        // Either call fails only if the child is gone already.
        let _ = child.kill();
        let _ = child.wait();
    }
    progress::clear();
    if let Some(error) = error {
        say("error", format_args!("{error:#}"));
    }
    process::exit(code)
}
