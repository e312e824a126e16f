//! A receive that is dropped gives its message or its bytes to the next one, in order.

use std::time::{Duration, Instant};

use rucx_tests::{Random, check, expect, jobs, pattern, until};
use ucp::{ANY, EXACT, Generic, Multi, Status, Unpack, Vectored, Worker, WorkerOptions};

use crate::support::{LARGE, Side, status};

const SIZES: [usize; 6] = [0, 8, 3000, 40_000, 300_000, LARGE];

/// It keeps nothing of what it unpacks.
struct Discard(usize);

impl Unpack for Discard {
    fn capacity(&self) -> usize {
        self.0
    }

    fn unpack(&mut self, _: usize, _: &[u8]) -> ucp::Result<()> {
        Ok(())
    }
}

fn parts(len: usize) -> Vectored<Vec<u8>> {
    Vectored::new([vec![], vec![0; len / 3], vec![], vec![0; len - len / 3], vec![]])
}

/// Progresses a worker a few times, so that an operation gets to any of its stages.
fn step(worker: &Worker, random: &mut Random) {
    for _ in 0..[0, 1, 2, 5, 30, 300][random.below(6)] {
        worker.progress();
    }
}

jobs! {
    fn tagged_receives_dropped_at_any_stage_lose_and_reorder_nothing(rank, ranks = 2) {
        const COUNT: u64 = 60;
        let (side, mut random) = (Side::by_address(rank), Random(1));
        let len = |tag| SIZES[Random(tag).below(SIZES.len())];
        for tag in 0..COUNT {
            let worker = &side.worker;
            if !side.is_first {
                let send = if tag % 3 == 0 { ucp::Endpoint::send_sync } else { ucp::Endpoint::send };
                drop(send(&side.endpoint, tag, pattern(tag, len(tag))).start());
                continue;
            }
            for _ in 0..3 {
                let plain = worker.recv(0, ANY, vec![0; LARGE]).start();
                step(worker, &mut random);
                let vectored = worker.recv(0, ANY, parts(LARGE)).start();
                let generic = worker.recv(0, ANY, Generic::new(Discard(LARGE))).start();
                step(worker, &mut random);
                match random.below(3) {
                    0 => drop((generic, vectored, plain)),
                    1 => drop((vectored, generic, plain)),
                    _ => {
                        // No later receive is left that could take a message which is given back.
                        generic.cancel();
                        vectored.cancel();
                        drop((plain, generic, vectored))
                    }
                }
            }
            let mut buffer = vec![0; len(tag)];
            assert_eq!(worker.recv(0, ANY, &mut buffer).wait().unwrap().tag, tag);
            check(tag, &buffer);
        }
        side.meet();
        assert_eq!(side.worker.probe(0, ANY), None);
    }

    fn a_message_that_is_given_back_keeps_its_place_among_other_tags(rank, ranks = 2) on [shm, tcp] {
        let side = Side::by_address(rank);
        let posted = [3, 1].map(|tag| side.worker.recv(tag, EXACT, vec![0; 8]).start());
        side.meet();
        (0..6).for_each(|tag| side.endpoint.send(tag, pattern(tag, 8)).wait().unwrap());
        side.sync();
        let unexpected = side.worker.recv(4, EXACT, vec![0; 8]).start();
        let probed = side.worker.take_message(2, EXACT).unwrap().recv(vec![0; 8]).start();
        drop((posted, probed, unexpected));
        for tag in 0..6 {
            assert_eq!(side.worker.probe(0, ANY).unwrap().tag, tag);
            expect(&side.worker, tag, 8);
        }
    }

    fn a_receive_that_waits_gets_it_and_hears_of_a_truncation(rank, ranks = 2) on [shm, tcp] {
        let side = Side::by_address(rank);
        for room in [100, 60] {
            let [first, second] = [room, 100].map(|len| side.worker.recv(1, EXACT, vec![0; len]).start());
            side.endpoint.send(1, pattern(1, 100)).wait().unwrap();
            until(&side.worker, || first.is_complete());
            drop(first);
            assert_eq!(second.matched().unwrap().len, 100);
            let (result, buffer) = second.wait();
            assert_eq!(status(result), if room == 100 { Status::Ok } else { Status::MessageTruncated });
            check(1, &buffer[..room]);
            side.meet();
        }
    }

    fn stream_receives_dropped_at_any_stage_leave_no_hole(rank, ranks = 2) {
        const TOTAL: usize = 4 << 20;
        for budget in ["256m", "100k"] {
            let ((worker, endpoint), mut random) =
                (rank.pair_with(&[("UNEXPECTED_BUDGET", budget)]), Random(2));
            let (bytes, mut read) = (pattern(7, TOTAL), Vec::new());
            if rank.index == 1 {
                bytes.chunks(33_333).for_each(|piece| endpoint.stream_send(piece).wait().unwrap());
            }
            while rank.index == 0 && read.len() < TOTAL {
                let mut len = || 1 + random.below(100_000);
                let some = endpoint.stream_recv(vec![0; len()]).start();
                let all = endpoint.stream_recv_all(parts(len())).start();
                let generic = endpoint.stream_recv(Generic::new(Discard(len()))).start();
                let mut buffer = vec![0; len()];
                step(&worker, &mut random);
                match random.below(3) {
                    0 => drop((some, all, generic)),
                    1 => drop((generic, all, some)),
                    _ => drop((all, some, generic)),
                }
                match endpoint.take_stream_data().unwrap() {
                    Some(data) if data.len() % 2 == 0 => read.extend_from_slice(&data),
                    data => {
                        read.extend_from_slice(data.as_deref().unwrap_or_default());
                        if read.len() < TOTAL {
                            let len = endpoint.stream_recv(&mut buffer).wait().unwrap();
                            read.extend_from_slice(&buffer[..len]);
                        }
                    }
                }
            }
            assert!(rank.index == 1 || read == bytes);
            rank.progress_barrier(&worker);
        }
    }

    fn a_stream_receive_that_has_later_bytes_starts_again(rank, ranks = 2) on [shm, tcp] {
        let side = Side::by_address(rank);
        let [first, second] = [4, 8].map(|len| side.endpoint.stream_recv_all(parts(len)).start());
        side.endpoint.stream_send("abcdef").wait().unwrap();
        side.sync();
        drop(first);
        side.endpoint.stream_send("gh").wait().unwrap();
        assert_eq!(second.wait().1.parts().concat(), b"abcdefgh");
        side.meet();
    }

    fn a_deadline_loses_nothing(rank, ranks = 2) {
        let side = Side::by_address(rank);
        for tag in 0..10 {
            if !side.is_first {
                side.endpoint.send(tag, pattern(tag, LARGE)).wait().unwrap();
                continue;
            }
            let attempt = || {
                let deadline = Instant::now() + Duration::from_micros(200);
                side.worker.recv(0, ANY, vec![0; LARGE]).start().wait_until(deadline).into_result().ok()
            };
            let (received, buffer) = std::iter::repeat_with(attempt).flatten().next().unwrap();
            assert_eq!(received.tag, tag);
            check(tag, &buffer);
        }
        side.meet();
    }

    fn select_and_timeout_lose_nothing_under_tokio(rank, ranks = 2) {
        const COUNT: u64 = 300;
        let len = |tag| SIZES[1..5][Random(tag).below(4)];
        let worker = Worker::<Multi>::new(&rank.context(), WorkerOptions::default().wakeup(true)).unwrap();
        let endpoint = rank.endpoints(&worker).swap_remove(1 - rank.index);
        let stream: Vec<u8> = (0..COUNT).flat_map(|tag| pattern(tag, 1000)).collect();
        if rank.index == 1 {
            for (tag, piece) in (0..).zip(stream.chunks(1000)) {
                endpoint.send(tag, pattern(tag, len(tag))).wait().unwrap();
                endpoint.stream_send(piece).wait().unwrap();
                std::thread::sleep(Duration::from_micros(300));
            }
            return rank.progress_barrier(&worker);
        }
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        runtime.unwrap().block_on(async {
            let driver = tokio::spawn(worker.drive().unwrap());
            let (mut tick, mut next, mut read) = (tokio::time::interval(Duration::from_millis(1)), 0, vec![]);
            while next < COUNT || read.len() < stream.len() {
                let bytes = tokio::time::timeout(Duration::from_micros(100), endpoint.stream_recv_all(vec![0; 1500]));
                tokio::select! {
                    _ = tick.tick() => {}
                    (received, buffer) = worker.recv(0, ANY, vec![0; 300_000]).start() => {
                        assert_eq!(received.unwrap().tag, next);
                        check(next, &buffer[..len(next)]);
                        next += 1;
                    }
                    Ok((len, buffer)) = bytes => read.extend_from_slice(&buffer[..len.unwrap()]),
                }
            }
            assert!(read == stream);
            driver.abort();
        });
        rank.progress_barrier(&worker);
    }
}
