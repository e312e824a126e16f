//! What the property tests of several modules share.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// The same cases in every run, unless `PROPTEST_RNG_SEED` asks for others.
pub fn seeded(cases: u32) -> ProptestConfig {
    let mut config = ProptestConfig::with_cases(cases);
    config.failure_persistence = None;
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

/// Valid bytes, with a few of them changed and perhaps cut short.
pub fn damaged(valid: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![Just(0), Just(u8::MAX), any::<u8>()];
    let changes = prop::collection::vec((any::<prop::sample::Index>(), byte), 1..4);
    (valid, changes, prop::option::weighted(0.2, any::<prop::sample::Index>())).prop_map(
        |(mut bytes, changes, cut)| {
            changes.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
            bytes.truncate(cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
            bytes
        },
    )
}

pub fn address() -> impl Strategy<Value = crate::Address> {
    let ips = prop::collection::vec(any::<std::net::IpAddr>(), 0..16);
    (any::<([u64; 4], [u8; 16], u8, u16)>(), ips).prop_map(
        |((words, secret, transports, port), ips)| {
            let [id, context, host, network] = words;
            crate::Address::new(
                crate::PeerId(id).worker(),
                crate::api::Secret(secret),
                crate::api::TransportSet(transports),
                &crate::api::Place { context, host, network, port, ips, ..Default::default() },
            )
        },
    )
}
