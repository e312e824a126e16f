//! Moving a rendezvous straight from the sender's memory, with the sender's help if it is
//! progressing.
//!
//! A sender that gives a buffer up before its receiver is done, as in a forced close, first raises
//! its count of revocations in the shared control words. The receiver checks that count before and
//! after it reads. Whenever a pull cannot be trusted or fails, the receiver asks for the data
//! instead, and the sender sends it or says that it is gone.

use std::collections::VecDeque;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use ucs::Status;
use uct::{ControlWords, Endpoint, Posted};

use super::split::{self, Claim, Pieces};
use super::{ControlMessage, Protocol, Rts};
use crate::engine::{Lanes, Peer, State, Work};
use crate::request::Active;

/// The most pulls that run at once. Each can have one of the shared control words.
const WORDS: usize = 64;
const REVOCATIONS: usize = ControlWords::WORDS - 1;
/// A helper that takes this long over one piece is not running.
const HELPER_PATIENCE: Duration = Duration::from_millis(100);
const HELPER_POLL: Duration = Duration::from_micros(50);

struct Pull {
    request: Active,
    rts: Rts,
    wants_help: bool,
    /// The index of the pull's control word, if the sender was asked to help.
    word: Option<usize>,
    /// The next piece, if the sender was not asked to help.
    next: u64,
    is_abandoned: bool,
    /// The receive's endpoint is gone, so its data is no longer wanted.
    is_disowned: bool,
}

/// A peer's pull of one of this worker's sends.
#[derive(Clone, Copy)]
struct Help {
    id: u64,
    target: u64,
    len: usize,
    word: usize,
    generation: u64,
}

#[derive(Default)]
pub(crate) struct Pulls {
    running: VecDeque<Pull>,
    waiting: VecDeque<Pull>,
    helps: VecDeque<Help>,
    /// A bit for each control word that is in use.
    words: u64,
}

impl Pulls {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.running.is_empty() && self.helps.is_empty()
    }

    /// The rendezvous requests that are being pulled, or are about to be.
    pub fn rts_list(&self) -> impl Iterator<Item = &Rts> {
        self.running.iter().chain(&self.waiting).map(|pull| &pull.rts)
    }

    pub fn shrink(&mut self) {
        self.waiting.shrink_to(self.waiting.len() * 2);
    }
}

enum Progress {
    Copied,
    Waiting,
    Finished,
    Failed,
}

impl Pull {
    /// With `has_successor`, the sender has a later pull to help with.
    fn step(&mut self, lanes: &mut Lanes, has_successor: bool) -> Progress {
        let pieces = Pieces::new(self.rts.len, self.word.is_some());
        let Some(control_words) = lanes.messages.control_words() else { return Progress::Failed };
        let word = self.word.map(|word| &control_words.ours[word]);
        let claim = match word {
            _ if self.is_abandoned => Claim::Finished,
            Some(word) => split::claim_front(word, pieces.step(has_successor)),
            None if self.next < pieces.count() => Claim::Pieces(self.next..self.next + 1),
            None => Claim::Finished,
        };
        // Orders the reads of the sender's memory before this look at its count.
        fence(Ordering::Acquire);
        self.is_abandoned |= control_words.theirs[REVOCATIONS].load(Ordering::Acquire)
            != u64::from(self.rts.revocations);
        match claim {
            _ if self.is_abandoned && word.is_some_and(split::close) => Progress::Waiting,
            _ if self.is_abandoned => Progress::Failed,
            Claim::Wait => Progress::Waiting,
            Claim::Finished => Progress::Finished,
            Claim::Pieces(indices) => {
                let (bytes, start) = (pieces.bytes(indices), self.start());
                let target = std::ptr::slice_from_raw_parts_mut(
                    start.wrapping_add(bytes.start),
                    bytes.len(),
                );
                let source = self.rts.address.wrapping_add(bytes.start as u64);
                // SAFETY: the piece lies in the receive's buffer, and the peer's RTS gave the
                // source.
                self.is_abandoned =
                    unsafe { lanes.bulk().get(target, source, None) } != Ok(Posted::Done);
                self.next += 1;
                Progress::Copied
            }
        }
    }

    fn start(&self) -> *mut u8 {
        self.request.data.as_contiguous().map_or(std::ptr::null_mut(), |memory| memory.cast())
    }
}

