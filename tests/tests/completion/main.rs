//! The rules of completion: a success has happened, every request ends with its owner, no limit holds a
//! job still, and a dropped receive loses nothing.

mod copies;
mod dropped;
mod flushes;
mod owners;
mod shortages;
mod stopped;
mod support;

#[global_allocator]
static HEAP: rucx_tests::Heap = rucx_tests::Heap;
