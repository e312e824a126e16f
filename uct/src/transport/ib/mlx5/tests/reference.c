// Has libmlx5 write one signalled WQE at the start of a new queue, and never ring for it.
#include <infiniband/mlx5dv.h>

struct request {
    struct ibv_qp *qp;
    struct ibv_ah *ah;
    uint64_t target_key, address, operand, expected;
    uint32_t target, key, opcode, is_inline;
    struct ibv_sge data[2];
};

void write_wqe(const struct request *r) {
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(r->qp);
    size_t count = 1 + (r->data[1].length > 0);
    ibv_wr_start(qp);
    qp->wr_flags = IBV_SEND_SIGNALED;
    switch (r->opcode) {
    case IBV_WR_SEND: ibv_wr_send(qp); break;
    case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(qp, r->key, r->address); break;
    case IBV_WR_RDMA_READ: ibv_wr_rdma_read(qp, r->key, r->address); break;
    case IBV_WR_ATOMIC_FETCH_AND_ADD: ibv_wr_atomic_fetch_add(qp, r->key, r->address, r->operand); break;
    case IBV_WR_ATOMIC_CMP_AND_SWP: ibv_wr_atomic_cmp_swp(qp, r->key, r->address, r->expected, r->operand);
    }
    if (r->ah) mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), r->ah, r->target, r->target_key);
    if (r->is_inline) {
        struct ibv_data_buf parts[2];
        for (int i = 0; i < 2; i++) parts[i] = (struct ibv_data_buf){(void *)r->data[i].addr, r->data[i].length};
        ibv_wr_set_inline_data_list(qp, count, parts);
    } else {
        ibv_wr_set_sge_list(qp, count, r->data);
    }
    ibv_wr_abort(qp);
}
