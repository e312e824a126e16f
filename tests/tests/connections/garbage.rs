//! A peer that does not keep to the protocol loses its connection, and harms nothing else.

use rucx_tests::{Random, expect, jobs, pattern, until};
use ucp::{ANY, Status};
use uct::{Connection, Endpoint, Flow, Handler, Pace, Payload, PeerId, Token};

/// One more than the ids of the protocol's messages.
const KINDS: usize = 8;

#[derive(Default)]
struct Deaf {
    connection: Option<Connection>,
    has_ended: bool,
}

impl Handler for Deaf {
    fn connected(&mut self, connection: Connection) -> Token {
        self.connection = Some(connection);
        0
    }

    fn message(&mut self, _: Token, _: u8, _: Payload<'_>) -> Flow {
        Flow::Continue
    }

    fn disconnected(&mut self, _: PeerId, _: ucs::Result<()>) {
        self.has_ended = true;
    }
}

/// Grants enough credit for the worker's sends to get out.
struct Generous;

impl uct::Greeter for Generous {
    fn grant(&self) -> u64 {
        1 << 20
    }

    fn revoke(&self, _: u64) {}
}

/// Mostly words that pass the first checks: codes, flags, the names of requests, and extreme lengths.
fn garbage(random: &mut Random) -> (u8, Vec<u8>) {
    let kind = [4, 7, 7, random.below(KINDS)][random.below(4)];
    let code = random.below(if kind == 4 { 4 } else { 17 }) as u64;
    let first = code | (random.below(4) as u64) << 8;
    let mut words = vec![first];
    for _ in 0..[random.below(7), 6, 6][random.below(3)] {
        let (small, name) = (random.below(64) as u64, 1 << 32 | random.below(5) as u64);
        let choices =
            [0, small, small, name, name, 1 << 20, u64::MAX >> 1, u64::MAX, random.word()];
        words.push(choices[random.below(choices.len())]);
    }
    (kind as u8, words.iter().flat_map(|word| word.to_le_bytes()).collect())
}

jobs! {
    fn garbage_ends_the_connection_and_completes_its_requests(rank, ranks = 1) on [shm, tcp] {
        let worker = rank.context().worker().unwrap();
        let context = uct::Context::new(rank.config.as_ref()).unwrap();
        let mut options = uct::WorkerOptions::default();
        options.greeter = Some(std::sync::Arc::new(Generous));
        for seed in 0..300 {
            let (mut bad, mut deaf) = (context.worker(options.clone()).unwrap(), Deaf::default());
            let endpoint = worker.endpoint(&bad.address().unwrap()).unwrap();
            let sends = [8, 1 << 20].map(|len| endpoint.send_sync(1, vec![0; len]).start());
            let receives = [8, 1 << 20].map(|len| worker.recv(0, ANY, vec![0; len]).start());
            let mut random = Random(seed);
            let mut messages: Vec<_> = (0..12).map(|_| garbage(&mut random)).collect();
            messages.insert(0, (KINDS as u8, Vec::new()));
            until(&worker, || {
                bad.progress(&mut deaf);
                if let (Some(connection), Some((kind, bytes)), false) =
                    (&mut deaf.connection, messages.last(), deaf.has_ended)
                {
                    let mut lanes = connection.lanes.iter_mut();
                    let lane = lanes.find(|lane| lane.capabilities().carries_messages()).unwrap();
                    if lane.send(*kind, bytes.len(), Pace::Now, |slot| slot.push(bytes)).is_ok() {
                        messages.pop();
                    }
                }
                endpoint.status().is_err()
            });
            let error = endpoint.status().unwrap_err();
            assert_eq!(error.status(), Status::IoError, "seed {seed}: {error}");
            receives.iter().for_each(|receive| receive.cancel());
            assert!(sends.iter().all(|send| send.is_complete()), "seed {seed}");
            assert!(receives.iter().all(|receive| receive.is_complete()), "seed {seed}");
            while worker.take_message(0, ANY).is_some() {}
        }
        let good = rank.endpoints(&worker).remove(0);
        until(&worker, || good.try_send(1, &pattern(1, 1000)).is_ok());
        expect(&worker, 1, 1000);
    }
}
