//! rucx-uct
