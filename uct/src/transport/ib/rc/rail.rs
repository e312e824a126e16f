//! A rail: a queue pair for accesses, and how it comes back after it has failed.
//!
//! ```text
//!  Up ── a fault, or the peer's Stopped ──► Stopped ── both have stopped, ──► Ready ── so is the peer ──► Up
//!                                                      and no work is left
//! ```
//!
//! Neither end is connected again before the other has stopped, so no old packet meets a new
//! connection. A rail whose packets get no answer, or whose work keeps failing, is given up. All
//! its work asks for a completion when it is rung, so a rail that has stopped is sure to become
//! idle.
//!
//! A rail that was given up for lack of an answer is tried again after a pause, when its lane is next
//! in use. The two `Dead` messages stand for `Stopped`, and each end then passes a *trial*, a read that
//! nothing waits for, before it is up.
//!
//! A dynamic rail stops only at the end that failed, and is up again once it has given back its
//! initiator. It is not tried again, since the trials of many peers could hold all initiators.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ucs::Status;
use ucs::rcache::{Access as Rights, Lease};

use super::header::MessageKind;
use super::messages::Messages;
use super::queue::{Destination, Entry, Purpose, Queue};
use super::shared_lane::SharedLane;
use super::tx_context::{TxContext, TxContexts};
use crate::api::memory::DeviceMemory;
use crate::api::{Payload, PeerId, UnlandedPut, warn_once};
use crate::transport::ib::verbs::{Backend, Fault, Mr, Operation, Sends};

/// After this many faults in a row, other than refused keys, a rail is given up.
const MOST_FAULTS: u8 = 3;
/// The pause before a rail is first tried again, and how often later losses double that.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MOST_DOUBLINGS: u8 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Up,
    Stopped,
    Ready,
    /// Both ends are connected again after the rail was given up, and no packet has come back yet.
    Trial,
    Dead,
}

pub(super) struct Rail<B: Backend> {
    pub queue: Queue<B>,
    /// The rail's position among those of its lane.
    index: u8,
    state: State,
    /// The state that the peer last reported for its end.
    theirs: State,
    /// The rail has posted an RDMA write since the last flush.
    pub has_written: bool,
    /// The peer refused the key of a write or an atomic, and so has carried out nothing that came
    /// after it.
    was_refused: bool,
    /// The number of faults since an access last succeeded.
    faults: u8,
    /// The rail is being tried again, so its queue holds nothing but the trial's read.
    is_on_trial: bool,
    /// When it is tried again, and how often that pause has doubled.
    retry_at: Option<Instant>,
    doublings: u8,
    first_packet: u32,
    /// The puts that were reported done and that a failure has held back.
    unlanded: VecDeque<(Destination, Vec<u8>)>,
}

impl<B: Backend> Rail<B> {
    /// `dead` and `written` have a bit for each rail of the lane.
    pub fn new(queue: Queue<B>, index: u8, first_packet: u32, [dead, written]: [u8; 2]) -> Self {
        Self {
            queue,
            index,
            state: if dead >> index & 1 != 0 { State::Dead } else { State::Up },
            theirs: State::Up,
            has_written: written >> index & 1 != 0,
            was_refused: false,
            faults: 0,
            is_on_trial: false,
            retry_at: None,
            doublings: 0,
            first_packet,
            unlanded: VecDeque::new(),
        }
    }

    pub fn is_up(&self) -> bool {
        self.state == State::Up
    }

    pub fn is_dead(&self) -> bool {
        self.state == State::Dead
    }

    /// Whether no work is outstanding but a trial.
    pub fn is_idle(&self) -> bool {
        self.queue.is_idle() || self.is_on_trial
    }

    pub fn has_backlog(&self) -> bool {
        !self.unlanded.is_empty()
    }

    pub fn take_unlanded(&mut self) -> impl Iterator<Item = UnlandedPut> {
        let put =
            |(Destination { region, address, .. }, bytes)| UnlandedPut { region, address, bytes };
        self.unlanded.drain(..).map(put)
    }

    /// Keeps a put that was reported done, to post it again or to hand it back.
    pub fn hold_back(&mut self, to: Destination, bytes: Vec<u8>) {
        self.unlanded.push_back((to, bytes));
    }

