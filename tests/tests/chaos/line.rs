//! What the supervisor and a member tell each other, over a socket that does not depend on rucx.

use std::io::ErrorKind;
use std::mem::MaybeUninit;
use std::os::unix::net::UnixDatagram;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::SockRef;

use crate::Life;
use crate::usage::Usage;

/// How to reach a member.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Card {
    pub life: Life,
    pub address: Vec<u8>,
    pub listener: std::net::SocketAddr,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Meet(Card),
    /// This member is about to be killed. All others are told first.
    Doom(Life),
    Reset,
    /// Start no more conversations, and report when yours have ended.
    Pause,
    /// Report once nothing is left of them.
    Rest,
    Resume,
    Leave,
}

/// What a member has done since its last report.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Deeds {
    /// By [kind](crate::conversation::KINDS).
    pub steps: [u64; 6],
    pub bytes: u64,
    pub finished: u64,
    pub cut_off: u64,
    pub broken_calls: u64,
    pub resets: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Born(Card),
    Alive(Deeds, Vec<String>),
    Paused,
    Rested(Usage),
}

/// A socket of whole messages.
pub struct Line(pub UnixDatagram);

impl Line {
    pub fn say(&self, message: &impl Serialize) {
        self.0.send(&serde_json::to_vec(message).unwrap()).expect("the other end has gone");
    }

    /// The next message, if one is waiting.
    pub fn hear<T: DeserializeOwned>(&self) -> Option<T> {
        let (mut bytes, socket) = ([MaybeUninit::uninit(); 8192], SockRef::from(&self.0));
        let len = match socket.recv_with_flags(&mut bytes, libc::MSG_DONTWAIT) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            len => len.unwrap(),
        };
        // SAFETY: that many bytes were received.
        Some(serde_json::from_slice(unsafe { bytes[..len].assume_init_ref() }).unwrap())
    }
}
