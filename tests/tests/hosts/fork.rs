//! The child of a fork gets errors from what it inherits, may make its own, and cannot harm its parent.

use std::panic::AssertUnwindSafe;
use std::time::Instant;

use rucx_tests::{Rank, check, expect, pattern};
use ucp::{Access, EXACT, Error, Status};

use crate::steps::{LARGE, SECOND, Side, at};
use crate::world::within;

/// In the parent, returns the child's id.
fn fork() -> Option<i32> {
    // SAFETY: the other threads are the library's, and one that only waits.
    Some(unsafe { libc::fork() }).filter(|&child| child != 0)
}

fn end_child(body: impl FnOnce()) -> ! {
    let has_failed = std::panic::catch_unwind(AssertUnwindSafe(body)).is_err();
    // SAFETY: the process ends here.
    unsafe { libc::_exit(has_failed.into()) }
}

fn join(child: i32) {
    let mut status = -1;
    // SAFETY: the status outlives the call.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
}

#[track_caller]
fn refused<T: std::fmt::Debug>(outcome: Result<T, Error>) {
    let error = outcome.unwrap_err();
    assert!(error.status() == Status::Unsupported && error.to_string().contains("fork"), "{error}");
}

/// Rank 0 forks with traffic under way and waiting in both directions.
fn use_and_drop_everything(rank: &Rank, transports: &[&str]) {
    let side = Side::new(rank);
    let Side { context, worker, .. } = &side;
    let endpoint = side.pair(transports);
    let (addresses, peer) = (rank.addresses(worker), 1 - rank.index);
    let memory = context.allocate(4096, Access::ReadWrite).unwrap();
    memory.write(0, &pattern(9, 4096)).unwrap();
    let key = endpoint.unpack_key(&rank.gather(&memory.pack_key())[peer]).unwrap();
    let mut listener = worker.listen(at(&format!("127.0.0.1:700{}", rank.index))).unwrap();
    side.meet();
    let send = endpoint.send(50, pattern(50, LARGE)).start();
    let [receive, other] = [51, 52].map(|tag| worker.recv(tag, EXACT, vec![0; 8]).start());
    rank.barrier();
    endpoint.send(53, pattern(53, 8)).wait().unwrap();
    rank.barrier();
    match (rank.index == 0).then(fork) {
        Some(None) => end_child(move || {
            refused(endpoint.try_send(54, b"the child"));
            refused(endpoint.send(54, "the child").wait());
            refused(endpoint.put(&[0; 8], key.address(), &key).wait());
            refused(side.worker.recv(53, EXACT, &mut [0; 8]).wait());
            refused(endpoint.flush().wait().or(endpoint.close().wait()));
            refused(endpoint.describe());
            refused(side.worker.address());
            refused(side.worker.endpoint(&addresses[1]));
            refused(side.worker.wait(None));
            refused(side.context.worker());
            refused(side.context.allocate(8, Access::Read));
            assert_eq!(side.worker.progress(), 0);
            refused(send.wait().0);
            refused(side.worker.block_on(receive).0);
            endpoint.abort();
            let own = Side::new(rank);
            drop((other, key, memory, listener, endpoint, side));
            let endpoint = own.worker.endpoint(&addresses[1]).unwrap();
            endpoint.send_sync(55, pattern(55, LARGE)).wait().unwrap();
            assert_eq!(endpoint.describe().unwrap().transports, transports);
        }),
        Some(Some(child)) => join(child),
        None => expect(worker, 55, LARGE),
    }
    side.meet();
    [51, 52].into_iter().for_each(|tag| endpoint.send(tag, pattern(tag, 8)).wait().unwrap());
    [(51, receive), (52, other)].into_iter().for_each(|(tag, it)| check(tag, &it.wait().1));
    [(50, LARGE), (53, 8)].into_iter().for_each(|(tag, len)| expect(worker, tag, len));
    send.wait().0.unwrap();
    check(9, &endpoint.get(vec![0; 4096], key.address(), &key).start().wait().1);
    let client = worker.connect(at(&format!("127.0.0.1:700{peer}"))).unwrap();
    let _server = worker.block_on(listener.next()).accept().unwrap();
    side.talk(&client, peer);
    side.meet();
    assert_eq!(worker.probe(0, ucp::ANY), None);
}

/// Rank 1 dies, and leaves a child that sleeps until the scene ends.
fn leave_an_orphan(rank: &Rank, transports: &[&str]) {
    let side = Side::new(rank);
    let endpoint = side.pair(transports);
    let _listener = (rank.index == 1).then(|| side.worker.listen(at("127.0.0.1:7000")).unwrap());
    if rank.index == 1 && fork().is_none() {
        // SAFETY: the job waits for the end of this stream, and nothing here uses it again.
        unsafe { libc::close(libc::STDERR_FILENO) };
        end_child(|| std::thread::sleep(120 * SECOND));
    }
    rank.barrier();
    if rank.index == 1 {
        rank.die();
    }
    let start = Instant::now();
    assert_eq!(side.sleep_until_failure(&endpoint).0.status(), Status::ConnectionReset);
    within(start, SECOND);
    rucx_tests::until(&side.worker, || side.worker.listen(at("127.0.0.1:7000")).is_ok());
}

scenes! {
    fn a_child_uses_and_drops_all_that_it_inherits(rank) in "", ["here", "here"] => {
        use_and_drop_everything(rank, &["shm", "cma"]);
    }

    fn so_it_does_over_tcp(rank, TLS = "tcp") in "", ["here", "here"] => {
        use_and_drop_everything(rank, &["tcp"]);
    }

    fn a_child_neither_hides_its_parents_death_nor_keeps_its_port(rank) in "", ["here", "here"] => {
        leave_an_orphan(rank, &["shm", "cma"]);
    }

    fn nor_does_it_over_tcp(rank, TLS = "tcp") in "", ["here", "here"] => {
        leave_an_orphan(rank, &["tcp"]);
    }

    fn children_start_afresh_whatever_other_threads_were_doing(rank) in "", ["here"] => {
        let to_itself = || {
            let side = Side::with(rank, rank.config.clone().set("TLS", "shm,tcp").unwrap(), true);
            side.talk(&side.worker.endpoint(&side.worker.address().unwrap()).unwrap(), 0);
        };
        to_itself();
        let (stop, stopped) = std::sync::mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while stopped.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty) {
                    rank.context().worker().unwrap().address().unwrap();
                }
            });
            (0..10).for_each(|_| join(fork().unwrap_or_else(|| end_child(to_itself))));
            drop(stop);
        });
    }
}
