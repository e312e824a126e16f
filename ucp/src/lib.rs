//! rucx-ucp
