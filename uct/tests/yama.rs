//! Under Yama, cma lets the processes of a job attach to each other, and no other process of the user.
//!
//! It needs `kernel.yama.ptrace_scope` at 1, so it runs only when asked for, as in `.ci/verbs`.
#![cfg(not(loom))]

use std::io::IoSliceMut;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::{ForkResult, Pid, fork, getppid};
use ucs::config::Config;
use uct::{Address, Connection, Endpoint, Flow, Handler, Payload, PeerId, Token};

const NOBODY: u32 = 65534;
const TIME_LIMIT_SECONDS: u32 = 120;

/// It has the same address in every process, since all are forks of one.
static WORD: u8 = 1;

#[derive(Default)]
struct Connections(Vec<Connection>);

impl Handler for Connections {
    fn connected(&mut self, connection: Connection) -> Token {
        self.0.push(connection);
        0
    }

    fn message(&mut self, _: Token, _: u8, _: Payload<'_>) -> Flow {
        Flow::Continue
    }

    fn disconnected(&mut self, _: PeerId, why: ucs::Result<()>) {
        panic!("the connection ended: {why:?}");
    }
}

/// Runs `body` in a child that ends with it.
fn spawn(body: impl FnOnce()) {
    // SAFETY: no other thread of the parent holds a lock that the child needs.
    if let ForkResult::Child = unsafe { fork() }.unwrap() {
        nix::unistd::alarm::set(TIME_LIMIT_SECONDS);
        let has_failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err();
        // SAFETY: the process ends here, and must not return into the test harness.
        unsafe { libc::_exit(has_failed.into()) }
    }
}

/// Runs `body` in a child, which lives for as long as the children that `body` starts.
fn launch(body: impl FnOnce()) {
    spawn(|| {
        body();
        while nix::sys::wait::wait().is_ok() {}
    });
}

/// Has a worker, as an ordinary user, and carries out the test's requests.
fn serve(line: &UnixDatagram) {
    // SAFETY: the calls take no pointer.
    unsafe {
        if libc::geteuid() == 0 {
            assert_eq!([libc::setgid(NOBODY), libc::setuid(NOBODY)], [0, 0]);
        }
        assert_eq!(libc::prctl(libc::PR_SET_DUMPABLE, 1), 0);
    }
    let mut config = Config::defaults(uct::SETTINGS);
    config.set("TLS", "shm").unwrap();
    let mut worker = uct::Context::new(&config).unwrap().worker(Default::default()).unwrap();
    let (mut connections, mut request) = (Connections::default(), [0; 4096]);
    loop {
        let len = line.recv(&mut request).unwrap();
        let answer = match &request[..len] {
            b"pid" => std::process::id().to_le_bytes().into(),
            b"address" => worker.address().unwrap().as_bytes().to_vec(),
            [b'c', address @ ..] => {
                let peer = Address::from_bytes(address).unwrap();
                worker.connect(&peer).unwrap();
                let lanes = loop {
                    worker.progress(&mut connections);
                    match connections.0.iter().find(|it| it.peer == peer.id()) {
                        Some(connection) => break &connection.lanes,
                        None => std::thread::sleep(Duration::from_millis(1)),
                    }
                };
                vec![lanes.iter().any(|lane| lane.capabilities().transport == "cma").into()]
            }
            &[b'r', a, b, c, d] => {
                let remote = [RemoteIoVec { base: (&raw const WORD).addr(), len: 1 }];
                let pid = Pid::from_raw(i32::from_le_bytes([a, b, c, d]));
                let outcome = process_vm_readv(pid, &mut [IoSliceMut::new(&mut [0])], &remote);
                assert!(matches!(outcome, Ok(1) | Err(Errno::EPERM)), "{outcome:?}");
                vec![outcome.is_ok().into()]
            }
            _ => return,
        };
        line.send(&answer).unwrap();
    }
}

/// The test's end of the line to a process.
struct Process(UnixDatagram);

impl Process {
    fn new() -> (Self, UnixDatagram) {
        let (ours, theirs) = UnixDatagram::pair().unwrap();
        ours.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        (Self(ours), theirs)
    }

    fn ask(&self, request: &[u8]) -> Vec<u8> {
        let mut answer = [0; 4096];
        self.0.send(request).unwrap();
        let len = self.0.recv(&mut answer).unwrap();
        answer[..len].into()
    }

    /// Connects, and returns whether the two have cma.
    fn gets_cma_with(&self, other: &Self) -> bool {
        self.ask(&[b"c", &other.ask(b"address")[..]].concat()) == [1]
    }

    fn can_read(&self, other: &Self) -> bool {
        self.ask(&[b"r", &other.ask(b"pid")[..]].concat()) == [1]
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.send(b"quit");
    }
}

#[test]
#[ignore = "it needs Yama"]
fn cma_admits_the_descendants_of_the_nearest_common_ancestor_and_nobody_else() {
    assert_eq!(std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap(), "1\n");
    let [rank, sibling, twin, cousin, outsider, orphan] = [(); 6].map(|()| Process::new());
    launch(|| {
        launch(|| [&rank, &sibling, &twin].into_iter().for_each(|it| spawn(|| serve(&it.1))));
        spawn(|| serve(&cousin.1));
    });
    spawn(|| serve(&outsider.1));
    spawn(|| {
        spawn(|| {
            while getppid().as_raw() != 1 {
                std::thread::sleep(Duration::from_millis(1));
            }
            serve(&orphan.1)
        })
    });
    let [rank, sibling, twin, cousin, outsider, orphan] =
        [rank, sibling, twin, cousin, outsider, orphan].map(|(process, _)| process);
    let readers = || [&sibling, &cousin, &outsider, &orphan].map(|it| it.can_read(&rank));

    assert_eq!(readers(), [false; 4], "opening cma has admitted somebody");
    assert!(rank.gets_cma_with(&sibling));
    assert_eq!(readers(), [true, false, false, false]);
    assert!(rank.gets_cma_with(&cousin));
    assert_eq!(readers(), [true, true, false, false]);
    assert!(twin.gets_cma_with(&rank));
    assert_eq!(readers(), [true, true, false, false], "a nearer peer has shut out an earlier one");
    assert!(!rank.gets_cma_with(&orphan));
    assert_eq!(readers(), [true, true, false, false]);
}
