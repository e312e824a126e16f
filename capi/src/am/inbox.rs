//! Calling a handler with an active message, and keeping track of who owns it afterwards.
//!
//! C names a message by the address of its data. A handler may release that before it returns, so
//! each handler call in progress has a frame that records whether it did.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::ffi::{c_uint, c_void};
use std::ptr::NonNull;
use std::rc::Rc;

use ucp::raw::Message;
use ucs::{Result, Status};

use super::fetch::Fetches;
use crate::abi::ucp_am_recv_attr::*;
use crate::abi::*;
use crate::ffi::{self, Code};
use crate::worker::ucp_worker;

/// The alignment that the data of every message has.
const NATURAL_ALIGNMENT: usize = 64;
const MAX_ALIGNMENT: usize = 1 << 30;

/// An application's handler, with its `arg`.
#[derive(Clone, Copy)]
pub(super) enum Handler {
    Old(
        unsafe extern "C" fn(*mut c_void, *mut c_void, usize, ucp_ep_h, c_uint) -> Code,
        *mut c_void,
    ),
    New(
        unsafe extern "C" fn(
            *mut c_void,
            *const c_void,
            usize,
            *mut c_void,
            usize,
            *const ucp_am_recv_param,
        ) -> Code,
        *mut c_void,
    ),
}

struct Frame {
    data: *mut c_void,
    is_taken: Cell<bool>,
    outer: *const Frame,
}

/// What a worker needs for the active messages that arrive.
#[derive(Default)]
pub(crate) struct Inbox {
    innermost: Cell<*const Frame>,
    alignment: usize,
    /// Aligned copies of the data, each with its message, if `alignment` exceeds the natural one.
    copies: RefCell<HashMap<*mut c_void, (Message, Vec<u8>)>>,
    pub(super) handlers: RefCell<HashMap<u16, Handler>>,
    pub(super) fetches: Fetches,
}

impl Inbox {
    pub fn new(alignment: usize) -> Result<Self> {
        if !alignment.is_power_of_two() || alignment > MAX_ALIGNMENT {
            return Err(ffi::invalid(format!(
                "am_alignment must be a power of two up to 1g, and not {alignment}"
            )));
        }
        Ok(Self { alignment, ..Self::default() })
    }

    /// The address by which C will name a message.
    #[inline(always)]
    fn lend(&self, message: Message) -> Result<*mut c_void, Message> {
        if self.alignment > NATURAL_ALIGNMENT && message.payload().is_some() {
            return self.lend_copy(message);
        }
        Ok(message.into_raw().as_ptr().cast())
    }

    #[cold]
    fn lend_copy(&self, message: Message) -> Result<*mut c_void, Message> {
        let mut room = Vec::<u8>::new();
        if room.try_reserve_exact(message.payload_len() + self.alignment).is_err() {
            return Err(message);
        }
        let padding = room.as_ptr().align_offset(self.alignment);
        room.resize(padding, 0);
        room.extend_from_slice(message.payload().unwrap_or_default());
        let data = room.as_mut_ptr().wrapping_add(padding).cast();
        self.copies.borrow_mut().insert(data, (message, room));
        Ok(data)
    }

    /// Takes a message back from C.
    ///
    /// # Safety
    /// The address is null, or was lent by this inbox and not taken back since. The worker is locked.
    #[inline(always)]
    pub(super) unsafe fn take(&self, data: *mut c_void) -> Result<Message> {
        let address =
            NonNull::new(data).ok_or_else(|| ffi::invalid("the active message's data is NULL"))?;
        // SAFETY: a frame is linked only while its call is under way.
        let mut frames =
            std::iter::successors(unsafe { self.innermost.get().as_ref() }, |frame| unsafe {
                frame.outer.as_ref()
            });
        if let Some(frame) = frames.find(|frame| frame.data == data) {
            frame.is_taken.set(true);
        }
        let copied = (self.alignment > NATURAL_ALIGNMENT)
            .then(|| self.copies.borrow_mut().remove(&data))
            .flatten();
        // SAFETY: an address that was lent and is not a copy came from `Message::into_raw`.
        Ok(copied
            .map_or_else(|| unsafe { Message::from_raw(address.cast()) }, |(message, _)| message))
    }
}

