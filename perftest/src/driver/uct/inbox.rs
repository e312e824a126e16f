//! The handler of every UCT test. As in UCX, it reads a message's first word and does not copy the
//! rest.

use std::mem::MaybeUninit;

use anyhow::{Error, Result, ensure};
use uct::{Connection, Flow, Handler, Lane, Payload, PeerId, Token};

use crate::driver::pattern::Pattern;
use crate::spec::Test;

pub const DATA: u8 = 0;
pub const ACKNOWLEDGEMENT: u8 = 1;

/// What has arrived.
pub struct Inbox {
    pub lane: Option<Lane>,
    pub received: u64,
    /// How many of this side's messages the peer has.
    pub acknowledged: u64,
    /// The size that each message must have, if the test verifies.
    verified_size: Option<usize>,
    /// Where zero-copy payloads are received. Every byte is initialised.
    zcopy_buffer: Vec<MaybeUninit<u8>>,
    failure: Option<Error>,
}

impl Inbox {
    pub fn new(test: &Test, is_zero_copy: bool) -> Self {
        Self {
            lane: None,
            received: 0,
            acknowledged: 0,
            verified_size: test.verify.then(|| test.size()),
            zcopy_buffer: vec![MaybeUninit::new(1); if is_zero_copy { test.size() } else { 0 }],
            failure: None,
        }
    }

    /// Fails if a message was wrong or the peer is gone.
    #[inline(always)]
    pub fn status(&mut self) -> Result<()> {
        if self.failure.is_none() { Ok(()) } else { self.failure.take().map_or(Ok(()), Err) }
    }

    /// Counts a message: `front`, and then `zcopy_len` bytes of `zcopy_buffer`.
    #[inline(always)]
    fn count(&mut self, mut front: Payload<'_>, zcopy_len: usize) {
        if let Some(size) = self.verified_size
            && let Err(error) = self.check(size, front, zcopy_len)
        {
            self.failure.get_or_insert(error);
        }
        front.take_word();
        self.received += 1;
    }

    #[cold]
    fn check(&self, size: usize, front: Payload<'_>, zcopy_len: usize) -> Result<()> {
        let (number, length) = (self.received, front.len() + zcopy_len);
        ensure!(length == size, "message {number} arrived with {length} of its {size} bytes");
        let rest = &self.zcopy_buffer[..zcopy_len.min(self.zcopy_buffer.len())];
        // SAFETY: `zcopy_buffer` starts initialised, and a transport writes only received bytes to
        // it.
        let rest = unsafe { Payload::new(rest.as_ptr().cast(), rest.len()) };
        Pattern(number).check(0, &front.to_vec())?;
        Pattern(number).check(front.len(), &rest.to_vec())
    }
}

impl Handler for Inbox {
    fn connected(&mut self, mut connection: Connection) -> Token {
        self.lane = connection.lanes.pop();
        0
    }

    #[inline(always)]
    fn message(&mut self, _: Token, id: u8, mut payload: Payload<'_>) -> Flow {
        match id {
            DATA => self.count(payload, 0),
            _ => self.acknowledged = payload.take_word().unwrap_or(self.acknowledged),
        }
        Flow::Continue
    }

    fn place(&mut self, _: Token, _: u8, _: Payload<'_>, length: usize) -> Option<uct::Target<'_>> {
        self.zcopy_buffer.get_mut(..length).map(Into::into)
    }

    fn placed(&mut self, _: Token, _: u8, header: Payload<'_>, length: usize) {
        self.count(header, length);
    }

    fn disconnected(&mut self, _: PeerId, why: ucs::Result<()>) {
        let left = || ucs::Error::new(ucs::Status::ConnectionReset, "the peer has left too early");
        self.failure.get_or_insert(why.err().unwrap_or_else(left).into());
    }
}
