//! A worker's endpoints.
//!
//! An endpoint is little more than an address until its first use. Its *channel* pairs it with an
//! endpoint of the peer's, for streams and replies: the n-th that one worker makes to another is
//! paired with the n-th made the other way, and a client's with the one that accepted it. If
//! something arrives for a channel that has no endpoint yet, the worker makes one, and the
//! application gets that when it asks for it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::SocketAddr;

use slotmap::SlotMap;
use ucs::{Error, Result, Status};
use uct::{Address, PeerId};

use crate::engine::{EndpointKey, PeerKey};
use crate::stream::Stream;

/// Marks the channels of connections made by socket address, which are random and not counted.
pub(crate) const CALLED: u64 = 1 << 63;

#[derive(Clone, Debug, Default)]
pub(crate) enum Condition {
    #[default]
    Open,
    /// With whether the peer left in good order.
    Failed(Error, bool),
    Closing,
    Closed,
}

#[derive(Default)]
pub(crate) struct Record {
    /// Its peer while it is open and has been used, and null otherwise.
    pub open_peer: PeerKey,
    /// Its peer, once it has been used.
    pub peer: PeerKey,
    pub channel: u64,
    /// `None` until a listener has answered.
    pub address: Option<Address>,
    pub condition: Condition,
    /// The application's handles.
    pub handles: u32,
    /// The application asked for it, so its last handle closes it.
    pub is_owned: bool,
    /// Its requests that have a name on the wire.
    requests: usize,
    pub stream: Option<Box<Stream>>,
    /// The local and the remote socket address, if it was connected or accepted by one.
    pub sockets: Option<Box<(SocketAddr, SocketAddr)>>,
}

#[derive(Default)]
pub(crate) struct Endpoints {
    pub(super) records: SlotMap<EndpointKey, Record>,
    pub(super) by_channel: BTreeMap<(PeerId, u64), EndpointKey>,
    /// How many endpoints were made from each worker's address.
    made: HashMap<PeerId, u64>,
    /// The endpoints that wait for a listener, by their channels.
    pub(super) calls: HashMap<u64, EndpointKey>,
    /// The endpoints whose streams have come to hold data.
    pub readable: VecDeque<EndpointKey>,
}

impl Endpoints {
    #[inline(always)]
    pub fn get(&self, key: EndpointKey) -> Option<&Record> {
        self.records.get(key)
    }

    #[inline]
    pub fn get_mut(&mut self, key: EndpointKey) -> Option<&mut Record> {
        self.records.get_mut(key)
    }

    #[inline(always)]
    pub fn channel(&self, key: EndpointKey) -> u64 {
        self.get(key).map_or(0, |record| record.channel)
    }

    #[inline]
    pub fn stream(&mut self, key: EndpointKey) -> Option<&mut Stream> {
        Some(self.get_mut(key)?.stream.get_or_insert_default())
    }

    pub fn check_open(&self, key: EndpointKey) -> Result<&Record> {
        match self.get(key).map(|record| (record, &record.condition)) {
            Some((record, Condition::Open)) => Ok(record),
            Some((_, Condition::Failed(error, _))) => Err(error.clone()),
            _ => Err(Error::new(Status::NotConnected, "the endpoint is closed")),
        }
    }

    /// The peer that a flush or close must go through: null if there is nothing to wait for.
    pub fn flush_target(&mut self, key: EndpointKey, closes: bool) -> Result<PeerKey> {
        if let Some(Record { condition: Condition::Failed(_, true), .. }) = self.get(key) {
            return Ok(PeerKey::default());
        }
        let peer = self.check_open(key)?.peer;
        if closes {
            (self.records[key].condition, self.records[key].open_peer) =
                (Condition::Closing, PeerKey::default());
        }
        Ok(peer)
    }

    /// The endpoints to a worker that are not closed.
    pub fn of_peer(&self, id: PeerId) -> impl Iterator<Item = (EndpointKey, &Record)> {
        let keys = self.by_channel.range((id.worker(), 0)..=(id.worker(), u64::MAX));
        keys.map(|(_, &key)| (key, &self.records[key]))
    }

    /// Counts a request in or out. Returns whether the endpoint has none now.
    #[inline]
    pub fn count_request(&mut self, key: EndpointKey, change: isize) -> bool {
        self.get_mut(key).is_some_and(|record| {
            record.requests = record.requests.wrapping_add_signed(change);
            record.requests == 0
        })
    }

    pub fn retain(&mut self, key: EndpointKey) {
        self.get_mut(key)
            .into_iter()
            .for_each(|record| record.handles = record.handles.saturating_add(1));
    }

