//! The messages of a control connection, and their bytes. Nothing in them is trusted.
//!
//! ```text
//! | "RUCX" | version (8 bits) | kind (8) | length of the body (16) | body |
//! ```
//!
//! The body is [sealed](super::auth) in every message after the first of each side.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use ucs::{Error, Result, Status};

use super::{WireupData, malformed};
use crate::api::{Address, PeerId, SessionId, TransportSet};

pub(super) const HEADER_LEN: usize = 8;
pub(super) const MAX_FILES: usize = 8;
pub(super) const MAX_BODY_LEN: usize = 4096;
const MAGIC: [u8; 4] = *b"RUCX";
/// Covers the handshake, the shared-memory layouts, TCP frames and the protocols on top of them.
const VERSION: u8 = 7;

pub(super) type Files = Vec<Arc<OwnedFd>>;

/// A nonce, an HMAC or a key.
pub(super) type Block = [u8; 32];

/// A nonce, with the HMAC that shows that its sender knows the secret.
#[derive(Clone, Copy, Debug)]
pub(super) struct Proof {
    pub nonce: Block,
    pub tag: Block,
}

/// Identifies one control connection of a session: each repair starts a new generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Epoch {
    pub session: SessionId,
    pub generation: u64,
    /// The lanes that the session's `Ready` named, for a peer that may have missed that message.
    /// The set may be empty.
    pub lanes: TransportSet,
}

