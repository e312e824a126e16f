//! Every atomic operation, alone and under contention.

use std::sync::atomic::Ordering;

use rucx_tests::jobs;
use ucp::AtomicOp::{Add, And, Or, Swap, Xor};
use ucp::{Access, Status};

use crate::support::{KINDS, Side, contents, status};

/// Runs every operation on the word at offset 8, and gives the word's last value.
macro_rules! exercise {
    ($side:expr, $key:expr, $word:ty) => {{
        let (endpoint, at, mut model) = (&$side.endpoint, $key.address() + 8, <$word>::MIN);
        for (turn, op) in (1..).zip([Swap, Add, Xor, Or, Add, And, Add].repeat(2)) {
            let operand = 0xf1e2_d3c4_b5a6_9788_u64.rotate_left(turn * 5) as $word;
            if turn % 2 == 0 {
                assert_eq!(endpoint.atomic_fetch(op, operand, at, $key).wait().unwrap(), model);
            } else {
                endpoint.atomic(op, operand, at, $key).wait().unwrap();
                $side.worker.fence().unwrap();
            }
            model = match op {
                Add => model.wrapping_add(operand),
                And => model & operand,
                Or => model | operand,
                Xor => model ^ operand,
                _ => operand,
            };
        }
        assert_eq!(endpoint.compare_swap(!model, 1, at, $key).wait().unwrap(), model);
        assert_eq!(endpoint.compare_swap(model, !model, at, $key).wait().unwrap(), model);
        assert_eq!(status(endpoint.atomic(Add, model, at + 2, $key).wait()), Status::InvalidParam);
        u64::from(!model)
    }};
}

jobs! {
    fn every_operation_changes_its_word_alone(rank, ranks = 2) on [shm, tcp] {
        let side = Side::new(rank);
        for kind in KINDS {
            let (narrow, narrow_key) = side.regions(kind, 24, Access::ReadWrite);
            let (wide, wide_key) = side.regions(kind, 24, Access::ReadWrite);
            let last = [exercise!(side, &narrow_key, u32), exercise!(side, &wide_key, u64)];
            side.meet();
            for (memory, last) in [narrow, wide].iter().zip(last) {
                assert_eq!(contents(memory), [0, last, 0].map(u64::to_le_bytes).concat());
            }
        }
    }

    fn contending_ranks_and_the_owner_draw_each_ticket_once(rank, ranks = 4, ATOMIC_MODE = "cpu") on [shm, tcp] {
        const DRAWS: u64 = 300;
        let context = rank.context();
        let worker = context.worker().unwrap();
        let endpoint = rank.endpoints(&worker).swap_remove(0);
        let gather = |bytes: &[u8]| rank.gather_while(bytes, || _ = worker.progress());
        for kind in KINDS {
            let memory = kind.region(&context, 16, Access::ReadWrite);
            let key = endpoint.unpack_key(&gather(&memory.pack_key())[0]).unwrap();
            let draw = |turn| match turn % 2 {
                0 if rank.index == 0 => {
                    memory.atomic_u64(0).unwrap().fetch_add(1, Ordering::AcqRel)
                }
                _ => endpoint.atomic_fetch(Add, 1u64, key.address(), &key).wait().unwrap(),
            };
            let mut drawn = Vec::new();
            for turn in 0..DRAWS {
                endpoint.atomic(Add, 1u32, key.address() + 8, &key).wait().unwrap();
                drawn.extend(draw(turn).to_le_bytes());
            }
            endpoint.flush().wait().unwrap();
            let all = gather(&drawn).concat();
            let mut tickets: Vec<_> =
                all.as_chunks().0.iter().map(|&t| u64::from_le_bytes(t)).collect();
            tickets.sort_unstable();
            assert!(tickets.into_iter().eq(0..4 * DRAWS));
            if rank.index == 0 {
                assert_eq!(memory.atomic_u32(8).unwrap().load(Ordering::Acquire), 4 * DRAWS as u32);
            }
        }
    }
}
