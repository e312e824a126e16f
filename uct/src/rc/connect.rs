//! Agreeing on a lane's queue pairs, on the service threads.
//!
//! The side that speaks first offers a rail on each of its best ports, with the GIDs that it could
//! use there. The other answers each with the port and GID of its own that suit it best. Messages
//! take the way of the first rail. Before the lane is used, the first side reads a word through
//! each queue pair, so a way that the network does not carry is never relied on.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use socket2::Socket;
use ucs::{Error, Result, Status};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::Listed;
use super::queue::{Far, SLOT, UNCOUNTED, Wire, Words};
use super::station::{Inlet, Seat, Share, Station};
use crate::contract::{self, Completion};
use crate::link::{self, Introduction, LinkInfo, Network};
use crate::verbs::queues::{Backend, Segment, Sends, Work};
use crate::verbs::sys::ibv_qp_cap;
use crate::verbs::{End, Fit, MAX_RAILS, Path, Pinned, Port, warn_once, with_room};

/// The GIDs of a port that an offer lists.
const MAX_ENDS: usize = 6;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct QueueTerms {
    words: u64,
    mark: u64,
    qp: u32,
    key: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct RailTerms {
    queue: QueueTerms,
    ends: [End; MAX_ENDS],
    end_count: u32,
    /// In an answer: the offered rail that it joins, and the end of that.
    their_rail: u16,
    their_end: u16,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Terms {
    seat: u32,
    window: u32,
    /// In an offer: the number of the first packet.
    first_packet: u32,
    rail_count: u32,
    messages: QueueTerms,
    rails: [RailTerms; MAX_RAILS],
}

impl RailTerms {
    pub fn ends(&self) -> &[End] {
        &self.ends[..MAX_ENDS.min(self.end_count as usize)]
    }
}

impl Terms {
    pub fn rails(&self) -> &[RailTerms] {
        &self.rails[..MAX_RAILS.min(self.rail_count as usize)]
    }
}

/// A port on which to make a rail.
struct Choice {
    port: Port,
    ends: Vec<End>,
    /// The offered rail and end that it answers.
    answers: (usize, usize),
}

/// Both halves of a new lane.
pub(crate) struct Opened<B: Backend> {
    pub(super) messages: (Wire<B>, Far),
    /// Each with whether it passed its trial.
    pub(super) rails: Vec<(Wire<B>, Far, bool)>,
    pub(super) receives: Option<B::Receives>,
    pub(super) share: Share<B>,
    pub(super) seat: Seat,
    pub(super) their_seat: u32,
    pub(super) their_window: u32,
    pub(super) first_packet: u32,
    pub(super) socket: Arc<Socket>,
    pub(super) alive: Arc<AtomicBool>,
}

/// This side's queue pairs, before they are connected.
struct Proposal<B: Backend> {
    messages: Wire<B>,
    rails: Vec<(Wire<B>, Choice)>,
    receives: Option<B::Receives>,
    share: Share<B>,
    seat: Seat,
    /// `None` on the side that answers.
    first_packet: Option<u32>,
}

fn malformed() -> Error {
    Error::new(Status::IoError, "the peer's queue pairs do not answer those that were offered")
}

impl<B: Backend> Wire<B> {
    fn terms(&self) -> QueueTerms {
        let (words, mark) =
            (self.memory.start().addr() as u64, self.words().mark.load(Ordering::Relaxed));
        QueueTerms { words, mark, qp: self.sends.qp().number, key: self.memory.mr.rkey }
    }

    fn connect(&self, path: Path, theirs: &QueueTerms, first_packet: u32) -> Result<Far> {
        path.connect(self.sends.qp(), theirs.qp, first_packet)?;
        Ok(Far { path, qp: theirs.qp, words: theirs.words.min(u64::MAX / 2), key: theirs.key })
    }

    /// Whether the peer's mark comes back in time. The worker owns the completion queue, so this
    /// asks for no completion and watches the memory.
    fn passes_trial(&mut self, far: &Far, mark: u64, patience: Option<Duration>) -> bool {
        let (operation, echo) = self.echo(far);
        // SAFETY: the queue is empty, and the memory outlives it.
        unsafe {
            self.sends.push(Work {
                id: UNCOUNTED,
                operation,
                data: [echo, Segment::NONE],
                is_inline: false,
            })
        };
        let (is_posted, start) = (self.sends.ring(false).is_ok(), Instant::now());
        loop {
            let waited = start.elapsed();
            if self.words().echo.load(Ordering::Acquire) == mark {
                return true;
            } else if !is_posted || patience.is_some_and(|patience| waited > patience) {
                self.sends.qp().stop();
                return false;
            } else if waited > Duration::from_micros(30) {
                std::thread::sleep((waited / 4).min(Duration::from_millis(5)));
            }
        }
    }
}

impl<B: Backend> Station<B> {
    /// A queue pair that receives into `inlet`, or one for a rail.
    fn wire(&self, port: &Port, inlet: Option<&Inlet<B>>) -> Result<Wire<B>> {
        let (outlet, device) = (self.outlet(port)?, &port.device);
        let depth =
            1 << self.settings.send_queue.min(device.attributes.max_qp_wr as u32).max(2).ilog2();
        let srq = inlet.and_then(|inlet| Some(&inlet.shared.as_ref()?.1));
        let cap = ibv_qp_cap {
            max_send_wr: depth,
            max_recv_wr: if srq.is_some() { 0 } else { inlet.map_or(1, Inlet::buffers_of_a_lane) },
            max_send_sge: device.attributes.max_sge.clamp(1, 2) as u32,
            max_recv_sge: 1,
            max_inline_data: self.settings.inline.0 as u32,
        };
        let cqs = [
            &outlet.completions.cq,
            inlet.map_or(&outlet.completions.cq, |inlet| &inlet.completions.cq),
        ];
        let sends = with_room(|| B::send_queue(&outlet.doorbell, cqs, srq, cap))?;
        port.prepare(sends.qp())?;
        let memory = Pinned::exposed(&device.pd, size_of::<Words>() + depth as usize * SLOT)?;
        let wire = Wire { sends, memory, outlet, depth: depth as usize };
        wire.words().mark.store(link::random()?, Ordering::Release);
        Ok(wire)
    }

    fn choose_offer(&self) -> Vec<Choice> {
        let up = || self.ports.iter().filter(|port| !port.is_down());
        let is_like_best = |port: &&Port| {
            up().next().is_some_and(|best| {
                best.is_roce() == port.is_roce() && 2.0 * port.gigabits() > best.gigabits()
            })
        };
        let choice = |port: &Port| {
            let ends = port.gids.iter().take(MAX_ENDS).map(|gid| End::new(port, gid)).collect();
            Choice { port: port.clone(), ends, answers: (0, 0) }
        };
        up().filter(is_like_best).take(self.settings.rails.min(MAX_RAILS)).map(choice).collect()
    }

    fn choose_answer(&self, offer: &Terms, network: &Network) -> Vec<Choice> {
        let mut choices: Vec<Choice> = Vec::new();
        for (rail, offered) in offer.rails().iter().enumerate().take(self.settings.rails) {
            let is_free = |port: &&Port| {
                !port.is_down() && choices.iter().all(|taken| taken.port.name != port.name)
            };
            let mut candidates = Vec::new();
            for (their_end, theirs) in offered.ends().iter().enumerate() {
                let source = theirs.route_source();
                for (order, port) in self.ports.iter().filter(is_free).enumerate() {
                    for ours in port.gids.iter().map(|gid| End::new(port, gid)) {
                        let Some(fit) = ours.fit(port, theirs, source, network) else { continue };
                        // Among ports on the peer's subnet the nearest wins, whichever the route names.
                        let rank = (Reverse(fit.min(Fit::SameSubnet)), order, Reverse(fit));
                        let choice = Choice {
                            port: port.clone(),
                            ends: vec![ours],
                            answers: (rail, their_end),
                        };
                        candidates
                            .extend((rail == 0 || fit > Fit::Possible).then_some((rank, choice)));
                    }
                }
            }
            choices.extend(
                candidates.into_iter().min_by_key(|(rank, _)| *rank).map(|(_, choice)| choice),
            );
            if choices.is_empty() {
                break;
            }
        }
        choices
    }

    fn propose(&self, offer: Option<&Terms>, network: &Network) -> Result<Proposal<B>> {
        let choices =
            offer.map_or_else(|| self.choose_offer(), |offer| self.choose_answer(offer, network));
        let Some(Choice { port, .. }) = choices.first() else {
            let theirs = offer.and_then(|offer| offer.rails().first()?.ends().first());
            let why = theirs.map_or("no RDMA port is active".into(), |theirs| {
                format!("no active port leads to the peer's ({theirs}); check UCX_NET_DEVICES, UCX_IB_GID_INDEX and UCX_IB_PKEY")
            });
            return Err(Error::new(Status::Unreachable, why));
        };
        let share = self.inlet(port)?.claim()?;
        let messages = self.wire(port, Some(&share.inlet))?;
        let receives = share.fill(messages.sends.qp())?;
        let mut rails = Vec::new();
        for choice in choices {
            match self.wire(&choice.port, None) {
                Ok(wire) => rails.push((wire, choice)),
                Err(error) if rails.is_empty() => return Err(error),
                Err(error) => {
                    warn_once("rail", format_args!("{error}; large messages take fewer rails"))
                }
            }
        }
        let first_packet =
            offer.is_none().then(link::random).transpose()?.map(|random| random as u32);
        let seat = self.seats.take(messages.sends.qp().number);
        Ok(Proposal { messages, rails, receives, share, seat, first_packet })
    }
}

impl<B: Backend> Proposal<B> {
    fn terms(&self) -> Terms {
        let mut terms = Terms {
            seat: self.seat.number as u32,
            window: self.share.inlet.window,
            first_packet: self.first_packet.unwrap_or(0),
            rail_count: self.rails.len() as u32,
            messages: self.messages.terms(),
            ..Terms::new_zeroed()
        };
        for (terms, (wire, Choice { ends, answers, .. })) in terms.rails.iter_mut().zip(&self.rails)
        {
            terms.ends[..ends.len()].copy_from_slice(ends);
            (terms.queue, terms.end_count) = (wire.terms(), ends.len() as u32);
            (terms.their_rail, terms.their_end) = (answers.0 as u16, answers.1 as u16);
        }
        terms
    }

    /// Each of this side's rails that the peer has too, with its path and the peer's queue pair.
    fn pair_rails(&mut self, theirs: &Terms) -> Option<Vec<(Wire<B>, Path, QueueTerms)>> {
        let join =
            |(wire, choice): (Wire<B>, Choice), ours: usize, rail: &RailTerms, end: usize| {
                let path = Path {
                    ours: *choice.ends.get(ours)?,
                    theirs: *rail.ends().get(end)?,
                    port: choice.port,
                };
                Some((wire, path, rail.queue))
            };
        let ours = std::mem::take(&mut self.rails).into_iter();
        if self.first_packet.is_none() {
            let answer = |ours: (Wire<B>, Choice)| {
                let (rail, end) = ours.1.answers;
                join(ours, 0, theirs.rails().get(rail)?, end)
            };
            return ours.map(answer).collect();
        }
        let mut ours: Vec<_> = ours.map(Some).collect();
        theirs.rails().first().filter(|rail| rail.their_rail == 0)?;
        let answered = |rail: &RailTerms| {
            join(
                ours.get_mut(usize::from(rail.their_rail))?.take()?,
                rail.their_end.into(),
                rail,
                0,
            )
        };
        theirs.rails().iter().map(answered).collect()
    }

    fn connect(mut self, theirs: &Terms, link: LinkInfo) -> Result<Opened<B>> {
        /// A network that has failed one trial is likely to fail them all, and each holds up the
        /// service thread.
        static HAS_FAILED: AtomicBool = AtomicBool::new(false);
        let (first_packet, is_first) =
            (self.first_packet.unwrap_or(theirs.first_packet), self.first_packet.is_some());
        let paired = self.pair_rails(theirs).filter(|_| (2..1 << 15).contains(&theirs.window));
        let paired = paired.ok_or_else(malformed)?;
        let path = paired.first().ok_or_else(malformed)?.1.clone();
        let divisor = if HAS_FAILED.load(Ordering::Relaxed) { 20 } else { 1 };
        let patience = path.port.device.settings.trial_timeout.0.map(|time| time / divisor);
        let silent = |far: &Far| {
            HAS_FAILED.store(true, Ordering::Relaxed);
            let why = format!(
                "no packet came back {}; compare UCX_NET_DEVICES, UCX_IB_GID_INDEX and UCX_IB_TRAFFIC_CLASS with the network's",
                far.path
            );
            Error::new(Status::Unreachable, why)
        };
        let far = self.messages.connect(path, &theirs.messages, first_packet)?;
        if is_first && !self.messages.passes_trial(&far, theirs.messages.mark, patience) {
            return Err(silent(&far));
        }
        let mut rails = Vec::new();
        for (mut wire, path, theirs) in paired {
            let far = wire.connect(path, &theirs, first_packet)?;
            let works = !is_first || wire.passes_trial(&far, theirs.mark, patience);
            if !works {
                warn_once("rail", format_args!("a rail is not used: {}", silent(&far)));
            }
            rails.push((wire, far, works));
        }
        if is_first && rails.iter().all(|&(.., works)| works) {
            HAS_FAILED.store(false, Ordering::Relaxed);
        }
        let Self { messages, receives, share, seat, .. } = self;
        let (their_seat, their_window, LinkInfo { socket, alive, .. }) =
            (theirs.seat, theirs.window, link);
        Ok(Opened {
            messages: (messages, far),
            rails,
            receives,
            share,
            seat,
            their_seat,
            their_window,
            first_packet,
            socket,
            alive,
        })
    }
}

/// A station as the service thread uses it.
pub(super) struct Dock<B: Backend>(pub Arc<Station<B>>);

impl<B: Listed> contract::Port for Dock<B> {
    fn propose(
        &self,
        link: &LinkInfo,
        offer: Option<&Introduction>,
    ) -> Result<Option<(Introduction, Completion)>> {
        // Shared memory serves those that can meet over such a link.
        if link.is_local() {
            return Ok(None);
        }
        let warn = |error: &Error| {
            warn_once(
                error.status(),
                format_args!("{} is not used with some peers: {error}", B::NAME),
            );
        };
        let offer = offer.map(Introduction::read::<Terms>).transpose()?;
        let proposal = self.0.propose(offer.as_ref(), &link.network).inspect_err(warn)?;
        let (ours, link) = (Introduction::of(&proposal.terms()), link.clone());
        let complete = move |theirs: Introduction| {
            Ok(B::opened(proposal.connect(&theirs.read()?, link).inspect_err(warn)?.into()))
        };
        Ok(Some((ours, Box::new(complete))))
    }
}
