//! Making and changing endpoints.

pub mod close;

use ucp::raw::{self, ConnectionRequest, EndpointKey};
use ucs::{Result, Status};

use crate::abi::ucp_ep_params_field::*;
use crate::abi::ucp_ep_params_flags_field::*;
use crate::abi::ucp_err_handling_mode::*;
use crate::abi::*;
use crate::ffi::{self, Name, Object, place, pointer_of, present, status_of};
use crate::object::endpoint::Endpoint;
use crate::object::handles::EndpointData;
use crate::object::worker::{Worker, read_address};

pub mod query;

/// # Safety
/// `params` has the fields that its mask names, and the pointers in them are valid.
unsafe fn connect(worker: &Worker, params: *const ucp_ep_params_t) -> Result<EndpointKey> {
    // SAFETY: `params` has the fields that its mask names, and the addresses and the connection
    // request in them are null or valid.
    unsafe {
        let client = given!(params.conn_request if UCP_EP_PARAM_FIELD_CONN_REQUEST);
        let client = client.map(|client| ConnectionRequest::take(client)).transpose()?;
        let handles_errors = handles_errors(params)?;
        let flags = given!(params.flags if UCP_EP_PARAM_FIELD_FLAGS).unwrap_or(0);
        let listener = given!(params.sockaddr if UCP_EP_PARAM_FIELD_SOCK_ADDR)
            .filter(|_| has!(flags, UCP_EP_PARAMS_FLAGS_CLIENT_SERVER));
        let address = given!(params.address if UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
        let key = match (client, listener, address) {
            (Some(client), ..) => raw::accept(&worker.raw, *client),
            (_, Some(listener), _) => {
                let from = given!(params.local_sockaddr if UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR);
                let from = from.map(|from| ffi::socket_address(from)).transpose()?;
                let sends_id = has!(flags, UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID);
                let id = if sends_id { worker.client_id } else { 0 };
                raw::connect(&worker.raw, ffi::socket_address(listener)?, from, id)
            }
            (.., Some(address)) => {
                let loopback = !(has!(flags, UCP_EP_PARAMS_FLAGS_NO_LOOPBACK));
                raw::endpoint(&worker.raw, &read_address(address)?, loopback)
            }
            _ => Err(ffi::invalid(
                "an endpoint needs an address, a conn_request, or a sockaddr with UCP_EP_PARAMS_FLAGS_CLIENT_SERVER",
            )),
        }?;
        if handles_errors {
            raw::handle_errors(&worker.raw, key);
        }
        Ok(key)
    }
}

/// Whether the error-handling mode is other than `UCP_ERR_HANDLING_MODE_NONE`.
///
/// # Safety
/// `params` has the fields that its mask names.
unsafe fn handles_errors(params: *const ucp_ep_params_t) -> Result<bool> {
    // SAFETY: `err_mode` is read only if the mask names it, and then it is initialised.
    match unsafe {
        given!(params.err_mode if UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE)
            .map(|mode| ffi::number(mode))
    } {
        Some(mode) if mode > UCP_ERR_HANDLING_MODE_FAILOVER as u32 => {
            Err(ffi::invalid(format!("there is no error-handling mode {mode}")))
        }
        mode => Ok(mode.is_some_and(|mode| mode != UCP_ERR_HANDLING_MODE_NONE as u32)),
    }
}

/// Applies the parameters that `ucp_ep_modify_nb` can change.
///
/// # Safety
/// `handle` is live, `params` has the fields that its mask names, and the worker is locked.
unsafe fn configure(
    Endpoint { worker, key }: Endpoint<'_>,
    handle: ucp_ep_h,
    params: *const ucp_ep_params_t,
) {
    // SAFETY: `handle` is live, and `params` has the fields that its mask names. Closing the
    // endpoint removes the handler that refers to it.
    unsafe {
        let Some(endpoint) = EndpointData::get(handle) else { return };
        if let Some(ucp_err_handler { cb, arg }) =
            given!(params.err_handler if UCP_EP_PARAM_FIELD_ERR_HANDLER)
        {
            let handler = cb.map(|cb| {
                Box::new(move |error: ucs::Error| {
                    ucs::info!("an endpoint has failed: {error}");
                    cb(endpoint.user_data.get(), handle, error.status());
                }) as Box<dyn FnOnce(_)>
            });
            endpoint.user_data.set(arg);
            raw::set_error_handler(&worker.raw, key, handler);
        }
        if let Some(data) = given!(params.user_data if UCP_EP_PARAM_FIELD_USER_DATA) {
            endpoint.user_data.set(data);
        }
        if let name @ Some(_) = given!(params.name if UCP_EP_PARAM_FIELD_NAME) {
            endpoint.name.set(Name::new(name));
        }
    }
}

/// Makes an endpoint, which can be used at once. It never waits for the peer. With error handling it
/// starts to connect, and otherwise it does that at its first use. An address that UCX made
/// is refused with `UCS_ERR_INVALID_ADDR`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_create(
    worker: ucp_worker_h,
    params: *const ucp_ep_params_t,
    ep_p: *mut ucp_ep_h,
) -> Status {
    // SAFETY: `worker` is null or live, `params` is null or has the fields that its mask names, and
    // `ep_p` is null or writable.
    status_of(|| unsafe {
        let (worker, result) = (Worker::of(worker)?, place(ep_p)?);
        present(params, "endpoint's parameter block")?;
        let _lock = worker.lock();
        let key = connect(worker, params)?;
        configure(Endpoint { worker, key }, *result.write(worker.adopt_endpoint(key)?), params);
        Ok(())
    })
}

/// Changes an endpoint's error handler, `user_data` or name. It is complete at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_modify_nb(
    ep: ucp_ep_h,
    params: *const ucp_ep_params_t,
) -> ucs_status_ptr_t {
    // SAFETY: `ep` is null or from a live worker, and `params` is null or has the fields that its
    // mask names.
    pointer_of(|| unsafe {
        let endpoint = Endpoint::of(ep)?;
        let _lock = endpoint.worker.lock();
        present(params, "endpoint's parameter block")?;
        let fixed = [
            UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
            UCP_EP_PARAM_FIELD_SOCK_ADDR,
            UCP_EP_PARAM_FIELD_CONN_REQUEST,
            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
        ];
        if fixed.into_iter().any(|field| has!((*params).field_mask, field)) {
            return Err(ffi::invalid(
                "an endpoint's peer and error-handling mode cannot be changed",
            ));
        }
        configure(endpoint, ep, params);
        Ok(std::ptr::null_mut())
    })
}
