//! Finds the libraries and programs that are compared, building or installing them as needed.

use std::collections::btree_map::{BTreeMap, Entry};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::cells::{self, Cell, Program};
use crate::child;

const UCX_VERSION: &str = "1.22";
const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// For a build or an installation.
const SETUP_LIMIT: Duration = Duration::from_secs(1800);
const QUERY_LIMIT: Duration = Duration::from_secs(30);

/// The prefixes of the libraries, and the paths of the programs.
pub struct Tools {
    pub ours: PathBuf,
    pub ucx: PathBuf,
    pub bare: PathBuf,
    links: PathBuf,
    /// It is built once, with UCX's headers and against its libraries.
    pub ucp_program: PathBuf,
    /// The further peers and programs that the cells need, by their names in `benches/prepare`.
    needed: BTreeMap<&'static str, PathBuf>,
}

impl Tools {
    pub fn prepare(ours: Option<PathBuf>, ucx: Option<PathBuf>, cells: &[Cell]) -> Result<Self> {
        let given = |prefix: PathBuf| {
            prefix.canonicalize().with_context(|| format!("cannot find {}", prefix.display()))
        };
        let ucx = ucx.map_or_else(|| prepare("ucx", None), given)?;
        check_version(&ucx)?;
        let ours = ours.map_or_else(|| prepare("rucx", None), given)?;
        ensure!(
            ours.join("bin/rucx-run").exists(),
            "no rucx in {}; --ours takes the PREFIX of `make install`",
            ours.display()
        );
        let mut needed = BTreeMap::new();
        for &name in cells.iter().flat_map(|cell| needs(cell.program)) {
            if let Entry::Vacant(entry) = needed.entry(name) {
                entry.insert(prepare(name, None)?);
            }
        }
        let (bare, ucp_program) = (prepare("bare", None)?, prepare("ucp-program", Some(&ucx))?);
        Ok(Self { ours, ucx, bare, links: prepare("links", None)?, ucp_program, needed })
    }

    /// Runs `program` in namespaces of its own, if `path` needs some.
    pub fn command(&self, path: cells::Path, program: impl AsRef<OsStr>) -> Command {
        let Some(cells::Links { count, megabits, round_trip_millis }) = path.links() else {
            return Command::new(program);
        };
        let options = format!("--count {count} --rate {megabits} --round-trip {round_trip_millis}");
        let mut command = Command::new(&self.links);
        command.args(options.split(' ')).arg(program);
        command
    }

    /// Where a peer or a program is that only some cells need.
    pub fn get(&self, name: &str) -> Result<PathBuf> {
        self.needed.get(name).cloned().with_context(|| format!("{name} is not prepared"))
    }
}

fn needs(program: Program) -> &'static [&'static str] {
    match program {
        Program::Mpi | Program::Openmpi => &["openmpi", "mpi-program"],
        Program::Mpich => &["mpich", "mpich-program"],
        Program::Alltoall => &["openmpi", "alltoall-program"],
        Program::Fabric => &["fabric-program"],
        Program::Service => &["cache"],
        _ => &[],
    }
}

fn prepare(what: &str, argument: Option<&Path>) -> Result<PathBuf> {
    eprintln!("preparing {what}");
    let mut command = Command::new(Path::new(WORKSPACE).join("benches/prepare"));
    Ok(child::output(command.arg(what).args(argument), SETUP_LIMIT)?.trim_end_matches('\n').into())
}

fn check_version(prefix: &Path) -> Result<()> {
    let shown = prefix.display();
    let text = child::output(Command::new(prefix.join("bin/ucx_info")).arg("-v"), QUERY_LIMIT)
        .with_context(|| format!("no UCX in {shown}; --ucx takes the folder that holds bin/"))?;
    let version = text.lines().find_map(|line| line.strip_prefix("# Library version: "));
    let version = version.unwrap_or("of an unknown version");
    ensure!(
        version.starts_with(&format!("{UCX_VERSION}.")) && !version.contains("rucx"),
        "UCX in {shown} is {version}, and the comparison is with {UCX_VERSION}; drop --ucx to \
         install that"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_without_ucx_is_refused_with_advice() {
        let error = check_version(Path::new(WORKSPACE)).unwrap_err();
        assert!(error.to_string().contains("--ucx takes"), "{error}");
    }
}
