//! Tagged messages between real processes.

mod budget;
mod cancel;
mod forms;
mod huge;
mod matching;
mod model;
mod progress;
mod sizes;

#[global_allocator]
static HEAP: rucx_tests::Heap = rucx_tests::Heap;
