// The work that the adapter refuses, tripped through libmlx5.
#include "rig.h"

static struct end *a, *b;

static void rejected(struct work work, enum ibv_wc_status status, const char *why) {
    EQUAL(perform(a, work), status);
    EQUAL(state(a->qp), IBV_QPS_ERR);
    says(why);
}

static uint32_t key_for(struct end *end, struct ibv_pd *pd, int rights) {
    struct ibv_mr *mr = ibv_reg_mr(pd, end->buffer, BUFFER, rights);
    TRUE(mr);
    return mr->lkey;
}

CHECK(a_wrong_local_key_range_or_right_is_a_protection_error, "") {
    for (enum kind kind = RC; kind <= DC; kind += DC) {
        struct shape shape = {.kind = kind};
        pair(&a, &b, shape);
        rejected(WRITE(.length = 8, .lkey = a->mr->lkey ^ 1), IBV_WC_LOC_PROT_ERR, "no region has the key");

        pair(&a, &b, shape);
        rejected(WRITE(.length = 8, .local = BUFFER - 7), IBV_WC_LOC_PROT_ERR, "outside the key");

        pair(&a, &b, shape);
        rejected(WRITE(.length = 8, .local = -1), IBV_WC_LOC_PROT_ERR, "outside the key");

        pair(&a, &b, shape);
        rejected(READ(.length = 8, .lkey = key_for(a, a->pd, 0)), IBV_WC_LOC_PROT_ERR, "0x1 is needed");

        pair(&a, &b, shape);
        rejected(WRITE(.length = 8, .lkey = key_for(a, ibv_alloc_pd(a->context), 0)), IBV_WC_LOC_PROT_ERR,
                 "another protection domain");

        pair(&a, &b, shape);
        rejected(WRITE(.length = (1u << 30) + 1), IBV_WC_LOC_LEN_ERR, "bytes are more than");
    }
}

static void denied(struct work work, const char *why) {
    memset(a->buffer, 1, BUFFER);
    rejected(work, IBV_WC_REM_ACCESS_ERR, why);
    TRUE(!memchr(b->buffer, 1, BUFFER));
    if (b->target) {
        EQUAL(move(a->qp, IBV_QPS_RESET), 0);
        ready(a);
        EQUAL(perform(a, WRITE(.length = 8)), 0);
    } else {
        EQUAL(event(b), IBV_EVENT_QP_ACCESS_ERR);
        EQUAL(state(b->qp), IBV_QPS_ERR);
    }
}

CHECK(a_wrong_remote_key_range_or_right_is_an_access_error, "") {
    for (enum kind kind = RC; kind <= DC; kind += DC) {
        struct shape shape = {.kind = kind};
        pair(&a, &b, shape);
        denied(WRITE(.length = 8, .rkey = b->mr->rkey ^ 1), "no region has the key");

        pair(&a, &b, shape);
        denied(WRITE(.length = 8, .rkey = a->mr->rkey), "another protection domain");

        pair(&a, &b, shape);
        denied(WRITE(.length = 8, .remote = BUFFER - 7), "outside the key");

        pair(&a, &b, shape);
        denied(READ(.length = 8, .remote = -1), "outside the key");

        pair(&a, &b, shape);
        denied(WRITE(.length = 8, .rkey = key_for(b, b->pd, ALL_RIGHTS & ~IBV_ACCESS_REMOTE_WRITE)), "0x2 is needed");

        pair(&a, &b, shape);
        denied(READ(.length = 8, .rkey = key_for(b, b->pd, ALL_RIGHTS & ~IBV_ACCESS_REMOTE_READ)), "0x4 is needed");

        pair(&a, &b, shape);
        denied(ADD(.operand = 1, .rkey = key_for(b, b->pd, ALL_RIGHTS & ~IBV_ACCESS_REMOTE_ATOMIC)), "0x8 is needed");

        pair(&a, &b, shape);
        struct ibv_mr *gone = ibv_reg_mr(b->pd, b->buffer, BUFFER, ALL_RIGHTS);
        uint32_t key = gone->rkey;
        EQUAL(ibv_dereg_mr(gone), 0);
        EQUAL(perform(a, WRITE(.rkey = key)), 0);
        denied(WRITE(.length = 8, .rkey = key), "no region has the key");
    }

    pair(&a, &b, (struct shape){.kind = DC});
    denied(WRITE(.length = 8, .dc_key = DC_KEY + 1), "the DC key is wrong");
}

static void invalid(struct work work, const char *why) {
    ready(a);
    ready(b);
    rejected(work, IBV_WC_REM_INV_REQ_ERR, why);
    EQUAL(event(b), IBV_EVENT_QP_REQ_ERR);
}

CHECK(a_request_that_the_responder_does_not_take_is_invalid, "") {
    struct shape rc = {};
    meet(&a, &b, rc);
    b->attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ;
    invalid(WRITE(.length = 8), "access flags forbid");

    meet(&a, &b, rc);
    b->attributes.max_dest_rd_atomic = 0;
    invalid(READ(.length = 8), "max_dest_rd_atomic");

    meet(&a, &b, rc);
    b->attributes.path_mtu = IBV_MTU_512;
    invalid(WRITE(.length = 513), "differ in their path MTU");

    meet(&a, &b, rc);
    invalid(ADD(.remote = 4), "not aligned");
}

