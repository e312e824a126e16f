//! Runs a program from memory, as a child that the host process cannot notice.
//!
//! ```text
//! caller ── thread ── keeper (shares the memory) ── program
//! ```
//!
//! A fork would copy the host's page tables, run its `atfork` handlers, and on an old kernel move
//! pages from under its registrations. So the program is executed afresh. But `execve` makes a
//! child signal its parent and answer to `wait`, which belong to the host. Hence the *keeper*, a
//! process that executes nothing and so can have no exit signal: it starts, times and reaps the
//! program. It borrows the state of a thread, which stands still meanwhile with every signal
//! blocked.

use std::ffi::{CString, c_int, c_void};
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::ptr::{null, null_mut};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::time::TimeSpec;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

/// The descriptor to which the program writes.
const REPORT: RawFd = 3;
const STACK: usize = 256 << 10;
/// How many times within the timeout the keeper checks whether the program has written more.
const LOOKS: u32 = 8;
/// The keeper's status is the program's as a shell gives it, or else one of these.
const SILENT: c_int = 254;
const NOT_STARTED: c_int = 255;

/// How the program ended.
#[derive(Clone, Copy, Debug)]
pub(super) enum ChildEnd {
    Exited(c_int),
    Signalled(Signal),
    /// It wrote nothing for too long, and was killed.
    Silent,
}

/// What the keeper needs, made beforehand so that it allocates nothing.
struct Orders {
    path: CString,
    arguments: Vec<*const libc::c_char>,
    environment: Vec<*const libc::c_char>,
    report: RawFd,
    nowhere: RawFd,
    host: libc::pid_t,
    look: TimeSpec,
}

/// Moves a file out of the way of the descriptors that the program is given.
fn aside(file: File) -> io::Result<File> {
    let copy = fcntl(&file, FcntlArg::F_DUPFD_CLOEXEC(REPORT + 1))?;
    // SAFETY: the descriptor is new.
    Ok(unsafe { File::from_raw_fd(copy) })
}

fn executable(image: &[u8]) -> io::Result<File> {
    let create = |flags| memfd_create(c"rucx-probe", MFdFlags::MFD_CLOEXEC | flags);
    // Kernels before 6.3 do not know the flag, and need none.
    let mut file = File::from(match create(MFdFlags::from_bits_retain(libc::MFD_EXEC)) {
        Err(Errno::EINVAL) => create(MFdFlags::empty()),
        outcome => outcome,
    }?);
    file.write_all(image)?;
    aside(file)
}

/// Runs `image` with the host's environment, and returns its end and what it wrote.
pub(super) fn run(
    image: &[u8],
    arguments: &[CString],
    timeout: Option<Duration>,
) -> io::Result<(ChildEnd, Vec<u8>)> {
    let program = executable(image)?;
    let mut report = aside(memfd_create(c"rucx-report", MFdFlags::MFD_CLOEXEC)?.into())?;
    let nowhere = aside(File::options().read(true).write(true).open("/dev/null")?)?;
    let environment: Vec<_> = std::env::vars_os()
        .filter_map(|(name, value)| {
            CString::new([name.into_vec(), value.into_vec()].join(&b'=')).ok()
        })
        .collect();
    let pointers =
        |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).chain([null()]).collect();
    let borrowed_thread = || {
        start_keeper(&Orders {
            path: CString::new(format!("/proc/self/fd/{}", program.as_raw_fd()))?,
            arguments: pointers(arguments),
            environment: pointers(&environment),
            report: report.as_raw_fd(),
            nowhere: nowhere.as_raw_fd(),
            host: Pid::this().as_raw(),
            look: (timeout.unwrap_or(Duration::MAX) / LOOKS)
                .min(Duration::from_secs(1 << 30))
                .into(),
        })
    };
    let end = std::thread::scope(|scope| {
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let thread = std::thread::Builder::new().name("rucx-probe".into());
        let thread = thread.spawn_scoped(scope, borrowed_thread);
        mask.thread_set_mask()?;
        thread?.join().map_err(|_| io::Error::other("its thread has failed"))?
    })?;
    let mut written = Vec::new();
    report.rewind().and_then(|()| report.read_to_end(&mut written))?;
    Ok((end, written))
}

