//! A UCT worker with a silence limit outlasts an outage that is longer than its keepalive time.

use std::time::{Duration, Instant};

use rucx_tests::Rank;
use ucs::config::Config;
use ucs::{Error, Status};
use uct::{Address, Connection, Endpoint, Flow, Handler, Pace, Payload, PeerId, Token};

use crate::steps::SECOND;
use crate::world::sh;

const LONG: Option<Duration> = Some(Duration::from_secs(600));
const MESSAGES: u64 = 100;

#[derive(Default)]
struct Events {
    connections: Vec<Connection>,
    received: u64,
    silences: Vec<Error>,
    endings: Vec<ucs::Result<()>>,
}

impl Handler for Events {
    fn connected(&mut self, connection: Connection) -> Token {
        self.connections.push(connection);
        0
    }

    fn message(&mut self, _: Token, _: u8, mut payload: Payload<'_>) -> Flow {
        assert_eq!(payload.take_word(), Some(self.received));
        self.received += 1;
        Flow::Continue
    }

    fn silent(&mut self, _: PeerId, why: Error) {
        self.silences.push(why);
    }

    fn disconnected(&mut self, _: PeerId, why: ucs::Result<()>) {
        self.endings.push(why);
    }
}

struct Node<'a> {
    rank: &'a Rank,
    worker: uct::Worker,
    peer: Address,
    events: Events,
    sent: u64,
}

impl<'a> Node<'a> {
    fn new(rank: &'a Rank, silence_limit: Option<Duration>) -> Self {
        let mut config = Config::defaults(uct::SETTINGS);
        for (name, value) in [("TLS", "tcp"), ("KEEPALIVE_INTERVAL", "2s"), ("TCP_SYN_CNT", "1")] {
            config.set(name, value).unwrap();
        }
        let mut options = uct::WorkerOptions::default();
        options.silence_limit = silence_limit;
        let mut worker = uct::Context::new(&config).unwrap().worker(options).unwrap();
        let peer = rank.gather(worker.address().unwrap().as_bytes()).swap_remove(1 - rank.index);
        let peer = Address::from_bytes(&peer).unwrap();
        Self { rank, worker, peer, events: Events::default(), sent: 0 }
    }

    fn connected(rank: &'a Rank, silence_limit: Option<Duration>) -> Self {
        let mut node = Self::new(rank, silence_limit);
        node.worker.connect(&node.peer).unwrap();
        node.until(|events| !events.connections.is_empty());
        node
    }

    #[track_caller]
    fn until(&mut self, done: impl Fn(&Events) -> bool) {
        let start = Instant::now();
        while !done(&self.events) {
            assert!(start.elapsed() < 40 * SECOND, "ended: {:?}", self.events.endings);
            if self.worker.progress(&mut self.events) == 0 {
                std::thread::sleep(SECOND / 1000);
            }
        }
    }

    fn idle_for(&mut self, time: Duration) {
        let start = Instant::now();
        self.until(|_| start.elapsed() > time);
    }

    fn send(&mut self) {
        for _ in 0..MESSAGES {
            let lane = &mut self.events.connections[0].lanes[0];
            _ = lane.send_short(1, self.sent, &[0; 500], Pace::Now).unwrap();
            self.sent += 1;
        }
    }

    /// Has rank 0 change the network, while the other waits.
    fn change(&self, script: &str) {
        self.rank.barrier();
        if self.rank.index == 0 {
            sh(script);
        }
        self.rank.barrier();
    }
}

const DROP: [&str; 2] = ["filter router forward drop", "unfilter router"];
/// The first makes a dial fail at once, and on the far side with the router's report.
const UNPLUG: [&str; 2] = [
    "ip -n a link set eth0 down",
    "ip -n a link set eth0 up; ip -n a route add default via 192.0.2.1",
];

scenes! {
    fn each_outage_is_reported_once_and_loses_nothing(rank) in "routed", ["machine a", "machine b"] => {
        let mut node = Node::connected(rank, LONG);
        for (count, [cut, mend]) in (1..).zip([DROP, UNPLUG]) {
            node.send();
            node.change(cut);
            node.send();
            node.until(|events| events.silences.len() == count);
            assert_eq!(node.events.silences[count - 1].status(), Status::EndpointTimeout);
            node.send();
            node.idle_for(3 * SECOND);
            node.change(mend);
            let sent = node.sent;
            node.until(|events| events.received >= sent);
            assert_eq!((node.events.silences.len(), node.events.endings.len()), (count, 0));
        }
        rank.barrier();
    }

    fn a_connect_has_it_reported_again_and_the_limit_ends_it(rank) in "routed", ["machine a", "machine b"] => {
        let mut node = Node::connected(rank, Some(12 * SECOND));
        node.change(DROP[0]);
        node.until(|events| events.silences.len() == 1);
        node.worker.connect(&node.peer).unwrap();
        node.until(|events| !events.endings.is_empty());
        assert_eq!(node.events.silences.len(), 2);
        assert_eq!(node.events.endings.remove(0).unwrap_err().status(), Status::EndpointTimeout);
    }

    fn a_peer_without_the_limit_gives_up_and_says_so_afterwards(rank) in "routed", ["machine a", "machine b"] => {
        let mut node = Node::connected(rank, LONG.filter(|_| rank.index == 0));
        node.change(DROP[0]);
        node.until(|events| events.silences.len() + events.endings.len() > 0);
        assert_eq!(node.events.endings.len(), rank.index);
        node.change(DROP[1]);
        node.until(|events| !events.endings.is_empty());
        assert!(node.events.endings[0].is_err());
        rank.barrier();
    }

    fn a_first_connection_waits_for_the_end_of_an_outage(rank) in "routed", ["machine a", "machine b"] => {
        for [cut, mend] in [DROP, UNPLUG] {
            let mut node = Node::new(rank, LONG);
            node.change(cut);
            if rank.index == 0 {
                node.worker.connect(&node.peer).unwrap();
                node.until(|events| !events.silences.is_empty());
                node.idle_for(SECOND);
            }
            node.change(mend);
            node.until(|events| !events.connections.is_empty());
            node.send();
            node.until(|events| events.received == MESSAGES);
            assert_eq!(node.events.silences.len(), 1 - rank.index);
            rank.barrier();
        }
    }

    fn a_peer_that_is_gone_is_not_waited_for(rank) in "routed", ["machine a", "machine b"] => {
        let (mut connected, mut unconnected) = (Node::connected(rank, LONG), Node::new(rank, LONG));
        connected.change(DROP[0]);
        connected.until(|events| !events.silences.is_empty());
        if rank.index == 1 {
            rank.die();
        }
        sh("while [[ $(on b ss -Hltn) ]]; do sleep 0.01; done; unfilter router");
        unconnected.worker.connect(&unconnected.peer).unwrap();
        for node in [&mut connected, &mut unconnected] {
            node.until(|events| !events.endings.is_empty());
            assert!(node.events.endings[0].is_err());
        }
    }
}
