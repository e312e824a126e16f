//! Put, get and atomics with their keys, fences, and the words.

use std::sync::atomic::Ordering::{Acquire, Release};

use ucs::Status;
use uct::{Access, Atomic, AtomicOp, ControlWords, Endpoint, Posted, RemoteKey, Rma, Width};

use crate::rig::{Node, Rig, Transport, pattern};

const LEN: usize = (1 << 20) + 24;
const RIGHTS: [Access; 4] = [Access::None, Access::Read, Access::Write, Access::ReadWrite];

pub fn attach(node: &mut Node, key: &[u8]) -> RemoteKey {
    let mut key = RemoteKey::from_bytes(key).unwrap();
    node.lane().attach(&mut key).unwrap();
    key
}

fn allocate_far(rig: &mut Rig, len: usize, access: Access) -> Vec<u8> {
    rig.far((len as u64, access as u64), |far, (len, access)| {
        far.regions.push(far.context.allocate(len as usize, RIGHTS[access as usize]).unwrap());
        far.regions.last().unwrap().key()
    })
}

pub fn far_region(rig: &mut Rig, len: usize, access: Access) -> RemoteKey {
    let key = allocate_far(rig, len, access);
    attach(&mut rig.near, &key)
}

/// The newest region, as its owner sees it.
pub fn far_bytes(rig: &mut Rig) -> Vec<u8> {
    // SAFETY: nothing accesses the region during the call.
    rig.far((), |far, ()| unsafe { &*far.regions.last().unwrap().memory() }.to_vec())
}

/// A put that is reported done may yet fail, which the flush after it tells.
pub fn put(node: &mut Node, bytes: &[u8], at: u64, key: Option<&RemoteKey>) -> Result<(), Status> {
    post_put(node, bytes, at, key)?;
    node.access(|lane| {
        Ok(if lane.capabilities().rma == Rma::Registered { lane.flush() } else { Posted::Done })
    })
}

pub fn post_put(
    node: &mut Node,
    bytes: &[u8],
    at: u64,
    key: Option<&RemoteKey>,
) -> Result<(), Status> {
    // SAFETY: the tests name only memory that is exposed, or that the key must refuse. The buffer
    // outlives the wait.
    node.access(|lane| unsafe { lane.put(bytes, at, key) })
}

pub fn get(
    node: &mut Node,
    len: usize,
    at: u64,
    key: Option<&RemoteKey>,
) -> Result<Vec<u8>, Status> {
    let mut bytes = vec![0xee; len];
    // SAFETY: as in `post_put`.
    node.access(|lane| unsafe { lane.get(&mut bytes[..], at, key) }).map(|()| bytes)
}

pub fn apply(node: &mut Node, atomic: Atomic, at: u64, key: &RemoteKey) -> Result<u64, Status> {
    let mut old = 0;
    // SAFETY: as in `post_put`.
    node.access(|lane| unsafe { lane.atomic(atomic, at, key, &mut old) }).map(|()| old)
}

pub fn add_one() -> Atomic {
    Atomic::new(AtomicOp::Add, Width::U64, 1, 0)
}

/// Connects, and gives a far region if the lane has put and get. If not, checks that they say so.
fn connect_for_rma(rig: &mut Rig) -> Option<RemoteKey> {
    let has_rma = rig.connect().rma != Rma::None;
    let key = far_region(rig, LEN, Access::ReadWrite);
    if !has_rma {
        let (near, at) = (&mut rig.near, key.range().start);
        assert_eq!(put(near, b"x", at, Some(&key)), Err(Status::Unsupported));
        assert_eq!(get(near, 1, at, Some(&key)), Err(Status::Unsupported));
    }
    has_rma.then_some(key)
}

pub fn connect_for_atomics(rig: &mut Rig) -> Option<RemoteKey> {
    let has_atomics = rig.connect().atomics != Rma::None;
    let key = far_region(rig, 16, Access::ReadWrite);
    if !has_atomics {
        let outcome = apply(&mut rig.near, add_one(), key.range().start, &key);
        assert_eq!(outcome, Err(Status::Unsupported));
    }
    has_atomics.then_some(key)
}

pub fn put_and_get_move_exactly_their_bytes(rig: &mut Rig) {
    let Some(key) = connect_for_rma(rig) else { return };
    rig.freeze_far();
    let (near, start, mut model) = (&mut rig.near, key.range().start, vec![0; LEN]);
    for len in [LEN, 65_537, 4096, 4095].into_iter().chain(0..130) {
        for offset in [0, len * 131 % (LEN - len + 1), LEN - len] {
            let (bytes, at) = (pattern((len + offset) as u64, len), start + offset as u64);
            put(near, bytes, at, Some(&key)).unwrap();
            model[offset..][..len].copy_from_slice(bytes);
            assert!(get(near, len, at, Some(&key)).unwrap() == bytes);
        }
    }
    rig.near.flush();
    assert!(far_bytes(rig) == model);
}