fn start_keeper(orders: &Orders) -> io::Result<ChildEnd> {
    let mut stack = Vec::<u128>::with_capacity(STACK / size_of::<u128>());
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end.cast();
    // Valgrind turns this clone into a fork, so no result is passed back through memory.
    let flags = libc::CLONE_VM | libc::CLONE_VFORK;
    // SAFETY: the stack and the orders outlive the keeper, since the call returns only when that
    // has ended. Until then nothing else uses this thread's state.
    let keeper = unsafe { libc::clone(keep, top, flags, std::ptr::from_ref(orders) as *mut _) };
    let keeper = Pid::from_raw(Errno::result(keeper)?);
    loop {
        return match waitpid(keeper, Some(WaitPidFlag::__WALL)) {
            Err(Errno::EINTR) => continue,
            Ok(WaitStatus::Exited(_, SILENT)) => Ok(ChildEnd::Silent),
            Ok(WaitStatus::Exited(_, status)) if status != NOT_STARTED => {
                Ok(Signal::try_from(status - 128)
                    .map_or(ChildEnd::Exited(status), ChildEnd::Signalled))
            }
            Ok(_) => Err(io::Error::other("it could not be started")),
            Err(cause) => Err(cause.into()),
        };
    }
}

/// The keeper. It has its own descriptors and signal actions.
extern "C" fn keep(orders: *mut c_void) -> c_int {
    // SAFETY: these are the orders of `start_keeper`. The calls take only plain numbers and memory
    // that outlives them.
    unsafe {
        let orders = &*orders.cast::<Orders>();
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
        // If the host ignores the signal, the status would be lost. A sanitizer's `sigaction` would
        // note the change in the host's memory. All zeros are the default action.
        libc::syscall(libc::SYS_rt_sigaction, libc::SIGCHLD, &[0u64; 4], null_mut::<c_void>(), 8);
        // What a provider prints, it will print again in the host.
        let targets = [orders.nowhere, orders.nowhere, orders.nowhere, orders.report];
        let is_ready = (0..).zip(targets).all(|(fd, file)| libc::dup3(file, fd, 0) == fd);
        let (mut program, mut attributes) = (0, std::mem::zeroed());
        libc::posix_spawnattr_init(&mut attributes);
        libc::posix_spawnattr_setsigmask(&mut attributes, SigSet::empty().as_ref());
        libc::posix_spawnattr_setflags(&mut attributes, libc::POSIX_SPAWN_SETSIGMASK as _);
        let (path, arguments) = (orders.path.as_ptr(), orders.arguments.as_ptr().cast());
        let environment = orders.environment.as_ptr().cast();
        if !is_ready
            || libc::getppid() != orders.host
            || libc::posix_spawn(&mut program, path, null(), &attributes, arguments, environment)
                != 0
        {
            return NOT_STARTED;
        }
        // A socket that the host closes must not stay open here.
        libc::syscall(libc::SYS_close_range, REPORT + 1, u32::MAX, 0);
        watch(program, orders.look).unwrap_or_else(|| {
            libc::kill(program, libc::SIGKILL);
            // A program that is stuck in a driver cannot even die, and is left to the system.
            watch(program, TimeSpec::new(0, 250_000_000));
            SILENT
        })
    }
}

/// The program's status, unless it is silent for [`LOOKS`] looks. Time that the job spends stopped
/// counts as one look at most.
fn watch(program: libc::pid_t, look: TimeSpec) -> Option<c_int> {
    let (mut written, mut quiet, mut status) = (0, 0, 0);
    while quiet < LOOKS {
        // SAFETY: the calls take only plain numbers and memory that outlives them.
        let now = unsafe {
            libc::sigtimedwait(SigSet::from(Signal::SIGCHLD).as_ref(), null_mut(), look.as_ref());
            if libc::waitpid(program, &mut status, libc::WNOHANG) == program {
                let signal = libc::WIFSIGNALED(status).then(|| 128 + libc::WTERMSIG(status));
                return Some(signal.unwrap_or(libc::WEXITSTATUS(status)).min(SILENT - 1));
            }
            libc::lseek(REPORT, 0, libc::SEEK_CUR)
        };
        (written, quiet) = (now, if now == written { quiet + 1 } else { 0 });
    }
    None
}
