//! Runs other programs. Each has a deadline, and none outlives this process: UCX's `ucx_perftest`
//! would spin for ever once its peer was gone.

use std::fs::File;
use std::io::{self, Seek};
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

/// Long enough that waking does not show in what a child measures.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const QUOTED_LINES: usize = 12;

/// A running program, which is killed when this is dropped.
pub struct Child {
    process: process::Child,
    name: String,
    /// Files, since a pipe that nobody reads would fill and stall the child.
    output: File,
    errors: File,
    /// For each wait.
    limit: Duration,
}

impl Child {
    pub fn start(command: &mut Command, limit: Duration) -> Result<Self> {
        Self::start_with(command, None, limit)
    }

    /// The same, with the caller's standard input and output if there are some.
    pub fn start_with(
        command: &mut Command,
        ends: Option<[Stdio; 2]>,
        limit: Duration,
    ) -> Result<Self> {
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let name = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let file = || memfd_create("output", MFdFlags::MFD_CLOEXEC).map(File::from);
        let (output, errors) = (file()?, file()?);
        let [stdin, stdout] = ends.unwrap_or([Stdio::null(), output.try_clone()?.into()]);
        command.stdin(stdin).stdout(stdout).stderr(errors.try_clone()?);
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
        let process = command.spawn().with_context(|| format!("cannot start `{name}`"))?;
        Ok(Self { process, name, output, errors, limit })
    }

    /// Waits until the program has succeeded or `enough` says so. A failure or a timeout is an error.
    pub fn wait_until(&mut self, mut enough: impl FnMut() -> bool) -> Result<()> {
        let started = Instant::now();
        let fault = loop {
            match self.process.try_wait()? {
                Some(status) if status.success() => return Ok(()),
                Some(status) => break format!("failed ({status})"),
                None if enough() => return Ok(()),
                None if started.elapsed() > self.limit => {
                    break format!("did not finish in {:?}", self.limit);
                }
                None => thread::sleep(POLL_INTERVAL),
            }
        };
        Err(self.blame(&fault))
    }

    /// An error that quotes what the program has said.
    pub fn blame(&mut self, fault: &str) -> Error {
        // UCX writes its errors to standard output.
        let mut texts = [&mut self.errors, &mut self.output].into_iter().flat_map(contents);
        let said = texts.find(|text| !text.trim().is_empty()).unwrap_or_default();
        let lines: Vec<_> = said.lines().collect();
        let last = lines[lines.len().saturating_sub(QUOTED_LINES)..].join("\n");
        anyhow!("`{}` {fault}; it last said:\n{last}", self.name)
    }

    /// Waits for the program to succeed, and returns its standard output.
    pub fn finish(mut self) -> Result<String> {
        self.wait_until(|| false)?;
        Ok(contents(&mut self.output)?)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // Either call fails only if the child is gone already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn contents(file: &mut File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    io::copy(file, &mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// Runs `command` to its end, and returns its standard output.
pub fn output(command: &mut Command, limit: Duration) -> Result<String> {
    Child::start(command, limit)?.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_quotes_what_the_program_said() {
        let script = ["-c", "echo noise; echo broken >&2; exit 3"];
        let error = output(Command::new("sh").args(script), Duration::from_secs(60)).unwrap_err();
        assert!(error.to_string().ends_with("3); it last said:\nbroken"), "{error}");
    }

    #[test]
    fn a_program_that_overruns_is_reported_and_ended() {
        let child = Child::start(Command::new("sleep").arg("600"), Duration::ZERO).unwrap();
        let entry = format!("/proc/{}", child.process.id());
        assert!(child.finish().unwrap_err().to_string().contains("did not finish"));
        assert!(!std::path::Path::new(&entry).exists());
    }
}
