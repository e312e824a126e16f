//! Who runs a cell: rucx and its peers, each as a pair of processes that sleeps until it is its turn.

use std::env;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::cells::{Cell, Path, Program};
use crate::child::Child;
use crate::runs::{self, Cpus};
use crate::tools::Tools;

/// For a start, an answer or an end.
const LIMIT: Duration = Duration::from_secs(120);

type Settings = &'static [(&'static str, &'static str)];

#[derive(Clone, Copy, PartialEq)]
enum Library {
    Rucx,
    Ucx,
    /// Open MPI's own transports.
    Ob1,
    /// MPICH as it is installed.
    Mpich,
    Libfabric,
    /// One of tokio's sockets, which the contender's name selects.
    Tokio,
}

#[derive(Clone, Copy)]
pub struct Contender {
    pub name: &'static str,
    library: Library,
    settings: Settings,
}

/// Those of a cell, with rucx first.
pub fn of(cell: &Cell) -> Vec<Contender> {
    let plain = |name, library| Contender { name, library, settings: &[] };
    let forced = |name, settings| Contender { name, library: Library::Rucx, settings };
    let mut all = vec![plain("rucx", Library::Rucx)];
    match cell.program {
        Program::Ucp
        | Program::Perftest
        | Program::Links
        | Program::Progress
        | Program::Access
        | Program::Alltoall => all.push(plain("UCX", Library::Ucx)),
        Program::Mpi | Program::Openmpi => {
            all.extend([plain("UCX", Library::Ucx), plain("ob1", Library::Ob1)])
        }
        Program::Mpich => all.push(plain("MPICH", Library::Mpich)),
        Program::Fabric => all.push(plain("libfabric", Library::Libfabric)),
        Program::Service => {
            let names: &[_] = match cell.path {
                _ if cell.test == "encrypted" => &["tokio-rustls"],
                Path::Shm => &["tcp", "unix"],
                _ => &["tcp"],
            };
            all.extend(names.iter().map(|name| plain(name, Library::Tokio)));
        }
        Program::Forced => {
            const ALWAYS: (&str, &str) = ("UCX_RNDV_THRESH", "0");
            all.push(forced("eager", &[("UCX_RNDV_THRESH", "inf")]));
            all.push(forced(
                "pipeline",
                &[ALWAYS, ("UCX_RNDV_SCHEME", "am"), ("UCX_ZCOPY_THRESH", "inf")],
            ));
            match cell.path {
                Path::Shm => all.extend([
                    forced("get", &[ALWAYS, ("UCX_RNDV_SCHEME", "get_zcopy")]),
                    forced("split", &[ALWAYS, ("UCX_RNDV_SCHEME", "split")]),
                ]),
                _ => all.push(forced("zero-copy", &[ALWAYS, ("UCX_ZCOPY_THRESH", "0")])),
            }
        }
    }
    all
}

/// What all runs have in common.
pub struct Rig {
    pub tools: Tools,
    pub cpus: Cpus,
    /// How long each is timed for.
    pub spell: Duration,
    /// What the user has set for rucx.
    pub settings: Vec<(String, String)>,
}

impl Rig {
    /// Times a program that does not measure the distance between the cores itself.
    fn between_distances(&self, run: impl FnOnce() -> Result<f64>) -> Result<Spell> {
        let distance = || runs::distance(&self.tools.bare, self.cpus);
        let (before, nanos) = (distance()?, run()?);
        Ok(Spell { nanos, distances: [before, distance()?], overlap: None })
    }

    /// A flow is timed for many spells, since one is no longer than a round trip of the long link.
    pub fn spell_of(&self, cell: &Cell) -> Duration {
        const SPELLS_OF_A_FLOW: u32 = 25;
        const SPELLS_OF_A_SERVICE: u32 = 10;
        const LONGEST_ORDER: Duration = Duration::from_secs(10);
        match cell.program {
            Program::Links => (self.spell * SPELLS_OF_A_FLOW).min(LONGEST_ORDER),
            Program::Service => self.spell * SPELLS_OF_A_SERVICE,
            _ => self.spell,
        }
    }
}

/// One timing, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Spell {
    pub nanos: f64,
    /// The distance between the cores, before and after.
    pub distances: [f64; 2],
    /// The percentage of a transfer that was hidden behind computation, in the cells that measure it.
    pub overlap: Option<f64>,
}

