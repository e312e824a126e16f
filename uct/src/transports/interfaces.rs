//! The receiving sides of all transports in one worker, and the new lanes that they adopt.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use ucs::{Result, Status};

use super::lane::{AnyLane, Lane};
use crate::cm::{self, Goodbye, Repair, SessionId};
use crate::contract::Interface;
use crate::mlx5::{Direct, Dynamic};
use crate::verbs::Portable;
use crate::{Handler, PeerId, Rest, Token, cma, loopback, rc, shm, tcp};

/// A lane that the service thread has agreed on, on its way to the worker.
pub(crate) enum Opened {
    Shm(shm::Opened),
    Cma(cma::Endpoint),
    Tcp(tcp::Opened),
    RcVerbs(Box<rc::Opened<Portable>>),
    RcMlx5(Box<rc::Opened<Direct>>),
    DcMlx5(Box<rc::Opened<Dynamic>>),
}

macro_rules! list {
    ($backend:ty, $field:ident, $variant:ident) => {
        impl rc::Listed for $backend {
            fn interface(interfaces: &mut Interfaces) -> &mut Option<Box<rc::Interface<Self>>> {
                &mut interfaces.$field
            }

            fn opened(opened: Box<rc::Opened<Self>>) -> Opened {
                Opened::$variant(opened)
            }
        }
    };
}

list!(Portable, rc_verbs, RcVerbs);
list!(Direct, rc_mlx5, RcMlx5);
list!(Dynamic, dc_mlx5, DcMlx5);

impl Opened {
    pub fn carries_messages(&self) -> bool {
        !matches!(self, Self::Cma(_))
    }

    /// The means to say goodbye when the process exits, if the lane has no [`Repair`] to do that.
    pub fn goodbye(&self) -> Option<Goodbye> {
        if let Self::Shm(opened) = self { Some(opened.goodbye()) } else { None }
    }

    /// The means to move the lane to a new control connection, if it depends on its control
    /// connection, or fails over to it.
    pub fn take_repair(&mut self) -> Option<Box<dyn Repair>> {
        match self {
            Self::Tcp(opened) => opened.take_repair(),
            Self::RcVerbs(opened) => opened.repair.take(),
            Self::RcMlx5(opened) => opened.repair.take(),
            Self::DcMlx5(opened) => opened.repair.take(),
            Self::Shm(_) | Self::Cma(_) => None,
        }
    }
}

/// The interfaces of one worker.
#[derive(Default)]
pub(crate) struct Interfaces {
    pub loopback: Option<loopback::Interface>,
    pub shm: Option<shm::Interface>,
    pub tcp: Option<tcp::Interface>,
    pub dc_mlx5: Option<Box<rc::Interface<Dynamic>>>,
    pub rc_mlx5: Option<Box<rc::Interface<Direct>>>,
    pub rc_verbs: Option<Box<rc::Interface<Portable>>>,
    /// An interface that crosses the network is in use. Until one is, those interfaces cost each
    /// progress only the test of this flag.
    uses_network: bool,
}

/// Runs a block for each RDMA interface that is open.
macro_rules! each_adapter {
    ($interfaces:expr, $name:ident => $body:expr) => {
        if let Some($name) = &mut $interfaces.dc_mlx5 {
            $body;
        }
        if let Some($name) = &mut $interfaces.rc_mlx5 {
            $body;
        }
        if let Some($name) = &mut $interfaces.rc_verbs {
            $body;
        }
    };
}

/// Runs a block for each interface that is open.
macro_rules! each {
    ($interfaces:expr, $name:ident => $body:expr) => {
        if let Some($name) = &mut $interfaces.shm {
            $body;
        }
        if let Some($name) = &mut $interfaces.tcp {
            $body;
        }
        each_adapter!($interfaces, $name => $body);
        if let Some($name) = &mut $interfaces.loopback {
            $body;
        }
    };
}

impl Interfaces {
    /// Gives the receiving half of a lane to its interface, and returns the sending half.
    pub fn adopt(&mut self, opened: Opened, session: &cm::Session) -> Result<Lane> {
        let lane = match (opened, &mut *self) {
            (Opened::Shm(opened), Self { shm: Some(shm), .. }) => {
                AnyLane::Shm(shm.adopt(opened, session)?)
            }
            (Opened::Tcp(opened), Self { tcp: Some(tcp), .. }) => {
                AnyLane::Tcp(Box::new(tcp.adopt(opened, session)?))
            }
            (Opened::RcVerbs(opened), Self { rc_verbs: Some(rc), .. }) => {
                AnyLane::RcVerbs(rc.adopt(*opened, session)?)
            }
            (Opened::RcMlx5(opened), Self { rc_mlx5: Some(rc), .. }) => {
                AnyLane::RcMlx5(rc.adopt(*opened, session)?)
            }
            (Opened::DcMlx5(opened), Self { dc_mlx5: Some(dc), .. }) => {
                AnyLane::DcMlx5(dc.adopt(*opened, session)?)
            }
            (Opened::Cma(endpoint), _) => AnyLane::Cma(endpoint),
            _ => return Err(Status::Unreachable.into()),
        };
        self.review();
        Ok(Lane(lane))
    }