    /// Even an inline put is copied, so that it can be posted again after the rail has failed. It shares no
    /// completion with later ones, since until its own comes, a failure would have it written twice.
    ///
    /// # Safety
    /// The source is no longer than a segment.
    pub unsafe fn push_copied_put(
        &mut self,
        tx_contexts: &mut TxContexts<B>,
        source: Payload<'_>,
        to @ Destination { address, rkey, .. }: Destination,
    ) -> Result<(), Status> {
        let write = Operation::Write { address: rkey.shift.apply(address), key: rkey.key };
        let work = (write, source.len(), Purpose::CopiedPut(to));
        let tx_context = &mut tx_contexts[self.queue.tx_context];
        // SAFETY: the source is no longer than a segment, as this function requires.
        unsafe { self.queue.push_buffered(tx_context, work, |slot| slot.push_payload(source)) }?;
        self.has_written = true;
        Ok(())
    }

    pub fn register(&self, memory: *const [u8], rights: Rights) -> Result<Lease<Mr>, Status> {
        let start = memory.cast::<u8>().expose_provenance();
        let cache = &self.queue.path().port.device.cache;
        cache.get(start..start + memory.len(), rights).map_err(|error| {
            warn_once("buffer", format_args!("{error}; such data is copied through messages"));
            Status::Unsupported
        })
    }

    pub fn register_device(
        &self,
        memory: &DeviceMemory,
        rights: Rights,
    ) -> Result<Lease<Mr>, Status> {
        let device = &self.queue.path().port.device;
        let lease =
            device.may_reach_gpus().then(|| device.gpudirect.get(&device.cache, memory, rights));
        lease.and_then(Result::ok).ok_or(Status::Unsupported)
    }

    pub fn closeness_to(&self, memory: &DeviceMemory) -> usize {
        self.queue.path().port.device.closeness_to(memory.accelerator, memory.gpu)
    }

    fn stop(&mut self, messages: &mut Messages) {
        if matches!(self.state, State::Up | State::Trial) {
            self.queue.stop();
            self.state = State::Stopped;
            if !B::IS_DYNAMIC {
                messages.queue_control(MessageKind::Stopped, self.index.into());
            }
        }
    }

    pub fn give_up(&mut self, messages: &mut Messages) {
        if std::mem::replace(&mut self.state, State::Dead) != State::Dead {
            self.queue.stop();
            messages.queue_control(MessageKind::Dead, self.index.into());
            // Only a `Ready` behind the peer's `Dead` asks for a trial.
            if self.theirs == State::Ready {
                self.theirs = State::Stopped;
            }
        }
    }

    /// Gives the rail up without telling the peer, and returns its outstanding requests.
    pub fn retire(&mut self, tx_context: &mut TxContext<B>) -> VecDeque<Entry> {
        self.state = State::Dead;
        self.queue.retire(tx_context)
    }

    /// Handles the peer's header-only message about the rail. Returns false if it violates the
    /// protocol.
    #[cold]
    pub fn handle_message(&mut self, kind: MessageKind, messages: &mut Messages) -> bool {
        match (kind, self.theirs, self.state) {
            (MessageKind::Dead, ..) => {
                self.theirs = State::Dead;
                self.give_up(messages);
            }
            (MessageKind::Ready, State::Dead, State::Dead) => self.theirs = State::Ready,
            // The peer sent this before it learned that the rail was given up.
            (.., State::Dead) => {}
            _ if B::IS_DYNAMIC => return false,
            (MessageKind::Stopped, State::Up, _) => {
                self.theirs = State::Stopped;
                self.stop(messages);
            }
            (MessageKind::Ready, State::Stopped, State::Ready) => self.resume(),
            (MessageKind::Ready, State::Stopped, _) => self.theirs = State::Ready,
            _ => return false,
        }
        true
    }

    /// Both ends are connected.
    fn resume(&mut self) {
        self.state = if self.is_on_trial { State::Trial } else { State::Up };
        self.theirs = State::Up;
    }

    /// Brings a rail back once it is idle, and posts the puts that it has held back. If it was given
    /// up, it moves those to `returned`.
    #[inline]
    pub fn pump(
        &mut self,
        tx_contexts: &mut TxContexts<B>,
        (messages, returned): (&mut Messages, &mut Vec<UnlandedPut>),
        shared: &SharedLane<B>,
    ) {
        if !self.is_up() && self.queue.is_idle() {
            self.recover(&mut tx_contexts[self.queue.tx_context], messages, shared);
            if self.is_dead() || self.is_on_trial {
                returned.extend(self.take_unlanded());
            }
        }
        while self.is_up()
            && let Some((to, bytes)) = self.unlanded.pop_front()
        {
            // SAFETY: the bytes are a vector's, and came from a buffer of at most a segment.
            if unsafe { self.push_copied_put(tx_contexts, bytes[..].into(), to) }.is_err() {
                return self.unlanded.push_front((to, bytes));
            }
        }
    }

