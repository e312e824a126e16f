//! What a receiver does when its budget or a window holds a sender back and nothing moves.
//!
//! Both limits exist to slow a sender down, and they do for as long as the receiver takes messages.
//! But the receiver may be waiting for a message that is behind the ones held back, as in a barrier
//! after many sends. Then it first takes what it has room for, and otherwise lets the limit grow. A
//! budget that the user set never grows, and all growth in a process stays within half of the
//! memory that the process may use.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::limits::FIRST_WINDOW;
use super::memory_limit::memory_limit;
use super::{ControlMessage, Reason, Rts, Window};
use crate::engine::{Core, Work};

/// How often a shortage is looked at.
const INTERVAL: Duration = Duration::from_millis(100);
/// A limit grows after this long if the application waits and does nothing else.
const PATIENCE: Duration = Duration::from_secs(1);
/// A limit grows after this long if the application is busy with other messages. One that cannot
/// grow is logged.
const LONG_PATIENCE: Duration = Duration::from_secs(10);

/// The memory by which the budgets and windows of all the workers of this process have grown.
static GROWTH: AtomicUsize = AtomicUsize::new(0);

/// What can hold a sender back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Limit {
    Budget,
    Window,
}

impl Limit {
    pub const ALL: [Self; 2] = [Self::Budget, Self::Window];
}

/// The time for which nothing has moved, counted only while the worker progresses.
struct Standstill {
    last_look: Instant,
    /// The bytes held and the shortage's `rts_count`, at the last look.
    headway: (usize, u64),
    /// How many receives had been posted then.
    receives: u64,
    /// For this long no held message has come or gone.
    stuck: Duration,
    /// For this long no receive has been posted either.
    quiet: Duration,
    /// Whether a held RTS lacks room. `None` if they were not searched since `headway` changed.
    lacks_room: Option<bool>,
}

#[derive(Default)]
pub(crate) struct Shortage {
    /// Present while a sender may be held back.
    standstill: Option<Standstill>,
    /// Counts the times that a sender was held back, or that such a send was received.
    rts_count: u64,
    /// A probe has found nothing since the last look.
    pub has_probed: bool,
    /// A peer cannot close an endpoint until this worker takes its messages.
    pub is_closing: bool,
    /// This worker's part of [`GROWTH`].
    growth: usize,
    has_warned_of_growth: bool,
    has_warned_of_limit: bool,
}

impl Shortage {
    /// A limit makes a sender wait.
    pub fn note_held_back(&mut self) {
        self.rts_count += 1;
        if self.standstill.is_none() {
            self.begin();
        }
    }

    /// The application has taken an RTS. Only one that waits for room counts as progress, so that
    /// the traffic of other peers cannot hide a standstill.
    #[inline]
    pub fn note_taken(&mut self, rts: &Rts) {
        self.rts_count += u64::from(rts.reason == Reason::NoCredit);
    }

    #[cold]
    fn begin(&mut self) {
        let (headway, receives, stuck, quiet, lacks_room) = Default::default();
        let last_look = Instant::now();
        self.standstill =
            Some(Standstill { last_look, headway, receives, stuck, quiet, lacks_room });
    }

    /// When the shortage must be checked next, if there is one.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.standstill.as_ref().map(|standstill| standstill.last_look + INTERVAL)
    }

    /// Takes up to `wanted` bytes of what the process may still grow by.
    fn take(&mut self, wanted: usize) -> usize {
        let ceiling = memory_limit() / 2;
        let share = |grown: usize| wanted.min(ceiling.saturating_sub(grown));
        let before = GROWTH.fetch_update(Relaxed, Relaxed, |grown| Some(grown + share(grown)));
        let taken = before.map_or(0, share);
        self.growth += taken;
        taken
    }

    pub fn give_back(&mut self, memory: usize) {
        let memory = memory.min(self.growth);
        self.growth -= memory;
        GROWTH.fetch_sub(memory, Relaxed);
    }
}

impl Drop for Shortage {
    fn drop(&mut self) {
        self.give_back(self.growth);
    }
}

