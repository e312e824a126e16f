//! A peer that does not keep to the protocol loses its connection, and harms nothing else.

mod floods;
mod lies;

use std::sync::Arc;

use rucx_tests::{Rank, expect, pattern, until};
use ucp::Worker;
use uct::{Connection, Endpoint, Flow, Handler, Pace, Payload, PeerId, Token};

/// The ids of the protocol's messages, and one that is none.
const TAG: u8 = 0;
const AM: u8 = 1;
const STREAM: u8 = 2;
const PUT: u8 = 3;
const START: u8 = 4;
const MORE: u8 = 5;
const DATA: u8 = 6;
const NOTE: u8 = 7;
const NONSENSE: u8 = 8;

/// The flags of an envelope's first word.
const HAS_OPTION: u64 = 1 << 8;
const IS_RENDEZVOUS: u64 = 1 << 9;

/// The codes of some notes.
const SEND: u8 = 1;
const GET: u8 = 13;
const ATOMIC: u8 = 14;
const FLUSH: u8 = 15;
const EXPEL: u8 = 18;

/// Grants enough credit for the victim's sends to get out.
struct Generous;

impl uct::HandshakeHooks for Generous {
    fn grant(&self) -> u64 {
        1 << 20
    }

    fn revoke(&self, _: u64) {}
}

#[derive(Default)]
struct Ear {
    connection: Option<Connection>,
    has_ended: bool,
    /// It was told why its connection ends.
    is_expelled: bool,
    /// The names of the victim's requests.
    names: Vec<u64>,
}

impl Handler for Ear {
    fn connected(&mut self, connection: Connection) -> Token {
        self.connection = Some(connection);
        0
    }

    fn message(&mut self, _: Token, kind: u8, mut payload: Payload<'_>) -> Flow {
        let words = [(); 4].map(|()| payload.take_word().unwrap_or(0));
        match (kind, words[0] as u8) {
            (START, _) => self.names.push(words[3]),
            (NOTE, SEND) => self.names.push(words[2]),
            (NOTE, GET | ATOMIC | FLUSH) => self.names.push(words[1]),
            (NOTE, EXPEL) => self.is_expelled = true,
            _ => {}
        }
        Flow::Continue
    }

    fn disconnected(&mut self, _: PeerId, _: ucs::Result<()>) {
        self.has_ended = true;
    }
}

/// A worker of the transport layer, which sends whatever it is told to.
struct Liar {
    worker: uct::Worker,
    ear: Ear,
    /// The victim's endpoint to it.
    endpoint: ucp::Endpoint,
}

impl Liar {
    fn new(context: &uct::Context, victim: &Worker) -> Self {
        let mut options = uct::WorkerOptions::default();
        options.hooks = Some(Arc::new(Generous));
        let (mut worker, mut ear) = (context.worker(options).unwrap(), Ear::default());
        let endpoint = victim.endpoint(&worker.address().unwrap()).unwrap();
        endpoint.describe().unwrap();
        until(victim, || worker.progress(&mut ear) == 0 && ear.connection.is_some());
        Self { worker, ear, endpoint }
    }

    fn listen(&mut self) {
        self.worker.progress(&mut self.ear);
    }

    /// Returns whether the lane has taken the message.
    fn say(&mut self, kind: u8, words: &[u64], rest: &[u8]) -> bool {
        let mut lanes = self.ear.connection.as_mut().unwrap().lanes.iter_mut();
        let lane = lanes.find(|lane| lane.capabilities().carries_messages()).unwrap();
        let pack = |slot: &mut uct::Slot<'_>| {
            words.iter().for_each(|&word| slot.push_word(word));
            slot.push(rest);
        };
        lane.send(kind, size_of_val(words) + rest.len(), Pace::Burst, pack).is_ok()
    }

    /// Waits for the victim to end the connection, and gives the error that it has reported.
    fn verdict(&mut self) -> ucp::Error {
        until(&self.endpoint.worker().clone(), || {
            self.listen();
            self.ear.has_ended && self.endpoint.status().is_err()
        });
        let error = self.endpoint.status().unwrap_err();
        assert!(error.to_string().contains(&self.worker.id().to_string()), "{error}");
        error
    }
}

fn assert_still_works(rank: &Rank, worker: &Worker) {
    let good = rank.endpoints(worker).remove(0);
    until(worker, || good.try_send(1, &pattern(1, 1000)).is_ok());
    expect(worker, 1, 1000);
}
