//! Starting operations: first without a request, if that can be done, and otherwise with one.

use std::ptr::NonNull;

use ucs::{Error, Status};
use uct::{Atomic, Endpoint, Lane, Pace, Slot};

use super::{Core, EndpointKey, Engine, Peer, Stored};
use crate::am::MAX_HEADER;
use crate::protocol::{Delivery, Funds, Kind, Protocol, charge};
use crate::raw::Message;
use crate::request::{Active, Data, FlushKind, Remote, Request, TagKind, Task, What};
use crate::rma::RemoteKey;

/// What an operation does with its [`Data`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Action<'a> {
    /// Sends it with a tag.
    Send {
        /// Where to.
        endpoint: EndpointKey,
        /// The tag.
        tag: u64,
        /// It is complete only once a receive has matched it.
        synchronous: bool,
    },
    /// Receives the first message whose tag equals `tag` in the bits of `mask`.
    Receive {
        /// The tag to match.
        tag: u64,
        /// The bits that count.
        mask: u64,
    },
    /// Receives a message that a probe took, or the data of an active message.
    ReceiveMessage(Message),
    /// Sends it as an active message.
    AmSend {
        /// Where to.
        endpoint: EndpointKey,
        /// The handler's id.
        id: u16,
        /// The header. It is copied.
        header: &'a [u8],
        /// The handler is given an endpoint to reply on.
        reply: bool,
        /// Whether the data waits for the handler to ask for it.
        delivery: Delivery,
    },
    /// Appends it to an endpoint's stream.
    StreamSend(EndpointKey),
    /// Fills it from an endpoint's stream.
    StreamReceive {
        /// Whose stream.
        endpoint: EndpointKey,
        /// It is complete when it is full, or has a multiple of this many bytes.
        multiple: usize,
    },
    /// Writes it to a peer's memory.
    Put {
        /// The peer.
        endpoint: EndpointKey,
        /// Where, in the peer's address space.
        address: u64,
        /// The key of the region.
        key: &'a RemoteKey,
        /// The tag of an empty message that the peer gets once the data has landed.
        notify: Option<u64>,
    },
    /// Fills it from a peer's memory.
    Get {
        /// The peer.
        endpoint: EndpointKey,
        /// From where, in the peer's address space.
        address: u64,
        /// The key of the region.
        key: &'a RemoteKey,
    },
    /// Applies an atomic operation to a peer's memory.
    Atomic {
        /// The peer.
        endpoint: EndpointKey,
        /// The word, in the peer's address space.
        address: u64,
        /// The key of the region.
        key: &'a RemoteKey,
        /// The operation.
        atomic: Atomic,
        /// The word's old value is wanted: in the data, if there is room, and as the request's value.
        fetch: bool,
    },
    /// Waits until what was posted on an endpoint has left for good, and its accesses are done.
    Flush(EndpointKey),
    /// The same for all endpoints.
    FlushAll,
    /// Closes an endpoint, after all that was posted on it is complete and flushed.
    Close(EndpointKey),
    /// Succeeds at once, for a caller that must hand out a request where it needs none.
    Nothing,
}

impl Action<'_> {
    /// All that is left of one that is refused. A whole action that reaches a call has to be built in
    /// memory, on the usual path too.
    #[inline(always)]
    pub(crate) fn into_message(self) -> Option<Message> {
        if let Self::ReceiveMessage(message) = self { Some(message) } else { None }
    }

    /// Whether it waits for something that a peer has not sent yet.
    #[inline(always)]
    pub(crate) fn is_receive(&self) -> bool {
        matches!(self, Self::Receive { .. } | Self::StreamReceive { .. })
    }
}