    fn review(&mut self) {
        self.uses_network = self.tcp.as_ref().is_some_and(|tcp| tcp.is_in_use());
        each_adapter!(self, interface => self.uses_network |= interface.is_in_use());
    }

    /// Whether any interface carries messages to other workers.
    pub fn carry_messages(&self) -> bool {
        // An RDMA interface is always opened together with the TCP interface.
        self.shm.is_some() || self.tcp.is_some()
    }

    /// Called before the worker is dropped. Starts to flush the RDMA lanes, and returns the peers
    /// whose hosts lack some of what was sent over TCP.
    pub fn linger(&mut self) -> Vec<PeerId> {
        each_adapter!(self, interface => interface.linger());
        self.tcp.as_mut().map(tcp::Interface::undelivered).unwrap_or_default()
    }

    /// The lane from the worker to itself, if that transport is open.
    pub fn adopt_loopback(&mut self, session: &cm::Session) -> Option<Result<Lane>> {
        let endpoint = self.loopback.as_mut()?.connect(session);
        Some(endpoint.map(|endpoint| Lane(AnyLane::Loopback(endpoint))))
    }

    /// Sets the token with which the session's messages are delivered.
    pub fn name(&mut self, session: SessionId, token: Token) {
        each!(self, interface => interface.name(session, token));
    }

    /// Moves the session's lanes to the control connection that replaces their broken one.
    pub fn reconnect<H: Handler>(
        &mut self,
        session: SessionId,
        socket: Arc<socket2::Socket>,
        handler: &mut H,
    ) {
        if let Some(tcp) = &mut self.tcp {
            tcp.reconnect(session, socket, handler);
        }
    }

    /// Moves a session's messages from its adapter to the TCP lane that has taken over.
    pub fn fail_over<H: Handler>(
        &mut self,
        session: &cm::Session,
        lane: tcp::Takeover,
        handler: &mut H,
    ) {
        let mut parts = self.tcp.as_mut().zip(Some(lane));
        let mut take_over = |token, delivered| {
            let (tcp, lane) = parts.take().ok_or(Status::Unreachable)?;
            tcp.take_over(lane, session, (token, delivered))
        };
        each_adapter!(self, interface => interface.fail_over(session.id, handler, &mut take_over));
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let shm = self.shm.as_ref().and_then(Interface::descriptor);
        let rc_verbs = self.rc_verbs.as_deref().and_then(Interface::descriptor);
        let rc_mlx5 = self.rc_mlx5.as_deref().and_then(Interface::descriptor);
        let tcp = self.tcp.as_ref().and_then(Interface::descriptor);
        let dc_mlx5 = self.dc_mlx5.as_deref().and_then(Interface::descriptor);
        [shm, tcp, dc_mlx5, rc_mlx5, rc_verbs].into_iter().flatten()
    }
}

impl Interface for Interfaces {
    #[inline(always)]
    fn progress<H: Handler>(&mut self, handler: &mut H) -> usize {
        let mut events = 0;
        if let Some(shm) = &mut self.shm {
            events += shm.progress(handler);
        }
        if self.uses_network {
            if let Some(tcp) = &mut self.tcp {
                events += tcp.progress(handler);
            }
            each_adapter!(self, interface => if interface.is_in_use() {
                events += interface.progress(handler);
            });
        }
        if let Some(loopback) = &mut self.loopback {
            events += loopback.progress(handler);
        }
        events
    }

    fn tick(&mut self) {
        each!(self, interface => interface.tick());
        self.review();
    }

    fn arm(&mut self) -> Rest {
        let mut rest = Rest::Yes;
        each!(self, interface => rest = rest.min(interface.arm()));
        rest
    }

    fn drain<H: Handler>(&mut self, session: SessionId, handler: &mut H) -> bool {
        let mut goodbye = false;
        each!(self, interface => goodbye |= interface.drain(session, handler));
        goodbye
    }

    fn close(&mut self, session: SessionId) {
        each!(self, interface => interface.close(session));
    }
}
