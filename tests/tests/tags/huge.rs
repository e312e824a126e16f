//! A message whose length and offsets do not fit 32 bits.

use rucx_tests::{Job, Setup};
use ucp::EXACT;

const LEN: usize = (4 << 30) + (3 << 20) + 8;

fn word(index: usize) -> [u8; 8] {
    (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes()
}

fn transfer(name: &str, setup: Setup) {
    Job::new(module_path!(), name, setup, 2).run(&[], |rank| {
        let (worker, endpoint) = rank.pair();
        let mut buffer = vec![0u8; LEN];
        if rank.index == 0 {
            buffer.as_chunks_mut().0.iter_mut().enumerate().for_each(|(i, at)| *at = word(i));
            rank.barrier();
            endpoint.send(1, &buffer).wait().unwrap();
        } else {
            rank.barrier();
            assert_eq!(worker.recv(1, EXACT, &mut buffer).wait().unwrap().len, LEN);
            let mut words = buffer.as_chunks().0.iter().enumerate();
            assert_eq!(words.position(|(index, found)| *found != word(index)), None);
        }
        endpoint.close().wait().unwrap();
    });
}

#[test]
#[ignore = "needs 9 GiB of memory"]
fn over_4_gib_arrives_on_shm() {
    transfer("over_4_gib_arrives_on_shm", Setup::shm());
}

#[test]
#[ignore = "needs 9 GiB of memory"]
fn over_4_gib_arrives_on_shm_without_cma() {
    transfer("over_4_gib_arrives_on_shm_without_cma", Setup::shm_without_cma());
}

#[test]
#[ignore = "needs 9 GiB of memory"]
fn over_4_gib_arrives_on_tcp() {
    transfer("over_4_gib_arrives_on_tcp", Setup::tcp());
}
