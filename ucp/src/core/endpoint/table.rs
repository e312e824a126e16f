//! The table of a worker's endpoints, by key and by channel.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use slotmap::SlotMap;
use ucs::packed::PackedMap;
use ucs::{Error, Result, Status};
use uct::{Address, PeerId};

use crate::core::{
    ACCEPTED, CLIENT_SERVER, CROSSED, Condition, EndpointKey, NO_CHANNEL, Peer, PeerCache, PeerKey,
    Record, Remote, Stream, counterpart,
};

/// How many ranges of channels are remembered that peers closed before they had an endpoint here.
const EARLY_CLOSES_KEPT: usize = 256;

#[derive(Default)]
pub(crate) struct Endpoints {
    pub peer_cache: PeerCache,
    records: SlotMap<EndpointKey, Record>,
    by_channel: PackedMap<(PeerId, u64), EndpointKey>,
    /// How many endpoints were made from each worker's address. Most workers get one, which needs
    /// no entry for as long as it is on its channel.
    made: BTreeMap<PeerId, u64>,
    /// How many endpoints were made on [`CROSSED`] channels, which `made` does not count.
    crossed: u64,
    /// The channels that peers closed before they had an endpoint here, and whether by an abort.
    early_closes: VecDeque<(PeerId, RangeInclusive<u64>, bool)>,
    /// The endpoints that wait for a listener, by their channels.
    connecting: HashMap<u64, EndpointKey>,
    /// The endpoints whose streams have come to hold data.
    pub readable: VecDeque<EndpointKey>,
    /// The endpoints that the worker made by itself, and whose peers have gone.
    departed: Vec<EndpointKey>,
    /// How many times an endpoint has left a condition, wrapping around.
    ended: u32,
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

    /// A number that changes when an endpoint ceases to be open.
    pub fn ended(&self) -> u32 {
        self.ended
    }

    pub fn count(&self) -> usize {
        self.records.len()
    }

    #[inline(always)]
    pub fn channel(&self, key: EndpointKey) -> u64 {
        self.get(key).map_or(NO_CHANNEL, |record| record.channel)
    }

    /// Records that an endpoint posts a put, a get or an atomic.
    #[inline(always)]
    pub fn note_access(&mut self, key: EndpointKey) {
        if let Some(record) = self.get_mut(key) {
            record.has_accessed = true;
        }
    }

    /// This worker's endpoint to a peer on one of its own channels.
    pub fn on(&self, peer: PeerId, channel: u64) -> Option<EndpointKey> {
        self.by_channel.get(&(peer.worker(), channel)).copied()
    }

    /// The key itself, or the null key if its endpoint is closed.
    pub fn if_not_closed(&self, key: EndpointKey) -> EndpointKey {
        let is_closed = self.get(key).is_none_or(|record| record.condition == Condition::Closed);
        if is_closed { EndpointKey::default() } else { key }
    }

    #[inline]
    pub fn is_peer_closed(&self, key: EndpointKey) -> bool {
        self.get(key).is_some_and(|record| record.is_peer_closed)
    }

    /// Detaches a request from its endpoint, which no longer waits for it.
    pub fn disown(&mut self, remote: &mut Remote) {
        if remote.id != 0 {
            self.count_request(remote.endpoint, -1);
        }
        remote.disown();
    }

    pub fn has_connecting(&self) -> bool {
        !self.connecting.is_empty()
    }

    /// Takes those endpoints of departed peers that the worker made by itself, and of which the
    /// application has only one handle and nothing left to read.
    pub fn take_departed(&mut self) -> Vec<EndpointKey> {
        let is_unused = |r: &Record| !r.is_owned && r.handles == 1 && !r.has_data();
        self.departed.extract_if(.., |key| self.records.get(*key).is_some_and(is_unused)).collect()
    }

    /// The stream of an endpoint, unless it has none yet or is closed.
    #[inline]
    pub fn open_stream(&mut self, key: EndpointKey) -> Option<&mut Stream> {
        self.get_mut(key)?.stream.as_deref_mut()
    }

    /// The endpoints that have streams.
    pub fn with_streams(&self) -> impl Iterator<Item = (EndpointKey, &Stream)> {
        self.records.iter().filter_map(|(key, record)| Some((key, record.stream.as_deref()?)))
    }

