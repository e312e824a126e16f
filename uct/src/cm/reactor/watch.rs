//! Giving up control connections that will not get anywhere: silent ones, and those that wait for
//! descriptors.

use std::time::Duration;

use ucs::{Error, Status};

use super::pacing::WARNING_TIME;
use super::{Owner, Reactor, Timer};
use crate::cm::ConnId;
use crate::cm::message::Message;
use crate::{Reach, fallback};

/// How long a handshake waits for descriptors if the network, which needs fewer, could serve
/// instead.
const PATIENCE_FOR_FILES: Duration = Duration::from_secs(2);
/// The same limit when too many descriptors are in flight, which ends by itself once a host's ranks
/// have connected.
const PATIENCE_IN_A_CROWD: Duration = Duration::from_secs(60);

impl Reactor {
    /// Breaks the TCP control connections whose peers' hosts have stopped answering.
    pub(super) fn sweep(&mut self) {
        let Some(keepalive) = self.conns.network.keepalive else { return };
        let (mut silent, mut any) = (Vec::new(), false);
        for (id, channel) in self.conns.channels().filter(|(_, channel)| !channel.local) {
            silent.extend(channel.pulse.check(&channel.socket, keepalive).map(|time| (id, time)));
            any = true;
        }
        self.conns.sweep_is_set = any;
        if any {
            self.conns.set_timer(keepalive.period(), Timer::Sweep);
        }
        for (conn, time) in silent {
            let why =
                format!("its host has not answered for {time:.1?} (see UCX_KEEPALIVE_INTERVAL)");
            let error = Error::new(Status::EndpointTimeout, why);
            match self.conns.owner(conn) {
                Some(Owner::Carrier(key)) => {
                    self.drive(key, |pair, effects| pair.lost(conn, error, effects))
                }
                _ => self.lose(conn, error),
            }
        }
    }

    /// Gives up a control connection unless the peer's host has accepted it.
    pub(super) fn check_connected(&mut self, id: ConnId) {
        // Read first: if the connection was refused, that is the more useful error.
        self.read(id);
        if self.conns.get(id).is_ok_and(|conn| conn.channel.socket.peer_addr().is_err()) {
            self.lose(id, Error::new(Status::EndpointTimeout, "nothing answers"));
        }
    }

    /// Gives up a control connection whose next message is overdue. It reads first, because the
    /// message may have arrived while this process was stopped.
    pub(super) fn check_deadline(&mut self, id: ConnId) {
        self.read(id);
        if self.conns.is_overdue(id) {
            let why = "the other side did not answer in time (see UCX_HANDSHAKE_TIMEOUT)";
            self.lose(id, Error::new(Status::TimedOut, why));
        }
    }

    /// Retries a stalled control connection. If it has lacked descriptors for too long, fails it,
    /// so that the pair tries its next route.
    pub(super) fn retry(&mut self, id: ConnId) {
        self.read(id);
        let Ok(conn) = self.conns.get(id) else { return };
        if conn.channel.backlog_full_since.is_some_and(|since| since.elapsed() > WARNING_TIME) {
            return self.conns.warn_of_backlog();
        }
        let (Owner::Pair(key), Some(since)) = (conn.owner, conn.channel.lacks_files_since) else {
            return;
        };
        let patience =
            if conn.channel.is_crowded_out { PATIENCE_IN_A_CROWD } else { PATIENCE_FOR_FILES };
        let worker = self.workers.get(&key.worker).map(|(worker, _)| worker);
        if !worker.is_some_and(|worker| worker.transports.reaches(Reach::Network)) {
            self.conns.warn_of_files();
        } else if since.elapsed() > patience {
            let error = Error::os("pass shared memory", nix::errno::Errno::EMFILE);
            fallback::warn("shm", format_args!("with {}", key.peer), &error);
            self.conns.send(id, &Message::Refuse(error.to_string()));
            self.lose(id, error);
        } else if since.elapsed() > WARNING_TIME {
            self.conns.warn_of_files();
        }
    }
}
