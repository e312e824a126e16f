//! What has happened in a case, and the rules that it must keep.

use std::collections::BTreeMap;

use rucx_tests::Setup;
use ucp::Status;

use crate::line::{Effect, Event};
use crate::script::{Ending, Kind, Operation};

/// The error says which rule is broken.
pub type Verdict<T = ()> = Result<T, String>;

macro_rules! require {
    ($holds:expr, $($why:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($why)+));
        }
    };
}
pub(crate) use require;

/// Times count the supervisor's commands.
#[derive(Debug)]
pub struct Record {
    pub operation: Operation,
    pub started_at: usize,
    /// The other side's rounds of progress until then.
    peer_rounds: usize,
    pub end: Option<(Status, usize)>,
    pub is_cancelled: bool,
    pub is_dropped: bool,
    pub is_freed: bool,
    /// Its buffer has the bytes that a success leaves there.
    is_right: bool,
    runs: Vec<(u8, usize)>,
}

impl Record {
    pub fn status(&self) -> Option<Status> {
        self.end.map(|(status, _)| status)
    }

    pub fn is_ok(&self) -> bool {
        self.status() == Some(Status::Ok)
    }

    /// Of one that is dropped, only the release of its buffer shows.
    pub fn is_over(&self) -> bool {
        self.end.is_some()
            || self.is_dropped && (self.is_freed || !self.operation.kind.has_buffer())
    }

    fn was_withdrawn(&self) -> bool {
        self.is_cancelled && self.status() == Some(Status::Canceled)
    }

    fn was_refused(&self) -> bool {
        self.end.is_some_and(|(status, at)| status != Status::Ok && at == self.started_at)
    }
}

#[derive(Debug, Default)]
pub struct Side {
    /// With its time.
    pub ending: Option<(Ending, usize)>,
    /// The number of its close.
    pub close: Option<usize>,
    pub is_connected: bool,
    /// How often it has been told to progress.
    pub rounds: usize,
    pub errors_handled: usize,
    /// What it has read of the stream, and how that has ended.
    stream: Vec<(u8, usize)>,
    pub stream_end: Option<Status>,
}

impl Side {
    pub fn has(&self, endings: &[Ending]) -> bool {
        self.ending.is_some_and(|(ending, _)| endings.contains(&ending))
    }

    pub fn is_dead(&self) -> bool {
        self.has(&[Ending::Exit, Ending::Kill])
    }

    pub fn is_gone(&self) -> bool {
        self.is_dead() || self.has(&[Ending::DropWorker])
    }

    fn has_unmapped(&self) -> bool {
        self.has(&[Ending::Unmap, Ending::UnmapUnderWindows])
    }

    /// Whether it has an endpoint that it has not closed.
    pub fn is_open(&self) -> bool {
        !self.is_gone() && !self.has(&[Ending::Abort]) && self.close.is_none()
    }

    fn ended_before(&self, record: &Record) -> bool {
        self.ending.is_some_and(|(_, at)| at < record.started_at)
    }
}

pub struct Model {
    setup: Setup,
    has_listener: bool,
    pub now: usize,
    pub sides: [Side; 2],
    /// All that was posted, and what has started of it, by number.
    pub posted: BTreeMap<usize, Operation>,
    pub records: BTreeMap<usize, Record>,
    effects: BTreeMap<usize, Effect>,
}

impl Model {
    pub fn new(setup: Setup, has_listener: bool) -> Self {
        let (now, sides, posted, records, effects) = Default::default();
        Self { setup, has_listener, now, sides, posted, records, effects }
    }

    pub fn of_side(&self, side: usize) -> impl Iterator<Item = &Record> {
        self.records.values().filter(move |record| record.operation.side == side)
    }

    pub fn receives_of(&self, message: usize) -> impl Iterator<Item = &Record> {
        self.records.values().filter(move |record| record.operation.kind.message() == Some(message))
    }

    fn record(&mut self, number: usize) -> &mut Record {
        self.records.get_mut(&number).unwrap()
    }

    pub fn apply(&mut self, side: usize, event: Event) -> Verdict {
        match event {
            Event::Contact(_) => {}
            Event::Connected => self.sides[side].is_connected = true,
            Event::Started(number) => {
                let (operation, started_at) = (self.posted[&number], self.now);
                let (end, is_cancelled, is_dropped, is_freed, is_right, runs) = Default::default();
                let record = Record {
                    operation,
                    started_at,
                    peer_rounds: self.sides[1 - side].rounds,
                    end,
                    is_cancelled,
                    is_dropped,
                    is_freed,
                    is_right,
                    runs,
                };
                self.records.insert(number, record);
            }
            Event::Cancelled(number) => self.record(number).is_cancelled = true,
            Event::Dropped(number) => self.record(number).is_dropped = true,
            Event::Freed { number, is_right, runs } => {
                let record = self.record(number);
                require!(!record.is_freed, "the buffer of {number} was freed twice");
                (record.is_freed, record.is_right, record.runs) = (true, is_right, runs);
            }
            Event::Ended { number, status, len, is_right } => {
                require!(is_right, "{number} fetched a wrong value");
                let (status, now) = (Status::from_code(status).unwrap(), self.now);
                require!(
                    self.record(number).end.replace((status, now)).is_none(),
                    "{number} ended twice"
                );
                self.check_end(&self.records[&number], len)?;
                if matches!(self.posted[&number].kind, Kind::StreamReceive { .. }) {
                    self.read_stream(side, number, len);
                }
            }
            Event::Effect(number, effect) => _ = self.effects.insert(number, effect),
            Event::ErrorHandled => {
                self.sides[side].errors_handled += 1;
                require!(
                    !self.sides[1 - side].is_open(),
                    "side {side} was told of a failure, and had none"
                );
            }
        }
        Ok(())
    }

