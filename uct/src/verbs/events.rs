//! A device's asynchronous events. The service thread reads them, so they are seen whether or not a
//! worker progresses.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use ucs::sync::lock;
use ucs::{Error, Status};

use super::Device;
use super::sys::*;
use crate::link::{Session, SessionId, Watched};

/// The sessions that depend on a device, each with the addresses of the queues that it cannot do without.
#[derive(Default)]
pub(crate) struct Alarms(Mutex<HashMap<SessionId, (Session, Vec<usize>)>>);

impl Alarms {
    pub fn set(&self, session: &Session, queues: impl IntoIterator<Item = usize>) {
        let mut alarms = lock(&self.0);
        alarms.entry(session.id).or_insert_with(|| (session.clone(), Vec::new())).1.extend(queues);
    }

    pub fn clear(&self, session: SessionId) {
        lock(&self.0).remove(&session);
    }
}

impl Device {
    /// Ends the sessions that need a queue, or all of them.
    fn fail(&self, queue: Option<usize>, what: &str) {
        for (session, queues) in lock(&self.alarms.0).values() {
            if queue.is_none_or(|queue| queues.contains(&queue)) {
                let (device, peer) = (&self.pd.name, session.peer);
                let why = format!(
                    "the connection to {peer} is lost: {what} on {device}; look for errors of the adapter in the kernel's log"
                );
                session.end(Error::new(Status::IoError, why));
            }
        }
    }

    fn set_port(&self, number: usize, is_down: bool) {
        for port in self.ports.iter().filter(|port| usize::from(port.number) == number) {
            match (port.is_down.swap(is_down, Ordering::Relaxed), is_down) {
                (false, true) => ucs::warn!(
                    "{} has gone down; new connections avoid it, and those on it fail unless it is back within their retries",
                    port.name
                ),
                (true, false) => ucs::info!("{} is active again", port.name),
                _ => {}
            }
        }
    }
}

impl Watched for Device {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.pd.as_fd()
    }

    fn attend(&self) -> bool {
        let (library, mut event) = (self.pd.library, ibv_async_event::zeroed());
        // SAFETY: the call fills the struct.
        while unsafe { (library.ibv_get_async_event)(self.pd.context(), &mut event) } == 0 {
            let element = event.element.addr();
            match event.event_type {
                // The port's number is only the low half.
                IBV_EVENT_PORT_ERR => self.set_port(element as u32 as usize, true),
                IBV_EVENT_PORT_ACTIVE => self.set_port(element as u32 as usize, false),
                IBV_EVENT_CQ_ERR => self.fail(Some(element), "a completion queue has failed"),
                IBV_EVENT_SRQ_ERR => self.fail(Some(element), "the receive queue has failed"),
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                    self.fail(Some(element), "its queue pair has failed")
                }
                IBV_EVENT_DEVICE_FATAL => self.give_up(),
                other => ucs::debug!("{} reports event {other}", self.pd.name),
            }
            // SAFETY: the event was just read. Until now its object could not be destroyed.
            unsafe { (library.ibv_ack_async_event)(&mut event) };
        }
        let is_alive = matches!(nix::errno::Errno::last_raw(), libc::EAGAIN | libc::EINTR);
        if !is_alive {
            self.give_up();
        }
        is_alive
    }
}

impl Device {
    fn give_up(&self) {
        super::warn_once(
            &self.pd.name,
            format_args!("{} has failed, or was removed", self.pd.name),
        );
        self.ports.iter().for_each(|port| port.is_down.store(true, Ordering::Relaxed));
        self.fail(None, "there was a fatal error");
    }
}