impl ucp_worker {
    pub(super) fn set_handler(&self, id: u16, handler: Option<Handler>) {
        let (_lock, worker) = (self.lock(), NonNull::from(self));
        match handler {
            Some(handler) => self.inbox.handlers.borrow_mut().insert(id, handler),
            None => self.inbox.handlers.borrow_mut().remove(&id),
        };
        // SAFETY: the worker keeps the closure, so it outlives it, and C's use of a message ends
        // with it.
        unsafe {
            let arrive = |handler| {
                Rc::new(move |message| worker.as_ref().arrive(handler, message))
                    as Rc<dyn Fn(Message)>
            };
            self.raw.set_am_handler(id, handler.map(arrive));
        }
    }

    /// Calls a handler, and frees the message unless the handler has kept, received or released it.
    ///
    /// # Safety
    /// The message came from this worker, and has its payload if the handler is an older one.
    #[inline(always)]
    pub(super) unsafe fn deliver(&self, handler: Handler, mut message: Message) {
        let (len, is_here) = (message.payload_len(), message.payload().is_some());
        let (header, header_len) = (message.header().as_ptr(), message.header().len());
        // SAFETY: the message is this worker's. The frame is unlinked, and the pin ended, before
        // this returns.
        unsafe {
            let reply_ep = match message.reply_endpoint().map(|key| self.named_endpoint(key)) {
                None => std::ptr::null_mut(),
                Some(Ok(handle)) => handle,
                Some(Err(error)) => return self.lose(message, error.status()),
            };
            // The header lasts as long as the message, and at least for the call.
            let pin = (header_len > 0).then(|| message.pin());
            let unpin = || {
                if let Some(pin) = pin {
                    self.raw.unpin(pin);
                }
            };
            let data = match self.inbox.lend(message) {
                Ok(data) => data,
                Err(message) => {
                    unpin();
                    return self.lose(message, Status::NoMemory);
                }
            };
            let frame =
                Frame { data, is_taken: Cell::new(false), outer: self.inbox.innermost.get() };
            self.inbox.innermost.set(&frame);
            let status = match handler {
                Handler::Old(handler, arg) => handler(
                    arg,
                    data,
                    len,
                    reply_ep,
                    ucp_cb_param_flags::UCP_CB_PARAM_FLAG_DATA as c_uint,
                ),
                Handler::New(handler, arg) => {
                    let kind = if is_here {
                        UCP_AM_RECV_ATTR_FLAG_DATA
                    } else {
                        UCP_AM_RECV_ATTR_FLAG_RNDV
                    };
                    let reply =
                        if reply_ep.is_null() { 0 } else { UCP_AM_RECV_ATTR_FIELD_REPLY_EP as u64 };
                    let param = ucp_am_recv_param { recv_attr: kind as u64 | reply, reply_ep };
                    handler(arg, header.cast(), header_len, data, len, &param)
                }
            }
            .status();
            unpin();
            if status != Status::InProgress
                && !frame.is_taken.get()
                && let Ok(message) = self.inbox.take(data)
            {
                self.raw.refuse_message(message, status);
            }
            self.inbox.innermost.set(frame.outer);
        }
    }

    /// Drops a message that no handler will see, and says so.
    ///
    /// # Safety
    /// The message came from this worker.
    #[cold]
    pub(super) unsafe fn lose(&self, message: Message, why: Status) {
        if !self.is_ending.get() {
            ucs::warn!("an active message with the id {} was dropped: {why}", message.tag());
        }
        // SAFETY: the message came from this worker, as this function requires.
        unsafe { self.raw.refuse_message(message, why) }
    }
}
