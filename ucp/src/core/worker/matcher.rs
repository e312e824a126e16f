//! Tag matching, in MPI's order: a message goes to the oldest receive that matches it, and a
//! receive takes the oldest message that matches it.
//!
//! Receives are hashed by their mask and the bits of their tag that count, so a message needs one
//! look-up for each distinct mask that is posted. Unexpected messages are hashed by their tag, and
//! are also on one list in order of arrival, which receives with wildcards search.
//!
//! A message that the service thread has stored is *hidden* until the application's next progress,
//! which also runs the handlers of the active messages that came before it. No probe finds a hidden
//! message. A receive takes it in its turn, and completes in that progress.

use std::ptr::NonNull;

use ucs::list::List;
use uct::Flow;

use crate::core::{
    Active, ByTag, Handle, Meta, PeerKey, Queue, Request, SenderWaitsFor, Stored, Task,
};

/// The mask with which every bit of a tag counts.
pub const EXACT: u64 = u64::MAX;

const FEWEST_BUCKETS: usize = 64;
const SHORT_COPY: usize = 48;

/// A hash table whose buckets are lists. It has a power of two of them.
struct Buckets<L> {
    lists: Box<[L]>,
    shift: u32,
    len: usize,
    /// The most elements since the last trim.
    peak: usize,
}

impl<L: Default> Default for Buckets<L> {
    fn default() -> Self {
        Self::new(FEWEST_BUCKETS)
    }
}

impl<L: Default> Buckets<L> {
    fn new(count: usize) -> Self {
        let lists = std::iter::repeat_with(L::default).take(count).collect();
        Self { lists, shift: u64::BITS - count.ilog2(), len: 0, peak: 0 }
    }

    #[inline(always)]
    fn of(&mut self, key: u64) -> &mut L {
        // The high bits of this product depend on every bit of the key.
        let index = key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> self.shift;
        // SAFETY: the shift leaves log2(`lists.len()`) bits, so the index is in bounds.
        unsafe { self.lists.get_unchecked_mut(index as usize) }
    }

    /// Counts a new element. Returns the number of buckets to change to, if there are too few.
    #[inline(always)]
    fn count_in(&mut self) -> Option<usize> {
        self.len += 1;
        if self.len <= self.peak {
            return None;
        }
        ucs::cpu::cold_path();
        self.peak = self.len;
        (self.len > self.lists.len()).then(|| 4 * self.lists.len())
    }

    /// The number of buckets to change to, if there have long been far too many.
    fn excess(&mut self) -> Option<usize> {
        let wanted = (2 * std::mem::replace(&mut self.peak, self.len))
            .next_power_of_two()
            .max(FEWEST_BUCKETS);
        (wanted <= self.lists.len() / 8).then_some(wanted)
    }

    /// Swaps in `count` empty buckets, and returns the old ones.
    fn replace(&mut self, count: usize) -> Box<[L]> {
        std::mem::replace(self, Self { len: self.len, peak: self.peak, ..Self::new(count) }).lists
    }
}

#[inline(always)]
fn key(tag: u64, mask: u64) -> u64 {
    tag | !mask
}

#[inline(always)]
fn posted_as(request: &Active) -> (u64, u64) {
    match request.task {
        Task::Posted { mask, sequence } => (mask, sequence),
        _ => (0, 0),
    }
}

type Posted = Buckets<Queue<Active>>;

#[derive(Default)]
pub(crate) struct Matcher {
    posted: Posted,
    /// Each mask but the exact one that is posted, with the number of receives that have it.
    wildcards: Vec<(u64, usize)>,
    sequence: u64,
    /// The sum of `sequence` and the credit from the sender, when a match last left no receive posted.
    sum_when_empty: u64,
    /// Numbers the messages as they arrive, so that one which is given back finds its place again.
    arrivals: u32,
    /// The value of `arrivals` after which messages are hidden.
    hidden_after: Option<u32>,
    /// The last receive that was posted has just been matched.
    is_satisfied: bool,
    /// The unexpected messages, in order of arrival. This queue owns them.
    unexpected: Queue<Stored>,
    by_tag: Buckets<List<Meta, ByTag>>,
}

impl Matcher {
    /// How many receives have been posted so far.
    pub fn receives(&self) -> u64 {
        self.sequence
    }

