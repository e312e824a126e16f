//! The choice of adapters, ports and their settings, each on a model of the fabric that calls for it.

use std::time::{Duration, Instant};

use ucs::Status;
use uct::{Access, Endpoint, Pace, RemoteKey};

use crate::memory::{attach, far_bytes, far_region, get, put};
use crate::rig::{Member, Node, Rig, counted, inject, logged, spin};

/// Which side makes the offer is a matter of chance, so a test connects this many pairs.
const PAIRS: usize = 12;

fn connect_many(rig: &mut Rig) {
    for _ in 0..PAIRS {
        rig.renew(false);
        rig.connect();
        rig.exchange();
    }
}

/// Gives both sides new contexts with one more setting.
fn reopen(rig: &mut Rig, name: &str, value: &str) {
    rig.near.reopen(&[(name, value)]);
    rig.far((name.as_bytes().to_vec(), value.as_bytes().to_vec()), |far: &mut Node, setting| {
        let [name, value] = [setting.0, setting.1].map(|text| String::from_utf8(text).unwrap());
        far.reopen(&[(&name, &value)]);
    });
}

pub fn roce_takes_class_106_unless_the_port_has_another(rig: &mut Rig) {
    rig.connect();
    rig.exchange();
}

pub fn roce_takes_the_class_of_the_port(rig: &mut Rig) {
    rig.connect();
    rig.exchange();
}

pub fn the_users_class_comes_before_that_of_the_port(rig: &mut Rig) {
    reopen(rig, "IB_TRAFFIC_CLASS", "0");
    rig.connect();
    rig.exchange();
}

pub fn the_fastest_and_nearest_adapters_are_opened_and_one_of_each_link_layer(rig: &mut Rig) {
    let resources = rig.near.context.resources().into_iter();
    let ports = resources.filter(|it| it.device.starts_with("mlx5_")).map(|it| it.device);
    let expected = [2, 3, 4, 5, 6, 7, 8, 11].map(|index| format!("mlx5_{index}:1"));
    assert_eq!(Vec::from_iter(ports), expected);
    rig.connect();
    let key = far_region(rig, 8, Access::Write);
    put(&mut rig.near, b"reached.", key.range().start, Some(&key)).unwrap();
    assert_eq!(far_bytes(rig), b"reached.");
}

pub fn infiniband_comes_before_roce_of_the_same_speed(rig: &mut Rig) {
    rig.connect();
    rig.exchange();
    assert_eq!(counted("mlx5_0 rc_sends"), 0);
}

pub fn a_peer_with_only_the_slower_link_layer_is_reached_on_that(rig: &mut Rig) {
    rig.far((), |far, ()| far.reopen(&[("NET_DEVICES", "lo,mlx5_1:1")]));
    let log = logged(|| connect_many(rig));
    assert!(!log.contains("not used"), "{log}");
}

pub fn a_peer_with_only_the_slower_link_layer_is_reached_by_dc(rig: &mut Rig) {
    a_peer_with_only_the_slower_link_layer_is_reached_on_that(rig);
}

pub fn a_link_layer_that_loses_packets_gives_way_and_is_tried_once_by_each_side(rig: &mut Rig) {
    connect_many(rig);
    assert!((1..=2).contains(&counted("mlx5_1 unanswered")));
}

pub fn a_second_rail_that_loses_packets_is_tried_once_by_each_side(rig: &mut Rig) {
    reopen(rig, "MAX_RNDV_RAILS", "2");
    connect_many(rig);
    assert!((1..=2).contains(&counted("mlx5_1 unanswered")));
}

/// Such a provider need not set `errno`, which then holds any earlier error.
pub fn a_device_that_refuses_so_much_inline_data_is_asked_for_less(rig: &mut Rig) {
    rig.connect();
    _ = rig.near.send(80, Pace::Now);
    rig.check_delivery();
    assert!(counted("mlx5_0 inline_bytes") >= 80);
}

pub fn stalled_peers_leave_room_for_the_completions_of_others(rig: &mut Rig) {
    const STALLED: usize = 40;
    let hub = &mut rig.near;
    hub.reopen(&[("RC_TIMEOUT", "inf")]);
    let mut crowd = Member::crowd(hub, STALLED + 1);
    let mut sound = crowd.pop().unwrap();
    for member in &mut crowd {
        inject("lose,op=send,min-length=77");
        while member.is_sent(hub, 77) {}
    }
    hub.until(|hub| {
        sound.is_sent(hub, 8);
        sound.node.progress();
        sound.sent.count == 500
    });
    sound.check_delivery(hub);
}

