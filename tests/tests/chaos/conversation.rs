//! A conversation: two members follow one seeded script, over a pair of endpoints that is made for it.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::task::Poll;
use std::time::{Duration, Instant};

use rucx_tests::{Random, check, pattern};
use ucp::{Access, AtomicOp, EXACT, Endpoint, Memory, RemoteKey, Result, Status, Vectored};

use crate::member::Home;
use crate::{Life, PATIENCE};

/// The ids of active messages.
pub const OPEN: u16 = 0;
pub const DATA: u16 = 1;

pub const KINDS: [&str; 6] = ["tags", "active messages", "puts", "gets", "atomics", "streams"];
const LONGEST: usize = 1 << 20;
/// A region has a word for atomics, and then room for data.
const WORD: usize = size_of::<u64>();
const REGION: usize = 300_000;

#[derive(Clone, Copy, Debug)]
pub struct Name {
    pub client: Life,
    pub server: Life,
    /// Among the client's.
    pub count: u32,
}

impl Name {
    pub fn to_word(self) -> u64 {
        u64::from(self.server) << 48 | u64::from(self.client) << 32 | u64::from(self.count)
    }

    pub fn from_word(word: u64) -> Self {
        Self { server: (word >> 48) as Life, client: (word >> 32) as Life, count: word as u32 }
    }

    /// Whether it starts at the server's listener. Only then are the endpoints a pair, with a stream.
    pub fn is_called(self) -> bool {
        self.count.is_multiple_of(2)
    }
}

pub fn sender_of(tag: u64) -> Life {
    (tag >> 48) as Life
}

pub struct Conversation {
    home: Rc<Home>,
    name: Name,
    peer: Life,
    endpoint: Endpoint,
    /// Both sides draw the same numbers from the first, and each its own from the second.
    script: Random,
    whim: Random,
    step: u64,
    doing: Rc<Cell<(u64, &'static str)>>,
}

fn length(random: &mut Random, most: usize) -> usize {
    let limit = [16, 300, 300, 5000, 5000, 20_000, 70_000, LONGEST][random.below(8)];
    1 + random.below(limit.min(most))
}

impl Conversation {
    pub fn new(home: Rc<Home>, name: Name, endpoint: Endpoint) -> Self {
        let peer = if name.client == home.life { name.server } else { name.client };
        let script = Random(home.seed ^ name.to_word());
        let whim = Random(script.clone().word() ^ u64::from(home.life));
        Self { home, name, peer, endpoint, script, whim, step: 0, doing: Rc::default() }
    }

    /// Holds the conversation, which may fail only by the peer's death, and must not hang.
    pub async fn run(mut self) {
        let (home, name, doing) = (self.home.clone(), self.name, self.doing.clone());
        let (calls, endpoint) = (Rc::new(Cell::new(0)), self.endpoint.clone());
        let counted = calls.clone();
        endpoint.set_error_handler(move |_| counted.set(counted.get() + 1));
        let place = || format!("member {} in {name:?} at {:?}", home.life, doing.get());
        let (start, peer, prefix) = (Instant::now(), self.peer, self.tag_of(self.peer));
        let mut talk = pin!(self.talk());
        let outcome = poll_fn(|context| {
            assert!(start.elapsed() < PATIENCE, "{} hangs: {:?}", place(), endpoint.status());
            talk.as_mut().poll(context)
        });
        if let Err(error) = outcome.await {
            // A call that is reset before its answer fails, and the server's side must end with it.
            // A stream that this cuts short has an error of its own.
            let is_cut_short = error.status() == Status::NotConnected;
            let error = endpoint.status().err().filter(|_| is_cut_short).unwrap_or(error);
            let is_unanswered = match name.client == home.life {
                true => endpoint.peer_addr().is_none(),
                false => doing.get().0 == 0 && error.to_string().contains("closed its endpoint"),
            };
            if name.is_called() && is_unanswered && !home.is_doomed(peer) {
                assert_eq!(error.status(), Status::ConnectionReset, "{}: {error}", place());
                return home.deeds.borrow_mut().broken_calls += 1;
            }
            assert!(home.is_doomed(peer), "{}: {error}, though the peer lives", place());
            while home.worker.take_message(prefix, !0xfff).is_some() {}
            home.inbox.borrow_mut().retain(|tag, _| tag >> 12 != prefix >> 12);
            home.deeds.borrow_mut().cut_off += 1;
        } else {
            home.deeds.borrow_mut().finished += 1;
        }
        assert!(calls.get() <= 1);
    }

