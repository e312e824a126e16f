//! Where the transports call the engine. A connection's token is its peer's key.

use slotmap::KeyData;
use ucs::{Error, Result};
use uct::{
    Admission, Connection, ConnectionRequest, Flow, Payload, PeerId, Target, Token, UnlandedPut,
};

use super::{Core, Event, Peer, PeerKey, State};
use crate::protocol::{Fault, Handled, MessageId};

#[inline(always)]
fn key(token: Token) -> PeerKey {
    KeyData::from_ffi(token as u64).into()
}

/// The request and the offset that a zero-copy message is for.
fn data_header(kind: u8, mut header: Payload<'_>) -> Option<(u64, usize)> {
    (kind == MessageId::DATA).then_some((header.take_word()?, header.take_word()? as usize))
}

/// The channel, the region and the address of a zero-copy put.
fn put_header(kind: u8, mut header: Payload<'_>) -> Option<[u64; 3]> {
    (kind == MessageId::PUT).then_some([
        header.take_word()?,
        header.take_word()?,
        header.take_word()?,
    ])
}

impl Peer {
    /// Runs `handle` unless an error is pending, and rejects the peer if it returns a fault. Each
    /// instance is a separate function, so none pays for another's stack frame.
    #[inline(never)]
    fn guard(
        &mut self,
        state: &mut State,
        handle: impl FnOnce(&mut Self, &mut State) -> Handled<Flow>,
    ) -> Flow {
        if self.has_pending_error {
            return Flow::Continue;
        }
        handle(self, state).unwrap_or_else(|fault| self.reject(fault, state))
    }
}

impl uct::Handler for Core {
    fn connected(&mut self, connection: Connection) -> Token {
        slotmap::Key::data(&self.adopt(connection)).as_ffi() as Token
    }

    #[inline(always)]
    fn message(&mut self, token: Token, kind: u8, payload: Payload<'_>) -> Flow {
        self.recipient(token)(kind, payload)
    }

    #[inline(always)]
    fn recipient(&mut self, token: Token) -> impl FnMut(u8, Payload<'_>) -> Flow {
        let (mut peer, state) = (self.peers.get_mut(key(token)), &mut self.state);
        #[inline(always)]
        move |kind, payload| {
            let Some(peer) = &mut peer else { return Flow::Continue };
            match kind {
                MessageId::TAG => peer.handle_tagged(payload, state),
                MessageId::AM => {
                    peer.guard(state, move |peer, state| peer.handle_whole_am(payload, state))
                }
                MessageId::STREAM => {
                    peer.guard(state, move |peer, state| peer.handle_stream(payload, state))
                }
                _ => peer.guard(state, move |peer, state| peer.handle(kind, payload, state)),
            }
        }
    }

    #[inline(always)]
    fn defers(kind: u8) -> bool {
        kind == MessageId::AM
    }

    fn place(
        &mut self,
        token: Token,
        kind: u8,
        header: Payload<'_>,
        len: usize,
    ) -> Option<Target<'_>> {
        let peer = self.peers.get_mut(key(token)).filter(|peer| !peer.has_pending_error)?;
        if let Some(header) = put_header(kind, header) {
            return self.state.place_put(header, len);
        }
        let (id, offset) = data_header(kind, header)?;
        peer.place_data(id, offset, len)
    }

    fn placed(&mut self, token: Token, kind: u8, header: Payload<'_>, len: usize) {
        let Some(peer) = self.peers.get_mut(key(token)).filter(|peer| !peer.has_pending_error)
        else {
            return;
        };
        if let Some(header) = put_header(kind, header) {
            return peer.handle_placed_put(header, len, &mut self.state);
        }
        let header = data_header(kind, header).ok_or(Fault::Malformed);
        if let Err(fault) =
            header.and_then(|(id, offset)| peer.handle_data(id, offset, len, None, &mut self.state))
        {
            peer.reject(fault, &mut self.state);
        }
    }

    fn failed_over(&mut self, token: Token, transport: &'static str) {
        let Some(peer) = self.peers.get_mut(key(token)) else { return };
        if let Some(lanes) = &mut peer.lanes {
            self.state.fail_over(lanes, transport);
        }
        peer.refresh();
    }

    fn unlanded(&mut self, token: Token, puts: Vec<UnlandedPut>) -> bool {
        self.peers
            .get_mut(key(token))
            .map(|peer| peer.retry_unlanded(puts, &mut self.state))
            .is_some()
    }

    fn disconnected(&mut self, peer: PeerId, why: Result<()>) {
        if let Some(&key) = self.by_id.get(&peer) {
            self.lose_connection(key, why);
        }
    }

    fn silent(&mut self, peer: PeerId, why: Error) {
        self.handle_silence(peer, why);
    }

    fn requested(&mut self, request: ConnectionRequest) {
        self.state.announce(Event::Requested(request));
    }

    fn answered(&mut self, call: u64, answer: Result<Admission>) {
        self.handle_answer(call, answer);
    }

    fn disconnect_canceled(&mut self, peer: PeerId, serial: u64) {
        if let Some(peer) = self.by_id.get(&peer).and_then(|&key| self.peers.get_mut(key)) {
            peer.release.disconnect_canceled(serial);
            self.state.schedule(peer);
        }
    }

    fn tick(&mut self) {
        self.check_timers();
        self.trim();
    }
}
