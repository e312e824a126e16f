//! The list of transports. A new one is added here and in a folder of its own.
//!
//! Lanes and interfaces are dispatched by `match` and by field, so the data path has no indirect call.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use ucs::config::{Config, Group, Table};
use ucs::{Error, Result, Status};

use crate::alternatives::Alternatives;
use crate::context::Devices;
use crate::contract::{Domain, Interface};
use crate::link::{self, Repair, SessionId};
use crate::mlx5::{Direct, Dynamic};
use crate::verbs::{self, Portable};
use crate::{
    Atomic, Board, Capabilities, Endpoint, Exposure, Handler, Pace, Posted, Reach, RemoteKey, Rest,
    Slot, Ticket, Token, cma, loopback, rc, selection, shm, tcp,
};

/// The settings of all transports, for [`Config::load`].
pub const SETTINGS: &[&Table] = &[
    selection::Settings::TABLE,
    link::Settings::TABLE,
    shm::Settings::TABLE,
    tcp::Settings::TABLE,
    verbs::Settings::TABLE,
    ucs::rcache::Settings::TABLE,
];

pub(crate) struct Transport {
    pub name: &'static str,
    /// Its name, or those of its [`Alternatives`], each with the others in `UCX_TLS` that select it.
    pub names: &'static [(&'static str, &'static [&'static str])],
    pub reach: Reach,
    /// It runs on RDMA devices, which most machines lack.
    pub needs_adapter: bool,
    pub open: fn(&Config, &Devices) -> Result<Arc<dyn Domain>>,
}

/// A transport's place in this table is its number in addresses and handshakes. Of those that need an
/// adapter, the preferred one comes first.
pub(crate) const TRANSPORTS: &[Transport] = &[
    Transport {
        name: "self",
        names: &[("self", &[])],
        reach: Reach::Worker,
        needs_adapter: false,
        open: loopback::open,
    },
    Transport {
        name: "shm",
        names: &[("shm", &["sm", "mm", "posix", "sysv"])],
        reach: Reach::Host,
        needs_adapter: false,
        open: shm::open,
    },
    Transport {
        name: "cma",
        names: &[("cma", &["sm", "shm"])],
        reach: Reach::Host,
        needs_adapter: false,
        open: cma::open,
    },
    Transport {
        name: "tcp",
        names: &[("tcp", &[])],
        reach: Reach::Network,
        needs_adapter: false,
        open: tcp::open,
    },
    Transport {
        name: "dc_mlx5",
        names: &[("dc_mlx5", &["ib", "dc", "dc_x"])],
        reach: Reach::Network,
        needs_adapter: true,
        open: open_dc,
    },
    Transport {
        name: "rc",
        names: &[("rc_mlx5", &["ib", "rc", "rc_x"]), ("rc_verbs", &["ib", "rc", "rc_v"])],
        reach: Reach::Network,
        needs_adapter: true,
        open: open_rc,
    },
];

fn open_dc(config: &Config, devices: &Devices) -> Result<Arc<dyn Domain>> {
    Ok(rc::domain::<Dynamic>(config, devices)?
        .unwrap_or_else(|| Arc::new(Alternatives(Vec::new()))))
}

fn open_rc(config: &Config, devices: &Devices) -> Result<Arc<dyn Domain>> {
    let adapters = devices.adapters(config)?;
    let both = [rc::domain::<Direct>(config, devices)?, rc::domain::<Portable>(config, devices)?];
    if both.iter().all(Option::is_none) && !adapters.devices.is_empty() {
        let why = "rc_mlx5 needs a ConnectX-4 or later and UCX_RC_SRQ_ENABLE=y; UCX_TLS=rc also allows rc_verbs";
        return Err(Error::new(Status::Unsupported, why));
    }
    Ok(Arc::new(Alternatives(both.into_iter().flatten().collect())))
}

/// Some of [`TRANSPORTS`], as a bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct TransportSet(pub u8);

impl TransportSet {
    pub const ALL: Self = Self(u8::MAX);