    fn tag_of(&self, sender: Life) -> u64 {
        let Name { client, count, .. } = self.name;
        u64::from(sender) << 48 | u64::from(client) << 32 | u64::from(count << 12) | self.step
    }

    /// Waits for something that no failure ends by itself, for as long as the endpoint is open.
    async fn wait_for<T>(&self, mut outcome: impl FnMut() -> Option<T>) -> Result<T> {
        let outcome = poll_fn(|_| match (outcome(), self.endpoint.status()) {
            (Some(outcome), _) => Poll::Ready(Ok(outcome)),
            (None, Err(error)) => Poll::Ready(Err(error)),
            (None, Ok(())) => Poll::Pending,
        });
        outcome.await.inspect(|_| self.home.has_moved.set(true))
    }

    async fn dawdle(&mut self, millis: usize) {
        let end = Instant::now() + Duration::from_millis(self.whim.below(millis) as u64);
        poll_fn(|_| if Instant::now() < end { Poll::Pending } else { Poll::Ready(()) }).await;
    }

    async fn tell(&self, bytes: Vec<u8>) -> Result<()> {
        self.endpoint.send(self.tag_of(self.home.life), bytes).await.0
    }

    async fn hear(&self, len: usize) -> Result<Vec<u8>> {
        let receive = self.home.worker.recv(self.tag_of(self.peer), EXACT, vec![0; len]).start();
        self.wait_for(|| receive.is_complete().then_some(())).await?;
        let (received, bytes) = receive.wait();
        assert_eq!(received?.len, len);
        Ok(bytes)
    }

    async fn swap(&mut self, bytes: Vec<u8>) -> Result<Vec<u8>> {
        let len = bytes.len();
        let send = self.endpoint.send(self.tag_of(self.home.life), bytes).start();
        let theirs = self.hear(len).await?;
        self.step += 1;
        send.await.0.map(|()| theirs)
    }

    fn check(&self, seed: u64, bytes: &[u8]) {
        check(seed, bytes);
        self.home.deeds.borrow_mut().bytes += bytes.len() as u64;
    }

    async fn talk(&mut self) -> Result<()> {
        let home = self.home.clone();
        self.doing.set((0, "the opening"));
        if self.name.client == home.life && !self.name.is_called() {
            let name = self.name.to_word().to_le_bytes();
            let header = [&name[..], home.worker.address()?.as_bytes()].concat();
            self.endpoint.am_send(OPEN, &header, "").await.0?;
        }
        let memory = match self.whim.below(2) {
            0 => home.context.allocate(WORD + REGION, Access::ReadWrite),
            _ => home.context.register(vec![0; WORD + REGION], Access::ReadWrite),
        };
        let memory = memory.unwrap();
        // The server is silent until it knows that the client has heard its listener's answer.
        let key = if self.name.client == home.life {
            self.swap(memory.pack_key()).await?
        } else {
            let key = self.hear(RemoteKey::PACKED_LEN).await?;
            self.tell(memory.pack_key()).await?;
            self.step += 1;
            key
        };
        let key = self.endpoint.unpack_key(&key)?;
        if let Ok(description) = self.endpoint.describe() {
            home.transports.borrow_mut().extend(description.transports);
        }
        for _ in 0..self.script.below(20) {
            let kind = self.script.below(KINDS.len() - usize::from(!self.name.is_called()));
            let leads = (self.script.below(2) == 0) == (self.name.client == home.life);
            let (seed, len) = (self.script.word(), length(&mut self.script, LONGEST));
            self.doing.set((self.step, KINDS[kind]));
            self.dawdle(150).await;
            match KINDS[kind] {
                "tags" => self.tags(leads, seed).await?,
                "active messages" => self.active_message(leads, seed, len).await?,
                "puts" => self.put(leads, seed, len.min(REGION), (&memory, &key)).await?,
                "gets" => self.get(leads, seed, len.min(REGION), (&memory, &key)).await?,
                "atomics" => self.atomics(leads, seed, (&memory, &key)).await?,
                _ => self.stream(leads, seed, len).await?,
            }
            self.step += 1;
            home.deeds.borrow_mut().steps[kind] += u64::from(leads);
        }
        self.doing.set((self.step, "the farewell"));
        self.swap(Vec::new()).await?;
        self.doing.set((self.step, "the close"));
        match self.whim.below(3) {
            0 => self.endpoint.close().await?,
            1 => self.endpoint.abort(),
            _ => {}
        }
        Ok(())
    }