    #[cold]
    fn recover(
        &mut self,
        tx_context: &mut TxContext<B>,
        messages: &mut Messages,
        shared: &SharedLane<B>,
    ) {
        if self.is_dead() && self.is_retry_due() {
            (self.state, self.is_on_trial, self.retry_at) = (State::Stopped, true, None);
            if self.theirs == State::Dead {
                self.theirs = State::Stopped;
            }
        }
        if self.state == State::Stopped && B::IS_DYNAMIC {
            self.queue.end_turn(tx_context);
            (self.state, self.was_refused) = (State::Up, false);
        } else if self.state == State::Stopped && self.theirs != State::Up {
            self.reconnect(messages, shared.peer());
        }
        if self.state == State::Trial {
            self.queue.push_flush_read(tx_context);
        }
    }

    /// Whether the peer tries again a rail that both have given up, or this side's pause is over.
    fn is_retry_due(&self) -> bool {
        let is_over = || self.retry_at.is_some_and(|at| at <= Instant::now());
        let is_peer_ready = self.theirs == State::Ready;
        !B::IS_DYNAMIC
            && (is_peer_ready
                || self.theirs == State::Dead && is_over() && !self.queue.path().port.is_down())
    }

    #[cold]
    fn reconnect(&mut self, messages: &mut Messages, peer: PeerId) {
        let Queue { queue_pair: Some(queue_pair), remote, .. } = &mut self.queue else { return };
        // Both ends add the same step, to reach packet sequence numbers that the old connection is
        // unlikely to have used.
        self.first_packet = self.first_packet.wrapping_add(0x5b_7a91);
        let (path, qp) = (&remote.resolved.path, queue_pair.sends.qp());
        if let Err(error) = path.reconnect(qp, remote.qp, self.first_packet) {
            ucs::warn!("a rail to {peer} is given up: {error}");
            return self.give_up(messages);
        }
        queue_pair.sends.reset();
        (self.state, self.was_refused) = (State::Ready, false);
        if self.theirs == State::Ready {
            self.resume();
        }
        messages.queue_control(MessageKind::Ready, self.index.into());
    }

    /// Counts the oldest request as complete, and returns its entry.
    #[inline]
    pub fn pop(&mut self, tx_context: &mut TxContext<B>, has_succeeded: bool) -> Option<Entry> {
        let entry = self.queue.pop(tx_context)?;
        if has_succeeded && !matches!(entry.purpose, Purpose::Control) {
            self.faults = 0;
        } else if has_succeeded && self.state == State::Trial {
            (self.state, self.is_on_trial, self.faults) = (State::Up, false, 0);
            ucs::info!("a rail on {} is in use again", self.queue.path().port.name);
        }
        Some(entry)
    }

    /// Deals with the failure of the oldest request, and returns that request's status. With a
    /// `peer`, it warns of the failure, once for each kind.
    #[cold]
    pub fn fail(&mut self, fault: Fault, messages: &mut Messages, peer: Option<PeerId>) -> Status {
        if let Some(peer) = peer.filter(|_| !fault.is_flush() && !self.is_on_trial) {
            let (port, what) =
                (&self.queue.path().port.name, self.queue.oldest().map(|it| it.what));
            let kind = format_args!("{peer} {port} {what:?} {}", fault.status);
            warn_once(kind, self.queue.explain(fault, peer, 0));
        }
        let status =
            if fault.is_flush() && self.was_refused { Status::Canceled } else { fault.status() };
        // A refused read proves nothing: it may lose its region after later work has run.
        self.was_refused |= fault.is_refusal() && self.queue.oldest().is_some_and(|it| !it.is_read);
        self.faults = self.faults.saturating_add((!fault.is_flush() && !fault.is_refusal()).into());
        let is_lost = status == Status::EndpointTimeout || self.is_on_trial && !fault.is_flush();
        if is_lost {
            self.retry_at = Some(Instant::now() + FIRST_PAUSE * (1 << self.doublings));
            self.doublings = MOST_DOUBLINGS.min(self.doublings + 1);
        }
        if is_lost || self.faults >= MOST_FAULTS {
            self.give_up(messages)
        } else {
            self.stop(messages)
        }
        status
    }
}
