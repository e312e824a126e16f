//! The sections of results, and the page of the manual in which they replace what lies between two marks.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::cells::{Cell, Program};
use crate::plot::Chart;
use crate::record::Record;
use crate::table;

const MARKS: [&str; 2] = ["<!-- results -->\n", "<!-- end of results -->\n"];

const MPI_INTRODUCTION: &str = "\
Open MPI 5 on rucx is compared with the faster of Open MPI on UCX and Open MPI on its own transports (`ob1`, marked †).

";

const HABITS_INTRODUCTION: &str = "\
The tables above reuse their buffers. Here, `fresh` buffers come from a pool of 128 MiB, and `rewritten` ones are
written and read whole each time. `unexpected` messages arrive before their receives, and `both` sends in both
directions at once.

";

const OPERATIONS_INTRODUCTION: &str = "\
All of these move 8 bytes. Apart from the first row, each library runs its own `ucx_perftest`.

";

/// Whether a section has a place for it.
pub fn shows(cell: &Cell) -> bool {
    cell.program != Program::Forced
}

/// The sections in which a cell has run, each with links to those of `charts` that belong to it.
pub fn sections(records: &[Record], charts: &[Chart]) -> String {
    let links = |program| -> String {
        let own = charts.iter().filter(|chart| chart.program == program);
        own.map(|chart| format!("![Latency and bandwidth against size]({})\n\n", chart.file_name))
            .collect()
    };
    let sizes = |program| table::sizes(records, program);
    let sections = [
        ("Tagged messages through UCP", links(Program::Ucp), sizes(Program::Ucp)),
        ("Under MPI", MPI_INTRODUCTION.to_owned() + &links(Program::Mpi), sizes(Program::Mpi)),
        ("Other traffic patterns", HABITS_INTRODUCTION.into(), table::habits(records)),
        ("Other operations", OPERATIONS_INTRODUCTION.into(), table::operations(records)),
    ];
    sections
        .into_iter()
        .filter(|(_, _, table)| !table.is_empty())
        .map(|(heading, opening, table)| format!("### {heading}\n\n{opening}{table}\n"))
        .collect()
}

pub struct Page(PathBuf);

impl Page {
    /// Checks the marks now, so that no session is lost for the lack of them.
    pub fn open(path: PathBuf) -> Result<Self> {
        let this = Self(path);
        this.with("").map(|_| this)
    }

    pub fn folder(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }

    pub fn write(&self, results: &str) -> Result<()> {
        fs::write(&self.0, self.with(&format!("\n{results}"))?)
            .with_context(|| format!("cannot write {}", self.0.display()))
    }

    fn with(&self, results: &str) -> Result<String> {
        let (shown, [start, end]) = (self.0.display(), MARKS);
        let text = fs::read_to_string(&self.0).with_context(|| format!("cannot read {shown}"))?;
        let parts = text
            .split_once(start)
            .and_then(|(before, rest)| Some((before, rest.split_once(end)?.1)));
        let (before, after) = parts.with_context(|| {
            format!("{shown} needs a line {} and then one {}", start.trim_end(), end.trim_end())
        })?;
        Ok([before, start, results, end, after].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cells::{self, Path};
    use crate::contenders::{self, Spell};
    use crate::record::Round;

    fn measured(choice: &str) -> Vec<Record> {
        let measure = |cell| {
            let spell = Spell { nanos: 100.0, distances: [70.0; 2] };
            let spells = vec![spell; contenders::of(&cell).len()];
            Record { rounds: vec![Round { spells, bare: None }], ..Record::new(cell) }
        };
        cells::select(&[choice.into()]).unwrap().into_iter().map(measure).collect()
    }

    fn without_figures(text: &str) -> String {
        text.split('|')
            .map(|part| if part.contains("<br>") { "entry" } else { part })
            .collect::<Vec<_>>()
            .join("|")
    }

    #[test]
    fn a_full_run_has_the_layout_of_the_manual() {
        let manual = include_str!("../../../../docs/performance.md");
        let expected = manual.split_once(MARKS[0]).unwrap().1.split_once(MARKS[1]).unwrap().0;
        let charts = [Program::Ucp, Program::Mpi]
            .map(|program| Path::ALL.map(|path| Chart::new(program, path)));
        let text = sections(&measured("all"), charts.as_flattened());
        assert_eq!(without_figures(&text), without_figures(expected.trim_start()));
    }

    #[test]
    fn each_cell_that_is_shown_has_one_entry_in_one_section() {
        for record in measured("all").chunks(1) {
            let (text, cell) = (sections(record, &[]), &record[0].cell);
            let counts = ["### ", "<br>"].map(|mark| text.matches(mark).count());
            assert_eq!(counts, [usize::from(shows(cell)); 2], "{}", cell.name());
        }
    }
}
