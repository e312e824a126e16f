//! The kernel's side of the verbs: takes a command apart, and puts its response together.
//!
//! A command has a part that all drivers share, and then the driver's; so has a response. In an extended
//! command the header gives the lengths of the parts. In the others, the command's number implies them.

mod context;
mod memory;
mod modify;
mod qp;
mod queues;

use std::os::fd::OwnedFd;

use libc::{EINVAL, EOPNOTSUPP};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::abi::*;
use crate::fabric::{ContextId, Fabric, Owner};
use crate::say;
use crate::wire::Reply;
pub use context::{FIRMWARE, PART};

#[derive(Default)]
pub struct Answer {
    pub reply: Reply,
    pub response: Vec<u8>,
    pub descriptor: Option<OwnedFd>,
}

impl Answer {
    pub fn failure(status: i32) -> Self {
        Self { reply: Reply { status, ..Default::default() }, ..Default::default() }
    }

    /// Has the doorbells of `queue` report the record at this address; or none, if that is zero.
    fn with_record(mut self, queue: u32, record: u64) -> Self {
        (self.reply.queue, self.reply.record) = (queue, record);
        self
    }
}

/// An answer, or the status of a failure.
type Outcome = Result<Answer, i32>;

/// The driver's part of a response that has none.
const NOTHING: [u8; 0] = [];

struct Command<'a> {
    owner: Owner,
    body: &'a [u8],
    /// The lengths of the shared parts of an extended command and its response.
    extended: Option<(usize, usize)>,
    response: u64,
    room: usize,
}

impl<'a> Command<'a> {
    fn parse(owner: Owner, bytes: &'a [u8]) -> Option<(u32, Self)> {
        let (header, body) = ib_uverbs_cmd_hdr::read_from_prefix(bytes).ok()?;
        let (words_in, words_out) = (usize::from(header.in_words), usize::from(header.out_words));
        if header.command & IB_USER_VERBS_CMD_FLAG_EXTENDED == 0 {
            let command =
                Self { owner, body, extended: None, response: extend(body), room: words_out * 4 };
            return (words_in * 4 == bytes.len()).then_some((header.command, command));
        }
        let (more, body) = ib_uverbs_ex_cmd_hdr::read_from_prefix(body).ok()?;
        let room = (words_out + usize::from(more.provider_out_words)) * 8;
        let command = Self {
            owner,
            body,
            extended: Some((words_in * 8, words_out * 8)),
            response: more.response,
            room,
        };
        let whole = (words_in + usize::from(more.provider_in_words)) * 8 == body.len();
        whole.then_some((header.command & !IB_USER_VERBS_CMD_FLAG_EXTENDED, command))
    }

    fn shared<T: FromBytes + IntoBytes>(&self) -> T {
        extend(&self.body[..self.extended.map_or(self.body.len(), |(length, _)| length)])
    }

    /// The shared part in its extended form. The plain form, `Plain`, has the same fields after its first.
    fn as_extended<Plain, T: FromBytes + IntoBytes>(&self) -> T {
        if self.extended.is_some() {
            self.shared()
        } else {
            extend(self.body.get(8..size_of::<Plain>()).unwrap_or(&[]))
        }
    }

    fn driver<Plain, T: FromBytes + IntoBytes>(&self) -> T {
        extend(
            self.body
                .get(self.extended.map_or(size_of::<Plain>(), |(length, _)| length)..)
                .unwrap_or(&[]),
        )
    }

    /// The `response_length` of a shared part `T`.
    fn shared_length<T>(&self) -> u32 {
        size_of::<T>().min(self.extended.map_or(0, |(_, room)| room)) as u32
    }

    fn answer(
        &self,
        shared: &(impl IntoBytes + Immutable),
        driver: &(impl IntoBytes + Immutable),
    ) -> Answer {
        let mut response = shared.as_bytes().to_vec();
        response.resize(self.extended.map_or(response.len(), |(_, room)| room), 0);
        response.extend(driver.as_bytes());
        response.resize(self.room.min(1024), 0);
        Answer {
            reply: Reply { response: self.response, ..Default::default() },
            response,
            descriptor: None,
        }
    }

    /// Checks that a handle was found, and that its object is the caller's.
    fn owns(&self, owner: Option<Owner>) -> Result<(), i32> {
        if owner == Some(self.owner) {
            Ok(())
        } else {
            Err(self.refuse(EINVAL, "a handle is not of this context"))
        }
    }

    /// Says why a call fails, which the kernel would not.
    fn refuse(&self, errno: i32, why: impl std::fmt::Display) -> i32 {
        say(format_args!("{}: refused: {why}", self.owner));
        errno
    }

    fn require(&self, holds: bool, errno: i32, why: &str) -> Result<(), i32> {
        if holds { Ok(()) } else { Err(self.refuse(errno, why)) }
    }
}

impl Fabric {
    pub fn command(&mut self, context: ContextId, bytes: &[u8]) -> Outcome {
        let owner = self.context(context).owner;
        let (number, command) = Command::parse(owner, bytes).ok_or(EINVAL)?;
        let handler: fn(&mut Self, &Command) -> Outcome = match number {
            IB_USER_VERBS_CMD_GET_CONTEXT => Self::get_context,
            IB_USER_VERBS_CMD_QUERY_DEVICE => Self::query_device,
            IB_USER_VERBS_CMD_QUERY_PORT => Self::query_port,
            IB_USER_VERBS_CMD_ALLOC_PD => Self::alloc_pd,
            IB_USER_VERBS_CMD_DEALLOC_PD => Self::dealloc_pd,
            IB_USER_VERBS_CMD_CREATE_AH => Self::create_ah,
            IB_USER_VERBS_CMD_DESTROY_AH => Self::destroy_ah,
            IB_USER_VERBS_CMD_REG_MR => Self::reg_mr,
            IB_USER_VERBS_CMD_DEREG_MR => Self::dereg_mr,
            IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL => Self::create_channel,
            IB_USER_VERBS_CMD_CREATE_CQ => Self::create_cq,
            IB_USER_VERBS_CMD_DESTROY_CQ => Self::destroy_cq,
            IB_USER_VERBS_CMD_CREATE_SRQ => Self::create_srq,
            IB_USER_VERBS_CMD_MODIFY_SRQ => Self::modify_srq,
            IB_USER_VERBS_CMD_QUERY_SRQ => Self::query_srq,
            IB_USER_VERBS_CMD_DESTROY_SRQ => Self::destroy_srq,
            IB_USER_VERBS_CMD_CREATE_QP => Self::create_qp,
            IB_USER_VERBS_CMD_MODIFY_QP => Self::modify_qp,
            IB_USER_VERBS_CMD_QUERY_QP => Self::query_qp,
            IB_USER_VERBS_CMD_DESTROY_QP => Self::destroy_qp,
            _ => |_, _| Err(EOPNOTSUPP),
        };
        let outcome = handler(self, &command);
        if self.trace {
            say(format_args!(
                "{owner}: command {number}: status {}",
                outcome.as_ref().err().unwrap_or(&0)
            ));
        }
        outcome
    }
}
