//! What a seed makes two sides post, and the ways in which one of them may interrupt that.

use std::fmt;

use rucx_tests::Random;
use serde::{Deserialize, Serialize};

/// Lengths that are eager, fragmented and a rendezvous.
const EAGER: usize = 100;
const FRAGMENTED: usize = 30_000;
const LARGE: usize = 300_000;
/// More than a ring or a new socket takes at once.
const HUGE: usize = 1_500_000;
/// No script uses more of a region.
pub const LONGEST_REGION: usize = 4 * HUGE;

/// Where in the other side's memory an access goes. No two accesses share a byte.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Place {
    pub is_allocated: bool,
    pub offset: usize,
    pub len: usize,
}

/// A `message` is the number of its send, and also its tag and the seed of its bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Kind {
    Send {
        len: usize,
        is_sync: bool,
    },
    Receive {
        message: usize,
        len: usize,
    },
    AmSend {
        len: usize,
    },
    /// It starts once the active message has arrived.
    AmReceive {
        message: usize,
        len: usize,
    },
    /// Every byte is one more than the operation's number.
    StreamSend {
        len: usize,
    },
    StreamReceive {
        len: usize,
        is_all: bool,
    },
    Put(Place),
    Get(Place),
    Add {
        place: Place,
        fetches: bool,
    },
    Flush,
    FlushWorker,
    /// A flush of a new endpoint to the other side's address.
    FlushUnused,
    Close,
}

impl Kind {
    pub fn place(self) -> Option<Place> {
        match self {
            Self::Put(place) | Self::Get(place) | Self::Add { place, .. } => Some(place),
            _ => None,
        }
    }

    pub fn is_send(self) -> bool {
        matches!(self, Self::Send { .. } | Self::AmSend { .. } | Self::StreamSend { .. })
    }

    pub fn is_flush(self) -> bool {
        matches!(self, Self::Flush | Self::FlushWorker | Self::Close)
    }

    /// The message that it receives.
    pub fn message(self) -> Option<usize> {
        match self {
            Self::Receive { message, .. } | Self::AmReceive { message, .. } => Some(message),
            _ => None,
        }
    }

    pub fn has_buffer(self) -> bool {
        !self.is_flush() && !matches!(self, Self::Add { .. } | Self::FlushUnused)
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Operation {
    pub number: usize,
    pub side: usize,
    pub kind: Kind,
}

pub struct Script {
    /// Side 1 listens, and side 0 connects to it. Otherwise each has the other's address.
    pub has_listener: bool,
    /// The connection is up before the first step.
    pub is_warm: bool,
    pub has_error_handlers: bool,
    /// Each operation, and how often each side progresses after it. The numbers are from zero up.
    pub steps: Vec<(Operation, [usize; 2])>,
}

impl Script {
    pub fn new(seed: u64) -> Self {
        let (mut random, mut all) = (Random(seed), Vec::<Operation>::new());
        let large = if seed % 5 == 4 { HUGE } else { LARGE };
        let mut add = |side, kind| {
            all.push(Operation { number: all.len(), side, kind });
            all.len() - 1
        };
        for (len, is_sync) in [(EAGER, false), (FRAGMENTED, false), (large, false), (EAGER, true)] {
            let side = random.below(2);
            let message = add(side, Kind::Send { len, is_sync });
            add(1 - side, Kind::Receive { message, len });
        }
        let writer = random.below(2);
        for len in [[EAGER, FRAGMENTED][random.below(2)], large] {
            let side = random.below(2);
            let message = add(side, Kind::AmSend { len });
            add(1 - side, Kind::AmReceive { message, len });
            add(writer, Kind::StreamSend { len });
            add(1 - writer, Kind::StreamReceive { len: len * 3 / 2, is_all: random.below(2) == 0 });
        }
        let mut used = [[0; 2]; 2];
        for (index, len) in [EAGER, large, EAGER, large, 8, 8].into_iter().enumerate() {
            let (side, region) = (random.below(2), random.below(2));
            let place = Place { is_allocated: region == 1, offset: used[side][region], len };
            used[side][region] += len.next_multiple_of(8);
            match index {
                0 | 1 => add(side, Kind::Put(place)),
                2 | 3 => add(side, Kind::Get(place)),
                _ => add(side, Kind::Add { place, fetches: index == 5 }),
            };
        }
        add(0, Kind::Flush);
        add(1, Kind::Flush);
        add(random.below(2), Kind::FlushWorker);
        for index in (1..all.len()).rev() {
            all.swap(index, random.below(index + 1));
        }
        if seed % 3 == 2 {
            let close = Operation { number: all.len(), side: random.below(2), kind: Kind::Close };
            all.insert(all.len() - random.below(4), close);
        }
        let mut turns = || [0, 0, 1, 2, 10][random.below(5)];
        Self {
            has_listener: seed % 2 == 1,
            is_warm: seed % 8 < 6,
            has_error_handlers: seed % 7 < 3,
            steps: all.into_iter().map(|operation| (operation, [turns(), turns()])).collect(),
        }
    }

    /// The accesses to a side's memory.
    pub fn accesses_to(&self, side: usize) -> Vec<Operation> {
        let all = self.steps.iter().map(|(operation, _)| *operation);
        all.filter(|operation| operation.side != side && operation.kind.place().is_some()).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    /// Cancels every operation that is under way.
    Cancel,
    /// Drops those, and the receives that are complete too.
    Drop,
    Close,
    Abort,
    DropWorker,
    Exit,
    Kill,
    /// Drops both regions.
    Unmap,
    /// The same, while windows keep their bytes, so that later changes show.
    UnmapUnderWindows,
}

impl Ending {
    pub const ALL: [Self; 9] = [
        Self::Cancel,
        Self::Drop,
        Self::Close,
        Self::Abort,
        Self::DropWorker,
        Self::Exit,
        Self::Kill,
        Self::Unmap,
        Self::UnmapUnderWindows,
    ];
}

/// One side's ending, before a step of a script or after its last.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub seed: u64,
    pub step: usize,
    pub ending: Ending,
    pub side: usize,
}

impl Case {
    pub fn parse(text: &str) -> Option<Self> {
        let [seed, step, name, side] = text.split(',').collect::<Vec<_>>()[..] else { return None };
        let ending = Ending::ALL.into_iter().find(|ending| format!("{ending:?}") == name)?;
        Some(Self {
            seed: seed.parse().ok()?,
            step: step.parse().ok()?,
            ending,
            side: side.parse().ok()?,
        })
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{},{:?},{}", self.seed, self.step, self.ending, self.side)
    }
}
