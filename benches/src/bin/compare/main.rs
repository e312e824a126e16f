//! `compare`: runs one program on rucx and on its peers, beside the bare loop, and prints how they rank.
//!
//! A machine's speed drifts, and a hypervisor moves cores about. So the contenders of a cell are timed
//! back to back, for a few milliseconds each, and take turns to go first; a ratio is taken only within
//! such a round; and each round visits every cell with new processes, which spreads a cell's rounds over
//! the whole session and over the luck of where pages lie.

mod cells;
mod child;
mod contenders;
mod page;
mod plot;
mod record;
mod runs;
mod table;
mod tools;

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Parser, value_parser};
use ucs::topology::{Topology, affinity};

use contenders::{Player, Rig};
use page::{Page, Part};
use record::{Record, Round};
use runs::Cpus;
use tools::Tools;

/// Compares rucx with UCX, Open MPI's own transports and bare loops, in paired rounds, and prints
/// Markdown tables.
#[derive(Parser)]
struct Cli {
    /// The cells that have all the words of any one argument, as in 'mpi shm' 'ucp stream 8 B'. The sets
    /// targets, sizes, habits, forced, perftest, links, progress, service, steps, cases and all are words too
    #[arg(default_value = "targets")]
    cells: Vec<String>,
    /// Name the cells, and run nothing
    #[arg(long)]
    list: bool,
    /// Five rounds of 10 ms
    #[arg(long)]
    quick: bool,
    /// Timings of each contender for each cell [default: 21]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// The length of one timing, which the set links takes 25 times and the set service 10 times. The set progress makes one trial,
    /// and one more for each 10 ms [default: 30]
    #[arg(long, value_name = "MILLISECONDS", value_parser = value_parser!(u64).range(1..=10_000))]
    spell: Option<u64>,
    /// Draw latency and bandwidth against size into this folder, as ucp-shm.svg and so on
    #[arg(long, value_name = "FOLDER")]
    plots: Option<PathBuf>,
    /// Put the speed-ups into this Markdown file, in the place of its last ones, and the charts beside it.
    /// The sets links, progress, service, steps and cases have places of their own, and a place for which no cell runs is left as it is
    #[arg(long, value_name = "FILE", conflicts_with = "plots")]
    update: Option<PathBuf>,
    /// The two CPUs, as in 0,8 [default: the nearest two cores]
    #[arg(long, value_name = "CPU,CPU", value_parser = cpus)]
    cpus: Option<Cpus>,
    /// A setting for rucx alone; may be repeated
    #[arg(long, value_name = "UCX_NAME=VALUE", value_parser = setting)]
    set: Vec<(String, String)>,
    /// Where rucx is installed [default: build this workspace, and install it into target/compare]
    #[arg(long, value_name = "PREFIX")]
    ours: Option<PathBuf>,
    /// Where UCX 1.22 is installed [default: install it from conda-forge into target/peers]
    #[arg(long, value_name = "PREFIX")]
    ucx: Option<PathBuf>,
    /// The cores are far apart when a cache line takes longer than this between them
    #[arg(long, value_name = "NANOSECONDS", default_value_t = 150)]
    far_above: u32,
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('=').filter(|(name, _)| name.starts_with("UCX_"));
    parts.map(|(name, value)| (name.into(), value.into())).ok_or("write it as UCX_RNDV_THRESH=8k")
}