    /// Whether the failure of an endpoint would end a stream receive, or be reported.
    pub fn await_failure(&self) -> bool {
        let is_reported = |it: &Record| {
            it.handles_errors || it.details.as_ref().is_some_and(|it| it.has_error_handler)
        };
        self.records.values().any(|it| it.open_peer().is_some() && is_reported(it))
            || self.has_stream_receives()
    }

    pub fn has_stream_receives(&self) -> bool {
        self.with_streams().any(|(_, stream)| !stream.receives.is_empty())
    }

    #[inline]
    pub fn stream(&mut self, key: EndpointKey) -> Option<&mut Stream> {
        Some(self.get_mut(key)?.stream.get_or_insert_default())
    }

    /// Reports an endpoint as readable, unless it is reported already.
    pub fn list_readable(&mut self, key: EndpointKey) {
        if self.stream(key).is_some_and(|stream| !std::mem::replace(&mut stream.is_listed, true)) {
            self.readable.push_back(key);
        }
    }

    pub fn check_open(&self, key: EndpointKey) -> Result<&Record> {
        let closed = || Error::new(Status::NotConnected, "the endpoint is closed");
        match self.get(key) {
            Some(record) if record.condition == Condition::Open => Ok(record),
            _ => Err(self.failure(key).unwrap_or_else(closed)),
        }
    }

    /// The peer that a flush or close must go through: null if there is nothing to wait for.
    pub fn flush_target(&mut self, key: EndpointKey, closes: bool) -> Result<PeerKey> {
        let peer = match self.get(key) {
            // If only its counterpart has left, what was posted is still under way.
            Some(Record { condition: Condition::Failed(true), peer, .. }) => *peer,
            _ => self.check_open(key)?.peer,
        };
        if closes {
            self.peer_cache.forget(key);
            self.records[key].condition = Condition::Closing;
            self.ended = self.ended.wrapping_add(1);
        }
        Ok(peer)
    }

    /// The endpoints to a worker that are not closed.
    pub fn of_peer(&self, id: PeerId) -> impl Iterator<Item = (EndpointKey, &Record)> {
        let keys = self.by_channel.values_of((id.worker(), 0)..=(id.worker(), u64::MAX));
        keys.map(|&key| (key, &self.records[key]))
    }

    /// Adds `change` to an endpoint's request count. Returns whether that is zero now.
    #[inline]
    pub fn count_request(&mut self, key: EndpointKey, change: i32) -> bool {
        self.get_mut(key).is_some_and(|record| {
            record.requests = record.requests.wrapping_add_signed(change);
            record.requests == 0
        })
    }

    pub fn retain(&mut self, key: EndpointKey) {
        if let Some(record) = self.get_mut(key) {
            record.handles = record.handles.saturating_add(1);
        }
    }

    /// Releases a handle if that cannot close the endpoint, and returns whether it did.
    pub fn release_quietly(&mut self, key: EndpointKey) -> bool {
        let is_open = |r: &Record| !r.ends_with_its_handles() && r.condition == Condition::Open;
        let kept = self.get_mut(key).filter(|record| record.handles > 1 || is_open(record));
        kept.map(|record| record.handles -= 1).is_some()
    }

    pub fn failure(&self, key: EndpointKey) -> Option<Error> {
        self.left_in_order(key).and(self.get(key)?.details.as_ref())?.failure.clone()
    }

    /// Whether the peer of a failed endpoint left in good order.
    pub fn left_in_order(&self, key: EndpointKey) -> Option<bool> {
        let Condition::Failed(is_orderly) = self.get(key)?.condition else { return None };
        Some(is_orderly)
    }

    pub fn set_sockets(&mut self, key: EndpointKey, local: SocketAddr, remote: SocketAddr) {
        if let Some(record) = self.get_mut(key) {
            record.details.get_or_insert_default().sockets = Some((local, remote));
        }
    }

    #[cfg(feature = "tokio")]
    pub fn linger(&mut self, key: EndpointKey) {
        if let Some(record) = self.get_mut(key) {
            record.details.get_or_insert_default().lingers = true;
        }
    }

    pub fn has_requests(&self, key: EndpointKey) -> bool {
        self.get(key).is_some_and(|record| record.requests > 0)
    }

    pub fn attach(&mut self, key: EndpointKey, peer: PeerKey) {
        self.peer_cache.forget(key);
        if let Some(record) = self.get_mut(key) {
            record.peer = peer;
            record.note_posted(0);
        }
    }

