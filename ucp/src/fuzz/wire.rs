//! Any bytes as a header: it is refused, or reads as something that could have been written.

use ucs::Status;
use uct::{Atomic, AtomicOp, Slot, Width};

use crate::protocol::{Class, Envelope, Fault, Limit, NO_CHANNEL, Note, Offer, Reason, Source};
use crate::wireup::ReleaseNote;

pub(crate) fn to_bytes(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub(crate) fn written(envelope: &Envelope) -> Vec<u8> {
    let mut bytes = vec![0; Envelope::MAX_LEN];
    // SAFETY: the vector has that much room.
    let len = unsafe { Slot::fill(bytes.as_mut_ptr(), bytes.len(), |slot| envelope.write(slot)) };
    bytes.truncate(len);
    bytes
}

pub(crate) fn notes([a, b, c, d, e]: [u64; 5], in_place: bool, last: bool) -> Vec<Note> {
    let (id, len) = (a, c as usize);
    let op = AtomicOp::ALL[len % AtomicOp::ALL.len()];
    let atomic = Atomic::new(op, if last { Width::U32 } else { Width::U64 }, d, e);
    vec![
        Note::Done { id, status: if last { Status::Ok } else { Status::Canceled }, value: b },
        Note::Send { id, receiver: b, len, in_place, last },
        Note::Help { id, target: b, len, claim: d },
        Note::Cancel { id, tag: b },
        Note::Deposit(a),
        Note::Matched(id),
        Note::Stalled(Limit::ALL[len % Limit::ALL.len()]),
        Note::GrowWindow(a as u32),
        Note::ShrinkWindow(a as u32),
        Note::StreamBroken(a),
        Note::Refused { channel: a, status: Status::InvalidAddr },
        Note::Executed(a),
        Note::Expel(Fault::ALL[len % Fault::ALL.len()]),
        Note::Accepted(a),
        Note::Abort,
        Note::Grant(len),
        Note::Need(len),
        Note::Deny,
        Note::Return(len),
        Note::Closed { channel: a, is_aborted: last },
        Note::Release(ReleaseNote::Propose(a)),
        Note::Release(ReleaseNote::Agree(a)),
        Note::Release(ReleaseNote::Keep),
        Note::Get { id, region: b, address: d, len, in_place },
        Note::Atomic { id, channel: e, region: b, address: c, atomic },
        Note::Flush { id, posted: b },
        Note::Readable {
            id,
            offer: Offer {
                id: b,
                len,
                address: d,
                revocations: e as u32,
                channel: NO_CHANNEL,
                reason: Reason::Size,
            },
        },
    ]
}

pub(super) fn samples() -> Vec<Vec<u8>> {
    let class = Class::Put { region: 1, address: 2 };
    let source = Some(Source { address: 5, revocations: 6, reason: Reason::Size });
    let envelope = written(&Envelope { class, channel: 7, len: 3, id: 4, source });
    let notes = notes([1, 2, 3, 4, 5], true, false).into_iter();
    notes.map(|note| to_bytes(&note.words())).chain([envelope]).collect()
}

pub(crate) fn check(bytes: &[u8]) {
    if let Some(note) = Note::read(bytes.into()) {
        assert_eq!(Note::read(to_bytes(&note.words())[..].into()), Some(note));
    }
    if let Some(envelope) = Envelope::read(&mut bytes.into()) {
        assert!(envelope.len <= isize::MAX as usize);
        assert_eq!(Envelope::read(&mut written(&envelope)[..].into()), Some(envelope));
    }
}