impl Peer {
    /// Sends a whole message of `len` bytes after `lead` bytes of header, if only a few stores do it.
    ///
    /// # Safety
    /// With `EXPRESS`, as for [`Lane::send_express`].
    #[inline(always)]
    unsafe fn send_by<const EXPRESS: bool>(
        &mut self,
        kind: u8,
        lead: usize,
        len: usize,
        pack: impl FnOnce(&mut Slot<'_>),
    ) -> bool {
        // The narrow limit tells the compiler that no sum below overflows.
        if len >= self.single_limit as usize {
            return false;
        }
        let cost = if kind == Kind::PUT { 0 } else { charge(len) };
        let (Some(left), Some(link)) = (self.credit.left.checked_sub(cost), &mut self.link) else {
            return false;
        };
        let (credit, counters, lane) = (&mut self.credit.left, &link.counters, &mut link.messages);
        let pack = inlined(
            #[inline(always)]
            move |slot| {
                pack(slot);
                *credit = left;
                counters.count(Protocol::Eager, len);
            },
        );
        if EXPRESS {
            // SAFETY: the caller's promise.
            unsafe { lane.send_express(kind, lead + len, pack) }
        } else {
            lane.send_inline(kind, lead + len, pack)
        }
    }

    #[inline(always)]
    fn send_single(
        &mut self,
        kind: u8,
        lead: usize,
        len: usize,
        pack: impl FnOnce(&mut Slot<'_>),
    ) -> bool {
        // SAFETY: it is not express.
        unsafe { self.send_by::<false>(kind, lead, len, pack) }
    }

    /// # Safety
    /// The memory is readable. With `EXPRESS`, also as for [`Lane::send_express`].
    #[inline(always)]
    pub(crate) unsafe fn send_tagged<const EXPRESS: bool>(
        &mut self,
        tag: u64,
        memory: *const [u8],
    ) -> bool {
        // SAFETY: the caller's promise, and the slot is made to hold the memory.
        unsafe {
            let payload = appending(memory);
            self.send_by::<EXPRESS>(
                Kind::TAG,
                size_of::<u64>(),
                memory.len(),
                #[inline(always)]
                move |slot| {
                    slot.push_word(tag);
                    payload(slot);
                },
            )
        }
    }
}

/// Only a closure that is an argument can be marked.
#[inline(always)]
fn inlined<F: FnOnce(&mut Slot<'_>)>(pack: F) -> F {
    pack
}

/// What appends `memory` to a slot.
///
/// # Safety
/// The memory is readable, and fits every slot that the result is given.
#[inline(always)]
unsafe fn appending(memory: *const [u8]) -> impl Fn(&mut Slot<'_>) {
    #[inline(always)]
    move |slot| {
        // SAFETY: the caller's promise.
        unsafe { slot.push_raw(memory.cast(), memory.len()) }
    }
}

impl Core {
    /// Does the whole operation if that is quick and needs no request. Returns the value that an
    /// atomic fetched, or zero.
    ///
    /// # Safety
    /// The memory of `data` allows what the action does with it.
    #[inline(always)]
    pub unsafe fn post_inline(&mut self, action: &Action<'_>, data: &Data) -> Option<u64> {
        const WORD: usize = size_of::<u64>();
        let memory = data.as_contiguous()?;
        let len = memory.len();
        // SAFETY: the caller vouches for the memory, and each slot below is made to hold it.
        let payload = unsafe { appending(memory) };
        let is_done = match *action {
            Action::Send { endpoint, tag, synchronous: false } => {
                // SAFETY: the caller vouches for the memory.
                unsafe { self.open_peer(endpoint)?.send_tagged::<false>(tag, memory) }
            }
            Action::AmSend {
                endpoint,
                id,
                header,
                reply: false,
                delivery: Delivery::Auto | Delivery::Eager,
            } if header.len() <= MAX_HEADER => {
                let total = len.checked_add(header.len())?;
                self.open_peer(endpoint)?.send_single(
                    Kind::AM,
                    WORD,
                    total,
                    #[inline(always)]
                    |slot| {
                        slot.push_word(u64::from(id) | (header.len() as u64) << 16);
                        slot.push(header);
                        payload(slot);
                    },
                )
            }
            Action::StreamSend(endpoint) if len > 0 => {
                let channel = self.state.endpoints.channel(endpoint);
                self.open_peer(endpoint)?.send_single(
                    Kind::STREAM,
                    WORD,
                    len,
                    #[inline(always)]
                    |slot| {
                        slot.push_word(channel);
                        payload(slot);
                    },
                )
            }
            Action::Put { endpoint, address, key, notify: None } if !key.inner.is_mapped() => {
                key.inner.check(address, len, uct::Access::Write).ok()?;
                let peer = self
                    .open_peer(endpoint)
                    .filter(|peer| peer.is_unflushed && peer.id() == key.owner)
                    // An adapter writes without the owner's progress, which a message would need.
                    .filter(|peer| key.inner.adapter_keys().is_empty() || !peer.has_adapter())?;
                let is_sent = peer.send_single(
                    Kind::PUT,
                    2 * WORD,
                    len,
                    #[inline(always)]
                    |slot| {
                        slot.push_word(key.inner.id());
                        slot.push_word(address);
                        payload(slot);
                    },
                );
                peer.accesses.unconfirmed |= is_sent;
                peer.accesses.unfenced |= is_sent;
                is_sent
            }
            // SAFETY: the caller vouches for the local memory, and the key is mapped.
            Action::Put { endpoint, address, key, notify: None } => unsafe {
                let put = |lane: &mut Lane| lane.put(memory, address, Some(&key.inner));
                self.open_peer(endpoint)?.access_directly(key, len, put)
            },
            // SAFETY: the caller vouches for the local memory, and the key is mapped.
            Action::Get { endpoint, address, key } => unsafe {
                let get = |lane: &mut Lane| lane.get(memory, address, Some(&key.inner));
                self.open_peer(endpoint)?.access_directly(key, len, get)
            },
            Action::Atomic { endpoint, address, key, atomic, .. } => {
                let (peer, mut old) = (self.open_peer(endpoint)?, 0u64);
                // SAFETY: the key is mapped, the result is a local, and the caller vouches for the memory.
                unsafe {
                    let apply =
                        |lane: &mut Lane| lane.atomic(atomic, address, &key.inner, &mut old);
                    peer.access_directly(key, atomic.width as usize, apply).then_some(())?;
                    ucs::cpu::copy(
                        old.to_le_bytes().as_ptr(),
                        memory.cast(),
                        len.min(atomic.width as usize),
                    );
                }
                return Some(old);
            }
            _ => false,
        };
        is_done.then_some(0)
    }
}

impl Engine {
    /// Starts an operation in `memory`. It may be complete when this returns.
    ///
    /// # Safety
    /// As for [`raw::Worker::post`](crate::raw::Worker::post).
    #[inline(always)]
    pub unsafe fn post(&mut self, action: Action<'_>, data: Data, memory: NonNull<Request>) {
        // SAFETY: the caller's promise.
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
                        return receives
                            .push_back(request(0, Task::Streaming { endpoint, multiple }));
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
        self.disturb();
    }

    #[inline(never)]
    fn post_other(&mut self, action: Action<'_>, request: Active) {
        match action {
            Action::Send { endpoint, tag, synchronous } => {
                let kind = if synchronous { TagKind::Synchronous } else { TagKind::Plain };
                self.post_tagged(request, endpoint, tag, kind);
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
            Action::Flush(endpoint) => self.core.post_flush(request, endpoint, FlushKind::Flush),
            Action::Nothing => self.core.state.complete(request),
            Action::FlushAll => self.core.post_flush_all(request),
            Action::Close(endpoint) => self.core.post_flush(request, endpoint, FlushKind::Close),
        }
        self.disturb();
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
                self.core.state.fail(request, &error);
            }
        }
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
        self.disturb();
        let (peer, state, cost) =
            (&mut self.core.peers[key], &mut self.core.state, charge(bytes.len()));
        if !peer.is_clear() || peer.funds(cost, state) != Funds::Enough {
            return Err(Status::NoResource.into());
        }
        let lane = &mut peer.link.as_mut().ok_or(Status::NoResource)?.messages;
        let _done = lane.send_short(Kind::TAG, tag, bytes, Pace::NowOrNever)?;
        peer.credit.left -= cost;
        peer.count(Protocol::Eager, bytes.len());
        peer.mark_unflushed(state);
        Ok(())
    }
}