    /// Makes the endpoints to a worker share this copy of its address, and drop their own.
    pub fn share_address(&mut self, address: &Address) {
        for &key in self.by_channel.values_of((address.id(), 0)..=(address.id(), u64::MAX)) {
            if let Some(copy) = self.records[key].address.as_mut().filter(|copy| *copy == address) {
                *copy = address.clone();
            }
        }
    }

    /// How many endpoints the application has made from a worker's address.
    fn made(&self, id: PeerId) -> u64 {
        let has_first =
            || self.by_channel.get(&(id, 0)).is_some_and(|&key| self.records[key].is_owned);
        self.made.get(&id).copied().unwrap_or_else(|| has_first().into())
    }

    /// Removes the endpoint from a channel, and keeps the count of endpoints made.
    fn vacate(&mut self, name @ (id, channel): (PeerId, u64)) {
        if let Some(key) = self.by_channel.remove(&name)
            && channel == 0
            && self.records[key].is_owned
        {
            self.made.entry(id).or_insert(1);
        }
    }

    fn is_closing(&self, key: EndpointKey) -> bool {
        self.get(key).is_some_and(|record| matches!(record.condition, Condition::Closing))
    }

    /// Finds or makes the endpoint on a channel. One that is closing is replaced by a new one.
    fn on_channel(&mut self, address: &Address, channel: u64) -> EndpointKey {
        let name = (address.id(), channel);
        if let Some(&key) = self.by_channel.get(&name).filter(|&&key| !self.is_closing(key)) {
            return key;
        }
        let record = Record { channel, address: Some(address.clone()), ..Record::default() };
        let key = self.records.insert(record);
        self.vacate(name);
        self.by_channel.insert(name, key);
        key
    }

    fn hand_out(&mut self, key: EndpointKey) -> EndpointKey {
        let record = &mut self.records[key];
        (record.is_owned, record.handles) = (true, record.handles + 1);
        // Stream data that came before the application had the endpoint is reported now.
        if record.has_data() {
            self.list_readable(key);
        }
        key
    }

    /// The application's next endpoint to a worker. Only one to this worker may be crossed.
    ///
    /// If its counterpart is closed already, the result also says whether that was aborted.
    pub fn create(&mut self, address: &Address, is_crossed: bool) -> (EndpointKey, Option<bool>) {
        let channel = match is_crossed {
            true => CROSSED | self.crossed,
            false => self.made(address.id()),
        };
        match channel {
            _ if is_crossed => self.crossed += 1,
            0 => {}
            _ => _ = self.made.insert(address.id(), channel + 1),
        }
        let (key, theirs) = (self.on_channel(address, channel), counterpart(channel));
        let mut closes = self.early_closes.iter();
        let close = closes.find(|(id, run, _)| *id == address.id() && run.contains(&theirs));
        let is_aborted = close.map(|close| close.2);
        self.records[key].is_counterpart_closed |= is_aborted.is_some();
        (self.hand_out(key), is_aborted)
    }

    /// Remembers that a peer has closed a channel, if the application may yet use it.
    pub fn note_close(&mut self, peer: PeerId, channel: u64, is_aborted: bool) {
        let peer = peer.worker();
        if self.was_made(peer, channel) {
            return;
        }
        match self.early_closes.iter_mut().rfind(|(id, ..)| *id == peer) {
            Some((_, run, how)) if *run.end() + 1 == channel && *how == is_aborted => {
                *run = *run.start()..=channel
            }
            _ => self.early_closes.push_back((peer, channel..=channel, is_aborted)),
        }
        if self.early_closes.len() > EARLY_CLOSES_KEPT {
            self.early_closes.pop_front();
        }
    }

    /// Whether the application has made the counterpart of a peer's channel.
    fn was_made(&self, peer: PeerId, theirs: u64) -> bool {
        theirs & CLIENT_SERVER != 0
            || (CROSSED..CROSSED + self.crossed).contains(&counterpart(theirs))
            || theirs < self.made(peer)
    }

    /// Makes the server's endpoint for a client. The two differ in the last bit of their channels,
    /// so that they are two endpoints even when a worker connects to its own listener.
    pub fn accept(&mut self, address: &Address, call: u64) -> EndpointKey {
        let key = self.on_channel(address, call | ACCEPTED);
        self.hand_out(key)
    }