impl Peer {
    /// Queues a pull of `rts.len` bytes into a contiguous receive that has room for them.
    pub fn start_pull(&mut self, request: Active, rts: Rts, wants_help: bool, state: &mut State) {
        self.work.make().pulls.waiting.push_back(Pull {
            request,
            rts,
            wants_help,
            word: None,
            next: 0,
            is_abandoned: false,
            is_disowned: false,
        });
        self.admit_pulls(state);
        state.schedule(self);
    }

    fn admit_pulls(&mut self, state: &mut State) {
        while let Some(Work { pulls, .. }) = self.work.get_mut()
            && pulls.running.len() < WORDS
            && let Some(mut pull) = pulls.waiting.pop_front()
        {
            let serial = self.next_serial();
            let pulls = &mut self.work.make().pulls;
            if let Some(control_words) = self
                .lanes
                .as_ref()
                .and_then(|lanes| lanes.messages.control_words())
                .filter(|_| pull.wants_help)
            {
                let (word, Rts { id, len, .. }) = (pulls.words.trailing_ones() as usize, pull.rts);
                pulls.words |= 1 << word;
                let generation =
                    split::open(&control_words.ours[word], serial.into(), Pieces::new(len, true));
                pull.word = Some(word);
                let target = pull.start().expose_provenance() as u64;
                self.send_control(
                    ControlMessage::Help { id, target, len, claim: generation << 8 | word as u64 },
                    state,
                );
            }
            self.work.make().pulls.running.push_back(pull);
        }
    }

    /// Copies one piece, and finishes the pulls that are whole. Returns the number of events.
    pub fn pull(&mut self, state: &mut State) -> usize {
        let (mut index, mut events) = (0, 0);
        while let (Some(Work { pulls, .. }), Some(lanes)) = (self.work.get_mut(), &mut self.lanes)
            && let has_successor = index + 1 < pulls.running.len()
            && let Some(pull) = pulls.running.get_mut(index)
        {
            let progress = match pull.step(lanes, has_successor) {
                Progress::Waiting => {
                    index += 1;
                    continue;
                }
                // A second step finds whether that was the last piece, or copies another.
                Progress::Copied if events == 0 => {
                    events = 1;
                    continue;
                }
                Progress::Copied => break,
                progress => progress,
            };
            let Some(Pull { mut request, rts, word, is_disowned, .. }) =
                pulls.running.remove(index)
            else {
                break;
            };
            pulls.words &= !word.map_or(0, |word| 1 << word);
            if let Progress::Finished = progress {
                if let Some(room) = request.data.as_contiguous() {
                    let filled = std::ptr::slice_from_raw_parts(room.cast(), rts.len);
                    ucs::cpu::note_foreign_write(filled);
                }
                request.data.skip(rts.len);
                self.count(if word.is_some() { Protocol::Split } else { Protocol::Get }, rts.len);
                self.send_control(ControlMessage::ats(rts.id, Status::Ok), state);
                self.conclude_after_control(request, state);
            } else if is_disowned {
                self.send_control(ControlMessage::ats(rts.id, Status::Canceled), state);
                self.conclude(request, state);
            } else {
                self.ask_for_data(request, rts.id, rts.len, true, state);
            }
            self.admit_pulls(state);
            return 1;
        }
        events.max(self.help())
    }

    pub fn handle_help(&mut self, id: u64, target: u64, len: usize, claim: u64, state: &mut State) {
        let help = Help { id, target, len, word: (claim & 0xff) as usize, generation: claim >> 8 };
        self.handle_matched(id);
        // The peer runs at most `WORDS` pulls, so with more than that the oldest has ended.
        let helps = &mut self.work.make().pulls.helps;
        if helps.len() >= WORDS {
            helps.pop_front();
        }
        helps.push_back(help);
        state.schedule(self);
    }

    /// Writes one piece of a send that the peer is pulling. Returns the number of events.
    fn help(&mut self) -> usize {
        while let (Some(Work { pulls: Pulls { helps, .. }, .. }), Some(lanes)) =
            (self.work.get_mut(), &self.lanes)
        {
            let is_open = |help: &Help| {
                let word = lanes
                    .messages
                    .control_words()
                    .and_then(|control_words| control_words.theirs.get(help.word));
                word.is_some_and(|word| split::has_unclaimed(word, help.generation))
            };
            // The receiver works from the oldest on, so the two meet as late as can be.
            while helps.len() > 1 && helps.pop_front_if(|help| !is_open(help)).is_some() {}
            let (Some(&help), has_predecessor) = (helps.back(), helps.len() > 1) else { break };
            if self.write_piece(help, has_predecessor).is_some() {
                return 1;
            }
            self.work.make().pulls.helps.pop_back();
        }
        0
    }

