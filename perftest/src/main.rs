//! rucx
fn main() {}
