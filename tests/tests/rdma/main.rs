//! What only a real adapter shows: pinned pages, the locked-memory limit, and rails. Beside
//! it, what follows from a registration that cannot be kept.
//!
//! These run on the adapters that `RUCX_TEST_RDMA` names, as in the guest of `.ci/verbs`.

mod limits;
mod rails;
mod registration;
mod support;
mod uncovered;
