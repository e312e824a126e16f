//! The handler of every test. It checks each byte as it arrives, which it can because a message's
//! content follows from its number, and it keeps all other events.

use std::sync::LazyLock;

use uct::{
    Address, Connection, ConnectionRequest, Flow, Handler, Payload, PeerId, Token, UnlandedPut,
};

/// A seeded generator (SplitMix64).
pub struct Random(pub u64);

impl Random {
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.word() as usize % bound
    }
}

/// The content of a message.
pub fn pattern(number: u64, len: usize) -> &'static [u8] {
    const STARTS: usize = 65521;
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut random = Random(1);
        // The period is no power of two, so a piece that is misplaced by one shows.
        (0..16_381).flat_map(|_| random.word().to_le_bytes()).collect::<Vec<_>>().repeat(33)
    });
    &NOISE[number as usize * 8191 % STARTS..][..len]
}

/// The header of a zero-copy message. Consecutive messages go through every length.
pub fn header(number: u64) -> &'static [u8] {
    pattern(number + 1, number as usize % (uct::Capabilities::MAX_ZERO_COPY_HEADER + 1))
}

/// The number of messages so far, and a digest of their lengths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub count: u64,
    pub digest: u64,
}

impl Tally {
    pub fn add(&mut self, len: usize) {
        (self.count, self.digest) = (self.count + 1, Random(self.digest ^ len as u64).word());
    }
}

#[derive(Default)]
pub struct Inbox {
    /// By token.
    pub connections: Vec<Connection>,
    pub received: Tally,
    pub last_token: Option<Token>,
    pub ended: Vec<(PeerId, ucs::Result<()>)>,
    pub requests: Vec<ConnectionRequest>,
    pub answers: Vec<(u64, ucs::Result<Address>)>,
    pub pauses: bool,
    /// Zero-copy payloads are given no place.
    pub discards: bool,
    /// The puts that were given back, if it takes them.
    pub unlanded: Option<Vec<UnlandedPut>>,
    landing: Vec<u8>,
}

impl Inbox {
    fn count(&mut self, token: Token, id: u8, len: usize) {
        let peer = self.connections[token].peer;
        let later = &self.connections[token + 1..];
        assert!(later.iter().all(|c| c.peer != peer), "a message came on a replaced connection");
        assert_eq!(id, self.received.count as u8, "a message is out of order");
        self.received.add(len);
        self.last_token = Some(token);
    }
}

impl Handler for Inbox {
    fn connected(&mut self, connection: Connection) -> Token {
        self.connections.push(connection);
        self.connections.len() - 1
    }

    fn message(&mut self, token: Token, id: u8, payload: Payload<'_>) -> Flow {
        let number = self.received.count;
        self.count(token, id, payload.len());
        assert!(payload.to_vec() == pattern(number, payload.len()), "message {number} is damaged");
        if self.pauses { Flow::Pause } else { Flow::Continue }
    }

    fn place(
        &mut self,
        _: Token,
        _: u8,
        arrived: Payload<'_>,
        len: usize,
    ) -> Option<uct::Target<'_>> {
        assert_eq!(arrived.to_vec(), header(self.received.count));
        self.landing.resize(len, 0);
        (!self.discards).then(|| self.landing.as_mut_slice().into())
    }

    fn placed(&mut self, token: Token, id: u8, arrived: Payload<'_>, len: usize) {
        let number = self.received.count;
        self.count(token, id, len);
        assert_eq!(arrived.to_vec(), header(number));
        let intact = self.discards || self.landing[..len] == *pattern(number, len);
        assert!(intact, "zero-copy message {number} is damaged");
    }

    fn unlanded(&mut self, _: Token, puts: Vec<UnlandedPut>) -> bool {
        self.unlanded.as_mut().map(|taken| taken.extend(puts)).is_some()
    }

    fn disconnected(&mut self, peer: PeerId, why: ucs::Result<()>) {
        self.ended.push((peer, why));
    }

    fn requested(&mut self, request: ConnectionRequest) {
        self.requests.push(request);
    }

    fn answered(&mut self, call: u64, answer: ucs::Result<uct::Admission>) {
        let answer = answer.map(|admission| admission.address);
        self.answers.push((call, answer));
    }
}