CHECK(more_reads_at_once_than_the_responder_allows_are_invalid, "--seed 4") {
    meet(&a, &b, (struct shape){});
    b->attributes.max_dest_rd_atomic = 1;
    ready(a);
    ready(b);
    enum ibv_wc_status status;
    do {
        post(a, READ(.length = 8));
        post(a, READ(.length = 8));
        EQUAL(completion(a).status, 0);
    } while (!(status = completion(a).status));
    EQUAL(status, IBV_WC_REM_INV_REQ_ERR);
    says("max_dest_rd_atomic");
}

CHECK(a_bad_receive_fails_both_sides, "") {
    for (enum kind kind = RC; kind <= DC; kind++) {
        pair(&a, &b, (struct shape){.kind = kind});
        receive(b, 16, 8);
        rejected(SEND(.length = 9), IBV_WC_REM_INV_REQ_ERR, "do not fit a receive of 8");
        struct ibv_wc got = completion(b);
        EQUAL(got.status, IBV_WC_LOC_LEN_ERR);
        EQUAL(got.wr_id, 16);

        pair(&a, &b, (struct shape){.kind = kind});
        receive(b, BUFFER - 99, 100);
        rejected(SEND(.length = 100), IBV_WC_REM_OP_ERR, "outside the key");
        EQUAL(completion(b).status, IBV_WC_LOC_PROT_ERR);
    }
}

CHECK(rnr_retries_run_out_unless_they_are_endless, "") {
    for (enum kind kind = RC; kind <= DC; kind++) {
        long before = counter(0, "rnr_naks");
        meet(&a, &b, (struct shape){.kind = kind});
        a->attributes.rnr_retry = 2;
        ready(a);
        ready(b);
        rejected(SEND(), IBV_WC_RNR_RETRY_EXC_ERR, "no receive posted");
        EQUAL(counter(0, "rnr_naks"), before + 3);

        pair(&a, &b, (struct shape){.kind = kind});
        post(a, (struct work){.opcode = IBV_WR_RDMA_WRITE_WITH_IMM});
        while (counter(0, "rnr_naks") < before + 20) TRUE(idle(a));
        receive(b, 0, 8);
        EQUAL(completion(a).status, 0);
        EQUAL(completion(b).status, 0);
    }
}

static void next(struct end *end, uint64_t id, enum ibv_wc_status status) {
    struct ibv_wc got = completion(end);
    EQUAL(got.wr_id, id);
    EQUAL(got.status, status);
}

CHECK(an_error_flushes_every_queue_in_order, "") {
    pair(&a, &b, (struct shape){});
    receive(b, 8, 8);
    receive(b, 16, 8);
    post(a, READ(.length = 8, .id = 1));
    post(a, WRITE(.length = 8, .id = 2, .remote = -1, .unsignalled = true));
    post(a, WRITE(.id = 3, .unsignalled = true));
    post(a, SEND(.id = 4));
    next(a, 1, 0);
    next(a, 2, IBV_WC_REM_ACCESS_ERR);
    next(a, 3, IBV_WC_WR_FLUSH_ERR);
    next(a, 4, IBV_WC_WR_FLUSH_ERR);
    next(b, 8, IBV_WC_WR_FLUSH_ERR);
    next(b, 16, IBV_WC_WR_FLUSH_ERR);
    receive(b, 24, 8);
    next(b, 24, IBV_WC_WR_FLUSH_ERR);
    EQUAL(move(a->qp, IBV_QPS_RESET), 0);
    EQUAL(move(b->qp, IBV_QPS_RESET), 0);
    ready(a);
    ready(b);
    receive(b, 32, 8);
    post(a, SEND(.id = 5));
    next(a, 5, 0);
    next(b, 32, 0);

    // A QP that is its own responder fails on both sides at once.
    a = make((struct shape){});
    aim(a, a->self);
    ready(a);
    post(a, SEND(.id = 1, .length = 9));
    post(a, WRITE(.id = 2));
    TRUE(idle(a));
    receive(a, 8, 8);
    next(a, 8, IBV_WC_LOC_LEN_ERR);
    next(a, 1, IBV_WC_REM_INV_REQ_ERR);
    next(a, 2, IBV_WC_WR_FLUSH_ERR);
}

CHECK(a_cq_overrun_fails_the_cq_and_its_qps, "") {
    pair(&a, &b, (struct shape){.cq_size = 3});
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < 4; i++) post(a, WRITE(.id = i));
        for (int i = 0; i < 4; i++) next(a, i, 0);
    }
    for (int i = 0; i < 5; i++) post(a, WRITE());
    EQUAL(event(a), IBV_EVENT_CQ_ERR);
    EQUAL(event(a), IBV_EVENT_QP_FATAL);
    says("all 4 entries are unread");
    destroy(a);
}
