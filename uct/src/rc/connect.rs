//! Agreeing on a lane's queues, on the service threads.
//!
//! Each side makes what the peer must know of on the ports of its [choice](super::choice), and tells
//! it in its [terms](super::terms). Messages take the way of the first rail. Before the lane is used,
//! the first side reads a word through each queue, so a way that the network does not carry is never
//! relied on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ucs::sync::lock;
use ucs::{Error, Result, Status};
use zerocopy::FromZeros;

use super::choice::Choice;
use super::contact::{Contact, Far, Seat};
use super::inlet::{Inlet, Share};
use super::queue::{UNCOUNTED, Wire};
use super::scout::watch;
use super::station::{Landing, Station};
use super::terms::{RailTerms, Terms};
use crate::link::{self, Repair};
use crate::verbs::queues::{Backend, Segment, Sends, Work};
use crate::verbs::sys::ibv_qp_cap;
use crate::verbs::{MAX_RAILS, Path, Port, Qp, warn_once, with_room};

/// What the receiving half of a lane with a queue pair of its own holds. That goes before its buffers.
pub(super) struct Own<B: Backend> {
    pub receives: Option<B::Receives>,
    pub qp: Arc<Qp>,
    _share: Share<B>,
}

/// Both halves of a new lane.
pub(crate) struct Opened<B: Backend> {
    /// The queue pairs of its messages and then of its rails, if it has any.
    pub(super) wires: Vec<Box<Wire<B>>>,
    pub(super) own: Option<Box<Own<B>>>,
    pub(super) inlet: Arc<Inlet<B>>,
    pub(super) first_packet: u32,
    /// A bit for each rail that failed its trial.
    pub(super) silent: u8,
    pub(super) contact: Arc<Contact<B>>,
    pub repair: Option<Box<dyn Repair>>,
}

/// This side of a rail, before it is connected.
struct Leg<B: Backend> {
    wire: Option<Box<Wire<B>>>,
    port: Port,
    terms: RailTerms,
}

/// This side of a lane.
pub(super) struct Proposal<B: Backend> {
    messages: Option<Box<Wire<B>>>,
    legs: Vec<Leg<B>>,
    own: Option<Box<Own<B>>>,
    inlet: Arc<Inlet<B>>,
    seat: Seat<B>,
    /// `None` on the side that answers.
    first_packet: Option<u32>,
}

/// A leg with its path, the peer's terms for it, and the index of the peer's end.
type Paired<'a, B> = (Leg<B>, Path, &'a RailTerms, usize);

fn malformed() -> Error {
    Error::new(Status::IoError, "the peer's queue pairs do not answer those that were offered")
}

impl<B: Backend> Station<B> {
    /// A queue pair that receives into `inlet`, or one for a rail. A dynamic transport has none.
    fn wire(&self, port: &Port, inlet: Option<&Inlet<B>>) -> Result<Option<Box<Wire<B>>>> {
        if B::IS_DYNAMIC {
            return Ok(None);
        }
        let (outlet, depth) = (self.outlet(port)?, self.depth(port));
        let srq = inlet.and_then(|inlet| Some(&inlet.shared.as_ref()?.1));
        let cap = ibv_qp_cap {
            max_send_wr: depth,
            max_recv_wr: if srq.is_some() { 0 } else { inlet.map_or(1, Inlet::buffers_of_a_lane) },
            max_send_sge: port.device.attributes.max_sge.clamp(1, 2) as u32,
            max_recv_sge: 1,
            max_inline_data: self.settings.inline.0 as u32,
        };
        let cqs = [
            &outlet.completions.cq,
            inlet.map_or(&outlet.completions.cq, |inlet| &inlet.completions.cq),
        ];
        let sends = with_room(|| B::send_queue(&outlet.doorbell, cqs, srq, cap))?;
        port.prepare(sends.qp())?;
        Ok(Some(Wire::new(sends, depth)))
    }

