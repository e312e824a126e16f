//! Each thing that a peer can make a worker hold has a limit, and an honest peer never meets it.

use std::time::{Duration, Instant};

use rucx_tests::{Heap, jobs};
use ucp::{ANY, Access, EXACT, Status};

use super::*;

/// What docs/security.md states.
const MOST_OUTSTANDING: u64 = 1 << 18;
const MOST_HELD: u64 = 1 << 19;
const MOST_CHANNELS: u64 = 1 << 16;
const REGION: usize = 1 << 20;

/// Sends what `message` makes of a count and a region, until the victim refuses at about `limit`.
fn flood(rank: &Rank, limit: u64, message: impl Fn(u64, [u64; 2]) -> (u8, Vec<u64>)) {
    let context = rank.context();
    let (worker, memory) =
        (context.worker().unwrap(), context.register(vec![0; REGION], Access::ReadWrite).unwrap());
    worker.set_am_handler(0, drop);
    let mut liar = Liar::new(&uct::Context::new(rank.config.as_ucs()).unwrap(), &worker);
    let region =
        [liar.endpoint.unpack_key(&memory.pack_key()).unwrap().region_id(), memory.address()];
    let (before, mut sent) = (Heap::bytes(), 0);
    // Over TCP, a sender that reads nothing does not get far.
    let listens = rank.setup.transport != "shm";
    until(&worker, || {
        for _ in 0..100 {
            let (kind, words) = message(sent + 1, region);
            sent += u64::from(liar.say(kind, &words, &[]));
        }
        listens.then(|| liar.listen());
        assert!(sent < 2 * limit + 100_000, "the flood goes on");
        assert!(Heap::bytes() < before + 1024 * limit as usize, "{} bytes", Heap::bytes());
        liar.endpoint.status().is_err()
    });
    assert!(sent > limit, "refused after {sent}");
    assert_eq!(liar.verdict().status(), Status::ExceedsLimit);
    assert_eq!(worker.probe(0, ANY), None);
    assert_still_works(rank, &worker);
}

/// `target` is the tag, or the region and the address, if the class has those.
fn offer(class: u64, channel: u64, id: u64, target: &[u64]) -> (u8, Vec<u64>) {
    (START, [&[class | IS_RENDEZVOUS, channel, REGION as u64, id], target, &[0, 0]].concat())
}

jobs! {
    fn answers_that_are_never_read(rank, ranks = 1) on [shm] {
        flood(rank, MOST_HELD, |id, _| (NOTE, vec![FLUSH.into(), id, 0]));
    }

    fn offers_that_are_never_received(rank, ranks = 1) on [tcp, shm] {
        flood(rank, MOST_HELD, |id, _| offer(0, 0, id, &[id]));
    }

    fn offers_after_a_window_that_the_peer_has_only_claimed(rank, ranks = 1) on [shm] {
        flood(rank, MOST_HELD, |id, _| match id {
            1 => (NOTE, vec![22, u32::MAX.into()]),
            _ => offer(0, 0, id, &[id]),
        });
    }

    fn offers_on_a_stream_that_is_never_read(rank, ranks = 1) on [shm] {
        flood(rank, MOST_HELD, |id, _| offer(2, 0, id, &[]));
    }

    fn puts_whose_data_never_comes(rank, ranks = 1) on [shm] {
        flood(rank, MOST_HELD - 1, |id, target| offer(3, 0, id, &target));
    }

    fn gets_whose_data_is_never_read(rank, ranks = 1) on [shm_without_cma] {
        flood(rank, MOST_HELD, |id, [region, address]| {
            (NOTE, vec![GET.into(), id, region, address, REGION as u64])
        });
    }

    fn endpoints_for_replies(rank, ranks = 1) on [shm] {
        flood(rank, MOST_CHANNELS, |id, _| offer(1 | HAS_OPTION, id, id, &[]));
    }

    fn endpoints_for_streams(rank, ranks = 1) on [shm] {
        flood(rank, MOST_CHANNELS, |id, _| offer(2, id, id, &[]));
    }

    fn an_honest_sender_waits_before_the_limit(rank, ranks = 1, UNEXPECTED_BUDGET = 0) on [shm] {
        const COUNT: u64 = MOST_HELD + 1000;
        let context = rank.context();
        let [sender, receiver] = [(); 2].map(|()| context.worker().unwrap());
        let endpoint = sender.endpoint(&receiver.address().unwrap()).unwrap();
        let sends: Vec<_> = (0..COUNT).map(|tag| endpoint.send(tag, "").start()).collect();
        let has_come = |tag| sender.progress() == 0 && receiver.probe(tag, EXACT).is_some();
        until(&receiver, || has_come(MOST_OUTSTANDING - 1));
        let start = Instant::now();
        until(&receiver, || has_come(MOST_OUTSTANDING) || start.elapsed() > Duration::from_millis(20));
        assert_eq!(receiver.probe(MOST_OUTSTANDING, EXACT), None);
        let mut next = 0;
        until(&receiver, || {
            sender.progress();
            while let Some(message) = receiver.take_message(0, ANY) {
                assert_eq!(message.matched().tag, next);
                next += 1;
            }
            sends[sends.len() - 1].is_complete()
        });
        assert_eq!(next, COUNT);
        sends.into_iter().for_each(|send| send.wait().0.unwrap());
    }
}