    /// A burst with one tag, which must arrive in order.
    async fn tags(&mut self, leads: bool, seed: u64) -> Result<()> {
        let (mut random, tag) = (Random(seed), self.tag_of(self.home.life));
        let messages: Vec<_> = (0..1 + random.below(8))
            .map(|_| (random.word(), length(&mut random, LONGEST / 4) - 1))
            .collect();
        if !leads {
            for (seed, len) in messages {
                self.check(seed, &self.hear(len).await?);
            }
            return Ok(());
        }
        let (mut whole, mut split) = (Vec::new(), Vec::new());
        for (seed, len) in messages {
            let mut bytes = pattern(seed, len);
            match seed % 4 {
                0 => whole.push(self.endpoint.send_sync(tag, bytes).start()),
                1 => {
                    let rest = bytes.split_off(len / 3);
                    split.push(self.endpoint.send(tag, Vectored::new([bytes, rest])).start());
                }
                _ => whole.push(self.endpoint.send(tag, bytes).start()),
            }
        }
        // Each must complete, also when one before it has failed.
        let mut outcome = Ok(());
        for send in whole {
            outcome = outcome.and(send.await.0);
        }
        for send in split {
            outcome = outcome.and(send.await.0);
        }
        outcome
    }

    async fn active_message(&mut self, leads: bool, seed: u64, len: usize) -> Result<()> {
        if leads {
            let header = self.tag_of(self.home.life).to_le_bytes();
            return self.endpoint.am_send(DATA, &header, pattern(seed, len)).await.0;
        }
        let tag = self.tag_of(self.peer);
        let message = self.wait_for(|| self.home.inbox.borrow_mut().remove(&tag)).await?;
        let (received, bytes) = message.recv(vec![0; len]).await;
        assert_eq!(received?, len);
        self.check(seed, &bytes);
        Ok(())
    }

    async fn stream(&mut self, leads: bool, seed: u64, len: usize) -> Result<()> {
        if leads {
            return self.endpoint.stream_send(pattern(seed, len)).await.0;
        }
        let (received, bytes) = self.endpoint.stream_recv_all(vec![0; len]).await;
        assert_eq!(received?, len);
        self.check(seed, &bytes);
        Ok(())
    }

    async fn put(
        &mut self,
        leads: bool,
        seed: u64,
        len: usize,
        regions: Regions<'_>,
    ) -> Result<()> {
        let ((memory, key), endpoint) = (regions, &self.endpoint);
        if !leads {
            self.hear(0).await?;
            let mut bytes = vec![0; len];
            memory.read(WORD, &mut bytes).unwrap();
            self.check(seed, &bytes);
            return self.tell(Vec::new()).await;
        }
        let (bytes, address) = (pattern(seed, len), key.address() + WORD as u64);
        if seed.is_multiple_of(2) {
            endpoint.put_notify(bytes, address, key, self.tag_of(self.home.life)).await.0?;
        } else {
            endpoint.put(bytes, address, key).await.0?;
            endpoint.flush().await?;
            self.tell(Vec::new()).await?;
        }
        self.hear(0).await.map(drop)
    }

    async fn get(
        &mut self,
        leads: bool,
        seed: u64,
        len: usize,
        regions: Regions<'_>,
    ) -> Result<()> {
        let (memory, key) = regions;
        if !leads {
            memory.write(WORD, &pattern(seed, len)).unwrap();
            self.tell(Vec::new()).await?;
            return self.hear(0).await.map(drop);
        }
        self.hear(0).await?;
        let (got, bytes) = self.endpoint.get(vec![0; len], key.address() + WORD as u64, key).await;
        got?;
        self.check(seed, &bytes);
        self.tell(Vec::new()).await
    }

    /// Each must take effect exactly once.
    async fn atomics(&mut self, leads: bool, seed: u64, (memory, key): Regions<'_>) -> Result<()> {
        let (endpoint, word, adds) = (&self.endpoint, key.address(), seed % 16);
        if !leads {
            self.hear(0).await?;
            assert_eq!(memory.atomic_u64(0).unwrap().swap(0, Ordering::SeqCst), seed);
            return self.tell(Vec::new()).await;
        }
        for _ in 0..adds {
            endpoint.atomic(AtomicOp::Add, 3u64, word, key).await?;
        }
        endpoint.flush().await?;
        assert_eq!(endpoint.atomic_fetch(AtomicOp::Add, 1u64, word, key).await?, 3 * adds);
        assert_eq!(endpoint.compare_swap(3 * adds + 1, seed, word, key).await?, 3 * adds + 1);
        self.tell(Vec::new()).await?;
        self.hear(0).await.map(drop)
    }
}

/// This side's region, and the key to the peer's.
type Regions<'a> = (&'a Memory, &'a RemoteKey);
