//! The options of an operation, from either the `_nbx` calls or the older ones.

use std::ffi::c_void;

use ucp::Memory;
use ucp::raw::{Data, MemoryType};
use ucs::{Result, Status};

use crate::abi::*;
use crate::datatype::{BYTES, Buffer, element_size};
use crate::ffi::{self, Object};
use crate::object::context::Context;
use crate::object::device;

/// The application's callback.
#[derive(Clone, Copy)]
pub(crate) enum Notify {
    Send(unsafe extern "C" fn(*mut c_void, Status, *mut c_void)),
    Tag(unsafe extern "C" fn(*mut c_void, Status, *const ucp_tag_recv_info_t, *mut c_void)),
    Length(unsafe extern "C" fn(*mut c_void, Status, usize, *mut c_void)),
    OldSend(unsafe extern "C" fn(*mut c_void, Status)),
    OldTag(unsafe extern "C" fn(*mut c_void, Status, *mut ucp_tag_recv_info_t)),
    OldLength(unsafe extern "C" fn(*mut c_void, Status, usize)),
}

impl Notify {
    /// # Safety
    /// The request is the one that the callback was given for.
    #[inline(always)]
    pub(super) unsafe fn call(
        self,
        request: *mut c_void,
        status: Status,
        mut info: ucp_tag_recv_info_t,
        user_data: *mut c_void,
    ) {
        // SAFETY: the application gave this callback and `user_data` for `request`.
        unsafe {
            match self {
                Self::Send(callback) => callback(request, status, user_data),
                Self::Tag(callback) => callback(request, status, &info, user_data),
                Self::Length(callback) => callback(request, status, info.length, user_data),
                Self::OldSend(callback) => callback(request, status),
                Self::OldTag(callback) => callback(request, status, &mut info),
                Self::OldLength(callback) => callback(request, status, info.length),
            }
        }
    }
}

/// What the caller gets when an operation completes immediately.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Timing {
    /// The status, and no callback.
    AtOnce,
    /// Like `AtOnce`, but an operation that cannot complete immediately is refused.
    OnlyAtOnce,
    /// A request, whose callback has run.
    InCall,
    /// A request, whose callback runs at the next progress.
    Later,
    /// Like `InCall`, unless the callback would then overtake another or nest in one of its own kind.
    InTurn,
}

impl Timing {
    /// As in UCX, a tagged receive runs its callback inside the call, which saves a progress. One with
    /// a wildcard does not, since MPICH 5 is ready for the callback of a receive from any source only
    /// when the call has returned. The few bits that an MPI's flags take are no wildcard.
    #[inline(always)]
    pub fn of_receive(self, mask: u64) -> Self {
        if self == Self::Later && mask.count_zeros() < u8::BITS { Self::InTurn } else { self }
    }
}

/// The kind of an `_nbx` call, which selects the members of the unions in its parameters.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Send,
    TagReceive,
    /// A receive whose result is a length.
    DataReceive,
}

/// Makes an operation's options. It is smaller than they are, and so cheaper to keep.
pub(crate) trait MakeOptions: Fn() -> Options + Copy {}

impl<F: Fn() -> Options + Copy> MakeOptions for F {}

/// A field of `param` is read only when it is needed, and only if `mask` names it. Otherwise the
/// value here counts, which is how the older calls give theirs.
#[derive(Clone, Copy)]
pub(crate) struct Options {
    param: *const ucp_request_param_t,
    mask: u32,
    kind: Kind,
    /// An `_nbx` call was given no parameters.
    is_missing: bool,
    datatype: ucp_datatype_t,
    flags: u32,
    request: Option<*mut c_void>,
    notify: Option<Notify>,
    timing: Timing,
    length: *mut usize,
}

/// A field of the parameters, if the mask names it. Without `volatile`, the compiler chooses between
/// the addresses of the field and of its default, and so keeps all the options in memory.
macro_rules! field {
    ($options:ident$(.$field:ident)+ if $bit:expr) => {
        if $options.has($bit) {
            // SAFETY: the parameters have the fields that the mask names, as `read` requires.
            Some(unsafe { (&raw const (*$options.param)$(.$field)+).read_volatile() })
        } else {
            None
        }
    };
}

impl Options {
    /// Bytes, and no callback.
    pub const PLAIN: Self = Self {
        param: std::ptr::null(),
        mask: 0,
        kind: Kind::Send,
        is_missing: false,
        datatype: BYTES,
        flags: 0,
        request: None,
        notify: None,
        timing: Timing::AtOnce,
        length: std::ptr::null_mut(),
    };

