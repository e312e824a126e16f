//! Finds the three programs that are compared, building or installing them as needed.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::child;

pub const UCX_VERSION: &str = "1.22";
const INSTALLERS: [&str; 3] = ["micromamba", "mamba", "conda"];
/// For a build or an installation.
const SETUP_LIMIT: Duration = Duration::from_secs(1800);
const QUERY_LIMIT: Duration = Duration::from_secs(30);

/// The paths of the programs.
pub struct Tools {
    pub ours: PathBuf,
    pub ucx: PathBuf,
    pub bare: PathBuf,
}

impl Tools {
    pub fn prepare(ours: Option<PathBuf>, ucx_prefix: Option<PathBuf>) -> Result<Self> {
        let bare = build("rucx-benches", "bare")?;
        let prefix = match ucx_prefix {
            Some(prefix) => prefix,
            None => install_ucx(bare.ancestors().nth(2).context("cannot find the target folder")?)?,
        };
        check_version(&prefix)?;
        let ours = ours.map_or_else(|| build("rucx-perftest", "ucx_perftest"), Ok)?;
        Ok(Self { ours, ucx: prefix.join("bin/ucx_perftest"), bare })
    }
}

/// Builds a program of this workspace for release, and returns its path.
fn build(package: &str, program: &str) -> Result<PathBuf> {
    eprintln!("building {program}");
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--release", "--message-format=json-render-diagnostics"]);
    cargo.args(["--manifest-path", concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")]);
    cargo.args(["-p", package, "--bin", program]);
    child::output(&mut cargo, SETUP_LIMIT)?
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .find_map(|message| Some(message["executable"].as_str()?.into()))
        .with_context(|| format!("cargo did not say where it put {program}"))
}

/// The prefix of UCX under Cargo's `target` folder, installed from conda-forge the first time.
fn install_ucx(target: &Path) -> Result<PathBuf> {
    let prefix = target.join(format!("peers/ucx-{UCX_VERSION}"));
    if check_version(&prefix).is_ok() {
        return Ok(prefix);
    }
    let folders = env::var_os("PATH").unwrap_or_default();
    let on_path = |name| env::split_paths(&folders).any(|folder| folder.join(name).is_file());
    let installer = INSTALLERS.into_iter().find(|name| on_path(*name)).with_context(|| {
        format!(
            "cannot install UCX {UCX_VERSION}: none of {} is on PATH; install one, or name an \
             installed UCX with --ucx PREFIX",
            INSTALLERS.join(", ")
        )
    })?;
    eprintln!("installing UCX {UCX_VERSION} from conda-forge into {}", prefix.display());
    let mut command = Command::new(installer);
    command.args([
        "create",
        "--yes",
        "--override-channels",
        "--channel",
        "conda-forge",
        "--prefix",
    ]);
    child::output(command.arg(&prefix).arg(format!("ucx={UCX_VERSION}")), SETUP_LIMIT)?;
    Ok(prefix)
}

fn check_version(prefix: &Path) -> Result<()> {
    let shown = prefix.display();
    let text = child::output(Command::new(prefix.join("bin/ucx_info")).arg("-v"), QUERY_LIMIT)
        .with_context(|| format!("no UCX in {shown}; --ucx takes the folder that holds bin/"))?;
    let version = text.lines().find_map(|line| line.strip_prefix("# Library version: "));
    let version = version.unwrap_or("of an unknown version");
    ensure!(
        version.starts_with(&format!("{UCX_VERSION}.")),
        "UCX in {shown} is {version}, and the targets are set against {UCX_VERSION}; drop --ucx to \
         install that"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_without_ucx_is_refused_with_advice() {
        let error = check_version(tempfile::tempdir().unwrap().path()).unwrap_err();
        assert!(error.to_string().contains("--ucx takes"), "{error}");
    }
}
