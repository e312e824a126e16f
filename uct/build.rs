//! Compiles the program that tries RDMA devices, which the library carries inside itself.

use std::env::var;
use std::process::Command;

const SOURCE: &str = "src/transport/ib/verbs/probe/program.rs";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    println!("cargo::rerun-if-changed=src/transport/ib/verbs/sys");
    let given = |name| var(name).expect("cargo sets it");
    let mut rustc = Command::new(given("RUSTC"));
    rustc.args([SOURCE, "--edition=2024", "--target", &given("TARGET")]);
    rustc.args(["-Copt-level=s", "-Clto", "-Cpanic=abort", "-Cstrip=symbols"]);
    rustc.args(["-o", &(given("OUT_DIR") + "/probe")]);
    // Of the build's flags it takes only those that say how to link for the target.
    rustc.args(var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    let flags = given("CARGO_ENCODED_RUSTFLAGS").replace("-C\x1f", "-C");
    let links = |flag: &&str| flag.starts_with("-Clink-arg") || flag.starts_with("-Clinker");
    rustc.args(flags.split('\x1f').filter(links));
    assert!(rustc.status().is_ok_and(|status| status.success()), "cannot compile {SOURCE}");
}
