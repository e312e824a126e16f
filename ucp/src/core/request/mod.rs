//! Requests: the state of an operation that could not finish at once.
//!
//! The caller supplies a request's memory, which may be uninitialised. From the post until the
//! completion the engine holds it as an [`Active`], a unique handle that moves from queue to queue.

mod data;
mod device;
pub(crate) mod internal;
mod queue;
mod stored;
mod strides;
mod task;

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicI8, AtomicPtr, Ordering};

use ucs::Status;
use ucs::list::{Link, Linked};
use uct::device::Export;
use uct::{Payload, Slot, Target};

pub use self::{data::*, stored::*};
pub(crate) use self::{
    internal::{FlushGroup, Memory, Purpose},
    queue::*,
    strides::Strides,
    task::*,
};

/// Called when a request is complete, with its status already set. It may use the worker, and may
/// free the request.
pub type Callback = unsafe fn(NonNull<Request>);

/// What happens at completion, besides the status being set.
#[derive(Clone, Copy)]
pub(crate) enum Hook {
    None,
    Callback(Callback),
    /// The engine made the request for itself.
    Internal,
}

/// A request's hook. Its owner may set a callback while the service thread runs the engine, which then
/// asks only whether the request is internal.
#[derive(Default)]
struct HookCell(AtomicPtr<()>);

impl HookCell {
    const INTERNAL: usize = 1;

    #[inline(always)]
    fn get(&self) -> Hook {
        let hook = self.0.load(Ordering::Relaxed);
        match hook.addr() {
            0 => Hook::None,
            Self::INTERNAL => Hook::Internal,
            // SAFETY: `set` stores no other address than that of a callback.
            _ => Hook::Callback(unsafe { std::mem::transmute::<*mut (), Callback>(hook) }),
        }
    }

    #[inline(always)]
    fn set(&self, hook: Hook) {
        let hook = match hook {
            Hook::None => std::ptr::null_mut(),
            Hook::Internal => std::ptr::without_provenance_mut(Self::INTERNAL),
            Hook::Callback(callback) => callback as *mut (),
        };
        self.0.store(hook, Ordering::Relaxed);
    }
}

/// An operation in progress. It must stay in place until it is complete.
#[repr(C)]
pub struct Request {
    link: UnsafeCell<Link<Request>>,
    status: AtomicI8,
    hook: HookCell,
    body: UnsafeCell<Body>,
}

// SAFETY: `LINK_OFFSET` is the offset of the `link` field.
unsafe impl Linked for Request {
    const LINK_OFFSET: usize = std::mem::offset_of!(Request, link);
}

const _: () = assert!(size_of::<Request>() <= 256 && align_of::<Request>() == 8);

impl Request {
    /// The status: [`Status::InProgress`] until completion. Any thread may ask, without the worker.
    #[inline(always)]
    pub fn status(&self) -> Status {
        // SAFETY: only the code of a status is ever stored. The load acquires the results.
        unsafe { std::mem::transmute::<i8, Status>(self.status.load(Ordering::Acquire)) }
    }

    /// The results, and the description of the buffer, once it is complete.
    #[inline(always)]
    pub(crate) fn finished(&self) -> Option<&Body> {
        // SAFETY: the engine has let go of a request whose status is final.
        (self.status() != Status::InProgress).then(|| unsafe { &*self.body.get() })
    }

    /// Once it is complete: the tag of the message received, or the value that an atomic fetched;
    /// and the length of that message, even if it was truncated, or the bytes taken from a stream.
    #[inline(always)]
    pub fn results(&self) -> (u64, usize) {
        self.finished().map_or((0, 0), |body| (body.tag, body.len))
    }

    /// The status and the [results](Self::results).
    ///
    /// # Safety
    /// The request is complete.
    #[inline(always)]
    pub unsafe fn ended(&self) -> (Status, (u64, usize)) {
        // SAFETY: the engine has let go of a request that is complete, as this function requires.
        let body = unsafe { &*self.body.get() };
        (self.status(), (body.tag, body.len))
    }

    /// The value and the length, if it has succeeded.
    #[inline(always)]
    pub(crate) fn success(&self) -> Option<(u64, usize)> {
        // SAFETY: the engine has let go of a request whose status is final.
        let body = (self.status() == Status::Ok).then(|| unsafe { &*self.body.get() })?;
        Some((body.tag, body.len))
    }

    /// Once it is complete: the bytes that it took from a stream, if it was a stream receive.
    pub(crate) fn taken_from_stream(&self) -> usize {
        self.finished().filter(|body| body.has_stream_bytes).map_or(0, |body| body.len)
    }

    pub(crate) fn cause(&self) -> u32 {
        self.finished().map_or(0, |body| body.cause)
    }

