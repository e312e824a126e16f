//! A ring of variable-length records with one writer and one reader.
//!
//! ```text
//! record: | header: sequence (32 bits), length (24), id (8) | payload | padding to a cache line |
//! ```
//!
//! The reader polls the header where the next record will be, and takes it when it has the next
//! sequence number. Before the writer publishes a record, it makes sure that the place of the one
//! after it does not hold that number already, so old payload never passes for a header. Clearing
//! that place each time would cost a second cache miss for each message. The line at the writer's
//! cursor is always free.
//!
//! A *jump* record tells the reader where to go on. With it the writer wraps around early while the
//! reader keeps up, so a quiet pair touches one page, and widens that window when the pair is busy.
//! Neither side trusts what it reads from the other: a bad peer cannot move a cursor out of the
//! ring.

use std::ops::Range;

use ucs::cpu::CACHE_LINE as LINE;
use ucs::sync::atomic::{AtomicU64, Ordering};

pub(crate) const HEADER: usize = size_of::<u64>();

/// The longest payload of a record of one line.
pub(super) const SHORT: usize = LINE - HEADER;

/// The length of a jump record. The word after its header is the target.
const JUMP: usize = (1 << 24) - 1;
const SMALLEST_WINDOW: usize = 4096;
/// How much of the ring a writer uses without a permit for a wide ring.
pub(super) const NARROW: usize = 36 << 10;
/// The laps between two calls of [`Writer::shrink`] after which a pair counts as busy.
const BUSY_LAPS: u32 = 3;
/// How far ahead a writer takes lines back from the reader's cache.
pub(super) const PREFETCH_DISTANCE: usize = 1024;
/// The bytes that a reader consumes before it tells the writer.
const PUBLISH_BATCH: usize = 1024;
/// The same while the reader is behind. The writer may then be polling the position, which makes
/// each store to it a cache miss that holds up all later stores.
const BACKLOG_PUBLISH_BATCH: usize = 16 << 10;

/// The memory of a ring. It starts as zeros.
pub(crate) trait Memory {
    /// The size in bytes: a multiple of a cache line.
    fn capacity(&self) -> usize;

    /// # Safety
    /// `offset` is a multiple of 8, and less than the capacity.
    unsafe fn word(&self, offset: usize) -> &AtomicU64;

    /// Where the reader publishes its cursor.
    fn position(&self) -> &AtomicU64;
}

/// The longest payload that always fits an empty ring, wherever its cursors are.
pub(crate) const fn max_payload(capacity: usize) -> usize {
    capacity / 4 - HEADER
}

/// Whether a payload of this length always fits an empty ring that stays [`NARROW`].
pub(super) const fn fits_narrow(len: usize) -> bool {
    2 * (record_size(len) + LINE) + PUBLISH_BATCH <= NARROW
}

#[inline(always)]
pub(super) const fn record_size(len: usize) -> usize {
    (HEADER + len + LINE - 1) & !(LINE - 1)
}

/// Takes the next sequence number, and makes sure that stale bytes in the following header do not
/// look like the number after it.
#[inline(always)]
fn take_number(next: &mut u32, following_header: &AtomicU64) -> u32 {
    let sequence = std::mem::replace(next, next.wrapping_add(1));
    if following_header.load(Ordering::Relaxed) as u32 == *next {
        ucs::cpu::cold_path();
        following_header.store(sequence.wrapping_sub(1).into(), Ordering::Relaxed);
    }
    sequence
}

pub(crate) struct Writer<M> {
    pub memory: M,
    cursor: usize,
    /// The ring is free from the cursor to here.
    limit: usize,
    sequence: u32,
    laps: u32,
    /// Where the writer wraps around if the reader keeps up.
    window: usize,
    /// The end of the records before the last wrap-around.
    high: usize,
    /// After a jump outwards to here, everything below is in use until the reader has followed.
    floor: usize,
    /// The reader's cursor, as last read.
    seen: u64,
    /// The end of the memory that was touched since it was last given back.
    touched: usize,
    sequence_at_shrink: u32,
}

impl<M: Memory> Writer<M> {
    pub fn new(memory: M) -> Self {
        let window = SMALLEST_WINDOW.min(memory.capacity());
        Self {
            memory,
            cursor: 0,
            limit: window,
            sequence: 1,
            laps: 0,
            window,
            high: 0,
            floor: 0,
            seen: 0,
            touched: window,
            sequence_at_shrink: 0,
        }
    }

