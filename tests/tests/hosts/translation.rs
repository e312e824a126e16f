//! A client behind address translation: everything runs over its connection, and it repairs that.

use rucx_tests::{expect, pattern};
use ucp::{Address, EXACT, Endpoint};

use crate::steps::{LARGE, SECOND, Side, pids};
use crate::world::{log, sh};

/// Each side is a container with the same private address. The server's host publishes its port.
const TWO_CONTAINERS: &str = "node a b left right
    wire a eth0 172.17.0.2/16 left inside 172.17.0.1/16
    wire b eth0 172.17.0.2/16 right inside 172.17.0.1/16
    wire left outside 192.0.2.1/24 right outside 192.0.2.2/24
    for n in a b; do ip -n $n route add default via 172.17.0.1; done
    for n in left right; do
        on $n sysctl -qw net.ipv4.ip_forward=1
        nat $n postrouting oifname outside masquerade
    done
    nat right prerouting iifname outside tcp dport 8000 dnat ip to 172.17.0.2:7000";

/// Runs a script while large messages are on their way in both directions.
fn break_under_traffic(side: &Side, endpoint: &Endpoint, script: &str) {
    let sends = [1, 2, 3].map(|tag| endpoint.send(tag, pattern(tag, LARGE)).start());
    expect(&side.worker, 1, LARGE);
    if side.rank.index == 0 {
        sh(script);
    }
    [2, 3].into_iter().for_each(|tag| expect(&side.worker, tag, LARGE));
    sends.into_iter().for_each(|send| send.wait().0.unwrap());
    side.talk(endpoint, 1 - side.rank.index);
    side.meet();
}

fn survive_resets(side: &Side, endpoint: &Endpoint) {
    for node in ["a", "b", "a", "b"] {
        break_under_traffic(side, endpoint, &format!("on {node} ss -Kt state established"));
    }
    assert!(log().matches("goes on over a new one").count() >= 4);
}

scenes! {
    fn a_hidden_client_talks_and_repairs(rank) in "translated", ["machine a", "machine b"] => {
        let side = Side::new(rank);
        survive_resets(&side, &side.call("0.0.0.0:7000", "198.51.100.2:7000"));
    }

    fn so_it_does_if_the_server_is_hidden_too(rank) in TWO_CONTAINERS, ["machine a", "machine b"] => {
        let side = Side::new(rank);
        survive_resets(&side, &side.call("0.0.0.0:7000", "192.0.2.2:8000"));
    }

    /// Neither can be dialed, so only the unread end of the stream says that nobody is there.
    fn a_hidden_server_that_has_exited_is_not_waited_for(rank)
        in TWO_CONTAINERS, ["machine a", "machine b"] =>
    {
        let side = Side::new(rank);
        let endpoint = side.call("0.0.0.0:7000", "192.0.2.2:8000");
        let server = format!("/proc/{}/fd/0", pids(rank)[1]);
        if rank.index == 1 {
            return std::mem::forget((endpoint, side));
        }
        while std::fs::exists(&server).unwrap() {
            std::thread::sleep(SECOND / 100);
        }
        // The send cannot know yet, and its message stays undelivered.
        _ = endpoint.try_send(1, &[0; 8]);
        drop((endpoint, side));
    }

    fn a_hidden_client_is_answered_at_the_address_that_it_sends(rank)
        in "translated", ["machine a", "machine b"] =>
    {
        let side = Side::new(rank);
        let own = side.worker.address().unwrap();
        let server = rank.addresses(&side.worker).swap_remove(1);
        let endpoint = if rank.index == 0 {
            let endpoint = side.worker.endpoint(&server).unwrap();
            endpoint.send(50, own.as_bytes()).wait().map(|()| endpoint)
        } else {
            let bytes = side.worker.recv(50, EXACT, vec![0; 4096]).start().wait().1;
            side.worker.endpoint(&Address::from_bytes(&bytes).unwrap())
        };
        survive_resets(&side, &endpoint.unwrap());
    }

    /// The router resets what the server sends, and the idle client hears of it only by its own probe.
    fn a_client_whose_router_has_forgotten_it_comes_back(rank, KEEPALIVE_INTERVAL = "6s")
        in "translated", ["machine a", "machine b"] =>
    {
        let side = Side::new(rank);
        let endpoint = side.call("0.0.0.0:7000", "198.51.100.2:7000");
        if rank.index == 1 {
            sh("p=$(port a)
                filter router forward tcp dport $p reject with tcp reset
                filter router forward tcp sport $p reject with tcp reset");
            endpoint.send_sync(50, pattern(50, 100)).wait().unwrap();
        } else {
            expect(&side.worker, 50, 100);
        }
        side.talk(&endpoint, 1 - rank.index);
        side.meet();
        assert!(log().contains("goes on over a new one"));
    }
}
