//! The service thread's loop: it turns commands, socket events and timers into inputs of the
//! [pairs](super::pair), and carries out their effects.

mod acceptors;
mod async_workers;
mod conns;
mod departures;
mod effects;
mod pacing;
mod pair_state;
mod pairs;
mod rails;
mod service_requests;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ucs::event::{Event, Interest};
use ucs::sync::lock;
use ucs::{Error, Result, Status};

use self::acceptors::{ACCEPTS_PER_EVENT, Acceptors, is_unauthenticated};
use self::async_workers::AsyncWorkers;
use self::conns::{Conns, Owner, Timer};
use self::departures::Departures;
use self::pacing::{Pacing, WARNING_TIME};
use self::pairs::Pairs;
use self::rails::Rails;
use self::service_requests::{Request, ServiceRequests};
use super::channel::Channel;
use super::command::{Command, Inbox};
use super::message::Message;
use super::{ConnId, EventSource, Network, Registration};
use crate::api::{Address, Reach, TransportKind, warn_unused};

/// The event token of the inbox. No connection has this id.
const INBOX_TOKEN: u64 = 0;

/// The event token of the datagram ports, which also stands for them as a listener.
const DATAGRAMS_TOKEN: u64 = u64::MAX;

/// How long a handshake waits for descriptors if the network, which needs fewer, could serve
/// instead.
const FILES_TIMEOUT: Duration = Duration::from_secs(2);

/// The same limit when too many descriptors are in flight, which ends by itself once a host's ranks
/// have connected.
const USER_LIMIT_TIMEOUT: Duration = Duration::from_secs(60);

/// The workers that have registered since the service thread last looked.
pub(super) type NewWorkers = Arc<Mutex<Vec<(Arc<Registration>, Address)>>>;

pub(super) struct Reactor {
    pairs: Pairs,
    acceptors: Acceptors,
    requests: ServiceRequests,
    departures: Departures,
    pacing: Pacing,
    rails: Rails,
    async_workers: AsyncWorkers,
    new_workers: NewWorkers,
    /// An empty list, kept for its capacity.
    commands: Vec<Command>,
    has_stopped: bool,
    datagrams_due: Option<Instant>,
    event_sources: HashMap<ConnId, Arc<dyn EventSource>>,
}

impl Reactor {
    pub fn new(
        inbox: Arc<Inbox>,
        new_workers: NewWorkers,
        network: Arc<Network>,
        sources: &[Arc<dyn EventSource>],
    ) -> Result<Self> {
        let conns = Conns::new(inbox, network)?;
        conns.events.watch(&conns.inbox.signal, Interest::Read, INBOX_TOKEN)?;
        if let Some(datagrams) = &conns.network.datagrams {
            conns.events.watch(datagrams.descriptor(), Interest::Read, DATAGRAMS_TOKEN)?;
        }
        let event_sources: HashMap<_, _> =
            sources.iter().map(|source| (conns.inbox.new_id(), source.clone())).collect();
        for (&token, source) in &event_sources {
            conns.events.watch(source.descriptor(), Interest::Read, token)?;
        }
        let (pairs, (acceptors, requests, departures, pacing, rails, async_workers)) =
            (Pairs::new(conns), Default::default());
        Ok(Self {
            pairs,
            acceptors,
            requests,
            departures,
            pacing,
            rails,
            async_workers,
            new_workers,
            commands: Vec::new(),
            has_stopped: false,
            datagrams_due: Some(Instant::now()),
            event_sources,
        })
    }

    pub fn run(mut self) {
        self.serve();
        let datagrams = self.pairs.conns.network.datagrams.clone();
        drop(self);
        datagrams.inspect(|datagrams| datagrams.settle());
    }

