//! What is written reads back the same, and no bytes make reading panic.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn written(envelope: &Envelope) -> Vec<u8> {
    let mut bytes = vec![0; Envelope::MAX_LEN];
    // SAFETY: the vector has that much room.
    let len = unsafe { Slot::fill(bytes.as_mut_ptr(), bytes.len(), |slot| envelope.write(slot)) };
    bytes.truncate(len);
    bytes
}

fn notes([a, b, c, d, e]: [u64; 5], in_place: bool, last: bool) -> Vec<Note> {
    let (id, len) = (a, c as usize);
    let op = AtomicOp::ALL[len % AtomicOp::ALL.len()];
    let atomic = Atomic::new(op, if last { Width::U32 } else { Width::U64 }, d, e);
    vec![
        Note::Done { id, status: if last { Status::Ok } else { Status::Canceled }, value: b },
        Note::Send { id, receiver: b, len, in_place, last },
        Note::Help { id, target: b, len, claim: d },
        Note::Cancel { id, tag: b },
        Note::Abort,
        Note::Grant(len),
        Note::Need(len),
        Note::Deny,
        Note::Return(len),
        Note::Closed(a),
        Note::Release(ReleaseNote::Propose(a)),
        Note::Release(ReleaseNote::Agree(a)),
        Note::Release(ReleaseNote::Keep),
        Note::Get { id, region: b, address: d, len, in_place },
        Note::Atomic { id, region: b, address: c, atomic },
        Note::Flush { id },
        Note::Readable { id, offer: Offer { id: b, len, address: d, revocations: e } },
    ]
}

fn class() -> impl Strategy<Value = Class> {
    prop_oneof![
        any::<(u64, bool)>().prop_map(|(tag, guarded)| Class::Tag { tag, guarded }),
        any::<(u16, u16, Option<u64>, bool)>().prop_map(|(id, header_len, reply, eager)| {
            Class::Am { id, header_len, reply, eager }
        }),
        any::<u64>().prop_map(|channel| Class::Stream { channel }),
        any::<(u64, u64)>().prop_map(|(region, address)| Class::Put { region, address }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2048, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn a_note_reads_back_unless_it_is_cut_short(words: [u64; 5], in_place: bool, last: bool) {
        for note in notes(words, in_place, last) {
            let bytes = to_bytes(&note.words());
            prop_assert_eq!(Note::read(bytes[..].into()), Some(note));
            prop_assert_eq!(Note::read(bytes[..bytes.len() - 1].into()), None);
        }
    }

    #[test]
    fn an_envelope_reads_back_unless_it_is_cut_short(
        class in class(), len in 0..=isize::MAX as usize, id: u64, source: Option<(u64, u64)>,
    ) {
        let envelope = Envelope { class, len, id, source };
        let bytes = written(&envelope);
        let mut payload = bytes[..].into();
        prop_assert_eq!(Envelope::read(&mut payload), Some(envelope));
        prop_assert!(payload.is_empty());
        prop_assert_eq!(Envelope::read(&mut bytes[..bytes.len() - 1].into()), None);
    }

    #[test]
    fn garbage_is_refused_or_reads_as_something_that_could_be_written(
        code in 0..20u8, rest in prop::collection::vec(prop_oneof![0..10u8, any::<u8>()], 0..64),
    ) {
        let bytes = [&[code], &rest[..]].concat();
        if let Some(note) = Note::read(bytes[..].into()) {
            prop_assert_eq!(Note::read(to_bytes(&note.words())[..].into()), Some(note));
        }
        if let Some(envelope) = Envelope::read(&mut bytes[..].into()) {
            prop_assert!(envelope.len <= isize::MAX as usize);
            prop_assert_eq!(Envelope::read(&mut written(&envelope)[..].into()), Some(envelope));
        }
    }
}
