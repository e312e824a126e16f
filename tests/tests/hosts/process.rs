//! The library leaves its host process alone: signals, code, and standard output.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};

use rucx_tests::{Rank, descriptors};

use crate::steps::{SECOND, Side};
use crate::world::sh;

const TRANSPORTS: [(&str, &[&str]); 2] = [("all", &["shm", "cma"]), ("tcp", &["tcp"])];

fn side_on<'a>(rank: &'a Rank, transports: &str) -> Side<'a> {
    Side::with(rank, rank.config.clone().set("TLS", transports).unwrap(), true)
}

fn read(name: &str) -> String {
    std::fs::read_to_string(format!("/proc/{name}")).unwrap()
}

/// The handler of each signal that a program may have one for, and this thread's mask.
fn signal_state() -> (Vec<usize>, Option<String>) {
    // SAFETY: zeros are a valid action, which outlives the call.
    let handler = |signal| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    };
    let mask =
        read("thread-self/status").lines().find(|line| line.starts_with("SigBlk")).map(Into::into);
    ((1..=libc::SIGRTMAX()).map(handler).collect(), mask)
}

/// Code that was written to has pages of its own.
fn assert_no_code_is_patched() {
    let mut is_code = false;
    for line in read("self/smaps").lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [range, rights, ..] if range.contains('-') => is_code = rights.contains('x'),
            ["Anonymous:", size, _] if is_code => assert_eq!(size, "0"),
            _ => {}
        }
    }
}

extern "C" fn do_nothing(_: i32) {}

scenes! {
    fn signals_and_code_are_left_alone_and_nothing_passes_an_exec(rank) in "", ["here", "here"] => {
        let (before, inherited) = (signal_state(), sh("ls /proc/self/fd"));
        for (setting, transports) in TRANSPORTS {
            let side = side_on(rank, setting);
            let _endpoint = side.pair(transports);
            assert_eq!(signal_state(), before);
            assert_no_code_is_patched();
            assert_eq!(sh("ls /proc/self/fd"), inherited);
            let script = format!("grep -h SigBlk $(grep -l ^Name:.rucx /proc/{}/task/*/status)", std::process::id());
            let mask = u64::from_str_radix(sh(&script)["SigBlk:".len()..].trim(), 16).unwrap();
            // Two cannot be blocked, and the C library keeps two for itself.
            assert!(mask.count_zeros() <= 4, "the service thread takes signals: {mask:x}");
            side.meet();
        }
    }

    fn no_descriptor_or_thread_outlives_its_context(rank) in "", ["here", "here"] => {
        let count = || (descriptors().len(), std::fs::read_dir("/proc/self/task").unwrap().count());
        drop(rank.context());
        let before = count();
        TRANSPORTS.into_iter().for_each(|(setting, all)| _ = side_on(rank, setting).pair(all));
        // A thread is listed for a moment after it has been joined.
        let pause = |_: &_| std::thread::sleep(SECOND / 1000);
        assert!((0..5000).inspect(pause).any(|_| count() == before), "{:?}", count());
    }

    fn writing_to_a_dead_peer_raises_no_sigpipe(rank) in "", ["here", "here"] => {
        // SAFETY: the call takes no pointer.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let sides = TRANSPORTS.map(|(setting, _)| side_on(rank, setting));
        let endpoints = [0, 1].map(|at| sides[at].pair(TRANSPORTS[at].1));
        // A sleeper is woken through its socket.
        sides.iter().for_each(Side::settle);
        rank.barrier();
        if rank.index == 1 {
            rank.die();
        }
        sh("while [[ $(ss -Htn state established) ]]; do sleep 0.01; done");
        for endpoint in endpoints {
            assert!((0..1_000_000).any(|_| endpoint.send(0, "anyone?").wait().is_err()));
        }
    }

    /// As under a profiler, or a runtime that preempts its threads.
    fn a_hail_of_signals_fails_nothing(rank) in "", ["here", "here"] => {
        // SAFETY: zeros are a valid action, which restarts no call, and the handler does nothing.
        let thread = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = do_nothing as *const () as usize;
            libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
            libc::pthread_self()
        };
        static IS_OVER: AtomicBool = AtomicBool::new(false);
        let hail = std::thread::spawn(move || {
            while !IS_OVER.load(Ordering::Relaxed) {
                // SAFETY: the thread joins this one before it ends.
                unsafe { libc::pthread_kill(thread, libc::SIGUSR1) };
                std::thread::sleep(SECOND / 20_000);
            }
        });
        for (setting, transports) in TRANSPORTS.repeat(4) {
            side_on(rank, setting).pair(transports);
        }
        IS_OVER.store(true, Ordering::Relaxed);
        hail.join().unwrap();
    }

    fn diagnostics_go_to_standard_error_or_the_log_file(rank) in "", ["here $own_pids", "here $own_pids"] => {
        let [out, error, log] = ["out", "error", "file"].map(|name| format!("/run/{name}-{}", rank.index));
        let size = |path: &str| std::fs::metadata(path).unwrap().len();
        for (path, fd) in [(&out, libc::STDOUT_FILENO), (&error, libc::STDERR_FILENO)] {
            // SAFETY: both descriptors are open.
            unsafe { libc::dup2(File::create(path).unwrap().as_raw_fd(), fd) };
        }
        let mut config = ucp::Config::default();
        config.set("LOG_LEVEL", "trace").unwrap().set("PROTO_INFO", "y").unwrap();
        Side::with(rank, &config, true).pair(&["shm"]);
        let all = rank.gather(&std::fs::read(&error).unwrap()).concat();
        assert!(String::from_utf8(all).unwrap().contains("WARN  cma is not used"));
        let before = size(&error);
        Side::with(rank, config.set("LOG_FILE", &log).unwrap(), true).pair(&["shm"]);
        assert_eq!((size(&out), size(&error), size(&log) > 0), (0, before, true));
    }

    /// Whatever is opened next takes the number, and a log line must not end up in it.
    fn a_process_without_standard_streams_works(rank) in "", ["here $own_pids", "here $own_pids"] => {
        // SAFETY: nothing here uses them again.
        let saved = unsafe {
            let saved = libc::dup(libc::STDERR_FILENO);
            (0..3).for_each(|fd| _ = libc::close(fd));
            saved
        };
        let mut config = ucp::Config::default();
        config.set("LOG_LEVEL", "trace").unwrap();
        for (setting, transport, log) in [("all", "shm", ""), ("tcp", "tcp", ""), ("all", "shm", "/run/log")] {
            config.set("LOG_FILE", log).unwrap();
            let side = Side::with(rank, config.set("TLS", setting).unwrap(), true);
            let _endpoint = side.pair(&[transport]);
            // SAFETY: the call reads one byte of a constant.
            assert!((0..3).all(|fd| unsafe { libc::write(fd, c"?".as_ptr().cast(), 1) } < 0));
            side.meet();
        }
        // SAFETY: it is open.
        (0..3).for_each(|fd| _ = unsafe { libc::dup2(saved, fd) });
    }
}
