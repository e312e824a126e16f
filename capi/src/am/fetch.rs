//! Fetching the data of an active message before its handler is called.
//!
//! An older handler knows no rendezvous, and any handler may count on an eager message being eager,
//! though the engine postpones one that it has no room for. During a fetch, later messages of the
//! same peer wait here, to keep their order.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use ucp::raw::{Action, Message, Request};
use ucs::Status;

use super::inbox::Handler;
use crate::worker::ucp_worker;

/// For each peer from which data is being fetched, the messages that wait for that fetch.
#[derive(Default)]
pub(super) struct Fetches(RefCell<HashMap<u64, VecDeque<Message>>>);

#[repr(C)]
struct Fetch {
    request: MaybeUninit<Request>,
    worker: NonNull<ucp_worker>,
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
                worker.inbox.fetches.0.borrow_mut().entry(source).or_default().push_front(message)
            }
            failure => worker.lose(message, failure),
        }
        worker.resume(source);
    }
}

impl ucp_worker {
    /// # Safety
    /// The message came from this worker, which is locked.
    #[inline(always)]
    pub(super) unsafe fn arrive(&self, handler: Handler, message: Message) {
        // SAFETY: the message came from this worker, which is locked, as this function requires.
        unsafe {
            if self.inbox.fetches.0.borrow().is_empty() && !needs_fetching(handler, &message) {
                self.deliver(handler, message)
            } else {
                self.arrive_in_turn(message)
            }
        }
    }

    /// # Safety
    /// As for [`arrive`](Self::arrive).
    #[cold]
    unsafe fn arrive_in_turn(&self, message: Message) {
        let (mut queues, source) = (self.inbox.fetches.0.borrow_mut(), message.source());
        let is_first = !queues.contains_key(&source);
        queues.entry(source).or_default().push_back(message);
        drop(queues);
        if is_first {
            // SAFETY: the queue holds this worker's messages.
            unsafe { self.resume(source) };
        }
    }

    /// Delivers a peer's messages until one has to be fetched.
    ///
    /// # Safety
    /// The worker is locked.
    unsafe fn resume(&self, source: u64) {
        loop {
            let mut queues = self.inbox.fetches.0.borrow_mut();
            let Some(message) = queues.get_mut(&source).and_then(VecDeque::pop_front) else {
                queues.remove(&source);
                return;
            };
            let handler = self.inbox.handlers.borrow().get(&(message.tag() as u16)).copied();
            let must_wait = handler.is_some_and(|handler| needs_fetching(handler, &message))
                && !self.is_ending.get();
            // Remove the queue before the last handler runs, since that may progress and wait for
            // the peer's next message.
            let is_last = !must_wait && queues.get(&source).is_some_and(VecDeque::is_empty);
            if is_last {
                queues.remove(&source);
            }
            drop(queues);
            // SAFETY: the queue holds this worker's messages.
            unsafe {
                match handler.filter(|_| !self.is_ending.get()) {
                    Some(_) if must_wait => return self.fetch(message),
                    Some(handler) => self.deliver(handler, message),
                    None => self.lose(message, Status::NoElem),
                }
            }
            if is_last {
                return;
            }
        }
    }

    /// # Safety
    /// As for [`arrive`](Self::arrive).
    unsafe fn fetch(&self, mut offer: Message) {
        // SAFETY: `offer` is an RTS that this worker received. The box, and so the new message,
        // lasts until `fetched`.
        unsafe {
            let Some((message, data)) = self.raw.make_room_for(&mut offer) else {
                let source = offer.source();
                self.lose(offer, Status::NoMemory);
                return self.resume(source);
            };
            let fetch =
                Box::new(Fetch { request: MaybeUninit::uninit(), worker: self.into(), message });
            let request = NonNull::from(Box::leak(fetch)).cast();
            if self.raw.post(Action::ReceiveMessage(offer), data, request, Some(fetched))
                != Status::InProgress
            {
                self.raw.complete_later(request, fetched);
            }
        }
    }
}
