//! TCP connections that break under traffic are repaired, with nothing lost, repeated or reordered.

use std::net::Shutdown;
use std::os::fd::BorrowedFd;

use rucx_tests::{Random, check, descriptors, jobs, pattern, reset_connections, until};
use socket2::Socket;
use ucp::{ANY, Endpoint, Status};

/// Shuts down this process's connected TCP sockets, and returns how many there were.
fn sever(how: Shutdown) -> usize {
    // SAFETY: the number is used only to copy the descriptor, which fails if it was closed.
    let copy = |fd| unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned().ok();
    (descriptors().into_iter().filter_map(copy).map(Socket::from))
        .filter(|socket| socket.peer_addr().is_ok_and(|address| address.as_socket().is_some()))
        .filter(|socket| socket.shutdown(how).is_ok())
        .count()
}

jobs! {
    fn a_server_that_accepts_a_call_that_has_broken_is_told_so(rank, ranks = 1) on [shm, tcp] {
        let context = rank.context();
        let [server, client] = [(); 2].map(|()| context.worker().unwrap());
        let mut listener = server.listen(([127, 0, 0, 1], 0).into()).unwrap();
        let call = client.connect(listener.local_addr()).unwrap();
        let request = server.block_on(listener.next());
        assert!(reset_connections() > 0);
        until(&client, || call.status().is_err());
        let accepted = request.accept().unwrap();
        let bytes = accepted.stream_recv(vec![0]).start();
        until(&server, || client.progress() == 0 && bytes.is_complete());
        assert_eq!(bytes.wait().0.unwrap_err().status(), Status::NotConnected);
        assert_eq!(accepted.status().unwrap_err().status(), Status::ConnectionReset);
    }

    fn traffic_of_every_protocol_survives_many_breaks(
        rank, ranks = 2, RNDV_THRESH = "128k", ZCOPY_THRESH = "256k"
    ) on [tcp, tcp6] {
        let (worker, endpoint) = rank.pair();
        let len = |tag: u64| [0, 8, 5000, 100_000, 200_000, 1_200_000][Random(tag).below(6)];
        let (mut random, mut breaks) = (Random(rank.index as u64), 0);
        for round in 0..20 {
            let tags = 10 * round..10 * (round + 1);
            let post = |tag| (tag, worker.recv(0, ANY, vec![0; len(tag)]).start());
            let receives: Vec<_> = tags.clone().map(post).collect();
            let send = |tag: u64| {
                let call = if tag.is_multiple_of(3) { Endpoint::send_sync } else { Endpoint::send };
                call(&endpoint, tag, pattern(tag, len(tag))).start()
            };
            let sends: Vec<_> = tags.map(send).collect();
            let moment = 10 * round + random.below(10) as u64;
            for (tag, receive) in receives {
                if tag == moment && round as usize % 2 == rank.index {
                    breaks += match random.below(4) {
                        0 => sever(Shutdown::Both),
                        1 => sever(Shutdown::Write),
                        _ => reset_connections(),
                    };
                }
                let (received, buffer) = receive.wait();
                assert_eq!(received.map(|r| (r.tag, r.len)), Ok((tag, len(tag))));
                check(tag, &buffer);
            }
            sends.into_iter().for_each(|send| send.wait().0.unwrap());
        }
        assert!(breaks > 0);
        assert_eq!(endpoint.status(), Ok(()));
        rank.progress_barrier(&worker);
    }
}
