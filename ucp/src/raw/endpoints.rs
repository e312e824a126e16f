//! The raw worker's endpoints and listeners.

use std::net::SocketAddr;
use std::rc::Rc;

use ucs::{Error, Result};
use uct::{Address, ConnectionRequest, Listener};

use super::{Api, EndpointKey, Worker};
use crate::RemoteKey;
use crate::endpoint::{CALLED, Description};
use crate::engine::Event;

impl Worker {
    /// An endpoint to a worker, with one handle. It connects at its first use.
    pub fn endpoint(&self, address: &Address) -> Result<EndpointKey> {
        self.engine()?.create_endpoint(address, true)
    }

    /// Like [`endpoint`](Self::endpoint), but an endpoint to this worker is not paired with itself:
    /// the first and the second that are made in this way are a pair, then the third and the
    /// fourth, and so on.
    pub fn endpoint_without_loopback(&self, address: &Address) -> Result<EndpointKey> {
        self.engine()?.create_endpoint(address, false)
    }

    /// An endpoint to the listener at a socket address, with one handle. It connects `from` a local
    /// address, or from one that the system picks.
    pub fn connect(
        &self,
        listener: SocketAddr,
        from: Option<SocketAddr>,
        client_id: u64,
    ) -> Result<EndpointKey> {
        self.engine()?.call(listener, from, client_id)
    }

    /// Accepts a client of any worker's listener. The endpoint has one handle.
    pub fn accept(&self, request: ConnectionRequest) -> Result<EndpointKey> {
        self.engine()?.accept(request)
    }

    /// Calls `handler` with each client that reaches a socket address.
    pub fn listen(
        &self,
        at: SocketAddr,
        handler: impl Fn(ConnectionRequest) + 'static,
    ) -> Result<Listener> {
        let listener = self.engine()?.transport.listen(at)?;
        self.handlers.borrow_mut().listeners.insert(listener.id(), Rc::new(handler));
        Ok(listener)
    }

    /// Drops a listener's handler. Its clients are rejected from here on.
    pub fn stop_listening(&self, listener: &Listener) {
        let handler = self.handlers.borrow_mut().listeners.remove(&listener.id());
        drop(handler);
    }

    /// Counts one more handle of an endpoint.
    pub fn retain_endpoint(&self, endpoint: EndpointKey) {
        self.eventually(move |engine| engine.core.state.endpoints.retain(endpoint));
    }

    /// Releases one handle. With the last one, an endpoint that this side made or accepted is
    /// closed in the background.
    pub fn release_endpoint(&self, endpoint: EndpointKey) {
        self.eventually(move |engine| engine.core.release_endpoint(endpoint));
        if self.engine().is_ok_and(|engine| {
            engine.core.state.endpoints.get(endpoint).is_none_or(|record| record.handles == 0)
        }) {
            self.set_error_handler(endpoint, None);
        }
    }

    /// Closes an endpoint at once. Its requests complete as cancelled.
    pub fn abort_endpoint(&self, endpoint: EndpointKey) {
        self.eventually(move |engine| engine.abort_endpoint(endpoint));
    }

    /// Gives an endpoint error handling: it connects now, and so learns of its peer's failure even
    /// if it never sends.
    pub fn handle_errors(&self, endpoint: EndpointKey) {
        self.eventually(move |engine| engine.handle_errors(endpoint));
    }

    /// Takes the endpoints for replies whose peers have gone, and that have one handle left.
    pub fn take_departed(&self) -> Vec<EndpointKey> {
        self.engine()
            .map(|mut engine| engine.core.state.endpoints.take_departed())
            .unwrap_or_default()
    }

