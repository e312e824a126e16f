//! The stack as the network of the connection manager, whose connections are streams.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ucs::sync::lock;
use ucs::{Error, Result, Status};
use zerocopy::{IntoBytes, transmute};

use super::port::Destination;
use super::protocol::{Kind, Message};
use super::stack::{Owned, Stack};
use super::stream::{Phase, Role, SUSPICION, Stream};
use crate::api::{DatagramAddress, random};
use crate::cm::{self, Network};

/// How long a context that ends waits for the acknowledgement of its last messages.
const LAST_WAIT: Duration = Duration::from_millis(200);

pub(super) struct Connections(pub Arc<Stack>, pub Network);

/// A stream, with the messages that were taken from it and not yet read.
struct Connection(Owned, Mutex<VecDeque<Message>>);

impl Connections {
    fn adopt(&self, id: u64) -> Arc<dyn cm::Stream> {
        Arc::new(Connection(Owned { stack: self.0.clone(), id }, Mutex::default()))
    }
}

impl cm::Datagrams for Connections {
    fn addresses(&self) -> Vec<DatagramAddress> {
        self.0.lock().destinations().into_iter().map(|ours| transmute!(ours)).collect()
    }

    fn reachable(&self, theirs: &[DatagramAddress]) -> Vec<DatagramAddress> {
        let theirs: Vec<Destination> = theirs.iter().map(|&theirs| transmute!(theirs)).collect();
        let choices = self.0.lock().choose(&theirs, &self.1).into_iter();
        choices.map(|(choice, qp)| transmute!(Destination { end: choice.to, qp })).collect()
    }

    fn dial(&self, to: DatagramAddress) -> Result<Arc<dyn cm::Stream>> {
        let (id, to) = (random()?, transmute!(to));
        let choice = self.0.lock().choose(&[to], &self.1).first().map(|(choice, _)| *choice);
        let down = || Error::new(Status::EndpointTimeout, "no port that leads there is up");
        let choice = choice.ok_or_else(down)?;
        self.0.lock().open(id, choice.from.end, to, Phase::Open)?;
        self.0.with(id, |stream| stream.protocol.push(Kind::Open, (0, choice.as_bytes().into())));
        Ok(self.adopt(id))
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.events.as_fd()
    }

    fn serve(&self, keepalive: Option<Duration>) -> cm::Served {
        let (mut state, mut ready) = (self.0.lock(), Vec::new());
        let (due, has_kept_alive) = state.serve(keepalive);
        state.manager.take(&mut ready);
        state.manager.arm();
        let accepted = state.accepted.drain(..).map(|id| self.adopt(id)).collect();
        cm::Served { due, accepted, ready, has_kept_alive }
    }

    fn pause_keepalive(&self, is_paused: bool) {
        self.0.lock().pause_keepalive(is_paused);
    }

    fn settle(&self) {
        self.0.wait(LAST_WAIT, |state| !state.streams().any(|it| it.is_unsettled(Instant::now())));
    }
}

impl cm::Stream for Connection {
    fn report_as(&self, token: u64) {
        let manager = self.0.stack.lock().manager.clone();
        self.0.with(|stream| {
            stream.reader = Some((manager, token));
            stream.notify();
        });
    }

    fn send(&self, message: Vec<u8>) {
        self.0.with(|stream| stream.send(0, message));
    }

    fn receive(&self) -> Result<Option<Vec<u8>>> {
        let mut taken = lock(&self.1);
        let end = self.0.with(|stream| {
            stream.is_listed = false;
            stream.protocol.take(&mut taken);
            let closed =
                || Error::new(Status::ConnectionReset, "the other side closed the connection");
            stream.failure.clone().or_else(|| stream.is_closed_by_peer().then(closed))
        });
        match (taken.pop_front(), end.flatten()) {
            (None, Some(end)) => Err(end),
            (message, _) => Ok(message.map(|(_, bytes)| bytes)),
        }
    }

    fn peer(&self) -> Option<DatagramAddress> {
        self.0.with(|stream| {
            let peer = Destination { end: stream.route.path.theirs, qp: stream.qp };
            stream.protocol.has_answered().then(|| transmute!(peer))
        })?
    }

    fn is_answering(&self) -> bool {
        let is_silent = |stream: &Stream| stream.protocol.silence(Instant::now()) >= SUSPICION;
        self.0.with(|stream| stream.protocol.has_answered() && !is_silent(stream)) == Some(true)
    }

    fn is_open(&self) -> bool {
        self.0.with(|stream| stream.transmits() && !stream.is_closed_by_peer()) == Some(true)
    }

    fn keep_alive(&self, is_near: bool) {
        self.0.with(|stream| (stream.role, stream.is_near) = (Role::Control, is_near));
        self.0.stack.lock().resume(self.0.id);
    }
}
