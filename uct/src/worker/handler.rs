//! What a worker tells its user while it progresses.

use ucs::{Error, Result};

use crate::api::{Address, Flow, Payload, PeerId, Sink, Target, Token, UnlandedPut};
use crate::cm::{Admission, ConnectionRequest};
use crate::registry::Lane;

/// The lanes to a peer. A pair of workers has one connection, whichever of them asked for it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Connection {
    /// The peer.
    pub peer: PeerId,
    /// The peer's address.
    pub address: Address,
    /// A lane for each transport that works between the two.
    pub lanes: Vec<Lane>,
    /// What this worker's [handshake hooks](crate::HandshakeHooks) granted the peer.
    #[doc(hidden)]
    pub granted: u64,
    /// What the peer's [handshake hooks](crate::HandshakeHooks) granted this worker.
    #[doc(hidden)]
    pub received: u64,
    /// This side has dialed. Its request may be older than a connection that has ended since.
    #[doc(hidden)]
    pub is_dialer: bool,
}

/// Receives the events of a worker.
#[expect(unused_variables, reason = "the names document the provided methods")]
pub trait Handler {
    /// A connection is up. No message of it comes before this.
    fn connected(&mut self, connection: Connection) -> Token;

    /// A short or copied message has arrived.
    fn message(&mut self, token: Token, id: u8, payload: Payload<'_>) -> Flow;

    /// Whether messages with this id take long to be acted on, as when they are only queued here.
    /// The lane then leaves it to the user to
    /// [anticipate a reply](Lane::anticipate_reply).
    #[inline(always)]
    #[doc(hidden)]
    fn defers(id: u8) -> bool {
        false
    }

    /// Returns a function that receives several messages of one connection in a row, in place of
    /// [`message`](Self::message). A handler can then look the connection up once for all of them.
    #[inline(always)]
    #[doc(hidden)]
    fn recipient(&mut self, token: Token) -> impl FnMut(u8, Payload<'_>) -> Flow {
        move |id, payload| Handler::message(self, token, id, payload)
    }

    /// Where the `len` bytes of a zero-copy message go; `None` or a shorter range discards them. It
    /// is asked again for each piece that arrives, so the answer may change.
    fn place(
        &mut self,
        token: Token,
        id: u8,
        header: Payload<'_>,
        len: usize,
    ) -> Option<Target<'_>> {
        None
    }

    /// All of a zero-copy message has arrived.
    fn placed(&mut self, token: Token, id: u8, header: Payload<'_>, len: usize) {}

    /// A connection's lane has failed, and another transport now carries its messages behind the
    /// same endpoint. The endpoint accepts no more puts, gets or atomics.
    #[doc(hidden)]
    fn failed_over(&mut self, token: Token, transport: &'static str) {}

    /// Hands back the puts that a lane can no longer carry, oldest first, before any flush that
    /// covers them is complete. Returns whether the handler sends them by another path; if not,
    /// that flush fails.
    #[doc(hidden)]
    fn unlanded(&mut self, token: Token, puts: Vec<UnlandedPut>) -> bool {
        false
    }

    /// A connection has ended, after its last message, or could not be made. `why` is `Ok` if the
    /// peer disconnected in good order, which only a lane that carries messages can tell.
    fn disconnected(&mut self, peer: PeerId, why: Result<()>);

    /// A peer cannot be reached, and is still being dialed because of
    /// [`WorkerOptions::silence_limit`](crate::WorkerOptions::silence_limit). `why` is the error
    /// that [`disconnected`](Self::disconnected) would have been given now without that option.
    ///
    /// It is called once for each outage, also if the two have no connection yet. If
    /// [`Worker::connect`](crate::Worker::connect) names the peer while the outage lasts, it is
    /// called again when the next attempt has failed.
    fn silent(&mut self, peer: PeerId, why: Error) {}

    /// A client has reached a [`Listener`](crate::Listener). Dropping the request rejects it.
    fn requested(&mut self, request: ConnectionRequest) {}

    /// A listener has answered [`Worker::call`](crate::Worker::call), or the call has failed.
    fn answered(&mut self, call: u64, answer: Result<Admission>) {}

    /// A peer's handshake hooks have granted a
    /// [request to cancel a disconnect](crate::Worker::request_cancel_disconnect).
    #[doc(hidden)]
    fn disconnect_canceled(&mut self, peer: PeerId, subject: u64) {}

    /// Up to some hundred progress calls have passed.
    #[doc(hidden)]
    fn poll_timers(&mut self) {}

    /// About 10 ms have passed while the worker progressed.
    #[doc(hidden)]
    fn tick(&mut self) {}
}

impl<H: Handler> Sink for H {
    #[inline(always)]
    fn message(&mut self, token: Token, id: u8, payload: Payload<'_>) -> Flow {
        Handler::message(self, token, id, payload)
    }

    #[inline(always)]
    fn defers(id: u8) -> bool {
        <H as Handler>::defers(id)
    }

    #[inline(always)]
    fn recipient(&mut self, token: Token) -> impl FnMut(u8, Payload<'_>) -> Flow {
        Handler::recipient(self, token)
    }

    #[inline(always)]
    fn place(
        &mut self,
        token: Token,
        id: u8,
        header: Payload<'_>,
        len: usize,
    ) -> Option<Target<'_>> {
        Handler::place(self, token, id, header, len)
    }

    #[inline(always)]
    fn placed(&mut self, token: Token, id: u8, header: Payload<'_>, len: usize) {
        Handler::placed(self, token, id, header, len)
    }

    fn unlanded(&mut self, token: Token, puts: Vec<UnlandedPut>) -> bool {
        Handler::unlanded(self, token, puts)
    }
}
