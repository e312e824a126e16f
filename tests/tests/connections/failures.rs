//! A peer that is killed fails what depends on it and nothing else. One that is stopped fails nothing.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rucx_tests::{Heap, Rank, expect, jobs, pattern, signal, until};
use ucp::{ANY, EXACT, Endpoint, Generic, Pack, Status};

const LEN: usize = 8 << 20;

/// A message whose sender dies halfway through it.
struct Fatal<'a>(&'a Rank);

impl Pack for Fatal<'_> {
    fn packed_len(&self) -> usize {
        LEN
    }

    fn pack(&mut self, offset: usize, target: &mut [u8]) -> ucp::Result<usize> {
        if offset > LEN / 2 {
            self.0.die();
        }
        Ok(target.len())
    }
}

/// When rank 0 posts a receive for the message that rank 1 dies over.
#[derive(PartialEq)]
enum Receive {
    Never,
    Before,
    After,
}

/// Rank 1 runs `victim` and dies, with unmatched sends of rank 0 outstanding. Rank 0 must then still
/// work with rank 2.
fn survive(rank: &Rank, when: Receive, victim: impl FnOnce(&Endpoint)) {
    let worker = rank.context().worker().unwrap();
    let endpoints = rank.endpoints(&worker);
    endpoints.iter().for_each(|endpoint| _ = endpoint.describe().unwrap());
    let errors = Rc::new(RefCell::new(Vec::new()));
    for (index, endpoint) in endpoints.iter().enumerate() {
        let errors = errors.clone();
        endpoint.set_error_handler(move |error| errors.borrow_mut().push((index, error)));
    }
    let before = Heap::bytes();
    let sends = (rank.index == 0)
        .then(|| [8, LEN].map(|len| endpoints[1].send_sync(9, vec![0; len]).start()));
    let post = || worker.recv(1, EXACT, vec![0; LEN]).start();
    let early = (rank.index == 0 && when == Receive::Before).then(post);
    rank.progress_barrier(&worker);
    if rank.index == 1 {
        victim(&endpoints[0]);
        rank.die();
    }
    if let Some(sends) = sends {
        until(&worker, || !errors.borrow().is_empty());
        let error = errors.borrow()[0].1.clone();
        assert_eq!(error.status(), Status::ConnectionReset, "{error}");
        assert!(sends.iter().all(|send| send.is_complete()));
        sends.into_iter().for_each(|send| assert_eq!(send.wait().0, Err(error.clone())));
        if let Some(receive) = early.or_else(|| (when == Receive::After).then(post)) {
            assert!(receive.is_complete());
            assert_eq!(receive.wait().0.unwrap_err().status(), Status::ConnectionReset);
        }
        assert_eq!(worker.probe(0, ANY), None);
        assert!(Heap::bytes() < before + LEN / 2, "the message's memory was not freed");
        assert_eq!(endpoints[1].send(1, "late").wait(), Err(error.clone()));
        assert_eq!(endpoints[1].close().wait(), Err(error));
    }
    rank.barrier();
    let send = endpoints[2 - rank.index].send(7, pattern(7, 1 << 20)).start();
    expect(&worker, 7, 1 << 20);
    send.wait().0.unwrap();
    until(&worker, || !errors.borrow().is_empty());
    assert_eq!(errors.borrow().iter().map(|error| error.0).collect::<Vec<_>>(), [1]);
    rank.barrier();
}

fn die_halfway(rank: &Rank, when: Receive) {
    survive(rank, when, |to| to.send(1, Generic::new(Fatal(rank))).wait().unwrap());
}

jobs! {
    fn a_peer_is_killed_while_idle(rank, ranks = 3) {
        survive(rank, Receive::Never, |_| {});
    }

    fn a_peer_is_killed_between_the_fragments_of_an_expected_message(
        rank, ranks = 3, RNDV_THRESH = "inf"
    ) {
        die_halfway(rank, Receive::Before);
    }

    fn a_peer_is_killed_between_the_fragments_of_an_unexpected_message(
        rank, ranks = 3, RNDV_THRESH = "inf"
    ) {
        die_halfway(rank, Receive::Never);
    }

    fn a_peer_is_killed_in_the_middle_of_a_rendezvous(rank, ranks = 3, RNDV_THRESH = "1k") {
        die_halfway(rank, Receive::Before);
    }

    fn a_peer_is_killed_after_it_has_made_an_offer(rank, ranks = 3, RNDV_THRESH = "1k") {
        survive(rank, Receive::After, |to| {
            std::mem::forget(to.send(1, vec![1; LEN]).start());
            to.flush().wait().unwrap();
        });
    }

    fn a_stopped_peer_is_not_declared_dead(
        rank, ranks = 2, RNDV_THRESH = "inf", TCP_KEEPIDLE = "1s", TCP_KEEPINTVL = "1s", TCP_KEEPCNT = 1
    ) on [shm, tcp] {
        let (worker, endpoint) = rank.pair();
        let pids = rank.gather(&std::process::id().to_le_bytes());
        let pid = u32::from_le_bytes(pids[1][..].try_into().unwrap());
        if rank.index == 1 {
            (0..400).for_each(|tag| expect(&worker, tag, 30_000));
        } else {
            let send = |tag| endpoint.send(tag, pattern(tag, 30_000)).start();
            // These earn the credit with which the rest fill the buffers.
            (0..200).for_each(|tag| send(tag).wait().0.unwrap());
            signal(pid, libc::SIGSTOP);
            let (sends, start): (Vec<_>, _) = ((200..400).map(send).collect(), Instant::now());
            until(&worker, || {
                std::thread::sleep(Duration::from_millis(1));
                start.elapsed() > Duration::from_millis(2500)
            });
            signal(pid, libc::SIGCONT);
            assert_eq!(endpoint.status(), Ok(()));
            sends.into_iter().for_each(|send| send.wait().0.unwrap());
        }
        rank.progress_barrier(&worker);
    }
}
