//! A seeded random mix of all operations among four processes, checked against a plain model.
//!
//! Every rank can compute every rank's [plan], so each knows what it must receive and what its memory
//! must hold. `RUCX_MIX_SEED` and `RUCX_MIX_ROUNDS` choose other and longer runs.

#[path = "../operations/buffer.rs"]
mod buffer;
mod plan;
mod player;
mod world;

use rucx_tests::jobs;
use world::{Wiring, in_threads, on_one_thread};

const SPINNING: bool = false;
const SLEEPING: bool = true;

macro_rules! mixes {
    ($($name:ident: $run:ident($sleeps:ident, $wiring:ident) $(, $key:ident = $value:literal)*;)*) => {
        jobs! {$(
            fn $name(rank, ranks = plan::RANKS $(, $key = $value)*) on [shm, shm_without_cma, tcp] {
                $run(rank, stringify!($name), $sleeps, Wiring::$wiring);
            }
        )*}
    };
}

mixes! {
    the_mix_matches_the_model: on_one_thread(SPINNING, Addresses);
    with_only_rendezvous: on_one_thread(SPINNING, Addresses), RNDV_THRESH = "0";
    with_no_rendezvous: on_one_thread(SPINNING, Addresses), RNDV_THRESH = "inf";
    with_only_zero_copy: on_one_thread(SPINNING, Addresses), ZCOPY_THRESH = "0", RNDV_THRESH = "0";
    with_no_zero_copy: on_one_thread(SPINNING, Addresses), ZCOPY_THRESH = "inf";
    with_no_budget: on_one_thread(SPINNING, Addresses), UNEXPECTED_BUDGET = "0";
    with_a_budget_that_runs_out: on_one_thread(SPINNING, Addresses), UNEXPECTED_BUDGET = "100k";
    with_an_endless_budget: on_one_thread(SPINNING, Addresses), UNEXPECTED_BUDGET = "inf";
    with_several_threads_on_each_worker: in_threads(SPINNING, Addresses);
    with_sleeping_workers: on_one_thread(SLEEPING, Addresses), TCP_KEEPIDLE = "inf";
    with_several_threads_asleep_on_each_worker: in_threads(SLEEPING, Addresses), TCP_KEEPIDLE = "inf";
    over_connections_made_by_listeners: on_one_thread(SPINNING, Listeners);
}
