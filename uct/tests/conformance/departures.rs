//! A process that exits, or drops its worker, without closing loses no message that was reported done.

use std::sync::atomic::{AtomicPtr, Ordering};

use uct::{Pace, Posted};

use crate::rig::{Node, Rig, Tally};

/// Connects, and leaves the far side with unread data, which makes the kernel reset a TCP connection
/// when it is closed. Returns false if the transport carries no messages to another process.
fn prepare(rig: &mut Rig) -> bool {
    if !rig.reaches_others() || rig.connect_for_messages().is_none() {
        return false;
    }
    rig.freeze_far();
    _ = rig.near.send(100, Pace::Now);
    rig.near.frozen = true;
    true
}

/// Sends, without progress, all that the lane reports done. That is more than a TCP peer's kernel takes.
fn fill(node: &mut Node, (): ()) -> Tally {
    assert_eq!(node.fill(8000, Pace::NowOrNever), Posted::Done);
    node.sent
}

fn exit_far(rig: &mut Rig) {
    _ = rig.start::<(), ()>((), |_, ()| std::process::exit(0));
}

#[track_caller]
fn check_orderly_end(node: &mut Node, sent: Tally) {
    let ending = node.ending();
    assert_eq!((node.inbox.received, ending), (sent, Ok(())));
}

pub fn an_exit_loses_no_done_message_to_a_peer_that_does_not_progress(rig: &mut Rig) {
    if prepare(rig) {
        let sent = rig.far((), fill);
        exit_far(rig);
        rig.reap_far();
        // The reset that answers this destroys whatever the sender's kernel still holds.
        _ = rig.near.try_send(100, Pace::Now);
        check_orderly_end(&mut rig.near, sent);
    }
}

pub fn an_exit_loses_no_done_message_to_a_peer_that_progresses(rig: &mut Rig) {
    if prepare(rig) {
        let sent = rig.far((), fill);
        exit_far(rig);
        check_orderly_end(&mut rig.near, sent);
        rig.reap_far();
    }
}

pub fn a_dropped_worker_loses_no_done_message(rig: &mut Rig) {
    if prepare(rig) {
        let sent = rig.far((), fill);
        rig.far((), |far, ()| far.renew(false));
        rig.kill_far();
        _ = rig.near.try_send(100, Pace::Now);
        check_orderly_end(&mut rig.near, sent);
    }
}

/// The handler is registered before the context is made, so one of the library's own would run first.
pub fn an_exit_handler_can_still_send(rig: &mut Rig) {
    static NODE: AtomicPtr<Node> = AtomicPtr::new(std::ptr::null_mut());
    extern "C" fn send() {
        // SAFETY: the node is on the stack of the exiting thread, whose frames are never used again.
        let node = unsafe { &mut *NODE.load(Ordering::Relaxed) };
        assert_eq!(node.try_send(500, Pace::NowOrNever), Some(Posted::Done));
    }
    if rig.near.context.resources()[0].capabilities.reach == uct::Reach::Worker {
        return;
    }
    // SAFETY: the handler is a function of this program.
    rig.far((), |_, ()| assert_eq!(unsafe { libc::atexit(send) }, 0));
    if prepare(rig) {
        _ = rig.start::<(), ()>((), |far, ()| {
            NODE.store(far, Ordering::Relaxed);
            std::process::exit(0)
        });
        rig.reap_far();
        let mut sent = Tally::default();
        sent.add(500);
        check_orderly_end(&mut rig.near, sent);
    }
}

pub fn the_exit_of_a_forked_child_leaves_the_connection_alone(rig: &mut Rig) {
    if !rig.reaches_others() || rig.connect_for_messages().is_none() {
        return;
    }
    rig.far((), |_, ()| {
        let mut status = -1;
        // SAFETY: the child only exits, and the status outlives the call.
        unsafe {
            match libc::fork() {
                0 => libc::exit(0),
                child => assert_eq!(libc::waitpid(child, &mut status, 0), child),
            }
        }
        assert_eq!(status, 0);
    });
    rig.exchange();
    // A goodbye from the child would make this look orderly.
    rig.kill_far();
    assert!(rig.near.ending().is_err());
}

pub fn an_exit_does_not_wait_for_good_for_a_stopped_peer(rig: &mut Rig) {
    if !rig.reaches_others() || rig.connect_for_messages().is_none() {
        return;
    }
    let (far, mut status) = (rig.far_pid(), 0);
    // SAFETY: the process is this test's child, and the status outlives the call.
    unsafe {
        assert_eq!(libc::kill(far, libc::SIGSTOP), 0);
        assert_eq!(libc::waitpid(far, &mut status, libc::WUNTRACED), far);
    }
    fill(&mut rig.near, ());
    // The supervisor checks that this process then ends well, within its time limit.
    crate::rig::exit_near();
}
