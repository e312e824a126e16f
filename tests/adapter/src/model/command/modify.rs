//! A queue pair's state machine: the legal transitions, and the attributes that each needs and allows.

use libc::EINVAL;

use super::{Command, Outcome};
use crate::abi::*;
use crate::device::{MAX_READS, PKEYS};
use crate::fabric::Fabric;
use crate::fault::Call;
use crate::qp::{Qp, Transport};

/// The required and the optional attributes. Alternate paths and the drained state are not modelled.
fn transition(transport: Transport, from: u8, to: u8) -> Option<(u32, u32)> {
    use Transport::*;
    const PLACE: u32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    const RETRIES: u32 = IBV_QP_TIMEOUT
        | IBV_QP_RETRY_CNT
        | IBV_QP_RNR_RETRY
        | IBV_QP_SQ_PSN
        | IBV_QP_MAX_QP_RD_ATOMIC;
    const TARGET: u32 = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER;
    const RC_LIVE: u32 = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER;
    Some(match (transport, from, to) {
        (Rc | Dct, IBV_QPS_RESET, IBV_QPS_INIT) => (PLACE | IBV_QP_ACCESS_FLAGS, 0),
        (Dct, IBV_QPS_INIT, IBV_QPS_RTR) => (TARGET, 0),
        (Dct, _, _) | (_, IBV_QPS_RESET, IBV_QPS_ERR) => return None,
        (_, _, IBV_QPS_RESET | IBV_QPS_ERR) => (0, 0),

        (Rc, IBV_QPS_INIT, IBV_QPS_INIT) => (0, PLACE | IBV_QP_ACCESS_FLAGS),
        (Rc, IBV_QPS_INIT, IBV_QPS_RTR) => (
            TARGET | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC,
            IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX,
        ),
        (Rc, IBV_QPS_RTR, IBV_QPS_RTS) => (RETRIES, RC_LIVE),
        (Rc, IBV_QPS_RTS, IBV_QPS_RTS) => (0, RC_LIVE),

        (Ud, IBV_QPS_RESET, IBV_QPS_INIT) => (PLACE | IBV_QP_QKEY, 0),
        (Ud, IBV_QPS_INIT, IBV_QPS_INIT) => (0, PLACE | IBV_QP_QKEY),
        (Ud, IBV_QPS_INIT, IBV_QPS_RTR) => (0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY),
        (Ud, IBV_QPS_RTR, IBV_QPS_RTS) => (IBV_QP_SQ_PSN, IBV_QP_CUR_STATE | IBV_QP_QKEY),
        (Ud, IBV_QPS_RTS, IBV_QPS_RTS) => (0, IBV_QP_CUR_STATE | IBV_QP_QKEY),

        (Dci, IBV_QPS_RESET, IBV_QPS_INIT) => (PLACE, 0),
        (Dci, IBV_QPS_INIT, IBV_QPS_INIT) => (0, PLACE),
        (Dci, IBV_QPS_INIT, IBV_QPS_RTR) => (IBV_QP_PATH_MTU, IBV_QP_PKEY_INDEX | IBV_QP_AV),
        (Dci, IBV_QPS_RTR, IBV_QPS_RTS) => (RETRIES, IBV_QP_MIN_RNR_TIMER),
        (Dci, IBV_QPS_RTS, IBV_QPS_RTS) => (0, IBV_QP_MIN_RNR_TIMER),
        _ => return None,
    })
}

/// The attributes with those of a request, or the name of one that is out of range.
fn merge(
    mut set: ib_uverbs_modify_qp,
    request: &ib_uverbs_modify_qp,
) -> Result<ib_uverbs_modify_qp, &'static str> {
    macro_rules! take {
        ($($bit:ident: $field:ident $(in $range:expr)?),*) => {$(
            if request.attr_mask & $bit != 0 {
                $(if !$range.contains(&request.$field) {
                    return Err(stringify!($field));
                })?
                set.$field = request.$field;
            }
        )*};
    }
    take!(
        IBV_QP_ACCESS_FLAGS: qp_access_flags,
        IBV_QP_PKEY_INDEX: pkey_index in 0..PKEYS.len() as u16,
        IBV_QP_PORT: port_num in 1..=1,
        IBV_QP_QKEY: qkey,
        IBV_QP_AV: dest,
        IBV_QP_PATH_MTU: path_mtu in IBV_MTU_256..=IBV_MTU_4096,
        IBV_QP_TIMEOUT: timeout in 0..32,
        IBV_QP_RETRY_CNT: retry_cnt in 0..8,
        IBV_QP_RNR_RETRY: rnr_retry in 0..8,
        IBV_QP_RQ_PSN: rq_psn,
        IBV_QP_SQ_PSN: sq_psn,
        IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic in 0..=MAX_READS,
        IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic in 0..=MAX_READS,
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer in 0..32,
        IBV_QP_DEST_QPN: dest_qp_num in 0..1 << 24
    );
    (set.rq_psn, set.sq_psn) = (set.rq_psn & 0xff_ffff, set.sq_psn & 0xff_ffff);
    Ok(set)
}

impl Fabric {
    pub(super) fn modify_qp(&mut self, command: &Command) -> Outcome {
        let request: ib_uverbs_modify_qp = command.shared();
        let number = request.qp_handle;
        let Qp { transport, attributes, .. } = *self.own_qp(command, number)?;
        let (from, mask) = (attributes.qp_state, request.attr_mask);
        let to = if request.attr_mask & IBV_QP_STATE != 0 { request.qp_state } else { from };
        let refuse = |why: &str| {
            command.refuse(
                EINVAL,
                format_args!("{transport:?} QP {number:#x}, from state {from} to {to}: {why}"),
            )
        };

        let (required, optional) =
            transition(transport, from, to).ok_or_else(|| refuse("the transition is illegal"))?;
        let required = required
            | if matches!(transport, Transport::Dci | Transport::Dct) { IBV_QP_STATE } else { 0 };
        let (missing, extra) = (required & !mask, mask & !(required | optional | IBV_QP_STATE));
        if missing | extra != 0 {
            return Err(refuse(&format!(
                "the attributes {missing:#x} are missing, and {extra:#x} are not allowed"
            )));
        }
        let merged = merge(attributes, &request)
            .map_err(|field| refuse(&format!("{field} is out of range")))?;
        match transport {
            _ if mask & IBV_QP_AV == 0 => {}
            Transport::Rc => _ = self.resolve(command, &request.dest)?,
            _ => self.check_source(command, &request.dest)?,
        }
        match to {
            IBV_QPS_RESET => self.reset_qp(number),
            IBV_QPS_ERR => self.break_qp(number, None),
            _ => {
                self.strike_call(command.owner, Call::ModifyQp, Some(transport))?;
                self.qp(number).attributes = ib_uverbs_modify_qp { qp_state: to, ..merged };
            }
        }
        let shared = ib_uverbs_ex_modify_qp_resp {
            comp_mask: 0,
            response_length: command.shared_length::<ib_uverbs_ex_modify_qp_resp>(),
        };
        let dctn = if (transport, to) == (Transport::Dct, IBV_QPS_RTR) { number } else { 0 };
        Ok(command.answer(
            &shared,
            &mlx5_ib_modify_qp_resp {
                response_length: size_of::<mlx5_ib_modify_qp_resp>() as u32,
                dctn,
            },
        ))
    }
}
