// Posts WQEs by hand, as a direct transport does. Each file that includes this has a queue of its own.
#pragma once
#include "rig.h"

static struct end *a, *b;
static struct mlx5dv_qp queue;
static struct mlx5dv_cq cq;
// In blocks: where the next WQE goes. And how many CQEs were read.
static uint16_t head, polled;

// A WQE of up to four blocks, before it is posted.
static union {
    _Alignas(64) uint8_t bytes[320];
    uint64_t words[40];
    struct {
        struct mlx5_wqe_ctrl_seg control;
        union {
            struct mlx5_wqe_av vector;
            struct {
                struct mlx5_wqe_raddr_seg remote;
                struct mlx5_wqe_data_seg data[2];
            };
        };
    };
} wqe;

static inline void take_over(void) {
    queue = (struct mlx5dv_qp){};
    cq = (struct mlx5dv_cq){};
    head = polled = 0;
    EQUAL(
        mlx5dv_init_obj(&(struct mlx5dv_obj){.qp = {a->qp, &queue}, .cq = {a->cq, &cq}}, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ),
        0);
}

static inline void start(enum kind kind) {
    pair(&a, &b, (struct shape){.kind = kind, .depth = 2, .cq_size = 255, .own_register = true});
    take_over();
}

static inline void control(uint8_t opcode, uint8_t segments) {
    mlx5dv_set_ctrl_seg(&wqe.control, head, opcode, 0, a->qp->qp_num, MLX5_WQE_CTRL_CQ_UPDATE, segments, 0, 0);
}

// A write of `length` new inline bytes, on RC.
static inline void build(int length) {
    control(MLX5_OPCODE_RDMA_WRITE, 2 + (4 + length + 15) / 16);
    wqe.remote = (struct mlx5_wqe_raddr_seg){htobe64(a->peer.buffer), htobe32(a->peer.key), 0};
    wqe.data[0].byte_count = htobe32(MLX5_INLINE_SEG | length);
    for (int i = 0; i < length; i++) wqe.bytes[36 + i] = rand();
}

static inline int blocks(void) { return ((wqe.bytes[7] & 0x3f) + 3) / 4 ?: 1; }

static inline void enqueue(void) {
    for (int block = 0; block < blocks(); block++, head++)
        memcpy((char *)queue.sq.buf + head % queue.sq.wqe_cnt * 64, wqe.bytes + 64 * block, 64);
}

static inline void record(void) { __atomic_store_n(&queue.dbrec[MLX5_SND_DBR], htobe32(head), __ATOMIC_SEQ_CST); }

static inline void store(int word) { ((volatile uint64_t *)queue.bf.reg)[word] = wqe.words[word]; }
static inline void ring(void) {
    enqueue();
    record();
    store(0);
}

static inline int syndrome(void) {
    volatile struct mlx5_err_cqe *cqe = (struct mlx5_err_cqe *)cq.buf + polled++;
    while (cqe->op_own >> 4 == MLX5_CQE_INVALID) usleep(20);
    EQUAL(be32toh(cqe->s_wqe_opcode_qpn), (uint32_t)wqe.bytes[3] << 24 | a->qp->qp_num);
    EQUAL(be16toh(cqe->wqe_counter), (uint16_t)(head - blocks()));
    return cqe->op_own >> 4 == MLX5_CQE_REQ ? 0 : cqe->syndrome;
}

static inline void written(int length) {
    EQUAL(syndrome(), 0);
    EQUAL(memcmp(b->buffer, wqe.bytes + 36, length), 0);
}
