//! Setting a rank up for the mix: its worker, its regions, and a player for each thread.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use rucx_tests::Rank;
use ucp::{
    Access, ActiveMessage, Endpoint, Fits, Memory, Mode, Multi, RemoteKey, Single, Worker,
    WorkerOptions,
};

use crate::buffer::Buffer;
use crate::plan::{PLOT, RANKS, REGIONS};
use crate::player::Player;

const THREADS: usize = 3;

#[derive(Clone, Copy)]
pub enum Wiring {
    Addresses,
    Listeners,
}

/// The active messages from one player, which their handler keeps.
pub struct Inbox<M: Mode>(Mutex<(VecDeque<ActiveMessage<M>>, Option<Waker>)>);

impl<M: Mode> Inbox<M> {
    fn push(&self, message: ActiveMessage<M>) {
        let mut inbox = self.0.lock().unwrap();
        inbox.0.push_back(message);
        inbox.1.take().into_iter().for_each(Waker::wake);
    }

    pub async fn next(&self) -> ActiveMessage<M> {
        std::future::poll_fn(|context| {
            let mut inbox = self.0.lock().unwrap();
            inbox.1 = Some(context.waker().clone());
            inbox.0.pop_front().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// What the players of a rank share. Those with the same number, a *team*, play with each other.
pub struct World<M: Mode> {
    pub rank: usize,
    pub worker: Worker<M>,
    /// Each has a plot for each player, and then the word that all of them count in.
    pub regions: [Memory; REGIONS],
    pub counter: usize,
    /// By team and rank.
    pub sending: Vec<Vec<Endpoint<M>>>,
    /// The same, apart from a rank's connection to its own listener, which has two ends.
    pub receiving: Vec<Vec<Endpoint<M>>>,
    /// By rank and region.
    pub keys: Vec<Vec<RemoteKey>>,
    /// By the id of their handler.
    pub inboxes: Vec<Arc<Inbox<M>>>,
    pub switches: Vec<usize>,
    pub seed: u64,
    pub rounds: u64,
}

/// Each rank calls itself and those below it. Returns the endpoints for sending and for receiving.
fn through_listeners<M: Mode>(rank: &Rank, worker: &Worker<M>) -> [Vec<Endpoint<M>>; 2] {
    let mut listener = worker.listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let servers = rank.gather(listener.local_addr().to_string().as_bytes());
    let call = |server: &Vec<u8>| {
        let server = std::str::from_utf8(server).unwrap().parse().unwrap();
        worker.connect_as(server, rank.index as u64).unwrap()
    };
    let called: Vec<_> = servers[..=rank.index].iter().map(call).collect();
    let mut requests: Vec<_> =
        (rank.index..RANKS).map(|_| worker.block_on(listener.next())).collect();
    requests.sort_by_key(|request| request.client_id());
    let accepted: Vec<_> = requests.into_iter().map(|request| request.accept().unwrap()).collect();
    [[&called, &accepted[1..]].concat(), [&called[..rank.index], &accepted].concat()]
}

fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

impl<M: Mode> World<M>
where
    Buffer: Fits<M>,
    (): Fits<M>,
{
    fn new(rank: &Rank, name: &str, sleeps: bool, wiring: Wiring, teams: usize) -> Self {
        let (context, counter) = (rank.context(), teams * RANKS * PLOT);
        let worker = Worker::new(&context, WorkerOptions::default().wakeup(sleeps)).unwrap();
        let connect = |_| match wiring {
            Wiring::Addresses => {
                let endpoints = rank.endpoints(&worker);
                (endpoints.clone(), endpoints)
            }
            Wiring::Listeners => through_listeners(rank, &worker).into(),
        };
        let (sending, receiving): (Vec<Vec<_>>, _) = (0..teams).map(connect).unzip();
        let description = sending[0][(rank.index + 1) % RANKS].describe().unwrap();
        assert_eq!(description.transports[0], rank.setup.transport);
        let rows = description.contiguous.iter().chain(&description.noncontiguous);
        let switches = rows.map(|row| *row.sizes.start()).filter(|&size| size < 4 << 20).collect();
        let regions = [
            context.allocate(counter + 8, Access::ReadWrite).unwrap(),
            context.register(vec![0; counter + 8], Access::ReadWrite).unwrap(),
        ];
        let packed = regions.each_ref().map(Memory::pack_key).concat();
        let packed = rank.gather_while(&packed, || _ = worker.progress());
        let unpack = |(endpoint, keys): (&Endpoint<M>, &Vec<u8>)| {
            keys.chunks(RemoteKey::PACKED_LEN)
                .map(|key| endpoint.unpack_key(key).unwrap())
                .collect()
        };
        let keys = sending[0].iter().zip(&packed).map(unpack).collect();
        let inboxes = (0..teams * RANKS).map(|_| Arc::new(Inbox(Mutex::default()))).collect();
        let mix = |seed: u64, byte| seed.wrapping_mul(31).wrapping_add(u64::from(byte));
        let seed = name.bytes().fold(variable("RUCX_MIX_SEED", 1), mix);
        let (rank, rounds) = (rank.index, variable("RUCX_MIX_ROUNDS", (6 / teams) as u64));
        Self {
            rank,
            worker,
            regions,
            counter,
            sending,
            receiving,
            keys,
            inboxes,
            switches,
            seed,
            rounds,
        }
    }

    /// `counts` are what each team has added to this rank's counters.
    fn finish(self, rank: &Rank, counts: &[[u64; REGIONS]]) {
        rank.progress_barrier(&self.worker);
        for (index, region) in self.regions.iter().enumerate() {
            let counted = region.atomic_u64(self.counter).unwrap().load(Ordering::Relaxed);
            assert_eq!(counted, counts.iter().map(|counts| counts[index]).sum());
        }
        assert_eq!(self.worker.probe(0, ucp::ANY), None);
        assert!(self.inboxes.iter().all(|inbox| inbox.0.lock().unwrap().0.is_empty()));
        self.sending.iter().flatten().for_each(|endpoint| endpoint.close().wait().unwrap());
        rank.progress_barrier(&self.worker);
    }
}

pub fn on_one_thread(rank: &Rank, name: &str, sleeps: bool, wiring: Wiring) {
    let world = World::<Single>::new(rank, name, sleeps, wiring, 1);
    for (id, inbox) in (0..).zip(world.inboxes.clone()) {
        world.worker.set_am_handler(id, move |message| inbox.push(message));
    }
    rank.progress_barrier(&world.worker);
    let counts = Player::new(&world, 0).play();
    world.finish(rank, &[counts]);
}

pub fn in_threads(rank: &Rank, name: &str, sleeps: bool, wiring: Wiring) {
    let world = World::<Multi>::new(rank, name, sleeps, wiring, THREADS);
    for (id, inbox) in (0..).zip(world.inboxes.clone()) {
        world.worker.set_am_handler(id, move |message| inbox.push(message));
    }
    rank.progress_barrier(&world.worker);
    // The other threads would wait for one that has failed.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(1);
    }));
    let counts = std::thread::scope(|scope| {
        let start = |team| {
            let world = &world;
            scope.spawn(move || Player::new(world, team).play())
        };
        std::array::from_fn::<_, THREADS, _>(start).map(|thread| thread.join().unwrap())
    });
    world.finish(rank, &counts);
}
