//! The raw worker: posting, progress, the callbacks that progress runs, and sleeping.
//!
//! Posting and progress are inlined into each caller only in a release build. They are large, and a
//! test has hundreds of callers.

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr::NonNull;
use std::rc::Rc;
use std::time::Duration;

use ucs::fork::{self, Origin, Seal};
use ucs::{Error, Result, Status};
use uct::{Address, ConnectionRequest, Waker};

use super::{Action, Callback, Data, EndpointKey, Message, Request};
use crate::Context;
use crate::engine::{Engine, Event};
use crate::request::{Active, Hook, Task};

type AmHandler = Rc<dyn Fn(Message)>;
type Deferred = Box<dyn FnOnce(&mut Engine)>;

#[derive(Default)]
pub(super) struct Handlers {
    /// By id.
    pub messages: Vec<Option<AmHandler>>,
    pub failures: HashMap<EndpointKey, Box<dyn FnOnce(Error)>>,
    pub listeners: HashMap<u64, Rc<dyn Fn(ConnectionRequest)>>,
    pub unhandled_failure: Option<fn(&Error)>,
    trim: Option<Rc<dyn Fn()>>,
}

/// A worker for one thread at a time.
pub struct Worker {
    /// The child of a fork never drops it, since its connections are the parent's.
    pub(super) engine: ManuallyDrop<RefCell<Engine>>,
    pub(super) handlers: RefCell<Handlers>,
    /// What was asked for while the engine was borrowed.
    deferred: RefCell<Vec<Deferred>>,
    has_deferred: Cell<bool>,
    is_shut_down: Cell<bool>,
    descriptor: Option<RawFd>,
    waker: Waker,
    origin: Origin,
    seal: OnceCell<Seal>,
}

/// What progress must do next, once the engine is released.
enum Upcall {
    Completion(Active),
    Message(Message),
    Event,
}

#[inline(always)]
fn run_callback(request: Active) {
    let (hook, request) = (request.hook(), request.publish());
    if let Hook::Callback(callback) = hook {
        // SAFETY: it is called as its poster asked: once, at completion.
        unsafe { callback(request) };
    }
}

impl Worker {
    /// A worker of `context`. With `wakeup` it can sleep.
    pub fn new(context: &Context, wakeup: bool) -> Result<Self> {
        let engine = Engine::new(context, wakeup)?;
        let (descriptor, waker) =
            (engine.transport.descriptor().map(|fd| fd.as_raw_fd()), engine.transport.waker());
        let (handlers, deferred, has_deferred, is_shut_down) = Default::default();
        Ok(Self {
            engine: ManuallyDrop::new(RefCell::new(engine)),
            handlers,
            deferred,
            has_deferred,
            is_shut_down,
            descriptor,
            waker,
            origin: Origin::default(),
            seal: OnceCell::new(),
        })
    }

    /// Makes the worker refuse every call in the child of a fork, at no cost to any call. Without
    /// this, the child may only drop it.
    ///
    /// # Safety
    /// The worker is not moved again, and is dropped before its memory is freed.
    pub unsafe fn guard_against_forks(&self) {
        // SAFETY: the caller's promise, and dropping the worker drops the seal first.
        self.seal.get_or_init(|| unsafe { Seal::new(&self.engine) });
    }

    /// Whether this process has the worker from a fork.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Why the engine cannot be borrowed.
    #[cold]
    fn refusal(&self) -> Error {
        let why = "cannot use a worker from inside its own pack or unpack function";
        self.origin.check().err().unwrap_or_else(|| Error::new(Status::Busy, why))
    }

    #[cold]
    #[inline(never)]
    fn refusal_status(&self) -> Status {
        self.refusal().status()
    }

