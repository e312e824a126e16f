//! A device's asynchronous events. The service thread reads them, so they are seen whether or not a
//! worker progresses.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering;
use std::sync::{Mutex, Weak};

use ucs::sync::lock;

use super::Device;
use super::failure::{warn_again, warn_once};
use super::sys::*;
use crate::cm::Watched;

/// An owner of queues on a device, which is told of their failures.
pub(crate) trait Alarm: Send + Sync {
    /// Reports that the queue at that address has failed, or with `None` the whole device.
    fn sound(&self, device: &Device, queue: Option<usize>, what: &str);
}

#[derive(Default)]
pub(crate) struct Alarms(Mutex<Vec<Weak<dyn Alarm>>>);

impl Alarms {
    pub fn add(&self, alarm: Weak<dyn Alarm>) {
        let mut alarms = lock(&self.0);
        if alarms.len() == alarms.capacity() {
            alarms.retain(|alarm| alarm.strong_count() > 0);
        }
        alarms.push(alarm);
    }
}

impl Device {
    fn fail(&self, queue: Option<usize>, what: &str) {
        let alarms: Vec<_> = lock(&self.alarms.0).iter().filter_map(Weak::upgrade).collect();
        alarms.iter().for_each(|alarm| alarm.sound(self, queue, what));
    }

    fn set_port(&self, number: usize, is_down: bool) {
        for port in self.ports.iter().filter(|port| usize::from(port.number) == number) {
            match (port.is_down.swap(is_down, Ordering::Relaxed), is_down) {
                // Each context of the process receives the event.
                (false, true) => warn_once(
                    &port.name,
                    format_args!(
                        "{} has gone down; new connections avoid it, and those on it move to tcp unless it is back within their retries",
                        port.name
                    ),
                ),
                (true, false) => {
                    warn_again(&port.name);
                    ucs::info!("{} is active again", port.name)
                }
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
            // SAFETY: the event was just read. This comes first, since a worker that destroys the
            // object waits for it, and an alarm may wait for that worker.
            unsafe { (library.ibv_ack_async_event)(&mut event) };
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
        warn_once(&self.pd.name, format_args!("{} has failed, or was removed", self.pd.name));
        self.ports.iter().for_each(|port| port.is_down.store(true, Ordering::Relaxed));
        self.fail(None, "there was a fatal error");
    }
}
