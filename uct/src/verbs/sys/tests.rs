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
fn compile(program: &str) -> Result<(), String> {
    let mut cc = Command::new("cc");
    cc.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut cc = cc.spawn().map_err(|cause| format!("cannot run cc: {cause}"))?;
    let mut input = cc.stdin.take().unwrap();
    write!(input, "#include <stddef.h>\n#include <infiniband/verbs.h>\n{program}").unwrap();
    drop(input);
    let output = cc.wait_with_output().unwrap();
    output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
}

#[test]
fn sizes_offsets_and_values_are_those_of_the_installed_header() {
    if let Err(why) = compile("") {
        assert!(std::env::var_os("CI").is_none(), "{why}");
        return eprintln!("this test does not apply: it needs cc and libibverbs-dev");
    }
    let mut program = String::new();
    let mut claim = |claim| writeln!(program, "_Static_assert({claim}, \"{claim}\");").unwrap();
    for Layout { name, extent, size, fields } in LAYOUTS {
        if *extent == "whole" {
            claim(format!("sizeof(struct {name}) == {size}"));
        }
        for (field, offset, size) in fields.iter().filter(|field| !field.0.starts_with('_')) {
            claim(format!("offsetof(struct {name}, {field}) == {offset}"));
            claim(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
        }
    }
    CONSTANTS.iter().for_each(|(name, value)| claim(format!("{name} == {value}")));
    for (rdma, atomic) in [("remote_addr", "remote_addr"), ("rkey", "compare_add")] {
        let offset = |path| format!("offsetof(struct ibv_send_wr, wr.{path})");
        claim(format!(
            "{} == {}",
            offset(format!("rdma.{rdma}")),
            offset(format!("atomic.{atomic}"))
        ));
    }
    claim(format!("sizeof(struct ibv_port_attr) <= {}", size_of::<super::ibv_port_attr>()));
    compile(&program).unwrap_or_else(|complaints| panic!("{complaints}"));
    assert!(compile("_Static_assert(sizeof(struct ibv_sge) == 1, \"\");").is_err());
}
