//! A send queue: a ring of blocks, a record in memory of how far it is filled, and a doorbell.
//!
//! The ring holds as many of the longest WQE as were asked for, so its users count requests and need
//! not know of blocks. The adapter counts blocks, in 16 bits.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ucs::{Result, mmio};

use super::Doorbell;
use super::library::{Library, locate, unknown_layout};
use super::sys::*;
use super::wqe::{self, BLOCK, Ring, Route};
use crate::verbs::queues::{Sends, Work};
use crate::verbs::sys::*;
use crate::verbs::{Cq, Fault, Qp, Srq};

/// libmlx5 refuses a queue whose WQEs could be longer than 512 bytes.
const MOST_INLINE: u32 = 384;

/// The id of the work that starts at each block, for the completion queue to look up.
pub(super) type Ids = Arc<[AtomicU64]>;

pub(crate) struct SendQueue {
    ring: Ring,
    /// The blocks at which the next WQE starts, the last one did, and the first that is not rung.
    head: u16,
    last: u16,
    rung: u16,
    number: u32,
    record: *mut u32,
    register: *mut u8,
    /// The length of each of the register's two buffers.
    buffer: usize,
    /// The most blocks that are copied to one.
    most_copied: u16,
    /// The worker has it, and no longer the thread that made it.
    pub(super) is_attached: bool,
    is_routed: bool,
    pub(super) ids: Ids,
    doorbell: Arc<Doorbell>,
    qp: Arc<Qp>,
}

// SAFETY: the pointers lead to what `qp` holds, and only this writes there.
unsafe impl Send for SendQueue {}

impl SendQueue {
    /// Makes a reliably connected queue pair, or with `is_routed` a DC initiator.
    pub(super) fn create(
        doorbell: &Arc<Doorbell>,
        cqs: [&Arc<Cq>; 2],
        srq: Option<&Arc<Srq>>,
        cap: ibv_qp_cap,
        is_routed: bool,
    ) -> Result<Self> {
        let (pd, inline) = (&cqs[0].pd, cap.max_inline_data.min(MOST_INLINE));
        let atomics = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
        let transfers = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ;
        let mut wanted = ibv_qp_init_attr_ex {
            send_cq: cqs[0].raw(),
            recv_cq: cqs[1].raw(),
            srq: srq.map_or(std::ptr::null_mut(), |srq| srq.raw()),
            cap: ibv_qp_cap { max_inline_data: inline, ..cap },
            qp_type: if is_routed { IBV_QPT_DRIVER } else { IBV_QPT_RC },
            comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            pd: doorbell.domain.raw(),
            // Without this list, the ring is made twice as long, for WQEs that bind memory windows.
            send_ops_flags: transfers | if doorbell.has_atomics { atomics } else { 0 },
            ..Zeroed::zeroed()
        };
        let mut kind = mlx5dv_qp_init_attr::zeroed();
        if is_routed {
            (kind.comp_mask, kind.dc_type) = (MLX5DV_QP_INIT_ATTR_MASK_DC, MLX5DV_DCTYPE_DCI);
        }
        // SAFETY: the pair is new, and is given all that it was made from.
        let (qp, parts) = unsafe {
            let raw = (Library::of(pd)?.mlx5dv_create_qp)(pd.context(), &mut wanted, &mut kind);
            let qp = Qp::adopt(raw, cqs, srq, Some(&doorbell.domain), inline)?;
            let link = |request: &mut mlx5dv_obj, out| (request.qp, request.qp_out) = (raw, out);
            (qp, locate(pd, MLX5DV_OBJ_QP, link)?)
        };
        let blocks = parts.wqe_cnt as usize;
        let longest = wqe::longest(inline as usize, is_routed).div_ceil(BLOCK);
        if parts.stride as usize != BLOCK
            || !blocks.is_power_of_two()
            || !(cap.max_send_wr as usize * longest..=1 << 15).contains(&blocks)
        {
            return Err(unknown_layout(pd, "a send queue"));
        }
        let buffer = parts.reg_size as usize;
        Ok(Self {
            ring: Ring { start: parts.buf, mask: blocks * BLOCK - 1 },
            head: 0,
            last: 0,
            rung: 0,
            number: qp.number,
            record: parts.dbrec.wrapping_add(MLX5_SND_DBR),
            register: parts.reg,
            buffer,
            most_copied: if doorbell.may_copy { (buffer / BLOCK) as u16 } else { 0 },
            is_attached: false,
            is_routed,
            ids: (0..blocks).map(|_| AtomicU64::new(u64::MAX)).collect(),
            doorbell: doorbell.clone(),
            qp: Arc::new(qp),
        })
    }

