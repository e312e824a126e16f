//! The backup lane: a TCP lane that waits on its control connection until another lane fails.
//!
//! Until then, the service thread reads the control connection, on which each frame is a control
//! frame:
//!
//! | Frame | Says | Then |
//! |---|---|---|
//! | `Restart` | the peer has failed over | this side does too, and the worker gets the lane |
//! | `Park` | the peer needs no control connection now | it is closed, unless this side needs it |
//! | `Goodbye` | the peer has left | the session ends |
//!
//! Both lanes count whole messages in the same way, so the TCP lane treats a failover like any
//! other repair.

use std::io::ErrorKind;
use std::sync::Arc;

use socket2::Socket;
use ucs::sync::{Owner, Visitor};
use ucs::{Error, Result, Status};

use super::frame::{Control, Frame, HEADER};
use super::log::Log;
use super::sender::Sender;
use crate::Payload;
use crate::api::SessionId;
use crate::cm::{Backup, BackupEvent, Delivery, Repair, Session};

/// The service thread's handle on the primary lane, which carries the session until it fails.
pub(crate) trait Primary: Send {
    /// Whether the control connection must stay open. If not, it is parked.
    const NEEDS_CONNECTION: bool;

    fn begin(&self, session: &Session, is_near: bool);

    /// Sets the socket on which the lane may [say goodbye](say_goodbye).
    fn set_socket(&self, socket: Option<Arc<Socket>>);

    /// Handles the peer's goodbye, which says that it has sent `messages` messages in all.
    fn handle_goodbye(&self, messages: u64);

    /// Flushes the lane and says goodbye, as [`Repair::leave`] asks.
    fn leave(&self) -> Delivery;

    /// Stops the lane's messages for good, and returns those to replay. `None` if the service
    /// thread cannot get access to the lane.
    fn take_replay(&self) -> Option<Replay>;
}

