//! What a request is doing, which also says where the engine keeps it.

use ucs::Status;
use uct::{Atomic, Payload, Rkeys, Slot};

use super::Body;
use crate::engine::{DepositKey, EndpointKey, RequestId, Stored};
use crate::protocol::{Delivery, NO_CHANNEL};

pub(crate) enum Task {
    /// Past the point where it could be withdrawn.
    Committed,
    /// The request has ended, and waits for its callback to run.
    Completed,
    /// A flush of the worker, which waits for its peers.
    FlushAll { is_abandoned: bool },
    /// A send or an access that failed when it was posted. Its tag is its endpoint's key.
    Refused,
    /// A receive in the matcher.
    Posted { mask: u64, sequence: u64 },
    /// A receive in its endpoint's stream, complete at the next multiple of this many bytes.
    Streaming { endpoint: EndpointKey, multiple: usize },
    /// A receive that has matched a message whose data is being fetched for a closing sender.
    Claiming(DepositKey),
    /// In one of a peer's queues, or in its table of requests that await an answer.
    Remote(Remote),
}

pub(crate) struct Remote {
    /// Null for a receive, for what a peer asked for, and for a send that has outlasted its
    /// endpoint.
    pub endpoint: EndpointKey,
    /// The request's id on the wire, once it has one.
    pub id: RequestId,
    pub what: What,
    pub stage: Stage,
    pub delivery: Delivery,
    /// The peer has denied it credit, so it is sent by rendezvous whatever `delivery` says.
    pub is_denied: bool,
    /// The application has dropped or freed the request, and will not learn when it completes.
    pub is_abandoned: bool,
    /// The application has cancelled the request or aborted its endpoint, so no later flush covers
    /// it.
    pub is_withdrawn: bool,
    /// The send is a rendezvous in place of an eager send, so a close must deliver it like an eager
    /// one.
    pub expects_buffering: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TagKind {
    Plain,
    /// The caller is blocked until the send completes, so the rendezvous threshold is higher.
    Fast,
    Synchronous,
    /// The notification of a put. If `guarded`, the target drops it when that put failed.
    Notice {
        guarded: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FlushKind {
    Fence,
    Flush,
    Close,
}

pub(crate) enum What {
    Tag(TagKind),
    /// The header is a copy, kept until it is sent.
    Am {
        id: u16,
        reply: bool,
        header_len: u16,
        header: Option<Stored>,
    },
    Stream,
    /// With `notify`, the notification has the request's tag.
    Put {
        region: u64,
        address: u64,
        notify: bool,
        keys: Rkeys,
    },
    Get {
        region: u64,
        address: u64,
        keys: Rkeys,
    },
    Atomic {
        region: u64,
        address: u64,
        atomic: Atomic,
        fetch: bool,
        keys: Rkeys,
    },
    Flush(FlushKind),
    /// The receiving end of a rendezvous, which ends with the endpoint that is paired with
    /// `channel`.
    Receive {
        channel: u64,
    },
    /// The data that a peer's get asked for.
    Reply,
}

impl What {
    /// Drops an access's rkeys, so that it goes as messages and not by RDMA.
    pub fn forget_keys(&mut self) {
        if let Self::Put { keys, .. } | Self::Get { keys, .. } | Self::Atomic { keys, .. } = self {
            *keys = Rkeys::default();
        }
    }

    pub fn is_flush(&self) -> bool {
        matches!(self, Self::Flush(_))
    }

    /// Whether this is an RMA operation or a flush, whose answer a fence or flush must wait for.
    pub fn is_access(&self) -> bool {
        matches!(self, Self::Put { .. } | Self::Get { .. } | Self::Atomic { .. } | Self::Flush(_))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// In the queue of sends, and nothing of it has left.
    Queued,
    /// At the head of that queue, and some of it has left.
    Started,
    /// A put at the head of that queue, which leaves in zero-copy pieces; or one that has left so.
    InPlace,
    /// The peer knows of the send, and has not reported a match.
    RtsSent,
    /// Like `RtsSent`, and the peer has been asked to cancel the send.
    Canceling,
    /// The request awaits an answer, a transport completion or its turn, and cannot be cancelled.
    Waiting,
    /// A close whose control message is queued. It is complete once that has been sent.
    Announced,
    /// The request sends the data that the peer's request `receiver` asked for, between these
    /// offsets.
    Sending { receiver: u64, start: usize, end: usize, zero_copy: bool, last: bool },
    /// The request awaits data messages, and has `arrived` of the `expected` bytes.
    Receiving { arrived: usize, expected: usize },
}

impl Stage {
    /// Whether a send may wait for good, because no receive is known to have matched it.
    pub fn is_unmatched(self) -> bool {
        matches!(self, Self::RtsSent | Self::Canceling)
    }

    /// Whether the receiver may pull a send's data, or ask for it.
    pub fn awaits_receiver(self) -> bool {
        self.is_unmatched() || self == Self::Waiting
    }
}

impl Remote {
    /// Detaches the request from its endpoint, so that no flush covers it.
    pub fn disown(&mut self) {
        (self.endpoint, self.is_withdrawn) = (EndpointKey::default(), true);
        if let What::Receive { channel } = &mut self.what {
            *channel = NO_CHANNEL;
        }
    }

    /// Whether a flush of the endpoint covers the request. It does not cover a send that awaits a
    /// receive.
    pub fn is_covered_by_flush(&self) -> bool {
        let is_own = !matches!(self.what, What::Flush(_) | What::Receive { .. } | What::Reply);
        is_own && !self.is_withdrawn && (self.id == 0 || self.what.is_access())
    }

    pub fn new(endpoint: EndpointKey, what: What, delivery: Delivery) -> Self {
        Self {
            endpoint,
            id: RequestId::default(),
            what,
            stage: Stage::Queued,
            delivery,
            is_denied: false,
            is_abandoned: false,
            is_withdrawn: false,
            expects_buffering: false,
        }
    }
}

impl Body {
    /// The state of a request that a peer holds.
    #[inline]
    pub fn remote(&mut self) -> &mut Remote {
        if !matches!(self.task, Task::Remote(_)) {
            self.receive_from(NO_CHANNEL);
        }
        match &mut self.task {
            Task::Remote(remote) => remote,
            _ => unreachable!("it was just made remote"),
        }
    }

    /// Makes the request the receiving end of a message from the peer's endpoint on `channel`.
    #[inline]
    pub fn receive_from(&mut self, channel: u64) {
        let what = What::Receive { channel };
        self.task = Task::Remote(Remote::new(EndpointKey::default(), what, Delivery::Auto));
    }

    pub fn is_receive_from(&self, from: u64) -> bool {
        matches!(self.task, Task::Remote(Remote { what: What::Receive { channel }, .. }) if channel == from)
    }

    /// Whether the application has dropped or freed the request before its completion.
    pub fn is_abandoned(&self) -> bool {
        match self.task {
            Task::FlushAll { is_abandoned } | Task::Remote(Remote { is_abandoned, .. }) => {
                is_abandoned
            }
            _ => false,
        }
    }

    pub fn as_remote(&self) -> Option<&Remote> {
        if let Task::Remote(remote) = &self.task { Some(remote) } else { None }
    }

    /// Whether the request is anything but a flush, a fence or a close.
    pub fn is_message(&self) -> bool {
        !matches!(&self.task, Task::Remote(Remote { what: What::Flush(_), .. }))
    }

    pub fn has_started(&self) -> bool {
        matches!(&self.task, Task::Remote(Remote { stage: Stage::Started, .. }))
    }

    pub fn is_guarded_notice(&self) -> bool {
        let Task::Remote(remote) = &self.task else { return false };
        matches!(remote.what, What::Tag(TagKind::Notice { guarded: true }))
    }

    pub fn belongs_to(&self, endpoint: EndpointKey) -> bool {
        matches!(&self.task, Task::Remote(remote) if remote.endpoint == endpoint)
    }
}

impl super::Active {
    /// Records the tag and the length of the message that a receive has matched.
    #[inline(always)]
    pub fn matched(&mut self, tag: u64, len: usize) {
        (self.tag, self.len) = (tag, len);
        if len > self.data.remaining() {
            self.outcome = Status::MessageTruncated;
        }
    }

    /// Stores a whole message in a receive that has room for it in place, and needs no tag set.
    #[inline(always)]
    pub fn store_whole(&mut self, bytes: Payload<'_>) {
        // SAFETY: whoever posted the receive keeps its memory writable while it is active.
        unsafe { self.data.unpack_whole(bytes) };
        self.len = bytes.len();
    }

    /// Stores the next bytes of a receive. Those that do not fit are dropped.
    #[inline(always)]
    pub fn store(&mut self, bytes: Payload<'_>) {
        // SAFETY: whoever posted the receive keeps its memory writable while it is active.
        if let Err(status) = unsafe { self.data.unpack(bytes) } {
            self.note_failure(status);
        }
    }

    /// Packs all the remaining bytes of a send into memory.
    ///
    /// # Safety
    /// That many bytes may be written at `target`.
    pub unsafe fn load_into(&mut self, mut target: *mut u8) {
        while self.data.remaining() > 0 && !self.outcome.is_error() {
            let room = self.data.remaining();
            // SAFETY: `target` has room for the remaining bytes, as this function requires.
            target = target
                .wrapping_add(unsafe { Slot::fill(target, room, |slot| self.load(slot, room)) });
        }
    }

    /// Packs up to `limit` of the next bytes of a send.
    #[inline(always)]
    pub fn load(&mut self, slot: &mut Slot<'_>, limit: usize) {
        // SAFETY: whoever posted the send keeps its memory readable while it is active.
        if let Err(status) = unsafe { self.data.pack(slot, limit) } {
            self.note_failure(status);
        }
    }
}
