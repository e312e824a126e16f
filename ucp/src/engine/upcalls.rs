//! Upcalls run the user's code, so they wait until the engine is no longer borrowed. They run in
//! the order in which they were queued.
//!
//! Most upcalls are completions, which cost only an intrusive list link. Whatever else is queued
//! first moves the completions before it into the general queue, so that it keeps its place behind
//! them.

use std::collections::VecDeque;

use ucs::Error;

use super::{EndpointKey, Stored};
use crate::request::{Active, Queue};

/// Something to tell the user that is neither a completion nor an active message.
pub(crate) enum Event {
    Failed(EndpointKey, Error),
    Requested(uct::ConnectionRequest),
    /// It is time for the layer above to shrink its own pools.
    Trim,
}

pub(crate) enum Upcall {
    Completion(Active),
    Message(Stored),
    /// The next of the [events](Upcalls::take_event), which are large.
    Event,
}

/// The initial and minimum capacity of the general queue.
const ROOM: usize = 64;

pub(crate) struct Upcalls {
    /// One of the queues may hold something.
    pub any: bool,
    general: VecDeque<Upcall>,
    /// These completions come after everything in `general`.
    completions: Queue<Active>,
    events: VecDeque<Event>,
}

impl Default for Upcalls {
    fn default() -> Self {
        let (general, events) = (VecDeque::with_capacity(ROOM), VecDeque::with_capacity(4));
        Self { any: false, general, completions: Queue::default(), events }
    }
}

impl Upcalls {
    #[inline(always)]
    pub fn push_completion(&mut self, request: Active) {
        self.completions.push_back(request);
        self.any = true;
    }

    #[inline(always)]
    pub fn push_message(&mut self, message: Stored) {
        self.push(Upcall::Message(message));
    }

    pub fn push_event(&mut self, event: Event) {
        self.events.push_back(event);
        self.push(Upcall::Event);
    }

    #[inline(always)]
    fn push(&mut self, upcall: Upcall) {
        if !self.completions.is_empty() {
            self.close_completions();
        }
        self.general.push_back(upcall);
        self.any = true;
    }

    #[inline(never)]
    fn close_completions(&mut self) {
        self.general.extend(self.completions.by_ref().map(Upcall::Completion));
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Upcall> {
        let next = self
            .general
            .pop_front()
            .or_else(|| self.completions.pop_front().map(Upcall::Completion));
        self.any = next.is_some();
        next
    }

    /// The next completion, ahead of any message or event.
    pub fn pop_completion(&mut self) -> Option<Active> {
        let first = self.general.iter().position(|upcall| matches!(upcall, Upcall::Completion(_)));
        match first.and_then(|index| self.general.remove(index)) {
            Some(Upcall::Completion(request)) => Some(request),
            _ => self.completions.pop_front(),
        }
    }

    pub fn take_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Drops the events and takes out the messages, so that only completions are left.
    pub fn take_messages(&mut self) -> Vec<Stored> {
        self.events.clear();
        let mut messages = Vec::new();
        for upcall in std::mem::take(&mut self.general) {
            match upcall {
                Upcall::Completion(_) => self.general.push_back(upcall),
                Upcall::Message(message) => messages.push(message),
                Upcall::Event => {}
            }
        }
        messages
    }

    pub fn trim(&mut self) {
        self.general.shrink_to(ROOM.max(self.general.capacity() / 2));
    }
}