    fn write_piece(&mut self, help: Help, has_predecessor: bool) -> Option<()> {
        let Help { id, target, len, word, generation } = help;
        let request = self.awaiting_mut(id)?;
        let is_rts = request.remote().stage.awaits_receiver();
        let start = request
            .data
            .as_contiguous()
            .filter(|memory| is_rts && len <= memory.len())?
            .cast::<u8>();
        let lanes = self.lanes.as_mut().filter(|lanes| word < WORDS && lanes.bulk.is_some())?;
        let pieces = Pieces::new(len, true);
        let most = pieces.step(has_predecessor);
        let indices =
            split::claim_back(&lanes.messages.control_words()?.theirs[word], generation, most)?;
        let (count, bytes) = (indices.end - indices.start, pieces.bytes(indices));
        let source = std::ptr::slice_from_raw_parts(start.wrapping_add(bytes.start), bytes.len());
        // SAFETY: the piece lies in the send's buffer, and the peer has exposed the target.
        let written =
            unsafe { lanes.bulk().put(source, target.wrapping_add(bytes.start as u64), None) }
                == Ok(Posted::Done);
        split::release_back(
            &lanes.messages.control_words()?.theirs[word],
            if written { 0 } else { count },
        );
        written.then_some(())
    }

    /// Tells the peer that the addresses in every RTS sent so far may no longer be valid.
    pub fn revoke_addresses(&mut self) {
        self.revocations = self.revocations.wrapping_add(1);
        if let Some(control_words) =
            self.lanes.as_ref().and_then(|lanes| lanes.messages.control_words())
        {
            // The count is visible before the owners of the buffers can change them.
            control_words.ours[REVOCATIONS].store(self.revocations.into(), Ordering::SeqCst);
            fence(Ordering::SeqCst);
        }
    }

    /// Takes the selected pulls from their endpoint if their helper is stopped in the middle of a
    /// write. They end with `outcome` once that is over, and the endpoint need not wait for it.
    pub fn disown_stuck_pulls(
        &mut self,
        selected: impl Fn(&Active) -> bool,
        outcome: (Status, u32),
        state: &mut State,
    ) {
        let Some(control_words) =
            self.lanes.as_ref().and_then(|lanes| lanes.messages.control_words())
        else {
            return;
        };
        let Some(Work { pulls, .. }) = self.work.get_mut() else { return };
        let start = Instant::now();
        for pull in pulls.running.iter_mut().filter(|pull| selected(&pull.request)) {
            let is_writing =
                || pull.word.is_some_and(|word| split::close(&control_words.ours[word]));
            while is_writing() && start.elapsed() < HELPER_PATIENCE {
                std::thread::sleep(HELPER_POLL);
            }
            if is_writing() {
                state.endpoints.disown(pull.request.remote());
                (pull.request.outcome, pull.request.cause) = outcome;
                (pull.is_abandoned, pull.is_disowned) = (true, true);
            }
        }
    }

    /// Ends the selected pulls, and returns their receives. It waits for a helper that is in the
    /// middle of a write, unless that is dead.
    pub fn stop_pulls(
        &mut self,
        selected: impl Fn(&Active) -> bool,
        state: &mut State,
    ) -> Vec<Active> {
        let Some(Work { pulls, .. }) = self.work.get_mut() else { return Vec::new() };
        let mut stopped = Vec::new();
        for queue in [&mut pulls.running, &mut pulls.waiting] {
            let picked: VecDeque<_>;
            (picked, *queue) =
                std::mem::take(queue).into_iter().partition(|pull| selected(&pull.request));
            stopped.extend(picked);
        }
        for pull in &stopped {
            if let (Some(word), Some(Lanes { messages, bulk: Some(bulk), .. })) =
                (pull.word, &self.lanes)
            {
                while messages
                    .control_words()
                    .is_some_and(|control_words| split::close(&control_words.ours[word]))
                    && bulk.is_alive()
                {
                    std::thread::sleep(HELPER_POLL);
                }
                self.work.make().pulls.words &= !(1 << word);
            }
            self.send_control(ControlMessage::ats(pull.rts.id, Status::Canceled), state);
        }
        self.admit_pulls(state);
        stopped.into_iter().map(|pull| pull.request).collect()
    }
}