fn send_control(socket: &Socket, control: Control, value: u64) {
    // Little was written before, so there is room. If this fails, the control connection's reader
    // finds out why.
    let _ = socket.send_with_flags(&control.encode(value), libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
}

pub(crate) fn say_goodbye(socket: &Socket, messages: u64) {
    send_control(socket, Control::Goodbye, messages);
}

/// Copies of the messages that a lane has sent and that its peer has not acknowledged.
pub(crate) struct Replay(Log);

impl Replay {
    /// An empty replay, for a lane whose first `messages` messages are acknowledged.
    pub fn after(messages: u64) -> Self {
        Self(Log::after(messages))
    }

    pub fn message(&mut self, id: u8, bytes: Payload<'_>) {
        self.0.append_bytes(
            &[&Frame::Message { id, len: bytes.len() }.encode(), &bytes.to_vec()],
            true,
        );
    }

    /// # Safety
    /// The payload is readable.
    pub unsafe fn zero_copy(&mut self, id: u8, header: &[u8], payload: *const [u8]) {
        let frame = Frame::ZeroCopy { id, header_len: header.len(), len: payload.len() };
        self.0.append_bytes(&[&frame.encode(), header], true);
        // SAFETY: `payload` is readable during this call, as this function requires, and `detach`
        // replaces it with a copy before the call returns.
        unsafe { self.0.borrow(payload) };
        self.0.detach();
    }
}

/// A backup lane that has taken over, as the service thread passes it to the worker.
pub(crate) struct Takeover {
    pub(super) socket: Arc<Socket>,
    pub(super) sender: Owner<Sender>,
    /// How many of the peer's messages precede its first one on this lane.
    pub(super) restart: u64,
}

/// The control connection's socket, with the bytes of its next frame that have arrived.
struct FrameReader {
    socket: Arc<Socket>,
    frame: Vec<u8>,
}

struct Failover {
    visitor: Visitor<Sender>,
    /// The worker's handle on the sender, kept here until the peer has failed over too.
    owner: Option<Owner<Sender>>,
    /// A failure that is logged only if the peer turns out to be alive.
    cause: Option<Error>,
}

pub(crate) struct BackupLane<P> {
    primary: P,
    reader: Option<Box<FrameReader>>,
    failover: Option<Box<Failover>>,
}

fn report(cause: &Error) {
    ucs::warn!("{cause}; the traffic moves to tcp");
}

impl<P: Primary> BackupLane<P> {
    pub fn new(primary: P) -> Self {
        Self { primary, reader: None, failover: None }
    }

    /// The next frame, if all of it has come.
    fn read(&mut self) -> Result<Option<(Control, u64)>> {
        let Some(FrameReader { socket, frame }) = self.reader.as_deref_mut() else {
            return Ok(None);
        };
        let mut bytes = [0; 2 * HEADER];
        match std::io::Read::read(&mut &**socket, &mut bytes[frame.len()..]) {
            Ok(0) => return Err(Error::new(Status::ConnectionReset, "the connection ended")),
            Ok(len) => frame.extend_from_slice(&bytes[frame.len()..][..len]),
            Err(cause)
                if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(cause) => return Err(Error::os("use the connection", cause)),
        }
        let ([header, value], []) = frame.as_chunks() else { return Ok(None) };
        let (decoded, value) = (Frame::decode(*header), u64::from_le_bytes(*value));
        frame.clear();
        // No peer sends an `Ack` to a backup lane, so `Ack` stands for any malformed frame.
        Ok(Some((
            if let Some(Frame::Control(control)) = decoded { control } else { Control::Ack },
            value,
        )))
    }

    fn take_over(&mut self, restart: u64) -> Result<Takeover> {
        self.fail_over(None)?;
        let (Some(reader), Some(failover)) = (self.reader.take(), &mut self.failover) else {
            return Err(Status::ConnectionReset.into());
        };
        if let Some(cause) = failover.cause.take() {
            report(&cause);
        }
        let sender = failover.owner.take().ok_or(Status::ConnectionReset)?;
        Ok(Takeover { socket: reader.socket, sender, restart })
    }
}

impl<P: Primary> Backup for BackupLane<P> {
    fn begin(&mut self, session: &Session, is_near: bool) {
        self.primary.begin(session, is_near);
    }

    fn fail_over(&mut self, cause: Option<Error>) -> Result<()> {
        let may_be_death = |cause: &Error| {
            matches!(cause.status(), Status::EndpointTimeout | Status::ConnectionReset)
        };
        if let Some(cause) = &cause
            && !may_be_death(cause)
        {
            report(cause);
        }
        if self.failover.is_some() {
            return Ok(());
        }
        self.primary.set_socket(None);
        let why = "cannot fail over: the kernel refuses membarrier";
        let Replay(log) =
            self.primary.take_replay().ok_or_else(|| Error::new(Status::IoError, why))?;
        let (owner, mut visitor) = ucs::sync::biased(Sender::resuming(log));
        // If this fails the control connection is broken, which its reader finds out.
        if let Some(reader) = &self.reader {
            _ = visitor.resume(reader.socket.clone());
        }
        let (owner, cause) = (Some(owner), cause.filter(may_be_death));
        self.failover = Some(Box::new(Failover { visitor, owner, cause }));
        Ok(())
    }

    fn has_failed_over(&self) -> bool {
        self.failover.is_some()
    }

    fn next_event(&mut self) -> BackupEvent {
        let event = loop {
            break match self.read() {
                Ok(None) => return BackupEvent::Nothing,
                Ok(Some((Control::Park, _))) if self.has_failed_over() || P::NEEDS_CONNECTION => {
                    continue;
                }
                Ok(Some((Control::Park, _))) => BackupEvent::Park,
                Ok(Some((Control::Restart, count))) => self
                    .take_over(count)
                    .map_or_else(BackupEvent::End, |lane| BackupEvent::Takeover(Box::new(lane))),
                Ok(Some((Control::Goodbye, messages))) => {
                    self.primary.handle_goodbye(messages);
                    BackupEvent::End(Status::ConnectionReset.into())
                }
                Ok(Some(_)) => {
                    BackupEvent::End(Error::new(Status::IoError, "the peer sent a malformed frame"))
                }
                Err(error) => BackupEvent::Broken(error),
            };
        };
        self.reader = None;
        self.primary.set_socket(None);
        event
    }
}

impl<P: Primary> Repair for BackupLane<P> {
    fn resume(&mut self, socket: Arc<Socket>) -> Result<()> {
        if self.backup_lane().is_some() {
            self.reader = Some(Box::new(FrameReader { socket: socket.clone(), frame: Vec::new() }));
        }
        match &mut self.failover {
            Some(failover) => return failover.visitor.resume(socket),
            None if P::NEEDS_CONNECTION => self.primary.set_socket(Some(socket)),
            None => send_control(&socket, Control::Park, 0),
        }
        Ok(())
    }

    fn push(&mut self) -> bool {
        self.failover.as_mut().is_some_and(|failover| failover.visitor.push())
    }

    fn leave(&mut self, session: SessionId) -> Delivery {
        match &mut self.failover {
            Some(failover) => failover.visitor.leave(session),
            None => self.primary.leave(),
        }
    }

    fn has_peer_left(&mut self, session: SessionId) -> bool {
        self.failover.as_mut().is_some_and(|failover| failover.visitor.has_peer_left(session))
    }

    fn remainder(&mut self, limit: usize) -> Option<Vec<u8>> {
        self.failover.as_mut()?.visitor.remainder(limit)
    }

    fn backup_lane(&mut self) -> Option<&mut dyn Backup> {
        if self.failover.as_ref().is_none_or(|failover| failover.owner.is_some()) {
            Some(self)
        } else {
            None
        }
    }
}
