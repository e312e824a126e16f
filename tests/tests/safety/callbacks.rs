//! The user's code that the worker runs (wakers, destructors, handlers, pack and unpack) panics, or
//! uses the worker in its turn.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use rucx_tests::jobs;
use ucp::{EXACT, Endpoint, Generic, Operation, Pack, Status, Unpack};

use crate::buffers::{SENT, assert_filled, panic_on_purpose, panics, progress_until};

const LARGE: usize = 600 << 10;

/// A datatype that runs a function at each piece, and another when it is dropped.
struct Hooked {
    len: usize,
    at_piece: Box<dyn FnMut(usize)>,
    at_drop: Box<dyn FnMut()>,
}

fn hooked(
    len: usize,
    at_piece: impl FnMut(usize) + 'static,
    at_drop: impl FnMut() + 'static,
) -> Generic<Hooked> {
    Generic::new(Hooked { len, at_piece: Box::new(at_piece), at_drop: Box::new(at_drop) })
}

impl Pack for Hooked {
    fn packed_len(&self) -> usize {
        self.len
    }

    fn pack(&mut self, offset: usize, target: &mut [u8]) -> ucp::Result<usize> {
        (self.at_piece)(offset + target.len());
        target.fill(SENT);
        Ok(target.len())
    }
}

