//! `am_lat` and `am_bw`, and the handler of every UCT test.
//!
//! As in UCX, the handler reads a message's first word and does not copy the rest. In `am_bw` the
//! server says how many messages it has, twice in each flow-control window.

use std::mem::MaybeUninit;

use anyhow::{Error, Result, ensure};
use uct::{Connection, Endpoint, Flow, Handler, Lane, Pace, Payload, PeerId, Token};

use super::node::Node;
use crate::driver::pattern::Pattern;
use crate::driver::traffic::{self, Channel};
use crate::driver::{Role, Test, Traffic, UctLayout};

const DATA: u8 = 0;
const ACKNOWLEDGEMENT: u8 = 1;
const WORD: usize = size_of::<u64>();

/// What has arrived.
pub struct Inbox {
    pub lane: Option<Lane>,
    received: u64,
    /// How many of this side's messages the peer has.
    acknowledged: u64,
    /// The size that each message must have, if the test verifies.
    verified_size: Option<usize>,
    /// Where zero-copy payloads land. Every byte is initialised.
    landing: Vec<MaybeUninit<u8>>,
    failure: Option<Error>,
}

impl Inbox {
    pub fn new(test: &Test, is_zero_copy: bool) -> Self {
        Self {
            lane: None,
            received: 0,
            acknowledged: 0,
            verified_size: test.verify.then(|| test.size()),
            landing: vec![MaybeUninit::new(1); if is_zero_copy { test.size() } else { 0 }],
            failure: None,
        }
    }

    /// Fails if a message was wrong or the peer is gone.
    #[inline(always)]
    pub fn status(&mut self) -> Result<()> {
        if self.failure.is_none() { Ok(()) } else { self.failure.take().map_or(Ok(()), Err) }
    }

    /// Counts a message: `front`, and then `landed` bytes of the landing.
    #[inline(always)]
    fn count(&mut self, mut front: Payload<'_>, landed: usize) {
        if let Some(size) = self.verified_size
            && let Err(error) = self.check(size, front, landed)
        {
            self.failure.get_or_insert(error);
        }
        front.take_word();
        self.received += 1;
    }

    #[cold]
    fn check(&self, size: usize, front: Payload<'_>, landed: usize) -> Result<()> {
        let (number, length) = (self.received, front.len() + landed);
        ensure!(length == size, "message {number} arrived with {length} of its {size} bytes");
        let rest = &self.landing[..landed.min(self.landing.len())];
        // SAFETY: the landing starts initialised, and a transport writes only received bytes to it.
        let rest = unsafe { Payload::new(rest.as_ptr().cast(), rest.len()) };
        Pattern(number).check(0, &front.to_vec())?;
        Pattern(number).check(front.len(), &rest.to_vec())
    }
}

impl Handler for Inbox {
    fn connected(&mut self, mut connection: Connection) -> Token {
        self.lane = connection.lanes.pop();
        0
    }

    #[inline(always)]
    fn message(&mut self, _: Token, id: u8, mut payload: Payload<'_>) -> Flow {
        match id {
            DATA => self.count(payload, 0),
            _ => self.acknowledged = payload.take_word().unwrap_or(self.acknowledged),
        }
        Flow::Continue
    }

    fn place(&mut self, _: Token, _: u8, _: Payload<'_>, length: usize) -> Option<uct::Target<'_>> {
        self.landing.get_mut(..length).map(Into::into)
    }

    fn placed(&mut self, _: Token, _: u8, header: Payload<'_>, length: usize) {
        self.count(header, length);
    }

    fn disconnected(&mut self, _: PeerId, why: ucs::Result<()>) {
        let left = || ucs::Error::new(ucs::Status::ConnectionReset, "the peer has left too early");
        self.failure.get_or_insert(why.err().unwrap_or_else(left).into());
    }
}

pub fn measure<const VERIFY: bool>(node: Node<'_>) -> Result<()> {
    node.measure(|node, numbers, meter| {
        let (run, options) = (node.run, node.options);
        let is_stream = run.test.kind.traffic == Traffic::OneWay;
        let has_flow_control = is_stream && run.role != Role::Loopback;
        let messages = Messages::<VERIFY> {
            node,
            layout: options.layout,
            pace: if is_stream { Pace::Burst } else { Pace::Now },
            size: run.test.size(),
            flow_window: if has_flow_control { options.flow_window as u64 } else { u64::MAX },
            reported: numbers.start,
            end: numbers.end,
        };
        traffic::round(run, messages, numbers, meter)
    })
}

struct Messages<'n, 'a, const VERIFY: bool> {
    node: &'n mut Node<'a>,
    layout: UctLayout,
    pace: Pace,
    size: usize,
    flow_window: u64,
    /// How many messages this side has acknowledged.
    reported: u64,
    end: u64,
}

impl<const VERIFY: bool> Messages<'_, '_, VERIFY> {
    fn report(&mut self, count: u64) -> Result<()> {
        self.reported = count;
        self.node
            .insist(|lane, _| lane.send_short(ACKNOWLEDGEMENT, count, &[], Pace::Now))
            .map(drop)
    }
}

impl<const VERIFY: bool> Channel for Messages<'_, '_, VERIFY> {
    const IS_BARE: bool = !VERIFY;

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        let (node, size, pace) = (&mut *self.node, self.size, self.pace);
        while number.saturating_sub(node.inbox.acknowledged) >= self.flow_window {
            node.idle()?;
        }
        if VERIFY {
            node.settle()?;
            node.local.fill(Pattern(number))?;
        }
        // SAFETY: the buffer holds a message of any layout. In this test the peer has no key to it,
        // and this side writes it only above.
        let bytes = unsafe { &*node.local.region.memory() };
        // A copied message needs no place in the window, since its buffer is free at once.
        match self.layout {
            UctLayout::Short => {
                let header = bytes.first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
                node.insist(
                    #[inline(always)]
                    |lane, _| lane.send_short(DATA, header, &bytes[WORD..size], pace),
                )
                .map(drop)
            }
            UctLayout::ShortIov | UctLayout::Bcopy => node
                .insist(|lane, local| {
                    lane.send(DATA, size, pace, |slot| {
                        local.pieces.iter().for_each(|piece| slot.push(&bytes[piece.clone()]));
                    })
                })
                .map(drop),
            UctLayout::Zcopy => {
                let (header, payload) = bytes[..size].split_at(node.run.test.header_size);
                // SAFETY: the buffer outlives the lane and the worker.
                node.start(|lane, _| unsafe { lane.send_zero_copy(DATA, header, payload) })
            }
        }
    }

    #[inline(always)]
    fn receive(&mut self, number: u64, _: u64) -> Result<()> {
        while self.node.inbox.received <= number {
            self.node.idle()?;
        }
        // The round's last message is acknowledged apart.
        if number + 1 - self.reported >= self.flow_window / 2 && number + 1 < self.end {
            self.report(number + 1)?;
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<()> {
        self.node.settle()?;
        self.node.inbox.status()
    }

    fn acknowledge(&mut self) -> Result<()> {
        if self.node.run.role == Role::Server {
            return self.report(self.end);
        }
        while self.node.inbox.acknowledged < self.end {
            self.node.idle()?;
        }
        Ok(())
    }
}