impl Epoch {
    pub fn new(session: SessionId, generation: u64) -> Self {
        Self { session, generation, lanes: TransportSet(0) }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Hello {
    pub from: PeerId,
    /// The epoch whose control connection has broken, if the new connection is to replace it.
    pub repairs: Option<Epoch>,
}

/// The parameters that one side sends to agree on new lanes.
#[derive(Clone, Debug)]
pub(super) struct HandshakeParams {
    pub address: Address,
    pub grant: u64,
    /// The parameters of each lane, with its transport's number.
    pub lanes: Vec<(u8, WireupData)>,
}

/// A part of what a departing peer could not send on its session's control connection.
#[derive(Clone, Debug)]
pub(super) struct RemainderPiece {
    pub from: PeerId,
    pub session: SessionId,
    pub offset: u64,
    pub is_last: bool,
    pub bytes: Vec<u8>,
}

impl RemainderPiece {
    /// The most bytes in one piece. The rest of the body is for the other fields and the seal.
    pub const MAX_LEN: usize = MAX_BODY_LEN - 64;
}

#[derive(Clone, Debug)]
pub(super) enum Message {
    /// The dialer's first message, addressed to the worker with this id.
    Challenge(PeerId, Proof),
    Response(Proof),
    /// The first message to a listener, and its answer.
    KeyShare(Block),
    Hello(Hello),
    Welcome {
        /// The session that the decider still has, which keeps it from making an offer.
        holds: Option<Epoch>,
    },
    /// Chooses this control connection for the session. The offer of a repair has no parameters.
    Offer(Epoch, Option<HandshakeParams>),
    Answer(Option<HandshakeParams>),
    Ready(TransportSet),
    Refuse(String),
    /// From a client to a listener.
    ConnRequest {
        call: u64,
        client_id: u64,
        address: Address,
    },
    Admit(Address),
    FetchArena,
    /// The answer to `FetchArena`. A peer of another user is given no file.
    Arena(Option<Arc<OwnedFd>>),
    /// A service request, with the subject for the worker's handshake hooks. The answer is a
    /// `ServiceReply`.
    ServiceRequest(u64),
    /// A piece of a departing peer's remainder. The last piece is answered with a `ServiceReply`.
    Remainder(RemainderPiece),
    ServiceReply {
        is_granted: bool,
    },
    /// The dialer has ended the session that the decider holds.
    Forgotten(SessionId),
}

/// The length of the whole message that starts with this header.
pub(super) fn len_from_header(header: [u8; HEADER_LEN]) -> Result<usize> {
    let [magic @ .., version, _, len_low, len_high] = header;
    let len = usize::from(u16::from_le_bytes([len_low, len_high]));
    if magic == MAGIC && version != VERSION {
        let why = format!(
            "the two sides speak versions {VERSION} and {version} of rucx's wire protocol; use one \
             release throughout the job"
        );
        Err(Error::new(Status::Unsupported, why))
    } else if magic != MAGIC || len > MAX_BODY_LEN {
        Err(malformed())
    } else {
        Ok(HEADER_LEN + len)
    }
}

pub(super) fn with_body_len(mut header: [u8; HEADER_LEN], len: usize) -> [u8; HEADER_LEN] {
    header[HEADER_LEN - 2..].copy_from_slice(&(len as u16).to_le_bytes());
    header
}

impl Message {
    pub fn encode(&self) -> (Vec<u8>, Files) {
        let mut body = Encoder::default();
        let (kind, _) = match self {
            Self::Challenge(to, proof) => (11, body.words(&[to.0]).proof(proof)),
            Self::Response(proof) => (12, body.proof(proof)),
            Self::KeyShare(key) => (13, body.block(key)),
            Self::Hello(Hello { from, repairs }) => (0, body.words(&[from.0]).epoch(*repairs)),
            Self::Welcome { holds } => (1, body.epoch(*holds)),
            Self::Offer(epoch, params) => (2, body.epoch(Some(*epoch)).params(params)),
            Self::Answer(params) => (3, body.params(params)),
            Self::Ready(lanes) => (4, body.words(&[lanes.0.into()])),
            Self::Refuse(why) => (5, body.blob(&why.as_bytes()[..why.len().min(512)])),
            Self::ConnRequest { call, client_id, address } => {
                (6, body.words(&[*call, *client_id]).blob(address.as_bytes()))
            }
            Self::Admit(address) => (7, body.blob(address.as_bytes())),
            Self::FetchArena => (8, &mut body),
            Self::ServiceRequest(subject) => (16, body.words(&[*subject])),
            Self::Remainder(RemainderPiece { from, session, offset, is_last, bytes }) => {
                (18, body.words(&[from.0, *session, *offset, (*is_last).into()]).blob(bytes))
            }
            Self::ServiceReply { is_granted } => (17, body.words(&[(*is_granted).into()])),
            Self::Arena(file) => (9, body.words(&[file.is_some().into()]).files(file.as_slice())),
            Self::Forgotten(session) => (10, body.words(&[*session])),
        };
        let len = (body.bytes.len() as u16).to_le_bytes();
        ([&MAGIC[..], &[VERSION, kind], &len, &body.bytes].concat(), body.files)
    }

    /// Decodes a whole message, whose header has passed [`len_from_header`].
    pub fn decode(bytes: &[u8], files: Files) -> Result<Self> {
        let (header, body) = bytes.split_first_chunk::<HEADER_LEN>().ok_or_else(malformed)?;
        let mut body = Decoder { bytes: body, files: files.into_iter() };
        let message = body.message(header[5]).ok_or_else(malformed)?;
        if body.bytes.is_empty() { Ok(message) } else { Err(malformed()) }
    }
}

#[derive(Default)]
struct Encoder {
    bytes: Vec<u8>,
    files: Files,
}

impl Encoder {
    fn words(&mut self, words: &[u64]) -> &mut Self {
        self.bytes.extend(words.iter().flat_map(|word| word.to_le_bytes()));
        self
    }

    fn epoch(&mut self, epoch: Option<Epoch>) -> &mut Self {
        self.words(&epoch.map_or([0; 3], |e| [e.session, e.generation, e.lanes.0.into()]))
    }

    fn block(&mut self, block: &Block) -> &mut Self {
        self.bytes.extend(block);
        self
    }

    fn proof(&mut self, proof: &Proof) -> &mut Self {
        self.block(&proof.nonce).block(&proof.tag)
    }

    fn blob(&mut self, blob: &[u8]) -> &mut Self {
        self.words(&[blob.len() as u64]).bytes.extend(blob);
        self
    }

    fn params(&mut self, params: &Option<HandshakeParams>) -> &mut Self {
        let Some(HandshakeParams { address, grant, lanes }) = params else { return self };
        self.blob(address.as_bytes()).words(&[*grant]);
        for (transport, WireupData { bytes, files }) in lanes {
            self.words(&[(*transport).into(), files.len() as u64]).blob(bytes).files(files);
        }
        self
    }

    fn files(&mut self, files: &[Arc<OwnedFd>]) -> &mut Self {
        self.files.extend_from_slice(files);
        self
    }
}

struct Decoder<'a> {
    bytes: &'a [u8],
    files: std::vec::IntoIter<Arc<OwnedFd>>,
}

impl<'a> Decoder<'a> {
    fn message(&mut self, kind: u8) -> Option<Message> {
        Some(match kind {
            11 => Message::Challenge(PeerId(self.word()?), self.proof()?),
            12 => Message::Response(self.proof()?),
            13 => Message::KeyShare(self.block()?),
            0 => Message::Hello(Hello {
                from: PeerId(self.word()?),
                repairs: Some(self.epoch()?).filter(|epoch| epoch.session != 0),
            }),
            1 => Message::Welcome { holds: Some(self.epoch()?).filter(|epoch| epoch.session != 0) },
            2 => Message::Offer(self.epoch()?, self.params()?),
            3 => Message::Answer(self.params()?),
            4 => Message::Ready(self.lanes()?),
            5 => Message::Refuse(
                String::from_utf8_lossy(self.blob()?).replace(char::is_control, " "),
            ),
            6 => Message::ConnRequest {
                call: self.word()?,
                client_id: self.word()?,
                address: self.address()?,
            },
            7 => Message::Admit(self.address()?),
            8 => Message::FetchArena,
            16 => Message::ServiceRequest(self.word()?),
            17 => Message::ServiceReply { is_granted: self.word()? != 0 },
            18 => Message::Remainder(RemainderPiece {
                from: PeerId(self.word()?),
                session: self.word()?,
                offset: self.word()?,
                is_last: self.word()? != 0,
                bytes: self.blob()?.to_vec(),
            }),
            9 => Message::Arena(if self.word()? == 0 { None } else { Some(self.files.next()?) }),
            10 => Message::Forgotten(self.word()?),
            _ => return None,
        })
    }

