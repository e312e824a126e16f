//! Serving clients that connect by socket address.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use ucs::Result;
use ucs::sync::lock;

use super::{Mode, Single, Worker};
use crate::Endpoint;

#[derive(Default)]
struct Waiting {
    requests: VecDeque<uct::ConnectionRequest>,
    waker: Option<Waker>,
}

/// Takes in clients at a socket address, until it is dropped. Their requests arrive while the
/// worker progresses.
pub struct Listener<M: Mode = Single> {
    inner: ManuallyDrop<uct::Listener>,
    waiting: Arc<Mutex<Waiting>>,
    worker: Worker<M>,
}

impl<M: Mode> Worker<M> {
    /// Listens for clients that [connect](Self::connect). With port 0, the system picks one.
    pub fn listen(&self, at: SocketAddr) -> Result<Listener<M>> {
        let waiting = Arc::<Mutex<Waiting>>::default();
        let queue = waiting.clone();
        let inner = self.lock().raw.listen(at, move |request| {
            let mut waiting = lock(&queue);
            waiting.requests.push_back(request);
            let waker = waiting.waker.take();
            drop(waiting);
            if let Some(waker) = waker {
                waker.wake();
            }
        })?;
        Ok(Listener { inner: ManuallyDrop::new(inner), waiting, worker: self.clone() })
    }
}

impl<M: Mode> Listener<M> {
    /// The socket address that the listener is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.inner.local_addr()
    }

    /// The next client, if one is waiting.
    pub fn try_next(&mut self) -> Option<ConnectionRequest<M>> {
        let inner = lock(&self.waiting).requests.pop_front()?;
        Some(ConnectionRequest { inner, worker: self.worker.clone() })
    }

    /// The next client. Dropping the future loses none. Without an executor, pass it to
    /// [`Worker::block_on`].
    pub async fn next(&mut self) -> ConnectionRequest<M> {
        std::future::poll_fn(move |context| {
            let old = lock(&self.waiting).waker.replace(context.waker().clone());
            drop(old);
            self.try_next().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

impl<M: Mode> Drop for Listener<M> {
    fn drop(&mut self) {
        // SAFETY: the field is taken once, here, and its type is `Send`.
        unsafe {
            let inner = ManuallyDrop::take(&mut self.inner);
            self.worker.without_waiting(move |worker| worker.raw.stop_listening(&inner));
        }
    }
}

impl<M: Mode> std::fmt::Debug for Listener<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.fmt(f)
    }
}

/// A client that waits for the server's answer, and has been told nothing yet. Dropping the request
/// rejects it.
pub struct ConnectionRequest<M: Mode = Single> {
    inner: uct::ConnectionRequest,
    worker: Worker<M>,
}

impl<M: Mode> ConnectionRequest<M> {
    /// The socket address that the client comes from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.inner.from
    }

    /// What the client passed to [`Worker::connect_as`], or zero.
    pub fn client_id(&self) -> u64 {
        self.inner.client_id
    }

    /// Accepts the client. The two then use the best transport between them.
    pub fn accept(self) -> Result<Endpoint<M>> {
        let key = self.worker.lock().raw.accept(self.inner)?;
        Ok(Endpoint::new(self.worker, key))
    }

    /// Rejects the client, whose endpoint fails with [`Status::Rejected`](crate::Status::Rejected).
    pub fn reject(self) {}
}

impl<M: Mode> std::fmt::Debug for ConnectionRequest<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.fmt(f)
    }
}
