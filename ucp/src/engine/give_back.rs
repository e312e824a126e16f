//! Operations that the application has dropped. A receive gives back what it has got, so that the
//! next one gets that in its turn, and the failure of an access is left for a flush to report.

use std::ptr::NonNull;

use slotmap::KeyData;
use ucs::{Error, Status};

use super::{Core, DepositKey, EndpointKey, PeerKey, Sender, State, Stored};
use crate::protocol::Fetched;
use crate::request::{Active, Body, Callback, Request, Task, What};

/// The kind of an operation, which decides what happens when it is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A tagged receive.
    TagReceive,
    /// A receive of a stream's bytes.
    StreamReceive,
    /// A flush or a close.
    Flush,
    /// Anything else.
    Other,
}

impl Body {
    /// The endpoint of a stream receive, or of a send or an access that was refused when it was
    /// posted.
    fn tagged_endpoint(&self) -> EndpointKey {
        KeyData::from_ffi(self.tag).into()
    }
}

impl State {
    /// A copy of what a receive has stored, with how a receive of that copy must end.
    fn read_back(&mut self, receive: &Body) -> Fetched {
        let is_truncated = receive.len > receive.data.capacity();
        let len = receive.len.min(receive.data.capacity());
        if let Some(mut copy) = self.store.get(len, [][..].into()) {
            // SAFETY: the receive has stored `len` bytes, and its buffer is valid until it has been
            // given back. The copy has room for them, and is whole if they could be read.
            if unsafe { receive.data.read_back(copy.data(), len) } {
                // SAFETY: all of the payload has just been written.
                unsafe { copy.assume_filled() };
                let status = if is_truncated { Status::MessageTruncated } else { Status::Ok };
                return (Some(copy), (status, 0));
            }
            self.store.put(copy);
        }
        let why = "a dropped receive had the data, and there was no memory to give it back in";
        (None, (Status::NoMemory, self.record(&Error::new(Status::NoMemory, why))))
    }

    /// The message of a tagged receive that has ended.
    fn message_of(&mut self, receive: &Body) -> Fetched {
        match receive.outcome {
            Status::Ok | Status::MessageTruncated => self.read_back(receive),
            failure => (None, (failure, receive.cause)),
        }
    }

    pub fn finish_dropped_receive(
        &mut self,
        request: Active,
        (key, callback): (DepositKey, Callback),
    ) {
        let message = self.message_of(&request);
        self.settle_deposit(key, message);
        request.set_callback(callback);
        self.complete(request);
    }
}

impl Core {
    /// Handles a request that the application has dropped without reading its result.
    ///
    /// A request that is still in progress afterwards runs `callback` when it completes.
    ///
    /// # Safety
    /// The request was posted on this engine in this role, and it and its buffer stay valid until
    /// it is complete.
    pub unsafe fn give_back(&mut self, request: NonNull<Request>, role: Role, callback: Callback) {
        // SAFETY: the request is valid, as this function requires.
        let results = unsafe { request.as_ref() }.results();
        match (role, results) {
            (Role::TagReceive, Some(receive)) => {
                if matches!(receive.outcome, Status::Ok | Status::MessageTruncated) {
                    self.restore_whole(receive);
                }
            }
            (Role::StreamReceive, Some(receive)) => self.restore_bytes(receive),
            (Role::Flush, Some(flush)) => self.state.failures.take_back(flush),
            (Role::Other, Some(access)) if matches!(access.task, Task::Refused) => {
                let (endpoint, end) = (access.tagged_endpoint(), (access.outcome, access.cause));
                let endpoint = self.state.endpoints.if_not_closed(endpoint);
                self.state.failures.record(endpoint, PeerKey::default(), end);
            }
            (_, Some(_)) => {}
            // SAFETY: the request is in progress on this engine, and stays valid.
            (_, None) => unsafe {
                request.as_ref().set_callback(Some(callback));
                self.leave(request, role, callback);
            },
        }
    }

