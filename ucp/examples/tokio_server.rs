//! An echo server on tokio, with a task for each client. Its worker sleeps while nothing happens.
//!
//! Run it with `cargo run --example tokio_server --features tokio`. The clients are tasks too, each
//! with its own context, which rucx treats as it would a process.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use ucp::{Context, Endpoint, Multi, Result, Status, Timed, Worker, WorkerOptions};

const CLIENTS: u8 = 3;

/// A worker that any task may use, and a task that drives it until the runtime ends.
fn driven_worker() -> Result<Worker<Multi>> {
    let worker = Worker::new(&Context::new()?, WorkerOptions::default().wakeup(true))?;
    tokio::spawn(worker.drive()?);
    Ok(worker)
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut listener = driven_worker()?.listen((Ipv4Addr::LOCALHOST, 0).into())?;
    let mut tasks = JoinSet::new();
    for id in 0..CLIENTS {
        tasks.spawn(client(listener.local_addr(), id));
    }
    for _ in 0..CLIENTS {
        let request = listener.next().await;
        println!("client {} comes from {}", request.client_id(), request.peer_addr());
        tasks.spawn(echo(request.accept()?));
    }
    tasks.join_all().await.into_iter().collect()
}

async fn echo(endpoint: Endpoint<Multi>) -> Result<()> {
    // An operation owns its buffer, and hands it back with its result.
    let mut buffer = Vec::new();
    loop {
        buffer.resize(64 << 10, 0);
        let (received, mut filled) = endpoint.stream_recv(buffer).await;
        match received {
            Err(error) if error.status() == Status::ConnectionReset => break,
            len => filled.truncate(len?),
        }
        let (sent, spent) = endpoint.stream_send(filled).await;
        sent?;
        buffer = spent;
    }
    endpoint.close().await
}

async fn client(server: SocketAddr, id: u8) -> Result<()> {
    const LEN: usize = 1 << 20;
    let endpoint = driven_worker()?.connect_as(server, id.into())?;

    // Nothing comes before the request, so this is withdrawn at its deadline.
    let early = endpoint.stream_recv(vec![0; LEN]).start();
    let Timed::Withdrawn(buffer) =
        early.with_deadline(Instant::now() + Duration::from_millis(10)).await
    else {
        panic!("the server spoke first, or failed");
    };

    let answer = endpoint.stream_recv_all(buffer).start();
    let (sent, request) = endpoint.stream_send(vec![id + 1; LEN]).await;
    sent?;
    let (received, answer) = answer.await;
    assert!(received? == LEN && answer == request);
    endpoint.close().await
}