    fn check_end(&self, record: &Record, received: usize) -> Verdict {
        let Operation { number, side, kind } = record.operation;
        let peer = &self.sides[1 - side];
        if !record.is_ok() {
            // An adapter that refuses a key stops its queue pair at both ends, and an atomic that was
            // on it cannot be repeated.
            let is_on_stopped_rail = self.setup.is_rdma()
                && self.sides[side].has_unmapped()
                && (matches!(kind, Kind::Add { .. }) || kind.is_flush());
            let has_cause = record.was_withdrawn()
                || is_on_stopped_rail
                || !self.sides.iter().all(Side::is_open)
                || peer.has_unmapped() && (kind.place().is_some() || kind.is_flush());
            require!(has_cause, "{number} failed without a cause");
            return Ok(());
        }
        match kind {
            Kind::Receive { message, len } | Kind::AmReceive { message, len } => {
                require!(record.is_right && received == len, "{number} received wrong bytes");
                let count = self.receives_of(message).filter(|receive| receive.is_ok()).count();
                require!(count == 1, "message {message} was received twice");
            }
            Kind::Send { is_sync: true, .. } => {
                require!(
                    self.receives_of(number).count() > 0,
                    "{number} succeeded without a receive"
                );
            }
            Kind::StreamReceive { len, is_all } => {
                require!(received >= if is_all { len } else { 1 }, "{number} took too few bytes");
            }
            Kind::Get(_) | Kind::Add { fetches: true, .. } => {
                require!(record.is_right || !kind.has_buffer(), "{number} got wrong bytes");
                let was_unmapped = peer.has_unmapped() && peer.ended_before(record);
                require!(!was_unmapped, "{number} succeeded on a region that was unmapped");
            }
            _ => {}
        }
        Ok(())
    }

    fn read_stream(&mut self, side: usize, number: usize, mut len: usize) {
        let (record, side) = (&self.records[&number], &mut self.sides[side]);
        for &(value, run) in &record.runs {
            let taken = run.min(len);
            len -= taken;
            match side.stream.last_mut() {
                Some((last, count)) if *last == value => *count += taken,
                _ if taken > 0 => side.stream.push((value, taken)),
                _ => {}
            }
        }
        if !record.is_ok() && !record.was_withdrawn() {
            side.stream_end = side.stream_end.or(record.status());
        }
    }

    /// Whether the last inspection can have missed what an access did.
    fn is_hidden(&self, access: &Record) -> bool {
        let target = &self.sides[1 - access.operation.side];
        let is_mapped =
            self.setup.transport == "shm" && access.operation.kind.place().unwrap().is_allocated;
        // A mapping outlives its owner, and an adapter works between an inspection and a death.
        target.is_dead() && is_mapped
            || !target.ended_before(access)
                && (target.has(&[Ending::Unmap]) || target.is_dead() && self.setup.is_rdma())
    }

    /// The target has just been inspected, and `flush` has just succeeded.
    pub fn check_flush(&self, flush: usize) -> Verdict {
        let flush = &self.records[&flush];
        let side = flush.operation.side;
        for access in self.of_side(side).filter(|record| record.started_at < flush.started_at) {
            let Operation { number, kind, .. } = access.operation;
            // An earlier flush may be the one to report its failure, if that can have been known before
            // this flush was posted. Over TCP it takes the target's progress.
            let is_unanswered = self.setup.transport == "tcp"
                && self.sides[1 - side].is_open()
                && access.peer_rounds == flush.peer_rounds;
            let is_reported = !is_unanswered
                && self.of_side(side).any(|other| {
                    let has_failed = |(status, at)| status != Status::Ok && at >= access.started_at;
                    other.operation.kind.is_flush()
                        && other.started_at < flush.started_at
                        && !other.was_withdrawn()
                        && other.end.is_none_or(has_failed)
                });
            let is_given_up = access.was_withdrawn()
                || access.was_refused()
                || self.sides[side].has(&[Ending::Abort]);
            if kind.place().is_none() || is_reported || is_given_up {
                continue;
            }
            let has_taken_effect = match kind {
                Kind::Get(_) => access.is_right,
                _ => self.effects[&number] == Effect::Whole || self.is_hidden(access),
            };
            let has_failed = access.end.is_some() && !access.is_ok();
            require!(
                has_taken_effect && !has_failed,
                "{} succeeded, but access {number} has not",
                flush.operation.number
            );
        }
        Ok(())
    }

