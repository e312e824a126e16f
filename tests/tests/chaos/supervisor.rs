//! The supervisor: it starts the members, brings faults upon them, and judges the run.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::net::UnixDatagram;
use std::process::Child;
use std::time::{Duration, Instant};

use rucx_tests::{Random, launch, signal};

use crate::conversation::KINDS;
use crate::line::{Card, Deeds, Line, Order, Report};
use crate::usage::Usage;
use crate::{Life, PATIENCE, TEST, setting};

/// The `UCX_TLS` of each place. `network` stands for that of the run.
const PLACES: [&str; 8] =
    ["host", "network", "host", "host", "posix", "network", "network", "host"];
/// The members of the first places are never killed, so whatever leaks gathers in them.
const SURVIVORS: usize = 2;
const LONGEST_BOUT: Duration = Duration::from_secs(60);

struct Member {
    life: Life,
    process: Child,
    line: Line,
    card: Option<Card>,
    heard_at: Instant,
    stopped_until: Option<Instant>,
    is_paused: bool,
    usage: Option<Usage>,
}

impl Member {
    fn start(place: usize, life: Life, network: &str) -> Self {
        let (ours, theirs) = UnixDatagram::pair().unwrap();
        let transports = match PLACES[place] {
            "host" => format!("sm,{network}"),
            "posix" => format!("posix,{network}"),
            _ => network.into(),
        };
        let mut command = launch::command(&[], TEST);
        command.env("RUCX_CHAOS_LIFE", life.to_string()).env("UCX_TLS", transports);
        let process = launch::spawn(command, theirs, None);
        let (card, stopped_until, is_paused, usage) = Default::default();
        let (line, heard_at) = (Line(ours), Instant::now());
        Self { life, process, line, card, heard_at, stopped_until, is_paused, usage }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

struct Run {
    members: Vec<Member>,
    network: String,
    random: Random,
    last_life: Life,
    deeds: Deeds,
    transports: BTreeSet<String>,
    faults: BTreeMap<&'static str, u64>,
}

impl Run {
    fn tell_all(&self, order: &Order) {
        self.members.iter().for_each(|member| member.line.say(order));
    }

    fn hear(&mut self, place: usize, report: Report) {
        self.members[place].heard_at = Instant::now();
        match report {
            Report::Born(card) => {
                let known = self.members.iter().filter_map(|member| member.card.clone());
                known.for_each(|card| self.members[place].line.say(&Order::Meet(card)));
                self.tell_all(&Order::Meet(card.clone()));
                self.members[place].card = Some(card);
            }
            Report::Alive(deeds, transports) => {
                let Deeds { steps, bytes, finished, cut_off, broken_calls, resets } = deeds;
                let all = &mut self.deeds;
                all.steps.iter_mut().zip(steps).for_each(|(all, steps)| *all += steps);
                (all.bytes, all.finished) = (all.bytes + bytes, all.finished + finished);
                (all.cut_off, all.resets) = (all.cut_off + cut_off, all.resets + resets);
                all.broken_calls += broken_calls;
                self.transports.extend(transports);
            }
            Report::Paused => self.members[place].is_paused = true,
            Report::Rested(usage) => self.members[place].usage = Some(usage),
        }
    }

    /// Looks after the members until `is_done` holds.
    fn watch(&mut self, is_done: impl Fn(&Self) -> bool) {
        while !is_done(self) {
            std::thread::sleep(Duration::from_millis(10));
            for place in 0..self.members.len() {
                while let Some(report) = self.members[place].line.hear() {
                    self.hear(place, report);
                }
                let member = &mut self.members[place];
                if member.stopped_until.take_if(|until| *until < Instant::now()).is_some() {
                    signal(member.process.id(), libc::SIGCONT);
                }
                let (life, status) = (member.life, member.process.try_wait().unwrap());
                assert_eq!(status, None, "member {life} has ended by itself");
                assert!(member.heard_at.elapsed() < 2 * PATIENCE, "member {life} hangs");
            }
        }
    }

    fn strike(&mut self) {
        let place = self.random.below(PLACES.len());
        let is_one_stopped = self.members.iter().any(|member| member.stopped_until.is_some());
        let member = &mut self.members[place];
        let fault = match self.random.below(4) {
            0 if place >= SURVIVORS => {
                let doom = Order::Doom(member.life);
                self.tell_all(&doom);
                self.last_life += 1;
                self.members[place] = Member::start(place, self.last_life, &self.network);
                "kills"
            }
            1 if !is_one_stopped => {
                // The longest outlasts the members' keepalive.
                let millis = [20, 100, 100, 300, 300, 700, 3500][self.random.below(7)];
                member.stopped_until = Some(Instant::now() + Duration::from_millis(millis));
                signal(member.process.id(), libc::SIGSTOP);
                "stops"
            }
            _ => return member.line.say(&Order::Reset),
        };
        *self.faults.entry(fault).or_default() += 1;
    }

    fn bout(&mut self, duration: Duration) {
        let end = Instant::now() + duration;
        self.tell_all(&Order::Resume);
        while Instant::now() < end {
            let next = Instant::now() + Duration::from_millis(self.random.below(400) as u64);
            self.watch(|_| Instant::now() > next);
            self.strike();
        }
    }

    /// Brings all to rest, and gives what the survivors hold then.
    fn checkpoint(&mut self) -> Vec<Usage> {
        self.tell_all(&Order::Pause);
        self.watch(|run| run.members.iter().all(|member| member.is_paused));
        self.tell_all(&Order::Rest);
        self.watch(|run| run.members.iter().all(|member| member.usage.is_some()));
        self.members.iter_mut().for_each(|member| member.is_paused = false);
        let all: Vec<_> = self.members.iter_mut().filter_map(|m| m.usage.take()).collect();
        all[..SURVIVORS].into()
    }
}

pub fn run(duration: Duration, seed: u64) {
    let network: String = setting("RUCX_CHAOS_NETWORK").unwrap();
    let members = (0..PLACES.len()).map(|place| Member::start(place, place as Life, &network));
    let (members, (deeds, transports, faults)) = (members.collect(), Default::default());
    let (random, last_life) = (Random(seed), PLACES.len() as Life - 1);
    let mut run = Run { members, network, random, last_life, deeds, transports, faults };
    let (bouts, mut first) = (duration.div_duration_f64(LONGEST_BOUT).ceil().max(2.0) as u32, None);
    for bout in 1..=bouts {
        run.bout(duration / bouts);
        let usages = run.checkpoint();
        println!("{:>5} s: {}; {}", (duration * bout / bouts).as_secs(), usages[0], usages[1]);
        for (usage, first) in usages.iter().zip(first.get_or_insert(usages.clone())) {
            assert!(usage.is_flat_since(first), "a survivor has grown from {first} to {usage}");
        }
    }
    run.tell_all(&Order::Leave);
    run.members.iter_mut().for_each(|member| assert!(member.process.wait().unwrap().success()));

    let Run { deeds, faults, transports, .. } = &run;
    let Deeds { steps, bytes, finished, cut_off, broken_calls, resets } = deeds;
    println!(
        "faults: {faults:?}, and {resets} connections reset, which broke {broken_calls} calls"
    );
    println!("sides of conversations: {finished} finished, {cut_off} cut off by a kill");
    println!("steps: {:?}", KINDS.iter().zip(steps).collect::<BTreeMap<_, _>>());
    println!("{} MiB checked, over {transports:?}", bytes >> 20);
    let counts = steps.iter().chain([finished, cut_off, resets]);
    assert!(
        faults.len() == 2 && counts.min() > Some(&0),
        "the run was too short to try everything"
    );
    let fastest = run.network.split(',').next().unwrap();
    assert!(["shm", "cma", fastest].iter().all(|&transport| transports.contains(transport)));
}
