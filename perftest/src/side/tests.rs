//! Both ends of a side channel in one process.

use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, channel};

use anyhow::anyhow;
use proptest::prelude::*;

use super::*;

/// A side, and where its watcher reports. The channel closes when the watcher ends.
pub type Watched = (Side, Receiver<Loss>);

/// A client and its server.
pub fn connected() -> (Watched, Watched) {
    let watched = |socket: UnixStream, role| {
        let (report, reports) = channel();
        (Side::new(socket.into(), role, move |loss| drop(report.send(loss))).unwrap(), reports)
    };
    let (client, server) = UnixStream::pair().unwrap();
    (watched(client, Role::Client), watched(server, Role::Server))
}

#[test]
fn exchanges_larger_than_the_socket_buffers_do_not_block_each_other() {
    let ((client, _), (server, _)) = connected();
    let served = thread::spawn(move || (server.exchange(&vec![2; 4 << 20]).unwrap(), server));
    assert!(client.exchange(&vec![1; 4 << 20]).unwrap() == vec![2; 4 << 20]);
    assert!(served.join().unwrap().0 == vec![1; 4 << 20]);
}

#[test]
fn a_barrier_keeps_working_until_the_peer_arrives() {
    let ((client, _), (server, _)) = connected();
    let (release, released) = channel();
    let mut release = Some(release);
    thread::scope(|scope| {
        let server = &server;
        scope.spawn(move || released.recv().map(|()| server.barrier(thread::yield_now).unwrap()));
        client.barrier(|| release.take().into_iter().for_each(|r| r.send(()).unwrap())).unwrap();
    });
    assert!(release.is_none());
}

#[test]
fn in_loopback_an_exchange_returns_its_own_bytes() {
    assert_eq!(Side::loopback().exchange(b"address").unwrap(), b"address");
}

#[test]
fn a_death_is_noticed_by_a_side_that_is_not_reading() {
    let ((client, _), (_server, losses)) = connected();
    client.request(b"unread").unwrap();
    drop(client);
    assert_eq!(losses.recv(), Ok(Loss::Gone { peer: "client" }));
}

#[test]
fn the_reason_for_a_failure_reaches_both_the_watcher_and_the_caller() {
    let ((client, losses), (server, _)) = connected();
    server.send_failure(&anyhow!("no\u{1b}memory"));
    drop(server);
    let expected = Loss::Failed { peer: "server", reason: "no memory".into() };
    assert_eq!(losses.recv().as_ref(), Ok(&expected));
    assert_eq!(client.exchange(&[]).unwrap_err().downcast_ref(), Some(&expected));
}

#[test]
fn an_orderly_end_alarms_nobody() {
    let ((client, client_losses), (server, server_losses)) = connected();
    let served = thread::spawn(move || server.next_request().unwrap());
    client.finish().unwrap();
    assert_eq!(served.join().unwrap(), None);
    assert!(client_losses.recv().is_err() && server_losses.recv().is_err());
}

#[test]
fn an_enormous_length_or_unknown_type_is_refused_from_the_header_alone() {
    for header in [[2, 0xff, 0xff, 0xff, 0xff], [9, 1, 0, 0, 0]] {
        assert_eq!(PROTOCOL.read(&header[..]).unwrap_err().kind(), ErrorKind::InvalidData);
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_frame_is_read_back_whole_or_not_at_all(payload: Vec<u8>, cut: prop::sample::Index) {
        let mut bytes = Vec::new();
        PROTOCOL.write(&mut bytes, Type::Data, &payload).unwrap();
        prop_assert_eq!(PROTOCOL.read(&bytes[..]).unwrap(), (Type::Data, payload));
        prop_assert!(PROTOCOL.read(&bytes[..cut.index(bytes.len())]).is_err());
    }
}
