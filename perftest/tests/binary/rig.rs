//! Starts the program, waits for it within a limit, and ends whatever a failed test leaves running.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::NamedTempFile;

/// Only a test that has failed waits this long.
const TIMEOUT: Duration = Duration::from_secs(60);

pub type Settings<'a> = &'a [(&'a str, &'a str)];
pub const SHM: Settings<'_> = &[("UCX_TLS", "self,shm")];
pub const TCP: Settings<'_> = &[("UCX_TLS", "tcp")];

/// The program with these arguments, and none of the caller's settings.
pub fn perftest(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ucx_perftest"));
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"UCX_") {
            command.env_remove(name);
        }
    }
    command.args(words.split_whitespace()).env("UCX_NET_DEVICES", "lo");
    command
}

/// Both sides of a test spin, so two tests at once would mostly wait for the scheduler.
pub fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A flag that puts both sides on one CPU, where they yield to each other. That keeps a test quick
/// on a busy machine.
pub fn one_cpu() -> String {
    format!("-c {}", ucs::topology::affinity().unwrap().iter().next().unwrap())
}

/// A running program. Dropping it kills it.
pub struct Running {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    pub fn start(words: &str, settings: Settings<'_>) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let child = perftest(words)
            .envs(settings.iter().copied())
            .stdin(Stdio::null())
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap())
            .spawn()
            .unwrap();
        Self { child, stdout, stderr }
    }

    /// A server, and the port that it has picked.
    pub fn server(settings: Settings<'_>) -> (Self, u16) {
        let mut server = Self::start(&format!("--bind 127.0.0.1 -p 0 {}", one_cpu()), settings);
        let output = server.await_output("Waiting for connection");
        let port = output.lines().find_map(|line| line.strip_prefix("Listening on port "));
        (server, port.unwrap().parse().unwrap())
    }

    pub fn client(port: u16, words: &str, settings: Settings<'_>) -> Self {
        Self::start(&format!("127.0.0.1 -p {port} {} {words}", one_cpu()), settings)
    }

    fn output(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap()
    }

    fn errors(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    fn until<T>(&mut self, mut look: impl FnMut(&mut Self) -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(found) = look(self) {
                return found;
            }
            assert!(start.elapsed() < TIMEOUT, "it hangs:\n{}{}", self.output(), self.errors());
            sleep(Duration::from_millis(2));
        }
    }

    pub fn await_output(&mut self, text: &str) -> String {
        self.until(|it| {
            assert_eq!(it.child.try_wait().unwrap(), None, "{}", it.errors());
            Some(it.output()).filter(|output| output.contains(text))
        })
    }

    fn expect_code(&mut self, code: i32) {
        let status = self.until(|it| it.child.try_wait().unwrap());
        assert_eq!(status.code(), Some(code), "{}", self.errors());
    }

    /// Waits for it to succeed, and returns its output.
    pub fn succeed(mut self) -> String {
        self.expect_code(0);
        self.output()
    }

    /// Waits for it to fail, with an error that has `reason` in it.
    #[track_caller]
    pub fn fail_with(mut self, reason: &str) {
        self.expect_code(1);
        let errors = self.errors();
        let says_so = |line: &str| line.contains("error: ") && line.contains(reason);
        assert!(errors.lines().any(says_so), "{reason:?} is not in: {errors}");
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Either call fails only if the program has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A batch file whose lines are named after their flags.
pub fn batch_file(lines: &[impl AsRef<str>]) -> NamedTempFile {
    let line = |flags: &str| {
        let name: String = flags.chars().filter(|&it| it != ' ' && it != '-').take(40).collect();
        format!("_{name} {flags}\n")
    };
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, lines.iter().map(|flags| line(flags.as_ref())).collect::<String>()).unwrap();
    file
}

/// Runs every combination of a line from each list, with `words` on the command line. Each must
/// succeed and take some time.
pub fn run_all(words: &str, settings: Settings<'_>, lists: &[&[&str]]) -> Vec<Value> {
    let files: Vec<_> = lists.iter().map(|lines| batch_file(lines)).collect();
    let mut words = format!("--json -n 40 -w 3 {words}");
    for file in &files {
        words += &format!(" -b {}", file.path().display());
    }
    let _turn = take_turn();
    let results: Vec<Value> =
        serde_json::from_str(&Running::start(&words, settings).succeed()).unwrap();
    assert_eq!(results.len(), lists.iter().map(|lines| lines.len()).product::<usize>());
    for result in &results {
        assert!(result["time_ns"]["mean"].as_f64().unwrap() > 0.0, "{result}");
    }
    results
}

/// As [`run_all`], between two processes that check every byte.
pub fn verify_all(settings: Settings<'_>, lists: &[&[&str]]) -> Vec<Value> {
    let results = run_all(&format!("--pair --verify {}", one_cpu()), settings, lists);
    assert!(results.iter().all(|result| result["verified"] == true));
    results
}

/// The test must be refused with this reason.
#[track_caller]
pub fn refuse(words: &str, settings: Settings<'_>, reason: &str) {
    Running::start(&format!("--pair -n 1 {} {words}", one_cpu()), settings).fail_with(reason);
}