    /// Whether a send's message must reach its receiver.
    pub fn is_owed(&self, send: &Record) -> bool {
        let Operation { side, kind, .. } = send.operation;
        let (sender, receiver) = (&self.sides[side], &self.sides[1 - side]);
        let is_sent = send.is_ok() || send.is_dropped && self.sides.iter().all(Side::is_open);
        // Messages go to the worker, so one from an address outlives the receiver's close.
        let outlives_close = !self.has_listener && !matches!(kind, Kind::StreamSend { .. });
        let can_receive = receiver.is_open()
            || outlives_close && !receiver.is_gone() && !receiver.has(&[Ending::Abort]);
        kind.is_send() && is_sent && can_receive && !sender.has(&[Ending::Kill])
    }

    pub fn has_arrived(&self, send: &Record) -> bool {
        let Operation { number, side, kind } = send.operation;
        match kind {
            Kind::StreamSend { len } => {
                // A receive of all shows its bytes only when it is full or the stream ends.
                let keeps_bytes = |receive: &Record| {
                    matches!(receive.operation.kind, Kind::StreamReceive { is_all: true, .. })
                        && !receive.is_over()
                };
                self.sides[1 - side].stream.contains(&(number as u8 + 1, len))
                    || self.of_side(1 - side).any(keeps_bytes)
            }
            // An active message is gone with a receive that is given up.
            Kind::AmSend { .. } => self
                .receives_of(number)
                .any(|receive| receive.is_ok() || receive.is_dropped || receive.was_withdrawn()),
            _ => self.receives_of(number).any(Record::is_ok),
        }
    }

    /// What `reader` has read is the start of what was sent, in order and without a hole.
    fn check_stream(&self, reader: usize) -> Verdict {
        let is_written = |send: &&Record| {
            matches!(send.operation.kind, Kind::StreamSend { .. }) && !send.was_withdrawn()
        };
        let mut sends: Vec<_> = self.of_side(1 - reader).filter(is_written).collect();
        sends.sort_by_key(|send| send.started_at);
        let read = &self.sides[reader].stream;
        let is_start = read.len() <= sends.len()
            && read.iter().zip(sends).enumerate().all(|(index, (&(value, count), send))| {
                let Kind::StreamSend { len } = send.operation.kind else { unreachable!() };
                usize::from(value) == send.operation.number + 1
                    && (count == len || count < len && index + 1 == read.len())
            });
        require!(is_start, "side {reader} has read {read:?} of its stream");
        Ok(())
    }

    /// `reader` has read its stream to the end.
    pub fn check_stream_end(&self, reader: usize) -> Verdict {
        let (writer, end) = (&self.sides[1 - reader], self.sides[reader].stream_end.unwrap());
        let is_right = match writer.close.map(|close| self.records[&close].is_ok()) {
            Some(true) => end == Status::ConnectionReset,
            // Whether a close that has not succeeded was announced is open, as is what a dropped worker says.
            Some(false) => true,
            None => writer.has(&[Ending::DropWorker]) || end == Status::NotConnected,
        };
        require!(is_right, "the stream of side {reader} ended with {end:?}");
        let is_stream = |send: &&Record| matches!(send.operation.kind, Kind::StreamSend { .. });
        let lost = self
            .of_side(1 - reader)
            .filter(is_stream)
            .find(|send| self.is_owed(send) && !self.has_arrived(send));
        require!(lost.is_none(), "the stream ended without {lost:?}");
        Ok(())
    }

    /// The case is over, and both sides have been inspected.
    pub fn check_all(&self) -> Verdict {
        for record in self.records.values() {
            let Operation { number, side, kind } = record.operation;
            let (own, peer) = (&self.sides[side], &self.sides[1 - side]);
            require!(own.is_dead() || record.is_over(), "{number} never ended");
            if kind.is_send() && record.was_withdrawn() {
                require!(
                    !self.receives_of(number).any(Record::is_ok),
                    "{number} was withdrawn, and arrived"
                );
            }
            if kind.place().is_some() && !matches!(kind, Kind::Get(_)) {
                let effect = self.effects[&number];
                let is_void =
                    record.was_withdrawn() || peer.has_unmapped() && peer.ended_before(record);
                require!(
                    !is_void || effect == Effect::None,
                    "{number} must have no effect, and has one"
                );
                let is_atomic = matches!(kind, Kind::Add { .. });
                require!(
                    !is_atomic || effect != Effect::Other,
                    "{number} was applied more than once"
                );
                let has_fetched = matches!(kind, Kind::Add { fetches: true, .. }) && record.is_ok();
                require!(
                    !has_fetched || effect == Effect::Whole || self.is_hidden(record),
                    "{number} fetched, and added nothing"
                );
            }
        }
        (0..2).try_for_each(|reader| self.check_stream(reader))
    }
}