    #[inline(always)]
    pub fn has_receives(&self) -> bool {
        self.posted.len > 0
    }

    /// The next place in the order of arrival.
    #[inline(always)]
    fn next_arrival(&mut self) -> u32 {
        self.arrivals = self.arrivals.wrapping_add(1);
        self.arrivals
    }

    pub fn arrivals(&self) -> u32 {
        self.arrivals
    }

    /// Hides the messages that came after this many [arrivals](Self::arrivals). Returns false if
    /// they are hidden already.
    pub fn hide_after(&mut self, arrivals: u32) -> bool {
        let is_first = self.hidden_after.is_none();
        self.hidden_after.get_or_insert(arrivals);
        is_first
    }

    /// Whether the service thread has had events since the last progress.
    #[inline]
    pub fn hides_any(&self) -> bool {
        self.hidden_after.is_some()
    }

    pub fn reveal(&mut self) {
        self.hidden_after = None;
    }

    #[inline(always)]
    pub fn is_hidden(&self, message: &Meta) -> bool {
        let age = |arrival: u32| self.arrivals.wrapping_sub(arrival);
        self.hidden_after.is_some_and(|last_shown| age(message.arrival) < age(last_shown))
    }

    /// The unexpected message that a new receive gets, if there is one.
    #[inline(always)]
    pub fn take_for_receive(&mut self, tag: u64, mask: u64) -> Option<Stored> {
        if self.unexpected.is_empty() { None } else { self.take_any(tag, mask) }
    }

    /// Posts the receive that `make` makes from a tag and a task. No unexpected message matches it.
    #[inline(always)]
    pub fn post(&mut self, tag: u64, mask: u64, make: impl FnOnce(u64, Task) -> Active) {
        self.sequence += 1;
        let request = make(key(tag, mask), Task::Posted { mask, sequence: self.sequence });
        self.posted.of(key(tag, mask)).push_back(request);
        if mask != EXACT {
            self.count_wildcard(mask);
        }
        if let Some(count) = self.posted.count_in() {
            self.rehash_posted(count);
        }
    }

    fn count_wildcard(&mut self, mask: u64) {
        match self.wildcards.iter_mut().find(|wildcard| wildcard.0 == mask) {
            Some((_, count)) => *count += 1,
            None => self.wildcards.push((mask, 1)),
        }
    }

    /// The oldest receive with this mask that matches, and its sequence number.
    #[inline(always)]
    fn oldest(posted: &mut Posted, tag: u64, mask: u64) -> Option<(NonNull<Request>, u64)> {
        posted.of(key(tag, mask)).search(|request| {
            let (own_mask, sequence) = posted_as(request);
            (request.tag == key(tag, mask) && own_mask == mask).then_some(sequence)
        })
    }

    /// Like [`claim`](Self::claim), if that takes no search and the receive has room in place for
    /// `len` bytes.
    #[inline(always)]
    pub fn claim_first(&mut self, tag: u64, len: usize) -> Option<Active> {
        let fits = |request: &Active| request.data.has_room_in_place(len);
        if !self.wildcards.is_empty() {
            return None;
        }
        let mut request =
            self.posted.of(tag).pop_front_if(|request| request.tag == tag && fits(request))?;
        request.arrival = self.next_arrival();
        self.posted.len -= 1;
        // SAFETY: this was checked above, and the request's data has not changed. The compiler
        // cannot see that, and would check it again for the copy.
        unsafe { std::hint::assert_unchecked(fits(&request)) };
        Some(request)
    }

    /// Takes the receive that a message with this tag goes to.
    #[inline(always)]
    pub fn claim(&mut self, tag: u64) -> Option<Active> {
        if !self.has_receives() {
            return None;
        }
        let mut oldest = Self::oldest(&mut self.posted, tag, EXACT);
        for &(mask, _) in &self.wildcards {
            let found = Self::oldest(&mut self.posted, tag, mask);
            oldest = found.filter(|found| oldest.is_none_or(|old| found.1 < old.1)).or(oldest);
        }
        let (request, _) = oldest?;
        // SAFETY: the request was just found among the posted receives.
        let mut request = unsafe { self.withdraw(request) };
        request.arrival = self.next_arrival();
        Some(request)
    }

