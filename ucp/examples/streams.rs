//! A client connects to a listener's socket address, and the server echoes its stream in capitals.
//!
//! Run it with `cargo run --example streams`. The two sides are threads with a context each, which
//! rucx treats as it would two processes.

use std::net::{Ipv4Addr, SocketAddr};
use std::thread;

use ucp::{Context, Result, Status};

fn main() -> Result<()> {
    let worker = Context::new()?.worker()?;
    let mut listener = worker.listen((Ipv4Addr::LOCALHOST, 0).into())?;
    let address = listener.local_addr();
    let client = thread::spawn(move || client(address).expect("the client failed"));

    let request = worker.block_on(listener.next());
    println!("a client comes from {}", request.peer_addr());
    let endpoint = request.accept()?;
    println!("the connection uses {}", endpoint.describe()?.transports[0]);

    let mut buffer = [0; 8];
    loop {
        // This gives whatever has come, as a socket does.
        let len = match endpoint.stream_recv(&mut buffer).wait() {
            Err(error) if error.status() == Status::ConnectionReset => break,
            len => len?,
        };
        endpoint.stream_send(buffer[..len].to_ascii_uppercase()).wait()?;
    }
    endpoint.close().wait()?;
    client.join().expect("the client panicked");
    Ok(())
}

fn client(server: SocketAddr) -> Result<()> {
    let endpoint = Context::new()?.worker()?.connect(server)?;
    for piece in ["a stream ", "keeps no ", "boundaries"] {
        endpoint.stream_send(piece).wait()?;
    }
    let mut echo = [0; 28];
    endpoint.stream_recv_all(&mut echo).wait()?;
    assert_eq!(&echo, b"A STREAM KEEPS NO BOUNDARIES");
    endpoint.close().wait()
}