impl Contender {
    fn prefix(self, rig: &Rig, program: Program) -> Result<PathBuf> {
        match (self.library, program) {
            (Library::Rucx, _) => Ok(rig.tools.ours.clone()),
            (_, Program::Mpi | Program::Openmpi) => rig.tools.get("openmpi"),
            (_, Program::Mpich) => rig.tools.get("mpich"),
            _ => Ok(rig.tools.ucx.clone()),
        }
    }

    fn command(self, rig: &Rig, path: Path, program: impl AsRef<OsStr>) -> Command {
        let mut command = rig.tools.command(path, program);
        // A setting left in the shell would tune one library and not the other.
        for (name, _) in env::vars_os() {
            let is_setting = |start: &str| name.as_encoded_bytes().starts_with(start.as_bytes());
            if ["UCX_", "MPI_UCX_", "OMPI_MCA_", "MPIR_CVAR_", "FI_"].into_iter().any(is_setting) {
                command.env_remove(name);
            }
        }
        // A namespace has only its links and the loopback device.
        if path.links().is_none() {
            command.env("UCX_NET_DEVICES", "lo");
        }
        if path != Path::Shm {
            command.env("UCX_TLS", "tcp,self");
        }
        if self.library == Library::Rucx {
            command.envs(rig.settings.iter().cloned());
        }
        command.envs(self.settings.iter().copied());
        command
    }

    /// What runs its arguments on this library.
    fn launcher(self, rig: &Rig, path: Path) -> Command {
        let is_ours = self.library == Library::Rucx;
        self.command(
            rig,
            path,
            if is_ours { rig.tools.ours.join("bin/rucx-run") } else { "env".into() },
        )
    }

    /// Adds Open MPI's launcher, with the components that use this library.
    fn open_mpi(self, rig: &Rig, path: Path, command: &mut Command) -> Result<()> {
        let components = match (self.library, path) {
            (Library::Ob1, Path::Shm) => "pml ob1 --mca osc ^ucx --mca btl self,sm",
            (Library::Ob1, Path::Tcp) => "pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo",
            _ => "pml ucx --mca osc ^rdma --mca pml_ucx_tls any --mca pml_ucx_devices any",
        };
        command.arg(rig.tools.get("openmpi")?.join("bin/mpirun"));
        command.args("--allow-run-as-root --oversubscribe --bind-to none --mca".split(' '));
        command.args(components.split(' '));
        Ok(())
    }

    /// Gets ready for the cells that have this one's program and path.
    pub fn start(self, rig: &Rig, cell: &Cell) -> Result<Player> {
        let mut command = self.launcher(rig, cell.path);
        match (cell.program, self.library) {
            (Program::Perftest, _) => return Ok(Player::Perftest(self)),
            (Program::Service, _) => return Ok(Player::Service(self)),
            (Program::Alltoall, _) => return Ok(Player::Alltoall(self)),
            (Program::Mpi | Program::Openmpi, _) => {
                self.open_mpi(rig, cell.path, &mut command)?;
                // Two CPUs of one core are too few slots, and must not make the ranks yield.
                command.args("-n 2 --mca mpi_yield_when_idle 0".split(' '));
                command.arg(rig.tools.get("mpi-program")?)
            }
            (Program::Mpich, _) => {
                if cell.habit == "nolocal" {
                    command.envs([("MPIR_CVAR_NOLOCAL", "1"), ("MPIR_CVAR_CH4_NETMOD", "ucx")]);
                }
                command.arg(rig.tools.get("mpich")?.join("bin/mpirun"));
                command.args("-launcher fork -n 2".split(' ')).arg(rig.tools.get("mpich-program")?)
            }
            (_, Library::Libfabric) => command.arg(rig.tools.get("fabric-program")?),
            _ => command.arg(&rig.tools.ucp_program),
        };
        command.args([rig.cpus.0, rig.cpus.1].map(|cpu| cpu.to_string()));
        command.args(match cell.program {
            Program::Links | Program::Progress | Program::Access => Some(cell.program.name()),
            _ if cell.habit == "threads" => Some("threads".into()),
            Program::Openmpi | Program::Mpich => Some("steps".into()),
            _ => (self.library == Library::Libfabric).then(|| cell.path.name().into()),
        });

        let (mut pair, prefix) = (Pair::start(command)?, self.prefix(rig, cell.program)?);
        let loaded = PathBuf::from(pair.hear("ready ")?);
        ensure!(
            matches!(self.library, Library::Ob1 | Library::Libfabric)
                || loaded.canonicalize()?.starts_with(prefix.canonicalize()?),
            "the program has loaded {}, and not the libucp in {}",
            loaded.display(),
            prefix.display()
        );
        Ok(Player::Workload(pair))
    }
}

