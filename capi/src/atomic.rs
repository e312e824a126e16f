//! Atomics, in three generations of calls.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use ucp::RemoteKey;
use ucp::raw::AtomicOp::{self, Add, And, CompareSwap, Or, Swap, Xor};
use ucp::raw::{Action, Atomic, MemoryType, Width};
use ucs::{Result, Status};
use uct::device;

use crate::abi::*;
use crate::datatype::{BYTES, Buffer, element_size};
use crate::ffi::{self, Object, as_pointer, as_status, pointer_of, present};
use crate::object::device::{has_driver, is_surely_host};
use crate::object::worker::Endpoint;
use crate::operation::header::{detach, wait};
use crate::operation::options::{Kind, Notify, Options, Timing};
use crate::operation::post::post_on;
use crate::rma::{GET, access};

/// The operations, indexed by `ucp_atomic_op_t` or `ucp_atomic_fetch_op_t`.
const OPERATIONS: &[AtomicOp] = &[Add, Swap, CompareSwap, And, Or, Xor];

/// The remote word of an atomic: its endpoint, address and rkey.
#[derive(Clone, Copy)]
struct Target(ucp_ep_h, u64, ucp_rkey_h);

fn width(size: usize) -> Result<Width> {
    match size {
        4 => Ok(Width::U32),
        8 => Ok(Width::U64),
        _ => Err(ffi::invalid("an atomic works on one word of 4 or 8 bytes")),
    }
}

fn choose(operations: &[AtomicOp], number: u32) -> Result<AtomicOp> {
    let operation = operations.get(number as usize).copied();
    operation.ok_or_else(|| ffi::invalid(format!("there is no atomic operation {number}")))
}

/// # Safety
/// The word is readable.
#[inline(always)]
unsafe fn load(word: *const c_void, width: Width) -> Result<u64> {
    // SAFETY: `word` is readable for `width` bytes, as this function requires.
    unsafe {
        if is_on_device(word) {
            let mut bytes = [0; 8];
            device::read(word.cast(), &mut bytes[..width as usize])?;
            Ok(u64::from_le_bytes(bytes))
        } else if width == Width::U32 {
            Ok(word.cast::<u32>().read_unaligned().into())
        } else {
            Ok(word.cast::<u64>().read_unaligned())
        }
    }
}

/// # Safety
/// The word is writable, and as long as `bytes`.
#[inline(always)]
unsafe fn store(word: *mut c_void, bytes: &[u8]) -> Result<()> {
    // SAFETY: `word` is writable for that many bytes, as this function requires.
    unsafe {
        if is_on_device(word) {
            return device::write(word.cast(), bytes);
        }
        word.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
    }
    Ok(())
}

#[inline(always)]
fn is_on_device(word: *const c_void) -> bool {
    !is_surely_host(word) && has_driver() && device::memory_type(word.cast()) != MemoryType::Host
}

/// Open MPI 4 learns that its accesses are done from adding zero to the aligned word around their
/// target, which may reach outside a small region, or start at its end if they had no bytes. For
/// that, this gives the part that is inside.
#[inline(always)]
fn overhanging_read(
    atomic: &Atomic,
    address: u64,
    key: &RemoteKey,
) -> Option<std::ops::Range<u64>> {
    let (start, end) = (key.address(), key.address() + key.len() as u64);
    let word_end = address.checked_add(8).filter(|_| address.is_multiple_of(8))?;
    let is_read = (atomic.op, atomic.width, atomic.operand) == (Add, Width::U64, 0);
    let overhangs = (address < start || word_end > end) && address <= end && word_end > start;
    (is_read && overhangs).then(|| address.max(start)..word_end.min(end))
}

