//! Safe code drops, forgets and panics around every kind of operation, frees the buffers, and goes on
//! progressing. Plainly, the suite checks that nothing writes to a buffer that was given back; under
//! Valgrind (`.ci/valgrind`), that nothing touches one at all.
//!
//! What must not even compile is in `rejected.md`.

mod buffers;
mod callbacks;
mod endings;
mod lifetimes;
mod locks;
mod operations;
mod panics;
