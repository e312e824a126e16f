//! The real environment of a pair: sockets, transports, and the worker's mailbox.

use std::sync::Arc;
use std::time::Duration;

use ucs::{Error, Result, Status};

use super::conns::{ControlConnection, ControlConnections, Owner, Timer};
use crate::api::{
    Address, Reach, Secret, SessionId, TransportKind, TransportSet, lacks_descriptors, random,
    warn_unused,
};
use crate::cm::auth::Opening;
use crate::cm::command::PairKey;
use crate::cm::message::{HandshakeParams, Message};
use crate::cm::negotiate::Negotiation;
use crate::cm::pair::Environment;
use crate::cm::redial::Redial;
use crate::cm::route::{DialTarget, Failure, Route};
use crate::cm::{
    Backup, ConnId, Established, Goodbye, Notice, Registration, Repair, Session, malformed, sockets,
};

/// How long one route is tried alone before the next is dialed in parallel.
const HEAD_START: Duration = Duration::from_millis(50);

pub(super) struct Effects<'a> {
    pub conns: &'a mut ControlConnections,
    pub key: PairKey,
    pub worker: &'a Arc<Registration>,
    pub address: &'a Address,
    pub session: &'a mut Option<Session>,
    pub repair: &'a mut Option<Box<dyn Repair>>,
    pub goodbye: &'a mut Option<Goodbye>,
    pub redial: &'a mut Redial,
}

impl Effects<'_> {
    /// The id by which the worker knows the pair's session.
    fn session_id(&self) -> SessionId {
        self.session.as_ref().map_or(0, |session| session.id)
    }

    /// The session's backup lane, if it has one and `id` is the worker's id of the current session.
    pub fn backup_lane(&mut self, id: SessionId) -> Option<&mut dyn Backup> {
        let is_current = self.session_id() == id;
        self.repair.as_mut().filter(|_| is_current)?.backup_lane()
    }

    /// Returns the control connection if all its handshake messages are with the kernel, so that a
    /// lane's bytes cannot overtake them.
    fn flushed(&mut self, conn: ConnId) -> Result<&mut ControlConnection> {
        let conn = Some(self.conns.get(conn)?).filter(|conn| conn.channel.is_flushed());
        conn.ok_or_else(|| {
            Error::new(Status::ConnectionReset, "the connection broke in the handshake")
        })
    }

    fn carry(&mut self, conn: ConnId, has_backlog: bool) {
        self.conns.set_owner(conn, Owner::Session(self.key));
        let is_backup = self.backup_lane(self.session_id()).is_some();
        if let Ok(conn) = self.conns.get(conn) {
            (conn.has_lane, conn.is_backup) = (self.repair.is_some(), is_backup);
            self.redial.carry(&conn.channel);
            conn.channel.shrink();
        }
        if is_backup {
            self.conns.check_lanes_soon();
        }
        self.conns.set_deadline(conn, None);
        self.conns.watch_session_socket(conn, has_backlog);
    }
}

