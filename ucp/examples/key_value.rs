//! A key-value store whose clients do all the work, by gets, puts and atomics in the server's memory.
//!
//! Run it with `cargo run --example key_value`. The sides are threads with a context each, which rucx
//! treats as it would processes.
//!
//! The store takes no lock, so a client that dies holds nobody up. Records are appended and never
//! change, and each bucket leads to a chain of them, newest first:
//!
//! ```text
//! region: | bytes used | head of bucket 0 | head of bucket 1 | ... | records ...
//! record: | older record | length of key | length of value | key | value |
//! ```

use std::thread;

use ucp::{Access, Address, AtomicOp, Context, Endpoint, Error, RemoteKey, Result, Status};

const WORD: u64 = 8;
const BUCKETS: u64 = 16;
const RECORDS: u64 = WORD + BUCKETS * WORD;
const CLIENTS: usize = 3;
const ENTRIES: usize = 40;

struct Store {
    server: Endpoint,
    region: RemoteKey,
}

impl Store {
    fn open(server: &Address, packed_key: &[u8]) -> Result<Self> {
        let server = Context::new()?.worker()?.endpoint(server)?;
        Ok(Self { region: server.unpack_key(packed_key)?, server })
    }

    fn bucket(&self, key: &[u8]) -> u64 {
        let hash = key.iter().fold(0u64, |hash, &byte| hash.wrapping_mul(31) ^ u64::from(byte));
        self.region.address() + WORD + hash % BUCKETS * WORD
    }

    fn insert(&self, key: &[u8], value: &[u8]) -> Result<()> {
        let Self { server, region } = self;
        let header = [0, key.len() as u64, value.len() as u64].map(u64::to_le_bytes);
        let record = [header.as_flattened(), key, value].concat();

        let len = record.len() as u64;
        let used = server.atomic_fetch(AtomicOp::Add, len, region.address(), region).wait()?;
        if RECORDS + used + len > region.len() as u64 {
            return Err(Error::new(Status::NoMemory, "the store is full"));
        }
        let place = region.address() + RECORDS + used;
        server.put(&record, place, region).wait()?;

        let mut head = 0;
        loop {
            // The record must have landed before anything leads to it.
            server.flush().wait()?;
            match server.compare_swap(head, place, self.bucket(key), region).wait()? {
                found if found == head => return Ok(()),
                found => head = found,
            }
            server.put(&head.to_le_bytes(), place, region).wait()?;
        }
    }

    fn find(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let Self { server, region } = self;
        // A get could see a word half written, and an atomic cannot.
        let mut place = server.atomic_fetch(AtomicOp::Add, 0, self.bucket(key), region).wait()?;
        while place != 0 {
            let mut header = [[0; 8]; 3];
            server.get(header.as_flattened_mut(), place, region).wait()?;
            let [older, key_len, value_len] = header.map(u64::from_le_bytes);
            if key_len == key.len() as u64 {
                let mut bytes = vec![0; key.len() + value_len as usize];
                server.get(&mut bytes, place + 3 * WORD, region).wait()?;
                if let Some(value) = bytes.strip_prefix(key) {
                    return Ok(Some(value.to_vec()));
                }
            }
            place = older;
        }
        Ok(None)
    }
}

fn entry(client: usize, number: usize) -> (Vec<u8>, Vec<u8>) {
    (format!("key {number} of {client}").into(), vec![client as u8; 100 * number])
}

/// Fills the store from several clients at once, and reads it all back from another.
fn use_store(server: &Address, packed_key: &[u8]) -> Result<()> {
    let fill = |client| {
        let store = Store::open(server, packed_key)?;
        for (key, value) in (0..ENTRIES).map(|number| entry(client, number)) {
            store.insert(&key, b"to be replaced")?;
            store.insert(&key, &value)?;
        }
        store.server.close().wait()
    };
    thread::scope(|threads| {
        let clients: Vec<_> = (0..CLIENTS).map(|id| threads.spawn(move || fill(id))).collect();
        clients.into_iter().try_for_each(|client| client.join().expect("a client panicked"))
    })?;

    let store = Store::open(server, packed_key)?;
    for (key, value) in (0..CLIENTS * ENTRIES).map(|at| entry(at / ENTRIES, at % ENTRIES)) {
        assert_eq!(store.find(&key)?, Some(value));
    }
    assert_eq!(store.find(b"no such key")?, None);
    assert_eq!(store.insert(b"large", &vec![0; 1 << 20]).unwrap_err().status(), Status::NoMemory);
    println!("the store holds {} entries", CLIENTS * ENTRIES);
    store.server.close().wait()
}

fn main() -> Result<()> {
    let context = Context::new()?;
    let worker = context.worker()?;
    let memory = context.allocate(1 << 20, Access::ReadWrite)?;
    let (address, packed_key) = (worker.address()?, memory.pack_key());

    let clients = thread::spawn(move || use_store(&address, &packed_key));
    // On one host and over RDMA, accesses pass this worker by. Over TCP, its progress serves them.
    while !clients.is_finished() {
        if worker.progress() == 0 {
            thread::yield_now();
        }
    }
    clients.join().expect("a client panicked")
}
