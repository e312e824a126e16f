//! The records as Markdown tables.
//!
//! A table of speed-ups has only the rows in which a cell has run, and is empty if there are none.

use std::collections::BTreeMap;

use crate::cells::{ABSENCES, CASES, Cell, Links, Path, Program, SERVICES, STEPS, size_name};
use crate::contenders;
use crate::record::{Record, Round, median};

const DETAILS_HEADER: &str = "\
| Cell | rucx, ns | Peer, ns | Bare, ns | Speed-up (quartiles) | Near (rounds) | Far (rounds) |
|---|--:|--:|--:|--:|--:|--:|";

/// The habits in the order of their rows.
const HABITS: [&str; 4] = ["fresh", "rewritten", "unexpected", "both"];

/// A column's title, and which cells belong in it.
type Column = (&'static str, fn(&Cell) -> bool);

const MESSAGE_COLUMNS: [Column; 4] = [
    ("shm latency", |cell| (cell.path, cell.test) == (Path::Shm, "latency")),
    ("shm stream", |cell| (cell.path, cell.test) == (Path::Shm, "stream")),
    ("tcp latency", |cell| (cell.path, cell.test) == (Path::Tcp, "latency")),
    ("tcp stream", |cell| (cell.path, cell.test) == (Path::Tcp, "stream")),
];

const PATH_COLUMNS: [Column; 2] =
    [("shm", |cell| cell.path == Path::Shm), ("tcp", |cell| cell.path == Path::Tcp)];

const MPI_COLUMNS: [Column; 2] = [
    ("Open MPI 5", |cell| cell.program == Program::Openmpi),
    ("MPICH 5", |cell| cell.program == Program::Mpich),
];

const FLOW_COLUMNS: [Column; 3] = [
    ("Tagged, MB/s", |cell| cell.habit == "tagged"),
    ("Stream API, MB/s", |cell| cell.habit == "streamed"),
    ("Scatter list, MB/s", |cell| cell.habit == "iov"),
];

const ABSENCE_COLUMNS: [Column; 4] = [
    ("shm, sleeping", |cell| (cell.path, cell.habit) == (Path::Shm, "sleeping")),
    ("shm, busy", |cell| (cell.path, cell.habit) == (Path::Shm, "busy")),
    ("tcp, sleeping", |cell| (cell.path, cell.habit) == (Path::Tcp, "sleeping")),
    ("tcp, busy", |cell| (cell.path, cell.habit) == (Path::Tcp, "busy")),
];

/// One program's tagged messages in reused buffers, by size.
pub fn sizes(records: &[Record], program: Program) -> String {
    speed_ups("Size", &MESSAGE_COLUMNS, records, |cell| {
        (cell.program == program && cell.habit == "reused")
            .then(|| (cell.size, size_name(cell.size)))
    })
}

pub fn habits(records: &[Record]) -> String {
    speed_ups("Pattern", &MESSAGE_COLUMNS, records, |cell| {
        let rank = HABITS.iter().position(|&habit| habit == cell.habit)?;
        let is_mpi = cell.program == Program::Mpi;
        let prefix = if is_mpi { "MPI, " } else { "" };
        let label = format!("{prefix}{}, {}", cell.habit, size_name(cell.size));
        Some(((is_mpi, rank, cell.size), label))
    })
}

/// The C program's get, and then the tests of `ucx_perftest` by name.
pub fn operations(records: &[Record]) -> String {
    speed_ups("Test", &PATH_COLUMNS, records, |cell| match (cell.program, cell.test) {
        (Program::Ucp, "get") => Some((None, "`compare`'s get".into())),
        (Program::Perftest, test) => Some((Some(test), format!("`{test}`"))),
        _ => None,
    })
}

pub fn links(records: &[Record]) -> String {
    speed_ups("Path", &FLOW_COLUMNS, records, |cell| {
        let Links { count, megabits, round_trip_millis } = cell.path.links()?;
        let path = match round_trip_millis {
            0 => format!("{count} × {} Gbit/s", f64::from(megabits) / 1e3),
            _ => format!("{round_trip_millis} ms"),
        };
        Some(((count, cell.size), format!("{path}, {}", size_name(cell.size))))
    })
}

pub fn progress(records: &[Record]) -> String {
    speed_ups("Test", &ABSENCE_COLUMNS, records, |cell| {
        let row =
            ABSENCES.iter().position(|&(test, size, _)| (test, size) == (cell.test, cell.size))?;
        Some((row, ABSENCES[row].2.into()))
    })
}

pub fn service(records: &[Record]) -> String {
    speed_ups("Load", &PATH_COLUMNS, records, |cell| {
        cell.service().map(|row| (row, SERVICES[row].3.into()))
    })
}

/// A column in which every step has run ends with their geometric mean.
pub fn steps(records: &[Record]) -> String {
    let table = speed_ups("Step", &MPI_COLUMNS, records, |cell| {
        cell.step().map(|row| (row, STEPS[row].2.into()))
    });
    let means = MPI_COLUMNS.map(|(_, holds)| {
        let own =
            records.iter().filter(|record| holds(&record.cell) && record.cell.step().is_some());
        let logs: Vec<_> =
            own.filter_map(|record| Some(record.fastest_peer()?.1[1].ln())).collect();
        let mean = (logs.iter().sum::<f64>() / STEPS.len() as f64).exp();
        if logs.len() == STEPS.len() { format!("{mean:.2}") } else { String::new() }
    });
    match means.concat().is_empty() {
        true => table,
        false => format!("{table}| geometric mean | {} |\n", means.join(" | ")),
    }
}

pub fn cases(records: &[Record]) -> String {
    speed_ups("Case", &PATH_COLUMNS, records, |cell| {
        cell.case().map(|row| (row, CASES[row].4.into()))
    })
}

/// `row_of` gives the sort key and the label of a cell's row, if the cell belongs in this table.
fn speed_ups<Key: Ord>(
    corner: &str,
    columns: &[Column],
    records: &[Record],
    row_of: impl Fn(&Cell) -> Option<(Key, String)>,
) -> String {
    let mut rows = BTreeMap::new();
    for record in records {
        let column = columns.iter().position(|(_, holds)| holds(&record.cell));
        if let Some((row, column)) = row_of(&record.cell).zip(column) {
            rows.entry(row).or_insert_with(|| vec![String::new(); columns.len()])[column] =
                entry(record);
        }
    }
    if rows.is_empty() {
        return String::new();
    }
    let titles: Vec<_> = columns.iter().map(|&(title, _)| title).collect();
    let rule = "--:|".repeat(columns.len());
    let mut text = format!("| {corner} | {} |\n|---|{rule}\n", titles.join(" | "));
    for ((_, label), entries) in rows {
        text += &format!("| {label} | {} |\n", entries.join(" | "));
    }
    text
}

/// The speed-up with its quartiles, and below that the figures of rucx and of the fastest peer.
fn entry(record: &Record) -> String {
    let Some((peer, [low, middle, high])) = record.fastest_peer() else {
        return "failed".into();
    };
    // Judged as printed, so that 1.00 is never bold.
    let middle = format!("{middle:.2}");
    let bold = if middle.starts_with("0.") { "**" } else { "" };
    let dagger =
        if matches!(contenders::of(&record.cell)[peer].name, "ob1" | "unix") { "†" } else { "" };
    format!("{bold}{middle}{bold} ({low:.2}–{high:.2})<br>{}{dagger}", figures(record, peer))
}

/// In nanoseconds, unless the table names another unit. On a link, a plain socket's comes last.
fn figures(record: &Record, peer: usize) -> String {
    let times = [0, peer].map(|contender| record.time(contender));
    match record.cell.program {
        Program::Links => {
            let rate = |nanos| format!("{:.0}", record.cell.size as f64 * 1e3 / nanos);
            let times = times.into_iter().chain([record.bare_time()]).flatten();
            times.map(rate).collect::<Vec<_>>().join("/")
        }
        Program::Progress => {
            let figure = |contender| match record.overlap(contender) {
                Some(percent) => format!("{percent:.0}"),
                None => time(record.time(contender).map(|nanos| nanos / 1e3)),
            };
            [0, peer].map(figure).join("/")
        }
        _ => times.map(time).join("/"),
    }
}

fn time(nanos: Option<f64>) -> String {
    nanos.map_or(String::new(), |nanos| format!("{nanos:.*}", usize::from(nanos < 100.0)))
}

/// A line for every cell, with its bare loop and its speed-ups on near and on far cores.
pub fn details(records: &[Record], far_above: f64) -> String {
    let lines: String = records.iter().map(|record| line(record, far_above) + "\n").collect();
    let spells = records.iter().flat_map(|record| &record.rounds).flat_map(|round| &round.spells);
    let distances = spells.flat_map(|spell| spell.distances);
    let [near, far] = [("near", false), ("far", true)].map(|(name, far)| {
        let nanos = median(distances.clone().filter(|&nanos| (nanos > far_above) == far));
        nanos.map_or(format!("never {name}"), |nanos| format!("{nanos:.0} ns when {name}"))
    });
    format!(
        "{DETAILS_HEADER}\n{lines}\nTimes are for one message; a speed-up is the time of the fastest \
         peer over that of rucx.\nA cache line between the cores: {near}, {far}.\n"
    )
}

/// A round in which the cores moved counts as neither near nor far.
fn line(record: &Record, far_above: f64) -> String {
    let name = record.cell.name();
    let Some((peer, [low, middle, high])) = record.fastest_peer() else {
        return format!("| {name} | | | | failed | | |");
    };
    let placed = |far: bool| {
        let has_stayed = |round: &&Round| {
            let distances = [0, peer].map(|contender| round.spells[contender].distances);
            distances.as_flattened().iter().all(|&nanos| (nanos > far_above) == far)
        };
        let ratios = record.rounds.iter().filter(has_stayed).map(|round| round.speed_up(peer));
        let count = ratios.clone().count();
        median(ratios).map_or(String::new(), |ratio| format!("{ratio:.2} ({count})"))
    };
    let cells = [
        name,
        time(record.time(0)),
        format!("{} {}", contenders::of(&record.cell)[peer].name, time(record.time(peer))),
        time(record.bare_time()),
        format!("{middle:.2} ({low:.2} to {high:.2})"),
        placed(false),
        placed(true),
    ];
    format!("| {} |", cells.join(" | "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cells;
    use crate::contenders::Spell;

    fn record(name: &str, rounds: &[(&[f64], [f64; 2])]) -> Record {
        let mut record = Record::new(cells::select(&[name.into()]).unwrap().remove(0));
        for &(times, distances) in rounds {
            let spells =
                times.iter().map(|&nanos| Spell { nanos, distances, overlap: None }).collect();
            record.rounds.push(Round { spells, bare: None });
        }
        record
    }

    #[test]
    fn ratios_are_taken_within_rounds_and_split_by_distance() {
        let rounds: [(&[f64], _); 3] = [
            (&[10.0, 30.0], [70.0; 2]),
            (&[200.0, 200.0], [250.0; 2]),
            (&[20.0, 100.0], [70.0, 250.0]),
        ];
        assert_eq!(
            line(&record("ucp shm stream 8 B", &rounds), 150.0),
            "| ucp shm stream 8 B | 20.0 | UCX 100 |  | 3.00 (2.00 to 4.00) | 3.00 (1) | 1.00 (1) |"
        );
    }

    #[test]
    fn the_peer_is_the_faster_one_over_all_rounds() {
        let rounds = [&[10.0, 5.0, 12.0][..], &[10.0, 30.0, 12.0], &[10.0, 30.0, 12.0]];
        let record = record("mpi shm stream 8 B", &rounds.map(|times| (times, [70.0; 2])));
        let text = line(&record, 150.0);
        assert!(text.contains("| ob1 12.0 |  | 1.20 (1.20 to"), "{text}");
        assert_eq!(entry(&record), "1.20 (1.20–1.20)<br>10.0/12.0†");
    }

    #[test]
    fn an_entry_is_bold_only_if_its_speed_up_reads_as_under_one() {
        let against = |peers: [f64; 3]| {
            let rounds = peers.map(|peer| [1000.0, peer]);
            let rounds = rounds.each_ref().map(|times| (&times[..], [70.0; 2]));
            entry(&record("ucp shm stream 8 B", &rounds))
        };
        assert_eq!(against([700.0, 900.0, 1300.0]), "**0.90** (0.80–1.10)<br>1000/900");
        assert_eq!(against([998.0; 3]), "1.00 (1.00–1.00)<br>1000/998");
    }

    #[test]
    fn each_cell_is_in_its_own_table_row_and_column_and_the_rest_is_left_out() {
        let records = [
            record("mpi shm stream 1 MiB", &[(&[10.0, 15.0, 30.0], [70.0; 2])]),
            record("mpi shm stream 64 KiB fresh", &[(&[10.0, 80.0, 90.0], [70.0; 2])]),
            record("mpi tcp latency 8 B", &[(&[10.0, 20.0, 12.0], [70.0; 2])]),
            record("ucp tcp get 8 B", &[(&[10.0, 20.0], [70.0; 2])]),
            record("forced shm stream 1 MiB", &[(&[10.0; 5], [70.0; 2])]),
        ];
        let rows = |table: String| table.lines().skip(2).map(String::from).collect::<Vec<_>>();
        assert_eq!(
            rows(sizes(&records, Program::Mpi)),
            [
                "| 8 B |  |  | 1.20 (1.20–1.20)<br>10.0/12.0† |  |",
                "| 1 MiB |  | 1.50 (1.50–1.50)<br>10.0/15.0 |  |  |"
            ]
        );
        assert_eq!(
            rows(habits(&records)),
            ["| MPI, fresh, 64 KiB |  | 8.00 (8.00–8.00)<br>10.0/80.0 |  |  |"]
        );
        assert_eq!(
            rows(operations(&records)),
            ["| `compare`'s get |  | 2.00 (2.00–2.00)<br>10.0/20.0 |"]
        );
        assert_eq!(sizes(&records, Program::Ucp), "");
    }

    #[test]
    fn links_and_absences_have_the_units_that_their_tables_name() {
        let rounds: [(&[f64], _); 1] = [(&[8192.0, 16384.0], [70.0; 2])];
        let [mut flow, get, mut overlap] = ["long 4 KiB iov", "progress get", "progress overlap"]
            .map(|name| record(name, &rounds));
        flow.rounds[0].bare = Some(4096.0);
        overlap.rounds[0].spells[0].overlap = Some(50.0);
        overlap.rounds[0].spells[1].overlap = Some(0.0);
        let texts = [flow, get, overlap].map(|record| figures(&record, 1));
        assert_eq!(texts, ["500/250/1000", "8.2/16.4", "50/0"]);
    }

    #[test]
    fn a_cell_without_rounds_fills_every_column_and_reads_as_failed() {
        let record = record("targets", &[]);
        let text = line(&record, 150.0);
        assert_eq!(text.matches('|').count(), DETAILS_HEADER.matches('|').count() / 2);
        assert!(text.contains("| failed |"), "{text}");
        assert_eq!(entry(&record), "failed");
    }
}