    fn leg(
        &self,
        Choice { port, ends, answers }: Choice,
        seat: usize,
        mark: u64,
    ) -> Result<Leg<B>> {
        let (wire, outlet) = (self.wire(&port, None)?, self.outlet(&port)?);
        let (words, key) = outlet.words(seat)?;
        words.revocations.store(mark, Ordering::Relaxed);
        words.mark.store(mark, Ordering::Release);
        let mut terms = RailTerms {
            words: std::ptr::from_ref(words).addr() as u64,
            key,
            end_count: ends.len() as u16,
            their_rail: answers.0 as u8,
            their_end: answers.1 as u8,
            ..RailTerms::new_zeroed()
        };
        for (index, end) in ends.into_iter().enumerate() {
            terms.ends[index] = end;
            terms.qps[index] = match &wire {
                Some(wire) => wire.number,
                None => self.inlet(&port)?.target(end, self.access_key)?,
            };
        }
        Ok(Leg { wire, port, terms })
    }

    pub fn propose(
        self: &Arc<Self>,
        choices: Vec<Choice>,
        offer: Option<&Terms>,
    ) -> Result<Proposal<B>> {
        let Some(Choice { port, .. }) = choices.first() else {
            let theirs = offer.and_then(|offer| offer.rails().first()?.ends().first());
            let why = theirs.map_or("no RDMA port is active".into(), |theirs| {
                format!("no active port leads to the peer's ({theirs}); check UCX_NET_DEVICES, UCX_IB_GID_INDEX and UCX_IB_PKEY")
            });
            return Err(Error::new(Status::Unreachable, why));
        };
        let (outlet, inlet) = (self.outlet(port)?, self.inlet(port)?);
        let share = inlet.claim()?;
        let messages = self.wire(port, Some(&inlet))?;
        let own = match messages.as_ref().map(|wire| wire.sends.qp().clone()) {
            Some(qp) => Some(Box::new(Own { receives: share.fill(&qp)?, qp, _share: share })),
            None => None,
        };
        let (seat, mark, mut legs) = (self.take_seat(&outlet)?, link::random()?, Vec::new());
        for choice in choices {
            match self.leg(choice, seat.number(), mark) {
                Ok(leg) => legs.push(leg),
                Err(error) if legs.is_empty() => return Err(error),
                Err(error) => {
                    warn_once("rail", format_args!("{error}; large messages take fewer rails"))
                }
            }
        }
        let first_packet =
            offer.is_none().then(link::random).transpose()?.map(|random| random as u32);
        Ok(Proposal { messages, legs, own, inlet, seat, first_packet })
    }
}

/// Whether the peer's mark comes back in time, through a queue pair or else through the port's scout.
fn passes_trial<B: Backend>(
    (wire, far): (Option<&mut Wire<B>>, &Far<B>),
    theirs: &Terms,
    patience: Option<Duration>,
) -> bool {
    let outlet = &far.way.outlet;
    let Some(wire) = wire else {
        let read =
            |scout| lock::<super::scout::Scout<B>>(scout).try_out(far, theirs.access_key, patience);
        return outlet.scout.as_ref().and_then(read) == Some(theirs.mark);
    };
    // The worker owns the completion queue, so this asks for no completion and watches the memory.
    let (landed, data) =
        (outlet.landed(Landing::Trial), [outlet.landing(Landing::Trial), Segment::NONE]);
    landed.store(!theirs.mark, Ordering::Release);
    // SAFETY: the queue is empty, and the outlet outlives it.
    unsafe {
        wire.sends.push(Work { id: UNCOUNTED, operation: far.read_mark(), data, is_inline: false })
    };
    let has_landed = || (landed.load(Ordering::Acquire) == theirs.mark).then_some(());
    let passes = wire.sends.ring(false).is_ok() && watch(patience, has_landed).is_some();
    if !passes {
        wire.sends.qp().stop();
    }
    passes
}

impl<B: Backend> Proposal<B> {
    pub fn terms(&self) -> Terms {
        let mut rails = [RailTerms::new_zeroed(); MAX_RAILS];
        rails.iter_mut().zip(&self.legs).for_each(|(terms, leg)| *terms = leg.terms);
        Terms {
            mark: self.seat.words().mark.load(Ordering::Relaxed),
            access_key: self.seat.station.access_key,
            seat: self.seat.name,
            first_packet: self.first_packet.unwrap_or(0),
            messages: self.messages.as_ref().map_or(0, |wire| wire.number),
            window: self.inlet.window as u16,
            rail_count: self.legs.len() as u16,
            rails,
        }
    }

