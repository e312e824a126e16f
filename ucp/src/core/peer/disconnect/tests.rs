//! Two workers and their service threads, driven through seeded schedules. Endpoints come and go,
//! control messages and cancel requests are late, lanes and cancel requests are reset, connections
//! are made again, and one side may stall or die at any step.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;

const SCHEDULES: u32 = 10_000;
/// Far more rounds than any exchange takes to come to rest.
const ROUNDS: usize = 200;

#[derive(Clone, Copy, Debug)]
enum Step {
    Open,
    Send,
    Close,
    /// The worker handles one event, and does what is due.
    Progress,
    /// The service thread handles the newest or the oldest cancel request.
    Cancel {
        newest: bool,
        route: AnswerRoute,
    },
    /// The lane breaks. Nothing arrives until it is repaired, and then all that a side still has.
    Reset,
    Repair,
    Die,
}

/// What happens to the answer to a cancel request on its way back.
#[derive(Clone, Copy, Debug, PartialEq)]
enum AnswerRoute {
    Arrives,
    /// Its control connection is reset, so the cancel request is sent again.
    Reset,
    /// The answer arrives, and the cancel request arrives once more by another route.
    Doubled,
}

#[derive(Clone, Copy, Debug)]
enum Frame {
    Data(u32),
    ControlMessage(DisconnectMessage),
    End,
}

#[derive(Default)]
struct Side {
    pending_disconnects: PendingDisconnects,
    /// The number of this side's connection, and its state in the negotiation to end that.
    connection: Option<(usize, Disconnect)>,
    /// The connections that this side has left.
    left: usize,
    has_endpoint: bool,
    posted: u32,
    /// The sends that were reported complete.
    sent: u32,
    received: u32,
    cancel_requests: VecDeque<Serial>,
    cancel_answers: VecDeque<Serial>,
    is_dead: bool,
}

#[derive(Debug, Default)]
struct Counts {
    disconnect_canceled: u32,
    too_late: u32,
    reconnections: u32,
    resets: u32,
    deaths: u32,
}

#[derive(Default)]
struct World {
    sides: [Side; 2],
    /// For each connection so far, what is on its way to each side.
    lanes: Vec<[VecDeque<Frame>; 2]>,
    is_broken: bool,
    /// A side has died with messages that a reset had dropped.
    has_dropped: bool,
    counts: Counts,
}

impl World {
    fn write(&mut self, from: usize, frame: Frame) {
        let (number, _) = self.sides[from].connection.as_ref().unwrap();
        self.lanes[*number][1 - from].push_back(frame);
    }

    fn leave(&mut self, me: usize) {
        self.write(me, Frame::End);
        let side = &mut self.sides[me];
        let (number, disconnect) = side.connection.take().unwrap();
        disconnect.end(&side.pending_disconnects);
        side.left = number + 1;
    }

    /// Takes up the connection that the other side has made, or makes one if there is a use for it.
    fn connect(&mut self, me: usize) {
        let (side, is_peer_dead) = (&self.sides[me], self.sides[1 - me].is_dead);
        if side.connection.is_some() {
            return;
        }
        if side.left == self.lanes.len() && side.has_endpoint {
            if is_peer_dead {
                let side = &mut self.sides[me];
                (side.has_endpoint, side.posted) = (false, side.sent);
                return;
            }
            self.counts.reconnections += u32::from(!self.lanes.is_empty());
            self.lanes.push(Default::default());
        }
        let side = &mut self.sides[me];
        side.connection =
            (side.left < self.lanes.len()).then(|| (side.left, Disconnect::default()));
    }

    fn open(&mut self, me: usize) {
        self.sides[me].has_endpoint = true;
        self.connect(me);
        let Some((_, disconnect)) = &mut self.sides[me].connection else { return };
        let (keep, cancel_request) = (
            disconnect.withdraw(),
            disconnect.needs_connection().then(|| disconnect.cancel_request()),
        );
        if let Some(control) = keep {
            self.write(me, Frame::ControlMessage(control));
        }
        self.sides[1 - me].cancel_requests.extend(cancel_request.flatten());
    }

    fn send_what_may_go(&mut self, me: usize) {
        while let Side { connection: Some((_, disconnect)), sent, posted, .. } = &mut self.sides[me]
            && sent < posted
            && !disconnect.holds_sends()
        {
            let frame = Frame::Data(std::mem::replace(sent, *sent + 1));
            self.write(me, frame);
        }
    }

    fn progress(&mut self, me: usize) {
        self.connect(me);
        let is_peer_dead = self.sides[1 - me].is_dead;
        let side = &mut self.sides[me];
        let Some((number, disconnect)) = &mut side.connection else { return };
        if let Some(serial) = side.cancel_answers.pop_front() {
            disconnect.disconnect_canceled(serial);
        }
        match self.lanes[*number][me].pop_front_if(|_| !self.is_broken) {
            Some(Frame::Data(count)) => {
                assert_eq!(count, side.received, "a message was lost or repeated");
                side.received += 1;
            }
            Some(Frame::ControlMessage(control)) => {
                match disconnect.handle(control, !side.has_endpoint, &side.pending_disconnects) {
                    Reaction::Send(control) => self.write(me, Frame::ControlMessage(control)),
                    Reaction::Disconnect => self.leave(me),
                    Reaction::Nothing => {}
                }
            }
            Some(Frame::End) => {
                assert!(disconnect.holds_sends() || is_peer_dead, "a live peer was taken for dead");
                self.leave(me);
            }
            None => {}
        }
        self.send_what_may_go(me);
        if let Side {
            connection: Some((_, disconnect)),
            has_endpoint: false,
            pending_disconnects,
            ..
        } = &mut self.sides[me]
            && disconnect.is_due()
            && let Some(control) = disconnect.propose(pending_disconnects)
        {
            self.write(me, Frame::ControlMessage(control));
        }
    }

