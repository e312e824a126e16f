//! Closing endpoints.

use std::ffi::{c_uint, c_void};

use ucp::raw::Action;

use crate::abi::ucp_ep_close_flags::UCP_EP_CLOSE_FLAG_FORCE;
use crate::abi::ucp_ep_close_mode::*;
use crate::abi::*;
use crate::ffi::{self, live, pointer_of};
use crate::request::{Notify, Options, Payload};

/// # Safety
/// The C contract.
unsafe fn close(handle: ucp_ep_h, options: &Options, is_forced: bool) -> *mut c_void {
    // SAFETY: the caller's promise. The endpoint came from a box, which leaves the table here.
    pointer_of(|| unsafe {
        let (worker, key) =
            live(handle, "endpoint").map(|endpoint| (endpoint.worker(), endpoint.key))?;
        options.check()?;
        let _lock = worker.lock();
        if worker.endpoints.get(key) != Some(handle) {
            return Err(ffi::invalid("the endpoint is being closed already"));
        }
        worker.raw.set_error_handler(key, None);
        worker.endpoints.0.borrow_mut().remove(key);
        if is_forced {
            worker.raw.abort_endpoint(key);
            worker.raw.run_completions();
        }
        let action = if is_forced { Action::Nothing } else { Action::Close(key) };
        let result = worker.start(options, action, Payload::Closing(handle), |_| {});
        worker.raw.release_endpoint(key);
        Ok(result)
    })
}

/// Closes and frees an endpoint, once all that was posted on it is complete and flushed. That needs no
/// progress of the peer's unless accesses or large messages are under way, and succeeds if the peer has
/// left in good order. With `UCP_EP_CLOSE_FLAG_FORCE` it closes at once: its requests complete as
/// cancelled, and their callbacks run, inside the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: the C contract.
    unsafe {
        let options = Options::read(param, Notify::of_send);
        close(ep, &options, has!(options.flags, UCP_EP_CLOSE_FLAG_FORCE))
    }
}

/// The older form of `ucp_ep_close_nbx`. `mode` is a `ucp_ep_close_mode`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_close_nb(ep: ucp_ep_h, mode: c_uint) -> ucs_status_ptr_t {
    if mode > UCP_EP_CLOSE_MODE_FLUSH as c_uint {
        return pointer_of(|| Err(ffi::invalid(format!("there is no closing mode {mode}"))));
    }
    // SAFETY: the C contract.
    unsafe { close(ep, &Options::PLAIN, mode == UCP_EP_CLOSE_MODE_FORCE as c_uint) }
}

/// The oldest form of `ucp_ep_close_nbx`, which flushes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_disconnect_nb(ep: ucp_ep_h) -> ucs_status_ptr_t {
    // SAFETY: the C contract.
    unsafe { close(ep, &Options::PLAIN, false) }
}

/// Like `ucp_disconnect_nb`, and progresses until that is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_destroy(ep: ucp_ep_h) {
    // SAFETY: the C contract.
    unsafe { crate::request::wait(ucp_disconnect_nb(ep)) };
}
