//! What a request is doing, which also says where the engine keeps it.

use slotmap::KeyData;
use ucs::Status;
use uct::{Atomic, Rkeys};

use crate::core::{
    BounceKey, Data, Delivery, EndpointKey, NO_CHANNEL, RegionAddress, RequestId, Stored,
};

/// The status that a request ends with, and the number of its
/// [recorded](crate::core::State::record) cause, or zero.
pub(crate) type End = (Status, u32);

pub(crate) enum Task {
    /// The request can no longer be withdrawn.
    Committed,
    /// The request has ended, and waits for its callback to run.
    Completed,
    /// A flush or close without a callback has ended, and waits for the callbacks that it covers.
    Flushed,
    /// A flush of the worker, which waits for its peers.
    FlushAll { is_abandoned: bool },
    /// A send or an access that failed when it was posted. Its tag is its endpoint's key.
    Refused,
    /// A receive in the matcher.
    Posted { mask: u64, sequence: u64 },
    /// A receive in its endpoint's stream, complete at the next multiple of this many bytes.
    Streaming { endpoint: EndpointKey, multiple: usize },
    /// A receive that has matched a bounce buffer whose data has not arrived.
    Claiming(BounceKey),
    /// The request is in one of a peer's queues, or in its table of requests that await an answer.
    Remote(Remote),
}