    /// # Safety
    /// While the result is used, `param` is null, or has the fields that its mask names, with valid
    /// pointers in them.
    #[inline(always)]
    pub unsafe fn read(param: *const ucp_request_param_t, kind: Kind) -> Self {
        // SAFETY: parameters that are not null have a mask.
        let mask = if param.is_null() { 0 } else { unsafe { (*param).op_attr_mask } };
        Self { param, mask, kind, is_missing: param.is_null(), ..Self::PLAIN }
    }

    /// The options of a send, an access or a flush.
    ///
    /// # Safety
    /// As for [`read`](Self::read).
    #[inline(always)]
    pub unsafe fn of_send(param: *const ucp_request_param_t) -> impl MakeOptions {
        // SAFETY: `param` stays valid while the result is used, as this function requires.
        #[inline(always)]
        move || unsafe { Self::read(param, Kind::Send) }
    }

    /// The options of an older call.
    #[inline(always)]
    pub fn older(datatype: ucp_datatype_t, notify: Option<Notify>) -> Self {
        Self { datatype, notify, ..Self::PLAIN }
    }

    /// The options of an older send, access or flush.
    #[inline(always)]
    pub fn old(datatype: ucp_datatype_t, callback: ucp_send_callback_t) -> impl MakeOptions {
        move || Self::older(datatype, callback.map(Notify::OldSend))
    }

    /// The options of an older call whose request memory the application supplies.
    #[inline(always)]
    pub fn supplied(datatype: ucp_datatype_t, request: *mut c_void) -> Self {
        Self { datatype, request: Some(request), ..Self::PLAIN }
    }

    #[inline(always)]
    pub fn with_flags(self, flags: u32) -> Self {
        Self { flags, ..self }
    }

    #[inline(always)]
    pub fn with_timing(self, timing: Timing) -> Self {
        const FLAGS: u32 =
            UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL as u32 | UCP_OP_ATTR_FLAG_NO_IMM_CMPL as u32;
        Self { timing, mask: self.mask & !FLAGS, ..self }
    }

    /// Has a receive that is complete at once store its length at `length`, and nowhere else.
    ///
    /// # Safety
    /// `length` is null, or writable while the result is used.
    pub unsafe fn with_length(self, length: *mut usize) -> Self {
        let mask = self.mask & !(UCP_OP_ATTR_FIELD_RECV_INFO as u32);
        Self { length, mask, kind: Kind::DataReceive, ..self }
    }

    /// The same options for an operation that ignores the datatype.
    #[inline(always)]
    pub fn of_bytes(self) -> Self {
        Self { datatype: BYTES, mask: self.mask & !(UCP_OP_ATTR_FIELD_DATATYPE as u32), ..self }
    }

    /// The options of one piece of the operation, which keep only the memory type.
    pub fn of_piece(self) -> Self {
        Self {
            param: self.param,
            mask: self.mask & UCP_OP_ATTR_FIELD_MEMORY_TYPE as u32,
            ..Self::PLAIN
        }
    }

    #[inline(always)]
    pub fn has(&self, bit: ucp_op_attr_t) -> bool {
        has!(self.mask, bit)
    }

    #[inline(always)]
    pub fn datatype(&self) -> ucp_datatype_t {
        field!(self.datatype if UCP_OP_ATTR_FIELD_DATATYPE).unwrap_or(self.datatype)
    }

    #[inline(always)]
    pub fn flags(&self) -> u32 {
        field!(self.flags if UCP_OP_ATTR_FIELD_FLAGS).unwrap_or(self.flags)
    }

    /// The handle of the memory that the application supplies for the request.
    #[inline(always)]
    pub fn request(&self) -> Option<*mut c_void> {
        field!(self.request if UCP_OP_ATTR_FIELD_REQUEST).or(self.request)
    }

    #[inline(always)]
    pub fn reply_buffer(&self) -> Option<*mut c_void> {
        field!(self.reply_buffer if UCP_OP_ATTR_FIELD_REPLY_BUFFER)
    }

    /// The callback, with its last argument.
    #[inline(always)]
    pub fn notify(&self) -> Option<(Notify, *mut c_void)> {
        const BIT: ucp_op_attr_t = UCP_OP_ATTR_FIELD_CALLBACK;
        let notify = match (self.notify, self.kind) {
            (None, Kind::Send) => Notify::Send(field!(self.cb.send if BIT)??),
            (None, Kind::TagReceive) => Notify::Tag(field!(self.cb.recv if BIT)??),
            (None, Kind::DataReceive) => Notify::Length(field!(self.cb.recv_stream if BIT)??),
            (Some(older), _) => older,
        };
        Some((notify, field!(self.user_data if UCP_OP_ATTR_FIELD_USER_DATA).unwrap_or_default()))
    }

