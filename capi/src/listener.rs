//! Listeners, and the clients that wait for their answer.

use std::ptr::NonNull;

use ucp::raw::{ConnectionRequest, Listener};
use ucs::{Result, Status};

use crate::abi::ucp_listener_params_field::*;
use crate::abi::*;
use crate::ffi::{self, live, place, present, status_of};
use crate::worker::ucp_worker;

/// A listener.
pub struct ucp_listener {
    inner: Listener,
    worker: NonNull<ucp_worker>,
}

/// A client that waits for an answer.
pub struct ucp_conn_request(ConnectionRequest);

/// # Safety
/// The handle is null or live, and is not used again.
pub(crate) unsafe fn take_request(handle: ucp_conn_request_h) -> Result<ConnectionRequest> {
    present(handle, "connection request")?;
    // SAFETY: a live handle came from a box.
    Ok(unsafe { Box::from_raw(handle) }.0)
}

/// Listens for clients. Progress calls the handler with each.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_create(
    worker: ucp_worker_h,
    params: *const ucp_listener_params_t,
    listener_p: *mut ucp_listener_h,
) -> Status {
    // SAFETY: `worker` is null or live, `params` is null or has the fields that its mask names, and
    // `listener_p` is null or writable. The worker owns the handler, so it outlives the handler's
    // reference to it.
    status_of(|| unsafe {
        let (worker, result): (&'static ucp_worker, _) =
            (live(worker, "worker")?, place(listener_p)?);
        present(params, "listener's parameter block")?;
        let at = given!(params.sockaddr if UCP_LISTENER_PARAM_FIELD_SOCK_ADDR);
        let at = ffi::socket_address(
            at.ok_or_else(|| ffi::invalid("a listener needs a socket address"))?,
        )?;
        let _lock = worker.lock();
        let inner = match (
            given!(params.conn_handler if UCP_LISTENER_PARAM_FIELD_CONN_HANDLER),
            given!(params.accept_handler if UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER),
        ) {
            (Some(ucp_listener_conn_handler { cb: Some(handler), arg }), None) => {
                worker.raw.listen(at, move |client| {
                    handler(Box::into_raw(Box::new(ucp_conn_request(client))), arg)
                })
            }
            (None, Some(ucp_listener_accept_handler { cb: Some(handler), arg })) => {
                worker.raw.listen(at, move |client| {
                    match worker.raw.accept(client).and_then(|key| worker.adopt_endpoint(key)) {
                        Ok(endpoint) => handler(endpoint, arg),
                        Err(error) => _ = ffi::report(error),
                    }
                })
            }
            _ => Err(ffi::invalid("a listener needs either a conn_handler or an accept_handler")),
        }?;
        let listener = Box::into_raw(Box::new(ucp_listener { inner, worker: worker.into() }));
        worker.listeners.borrow_mut().insert(*result.write(listener));
        Ok(())
    })
}

/// Stops listening. Clients that the handler was given must still be accepted or rejected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_destroy(listener: ucp_listener_h) {
    if listener.is_null() {
        return;
    }
    // SAFETY: `listener` is the box that `ucp_listener_create` made, and its worker outlives it.
    let (worker, ending) = unsafe { ((*listener).worker.as_ref(), Box::from_raw(listener)) };
    let _lock = worker.lock();
    worker.listeners.borrow_mut().remove(&listener);
    worker.raw.stop_listening(&ending.inner);
}

/// Says where a listener listens.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_query(
    listener: ucp_listener_h,
    attr: *mut ucp_listener_attr_t,
) -> Status {
    use ucp_listener_attr_field::*;
    // SAFETY: `listener` is null or live, and `attr` is null or has the fields that its mask names.
    status_of(|| unsafe {
        let address = live(listener, "listener")?.inner.local_addr();
        present(attr, "query")?;
        answer!(attr.sockaddr if UCP_LISTENER_ATTR_FIELD_SOCKADDR => ffi::socket_storage(address));
        Ok(())
    })
}

/// Rejects a client, whose endpoint fails with `UCS_ERR_REJECTED`, and frees `conn_request`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_listener_reject(
    listener: ucp_listener_h,
    conn_request: ucp_conn_request_h,
) -> Status {
    status_of(|| {
        present(listener, "listener")?;
        // SAFETY: `conn_request` is null or live, and is not used again.
        unsafe { take_request(conn_request) }.map(drop)
    })
}

/// Says who a client is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_conn_request_query(
    conn_request: ucp_conn_request_h,
    attr: *mut ucp_conn_request_attr_t,
) -> Status {
    use ucp_conn_request_attr_field::*;
    // SAFETY: `conn_request` is null or live, and `attr` is null or has the fields that its mask
    // names.
    status_of(|| unsafe {
        let client = &live(conn_request, "connection request")?.0;
        present(attr, "query")?;
        answer!(attr.client_address if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR => ffi::socket_storage(client.from));
        answer!(attr.client_id if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID => client.client_id);
        Ok(())
    })
}