pub(crate) struct Remote {
    /// Null for a receive, for what a peer asked for, and for a send detached from its endpoint.
    pub endpoint: EndpointKey,
    pub(in crate::core) id: RequestId,
    pub op: Op,
    pub stage: Stage,
    pub delivery: Delivery,
    /// The peer has denied it credit, so it is sent by rendezvous whatever `delivery` says.
    pub is_denied: bool,
    /// The application has dropped or freed the request, and will not learn when it completes.
    pub is_abandoned: bool,
    /// The request was cancelled or its endpoint aborted, so no later flush covers it.
    pub is_withdrawn: bool,
    /// The send is a rendezvous in place of an eager send, so a close must deliver it.
    pub expects_buffering: bool,
    /// How often the adapter has tried the atomic as a [compare-and-swap](Atomic::as_compare_swap).
    pub attempts: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TagKind {
    /// An ordinary send.
    Plain,
    /// The caller blocks, so below `UCX_RNDV_SEND_NBR_THRESH` the receiver buffers an unexpected
    /// rendezvous.
    Fast,
    /// The send completes only once a receive has matched it.
    Synchronous,
    /// The notification of a put. If it `depends_on_put`, it is dropped when that put failed.
    Notification { depends_on_put: bool },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FlushKind {
    Fence,
    Flush,
    Close,
}

/// What a request that a peer holds is for.
pub(crate) enum Op {
    /// A tagged send.
    Tag(TagKind),
    /// An active message. The header is a copy, kept until it is sent.
    Am { id: u16, reply: bool, header_len: u16, header: Option<Stored> },
    /// A stream send, or a mark.
    Stream,
    /// The end of a stream.
    StreamEnd,
    /// A put. With `notify`, the notification has the request's tag.
    Put { at: RegionAddress, notify: bool, keys: Rkeys },
    /// A get. Like the other accesses, it goes to the adapter only if it has `keys`.
    Get { at: RegionAddress, keys: Rkeys },
    /// An atomic operation. Without `fetch`, it gets no answer.
    Atomic { at: RegionAddress, atomic: Atomic, fetch: bool, keys: Rkeys },
    /// A fence, a flush or a close.
    Flush(FlushKind),
    /// The receiving end of a rendezvous, which ends with the endpoint paired with `channel`.
    Receive { channel: u64 },
    /// The data that a peer's get asked for.
    Reply,
    /// The receiving end of a peer's put that is a rendezvous.
    PutTarget,
}

impl Op {
    /// Where an access goes and its rkeys, if it has any.
    #[inline]
    pub fn adapter_target(&self) -> Option<(RegionAddress, Rkeys)> {
        let (Self::Put { at, keys, .. } | Self::Get { at, keys } | Self::Atomic { at, keys, .. }) =
            self
        else {
            return None;
        };
        (!keys.is_empty()).then_some((*at, *keys))
    }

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
    /// The request is in the queue of sends, and nothing of it has left.
    Queued,
    /// The request is at the head of that queue, and some of it has left.
    Started,
    /// A put at the head of that queue, which leaves in zero-copy pieces; or one that has left so.
    ZeroCopy,
    /// The peer knows of the send, and has not reported a match.
    RtsSent,
    /// Like `RtsSent`, and the peer has been asked to cancel the send.
    Canceling,
    /// The request awaits an answer, a transport completion or its turn, and cannot be cancelled.
    Waiting,
    /// A close whose control message is queued. It is complete once that has been sent.
    Announced,
    /// The request sends the range of its data that the peer's request `receiver` asked for. If it
    /// `exports`, it first tries to let the peer copy that from its device.
    Sending { receiver: u64, start: usize, end: usize, zero_copy: bool, last: bool, exports: bool },
    /// The request awaits data messages, and has `arrived` of the `expected` bytes.
    Receiving { arrived: usize, expected: usize },
}

impl Stage {
    /// Whether a send may wait for good, because no receive is known to have matched it.
    pub fn is_unmatched(self) -> bool {
        matches!(self, Self::RtsSent | Self::Canceling)
    }

    /// Whether the receiver may get a send's data, or ask for it.
    pub fn awaits_receiver(self) -> bool {
        self.is_unmatched() || self == Self::Waiting
    }
}

impl Remote {
    /// Whether it has announced data that its receiver may yet ask for.
    pub fn has_unread_data(&self) -> bool {
        matches!(self.op, Op::Tag(_) | Op::Am { .. } | Op::Stream | Op::Put { .. } | Op::Reply)
            && self.stage.awaits_receiver()
    }

    /// Whether this is a stream's mark, which has no bytes and completes when the reader reaches it.
    pub fn is_mark(&self) -> bool {
        matches!(self.op, Op::Stream) && self.delivery == Delivery::Rendezvous
    }

    /// The request's id on the wire, or zero. Only its [peer](crate::core::Peer::assign_id) sets
    /// it.
    #[inline]
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// The task of a request that belongs to no endpoint.
    #[inline]
    pub fn unowned(op: Op) -> Task {
        Self::task(EndpointKey::default(), op, Delivery::Auto)
    }

    /// Detaches the request from its endpoint, so that no flush covers it.
    pub(in crate::core) fn disown(&mut self) {
        (self.endpoint, self.is_withdrawn) = (EndpointKey::default(), true);
        if let Op::Receive { channel } = &mut self.op {
            *channel = NO_CHANNEL;
        }
    }

    /// Whether a flush of the endpoint covers the request. It does not cover an unmatched send.
    pub fn is_covered_by_flush(&self) -> bool {
        let is_own =
            !matches!(self.op, Op::Flush(_) | Op::Receive { .. } | Op::Reply | Op::PutTarget);
        is_own && !self.is_withdrawn && (self.id == 0 || self.op.is_access())
    }

    /// The task of a request that is new to its peer.
    pub fn task(endpoint: EndpointKey, op: Op, delivery: Delivery) -> Task {
        Task::Remote(Self {
            endpoint,
            id: RequestId::default(),
            op,
            stage: Stage::Queued,
            delivery,
            is_denied: false,
            is_abandoned: false,
            is_withdrawn: false,
            expects_buffering: false,
            attempts: 0,
        })
    }
}

/// The part of a request that only the engine touches until completion.
#[repr(C)]
pub(crate) struct Body {
    pub data: Data,
    /// The tag to send or match; afterwards the tag received, or the value that an atomic fetched.
    pub tag: u64,
    /// The length of what was received.
    pub len: usize,
    /// The status that the request will end with, unless something worse happens.
    pub outcome: Status,
    /// The request is a stream receive that reports the `len` bytes it took even if it fails.
    pub has_stream_bytes: bool,
    /// The number of the recorded failure that ended the request, or zero.
    pub cause: u32,
    /// The position of the received data: in the worker's order of arrival, or in its stream.
    pub arrival: u32,
    pub task: Task,
}

impl Body {
    /// Decides how the request ends.
    #[inline]
    pub fn set_end(&mut self, end: End) {
        (self.outcome, self.cause) = end;
    }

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
        self.task = Remote::unowned(Op::Receive { channel });
    }

    pub fn is_receive_from(&self, from: u64) -> bool {
        matches!(self.task, Task::Remote(Remote { op: Op::Receive { channel }, .. }) if channel == from)
    }

    /// Whether the application has dropped or freed the request before its completion.
    pub fn is_abandoned(&self) -> bool {
        matches!(self.task, Task::FlushAll { is_abandoned: true })
            || self.as_remote().is_some_and(|remote| remote.is_abandoned)
    }

    pub fn as_remote(&self) -> Option<&Remote> {
        if let Task::Remote(remote) = &self.task { Some(remote) } else { None }
    }

    /// Whether the request is anything but a flush, a fence or a close.
    pub fn is_message(&self) -> bool {
        !matches!(&self.task, Task::Remote(Remote { op: Op::Flush(_), .. }))
    }

    /// Whether nothing may go ahead of the request at the head of a queue. A message's fragments
    /// must follow each other, and a put's notification must follow the put.
    pub fn must_go_next(&self) -> bool {
        self.as_remote().is_some_and(|remote| {
            remote.stage == Stage::Started
                || matches!(remote.op, Op::Tag(TagKind::Notification { depends_on_put: true }))
        })
    }

    pub fn belongs_to(&self, endpoint: EndpointKey) -> bool {
        matches!(&self.task, Task::Remote(remote) if remote.endpoint == endpoint)
    }
    /// The endpoint of a stream receive, or of a send or an access that was refused at once.
    pub fn tagged_endpoint(&self) -> EndpointKey {
        KeyData::from_ffi(self.tag).into()
    }
}
