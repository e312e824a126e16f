//! Records how the program is built, for `ucx_info -b`.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    for name in ["TARGET", "PROFILE", "OPT_LEVEL"] {
        println!("cargo::rustc-env=RUCX_{name}={}", env::var(name).unwrap_or_default());
    }
    let compiler = env::var_os("RUSTC")
        .and_then(|rustc| Command::new(rustc).arg("--version").output().ok())
        .and_then(|output| String::from_utf8(output.stdout).ok());
    println!("cargo::rustc-env=RUCX_COMPILER={}", compiler.as_deref().unwrap_or("unknown").trim());
}