    #[inline(always)]
    pub fn timing(&self) -> Timing {
        if self.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            Timing::OnlyAtOnce
        } else if self.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
            Timing::Later
        } else {
            self.timing
        }
    }

    /// Whether an operation that is complete at once may do without a request.
    #[inline(always)]
    pub fn needs_no_request(&self) -> bool {
        self.mask & (UCP_OP_ATTR_FIELD_REQUEST as u32 | UCP_OP_ATTR_FLAG_NO_IMM_CMPL as u32) == 0
            && self.request.is_none()
            && self.timing == Timing::AtOnce
    }

    /// A `ucs_memory_type`, whose numbering depends on the API version of the context.
    #[inline(always)]
    fn memory_type(&self) -> Option<u32> {
        // SAFETY: a field that the mask names is initialised.
        field!(self.memory_type if UCP_OP_ATTR_FIELD_MEMORY_TYPE)
            .map(|kind| unsafe { ffi::number(kind) })
    }

    /// The type of the buffer's memory, or `None` if a driver must be asked. It fails for a type that
    /// cannot be moved.
    pub fn known_memory_type(&self, context: &Context) -> Result<Option<MemoryType>> {
        let given = self.memory_type().map_or(Ok(None), |kind| context.memory_types.check(kind))?;
        if !device::has_driver() {
            return Ok(Some(MemoryType::Host));
        }
        let handle = field!(self.memh if UCP_OP_ATTR_FIELD_MEMH);
        // SAFETY: a handle in the parameters is null or live.
        let of_region = || unsafe { Memory::get(handle?) };
        Ok(given.or_else(|| of_region().map(Memory::memory_type)))
    }

    /// The same options for a buffer that they do not describe, such as an atomic's reply.
    #[inline(always)]
    pub fn of_another_buffer(self) -> Self {
        const OWN: u32 = UCP_OP_ATTR_FIELD_MEMORY_TYPE as u32 | UCP_OP_ATTR_FIELD_MEMH as u32;
        Self { mask: self.mask & !OWN, ..self }.of_bytes()
    }

    /// Says what a receive that is complete at once has got, if the application wants to know.
    #[inline(always)]
    pub fn store_results(&self, (sender_tag, length): (u64, usize)) {
        let place =
            field!(self.recv_info.length if UCP_OP_ATTR_FIELD_RECV_INFO).unwrap_or(self.length);
        // SAFETY: both members of `recv_info` are pointers. The one of this kind is null or
        // writable, as `read` and `with_length` require.
        unsafe {
            match self.kind {
                Kind::Send => {}
                Kind::TagReceive => {
                    ffi::store(place.cast(), ucp_tag_recv_info_t { sender_tag, length })
                }
                Kind::DataReceive => ffi::store(place, length),
            }
        }
    }

    pub fn check(&self) -> Result<()> {
        if self.is_missing {
            return Err(ffi::invalid("the operation's parameter block is NULL"));
        }
        self.request()
            .map_or(Ok(()), |at| ffi::present(at, "request in the operation's parameters"))
    }

    /// The buffer as bytes, if it is contiguous, surely in host memory, the options are
    /// valid, and their timing is not `except`.
    #[inline(always)]
    pub fn plain_data(&self, context: &Context, buffer: Buffer, except: Timing) -> Option<Data> {
        const TO_CHECK: u32 = UCP_OP_ATTR_FIELD_REQUEST as u32
            | UCP_OP_ATTR_FIELD_DATATYPE as u32
            | UCP_OP_ATTR_FIELD_MEMORY_TYPE as u32
            | UCP_OP_ATTR_FLAG_NO_IMM_CMPL as u32
            | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL as u32;
        if self.is_missing {
            return None;
        } else if self.mask & TO_CHECK == 0 && self.request.is_none() && self.timing != except {
            return on_host(buffer, self.datatype);
        } else if self.request().is_some_and(<*mut _>::is_null)
            || self.timing() == except
            || self.memory_type().is_some_and(|kind| !context.memory_types.is_host(kind))
        {
            return None;
        } else if self.memory_type() == Some(UCS_MEMORY_TYPE_HOST as u32) && !buffer.0.is_null() {
            return buffer.as_bytes(self.datatype());
        }
        on_host(buffer, self.datatype())
    }
}

#[inline(always)]
fn on_host(buffer: Buffer, datatype: ucp_datatype_t) -> Option<Data> {
    if !device::is_surely_host(buffer.0) {
        ucs::cpu::cold_path();
        return (buffer.1 == 0 && element_size(datatype).is_some()).then_some(Data::EMPTY);
    }
    buffer.as_bytes(datatype)
}
