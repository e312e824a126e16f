//! Back-pressure, pauses, and what it means that a message is done or flushed.

use uct::{Endpoint, Pace, Posted};

use crate::rig::{Node, Rig};

pub fn a_pause_leaves_the_other_messages_for_later(rig: &mut Rig) {
    let Some(_) = rig.connect_for_messages() else { return };
    rig.freeze_far();
    (0..50).for_each(|len| _ = rig.near.send(len, Pace::Now));
    rig.far(rig.near.sent, |far, sent| {
        far.inbox.pauses = true;
        let mut before = 0;
        far.until(|far| {
            let count = far.inbox.received.count;
            assert!(count - std::mem::replace(&mut before, count) <= 1);
            count == sent.count
        });
    });
    rig.check_delivery();
}

pub fn a_full_lane_refuses_without_effect_and_recovers(rig: &mut Rig) {
    let Some(max) = rig.connect_for_messages() else { return };
    for (len, pace) in [(max, Pace::Burst), (1000, Pace::Now), (max / 3, Pace::NowOrNever)] {
        rig.freeze_far();
        let last = rig.near.fill(len, pace);
        rig.thaw_far();
        _ = rig.near.send(max, pace);
        rig.near.complete(last);
        rig.exchange();
    }
}

pub fn the_first_message_of_a_burst_goes_at_once(rig: &mut Rig) {
    let Some(_) = rig.connect_for_messages() else { return };
    for _ in 0..3 {
        rig.near.progress();
        assert_eq!(rig.near.try_send(8, Pace::Burst), Some(Posted::Done));
        let second = rig.near.send(8, Pace::Burst);
        assert_eq!(rig.near.try_send(8, Pace::Now), Some(Posted::Done));
        assert!(rig.near.is_complete(second));
        rig.check_delivery();
    }
}

/// The smallest socket buffers make a TCP lane keep part of what it takes.
fn use_small_buffers(node: &mut Node, wakeup: u64) {
    let mut config = node.transport.config();
    config.set("UCX_TCP_SNDBUF", "16k").unwrap();
    *node = Node::on(node.transport, uct::Context::new(&config).unwrap(), wakeup != 0);
}

pub fn done_messages_arrive_although_the_sender_never_progresses_again(rig: &mut Rig) {
    use_small_buffers(&mut rig.near, 0);
    let Some(max) = rig.connect_for_messages() else { return };
    rig.freeze_far();
    assert_eq!(rig.near.fill(max, Pace::NowOrNever), Posted::Done);
    rig.near.frozen = true;
    rig.far(rig.near.sent, Node::expect);
}

pub fn a_send_that_completed_behind_the_workers_back_keeps_it_awake(rig: &mut Rig) {
    use_small_buffers(&mut rig.near, 1);
    let Some(max) = rig.connect_for_messages() else { return };
    rig.near.settle();
    rig.freeze_far();
    // Too little for the receiver to acknowledge, which would wake the sender anyway.
    _ = rig.near.send(max, Pace::NowOrNever);
    let last = rig.near.send(8, Pace::Burst);
    let was_complete = rig.near.is_complete(last);
    rig.near.frozen = true;
    rig.far((), |far, ()| far.until(|far| far.inbox.received.count > 0));
    assert!(was_complete || !rig.near.arm(None) || rig.near.is_woken());
    rig.near.frozen = false;
    rig.check_delivery();
}

pub fn a_flush_does_not_need_the_peer_to_progress(rig: &mut Rig) {
    let carries_messages = rig.connect_for_messages().is_some();
    rig.freeze_far();
    assert_eq!(rig.near.lane().flush(), Posted::Done);
    if carries_messages {
        let posted: Vec<_> = (0..20).map(|_| rig.near.send(100, Pace::Burst)).collect();
        rig.near.flush();
        assert!(posted.into_iter().all(|posted| rig.near.is_complete(posted)));
    }
    rig.check_delivery();
}

pub fn flushed_messages_outlive_their_sender(rig: &mut Rig) {
    if !rig.reaches_others() || rig.connect_for_messages().is_none() {
        return;
    }
    rig.freeze_far();
    // The sender leaves this unread, which makes its exit reset a TCP connection.
    _ = rig.near.send(100, Pace::Now);
    rig.near.frozen = true;
    let sent = rig.far((), |far, ()| {
        (0..30).for_each(|_| _ = far.send(1000, Pace::Burst));
        let flush = far.lane().flush();
        crate::rig::spin(|| (!far.is_complete(flush)).then_some(false));
        far.sent
    });
    _ = rig.start::<(), ()>((), |_, ()| {
        // SAFETY: the process ends here, and runs none of its destructors.
        unsafe { libc::_exit(0) }
    });
    rig.reap_far();
    assert!(rig.near.ending().is_err());
    assert_eq!(rig.near.inbox.received, sent);
}