    /// # Safety
    /// As for [`give_back`](Self::give_back), and the request is in progress.
    unsafe fn leave(&mut self, request: NonNull<Request>, role: Role, callback: Callback) {
        // SAFETY: the request is valid, and the body is not used once the request has been moved.
        let Some(body) = (unsafe { Active::peek(request) }) else { return };
        let withdrawn = match (role, &body.task) {
            // SAFETY: a request whose task is `Posted` is in the matcher.
            (_, Task::Posted { .. }) => Some(unsafe { self.state.matcher.withdraw(request) }),
            (_, &Task::Streaming { endpoint, .. }) => {
                let stream = self.state.endpoints.stream(endpoint);
                // SAFETY: a request whose task is `Streaming` is among the stream's receives.
                let receive = stream.map(|stream| unsafe { stream.receives.remove(request) });
                receive.inspect(|receive| self.restore_bytes(receive))
            }
            (Role::TagReceive, &Task::Claiming(key)) => {
                let receive = self.state.deposits.unclaim(key);
                receive.inspect(|receive| self.restore_deposit(key, receive))
            }
            // The request has completed, and only its callback is still to run.
            (Role::StreamReceive, _) => return self.restore_bytes(body),
            (Role::Flush, Task::Completed) => return self.state.failures.take_back(body),
            (Role::TagReceive, Task::Completed) => {
                if matches!(body.outcome, Status::Ok | Status::MessageTruncated) {
                    self.restore_whole(body);
                }
                return;
            }
            (Role::TagReceive, _) => {
                let key = self.state.deposits.open();
                self.restore_deposit(key, body);
                self.state.dropped_receives.insert(request.addr().get(), (key, callback));
                // SAFETY: the request is in progress, and is listed among the dropped receives.
                return unsafe { request.as_ref().intercept() };
            }
            // SAFETY: the request is valid and in progress.
            (Role::Flush | Role::Other, _) => return unsafe { self.abandon(request) },
        };
        if let Some(mut receive) = withdrawn {
            (receive.outcome, receive.task) = (Status::Canceled, Task::Committed);
            receive.publish();
        }
    }

    /// Records that the application no longer wants a send to arrive, although it cannot be
    /// withdrawn.
    ///
    /// # Safety
    /// The request is valid, and was posted on this engine.
    pub unsafe fn disregard(&mut self, request: NonNull<Request>) {
        // SAFETY: the request is valid, and the body is not used after this call.
        if let Some(Body { task: Task::Remote(remote), .. }) = unsafe { Active::peek(request) } {
            remote.is_withdrawn |= matches!(remote.what, What::Tag(_) | What::Am { .. });
        }
    }

    /// Records that nobody will see how a request ends. A close need not wait for such a send, and
    /// such a flush leaves its failure for the next.
    ///
    /// # Safety
    /// The request is valid, and was posted on this engine.
    pub unsafe fn abandon(&mut self, request: NonNull<Request>) {
        // SAFETY: the request is valid, and the body is not used once the request has been moved.
        let remote = match unsafe { Active::peek(request) }.map(|body| &mut body.task) {
            Some(Task::Remote(remote)) => remote,
            Some(Task::FlushAll { is_abandoned }) => return *is_abandoned = true,
            _ => return,
        };
        remote.is_abandoned = true;
        if remote.stage.is_unmatched()
            && let Some(record) = self.state.endpoints.get(remote.endpoint)
            && let Some(peer) = self.peers.get_mut(record.peer)
        {
            peer.reconsider_close(remote, &mut self.state);
        }
    }

    /// Gives back the message of a tagged receive that has got all of it.
    fn restore_whole(&mut self, receive: &Body) {
        match self.state.read_back(receive) {
            (Some(message), (Status::Ok, _)) => self.restore(message, receive),
            fetched => {
                let key = self.state.deposits.open();
                self.state.settle_deposit(key, fetched);
                self.restore_deposit(key, receive);
            }
        }
    }

    /// Gives back a message whose data is, or will be, in a deposit.
    fn restore_deposit(&mut self, key: DepositKey, receive: &Body) {
        let Some(mut record) = self.state.store.get(0, [][..].into()) else {
            ucs::error!("the message of a dropped receive is lost: out of memory");
            return self.state.drop_deposit(key);
        };
        record.sender = Sender::Deposit(key, receive.len);
        self.restore(record, receive);
    }

    /// Hands a message to a receive that waits for it, or else keeps it in its place by arrival.
    fn restore(&mut self, mut message: Stored, receive: &Body) {
        (message.tag, message.arrival) = (receive.tag, receive.arrival);
        match self.state.matcher.claim(message.tag) {
            Some(next) => self.receive_held(next, message),
            None => self.state.matcher.restore(message),
        }
    }

    /// Gives back the bytes of a stream receive.
    fn restore_bytes(&mut self, receive: &Body) {
        let (state, endpoint) = (&mut self.state, receive.tagged_endpoint());
        if receive.len == 0 {
            return;
        }
        let (bytes, _) = state.read_back(receive);
        state.unread(endpoint, bytes, receive.arrival);
        // The next receive may have some of the bytes that follow, so it starts again.
        let Some(stream) = state.endpoints.open_stream(endpoint) else { return };
        let Some(mut next) = stream.receives.pop_front_if(|next| next.len > 0) else { return };
        let mut data = next.data;
        // SAFETY: the receive is in progress, so its scatter list is valid.
        if unsafe { data.rewind() } {
            let (bytes, _) = state.read_back(&next);
            state.unread(endpoint, bytes, next.arrival);
            (next.data, next.len) = (data, 0);
        }
        match state.endpoints.open_stream(endpoint) {
            Some(stream) => stream.receives.push_front(next),
            None => state.finish(next, Status::Canceled),
        }
    }
}