    /// Counts a handle out if that changes nothing else, and returns whether it did.
    pub fn release_quietly(&mut self, key: EndpointKey) -> bool {
        let is_kept = |record: &&mut Record| {
            record.handles > 1 || !record.is_owned && matches!(record.condition, Condition::Open)
        };
        self.get_mut(key).filter(is_kept).map(|record| record.handles -= 1).is_some()
    }

    pub fn failure(&self, key: EndpointKey) -> Option<Error> {
        if let Condition::Failed(error, _) = &self.get(key)?.condition {
            Some(error.clone())
        } else {
            None
        }
    }

    pub fn set_sockets(&mut self, key: EndpointKey, local: SocketAddr, remote: SocketAddr) {
        self.get_mut(key)
            .into_iter()
            .for_each(|record| record.sockets = Some(Box::new((local, remote))));
    }

    pub fn has_requests(&self, key: EndpointKey) -> bool {
        self.get(key).is_some_and(|record| record.requests > 0)
    }

    pub fn attach(&mut self, key: EndpointKey, peer: PeerKey) {
        let Some(record) = self.get_mut(key) else { return };
        record.peer = peer;
        if let Condition::Open = record.condition {
            record.open_peer = peer;
        }
    }

    fn on_channel(&mut self, address: &Address, channel: u64) -> EndpointKey {
        let new = || Record { channel, address: Some(address.clone()), ..Record::default() };
        *self
            .by_channel
            .entry((address.id(), channel))
            .or_insert_with(|| self.records.insert(new()))
    }

    fn hand_out(&mut self, key: EndpointKey) -> EndpointKey {
        let record = &mut self.records[key];
        (record.is_owned, record.handles) = (true, record.handles + 1);
        key
    }

    /// The application's next endpoint to a worker.
    pub fn create(&mut self, address: &Address) -> EndpointKey {
        let made = self.made.entry(address.id()).or_default();
        let channel = std::mem::replace(made, *made + 1);
        let key = self.on_channel(address, channel);
        self.hand_out(key)
    }

    /// The server's endpoint for a client. The two differ in the last bit of their channels, so that
    /// they are two endpoints even when a worker has called itself.
    pub fn accept(&mut self, address: &Address, call: u64) -> EndpointKey {
        let key = self.on_channel(address, (call | CALLED) | 1);
        self.hand_out(key)
    }

    /// The client's endpoint, which queues its requests with `waiting` until it is answered.
    pub fn call(&mut self, call: u64, waiting: PeerKey) -> EndpointKey {
        let channel = (call | CALLED) & !1;
        let key = self.records.insert(Record { channel, ..Record::default() });
        self.calls.insert(channel, key);
        self.attach(key, waiting);
        self.hand_out(key)
    }

    /// The endpoint that made a call, with the peer that it waits with.
    pub fn take_call(&mut self, call: u64) -> Option<(EndpointKey, PeerKey)> {
        let key = *self.calls.get(&((call | CALLED) & !1))?;
        Some((key, self.get(key)?.peer))
    }

    pub fn resolve(&mut self, key: EndpointKey, address: Address, peer: PeerKey) {
        let channel = self.channel(key);
        self.calls.remove(&channel);
        match self.records[key] {
            Record { condition: Condition::Closed, handles: 0, .. } => {
                self.records.remove(key);
                return;
            }
            Record { condition: Condition::Closed, .. } => {}
            _ => _ = self.by_channel.insert((address.id(), channel), key),
        }
        self.records[key].address = Some(address);
        self.attach(key, peer);
    }

    /// The endpoint that is paired with a peer's channel, if it exists.
    pub fn paired(&self, peer: PeerId, theirs: u64) -> Option<EndpointKey> {
        let channel = counterpart(theirs);
        self.by_channel.get(&(peer.worker(), channel)).or_else(|| self.calls.get(&channel)).copied()
    }

    /// The same, made now if need be. Unless `even_if_closed`, there is none once it was closed.
    pub fn pair(
        &mut self,
        address: &Address,
        theirs: u64,
        even_if_closed: bool,
    ) -> Option<EndpointKey> {
        let was_made =
            theirs & CALLED != 0 || self.made.get(&address.id()).is_some_and(|&made| theirs < made);
        let existing = self.paired(address.id(), theirs);
        existing.or_else(|| {
            (even_if_closed || !was_made).then(|| self.on_channel(address, counterpart(theirs)))
        })
    }

    /// Forgets the readable endpoints that were closed before anyone asked.
    pub fn trim(&mut self) {
        self.readable.retain(|&key| self.records.contains_key(key));
    }

    /// A worker is gone for good, so its count is no longer needed.
    pub fn forget(&mut self, peer: PeerId) {
        if self.of_peer(peer).next().is_none() {
            self.made.remove(&peer);
        }
    }
}

fn counterpart(channel: u64) -> u64 {
    if channel & CALLED != 0 { channel ^ 1 } else { channel }
}
