//! Well-formed messages with hostile fields, in any order, against a worker with all kinds of request.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Waker};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rucx_tests::{Heap, jobs};
use ucp::{ANY, Access, AtomicOp, RemoteKey, Status, Vectored};

use super::*;

const CASES: u32 = 1000;
const REGION: usize = 100_000;
/// The lengths of the victim's operations, which the liar knows.
const LENGTHS: [usize; 4] = [0, 8, 3000, REGION];

/// A field of a message, as the liar would make it up.
#[derive(Clone, Copy, Debug)]
enum Field {
    Is(u64),
    /// That of one of the victim's latest requests.
    Name(usize),
    /// The id of the victim's region, and an address near it.
    Region,
    Address(i64),
}

#[derive(Clone, Debug)]
enum Step {
    /// With this many bytes of payload.
    Say(u8, Vec<Field>, usize),
    /// The victim starts one of its operations, with this length.
    Post(usize, usize),
}

/// Mostly `usual`, so that a case gets deep into the protocols before it is found out.
fn field(usual: impl Strategy<Value = Field> + 'static) -> BoxedStrategy<Field> {
    let edges = [0, 1, 8193, 1 << 32, 1 << 62, u64::MAX >> 1, 1 << 63, u64::MAX - 7, u64::MAX];
    let wild = prop_oneof![3 => prop::sample::select(edges.to_vec()), 1 => any::<u64>()];
    prop_oneof![12 => usual, 1 => wild.prop_map(Field::Is)].boxed()
}

fn step() -> impl Strategy<Value = Step> {
    let one_of = |words: &[u64]| prop::sample::select(words.to_vec()).prop_map(Field::Is).boxed();
    let (small, name) = (|| field(one_of(&[0, 1, 2])), || field((0..3usize).prop_map(Field::Name)));
    let (zero, len) = (|| field(one_of(&[0])), || field(one_of(&LENGTHS.map(|len| len as u64))));
    let region = || field(Just(Field::Region));
    let address = || {
        let offsets = [-8, 0, 0, 4, 8, REGION as i64 - 8, REGION as i64];
        field(prop::sample::select(offsets.to_vec()).prop_map(Field::Address))
    };
    let note = |code: u64, flags: &[u64], mut fields: Vec<_>| {
        fields.insert(0, one_of(&flags.iter().map(|flag| code | flag << 8).collect::<Vec<_>>()));
        (NOTE, fields)
    };
    let offer = |first: &[u64], mut rest: Vec<_>| {
        let first: Vec<_> = first.iter().map(|first| first | IS_RENDEZVOUS).collect();
        rest.splice(0..0, [one_of(&first), small(), len(), small()]);
        (START, [rest, vec![address(), field(one_of(&[0, 1 << 32, 2 << 32, 3 << 32]))]].concat())
    };
    let atomics: Vec<_> = (0..6).flat_map(|op| [op | 4 << 8, op | 8 << 8]).collect();
    let (none, canceled) = (&[0][..], u64::from(Status::Canceled.code() as u8));
    // Each with its weight. Those that are usually out of turn are rare.
    let messages = [
        (6, (TAG, vec![small()])),
        (3, (AM, vec![zero()])),
        (6, (STREAM, vec![small()])),
        (6, (PUT, vec![small(), region(), address()])),
        (1, (START, vec![one_of(&[0, HAS_OPTION]), small(), len(), small(), small()])),
        (1, (START, vec![one_of(&[1, 1 | HAS_OPTION]), small(), len(), small()])),
        (1, (START, vec![one_of(&[3]), small(), len(), zero(), region(), address()])),
        (1, (MORE, vec![])),
        (4, (DATA, vec![name(), zero()])),
        (6, note(0, &[0, canceled], vec![name(), small()])),
        (6, note(1, &[0, 1, 256, 257], vec![name(), small(), len()])),
        (3, note(2, none, vec![name(), address(), len(), small()])),
        (3, note(3, none, vec![small(), small()])),
        (3, note(4, none, vec![])),
        (2, note(5, none, vec![len()])),
        (2, note(6, none, vec![len()])),
        (2, note(7, none, vec![])),
        (1, note(8, none, vec![len()])),
        (2, note(9, &[0, 1], vec![small()])),
        (2, note(10, &[0], vec![small()])),
        (2, note(11, none, vec![small()])),
        (1, note(12, none, vec![])),
        (5, note(13, &[0, 1], vec![small(), region(), address(), len()])),
        (5, note(14, &atomics, vec![small(), small(), region(), address(), small(), small()])),
        (2, note(15, none, vec![small(), small()])),
        (2, note(16, none, vec![name(), small(), len(), address(), zero()])),
        (4, note(17, none, vec![small()])),
        (1, note(19, none, vec![small()])),
        (2, note(20, none, vec![name()])),
        (1, note(21, &[0, 1], vec![])),
        (1, note(22, none, vec![len()])),
        (1, note(23, none, vec![zero()])),
        (1, note(24, none, vec![small()])),
        (2, note(25, &[canceled], vec![small()])),
        (2, note(26, none, vec![small()])),
    ];
    let offers = [
        (8, offer(&[0, HAS_OPTION], vec![small()])),
        (3, offer(&[1, 1 | HAS_OPTION], vec![])),
        (2, offer(&[2], vec![])),
        (3, offer(&[3], vec![region(), address()])),
    ];
    let say = |(weight, (kind, fields)): (u32, (u8, Vec<_>)), payloads: &[usize]| {
        let parts = (fields, prop::sample::select(payloads.to_vec()));
        (weight, parts.prop_map(move |(fields, len)| Step::Say(kind, fields, len)).boxed())
    };
    let post = (0..10usize, prop::sample::select(LENGTHS.to_vec()));
    let all = (messages.into_iter().map(|message| say(message, &LENGTHS[..3])))
        .chain(offers.into_iter().map(|message| say(message, &LENGTHS[..1])))
        .chain([(40, post.prop_map(|(kind, len)| Step::Post(kind, len)).boxed())]);
    prop::strategy::Union::new_weighted(all.collect())
}