    /// Sends the request to the engine's own completion queue, when it completes.
    ///
    /// # Safety
    /// As for [`set_callback`](Self::set_callback), and the engine knows what to do with it then.
    pub(crate) unsafe fn intercept(&self) {
        self.hook.set(Hook::Internal);
    }

    /// Sets or removes what is called at completion.
    ///
    /// # Safety
    /// The request is in progress, and no other thread is using its worker.
    #[inline(always)]
    pub unsafe fn set_callback(&self, callback: Option<Callback>) {
        self.hook.set(callback.map_or(Hook::None, Hook::Callback));
    }
}

/// Picks the requests that are to be withdrawn.
pub(crate) type Filter<'a> = &'a dyn Fn(&Active) -> bool;

/// The engine's hold on a request that is not complete.
#[must_use = "a request that is dropped never completes"]
pub(crate) struct Active(NonNull<Request>);

impl Active {
    /// # Safety
    /// The memory is aligned and stays valid and in place until completion, as does that of `data`.
    #[inline(always)]
    pub unsafe fn new(memory: NonNull<Request>, data: Data, tag: u64, task: Task) -> Self {
        let request = memory.as_ptr();
        let body = Body {
            data,
            tag,
            len: 0,
            outcome: Status::Ok,
            has_stream_bytes: false,
            cause: 0,
            arrival: 0,
            task,
        };
        // SAFETY: `memory` is aligned and valid, as this function requires. The `link` field is
        // written when the request is queued.
        unsafe {
            (&raw mut (*request).status).write(AtomicI8::new(Status::InProgress.code()));
            (&raw mut (*request).hook).write(HookCell::default());
            (&raw mut (*request).body).write(UnsafeCell::new(body));
        }
        Self(memory)
    }