    /// The offset for a payload of `len` bytes, if there is room as far as the writer knows.
    #[inline(always)]
    pub fn vacancy(&self, len: usize) -> Option<usize> {
        // For a length that is known to fit one line, this is a comparison with a constant.
        (len <= isize::MAX as usize && record_size(len) + LINE <= self.limit - self.cursor)
            .then_some(self.cursor + HEADER)
    }

    /// Where the next record goes.
    #[inline(always)]
    pub fn cursor(&self) -> usize {
        self.cursor
    }

    /// The bytes from the cursor on that the reader is known to have left.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.limit - self.cursor
    }

    /// The offset for a payload of `len` bytes, or `None` until the reader has made room.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Option<usize> {
        self.reserve_asking(len, |_| usize::MAX)
    }

    /// Like `reserve`, but uses the ring past [`NARROW`] only as far as `widen` allows. `widen`
    /// gets the end that the writer wants, and returns the limit: `NARROW` or a power of two above
    /// it, which must not fall until the ring has shrunk.
    #[inline(always)]
    pub fn reserve_asking(
        &mut self,
        len: usize,
        widen: impl FnMut(usize) -> usize,
    ) -> Option<usize> {
        self.vacancy(len).or_else(|| self.make_room(len, widen))
    }

    /// Publishes the record, and returns its size.
    ///
    /// # Safety
    /// At least `len` bytes were reserved at `offset` since the last commit.
    #[inline(always)]
    pub unsafe fn commit(&mut self, offset: usize, id: u8, len: usize) -> usize {
        let (cursor, size) = (offset - HEADER, record_size(len));
        // SAFETY: the reservation covers the record and the line after it.
        unsafe { self.publish(cursor, id, len, cursor + size) };
        size
    }

    /// # Safety
    /// `cursor` is the writer's, and the line at `next` is free and in the ring.
    #[inline(always)]
    unsafe fn publish(&mut self, cursor: usize, id: u8, len: usize, next: usize) {
        // SAFETY: the cursor and `next` are lines of the ring.
        let (header, next_header) = unsafe { (self.memory.word(cursor), self.memory.word(next)) };
        let sequence = take_number(&mut self.sequence, next_header);
        let word = u64::from(sequence) | (len as u64) << 32 | u64::from(id) << 56;
        // Publishes the payload, and the harmless state of the next header.
        header.store(word, Ordering::Release);
        self.cursor = next;
    }

    /// Takes a sequence number for a record that is published elsewhere, by a releasing store.
    #[inline(always)]
    pub fn skip(&mut self) -> u32 {
        // SAFETY: the cursor is a line of the ring.
        take_number(&mut self.sequence, unsafe { self.memory.word(self.cursor) })
    }

    /// # Safety
    /// The line at `target` is free and in the ring.
    unsafe fn jump(&mut self, target: usize) {
        // SAFETY: the line at the cursor is free, and the line at `target` is free and in the ring,
        // as this function requires.
        unsafe {
            self.memory.word(self.cursor + HEADER).store(target as u64, Ordering::Relaxed);
            self.publish(self.cursor, 0, JUMP, target);
        }
    }

    /// The start of what the reader may still need, or zero if that is everything below the cursor.
    fn reader(&mut self) -> usize {
        // Acquires the reader's last use of the memory before its position.
        self.seen = self.memory.position().load(Ordering::Acquire);
        let reader = (self.seen as usize).min(self.memory.capacity()) & !(LINE - 1);
        if reader < self.floor {
            return 0;
        }
        self.floor = 0;
        reader
    }

    #[cold]
    #[inline(never)]
    fn make_room(&mut self, len: usize, mut widen: impl FnMut(usize) -> usize) -> Option<usize> {
        let capacity = self.memory.capacity();
        if len > max_payload(capacity) {
            return None;
        }
        let (need, reader) = (record_size(len) + LINE, self.reader());
        let mut allowed = |end: usize| if end <= NARROW { end } else { end.min(widen(end)) };
        let mut reaches = |end| end <= capacity && allowed(end) == end;
        let mut end = capacity;
        if reader > self.cursor {
            if self.cursor + need <= reader && reaches(self.cursor + need) {
                end = reader;
            } else if self.high > self.cursor && reaches(self.high + need) {
                self.floor = self.high;
                // SAFETY: nothing is in use from `high` on, and the record fits there.
                unsafe { self.jump(self.high) };
            } else {
                return None;
            }
        } else if self.cursor + need > self.window {
            if need <= reader && (reader >= self.cursor / 2 || !reaches(self.cursor + need)) {
                (self.high, end) = (self.cursor + LINE, reader);
                self.touched = self.touched.max(self.high);
                // SAFETY: the reader has left the start of the ring.
                unsafe { self.jump(0) };
                self.laps = self.laps.saturating_add(1);
                // Frequent laps widen the window only if the ring may grow past `NARROW`.
                if self.laps > BUSY_LAPS && reaches(capacity.min(NARROW + LINE)) {
                    self.window = (2 * self.window).min(capacity);
                }
            } else if !reaches(self.cursor + need) {
                return None;
            }
        }
        let window = self.window.max((self.cursor + need).next_power_of_two()).min(capacity);
        self.window = allowed(window);
        self.limit = end.min(self.window);
        self.touched = self.touched.max(self.limit);
        Some(self.cursor + HEADER)
    }

    /// The records from the reader's published position on, with their sequence numbers. The reader
    /// may have taken the first of them.
    pub fn unreleased(&self) -> impl Iterator<Item = (u32, Record)> {
        let capacity = self.memory.capacity();
        let mut cursor = self.memory.position().load(Ordering::Acquire) as usize;
        let lines = (0..capacity / LINE).map_while(move |_| {
            (cursor != self.cursor && cursor < capacity && cursor.is_multiple_of(LINE))
                .then_some(())?;
            // SAFETY: both words lie in the cursor's line, which was just found to be in the ring.
            let [header, target] = [0, HEADER]
                .map(|at| unsafe { self.memory.word(cursor + at) }.load(Ordering::Relaxed));
            let (id, offset, len) =
                ((header >> 56) as u8, cursor + HEADER, (header >> 32) as usize & JUMP);
            cursor = if len == JUMP { target as usize } else { cursor + record_size(len) };
            (cursor < capacity)
                .then(|| (len != JUMP).then_some((header as u32, Record { id, offset, len })))
        });
        lines.flatten()
    }

    /// The number that the next record gets.
    pub fn sequence(&self) -> u32 {
        self.sequence
    }

    /// Whether the reader has moved since a reservation last failed.
    pub fn reader_has_moved(&self) -> bool {
        self.memory.position().load(Ordering::Relaxed) != self.seen
    }

    /// If nothing was written since the call before and the reader has caught up, goes back to the
    /// smallest window, and returns the ranges whose memory can be given back.
    pub fn shrink(&mut self) -> Option<[Range<usize>; 2]> {
        self.laps = 0;
        let idle = std::mem::replace(&mut self.sequence_at_shrink, self.sequence) == self.sequence;
        if !idle
            || self.touched.max(self.window) <= SMALLEST_WINDOW
            || self.reader() != self.cursor
            || self.floor != 0
        {
            return None;
        }
        let unused = [0..self.cursor, self.cursor + LINE..self.memory.capacity()];
        (self.window, self.limit, self.touched) = (SMALLEST_WINDOW, self.cursor, 0);
        Some(unused)
    }
}

