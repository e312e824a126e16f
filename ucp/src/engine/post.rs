//! Starting an operation that needs a request: each action is handed to its protocol.

use std::ptr::NonNull;

use slotmap::Key;
use ucs::{Error, Status};
use uct::{Endpoint, Pace};

use super::{Action, EndpointKey, Engine, Stored};
use crate::protocol::{CreditCheck, Delivery, MessageId, Protocol, charge};
use crate::request::{Active, Data, FlushKind, Remote, Request, TagKind, Task, What};

impl Engine {
    /// Starts an operation in `memory`. It may be complete when this returns.
    ///
    /// # Safety
    /// As for [`raw::Worker::post`](crate::raw::Worker::post).
    #[inline(always)]
    pub unsafe fn post(&mut self, action: Action<'_>, data: Data, memory: NonNull<Request>) {
        // SAFETY: `memory` and the buffer of `data` stay valid until the request is complete, as
        // this function requires.
        let request = |tag, task| unsafe { Active::new(memory, data, tag, task) };
        let action = match action {
            Action::Receive { tag, mask } => {
                match self.core.state.matcher.take_for_receive(tag, mask) {
                    Some(message) => return self.post_held(request(0, Task::Committed), message),
                    None => return self.core.state.matcher.post(tag, mask, request),
                }
            }
            Action::StreamReceive { endpoint, multiple } if data.remaining() > 0 => {
                match self.core.waiting_receives(endpoint) {
                    Some(receives) => {
                        let task = Task::Streaming { endpoint, multiple };
                        return receives.push_back(request(endpoint.data().as_ffi(), task));
                    }
                    None => action,
                }
            }
            action => action,
        };
        self.post_other(action, request(0, Task::Committed));
    }

    #[inline(never)]
    fn post_held(&mut self, request: Active, message: Stored) {
        self.core.receive_held(request, message);
        self.notify_sleepers();
    }

    #[inline(never)]
    fn post_other(&mut self, action: Action<'_>, request: Active) {
        match action {
            Action::Send { endpoint, tag, synchronous } => {
                let kind = if synchronous { TagKind::Synchronous } else { TagKind::Plain };
                self.post_tagged(request, endpoint, tag, kind);
            }
            Action::FastSend { endpoint, tag } => {
                self.post_tagged(request, endpoint, tag, TagKind::Fast)
            }
            Action::Receive { .. } => self.core.state.finish(request, Status::InvalidParam),
            Action::ReceiveMessage(message) => self.post_held(request, message.0),
            Action::AmSend { endpoint, id, header, reply, delivery } => {
                self.post_am(request, endpoint, (id, reply, delivery), header)
            }
            Action::StreamSend(endpoint) => {
                self.submit(request, endpoint, What::Stream, Delivery::Eager)
            }
            Action::StreamReceive { endpoint, multiple } => {
                self.core.receive_stream(request, endpoint, multiple)
            }
            Action::Put { endpoint, address, key, notify } => {
                self.post_put(request, endpoint, address, key, notify)
            }
            Action::Get { endpoint, address, key } => {
                self.post_get(request, endpoint, address, key)
            }
            Action::Atomic { endpoint, address, key, atomic, fetch } => {
                self.post_atomic(request, endpoint, (address, key), atomic, fetch)
            }
            Action::Flush(endpoint) => {
                if self.transport.has_news() {
                    self.notice_dead_owner(Some(endpoint));
                }
                // A flush is how programs check a new endpoint. One that cannot be bound fails it
                // below.
                let _ = self.bind(endpoint);
                self.core.post_flush(request, endpoint, FlushKind::Flush)
            }
            Action::Nothing => self.core.state.complete(request),
            Action::FlushAll => {
                if self.transport.has_news() {
                    self.notice_dead_owner(None);
                }
                self.core.post_flush_all(request)
            }
            Action::Close(endpoint) => self.core.post_flush(request, endpoint, FlushKind::Close),
        }
        self.notify_sleepers();
    }

    pub fn post_tagged(
        &mut self,
        mut request: Active,
        endpoint: EndpointKey,
        tag: u64,
        kind: TagKind,
    ) {
        request.tag = tag;
        let delivery =
            if let TagKind::Notice { .. } = kind { Delivery::Eager } else { Delivery::Auto };
        self.submit(request, endpoint, What::Tag(kind), delivery);
    }

    /// Queues a request for an endpoint's peer, and connects if this is its first use.
    pub fn submit(
        &mut self,
        mut request: Active,
        endpoint: EndpointKey,
        what: What,
        delivery: Delivery,
    ) {
        match self.bind(endpoint) {
            Ok(key) => {
                request.task = Task::Remote(Remote::new(endpoint, what, delivery));
                self.core.peers[key].enqueue(request, &mut self.core.state);
            }
            Err(error) => {
                if let What::Am { header: Some(header), .. } = what {
                    self.core.state.store.put(header);
                }
                self.refuse(request, endpoint, &error);
            }
        }
    }

    /// Fails a send or an access as it is posted. A flush reports that only if the caller does not
    /// look.
    #[cold]
    pub fn refuse(&mut self, mut request: Active, endpoint: EndpointKey, error: &Error) {
        (request.task, request.tag) = (Task::Refused, endpoint.data().as_ffi());
        self.core.state.fail(request, error);
    }

    /// Sends a tagged message now, or fails with [`Status::NoResource`] and sends nothing.
    #[inline(never)]
    pub fn try_send(&mut self, endpoint: EndpointKey, tag: u64, bytes: &[u8]) -> Result<(), Error> {
        if bytes.len() > crate::tag::MAX_TRY_SEND {
            let why = format!(
                "cannot send {} bytes with try_send: the limit is {}",
                bytes.len(),
                crate::tag::MAX_TRY_SEND
            );
            return Err(Error::new(Status::ExceedsLimit, why));
        }
        let key = self.bind(endpoint)?;
        self.notify_sleepers();
        let (peer, state, cost) =
            (&mut self.core.peers[key], &mut self.core.state, charge(bytes.len()));
        match peer.is_clear().then(|| peer.check_credit(cost, state)) {
            Some(CreditCheck::Enough) => {}
            Some(CreditCheck::Denied) => {
                peer.report_denial(state);
                return Err(Status::NoResource.into());
            }
            Some(CreditCheck::Asked) | None => return Err(Status::NoResource.into()),
        }
        let lane = &mut peer.lanes.as_mut().ok_or(Status::NoResource)?.messages;
        let _done = lane.send_short(MessageId::TAG, tag, bytes, Pace::NowOrNever)?;
        peer.credit.left -= cost;
        peer.count(Protocol::Eager, bytes.len());
        peer.mark_unflushed(state);
        Ok(())
    }
}
