//! Two processes exchange tagged messages, in each form of the API.
//!
//! Run it with `cargo run --example tags`. It starts its own peer, and gives it an address on its
//! standard input; any other way to pass the bytes would do.

use std::error::Error;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use ucp::{Address, Context, EXACT, Status, Worker};

const ADDRESS: u64 = 1;
const COUNTER: u64 = 2;
const ROW: u64 = 3;
const SUM: u64 = 4;

fn main() -> Result<(), Box<dyn Error>> {
    let worker = Context::new()?.worker()?;
    if std::env::args().len() > 1 {
        let mut address = Vec::new();
        std::io::stdin().read_to_end(&mut address)?;
        return Ok(client(&worker, &Address::from_bytes(&address)?)?);
    }
    let mut peer =
        Command::new(std::env::current_exe()?).arg("client").stdin(Stdio::piped()).spawn()?;
    peer.stdin.take().ok_or("no pipe")?.write_all(worker.address()?.as_bytes())?;
    server(&worker)?;
    if peer.wait()?.success() { Ok(()) } else { Err("the client failed".into()) }
}

fn client(worker: &Worker, server: &Address) -> ucp::Result<()> {
    let endpoint = worker.endpoint(server)?;

    // Blocking: the buffer is borrowed for the call.
    endpoint.send(ADDRESS, worker.address()?.as_bytes()).wait()?;

    // try_send: the bytes are copied at once, or refused.
    while let Err(error) = endpoint.try_send(COUNTER, &4u64.to_le_bytes()) {
        if error.status() != Status::NoResource {
            return Err(error);
        }
        worker.progress();
    }

    // Owned: the operation has the buffer until it is complete.
    let sum = worker.recv(SUM, EXACT, vec![0; 8]).start();

    // Scoped: many operations at once on borrowed buffers.
    let table = vec![1u8; 4 << 20];
    worker.scope(|scope| {
        for row in table.chunks(1 << 20) {
            endpoint.send(ROW, row).start_in(scope);
        }
        Ok(())
    })?;

    let (received, bytes) = sum.wait();
    received?;
    assert_eq!(bytes, (table.len() as u64).to_le_bytes());
    println!("the server has added up {} bytes", table.len());
    endpoint.close().wait()
}

fn server(worker: &Worker) -> ucp::Result<()> {
    let (mut address, mut rows) = ([0; 512], [0; 8]);
    worker.recv(ADDRESS, EXACT, &mut address).wait()?;
    worker.recv(COUNTER, EXACT, &mut rows).wait()?;
    let (mut row, mut sum) = (vec![0; 1 << 20], 0);
    for _ in 0..u64::from_le_bytes(rows) {
        let len = worker.recv(ROW, EXACT, &mut row).wait()?.len;
        sum += row[..len].iter().map(|&byte| u64::from(byte)).sum::<u64>();
    }
    let endpoint = worker.endpoint(&Address::from_bytes(&address)?)?;
    endpoint.send(SUM, &sum.to_le_bytes()).wait()?;
    endpoint.close().wait()
}
