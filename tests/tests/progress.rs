//! What has been started finishes while the applications are away. A rank in `barrier` makes no call
//! of the library.

use std::cell::Cell;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use rucx_tests::{Rank, check, expect, jobs, pattern, until};
use ucp::{
    Access, AtomicOp, Context, EXACT, Endpoint, Generic, Memory, Pack, RemoteKey, Status, Unpack,
    Worker, WorkerOptions,
};

const LARGE: usize = 3 << 20;
/// Longer than the service thread ever waits before it takes over.
const LONG: Duration = Duration::from_millis(150);

/// Progresses for so long that the service thread hardly watches any more.
fn poll_for_long(worker: &Worker) {
    let start = Instant::now();
    until(worker, || start.elapsed() > LONG);
}

/// A connected pair, each with a region in its heap and the key of the other's.
fn pair(rank: &Rank) -> (Worker, Endpoint, Memory, RemoteKey) {
    let context = rank.context();
    let (worker, memory) =
        (context.worker().unwrap(), context.register(vec![0; LARGE], Access::ReadWrite).unwrap());
    let endpoint = rank.endpoints(&worker).swap_remove(1 - rank.index);
    assert_eq!(endpoint.describe().unwrap().transports[0], rank.setup.transport);
    let key = endpoint.unpack_key(&rank.gather(&memory.pack_key())[1 - rank.index]).unwrap();
    (worker, endpoint, memory, key)
}

/// How often this process's service threads have gone to sleep.
fn service_sleeps() -> u64 {
    let sleeps = std::fs::read_dir("/proc/self/task").unwrap().filter_map(|task| {
        let status = std::fs::read_to_string(task.ok()?.path().join("status")).ok()?;
        let count =
            status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"))?;
        status.contains("rucx-service").then(|| count.trim().parse::<u64>().unwrap())
    });
    sleeps.reduce(|sum, count| sum + count).expect("there is no service thread")
}

/// Returns once no service thread has been woken for longer than the period of any keepalive here.
fn await_sleep() {
    let start = Instant::now();
    while {
        let before = service_sleeps();
        thread::sleep(6 * LONG);
        service_sleeps() != before
    } {
        assert!(start.elapsed() < Duration::from_secs(20), "the service thread is still woken");
    }
}

fn falls_asleep(rank: &Rank, (worker, endpoint): (Worker, Endpoint)) {
    for tag in 0..2 {
        endpoint.send(tag, pattern(tag, 100)).wait().unwrap();
        expect(&worker, tag, 100);
        let _receive = worker.recv(2, EXACT, vec![0]).start();
        worker.descriptor().into_iter().for_each(|_| arm(&worker));
        await_sleep();
        rank.barrier();
    }
}

/// A worker that can sleep, in a context of its own.
fn sleeper(rank: &Rank) -> Worker {
    let context = Context::with_config(&rank.config).unwrap();
    Worker::new(&context, WorkerOptions::default().wakeup(true)).unwrap()
}

fn is_woken(worker: &Worker, within: Duration) -> bool {
    let fd = worker.descriptor().unwrap().as_raw_fd();
    let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    // SAFETY: the entry outlives the call.
    unsafe { libc::poll(&mut entry, 1, within.as_millis() as i32) == 1 }
}

fn arm(worker: &Worker) {
    while worker.progress() > 0 || !worker.arm().unwrap() {}
}

/// Checks on which thread it is called.
struct OnThread(ThreadId, Vec<u8>);

impl Pack for OnThread {
    fn packed_len(&self) -> usize {
        self.1.len()
    }

    fn pack(&mut self, offset: usize, room: &mut [u8]) -> ucp::Result<usize> {
        assert_eq!(thread::current().id(), self.0);
        room.copy_from_slice(&self.1[offset..][..room.len()]);
        Ok(room.len())
    }
}

impl Unpack for OnThread {
    fn capacity(&self) -> usize {
        LARGE
    }

    fn unpack(&mut self, _: usize, bytes: &[u8]) -> ucp::Result<()> {
        assert_eq!(thread::current().id(), self.0);
        self.1.extend(bytes);
        Ok(())
    }
}

