// Sets connections up, and posts to them through libmlx5. `checks` lists the checks, and `checks NAME` runs one.
#include "rig.h"

#include <poll.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/socket.h>

static struct {
    const char *name, *options;
    void (*run)(void);
} checks[128];
static size_t check_count;

void add_check(const char *name, const char *options, void (*run)(void)) {
    TRUE(check_count < COUNT(checks));
    checks[check_count++] = (typeof(*checks)){name, options, run};
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IONBF, 0);
    for (size_t i = 0; i < check_count; i++) {
        if (argc == 1) {
            printf("%s %s\n", checks[i].name, checks[i].options);
        } else if (!strcmp(argv[1], checks[i].name)) {
            checks[i].run();
            puts("passed");
        }
    }
}

void equal(long long got, long long wanted, const char *what, const char *file, int line) {
    if (got != wanted) {
        fprintf(stderr, "%s:%d: %s is %lld, not %lld (errno %d)\n", file, line, what, got, wanted, errno);
        _exit(1);
    }
}

void says(const char *text) { printf("says %s\n", text); }

void fails_the_run(const char *text) {
    says(text);
    puts("fails");
}

void inject(const char *format, ...) {
    char command[256] = "rucx-adapter inject ";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(command + strlen(command), sizeof command - strlen(command), format, arguments);
    va_end(arguments);
    EQUAL(system(command), 0);
}

long counter(int device, const char *name) {
    FILE *lines = popen("rucx-adapter counters", "r");
    char seen[32];
    long value, found = -1;
    for (int index; fscanf(lines, " mlx5_%d %31s %ld", &index, seen, &value) == 3;)
        if (index == device && !strcmp(seen, name)) found = value;
    EQUAL(pclose(lines), 0);
    TRUE(found >= 0);
    return found;
}

static struct ibv_qp *create_qp(struct end *end, enum mlx5dv_dc_type dc) {
    struct shape *shape = &end->shape;
    struct ibv_qp_init_attr_ex init = {
        .qp_type = dc                  ? IBV_QPT_DRIVER
                   : shape->kind == UD ? IBV_QPT_UD
                                       : IBV_QPT_RC,
        .send_cq = end->cq,
        .recv_cq = end->cq,
        .srq = dc == MLX5DV_DCTYPE_DCI ? NULL : end->srq,
        .comp_mask = IBV_QP_INIT_ATTR_PD,
        .pd = end->pd,
    };
    struct mlx5dv_qp_init_attr driver = {
        .comp_mask = dc ? MLX5DV_QP_INIT_ATTR_MASK_DC : 0,
        .dc_init_attr.dc_type = dc,
    };
    if (dc == MLX5DV_DCTYPE_DCT) {
        driver.dc_init_attr.dct_access_key = DC_KEY;
        return mlx5dv_create_qp(end->context, &init, &driver);
    }
    driver.create_flags = shape->create_flags;
    driver.comp_mask |= shape->create_flags ? MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS : 0;
    init.cap = (struct ibv_qp_cap){shape->depth, end->srq ? 0 : shape->depth, 2, end->srq ? 0 : 2, 320};
    init.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    init.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    if (shape->kind != UD)
        init.send_ops_flags |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
                               IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
                               IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
    if (shape->own_register) {
        struct ibv_td *thread = ibv_alloc_td(end->context, &(struct ibv_td_init_attr){});
        TRUE(thread);
        init.pd =
            ibv_alloc_parent_domain(end->context, &(struct ibv_parent_domain_init_attr){.pd = end->pd, .td = thread});
    }
    return mlx5dv_create_qp(end->context, &init, &driver);
}

