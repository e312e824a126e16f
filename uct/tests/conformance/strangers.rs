//! Whatever connects to a worker's TCP port without its address gets nothing, and costs nothing.

use std::io::{Read, Write};
use std::net::TcpStream;

use ucs::Status;
use uct::Address;

use crate::rig::{Node, Rig, pattern, tcp_sockets};
use crate::secrets::SECRET;

fn visit_far(rig: &mut Rig) -> TcpStream {
    let port = rig.far((), |far, ()| {
        far.worker.address().unwrap();
        let listener = tcp_sockets().into_iter().find(|socket| socket.is_listener().unwrap());
        u64::from(listener.unwrap().local_addr().unwrap().as_socket().unwrap().port())
    });
    TcpStream::connect((rig.near.transport.ip(), port as u16)).unwrap()
}

/// What the worker says before it hangs up.
fn reply_to(rig: &mut Rig, bytes: &[u8]) -> String {
    let (mut stream, mut reply) = (visit_far(rig), Vec::new());
    // Either may end in a reset, since the worker does not read all of it.
    _ = stream.write_all(bytes);
    _ = stream.read_to_end(&mut reply);
    String::from_utf8_lossy(&reply).into()
}

pub fn garbage_is_dropped_without_a_word(rig: &mut Rig) {
    // A refusal starts with the magic and the worker's own version.
    let refusal = reply_to(rig, b"RUCX\x63\x00\x00\x00");
    let [too_long, unknown_kind] =
        [b"\x00\xff\xff", b"\xee\x00\x00"].map(|rest| [&refusal.as_bytes()[..5], rest].concat());
    for bytes in [&b"GET / HTTP/1.1\r\n\r\n"[..], pattern(0, 50_000), &too_long, &unknown_kind] {
        assert_eq!(reply_to(rig, bytes), "");
    }
    rig.connect();
    rig.exchange();
}

pub fn another_wire_version_is_told_why_it_is_dropped(rig: &mut Rig) {
    assert!(reply_to(rig, b"RUCX\x63\x00\x00\x00").contains("and 99 of rucx's wire protocol"));
    rig.connect();
    rig.exchange();
}

pub fn a_wrong_secret_makes_no_connection(rig: &mut Rig) {
    for at in [SECRET.start, SECRET.end - 1] {
        let mut bytes = rig.far_address().as_bytes().to_vec();
        bytes[at] ^= 1;
        let mut stranger = Node::new(rig.near.transport);
        stranger.worker.connect(&Address::from_bytes(&bytes).unwrap()).unwrap();
        assert_eq!(stranger.ending().unwrap_err().status(), Status::Unreachable);
    }
    rig.connect();
    rig.exchange();
    rig.far((), |far, ()| assert!(far.inbox.ended.is_empty()));
}

pub fn silent_strangers_are_bounded_and_hold_nobody_up(rig: &mut Rig) {
    let mut first = visit_far(rig);
    first.write_all(b"RUC").unwrap();
    let at = first.peer_addr().unwrap();
    let others: Vec<_> = (0..520).map(|_| TcpStream::connect(at).unwrap()).collect();
    assert_eq!(first.read(&mut [0]).unwrap_or(0), 0);
    rig.connect();
    rig.exchange();
    drop(others);
}