    fn word(&mut self) -> Option<u64> {
        self.block().map(u64::from_le_bytes)
    }

    fn block<const N: usize>(&mut self) -> Option<[u8; N]> {
        let block;
        (block, self.bytes) = self.bytes.split_first_chunk()?;
        Some(*block)
    }

    fn proof(&mut self) -> Option<Proof> {
        Some(Proof { nonce: self.block()?, tag: self.block()? })
    }

    fn blob(&mut self) -> Option<&'a [u8]> {
        let len = self.word()?.try_into().ok()?;
        let blob;
        (blob, self.bytes) = self.bytes.split_at_checked(len)?;
        Some(blob)
    }

    fn epoch(&mut self) -> Option<Epoch> {
        Some(Epoch { session: self.word()?, generation: self.word()?, lanes: self.lanes()? })
    }

    fn lanes(&mut self) -> Option<TransportSet> {
        self.word()?.try_into().ok().map(TransportSet)
    }

    fn address(&mut self) -> Option<Address> {
        Address::from_bytes(self.blob()?).ok()
    }

    fn params(&mut self) -> Option<Option<HandshakeParams>> {
        if self.bytes.is_empty() {
            return Some(None);
        }
        let mut params =
            HandshakeParams { address: self.address()?, grant: self.word()?, lanes: Vec::new() };
        while !self.bytes.is_empty() {
            let (transport, files) = (self.word()?.try_into().ok()?, self.word()?);
            let files = (0..files).map(|_| self.files.next()).collect::<Option<_>>()?;
            params.lanes.push((transport, WireupData { bytes: self.blob()?.to_vec(), files }));
        }
        Some(Some(params))
    }
}

#[cfg(all(test, not(loom)))]
mod tests;