    /// Each of this side's rails that the peer has too.
    fn pair_rails<'a>(&mut self, theirs: &'a Terms) -> Option<Vec<Paired<'a, B>>> {
        let join = |leg: Leg<B>, ours: u8, rail: &'a RailTerms, end: u8| {
            let (ours, end) = (*leg.terms.ends().get(usize::from(ours))?, usize::from(end));
            let path = Path { ours, theirs: *rail.ends().get(end)?, port: leg.port.clone() };
            Some((leg, path, rail, end))
        };
        let legs = std::mem::take(&mut self.legs).into_iter();
        if self.first_packet.is_none() {
            let answer = |leg: Leg<B>| {
                let RailTerms { their_rail, their_end, .. } = leg.terms;
                join(leg, 0, theirs.rails().get(usize::from(their_rail))?, their_end)
            };
            return legs.map(answer).collect();
        }
        let mut legs: Vec<_> = legs.map(Some).collect();
        theirs.rails().first().filter(|rail| rail.their_rail == 0)?;
        let answered = |rail: &'a RailTerms| {
            join(legs.get_mut(usize::from(rail.their_rail))?.take()?, rail.their_end, rail, 0)
        };
        theirs.rails().iter().map(answered).collect()
    }

    pub fn connect(mut self, theirs: &Terms) -> Result<Opened<B>> {
        /// A network that has failed one trial is likely to fail them all, and each holds up the
        /// service thread.
        static HAS_FAILED: AtomicBool = AtomicBool::new(false);
        let (first_packet, is_first) =
            (self.first_packet.unwrap_or(theirs.first_packet), self.first_packet.is_some());
        let paired = self.pair_rails(theirs).filter(|_| (2..1 << 15).contains(&theirs.window));
        let paired = paired.filter(|paired| !paired.is_empty()).ok_or_else(malformed)?;
        let divisor = if HAS_FAILED.load(Ordering::Relaxed) { 20 } else { 1 };
        let station = &self.seat.station;
        let patience = station.settings.trial_timeout.0.map(|time| time / divisor);
        let try_out = |wire: Option<&mut Wire<B>>, far: &Far<B>| {
            if !is_first || passes_trial((wire, far), theirs, patience) {
                return Ok(());
            }
            HAS_FAILED.store(true, Ordering::Relaxed);
            let why = format!(
                "no packet came back {}; compare UCX_NET_DEVICES, UCX_IB_GID_INDEX and UCX_IB_TRAFFIC_CLASS with the network's",
                far.way.path
            );
            Err(Error::new(Status::Unreachable, why))
        };
        let (mut wires, mut rails, mut silent) = (Vec::new(), Vec::new(), 0);
        for (index, (mut leg, path, terms, end)) in paired.into_iter().enumerate() {
            let (words, key, qp) = (terms.words.min(u64::MAX / 2), terms.key, terms.qps[end]);
            let far = Far { way: station.way(path)?, words, key, qp };
            if let Some(mut wire) = self.messages.take() {
                far.way.path.connect(wire.sends.qp(), theirs.messages, first_packet)?;
                try_out(Some(&mut wire), &far)?;
                wires.push(wire);
            }
            leg.wire
                .iter()
                .try_for_each(|wire| far.way.path.connect(wire.sends.qp(), qp, first_packet))?;
            match try_out(leg.wire.as_deref_mut(), &far) {
                Ok(()) => {}
                Err(error) if B::IS_DYNAMIC && index == 0 => return Err(error),
                Err(error) => {
                    warn_once("rail", format_args!("a rail is not used: {error}"));
                    silent |= 1 << index;
                }
            }
            wires.extend(leg.wire);
            rails.push(far);
        }
        if is_first && silent == 0 {
            HAS_FAILED.store(false, Ordering::Relaxed);
        }
        let (Self { own, inlet, seat, .. }, (probed, facts, session, link)) =
            (self, Default::default());
        let contact = Arc::new(Contact {
            seat,
            their_seat: theirs.seat,
            their_window: theirs.window,
            our_window: inlet.window as u16,
            their_mark: theirs.mark,
            access_key: theirs.access_key,
            rails: rails.into(),
            probed,
            facts,
            session,
            link,
        });
        Ok(Opened { wires, own, inlet, first_packet, silent, contact, repair: None })
    }
}
