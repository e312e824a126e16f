//! rucx-tests
