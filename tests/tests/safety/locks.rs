//! Handles are cloned and dropped under a mutex for which a handler waits, with the worker's lock held.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use rucx_tests::{Rank, jobs, until};
use ucp::{Access, AmOptions, Delivery, EXACT, Endpoint, Multi, Status, Worker, WorkerOptions};

const BLOCKING: u16 = 1;
const KEPT: u16 = 2;
const LARGE: usize = 1 << 20;

/// A worker that can sleep, and two endpoints to the other rank.
fn connect(rank: &Rank) -> (ucp::Context, Worker<Multi>, [Endpoint<Multi>; 2]) {
    let context = rank.context();
    let worker = Worker::new(&context, WorkerOptions::default().wakeup(true)).unwrap();
    let address = rank.addresses(&worker).swap_remove(1 - rank.index);
    let endpoints = [(); 2].map(|()| worker.endpoint(&address).unwrap());
    endpoints.iter().for_each(|endpoint| _ = endpoint.describe().unwrap());
    (context, worker, endpoints)
}

/// Runs `locked` under a mutex for which a handler waits on a driver's thread, and then `after`. The
/// driver sleeps whenever it can.
fn with_blocked_handler<T>(
    worker: &Worker<Multi>,
    locked: impl FnOnce() -> T,
    after: impl FnOnce(T),
) {
    let (mutex, (entered, has_entered)) = (Arc::new(Mutex::new(())), mpsc::channel());
    let (shared, is_over) = (mutex.clone(), AtomicBool::new(false));
    worker.set_am_handler(BLOCKING, move |_| {
        entered.send(()).unwrap();
        drop(shared.lock());
    });
    let itself = worker.endpoint(&worker.address().unwrap()).unwrap();
    let (guard, _sent) = (mutex.lock().unwrap(), itself.am_send(BLOCKING, &[], "").start());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::SeqCst) {
                if worker.progress() == 0 {
                    worker.wait(None).unwrap();
                }
            }
        });
        has_entered.recv().unwrap();
        let value = locked();
        drop(guard);
        after(value);
        is_over.store(true, Ordering::SeqCst);
        worker.signal().raise();
    });
}

jobs! {
    /// The first rank makes no call after its drops, so only its sleeping driver can tell the peer.
    fn every_handle_is_released_without_waiting_for_a_handler(rank, ranks = 2) on [shm, tcp] {
        let (context, worker, [endpoint, last]) = connect(rank);
        let region = context.allocate(8, Access::Read).unwrap();
        let key = endpoint.unpack_key(&rank.gather(&region.pack_key())[1 - rank.index]).unwrap();
        let (sender, messages) = mpsc::channel();
        worker.set_am_handler(KEPT, move |message| sender.send(message).unwrap());
        rank.barrier();
        if rank.index == 1 {
            let options = AmOptions::default().reply(true).delivery(Delivery::Rendezvous);
            let active = endpoint.am_send_with(KEPT, &[], vec![0; LARGE], options).start();
            endpoint.stream_send("bytes").wait().unwrap();
            let tagged = endpoint.send_sync(1, vec![0; LARGE]).start();
            active.wait().0.and(tagged.wait().0).unwrap();
            assert_eq!(last.stream_recv(&mut [0]).wait().unwrap_err().status(), Status::ConnectionReset);
            return rank.progress_barrier(&worker);
        }
        until(&worker, || worker.probe(1, EXACT).is_some());
        let (tagged, active) = (worker.take_message(1, EXACT).unwrap(), messages.recv().unwrap());
        let streamed = endpoint.take_stream_data().unwrap().unwrap();
        let listener = worker.listen(([127, 0, 0, 1], 0).into()).unwrap();
        let receive = worker.recv(2, EXACT, vec![0; 8]).start();
        let later = Instant::now() + Duration::from_secs(3600);
        let mut timed = Box::pin(worker.recv(3, EXACT, vec![0; 8]).start().with_deadline(later));
        assert!(timed.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        let drop_all = || {
            drop((worker.clone(), last.clone(), active.reply_endpoint().unwrap(), worker.signal()));
            assert!(!format!("{worker:?} {last:?} {active:?} {receive:?}").is_empty());
            drop((tagged, active, streamed, listener, receive, timed, key, region, last));
        };
        with_blocked_handler(&worker, drop_all, |()| rank.barrier());
    }

    fn what_is_cloned_or_dropped_meanwhile_takes_effect_before_the_next_call(rank, ranks = 2) on [shm, tcp] {
        let (_context, worker, [endpoint, _]) = connect(rank);
        let withdrawn = worker.recv(1, EXACT, vec![0; 8]).start();
        let cancelled = worker.recv(1, EXACT, vec![0; 8]).start();
        cancelled.cancel();
        rank.progress_barrier(&worker);
        let replace = || {
            let clone = endpoint.clone();
            drop((endpoint, withdrawn, cancelled));
            clone
        };
        with_blocked_handler(&worker, replace, |clone| {
            let receive = worker.recv(1, EXACT, vec![0; 8]).start();
            rank.barrier();
            clone.send(1, "message").wait().unwrap();
            assert_eq!(receive.wait().0.unwrap().len, 7);
            rank.barrier();
        });
    }

    fn a_scoped_handle_that_has_failed_is_dropped_without_waiting(rank, ranks = 2) on [shm] {
        let (_context, worker, [endpoint, _]) = connect(rank);
        endpoint.send(1, "too long").wait().unwrap();
        let outcome = worker.scope(|scope| {
            let receive = worker.recv(1, EXACT, vec![0; 1]).start_in(scope);
            until(&worker, || receive.is_complete());
            with_blocked_handler(&worker, || drop(receive), |()| {});
            Ok(())
        });
        assert_eq!(outcome.unwrap_err().status(), Status::MessageTruncated);
        rank.progress_barrier(&worker);
    }
}
