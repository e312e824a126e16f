//! The options of an operation, from either the `_nbx` calls or the older ones.

use std::ffi::c_void;

use ucs::{Error, Result, Status};

use crate::abi::ucp_op_attr::*;
use crate::abi::*;
use crate::datatype::BYTES;
use crate::ffi;

/// The application's callback.
#[derive(Clone, Copy)]
pub(crate) enum Notify {
    Nobody,
    Send(unsafe extern "C" fn(*mut c_void, Status, *mut c_void)),
    Tag(unsafe extern "C" fn(*mut c_void, Status, *const ucp_tag_recv_info, *mut c_void)),
    Length(unsafe extern "C" fn(*mut c_void, Status, usize, *mut c_void)),
    OldSend(unsafe extern "C" fn(*mut c_void, Status)),
    OldTag(unsafe extern "C" fn(*mut c_void, Status, *mut ucp_tag_recv_info)),
    OldLength(unsafe extern "C" fn(*mut c_void, Status, usize)),
}

impl Notify {
    #[inline(always)]
    pub fn of_send(callback: ucp_request_callback) -> Self {
        // SAFETY: each member is a function or null.
        unsafe { callback.send }.map_or(Self::Nobody, Self::Send)
    }

    #[inline(always)]
    pub fn of_tag(callback: ucp_request_callback) -> Self {
        // SAFETY: each member is a function or null.
        unsafe { callback.recv }.map_or(Self::Nobody, Self::Tag)
    }

    #[inline(always)]
    pub fn of_length(callback: ucp_request_callback) -> Self {
        // SAFETY: each member is a function or null.
        unsafe { callback.recv_stream }.map_or(Self::Nobody, Self::Length)
    }

    /// # Safety
    /// The request is the one that the callback was given for.
    #[inline(always)]
    pub(super) unsafe fn call(
        self,
        request: *mut c_void,
        status: Status,
        mut info: ucp_tag_recv_info,
        user_data: *mut c_void,
    ) {
        // SAFETY: the application gave this callback and `user_data` for `request`.
        unsafe {
            match self {
                Self::Nobody => {}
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
    /// A request, whose callback runs at the next progress. MPICH 5 needs that of receives too: it
    /// is ready for the callback of one from any source only when the call has returned.
    Later,
}

#[derive(Clone, Copy)]
pub(crate) enum Flaw {
    Missing,
    NullRequest,
}

pub(crate) struct Options {
    pub datatype: ucp_datatype_t,
    pub flags: u32,
    /// The handle of memory that the application supplies, or null.
    pub request: *mut c_void,
    pub notify: Notify,
    pub user_data: *mut c_void,
    pub timing: Timing,
    /// A `ucs_memory_type`, whose numbering depends on the API version of the context.
    pub memory_type: u32,
    pub flaw: Option<Flaw>,
}

impl Options {
    /// Bytes, and no callback.
    pub const PLAIN: Self = Self {
        datatype: BYTES,
        flags: 0,
        request: std::ptr::null_mut(),
        notify: Notify::Nobody,
        user_data: std::ptr::null_mut(),
        timing: Timing::AtOnce,
        memory_type: ucs_memory_type::UCS_MEMORY_TYPE_HOST as u32,
        flaw: None,
    };

    /// The options of an older send, RMA operation or flush.
    #[inline(always)]
    pub fn old(datatype: ucp_datatype_t, callback: ucp_send_callback_t) -> Self {
        Self { datatype, notify: callback.map_or(Notify::Nobody, Notify::OldSend), ..Self::PLAIN }
    }

    /// The options of an older call whose request memory the application supplies.
    pub fn supplied(datatype: ucp_datatype_t, request: *mut c_void) -> Self {
        let flaw = request.is_null().then_some(Flaw::NullRequest);
        Self { datatype, request, flaw, ..Self::PLAIN }
    }

    /// # Safety
    /// `param` is null or has the fields that its mask names.
    #[inline(always)]
    pub unsafe fn read(
        param: *const ucp_request_param_t,
        notify: fn(ucp_request_callback) -> Notify,
    ) -> Self {
        if param.is_null() {
            return Self { flaw: Some(Flaw::Missing), ..Self::PLAIN };
        }
        // SAFETY: `param` is not null, and only the fields that its mask names are read.
        unsafe {
            let (mask, mut options) = ((*param).op_attr_mask, Self::PLAIN);
            if has!(mask, UCP_OP_ATTR_FIELD_DATATYPE) {
                options.datatype = (*param).datatype;
            }
            if has!(mask, UCP_OP_ATTR_FIELD_FLAGS) {
                options.flags = (*param).flags;
            }
            if has!(mask, UCP_OP_ATTR_FIELD_CALLBACK) {
                options.notify = notify((*param).cb);
            }
            if has!(mask, UCP_OP_ATTR_FIELD_USER_DATA) {
                options.user_data = (*param).user_data;
            }
            if has!(mask, UCP_OP_ATTR_FIELD_REQUEST) {
                options.request = (*param).request;
                options.flaw = options.request.is_null().then_some(Flaw::NullRequest);
            }
            if has!(mask, UCP_OP_ATTR_FIELD_MEMORY_TYPE) {
                options.memory_type = ffi::number((*param).memory_type);
            }
            if has!(mask, UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
                options.timing = Timing::OnlyAtOnce;
            } else if has!(mask, UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
                options.timing = Timing::Later;
            }
            options
        }
    }

    /// Like [`read`](Self::read), for a receive. Also returns where the result goes on immediate
    /// completion, or null.
    ///
    /// # Safety
    /// `param` is null or has the fields that its mask names.
    #[inline(always)]
    pub unsafe fn read_for_receive<T>(
        param: *const ucp_request_param_t,
        notify: fn(ucp_request_callback) -> Notify,
    ) -> (Self, *mut T) {
        // SAFETY: `recv_info` is read only if the mask names it, and both its members are pointers.
        unsafe {
            let options = Self::read(param, notify);
            let has_result =
                !param.is_null() && has!((*param).op_attr_mask, UCP_OP_ATTR_FIELD_RECV_INFO);
            let result = if has_result { (*param).recv_info.length } else { std::ptr::null_mut() };
            (options, result.cast())
        }
    }

    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        self.flaw.map_or(Ok(()), |flaw| Err(flaw.into()))
    }
}

impl From<Flaw> for Error {
    #[cold]
    fn from(flaw: Flaw) -> Self {
        match flaw {
            Flaw::Missing => ffi::invalid("the operation's parameter block is NULL"),
            Flaw::NullRequest => ffi::invalid("the request in the operation's parameters is NULL"),
        }
    }
}