/// A record that was read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Record {
    pub id: u8,
    /// The payload's offset. With `len`, it lies in the ring.
    pub offset: usize,
    pub len: usize,
}

/// Why a reader has stopped.
pub(crate) enum StopReason {
    Empty,
    /// There may be more.
    Paused,
}

/// The writer broke the ring's rules.
#[derive(Debug)]
pub(crate) struct Corrupt;

pub(crate) struct Reader<M> {
    pub memory: M,
    cursor: usize,
    sequence: u32,
    published: usize,
    publish_batch: usize,
}

impl<M: Memory> Reader<M> {
    pub fn new(memory: M) -> Self {
        let publish_batch = PUBLISH_BATCH.min(memory.capacity() / 4);
        Self { memory, cursor: 0, sequence: 1, published: 0, publish_batch }
    }

    #[inline(always)]
    fn header(&self) -> Option<u64> {
        // SAFETY: the cursor is a line of the ring. The load acquires the record.
        let header = unsafe { self.memory.word(self.cursor) }.load(Ordering::Acquire);
        (header as u32 == self.sequence).then_some(header)
    }

    #[inline(always)]
    pub fn has_record(&self) -> bool {
        self.header().is_some()
    }

    /// What the header of the next record says, if there is one. Nothing of it has been checked.
    #[inline(always)]
    pub fn peek(&self) -> Option<Record> {
        let (header, offset) = (self.header()?, self.cursor + HEADER);
        Some(Record { id: (header >> 56) as u8, offset, len: (header >> 32) as usize & JUMP })
    }

