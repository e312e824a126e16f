//! What only a real adapter shows: pinned pages, the locked-memory limit, and rails.
//!
//! These run on the adapters that `RUCX_TEST_RDMA` names, as in the guest of `.ci/verbs`.

mod limits;
mod rails;
mod registration;
mod support;
