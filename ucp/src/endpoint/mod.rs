//! Endpoints: the safe handle here, and the engine's side in the submodules.

mod abort;
mod close;
mod description;
mod life;
mod table;

use std::net::SocketAddr;

pub use description::Description;
pub(crate) use table::{CALLED, Endpoints};
use ucs::{Error, Result};

use crate::raw::{Action, EndpointKey};
use crate::{Call, Fits, Mode, Single, Worker};

/// A connection to another worker. Clones are handles to the same endpoint. Cloning and dropping
/// them never waits for the lock under which handlers run.
///
/// Dropping the last handle closes it in the background, as the worker progresses. To know that
/// everything has arrived before the program ends, wait for [`close`](Self::close).
pub struct Endpoint<M: Mode = Single> {
    pub(crate) worker: Worker<M>,
    pub(crate) key: EndpointKey,
}

impl<M: Mode> Endpoint<M> {
    /// Wraps a handle that the endpoint's reference count includes already.
    pub(crate) fn new(worker: Worker<M>, key: EndpointKey) -> Self {
        Self { worker, key }
    }

    /// Makes a new handle, and adds it to the endpoint's reference count.
    pub(crate) fn retain(worker: &Worker<M>, key: EndpointKey) -> Self {
        // SAFETY: the closure holds only a key, which is `Send`.
        unsafe { worker.without_waiting(move |worker| worker.raw.retain_endpoint(key)) };
        Self::new(worker.clone(), key)
    }

    /// The worker that the endpoint belongs to.
    #[inline]
    pub fn worker(&self) -> &Worker<M> {
        &self.worker
    }

    /// Completes when the puts, gets and atomics that were posted so far are done at the peer, and
    /// the messages would arrive even if this process exited. It does not wait for a message that
    /// needs a matching receive. It fails if the peer has refused a put or an atomic since the last
    /// flush.
    pub fn flush(&self) -> Call<'_, (), (), M> {
        Call::bare(&self.worker, Action::Flush(self.key))
    }

    /// Closes the endpoint, once all that was posted on it is complete and flushed. It also
    /// succeeds if the peer has already left in good order.
    pub fn close(&self) -> Call<'_, (), (), M> {
        Call::bare(&self.worker, Action::Close(self.key))
    }

    /// Closes the endpoint at once. Its operations complete as cancelled, and their messages may or
    /// may not arrive. Other endpoints to the same peer are not affected.
    pub fn abort(&self) {
        self.worker.lock().raw.abort_endpoint(self.key);
    }

    /// `Ok` while the endpoint is open, and otherwise why it is not.
    pub fn status(&self) -> Result<()> {
        self.worker.lock().raw.endpoint_status(self.key)
    }

    /// Sets what progress calls, once, when the endpoint has failed: its peer has left, has died or
    /// cannot be reached. That can be known only once one of the two has used the connection.
    pub fn set_error_handler(&self, handler: impl FnOnce(Error) + Fits<M> + 'static) {
        self.worker.lock().raw.set_error_handler(self.key, Some(Box::new(handler)));
    }

    /// Connects the endpoint if need be, waits for that, and says which transports and protocols it
    /// uses.
    pub fn describe(&self) -> Result<Description> {
        let mut outcome = None;
        loop {
            self.worker.progress_until(None, || {
                outcome = self.worker.lock().raw.describe(self.key).transpose();
                outcome.is_some()
            });
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
    }

    /// The socket address of this side, if the endpoint was [connected](Worker::connect) or
    /// [accepted](crate::ConnectionRequest::accept). A client has one once the server has accepted
    /// it.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.worker.lock().raw.socket_addresses(self.key).map(|(local, _)| local)
    }

    /// Like [`local_addr`](Self::local_addr), for the peer's side.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.worker.lock().raw.socket_addresses(self.key).map(|(_, peer)| peer)
    }
}

impl<M: Mode> Clone for Endpoint<M> {
    fn clone(&self) -> Self {
        Self::retain(&self.worker, self.key)
    }
}

impl<M: Mode> Drop for Endpoint<M> {
    fn drop(&mut self) {
        let key = self.key;
        // SAFETY: the closure holds only a key, which is `Send`.
        unsafe { self.worker.without_waiting(move |worker| worker.raw.release_endpoint(key)) }
    }
}

impl<M: Mode> PartialEq for Endpoint<M> {
    fn eq(&self, other: &Self) -> bool {
        (self.key, &self.worker) == (other.key, &other.worker)
    }
}

impl<M: Mode> Eq for Endpoint<M> {}

impl<M: Mode> std::hash::Hash for Endpoint<M> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.key.hash(state);
    }
}

impl<M: Mode> std::fmt::Debug for Endpoint<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} of {:?}", self.key, self.worker)
    }
}
