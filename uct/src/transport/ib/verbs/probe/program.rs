//! The program that tries RDMA devices. It is no part of the library's code: `build.rs` compiles it
//! alone, without `std`, to a few pages.
//!
//! Its arguments are the path of libibverbs, `y` or `n` for shared receive queues, and the devices.
//! Before each call it writes the function's name as a line to descriptor 3, and after each device
//! an empty line. A call that merely fails is no verdict: the host repeats it, and explains it
//! better.
#![no_std]
#![no_main]

extern crate core as std;

#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../sys/mod.rs"]
mod sys;

use core::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use core::ptr::null_mut;

use sys::*;

#[link(name = "c")]
#[link(name = "dl")]
unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlvsym(library: *mut c_void, name: *const c_char, version: *const c_char) -> *mut c_void;
    fn prctl(option: c_int, ...) -> c_int;
    fn setrlimit(resource: c_int, limits: &[c_ulong; 2]) -> c_int;
    fn signal(signal: c_int, handler: extern "C" fn(c_int)) -> usize;
    fn write(fd: c_int, bytes: *const c_void, len: usize) -> isize;
    safe fn _exit(status: c_int) -> !;
}

const REPORT: c_int = 3;
const RTLD_NOW: c_int = 2;
const RLIMIT_CORE: c_int = 4;
const PR_SET_PDEATHSIG: c_int = 1;
const SIGKILL: c_ulong = 9;
/// `SIGILL`, `SIGTRAP`, `SIGABRT`, `SIGBUS`, `SIGFPE` and `SIGSEGV`.
const CRASHES: [c_int; 6] = [4, 5, 6, 7, 8, 11];

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    _exit(1)
}

fn report(line: &str) {
    // SAFETY: the bytes are readable.
    unsafe { write(REPORT, line.as_ptr().cast(), line.len()) };
}

/// An exit leaves no core file and no line in the kernel's log. The status is a shell's.
extern "C" fn crashed(signal: c_int) {
    _exit(128 + signal)
}

/// Also takes the signals back from a library that has installed handlers when it was loaded.
fn catch_crashes() {
    for crash in CRASHES {
        // SAFETY: the handler only exits.
        unsafe { signal(crash, crashed) };
    }
}

/// Calls a function of libibverbs with arguments of exactly its types.
macro_rules! call {
    (@any $argument:expr) => { _ };
    ($library:ident.$($call:tt)*) => { call!(c"IBVERBS_1.1" $library.$($call)*) };
    ($version:literal $library:ident.$name:ident($($argument:expr),*) $(-> $result:ty)?) => {{
        report(concat!(stringify!($name), "\n"));
        let name = concat!(stringify!($name), "\0").as_ptr().cast();
        // The host has found each of these in this file.
        let function = dlvsym($library, name, $version.as_ptr());
        core::mem::transmute::<*mut c_void, unsafe extern "C" fn($(call!(@any $argument)),*) $(-> $result)?>(
            function,
        )($($argument),*)
    }};
}

fn made<T>(object: *mut T) -> Option<*mut T> {
    (!object.is_null()).then_some(object)
}

/// The address of the first active port.
///
/// # Safety
/// `verbs` is libibverbs, and the context is open.
unsafe fn own_address(verbs: *mut c_void, context: *mut ibv_context) -> Option<ibv_ah_attr> {
    let (mut device, mut port) = (ibv_device_attr::zeroed(), ibv_port_attr::zeroed());
    let (mut dgid, mut pkey) = ([0u64; 2], 0u16);
    // SAFETY: `verbs` is libibverbs and the context is open, as this function requires. Each call
    // fills what it is given.
    unsafe {
        call!(verbs.ibv_query_device(context, &raw mut device) -> c_int);
        let port_num = (1..=device.phys_port_cnt).find(|&number| {
            call!(verbs.ibv_query_port(context, number, &raw mut port) -> c_int) == 0
                && port.state == IBV_PORT_ACTIVE
        })?;
        call!(verbs.ibv_query_gid(context, port_num, 0, &raw mut dgid) -> c_int);
        call!(verbs.ibv_query_pkey(context, port_num, 0, &raw mut pkey) -> c_int);
        let (dlid, is_global) = (port.lid, (port.link_layer == IBV_LINK_LAYER_ETHERNET).into());
        Some(ibv_ah_attr { dgid, dlid, is_global, port_num, hop_limit: 1, ..Zeroed::zeroed() })
    }
}

