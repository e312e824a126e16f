//! The interface of one backend, which adopts, progresses, fails over and closes a worker's lanes.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ucs::packed::PackedMap;
use ucs::sync::{Owner, lock};
use ucs::{Result, Status};

use super::contact::Fact;
use super::counters::CompletionCounters;
use super::handle::TransmitterHandle;
use super::inbound::{Arrival, Inbound, Inbox, ReceiveMode};
use super::lane::{Lane, Parting};
use super::resources::Resources;
use super::transmitter::Transmitter;
use super::{Endpoint, Opened, capabilities};
use crate::cm::{Session, SessionId};
use crate::verbs::queues::{Backend, Completions};
use crate::{Capabilities, Flow, Handler, Rest, Token, contract, tcp};

/// How long a lane that is closed waits for what it sent to reach the peer's host.
const LINGER: Duration = Duration::from_secs(2);
/// How long a lane that its peer has closed waits for late completions, and how often it polls.
const LATENESS: Duration = Duration::from_millis(200);
const LOOK_AGAIN: Duration = Duration::from_micros(50);

pub(crate) struct Interface<B: Backend> {
    is_in_use: bool,
    pub(super) handle: Rc<TransmitterHandle<B>>,
    pub(super) arrivals: VecDeque<Arrival>,
    /// The receiving halves of the lanes, by connection index.
    pub(super) lanes: Vec<Option<Inbound<B>>>,
    conn_table: PackedMap<SessionId, u32>,
    pub(super) early: Vec<Arrival>,
    pub(super) closed: VecDeque<(Instant, Inbound<B>)>,
    pub(super) inboxes: Vec<Inbox<B>>,
    /// The few distinct capabilities of the lanes, which their endpoints share.
    capabilities: Vec<Rc<Capabilities>>,
    /// The deadline for all lanes to close, which is set when the worker is dropped.
    last_moment: Option<Instant>,
    pub(super) resources: Arc<Resources<B>>,
}

impl<B: Backend> Interface<B> {
    pub(super) fn new(resources: Arc<Resources<B>>, transmitter: Owner<Transmitter<B>>) -> Self {
        let (arrivals, lanes, conn_table, early, closed, inboxes, capabilities, last_moment) =
            Default::default();
        let handle = Rc::new(TransmitterHandle {
            transmitter: RefCell::new(transmitter),
            fallbacks: RefCell::default(),
        });
        Self {
            is_in_use: false,
            handle,
            arrivals,
            lanes,
            conn_table,
            early,
            closed,
            inboxes,
            capabilities,
            last_moment,
            resources,
        }
    }

    /// Whether progress has anything to look at.
    #[inline(always)]
    pub fn is_in_use(&self) -> bool {
        self.is_in_use
    }

    fn conn_index(&self, session: SessionId) -> Option<usize> {
        self.conn_table.get(&session).map(|&conn_index| conn_index as usize)
    }

    pub fn adopt(&mut self, opened: Opened<B>, session: &Session) -> Result<Endpoint<B>> {
        let Opened { queue_pairs, own, receive_port, first_packet, silent, contact, .. } = opened;
        let inbox =
            self.inboxes.iter().position(|inbox| Arc::ptr_eq(&inbox.receive_port, &receive_port));
        let inbox = inbox.unwrap_or(self.inboxes.len());
        if inbox == self.inboxes.len() {
            self.inboxes.push(Inbox::new(&receive_port)?);
        }
        self.handle
            .with(|transmitter| transmitter.admit(&contact, (queue_pairs, first_packet), silent))?;
        if let Some(cause) = &self.inboxes[inbox].failure {
            contact.fail(cause.clone(), false);
        }
        let conn_index = contact.conn_index.number();
        if self.lanes.len() <= conn_index {
            self.lanes.resize_with(conn_index + 1, || None);
        }
        self.lanes[conn_index] = Some(Inbound {
            name: contact.conn_index.name,
            qp: own.as_ref().map_or(0, |own| own.qp.number),
            inbox: inbox as u8,
            receive_mode: ReceiveMode::Open,
            placed: 0,
            delivered: 0,
            token: 0,
            own,
            contact: contact.clone(),
        });
        self.conn_table.insert(session.id, conn_index as u32);
        self.is_in_use = true;
        lock(&self.resources.conn_table).settle(&contact.conn_index);
        self.retry_early();
        let rails = (contact.rails.len() - silent.count_ones() as usize).max(1);
        let own = capabilities::<B>(&receive_port.port, rails);
        let shared = self.capabilities.iter().find(|other| ***other == own).cloned();
        let shared = shared.unwrap_or_else(|| {
            let new = Rc::new(own);
            self.capabilities.push(new.clone());
            new
        });
        Ok(Endpoint::new(self.handle.clone(), contact, shared))
    }

