//! A sleeping worker is woken by every kind of event, and sleeps again afterwards.

use std::time::Duration;

use ucs::Status;
use uct::{Endpoint, Pace, Rest};

use crate::rig::{Node, Rig};

pub fn a_worker_made_without_wakeup_cannot_sleep(rig: &mut Rig) {
    assert!(rig.near.worker.descriptor().is_none());
    assert_eq!(rig.near.worker.arm(Rest::Yes, None).unwrap_err().status(), Status::Unsupported);
}

pub fn a_message_wakes_its_receiver(rig: &mut Rig) {
    rig.renew(true);
    let Some(_) = rig.connect_for_messages() else { return };
    let is_own_sender = !rig.reaches_others();
    rig.near.frozen = true;
    for _ in 0..3 {
        rig.near.settle();
        rig.far((), |far, ()| _ = far.send(8, Pace::Now));
        // A worker that sends to itself is awake, and must only be kept from sleeping.
        assert!(if is_own_sender { !rig.near.arm(None) } else { rig.near.is_woken() });
        rig.check_delivery();
    }
}

pub fn a_new_connection_wakes_both_sides(rig: &mut Rig) {
    rig.renew(true);
    let address = rig.near.worker.address().unwrap();
    rig.near.settle();
    let far = rig.start(address, |far, address| {
        far.worker.connect(&address).unwrap();
        far.sleep_until(|far| far.inbox.connections.len() == 1);
    });
    rig.near.sleep_until(|near| near.inbox.connections.len() == 1);
    rig.finish(far);
    rig.exchange();
}

pub fn the_waker_ends_or_prevents_a_sleep(rig: &mut Rig) {
    rig.renew(true);
    rig.connect();
    rig.near.settle();
    let waker = rig.near.worker.waker();
    let thread = std::thread::spawn(move || waker.wake());
    assert!(rig.near.is_woken());
    thread.join().unwrap();
    rig.near.settle();
    rig.near.worker.waker().wake();
    assert!(!rig.near.arm(None));
}

pub fn a_sleep_ends_at_its_limit(rig: &mut Rig) {
    rig.renew(true);
    rig.connect();
    for limit in [Duration::ZERO, Duration::from_millis(2)] {
        rig.near.settle();
        rig.near.until(|near| near.arm(Some(limit)));
        assert!(rig.near.is_woken());
    }
    rig.near.until(|near| near.arm(Some(Duration::MAX)) && !near.wakes_within(Duration::ZERO));
}

pub fn the_death_of_a_peer_wakes_once(rig: &mut Rig) {
    rig.renew(true);
    if !rig.reaches_others() {
        return;
    }
    rig.connect();
    rig.exchange();
    rig.near.settle();
    rig.kill_far();
    assert!(rig.near.is_woken());
    rig.near.sleep_until(|near| !near.inbox.ended.is_empty());
    rig.near.settle();
    assert_eq!(rig.near.inbox.ended.len(), 1);
}

pub fn no_wakeup_is_lost_in_many_round_trips(rig: &mut Rig) {
    fn play(node: &mut Node, serves: u64) {
        for round in 0..1000 {
            node.sleep_until(|node| node.inbox.received.count + serves > round);
            let posted = node.send(round as usize, Pace::Burst);
            node.sleep_until(|node| node.is_complete(posted));
        }
    }
    rig.renew(true);
    let Some(_) = rig.connect_for_messages() else { return };
    let far = rig.start(1, play);
    if rig.near.sent.count == 0 {
        play(&mut rig.near, 0);
    }
    rig.finish(far);
    rig.check_delivery();
}

pub fn room_wakes_a_sender_that_was_refused(rig: &mut Rig) {
    const MESSAGES: u64 = 1500;
    rig.renew(true);
    let Some(max) = rig.connect_for_messages() else { return };
    let has_zero_copy = rig.near.lane().capabilities().max_zero_copy > 0;
    rig.freeze_far();
    _ = rig.near.fill(max, Pace::Now);
    let receiver = rig.reaches_others().then(|| {
        // Trying again in vain does not keep the sender awake.
        rig.near.until(|near| {
            near.try_send(max, Pace::Now).is_none()
                && near.arm(None)
                && !near.wakes_within(Duration::ZERO)
        });
        rig.start((), |far, ()| far.sleep_until(|far| far.inbox.received.count == MESSAGES))
    });
    while rig.near.sent.count < MESSAGES {
        if has_zero_copy && rig.near.sent.count.is_multiple_of(100) {
            let posted = rig.near.insist(|near| near.try_send_zero_copy(1 << 20));
            rig.near.sleep_until(|near| near.is_complete(posted));
        } else {
            rig.near.sleep_until(|near| near.try_send(max, Pace::Burst).is_some());
        }
    }
    let flush = rig.near.lane().flush();
    rig.near.sleep_until(|near| near.is_complete(flush));
    receiver.into_iter().for_each(|receiver| rig.finish(receiver));
    rig.check_delivery();
}