pub fn a_rail_that_completes_nothing_is_given_up(rig: &mut Rig) {
    rig.near.reopen(&[("RC_TIMEOUT", "inf"), ("RC_RAIL_TIMEOUT", "300ms")]);
    rig.connect();
    let key = far_region(rig, 77, Access::Read);
    inject("lose,op=read,min-length=77");
    let log = logged(|| {
        assert!(get(&mut rig.near, 77, key.range().start, Some(&key)).is_err());
        rig.exchange();
    });
    assert!(log.contains("UCX_RC_RAIL_TIMEOUT"), "{log}");
}

/// Makes the only rail run out of retries, and returns the key of 77 bytes at the peer.
fn lose_the_rail(rig: &mut Rig) -> RemoteKey {
    rig.connect();
    let key = far_region(rig, 77, Access::ReadWrite);
    inject("syndrome=0x15,op=read,min-length=77");
    let mut read = || get(&mut rig.near, 77, key.range().start, Some(&key));
    assert_eq!([read(), read()], [Err(Status::EndpointTimeout), Err(Status::Unsupported)]);
    key
}

/// The first trial fails, and after the second both sides use the rail again.
pub fn a_lost_rail_is_tried_again_in_silence_until_it_answers(rig: &mut Rig) {
    let key = lose_the_rail(rig);
    inject("syndrome=0x15,op=read");
    let start = Instant::now();
    let log = logged(|| {
        while put(&mut rig.near, &[7; 77], key.range().start, Some(&key)).is_err() {
            assert!(start.elapsed() < Duration::from_secs(30), "the rail has not come back");
            rig.exchange();
        }
    });
    assert_eq!((log.as_str(), far_bytes(rig)), ("", vec![7; 77]));
    let region = rig.near.context.allocate(8, Access::Read).unwrap();
    let read = |far: &mut Node, key: Vec<u8>| {
        let key = attach(far, &key);
        u64::from(get(far, 8, key.range().start, Some(&key)).is_ok())
    };
    while rig.far(region.key(), read) == 0 {
        assert!(start.elapsed() < Duration::from_secs(30), "the peer's end has not come back");
        rig.exchange();
    }
    assert_eq!(rig.near.lane().replayed(), 0);
}

/// Neither a flush nor the watchdog counts the trial's read.
pub fn a_trial_that_gets_no_answer_holds_up_nothing(rig: &mut Rig) {
    rig.near.reopen(&[("RC_TIMEOUT", "inf"), ("RC_RAIL_TIMEOUT", "1s")]);
    let key = lose_the_rail(rig);
    let (reads, start) = (counted("mlx5_0 rc_reads"), Instant::now());
    inject("lose,op=read");
    let log = logged(|| {
        // A flush may read too, so none comes before the two trials.
        while counted("mlx5_0 rc_reads") == reads {
            assert!(start.elapsed() < Duration::from_secs(30), "the rail is not tried again");
            rig.exchange();
        }
        (0..2).for_each(|_| rig.exchange());
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(2) {
            rig.exchange();
            _ = rig.near.send(8, Pace::Now);
            rig.near.flush();
            rig.check_delivery();
            assert_eq!(
                get(&mut rig.near, 8, key.range().start, Some(&key)),
                Err(Status::Unsupported)
            );
        }
    });
    assert_eq!((log.as_str(), rig.near.lane().replayed()), ("", 0));
}

/// Nothing is awaited of a peer that the keepalive has missed meanwhile, so this may take another try.
pub fn no_progress_call_waits_for_a_late_goodbye(rig: &mut Rig) {
    let mut returns_first = || {
        rig.renew(false);
        rig.connect();
        rig.exchange();
        let address = rig.far_address();
        rig.far((), |_, ()| inject("late=600000000"));
        rig.freeze_far();
        rig.near.disconnect();
        // A new connection tells of the end of the old one without a progress call there.
        rig.near.worker.connect(&address).unwrap();
        let ended = rig.far((), |far, ()| {
            spin(|| (!far.worker.has_connection_event()).then_some(false));
            far.progress();
            let ended = far.inbox.ended.len() as u64;
            assert!(far.ending().is_err());
            ended
        });
        rig.thaw_far();
        ended == 0
    };
    assert!((0..10).any(|_| returns_first()));
}