    /// # Safety
    /// The request is a posted receive of this matcher.
    pub unsafe fn withdraw(&mut self, request: NonNull<Request>) -> Active {
        // SAFETY: the request is a posted receive, as this function requires. Its `tag` is its hash
        // key, so it is in that bucket.
        let request = unsafe {
            let key = Active::peek(request).map_or(0, |body| body.tag);
            self.posted.of(key).remove(request)
        };
        self.posted.len -= 1;
        let (mask, _) = posted_as(&request);
        if let Some(index) = self.wildcards.iter().position(|wildcard| wildcard.0 == mask) {
            self.wildcards[index].1 -= 1;
            if self.wildcards[index].1 == 0 {
                self.wildcards.swap_remove(index);
            }
        }
        request
    }

    /// Whether to read on after a message of `len` bytes has matched. Once no receive is posted, the
    /// messages behind are better left in the transport, where they cost no copy, until the application has
    /// posted more. But one that posts a receive at a time would need a progress call for each, which costs
    /// more than a short copy. One that also sends, which changes its `credit`, has no backlog to read.
    #[inline(always)]
    pub fn flow_after_match(&mut self, len: usize, credit: usize) -> Flow {
        if self.posted.len > 0 {
            return Flow::Continue;
        }
        let sum = self.sequence.wrapping_add(credit as u64);
        let is_lone = sum.wrapping_sub(std::mem::replace(&mut self.sum_when_empty, sum)) == 1;
        if is_lone && len <= SHORT_COPY { Flow::Continue } else { Flow::Pause }
    }

    /// Records a match for the next call of [`flow`](Self::flow).
    pub fn note_match(&mut self) {
        self.is_satisfied = self.posted.len == 0;
    }

    #[inline]
    pub fn flow(&mut self) -> Flow {
        if std::mem::take(&mut self.is_satisfied) { Flow::Pause } else { Flow::Continue }
    }

    /// Keeps a message that no receive matches.
    #[inline(always)]
    pub fn keep(&mut self, mut message: Stored) {
        message.arrival = self.next_arrival();
        let (tag, message) = (message.tag, message.into_raw());
        // SAFETY: the queue owns the message from here on, and it leaves the queue and its bucket
        // together.
        unsafe {
            self.by_tag.of(tag).push_back(message);
            self.unexpected.push_back(Stored::from_raw(message));
        }
        if let Some(count) = self.by_tag.count_in() {
            self.rehash_unexpected(count);
        }
    }

    /// Keeps a message that a receive has given back, in its place among the others.
    #[cold]
    pub fn restore(&mut self, message: Stored) {
        let (tag, arrival, message) = (message.tag, message.arrival, message.into_raw());
        let age = |arrival: u32| self.arrivals.wrapping_sub(arrival);
        let is_ahead = |other: &Meta| age(other.arrival) > age(arrival);
        // SAFETY: the matcher owns every message in its buckets, and from here on this one too.
        unsafe {
            self.by_tag.of(tag).insert(message, |other| is_ahead(other.as_ref()));
            self.unexpected.insert(Stored::from_raw(message), |other| is_ahead(other));
        }
        if let Some(count) = self.by_tag.count_in() {
            self.rehash_unexpected(count);
        }
    }

    #[inline]
    fn find(&mut self, tag: u64, mask: u64, also: impl Fn(&Meta) -> bool) -> Option<NonNull<Meta>> {
        let matches = |message: &Meta| (message.tag ^ tag) & mask == 0 && also(message);
        if mask == EXACT {
            // SAFETY: the matcher owns every message in its buckets.
            self.by_tag.of(tag).iter().find(|message| matches(unsafe { message.as_ref() }))
        } else {
            self.unexpected.search(|message| matches(message).then_some(())).map(|found| found.0)
        }
    }

    /// The oldest unexpected message that matches, unless it is hidden.
    fn find_shown(&mut self, tag: u64, mask: u64) -> Option<NonNull<Meta>> {
        // SAFETY: the matcher owns the message.
        self.find(tag, mask, |_| true).filter(|found| !self.is_hidden(unsafe { found.as_ref() }))
    }