pub fn registered_memory_is_reached_only_by_lanes_that_say_so(rig: &mut Rig) {
    let rma = rig.connect().rma;
    let key = rig.far((), |far, ()| {
        // SAFETY: the memory is never freed.
        let region = unsafe { far.context.register(vec![7; 100].leak(), Access::ReadWrite) };
        far.regions.push(region.unwrap());
        far.regions[0].key()
    });
    let key = attach(&mut rig.near, &key);
    let (near, at) = (&mut rig.near, key.range().start);
    for (key, bytes, least) in [(Some(&key), b"keyed", Rma::Registered), (None, b"plain", Rma::Any)]
    {
        let expected = if rma >= least { Ok(()) } else { Err(Status::Unsupported) };
        assert_eq!(put(near, bytes, at, key), expected);
        assert_eq!(get(near, 6, at, key), expected.map(|()| [&bytes[..], &[7]].concat()));
    }
    assert_eq!(far_bytes(rig).starts_with(b"plain"), rma == Rma::Any);
}

pub fn an_access_out_of_bounds_fails_and_touches_nothing(rig: &mut Rig) {
    let Some(key) = connect_for_rma(rig) else { return };
    let (near, std::ops::Range { start, end }) = (&mut rig.near, key.range());
    for (at, len) in [(start - 1, 2), (end - 1, 2), (end, 1), (start, LEN + 1), (u64::MAX, 2)] {
        assert_eq!(put(near, pattern(0, len), at, Some(&key)), Err(Status::OutOfRange));
        assert_eq!(get(near, len, at, Some(&key)), Err(Status::OutOfRange));
    }
    assert!(far_bytes(rig) == vec![0; LEN]);
    let empty = far_region(rig, 0, Access::ReadWrite);
    let (near, at) = (&mut rig.near, empty.range().start);
    assert_eq!(put(near, b"", at, Some(&empty)), Ok(()));
    assert_eq!(put(near, b"x", at, Some(&empty)), Err(Status::OutOfRange));
}

pub fn a_key_allows_only_what_its_owner_granted(rig: &mut Rig) {
    let Some(_) = connect_for_rma(rig) else { return };
    for access in RIGHTS {
        let key = far_region(rig, 8, access);
        let (near, at) = (&mut rig.near, key.range().start);
        let refusal = |needed| (!access.allows(needed)).then_some(Status::Rejected);
        if near.lane().capabilities().atomics != Rma::None {
            assert_eq!(apply(near, add_one(), at, &key).err(), refusal(Access::ReadWrite));
        }
        assert_eq!(put(near, b"x", at, Some(&key)).err(), refusal(Access::Write));
        assert_eq!(get(near, 1, at, Some(&key)).err(), refusal(Access::Read));
        assert_eq!(far_bytes(rig)[0] != 0, access.allows(Access::Write));
    }
}

pub fn the_key_of_a_freed_region_reaches_nothing(rig: &mut Rig) {
    let Some(mut key) = connect_for_rma(rig) else { return };
    if rig.near.lane().capabilities().rma == Rma::Any && !key.is_mapped() {
        // A lane that maps nothing itself may be given a key that another lane has mapped.
        let address = rig.far((), |far, ()| {
            let mut config = far.transport.config();
            config.set("UCX_TLS", "shm").unwrap();
            *far = Node::on(far.transport, uct::Context::new(&config).unwrap(), false);
            far.worker.address().unwrap()
        });
        let mut config = rig.near.transport.config();
        config.set("UCX_TLS", "shm").unwrap();
        rig.near = Node::on(rig.near.transport, uct::Context::new(&config).unwrap(), false);
        rig.near.worker.connect(&address).unwrap();
        rig.near.await_connections(1);
        key = far_region(rig, LEN, Access::ReadWrite);
        rig.near.inbox.connections[0].lanes.remove(0);
        assert_eq!(rig.near.lane().capabilities().transport, Transport::Cma.name());
    }
    let packed = rig.far((), |far, ()| far.regions.pop().unwrap().key());
    // The next region is likely to get the same addresses.
    allocate_far(rig, LEN, Access::ReadWrite);
    let (near, at) = (&mut rig.near, key.range().start);
    assert_eq!(put(near, b"x", at, Some(&key)), Err(Status::InvalidAddr));
    // A lane whose way was stopped by the refusal needs a moment to have it again.
    let mut outcome = Err(Status::Unsupported);
    near.until(|near| {
        outcome = get(near, 1, at, Some(&key));
        outcome != Err(Status::Unsupported)
    });
    assert_eq!(outcome, Err(Status::InvalidAddr));
    let mut late = RemoteKey::from_bytes(&packed).unwrap();
    assert!(near.lane().attach(&mut late).is_err() || !late.is_mapped());
    assert!(far_bytes(rig) == vec![0; LEN]);
}