    pub fn name(&mut self, session: SessionId, token: Token) {
        if let Some(inbound) =
            self.conn_index(session).and_then(|conn_index| self.lanes[conn_index].as_mut())
        {
            inbound.token = token;
        }
    }

    /// Delivers the session's messages that have arrived over RDMA, and leaves the rest to a TCP
    /// lane. `take_over` makes that lane from the token and the number of messages delivered.
    pub fn fail_over<H: Handler>(
        &mut self,
        session: SessionId,
        handler: &mut H,
        take_over: impl FnOnce(Token, u64) -> Result<tcp::Endpoint>,
    ) {
        let Some(conn_index) = self.conn_index(session) else { return };
        self.deliver_all(handler);
        let inbound = self.lanes[conn_index].as_mut();
        let Some(inbound) = inbound.filter(|inbound| inbound.receive_mode == ReceiveMode::Open)
        else {
            return;
        };
        inbound.receive_mode = ReceiveMode::FailedOver;
        match take_over(inbound.token, inbound.delivered) {
            Ok(lane) => {
                self.handle.fallbacks.borrow_mut().insert(conn_index, lane);
                inbound.contact.note(Fact::FailedOver);
                handler.failed_over(inbound.token, "tcp");
            }
            Err(error) => inbound.contact.end(error),
        }
    }

    /// Starts to close all lanes, which from now on share one deadline.
    pub fn linger(&mut self) {
        self.last_moment = Some(Instant::now() + LINGER);
        self.notice_goodbyes(0);
        self.conn_table.values().for_each(|&conn_index| self.part(conn_index as usize));
    }

    fn part(&self, conn_index: usize) {
        if self.lanes[conn_index].as_ref().is_some_and(|inbound| !inbound.contact.is(Fact::Gone)) {
            self.handle.with(|transmitter| transmitter.with(conn_index, Lane::part));
        }
    }

    #[cold]
    fn return_puts<H: Handler>(&mut self, handler: &mut H) -> usize {
        let mut events = 0;
        while let Some((conn_index, puts)) = self.handle.with(Transmitter::take_returned) {
            let token = self.lanes[conn_index].as_ref().map(|inbound| inbound.token);
            if !puts.is_empty() && token.is_some_and(|token| !handler.unlanded(token, puts)) {
                let lose = |counters: &mut CompletionCounters| {
                    _ = counters.lost.get_or_insert(Status::EndpointTimeout)
                };
                self.handle.with(|transmitter| transmitter.counters(conn_index).map(lose));
            }
            events += 1;
        }
        events
    }
}

impl<B: Backend> contract::Interface for Interface<B> {
    #[inline(never)]
    fn progress<H: Handler>(&mut self, handler: &mut H) -> usize {
        self.handle.with(|transmitter| {
            transmitter.begin_round();
            transmitter.pump()
        });
        if self.arrivals.is_empty() {
            self.poll();
        }
        let mut events = 0;
        while let Some(arrival) = self.arrivals.pop_front() {
            events += 1;
            if self.deliver(arrival, handler) == Flow::Pause {
                break;
            }
        }
        let has_returned = self.handle.with(|transmitter| {
            if transmitter.reap() + events > 0 {
                transmitter.pump();
            }
            events += std::mem::take(&mut transmitter.events);
            !transmitter.returning.is_empty()
        });
        events + if has_returned { self.return_puts(handler) } else { 0 }
    }