    #[inline(always)]
    pub(super) fn engine(&self) -> Result<RefMut<'_, Engine>> {
        self.engine.try_borrow_mut().map_err(|_| self.refusal())
    }

    /// Does something that cannot be refused: now, or at the next progress.
    #[inline]
    pub(super) fn eventually(&self, action: impl FnOnce(&mut Engine) + 'static) {
        match self.engine.try_borrow_mut() {
            Ok(mut engine) => {
                action(&mut engine);
                engine.disturb();
            }
            Err(_) => {
                self.deferred.borrow_mut().push(Box::new(action));
                self.has_deferred.set(true);
            }
        }
    }

    /// Whether this call comes from inside a pack or unpack function, where progress does nothing.
    pub fn is_busy(&self) -> bool {
        self.engine.try_borrow_mut().is_err()
    }

    /// The worker's address.
    pub fn address(&self) -> Result<Address> {
        self.engine()?.transport.address()
    }

    /// Does the whole operation if that is quick and needs no request, and returns the value that an
    /// atomic fetched, or zero. Otherwise it does nothing, and the operation must be posted.
    ///
    /// # Safety
    /// The memory of `data` allows what the action does with it.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn post_inline(&self, action: &Action<'_>, data: &Data) -> Option<u64> {
        // SAFETY: the caller's promise.
        unsafe { self.engine.try_borrow_mut().ok()?.core.post_inline(action, data) }
    }

    /// Starts an operation, and returns its status. Unless that is [`Status::InProgress`], the
    /// request is complete already, and `callback` is never called.
    ///
    /// # Safety
    /// `request` is aligned and writable; it need not be initialised. Until the request is complete,
    /// it and the memory of `data` stay valid and in place, and that memory allows what the action
    /// does with it and is left alone. A message in the action came from this worker.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn post(
        &self,
        action: Action<'_>,
        data: Data,
        request: NonNull<Request>,
        callback: Option<Callback>,
    ) -> Status {
        // SAFETY: the caller's promise. Posting initialises the request, and nothing can free it
        // before this returns.
        unsafe {
            match self.engine.try_borrow_mut() {
                Ok(mut engine) => engine.post(action, data, request),
                Err(_) => self.refuse(action, request, self.refusal_status()),
            }
            let status = request.as_ref().status();
            if status == Status::InProgress && callback.is_some() {
                request.as_ref().set_callback(callback);
            }
            status
        }
    }

    /// Starts a tagged receive in the request that `place` gives, and returns that, which is in
    /// progress. It makes no call: with a wildcard, an unexpected message, or more receives than there
    /// have lately been, it does nothing, and the receive must be [posted](Self::post). `place` cannot
    /// use the worker.
    ///
    /// # Safety
    /// As for [`post`](Self::post).
    #[inline(always)]
    pub unsafe fn post_receive_inline(
        &self,
        (tag, mask): (u64, u64),
        data: Data,
        place: impl FnOnce() -> Option<NonNull<Request>>,
        callback: Option<Callback>,
    ) -> Option<NonNull<Request>> {
        let matcher = &mut self.engine.try_borrow_mut().ok()?.core.state.matcher;
        let request = if matcher.is_ready_for(mask) { place() } else { None }?;
        // SAFETY: the caller's promise, and posting initialises the request.
        unsafe {
            matcher.post_exact(tag, |tag, task| Active::new(request, data, tag, task));
            if callback.is_some() {
                request.as_ref().set_callback(callback);
            }
        }
        Some(request)
    }

    /// Does a whole receive of exactly this tag, if its message has arrived, is quickly found and fits,
    /// and returns the message's length. Otherwise it does nothing.
    ///
    /// # Safety
    /// The memory of `data` may be written.
    #[inline(always)]
    pub unsafe fn receive_inline(&self, tag: u64, data: &Data) -> Option<usize> {
        let mut engine = self.engine.try_borrow_mut().ok()?;
        let state = &mut engine.core.state;
        let message = state.matcher.take_first(tag, |message| message.is_ready_for(data))?;
        let len = message.bytes().len();
        // SAFETY: the caller's promise.
        unsafe { data.unpack_whole(message.bytes().into()) };
        state.discard(message);
        engine.disturb();
        Some(len)
    }

    /// Puts a request that is complete back in progress, so that the next progress completes it with
    /// the same results, and calls `callback`.
    ///
    /// # Safety
    /// The request was posted on this worker, and stays valid and in place until then.
    pub unsafe fn complete_later(&self, request: NonNull<Request>, callback: Callback) {
        // SAFETY: the caller's promise.
        let request = unsafe { Active::revive(request, callback) };
        self.eventually(move |engine| engine.core.state.complete(request));
    }

    /// Completes a request with an error, in place of posting it.
    ///
    /// # Safety
    /// `request` is aligned and writable, and a message in the action came from this worker.
    #[inline(always)]
    pub unsafe fn refuse(&self, action: Action<'_>, request: NonNull<Request>, status: Status) {
        // SAFETY: the caller's promise.
        unsafe { self.fail(action.into_message(), request, status) }
    }

    #[cold]
    unsafe fn fail(&self, message: Option<Message>, request: NonNull<Request>, status: Status) {
        // SAFETY: the promise of `refuse`.
        unsafe {
            if let Some(message) = message {
                self.drop_message(message);
            }
            let mut request = Active::new(request, Data::EMPTY, 0, Task::Committed);
            request.outcome = if status.is_error() { status } else { Status::InvalidParam };
            request.publish();
        }
    }

    /// Withdraws an operation that has had no effect yet, which then completes as cancelled. For a
    /// tagged send that its peer knows of, that takes the peer's progress. Otherwise it does nothing.
    /// In the child of a fork, any operation of the parent's fails at once, without its callback.
    ///
    /// # Safety
    /// The request was posted on this worker, and is still valid.
    pub unsafe fn cancel(&self, request: NonNull<Request>) -> Result<()> {
        if self.is_inherited() && self.seal.get().is_some() && self.is_busy() {
            // SAFETY: the caller's promise, and the engine never runs again.
            unsafe { Active::disown(request, self.refusal_status()) };
            return Ok(());
        }
        let mut engine = self.engine()?;
        // SAFETY: the caller's promise.
        unsafe { engine.core.cancel(request) };
        engine.disturb();
        Ok(())
    }

    /// The error of a request that has failed, with its cause in words where that is known.
    #[cold]
    pub fn error(&self, request: &Request) -> Error {
        let recorded =
            self.engine().ok().and_then(|engine| engine.core.state.cause(request.cause()).cloned());
        match request.status() {
            Status::Unsupported if self.is_inherited() => fork::inherited(),
            Status::MessageTruncated => {
                let (len, tag) = (request.received_len(), request.value());
                Error::new(
                    Status::MessageTruncated,
                    format!("a message of {len} bytes with tag {tag:#x} is longer than its buffer"),
                )
            }
            status => {
                recorded.filter(|error| error.status() == status).unwrap_or_else(|| status.into())
            }
        }
    }

    /// Orders the puts, gets and atomics posted so far before those posted later, for each peer.
    pub fn fence(&self) -> Result<()> {
        let mut engine = self.engine()?;
        engine.core.fence();
        if engine.core.state.has_work {
            engine.disturb();
        }
        Ok(())
    }

    /// Moves communication on, runs callbacks, and returns the number of events. It never waits.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn progress(&self) -> usize {
        let Ok(mut engine) = self.engine.try_borrow_mut() else { return 0 };
        let (events, has_upcalls) = (engine.progress(), engine.core.state.upcalls.any);
        drop(engine);
        if has_upcalls | self.has_deferred.get() { events + self.run_upcalls() } else { events }
    }

    /// Like [`progress`](Self::progress), but callbacks stay queued.
    #[inline(never)]
    pub fn progress_without_callbacks(&self) -> usize {
        self.engine.try_borrow_mut().map_or(0, |mut engine| engine.progress())
    }

    /// Runs the callbacks of the requests that have ended, such as by being cancelled, and nothing else.
    pub fn run_completions(&self) {
        let next = || self.engine.try_borrow_mut().ok()?.core.state.upcalls.completions.pop_front();
        std::iter::from_fn(next).for_each(run_callback);
    }

    /// Ends every connection. Each request that is in progress completes as cancelled, and its
    /// callback runs. Dropping the worker does this too. What is posted later never completes.
    pub fn shut_down(&self) {
        self.run_deferred();
        if let Ok(mut engine) = self.engine()
            && !self.is_shut_down.replace(true)
        {
            engine.shut_down();
        }
        self.run_upcalls();
    }

    /// Calls `trim` about once a second during progress, so that the caller can shrink its own pools.
    pub fn on_trim(&self, trim: impl Fn() + 'static) {
        let old = self.handlers.borrow_mut().trim.replace(Rc::new(trim));
        drop(old);
    }

    #[inline(always)]
    fn next_upcall(&self) -> Option<Upcall> {
        let state = &mut self.engine.try_borrow_mut().ok()?.core.state;
        if let Some(request) = state.upcalls.completions.pop_front() {
            return Some(Upcall::Completion(request));
        }
        if let Some(mut message) = state.upcalls.messages.pop_front() {
            state.uncharge(&mut message);
            return Some(Upcall::Message(Message(message)));
        }
        state.upcalls.any = !state.upcalls.events.is_empty();
        state.upcalls.any.then_some(Upcall::Event)
    }

    #[inline(never)]
    fn run_upcalls(&self) -> usize {
        let mut events = if self.has_deferred.get() { self.run_deferred() } else { 0 };
        while let Some(upcall) = self.next_upcall() {
            events += match upcall {
                Upcall::Completion(request) => {
                    run_callback(request);
                    1
                }
                Upcall::Message(message) => {
                    self.deliver(message);
                    1
                }
                Upcall::Event => self.run_event(),
            };
        }
        events
    }

    #[cold]
    fn run_deferred(&self) -> usize {
        self.has_deferred.set(false);
        self.deferred.take().into_iter().map(|action| self.eventually(action)).count()
    }

    /// Returns the number of events that count for the caller of progress.
    #[cold]
    fn run_event(&self) -> usize {
        let event =
            self.engine().ok().and_then(|mut engine| engine.core.state.upcalls.events.pop_front());
        match event {
            Some(Event::Failed(endpoint, error)) => self.report_failure(endpoint, error),
            Some(Event::Requested(request)) => self.report_request(request),
            Some(Event::Trim) | None => {
                self.forget_error_handlers();
                let trim = self.handlers.borrow().trim.clone();
                trim.into_iter().for_each(|trim| trim());
                return 0;
            }
        }
        1
    }

    /// Whether it was made with wake-up.
    pub fn can_sleep(&self) -> bool {
        self.descriptor.is_some()
    }

    /// The descriptor that becomes readable at the first event after [`arm`](Self::arm).
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let missing =
            || Error::new(Status::Unsupported, "cannot sleep: the worker was made without wake-up");
        // SAFETY: the engine owns the descriptor for as long as the worker lives.
        self.descriptor.map(|fd| unsafe { BorrowedFd::borrow_raw(fd) }).ok_or_else(missing)
    }

    /// Prepares to sleep on the descriptor, for at most `limit`. Returns false if there is work to do
    /// first. Whatever is done with the worker afterwards that a sleeper must see also wakes it.
    pub fn arm(&self, limit: Option<Duration>) -> Result<bool> {
        match self.engine()?.arm(limit) {
            Ok(()) => Ok(!self.has_deferred.get()),
            Err(error) if error.status() == Status::Busy => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Whether it was armed, and nothing that a sleeper must see has been done since.
    pub fn is_armed(&self) -> bool {
        self.engine().is_ok_and(|engine| engine.is_armed)
    }

    /// Says that nobody sleeps any more, which spares a wake-up.
    pub fn disarm(&self) {
        self.engine().into_iter().for_each(|mut engine| engine.is_armed = false);
    }

    /// Wakes whoever sleeps on the armed descriptor.
    pub fn wake_sleepers(&self) {
        self.engine().into_iter().for_each(|mut engine| engine.disturb());
    }

    /// A handle with which any thread ends the worker's sleep.
    pub fn waker(&self) -> &Waker {
        &self.waker
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.seal.take();
        if !self.is_inherited() {
            self.shut_down();
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.engine) };
        }
    }
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.engine() {
            Ok(engine) => write!(f, "{}", engine.transport.id()),
            Err(_) => f.write_str("a busy worker"),
        }
    }
}