/// # Safety
/// `verbs` is libibverbs, and the domain is the open context's.
unsafe fn try_queues(verbs: *mut c_void, context: *mut ibv_context, pd: *mut ibv_pd, shares: bool) {
    let (mut memory, nothing) = ([0u8; 64], null_mut::<c_void>());
    // SAFETY: `verbs` is libibverbs and the domain is the open context's, as this function
    // requires. Each object is destroyed before those that it was made from.
    unsafe {
        let Some(mut address) = own_address(verbs, context) else { return };
        let port_num = address.port_num;
        if let Some(ah) = made(call!(verbs.ibv_create_ah(pd, &raw mut address) -> *mut ibv_ah)) {
            call!(verbs.ibv_destroy_ah(ah) -> c_int);
        }
        let channel = call!(c"IBVERBS_1.0" verbs.ibv_create_comp_channel(context) -> *mut c_void);
        if let Some(channel) = made(channel) {
            call!(c"IBVERBS_1.0" verbs.ibv_destroy_comp_channel(channel) -> c_int);
        }
        let (start, len, access) = (memory.as_mut_ptr(), memory.len(), IBV_ACCESS_LOCAL_WRITE);
        if let Some(mr) = made(call!(verbs.ibv_reg_mr(pd, start, len, access) -> *mut ibv_mr)) {
            call!(verbs.ibv_dereg_mr(mr) -> c_int);
        }
        let cq = call!(verbs.ibv_create_cq(context, 2, nothing, nothing, 0) -> *mut ibv_cq);
        let Some(cq) = made(cq) else { return };
        let mut wanted = ibv_srq_init_attr { max_wr: 2, max_sge: 1, ..Zeroed::zeroed() };
        let srq = shares.then(|| call!(verbs.ibv_create_srq(pd, &raw mut wanted) -> *mut ibv_srq));
        let srq = srq.and_then(made);
        let mut wanted = ibv_qp_init_attr {
            send_cq: cq,
            recv_cq: cq,
            srq: srq.unwrap_or_default(),
            cap: ibv_qp_cap {
                max_send_wr: 1,
                max_recv_wr: srq.is_none().into(),
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: IBV_QPT_RC,
            ..Zeroed::zeroed()
        };
        if let Some(qp) = made(call!(verbs.ibv_create_qp(pd, &raw mut wanted) -> *mut ibv_qp)) {
            let mut ready = ibv_qp_attr { qp_state: IBV_QPS_INIT, port_num, ..Zeroed::zeroed() };
            let mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
            call!(verbs.ibv_modify_qp(qp, &raw mut ready, mask) -> c_int);
            call!(verbs.ibv_destroy_qp(qp) -> c_int);
        }
        if let Some(srq) = srq {
            call!(verbs.ibv_destroy_srq(srq) -> c_int);
        }
        call!(verbs.ibv_destroy_cq(cq) -> c_int);
    }
}

/// # Safety
/// `verbs` is libibverbs, and the device is in its list.
unsafe fn try_device(verbs: *mut c_void, device: *mut ibv_device, shares: bool) {
    // SAFETY: `verbs` is libibverbs and the device is in its list, as this function requires.
    unsafe {
        let context = call!(verbs.ibv_open_device(device) -> *mut ibv_context);
        let Some(context) = made(context) else { return };
        if let Some(pd) = made(call!(verbs.ibv_alloc_pd(context) -> *mut ibv_pd)) {
            try_queues(verbs, context, pd, shares);
            call!(verbs.ibv_dealloc_pd(pd) -> c_int);
        }
        call!(verbs.ibv_close_device(context) -> c_int);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn main(count: c_int, words: *const *const c_char) -> c_int {
    // SAFETY: the arguments are the C library's, and the host passes the path of libibverbs.
    unsafe {
        let words = core::slice::from_raw_parts(words, count as usize);
        let &[_, path, shares, ref names @ ..] = words else { _exit(2) };
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        // For a crash that no handler can catch. A limit of 1 also keeps a core from a pipe.
        _ = setrlimit(RLIMIT_CORE, &[1; 2]) == 0 || setrlimit(RLIMIT_CORE, &[0; 2]) == 0;
        catch_crashes();
        let Some(verbs) = made(dlopen(path, RTLD_NOW)) else { _exit(2) };
        let mut len: c_int = 0;
        let list = call!(verbs.ibv_get_device_list(&raw mut len) -> *const *mut ibv_device);
        let devices =
            if list.is_null() { &[] } else { core::slice::from_raw_parts(list, len as _) };
        catch_crashes();
        for &name in names {
            let is_meant = |&&device: &&*mut ibv_device| {
                (*device).transport_type == IBV_TRANSPORT_IB
                    && CStr::from_ptr((*device).name.as_ptr()) == CStr::from_ptr(name)
            };
            if let Some(&device) = devices.iter().find(is_meant) {
                try_device(verbs, device, CStr::from_ptr(shares) == c"y");
            }
            report("\n");
        }
    }
    _exit(0)
}
