//! Scratch directories, and child processes for tests of what is global to a process: the
//! environment, the current directory, the standard streams and the log.
#![allow(dead_code, reason = "each test file uses a part")]

#[path = "../../../tests/src/launch.rs"]
mod launch;

use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs};

const CHILD_MARK: &str = "RUCX_TEST_CHILD";

/// A directory that is removed when dropped.
pub struct Scratch(pub PathBuf);

impl Scratch {
    pub fn new() -> Self {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let name = format!("scratch-{}-{}", process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        fs::create_dir_all(&dir).unwrap();
        Self(dir)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// What a child printed, and the directory that it ran in.
pub struct Finished {
    pub stdout: String,
    pub stderr: String,
    pub dir: Scratch,
}

/// Runs the calling test again in a child with an empty environment and a directory of its own, as
/// `prepare` changes them. The child runs `body` and gets `None`; the parent gets what it printed.
pub fn in_child(
    prepare: impl FnOnce(&mut Command, &Scratch),
    body: impl FnOnce(),
) -> Option<Finished> {
    if env::var_os(CHILD_MARK).is_some() {
        body();
        return None;
    }
    let dir = Scratch::new();
    let mut command = launch::command(&[], &launch::current_test());
    command.env_clear().env(CHILD_MARK, "1").current_dir(&dir.0);
    prepare(&mut command, &dir);
    let output = command.output().unwrap();
    let has_passed = launch::has_passed(&output);
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|out| String::from_utf8(out).unwrap());
    assert!(has_passed, "the child failed, {}:\n{stdout}{stderr}", output.status);
    Some(Finished { stdout, stderr, dir })
}