/// A contender that is ready.
pub enum Player {
    Workload(Pair),
    /// It starts anew for each run.
    Perftest(Contender),
    /// So do these.
    Service(Contender),
    Alltoall(Contender),
}

impl Player {
    /// `iterations` keeps what a program that cannot time itself was calibrated to.
    pub fn play(&mut self, rig: &Rig, cell: &Cell, iterations: &mut Option<u64>) -> Result<Spell> {
        match self {
            Self::Workload(pair) => pair.measure(cell, rig.spell_of(cell)),
            Self::Perftest(contender) => {
                let program = contender.prefix(rig, cell.program)?.join("bin/ucx_perftest");
                let command = || contender.command(rig, cell.path, &program);
                let run = |count| runs::perftest(command, rig.cpus, cell, count);
                let count = runs::calibrated(iterations, cell, rig.spell, run)?;
                rig.between_distances(|| run(count))
            }
            Self::Alltoall(contender) => {
                let mut command = contender.launcher(rig, cell.path);
                contender.open_mpi(rig, cell.path, &mut command)?;
                command.args(["-n", "16"]).arg(rig.tools.get("alltoall-program")?);
                rig.between_distances(|| runs::number(&mut command))
            }
            Self::Service(contender) => {
                let is_encrypted = contender.library == Library::Rucx && cell.test == "encrypted";
                let mut command = contender.command(rig, cell.path, rig.tools.get("cache")?);
                command.arg(if is_encrypted { "rucx-tls" } else { contender.name });
                rig.between_distances(|| runs::cache(command, rig.cpus, cell, rig.spell_of(cell)))
            }
        }
    }

    pub fn finish(self) -> Result<()> {
        let Self::Workload(Pair { child, orders, answers: _open }) = self else { return Ok(()) };
        drop(orders);
        child.finish().map(drop)
    }
}

/// The two processes of `programs/workload.h`.
pub struct Pair {
    child: Child,
    orders: UnixStream,
    answers: BufReader<UnixStream>,
}

impl Pair {
    fn start(mut command: Command) -> Result<Self> {
        let ((orders, input), (answers, output)) = (UnixStream::pair()?, UnixStream::pair()?);
        answers.set_read_timeout(Some(LIMIT))?;
        let ends = [input, output].map(|end| OwnedFd::from(end).into());
        let child = Child::start_with(&mut command, Some(ends), LIMIT)?;
        Ok(Self { child, orders, answers: BufReader::new(answers) })
    }

    /// The rest of the next line that starts so. UCX writes its own to standard output too.
    fn hear(&mut self, start: &str) -> Result<String> {
        for line in (&mut self.answers).lines().map_while(Result::ok) {
            match line.strip_prefix(start) {
                Some(rest) => return Ok(rest.into()),
                None => eprintln!("{line}"),
            }
        }
        Err(self.child.blame("gave no answer"))
    }

    fn measure(&mut self, cell: &Cell, spell: Duration) -> Result<Spell> {
        let order = format!("{} {} {} {}\n", cell.test, cell.habit, cell.size, spell.as_micros());
        self.orders.write_all(order.as_bytes()).map_err(|_| self.child.blame("has ended"))?;
        let answer = self.hear("result ")?;
        let numbers: Vec<f64> = answer.split(' ').map_while(|word| word.parse().ok()).collect();
        let first = numbers.first_chunk::<3>().filter(|[nanos, ..]| *nanos > 0.0);
        let &[nanos, before, after] = first.with_context(|| format!("{answer:?} is no result"))?;
        Ok(Spell { nanos, distances: [before, after], overlap: numbers.get(3).copied() })
    }
}
