//! Shares `SIGBUS` with the program. It sets and reads its own action as ever, and gets every fault that
//! is not a doorbell. It cannot block the signal, since the kernel kills a thread that faults while it does.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::SeqCst};

use libc::{SIG_DFL, SIG_IGN, SIGBUS, sighandler_t, siginfo_t, sigset_t};
use nix::errno::Errno;

use crate::hooks::next;

/// Whether the kernel has our handler. The program's is then in the two below.
static INSTALLED: AtomicBool = AtomicBool::new(false);
static HANDLER: AtomicUsize = AtomicUsize::new(SIG_DFL);
static FLAGS: AtomicI32 = AtomicI32::new(0);

fn action(handler: sighandler_t, flags: c_int) -> libc::sigaction {
    // SAFETY: all zeros is an action with an empty mask.
    libc::sigaction { sa_sigaction: handler, sa_flags: flags, ..unsafe { std::mem::zeroed() } }
}

/// # Safety
/// As the C library's `sigaction`.
unsafe fn real_sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        next!(sigaction(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int)(
            signal, new, old,
        )
    }
}

/// Takes the signal, or takes it back from a library that went round the hooks below.
pub fn install() {
    let mut ours = action(on_fault as *const () as sighandler_t, libc::SA_SIGINFO);
    let mut theirs = action(SIG_DFL, 0);
    // SAFETY: both actions are valid. The full mask keeps other handlers off our locks.
    unsafe {
        libc::sigfillset(&mut ours.sa_mask);
        real_sigaction(SIGBUS, &ours, &mut theirs);
    }
    if theirs.sa_sigaction != ours.sa_sigaction {
        HANDLER.store(theirs.sa_sigaction, SeqCst);
        FLAGS.store(theirs.sa_flags, SeqCst);
    }
    INSTALLED.store(true, SeqCst);
}

unsafe extern "C" fn on_fault(signal: c_int, info: *mut siginfo_t, context: *mut libc::ucontext_t) {
    let errno = Errno::last_raw();
    // SAFETY: the kernel's arguments to a handler.
    let emulated = unsafe {
        (*info).si_code == libc::BUS_ADRERR
            && super::emulate((*info).si_addr() as usize, &mut *context)
    };
    Errno::set_raw(errno);
    if emulated {
        return;
    }
    let handler = HANDLER.load(SeqCst);
    if FLAGS.load(SeqCst) & libc::SA_RESETHAND != 0 {
        HANDLER.store(SIG_DFL, SeqCst);
    }
    // SAFETY: the program gave this handler for this signal. One that takes only the first argument
    // ignores the registers that hold the others.
    unsafe {
        libc::pthread_sigmask(libc::SIG_SETMASK, &(*context).uc_sigmask, null_mut());
        if handler == SIG_DFL || handler == SIG_IGN {
            real_sigaction(signal, &action(SIG_DFL, 0), null_mut());
            libc::raise(signal);
        } else {
            type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);
            std::mem::transmute::<sighandler_t, Handler>(handler)(signal, info, context.cast());
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    // SAFETY: the caller's arguments, each null or valid.
    unsafe {
        if signal != SIGBUS || !INSTALLED.load(SeqCst) {
            return real_sigaction(signal, new, old);
        }
        let previous = action(HANDLER.load(SeqCst), FLAGS.load(SeqCst));
        if let Some(new) = new.as_ref() {
            HANDLER.store(new.sa_sigaction, SeqCst);
            FLAGS.store(new.sa_flags, SeqCst);
        }
        if !old.is_null() {
            old.write(previous);
        }
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
    if signal == SIGBUS && INSTALLED.load(SeqCst) {
        FLAGS.store(libc::SA_RESTART, SeqCst);
        return HANDLER.swap(handler, SeqCst);
    }
    // SAFETY: the caller's arguments, to the function that it meant.
    unsafe { next!(signal(c_int, sighandler_t) -> sighandler_t)(signal, handler) }
}

macro_rules! mask_hooks {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int {
            // SAFETY: the caller's arguments, each null or valid, to the function that it meant.
            unsafe {
                let mut set = new.as_ref().copied();
                if let Some(set) = set.as_mut().filter(|_| how != libc::SIG_UNBLOCK) {
                    libc::sigdelset(set, SIGBUS);
                }
                let new = set.as_ref().map_or(null(), std::ptr::from_ref);
                next!($name(c_int, *const sigset_t, *mut sigset_t) -> c_int)(how, new, old)
            }
        }
    )*};
}
mask_hooks!(sigprocmask, pthread_sigmask);