impl Core {
    /// Looks at the shortage, which is due, and relieves it if it has become a standstill.
    #[cold]
    pub fn watch_shortage(&mut self, now: Instant) {
        let state = &mut self.state;
        let has_probed = std::mem::take(&mut state.shortage.has_probed);
        let headway = (state.budget.held, state.shortage.rts_count);
        let Some(standstill) = &mut state.shortage.standstill else { return };
        // A longer gap is time in which the application was away.
        let elapsed = (now - std::mem::replace(&mut standstill.last_look, now)).min(2 * INTERVAL);
        (standstill.stuck, standstill.quiet) =
            (standstill.stuck + elapsed, standstill.quiet + elapsed);
        if std::mem::replace(&mut standstill.receives, state.matcher.receives())
            != standstill.receives
        {
            standstill.quiet = Duration::ZERO;
        }
        if std::mem::replace(&mut standstill.headway, headway) != headway {
            (standstill.stuck, standstill.quiet, standstill.lacks_room) = Default::default();
        }
        let Standstill { stuck, quiet, lacks_room, .. } = *standstill;
        if stuck < INTERVAL {
            return;
        }
        let lacks_room = lacks_room.unwrap_or_else(|| !self.deposit_waiting_sends());
        let needs_budget = lacks_room || self.peers.values().any(|peer| peer.allowance.is_stalled);
        let needs_window = self.peers.values().any(|peer| peer.window.is_peer_stalled);
        let shortage = &mut self.state.shortage;
        match &mut shortage.standstill {
            Some(standstill) if needs_budget || needs_window => {
                standstill.lacks_room = Some(lacks_room)
            }
            _ => return (shortage.standstill, shortage.is_closing) = (None, false),
        }
        let is_overdue = stuck >= LONG_PATIENCE;
        let gives_way = (quiet >= PATIENCE || is_overdue) && (has_probed || self.is_waiting())
            // The application may be collecting active messages before it receives any.
            || is_overdue && self.state.deposits.has_waiting_messages();
        let mut has_grown = false;
        if gives_way {
            has_grown |= needs_window && self.grow_windows();
            has_grown |= needs_budget && self.grow_budget();
        }
        if has_grown {
            self.report_growth();
        } else if is_overdue {
            self.report_limit(needs_budget, gives_way);
        }
    }

    /// Whether the application waits for something that a sender which is held back may owe it.
    fn is_waiting(&self) -> bool {
        self.state.matcher.has_receives()
            || self.state.shortage.is_closing
            || self.state.endpoints.has_stream_receives()
            || self.peers.values().any(|peer| peer.work.has(Work::awaits_peer))
    }

    fn grow_budget(&mut self) -> bool {
        let state = &mut self.state;
        if state.context.0.has_fixed_budget {
            return false;
        }
        let memory = state.shortage.take(state.budget.memory());
        state.budget.grow(memory);
        if memory > 0 {
            self.deposit_waiting_sends();
        }
        memory > 0
    }

    fn grow_windows(&mut self) -> bool {
        let (state, mut has_grown) = (&mut self.state, false);
        for peer in self.peers.values_mut().filter(|peer| peer.window.is_peer_stalled) {
            let size = FIRST_WINDOW + peer.window.granted;
            let memory = state.shortage.take(Window::memory(size.min(u32::MAX / 2 - size)));
            let count = (memory / Window::memory(1)) as u32;
            state.shortage.give_back(memory - Window::memory(count));
            if count > 0 {
                peer.window.make().granted += count;
                (peer.window.make().is_peer_stalled, has_grown) = (false, true);
                peer.send_control(ControlMessage::GrowWindow(count), state);
            }
        }
        has_grown
    }

    fn report_growth(&mut self) {
        let shortage = &mut self.state.shortage;
        shortage.note_held_back();
        if !std::mem::replace(&mut shortage.has_warned_of_growth, true) {
            ucs::warn!(
                "the application waits for a message behind more unreceived ones than \
                 UCX_UNEXPECTED_BUDGET and the window of {FIRST_WINDOW} sends allow; to go on, the \
                 worker takes more memory for them, by up to {} MiB (half of what the process may use)",
                (memory_limit() / 2) >> 20
            );
        }
    }

    fn report_limit(&mut self, is_budget: bool, has_tried: bool) {
        let state = &mut self.state;
        if std::mem::replace(&mut state.shortage.has_warned_of_limit, true) {
            return;
        }
        let limit = match is_budget {
            true => format!("UCX_UNEXPECTED_BUDGET ({} KiB)", state.budget.memory() >> 10),
            false => format!("the window of {FIRST_WINDOW} sends that await their receives"),
        };
        let remedy = match has_tried {
            _ if is_budget && state.context.0.has_fixed_budget => {
                "receive them, or raise the setting"
            }
            true => "it cannot grow by more than half of the memory that the process may use",
            false => "the application is not receiving them",
        };
        let seconds = LONG_PATIENCE.as_secs();
        ucs::warn!(
            "unreceived messages fill {limit}, which has held a sender for {seconds} seconds: {remedy}"
        );
    }
}