    pub fn contains(self, number: u8) -> bool {
        self.0.checked_shr(number.into()).is_some_and(|bits| bits & 1 != 0)
    }

    pub fn common(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Those that need an adapter.
    pub fn adapters(self) -> Self {
        self.members().filter(|(_, t)| t.needs_adapter).map(|(number, _)| number).collect()
    }

    pub fn reaches(self, reach: Reach) -> bool {
        self.members().any(|(_, transport)| transport.reach == reach)
    }

    pub fn with_reach(self, reach: Reach) -> Self {
        self.members().filter(|(_, t)| t.reach == reach).map(|(number, _)| number).collect()
    }

    fn members(self) -> impl Iterator<Item = (u8, &'static Transport)> {
        (0..).zip(TRANSPORTS).filter(move |&(number, _)| self.contains(number))
    }
}

impl FromIterator<u8> for TransportSet {
    fn from_iter<I: IntoIterator<Item = u8>>(numbers: I) -> Self {
        Self(numbers.into_iter().fold(0, |bits, number| bits | 1 << number))
    }
}

impl fmt::Display for TransportSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.members().map(|(_, transport)| transport.name).collect();
        f.write_str(&if names.is_empty() { "none".into() } else { names.join(",") })
    }
}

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

    /// The means to move the lane to a new link, if it depends on its link, or fails over to it.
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
    /// One of those that cross the network is in use. Until then, they cost a progress one test.
    uses_network: bool,
}

