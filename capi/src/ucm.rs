//! The functions of `libucm` by which Open MPI reports the memory that the application unmaps.
//!
//! No transport keeps a registration, so there is nothing that an unmap could make stale.

use std::ffi::{c_int, c_void};

use ucs::Status;

#[unsafe(no_mangle)]
extern "C" fn ucm_set_external_event(_events: c_int) {}

/// It is called inside memory hooks, on any thread, so it must not allocate or take a lock.
#[unsafe(no_mangle)]
extern "C" fn ucm_vm_munmap(_start: *mut c_void, _len: usize) {}

/// Whether unmaps are handled safely, which they always are.
#[unsafe(no_mangle)]
extern "C" fn ucm_test_events(_events: c_int) -> Status {
    Status::Ok
}

#[unsafe(no_mangle)]
extern "C" fn ucm_test_external_events(_events: c_int) -> Status {
    Status::Ok
}