    fn cancel(&mut self, me: usize, newest: bool, route: AnswerRoute) {
        let side = &mut self.sides[me];
        let next =
            if newest { side.cancel_requests.pop_back() } else { side.cancel_requests.pop_front() };
        let Some(serial) = next else { return };
        side.cancel_requests.extend((route != AnswerRoute::Arrives).then_some(serial));
        if !side.pending_disconnects.withdraw_proposal(serial) {
            self.counts.too_late += 1;
        } else if route != AnswerRoute::Reset {
            self.counts.disconnect_canceled += 1;
            self.sides[1 - me].cancel_answers.push_back(serial);
        }
    }

    /// A side that has died or left the connection repeats nothing, and the other finds it ended.
    fn repair(&mut self) {
        if !std::mem::take(&mut self.is_broken) {
            return;
        }
        for (from, side) in self.sides.iter().enumerate() {
            let ended = if side.is_dead { self.lanes.len() } else { side.left };
            for lanes in &mut self.lanes[..ended] {
                let dropped = std::mem::replace(&mut lanes[1 - from], [Frame::End].into());
                let has_data = dropped.iter().any(|frame| matches!(frame, Frame::Data(_)));
                self.has_dropped |= side.is_dead && has_data;
            }
        }
    }

    fn take(&mut self, me: usize, step: Step) {
        let side = &mut self.sides[me];
        match step {
            _ if side.is_dead => {}
            Step::Open => self.open(me),
            Step::Send => {
                side.posted += u32::from(side.has_endpoint);
                self.send_what_may_go(me);
            }
            Step::Close if side.has_endpoint && side.sent == side.posted => {
                side.has_endpoint = false;
                if let Some((_, disconnect)) = &mut side.connection {
                    disconnect.endpoint_closed();
                }
            }
            Step::Close => {}
            Step::Progress => self.progress(me),
            Step::Cancel { newest, route } => self.cancel(me, newest, route),
            Step::Reset => {
                self.is_broken = true;
                self.counts.resets += u32::from(side.connection.is_some());
            }
            Step::Repair => self.repair(),
            Step::Die => {
                side.is_dead = true;
                self.counts.deaths += 1;
                self.lanes.iter_mut().for_each(|lanes| lanes[1 - me].push_back(Frame::End));
            }
        }
    }

    /// Lets both service threads run, and the workers that take these steps.
    fn run(&mut self, workers: &[usize], steps: &[Step]) {
        for _ in 0..ROUNDS {
            (0..2).for_each(|me| {
                self.take(me, Step::Cancel { newest: false, route: AnswerRoute::Arrives })
            });
            workers.iter().for_each(|&me| steps.iter().for_each(|&step| self.take(me, step)));
        }
    }

    /// Wherever the schedule has left the two, one sends while the other stalls. Then both wind up.
    fn conclude(&mut self, sender: usize) {
        self.repair();
        [Step::Open, Step::Send].into_iter().for_each(|step| self.take(sender, step));
        self.run(&[sender], &[Step::Progress]);
        let side = &self.sides[sender];
        assert!(side.is_dead || side.sent == side.posted, "a send waits for the peer's progress");
        self.run(&[0, 1], &[Step::Progress, Step::Close]);
        for (me, side) in self.sides.iter().enumerate().filter(|(_, side)| !side.is_dead) {
            let has_all = side.received == self.sides[1 - me].sent;
            assert!(has_all || self.has_dropped, "a completed send did not arrive");
            assert!(side.connection.is_none() && !side.has_endpoint, "the connection is left");
            assert!(lock(&side.pending_disconnects.0).open.is_empty());
        }
    }
}

fn step() -> impl Strategy<Value = Step> {
    let route =
        prop::sample::select(&[AnswerRoute::Arrives, AnswerRoute::Reset, AnswerRoute::Doubled][..]);
    prop_oneof![
        30 => Just(Step::Open),
        20 => Just(Step::Send),
        60 => Just(Step::Close),
        140 => Just(Step::Progress),
        20 => (any::<bool>(), route).prop_map(|(newest, route)| Step::Cancel { newest, route }),
        4 => Just(Step::Reset),
        30 => Just(Step::Repair),
        1 => Just(Step::Die),
    ]
}

#[test]
fn no_schedule_loses_a_message_strands_a_send_or_leaves_a_connection() {
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(1), None);
    let config = Config { cases: SCHEDULES, rng_seed, failure_persistence, ..Config::default() };
    let schedules = (prop::collection::vec((0..2usize, step()), 0..140), 0..2usize);
    let counts = std::cell::RefCell::new(Counts::default());
    let outcome = TestRunner::new(config).run(&schedules, |(steps, sender)| {
        let mut world = World { counts: counts.take(), ..World::default() };
        steps.into_iter().for_each(|(me, step)| world.take(me, step));
        world.conclude(sender);
        counts.replace(world.counts);
        Ok(())
    });
    outcome.unwrap();
    let counts @ Counts { disconnect_canceled, too_late, reconnections, resets, deaths } =
        counts.take();
    let all = [disconnect_canceled, too_late, reconnections, resets, deaths];
    assert!(all.iter().all(|&n| n > 500), "{counts:?}");
}
