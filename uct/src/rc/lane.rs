//! The sending half of a lane: its queues, what they have completed, and flushes.
//!
//! Work that cannot be posted at once stays in the lane, and [`Lane::pump`] posts it when there is
//! room. Until then the lane takes nothing new of that kind, so nothing overtakes it.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use socket2::Socket;
use ucs::{Error, Status};

use super::accesses::Accesses;
use super::messages::Messages;
use super::queue::{Entry, Outbox, Queue};
use super::rail::Rail;
use crate::contract::Milestone;
use crate::link::Session;
use crate::verbs::queues::{Backend, Completion};
use crate::verbs::{Fault, MAX_RAILS};
use crate::{Posted, Ticket};

pub(super) type Outboxes<B> = [Outbox<B>];

/// How far a lane has come, which decides its tickets. It outlives the lane.
#[derive(Default)]
pub(super) struct Tally {
    /// The work requests of messages that the adapter was given.
    pub written: u64,
    pub zero_copies: u64,
    pub flushes: u64,
    pub accesses: u64,
    /// The complete accesses that failed and that nobody has asked about, by number.
    pub failures: VecDeque<(u64, Status)>,
    /// Why a put that was reported done has not landed, until a flush tells.
    pub lost: Option<Status>,
}

impl Tally {
    #[inline]
    pub fn is_complete(&self, ticket: Ticket) -> bool {
        match ticket.into() {
            Milestone::Written(count) => self.written >= count,
            Milestone::Released(count) => self.zero_copies >= count,
            Milestone::Delivered(count) => self.flushes >= count,
            Milestone::Accessed(count) => self.accesses >= count,
        }
    }

    pub fn outcome(&mut self, ticket: Ticket) -> Result<(), Status> {
        let failure = match ticket.into() {
            Milestone::Delivered(_) => self.lost.take(),
            Milestone::Accessed(count) => {
                let place = self.failures.iter().position(|failure| failure.0 == count);
                place.and_then(|place| self.failures.remove(place)).map(|failure| failure.1)
            }
            _ => None,
        };
        failure.map_or(Ok(()), Err)
    }
}

#[derive(Default)]
pub(super) struct Flushes {
    wanted: u64,
    posted: u64,
    /// The flush that later operations wait for.
    fence: u64,
    /// Each posted flush, with what the queue of messages and the rails must have completed.
    running: VecDeque<(u64, [u64; 1 + MAX_RAILS])>,
}

/// The pair's link, on which a lane says nothing but goodbye.
pub(super) struct Line {
    pub session: Session,
    pub socket: Arc<Socket>,
    pub alive: Arc<AtomicBool>,
}

impl Line {
    pub fn say_goodbye(&self) {
        // If this fails, the peer has gone first.
        let _ = self.socket.send_with_flags(b"\n", libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
    }

    fn peek(&self) -> std::io::Result<usize> {
        self.socket
            .recv_with_flags(&mut [MaybeUninit::uninit()], libc::MSG_PEEK | libc::MSG_DONTWAIT)
    }

    pub fn has_heard_goodbye(&self) -> bool {
        self.peek().is_ok_and(|len| len > 0)
    }

    /// Whether the peer has left, which the service thread has told the worker or is about to.
    pub fn has_ended(&self) -> bool {
        !self.alive.load(Ordering::Acquire)
            || !self.peek().is_err_and(|cause| cause.kind() == std::io::ErrorKind::WouldBlock)
    }
}

pub(super) struct Lane<B: Backend> {
    pub queue: Queue<B>,
    pub messages: Messages,
    /// Something must go first, or the lane has failed.
    pub is_held: bool,
    /// It is on the list of those that the next progress pumps.
    pub is_active: bool,
    pub has_failed: bool,
    pub tally: Tally,
    pub rails: Vec<Rail<B>>,
    pub accesses: Accesses,
    pub flushes: Flushes,
    pub line: std::rc::Rc<Line>,
}

impl<B: Backend> Lane<B> {
    pub fn is_fenced(&self) -> bool {
        self.has_failed || self.tally.flushes < self.flushes.fence
    }

    pub fn refresh(&mut self) {
        self.is_held = self.is_fenced() || self.messages.has_backlog();
    }

    /// Gives the adapter the messages that were pushed.
    #[inline(always)]
    pub fn ring(&mut self, outboxes: &Outboxes<B>) {
        match self.queue.ring(&outboxes[self.queue.outbox]) {
            Ok(()) => self.tally.written = self.queue.rung,
            Err(fault) => self.fail(fault.explain(
                format_args!("posting to {}", self.line.session.peer),
                &self.queue.far.path,
            )),
        }
    }

    /// Posts what is waiting, as far as there is room. Returns whether some is left.
    pub fn pump(&mut self, outboxes: &mut Outboxes<B>) -> bool {
        if self.has_failed {
            return false;
        }
        self.pump_rails(outboxes);
        self.pump_accesses(outboxes);
        self.pump_messages(outboxes);
        self.pump_flush(outboxes);
        self.ring(outboxes);
        self.ring_rails(outboxes);
        self.count_flushes();
        self.has_backlog()
            || self.messages.owes_control()
            || self.flushes.posted < self.flushes.wanted
    }