impl Environment for Effects<'_> {
    fn dial(&mut self, route: Route, secret: Secret) -> Result<ConnId> {
        let (owner, network) = (Owner::Pair(self.key), &self.conns.network);
        let warn = |error: &Error| {
            if !lacks_descriptors(error) {
                warn_unused(
                    TransportKind::first_with(Reach::Host),
                    format_args!("with {}", self.key.peer),
                    error,
                );
            }
        };
        let timeout = network.settings.handshake_timeout.0;
        let (channel, timeout) = match route {
            Route::Open(conn) => return self.conns.get(conn).map(|_| conn),
            // Only the peer can have this socket name, so the handshake needs no timeout.
            Route::Local(context) => {
                (sockets::dial_locally(context, network).inspect_err(warn)?, None)
            }
            Route::Tcp(address) => (sockets::dial(address, network)?, timeout),
        };
        let challenge = Opening::challenge(self.key.peer.worker(), secret)?;
        let conn = self.conns.add(channel.open(challenge), owner);
        self.conns.set_deadline(conn, timeout);
        Ok(conn)
    }

    fn send(&mut self, conn: ConnId, message: Message) {
        self.conns.send(conn, &message);
    }

    fn close(&mut self, conn: ConnId) {
        if let Ok(ControlConnection { owner: Owner::Session(_), channel, .. }) =
            self.conns.get(conn)
        {
            self.redial.lose(channel);
        }
        self.conns.close(conn);
    }

    fn keep(&mut self, conn: ConnId) -> bool {
        self.conns.keep_unconfirmed(conn, self.worker.silence_limit)
    }

    fn set_connect_timeout(&mut self, conn: ConnId, repairs: bool, failures: &[Failure]) {
        if let Some(time) = self.redial.connect_time(&self.conns.network, repairs, failures) {
            self.conns.set_timer(time, Timer::Connected(conn));
        }
    }

    fn redial_soon(&mut self, repairs: bool, round: u32, failures: &[Failure]) -> bool {
        // A peer that has sent its remainder is about to close its sockets.
        if repairs && self.session.as_ref().is_some_and(Session::has_remainder) {
            return false;
        }
        if repairs && failures.iter().any(|(_, error)| lacks_descriptors(error)) {
            self.conns.warn_of_files();
        }
        let (network, limit) = (&self.conns.network, self.worker.silence_limit);
        let pause = match repairs {
            true => self.redial.pause(network, limit, round, failures),
            false => self.redial.first_pause(network, limit, round, failures),
        };
        pause.map(|pause| self.conns.set_timer(pause, Timer::Redial(self.key))).is_some()
    }

    fn is_silence_due(&mut self) -> bool {
        self.redial.take_report()
    }

    fn report_silence(&mut self, repairs: bool, why: Error) {
        ucs::info!("{} is dialed on: {why}", self.key.peer);
        let session = repairs.then(|| self.session_id());
        self.worker.mailbox.post(Notice::Silent(self.key.peer, session, why));
    }

    fn was_refused(&self) -> bool {
        self.redial.was_refused()
    }

    fn widen_soon(&mut self) {
        self.conns.set_timer(HEAD_START, Timer::Widen(self.key));
    }

    fn propose(&mut self, conn: ConnId) -> Result<(SessionId, HandshakeParams)> {
        let (network, conn) = (self.conns.network.clone(), self.conns.get(conn)?);
        let rounds = conn.negotiation.take().map(|last| last.into_rounds()).unwrap_or_default();
        let negotiation = Negotiation::offer(self.worker, &conn.info(network), rounds);
        Ok((random()?, conn.negotiation.insert(negotiation.into()).params(self.address)))
    }

    fn answer(&mut self, conn: ConnId, offer: HandshakeParams) -> Result<HandshakeParams> {
        let (network, conn) = (self.conns.network.clone(), self.conns.get(conn)?);
        let rounds = conn.negotiation.take().map(|last| last.into_rounds()).unwrap_or_default();
        let negotiation = Negotiation::answer(self.worker, &conn.info(network), &offer, rounds)?;
        let negotiation = conn.negotiation.insert(negotiation.into());
        let mut params = negotiation.params(self.address);
        negotiation.complete(self.key.peer, offer)?;
        let opened = negotiation.answered(self.worker)?;
        params.lanes.retain(|lane| opened.contains(lane.0));
        Ok(params)
    }

    fn conclude(&mut self, conn: ConnId, answer: HandshakeParams) -> Result<Option<TransportSet>> {
        let negotiation = self.conns.get(conn)?.negotiation.as_mut().ok_or_else(malformed)?;
        negotiation.complete(self.key.peer, answer)?;
        negotiation.conclude(self.worker)
    }

    fn establish(
        &mut self,
        conn: ConnId,
        agreed: SessionId,
        lanes: TransportSet,
    ) -> Result<Option<DialTarget>> {
        let ControlConnection { negotiation, channel, .. } = self.flushed(conn)?;
        let (socket, dialed) = (channel.socket.clone(), channel.dialed);
        let mut negotiation = negotiation.take().ok_or_else(malformed)?;
        let opened_on = negotiation.settle(lanes)?;
        let Negotiation { grant: granted, opened, peer, rounds, .. } = *negotiation;
        let (address, received) = peer.ok_or_else(malformed)?;
        ucs::debug!("connected to {} by {opened_on}", self.key.peer);
        let mut lanes: Vec<_> = opened.into_iter().map(|(_, lane)| lane).collect();
        let (worker, peer) = (self.worker.handle(&self.conns.inbox), (self.key.peer, address));
        let session = Session::new(worker, (conn, agreed), peer, opened_on, rounds.failures);
        let (mut repair, place) =
            (lanes.iter_mut().find_map(|lane| lane.take_repair()), session.address.place());
        if let Some(repair) = &mut repair
            && let Some(backup_lane) = repair.backup_lane()
        {
            backup_lane.begin(&session, self.conns.network.may_share_host(&place));
            repair.resume(socket)?;
        }
        (*self.repair, *self.session) = (repair, Some(session.clone()));
        *self.goodbye = lanes.iter().find_map(|lane| lane.goodbye());
        self.redial.meet(&self.conns.network, place);
        self.carry(conn, false);
        let redial = self.repair.is_some().then(|| {
            self.redial.target(
                &session,
                session.routes(&self.conns.network),
                dialed.map(Route::Tcp),
            )
        });
        let established = Established { session, lanes, granted, received };
        self.worker.mailbox.post(Notice::Up(established.into()));
        Ok(redial)
    }

    fn resume(&mut self, conn: ConnId, _: SessionId) -> Result<()> {
        let socket = self.flushed(conn)?.channel.socket.clone();
        let repair = self.repair.as_mut().ok_or_else(malformed)?;
        repair.resume(socket.clone())?;
        let (has_backlog, is_workers) = (repair.push(), repair.backup_lane().is_none());
        self.carry(conn, has_backlog);
        if is_workers {
            ucs::info!("the connection to {} broke, and goes on over a new one", self.key.peer);
            self.worker.mailbox.post(Notice::Reconnected(self.session_id(), socket));
        }
        Ok(())
    }

    fn lose(&mut self, session: Option<SessionId>, error: Error) {
        (*self.repair, *self.goodbye) = (None, None);
        self.worker.mailbox.post(match session {
            Some(_) => Notice::Down(self.key.peer, self.session_id(), error),
            None => Notice::Unreachable(self.key.peer, error),
        });
    }
}
