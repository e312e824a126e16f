//! Making a queue pair whose queues and registers libmlx5 reveals.

use std::sync::Arc;

use ucs::Result;

use super::library::{Library, locate};
use super::sys::*;
use crate::transport::ib::verbs::sys::*;
use crate::transport::ib::verbs::{Cq, Qp, Srq, ThreadDomain};

/// Makes a reliably connected queue pair, or a DC initiator, and says where its parts are.
///
/// # Safety
/// The domain outlives the queue pair.
pub(super) unsafe fn make_qp(
    domain: &ThreadDomain,
    cqs: [&Arc<Cq>; 2],
    srq: Option<&Arc<Srq>>,
    cap: ibv_qp_cap,
    (is_routed, has_atomics): (bool, bool),
) -> Result<(Qp, mlx5dv_qp)> {
    let atomics = IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    let transfers = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ;
    let mut wanted = ibv_qp_init_attr_ex {
        send_cq: cqs[0].raw(),
        recv_cq: cqs[1].raw(),
        srq: srq.map_or(std::ptr::null_mut(), |srq| srq.raw()),
        cap,
        qp_type: if is_routed { IBV_QPT_DRIVER } else { IBV_QPT_RC },
        comp_mask: IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        pd: domain.raw(),
        // Without this list, the ring is made twice as long, for WQEs that bind memory windows.
        send_ops_flags: transfers | if has_atomics { atomics } else { 0 },
        ..Zeroed::zeroed()
    };
    let (pd, mut kind) = (&cqs[0].pd, mlx5dv_qp_init_attr::zeroed());
    if is_routed {
        (kind.comp_mask, kind.dc_type) = (MLX5DV_QP_INIT_ATTR_MASK_DC, MLX5DV_DCTYPE_DCI);
    }
    // SAFETY: the pair is new, and is given all that it was made from but the domain.
    unsafe {
        let raw = (Library::of(pd)?.mlx5dv_create_qp)(pd.context(), &mut wanted, &mut kind);
        let qp = Qp::adopt(raw, cqs, srq, cap.max_inline_data)?;
        let link = |request: &mut mlx5dv_obj, out| (request.qp, request.qp_out) = (raw, out);
        Ok((qp, locate(pd, MLX5DV_OBJ_QP, link)?))
    }
}