fn cpus(text: &str) -> Result<Cpus, &'static str> {
    let pair =
        text.split_once(',').and_then(|(one, other)| one.parse().ok().zip(other.parse().ok()));
    pair.filter(|(one, other)| one != other).ok_or("name two different CPUs, as in 0,8")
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
    let (cells, mut output) = (cells::select(&cli.cells)?, io::stdout());
    if cli.list {
        return Ok(cells.iter().try_for_each(|cell| writeln!(output, "{}", cell.name()))?);
    }
    if let Some(folder) = &cli.plots {
        ensure!(cells.iter().any(plot::shows), "none of these cells is drawn; add the set sizes");
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    ensure!(
        cli.update.is_none() || cells.iter().any(page::shows),
        "the page has no table for the set forced; drop --update, or add another set"
    );
    let page = cli.update.map(|path| Page::open(path, &cells)).transpose()?;
    let (rounds, spell) = if cli.quick { (5, 10) } else { (21, 30) };
    let (rounds, spell) = (cli.rounds.unwrap_or(rounds), cli.spell.unwrap_or(spell));
    let allowed = affinity()?;
    let cpus = cli.cpus.or_else(|| Topology::discover().nearest_pair(&allowed));
    for cpu in cpus.into_iter().flat_map(<[usize; 2]>::from) {
        ensure!(allowed.iter().any(|own| own == cpu), "this process may not use CPU {cpu}");
    }
    let rig = Rig {
        cpus: cpus.context("the comparison needs two CPUs, and this process may use only one")?,
        tools: Tools::prepare(cli.ours, cli.ucx, &cells)?,
        spell: Duration::from_millis(spell),
        settings: cli.set,
    };

    let mut records: Vec<Record> = cells.into_iter().map(Record::new).collect();
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        let place = |Record { cell, .. }: &Record| {
            let names: Vec<_> = contenders::of(cell).iter().map(|it| it.name).collect();
            (cell.program, cell.path, cell.start_up(), names)
        };
        for group in records.chunk_by_mut(|one, other| place(one) == place(other)) {
            visit(&rig, group)?;
        }
    }

    let (details, (first, second)) = (table::details(&records, cli.far_above.into()), rig.cpus);
    let setting = |(name, value): &(String, String)| format!("rucx ran with {name}={value}.\n\n");
    let settings: String = rig.settings.iter().map(setting).collect();
    let tables: String = Part::ALL.iter().map(|part| part.text(&records, &[])).collect();
    write!(output, "{settings}{tables}### Every cell\n\n{details}")?;
    writeln!(output, "Medians of {rounds} rounds of {spell} ms, on CPUs {first} and {second}.")?;
    if let Some(page) = page {
        let charts = plot::save(&records, page.folder())?;
        page.write(|part| settings.clone() + &part.text(&records, &charts))?;
    }
    if let Some(folder) = &cli.plots {
        plot::save(&records, folder)?;
    }
    let failures = records.iter().filter(|record| record.has_failed).count();
    ensure!(failures == 0, "{failures} of {} cells could not be measured", records.len());
    Ok(())
}

/// One round of the cells that have one program, path and set of contenders.
fn visit(rig: &Rig, records: &mut [Record]) -> Result<()> {
    let mut players = Vec::new();
    for record in records.iter_mut().filter(|record| !record.has_failed) {
        if players.is_empty() {
            for contender in contenders::of(&record.cell) {
                let started = contender.start(rig, &record.cell);
                players.push(started.with_context(|| format!("cannot start {}", contender.name))?);
            }
        }
        match play(rig, record, &mut players) {
            Ok(round) => record.rounds.push(round),
            Err(error) => {
                eprintln!("compare: giving up on {}: {error:#}", record.cell.name());
                // The rounds that did work would flatter a library that sometimes fails.
                record.rounds.clear();
                record.has_failed = true;
                players.clear();
            }
        }
    }
    players.into_iter().try_for_each(Player::finish)
}

fn play(rig: &Rig, record: &mut Record, players: &mut [Player]) -> Result<Round> {
    let Record { cell, iterations, rounds, .. } = record;
    let (count, mut spells) = (players.len(), Vec::new());
    let first = rounds.len() % count;
    for turn in (first..count).chain(0..first) {
        spells.push(players[turn].play(rig, cell, &mut iterations[turn])?);
    }
    spells.rotate_right(first);
    let bare = cell.bare().map(|(name, messages)| {
        let (mut program, mut nanos) =
            (rig.tools.command(cell.path, &rig.tools.bare), spells[0].nanos);
        if let Some(links) = cell.path.links() {
            // A socket runs at about the link's rate, however slow rucx has been.
            nanos = cell.size as f64 * 8e3 / f64::from(links.megabits);
            program.arg(format!("--warm-up={}", runs::iterations(cell, runs::FLOW_WARM_UP, nanos)));
        }
        let count = runs::iterations(cell, rig.spell_of(cell), nanos);
        runs::bare(program, rig.cpus, name, cell.size, count)
            .map(|nanos| nanos * f64::from(messages))
    });
    Ok(Round { spells, bare: bare.transpose()? })
}
