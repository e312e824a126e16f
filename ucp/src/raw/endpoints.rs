//! The raw worker's endpoints and listeners.

use std::net::SocketAddr;
use std::rc::Rc;

use ucs::{Error, Result};
use uct::{Address, ConnectionRequest, Listener};

use super::worker::Worker;
use crate::core::{Api, CLIENT_SERVER, EndpointKey, Event, RemoteKey};
use crate::engine::{Description, access, background, endpoints, submit};

/// An endpoint to a worker, with one handle. It connects at its first use.
///
/// Without `loopback`, an endpoint to this worker is not paired with itself: the first and the
/// second that are made in this way are a pair, then the third and the fourth, and so on.
pub fn endpoint(worker: &Worker, address: &Address, loopback: bool) -> Result<EndpointKey> {
    endpoints::create(&mut *worker.engine()?, address, loopback)
}

/// An endpoint to the listener at a socket address, with one handle. It connects `from` a local
/// address, or from one that the system picks.
pub fn connect(
    worker: &Worker,
    listener: SocketAddr,
    from: Option<SocketAddr>,
    client_id: u64,
) -> Result<EndpointKey> {
    let engine = &mut *worker.engine()?;
    let call = engine.transport.call(listener, from, client_id)?;
    Ok(engine.core.state.endpoints.connect(call, engine.core.peers.add()))
}

/// Accepts a client of any worker's listener. The endpoint has one handle.
pub fn accept(worker: &Worker, request: ConnectionRequest) -> Result<EndpointKey> {
    endpoints::accept(&mut *worker.engine()?, request)
}

/// Calls `handler` with each client that reaches a socket address.
pub fn listen(
    worker: &Worker,
    at: SocketAddr,
    handler: impl Fn(ConnectionRequest) + 'static,
) -> Result<Listener> {
    let listener = worker.engine()?.transport.listen(at)?;
    worker.handlers.borrow_mut().listeners.insert(listener.id(), Rc::new(handler));
    Ok(listener)
}

/// Drops a listener's handler. Its clients are rejected from here on.
pub fn stop_listening(worker: &Worker, listener: &Listener) {
    let handler = worker.handlers.borrow_mut().listeners.remove(&listener.id());
    drop(handler);
}

/// Counts one more handle of an endpoint.
pub fn retain_endpoint(worker: &Worker, endpoint: EndpointKey) {
    worker.eventually(move |engine| engine.core.state.endpoints.retain(endpoint));
}

/// Releases one handle. With the last one, an endpoint that this side made or accepted is
/// closed in the background.
pub fn release_endpoint(worker: &Worker, endpoint: EndpointKey) {
    worker.eventually(move |engine| background::release_endpoint(&mut engine.core, endpoint));
    if worker.engine().is_ok_and(|engine| {
        engine.core.state.endpoints.get(endpoint).is_none_or(|record| record.handles == 0)
    }) {
        set_error_handler(worker, endpoint, None);
    }
}

/// Closes an endpoint at once. Its requests complete as cancelled.
pub fn abort_endpoint(worker: &Worker, endpoint: EndpointKey) {
    worker.eventually(move |engine| endpoints::abort(engine, endpoint));
}

/// Gives an endpoint error handling: it connects now, and so learns of its peer's failure even
/// if it never sends.
pub fn handle_errors(worker: &Worker, endpoint: EndpointKey) {
    worker.eventually(move |engine| endpoints::handle_errors(engine, endpoint));
}

/// Takes the endpoints for replies whose peers have gone, and that have one handle left.
pub fn take_departed(worker: &Worker) -> Vec<EndpointKey> {
    worker.engine().map_or(Vec::new(), |mut engine| engine.core.state.endpoints.take_departed())
}

/// Sets or removes what is called, once, when an endpoint fails. For the Rust API, setting it
/// gives the endpoint [error handling](handle_errors).
pub fn set_error_handler(worker: &Worker, key: EndpointKey, new: Option<Box<dyn FnOnce(Error)>>) {
    if new.is_some() {
        worker.eventually(move |engine| {
            if engine.core.state.api == Api::Rust {
                endpoints::handle_errors(engine, key);
            } else if let Some(record) = engine.core.state.endpoints.get_mut(key)
                && !record.handles_errors
            {
                record.details.get_or_insert_default().has_error_handler = true;
            }
        });
        if let Some(error) = worker.engine.enter().and_then(|e| e.core.state.endpoints.failure(key))
        {
            worker.eventually(move |e| e.core.state.upcalls.push_event(Event::Failed(key, error)));
        }
    }
    let mut handlers = worker.handlers.borrow_mut();
    let old = match new {
        Some(new) => handlers.failures.insert(key, new),
        None => handlers.failures.remove(&key),
    };
    // Dropping a handler runs the user's code.
    drop(handlers);
    drop(old);
}