    /// Takes the record that [`peek`](Self::peek) has just given, if that lies in the ring, as no jump does.
    #[inline(always)]
    pub fn take(&mut self, record: Record) -> bool {
        let next = record.offset - HEADER + record_size(record.len);
        let fits = next < self.memory.capacity();
        if fits {
            (self.cursor, self.sequence) = (next, self.sequence.wrapping_add(1));
        }
        fits
    }

    /// Counts a record that came through the ping-pong slot.
    #[inline(always)]
    pub fn skip(&mut self) {
        self.sequence = self.sequence.wrapping_add(1);
    }

    /// Where the next record is, or a jump to it.
    #[inline(always)]
    pub fn cursor(&self) -> usize {
        self.cursor
    }

    /// The number of records so far, wrapping around.
    pub fn sequence(&self) -> u32 {
        self.sequence
    }

    /// Gives `take` the next records, until it returns false or they fill about `budget` bytes.
    /// Their payloads are valid until the next [`publish`](Self::publish).
    #[inline(always)]
    pub fn read(
        &mut self,
        budget: usize,
        mut take: impl FnMut(Record) -> bool,
    ) -> Result<StopReason, Corrupt> {
        if self.header().is_some_and(|header| (header >> 32) as usize & JUMP == JUMP) {
            self.follow_jump(JUMP)?;
        }
        let (mut cursor, mut sequence) = (self.cursor, self.sequence);
        let (capacity, stop) = (self.memory.capacity(), cursor + budget);
        loop {
            // SAFETY: the cursor is a line of the ring. The load acquires the record.
            let header = unsafe { self.memory.word(cursor) }.load(Ordering::Acquire);
            if header as u32 != sequence {
                return Ok(StopReason::Empty);
            }
            let len = (header >> 32) as usize & JUMP;
            let record = Record { id: (header >> 56) as u8, offset: cursor + HEADER, len };
            (cursor, sequence) = (cursor + record_size(len), sequence.wrapping_add(1));
            if cursor >= capacity {
                return self.follow_jump(len).map(|()| StopReason::Paused);
            }
            (self.cursor, self.sequence) = (cursor, sequence);
            if !take(record) || cursor >= stop {
                return Ok(StopReason::Paused);
            }
        }
    }

    /// Takes the next record, if there is one. A jump alone reads as none.
    pub fn next(&mut self) -> Result<Option<Record>, Corrupt> {
        let mut next = None;
        self.read(0, |record| next.replace(record).is_some()).map(|_| next)
    }

    #[cold]
    fn follow_jump(&mut self, len: usize) -> Result<(), Corrupt> {
        // SAFETY: the word lies in the cursor's line.
        let target =
            unsafe { self.memory.word(self.cursor + HEADER) }.load(Ordering::Relaxed) as usize;
        if len != JUMP || target >= self.memory.capacity() || !target.is_multiple_of(LINE) {
            return Err(Corrupt);
        }
        (self.cursor, self.sequence) = (target, self.sequence.wrapping_add(1));
        self.published = usize::MAX / 2;
        Ok(())
    }

    /// Whether [`should_publish`](Self::should_publish) must be asked.
    #[inline(always)]
    pub fn has_read_a_batch(&self) -> bool {
        self.cursor.wrapping_sub(self.published) >= self.publish_batch
    }

    /// Whether enough was consumed to be worth publishing.
    #[inline(always)]
    pub fn should_publish(&self, may_be_behind: bool) -> bool {
        let read = self.cursor.wrapping_sub(self.published);
        let has_read = |batch: usize| read >= batch.min(self.memory.capacity() / 4);
        self.has_read_a_batch()
            && (!may_be_behind || has_read(BACKLOG_PUBLISH_BATCH) || !self.has_record())
    }

    /// Gives the consumed records back to the writer.
    #[inline(always)]
    pub fn publish(&mut self) {
        self.published = self.cursor;
        // Releases the reads of the payloads.
        self.memory.position().store(self.cursor as u64, Ordering::Release);
    }
}

#[cfg(any(fuzzing, all(test, not(loom))))]
pub(crate) mod fuzz;
#[cfg(all(test, not(loom)))]
mod tests;