    /// # Safety
    /// As for [`Sends::push`]. There is a route exactly if this is an initiator.
    #[inline(always)]
    pub(super) unsafe fn push_to(&mut self, work: Work, route: Option<&Route>) {
        // SAFETY: the ring has room for as many of the longest WQE as the queue has for requests.
        let size = unsafe { self.ring.write(self.head, self.number, &work, route) };
        self.ids[usize::from(self.head) & (self.ids.len() - 1)].store(work.id, Ordering::Relaxed);
        (self.last, self.head) = (self.head, self.head.wrapping_add(size.div_ceil(BLOCK) as u16));
    }

    /// Rings for the last WQE, which stands for all before it. `turn` is the doorbell's.
    #[inline(always)]
    fn strike(&self, turn: &mut usize) {
        let (wqe, blocks) = (self.last_wqe(), self.head.wrapping_sub(self.last));
        // SAFETY: the register has two buffers of that length, which the turn gives to this thread.
        unsafe {
            let register = self.register.add(*turn);
            // The adapter must fetch a batch anyway, and then has no use for a copy.
            if self.rung != self.last || blocks > self.most_copied {
                mmio::write_word(register, wqe.cast::<u64>().read());
            } else {
                let ring = std::ptr::slice_from_raw_parts(self.ring.start, self.ring.mask + 1);
                mmio::write_blocks(register, wqe, blocks.into(), ring);
            }
        }
        *turn ^= self.buffer;
    }

    #[inline(always)]
    fn last_wqe(&self) -> *mut u8 {
        self.ring.at(usize::from(self.last) * BLOCK)
    }

    #[inline(always)]
    fn publish(&self) {
        mmio::release_to_device();
        // SAFETY: the record is the queue's.
        unsafe { self.record.write_volatile(u32::from(self.head).to_be()) };
    }

    #[cfg(all(test, not(loom)))]
    pub(super) fn memory(&self) -> Ring {
        self.ring
    }
}

impl Sends for SendQueue {
    fn qp(&self) -> &Arc<Qp> {
        &self.qp
    }

    #[inline(always)]
    unsafe fn push(&mut self, work: Work) {
        // SAFETY: the caller's promise.
        unsafe { self.push_to(work, None) }
    }

    #[inline]
    fn ring(&mut self, signal: bool) -> Result<(), Fault> {
        if self.rung == self.head {
            return Ok(());
        }
        let flags = if signal { MLX5_WQE_CTRL_CQ_UPDATE } else { 0 };
        // SAFETY: the adapter has not been given this WQE yet.
        unsafe { (*self.last_wqe().cast::<mlx5_wqe_ctrl_seg>()).fm_ce_se = flags };
        self.publish();
        if self.is_attached {
            // SAFETY: the attached queues of a doorbell are used by one thread at a time.
            self.strike(&mut *unsafe { self.doorbell.as_worker() });
        } else {
            self.doorbell.as_visitor(|turn| self.strike(turn)).ok_or(Fault::FATAL)?;
        }
        self.rung = self.head;
        Ok(())
    }

    fn reset(&mut self) {
        (self.head, self.last, self.rung) = (0, 0, 0);
        self.publish();
    }

    fn describe(&self, fault: Fault) -> String {
        // SAFETY: the queue lives.
        let read = |index| unsafe { self.ring.read(index) }.without_data(self.is_routed);
        fault.origin.map_or(String::new(), |origin| format!(" (WQE {})", read(origin.wqe)))
    }
}