    /// Sets or removes what is called, once, when an endpoint fails. For the Rust API, setting it
    /// gives the endpoint [error handling](Self::handle_errors).
    pub fn set_error_handler(
        &self,
        endpoint: EndpointKey,
        handler: Option<Box<dyn FnOnce(Error)>>,
    ) {
        if handler.is_some() {
            self.eventually(move |engine| {
                if engine.core.state.api == Api::Rust {
                    engine.handle_errors(endpoint);
                }
            });
        }
        let failure =
            self.engine().ok().and_then(|engine| engine.core.state.endpoints.failure(endpoint));
        if let (Some(error), Some(_)) = (failure, &handler) {
            self.eventually(move |engine| {
                engine.core.state.announce(Event::Failed(endpoint, error))
            });
        }
        let mut handlers = self.handlers.borrow_mut();
        let old = match handler {
            Some(handler) => handlers.failures.insert(endpoint, handler),
            None => handlers.failures.remove(&endpoint),
        };
        // Dropping a handler runs the user's code.
        drop(handlers);
        drop(old);
    }

    /// Sets what is called for each endpoint that has no error handler, when its peer has died or
    /// cannot be reached.
    pub fn on_unhandled_failure(&self, handler: fn(&Error)) {
        self.handlers.borrow_mut().unhandled_failure = Some(handler);
    }

    /// Drops the handlers of endpoints whose last handle was a message.
    pub(super) fn forget_error_handlers(&self) {
        let Ok(engine) = self.engine() else { return };
        let is_gone = |key: &_, _: &mut _| engine.core.state.endpoints.get(*key).is_none();
        let handlers: Vec<_> = self.handlers.borrow_mut().failures.extract_if(is_gone).collect();
        // Dropping a handler runs the user's code.
        drop(engine);
        drop(handlers);
    }

    /// `Ok` while an endpoint is open, and otherwise why it is not.
    pub fn endpoint_status(&self, endpoint: EndpointKey) -> Result<()> {
        self.engine()?.core.state.endpoints.check_open(endpoint).map(|_| ())
    }

    /// The local and the remote socket address of an endpoint that was connected or accepted by
    /// one.
    pub fn socket_addresses(&self, endpoint: EndpointKey) -> Option<(SocketAddr, SocketAddr)> {
        self.engine().ok()?.core.state.endpoints.get(endpoint)?.details.as_ref()?.sockets
    }

    /// Starts to connect an endpoint, and describes it once it is connected.
    pub fn describe(&self, endpoint: EndpointKey) -> Result<Option<Description>> {
        let mut engine = self.engine()?;
        let key = engine.bind(endpoint)?;
        engine.notify_sleepers();
        Ok(engine.describe(key))
    }

    /// Sends a tagged message of at most [`MAX_TRY_SEND`](crate::MAX_TRY_SEND) bytes now, or fails
    /// with [`Status::NoResource`](crate::Status::NoResource) and sends nothing.
    pub fn try_send(&self, endpoint: EndpointKey, tag: u64, bytes: &[u8]) -> Result<()> {
        self.engine()?.try_send(endpoint, tag, bytes)
    }

    /// Reads a key that an endpoint's peer has packed, from the start of `bytes`.
    pub fn unpack_key(&self, endpoint: EndpointKey, bytes: &[u8]) -> Result<RemoteKey> {
        self.engine()?.unpack_key(endpoint, bytes)
    }

    pub(super) fn report_failure(&self, endpoint: EndpointKey, error: Error) {
        let Ok(engine) = self.engine() else { return };
        let state = &engine.core.state;
        let is_orderly = state.endpoints.left_in_order(endpoint);
        // As in UCX, an endpoint made from an address is told of an orderly exit only if it has
        // error handling.
        let is_told = state.endpoints.get(endpoint).is_some_and(|record| {
            is_orderly == Some(false) || record.handles_errors || record.channel & CALLED != 0
        });
        drop(engine);
        let mut handlers = self.handlers.borrow_mut();
        let (handler, fallback) = (handlers.failures.remove(&endpoint), handlers.unhandled_failure);
        drop(handlers);
        match (is_orderly, handler, fallback) {
            (Some(_), Some(handler), _) if is_told => handler(error),
            (Some(false), None, Some(fallback)) => fallback(&error),
            _ => {}
        }
    }

    pub(super) fn report_request(&self, request: ConnectionRequest) {
        let handler = self.handlers.borrow().listeners.get(&request.listener).cloned();
        if let Some(handler) = handler {
            handler(request);
        }
    }
}