/// Drops the handlers of endpoints whose last handle was a message.
pub(super) fn forget_error_handlers(worker: &Worker) {
    let Ok(engine) = worker.engine() else { return };
    let is_gone = |key: &_, _: &mut _| engine.core.state.endpoints.get(*key).is_none();
    let handlers: Vec<_> = worker.handlers.borrow_mut().failures.extract_if(is_gone).collect();
    // Dropping a handler runs the user's code.
    drop(engine);
    drop(handlers);
}

/// `Ok` while an endpoint is open, and otherwise why it is not.
pub fn endpoint_status(worker: &Worker, endpoint: EndpointKey) -> Result<()> {
    worker.engine()?.core.state.endpoints.check_open(endpoint).map(|_| ())
}

/// Whether the peer has closed or aborted the endpoint that is paired with this one.
#[cfg(feature = "tokio")]
pub(crate) fn is_counterpart_closed(worker: &Worker, key: EndpointKey) -> bool {
    let engine = worker.engine.enter();
    engine
        .is_some_and(|it| it.core.state.endpoints.get(key).is_some_and(|r| r.is_counterpart_closed))
}

/// Whether a listener has accepted the endpoint, whatever has become of it since.
#[cfg(feature = "tokio")]
pub(crate) fn was_accepted(worker: &Worker, key: EndpointKey) -> bool {
    let engine = worker.engine.enter();
    engine.is_some_and(|it| it.core.state.endpoints.get(key).is_some_and(|r| r.address.is_some()))
}

/// A number that changes when an endpoint ceases to be open.
pub(crate) fn ended_endpoints(worker: &Worker) -> u32 {
    worker.engine.enter().map_or(0, |engine| engine.core.state.endpoints.ended())
}

/// The local and the remote socket address of an endpoint that was connected or accepted by one.
pub fn socket_addresses(worker: &Worker, key: EndpointKey) -> Option<(SocketAddr, SocketAddr)> {
    worker.engine.enter()?.core.state.endpoints.get(key)?.details.as_ref()?.sockets
}

/// Starts to connect an endpoint, and describes it once it is connected.
pub fn describe(worker: &Worker, endpoint: EndpointKey) -> Result<Option<Description>> {
    let mut engine = worker.engine()?;
    let key = engine.bind(endpoint)?;
    engine.notify_sleepers();
    Ok(engine.describe(key))
}

/// Sends a tagged message of at most [`MAX_TRY_SEND`](crate::MAX_TRY_SEND) bytes now, or fails
/// with [`Status::NoResource`](crate::Status::NoResource) and sends nothing.
pub fn try_send(worker: &Worker, endpoint: EndpointKey, tag: u64, bytes: &[u8]) -> Result<()> {
    submit::try_send(&mut *worker.engine()?, endpoint, tag, bytes)
}

/// Reads a key that an endpoint's peer has packed, from the start of `bytes`.
pub fn unpack_key(worker: &Worker, endpoint: EndpointKey, bytes: &[u8]) -> Result<RemoteKey> {
    access::unpack_key(&mut *worker.engine()?, endpoint, bytes)
}

pub(super) fn report_failure(worker: &Worker, endpoint: EndpointKey, error: Error) {
    let Ok(engine) = worker.engine() else { return };
    let state = &engine.core.state;
    let is_orderly = state.endpoints.left_in_order(endpoint);
    // As in UCX, an endpoint made from an address is told of an orderly exit only if it has
    // error handling.
    let is_told = state.endpoints.get(endpoint).is_some_and(|record| {
        is_orderly == Some(false) || record.handles_errors || record.channel & CLIENT_SERVER != 0
    });
    drop(engine);
    let mut handlers = worker.handlers.borrow_mut();
    let (handler, fallback) = (handlers.failures.remove(&endpoint), handlers.unhandled_failure);
    drop(handlers);
    match (is_orderly, handler, fallback) {
        (Some(_), Some(handler), _) if is_told => handler(error),
        (Some(false), None, Some(fallback)) => fallback(&error),
        _ => {}
    }
}

pub(super) fn report_request(worker: &Worker, request: ConnectionRequest) {
    let handler = worker.handlers.borrow().listeners.get(&request.listener).cloned();
    if let Some(handler) = handler {
        handler(request);
    }
}
