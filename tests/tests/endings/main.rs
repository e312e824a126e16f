//! Two processes post every kind of operation, and at each step of that, either one cancels, drops,
//! closes, aborts, unmaps, exits or is killed. Every request must end once, and every success must be true.
//!
//! The job's one rank supervises. It starts the two [players](player), has them take turns at a seeded
//! [script], and holds what they report to the [model].
//!
//! | Variable | Runs |
//! |---|---|
//! | none | one ending at each step of a few scripts |
//! | `RUCX_FULL` | also every ending, on either side, at each step of the first, except on adapters |
//! | `RUCX_ENDINGS_SEEDS=FIRST..END` | those scripts; with `RUCX_FULL`, every ending of each, on every transport |
//! | `RUCX_ENDINGS_CASE=SEED,STEP,ENDING,SIDE` | one case, as a failure names it |

mod line;
mod model;
mod player;
mod script;
mod supervisor;

use rucx_tests::{Rank, Setup, jobs};

use crate::script::{Case, Ending, Script};
use crate::supervisor::Supervisor;

const SEEDS: &str = "0..12";
/// With `RUCX_FULL`, so many of them get every ending, except on adapters, where a case is slow.
const WHOLE_SCRIPTS: u64 = 1;
/// A run stops after this many cases have failed.
const MOST_FAILURES: usize = 3;
const SECONDS_FOR_A_CASE: u32 = 120;

fn cases(setup: Setup) -> Vec<Case> {
    if let Ok(case) = std::env::var("RUCX_ENDINGS_CASE") {
        return vec![Case::parse(&case).expect("a case is SEED,STEP,ENDING,SIDE")];
    }
    let is_full = std::env::var_os("RUCX_FULL").is_some_and(|full| !full.is_empty());
    let chosen = std::env::var("RUCX_ENDINGS_SEEDS").ok();
    let seeds = chosen.as_deref().unwrap_or(SEEDS);
    let (first, end) = seeds.split_once("..").expect("seeds are FIRST..END");
    let choices = 2 * Ending::ALL.len();
    let mut cases = Vec::new();
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let is_whole = is_full && (chosen.is_some() || seed < WHOLE_SCRIPTS && !setup.is_rdma());
        for step in 0..=Script::new(seed).steps.len() {
            let sampled = (7 * seed as usize + step) % choices;
            for choice in (0..choices).filter(|&choice| is_whole || choice == sampled) {
                cases.push(Case { seed, step, ending: Ending::ALL[choice / 2], side: choice % 2 });
            }
        }
    }
    cases
}

fn run(rank: &Rank) {
    if line::is_player() {
        return player::play(rank);
    }
    let mut players = [None, None];
    let failure = |case: Case| {
        // SAFETY: the call takes no pointer. It renews the job's time limit.
        unsafe { libc::alarm(SECONDS_FOR_A_CASE) };
        let why = Supervisor::run(rank.setup, case, &mut players).err()?;
        players = [None, None];
        Some(format!("RUCX_ENDINGS_CASE={case} fails: {why}"))
    };
    let cases = cases(rank.setup);
    assert!(!cases.is_empty(), "RUCX_ENDINGS_SEEDS selects no script");
    let failures: Vec<_> = cases.into_iter().filter_map(failure).take(MOST_FAILURES).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

jobs! {
    fn every_request_ends_once_and_every_success_is_true(rank, ranks = 1, RNDV_THRESH = "64k") {
        run(rank);
    }
}
