//! Two pairs in a simulated network that delays messages and breaks links, while their workers
//! connect and release at random. Once it has come to rest, the two must agree.

use std::collections::VecDeque;

use proptest::prelude::*;
use ucs::Result;

use super::*;
use crate::Address;
use crate::address::Secret;
use crate::link::Place;
use crate::link::message::Terms;
use crate::testing::seeded;
use crate::transports::TransportSet;

const NAMES: [PeerId; 2] = [PeerId(2), PeerId(4)];
const SECRET: Secret = Secret { dialer: 5, acceptor: 6 };

/// One side's end of a link.
#[derive(Debug, Default)]
struct End {
    arriving: VecDeque<Message>,
    /// Its pair has heard of it.
    known: bool,
    closed: bool,
}

#[derive(Debug, Default)]
struct Link {
    ends: [End; 2],
    broken: bool,
}

/// What a worker was told.
#[derive(Debug, Default)]
struct Worker {
    session: Option<SessionId>,
    /// It has asked for a connection, and has heard nothing since.
    waiting: bool,
    widen_is_due: bool,
    losses: usize,
}

#[derive(Debug, Default)]
struct World {
    links: Vec<Link>,
    workers: [Worker; 2],
    /// The side whose pair is being driven.
    side: usize,
    repairable: bool,
    last_session: SessionId,
}

fn target() -> Target {
    let route = |port| Route::Tcp(([127, 0, 0, 1], port).into());
    Target { secret: SECRET, routes: [1, 2].map(route).into() }
}

fn terms() -> Terms {
    let address = Address::new(NAMES[0], SECRET, TransportSet(0), &Place::default());
    Terms { address, grant: 0, lanes: Vec::new() }
}

impl Environment for World {
    fn dial(&mut self, _: Route) -> Result<LinkId> {
        let mut link = Link::default();
        link.ends[self.side].known = true;
        self.links.push(link);
        Ok(self.links.len() as LinkId - 1)
    }

    fn send(&mut self, link: LinkId, message: Message) {
        let link = &mut self.links[link as usize];
        if !link.broken && !link.ends[self.side].closed {
            link.ends[1 - self.side].arriving.push_back(message);
        }
    }

    fn close(&mut self, link: LinkId) {
        self.links[link as usize].ends[self.side].closed = true;
    }

    fn widen_soon(&mut self) {
        self.workers[self.side].widen_is_due = true;
    }

    fn propose(&mut self, _: LinkId) -> Result<(SessionId, Terms)> {
        self.last_session += 1;
        Ok((self.last_session, terms()))
    }

    fn answer(&mut self, _: LinkId, _: Terms) -> Result<Terms> {
        Ok(terms())
    }

    fn conclude(&mut self, _: LinkId, _: Terms) -> Result<Option<TransportSet>> {
        Ok(Some(TransportSet(1)))
    }

    fn establish(&mut self, _: LinkId, id: SessionId, _: TransportSet) -> Result<Option<Target>> {
        let worker = &mut self.workers[self.side];
        assert_eq!(worker.session.replace(id), None, "a worker has two sessions");
        worker.waiting = false;
        Ok(self.repairable.then(target))
    }

    fn resume(&mut self, _: LinkId, session: SessionId) -> Result<()> {
        assert_eq!(self.workers[self.side].session, Some(session));
        Ok(())
    }

    fn lose(&mut self, session: Option<SessionId>, _: Error) {
        let worker = &mut self.workers[self.side];
        assert_eq!(worker.session.take(), session);
        (worker.waiting, worker.losses) = (false, worker.losses + 1);
    }
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Connect,
    Release,
    Widen,
    /// Each picks among the links that it applies to.
    Deliver(usize),
    Break(usize),
}

struct Simulation {
    pairs: [Pair; 2],
    world: World,
}

impl Simulation {
    fn new(repairable: bool) -> Self {
        let pairs = [0, 1].map(|side| Pair::new(NAMES[side], NAMES[1 - side]));
        Self { pairs, world: World { repairable, ..World::default() } }
    }