    /// Puts a complete request back in progress, and keeps its results.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    pub unsafe fn revive(request: NonNull<Request>, callback: Callback) -> Self {
        let active = Self(request);
        active.request().status.store(Status::InProgress.code(), Ordering::Relaxed);
        active.request().hook.set(Hook::Callback(callback));
        active
    }

    /// Fails a request behind the engine's back, unless it is complete.
    ///
    /// # Safety
    /// The request is valid, and its engine never runs again.
    pub unsafe fn disown(request: NonNull<Request>, status: Status) {
        let mut active = Self(request);
        if active.request().status() == Status::InProgress {
            active.outcome = status;
            active.publish();
        }
    }

    #[inline(always)]
    fn request(&self) -> &Request {
        // SAFETY: the request is valid for as long as it is active.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub fn hook(&self) -> Hook {
        self.request().hook.get()
    }

    /// The request's address, which is unique among active requests.
    #[inline(always)]
    pub fn address(&self) -> usize {
        self.0.addr().get()
    }

    pub fn pointer(&self) -> NonNull<Request> {
        self.0
    }

    /// Where a lane may put the value that an atomic fetches, while the request is active.
    pub fn value_address(&self) -> *mut u64 {
        // SAFETY: the body is valid. The pointer is made from no reference, so it outlasts those.
        unsafe { &raw mut (*UnsafeCell::raw_get(&raw const (*self.0.as_ptr()).body)).tag }
    }

    pub fn set_callback(&self, callback: Callback) {
        self.request().hook.set(Hook::Callback(callback));
    }

    /// Gives the request back to its owner, who may free it from this moment on.
    #[inline(always)]
    pub fn publish(self) -> NonNull<Request> {
        let (request, outcome) = (self.0, self.outcome);
        // SAFETY: the request is valid up to this store, which publishes the results.
        unsafe { (*request.as_ptr()).status.store(outcome.code(), Ordering::Release) };
        request
    }

    /// What a request that is in progress is doing.
    ///
    /// # Safety
    /// The request is valid, and the result is dropped before the engine touches the request.
    pub unsafe fn peek<'a>(request: NonNull<Request>) -> Option<&'a mut Body> {
        // SAFETY: the request is valid, as this function requires.
        let request = unsafe { request.as_ref() };
        // SAFETY: the engine leaves the body alone while the result lives, as this function
        // requires.
        (request.status() == Status::InProgress).then(|| unsafe { &mut *request.body.get() })
    }

    /// Records the tag and the length of the message that a receive has matched.
    #[inline(always)]
    pub fn matched(&mut self, tag: u64, len: usize) {
        (self.tag, self.len) = (tag, len);
        if len > self.data.remaining() {
            self.outcome = Status::MessageTruncated;
        }
    }

    /// Stores a whole message in a receive that has room for it in place, and needs no tag set.
    #[inline(always)]
    pub fn store_whole(&mut self, bytes: Payload<'_>) {
        // SAFETY: whoever posted the receive keeps its memory writable while it is active.
        unsafe { self.data.unpack_whole(bytes) };
        self.len = bytes.len();
    }

    /// Stores the next bytes of a receive. Those that do not fit are dropped.
    #[inline(always)]
    pub fn store(&mut self, bytes: Payload<'_>) {
        // SAFETY: whoever posted the receive keeps its memory writable while it is active.
        if let Err(status) = unsafe { self.data.unpack(bytes) } {
            self.note_failure(status);
        }
    }

    /// Packs all the remaining bytes of a send into memory.
    ///
    /// # Safety
    /// That many bytes may be written at `target`.
    pub unsafe fn load_into(&mut self, mut target: *mut u8) {
        while self.data.remaining() > 0 && !self.outcome.is_error() {
            let room = self.data.remaining();
            // SAFETY: `target` has room for the remaining bytes, as this function requires.
            target = target
                .wrapping_add(unsafe { Slot::fill(target, room, |slot| self.load(slot, room)) });
        }
    }

    /// A copy of the remaining bytes of a send. If there is none, the send has failed.
    pub fn copy_remaining(&mut self) -> Option<Vec<u8>> {
        let (mut bytes, len) = (Vec::new(), self.data.remaining());
        if bytes.try_reserve_exact(len).is_err() {
            self.outcome = Status::NoMemory;
        }
        // SAFETY: unless the send has failed, the vector has room for `len` bytes, and gets them
        // all.
        unsafe {
            self.load_into(bytes.as_mut_ptr());
            (!self.outcome.is_error()).then(|| bytes.set_len(len))?;
        }
        Some(bytes)
    }

    /// Lets a transport write the next `len` bytes of a contiguous receive.
    pub fn target(&mut self, len: usize) -> Option<Target<'_>> {
        // SAFETY: whoever posted the receive keeps its memory writable while it is active.
        self.data.front(len).map(|memory| unsafe { Target::new(memory) })
    }

    /// Packs up to `limit` of the next bytes of a send.
    #[inline(always)]
    pub fn load(&mut self, slot: &mut Slot<'_>, limit: usize) {
        // SAFETY: whoever posted the send keeps its memory readable while it is active.
        if let Err(status) = unsafe { self.data.pack(slot, limit) } {
            self.note_failure(status);
        }
    }

    /// Fills the next `len` bytes of a receive on a device from a trusted peer's device, and returns
    /// whether it could. The cursor stays.
    pub fn import(&mut self, export: &Export, len: usize) -> bool {
        let Some(memory) = self.data.as_device().filter(|memory| len <= memory.len()) else {
            return false;
        };
        let target = std::ptr::slice_from_raw_parts_mut(memory.cast(), len);
        // SAFETY: whoever posted the receive keeps its memory writable while it is active.
        let outcome = unsafe { uct::device::import(export, target) };
        outcome
            .inspect_err(|why| ucs::debug!("device memory moves through the host: {why}"))
            .is_ok()
    }

    /// Waits for the copies of a device buffer, and frees what they needed.
    #[cold]
    pub fn end_copies(&mut self) {
        // SAFETY: this is the request's own data. Copies of it do not outlive the call that made them.
        if let Err(status) = unsafe { self.data.release() } {
            self.note_failure(status);
        }
    }

    /// Records a failure to end with, unless there is one already. It replaces a truncation, which
    /// would say that the buffer has the message's first bytes.
    #[inline]
    pub fn note_failure(&mut self, status: Status) {
        if matches!(self.outcome, Status::Ok | Status::MessageTruncated) {
            self.outcome = status;
        }
    }

    pub fn finish_atomic(&mut self, old: u64, status: Status) {
        let Op::Atomic { atomic, .. } = self.remote().op else { return };
        (self.tag, self.outcome) = (old, status);
        if status == Status::Ok {
            self.store(old.to_le_bytes()[..atomic.width as usize].into());
        }
    }
}

impl Deref for Active {
    type Target = Body;

    #[inline(always)]
    fn deref(&self) -> &Body {
        // SAFETY: this is the only handle, and the owner leaves the body alone until completion.
        unsafe { &*self.request().body.get() }
    }
}

impl DerefMut for Active {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Body {
        // SAFETY: this is the only handle, and the owner leaves the body alone until completion.
        unsafe { &mut *self.request().body.get() }
    }
}

// SAFETY: an active request is unique, and stays valid and in place while the handle exists.
unsafe impl Handle for Active {
    type Element = Request;

    #[inline(always)]
    fn into_raw(self) -> NonNull<Request> {
        self.0
    }

    #[inline(always)]
    unsafe fn from_raw(request: NonNull<Request>) -> Self {
        Self(request)
    }
}
