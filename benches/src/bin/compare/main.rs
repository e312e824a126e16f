//! `compare`: runs rucx's `ucx_perftest`, UCX's and the bare loop, and prints how they rank.
//!
//! A machine's speed drifts, and a hypervisor moves cores about. So the two tools run back to back,
//! taking turns to go first; a ratio is taken only within such a pair; and each round visits every
//! row, which spreads a row's rounds over the whole session.

mod child;
mod rows;
mod runs;
mod table;
mod tools;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use ucs::topology::{Topology, affinity};

use rows::{ROWS, Row};
use runs::Cpus;
use table::Sample;
use tools::{Tools, UCX_VERSION};

/// Compares rucx with UCX and with bare loops, in paired rounds, and prints a Markdown table.
#[derive(Parser)]
struct Cli {
    /// Pairs of runs for each row
    #[arg(long, default_value_t = 11, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// Run only rows whose name contains this, as in "shm tag_"; may be repeated
    #[arg(long, value_name = "SUBSTRING")]
    only: Vec<String>,
    /// Where UCX 1.22 is installed [default: install it from conda-forge into target/peers]
    #[arg(long, value_name = "PREFIX")]
    ucx: Option<PathBuf>,
    /// The ucx_perftest to compare with UCX's [default: build this workspace's]
    #[arg(long, value_name = "PATH")]
    ours: Option<PathBuf>,
    /// The cores are far apart when a cache line takes longer than this between them
    #[arg(long, value_name = "NANOSECONDS", default_value_t = 150)]
    far_above: u32,
}

fn main() -> ExitCode {
    match compare(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("compare: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn compare(cli: Cli) -> Result<()> {
    let mut records: Vec<Record> = select(&cli.only)?.into_iter().map(Record::new).collect();
    let cpus = Topology::discover().nearest_pair(&affinity()?);
    let cpus = cpus.context("the comparison needs two CPUs, and this process may use only one")?;
    let tools = Tools::prepare(cli.ours, cli.ucx)?;

    for round in 1..=cli.rounds {
        eprintln!("round {round} of {}", cli.rounds);
        for record in records.iter_mut().filter(|record| !record.failed) {
            if let Err(error) = record.add_round(&tools, cpus) {
                eprintln!("compare: giving up on {}: {error:#}", record.row.name());
                // The rounds that did work would flatter a tool that sometimes fails.
                record.samples.clear();
                record.failed = true;
            }
        }
    }

    let far_above = cli.far_above.into();
    let mut output = io::stdout();
    writeln!(output, "{}", table::HEADER)?;
    for record in &records {
        writeln!(output, "{}", table::line(record.row, &record.samples, far_above))?;
    }
    writeln!(
        output,
        "\nMedians of {} rounds on CPUs {} and {}. Times are for one message; a speed-up is the \
         time of UCX {UCX_VERSION} over that of rucx.\n{}",
        cli.rounds,
        cpus.0,
        cpus.1,
        table::distances(records.iter().flat_map(|record| &record.samples), far_above)
    )?;
    let failures = records.iter().filter(|record| record.failed).count();
    ensure!(failures == 0, "{failures} of {} rows could not be measured", records.len());
    Ok(())
}

fn select(only: &[String]) -> Result<Vec<&'static Row>> {
    for part in only {
        ensure!(
            ROWS.iter().any(|row| row.name().contains(part)),
            "no row's name contains {part:?}; the rows are {}",
            ROWS.iter().map(Row::name).collect::<Vec<_>>().join(", ")
        );
    }
    let wanted = |row: &&Row| only.is_empty() || only.iter().any(|part| row.name().contains(part));
    Ok(ROWS.iter().filter(wanted).collect())
}

/// One row's rounds so far.
struct Record {
    row: &'static Row,
    /// The iterations of a run of ours, UCX's and the bare loop, once they are calibrated.
    iterations: [Option<u64>; 3],
    samples: Vec<Sample>,
    failed: bool,
}

impl Record {
    fn new(row: &'static Row) -> Self {
        Self { row, iterations: [None; 3], samples: Vec::new(), failed: false }
    }

    fn add_round(&mut self, tools: &Tools, cpus: Cpus) -> Result<()> {
        let row = self.row;
        let ours = |count| runs::perftest(&tools.ours, cpus, row, count);
        let ucx = |count| runs::perftest(&tools.ucx, cpus, row, count);
        let distance = || runs::distance(&tools.bare, cpus);
        let (our_count, ucx_count) = (self.calibrated(0, ours)?, self.calibrated(1, ucx)?);

        let mut sample = Sample { ours: 0.0, ucx: 0.0, bare: None, distances: [distance()?; 3] };
        for turn in 1..=2 {
            if (self.samples.len() + turn).is_multiple_of(2) {
                sample.ucx = ucx(ucx_count)?;
            } else {
                sample.ours = ours(our_count)?;
            }
            sample.distances[turn] = distance()?;
        }
        if let Some(name) = row.bare {
            let bare = |count| runs::bare(&tools.bare, cpus, name, row.size, count);
            sample.bare = Some(bare(self.calibrated(2, bare)?)?);
        }
        self.samples.push(sample);
        Ok(())
    }

    fn calibrated(&mut self, tool: usize, run: impl Fn(u64) -> Result<f64>) -> Result<u64> {
        if let Some(count) = self.iterations[tool] {
            return Ok(count);
        }
        let count = runs::calibrate(|count| Ok(run(count)? * self.row.messages_per_iteration()))?;
        Ok(*self.iterations[tool].insert(count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_picks_rows_by_any_of_its_substrings_and_refuses_a_stray_one() {
        let rows = select(&["tcp tag_lat 8".into(), "16 MiB".into()]).unwrap();
        let names: Vec<_> = rows.into_iter().map(Row::name).collect();
        assert_eq!(names, ["shm tag_bw 16 MiB", "tcp tag_lat 8 B"]);
        assert!(select(&["shm".into(), "udp".into()]).is_err());
    }
}