/// Whether an operation has succeeded.
type Pending = Pin<Box<dyn Future<Output = bool>>>;

fn pending<T, B>(operation: impl Future<Output = (ucp::Result<T>, B)> + 'static) -> Pending {
    Box::pin(async move { operation.await.0.is_ok() })
}

fn post(endpoint: &ucp::Endpoint, key: &RemoteKey, kind: usize, len: usize) -> Pending {
    let (bytes, at) = (vec![0; len], key.address());
    match kind {
        0 => pending(endpoint.send(0, bytes).start()),
        1 => pending(
            endpoint.send_sync(0, Vectored::new([vec![0; len / 2], vec![0; len / 2]])).start(),
        ),
        2 => pending(endpoint.am_send(0, &[1], bytes).start()),
        3 => pending(endpoint.stream_send(bytes).start()),
        4 => pending(endpoint.stream_recv_all(bytes).start()),
        5 => pending(endpoint.put(bytes, at, key).start()),
        6 => pending(endpoint.get(bytes, at, key).start()),
        7 => pending(endpoint.atomic_fetch(AtomicOp::Add, 1u64, at, key).start()),
        _ => pending(endpoint.flush().start()),
    }
}

fn lie_in_every_way(rank: &Rank) {
    let (context, liars) = (rank.context(), uct::Context::new(rank.config.as_ucs()).unwrap());
    let (worker, mut ground) = (context.worker().unwrap(), vec![0; 3 * REGION]);
    // SAFETY: the memory outlives the region, and is not used until that is dropped.
    let memory =
        unsafe { context.register_raw(&mut ground[REGION..2 * REGION], Access::ReadWrite) };
    let (memory, fetched) = (memory.unwrap(), Rc::<RefCell<Vec<Pending>>>::default());
    let fetching = fetched.clone();
    worker.set_am_handler(0, move |message| {
        fetching.borrow_mut().push(pending(message.recv(vec![0; 3000]).start()));
    });
    let (successes, heard, before) = (Cell::new(0), Cell::new(0), Heap::bytes());
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(1), None);
    let config = Config { cases: CASES, rng_seed, failure_persistence, ..Config::default() };
    let outcome = TestRunner::new(config).run(&prop::collection::vec(step(), 0..60), |steps| {
        let mut liar = Liar::new(&liars, &worker);
        let key = liar.endpoint.unpack_key(&memory.pack_key()).unwrap();
        let (mut operations, mut receives) = (Vec::new(), Vec::new());
        for step in steps.into_iter().chain([Step::Say(NONSENSE, Vec::new(), 0)]) {
            let word = |field: &Field| match *field {
                Field::Is(word) => word,
                Field::Name(age) => liar.ear.names.iter().rev().nth(age).copied().unwrap_or(0),
                Field::Region => key.region_id(),
                Field::Address(offset) => key.address().wrapping_add_signed(offset),
            };
            match step {
                Step::Post(9, len) => receives.push(worker.recv(0, ANY, vec![0; len]).start()),
                Step::Post(kind, len) => operations.push(post(&liar.endpoint, &key, kind, len)),
                Step::Say(kind, fields, len) => {
                    let words: Vec<_> = fields.iter().map(word).collect();
                    until(&worker, || {
                        liar.listen();
                        liar.ear.has_ended || liar.say(kind, &words, &vec![0xee; len])
                    });
                    heard.set(heard.get() + u32::from(!liar.ear.has_ended));
                }
            }
            (0..2).for_each(|_| (_, _) = (worker.progress(), liar.listen()));
            prop_assert!(Heap::bytes() < before + (32 << 20), "{} bytes", Heap::bytes());
        }
        let error = liar.verdict();
        prop_assert_eq!(error.status(), Status::IoError, "{}", error);
        prop_assert!(liar.ear.is_expelled);
        worker.progress();
        receives.iter().for_each(|receive| receive.cancel());
        operations.extend(receives.into_iter().map(pending).chain(fetched.take()));
        for mut operation in operations {
            let outcome = operation.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            prop_assert!(outcome.is_ready(), "a request has outlived its peer");
            successes.set(successes.get() + u32::from(outcome == true.into()));
        }
        while worker.take_message(0, ANY).is_some() {}
        Ok(())
    });
    outcome.unwrap();
    assert!(heard.get() > 8 * CASES && successes.get() > CASES, "{heard:?}, {successes:?}");
    assert_still_works(rank, &worker);
    drop((memory, worker));
    let is_written = ground.chunks(REGION).map(|part| part.iter().any(|&byte| byte != 0));
    assert_eq!(is_written.collect::<Vec<_>>(), [false, true, false]);
}

jobs! {
    /// The liar has no region, so the victim accesses it with a key of the victim's own. An adapter refuses
    /// that key before the liar can answer. A thousand connections are also too slow on the adapter model.
    fn any_messages_end_in_a_clear_error_that_completes_every_request(
        rank, ranks = 1, RNDV_THRESH = "50k", UNEXPECTED_BUDGET = "16m", LOG_LEVEL = "error"
    ) on [no_rdma, tcp, shm] {
        lie_in_every_way(rank);
    }
}