struct end *make(struct shape shape) {
    struct end *end = calloc(1, sizeof *end);
    shape.depth = shape.depth ?: 32;
    end->shape = shape;
    if (!(end->context = shape.context)) {
        struct ibv_device **devices = ibv_get_device_list(NULL);
        for (struct ibv_device **device = devices; device && *device; device++)
            if (atoi((*device)->name + strlen("mlx5_")) == shape.device) end->context = ibv_open_device(*device);
        TRUE(end->context);
        TRUE(end->channel = ibv_create_comp_channel(end->context));
        ibv_free_device_list(devices);
    }
    TRUE(end->pd = ibv_alloc_pd(end->context));
    struct ibv_cq_init_attr_ex cq = {.cqe = shape.cq_size ?: 4 * shape.depth - 1, .channel = end->channel};
    struct mlx5dv_cq_init_attr format = {.comp_mask = MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE,
                                         .cqe_size = shape.cqe_size ?: 64};
    TRUE(end->cq = ibv_cq_ex_to_cq(mlx5dv_create_cq(end->context, &cq, &format)));
    end->buffer = mmap(NULL, BUFFER, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    TRUE(end->mr = ibv_reg_mr(end->pd, end->buffer, shape.context ? 4096 : BUFFER, ALL_RIGHTS));
    if (shape.kind == RC_SRQ || shape.kind == DC)
        TRUE(end->srq = ibv_create_srq(end->pd, &(struct ibv_srq_init_attr){.attr = {shape.depth, 2, 0}}));
    TRUE(end->qp = create_qp(end, shape.kind == DC ? MLX5DV_DCTYPE_DCI : 0));

    struct ibv_port_attr port;
    EQUAL(ibv_query_port(end->context, 1, &port), 0);
    bool roce = port.link_layer == IBV_LINK_LAYER_ETHERNET;
    struct ibv_ah_attr path = {
        .dlid = port.lid, .port_num = 1, .is_global = roce, .grh = {.sgid_index = roce ? 3 : 0, .hop_limit = 64}};
    EQUAL(ibv_query_gid(end->context, 1, path.grh.sgid_index, &path.grh.dgid), 0);
    // The PSNs wrap soon.
    end->attributes = (struct ibv_qp_attr){
        .ah_attr = path,
        .path_mtu = port.active_mtu,
        .qkey = QKEY,
        .rq_psn = 0xfffff0,
        .sq_psn = 0xfffff0,
        .qp_access_flags = ALL_RIGHTS,
        .max_rd_atomic = 4,
        .max_dest_rd_atomic = 4,
        .min_rnr_timer = 1,
        .port_num = 1,
        .timeout = 8,
        .retry_cnt = 2,
        .rnr_retry = 7,
    };
    if (shape.kind == DC) {
        TRUE(end->target = create_qp(end, MLX5DV_DCTYPE_DCT));
        struct ibv_qp_attr set = end->attributes;
        set.qp_state = IBV_QPS_INIT;
        EQUAL(ibv_modify_qp(end->target, &set, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
              0);
        set.qp_state = IBV_QPS_RTR;
        EQUAL(ibv_modify_qp(end->target, &set, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER), 0);
    }
    end->self = (struct address){path, (end->target ?: end->qp)->qp_num, end->mr->rkey, (uintptr_t)end->buffer};
    return end;
}

void aim(struct end *end, struct address peer) {
    end->peer = peer;
    end->attributes.ah_attr = peer.path;
    end->attributes.dest_qp_num = peer.qp;
    if (end->shape.kind == DC || end->shape.kind == UD) {
        if (end->ah) EQUAL(ibv_destroy_ah(end->ah), 0);
        TRUE(end->ah = ibv_create_ah(end->pd, &peer.path));
    }
}

int step(struct end *end, enum ibv_qp_state state) {
    enum { RETRIES = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC };
    enum { PEER = IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER };
    enum kind kind = end->shape.kind;
    int mask = IBV_QP_STATE;
    if (state == IBV_QPS_INIT)
        mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | (kind == UD ? IBV_QP_QKEY : kind == DC ? 0 : IBV_QP_ACCESS_FLAGS);
    if (state == IBV_QPS_RTR && kind != UD) mask |= IBV_QP_AV | IBV_QP_PATH_MTU | (kind == DC ? 0 : PEER);
    if (state == IBV_QPS_RTS) mask |= IBV_QP_SQ_PSN | (kind == UD ? 0 : RETRIES);
    end->attributes.qp_state = state;
    return ibv_modify_qp(end->qp, &end->attributes, mask);
}

void ready(struct end *end) {
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) EQUAL(step(end, state), 0);
}

void meet(struct end **a, struct end **b, struct shape shape) {
    *a = make(shape);
    *b = make(shape);
    aim(*a, (*b)->self);
    aim(*b, (*a)->self);
}

void pair(struct end **a, struct end **b, struct shape shape) {
    meet(a, b, shape);
    ready(*a);
    ready(*b);
}

void destroy(struct end *end) {
    if (end->ah) EQUAL(ibv_destroy_ah(end->ah), 0);
    if (end->target) EQUAL(ibv_destroy_qp(end->target), 0);
    EQUAL(ibv_destroy_qp(end->qp), 0);
    if (end->srq) EQUAL(ibv_destroy_srq(end->srq), 0);
    EQUAL(ibv_dereg_mr(end->mr), 0);
    EQUAL(ibv_destroy_cq(end->cq), 0);
    EQUAL(ibv_destroy_comp_channel(end->channel), 0);
    EQUAL(ibv_dealloc_pd(end->pd), 0);
    EQUAL(ibv_close_device(end->context), 0);
}

int move(struct ibv_qp *qp, enum ibv_qp_state state) {
    return ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE);
}