/// Starts an atomic, which fetches unless `result` is null. A compare-and-swap compares with
/// `value`, and stores what is in `result`.
///
/// # Safety
/// The target's handles are null or live, and `result` is null or holds a word until completion.
#[inline(never)]
unsafe fn apply(
    Target(ep, address, rkey): Target,
    (op, width, value): (AtomicOp, Width, u64),
    result: *mut c_void,
    options: Options,
) -> *mut c_void {
    let (options, fetch) = (options.of_another_buffer(), !result.is_null());
    // SAFETY: `ep` and `rkey` are null or live, and `result` is null or holds a word until
    // completion.
    pointer_of(|| unsafe {
        let key = RemoteKey::of(rkey)?;
        let atomic = match op {
            Swap | CompareSwap if !fetch => {
                return Err(ffi::invalid("a swap needs a place for the old value"));
            }
            CompareSwap => Atomic::new(op, width, load(result, width)?, value),
            _ => Atomic::new(op, width, value, 0),
        };
        if fetch && let Some(inside) = overhanging_read(&atomic, address, key) {
            store(result, &[0; 8])?;
            let part = Buffer(
                result.byte_add((inside.start - address) as usize),
                (inside.end - inside.start) as usize,
            );
            return Ok(access::<GET>(ep, part, inside.start, rkey, move || options));
        }
        let buffer = Buffer(result, if fetch { width as usize } else { 0 });
        Ok(post_on(
            ep,
            || options,
            buffer,
            |endpoint, _| Ok(Action::Atomic { endpoint, address, key, atomic, fetch }),
        ))
    })
}

/// Starts an atomic that fetches nothing and has no options.
#[inline(always)]
unsafe fn apply_plain(target: Target, operation: (AtomicOp, Width, u64)) -> *mut c_void {
    // SAFETY: the target's handles are null or live, and there is no local buffer.
    unsafe { apply(target, operation, std::ptr::null_mut(), Options::PLAIN) }
}

/// Frees the request of a non-fetching atomic, which needs no buffer and so counts as complete.
///
/// # Safety
/// `started` is NULL, a status, or a request that has not been freed.
unsafe fn forget(started: *mut c_void) -> Status {
    // SAFETY: `started` is NULL, a status or a live request, as this function requires.
    match unsafe { detach(started) } {
        Status::InProgress => Status::Ok,
        status => status,
    }
}

/// Applies an atomic operation to an aligned word of the peer's. `buffer` has the operand, `count` is 1,
/// and the datatype is `ucp_dt_make_contig` of 4 or 8. With a `reply_buffer` it fetches the old value.
/// Without that, a callback or a request, it returns NULL or an error, and is done after a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_op_nbx(
    ep: ucp_ep_h,
    opcode: MaybeUninit<ucp_atomic_op_t>,
    buffer: *const c_void,
    count: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    // SAFETY: `ep` and `rkey` are null or live, `param` is null or has the fields that its mask
    // names, `buffer` holds one word, and so does a reply buffer, until completion.
    pointer_of(|| unsafe {
        let options = Options::read(param, Kind::Send);
        options.check().and(present(buffer, "operand"))?;
        if options.has(UCP_OP_ATTR_FIELD_MEMORY_TYPE) {
            options.known_memory_type(&Endpoint::of(ep)?.worker.context)?;
        }
        let op = choose(OPERATIONS, ffi::number(opcode))?;
        let width = width(element_size(options.datatype()).filter(|_| count == 1).unwrap_or(0))?;
        let result = options.reply_buffer();
        result.map_or(Ok(()), |result| present(result, "reply buffer"))?;
        let is_watched = result.is_some()
            || options.request().is_some()
            || options.timing() != Timing::AtOnce
            || options.notify().is_some();
        let (target, operation) =
            (Target(ep, remote_addr, rkey), (op, width, load(buffer, width)?));
        let started = apply(target, operation, result.unwrap_or_default(), options);
        Ok(if is_watched { started } else { as_pointer(forget(started)) })
    })
}

/// An older atomic that fetches nothing, on a word of `op_size` bytes. It is done after a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_post(
    ep: ucp_ep_h,
    opcode: MaybeUninit<ucp_atomic_post_op_t>,
    value: u64,
    op_size: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> Status {
    // SAFETY: `ep` and `rkey` are null or live, and there is no local buffer.
    as_status(pointer_of(|| unsafe {
        let operation =
            (choose(&[Add, And, Or, Xor], ffi::number(opcode))?, width(op_size)?, value);
        Ok(as_pointer(forget(apply_plain(Target(ep, remote_addr, rkey), operation))))
    }))
}

