//! Fetching the data of an active message before its handler is called.
//!
//! An older handler knows no rendezvous, and any handler may count on an eager message being eager,
//! though the engine postpones one that it has no room for. During a fetch, later messages of the
//! same peer wait here, to keep their order.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::ptr::NonNull;
use std::rc::Rc;

use ucp::raw::{self, Action, Message, Request};
use ucs::Status;

use super::deliver::{deliver, lose};
use crate::object::inbox::Handler;
use crate::object::worker::Worker;

#[repr(C)]
struct Fetch {
    request: MaybeUninit<Request>,
    worker: NonNull<Worker>,
    message: Message,
}

#[inline(always)]
fn needs_fetching(handler: Handler, message: &Message) -> bool {
    message.payload().is_none() && (message.is_postponed() || matches!(handler, Handler::Old(..)))
}

/// # Safety
/// The request is that of a boxed fetch, and is complete.
unsafe fn fetched(request: NonNull<Request>) {
    // SAFETY: `request` is the first field of a `Fetch` that `fetch` leaked, and a worker completes
    // its requests before it is destroyed.
    unsafe {
        let status = request.as_ref().status();
        let Fetch { worker, message, .. } = *Box::from_raw(request.cast::<Fetch>().as_ptr());
        let (worker, source) = (worker.as_ref(), message.source());
        match status {
            Status::Ok => {
                worker.inbox.fetches.borrow_mut().entry(source).or_default().push_front(message)
            }
            failure => lose(worker, message, failure),
        }
        resume(worker, source);
    }
}

pub(super) fn set_handler(worker: &Worker, id: u16, handler: Option<Handler>) {
    let (_lock, pointer) = (worker.lock(), NonNull::from(worker));
    match handler {
        Some(handler) => worker.inbox.handlers.borrow_mut().insert(id, handler),
        None => worker.inbox.handlers.borrow_mut().remove(&id),
    };
    // SAFETY: the worker keeps the closure, so it outlives it, and C's use of a message ends
    // with it.
    unsafe {
        let wrap = |handler| {
            Rc::new(move |message| arrive(pointer.as_ref(), handler, message))
                as Rc<dyn Fn(Message)>
        };
        raw::set_am_handler(&worker.raw, id, handler.map(wrap));
    }
}

/// # Safety
/// The message came from this worker, which is locked.
#[inline(always)]
pub(super) unsafe fn arrive(worker: &Worker, handler: Handler, message: Message) {
    // SAFETY: the message came from this worker, which is locked, as this function requires.
    unsafe {
        if worker.inbox.fetches.borrow().is_empty() && !needs_fetching(handler, &message) {
            deliver(worker, handler, message)
        } else {
            arrive_in_turn(worker, message)
        }
    }
}

/// # Safety
/// As for [`arrive`].
#[cold]
unsafe fn arrive_in_turn(worker: &Worker, message: Message) {
    let (mut queues, source) = (worker.inbox.fetches.borrow_mut(), message.source());
    let is_first = !queues.contains_key(&source);
    queues.entry(source).or_default().push_back(message);
    drop(queues);
    if is_first {
        // SAFETY: the queue holds this worker's messages.
        unsafe { resume(worker, source) };
    }
}

/// Delivers a peer's messages until one has to be fetched.
///
/// # Safety
/// The worker is locked.
unsafe fn resume(worker: &Worker, source: u64) {
    loop {
        let mut queues = worker.inbox.fetches.borrow_mut();
        let Some(message) = queues.get_mut(&source).and_then(VecDeque::pop_front) else {
            queues.remove(&source);
            return;
        };
        let handler = worker.inbox.handlers.borrow().get(&(message.tag() as u16)).copied();
        let must_wait = handler.is_some_and(|handler| needs_fetching(handler, &message))
            && !worker.is_ending.get();
        // Remove the queue before the last handler runs, since that may progress and wait for
        // the peer's next message.
        let is_last = !must_wait && queues.get(&source).is_some_and(VecDeque::is_empty);
        if is_last {
            queues.remove(&source);
        }
        drop(queues);
        // SAFETY: the queue holds this worker's messages.
        unsafe {
            match handler.filter(|_| !worker.is_ending.get()) {
                Some(_) if must_wait => return fetch(worker, message),
                Some(handler) => deliver(worker, handler, message),
                None => lose(worker, message, Status::NoElem),
            }
        }
        if is_last {
            return;
        }
    }
}

/// # Safety
/// As for [`arrive`].
unsafe fn fetch(worker: &Worker, mut rts: Message) {
    // SAFETY: `rts` is an RTS that this worker received. The box, and so the new message,
    // lasts until `fetched`.
    unsafe {
        let Some((message, data)) = raw::make_room_for(&worker.raw, &mut rts) else {
            let source = rts.source();
            lose(worker, rts, Status::NoMemory);
            return resume(worker, source);
        };
        let fetch =
            Box::new(Fetch { request: MaybeUninit::uninit(), worker: worker.into(), message });
        let request = NonNull::from(Box::leak(fetch)).cast();
        if raw::post(&worker.raw, Action::ReceiveMessage(rts), data, request, Some(fetched))
            != Status::InProgress
        {
            raw::complete_later(&worker.raw, request, fetched);
        }
    }
}
