//! The queues of dynamic connections: a target that any peer can reach, and initiators whose every
//! WQE says where it goes.

use std::sync::Arc;

use ucs::Result;

use super::library::{Library, locate};
use super::sys::*;
pub(crate) use super::wqe::Route;
use super::{CompletionQueue, Doorbell, SendQueue};
use crate::verbs::queues::{Sends, Work};
use crate::verbs::sys::*;
use crate::verbs::{Ah, Cq, End, Fault, Path, Port, Qp, Srq};

/// The attributes of a queue pair that has no peer of its own.
fn attributes(port: &Port, ours: End, qp_state: i32) -> ibv_qp_attr {
    let own = Path { port: port.clone(), ours, theirs: ours }.attributes();
    ibv_qp_attr { qp_state, pkey_index: port.pkey_index, port_num: port.number, ..own }
}

/// Makes a target that is ready for whoever knows its number and `key`. It cannot be stopped, only
/// destroyed.
pub(crate) fn target(port: &Port, ours: End, cq: &Arc<Cq>, srq: &Arc<Srq>, key: u64) -> Result<Qp> {
    let pd = &port.device.pd;
    let mut wanted = ibv_qp_init_attr_ex {
        send_cq: cq.raw(),
        recv_cq: cq.raw(),
        srq: srq.raw(),
        qp_type: IBV_QPT_DRIVER,
        comp_mask: IBV_QP_INIT_ATTR_PD,
        pd: pd.raw(),
        ..Zeroed::zeroed()
    };
    let mut kind = mlx5dv_qp_init_attr {
        comp_mask: MLX5DV_QP_INIT_ATTR_MASK_DC,
        dc_type: MLX5DV_DCTYPE_DCT,
        dct_access_key: key,
        ..Zeroed::zeroed()
    };
    // SAFETY: the target is new, and is given all that it was made from.
    let mut qp = unsafe {
        let raw = (Library::of(pd)?.mlx5dv_create_qp)(pd.context(), &mut wanted, &mut kind);
        Qp::adopt(raw, [cq; 2], Some(srq), 0)?
    };
    port.prepare(&qp)?;
    let to_receive = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER;
    qp.modify(attributes(port, ours, IBV_QPS_RTR), to_receive)?;
    // SAFETY: the library has filled it in. Only now does the adapter have a target.
    qp.number = unsafe { (*qp.raw()).qp_num };
    Ok(qp)
}

impl Route {
    /// The way to a target at the far end of a path. On RoCE, the kernel must find the next hop's
    /// MAC address, which can take as long as ARP does.
    pub fn to(path: &Path, target: u32, key: u64) -> Result<Self> {
        let (pd, address) = (&path.port.device.pd, path.attributes().ah_attr);
        let handle = Ah::new(pd, address)?;
        let link =
            |request: &mut mlx5dv_obj, out| (request.ah, request.ah_out) = (handle.raw(), out);
        // SAFETY: the handle lives, and holds the vector.
        let vector = unsafe { locate(pd, MLX5DV_OBJ_AH, link)?.av.read_unaligned() };
        Ok(Self::new(vector, address.is_global != 0, target, key))
    }
}

/// A send queue for any targets. It finishes with one before it turns to the next, and the failure
/// of one stops it for all.
pub(crate) struct Initiator {
    pub(super) sends: SendQueue,
    attributes: ibv_qp_attr,
}

impl Initiator {
    /// Makes one that is ready to send, with room for `depth` requests.
    pub fn new(
        port: &Port,
        ours: End,
        doorbell: &Arc<Doorbell>,
        cq: &Arc<Cq>,
        depth: u32,
    ) -> Result<Self> {
        let max_inline_data = port.device.settings.inline.0 as u32;
        let cap =
            ibv_qp_cap { max_send_wr: depth, max_send_sge: 2, max_inline_data, ..Zeroed::zeroed() };
        let sends = SendQueue::create(doorbell, [cq; 2], None, cap, true)?;
        let this = Self { sends, attributes: attributes(port, ours, IBV_QPS_RESET) };
        this.start().map(|()| this)
    }

    fn step(&self, qp_state: i32, mask: i32) -> Result<()> {
        self.qp().modify(ibv_qp_attr { qp_state, ..self.attributes }, mask)
    }

    fn start(&self) -> Result<()> {
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.step(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT)?;
        self.step(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU)?;
        self.step(IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | retries)
    }

    /// # Safety
    /// As for [`CompletionQueue::attach`].
    pub unsafe fn attach(&mut self, completions: &mut CompletionQueue) {
        // SAFETY: the caller's promise.
        unsafe { completions.attach(&mut self.sends) }
    }

    /// Empties it, in whatever state it is, and makes it ready again. None of its earlier work
    /// completes afterwards, and the adapter has let go of that work's memory.
    ///
    /// # Safety
    /// As for [`CompletionQueue::attach`].
    pub unsafe fn recover(&mut self, completions: &mut CompletionQueue) -> Result<()> {
        self.step(IBV_QPS_RESET, 0)?;
        self.sends.reset();
        // SAFETY: the caller's promise.
        unsafe { self.attach(completions) };
        self.start()
    }

    pub fn qp(&self) -> &Arc<Qp> {
        self.sends.qp()
    }

    /// # Safety
    /// As for [`Sends::push`].
    #[inline(always)]
    pub unsafe fn push(&mut self, work: Work, route: &Route) {
        // SAFETY: the caller's promise.
        unsafe { self.sends.push_to(work, Some(route)) }
    }

    /// # Safety
    /// As for [`Sends::send_now`].
    #[inline(always)]
    pub unsafe fn send_now(&mut self, id: u64, message: *const [u8], signal: bool, route: &Route) {
        // SAFETY: the caller's promise.
        unsafe { self.sends.send_now_to(id, message, signal, Some(route)) }
    }

    /// As [`Sends::ring`].
    #[inline(always)]
    pub fn ring(&mut self, signal: bool) -> Result<(), Fault> {
        self.sends.ring(signal)
    }

    /// As [`Sends::describe`].
    pub fn describe(&self, fault: Fault) -> String {
        self.sends.describe(fault)
    }
}