/// Runs a block for each interface on adapters that is open.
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
    pub fn adopt(&mut self, opened: Opened, session: &link::Session) -> Result<Lane> {
        let lane = match (opened, &mut *self) {
            (Opened::Shm(opened), Self { shm: Some(shm), .. }) => {
                Kind::Shm(shm.adopt(opened, session)?)
            }
            (Opened::Tcp(opened), Self { tcp: Some(tcp), .. }) => {
                Kind::Tcp(Box::new(tcp.adopt(opened, session)?))
            }
            (Opened::RcVerbs(opened), Self { rc_verbs: Some(rc), .. }) => {
                Kind::RcVerbs(rc.adopt(*opened, session)?)
            }
            (Opened::RcMlx5(opened), Self { rc_mlx5: Some(rc), .. }) => {
                Kind::RcMlx5(rc.adopt(*opened, session)?)
            }
            (Opened::DcMlx5(opened), Self { dc_mlx5: Some(dc), .. }) => {
                Kind::DcMlx5(dc.adopt(*opened, session)?)
            }
            (Opened::Cma(endpoint), _) => Kind::Cma(endpoint),
            _ => return Err(Status::Unreachable.into()),
        };
        self.review();
        Ok(Lane(lane))
    }

    fn review(&mut self) {
        self.uses_network = self.tcp.as_ref().is_some_and(|tcp| tcp.is_in_use());
        each_adapter!(self, interface => self.uses_network |= interface.is_in_use());
    }

    /// Whether one of them carries messages to other workers.
    pub fn carry_messages(&self) -> bool {
        // An adapter's comes with that of TCP.
        self.shm.is_some() || self.tcp.is_some()
    }

    /// Before the worker goes: gives what it has sent a bounded time to reach the peers' hosts.
    pub fn linger(&mut self) {
        each_adapter!(self, interface => interface.linger());
        self.tcp.iter_mut().for_each(tcp::Interface::linger);
    }

    /// The lane from the worker to itself, if that transport is open.
    pub fn adopt_loopback(&mut self, session: &link::Session) -> Option<Result<Lane>> {
        let endpoint = self.loopback.as_mut()?.connect(session);
        Some(endpoint.map(|endpoint| Lane(Kind::Loopback(endpoint))))
    }

    /// Says under which token the session's messages are delivered.
    pub fn name(&mut self, session: SessionId, token: Token) {
        each!(self, interface => interface.name(session, token));
    }

    /// Moves the session's lanes to the link that replaces their broken one.
    pub fn relink<H: Handler>(
        &mut self,
        session: SessionId,
        socket: Arc<socket2::Socket>,
        handler: &mut H,
    ) {
        if let Some(tcp) = &mut self.tcp {
            tcp.relink(session, socket, handler);
        }
    }

    /// Moves a session's messages from its adapter to the TCP lane that has taken over.
    pub fn divert<H: Handler>(
        &mut self,
        session: &link::Session,
        lane: tcp::Takeover,
        handler: &mut H,
    ) {
        let mut parts = self.tcp.as_mut().zip(Some(lane));
        let mut take_over = |token, delivered| {
            let (tcp, lane) = parts.take().ok_or(Status::Unreachable)?;
            tcp.take_over(lane, session, (token, delivered))
        };
        each_adapter!(self, interface => interface.divert(session.id, handler, &mut take_over));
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

/// Every peer pays for the largest variant. With a tag of its own, finding shm takes one comparison.
#[repr(u8)]
enum Kind {
    Shm(shm::Endpoint),
    Tcp(Box<tcp::Endpoint>),
    Cma(cma::Endpoint),
    Loopback(loopback::Endpoint),
    RcVerbs(rc::Endpoint<Portable>),
    RcMlx5(rc::Endpoint<Direct>),
    DcMlx5(rc::Endpoint<Dynamic>),
}

/// One transport's path to one peer.
pub struct Lane(Kind);

macro_rules! dispatch {
    ($kind:expr, $name:ident => $call:expr) => {
        match $kind {
            Kind::Shm($name) => $call,
            Kind::Tcp($name) => $call,
            Kind::Cma($name) => $call,
            Kind::Loopback($name) => $call,
            Kind::RcVerbs($name) => $call,
            Kind::RcMlx5($name) => $call,
            Kind::DcMlx5($name) => $call,
        }
    };
}

impl Lane {
    /// Sends like [`Endpoint::send`] if that takes only a few stores, and otherwise does nothing and
    /// returns false. A caller that tries this first keeps its own fast path free of calls.
    #[inline(always)]
    pub fn send_inline(&mut self, id: u8, len: usize, pack: impl FnOnce(&mut Slot<'_>)) -> bool {
        match &mut self.0 {
            Kind::Shm(endpoint) => endpoint.send_inline(id, len, pack),
            Kind::RcMlx5(endpoint) => endpoint.send_inline(id, len, pack),
            Kind::DcMlx5(endpoint) => endpoint.send_inline(id, len, pack),
            _ => false,
        }
    }

    /// Whether [`send_inline`](Self::send_inline) makes no call either.
    #[inline(always)]
    pub fn is_light(&self) -> bool {
        matches!(self.0, Kind::Shm(_))
    }

    /// Whether [`send_express`](Self::send_express) never makes a call, and so needs few registers.
    #[inline(always)]
    pub fn is_straight(&self) -> bool {
        matches!(self.0, Kind::RcMlx5(_))
    }

    /// The longest message of [`send_express`](Self::send_express).
    pub const MAX_EXPRESS: usize = 24;

    /// The usual case of [`send_inline`](Self::send_inline) on a lane that is not
    /// [light](Self::is_light), without the call. It may refuse what that would take.
    ///
    /// # Safety
    /// The length is within the limit. This call is not inside another on the worker or one of its
    /// lanes, and `pack` makes none.
    #[inline(always)]
    pub unsafe fn send_express(
        &mut self,
        id: u8,
        len: usize,
        pack: impl FnOnce(&mut Slot<'_>),
    ) -> bool {
        // SAFETY: the caller's promise.
        unsafe {
            match &mut self.0 {
                Kind::RcMlx5(endpoint) => endpoint.send_express(id, len, pack),
                Kind::DcMlx5(endpoint) => endpoint.send_express(id, len, pack),
                _ => false,
            }
        }
    }
}

impl Endpoint for Lane {
    #[inline]
    fn capabilities(&self) -> &Capabilities {
        dispatch!(&self.0, lane => lane.capabilities())
    }

    #[inline(always)]
    fn send(
        &mut self,
        id: u8,
        capacity: usize,
        pace: Pace,
        pack: impl FnOnce(&mut Slot<'_>),
    ) -> Result<Posted, Status> {
        dispatch!(&mut self.0, lane => lane.send(id, capacity, pace, pack))
    }

    unsafe fn send_zero_copy(
        &mut self,
        id: u8,
        header: &[u8],
        payload: *const [u8],
    ) -> Result<Posted, Status> {
        // SAFETY: the caller's promise.
        unsafe { dispatch!(&mut self.0, lane => lane.send_zero_copy(id, header, payload)) }
    }

    #[inline]
    unsafe fn put(
        &mut self,
        source: *const [u8],
        target: u64,
        key: Option<&RemoteKey>,
    ) -> Result<Posted, Status> {
        // SAFETY: the caller's promise.
        unsafe { dispatch!(&mut self.0, lane => lane.put(source, target, key)) }
    }

    #[inline]
    unsafe fn get(
        &mut self,
        target: *mut [u8],
        source: u64,
        key: Option<&RemoteKey>,
    ) -> Result<Posted, Status> {
        // SAFETY: the caller's promise.
        unsafe { dispatch!(&mut self.0, lane => lane.get(target, source, key)) }
    }

    #[inline]
    unsafe fn atomic(
        &mut self,
        atomic: Atomic,
        target: u64,
        key: &RemoteKey,
        result: *mut u64,
    ) -> Result<Posted, Status> {
        // SAFETY: the caller's promise.
        unsafe { dispatch!(&mut self.0, lane => lane.atomic(atomic, target, key, result)) }
    }

    fn attach(&mut self, key: &mut RemoteKey) -> Result<()> {
        dispatch!(&mut self.0, lane => lane.attach(key))
    }

    unsafe fn expose(&mut self, memory: *const [u8]) -> Result<Exposure, Status> {
        // SAFETY: the caller's promise.
        unsafe { dispatch!(&mut self.0, lane => lane.expose(memory)) }
    }

    fn surcharge(&self, memory: *const [u8], is_exposed: bool) -> Option<crate::Costs> {
        dispatch!(&self.0, lane => lane.surcharge(memory, is_exposed))
    }

    fn revoke(&mut self, count: u64) {
        dispatch!(&mut self.0, lane => lane.revoke(count))
    }

    fn revocations(&self) -> Option<u64> {
        dispatch!(&self.0, lane => lane.revocations())
    }

    #[inline(always)]
    fn anticipate_reply(&self) {
        dispatch!(&self.0, lane => lane.anticipate_reply())
    }

    #[inline]
    fn fence(&mut self) {
        dispatch!(&mut self.0, lane => lane.fence())
    }

    fn flush(&mut self) -> Posted {
        dispatch!(&mut self.0, lane => lane.flush())
    }

    #[inline]
    fn is_complete(&mut self, ticket: Ticket) -> bool {
        dispatch!(&mut self.0, lane => lane.is_complete(ticket))
    }

    fn outcome(&mut self, ticket: Ticket) -> Result<(), Status> {
        dispatch!(&mut self.0, lane => lane.outcome(ticket))
    }

    fn detach(&mut self) {
        dispatch!(&mut self.0, lane => lane.detach())
    }

    fn arm(&mut self) -> Rest {
        dispatch!(&mut self.0, lane => lane.arm())
    }

    fn trim(&mut self) {
        dispatch!(&mut self.0, lane => lane.trim())
    }

    #[inline]
    fn board(&self) -> Option<Board<'_>> {
        dispatch!(&self.0, lane => lane.board())
    }

    fn is_alive(&self) -> bool {
        dispatch!(&self.0, lane => lane.is_alive())
    }

    fn replayed(&mut self) -> u64 {
        dispatch!(&mut self.0, lane => lane.replayed())
    }
}

impl fmt::Debug for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lane({})", self.capabilities().transport)
    }
}