    fn serve(&mut self) {
        while !self.has_stopped {
            let conns = &mut self.pairs.conns;
            let due = self.async_workers.run(conns).into_iter().chain(conns.next_timer());
            let due = due.chain(self.datagrams_due).min();
            let timeout = due.map(|due| due.saturating_duration_since(Instant::now()));
            let events = conns.events.wait(timeout).inspect_err(|error| {
                ucs::error!("{error}");
                std::thread::sleep(Duration::from_secs(1));
            });
            self.handle_commands();
            if self.has_stopped {
                return;
            }
            events.into_iter().flatten().for_each(|event| self.handle_event(event));
            let now = Instant::now();
            if self.datagrams_due.take_if(|due| *due <= now).is_some() {
                self.serve_datagrams();
            }
            while let Some(timer) = self.pairs.conns.take_due_timer(now) {
                self.handle_timer(timer);
            }
            self.pacing.start_connections(&mut self.pairs);
            while let Some(conn) = self.pairs.conns.failed.pop() {
                self.read(conn);
                self.pacing.start_connections(&mut self.pairs);
            }
        }
    }

    fn handle_commands(&mut self) {
        // A worker registers before it sends a command and before anyone can know its address.
        // So workers are taken after both commands and events, and handled first.
        let mut commands = std::mem::take(&mut self.commands);
        self.pairs.conns.inbox.take(&mut commands);
        let new_workers = std::mem::take(&mut *lock(&self.new_workers));
        for (worker, address) in new_workers {
            self.async_workers.add(&worker, self.pairs.conns.inbox.new_id());
            self.pairs.add_worker(worker, address);
            self.pairs.conns.pause_pings(false);
            self.pairs.conns.resume_sweep();
        }
        for command in commands.drain(..) {
            if !self.has_stopped {
                self.handle_command(command);
            }
        }
        self.commands = commands;
    }

    fn handle_command(&mut self, command: Command) {
        let Self { pairs, acceptors, requests, departures, pacing, async_workers, .. } = self;
        match command {
            Command::Deregister(worker) => {
                async_workers.remove(worker);
                requests.remove_worker(worker);
                pairs.remove_worker(worker);
            }
            Command::Connect { worker, peer } => pacing.add(worker, peer, pairs),
            Command::ServiceRequest(key, to, subject) => {
                requests.start(key, to, Request::Subject(subject), pairs)
            }
            Command::Release(key, session) => {
                requests.cancel(key, pairs);
                pacing.cancel(key);
                pairs.release(key, session);
            }
            Command::FailOver(session, lane_index, cause, should_log) => {
                pairs.fail_over(session, lane_index, cause, should_log)
            }
            Command::ProbePeer(session, silence) => pairs.probe_peer(session, silence),
            Command::CancelProbe(session) => pairs.cancel_probe(session),
            Command::AsyncProgress(worker) => async_workers.wake(worker),
            Command::WakePeer(key) => pairs.wake_peer(key),
            Command::WantRails(key, count) => self.rails.want(key, count, pairs),
            Command::Push(key) => pairs.push(key),
            Command::Unwatch(key) => pairs.unwatch_socket(key),
            Command::Watch(key) => pairs.watch_socket(key),
            Command::Listen(id, socket, worker) => acceptors.listen(pairs, id, socket, worker),
            Command::Close(id) => acceptors.stop_listening(pairs, id),
            Command::Call { worker, listener, from, call, client_id } => {
                acceptors.call(pairs, worker, (listener, from), call, client_id)
            }
            Command::Admit { conn, client, server } => acceptors.admit(pairs, conn, client, server),
            Command::Reject(conn) => {
                acceptors.refuse(pairs, conn, "the server rejected the connection")
            }
            Command::Leave(keys, waiter) => {
                if keys.is_none() {
                    // A message behind the goodbye would make the exit look like a failure.
                    *async_workers = AsyncWorkers::default();
                    pairs.conns.pause_pings(false);
                }
                departures.start(keys, waiter, pairs, requests)
            }
            Command::Stop => self.has_stopped = true,
        }
    }

    fn handle_event(&mut self, event: Event) {
        let (conn, pairs) = (event.token, &mut self.pairs);
        match pairs.conns.owner(conn) {
            None if conn == DATAGRAMS_TOKEN => self.datagrams_due = Some(Instant::now()),
            None => match self.event_sources.get(&conn) {
                Some(source) if !source.handle_events() => {
                    pairs.conns.events.forget(source.descriptor())
                }
                Some(_) => {}
                None if self.async_workers.handle_event(conn) => {}
                None => self.accept(conn),
            },
            Some(Owner::Lane(key)) if event.ended => {
                let why = pairs.conns.timeout(conn).unwrap_or_else(|| pairs.conns.why_ended(conn));
                pairs.lose(key, conn, why)
            }
            Some(Owner::Lane(key)) => pairs.push(key),
            Some(_) => self.read(conn),
        }
    }

