//! The binding against the installed header: the C compiler checks each size, offset and value.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};

use super::{CONSTANTS, LAYOUTS};

pub struct Layout {
    pub name: &'static str,
    pub extent: &'static str,
    pub size: usize,
    /// Each with its offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

/// The compiler's complaints about a program that includes the header.
fn compile(header: &str, program: &str) -> Result<(), String> {
    let mut cc = Command::new("cc");
    cc.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut cc = cc.spawn().map_err(|cause| format!("cannot run cc: {cause}"))?;
    let mut input = cc.stdin.take().unwrap();
    write!(input, "#include <stddef.h>\n#include <{header}>\n{program}").unwrap();
    drop(input);
    let output = cc.wait_with_output().unwrap();
    output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
}

/// Checks a binding, and some `more` claims, against its header.
pub fn compare(header: &str, layouts: &[Layout], constants: &[(&str, i64)], more: &[String]) {
    if let Err(why) = compile(header, "") {
        assert!(std::env::var_os("CI").is_none(), "{why}");
        return eprintln!("this test does not apply: it needs cc and libibverbs-dev");
    }
    let mut program = String::new();
    let mut claim = |claim| writeln!(program, "_Static_assert({claim}, \"{claim}\");").unwrap();
    for Layout { name, extent, size, fields } in layouts {
        if *extent == "whole" {
            claim(format!("sizeof(struct {name}) == {size}"));
        }
        let start = match *extent {
            "suffix" => format!("offsetof(struct {name}, context) - {size}"),
            _ => "0".into(),
        };
        for (field, offset, size) in fields.iter().filter(|field| !field.0.starts_with('_')) {
            claim(format!("offsetof(struct {name}, {field}) == {start} + {offset}"));
            claim(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
        }
    }
    constants.iter().for_each(|(name, value)| claim(format!("{name} == {value}")));
    more.iter().cloned().for_each(claim);
    compile(header, &program).unwrap_or_else(|complaints| panic!("{complaints}"));
    assert!(compile(header, "_Static_assert(sizeof(struct ibv_sge) == 1, \"\");").is_err());
}

#[test]
fn sizes_offsets_and_values_are_those_of_the_installed_header() {
    let offset = |path| format!("offsetof(struct ibv_send_wr, wr.{path})");
    let more = [
        format!("{} == {}", offset("rdma.remote_addr"), offset("atomic.remote_addr")),
        format!("{} == {}", offset("rdma.rkey"), offset("atomic.compare_add")),
        format!("sizeof(struct ibv_port_attr) <= {}", size_of::<super::ibv_port_attr>()),
    ];
    compare("infiniband/verbs.h", LAYOUTS, CONSTANTS, &more);
}