jobs! {
    fn accesses_are_served_by_an_owner_that_is_away(rank, ranks = 2) {
        let (worker, endpoint, memory, key) = pair(rank);
        for (round, len) in [8, 5000, LARGE - 8, 8].into_iter().enumerate() {
            if round % 2 == 1 {
                poll_for_long(&worker);
            }
            rank.barrier();
            if rank.index == 0 {
                let (place, mut copy) = (key.address() + 8, vec![0; len]);
                endpoint.put(pattern(round as u64, len), place, &key).wait().unwrap();
                endpoint.flush().wait().unwrap();
                endpoint.get(&mut copy, place, &key).wait().unwrap();
                check(round as u64, &copy);
                let old = endpoint.atomic_fetch(AtomicOp::Xor, 1u64 << round, key.address(), &key);
                assert_eq!(old.wait().unwrap(), (1 << round) - 1);
            }
            rank.barrier();
        }
        assert_eq!(memory.atomic_u64(0).unwrap().load(Ordering::Acquire), 15 * rank.index as u64);
    }

    fn two_ranks_that_spin_on_their_own_memory_take_turns(rank, ranks = 2) {
        let (_worker, endpoint, memory, key) = pair(rank);
        let word = memory.atomic_u64(0).unwrap();
        for turn in 1..100u64 {
            if turn % 2 == rank.index as u64 {
                drop(endpoint.put(turn.to_ne_bytes().to_vec(), key.address(), &key).start());
            } else {
                while word.load(Ordering::Acquire) != turn {
                    thread::yield_now();
                }
            }
        }
        rank.barrier();
    }

    fn a_first_message_and_a_burst_leave_a_sender_that_is_away(rank, ranks = 2) {
        let worker = rank.context().worker().unwrap();
        let endpoint = rank.endpoints(&worker).swap_remove(1 - rank.index);
        for count in [1, 3000, 100] {
            poll_for_long(&worker);
            let len = |tag| 1 + tag as usize * 37 % 2000;
            let send = |tag| endpoint.send(tag, pattern(tag, len(tag))).start();
            let sends: Vec<_> = (0..count).filter(|_| rank.index == 0).map(send).collect();
            (0..count).filter(|_| rank.index == 1).for_each(|tag| expect(&worker, tag, len(tag)));
            rank.barrier();
            sends.into_iter().for_each(|send| send.wait().0.unwrap());
        }
    }

    fn a_large_message_moves_while_either_side_or_both_are_away(rank, ranks = 2) {
        let (worker, endpoint) = rank.pair();
        for (tag, waits) in (1..).zip([[true, false], [false, true], [false, false]]) {
            let mut buffer = vec![0; LARGE];
            let last = buffer.as_ptr().wrapping_add(LARGE - 1);
            worker.scope(|scope| {
                let data = pattern(tag, LARGE);
                let receive = (rank.index == 1).then(|| worker.recv(tag, EXACT, &mut buffer).start_in(scope));
                rank.barrier();
                let send = (rank.index == 0).then(|| endpoint.send(tag, data.clone()).start());
                let is_done = || {
                    send.as_ref().is_none_or(|it| it.is_complete())
                        && receive.as_ref().is_none_or(|it| it.is_complete())
                };
                if waits[rank.index] {
                    until(&worker, is_done);
                } else if rank.index == 1 && waits == [false; 2] {
                    assert_ne!(data[LARGE - 1], 0);
                    // SAFETY: the byte is in the buffer, which only the library's copies touch meanwhile.
                    while unsafe { last.read_volatile() } == 0 {
                        thread::yield_now();
                    }
                }
                rank.barrier();
                until(&worker, is_done);
                Ok(())
            }).unwrap();
            if rank.index == 1 {
                check(tag, &buffer);
            }
        }
        rank.progress_barrier(&worker);
    }

    fn handlers_and_unpack_functions_wait_for_the_applications_call(rank, ranks = 2) {
        let (worker, endpoint) = rank.pair();
        let handled = Rc::new(Cell::new(0));
        let count = handled.clone();
        worker.set_am_handler(1, move |_| count.set(count.get() + 1));
        for (tag, len) in [(1, 100), (2, LARGE)] {
            let sink = Generic::new(OnThread(thread::current().id(), Vec::new()));
            let receive = (rank.index == 1).then(|| worker.recv(tag, EXACT, sink).start());
            rank.barrier();
            if rank.index == 0 {
                endpoint.am_send(1, b"", b"").wait().unwrap();
                endpoint.send(tag, pattern(tag, len)).wait().unwrap();
            }
            if let Some(receive) = receive {
                thread::sleep(LONG);
                assert_eq!(handled.get(), tag - 1);
                let (received, sink) = receive.wait();
                assert_eq!(received.unwrap().len, len);
                check(tag, &sink.into_inner().1);
                until(&worker, || handled.get() == tag);
            }
            rank.progress_barrier(&worker);
        }
    }

    fn requests_with_generic_datatypes_hold_up_no_access_and_no_receive(rank, ranks = 2) {
        let (worker, endpoint, _memory, key) = pair(rank);
        let on_thread = |bytes| Generic::new(OnThread(thread::current().id(), bytes));
        for (tag, len) in [(1, 100), (2, 70_000), (3, LARGE)] {
            let receive = (rank.index == 1).then(|| worker.recv(tag, EXACT, on_thread(Vec::new())).start());
            let send = (rank.index == 1).then(|| endpoint.send(tag, on_thread(pattern(tag, LARGE))).start());
            rank.barrier();
            let answer = (rank.index == 0).then(|| {
                let answer = worker.recv(tag, EXACT, vec![0; LARGE]).start();
                endpoint.send_sync(tag, pattern(tag, len)).wait().unwrap();
                endpoint.get(&mut vec![0; len], key.address(), &key).wait().unwrap();
                answer
            });
            rank.barrier();
            if let Some((receive, send)) = receive.zip(send) {
                check(tag, &receive.wait().1.into_inner().1);
                send.wait().0.unwrap();
            }
            answer.into_iter().for_each(|answer| check(tag, &answer.wait().1));
            rank.progress_barrier(&worker);
        }
    }

    fn a_long_or_dropped_generic_receive_holds_up_nothing(rank, ranks = 2) {
        let (worker, endpoint, _memory, key) = pair(rank);
        let sink = || Generic::new(OnThread(thread::current().id(), Vec::new()));
        for (count, is_dropped) in [(30, false), (1, true)] {
            let post = |tag| worker.recv(tag, EXACT, sink()).start();
            let send = |tag| endpoint.send(tag, pattern(tag, LARGE)).start();
            let sends: Vec<_> = (0..count).filter(|_| rank.index == 0).map(send).collect();
            let mut receives = Vec::new();
            if rank.index == 1 {
                until(&worker, || worker.probe(count - 1, EXACT).is_some());
                receives.extend((0..count).map(post));
                receives.retain(|_| !is_dropped);
            } else {
                sends.into_iter().for_each(|send| send.wait().0.unwrap());
                endpoint.atomic_fetch(AtomicOp::Add, 1u64, key.address(), &key).wait().unwrap();
            }
            rank.barrier();
            (0..).zip(receives).for_each(|(tag, it)| check(tag, &it.wait().1.into_inner().1));
            if rank.index == 1 && is_dropped {
                expect(&worker, 0, LARGE);
            }
            rank.progress_barrier(&worker);
        }
    }

    /// The service thread leaves a worker alone that keeps an eighth of its memory for an unpack function.
    fn an_unmap_ends_an_access_although_nothing_moves_by_itself(rank, ranks = 2) on [no_rdma, shm_without_cma, tcp] {
        const LEN: usize = 80 << 20;
        struct Discard;
        impl Unpack for Discard {
            fn capacity(&self) -> usize {
                LEN
            }

            fn unpack(&mut self, _: usize, _: &[u8]) -> ucp::Result<()> {
                Ok(())
            }
        }
        let (context, mut bytes) = (rank.context(), vec![1u8; LEN]);
        let worker = context.worker().unwrap();
        let endpoint = rank.endpoints(&worker).swap_remove(1 - rank.index);
        // SAFETY: the bytes are not used until the region is dropped.
        let memory = unsafe { context.register_raw(&raw mut bytes[..], Access::ReadWrite) }.unwrap();
        let key = endpoint.unpack_key(&rank.gather(&memory.pack_key())[1 - rank.index]).unwrap();
        let receive = (rank.index == 1).then(|| {
            let limit = libc::rlimit { rlim_cur: 512 << 20, rlim_max: 512 << 20 };
            // SAFETY: the limit outlives the call.
            assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_DATA, &limit) }, 0);
            worker.recv(1, EXACT, Generic::new(Discard)).start()
        });
        rank.barrier();
        if let Some(receive) = receive {
            thread::sleep(4 * LONG);
            drop(memory);
            bytes.fill(3);
            receive.wait().0.unwrap();
        } else {
            // The get's answer and the message move at the same time, and the get is the slower.
            let send = endpoint.send(1, vec![0; LEN]).start();
            let gets = [(); 4].map(|()| endpoint.get(vec![0; LEN], key.address(), &key).start());
            for (outcome, got) in gets.map(|get| get.wait()) {
                assert!(!got.contains(&3) && (outcome.is_err() || !got.contains(&0)));
            }
            send.wait().0.unwrap();
        }
        rank.progress_barrier(&worker);
    }

    fn a_scope_that_fails_ends_its_flush_although_it_runs_no_callback(rank, ranks = 2) {
        let (worker, endpoint, _memory, key) = pair(rank);
        for flushes_all in [false, true] {
            drop(endpoint.get(vec![0; 8], key.address(), &key).start());
            thread::sleep(LONG);
            let outcome: ucp::Result<()> = worker.scope(|scope| {
                drop(if flushes_all { worker.flush() } else { endpoint.flush() }.start_in(scope));
                Err(Status::NoProgress.into())
            });
            assert_eq!(outcome.unwrap_err().status(), Status::NoProgress);
        }
        rank.progress_barrier(&worker);
    }

    fn a_flush_fails_if_a_get_cannot_be_unpacked_later(rank, ranks = 2) {
        struct Refusal;
        impl Unpack for Refusal {
            fn capacity(&self) -> usize {
                100
            }

            fn unpack(&mut self, _: usize, _: &[u8]) -> ucp::Result<()> {
                Err(Status::Rejected.into())
            }
        }
        let (worker, endpoint, _memory, key) = pair(rank);
        drop(endpoint.get(Generic::new(Refusal), key.address(), &key).start());
        let flush = endpoint.flush().start();
        thread::sleep(LONG);
        assert_eq!(flush.wait().0.unwrap_err().status(), Status::Rejected);
        rank.progress_barrier(&worker);
    }

    fn a_tagged_message_is_not_seen_before_the_handler_of_an_earlier_one(rank, ranks = 2) {
        let (worker, endpoint) = rank.pair();
        let handled = Rc::new(Cell::new(0));
        let count = handled.clone();
        worker.set_am_handler(1, move |_| count.set(count.get() + 1));
        let ways = [8, 3000, LARGE].into_iter().flat_map(|len| (0..3).map(move |way| (len, way)));
        for (tag, (len, way)) in (1..).zip(ways) {
            let sends = (rank.index == 0).then(|| {
                (endpoint.am_send(1, b"", "").start(), endpoint.send(tag, pattern(tag, len)).start())
            });
            rank.barrier();
            if rank.index == 1 {
                thread::sleep(LONG / 2);
                let receive = (way == 0).then(|| worker.recv(tag, EXACT, vec![0; len]).start());
                let mut message = None;
                until(&worker, || match &receive {
                    Some(receive) => receive.is_complete(),
                    None if way == 1 => worker.probe(tag, EXACT).is_some(),
                    None => worker.take_message(tag, EXACT).map(|it| message = Some(it)).is_some(),
                });
                assert_eq!(handled.get(), tag, "{len} bytes, way {way}");
                match (receive, message) {
                    (Some(receive), _) => check(tag, &receive.wait().1),
                    (_, Some(message)) => check(tag, &message.recv(vec![0; len]).start().wait().1),
                    _ => expect(&worker, tag, len),
                }
            }
            rank.progress_barrier(&worker);
            drop(sends);
        }
    }

    /// A loop that probes, progresses and arms would otherwise sleep on a message that it has.
    fn the_next_progress_counts_what_the_service_thread_has_received(rank, ranks = 2) {
        let (worker, endpoint) = rank.pair();
        for tag in 0..3 {
            poll_for_long(&worker);
            rank.barrier();
            if rank.index == 0 {
                endpoint.send(tag, pattern(tag, 8)).wait().unwrap();
            } else {
                let mut events = 0;
                while worker.probe(tag, EXACT).is_none() {
                    thread::sleep(LONG / 2);
                    events = worker.progress();
                }
                assert!(events > 0);
                expect(&worker, tag, 8);
            }
            rank.progress_barrier(&worker);
        }
    }

    fn a_sleeper_learns_of_what_has_completed_while_it_was_away(rank, ranks = 2) {
        let worker = sleeper(rank);
        let endpoint = rank.endpoints(&worker).swap_remove(1 - rank.index);
        for (tag, arms_first) in [(1, false), (2, true), (3, false)] {
            let receive = (rank.index == 1).then(|| worker.recv(tag, EXACT, vec![0; LARGE]).start());
            until(&worker, || !arms_first || worker.arm().unwrap());
            rank.barrier();
            if rank.index == 0 {
                endpoint.send(tag, pattern(tag, LARGE)).wait().unwrap();
            }
            rank.barrier();
            let Some(receive) = receive else { continue };
            thread::sleep(LONG);
            match arms_first {
                true => assert!(is_woken(&worker, Duration::from_secs(30))),
                false => assert!(receive.is_complete() || !worker.arm().unwrap()),
            }
            check(tag, &receive.wait().1);
        }
        rank.progress_barrier(&worker);
    }

    /// With this keepalive time, TCP connections are checked twice a second.
    fn an_idle_process_is_not_woken(rank, ranks = 2, KEEPALIVE_INTERVAL = "4s") on [shm, tcp] {
        falls_asleep(rank, rank.pair());
    }

    fn nor_is_one_that_sleeps_on_its_worker(rank, ranks = 2, KEEPALIVE_INTERVAL = "4s") on [shm, tcp] {
        let worker = sleeper(rank);
        let endpoint = rank.endpoints(&worker).swap_remove(1 - rank.index);
        falls_asleep(rank, (worker, endpoint));
    }

    fn nor_is_one_whose_control_connection_is_on_datagrams(rank, ranks = 2) on [rc_verbs] {
        falls_asleep(rank, rank.pair_with(&[("TLS", "rc_v,ud:aux")]));
    }

    /// Each of rank 0's workers depends on rank 1 in another way, and the last in none.
    fn a_death_wakes_a_sleeper_that_waits_and_an_idle_worker_finds_it_later(rank, ranks = 2) on [shm, tcp] {
        let worker = rank.context().worker().unwrap();
        let address = rank.addresses(&worker).remove(1);
        if rank.index == 1 {
            rank.progress_barrier(&worker);
            rank.barrier();
            rank.die();
        }
        let pairs = [(); 4].map(|()| {
            let worker = sleeper(rank);
            let endpoint = worker.endpoint(&address).unwrap();
            endpoint.send(1, "").wait().unwrap();
            endpoint.flush().wait().unwrap();
            (worker, endpoint)
        });
        rank.barrier();
        await_sleep();
        let [waiting @ .., (idle, unused)] = &pairs;
        let send = waiting[0].1.send_sync(1, vec![0]).start();
        let receive = waiting[1].1.stream_recv(vec![0]).start();
        waiting[2].1.set_error_handler(drop);
        while {
            waiting.iter().for_each(|(worker, _)| arm(worker));
            thread::sleep(8 * LONG);
            waiting.iter().any(|(worker, _)| is_woken(worker, Duration::ZERO))
        } {}
        rank.barrier();
        for (worker, endpoint) in waiting {
            while endpoint.status().is_ok() {
                assert!(is_woken(worker, Duration::from_secs(20)));
                arm(worker);
            }
        }
        assert!(send.wait().0.is_err() && receive.wait().0.is_err());
        // The service thread takes over between any two of these calls.
        while unused.status().is_ok() {
            thread::sleep(4 * LONG);
            idle.progress();
        }
    }

    fn a_get_on_one_host_needs_nothing_of_the_owner_and_follows_its_puts(rank, ranks = 2, ASYNC_PROGRESS = "n") on [shm] {
        let (worker, endpoint, memory, key) = pair(rank);
        memory.write(0, &pattern(1, LARGE)).unwrap();
        rank.barrier();
        let get = (rank.index == 0).then(|| {
            // The messages of so many gets fill the ring.
            let gets: Vec<_> = (0..30_000).map(|_| endpoint.get(vec![0; 8], key.address(), &key).start()).collect();
            gets.into_iter().for_each(|get| check(1, &get.wait().1));
            for len in [8, 5000, LARGE] {
                check(1, &endpoint.get(vec![0; len], key.address(), &key).start().wait().1);
            }
            drop(endpoint.put(pattern(2, 100), key.address(), &key).start());
            let get = endpoint.get(vec![0; 100], key.address(), &key).start();
            poll_for_long(&worker);
            assert!(!get.is_complete());
            get
        });
        rank.barrier();
        get.into_iter().for_each(|get| check(2, &get.wait().1));
        rank.progress_barrier(&worker);
    }

    /// An adapter serves a get without its owner.
    fn a_setting_turns_it_off(rank, ranks = 2, ASYNC_PROGRESS = "n") on [no_rdma, shm_without_cma, tcp] {
        let (worker, endpoint, _memory, key) = pair(rank);
        let get = (rank.index == 0).then(|| endpoint.get(vec![1; 8], key.address(), &key).start());
        if let Some(get) = &get {
            poll_for_long(&worker);
            assert!(!get.is_complete());
        }
        rank.barrier();
        assert!(get.is_none_or(|get| get.wait().1 == [0; 8]));
        rank.progress_barrier(&worker);
    }
}
