//! An RPC service on tokio, whose replies may be large and may overtake each other.
//!
//! Run it with `cargo run --example rpc --features tokio`. A further argument names a program that is
//! run as one more client, such as the one in C in `capi/examples`.
//!
//! A call is an active message whose header has three 64-bit words: its id, the length of the reply,
//! and the milliseconds that the server takes. The reply has the id as its header.

use std::collections::HashMap;
use std::error::Error;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use ucp::{ActiveMessage, AmOptions, Context, Endpoint, Listener, Multi, Worker, WorkerOptions};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const CALL: u16 = 1;
const REPLY: u16 = 2;
const LONGEST_REPLY: u64 = 64 << 20;

/// A worker that any task may use, and a task that drives it until the runtime ends.
fn driven_worker() -> Result<Worker<Multi>> {
    let worker = Worker::new(&Context::new()?, WorkerOptions::default().wakeup(true))?;
    tokio::spawn(worker.drive()?);
    Ok(worker)
}

fn words<const N: usize>(header: &[u8]) -> Option<[u64; N]> {
    let (words, []) = header.as_chunks() else { return None };
    Some(<[_; N]>::try_from(words).ok()?.map(u64::from_le_bytes))
}

fn contents(len: u64) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

/// Starts a server, and says where it listens.
fn start_server() -> Result<SocketAddr> {
    let (worker, runtime) = (driven_worker()?, tokio::runtime::Handle::current());
    // A handler runs inside progress, so it leaves the work to a task.
    worker.set_am_handler(CALL, move |call| {
        runtime.spawn(async { answer(call).await.inspect_err(|why| eprintln!("no reply: {why}")) });
    });
    let listener = worker.listen((Ipv4Addr::LOCALHOST, 0).into())?;
    let address = listener.local_addr();
    tokio::spawn(accept(listener));
    Ok(address)
}

async fn accept(mut listener: Listener<Multi>) {
    loop {
        let Ok(endpoint) = listener.next().await.accept() else { continue };
        // Dropping the endpoint would close it, so a task keeps it until the client has gone.
        let (leave, left) = oneshot::channel();
        endpoint.set_error_handler(|why| _ = leave.send(why));
        tokio::spawn(async move {
            let _ = left.await;
            drop(endpoint);
        });
    }
}

async fn answer(call: ActiveMessage<Multi>) -> Result<()> {
    let [id, len, millis] = words(call.header()).ok_or("the call is malformed")?;
    let client = call.reply_endpoint().ok_or("the call asks for no reply")?;
    if len > LONGEST_REPLY {
        return Err("the call asks for too much".into());
    }
    tokio::time::sleep(Duration::from_millis(millis)).await;
    Ok(client.am_send(REPLY, &id.to_le_bytes(), contents(len)).await.0?)
}

/// The calls that wait for their replies, by id.
type Waiting = Arc<Mutex<HashMap<u64, oneshot::Sender<ActiveMessage<Multi>>>>>;

struct Client {
    endpoint: Endpoint<Multi>,
    waiting: Waiting,
    next_id: AtomicU64,
}

impl Client {
    fn connect(server: SocketAddr) -> Result<Self> {
        let (worker, waiting) = (driven_worker()?, Waiting::default());
        let (answered, failed) = (waiting.clone(), waiting.clone());
        worker.set_am_handler(REPLY, move |reply| {
            let caller =
                words(reply.header()).and_then(|[id]| answered.lock().unwrap().remove(&id));
            // A reply that nobody waits for any more is dropped, and large data then never moves.
            if let Some(caller) = caller {
                let _ = caller.send(reply);
            }
        });
        let endpoint = worker.connect(server)?;
        endpoint.set_error_handler(move |_| failed.lock().unwrap().clear());
        Ok(Self { endpoint, waiting, next_id: AtomicU64::new(0) })
    }

    async fn call(&self, len: u64, millis: u64, patience: Duration) -> Result<Vec<u8>> {
        let (id, deadline) =
            (self.next_id.fetch_add(1, Ordering::Relaxed), Instant::now() + patience);
        let (caller, reply) = oneshot::channel();
        self.waiting.lock().unwrap().insert(id, caller);
        let reply = tokio::time::timeout_at(deadline.into(), async {
            let header = [id, len, millis].map(u64::to_le_bytes);
            let options = AmOptions::default().reply(true);
            self.endpoint.am_send_with(CALL, header.as_flattened(), "", options).await.0?;
            reply
                .await
                .map_err(|_| -> Box<dyn Error + Send + Sync> { "the server has gone".into() })
        });
        let reply = reply.await;
        self.waiting.lock().unwrap().remove(&id);

        // Large data is still with the server, and now goes straight into its buffer.
        let reply = reply??;
        let buffer = vec![0; reply.data_len().min(LONGEST_REPLY as usize)];
        Ok(reply.recv(buffer).start().with_deadline(deadline).await.into_result()?.1)
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    const PATIENCE: Duration = Duration::from_secs(30);
    let server = start_server()?;
    let client = Client::connect(server)?;

    let (large, small, late) = tokio::join!(
        client.call(16 << 20, 20, PATIENCE),
        client.call(100, 0, PATIENCE),
        client.call(100, 3_600_000, Duration::from_millis(10)),
    );
    assert!(large? == contents(16 << 20) && small? == contents(100));
    println!("two calls were answered; the third: {}", late.expect_err("it takes an hour"));
    client.endpoint.close().await?;

    if let Some(program) = std::env::args_os().nth(1) {
        let run = move || Command::new(program).arg(server.to_string()).status();
        assert!(tokio::task::spawn_blocking(run).await??.success());
    }
    Ok(())
}
