//! Where log lines go, what they look like, and that logging never harms the host process.

mod sandbox;

use std::sync::Mutex;
use std::{fmt, fs, io, process, thread};

use nix::sys::signal::{self, SigHandler, Signal};
use sandbox::in_child;
use tracing::span::{Attributes, Id, Record};
use ucs::config::Config;

fn init(settings: &[(&str, &str)]) -> ucs::Result<()> {
    let mut config = Config::defaults(&[]);
    settings.iter().try_for_each(|(name, value)| config.set(name, value))?;
    ucs::log::init(&config)
}

fn log_at_every_level() {
    let number = 1;
    ucs::error!("e{number}");
    ucs::warn!("w{}", number + 1);
    ucs::info!("i");
    ucs::debug!("d");
}

fn messages(log: &str) -> Vec<&str> {
    log.lines().filter_map(|line| Some(line.split_once("] rucx ")?.1)).collect()
}

#[test]
fn by_default_warnings_and_errors_go_to_standard_error() {
    let Some(child) = in_child(|_, _| {}, log_at_every_level) else { return };
    assert_eq!(messages(&child.stderr), ["ERROR e1", "WARN  w2"]);
    assert_eq!(messages(&child.stdout), [""; 0]);
}

#[test]
fn every_level_of_ucx_is_understood() {
    let body = || {
        let levels = "FATAL error warn diag info debug trace req data async func poll";
        for (level, expected) in levels.split(' ').zip([0, 1, 2, 2, 3, 4, 4, 4, 4, 4, 4, 4]) {
            init(&[("LOG_LEVEL", level), ("LOG_FILE", level)]).unwrap();
            log_at_every_level();
            assert_eq!(messages(&fs::read_to_string(level).unwrap()).len(), expected, "{level}");
        }
    };
    in_child(|_, _| {}, body);
}

#[test]
fn standard_output_is_used_when_named() {
    let body = || {
        ucs::log::init(&Config::load(&[], None).unwrap()).unwrap();
        ucs::warn!("two\nlines");
    };
    let Some(child) = in_child(|command, _| _ = command.env("UCX_LOG_FILE", "stdout"), body) else {
        return;
    };
    assert_eq!((messages(&child.stdout), &*child.stderr), (vec!["WARN  two\\nlines"], ""));
}

#[test]
fn a_file_name_takes_substitutions_and_a_second_init_keeps_the_file() {
    let body = || {
        for settings in
            [&[("LOG_FILE", "%h.%p.%%p.%é%")][..], &[("LOG_FILE", "%h.%p.%%p.%é%")], &[]]
        {
            init(settings).unwrap();
            ucs::warn!("here");
        }
        let host = nix::unistd::gethostname().unwrap().into_string().unwrap();
        let (host, pid) = (host.split('.').next().unwrap(), process::id());
        let log = fs::read_to_string(format!("{host}.{pid}.%p.%é%")).unwrap();
        assert_eq!(log.matches(&format!("] [{host}:{pid}] rucx WARN  here\n")).count(), 3);
    };
    in_child(|_, _| {}, body);
}

#[test]
fn a_file_that_cannot_be_opened_is_an_error_that_names_the_setting() {
    let body = || {
        nix::unistd::mkfifo("fifo", nix::sys::stat::Mode::S_IRWXU).unwrap();
        for path in ["absent/log", "fifo"] {
            let error = init(&[("LOG_FILE", path)]).unwrap_err().to_string();
            assert!(error.contains(path) && error.contains("UCX_LOG_FILE"), "{error}");
        }
    };
    in_child(|_, _| {}, body);
}

#[test]
fn lines_from_many_threads_stay_whole() {
    let body = || {
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..100).for_each(|_| ucs::warn!("{} {}", "left", "right")));
            }
        });
    };
    let Some(child) = in_child(|_, _| {}, body) else { return };
    assert_eq!(messages(&child.stderr), ["WARN  left right"; 400]);
}

#[test]
fn a_closed_pipe_or_a_full_disk_does_not_end_the_process() {
    let body = || {
        // SAFETY: the default action, which a C program has, runs no code of ours.
        unsafe { signal::signal(Signal::SIGPIPE, SigHandler::SigDfl) }.unwrap();
        let (_, writer) = io::pipe().unwrap();
        nix::unistd::dup2_stderr(writer).unwrap();
        ucs::error!("nobody reads this");
        init(&[("LOG_FILE", "/dev/full")]).unwrap();
        ucs::error!("nor this");
        assert!(!signal::SigSet::thread_get_mask().unwrap().contains(Signal::SIGPIPE));
    };
    in_child(|_, _| {}, body);
}

static LOGGED: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Application;

impl tracing::Subscriber for Application {
    fn enabled(&self, metadata: &tracing::Metadata<'_>) -> bool {
        *metadata.level() <= tracing::Level::INFO
    }
    fn event(&self, event: &tracing::Event<'_>) {
        event.record(&mut |_: &tracing::field::Field, message: &dyn fmt::Debug| {
            LOGGED.lock().unwrap().push(format!("{} {message:?}", event.metadata().level()));
        });
    }
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn the_applications_subscriber_takes_over_whenever_it_is_installed() {
    let body = || {
        init(&[("LOG_LEVEL", "error")]).unwrap();
        log_at_every_level();
        tracing::subscriber::with_default(Application, || ucs::info!("scoped"));
        tracing::subscriber::set_global_default(Application).unwrap();
        init(&[("LOG_LEVEL", "trace")]).unwrap();
        log_at_every_level();
        assert_eq!(*LOGGED.lock().unwrap(), ["INFO scoped", "ERROR e1", "WARN w2", "INFO i"]);
    };
    let Some(child) = in_child(|_, _| {}, body) else { return };
    assert_eq!(messages(&child.stderr), ["ERROR e1"]);
}