    fn has_backlog(&self) -> bool {
        self.messages.has_backlog()
            || self.accesses.has_backlog()
            || self.rails.iter().any(Rail::has_backlog)
    }

    /// Changes whenever something is posted or completes.
    pub fn odometer(&self) -> u64 {
        let queues = self.rails.iter().map(|rail| &rail.queue).chain([&self.queue]);
        queues.map(|queue| queue.rung + queue.completed).sum::<u64>() + self.tally.flushes
    }

    pub fn flush(&mut self, outboxes: &mut Outboxes<B>) -> Posted {
        let is_flushed = !self.has_backlog()
            && self.messages.last <= self.queue.completed
            && self.rails.iter().all(|rail| rail.queue.is_idle() && !rail.has_written);
        if is_flushed && self.tally.lost.is_none() && !self.has_failed {
            return Posted::Done;
        }
        self.flushes.wanted += 1;
        self.pump(outboxes);
        Milestone::Delivered(self.flushes.wanted).into()
    }

    pub fn fence(&mut self, outboxes: &mut Outboxes<B>) {
        if self.flush(outboxes) != Posted::Done {
            self.flushes.fence = self.flushes.wanted;
            self.refresh();
        }
    }

    fn pump_flush(&mut self, outboxes: &mut Outboxes<B>) {
        if self.flushes.posted == self.flushes.wanted || self.has_backlog() {
            return;
        }
        let (queue, mut marks) = (&mut self.queue, [0; 1 + MAX_RAILS]);
        if self.messages.last > queue.signalled {
            queue.wants_signal = true;
            if queue.rung == queue.pushed && !queue.push_echo(&mut outboxes[queue.outbox]) {
                return;
            }
        }
        marks[0] = self.messages.last;
        for (rail, mark) in self.rails.iter_mut().zip(&mut marks[1..]) {
            if rail.has_written
                && rail.is_up()
                && !rail.queue.push_echo(&mut outboxes[rail.queue.outbox])
            {
                return;
            }
            (rail.has_written, *mark) = (false, rail.queue.pushed);
        }
        self.flushes.posted = self.flushes.wanted;
        self.flushes.running.push_back((self.flushes.posted, marks));
    }

    /// Has the flushes that are under way wait for work that is to be posted again.
    pub fn restart_flushes(&mut self) {
        self.flushes.running.clear();
        self.flushes.posted = self.tally.flushes;
    }

    fn count_flushes(&mut self) {
        let completed = || {
            [&self.queue]
                .into_iter()
                .chain(self.rails.iter().map(|rail| &rail.queue))
                .map(|queue| queue.completed)
        };
        while let Some((number, _)) = (self.flushes.running).pop_front_if(|(_, marks)| {
            completed().zip(marks).all(|(completed, mark)| completed >= *mark)
        }) {
            self.tally.flushes = number;
        }
        self.refresh();
    }

    /// Takes a completion of the queue of messages, which is number zero, or of a rail.
    #[inline]
    pub fn complete(
        &mut self,
        queue: usize,
        Completion { id, qp, outcome }: Completion,
        outboxes: &mut Outboxes<B>,
    ) {
        match queue.checked_sub(1) {
            _ if self.has_failed => {}
            Some(rail) => self.complete_on_rail(rail, (id, qp), outcome.err(), outboxes),
            None => {
                let (count, outbox) =
                    (self.queue.covered_by(id, qp), &mut outboxes[self.queue.outbox]);
                // What has failed stays in the queue, as does all that follows it.
                (u64::from(outcome.is_err())..count).for_each(|_| self.queue.pop(outbox));
                if let (Err(fault), 1..) = (outcome, count) {
                    self.fail(self.explain(fault, &self.queue, self.queue.oldest()));
                }
                self.tally.zero_copies += self.messages.release(self.queue.completed);
            }
        }
        if !self.flushes.running.is_empty() {
            self.count_flushes();
        }
    }

    #[cold]
    pub fn explain(&self, fault: Fault, queue: &Queue<B>, Entry { what, len, .. }: Entry) -> Error {
        let (peer, qp) =
            (self.line.session.peer, crate::verbs::queues::Sends::qp(&queue.wire.sends).number);
        let wqe = crate::verbs::queues::Sends::describe(&queue.wire.sends, fault);
        fault.explain(
            format_args!("{what} of {len} bytes for {peer} on queue pair {qp:#x}{wqe}"),
            &queue.far.path,
        )
    }

    /// Has the connection ended. What fails because the peer has left is not worth a word.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        self.is_held = true;
        let session = &self.line.session;
        if std::mem::replace(&mut self.has_failed, true) {
            return;
        }
        if self.line.has_ended() {
            let why = format!("{} is gone: it has exited or was killed", session.peer);
            session.end(Error::new(Status::ConnectionReset, why));
        } else {
            ucs::error!("{error}");
            session.end(error);
        }
    }
}
