//! rucx-benches