    /// Makes a client's endpoint, which queues its requests on the placeholder peer `waiting` until
    /// the listener answers.
    pub fn connect(&mut self, call: u64, waiting: PeerKey) -> EndpointKey {
        let channel = (call | CLIENT_SERVER) & !1;
        let key = self.records.insert(Record { channel, ..Record::default() });
        self.connecting.insert(channel, key);
        self.attach(key, waiting);
        self.hand_out(key)
    }

    /// The endpoint that made a connection request, and its placeholder peer.
    pub fn connecting_endpoint(&mut self, call: u64) -> Option<(EndpointKey, PeerKey)> {
        let key = *self.connecting.get(&((call | CLIENT_SERVER) & !1))?;
        Some((key, self.get(key)?.peer))
    }

    pub fn resolve(&mut self, key: EndpointKey, address: Address, peer: PeerKey) {
        let channel = self.channel(key);
        self.connecting.remove(&channel);
        match self.records[key] {
            Record { condition: Condition::Closed, handles: 0, .. } => {
                self.peer_cache.forget(key);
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
        self.on(peer, channel).or_else(|| self.connecting.get(&channel).copied())
    }

    /// Like [`paired`](Self::paired), but makes the endpoint if need be. One that was closed is
    /// made again only with `reopen`.
    pub fn pair(&mut self, address: &Address, theirs: u64, reopen: bool) -> Option<EndpointKey> {
        let existing = self.paired(address.id(), theirs);
        let existing = existing.filter(|&key| !(reopen && self.is_closing(key)));
        if existing.is_some() || !reopen && self.was_made(address.id(), theirs) {
            return existing;
        }
        let key = self.on_channel(address, counterpart(theirs));
        // A connection made through a listener has ended with its first close, and no second one
        // will come.
        self.records[key].is_counterpart_closed |= theirs & CLIENT_SERVER != 0;
        Some(key)
    }

    /// Forgets the readable and the departed endpoints that were closed before anyone asked.
    pub fn trim(&mut self) {
        self.readable.retain(|&key| self.records.contains_key(key));
        self.departed.retain(|&key| self.records.get(key).is_some_and(|record| !record.is_owned));
        self.departed.shrink_to(2 * self.departed.len());
    }

    /// Drops a departed worker's endpoint count and early closes, once no endpoint to it is left.
    pub fn forget(&mut self, peer: PeerId) {
        if self.of_peer(peer).next().is_none() {
            self.made.remove(&peer);
            self.early_closes.retain(|(id, ..)| *id != peer);
        }
    }
    /// The endpoints that use a peer's connection, and are not closed.
    pub fn using<'a>(
        &'a self,
        peer: &Peer,
    ) -> impl Iterator<Item = (EndpointKey, &'a Record)> + use<'a> {
        let (key, all) = (peer.key, peer.id().map(|id| self.of_peer(id)));
        all.into_iter().flatten().filter(move |(_, record)| record.peer == key)
    }

    pub fn keys(&self) -> Vec<EndpointKey> {
        self.records.keys().collect()
    }

    /// Takes the endpoints that wait for a listener on this placeholder peer.
    pub fn take_connecting(&mut self, peer: PeerKey) -> Vec<EndpointKey> {
        let connecting = self.connecting.extract_if(|_, key| self.records[*key].peer == peer);
        connecting.map(|(_, key)| key).collect()
    }

    /// Marks an open endpoint as failed.
    pub fn fail(&mut self, key: EndpointKey, error: &Error, is_orderly: bool) {
        self.peer_cache.forget(key);
        let record = &mut self.records[key];
        record.condition = Condition::Failed(is_orderly);
        self.ended = self.ended.wrapping_add(1);
        record.details.get_or_insert_default().failure = Some(error.clone());
        if !record.is_owned {
            self.departed.push(key);
        }
    }

    /// Marks an endpoint as closed, and removes it once it has no handle.
    pub fn close(&mut self, key: EndpointKey) {
        self.peer_cache.forget(key);
        let Some(record) = self.records.get_mut(key) else { return };
        record.condition = Condition::Closed;
        self.ended = self.ended.wrapping_add(1);
        let Record { channel, handles, is_peer_gone, .. } = *record;
        if let Some(id) = record.address.as_ref().map(Address::id)
            && self.by_channel.get(&(id, channel)) == Some(&key)
        {
            self.vacate((id, channel));
            if is_peer_gone {
                self.forget(id);
            }
        }
        // An endpoint that still waits for its listener stays, so that the answer finds its peer.
        if handles == 0 && self.connecting.get(&channel) != Some(&key) {
            self.records.remove(key);
        }
    }
}