    /// Returns whether the step applied.
    fn step(&mut self, side: usize, step: Step) -> bool {
        let (pair, world) = (&mut self.pairs[side], &mut self.world);
        world.side = side;
        let pick = |choice: usize, applies: &dyn Fn(&Link) -> bool| {
            let is_open = |id: &usize| !world.links[*id].ends[side].closed;
            let ids = (0..world.links.len()).filter(is_open);
            let ids: Vec<_> = ids.filter(|&id| applies(&world.links[id])).collect();
            ids.get(choice % ids.len().max(1)).copied()
        };
        match step {
            Step::Connect if world.workers[side].session.is_none() => {
                world.workers[side].waiting = true;
                pair.connect(target(), world);
            }
            Step::Release => {
                let Some(session) = world.workers[side].session.take() else { return false };
                pair.release(session, world);
            }
            Step::Widen if world.workers[side].widen_is_due => {
                world.workers[side].widen_is_due = false;
                pair.widen(world);
            }
            Step::Deliver(choice) => {
                let has_news = |link: &Link| {
                    !link.ends[side].arriving.is_empty()
                        || link.broken
                        || link.ends[1 - side].closed
                };
                let Some(id) = pick(choice, &has_news) else { return false };
                let (end, link) = (&mut world.links[id].ends[side], id as LinkId);
                match (end.arriving.pop_front(), std::mem::replace(&mut end.known, true)) {
                    (Some(Message::Hello(hello)), false) => {
                        pair.hello(link, hello, SECRET.acceptor, world);
                    }
                    (Some(message), _) => {
                        assert_ne!(pair.link(), Some(link), "{message:?} is among a lane's bytes");
                        pair.message(link, message, world);
                    }
                    (None, true) => pair.lost(link, Status::ConnectionReset.into(), world),
                    (None, false) => world.close(link),
                }
            }
            Step::Break(choice) => {
                let Some(id) = pick(choice, &|_| true) else { return false };
                world.links[id].broken = true;
                world.links[id].ends[side].arriving.clear();
            }
            Step::Connect | Step::Widen => return false,
        }
        true
    }

    fn run(&mut self, steps: &[(usize, Step)]) {
        steps.iter().for_each(|&(side, step)| _ = self.step(side, step));
        let moves = [0, 1].map(|side| [(side, Step::Deliver(0)), (side, Step::Widen)]);
        let rests = |_| !moves.as_flattened().iter().any(|&(side, step)| self.step(side, step));
        assert!((0..1000).any(rests), "the two never come to rest");
        self.check();
    }

    fn check(&self) {
        let ([first, second], link) = (&self.world.workers, self.pairs[0].link());
        assert_eq!((first.session, link), (second.session, self.pairs[1].link()));
        assert_eq!(first.session.is_some(), link.is_some());
        assert!(!first.waiting && !second.waiting, "a worker was never answered");
        for (id, Link { ends, .. }) in (0..).zip(&self.world.links) {
            assert!(ends.iter().all(|end| end.closed != (link == Some(id))), "link {id} leaks");
        }
        assert!(link.is_some() || self.pairs.iter().all(Pair::is_idle));
    }

    fn losses(&self) -> usize {
        self.world.workers.iter().map(|worker| worker.losses).sum()
    }
}

fn steps(faults: u32) -> impl Strategy<Value = Vec<(usize, Step)>> {
    let step = prop_oneof![
        3 => Just(Step::Connect),
        3 => Just(Step::Widen),
        20 => (0..8usize).prop_map(Step::Deliver),
        faults => Just(Step::Release),
        faults => (0..8usize).prop_map(Step::Break),
    ];
    prop::collection::vec((0..2usize, step), 0..150)
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn whatever_happens_both_end_on_one_link_or_both_are_told(steps in steps(1), repairable: bool) {
        Simulation::new(repairable).run(&steps);
    }

    #[test]
    fn without_faults_any_order_gives_one_session(side in 0..2usize, steps in steps(0)) {
        let mut simulation = Simulation::new(true);
        simulation.step(side, Step::Connect);
        simulation.run(&steps);
        assert_eq!((simulation.world.workers[0].session, simulation.losses()), (Some(1), 0));
    }

    #[test]
    fn a_broken_link_is_replaced_in_any_order_and_no_worker_is_told(
        rounds in prop::collection::vec(steps(0), 1..3),
    ) {
        let mut simulation = Simulation::new(true);
        simulation.run(&[(0, Step::Connect)]);
        for steps in rounds {
            assert!(simulation.step(0, Step::Break(0)));
            simulation.run(&steps);
        }
        assert_eq!((simulation.world.workers[0].session, simulation.losses()), (Some(1), 0));
    }
}

#[test]
fn a_late_message_of_one_repair_does_not_undo_the_next() {
    let deliver = |moves: &[(usize, usize)]| -> Vec<_> {
        moves.iter().map(|&(side, choice)| (side, Step::Deliver(choice))).collect()
    };
    let mut simulation = Simulation::new(true);
    simulation.run(&[(0, Step::Connect)]);
    // The second break comes while the `Ready` of the first repair is on its way.
    let first = deliver(&[(1, 0), (0, 6), (0, 0), (1, 0), (1, 2), (0, 0)]);
    let second = deliver(&[(0, 0), (1, 2), (0, 0), (1, 2), (0, 0), (1, 3), (1, 2)]);
    let sever = vec![(0, Step::Break(0))];
    simulation.run(&[sever.clone(), first, sever, second].concat());
    assert_eq!((simulation.world.workers[0].session, simulation.losses()), (Some(1), 0));
}