    fn handle_timer(&mut self, timer: Timer) {
        let pairs = &mut self.pairs;
        match timer {
            Timer::Widen(key) => pairs.drive(key, |pair, effects| pair.widen(effects)),
            Timer::Rewatch(key) => pairs.push(key),
            Timer::ServiceRequest(key) => self.requests.dial(key, pairs),
            Timer::Accept(id) => self.acceptors.resume_accepting(pairs, id),
            Timer::Retry(conn) => self.retry(conn),
            Timer::Deadline(conn) => self.check_deadline(conn),
            Timer::Connected(conn) => self.check_connected(conn),
            Timer::Redial(key) => pairs.drive(key, |pair, effects| pair.redial(effects)),
            Timer::Sweep => self.sweep(),
            Timer::Departures => self.departures.check(pairs, &mut self.requests),
            Timer::Pacing => self.pacing.check(pairs),
            Timer::Rails => self.rails.check(pairs),
            Timer::CheckLanes => pairs.check_lanes(&mut self.async_workers),
        }
    }

    fn accept(&mut self, listener: ConnId) {
        for _ in 0..ACCEPTS_PER_EVENT {
            if !self.acceptors.accept(&mut self.pairs, listener) {
                return;
            }
            self.drop_excess();
        }
    }

    fn drop_excess(&mut self) {
        if let Some(oldest) = self.acceptors.take_excess() {
            // In a storm of connections, the oldest may be a real peer whose message has not been
            // read yet.
            self.read(oldest);
            if is_unauthenticated(&self.pairs.conns, oldest) {
                self.pairs.conns.close(oldest);
            }
        }
    }

    fn serve_datagrams(&mut self) {
        let network = &self.pairs.conns.network;
        let Some(datagrams) = &network.datagrams else { return };
        let served = datagrams.serve(network.keepalive_time());
        let takes_links = network.datagram_links().is_some();
        self.datagrams_due = served.due;
        // A peer may have learned the address of a worker that has only just registered.
        self.handle_commands();
        for stream in served.accepted.into_iter().filter(|_| takes_links) {
            self.acceptors.add(&mut self.pairs, DATAGRAMS_TOKEN, Channel::on_stream(stream, false));
            self.drop_excess();
        }
        served.ready.into_iter().for_each(|conn| self.read(conn));
        if served.has_kept_alive && self.async_workers.need_no_keepalive(self.pairs.worker_count())
        {
            self.pairs.conns.pause_pings(true);
        }
    }

    /// Moves a connection's handshake on as far as it can go.
    fn read(&mut self, conn: ConnId) {
        loop {
            let message = match self.pairs.conns.receive(conn) {
                Ok(Some(message)) => message,
                Ok(None) => return,
                Err(error) => {
                    let error = self.pairs.conns.timeout(conn).unwrap_or(error);
                    return self.lose(conn, error);
                }
            };
            match self.pairs.conns.owner(conn) {
                // The channel has verified the response, and the next turn of the loop sends the
                // `Hello`.
                Some(Owner::Pair(_)) if matches!(message, Message::Response(_)) => {}
                Some(Owner::Pair(key)) => {
                    self.pairs.drive(key, |pair, effects| pair.message(conn, message, effects))
                }
                Some(Owner::Resuming(key, ours)) => {
                    self.pairs.handle_resume(key, conn, ours, message)
                }
                Some(Owner::Control(peer)) => match message {
                    Message::Wake(session) => {
                        if let Some(worker) = self.pairs.worker_of(peer, session) {
                            self.async_workers.wake_for_peer(worker);
                        }
                    }
                    Message::Closed { .. } => {
                        // A `Connect` that this session has satisfied must not start another.
                        self.handle_commands();
                        self.pairs.handle_control(peer, conn, message)
                    }
                    _ => self.pairs.handle_control(peer, conn, message),
                },
                Some(Owner::Requesting(key)) => {
                    if self.requests.handle_reply(key, conn, message, &mut self.pairs) {
                        self.departures.finish(key);
                    }
                }
                Some(Owner::Rail(key)) => {
                    self.rails.handle_reply(key, conn, &message, &mut self.pairs)
                }
                Some(owner) => match (owner, message) {
                    (Owner::Challenged(worker), Message::Rail(request)) => {
                        self.rails.accept(worker, conn, request, &mut self.pairs)
                    }
                    (_, message) => {
                        self.acceptors.handle_message(&mut self.pairs, conn, owner, message)
                    }
                },
                None => return,
            }
        }
    }

