//! The ring against a plain queue, and against a peer that writes whatever it likes.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use proptest::prelude::*;

use super::fuzz::{Checked, against_reader, against_writer};
use super::*;
use crate::testing::seeded;

/// Both ends of a ring, and the records that are between them.
struct Bench<'a> {
    writer: Writer<Checked<'a>>,
    reader: Reader<Checked<'a>>,
    queue: VecDeque<(u8, usize, Vec<u64>)>,
    may_widen: bool,
}

fn with_bench(capacity: usize, first_sequence: u32, test: impl FnOnce(&mut Bench<'_>)) {
    let words: Vec<_> = (0..capacity / HEADER).map(|_| AtomicU64::new(0)).collect();
    let memory = Checked { words: &words, position: &AtomicU64::new(0) };
    let (mut writer, mut reader) = (Writer::new(memory), Reader::new(memory));
    (writer.sequence, reader.sequence) = (first_sequence, first_sequence);
    test(&mut Bench { writer, reader, queue: VecDeque::new(), may_widen: true });
}

impl Bench<'_> {
    /// Each word of the payload is the header of a record that is `ahead` or a little further.
    fn write(&mut self, len: usize, ahead: u32) -> bool {
        let Some(offset) =
            self.writer.reserve_asking(len, |_| if self.may_widen { usize::MAX } else { NARROW })
        else {
            return false;
        };
        assert!(self.may_widen || self.writer.limit <= NARROW);
        let sequence = self.writer.sequence;
        let imitation = |index| u64::from(sequence.wrapping_add(ahead + index / 8 % 3)) | 8 << 32;
        let words: Vec<_> = (0..len.div_ceil(HEADER) as u32).map(imitation).collect();
        let places = self.writer.memory.range(offset, len);
        places.iter().zip(&words).for_each(|(place, &word)| place.store(word, Relaxed));
        // SAFETY: the room was just reserved.
        unsafe { self.writer.commit(offset, sequence as u8, len) };
        self.queue.push_back((sequence as u8, len, words));
        true
    }

    /// Reads as an interface does, which publishes only when the ring says so.
    fn read(&mut self, most: usize) {
        for _ in 0..most {
            if !self.reader.has_record() {
                return assert!(self.queue.is_empty(), "a record is lost");
            }
            if let Some(Record { id, offset, len }) = self.reader.next().unwrap() {
                let words = self.reader.memory.range(offset, len).iter().map(|w| w.load(Relaxed));
                assert!(self.queue.pop_front() == Some((id, len, words.collect())));
            }
            if self.reader.should_publish(true) {
                self.reader.publish();
            }
        }
    }

    fn shrink(&mut self) -> bool {
        let Some(unused) = self.writer.shrink() else { return false };
        for range in unused {
            let words = self.writer.memory.range(range.start, range.len());
            words.iter().for_each(|word| word.store(0, Relaxed));
        }
        true
    }

    fn apply(&mut self, operation: Operation) {
        let largest = max_payload(self.writer.memory.capacity());
        match operation {
            Operation::Write { len, count, ahead } => {
                for _ in 0..count {
                    let taken = self.write(len.min(largest), ahead);
                    assert!(taken || self.reader.has_record(), "an empty ring is full");
                    assert!(taken || !self.writer.reader_has_moved());
                }
            }
            Operation::Skip => {
                self.read(usize::MAX);
                assert_eq!(self.writer.skip(), self.reader.sequence());
                assert!(!self.reader.has_record(), "old payload passes for the skipped record");
                self.reader.skip();
            }
            Operation::Read(most) => self.read(most),
            Operation::Publish => self.reader.publish(),
            Operation::Shrink => _ = [self.shrink(), self.shrink()],
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Operation {
    Write {
        len: usize,
        count: usize,
        ahead: u32,
    },
    /// A record goes through the ping-pong slot.
    Skip,
    Read(usize),
    Publish,
    Shrink,
}

fn operations() -> impl Strategy<Value = Vec<Operation>> {
    let len = prop_oneof![0..130usize, 0..1500usize, 0..20_000usize];
    let write = (len, prop_oneof![Just(1), 1..20usize], 1..40u32);
    let operation = prop_oneof![
        6 => write.prop_map(|(len, count, ahead)| Operation::Write { len, count, ahead }),
        3 => (1..12usize).prop_map(Operation::Read),
        2 => Just(Operation::Read(usize::MAX)),
        3 => Just(Operation::Skip),
        2 => Just(Operation::Publish),
        1 => Just(Operation::Shrink),
    ];
    prop::collection::vec(operation, 0..150)
}

fn capacity() -> impl Strategy<Value = usize> {
    (10..=16u32).prop_map(|power| 1usize << power)
}

/// A word as a hostile peer would choose it: a place in or near the ring, or anything.
fn hostile_word() -> impl Strategy<Value = u64> {
    let near_an_end = (capacity(), -2..2i64).prop_map(|(end, lines)| end as i64 + lines * 64);
    prop_oneof![0..70_000u64, near_an_end.prop_map(|word| word as u64), any::<u64>()]
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn records_come_out_as_they_went_in_and_an_emptied_ring_takes_the_largest(
        capacity in capacity(),
        first_sequence in prop_oneof![Just(1), u32::MAX - 200..],
        operations in operations(),
    ) {
        with_bench(capacity, first_sequence, |bench| {
            operations.into_iter().for_each(|operation| bench.apply(operation));
            bench.read(usize::MAX);
            assert!(!bench.write(capacity, 1));
            assert!(bench.write(max_payload(capacity), 1));
            bench.read(usize::MAX);
        });
    }

    #[test]
    fn a_ring_that_loses_its_permit_stays_narrow_and_takes_the_largest_when_it_is_empty(
        wide in operations(),
        narrow in operations(),
    ) {
        with_bench(64 << 10, 1, |bench| {
            wide.into_iter().for_each(|operation| bench.apply(operation));
            bench.read(usize::MAX);
            bench.reader.publish();
            bench.apply(Operation::Shrink);
            bench.may_widen = false;
            narrow.into_iter().for_each(|operation| bench.apply(operation));
            bench.read(usize::MAX);
            assert!(bench.write(max_payload(64 << 10), 1));
            bench.read(usize::MAX);
        });
    }

    #[test]
    fn a_hostile_reader_cannot_move_the_writer_out_of_the_ring(
        capacity in capacity(),
        moves in prop::collection::vec((hostile_word(), 0..17_000usize, any::<bool>()), 0..200),
    ) {
        against_reader(capacity, moves);
    }

    #[test]
    fn a_hostile_writer_cannot_move_the_reader_or_a_record_out_of_the_ring(
        capacity in capacity(),
        moves in prop::collection::vec(
            (prop_oneof![hostile_word(), Just(JUMP as u64)], hostile_word()),
            0..200,
        ),
    ) {
        against_writer(capacity, moves);
    }
}

#[test]
fn an_empty_ring_takes_the_largest_record_wherever_its_cursor_and_however_late_the_reader() {
    const CAPACITY: usize = 64 << 10;
    for cursor in (0..CAPACITY).step_by(LINE) {
        for unpublished in (0..PUBLISH_BATCH.min(cursor + 1)).step_by(LINE) {
            for window in [SMALLEST_WINDOW, CAPACITY] {
                let words = [const { AtomicU64::new(0) }; CAPACITY / HEADER];
                let position = AtomicU64::new((cursor - unpublished) as u64);
                let mut writer = Writer::new(Checked { words: &words, position: &position });
                (writer.cursor, writer.limit, writer.window) = (cursor, cursor, window);
                assert!(writer.reserve(max_payload(CAPACITY)).is_some());
            }
        }
    }
}

#[test]
fn a_busy_ring_whose_reader_keeps_up_widens_only_with_a_permit() {
    for (may_widen, window) in [(false, SMALLEST_WINDOW), (true, 64 << 10)] {
        with_bench(64 << 10, 1, |bench| {
            bench.may_widen = may_widen;
            for _ in 0..500 {
                assert!(bench.write(1000, 1));
                bench.read(usize::MAX);
            }
            assert_eq!(bench.writer.window, window);
        });
    }
}

#[test]
fn a_ring_that_has_widened_shrinks_wherever_its_traffic_stops() {
    for count in (0..600).step_by(7) {
        with_bench(64 << 10, 1, |bench| {
            for _ in 0..count {
                assert!(bench.write(8, 1));
                bench.read(usize::MAX);
            }
            bench.reader.publish();
            bench.apply(Operation::Shrink);
            assert_eq!(bench.writer.window, SMALLEST_WINDOW, "after {count} records");
        });
    }
}

#[test]
fn a_ring_that_falls_quiet_gives_its_memory_back_and_stays_in_one_page() {
    with_bench(64 << 10, 1, |bench| {
        while bench.write(1000, 1) {}
        assert!(!bench.shrink() && !bench.shrink(), "unread records were discarded");
        bench.read(usize::MAX);
        bench.reader.publish();
        assert!(bench.shrink());
        for _ in 0..500 {
            assert!(bench.write(8, 1));
            bench.read(usize::MAX);
            assert!(!bench.shrink() || bench.writer.cursor < SMALLEST_WINDOW);
        }
        assert_eq!(bench.writer.window, SMALLEST_WINDOW);
    });
}
