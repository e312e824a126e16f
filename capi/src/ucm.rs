//! The functions of `libucm` by which Open MPI reports the memory that the application unmaps.
//! They are one of the registration cache's sources.

use std::ffi::{c_int, c_void};

use ucs::{Status, rcache};

const EVENT_VM_UNMAPPED: c_int = 1 << 17;

#[unsafe(no_mangle)]
extern "C" fn ucm_set_external_event(events: c_int) {
    if events & EVENT_VM_UNMAPPED != 0 {
        rcache::expect_reports(true);
    }
}

/// Reports an unmap. Memory hooks call this on any thread, so it must not allocate or take a lock.
#[unsafe(no_mangle)]
extern "C" fn ucm_vm_munmap(start: *mut c_void, len: usize) {
    rcache::report_unmap(start.addr(), len);
}

/// Whether unmaps are handled safely, which they always are: without a source nothing is cached.
#[unsafe(no_mangle)]
extern "C" fn ucm_test_events(_events: c_int) -> Status {
    Status::Ok
}

#[unsafe(no_mangle)]
extern "C" fn ucm_test_external_events(_events: c_int) -> Status {
    Status::Ok
}
