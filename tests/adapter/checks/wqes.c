// WQEs and address vectors that libmlx5 would never write.
#include "direct.h"

static void malformed(int expected, const char *why) {
    ring();
    EQUAL(syndrome(), expected);
    says(why);
}

CHECK(a_malformed_wqe_is_an_error, "") {
    enum { BAD = MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR };
    start(RC);
    build(8);
    control(0x07, 3);
    malformed(BAD, "opcode is unknown");

    start(RC);
    build(8);
    control(MLX5_OPCODE_RDMA_WRITE, 0);
    malformed(BAD, "leaves out a segment");

    start(RC);
    build(8);
    control(MLX5_OPCODE_RDMA_WRITE, 1);
    malformed(BAD, "leaves out a segment");

    start(RC);
    build(13);
    control(MLX5_OPCODE_RDMA_WRITE, 3);
    malformed(BAD, "runs past its size");

    start(RC);
    build(8);
    wqe.bytes[0] = 1;
    malformed(BAD, "opcode modifier");

    start(RC);
    build(8);
    control(MLX5_OPCODE_RDMA_READ, 3);
    malformed(BAD, "scattered to inline data");

    start(RC);
    build(8);
    control(MLX5_OPCODE_ATOMIC_FA, 4);
    mlx5dv_set_data_seg(&wqe.data[1], 4, a->mr->lkey, a->self.buffer);
    malformed(BAD, "of 8 bytes");

    start(RC);
    build(8);
    mlx5dv_set_data_seg(wqe.data, 0, a->mr->lkey, a->self.buffer);
    malformed(MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR, "a count of 0 means 2 GiB");

    start(UD);
    build(8);
    malformed(BAD, "can only be a send");

    start(DC);
    control(MLX5_OPCODE_SEND, 2);
    wqe.vector.dqp_dct = htobe32(MLX5_EXTENDED_UD_AV);
    malformed(BAD, "leaves out a segment");

    // A doorbell names the last WQE of a batch, so these are wrong in the first.
    for (int byte = 2; byte <= 6; byte += 4) {
        start(RC);
        build(8);
        wqe.bytes[byte]++;
        enqueue();
        build(8);
        ring();
        polled++;
        EQUAL(syndrome(), MLX5_CQE_SYNDROME_WR_FLUSH_ERR);
        EQUAL(((struct mlx5_err_cqe *)cq.buf)->syndrome, BAD);
    }
    says("its index is not its place");
    says("names another QP");
}

// An empty send on DC, with the address vector that libmlx5 made.
static void address(void) {
    struct mlx5dv_ah ah = {};
    start(DC);
    receive(b, 0, 8);
    control(MLX5_OPCODE_SEND, 4);
    EQUAL(mlx5dv_init_obj(&(struct mlx5dv_obj){.ah = {a->ah, &ah}}, MLX5DV_OBJ_AH), 0);
    wqe.vector = *ah.av;
    wqe.vector.key.dc_key = htobe64(DC_KEY);
    wqe.vector.dqp_dct = htobe32(MLX5_EXTENDED_UD_AV | a->peer.qp);
}

static void shorten(void) {
    wqe.vector.dqp_dct = htobe32(a->peer.qp);
    control(MLX5_OPCODE_SEND, 2);
}

CHECK(a_short_address_vector_serves_infiniband, "--devices ib") {
    address();
    shorten();
    ring();
    EQUAL(syndrome(), 0);
}

CHECK(an_address_vector_on_roce_needs_all_its_fields, "--devices roce") {
    enum { LOST = MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR };
    address();
    ring();
    EQUAL(syndrome(), 0);

    address();
    shorten();
    malformed(LOST, "lacks the GID");

    address();
    wqe.vector.rmac[5]++;
    malformed(LOST, "destination MAC");

    address();
    wqe.vector.rlid = 0;
    malformed(LOST, "UDP source port");

    address();
    wqe.vector.grh_gid_fl = htobe32(6 << 20);
    malformed(LOST, "entry is empty");
}