pub fn each_atomic_gives_the_old_value_and_changes_only_its_word(rig: &mut Rig) {
    let Some(key) = connect_for_atomics(rig) else { return };
    let (start, mut random) = (key.range().start, crate::rig::Random(3));
    for (width, offset, mask) in [(Width::U64, 0, u64::MAX), (Width::U32, 8, u32::MAX.into())] {
        let mut word = 0;
        for &op in AtomicOp::ALL.iter().cycle().take(60) {
            let operand = random.word() & mask;
            let comparand = if random.below(2) == 0 { word } else { word ^ 1 };
            let atomic = Atomic::new(op, width, operand, comparand);
            let outcome = apply(&mut rig.near, atomic, start + offset, &key);
            let is_common =
                width == Width::U64 && matches!(op, AtomicOp::Add | AtomicOp::CompareSwap);
            let lane = rig.near.lane().capabilities();
            let is_masked = lane.transport.ends_with("mlx5") && !key.allows_cpu_atomics(width);
            if lane.atomics == Rma::Registered && !is_common && !is_masked {
                assert_eq!(outcome, Err(Status::Unsupported));
                continue;
            }
            assert_eq!(outcome, Ok(word));
            word = match op {
                AtomicOp::Add => word.wrapping_add(operand) & mask,
                AtomicOp::CompareSwap if comparand != word => word,
                AtomicOp::Swap | AtomicOp::CompareSwap => operand,
                AtomicOp::And => word & operand,
                AtomicOp::Or => word | operand,
                AtomicOp::Xor => word ^ operand,
                _ => panic!("{op:?} has no model"),
            };
        }
        assert_eq!(far_bytes(rig)[offset as usize..][..8], word.to_le_bytes());
    }
    assert_eq!(apply(&mut rig.near, add_one(), start + 4, &key), Err(Status::InvalidParam));
    assert_eq!(apply(&mut rig.near, add_one(), start + 16, &key), Err(Status::OutOfRange));
}

pub fn atomics_are_atomic_with_those_of_the_owner(rig: &mut Rig) {
    let Some(key) = connect_for_atomics(rig) else { return };
    let rounds: u64 = if key.is_mapped() { 200_000 } else { 2000 };
    let owner = rig.start(rounds, |far, rounds| {
        let region = &far.regions[0];
        // SAFETY: the region is aligned, and holds a word.
        (0..rounds).for_each(|_| _ = unsafe { region.execute(add_one(), region.memory().cast()) });
    });
    (0..rounds).for_each(|_| _ = apply(&mut rig.near, add_one(), key.range().start, &key));
    rig.finish(owner);
    assert_eq!(far_bytes(rig)[..8], (2 * rounds).to_le_bytes());
}

pub fn a_put_after_a_fence_is_never_seen_before_an_earlier_one(rig: &mut Rig) {
    const ROUNDS: u64 = 250;
    const DATA: usize = 4096;
    let Some(key) = connect_for_rma(rig) else { return };
    let watch = |far: &mut Node, ()| {
        let memory = far.regions[0].memory().cast::<u8>();
        far.until(|_| {
            // SAFETY: both bytes lie in the region.
            let [flag, data] = [0, DATA].map(|at| unsafe {
                std::sync::atomic::AtomicU8::from_ptr(memory.add(at)).load(Acquire)
            });
            assert!(data >= flag);
            u64::from(flag) == ROUNDS
        });
    };
    let watcher = (rig.near.transport != Transport::Loopback).then(|| rig.start((), watch));
    let (near, start) = (&mut rig.near, key.range().start);
    for round in 1..=ROUNDS as u8 {
        post_put(near, &[round; DATA], start + 1, Some(&key)).unwrap();
        near.lane().fence();
        post_put(near, &[round], start, Some(&key)).unwrap();
    }
    let watcher = watcher.unwrap_or_else(|| rig.start((), watch));
    rig.finish(watcher);
}

pub fn the_control_words_start_as_zeros_and_show_each_side_the_others_words(rig: &mut Rig) {
    // The lanes whose atomics are the CPU's are those with shared memory.
    let has_control_words = ![Rma::None, Rma::Registered].contains(&rig.connect().atomics);
    assert_eq!(rig.near.lane().control_words().is_some(), has_control_words);
    let Some(words) = rig.near.lane().control_words() else { return };
    assert!(words.ours.iter().chain(words.theirs).all(|word| word.load(Acquire) == 0));
    (1..).zip(words.ours).for_each(|(value, word)| word.store(value, Release));
    rig.exchange();
    rig.far((), |far, ()| {
        let ControlWords { ours, theirs, .. } = far.lane().control_words().unwrap();
        for (value, (ours, theirs)) in (1..).zip(ours.iter().zip(theirs)) {
            assert_eq!(theirs.load(Acquire), value);
            ours.store(!value, Release);
        }
    });
    let theirs = rig.near.lane().control_words().unwrap().theirs;
    assert!((1..).zip(theirs).all(|(value, word): (u64, _)| word.load(Acquire) == !value));
}