    /// The tag and the length of the message that a probe finds.
    pub fn peek(&mut self, tag: u64, mask: u64) -> Option<(u64, usize)> {
        // SAFETY: the matcher owns the message.
        let message = unsafe { self.find_shown(tag, mask)?.as_ref() };
        Some((message.tag, message.len()))
    }

    /// Takes the message that a probe finds.
    pub fn take(&mut self, tag: u64, mask: u64) -> Option<Stored> {
        let message = self.find_shown(tag, mask)?;
        // SAFETY: the message was just found among the unexpected messages.
        Some(unsafe { self.remove(message) })
    }

    #[inline(never)]
    fn take_any(&mut self, tag: u64, mask: u64) -> Option<Stored> {
        self.take_where(tag, mask, |_| true)
    }

    /// Like [`take`](Self::take), if that takes no search and the message `fits`.
    #[inline(always)]
    pub fn take_first(
        &mut self,
        tag: u64,
        mask: u64,
        fits: impl FnOnce(&Meta) -> bool,
    ) -> Option<Stored> {
        if self.unexpected.is_empty() || mask != EXACT {
            return None;
        }
        let message = self.by_tag.of(tag).front()?;
        // SAFETY: the matcher owns every message in its buckets.
        unsafe {
            if message.as_ref().tag != tag
                || !fits(message.as_ref())
                || self.is_hidden(message.as_ref())
            {
                return None;
            }
            Some(self.remove(message))
        }
    }

    /// Takes the unexpected message that a peer's request has sent.
    pub fn take_sent_by(&mut self, peer: PeerKey, id: u64, tag: u64) -> Option<Stored> {
        self.take_where(tag, EXACT, |message| {
            message.peer == peer && message.sender.id() == Some(id)
        })
    }

    /// Lets `update` change what the sender of each unexpected message waits for, oldest first.
    pub fn update_senders(&mut self, mut update: impl FnMut(PeerKey, &mut SenderWaitsFor)) {
        self.unexpected.update(|message| update(message.peer, &mut message.sender));
    }

    /// Takes every unexpected message that is selected.
    pub fn take_all(&mut self, selected: impl Fn(&Meta) -> bool) -> Queue<Stored> {
        let mut taken = Queue::default();
        for message in self.unexpected.extract(|message| selected(message)) {
            let (tag, message) = (message.tag, message.into_raw());
            self.by_tag.len -= 1;
            // SAFETY: an unexpected message is in the bucket of its tag, and its handle was just
            // given up.
            unsafe {
                self.by_tag.of(tag).remove(message);
                taken.push_back(Stored::from_raw(message));
            }
        }
        taken
    }

    #[inline]
    fn take_where(&mut self, tag: u64, mask: u64, also: impl Fn(&Meta) -> bool) -> Option<Stored> {
        let message = self.find(tag, mask, also)?;
        // SAFETY: the message was just found among the unexpected messages.
        Some(unsafe { self.remove(message) })
    }

    /// # Safety
    /// The message is an unexpected message of this matcher.
    #[inline(always)]
    unsafe fn remove(&mut self, message: NonNull<Meta>) -> Stored {
        self.by_tag.len -= 1;
        // SAFETY: an unexpected message is in the queue, and in the bucket of its tag.
        unsafe {
            self.by_tag.of(message.as_ref().tag).remove(message);
            self.unexpected.remove(message)
        }
    }

    pub fn take_posted(&mut self) -> impl Iterator<Item = Active> + use<> {
        self.wildcards.clear();
        std::mem::take(&mut self.posted).lists.into_iter().flatten()
    }

    #[cold]
    fn rehash_posted(&mut self, count: usize) {
        for request in self.posted.replace(count).into_iter().flatten() {
            self.posted.of(request.tag).push_back(request);
        }
    }

    #[cold]
    fn rehash_unexpected(&mut self, count: usize) {
        for mut list in self.by_tag.replace(count) {
            while let Some(message) = list.pop_front() {
                // SAFETY: the matcher owns the message, which has just left its old bucket.
                unsafe { self.by_tag.of(message.as_ref().tag).push_back(message) };
            }
        }
    }

    pub fn trim(&mut self) {
        if let Some(count) = self.posted.excess() {
            self.rehash_posted(count);
        }
        if let Some(count) = self.by_tag.excess() {
            self.rehash_unexpected(count);
        }
    }
}