enum ibv_qp_state state(struct ibv_qp *qp) {
    struct ibv_qp_attr attributes;
    EQUAL(ibv_query_qp(qp, &attributes, IBV_QP_STATE, &(struct ibv_qp_init_attr){}), 0);
    return attributes.qp_state;
}

void post(struct end *end, struct work work) {
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);
    uint32_t key = work.rkey ?: end->peer.key;
    uint64_t remote = end->peer.buffer + work.remote;
    ibv_wr_start(qp);
    qp->wr_id = work.id;
    qp->wr_flags = work.flags | (work.unsignalled ? 0 : IBV_SEND_SIGNALED);
    switch (work.opcode) {
    case IBV_WR_SEND: ibv_wr_send(qp); break;
    case IBV_WR_SEND_WITH_IMM: ibv_wr_send_imm(qp, work.immediate); break;
    case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(qp, key, remote); break;
    case IBV_WR_RDMA_WRITE_WITH_IMM: ibv_wr_rdma_write_imm(qp, key, remote, work.immediate); break;
    case IBV_WR_RDMA_READ: ibv_wr_rdma_read(qp, key, remote); break;
    case IBV_WR_ATOMIC_FETCH_AND_ADD: ibv_wr_atomic_fetch_add(qp, key, remote, work.operand); break;
    default: ibv_wr_atomic_cmp_swp(qp, key, remote, work.compare, work.operand);
    }
    if (end->shape.kind == DC)
        mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), end->ah, end->peer.qp, work.dc_key ?: DC_KEY);
    if (end->shape.kind == UD) ibv_wr_set_ud_addr(qp, end->ah, end->peer.qp, work.rkey ?: QKEY);
    if (work.flags & IBV_SEND_INLINE)
        ibv_wr_set_inline_data(qp, end->buffer + work.local, work.length);
    else
        ibv_wr_set_sge(qp, work.lkey ?: end->mr->lkey, (uintptr_t)end->buffer + work.local, work.length);
    EQUAL(ibv_wr_complete(qp), 0);
}

void receive(struct end *end, long offset, uint32_t length) {
    uintptr_t start = (uintptr_t)end->buffer + offset;
    struct ibv_sge halves[] = {{start, length / 2, end->mr->lkey},
                               {start + length / 2, length - length / 2, end->mr->lkey}};
    struct ibv_recv_wr request = {.wr_id = offset, .sg_list = halves, .num_sge = 2}, *bad;
    EQUAL(end->srq ? ibv_post_srq_recv(end->srq, &request, &bad) : ibv_post_recv(end->qp, &request, &bad), 0);
}

struct ibv_wc completion(struct end *end) {
    struct ibv_wc entry;
    int got;
    while (!(got = ibv_poll_cq(end->cq, 1, &entry))) usleep(20);
    EQUAL(got, 1);
    return entry;
}

enum ibv_wc_status perform(struct end *end, struct work work) {
    post(end, work);
    return completion(end).status;
}

enum ibv_event_type event(struct end *end) {
    struct ibv_async_event event;
    EQUAL(ibv_get_async_event(end->context, &event), 0);
    ibv_ack_async_event(&event);
    return event.event_type;
}

bool idle(struct end *end) {
    // A command follows the context's doorbells.
    state(end->qp);
    return ibv_poll_cq(end->cq, 1, &(struct ibv_wc){}) == 0;
}

bool readable(int fd) { return poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) == 1; }

pid_t remote(struct end *end, struct shape shape) {
    int link[2];
    EQUAL(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, link), 0);
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        struct end *other = make(shape);
        aim(other, end->self);
        ready(other);
        receive(other, 0, 64);
        EQUAL(write(link[1], &other->self, sizeof other->self), sizeof other->self);
        for (;;) pause();
    }
    struct address peer;
    close(link[1]);
    EQUAL(read(link[0], &peer, sizeof peer), sizeof peer);
    close(link[0]);
    aim(end, peer);
    return child;
}