    /// Handles the failure of a connection that the service thread reads.
    fn lose(&mut self, conn: ConnId, error: Error) {
        match self.pairs.conns.owner(conn) {
            Some(Owner::Pair(key) | Owner::Resuming(key, _)) => self.pairs.lose(key, conn, error),
            Some(Owner::Control(peer)) => self.pairs.lose_control(peer, conn, error),
            Some(Owner::Requesting(key)) => self.requests.lose(key, conn, &mut self.pairs),
            Some(Owner::Rail(key)) => self.rails.end_dial(key, conn, &mut self.pairs),
            Some(Owner::Lane(_)) | None => {}
            Some(_) => self.acceptors.lose(&mut self.pairs, conn, error),
        }
    }

    /// Breaks the TCP connections whose peers' hosts have stopped answering.
    fn sweep(&mut self) {
        let are_asleep = self.async_workers.are_asleep(self.pairs.worker_count());
        for (conn, error) in self.pairs.conns.sweep(are_asleep) {
            match self.pairs.conns.owner(conn) {
                Some(Owner::Lane(key)) => self.pairs.lose(key, conn, error),
                _ => self.lose(conn, error),
            }
        }
    }

    /// Gives up a connection unless the peer's host has accepted it.
    fn check_connected(&mut self, id: ConnId) {
        // Read first: if the connection was refused, that is the more useful error.
        self.read(id);
        if self.pairs.conns.get(id).is_ok_and(|conn| !conn.channel.link.is_connected()) {
            self.lose(id, Error::new(Status::EndpointTimeout, "nothing answers"));
        }
    }

    /// Gives up a connection whose next message is overdue. It reads first, because the
    /// message may have arrived while this process was stopped.
    fn check_deadline(&mut self, id: ConnId) {
        self.read(id);
        if self.pairs.conns.is_overdue(id) {
            let why = "the other side did not answer in time (see UCX_HANDSHAKE_TIMEOUT)";
            self.lose(id, Error::new(Status::TimedOut, why));
        }
    }

    /// Retries a stalled connection. If it has lacked descriptors for too long, fails it,
    /// so that the pair tries its next route.
    fn retry(&mut self, id: ConnId) {
        self.read(id);
        let Ok(conn) = self.pairs.conns.get(id) else { return };
        if conn.channel.backlog_full_since.is_some_and(|since| since.elapsed() > WARNING_TIME) {
            return self.pairs.conns.warn_of_backlog();
        }
        let (Owner::Pair(key), Some(since)) = (conn.owner, conn.channel.lacks_files_since) else {
            return;
        };
        let timeout =
            if conn.channel.is_at_user_limit { USER_LIMIT_TIMEOUT } else { FILES_TIMEOUT };
        let worker = self.pairs.worker(key.worker);
        if !worker.is_some_and(|worker| worker.transports.reaches(Reach::Network)) {
            self.pairs.conns.warn_of_files();
        } else if since.elapsed() > timeout {
            let error = Error::os("pass shared memory", nix::errno::Errno::EMFILE);
            let transport = TransportKind::first_with(Reach::Host);
            warn_unused(transport, format_args!("with {}", key.peer), &error);
            self.pairs.conns.send(id, &Message::Refuse(error.to_string()));
            self.lose(id, error);
        } else if since.elapsed() > WARNING_TIME {
            self.pairs.conns.warn_of_files();
        }
    }
}