    fn tick(&mut self) {
        let ticks = &self.resources.ticks;
        ticks.store(ticks.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
        self.reclaim();
        self.handle.with(Transmitter::tick);
        // Early messages may belong to a lane whose handshake has since failed.
        self.retry_early();
        self.resources.ports.iter().for_each(|port| port.device.cache.collect());
        self.is_in_use =
            !self.conn_table.is_empty() || !self.closed.is_empty() || !self.arrivals.is_empty();
    }

    fn arm(&mut self) -> Rest {
        let is_restless = self.reclaim();
        let mut is_armed = self.handle.with(Transmitter::arm);
        for inbox in &mut self.inboxes {
            if let Some(channel) = &inbox.receive_port.completions.channel {
                channel.clear();
            }
            is_armed &= inbox.completions.arm().is_ok() || inbox.failure.is_some();
        }
        // Only a completion that comes from now on raises an event.
        self.poll();
        let has_work = self.handle.with(|transmitter| {
            transmitter.reap();
            transmitter.pump();
            std::mem::take(&mut transmitter.events) > 0 || !transmitter.returning.is_empty()
        });
        if has_work || !self.arrivals.is_empty() {
            Rest::No
        } else if is_restless || !is_armed {
            Rest::Briefly
        } else {
            Rest::Yes
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.resources.events.as_ref().map(AsFd::as_fd)
    }

    fn drain<H: Handler>(&mut self, session: SessionId, handler: &mut H) -> bool {
        let Some(conn_index) = self.conn_index(session) else { return false };
        if let Some(inbound) = &self.lanes[conn_index] {
            inbound.contact.note(Fact::Gone);
        }
        self.handle.with(|transmitter| {
            while transmitter.reap() > 0 {}
            transmitter.end(conn_index)
        });
        let start = Instant::now();
        self.deliver_all(handler);
        while self.lanes[conn_index].as_ref().is_some_and(Inbound::expects_more)
            && start.elapsed() < LATENESS
        {
            std::thread::sleep(LOOK_AGAIN);
            self.deliver_all(handler);
        }
        self.lanes[conn_index].as_ref().is_some_and(Inbound::has_all)
    }

    fn close(&mut self, session: SessionId) {
        let Some(conn_index) = self.conn_index(session) else { return };
        let Some(contact) = self.lanes[conn_index].as_ref().map(|inbound| inbound.contact.clone())
        else {
            return;
        };
        let patience = match self.last_moment {
            Some(moment) => moment.saturating_duration_since(Instant::now()),
            None => {
                self.notice_goodbyes(0);
                LINGER
            }
        };
        self.part(conn_index);
        let mut is_flushed = false;
        let verdict = |lane: &mut Lane<B>, _: &mut _| {
            is_flushed = lane.parting == Parting::Flushed;
            (lane.has_parted() || lane.has_failed).then_some(!lane.has_failed)
        };
        let handle = self.handle.clone();
        let meanwhile = || self.notice_goodbyes(self.arrivals.len());
        let has_parted =
            !contact.is(Fact::Gone) && handle.wait((&contact, patience), verdict, meanwhile);
        if has_parted {
            let total =
                handle.with(|transmitter| Some(transmitter.lane(conn_index)?.messages.total()));
            if let Some(total) = total {
                contact.say_goodbye(total);
            }
        } else if !contact.is(Fact::SaidGoodbye) {
            contact.withdraw_keys();
            if !is_flushed && !contact.is(Fact::Gone) && !contact.is(Fact::FailedOver) {
                let peer = contact.peer();
                ucs::warn!("messages to {peer} may be lost: its adapter has not acknowledged them");
            }
        }
        contact.note(Fact::Gone);
        handle.with(|transmitter| transmitter.end(conn_index));
        handle.fallbacks.borrow_mut().remove(&conn_index);
        self.conn_table.remove(&session);
        if let Some(inbound) = self.lanes[conn_index].take() {
            self.retire(inbound);
        }
    }
}
