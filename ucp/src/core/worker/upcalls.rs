//! Upcalls run the user's code, so they wait until the engine is no longer borrowed. They run in
//! the order in which they were queued.
//!
//! Most upcalls are completions or active messages, which cost only an intrusive list link. The
//! queues run in a fixed order: the general one, the messages, and the completions. An upcall that
//! would overtake a later queue first moves what is there into the general one.

use std::collections::VecDeque;

use ucs::Error;

use crate::core::{Active, EndpointKey, Hook, Queue, Stored, Task};

/// Something to tell the user that is neither a completion nor an active message.
pub(crate) enum Event {
    Failed(EndpointKey, Error),
    Requested(uct::ConnectionRequest),
    /// The service thread has had events, and the messages that it has stored are hidden so far.
    Progressed,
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
    messages: Queue<Stored>,
    completions: Queue<Active>,
    events: VecDeque<Event>,
}

impl Default for Upcalls {
    fn default() -> Self {
        let (general, events) = (VecDeque::with_capacity(ROOM), VecDeque::with_capacity(4));
        let (messages, completions) = Default::default();
        Self { any: false, general, messages, completions, events }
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
        if !self.completions.is_empty() {
            self.move_to_general();
        }
        self.messages.push_back(message);
        self.any = true;
    }

    pub fn push_event(&mut self, event: Event) {
        self.move_to_general();
        self.events.push_back(event);
        self.general.push_back(Upcall::Event);
        self.any = true;
    }

    #[inline(never)]
    fn move_to_general(&mut self) {
        self.general.extend(self.messages.by_ref().map(Upcall::Message));
        self.general.extend(self.completions.by_ref().map(Upcall::Completion));
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<Upcall> {
        if !self.general.is_empty() {
            return self.general.pop_front();
        }
        if let Some(message) = self.messages.pop_front() {
            self.any = !self.messages.is_empty() || !self.completions.is_empty();
            return Some(Upcall::Message(message));
        }
        let next = self.completions.pop_front();
        self.any = !self.completions.is_empty();
        next.map(Upcall::Completion)
    }

    /// The next upcall, if that is a completion and the only one.
    #[inline(always)]
    pub fn pop_only_completion(&mut self) -> Option<Active> {
        (self.general.is_empty() && self.messages.is_empty()).then_some(())?;
        let request = self.completions.pop_only()?;
        self.any = false;
        Some(request)
    }

    /// The next upcall, if that is an active message and the only one.
    #[inline(always)]
    pub fn pop_only_message(&mut self) -> Option<Stored> {
        (self.general.is_empty() && self.completions.is_empty()).then_some(())?;
        let message = self.messages.pop_only()?;
        self.any = false;
        Some(message)
    }

    pub fn has_completions(&self) -> bool {
        !self.completions.is_empty()
            || self.general.iter().any(|it| matches!(it, Upcall::Completion(_)))
    }

    /// The next completion, ahead of any message or event.
    pub fn pop_completion(&mut self) -> Option<Active> {
        let first = self.general.iter().position(|upcall| matches!(upcall, Upcall::Completion(_)));
        match first.and_then(|index| self.general.remove(index)) {
            Some(Upcall::Completion(request)) => Some(request),
            _ => self.completions.pop_front(),
        }
    }

    /// Completes the requests that the service thread has ended and that have no callback, except a
    /// flush behind a callback if the callbacks `will_run`. Returns their number.
    pub fn publish_unhooked(&mut self, will_run: bool) -> usize {
        let (mut unhooked, mut has_passed_callback) = (Queue::default(), false);
        let mut is_due = |request: &Active| {
            let is_unhooked = matches!(request.hook(), Hook::None);
            has_passed_callback |= will_run && !is_unhooked;
            is_unhooked && !(has_passed_callback && matches!(request.task, Task::Flushed))
        };
        for _ in 0..self.general.len() {
            let Some(upcall) = self.general.pop_front() else { break };
            match upcall {
                Upcall::Completion(request) if is_due(&request) => unhooked.push_back(request),
                other => self.general.push_back(other),
            }
        }
        unhooked.chain(self.completions.extract(is_due)).map(Active::publish).count()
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
        messages.extend(self.messages.by_ref());
        messages
    }

    pub fn trim(&mut self) {
        self.general.shrink_to(ROOM.max(self.general.capacity() / 2));
    }
}
