//! The adapter's event loop, and the client side of `inject` and `counters`.

use std::collections::HashMap;
use std::io::{Error, IoSlice, Result};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::signal::{Signal, kill};
use nix::sys::signalfd::SignalFd;
use nix::sys::socket::{
    self, AddressFamily, Backlog, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr, sockopt,
};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::unistd::Pid;
use zerocopy::{IntoBytes, TryFromBytes};

use crate::command::Answer;
use crate::fabric::{ContextId, Fabric};
use crate::wire::{self, Header, Kind};

const LISTENER: u64 = 0;
const SIGNALS: u64 = 1;
const TIMER: u64 = 2;
/// How many packets of one connection are taken before the others have their turn.
const BURST: usize = 64;

pub struct Server {
    epoll: Epoll,
    listener: OwnedFd,
    signals: SignalFd,
    timer: TimerFd,
    /// When the timer is set to fire.
    alarm: Option<Instant>,
    connections: HashMap<u64, OwnedFd>,
    last_token: u64,
    packet: Vec<u8>,
}

fn new_socket() -> Result<OwnedFd> {
    Ok(socket::socket(AddressFamily::Unix, SockType::SeqPacket, SockFlag::SOCK_CLOEXEC, None)?)
}

impl Server {
    pub fn new(path: &Path, signals: SignalFd) -> Result<Self> {
        let listener = new_socket()?;
        socket::bind(listener.as_raw_fd(), &UnixAddr::new(path)?)?;
        socket::listen(&listener, Backlog::MAXCONN)?;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&listener, EpollEvent::new(EpollFlags::EPOLLIN, LISTENER))?;
        epoll.add(&signals, EpollEvent::new(EpollFlags::EPOLLIN, SIGNALS))?;
        epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, TIMER))?;
        let (connections, packet) = (HashMap::new(), vec![0; wire::MAX_PACKET]);
        Ok(Self {
            epoll,
            listener,
            signals,
            timer,
            alarm: None,
            connections,
            last_token: TIMER,
            packet,
        })
    }

    /// Serves until the child ends.
    pub fn serve(&mut self, fabric: &mut Fabric, child: &mut Child) -> Result<ExitStatus> {
        let mut events = [EpollEvent::empty(); 64];
        loop {
            if let Some(due) =
                fabric.run_timers().filter(|&due| self.alarm.is_none_or(|alarm| due < alarm))
            {
                // A wait of zero would stop the timer.
                let wait =
                    due.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
                self.timer.set(Expiration::OneShot(wait.into()), TimerSetTimeFlags::empty())?;
                self.alarm = Some(due);
            }
            let ready = match self.epoll.wait(&mut events, EpollTimeout::NONE) {
                Err(Errno::EINTR) => 0,
                ready => ready?,
            };
            for event in &events[..ready] {
                match event.data() {
                    LISTENER => self.accept()?,
                    TIMER => self.alarm = None,
                    SIGNALS => {
                        let signal = self
                            .signals
                            .read_signal()?
                            .map(|info| Signal::try_from(info.ssi_signo as i32));
                        if let Some(status) = child.try_wait()? {
                            // A violation in the command's last stores counts too.
                            for token in Vec::from_iter(self.connections.keys().copied()) {
                                self.read(fabric, token, 1 << 16)?;
                            }
                            return Ok(status);
                        }
                        if let Some(signal) =
                            signal.transpose()?.filter(|&signal| signal != Signal::SIGCHLD)
                        {
                            kill(Pid::from_raw(child.id() as i32), signal)?;
                        }
                    }
                    token => self.read(fabric, token, BURST)?,
                }
            }
        }
    }

    fn accept(&mut self) -> Result<()> {
        let fd = socket::accept4(
            self.listener.as_raw_fd(),
            SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK,
        )?;
        // SAFETY: a new descriptor, which nothing else owns.
        let connection = unsafe { OwnedFd::from_raw_fd(fd) };
        self.last_token += 1;
        self.epoll.add(&connection, EpollEvent::new(EpollFlags::EPOLLIN, self.last_token))?;
        self.connections.insert(self.last_token, connection);
        Ok(())
    }

    fn read(&mut self, fabric: &mut Fabric, token: u64, most: usize) -> Result<()> {
        let context = ContextId(token);
        for _ in 0..most {
            let Some(connection) = self.connections.get(&token) else { break };
            let length =
                match socket::recv(connection.as_raw_fd(), &mut self.packet, MsgFlags::empty()) {
                    Err(Errno::EAGAIN) => break,
                    length => length.unwrap_or(0),
                };
            let Ok((header, body)) = Header::try_read_from_prefix(&self.packet[..length]) else {
                self.connections.remove(&token);
                fabric.close(context);
                break;
            };
            let text = || String::from_utf8_lossy(body);
            match header.kind {
                Kind::Open => {
                    let pid = Pid::from_raw(
                        socket::getsockopt(connection, sockopt::PeerCredentials)?.pid(),
                    );
                    answer(connection, fabric.open(context, pid, header.value as usize));
                }
                Kind::Counters => {
                    reply(connection, &[fabric.counters.to_string().as_bytes()], None)
                }
                Kind::Inject => {
                    let error = text().parse().and_then(|fault| fabric.inject(fault)).err();
                    reply(connection, &[error.unwrap_or_default().as_bytes()], None);
                }
                _ if !fabric.contexts.contains_key(&context) => {}
                Kind::Close => {
                    fabric.close(context);
                    answer(connection, Ok(Answer::default()));
                }
                Kind::Command => answer(connection, fabric.command(context, body)),
                Kind::Installed => fabric.installed(context, header.value as i32),
                Kind::Ring => fabric.ring(context, header, body),
                Kind::Copy => fabric.copied(context, body),
                Kind::Arm => fabric.arm(context, header.value, body),
                Kind::Irregular => fabric.irregular(context, header.page, &text()),
            }
        }
        Ok(())
    }
}

