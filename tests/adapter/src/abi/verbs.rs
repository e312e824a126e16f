//! The commands that libibverbs writes to a device file, and the values that they carry.

constants! {
    u32 {
        IB_USER_VERBS_ABI_VERSION = 6,
        IB_USER_VERBS_CMD_FLAG_EXTENDED = 1 << 31,
        IB_USER_VERBS_CMD_GET_CONTEXT = 0,
        IB_USER_VERBS_CMD_QUERY_DEVICE = 1,
        IB_USER_VERBS_CMD_QUERY_PORT = 2,
        IB_USER_VERBS_CMD_ALLOC_PD = 3,
        IB_USER_VERBS_CMD_DEALLOC_PD = 4,
        IB_USER_VERBS_CMD_CREATE_AH = 5,
        IB_USER_VERBS_CMD_DESTROY_AH = 8,
        IB_USER_VERBS_CMD_REG_MR = 9,
        IB_USER_VERBS_CMD_DEREG_MR = 13,
        IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL = 17,
        IB_USER_VERBS_CMD_CREATE_CQ = 18,
        IB_USER_VERBS_CMD_DESTROY_CQ = 20,
        IB_USER_VERBS_CMD_CREATE_QP = 24,
        IB_USER_VERBS_CMD_QUERY_QP = 25,
        IB_USER_VERBS_CMD_MODIFY_QP = 26,
        IB_USER_VERBS_CMD_DESTROY_QP = 27,
        IB_USER_VERBS_CMD_CREATE_SRQ = 32,
        IB_USER_VERBS_CMD_MODIFY_SRQ = 33,
        IB_USER_VERBS_CMD_QUERY_SRQ = 34,
        IB_USER_VERBS_CMD_DESTROY_SRQ = 35,
        IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN = 2,

        IBV_DEVICE_PORT_ACTIVE_EVENT = 1 << 10,
        IBV_DEVICE_SYS_IMAGE_GUID = 1 << 11,
        IBV_DEVICE_RC_RNR_NAK_GEN = 1 << 12,
        IBV_ATOMIC_HCA = 1,
        IBV_PORT_IP_BASED_GIDS = 1 << 26,
        IBV_SRQ_LIMIT = 2,

        IBV_ACCESS_LOCAL_WRITE = 1,
        IBV_ACCESS_REMOTE_WRITE = 2,
        IBV_ACCESS_REMOTE_READ = 4,
        IBV_ACCESS_REMOTE_ATOMIC = 8,
        IBV_ACCESS_MW_BIND = 16,
        IBV_ACCESS_HUGETLB = 128,

        IBV_QP_STATE = 1 << 0,
        IBV_QP_CUR_STATE = 1 << 1,
        IBV_QP_ACCESS_FLAGS = 1 << 3,
        IBV_QP_PKEY_INDEX = 1 << 4,
        IBV_QP_PORT = 1 << 5,
        IBV_QP_QKEY = 1 << 6,
        IBV_QP_AV = 1 << 7,
        IBV_QP_PATH_MTU = 1 << 8,
        IBV_QP_TIMEOUT = 1 << 9,
        IBV_QP_RETRY_CNT = 1 << 10,
        IBV_QP_RNR_RETRY = 1 << 11,
        IBV_QP_RQ_PSN = 1 << 12,
        IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
        IBV_QP_MIN_RNR_TIMER = 1 << 15,
        IBV_QP_SQ_PSN = 1 << 16,
        IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
        IBV_QP_DEST_QPN = 1 << 20,

        IBV_EVENT_CQ_ERR = 0,
        IBV_EVENT_QP_FATAL = 1,
        IBV_EVENT_QP_REQ_ERR = 2,
        IBV_EVENT_QP_ACCESS_ERR = 3,
        IBV_EVENT_COMM_EST = 4,
        IBV_EVENT_DEVICE_FATAL = 8,
        IBV_EVENT_PORT_ACTIVE = 9,
        IBV_EVENT_PORT_ERR = 10,
        IBV_EVENT_SRQ_LIMIT_REACHED = 15,
        IBV_EVENT_QP_LAST_WQE_REACHED = 16,
    }
    u8 {
        IBV_QPT_RC = 2,
        IBV_QPT_UD = 4,
        IBV_QPT_DRIVER = 0xff,
        IBV_QPS_RESET = 0,
        IBV_QPS_INIT = 1,
        IBV_QPS_RTR = 2,
        IBV_QPS_RTS = 3,
        IBV_QPS_ERR = 6,
        IBV_MTU_256 = 1,
        IBV_MTU_1024 = 3,
        IBV_MTU_4096 = 5,
        IBV_PORT_DOWN = 1,
        IBV_PORT_ACTIVE = 4,
        IBV_LINK_LAYER_INFINIBAND = 1,
        IBV_LINK_LAYER_ETHERNET = 2,
        IBV_QPF_GRH_REQUIRED = 1,
    }
}