impl Unpack for Hooked {
    fn capacity(&self) -> usize {
        self.len
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> ucp::Result<()> {
        (self.at_piece)(offset + bytes.len());
        Ok(())
    }
}

impl Drop for Hooked {
    fn drop(&mut self) {
        (self.at_drop)();
    }
}

struct Panicking;

impl Wake for Panicking {
    fn wake(self: Arc<Self>) {
        panic_on_purpose()
    }
}

fn assert_works(endpoint: &Endpoint) {
    let receive = endpoint.worker().recv(0, EXACT, vec![0; LARGE]).start();
    endpoint.send(0, vec![SENT; LARGE]).wait().unwrap();
    let (received, bytes) = receive.wait();
    assert_eq!(received.unwrap().len, LARGE);
    assert_filled(&bytes, SENT);
}

fn a_waker_panics(endpoint: &Endpoint, len: usize) {
    let (worker, waker) = (endpoint.worker(), Waker::from(Arc::new(Panicking)));
    let mut receive = worker.recv(1, EXACT, vec![0; len]).start();
    assert!(Pin::new(&mut receive).poll(&mut Context::from_waker(&waker)).is_pending());
    drop(endpoint.send(1, vec![SENT; len]).start());
    assert!(panics(|| progress_until(worker, || false)));
    assert_filled(&receive.wait().1, SENT);
}

fn a_parked_buffer_panics_when_it_is_dropped(endpoint: &Endpoint, len: usize) {
    let worker = endpoint.worker();
    drop(endpoint.send_sync(2, hooked(len, |_| {}, || panic_on_purpose())).start());
    let mut bytes = vec![0; len];
    assert!(panics(|| {
        worker.recv(2, EXACT, &mut bytes).wait().unwrap();
        progress_until(worker, || false);
    }));
}

fn a_scopes_buffer_panics_when_it_is_dropped(endpoint: &Endpoint, len: usize) {
    let (worker, mut never_filled) = (endpoint.worker(), vec![0; len]);
    let receive = worker.recv(3, EXACT, vec![0; len]).start();
    assert!(panics(|| drop(worker.scope(|scope| {
        endpoint.send_sync(3, hooked(len, |_| {}, || panic_on_purpose())).start_in(scope);
        worker.recv(4, EXACT, &mut never_filled).start_in(scope);
        progress_until(worker, || receive.is_complete());
        // The scope must withdraw the receive, though dropping the other buffer panics.
        Err::<(), _>(Status::NoElem.into())
    }))));
    drop(never_filled);
    assert_filled(&receive.wait().1, SENT);
    let send = endpoint.send(4, vec![SENT; len]).start();
    assert_eq!(worker.recv(4, EXACT, vec![0; len]).wait().unwrap().len, len);
    send.wait().0.unwrap();
}

fn a_parked_buffer_uses_the_worker_when_it_is_dropped(endpoint: &Endpoint, len: usize) {
    let (worker, again, has_run) = (endpoint.worker(), endpoint.clone(), Rc::new(Cell::new(false)));
    let flag = has_run.clone();
    let at_drop = move || {
        assert_works(&again);
        flag.set(true);
    };
    drop(endpoint.send_sync(5, hooked(len, |_| {}, at_drop)).start());
    assert_eq!(worker.recv(5, EXACT, vec![0; len]).wait().unwrap().len, len);
    progress_until(worker, || has_run.get());
}

fn pack_and_unpack_panic_halfway(endpoint: &Endpoint, len: usize) {
    let worker = endpoint.worker();
    let failing = || hooked(len, move |end| assert!(end <= len / 2 || panic_now()), || {});
    let receive = worker.recv(6, EXACT, vec![0; len]).start();
    assert_eq!(endpoint.send(6, failing()).wait().unwrap_err().status(), Status::InvalidParam);
    receive.cancel();
    assert!(receive.wait().0.is_err());

    let send = endpoint.send(7, vec![SENT; len]).start();
    assert_eq!(worker.recv(7, EXACT, failing()).wait().unwrap_err().status(), Status::InvalidParam);
    drop(send.wait());
}

fn panic_now() -> bool {
    panic_on_purpose()
}

fn unpack_drops_its_own_operation_and_tries_the_worker(endpoint: &Endpoint, len: usize) {
    let own = Rc::new(RefCell::new(None::<Operation<ucp::Received, Generic<Hooked>>>));
    let (place, inside, is_freed) = (own.clone(), endpoint.clone(), Rc::new(Cell::new(false)));
    let (refusal, flag) = (Rc::new(Cell::new(None)), is_freed.clone());
    let seen = refusal.clone();
    let at_piece = move |_| {
        drop(place.take());
        inside.worker().progress();
        seen.set(inside.send(9, vec![0; 8]).wait().err().map(|error| error.status()));
    };
    let buffer = hooked(len, at_piece, move || flag.set(true));
    own.replace(Some(endpoint.worker().recv(8, EXACT, buffer).start()));
    endpoint.send(8, vec![SENT; len]).wait().unwrap();
    progress_until(endpoint.worker(), || is_freed.get());
    assert_eq!(refusal.get(), Some(Status::Busy));
}

fn a_handler_removes_itself_and_progresses(endpoint: &Endpoint, len: usize) {
    let (worker, calls, captured) = (endpoint.worker(), Rc::new(Cell::new(0)), vec![SENT; len]);
    let (count, inside) = (calls.clone(), endpoint.clone());
    worker.set_am_handler(1, move |message| {
        message.worker().remove_am_handler(1);
        assert_works(&inside);
        assert_filled(message.header(), SENT);
        assert_filled(&captured, SENT);
        count.set(count.get() + 1);
    });
    endpoint.am_send(1, &[SENT; 100], vec![SENT; len]).wait().unwrap();
    progress_until(worker, || calls.get() == 1);
}

jobs! {
    fn the_worker_outlives_whatever_the_users_code_does(rank, ranks = 1, RNDV_THRESH = "256k") on [shm, shm_without_cma, tcp] {
        let worker = rank.context().worker().unwrap();
        let endpoint = worker.endpoint(&worker.address().unwrap()).unwrap();
        assert_works(&endpoint);
        for (number, case) in [
            a_waker_panics,
            a_parked_buffer_panics_when_it_is_dropped,
            a_scopes_buffer_panics_when_it_is_dropped,
            a_parked_buffer_uses_the_worker_when_it_is_dropped,
            pack_and_unpack_panic_halfway,
            unpack_drops_its_own_operation_and_tries_the_worker,
            a_handler_removes_itself_and_progresses,
        ].into_iter().enumerate() {
            for len in [64, 100 << 10, LARGE] {
                eprintln!("case {number}, {len} bytes");
                case(&endpoint, len);
                assert_works(&endpoint);
            }
        }
    }
}
