//! The sections of results, and the page of the manual in which they replace what lies between marks.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::cells::{Cell, Program};
use crate::plot::Chart;
use crate::record::Record;
use crate::table;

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

/// A place in the page, which is replaced as a whole and apart from the others.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Main,
    Links,
    Progress,
    Service,
    Steps,
    Cases,
}

impl Part {
    pub const ALL: [Self; 6] =
        [Self::Steps, Self::Main, Self::Cases, Self::Links, Self::Progress, Self::Service];

    fn of(cell: &Cell) -> Option<Self> {
        match cell.program {
            Program::Ucp | Program::Mpi | Program::Perftest => Some(Self::Main),
            Program::Links => Some(Self::Links),
            Program::Progress => Some(Self::Progress),
            Program::Service => Some(Self::Service),
            Program::Openmpi | Program::Mpich if cell.step().is_some() => Some(Self::Steps),
            Program::Openmpi
            | Program::Mpich
            | Program::Access
            | Program::Alltoall
            | Program::Fabric => Some(Self::Cases),
            Program::Forced => None,
        }
    }

    fn marks(self) -> [String; 2] {
        let name = match self {
            Self::Main => "results",
            Self::Links => "results: links",
            Self::Progress => "results: progress",
            Self::Service => "results: service",
            Self::Steps => "results: steps",
            Self::Cases => "results: cases",
        };
        [format!("<!-- {name} -->\n"), format!("<!-- end of {name} -->\n")]
    }

    /// It is empty if none of its cells has run.
    pub fn text(self, records: &[Record], charts: &[Chart]) -> String {
        let table = match self {
            Self::Main => return sections(records, charts),
            Self::Links => table::links(records),
            Self::Progress => table::progress(records),
            Self::Service => table::service(records),
            Self::Steps => table::steps(records),
            Self::Cases => table::cases(records),
        };
        if table.is_empty() { table } else { table + "\n" }
    }
}

/// Whether a part has a place for it.
pub fn shows(cell: &Cell) -> bool {
    Part::of(cell).is_some()
}

/// The sections in which a cell has run, each with links to those of `charts` that belong to it.
fn sections(records: &[Record], charts: &[Chart]) -> String {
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

pub struct Page {
    path: PathBuf,
    /// Those that are to be replaced.
    parts: Vec<Part>,
}

impl Page {
    /// Checks the marks now, so that no measurement is lost for the lack of them.
    pub fn open(path: PathBuf, cells: &[Cell]) -> Result<Self> {
        let has_cells = |part: &Part| cells.iter().any(|cell| Part::of(cell) == Some(*part));
        let this = Self { path, parts: Part::ALL.into_iter().filter(has_cells).collect() };
        this.with(|_| String::new()).map(|_| this)
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    pub fn write(&self, results: impl Fn(Part) -> String) -> Result<()> {
        fs::write(&self.path, self.with(results)?)
            .with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn with(&self, results: impl Fn(Part) -> String) -> Result<String> {
        let shown = self.path.display();
        let text =
            fs::read_to_string(&self.path).with_context(|| format!("cannot read {shown}"))?;
        self.parts.iter().try_fold(text, |text, &part| {
            let [start, end] = part.marks();
            let around = text
                .split_once(&start)
                .and_then(|(before, rest)| Some((before, rest.split_once(&end)?.1)));
            let (before, after) = around.with_context(|| {
                format!("{shown} needs a line {} and then one {}", start.trim_end(), end.trim_end())
            })?;
            Ok([before, &start, "\n", &results(part), &end, after].concat())
        })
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
            let spell = Spell { nanos: 100.0, distances: [70.0; 2], overlap: None };
            let spells = vec![spell; contenders::of(&cell).len()];
            Record { rounds: vec![Round { spells, bare: None }], ..Record::new(cell) }
        };
        cells::select(&[choice.into()]).unwrap().into_iter().map(measure).collect()
    }

    fn without_figures(text: &str) -> String {
        text.split('|')
            .map(|part| {
                if part.contains("<br>") || part.trim().parse::<f64>().is_ok() {
                    "entry"
                } else {
                    part
                }
            })
            .collect::<Vec<_>>()
            .join("|")
    }

    #[test]
    fn a_full_run_has_the_layout_of_the_manual() {
        let manual = include_str!("../../../../docs/performance.md");
        let charts = [Program::Ucp, Program::Mpi]
            .map(|program| Path::LOCAL.map(|path| Chart::new(program, path)));
        for part in Part::ALL {
            let [start, end] = part.marks();
            let expected = manual.split_once(&start).unwrap().1.split_once(&end).unwrap().0;
            let text = part.text(&measured("all"), charts.as_flattened());
            assert_eq!(without_figures(&text), without_figures(expected.trim_start()));
        }
    }

    #[test]
    fn each_cell_that_is_shown_has_one_entry_in_one_section() {
        for record in measured("all").chunks(1) {
            for part in Part::ALL {
                let (text, cell) = (part.text(record, &[]), &record[0].cell);
                let counts = ["|---|", "<br>"].map(|mark| text.matches(mark).count());
                assert_eq!(
                    counts,
                    [usize::from(Part::of(cell) == Some(part)); 2],
                    "{}",
                    cell.name()
                );
            }
        }
    }
}
