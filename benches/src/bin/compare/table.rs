//! The records as Markdown tables.

use crate::cells::{COLUMNS, Path, Program, size_name};
use crate::contenders;
use crate::record::{Record, Round, median};

const HEADER: &str = "\
| Cell | rucx, ns | Peer, ns | Bare, ns | Speed-up (quartiles) | Near (rounds) | Far (rounds) | Target | Met |
|---|--:|--:|--:|--:|--:|--:|--:|---|";

/// For each program that has run, its speed-ups by size, with their targets.
pub fn summary(records: &[Record]) -> String {
    let mut text = String::new();
    for (program, sizes) in COLUMNS {
        let mut rows = String::new();
        for (path, test) in Path::ALL
            .into_iter()
            .flat_map(|path| ["latency", "stream", "get"].map(|test| (path, test)))
        {
            let find = |&size: &usize| {
                let wanted = (program, path, test, "reused", size);
                records.iter().find(|Record { cell, .. }| {
                    (cell.program, cell.path, cell.test, cell.habit, cell.size) == wanted
                })
            };
            let entries: Vec<_> =
                sizes.iter().map(|size| find(size).map_or(String::new(), entry)).collect();
            if !entries.concat().is_empty() {
                rows += &format!("| {} {test} | {} |\n", path.name(), entries.join(" | "));
            }
        }
        if !rows.is_empty() {
            let title =
                if program == Program::Mpi { "MPI, over UCX and ob1" } else { "UCP, over UCX" };
            let names: Vec<_> = sizes.iter().map(|&size| size_name(size)).collect();
            let rule = "--:|".repeat(sizes.len());
            text += &format!("| {title} | {} |\n|---|{rule}\n{rows}\n", names.join(" | "));
        }
    }
    if !text.is_empty() {
        text += "Each is a speed-up, with its target in brackets. One that misses it is bold.\n\n";
    }
    text
}

fn entry(record: &Record) -> String {
    let gain =
        record.fastest_peer().map_or("failed".into(), |(_, [_, median, _])| format!("{median:.2}"));
    let mark = if is_met(record) { "" } else { "**" };
    format!("{mark}{gain}{mark} ({})", record.cell.target)
}

pub fn details(records: &[Record], far_above: f64) -> String {
    let lines: String = records.iter().map(|record| line(record, far_above) + "\n").collect();
    let spells = records.iter().flat_map(|record| &record.rounds).flat_map(|round| &round.spells);
    let distances = spells.flat_map(|spell| spell.distances);
    let [near, far] = [("near", false), ("far", true)].map(|(name, far)| {
        let nanos = median(distances.clone().filter(|&nanos| (nanos > far_above) == far));
        nanos.map_or(format!("never {name}"), |nanos| format!("{nanos:.0} ns when {name}"))
    });
    format!(
        "{HEADER}\n{lines}\n{} of {} cells meet their target. Times are for one message; a speed-up is \
         the time of the fastest peer over that of rucx.\nA cache line between the cores: {near}, {far}.\n",
        records.iter().filter(|record| is_met(record)).count(),
        records.len()
    )
}

fn is_met(record: &Record) -> bool {
    record.fastest_peer().is_some_and(|(_, [_, median, _])| median >= record.cell.target)
}

/// A round in which the cores moved counts as neither near nor far.
fn line(record: &Record, far_above: f64) -> String {
    let (name, target) = (record.cell.name(), (record.cell.target * 100.0).round() / 100.0);
    let Some((peer, [low, middle, high])) = record.fastest_peer() else {
        return format!("| {name} | | | | failed | | | {target} | no |");
    };
    let time = |nanos: Option<f64>| {
        nanos.map_or(String::new(), |nanos| format!("{nanos:.*}", usize::from(nanos < 100.0)))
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
        target.to_string(),
        if is_met(record) { "yes" } else { "no" }.into(),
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
            let spells = times.iter().map(|&nanos| Spell { nanos, distances }).collect();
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
            "| ucp shm stream 8 B | 20.0 | UCX 100 |  | 3.00 (2.00 to 4.00) | 3.00 (1) | 1.00 (1) | 2 | yes |"
        );
    }

    #[test]
    fn the_peer_is_the_faster_one_over_all_rounds() {
        let rounds = [&[10.0, 5.0, 12.0][..], &[10.0, 30.0, 12.0], &[10.0, 30.0, 12.0]];
        let text =
            line(&record("mpi shm stream 8 B", &rounds.map(|times| (times, [70.0; 2]))), 150.0);
        assert!(
            text.contains("| ob1 12.0 |  | 1.20 (1.20 to") && text.ends_with("| no |"),
            "{text}"
        );
    }

    #[test]
    fn the_summary_has_each_cell_in_its_column_and_marks_a_miss() {
        let records = [
            record("mpi shm stream 8 B", &[(&[10.0, 20.0, 12.0], [70.0; 2])]),
            record("mpi shm stream 64 KiB fresh", &[(&[10.0, 90.0, 90.0], [70.0; 2])]),
            record("mpi shm stream 1 MiB", &[(&[10.0, 15.0, 30.0], [70.0; 2])]),
        ];
        let text = summary(&records);
        assert!(text.starts_with("| MPI"), "{text}");
        assert_eq!(text.lines().nth(2), Some("| shm stream | **1.20** (1.3) |  |  | 1.50 (1.3) |"));
    }

    #[test]
    fn a_cell_that_never_ran_fills_every_column_and_misses_its_target() {
        let text = line(&record("targets", &[]), 150.0);
        assert_eq!(text.matches('|').count(), HEADER.matches('|').count() / 2);
        assert!(text.contains("failed") && text.ends_with("| no |"));
    }
}
