// The calls that the kernel refuses.
#include "rig.h"

static struct end *a, *b;

CHECK(illegal_transitions_and_attributes_are_refused, "") {
    for (enum kind kind = RC; kind <= UD; kind++) {
        meet(&a, &b, (struct shape){.kind = kind});
        EQUAL(step(a, IBV_QPS_RTR), EINVAL);
        EQUAL(step(a, IBV_QPS_RTS), EINVAL);
        EQUAL(move(a->qp, IBV_QPS_ERR), EINVAL);
        EQUAL(move(a->qp, IBV_QPS_INIT), EINVAL);
        a->attributes.pkey_index = 2;
        EQUAL(step(a, IBV_QPS_INIT), EINVAL);
        a->attributes.pkey_index = 0;
        a->attributes.port_num = 2;
        EQUAL(step(a, IBV_QPS_INIT), EINVAL);
        a->attributes.port_num = 1;
        EQUAL(step(a, IBV_QPS_INIT), 0);
        EQUAL(step(a, IBV_QPS_RTS), EINVAL);
        EQUAL(step(a, IBV_QPS_RTR), 0);
        EQUAL(step(a, IBV_QPS_RTR), EINVAL);
        EQUAL(step(a, IBV_QPS_RTS), 0);
        EQUAL(ibv_modify_qp(a->qp, &a->attributes, IBV_QP_STATE | IBV_QP_PATH_MTU), EINVAL);
        EQUAL(move(a->qp, IBV_QPS_ERR), 0);
        EQUAL(step(a, IBV_QPS_RTS), EINVAL);
        EQUAL(step(a, IBV_QPS_INIT), EINVAL);
        EQUAL(move(a->qp, IBV_QPS_RESET), 0);
        ready(a);
        if (kind == DC) {
            EQUAL(move(a->target, IBV_QPS_ERR), EINVAL);
            EQUAL(move(a->target, IBV_QPS_RESET), EINVAL);
        }
    }

    meet(&a, &b, (struct shape){});
    a->attributes.max_dest_rd_atomic = 17;
    EQUAL(step(a, IBV_QPS_INIT), 0);
    EQUAL(step(a, IBV_QPS_RTR), EINVAL);
    says("the transition is illegal");
    says("0x38 are missing");
    says("0x100 are not allowed");
    says("pkey_index is out of range");
    says("max_dest_rd_atomic is out of range");
}

CHECK(an_object_in_use_is_not_destroyed, "--devices ib") {
    a = make((struct shape){.kind = RC_SRQ});
    EQUAL(ibv_destroy_cq(a->cq), EBUSY);
    EQUAL(ibv_destroy_srq(a->srq), EBUSY);
    EQUAL(ibv_dealloc_pd(a->pd), EBUSY);
    b = make((struct shape){});
    TRUE(!ibv_create_qp(
        a->pd, &(struct ibv_qp_init_attr){.send_cq = b->cq, .recv_cq = b->cq, .cap = {1}, .qp_type = IBV_QPT_RC}));
    says("not of this context");
    destroy(a);
}

CHECK(a_region_needs_memory_with_its_rights, "--devices ib") {
    a = make((struct shape){});
    char *pages = mmap(NULL, 3 * 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    TRUE(ibv_reg_mr(a->pd, pages, 3 * 4096, IBV_ACCESS_REMOTE_READ));
    TRUE(!ibv_reg_mr(a->pd, pages, 4096, IBV_ACCESS_LOCAL_WRITE));
    EQUAL(errno, EFAULT);
    munmap(pages + 4096, 4096);
    TRUE(!ibv_reg_mr(a->pd, pages, 3 * 4096, 0));
    EQUAL(errno, EFAULT);
    TRUE(!ibv_reg_mr(a->pd, a->buffer, 0, 0));
    EQUAL(errno, EINVAL);
    TRUE(!ibv_reg_mr(a->pd, a->buffer, 8, IBV_ACCESS_REMOTE_WRITE));
    EQUAL(errno, EINVAL);
    TRUE(!ibv_reg_mr_iova(a->pd, a->buffer, 8, 1, 0));
    EQUAL(errno, EINVAL);
}
