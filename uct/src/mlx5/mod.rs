//! ConnectX adapters, driven directly.
//!
//! libmlx5 makes the queues and says where they are. From then on it is left out: [WQEs](wqe) are
//! written into the [send queue](send) and the [receive queue](receive), the [doorbell] is rung,
//! and [CQEs](completion) are read, all from here. Nothing needs DEVX.

mod completion;
mod dc;
mod doorbell;
mod library;
mod receive;
mod send;
mod sys;
#[cfg(all(test, not(loom)))]
mod tests;
mod wqe;

use std::sync::Arc;

pub(crate) use completion::CompletionQueue;
pub(crate) use dc::Dynamic;
pub(crate) use doorbell::Doorbell;
pub(crate) use receive::SharedQueue;
pub(crate) use send::SendQueue;
use ucs::Result;

use self::library::Library;
use crate::verbs::queues::Backend;
use crate::verbs::sys::ibv_qp_cap;
use crate::verbs::{Channel, Cq, Device, Path, Srq};

pub(crate) struct Direct;

impl Backend for Direct {
    const NAME: &'static str = "rc_mlx5";
    const OVERHEAD: f64 = 40.0;
    const NEEDS_SHARED_RECEIVES: bool = true;

    type Doorbell = Arc<Doorbell>;
    type Sends = SendQueue;
    type Completions = CompletionQueue;
    type Receives = SharedQueue;
    type Vector = ();

    fn drives(device: &Device) -> bool {
        // With these variables set, libmlx5 has the adapter expect a checksum in every WQE.
        let is_signed = ["MLX5_QP_SIGNATURE", "MLX5_SRQ_SIGNATURE"].map(std::env::var_os);
        ucs::mmio::IS_SUPPORTED
            && device.settings.shares_receives
            && is_signed == [None, None]
            && Library::of(&device.pd).is_ok()
    }

    fn doorbell(device: &Device) -> Result<Arc<Doorbell>> {
        Doorbell::new(device).map(Arc::new)
    }

    fn completion_queue(device: &Device, entries: u32, to: Option<&Arc<Channel>>) -> Result<Cq> {
        completion::create(device, entries, to)
    }

    fn send_queue(
        doorbell: &Arc<Doorbell>,
        cqs: [&Arc<Cq>; 2],
        srq: Option<&Arc<Srq>>,
        cap: ibv_qp_cap,
    ) -> Result<SendQueue> {
        SendQueue::create(doorbell, cqs, srq, cap, false)
    }

    fn vector(_: &Path) -> Result<()> {
        Ok(())
    }

    unsafe fn attach(completions: &mut CompletionQueue, sends: &mut SendQueue) {
        // SAFETY: one thread at a time uses the attached queues of a doorbell, as this function
        // requires.
        unsafe { completions.attach(sends) }
    }

    fn attach_receives(completions: &mut CompletionQueue, receives: &SharedQueue) {
        completions.attach_receives(receives);
    }
}