/// An older atomic that fetches the old value of a word of `op_size` bytes into `result`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fetch_nb(
    ep: ucp_ep_h,
    opcode: MaybeUninit<ucp_atomic_fetch_op_t>,
    value: u64,
    result: *mut c_void,
    op_size: usize,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    cb: ucp_send_callback_t,
) -> ucs_status_ptr_t {
    // SAFETY: `ep` and `rkey` are null or live, and `result` is null or holds `op_size` bytes until
    // completion.
    pointer_of(|| unsafe {
        present(result, "place for the result")?;
        let operation = (choose(OPERATIONS, ffi::number(opcode))?, width(op_size)?, value);
        Ok(apply(
            Target(ep, remote_addr, rkey),
            operation,
            result,
            Options::older(BYTES, cb.map(Notify::OldSend)),
        ))
    })
}

/// Applies one of the oldest atomics, and waits for it. `result` starts as `stored`.
///
/// # Safety
/// The target's handles are null or live, and `result` is null or writable.
unsafe fn fetch_now<W: Into<u64>>(
    target: Target,
    op: AtomicOp,
    value: W,
    stored: W,
    result: *mut W,
) -> Status {
    // SAFETY: the target's handles are null or live, and `result` is null or writable until `wait`
    // returns.
    unsafe {
        wait(pointer_of(|| {
            present(result, "place for the result")?;
            store(result.cast(), &stored.into().to_le_bytes()[..size_of::<W>()])?;
            let operation = (op, width(size_of::<W>())?, value.into());
            Ok(apply(target, operation, result.cast(), Options::PLAIN))
        }))
    }
}

/// Adds to a 32-bit word, and progresses until that is on its way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_add32(
    ep: ucp_ep_h,
    add: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> Status {
    // SAFETY: `ep` and `rkey` are null or live, and there is no local buffer.
    unsafe { wait(apply_plain(Target(ep, remote_addr, rkey), (Add, Width::U32, add.into()))) }
}

/// Adds to a 64-bit word, and progresses until that is on its way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_add64(
    ep: ucp_ep_h,
    add: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
) -> Status {
    // SAFETY: `ep` and `rkey` are null or live, and there is no local buffer.
    unsafe { wait(apply_plain(Target(ep, remote_addr, rkey), (Add, Width::U64, add))) }
}

/// Adds to a 32-bit word, and progresses until `result` has its old value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fadd32(
    ep: ucp_ep_h,
    add: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> Status {
    // SAFETY: `ep` and `rkey` are null or live, and `result` is null or writable.
    unsafe { fetch_now(Target(ep, remote_addr, rkey), Add, add, 0, result) }
}

/// Stores a 32-bit word, and progresses until `result` has its old value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_swap32(
    ep: ucp_ep_h,
    swap: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> Status {
    // SAFETY: `ep` and `rkey` are null or live, and `result` is null or writable.
    unsafe { fetch_now(Target(ep, remote_addr, rkey), Swap, swap, 0, result) }
}

/// Stores a 32-bit word if it equals `compare`, and progresses until `result` has its old value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_cswap32(
    ep: ucp_ep_h,
    compare: u32,
    swap: u32,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u32,
) -> Status {
    // SAFETY: `ep` and `rkey` are null or live, and `result` is null or writable.
    unsafe { fetch_now(Target(ep, remote_addr, rkey), CompareSwap, compare, swap, result) }
}

/// Adds to a 64-bit word, and progresses until `result` has its old value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_fadd64(
    ep: ucp_ep_h,
    add: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> Status {
    // SAFETY: `ep` and `rkey` are null or live, and `result` is null or writable.
    unsafe { fetch_now(Target(ep, remote_addr, rkey), Add, add, 0, result) }
}

/// Stores a 64-bit word, and progresses until `result` has its old value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_swap64(
    ep: ucp_ep_h,
    swap: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> Status {
    // SAFETY: `ep` and `rkey` are null or live, and `result` is null or writable.
    unsafe { fetch_now(Target(ep, remote_addr, rkey), Swap, swap, 0, result) }
}

/// Stores a 64-bit word if it equals `compare`, and progresses until `result` has its old value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_atomic_cswap64(
    ep: ucp_ep_h,
    compare: u64,
    swap: u64,
    remote_addr: u64,
    rkey: ucp_rkey_h,
    result: *mut u64,
) -> Status {
    // SAFETY: `ep` and `rkey` are null or live, and `result` is null or writable.
    unsafe { fetch_now(Target(ep, remote_addr, rkey), CompareSwap, compare, swap, result) }
}