structures! {
    struct ib_uverbs_cmd_hdr { command: u32, in_words: u16, out_words: u16 }
    struct ib_uverbs_ex_cmd_hdr { response: u64, provider_in_words: u16, provider_out_words: u16, _reserved: u32 }
    struct ib_uverbs_async_event_desc { element: u64, event_type: u32, _reserved: u32 }
    struct ib_uverbs_comp_event_desc { cq_handle: u64 }

    struct ib_uverbs_get_context { response: u64 }
    struct ib_uverbs_get_context_resp { async_fd: u32, num_comp_vectors: u32 }
    struct ib_uverbs_query_device_resp {
        fw_ver: u64, node_guid: [u8; 8], sys_image_guid: [u8; 8], max_mr_size: u64, page_size_cap: u64,
        vendor_id: u32, vendor_part_id: u32, hw_ver: u32, max_qp: u32, max_qp_wr: u32, device_cap_flags: u32,
        max_sge: u32, max_sge_rd: u32, max_cq: u32, max_cqe: u32, max_mr: u32, max_pd: u32,
        max_qp_rd_atom: u32, max_ee_rd_atom: u32, max_res_rd_atom: u32, max_qp_init_rd_atom: u32,
        max_ee_init_rd_atom: u32, atomic_cap: u32, _unsupported: [u32; 8], max_ah: u32, _fmr: [u32; 2],
        max_srq: u32, max_srq_wr: u32, max_srq_sge: u32, max_pkeys: u16, local_ca_ack_delay: u8,
        phys_port_cnt: u8, _reserved: u32,
    }
    struct ib_uverbs_ex_query_device_resp {
        base: ib_uverbs_query_device_resp, comp_mask: u32, response_length: u32, _odp: [u64; 3],
        timestamp_mask: u64, hca_core_clock: u64, device_cap_flags_ex: u64,
    }
    struct ib_uverbs_query_port { response: u64, port_num: u8, _reserved: [u8; 7] }
    struct ib_uverbs_query_port_resp {
        port_cap_flags: u32, max_msg_sz: u32, _violations: [u32; 2], gid_tbl_len: u32, pkey_tbl_len: u16,
        lid: u16, sm_lid: u16, state: u8, max_mtu: u8, active_mtu: u8, lmc: u8, max_vl_num: u8, sm_sl: u8,
        subnet_timeout: u8, init_type_reply: u8, active_width: u8, active_speed: u8, phys_state: u8,
        link_layer: u8, flags: u8, _reserved: u8,
    }

    struct ib_uverbs_alloc_pd_resp { pd_handle: u32 }
    struct ib_uverbs_dealloc_pd { pd_handle: u32 }
    struct ib_uverbs_reg_mr { response: u64, start: u64, length: u64, hca_va: u64, pd_handle: u32, access_flags: u32 }
    struct ib_uverbs_reg_mr_resp { mr_handle: u32, lkey: u32, rkey: u32 }
    struct ib_uverbs_dereg_mr { mr_handle: u32 }
    struct ib_uverbs_global_route { dgid: [u8; 16], flow_label: u32, sgid_index: u8, _rest: [u8; 3] }
    struct ib_uverbs_ah_attr {
        grh: ib_uverbs_global_route, dlid: u16, sl: u8, _rates: [u8; 2], is_global: u8, port_num: u8, _reserved: u8,
    }
    struct ib_uverbs_create_ah { response: u64, user_handle: u64, pd_handle: u32, _reserved: u32, attr: ib_uverbs_ah_attr }
    struct ib_uverbs_create_ah_resp { ah_handle: u32 }
    struct ib_uverbs_destroy_ah { ah_handle: u32 }

    struct ib_uverbs_create_comp_channel_resp { fd: u32 }
    struct ib_uverbs_create_cq { response: u64, _as_extended: [u8; 24] }
    struct ib_uverbs_ex_create_cq {
        user_handle: u64, cqe: u32, comp_vector: u32, comp_channel: i32, comp_mask: u32, flags: u32, _reserved: u32,
    }
    struct ib_uverbs_create_cq_resp { cq_handle: u32, cqe: u32 }
    struct ib_uverbs_ex_create_cq_resp { base: ib_uverbs_create_cq_resp, comp_mask: u32, response_length: u32 }
    struct ib_uverbs_destroy_cq { response: u64, cq_handle: u32, _reserved: u32 }
    struct ib_uverbs_destroy_cq_resp { comp_events_reported: u32, async_events_reported: u32 }

    struct ib_uverbs_create_srq { response: u64, user_handle: u64, pd_handle: u32, max_wr: u32, max_sge: u32, srq_limit: u32 }
    struct ib_uverbs_create_srq_resp { srq_handle: u32, max_wr: u32, max_sge: u32, srqn: u32 }
    struct ib_uverbs_modify_srq { srq_handle: u32, attr_mask: u32, max_wr: u32, srq_limit: u32 }
    struct ib_uverbs_query_srq { response: u64, srq_handle: u32, _reserved: u32 }
    struct ib_uverbs_query_srq_resp { max_wr: u32, max_sge: u32, srq_limit: u32, _reserved: u32 }
    struct ib_uverbs_destroy_srq { response: u64, srq_handle: u32, _reserved: u32 }
    struct ib_uverbs_destroy_srq_resp { events_reported: u32 }

    struct ib_uverbs_create_qp { response: u64, _as_extended: [u8; 48] }
    struct ib_uverbs_ex_create_qp {
        user_handle: u64, pd_handle: u32, send_cq_handle: u32, recv_cq_handle: u32, srq_handle: u32,
        max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32,
        sq_sig_all: u8, qp_type: u8, is_srq: u8, _reserved: u8, comp_mask: u32, create_flags: u32,
    }
    struct ib_uverbs_create_qp_resp {
        qp_handle: u32, qpn: u32, max_send_wr: u32, max_recv_wr: u32, max_send_sge: u32, max_recv_sge: u32,
        max_inline_data: u32, _reserved: u32,
    }
    struct ib_uverbs_ex_create_qp_resp { base: ib_uverbs_create_qp_resp, comp_mask: u32, response_length: u32 }
    struct ib_uverbs_qp_dest {
        dgid: [u8; 16], flow_label: u32, dlid: u16, _reserved: u16, sgid_index: u8, hop_limit: u8,
        traffic_class: u8, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    struct ib_uverbs_modify_qp {
        dest: ib_uverbs_qp_dest, alt_dest: ib_uverbs_qp_dest, qp_handle: u32, attr_mask: u32, qkey: u32,
        rq_psn: u32, sq_psn: u32, dest_qp_num: u32, qp_access_flags: u32, pkey_index: u16, alt_pkey_index: u16,
        qp_state: u8, cur_qp_state: u8, path_mtu: u8, path_mig_state: u8, en_sqd_async_notify: u8,
        max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8,
        rnr_retry: u8, _rest: [u8; 4],
    }
    struct ib_uverbs_ex_modify_qp_resp { comp_mask: u32, response_length: u32 }
    struct ib_uverbs_query_qp { response: u64, qp_handle: u32, attr_mask: u32 }
    struct ib_uverbs_query_qp_resp {
        dest: ib_uverbs_qp_dest, alt_dest: ib_uverbs_qp_dest, max_send_wr: u32, max_recv_wr: u32,
        max_send_sge: u32, max_recv_sge: u32, max_inline_data: u32, qkey: u32, rq_psn: u32, sq_psn: u32,
        dest_qp_num: u32, qp_access_flags: u32, pkey_index: u16, alt_pkey_index: u16, qp_state: u8,
        cur_qp_state: u8, path_mtu: u8, path_mig_state: u8, sq_draining: u8, max_rd_atomic: u8,
        max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8, retry_cnt: u8, rnr_retry: u8,
        _alternate: [u8; 2], sq_sig_all: u8, _reserved: [u8; 5],
    }
    struct ib_uverbs_destroy_qp { response: u64, qp_handle: u32, _reserved: u32 }
    struct ib_uverbs_destroy_qp_resp { events_reported: u32 }
}