fn answer(connection: &OwnedFd, answer: std::result::Result<Answer, i32>) {
    let answer = answer.unwrap_or_else(Answer::failure);
    reply(connection, &[answer.reply.as_bytes(), &answer.response], answer.descriptor);
}

fn reply(connection: &OwnedFd, parts: &[&[u8]], descriptor: Option<OwnedFd>) {
    let parts = Vec::from_iter(parts.iter().map(|part| IoSlice::new(part)));
    let fds = descriptor.as_ref().map(|fd| [fd.as_raw_fd()]);
    let rights = fds.as_ref().map(|fds| ControlMessage::ScmRights(fds));
    if socket::sendmsg::<()>(
        connection.as_raw_fd(),
        &parts,
        rights.as_slice(),
        MsgFlags::MSG_NOSIGNAL,
        None,
    )
    .is_err()
    {
        // A client that still lives must not wait for ever.
        _ = socket::shutdown(connection.as_raw_fd(), socket::Shutdown::Both);
    }
}

/// Sends a request to the fabric that this process runs on. Returns the exit status.
pub fn ask(kind: Kind, text: &str) -> Result<u8> {
    let folder = std::env::var_os(wire::FABRIC)
        .ok_or(Error::other("this works only under rucx-adapter run"))?;
    let connection = new_socket()?;
    socket::connect(
        connection.as_raw_fd(),
        &UnixAddr::new(&Path::new(&folder).join(wire::SOCKET))?,
    )?;
    reply(&connection, &[Header { kind, value: 0, page: 0 }.as_bytes(), text.as_bytes()], None);
    let mut packet = vec![0; wire::MAX_PACKET];
    let length = socket::recv(connection.as_raw_fd(), &mut packet, MsgFlags::empty())?;
    let text = String::from_utf8_lossy(&packet[..length]);
    if kind == Kind::Inject && length > 0 {
        return Err(Error::other(text));
    }
    print!("{text}");
    Ok(0)
}
