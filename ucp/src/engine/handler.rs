//! Where the transports call the engine. A connection's token is its peer's key.

use slotmap::KeyData;
use ucs::{Error, Result};
use uct::{
    Admission, Connection, ConnectionRequest, Flow, Payload, PeerId, Target, Token, UnlandedPut,
};

use super::{abort, background, dispatch, lose, unmap, wireup};
use crate::core::{
    Core, DataHeader, Event, Fault, Handled, MessageId, Peer, PeerKey, PutHeader, State,
};
use crate::proto::{am, control, rendezvous, rma, select, stream, tag};

#[inline(always)]
fn key(token: Token) -> PeerKey {
    KeyData::from_ffi(token as u64).into()
}

/// The header of a zero-copy `DATA` message.
fn data_header(message_id: u8, mut header: Payload<'_>) -> Option<DataHeader> {
    DataHeader::read(&mut header).filter(|_| message_id == MessageId::DATA)
}

/// Runs `handle` unless an error is pending, and rejects the peer if it returns a fault.
#[inline(always)]
fn guard(
    peer: &mut Peer,
    state: &mut State,
    handle: impl FnOnce(&mut Peer, &mut State) -> Handled<Flow>,
) -> Flow {
    if peer.has_pending_error() {
        return Flow::Continue;
    }
    handle(peer, state).unwrap_or_else(|fault| control::reject(peer, fault, state))
}

/// Handles any message but a whole eager one, outside the transport's loop.
#[inline(never)]
fn handle_other(peer: &mut Peer, message_id: u8, payload: Payload<'_>, state: &mut State) -> Flow {
    guard(peer, state, move |peer, state| dispatch::handle(peer, message_id, payload, state))
}

impl uct::Handler for Core {
    fn connected(&mut self, connection: Connection) -> Token {
        slotmap::Key::data(&wireup::adopt(self, connection)).as_ffi() as Token
    }

    #[inline(always)]
    fn message(&mut self, token: Token, message_id: u8, payload: Payload<'_>) -> Flow {
        self.recipient(token)(message_id, payload)
    }

    #[inline(always)]
    fn recipient(&mut self, token: Token) -> impl FnMut(u8, Payload<'_>) -> Flow {
        let (mut peer, state) = (self.peers.get_mut(key(token)), &mut self.state);
        #[inline(always)]
        move |message_id, payload| {
            let Some(peer) = &mut peer else { return Flow::Continue };
            match message_id {
                MessageId::TAG => tag::handle_whole(peer, payload, state),
                MessageId::AM => guard(
                    peer,
                    state,
                    #[inline(always)]
                    move |peer, state| am::handle_whole(peer, payload, state),
                ),
                MessageId::STREAM => guard(
                    peer,
                    state,
                    #[inline(always)]
                    move |peer, state| stream::handle_piece(peer, payload, state),
                ),
                _ => handle_other(peer, message_id, payload, state),
            }
        }
    }

    #[inline(always)]
    fn defers(message_id: u8) -> bool {
        message_id == MessageId::AM
    }

    fn place(
        &mut self,
        token: Token,
        message_id: u8,
        header: Payload<'_>,
        len: usize,
    ) -> Option<Target<'_>> {
        let peer = self.peers.get_mut(key(token)).filter(|peer| !peer.has_pending_error())?;
        if let (MessageId::PUT, Some(header)) = (message_id, PutHeader::read(&mut { header })) {
            return rma::place_put(&mut self.state, header, len);
        }
        rendezvous::place_data(peer, data_header(message_id, header)?, len)
    }

    fn placed(&mut self, token: Token, message_id: u8, header: Payload<'_>, len: usize) {
        let Some((peer, state)) = self.peer(key(token)) else { return };
        guard(peer, state, |peer, state| {
            if let (MessageId::PUT, Some(header)) = (message_id, PutHeader::read(&mut { header })) {
                rma::handle_placed_put(peer, header, len, state);
            } else {
                let header = data_header(message_id, header).ok_or(Fault::Malformed)?;
                rendezvous::handle_data(peer, header, len, None, state)?;
            }
            Ok(Flow::Continue)
        });
    }

    fn failed_over(&mut self, token: Token, transport: &'static str) {
        let Some(peer) = self.peers.get_mut(key(token)) else { return };
        if let Some(lanes) = &mut peer.lanes {
            select::fail_over(&mut self.state, lanes, transport);
        }
        peer.refresh();
    }

    fn unlanded(&mut self, token: Token, puts: Vec<UnlandedPut>) -> bool {
        self.peer(key(token)).map(|(peer, state)| rma::retry_unlanded(peer, puts, state)).is_some()
    }

    fn disconnected(&mut self, peer: PeerId, why: Result<()>) {
        if let Some(key) = self.peers.find(peer) {
            lose::connection(self, key, why);
        }
    }

    fn silent(&mut self, peer: PeerId, why: Error) {
        abort::handle_silence(self, peer, why);
    }

    fn requested(&mut self, request: ConnectionRequest) {
        self.state.upcalls.push_event(Event::Requested(request));
    }

    fn answered(&mut self, call: u64, answer: Result<Admission>) {
        wireup::handle_answer(self, call, answer);
    }

    fn disconnect_canceled(&mut self, peer: PeerId, serial: u64) {
        if let Some(peer) = self.peers.find(peer).and_then(|key| self.peers.get_mut(key)) {
            peer.disconnect.disconnect_canceled(serial);
            self.state.schedule(peer);
        }
    }

    fn poll_timers(&mut self) {
        if !self.state.is_async() {
            self.polling.note();
        }
        background::check_timers(self);
        unmap::end_cut_accesses(self);
    }

    fn tick(&mut self) {
        background::trim(self);
    }
}
